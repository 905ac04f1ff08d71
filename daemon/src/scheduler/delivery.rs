//! Passes claimed runs to a [`PromptDispatcher`], and admits their turns.

use std::collections::HashMap;
use std::sync::Arc;

use agentd_harness::{Admission, async_trait};
use jiff::{SignedDuration, Timestamp};
use tracing::Instrument;

use super::{Job, Run, RunOutcome, RunStatus, Scheduler};
use crate::Result;
use crate::ids::{RunId, SessionId};
use crate::sessions::SessionEntry;

/// Turns a run into a prompt in a session.
#[async_trait]
pub trait PromptDispatcher: Send + Sync {
    /// Returns once the prompt is stored in the session's transcript, or returns the outcome of a skipped run.
    async fn dispatch_run(&self, job: &Job, run: &Run) -> Result<DispatchResult>;
}

pub enum DispatchResult {
    Sent,
    Skipped(RunOutcome),
}

impl Scheduler {
    /// Delivers to different sessions concurrently. Each session receives its runs in order.
    pub(super) fn deliver_runs(self: &Arc<Self>, runs: Vec<Run>, dispatcher: &Arc<dyn PromptDispatcher>) {
        for (_, runs) in group_by_session(runs) {
            let scheduler = self.clone();
            let dispatcher = dispatcher.clone();
            tokio::spawn(async move {
                for run in runs {
                    let _permit = scheduler.limiter.acquire_delivery_permit().await;
                    let span = tracing::info_span!("run", run_id = %run.id());
                    scheduler.deliver_run(&run.id(), &*dispatcher).instrument(span).await;
                }
            });
        }
    }

    async fn deliver_run(&self, id: &RunId, dispatcher: &dyn PromptDispatcher) {
        let Some(run) = self.state.lock().seal_run(id) else { return };
        let Some(job) = self.get_job(&id.job) else { return };
        tracing::debug!("dispatching the run");
        let error = match dispatcher.dispatch_run(&job, &run).await {
            Ok(DispatchResult::Sent) => return tracing::info!("the run's prompt was delivered"),
            Ok(DispatchResult::Skipped(ending)) => return self.end_run(id, ending),
            // The run stays open, and the next daemon process recovers it.
            Err(_) if self.sessions.is_closing() => return,
            Err(error) => error,
        };
        // Only the kind is logged, because the message can contain the output of the job's `--if` command.
        tracing::warn!(kind = ?error.kind, "cannot dispatch the run");
        let is_stopped = run
            .session
            .and_then(|id| self.sessions.find_by_id(&id))
            .is_some_and(|session_entry| session_entry.is_stopped());
        let status = if is_stopped { RunStatus::Skipped } else { RunStatus::Failed };
        self.end_run(id, RunOutcome::new(status, error, Timestamp::now()));
    }

    /// Decides whether a run's turn may start in `slot`'s session now. If so, the run has acquired a permit.
    pub fn admit_run(&self, id: &RunId, session_entry: &Arc<SessionEntry>) -> Admission {
        // A job can be cancelled while its run waits in a session that is not loaded.
        let due = self.state.lock().get_open_run(id).map(|run| run.merged_at.unwrap_or(run.scheduled_at));
        let (Some(due), Some(job), false) = (due, self.get_job(&id.job), session_entry.is_removed()) else {
            return Admission::Reject("its run was dropped".into());
        };
        let now = Timestamp::now();
        if job
            .spec
            .max_late
            .is_some_and(|max_late| now.duration_since(due) > max_late.max(SignedDuration::from_secs(1)))
        {
            let reason = "it could not begin within its `--max-late`";
            self.end_run(id, RunOutcome::new(RunStatus::Missed, reason, now));
            return Admission::Reject(reason.into());
        }
        if self.limiter.try_acquire(id, session_entry) { Admission::Accept } else { Admission::Defer }
    }
}

/// Groups `runs` by session, preserving their order. Each run that has no session yet forms a separate group.
pub(super) fn group_by_session(runs: Vec<Run>) -> Vec<(Option<SessionId>, Vec<Run>)> {
    let mut groups = Vec::<(Option<SessionId>, Vec<Run>)>::new();
    let mut group_indices = HashMap::new();
    for run in runs {
        let index = match &run.session {
            Some(session_id) => *group_indices.entry(session_id.clone()).or_insert(groups.len()),
            None => groups.len(),
        };
        if index == groups.len() {
            groups.push((run.session.clone(), Vec::new()));
        }
        groups[index].1.push(run);
    }
    groups
}
