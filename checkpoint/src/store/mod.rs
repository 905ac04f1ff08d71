//! The store's public operations.
//!
//! Its directory holds `records`, a `pending/` file for each undo in progress, and `repositories/KEY/`. A repository's
//! lock is always taken before that of the records.

mod eviction;
mod transactions;
mod turns;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::blobs::Blobs;
use crate::changes::ChangeSet;
use crate::diff::{Diff, PatchDetail, build_diff};
use crate::error::Result;
use crate::ingest::Progress;
use crate::project::Project;
use crate::records::{Record, Records};
use crate::repository::{Repository, create_private_directory};
use crate::tracker::{RefreshOptions, Tracker};

pub use transactions::{FileUpdate, FileVersion, Outcome};

/// The bounds of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The size on disk.
    pub max_bytes: u64,
    /// How long a record is kept, if it has been seen.
    pub retention: Duration,
}

/// Checkpoints of any number of projects. It touches no file until it is used.
pub struct Store {
    directory: PathBuf,
    private_directories: Vec<PathBuf>,
    /// Keyed by directory. `None` means that the repository is not loaded.
    repositories: Mutex<HashMap<PathBuf, Arc<Mutex<Option<Repository>>>>>,
    records: Mutex<Option<Records>>,
    /// The size on disk. `None` means that it must be measured.
    used_bytes: Mutex<Option<u64>>,
}

impl Store {
    /// Creates a store in `directory`. No checkpoint covers `private_directories`, one of which should contain it.
    pub fn new(directory: impl Into<PathBuf>, private_directories: Vec<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            private_directories,
            repositories: Mutex::default(),
            records: Mutex::default(),
            used_bytes: Mutex::default(),
        }
    }

    /// Returns the records that `predicate` selects, oldest first, each with whether it is reverted now.
    pub fn list_records(&self, predicate: impl Fn(&Record) -> bool) -> Result<Vec<(Record, bool)>> {
        if !self.directory.exists() {
            return Ok(Vec::new());
        }
        let records = self.lock_records()?;
        let reverted_ids = records.list_reverted_ids();
        let selected = records.by_id.values().filter(|record| predicate(record));
        Ok(selected.map(|record| (record.clone(), reverted_ids.contains(&record.id))).collect())
    }

    /// Allows the records that `predicate` selects to be evicted.
    pub fn mark_seen(&self, predicate: impl Fn(&Record) -> bool) -> Result<()> {
        if !self.directory.exists() {
            return Ok(());
        }
        let mut records = self.lock_records()?;
        let ids = records.by_id.values().filter(|record| predicate(record)).map(|record| record.id).collect();
        records.mark_seen(ids)
    }

    /// Describes the combined changes of `records`, which are oldest first and belong to one project.
    pub fn build_diff(&self, records: &[Record], detail: PatchDetail) -> Result<Diff> {
        let Some(Record { project, .. }) = records.last() else { return Ok(Diff::default()) };
        self.with_repository(&self.get_repository_directory(project), |repository| {
            build_diff(project, &repository.blobs, &read_changes(&repository.blobs, records)?, detail)
        })
    }

    /// Frees the memory and the watches of projects that have not been used for `idle_time`.
    pub fn unload_idle_projects(&self, idle_time: Duration) {
        let mut repositories = self.repositories.lock();
        // Only this map can hand out a reference, so a repository without other references is not in use.
        repositories.retain(|_, slot| {
            let Some(repository) = Arc::get_mut(slot).map(Mutex::get_mut) else { return true };
            repository.as_mut().is_some_and(|repository| {
                repository.unload_idle_trackers(idle_time);
                !repository.trackers.is_empty()
            })
        });
        if repositories.is_empty()
            && let Some(mut records) = self.records.try_lock()
        {
            *records = None;
        }
    }

    fn get_repository_directory(&self, project: &Project) -> PathBuf {
        self.directory.join("repositories").join(project.compute_repository_key())
    }

    fn lock_records(&self) -> Result<MappedMutexGuard<'_, Records>> {
        let mut guard = self.records.lock();
        let records = match guard.take() {
            Some(records) => records,
            None => {
                create_private_directory(&self.directory)?;
                Records::open(&self.directory.join("records"))?
            }
        };
        Ok(MutexGuard::map(guard, |slot| slot.insert(records)))
    }

    fn with_repository<T>(&self, directory: &Path, operation: impl FnOnce(&mut Repository) -> Result<T>) -> Result<T> {
        let slot = self.repositories.lock().entry(directory.into()).or_default().clone();
        let mut guard = slot.lock();
        // After a panic the slot stays empty, so the state is read from disk again.
        let mut repository = guard.take().map_or_else(|| Repository::open(directory), Ok)?;
        let written_bytes = repository.blobs.written_bytes();
        let result = operation(&mut repository);
        if let Some(used_bytes) = &mut *self.used_bytes.lock() {
            *used_bytes += repository.blobs.written_bytes() - written_bytes;
        }
        *guard = directory.exists().then_some(repository);
        result
    }

    fn with_tracker<T>(
        &self,
        project: &Project,
        operation: impl FnOnce(&mut Tracker, &Blobs) -> Result<T>,
    ) -> Result<T> {
        self.with_repository(&self.get_repository_directory(project), |repository| {
            let (tracker, blobs) = repository.load_tracker(project)?;
            operation(tracker, blobs)
        })
    }

    fn build_refresh_options<'a>(&'a self, limits: Limits, progress: &'a Progress) -> RefreshOptions<'a> {
        RefreshOptions {
            max_store_bytes: limits.max_bytes,
            free_store_bytes: limits.max_bytes.saturating_sub(self.get_used_bytes()),
            private_directories: &self.private_directories,
            progress,
            forced_paths: &[],
            allows_partial: false,
            is_attributed: true,
        }
    }
}

fn read_changes(blobs: &Blobs, records: &[Record]) -> Result<ChangeSet> {
    let mut changes = ChangeSet::default();
    for record in records {
        changes.append(blobs.read_value(record.changes)?);
    }
    Ok(changes)
}
