//! Bounds what unattended work adds to a session's transcript.

use std::sync::Arc;

use crate::Result;
use crate::config::SettingsSource;
use crate::events::{SessionEvent, SessionSubscriber};
use crate::ids::Account;
use crate::scheduler::{Scheduler, Trigger};
use crate::sessions::{SessionEntry, SessionRegistry};

#[derive(Clone)]
pub struct Retention {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub session_entry: Arc<SessionEntry>,
}

impl SessionSubscriber for Retention {
    fn handle_event(&self, event: SessionEvent<'_>) {
        if matches!(event, SessionEvent::TurnEnded(_)) && self.session_entry.current_account().is_some() {
            tokio::spawn(self.clone().prune_if_due());
        }
    }
}

impl Retention {
    /// Prunes when the file has grown by the retained size, so that few turns incur the cost of a copy.
    async fn prune_if_due(self) {
        let Ok(mut pruned_len) = self.session_entry.pruned_len.try_lock() else { return };
        // Invalid settings block the session, which then reports them.
        let Ok(settings) = self.session_entry.load_workspace().and_then(|workspace| self.settings.load(&workspace))
        else {
            return;
        };
        let retained_bytes = settings.unattended_history_bytes();
        let read_length = || self.session_entry.transcript_path().metadata().map(|metadata| metadata.len());
        if read_length().is_ok_and(|len| len.saturating_sub(retained_bytes.max(*pruned_len)) >= retained_bytes) {
            if let Err(error) = self.prune(retained_bytes).await {
                tracing::warn!(session_id = %self.session_entry.id, %error, "cannot prune the transcript");
            }
            // An unreadable length counts as 0, which only makes the next pruning due earlier.
            *pruned_len = read_length().unwrap_or_default();
        }
    }

    async fn prune(&self, retained_bytes: u64) -> Result<()> {
        let lease = self.sessions.acquire_lease(&self.session_entry).await?;
        let session = lease.session.clone();
        let scheduler = self.scheduler.clone();
        // One-time jobs, goal rounds and child reports contain the answer to a user's request.
        let is_user_requested = move |account: Account| {
            account
                .as_job_id()
                .is_none_or(|id| scheduler.get_job(id).is_some_and(|job| job.spec.trigger == Trigger::Once))
        };
        let create_copy = move || {
            session.pruned_copy(retained_bytes, |origin| Account::from_origin(origin).is_some_and(&is_user_requested))
        };
        let Some(copy) = tokio::task::spawn_blocking(create_copy).await?? else { return Ok(()) };
        // The guards prevent the transcript from being copied, and the session from being unloaded.
        let _guards = (self.sessions.rewrite_lock.lock().await, self.session_entry.lifecycle_lock.lock().await);
        let Some(session) = self.session_entry.session() else { return Ok(()) };
        Ok(tokio::task::spawn_blocking(move || session.replace_transcript(copy)).await??)
    }
}
