//! Reads the conversation, and changes which parts of it the model receives.

use super::Context;
use crate::session::request::{get_or_record_system_sections, join_sections};
use crate::transcript::History;
use crate::{BoxError, EntryKind};

impl Context {
    /// Returns a snapshot of the transcript.
    pub fn get_history(&self) -> History {
        self.turn.shared.journal.lock().transcript.history().clone()
    }

    /// Returns the sequence number at which the user's last started message was submitted. Commands do not count.
    pub fn last_user_message_seq(&self) -> u64 {
        self.turn.shared.journal.lock().conversation.state.last_user_message_seq
    }

    /// Returns the sequence number of the transcript's last entry. A prompt that is submitted later has a greater one.
    pub fn last_entry_seq(&self) -> u64 {
        self.turn.shared.journal.lock().transcript.last_seq()
    }

    /// Returns the number of model replies in this conversation.
    pub fn response_count(&self) -> u64 {
        self.turn.shared.journal.lock().conversation.state.response_count
    }

    /// Returns the text of the latest request to the model, including its steering prompts.
    pub fn latest_request(&self) -> Option<String> {
        self.turn.shared.journal.lock().conversation.state.latest_request.clone()
    }

    /// Rebuilds the system prompt and tells the model what changed. Returns the sources of the changed sections.
    pub fn reload_instructions(&self) -> Result<Vec<String>, BoxError> {
        let sections = self.turn.shared.build_system_sections();
        let mut journal = self.turn.shared.journal.lock();
        let changes = journal.conversation.diff_sections(&sections);
        if !changes.is_empty() {
            journal.append(EntryKind::System { sections })?;
        }
        Ok(changes.into_iter().map(|change| change.source).collect())
    }

    /// Excludes this turn's prompt, replies and tool results from later requests. The transcript keeps them.
    pub fn exclude_turn_from_context(&self) -> Result<(), BoxError> {
        self.append(EntryKind::TurnExcluded)
    }

    /// Starts an empty conversation. The previous conversation stays in the transcript.
    pub(crate) async fn reset_conversation(&self) -> Result<(), BoxError> {
        for extension in &self.turn.shared.extensions {
            extension.before_reset(&self.turn.create_context(extension.name())).await?;
        }
        let mut journal = self.turn.shared.journal.lock();
        let checkpoint = Box::new(journal.conversation.to_reset_snapshot());
        journal.append(EntryKind::Reset { checkpoint })?;
        Ok(())
    }

    /// Waits until every entry appended so far is on disk.
    pub async fn sync(&self) -> Result<(), BoxError> {
        Ok(self.turn.shared.journal.sync().await?)
    }

    /// Returns the conversation's system prompt. The prompt is recorded now if no request has recorded it yet.
    pub fn get_system_prompt(&self) -> Result<String, BoxError> {
        Ok(join_sections(&get_or_record_system_sections(&self.turn)?))
    }
}
