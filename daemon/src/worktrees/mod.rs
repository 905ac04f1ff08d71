//! The daemon's git worktrees: their records, and the leases that keep a checkout on disk while a session is loaded.
//!
//! A checkout without a lease can be removed at any time, because the next lease restores it from its snapshot.

mod creation;
mod record;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use agentd_checkpoint::worktree::{Worktree, WorktreeError};
use agentd_harness::Workspace;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

pub use creation::check_worktree_access;
pub use record::WorktreeRecord;

use crate::sessions::{SessionEntry, SessionRegistry};
use crate::store::{Batch, Store};
use crate::{Error, ErrorKind, Result};
use record::{RECORD_PREFIX, format_record_key};

pub struct Worktrees {
    /// The parent of every checkout. The path contains no symbolic link.
    directory: PathBuf,
    store: Store,
    sessions: Arc<SessionRegistry>,
    /// The worktrees that are locked or leased, by name.
    active: Mutex<HashMap<String, Weak<ActiveWorktree>>>,
    /// Held from choosing a name until its record is stored.
    naming_lock: tokio::sync::Mutex<()>,
    /// The names of the worktrees that clean-up should inspect next.
    cleanup_requests: Mutex<BTreeSet<String>>,
    cleanup_signal: Notify,
}

#[derive(Default)]
struct ActiveWorktree {
    operation_lock: Arc<tokio::sync::Mutex<()>>,
    lease_count: AtomicUsize,
}

/// Exclusive access to a worktree's record and git state. No lease can begin while it exists.
pub struct WorktreeGuard {
    pub record: WorktreeRecord,
    active: Arc<ActiveWorktree>,
    _operation_guard: OwnedMutexGuard<()>,
}

/// Prevents the removal of a checkout.
pub struct WorktreeLease {
    name: String,
    active: Arc<ActiveWorktree>,
    worktrees: Arc<Worktrees>,
}

impl Worktrees {
    pub fn new(directory: PathBuf, store: Store, sessions: Arc<SessionRegistry>) -> Self {
        Self {
            directory,
            store,
            sessions,
            active: Mutex::default(),
            naming_lock: Default::default(),
            cleanup_requests: Mutex::default(),
            cleanup_signal: Notify::new(),
        }
    }

    /// Returns every record, newest first.
    pub fn list_records(&self) -> Result<Vec<WorktreeRecord>> {
        let mut records = self.store.scan::<WorktreeRecord>(RECORD_PREFIX).collect::<Result<Vec<_>>>()?;
        records.sort_by_key(|record| std::cmp::Reverse(record.created_at));
        Ok(records)
    }

    /// Returns the name of the worktree that `path` is in, if it is in one.
    pub fn parse_name<'a>(&self, path: &'a Path) -> Option<&'a str> {
        path.strip_prefix(&self.directory).ok()?.iter().next()?.to_str()
    }

    /// Gives a workspace inside a worktree that worktree's project.
    pub fn resolve_workspace(&self, mut workspace: Workspace) -> Result<Workspace> {
        if let Some(name) = self.parse_name(&workspace.cwd)
            && let Some(record) = self.load_record(name)?
        {
            workspace.worktree = Some(record.to_paths());
            workspace.project = Some(record.worktree.repository.root);
        }
        Ok(workspace)
    }

    /// Returns the sessions whose directory is in the worktree `name`.
    pub fn list_sessions(&self, name: &str) -> Vec<Arc<SessionEntry>> {
        let mut sessions = self.sessions.list_all();
        sessions
            .retain(|session_entry| !session_entry.is_removed() && self.parse_name(&session_entry.cwd()) == Some(name));
        sessions
    }

    /// Waits for other operations on the worktree `name`. Returns `None` if it has no record.
    pub async fn lock(&self, name: &str) -> Result<Option<WorktreeGuard>> {
        let active = self.get_active(name);
        let operation_guard = active.operation_lock.clone().lock_owned().await;
        Ok(self.load_record(name)?.map(|record| WorktreeGuard { record, active, _operation_guard: operation_guard }))
    }

    /// Leases the worktree that `directory` is in, if it is in one, and restores its checkout if that was removed.
    pub async fn acquire_lease(self: &Arc<Self>, directory: &Path) -> Result<Option<WorktreeLease>> {
        let Some(name) = self.parse_name(directory) else { return Ok(None) };
        let Some(mut guard) = self.lock(name).await? else { return Ok(None) };
        if guard.record.is_discarded {
            guard.record.is_discarded = false;
            self.save_record(&guard.record).await?;
        }
        let lease = self.start_lease(name);
        for warning in guard.ensure_checkout(directory).await? {
            tracing::warn!(worktree = name, warning, "the restored worktree lacks a file");
        }
        Ok(Some(lease))
    }

    pub async fn save_record(&self, record: &WorktreeRecord) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(format_record_key(record.worktree.name()), record);
        self.store.commit(batch).await
    }

    pub async fn remove_record(&self, guard: WorktreeGuard) -> Result<()> {
        let mut batch = Batch::default();
        batch.remove(format_record_key(guard.record.worktree.name()));
        self.store.commit(batch).await
    }

    /// Makes clean-up inspect the worktree that `directory` is in, if it is in one.
    pub fn request_cleanup(&self, directory: &Path) {
        if let Some(name) = self.parse_name(directory) {
            self.cleanup_requests.lock().insert(name.into());
            self.cleanup_signal.notify_one();
        }
    }

    /// Waits for [`Self::request_cleanup`], and returns the names that were requested since the previous call.
    pub async fn wait_for_cleanup_requests(&self) -> BTreeSet<String> {
        self.cleanup_signal.notified().await;
        std::mem::take(&mut self.cleanup_requests.lock())
    }

    fn load_record(&self, name: &str) -> Result<Option<WorktreeRecord>> {
        self.store.get(&format_record_key(name))
    }

    fn get_active(&self, name: &str) -> Arc<ActiveWorktree> {
        let mut active_by_name = self.active.lock();
        active_by_name.retain(|_, active| active.strong_count() > 0);
        let active = active_by_name.get(name).and_then(Weak::upgrade).unwrap_or_default();
        active_by_name.insert(name.into(), Arc::downgrade(&active));
        active
    }

    /// The caller must hold the worktree's guard, unless the worktree has no record yet.
    fn start_lease(self: &Arc<Self>, name: &str) -> WorktreeLease {
        let active = self.get_active(name);
        active.lease_count.fetch_add(1, Ordering::SeqCst);
        WorktreeLease { name: name.into(), active, worktrees: self.clone() }
    }
}

impl WorktreeGuard {
    pub fn is_leased(&self) -> bool {
        self.active.lease_count.load(Ordering::SeqCst) > 0
    }

    /// Runs `operation` on the blocking thread pool.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Worktree) -> Result<T, WorktreeError> + Send + 'static,
    ) -> Result<T> {
        let worktree = self.record.worktree.clone();
        Ok(tokio::task::spawn_blocking(move || operation(&worktree)).await??)
    }

    /// Creates the checkout unless it exists, with `directory` in it, which git omits if it has no tracked file.
    async fn ensure_checkout(&self, directory: &Path) -> Result<Vec<String>> {
        let path = directory.to_owned();
        self.run_blocking(move |worktree| {
            if worktree.has_checkout() {
                return Ok(Vec::new());
            }
            let warnings = worktree.ensure_checkout()?;
            std::fs::create_dir_all(&path).map_err(|source| WorktreeError::Io { path, source })?;
            Ok(warnings)
        })
        .await
    }
}

impl Drop for WorktreeLease {
    fn drop(&mut self) {
        if self.active.lease_count.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.worktrees.request_cleanup(&self.worktrees.directory.join(&self.name));
        }
    }
}

impl From<WorktreeError> for Error {
    fn from(error: WorktreeError) -> Self {
        let kind = if matches!(error, WorktreeError::Io { .. }) { ErrorKind::Storage } else { ErrorKind::NotReady };
        kind.with_message(error)
    }
}
