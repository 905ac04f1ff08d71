//! Loads sessions on demand, and unloads idle ones.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::transcript::History;
use agentd_harness::{Builder, PromptId, Session, Status};
use agentd_harness_state::files::FileFingerprint;
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::sync::watch;

use super::entry::{LoadedSession, SessionEntryUpdater};
use super::{SessionEntry, SessionRegistry};
use crate::ids::SessionId;
use crate::store::Batch;
use crate::{Error, ErrorKind, Result};

/// Idle sessions stay loaded for `IDLE_TIMEOUT`, so that a script's next prompt need not read the transcript again.
const MAX_IDLE_SESSIONS: usize = 8;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

const UNFINISHED_KEY: &str = "unfinished";

/// Keeps a session loaded.
pub struct Lease {
    pub session_entry: Arc<SessionEntry>,
    pub session: Session,
    /// Signals a new name, model or number of clients.
    pub changed: watch::Receiver<()>,
    is_client: bool,
    registry: Arc<SessionRegistry>,
}

/// A caller that waits for the result of its prompt's turn.
pub struct Waiter<'a> {
    session_entry: &'a SessionEntry,
    prompt: Option<PromptId>,
    is_noninteractive: bool,
}

impl Lease {
    /// Counts the holder among the session's clients.
    pub fn count_as_client(&mut self) {
        let mut state = self.session_entry.state.lock();
        state.client_count += u32::from(!std::mem::replace(&mut self.is_client, true));
        state.record.last_activity_at = Timestamp::now();
        state.notify_clients();
    }

    /// Must be called before the prompt is sent. If `is_noninteractive`, approval requests are denied while the waiter
    /// exists.
    pub fn register_waiter(&self, is_noninteractive: bool) -> Waiter<'_> {
        let mut state = self.session_entry.state.lock();
        state.waiters.push(None);
        state.noninteractive_waiter_count += u32::from(is_noninteractive);
        Waiter { session_entry: &self.session_entry, prompt: None, is_noninteractive }
    }
}

impl Waiter<'_> {
    pub fn set_prompt_id(&mut self, prompt: PromptId) {
        let mut state = self.session_entry.state.lock();
        if let Some(unsent) = state.waiters.iter_mut().find(|waiter| waiter.is_none()) {
            *unsent = Some(prompt);
        }
        self.prompt = Some(prompt);
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.session_entry.state.lock();
        if let Some(index) = state.waiters.iter().position(|waiter| *waiter == self.prompt) {
            state.waiters.swap_remove(index);
        }
        state.noninteractive_waiter_count -= u32::from(self.is_noninteractive);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.session_entry.state.lock();
        state.lease_count -= 1;
        if self.is_client {
            state.client_count -= 1;
            state.record.seen_at = Some(Timestamp::now());
            state.notify_clients();
        }
        drop(state);
        self.registry.spawn_eviction();
    }
}

impl SessionRegistry {
    /// Loads the session if necessary. Fails if the session is stopped or removed.
    pub async fn acquire_lease(self: &Arc<Self>, session_entry: &Arc<SessionEntry>) -> Result<Lease> {
        let registry = self.clone();
        let session_entry = session_entry.clone();
        // A separate task, so that a caller's cancellation cannot leave a session partly loaded.
        tokio::spawn(async move {
            let lifecycle_guard = session_entry.lifecycle_lock.lock().await;
            if session_entry.is_stopped() || session_entry.is_removed() {
                let state = if session_entry.is_removed() { "removed" } else { "stopped" };
                return Err(ErrorKind::NotReady
                    .with_message(format_args!("the session `{}` was {state}", session_entry.name())));
            }
            let (session, changed) = registry.load(&session_entry).await?;
            session_entry.state.lock().lease_count += 1;
            drop(lifecycle_guard);
            session.wait_until_started().await;
            Ok(Lease { session_entry: session_entry.clone(), session, changed, is_client: false, registry })
        })
        .await?
    }

    /// Makes a stopped session live again, and returns whether it was stopped.
    pub async fn resume(&self, session_entry: &SessionEntry) -> Result<bool> {
        let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
        let was_stopped = session_entry.is_stopped();
        if was_stopped {
            session_entry
                .update(|record| {
                    record.stopped = false;
                    record.is_single_prompt = false;
                })
                .await?;
        }
        Ok(was_stopped)
    }

    /// Ends the session's turn and processes, and returns how many prompts stay queued.
    pub async fn stop(&self, session_entry: &SessionEntry) -> Result<usize> {
        let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
        let stored = session_entry.update(|record| record.stopped = true);
        let queued = self.unload(session_entry, "the session was stopped").await;
        // A single-prompt session is always stopped after a restart, so its caller need not wait for the write.
        if !session_entry.state.lock().record.is_single_prompt {
            stored.await?;
        }
        Ok(queued)
    }

    /// Loads the sessions that have unfinished work, which then resumes. After a crash there is no shutdown record, so
    /// every session is checked.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        let Some(ids) = self.store.get::<Vec<SessionId>>(UNFINISHED_KEY)? else {
            self.recover_all().await;
            return Ok(());
        };
        let mut batch = Batch::default();
        batch.remove(UNFINISHED_KEY.into());
        self.store.commit(batch).await?;
        self.recover_sessions(ids.iter().filter_map(|id| self.find_by_id(id)).collect()).await;
        Ok(())
    }

    /// Recovers the sessions whose transcripts have changed since they were last idle. Runs only once.
    pub async fn recover_all(self: &Arc<Self>) {
        let registry = self.clone();
        // A separate task, so that a caller's cancellation cannot leave a session partly loaded.
        let check = async move {
            *registry.recovery_done.get_or_init(async || registry.recover_sessions(registry.list_all()).await).await
        };
        if let Err(error) = tokio::spawn(check).await {
            tracing::error!(%error, "the session recovery task failed");
        }
    }

    async fn recover_sessions(self: &Arc<Self>, entries: Vec<Arc<SessionEntry>>) {
        for session_entry in entries.into_iter().filter(|session_entry| session_entry.needs_recovery()) {
            let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
            if session_entry.is_removed() || !session_entry.needs_recovery() {
                continue;
            }
            if let Err(error) = self.load(&session_entry).await {
                tracing::error!(session_id = %session_entry.id, %error, "cannot load the session");
            }
            if session_entry.is_stopped()
                || session_entry.session().is_some_and(|session| session.get_stats().is_idle())
            {
                self.unload(&session_entry, "the session was stopped").await;
            }
        }
    }

    /// Unloads the sessions that have been idle for `IDLE_TIMEOUT`, and retries blocked sessions.
    pub async fn run_maintenance(&self) {
        self.evict_idle_sessions(Timestamp::now() - IDLE_TIMEOUT).await;
        super::environment::drop_unused_environments();
        self.recheck_blocked_sessions().await;
    }

    pub async fn recheck_blocked_sessions(&self) {
        self.recheck_sessions(|status| matches!(status, Status::Blocked(_))).await;
    }

    /// Makes the loaded sessions whose status satisfies `predicate` re-evaluate their settings and queue.
    pub async fn recheck_sessions(&self, predicate: impl Fn(&Status) -> bool) {
        let entries =
            self.list_loaded().into_iter().filter(|session_entry| predicate(&session_entry.state.lock().status));
        // An error means that the session has stopped, so it has no queue to check.
        join_all(
            entries
                .filter_map(|session_entry| session_entry.session())
                .map(|session| async move { session.recheck_queue().await }),
        )
        .await;
    }

    /// Prevents new turns, and returns when the running turns have ended.
    pub async fn drain(&self) {
        self.draining.cancel();
        // A turn that waits for approval resumes under the next daemon.
        let sessions = self
            .list_loaded()
            .into_iter()
            .filter_map(|session_entry| session_entry.session())
            .filter(|session| session.get_pending_approval().is_none());
        // An error means that the session has stopped, so it has no turn to wait for.
        join_all(sessions.map(|session| async move { session.wait_until_idle().await })).await;
    }

    pub async fn close_all(&self) {
        let close_session = |session_entry: Arc<SessionEntry>| async move {
            let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
            self.unload(&session_entry, "the daemon was shut down during this turn; send a message to carry on").await;
        };
        join_all(self.list_loaded().into_iter().map(close_session)).await;
    }

    /// Returns a batch that lists the sessions for the next daemon to recover. Store it last, when no work can start.
    pub fn build_shutdown_record(&self) -> Batch {
        let cached_entries = self.index.lock().list_cached();
        let mut batch = Batch::default();
        let unfinished = cached_entries
            .iter()
            .filter(|session_entry| session_entry.session().is_some() || session_entry.needs_recovery());
        batch.put(UNFINISHED_KEY.into(), &Vec::from_iter(unfinished.map(|session_entry| &session_entry.id)));
        batch
    }

    pub fn is_closing(&self) -> bool {
        self.draining.is_cancelled()
    }

    pub fn list_loaded(&self) -> Vec<Arc<SessionEntry>> {
        self.index.lock().loaded.values().cloned().collect()
    }

    /// The caller must hold `lifecycle_lock`.
    async fn load(self: &Arc<Self>, session_entry: &Arc<SessionEntry>) -> Result<(Session, watch::Receiver<()>)> {
        if self.closing.is_cancelled() {
            return Err(Error::closing());
        }
        if session_entry.session().is_some_and(|session| session.is_transcript_modified()) {
            self.unload(session_entry, "another program changed the transcript").await;
        }
        if let Some(loaded) = &session_entry.state.lock().loaded {
            return Ok((loaded.session.clone(), loaded.changed.subscribe()));
        }
        session_entry.state.lock().status = Status::Idle;
        let registry = self.clone();
        let starting_entry = session_entry.clone();
        let start_session = async {
            let directory_lease =
                self.factory.get().ok_or_else(Error::closing)?.acquire_directory(session_entry).await?;
            let session = tokio::task::spawn_blocking(move || registry.start_session(&starting_entry)).await??;
            Ok::<_, Error>((session, directory_lease))
        };
        let (session, directory_lease) = start_session
            .await
            .inspect_err(|error| session_entry.state.lock().status = Status::Blocked(error.to_string().into()))?;
        let (changed, changes) = watch::channel(());
        session_entry.state.lock().loaded =
            Some(LoadedSession { session: session.clone(), changed, _directory_lease: directory_lease });
        self.index.lock().loaded.insert(session_entry.id.clone(), session_entry.clone());
        Ok((session, changes))
    }

    /// Returns the builder from which the session would be loaded.
    pub fn create_builder(&self, session_entry: &Arc<SessionEntry>) -> Result<Builder> {
        let factory = self.factory.get().ok_or_else(Error::closing)?;
        let builder = factory
            .build_session(session_entry, session_entry.load_workspace()?)
            .transcript(session_entry.transcript_path());
        Ok(match session_entry.record().tools {
            Some(tools) => builder.active_tools(tools),
            None => builder,
        })
    }

    fn start_session(self: &Arc<Self>, session_entry: &Arc<SessionEntry>) -> Result<Session> {
        let _span = tracing::info_span!(parent: None, "session", session_id = %session_entry.id).entered();
        let record = session_entry.record();
        let path = session_entry.transcript_path();
        if record.message_count > 0 && record.idle_fingerprint != FileFingerprint::read_persistent(&path) {
            // A missing transcript must be reported, not recreated.
            let history = History::open(&path)?;
            history.check_integrity()?;
            if history.read_last_seq()? == 0 {
                return Err(Error::from_file_error(
                    &path,
                    "it has been emptied; restore it, or `agent rm` the session",
                ));
            }
        }
        let registry = self.clone();
        let updater = SessionEntryUpdater {
            session_entry: session_entry.clone(),
            on_idle: Box::new(move || registry.spawn_eviction()),
            draining: self.draining.clone(),
        };
        let session = self.create_builder(session_entry)?.extension(updater).start()?;
        session.with_stats(|summary| session_entry.state.lock().record.message_count = summary.message_count);
        Ok(session)
    }

    /// The caller must hold `lifecycle_lock`. Returns how many prompts stay queued.
    pub(super) async fn unload(&self, session_entry: &SessionEntry, reason: &str) -> usize {
        let Some(session) = session_entry.session() else { return 0 };
        if session_entry.is_stopped() || session_entry.is_removed() {
            session.stop(reason).await;
        } else {
            session.suspend(reason).await;
        }
        session_entry.state.lock().loaded = None;
        self.index.lock().loaded.remove(&session_entry.id);
        if session.get_stats().is_idle() && !session.is_transcript_modified() {
            session_entry.record_idle_fingerprint()
        } else {
            session_entry.save_lazily()
        }
        session.get_stats().queued_count
    }

    /// Unloads the session, unless it is in use or is being loaded.
    pub async fn unload_if_inactive(&self, session_entry: &SessionEntry) {
        if let Ok(_lifecycle_guard) = session_entry.lifecycle_lock.try_lock()
            && session_entry.is_inactive()
        {
            self.unload(session_entry, "the session was unloaded").await;
        }
    }

    fn spawn_eviction(self: &Arc<Self>) {
        let registry = self.clone();
        tokio::spawn(async move { registry.evict_idle_sessions(Timestamp::MIN).await });
    }

    /// Unloads the idle sessions that were last used before `cutoff`, or that exceed `MAX_IDLE_SESSIONS`.
    async fn evict_idle_sessions(&self, cutoff: Timestamp) {
        let is_evictable = |session_entry: &SessionEntry| {
            // The state lock is released before the session is queried, because its observer takes the two locks in the
            // opposite order.
            let is_unused = session_entry.state.lock().lease_count == 0;
            is_unused && session_entry.session().is_some_and(|session| session.get_stats().is_idle())
        };
        let mut candidates: Vec<_> =
            self.list_loaded().into_iter().filter(|session_entry| is_evictable(session_entry)).collect();
        candidates
            .sort_by_cached_key(|session_entry| std::cmp::Reverse(session_entry.state.lock().record.last_activity_at));
        for (rank, session_entry) in candidates.iter().enumerate() {
            let is_due = rank >= MAX_IDLE_SESSIONS || session_entry.state.lock().record.last_activity_at < cutoff;
            // `is_busy` is called in every periodic sweep, because it also discards the processes that have exited.
            let is_busy =
                (is_due || cutoff > Timestamp::MIN) && session_entry.session().is_some_and(|session| session.is_busy());
            if is_due
                && !is_busy
                && let Ok(_lifecycle_guard) = session_entry.lifecycle_lock.try_lock()
                && is_evictable(session_entry)
            {
                self.unload(session_entry, "the session was unloaded").await;
            }
        }
    }
}
