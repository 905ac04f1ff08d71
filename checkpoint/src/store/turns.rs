//! The checkpoints around tool calls, and the record at the end of a turn.

use std::path::Path;
use std::time::SystemTime;

use super::{Limits, Store};
use crate::blobs::Blobs;
use crate::changes::{ChangeSet, Entry};
use crate::diff::{PatchDetail, build_diff};
use crate::error::{Error, Result};
use crate::git::{normalize_changes, split_git_path};
use crate::ingest::Progress;
use crate::path::RelativePath;
use crate::project::Project;
use crate::records::{Author, Record, RecordKind, Summary};
use crate::repository::get_tracker_path;
use crate::tracker::{CallScope, Event, RefreshOptions, Tracker};

impl Store {
    /// Takes a checkpoint that belongs to no call, to learn whether one can be taken.
    pub fn prepare(&self, project: &Project, limits: Limits, progress: &Progress) -> Result<()> {
        self.with_checkpoint(project, limits, progress, &[], |_, _| Ok(()))
    }

    /// Makes the project's state durable, and attributes later changes to `author` until [`Store::end_call`]. If the
    /// call can change only one file, `file` names it, without symbolic links.
    pub fn begin_call(
        &self,
        project: &Project,
        author: &Author,
        file: Option<&Path>,
        limits: Limits,
        progress: &Progress,
    ) -> Result<()> {
        let file = file.and_then(|file| project.to_relative(file));
        self.with_checkpoint(project, limits, progress, file.as_slice(), |tracker, blobs| {
            if tracker.state.open_turns.get(&author.session_id).is_some_and(|turn| turn.author != *author) {
                self.record_turn(tracker, blobs, &author.session_id, false)?;
            }
            let scope = file.clone().map_or(CallScope::Anywhere, CallScope::File);
            tracker.record(Event::BeginCall { author: author.clone(), scope, time: SystemTime::now() })?;
            tracker.sync(blobs)
        })
    }

    /// Takes the checkpoint after a call. New content that does not fit is reported as uncovered, so that the rest of
    /// the call can still be undone.
    pub fn end_call(&self, project: &Project, session_id: &str, limits: Limits) -> Result<()> {
        let progress = Progress::default();
        let result = self.with_checkpoint(project, limits, &progress, &[], |tracker, _| {
            tracker.record(Event::EndCall { session_id: session_id.into() })
        });
        let Err(Error::StoreFull { .. } | Error::TooLarge { .. }) = result else { return result };
        self.with_tracker(project, |tracker, blobs| {
            // Half of the free space is left, so that the next checkpoint can still be taken.
            let options = self.build_refresh_options(limits, &progress);
            let free_store_bytes = options.free_store_bytes / 2;
            tracker.refresh(blobs, RefreshOptions { allows_partial: true, free_store_bytes, ..options })?;
            tracker.record(Event::EndCall { session_id: session_id.into() })
        })
    }

    /// Ends the session's open turn, and returns its record if it changed anything. A call that is still running, as
    /// after an interrupt or a crash, is ended first.
    pub fn end_turn(
        &self,
        project: &Project,
        session_id: &str,
        is_seen: bool,
        limits: Limits,
    ) -> Result<Option<Record>> {
        if !self.has_tracker(project) {
            return Ok(None);
        }
        let is_call_running = self.with_tracker(project, |tracker, _| {
            Ok(tracker.state.open_turns.get(session_id).is_some_and(|turn| turn.running_call.is_some()))
        })?;
        // The earlier calls are recorded even if the last one cannot be.
        let call_result = if is_call_running { self.end_call(project, session_id, limits) } else { Ok(()) };
        let record =
            self.with_tracker(project, |tracker, blobs| self.record_turn(tracker, blobs, session_id, is_seen))?;
        *self.used_bytes.lock() = None;
        call_result.map(|()| record)
    }

    /// Notes that a crash interrupted the session's turn, so that the changes found next may be anyone's.
    pub fn mark_crashed(&self, project: &Project, session_id: &str) -> Result<()> {
        if !self.has_tracker(project) {
            return Ok(());
        }
        self.with_tracker(project, |tracker, _| tracker.record(Event::MarkCrashed { session_id: session_id.into() }))
    }

    fn has_tracker(&self, project: &Project) -> bool {
        get_tracker_path(&self.get_repository_directory(project), project).exists()
    }

    /// Returns the paths that checkpoints of `project` omit because of their size or because they cannot be read.
    pub fn list_omitted_files(&self, project: &Project) -> Result<Vec<String>> {
        self.with_tracker(project, |tracker, _| {
            let is_omitted = |path: &RelativePath, entry: &Entry| {
                matches!(entry, Entry::Excluded { is_ignored: false, .. })
                    && !self.private_directories.contains(&project.to_absolute(path))
            };
            let omitted = tracker.state.manifest.iter().filter(|(path, node)| is_omitted(path, &node.entry));
            Ok(omitted.map(|(path, _)| path.to_string()).collect())
        })
    }

    /// Refreshes the tracker and runs `operation` on it. If the store is full, old records are evicted first.
    fn with_checkpoint(
        &self,
        project: &Project,
        limits: Limits,
        progress: &Progress,
        forced_paths: &[RelativePath],
        operation: impl Fn(&mut Tracker, &Blobs) -> Result<()>,
    ) -> Result<()> {
        let mut target_bytes = limits.max_bytes;
        loop {
            let result = self.with_tracker(project, |tracker, blobs| {
                tracker
                    .refresh(blobs, RefreshOptions { forced_paths, ..self.build_refresh_options(limits, progress) })?;
                operation(tracker, blobs)
            });
            if !matches!(result, Err(Error::StoreFull { .. })) || target_bytes == 0 {
                return result;
            }
            // Each attempt frees twice as much as the one before, starting with an eighth of the limit.
            target_bytes =
                target_bytes.saturating_sub((limits.max_bytes - target_bytes).max(limits.max_bytes.div_ceil(8)));
            if !self.evict_to_size(target_bytes, project)? {
                target_bytes = 0;
            }
        }
    }

    fn record_turn(
        &self,
        tracker: &mut Tracker,
        blobs: &Blobs,
        session_id: &str,
        is_seen: bool,
    ) -> Result<Option<Record>> {
        let Some(turn) = tracker.state.open_turns.get(session_id) else { return Ok(None) };
        let mut changes = turn.changes.clone();
        normalize_changes(&tracker.project, &mut changes, &tracker.state.manifest, blobs)?;
        let is_imported = |path: &&RelativePath| {
            let identity = tracker.state.manifest.get(*path).and_then(|node| node.identity);
            identity.is_some_and(|file| turn.imported_files.contains(&file)) && split_git_path(path).is_none()
        };
        changes.imported_paths = changes.by_path.keys().filter(is_imported).cloned().collect();
        let mut record = None;
        // Build output is not worth a record of its own.
        let is_notable = |path: &RelativePath| {
            let is_ignored =
                |state: &Option<Entry>| matches!(state, None | Some(Entry::Excluded { is_ignored: true, .. }));
            split_git_path(path).is_some()
                || changes.get_net_change(path).is_some_and(|change| {
                    change.after.is_none() || !is_ignored(&change.before) || !is_ignored(&change.after)
                })
        };
        if changes.by_path.keys().any(is_notable) {
            let draft = self.draft_record(&tracker.project, blobs, RecordKind::Turn, &turn.author, &changes)?;
            let is_empty = draft.summary == Summary::default();
            record = Some(self.lock_records()?.add(Record { is_seen: is_seen || is_empty, ..draft })?);
        }
        tracker.record(Event::EndTurn { session_id: session_id.into() })?;
        // Otherwise a power failure could reopen a call, which would then claim the user's later edits.
        tracker.sync(blobs)?;
        Ok(record)
    }

    /// Stores `changes` durably, and returns a record of them that is not in the list yet.
    pub(super) fn draft_record(
        &self,
        project: &Project,
        blobs: &Blobs,
        kind: RecordKind,
        author: &Author,
        changes: &ChangeSet,
    ) -> Result<Record> {
        let summary = build_diff(project, blobs, changes, PatchDetail::None)?.summarize();
        let content = blobs.store_value(changes)?;
        blobs.sync()?;
        Ok(Record {
            id: self.lock_records()?.generate_id(),
            number: 0,
            kind,
            author: author.clone(),
            project: project.clone(),
            time: SystemTime::now(),
            summary,
            is_seen: true,
            changes: content,
        })
    }
}
