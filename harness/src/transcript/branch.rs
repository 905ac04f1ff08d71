//! Reads the current branch of a transcript: the entries that no rewind has discarded.

use jiff::Timestamp;

use super::{History, TranscriptError};
use crate::{Entry, EntryKind, Outcome, PromptId, PromptOrigin};

/// A prompt that started a turn, and that a session can be rewound to.
#[derive(Clone, Debug, PartialEq)]
pub struct RewindPoint {
    /// The sequence number of the entry that started the turn.
    pub seq: u64,
    /// The prompt's id. It is lower than `seq` if the prompt was queued.
    pub prompt_id: PromptId,
    /// The time at which the turn started.
    pub time: Timestamp,
    /// The prompt, as it was typed.
    pub text: String,
    /// The prompt's sender.
    pub origin: PromptOrigin,
}

/// A turn whose end a backward scan has passed, and whose start it has not reached.
struct OpenTurn {
    first_prompt_id: PromptId,
    has_changed_context: bool,
}

impl History {
    /// Returns the entries that no rewind has discarded, newest first.
    pub fn iter_branch_newest_first(&self) -> impl Iterator<Item = Result<Entry, TranscriptError>> + '_ {
        let mut first_discarded_seq = u64::MAX;
        self.iter_newest_first().filter(move |entry| {
            let Ok(entry) = entry else { return true };
            // A pruned range can begin before the rewind's target, and may then hold a reset of this branch.
            if entry.first_seq() >= first_discarded_seq {
                return false;
            }
            if let EntryKind::Rewind { to, .. } = entry.kind {
                first_discarded_seq = to;
            }
            true
        })
    }

    /// Returns the rewind points of the current branch, newest first.
    pub fn iter_rewind_points(&self) -> impl Iterator<Item = Result<RewindPoint, TranscriptError>> + '_ {
        select_rewind_points(self.iter_branch_newest_first())
    }

    /// Like [`Self::iter_rewind_points`], with the points that a rewind has discarded.
    pub(crate) fn iter_all_rewind_points(&self) -> impl Iterator<Item = Result<RewindPoint, TranscriptError>> + '_ {
        select_rewind_points(self.iter_newest_first())
    }
}

/// Selects the first prompt of each turn that has ended. A command counts only if it changed the context, and did not
/// run inside another turn. `entries` is newest first.
fn select_rewind_points(
    entries: impl Iterator<Item = Result<Entry, TranscriptError>>,
) -> impl Iterator<Item = Result<RewindPoint, TranscriptError>> {
    let mut open_turns: Vec<OpenTurn> = Vec::new();
    let mut select_point = move |entry: Entry| {
        let is_command = matches!(entry.kind, EntryKind::Command { .. });
        match entry.kind {
            EntryKind::TurnEnd { prompts, outcome, .. } if outcome != Outcome::Withdrawn => {
                open_turns.push(OpenTurn { first_prompt_id: *prompts.first()?, has_changed_context: false });
                None
            }
            EntryKind::User { text, origin, queued } | EntryKind::Command { text, origin, queued } => {
                let prompt_id = queued.unwrap_or(entry.seq);
                let index = open_turns.iter().position(|turn| turn.first_prompt_id == prompt_id)?;
                let turn = open_turns.remove(index);
                let is_point = !is_command || turn.has_changed_context && open_turns.is_empty();
                is_point.then_some(RewindPoint { seq: entry.seq, prompt_id, time: entry.time, text, origin })
            }
            EntryKind::Assistant { .. }
            | EntryKind::Context { .. }
            | EntryKind::Reset { .. }
            | EntryKind::Compaction { .. } => {
                for turn in &mut open_turns {
                    turn.has_changed_context = true;
                }
                None
            }
            // No turn spans these entries, but the start of an open turn may have been discarded or pruned.
            EntryKind::Rewind { .. } | EntryKind::Pruned { .. } => {
                open_turns.clear();
                None
            }
            _ => None,
        }
    };
    entries.filter_map(move |entry| entry.map(&mut select_point).transpose())
}
