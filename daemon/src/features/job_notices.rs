//! Posts the scheduler's failures to the inbox.

use std::sync::Arc;

use crate::Error;
use crate::ids::{Account, JobId, SessionId};
use crate::inbox::{Inbox, Notification};
use crate::scheduler::{EndedRun, Job, MAX_CONSECUTIVE_FAILURES, Run, RunListener, RunStatus};

const BLOCKED_TOPIC: &str = "parked";

pub struct JobNotices(pub Arc<Inbox>);

impl RunListener for JobNotices {
    fn on_run_ending(&self, ended: &EndedRun) {
        if let Some(notification) = build_ending_notification(ended) {
            self.0.add_notification(notification);
        }
    }

    fn on_run_ended(&self, run: &Run) {
        let subject = format!("{BLOCKED_TOPIC}/{}", run.job);
        self.0.remove_items(|item| item.notification.subject == subject);
    }

    fn on_run_blocked(&self, run: &Run, reason: &str) {
        let text = format!("Job {} is waiting, because its session is parked: {reason}", run.job);
        if self.0.list_items().iter().all(|item| item.notification.text != text) {
            self.0.add_notification(build_failure(&run.job, run.session.as_ref(), BLOCKED_TOPIC, text));
        }
    }

    fn on_watch_failed(&self, job: &Job, error: &Error) {
        self.0.add_notification(build_failure(&job.id, job.session.as_ref(), "watch", error.to_string()));
    }
}

fn build_failure(job_id: &JobId, session_id: Option<&SessionId>, topic: &str, text: String) -> Notification {
    Notification::failure(session_id.cloned(), Some(Account::Job(job_id.clone())), topic, text)
}

fn build_ending_notification(
    EndedRun { run, has_paused_job, is_over_daily_budget }: &EndedRun,
) -> Option<Notification> {
    let job = &run.job;
    let cause = run.error.as_deref().unwrap_or_default();
    let (topic, text) = match run.status {
        RunStatus::Failed if *has_paused_job => (
            "failed",
            format!(
                "Job {job} is paused after {MAX_CONSECUTIVE_FAILURES} failures in a record; `agent schedule resume {job}` \
                 restarts it. The last: {cause}"
            ),
        ),
        RunStatus::Failed => ("failed", format!("Job {job} failed: {cause}")),
        RunStatus::Interrupted => ("interrupted", format!("Job {job} was interrupted: {cause}")),
        RunStatus::Missed => ("missed", format!("Job {job} missed {} of its times: {cause}", run.merged_count + 1)),
        RunStatus::Skipped if run.usage.total_tokens() > 0 => ("cut", format!("Job {job} was cut off midway: {cause}")),
        RunStatus::Skipped if *is_over_daily_budget => {
            // All the jobs that the budget stops share one item.
            return Some(Notification {
                subject: "budget".into(),
                ..build_failure(job, run.session.as_ref(), "", cause.into())
            });
        }
        RunStatus::Queued | RunStatus::Running | RunStatus::Completed | RunStatus::Skipped => return None,
    };
    Some(build_failure(job, run.session.as_ref(), topic, text))
}
