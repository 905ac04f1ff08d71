//! Finds whose file changes a command refers to.

use std::sync::Arc;

use agentd_harness::Status;

use crate::checkpoints::{Checkpoints, Target};
use crate::features::change_commands::Reverter;
use crate::ids::{Account, RunId};
use crate::inbox::InboxItem;
use crate::scheduler::{RunStatus, Scheduler};
use crate::sessions::SessionRegistry;
use crate::{ErrorKind, Result};

pub struct ChangeService {
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub checkpoints: Arc<Checkpoints>,
    pub reverter: Reverter,
}

impl ChangeService {
    /// `text` is a run id, a session, or a job, which stands for its latest run.
    pub async fn resolve_target(&self, text: &str) -> Result<Target> {
        if let Some(RunId { job: job_id, number }) = RunId::parse(text) {
            let target = Target::Run(text.into());
            let has_run = self.scheduler.get_job(&job_id).is_some_and(|job| (1..=job.run_count).contains(&number));
            if has_run || !self.checkpoints.list_records(&target).await?.is_empty() {
                return Ok(target);
            }
        }
        match self.sessions.find(text) {
            Err(error) if error.kind == ErrorKind::NotFound => match self.scheduler.find_job(text) {
                Ok(job) => Ok(Target::Run(format!("{}-{}", job.id, job.run_count))),
                Err(_) => {
                    Err(error.kind.with_message(format_args!("{error}. `agent schedule runs` lists the run ids")))
                }
            },
            result => result.map(Target::Session),
        }
    }

    /// Like `resolve_target`, but refuses a target that is still working, since its changes are not recorded yet.
    pub async fn resolve_idle_target(&self, text: &str) -> Result<Target> {
        let target = self.resolve_target(text).await?;
        let is_working = match &target {
            Target::Session(session_entry) => {
                matches!(session_entry.to_view().status, Status::Running | Status::Waiting(_))
            }
            Target::Run(run_id) => {
                let job = RunId::parse(run_id).and_then(|run_id| self.scheduler.get_job(&run_id.job));
                let runs =
                    if job.is_some() { self.scheduler.list_runs(job.as_ref(), usize::MAX).await? } else { Vec::new() };
                runs.iter().any(|run| run.status == RunStatus::Running && run.id().to_string() == *run_id)
            }
        };
        if is_working {
            let message =
                format_args!("{target} is still working; wait for it, or end its turn with `agent interrupt`");
            return Err(ErrorKind::NotReady.with_message(message));
        }
        Ok(target)
    }

    /// Allows the changes that `items` reported to be evicted. One item can stand for many runs of a job.
    pub async fn mark_reported_changes_seen(&self, items: Vec<InboxItem>) -> Result<()> {
        let mut session_ids = Vec::new();
        let mut job_ids = Vec::new();
        for item in items {
            session_ids.extend(item.notification.session.map(String::from));
            job_ids.extend(item.notification.job.as_ref().and_then(Account::as_job_id).cloned());
        }
        let is_reported = move |record: &agentd_checkpoint::Record| match &record.author.run_id {
            Some(run_id) => RunId::parse(run_id).is_some_and(|run_id| job_ids.contains(&run_id.job)),
            None => session_ids.contains(&record.author.session_id),
        };
        self.checkpoints.mark_seen(is_reported).await
    }
}
