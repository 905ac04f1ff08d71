//! Undo, redo and apply. Each makes all of its changes or none, also across a crash.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::{Limits, Store, read_changes};
use crate::blobs::Blobs;
use crate::changes::{Change, ChangeSet, DEFAULT_FILE_MODE, Entry, State, is_directory, is_excluded};
use crate::error::{PathContext, Result};
use crate::git::{normalize_changes, split_git_path};
use crate::ingest::Progress;
use crate::journal::{Journal, sync_parent};
use crate::manifest::get_state;
use crate::path::RelativePath;
use crate::plan::{Plan, plan_changes};
use crate::project::Project;
use crate::records::{Author, Record, RecordKind};
use crate::repository::create_private_directory;
use crate::restore::{remove_temporary_files, write_steps};
use crate::tracker::{RefreshOptions, Tracker};

/// One version of a path, as git stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileVersion {
    /// The path does not exist.
    Absent,
    /// A regular file.
    File {
        /// The content.
        bytes: Vec<u8>,
        /// Whether the file is executable.
        is_executable: bool,
    },
    /// A symbolic link, with its target.
    Symlink(Vec<u8>),
}

/// A change to make in [`Store::apply`].
#[derive(Clone, Debug)]
pub struct FileUpdate {
    /// The path, relative to the project's root.
    pub path: PathBuf,
    /// The version that the change started from.
    pub base: FileVersion,
    /// The version that the change produced.
    pub result: FileVersion,
}

/// The result of an undo, a redo or an apply.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The record of what was changed.
    pub record: Record,
    /// What was left as it is, and why.
    pub warnings: Vec<String>,
}

struct Transaction<'a> {
    project: &'a Project,
    kind: RecordKind,
    author: &'a Author,
    force: bool,
    limits: Limits,
}

impl Store {
    /// Reverts `records`, which are oldest first and belong to `project`. Reverting one undo is a redo. Other edits
    /// stay; where they conflict, nothing is changed, unless `force` is set.
    pub fn revert(
        &self,
        project: &Project,
        records: &[Record],
        author: &Author,
        force: bool,
        limits: Limits,
    ) -> Result<Outcome> {
        let ids: Vec<_> = records.iter().map(|record| record.id).collect();
        let kind = match records {
            [Record { id, kind: RecordKind::Undo(_), .. }] => RecordKind::Redo(*id),
            _ => RecordKind::Undo(ids.clone()),
        };
        // Undoing a redo reverses exactly that redo, which restores any edit that it overwrote.
        let redo = self.lock_records()?.find_redo(&ids);
        let transaction = Transaction { project, kind, author, force, limits };
        let records = redo.as_ref().map_or(records, std::slice::from_ref);
        let outcome = self.run_transaction(transaction, |blobs| Ok(read_changes(blobs, records)?.into_inverse()))?;
        self.lock_records()?.mark_seen(ids)?;
        Ok(outcome)
    }

    /// Merges `updates` into `project`, with the guarantees of [`Store::revert`]. The record keeps `label`.
    pub fn apply(
        &self,
        project: &Project,
        updates: Vec<FileUpdate>,
        label: String,
        author: &Author,
        force: bool,
        limits: Limits,
    ) -> Result<Outcome> {
        let transaction = Transaction { project, kind: RecordKind::Apply(label), author, force, limits };
        self.run_transaction(transaction, |blobs| {
            let mut changes = ChangeSet::default();
            let mut emptied_directories = Vec::new();
            for FileUpdate { path, base, result } in updates {
                let change = Change { before: store_version(blobs, base)?, after: store_version(blobs, result)? };
                let path = parse_update_path(&path)?;
                if change.after.is_none() {
                    // A directory that still has files in it stays.
                    emptied_directories.extend(path.iter_ancestors());
                }
                changes.by_path.insert(path, vec![change]);
            }
            // Git lists a file that replaces a directory as a new file.
            for directory in emptied_directories {
                let removal = Change { before: None, after: None };
                for change in changes.by_path.entry(directory).or_insert(vec![removal]) {
                    change.before.get_or_insert(Entry::Directory { mode: 0 });
                }
            }
            Ok(changes)
        })
    }

    /// Completes the transactions that a crash interrupted. Call it before any other method.
    pub fn recover(&self, read_limits: impl Fn() -> Limits) -> Result<()> {
        // The directory exists only after the first transaction.
        let Ok(entries) = fs::read_dir(self.directory.join("pending")) else { return Ok(()) };
        let mut result = Ok(());
        for entry in entries {
            let path = entry.with_path(&self.directory)?.path();
            let mut pending = None;
            Journal::<Record>::open(&path, |record| pending = Some(record))?;
            if let Some(record) = pending
                && !self.lock_records()?.by_id.contains_key(&record.id)
            {
                let project = record.project.clone();
                result = result.and(self.with_tracker(&project, |tracker, blobs| {
                    self.commit(tracker, blobs, record, read_limits()).map(drop)
                }));
            }
            fs::remove_file(&path).with_path(&path)?;
        }
        result
    }

    fn run_transaction(
        &self,
        Transaction { project, kind, author, force, limits }: Transaction,
        build_changes: impl FnOnce(&Blobs) -> Result<ChangeSet>,
    ) -> Result<Outcome> {
        self.with_tracker(project, |tracker, blobs| {
            let changes = build_changes(blobs)?;
            // The plan decides what is overwritten, so it does not depend on events.
            tracker.distrust_watcher();
            self.refresh_paths(tracker, blobs, &changes, limits, true)?;
            let manifest = &tracker.state.manifest;
            let Plan { mut steps, warnings } = plan_changes(project, blobs, manifest, &changes, force)?;
            let mut normalized = steps.clone();
            normalize_changes(project, &mut normalized, manifest, blobs)?;
            steps.git_objects = normalized.git_objects;
            let record = self.draft_record(project, blobs, kind, author, &steps)?;

            let pending_directory = self.directory.join("pending");
            create_private_directory(&pending_directory)?;
            let pending_path = pending_directory.join(project.compute_key());
            let mut pending = Journal::open(&pending_path, drop)?;
            pending.append(&record)?;
            pending.sync()?;
            let result = self.commit(tracker, blobs, record, limits);
            fs::remove_file(&pending_path).with_path(&pending_path)?;
            sync_parent(&pending_path)?;
            Ok(Outcome { record: result?, warnings })
        })
    }

    /// Makes the record's changes and adds it to the list. After an error, the changes made so far are reverted.
    fn commit(&self, tracker: &mut Tracker, blobs: &Blobs, record: Record, limits: Limits) -> Result<Record> {
        let steps: ChangeSet = blobs.read_value(record.changes)?;
        let result = self.write_remaining_steps(tracker, blobs, &steps, limits);
        let result = result.and_then(|()| self.lock_records()?.add(record));
        if result.is_err()
            && let Err(error) = self.write_remaining_steps(tracker, blobs, &steps.into_inverse(), limits)
        {
            tracing::error!(%error, "cannot revert an incomplete undo");
        }
        result
    }

    /// Skips the steps that are done, and the paths that someone has edited since a crash.
    fn write_remaining_steps(
        &self,
        tracker: &mut Tracker,
        blobs: &Blobs,
        steps: &ChangeSet,
        limits: Limits,
    ) -> Result<()> {
        remove_temporary_files(&tracker.project, steps.by_path.keys());
        self.refresh_paths(tracker, blobs, steps, limits, false)?;
        let mut remaining = Vec::new();
        for (path, changes) in &steps.by_path {
            let current = get_state(&tracker.state.manifest, path);
            for Change { before, after } in changes {
                // A change of type removes the path first, and a directory gets its mode last.
                let is_half_done = match current {
                    None => is_directory(before) != is_directory(after),
                    _ => is_directory(&current) && (is_directory(before) || is_directory(after)),
                };
                let is_pending = current == *before || is_half_done || is_excluded(&current) && is_excluded(before);
                if is_pending && current != *after {
                    remaining.push((path.clone(), Change { before: current.clone(), after: after.clone() }));
                }
            }
        }
        write_steps(&tracker.project, blobs, &remaining)?;
        self.refresh_paths(tracker, blobs, steps, limits, false)
    }

    /// Takes a checkpoint that covers the paths in `changes` even if they are ignored now. It may exceed the size
    /// limit, since a full store must not prevent an undo.
    fn refresh_paths(
        &self,
        tracker: &mut Tracker,
        blobs: &Blobs,
        changes: &ChangeSet,
        limits: Limits,
        is_attributed: bool,
    ) -> Result<()> {
        let is_covered = |change: &Change| {
            [&change.before, &change.after].iter().any(|state| state.is_some() && !is_excluded(state))
        };
        let covered = changes.by_path.iter().filter(|(_, changes)| changes.iter().any(is_covered));
        let forced_paths: Vec<_> = covered.map(|(path, _)| path.clone()).collect();
        let progress = Progress::default();
        let options = RefreshOptions {
            forced_paths: &forced_paths,
            free_store_bytes: limits.max_bytes / 4,
            allows_partial: true,
            is_attributed,
            ..self.build_refresh_options(limits, &progress)
        };
        tracker.refresh(blobs, options)
    }
}

fn store_version(blobs: &Blobs, version: FileVersion) -> Result<State> {
    Ok(match version {
        FileVersion::Absent => None,
        FileVersion::File { bytes, is_executable } => {
            let mode = if is_executable { 0o755 } else { DEFAULT_FILE_MODE };
            Some(Entry::File { content: blobs.store_bytes(&bytes)?, mode })
        }
        FileVersion::Symlink(target) => Some(Entry::Symlink { target: target.into() }),
    })
}

/// A crafted git tree can hold any name, so a path that leaves the project or enters a git directory is refused.
fn parse_update_path(path: &Path) -> Result<RelativePath> {
    let names = path.components().map(|component| match component {
        Component::Normal(name) => Some(name.as_bytes()),
        _ => None,
    });
    let parsed = names.collect::<Option<Vec<_>>>().map(|names| RelativePath::new(names.join(&b'/')));
    let parsed = parsed.filter(|parsed| !parsed.is_root() && split_git_path(parsed).is_none());
    parsed.ok_or_else(|| std::io::Error::other("it is not a file inside the project")).with_path(path)
}
