//! Creates a transcript from a prefix of another transcript.

use std::path::Path;

use super::{History, Transcript, TranscriptError};
use crate::conversation::Conversation;
use crate::{EntryKind, Outcome, Usage};

impl History {
    /// Copies this history to a new file at `path`. Active and queued prompts belong to the original session, so the
    /// copy records them as ended.
    pub fn fork_to_file(&self, path: &Path) -> Result<(), TranscriptError> {
        let to_transcript_error = |source| TranscriptError::Io { path: path.into(), source };
        let mut file = super::open_private_file(path).map_err(to_transcript_error)?;
        std::io::copy(&mut self.create_reader(0), &mut file).map_err(to_transcript_error)?;
        let (mut copy, entries) = Transcript::open(path)?;
        let conversation = Conversation::from_entries(&entries);
        let queued_prompts = conversation.state.queue.iter().map(|(id, _)| *id).collect();
        for (prompts, outcome) in
            [(conversation.list_active_prompt_ids(), Outcome::Completed), (queued_prompts, Outcome::Withdrawn)]
        {
            if !prompts.is_empty() {
                let error = if outcome == Outcome::Withdrawn {
                    Some("it stays with the original session".into())
                } else {
                    None
                };
                copy.append(EntryKind::TurnEnd { prompts, outcome, reason: None, error, usage: Usage::default() })?;
            }
        }
        super::TranscriptStorage::from_file(path, file, true).sync().map_err(to_transcript_error)
    }
}
