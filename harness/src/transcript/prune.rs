//! Removes old unattended turns from a transcript. Each consecutive range of them becomes one entry with the resulting
//! conversation state, so every retained entry keeps its sequence number and its context.

use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::{History, Transcript, TranscriptError, TranscriptStorage};
use crate::conversation::Conversation;
use crate::{Entry, EntryKind, PromptOrigin};

/// The number of user-requested turns that are retained after each user turn. Agents can prompt each other indefinitely.
const MAX_USER_REQUESTED_TURNS: usize = 100;
/// The copy is synced in chunks, because one large sync would delay every other sync on the disk.
const SYNC_CHUNK_BYTES: u64 = 1 << 20;

/// A pruned transcript in a temporary file. Dropping this value deletes the file.
pub struct PrunedCopy {
    file: NamedTempFile,
    original: History,
}

impl PrunedCopy {
    /// Returns the path at which the pruned copy of `transcript` is written. A crash can leave a file there.
    pub fn get_path(transcript: &Path) -> PathBuf {
        transcript.with_added_extension("pruning")
    }
}

impl History {
    /// Writes a pruned copy. The last `retained_bytes` and the entries after `settled_seq` are not changed.
    /// Returns `None` if the copy would not be smaller.
    pub(crate) fn create_pruned_copy(
        &self,
        retained_bytes: u64,
        settled_seq: u64,
        is_user_requested: impl Fn(&PromptOrigin) -> bool,
    ) -> Result<Option<PrunedCopy>, TranscriptError> {
        let prunable =
            self.slice_before_offset(self.len().saturating_sub(retained_bytes))?.slice_through(settled_seq)?;
        let ranges = find_unattended_ranges(&prunable, is_user_requested)?;
        if ranges.is_empty() || !self.storage().is_file() {
            return Ok(None);
        }
        self.check_integrity()?;
        let path = PrunedCopy::get_path(self.storage().path());
        let to_transcript_error = |error| self.storage().wrap_error(error);
        // The file exists only if an earlier attempt crashed.
        let _ = std::fs::remove_file(&path);
        let file = super::open_private_file(&path).map_err(to_transcript_error)?;
        let mut file = NamedTempFile::from_parts(file, TempPath::try_from_path(path).map_err(to_transcript_error)?);
        let mut conversation = Conversation::default();
        let mut ranges = ranges.into_iter().peekable();
        let mut copied_offset = 0;
        let mut last_reset_seq = 0;
        for entry in prunable.iter_oldest_first() {
            let entry = entry?;
            conversation.apply(&entry);
            if entry.is_reset() {
                last_reset_seq = entry.seq;
            }
            let Some(start_seq) = ranges.next_if(|range| *range.end() == entry.seq).map(|range| *range.start()) else {
                continue;
            };
            let body = conversation.to_pruned_entry(start_seq, last_reset_seq >= start_seq);
            let line = super::serialize_entry(&Entry { kind: body, ..entry }).map_err(to_transcript_error)?;
            let (start, end) = (prunable.find_offset_after(start_seq - 1)?, prunable.find_offset_after(entry.seq)?);
            if (line.len() as u64) < end - start {
                io::copy(
                    &mut self.create_reader(copied_offset).take(start - copied_offset).chain(&line[..]),
                    &mut file,
                )
                .map_err(to_transcript_error)?;
                copied_offset = end;
            }
        }
        if copied_offset == 0 {
            return Ok(None);
        }
        self.copy_remainder(copied_offset, &mut file).map_err(to_transcript_error)?;
        Ok(Some(PrunedCopy { file, original: self.clone() }))
    }

    fn copy_remainder(&self, offset: u64, file: &mut NamedTempFile) -> io::Result<()> {
        let mut remainder = self.create_reader(offset);
        while io::copy(&mut (&mut remainder).take(SYNC_CHUNK_BYTES), file)? == SYNC_CHUNK_BYTES {
            file.as_file().sync_data()?;
        }
        file.as_file().sync_data()
    }
}

impl Transcript {
    /// Appends the entries that were written since `copy` was made, and renames `copy` over the transcript.
    /// Existing snapshots keep reading the old file.
    pub fn replace_with(&mut self, copy: PrunedCopy) -> Result<(), TranscriptError> {
        let PrunedCopy { mut file, original } = copy;
        let storage = self.history.storage().clone();
        let replace_file = || {
            if !storage.is_same_storage(original.storage()) || !storage.is_unmodified(self.history.len()) {
                return Err(io::Error::other("it was changed while it was being pruned"));
            }
            self.history.copy_remainder(original.len(), &mut file)?;
            let len = file.as_file().metadata()?.len();
            // The storage is marked as new, because the rename must be on disk before the next entry is durable.
            Ok(History::new(TranscriptStorage::from_file(storage.path(), file.persist(storage.path())?, true), len))
        };
        self.history = replace_file().map_err(|error| storage.wrap_error(error))?;
        Ok(())
    }
}

/// Returns the sequence ranges of the turns that can be pruned. The turn before a retained turn is also retained,
/// because the user may have replied to it.
fn find_unattended_ranges(
    history: &History,
    is_user_requested: impl Fn(&PromptOrigin) -> bool,
) -> Result<Vec<RangeInclusive<u64>>, TranscriptError> {
    // Each element holds the first sequence number of a turn, and whether the turn is retained.
    let mut turns = vec![(1, true)];
    let mut conversation = Conversation::default();
    let mut requested_turn_count = 0;
    for entry in history.iter_oldest_first() {
        let entry = entry?;
        let sender = match &entry.kind {
            EntryKind::Queued(prompt) => Some(&prompt.origin),
            _ => entry.get_started_prompt().map(|(_, origin)| origin),
        };
        if matches!(entry.kind, EntryKind::Pruned { .. }) || sender.is_some() && conversation.is_between_turns() {
            turns.push((entry.first_seq(), false));
        }
        // An answer after the expiry time is the automatic denial, and does not come from the user.
        let is_user_answer = matches!(entry.kind, EntryKind::Answer { .. })
            && conversation.approval.as_ref().is_some_and(|(request, _)| entry.time < request.expires_at);
        let is_rewind = matches!(entry.kind, EntryKind::Rewind { .. });
        let is_from_user = is_user_answer || is_rewind || sender.is_some_and(|origin| origin.job_id().is_none());
        let is_requested_turn = entry.get_started_prompt().is_some_and(|(_, origin)| is_user_requested(origin));
        requested_turn_count = if is_from_user { 0 } else { requested_turn_count + usize::from(is_requested_turn) };
        if let Some((_, is_retained)) = turns.last_mut() {
            *is_retained |= is_from_user || is_requested_turn && requested_turn_count <= MAX_USER_REQUESTED_TURNS;
        }
        conversation.apply(&entry);
    }
    let unattended_groups =
        turns.chunk_by(|left, right| left.1 == right.1).filter(|group| group.len() > 1 && !group[0].1);
    Ok(unattended_groups.map(|group| group[0].0..=group[group.len() - 1].0 - 1).collect())
}
