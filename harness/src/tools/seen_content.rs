//! Decides whether the model has seen all the content that a `write` would replace.

use std::path::Path;
use std::sync::Arc;

use crate::file_view::{FileRecord, subtract_ranges};
use crate::model::Secrets;
use crate::{Context, Message, Part, ToolCall};

/// A copy of the conversation's evidence about one file, for use on a blocking thread.
pub(super) struct SeenContent {
    record: Option<FileRecord>,
    messages: Vec<Arc<Message>>,
    /// The number of the model response that made the current call.
    response_number: u64,
}

impl SeenContent {
    /// `path` is absolute, and has no symbolic links.
    pub fn from_context(cx: &Context, path: &Path) -> Self {
        let journal = cx.turn.shared.journal.lock();
        let state = &journal.conversation.state;
        Self {
            record: state.file_records.find_record(path).cloned(),
            messages: state.messages.clone(),
            response_number: state.response_count,
        }
    }

    /// Returns the record of the file, if it describes `content`.
    pub fn find_current_record(&self, content: &[u8]) -> Option<&FileRecord> {
        self.record.as_ref().filter(|record| record.view.matches_content(content))
    }

    /// Fails with the cause and the next step, unless the model has seen all of `content` except its `secrets`.
    pub fn check_fully_seen(&self, path: &Path, content: &[u8], secrets: &Secrets) -> Result<(), String> {
        match self.check_record(content, secrets) {
            Err(_) if self.is_in_tool_output(path, &secrets.redact_bytes(content)) => Ok(()),
            result => result,
        }
    }

    fn check_record(&self, content: &[u8], secrets: &Secrets) -> Result<(), String> {
        let Some(record) = &self.record else {
            if content.is_empty() {
                return Ok(());
            }
            return Err("it exists and you have not read it; `read` it first, or change it with `edit`".into());
        };
        if !record.view.matches_content(content) {
            return Err("it has changed since it was read; `read` it again, and keep those changes".into());
        }
        // A value that was masked, and is no longer a known secret, stays unseen until it is read again.
        if let Some(range) = subtract_ranges(&record.view.unseen_ranges, &secrets.find_key_ranges(content)).first() {
            let line_number = memchr::memchr_iter(b'\n', &content[..range.start.min(content.len())]).count() + 1;
            return Err(format!(
                "you have read only part of it; `read` the rest with offset={line_number}, or change it with `edit`"
            ));
        }
        if record.read_in_response == self.response_number && !content.is_empty() {
            return Err("you made this call before you had the result of `read`; check that result, then call \
                        `write` again"
                .into());
        }
        Ok(())
    }

    /// Whether a call that names the file returned exactly `content` after the record's last update. That covers
    /// `cat`, and an extension that overrides `read`.
    fn is_in_tool_output(&self, path: &Path, content: &[u8]) -> bool {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let mentions_file = |call: &ToolCall| {
            let arguments = call.arguments.as_object().into_iter().flat_map(|fields| fields.values());
            arguments.filter_map(|value| value.as_str()).any(|text| text.contains(&*file_name))
        };
        let recorded_response = self.record.as_ref().map_or(0, |record| record.updated_in_response);
        let mut response_number = self.response_number;
        let mut matching_call_ids = Vec::new();
        for message in self.messages.iter().rev() {
            match &**message {
                _ if response_number <= recorded_response => break,
                // The model has not received the results of the current response's calls.
                Message::ToolResult(result) if response_number < self.response_number && !result.is_error => {
                    if result.text.as_bytes().trim_ascii_end() == content.trim_ascii_end() {
                        matching_call_ids.push(&result.call_id);
                    }
                }
                Message::Assistant { content: parts, model: Some(_) } => {
                    if Part::iter_tool_calls(parts)
                        .any(|call| matching_call_ids.contains(&&call.id) && mentions_file(call))
                    {
                        return true;
                    }
                    matching_call_ids.clear();
                    response_number -= 1;
                }
                _ => {}
            }
        }
        false
    }
}
