//! Stops and removes sessions, with the jobs, children and state that depend on them.

use std::sync::Arc;

use agentd_checkpoint::Record;
use agentd_extensions::learning::Learning;
use agentd_harness::async_trait;
use agentd_harness_state::Event;

use crate::Result;
use crate::checkpoints::Checkpoints;
use crate::features::children::{ChildReports, SessionTerminator};
use crate::ids::Account;
use crate::inbox::Inbox;
use crate::scheduler::{Job, Scheduler};
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::usage::UsageHistory;

const RETAINED_STOPPED_SESSIONS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum RemovalReason {
    UserRequest,
    Pruning,
}

pub struct SessionRemover {
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub inbox: Arc<Inbox>,
    pub checkpoints: Arc<Checkpoints>,
    pub usage: Arc<UsageHistory>,
    pub learning: Arc<Learning>,
    pub child_reports: Arc<ChildReports>,
}

impl SessionRemover {
    /// Removes a session, and stops its children. Returns the jobs that were cancelled.
    pub async fn remove_session(&self, session_entry: &Arc<SessionEntry>, reason: RemovalReason) -> Result<Vec<Job>> {
        let cancelled_jobs = self.scheduler.cancel_session_jobs(&session_entry.id).await?;
        if session_entry.parent().is_some() {
            self.sessions.stop(session_entry).await?;
            self.child_reports.clone().send_pending_reports(session_entry.clone()).await;
        }
        // The session is removed first, because the reports of its stopped children would start new turns in it.
        self.sessions.remove(session_entry).await?;
        self.stop_children(session_entry).await?;
        self.child_reports.remove_cursor(session_entry);
        self.usage.record_session_removal();
        let learning = self.learning.clone();
        let id = session_entry.id.clone();
        let trigger = if reason == RemovalReason::UserRequest { "agent rm" } else { "--keep" }.into();
        let event = Event { trigger, unattended: reason == RemovalReason::Pruning, ..Event::default() };
        tokio::task::spawn_blocking(move || learning.remove_session(&id, event)).await??;
        if reason == RemovalReason::UserRequest {
            self.inbox.remove_items(|item| item.notification.session.as_ref() == Some(&session_entry.id));
            // A run's changes can still be reviewed by its id.
            let id = session_entry.id.to_string();
            let is_unreachable =
                move |record: &Record| record.author.session_id == id && record.author.run_id.is_none();
            if let Err(error) = self.checkpoints.mark_seen(is_unreachable).await {
                tracing::warn!(%error, "cannot mark changes as seen");
            }
        }
        tracing::info!(session_id = %session_entry.id, "session removed");
        Ok(cancelled_jobs)
    }

    /// Removes the oldest sessions of a job that creates one for each run, with their descendants. A session stays if
    /// the user has adopted it or if it still has work.
    pub async fn prune_run_sessions(&self, job: &Job) -> Result<()> {
        let Some(session_per_run) = &job.spec.session_per_run else { return Ok(()) };
        let account = Account::Job(job.id.clone());
        let is_removable = |session_entry: &Arc<SessionEntry>| {
            session_entry.record().job.as_ref() == Some(&account) && self.is_unused(session_entry)
        };
        for session_entry in self.sessions.find_oldest_subtrees(
            self.sessions.list_run_sessions(&account),
            session_per_run.retained_session_count,
            is_removable,
        ) {
            self.remove_session(&session_entry, RemovalReason::Pruning).await?;
        }
        Ok(())
    }

    /// Whether the session has no work, client or job.
    fn is_unused(&self, session_entry: &SessionEntry) -> bool {
        session_entry.session().is_none_or(|session| session.get_stats().is_idle())
            && !session_entry.is_observed(|_| true)
            && !self.scheduler.has_pending_work(&session_entry.id)
            && self.scheduler.list_session_jobs(&session_entry.id).is_empty()
    }

    async fn stop_children(&self, session_entry: &SessionEntry) -> Result<()> {
        for child in self.sessions.list_children(session_entry).iter().filter(|child| !child.is_stopped()) {
            self.stop_session_tree(child).await?;
        }
        Ok(())
    }

    async fn remove_oldest_stopped(&self, mut sessions: Vec<Arc<SessionEntry>>) -> Result<()> {
        let is_removable = |session_entry: &Arc<SessionEntry>| {
            session_entry.is_stopped() && session_entry.record().job.is_some() && self.is_unused(session_entry)
        };
        sessions.retain(is_removable);
        for session_entry in self.sessions.find_oldest_subtrees(sessions, RETAINED_STOPPED_SESSIONS, is_removable) {
            self.remove_session(&session_entry, RemovalReason::Pruning).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SessionTerminator for SessionRemover {
    async fn stop_session_tree(&self, session_entry: &Arc<SessionEntry>) -> Result<(Vec<Job>, usize)> {
        let paused_jobs = self.scheduler.pause_session_jobs(&session_entry.id).await?;
        let queued_count = self.sessions.stop(session_entry).await?;
        self.stop_children(session_entry).await?;
        Ok((paused_jobs, queued_count))
    }

    async fn prune_stopped_sessions(&self, sessions: Vec<Arc<SessionEntry>>) {
        if let Err(error) = self.remove_oldest_stopped(sessions).await {
            tracing::warn!(%error, "cannot remove old stopped sessions");
        }
    }
}
