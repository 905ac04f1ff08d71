//! Resolves the runs that the previous daemon left open. A run's id in a transcript proves that it was delivered.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use agentd_harness::transcript::History;
use jiff::Timestamp;
use memchr::memmem;

use super::delivery::group_by_session;
use super::{Job, JobStatus, Run, RunOutcome, RunStatus, RunTracker, Scheduler};
use crate::Result;
use crate::events::SessionEvent;
use crate::ids::{Account, RunId};
use crate::sessions::SessionEntry;

const WATCHER_STARTUP_TIMEOUT: Duration = Duration::from_secs(1);

impl Scheduler {
    /// Must be called before any session is loaded, so that no transcript changes during recovery.
    pub fn recover_runs(self: &Arc<Self>) {
        let unfinished_runs = self.state.lock().list_open_runs().cloned().collect();
        let mut delivered_runs = HashSet::new();
        for (session_id, runs) in group_by_session(unfinished_runs) {
            let session_entry = session_id.and_then(|id| self.sessions.find_by_id(&id));
            delivered_runs.extend(self.recover_session_runs(session_entry.as_deref(), &runs));
        }
        let mut state = self.state.lock();
        state.ready_runs =
            state.list_oldest_open_runs().filter(|run| !delivered_runs.contains(&run.id())).cloned().collect();
        state.ready_runs.sort_by_key(|run| run.scheduled_at);
    }

    /// Returns the runs that reached the session and have not ended there.
    fn recover_session_runs(self: &Arc<Self>, session_entry: Option<&SessionEntry>, runs: &[Run]) -> Vec<RunId> {
        let mut delivered_runs = Vec::new();
        let mut current_run = None;
        if let Some(session_entry) = session_entry {
            let tracker = RunTracker::new(self.clone(), session_entry.id.clone());
            if let Err(error) = self.replay_transcript(session_entry, &tracker) {
                tracing::error!(session_id = %session_entry.id, %error, "cannot replay the transcript");
                for run in runs {
                    self.end_run(&run.id(), RunOutcome::new(RunStatus::Failed, &error, Timestamp::now()));
                }
            }
            delivered_runs = tracker.list_delivered_runs();
            current_run = tracker.get_current_run();
        }
        for id in runs.iter().map(Run::id) {
            let Some(run) = self.state.lock().get_open_run(&id).cloned() else { continue };
            // A started `--if` command is not repeated: one that kills the daemon would do so at every startup.
            let has_started =
                run.status == RunStatus::Running || run.has_condition_started && !delivered_runs.contains(&id);
            if !has_started {
                continue;
            }
            if let Some(session_entry) = session_entry {
                session_entry.restore_account(Account::Job(run.job.clone()));
            }
            let current = current_run.as_ref().filter(|current| current.id == id);
            let can_resume = current.is_some_and(|current| current.is_awaiting_approval)
                && session_entry.is_some_and(|session_entry| !session_entry.is_stopped());
            if !can_resume {
                let ending =
                    RunOutcome::new(RunStatus::Interrupted, "the daemon ended during this run", Timestamp::now());
                self.end_run(
                    &id,
                    RunOutcome { usage: current.map(|current| current.usage).unwrap_or_default(), ..ending },
                );
            }
        }
        delivered_runs
    }

    fn replay_transcript(&self, session_entry: &SessionEntry, tracker: &RunTracker) -> Result<()> {
        // A power failure can lose the transcript of a session that never had a prompt.
        if session_entry.record().message_count == 0 && !session_entry.transcript_path().exists() {
            return Ok(());
        }
        // Outside an open run's turn, only lines that contain one of these markers are parsed.
        let markers = [r#""kind":"job""#, r#""type":"turnEnd""#].map(memmem::Finder::new);
        let is_relevant = |line: &[u8]| {
            markers.iter().any(|marker| marker.find(line).is_some())
                || tracker
                    .get_current_run()
                    .is_some_and(|current| self.state.lock().get_open_run(&current.id).is_some())
        };
        for entry in History::open(&session_entry.transcript_path())?.iter_matching(is_relevant) {
            for event in SessionEvent::list_from_entry(&entry?) {
                tracker.apply_stored_event(event);
            }
        }
        Ok(())
    }

    /// Starts the watchers of active `--watch` jobs. Returns when they are running, or after a timeout for a large tree.
    pub async fn resume_watchers(self: &Arc<Self>) {
        let has_no_due_time = |job: &&Job| job.status == JobStatus::Active && job.due.is_none();
        let jobs: Vec<_> = self.state.lock().list_jobs("").filter(has_no_due_time).cloned().collect();
        let scheduler = self.clone();
        let startup = tokio::spawn(async move {
            for job in jobs {
                if let Err(error) = scheduler.start_watcher(&job).await {
                    tracing::warn!(job_id = %job.id, %error, "cannot watch the job's files");
                    scheduler.listener.on_watch_failed(&job, &error);
                }
                if scheduler.get_job(&job.id).is_none_or(|current| current.status != JobStatus::Active) {
                    scheduler.watchers.stop(&job.id);
                }
            }
        });
        if tokio::time::timeout(WATCHER_STARTUP_TIMEOUT, startup).await.is_err() {
            tracing::info!("the file watchers are still starting");
        }
    }
}
