//! Writes text for the user, for the model, or for both.

use super::Context;
use crate::{BoxError, Choice, EntryKind, ImageAttachment, Level, Part};

impl Context {
    /// Answers the prompt with `text`. The user sees it, and the model does not.
    pub fn reply_to_user(&self, text: impl Into<String>) -> Result<(), BoxError> {
        self.reply_with_choices(text, Vec::new())
    }

    /// Like [`Self::reply_to_user`], with `choices` that a client can show as a menu.
    pub fn reply_with_choices(&self, text: impl Into<String>, choices: Vec<Choice>) -> Result<(), BoxError> {
        let text = text.into();
        let format_choice = |choice: &Choice| {
            let command = choice.command.lines().next().unwrap_or_default();
            format!("\n  {}: {command:.60}{}", choice.label, if choice.draft { "…" } else { "" })
        };
        let reply = choices.iter().map(format_choice).fold(text.clone(), |reply, line| reply + &line);
        self.append(EntryKind::Notice { level: Level::Info, text, choices })?;
        self.turn.record.lock().replies.push(reply);
        Ok(())
    }

    /// Shows progress to the user. `text` is not part of the prompt's replies.
    pub fn report_progress(&self, text: impl Into<String>) -> Result<(), BoxError> {
        self.append(EntryKind::Notice { level: Level::Progress, text: text.into(), choices: Vec::new() })
    }

    /// Shows the user a problem that does not end the turn.
    pub fn warn(&self, text: impl Into<String>) -> Result<(), BoxError> {
        self.append(EntryKind::Notice { level: Level::Warning, text: text.into(), choices: Vec::new() })
    }

    /// Adds `replies`, which the user has already been shown, to the turn's result.
    pub fn append_replies(&self, replies: Vec<String>) {
        self.turn.record.lock().replies.extend(replies);
    }

    /// Appends an assistant message without a model request. The user and the model both see it.
    pub fn append_assistant_message(&self, text: impl Into<String>) -> Result<(), BoxError> {
        let text = text.into();
        self.append(EntryKind::Assistant { content: vec![Part::text(&text)], model: None, usage: None })?;
        self.turn.record.lock().replies.push(text);
        Ok(())
    }

    /// Gives the model `text`, which the user is not shown.
    pub fn add_context(&self, text: impl Into<String>) -> Result<(), BoxError> {
        self.append(EntryKind::Context { source: self.source.to_string(), text: text.into(), is_request: false })
    }

    /// Attaches an image to the latest prompt.
    pub fn add_image(&self, attachment: ImageAttachment) -> Result<(), BoxError> {
        self.append(EntryKind::Image(attachment))
    }

    /// Gives the model the prompt that a command expands to. Compaction keeps it verbatim, as the latest request.
    pub fn expand_command(&self, text: impl Into<String>) -> Result<(), BoxError> {
        self.append(EntryKind::Context { source: self.source.to_string(), text: text.into(), is_request: true })
    }

    /// Like [`Self::add_context`], but `text` survives compaction until this extension replaces it, or removes it with
    /// `None`.
    pub fn set_pinned_instructions(&self, text: Option<String>) -> Result<(), BoxError> {
        self.append(EntryKind::PinnedInstructions { source: self.source.to_string(), text })
    }

    /// Inserts `text` before the prompts that the model has not answered yet. `pinned_instructions` replaces the pinned
    /// instructions of `source`, and `details` is stored in the transcript.
    pub fn inject_context(
        &self,
        source: &str,
        text: String,
        pinned_instructions: String,
        details: serde_json::Value,
    ) -> Result<(), BoxError> {
        let is_changed = {
            let journal = self.turn.shared.journal.lock();
            pinned_instructions != journal.conversation.state.pinned_instructions.get(source).map_or("", String::as_str)
        };
        self.append(EntryKind::InjectedContext {
            source: source.into(),
            text,
            pinned_instructions: is_changed.then_some(pinned_instructions),
            details,
        })
    }
}
