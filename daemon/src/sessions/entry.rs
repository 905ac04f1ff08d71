//! A session's registry entry: its stored record, and the state that exists only in memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentd_harness::confine::Permissions;
use agentd_harness::{
    Admission, EntryKind, Environment, Event, Extension, Prompt, PromptId, PromptOrigin, Session, Status, Workspace,
};
use agentd_harness_state::files::FileFingerprint;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{DirectoryLease, ModelChoice, SessionRecord};
use crate::Result;
use crate::config::Settings;
use crate::ids::{Account, SessionId};
use crate::store::{Batch, CommitFuture, Store};

pub struct SessionEntry {
    pub id: SessionId,
    directory: Arc<Path>,
    store: Store,
    pub(super) state: Mutex<EntryState>,
    /// Held while the session is loaded, unloaded, stopped or removed, so that those never overlap.
    pub lifecycle_lock: tokio::sync::Mutex<()>,
    /// The transcript's length after the last pruning. The lock is held while pruning.
    pub pruned_len: tokio::sync::Mutex<u64>,
}

pub(super) struct EntryState {
    pub record: SessionRecord,
    /// Read from the store on first use after a restart.
    pub env: Option<Arc<Environment>>,
    pub status: Status,
    pub loaded: Option<LoadedSession>,
    pub client_count: u32,
    /// The number of calls and clients that are using the loaded session.
    pub lease_count: u32,
    /// The prompts whose callers wait for the turn's result. `None` is a prompt that is still being sent.
    pub waiters: Vec<Option<PromptId>>,
    /// The number of `waiters` that have no terminal on which to answer an approval request.
    pub noninteractive_waiter_count: u32,
    /// The account of the latest turn. Prompts that the session's processes send are charged to it too.
    pub job: Option<Account>,
    pub removed: bool,
}

pub(super) struct LoadedSession {
    pub session: Session,
    /// Tells attached clients that the name, model or number of clients changed.
    pub changed: watch::Sender<()>,
    pub _directory_lease: Option<DirectoryLease>,
}

/// A session as `list` shows it.
pub struct SessionView {
    pub record: SessionRecord,
    pub status: Status,
    pub client_count: u32,
}

impl SessionEntry {
    pub(super) fn new(
        record: SessionRecord,
        env: Option<Arc<Environment>>,
        directory: Arc<Path>,
        store: Store,
    ) -> Arc<Self> {
        let id = record.id.clone();
        let state = EntryState {
            record,
            env,
            status: Status::Idle,
            loaded: None,
            client_count: 0,
            lease_count: 0,
            waiters: Vec::new(),
            noninteractive_waiter_count: 0,
            job: None,
            removed: false,
        };
        Arc::new(Self {
            id,
            directory,
            store,
            state: Mutex::new(state),
            lifecycle_lock: Default::default(),
            pruned_len: Default::default(),
        })
    }

    pub fn transcript_path(&self) -> PathBuf {
        self.directory.join(format!("{}.jsonl", self.id))
    }

    /// Returns the directory that stores long command output.
    pub fn output_directory(&self) -> PathBuf {
        self.directory.join(format!("{}.output", self.id))
    }

    pub fn record(&self) -> SessionRecord {
        self.state.lock().record.clone()
    }

    pub fn name(&self) -> String {
        self.state.lock().record.name.clone()
    }

    pub fn cwd(&self) -> PathBuf {
        self.state.lock().record.cwd.clone()
    }

    /// Whether the session has no client, turn, queued prompt or process.
    pub fn is_inactive(&self) -> bool {
        let is_leased = self.state.lock().lease_count > 0;
        !is_leased && self.session().is_none_or(|session| session.get_stats().is_idle() && !session.is_busy())
    }

    pub fn parent(&self) -> Option<SessionId> {
        self.state.lock().record.parent.clone()
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().record.stopped
    }

    pub fn is_removed(&self) -> bool {
        self.state.lock().removed
    }

    /// Returns whether a client is attached, or a caller waits for a prompt that satisfies `matches_prompt`.
    pub fn is_observed(&self, matches_prompt: impl Fn(Option<PromptId>) -> bool) -> bool {
        let state = self.state.lock();
        state.client_count > 0 || state.waiters.iter().copied().any(matches_prompt)
    }

    pub fn is_noninteractive(&self) -> bool {
        self.state.lock().noninteractive_waiter_count > 0
    }

    pub fn resolve_permissions(&self, settings: &Settings) -> Permissions {
        self.state.lock().record.permissions.unwrap_or(settings.permissions)
    }

    pub fn current_account(&self) -> Option<Account> {
        self.state.lock().job.clone()
    }

    /// Restores the account of a run that was in progress when the previous daemon exited.
    pub fn restore_account(&self, account: Account) {
        self.state.lock().job = Some(account);
    }

    /// Makes the session re-evaluate its queue, after any load in progress has finished.
    pub async fn recheck_queue(self: Arc<Self>) {
        drop(self.lifecycle_lock.lock().await);
        if let Some(session) = self.session() {
            // An error means that the session has stopped, so it has no queue to check.
            let _ = session.recheck_queue().await;
        }
    }

    pub fn to_view(&self) -> SessionView {
        let state = self.state.lock();
        let variable = state.record.model.key_variable.as_ref();
        let missing_key = variable.filter(|key| !state.env.as_ref().is_some_and(|env| env.contains_key(&key.name)));
        let status = match (&state.status, missing_key) {
            _ if state.record.stopped => Status::Stopped,
            (Status::Idle, Some(key)) => Status::Blocked(key.format_missing_error().into()),
            (status, _) => status.clone(),
        };
        SessionView { record: state.record.clone(), status, client_count: state.client_count }
    }

    pub fn load_workspace(&self) -> Result<Workspace> {
        let mut state = self.state.lock();
        let env = match &state.env {
            Some(env) => env.clone(),
            None => super::environment::intern_environment(
                self.store.get(&state.record.environment_key())?.unwrap_or_default(),
            ),
        };
        state.env = Some(env.clone());
        Ok(state.record.to_workspace(env))
    }

    /// Returns the session, if it is loaded.
    pub fn session(&self) -> Option<Session> {
        self.state.lock().loaded.as_ref().map(|loaded| loaded.session.clone())
    }

    /// Notifies attached clients that the session's metadata has changed.
    pub fn notify_clients(&self) {
        self.state.lock().notify_clients();
    }

    /// Changes the record immediately. The future completes when the change is on disk.
    pub fn update(&self, change: impl FnOnce(&mut SessionRecord)) -> CommitFuture {
        self.update_with(Batch::default(), change)
    }

    /// Like `update`, but stores the record atomically with `batch`.
    pub(super) fn update_with(&self, batch: Batch, change: impl FnOnce(&mut SessionRecord)) -> CommitFuture {
        let mut state = self.state.lock();
        change(&mut state.record);
        state.notify_clients();
        self.store.commit(state.add_to_batch(batch))
    }

    /// Changes the model choice, unless `change` fails. `change` runs under the entry's lock, so it must not use the
    /// entry.
    pub fn choose_model<T>(&self, change: impl FnOnce(&mut ModelChoice) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        let mut choice = state.record.model.clone();
        let result = change(&mut choice)?;
        if choice != state.record.model {
            state.record.model = choice;
            state.notify_clients();
            self.store.write_batched(state.build_batch());
        }
        Ok(result)
    }

    /// Returns whether the transcript may contain unfinished work.
    pub(super) fn needs_recovery(&self) -> bool {
        let fingerprint = FileFingerprint::read_persistent(&self.transcript_path());
        let EntryState { record, loaded, .. } = &*self.state.lock();
        loaded.is_none() && (!record.stopped || record.is_single_prompt) && record.idle_fingerprint != fingerprint
    }

    /// Records that the transcript, as it is now, holds no outstanding work.
    pub(super) fn record_idle_fingerprint(&self) {
        let fingerprint = FileFingerprint::read_persistent(&self.transcript_path());
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.record.idle_fingerprint, fingerprint) != fingerprint {
            self.store.write_deferred(state.build_batch());
        }
    }

    pub(super) fn save_lazily(&self) {
        self.store.write_deferred(self.state.lock().build_batch());
    }
}

impl EntryState {
    pub fn notify_clients(&self) {
        if let Some(loaded) = &self.loaded {
            loaded.changed.send_replace(());
        }
    }

    fn build_batch(&self) -> Batch {
        self.add_to_batch(Batch::default())
    }

    fn add_to_batch(&self, mut batch: Batch) -> Batch {
        if !self.removed {
            batch.put(self.record.key(), &self.record);
        }
        batch
    }
}

/// Copies a loaded session's events into its entry, so that `list` never has to query the session.
pub(super) struct SessionEntryUpdater {
    pub session_entry: Arc<SessionEntry>,
    /// Called when the session may have become idle.
    pub on_idle: Box<dyn Fn() + Send + Sync>,
    pub draining: CancellationToken,
}

impl Extension for SessionEntryUpdater {
    fn name(&self) -> &str {
        "registry"
    }

    fn admit_prompt(&self, _: &Prompt) -> Admission {
        if self.draining.is_cancelled() { Admission::Defer } else { Admission::Accept }
    }

    fn observe_event(&self, event: &Event) {
        self.session_entry.store.changes.send_if_modified(|()| matches!(event, Event::Entry(_) | Event::Status(_)));
        match event {
            Event::Entry(entry) => {
                if matches!(entry.get_started_prompt(), Some((_, PromptOrigin::User)))
                    && self.session_entry.state.lock().record.job.is_some()
                {
                    drop(self.session_entry.update(|record| record.job = None));
                }
                let EntryState { record, job, status, .. } = &mut *self.session_entry.state.lock();
                if let Some((_, origin)) = entry.get_started_prompt() {
                    // A command that runs concurrently with a job's turn does not change the turn's account.
                    if origin.job_id().is_some()
                        || matches!(entry.kind, EntryKind::User { .. })
                        || !matches!(status, Status::Running | Status::Waiting(_))
                    {
                        *job = Account::from_origin(origin);
                    }
                }
                record.message_count += u64::from(entry.is_message());
                if !matches!(entry.kind, EntryKind::Session { .. }) {
                    record.last_activity_at = entry.time;
                }
            }
            // Unloading stops the actor, but not the session.
            Event::Status(Status::Stopped) => self.session_entry.state.lock().status = Status::Idle,
            Event::Status(status) => {
                self.session_entry.state.lock().status = status.clone();
                if *status == Status::Idle {
                    (self.on_idle)();
                }
            }
            Event::Text(_) | Event::Reasoning(_) | Event::ToolStart(_) | Event::Output(_) | Event::Retry { .. } => {}
        }
    }
}
