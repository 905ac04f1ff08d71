//! Keeps the store within its limits, oldest first. A record that the user has not seen is kept.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Limits, Store};
use crate::changes::ChangeSet;
use crate::error::{PathContext, Result};
use crate::project::Project;
use crate::records::RecordId;
use crate::repository::{Repository, TRACKER_EXTENSION, get_tracker_path};
use crate::tracker::TrackerState;

enum Evictable {
    Record(RecordId),
    /// The manifest of a project, which keeps the content of all its files in the store.
    Tracker(PathBuf),
}

struct Candidate {
    time: SystemTime,
    repository_directory: PathBuf,
    item: Evictable,
}

/// Another thread can remove an entry meanwhile, so an error only makes the listing shorter.
fn list_directory(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn list_tracker_paths(repository_directory: &Path) -> Vec<PathBuf> {
    let paths = list_directory(repository_directory).map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == TRACKER_EXTENSION)).collect()
}

fn measure_directory(directory: &Path) -> u64 {
    let measure_entry = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => measure_directory(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    list_directory(directory).map(measure_entry).sum()
}

impl Store {
    /// Returns the size of the store on disk.
    pub fn get_used_bytes(&self) -> u64 {
        *self.used_bytes.lock().get_or_insert_with(|| measure_directory(&self.directory))
    }

    /// Evicts what is older than the retention period, and then the oldest until the store fits.
    pub fn enforce_limits(&self, limits: Limits) -> Result<()> {
        let mut candidates = self.list_candidates(None)?;
        candidates.retain(|candidate| candidate.time.elapsed().is_ok_and(|age| age >= limits.retention));
        self.evict(&candidates)?;
        self.evict_until(limits.max_bytes, self.list_candidates(None)?)
    }

    /// Evicts until the store is at most `target_bytes`, but keeps the manifest of `project`. Returns whether it is.
    pub(super) fn evict_to_size(&self, target_bytes: u64, project: &Project) -> Result<bool> {
        let directory = self.get_repository_directory(project);
        let candidates = self.list_candidates(Some(&get_tracker_path(&directory, project)))?;
        // Versions that were replaced between turns belong to no record.
        for entry in list_directory(&self.directory.join("repositories")) {
            self.with_repository(&entry.path(), |repository| self.collect_garbage(repository, &entry.path()))?;
        }
        self.evict_until(target_bytes, candidates)?;
        Ok(self.get_used_bytes() <= target_bytes)
    }

    /// Records share content, so what one frees is known only afterwards. The batches therefore double in size.
    fn evict_until(&self, target_bytes: u64, candidates: Vec<Candidate>) -> Result<()> {
        let mut remaining = &candidates[..];
        let mut batch_size = candidates.len().div_ceil(16);
        while self.get_used_bytes() > target_bytes && !remaining.is_empty() {
            let (batch, rest) = remaining.split_at(batch_size.min(remaining.len()));
            self.evict(batch)?;
            remaining = rest;
            batch_size *= 2;
        }
        Ok(())
    }

    /// Returns what may be evicted, oldest first.
    fn list_candidates(&self, kept_tracker_path: Option<&Path>) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for (record, _) in self.list_records(|record| record.is_seen)? {
            let repository_directory = self.get_repository_directory(&record.project);
            candidates.push(Candidate { time: record.time, repository_directory, item: Evictable::Record(record.id) });
        }
        for entry in list_directory(&self.directory.join("repositories")) {
            for path in list_tracker_paths(&entry.path()).into_iter().filter(|path| Some(&**path) != kept_tracker_path)
            {
                // A file without metadata has just been evicted.
                if let Ok(time) = path.metadata().and_then(|metadata| metadata.modified()) {
                    candidates.push(Candidate {
                        time,
                        repository_directory: entry.path(),
                        item: Evictable::Tracker(path),
                    });
                }
            }
        }
        candidates.sort_by_key(|candidate| candidate.time);
        Ok(candidates)
    }

    fn evict(&self, candidates: &[Candidate]) -> Result<()> {
        let record_ids = candidates.iter().filter_map(|candidate| match candidate.item {
            Evictable::Record(id) => Some(id),
            Evictable::Tracker(_) => None,
        });
        let record_ids: HashSet<_> = record_ids.collect();
        if !record_ids.is_empty() {
            self.lock_records()?.remove(&record_ids)?;
            tracing::info!(record_count = record_ids.len(), "checkpoints evicted");
        }
        for directory in candidates.iter().map(|candidate| &candidate.repository_directory).collect::<BTreeSet<_>>() {
            self.with_repository(directory, |repository| {
                for candidate in candidates.iter().filter(|candidate| candidate.repository_directory == *directory) {
                    if let Evictable::Tracker(path) = &candidate.item
                        && with_state(repository, path, |state| state.open_turns.is_empty())?
                    {
                        repository.trackers.remove(path);
                        fs::remove_file(path).with_path(path)?;
                    }
                }
                self.collect_garbage(repository, directory)
            })?;
        }
        Ok(())
    }

    fn collect_garbage(&self, repository: &mut Repository, directory: &Path) -> Result<()> {
        let records = self.list_records(|record| self.get_repository_directory(&record.project) == directory)?;
        let tracker_paths = list_tracker_paths(directory);
        if records.is_empty() && tracker_paths.is_empty() {
            fs::remove_dir_all(directory).with_path(directory)?;
        } else {
            let mut live_contents = HashSet::new();
            for (record, _) in records {
                live_contents.insert(record.changes);
                live_contents.extend(repository.blobs.read_value::<ChangeSet>(record.changes)?.iter_contents());
            }
            for path in tracker_paths {
                with_state(repository, &path, |state| live_contents.extend(state.iter_contents()))?;
            }
            repository.blobs.retain(live_contents)?;
        }
        *self.used_bytes.lock() = None;
        Ok(())
    }
}

fn with_state<T>(repository: &Repository, path: &Path, operation: impl FnOnce(&TrackerState) -> T) -> Result<T> {
    Ok(match repository.trackers.get(path) {
        Some((tracker, _)) => operation(&tracker.state),
        None => operation(&TrackerState::read(path)?.0),
    })
}
