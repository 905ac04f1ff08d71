//! Keeps a message that the server rejects from failing every later request.
//!
//! A rejection that no repair fixes only appends a marker, because its cause may be a setting that the user then
//! corrects. If a later request is rejected too, a repair omits the messages between the last reply and the marker.

use std::sync::Arc;

use super::Turn;
use super::compaction::{SUMMARY_PREFIX, create_user_message, list_pinned_messages};
use crate::model::ModelError;
use crate::{BoxError, ConversationSnapshot, EntryKind, Message, ToolResult};

const MARKER: &str = "The server rejected the request that ended here, so it got no reply.";
const OMISSION_NOTE: &str = "Messages that the server rejected were left out here. Any tool calls took effect.";
const OMITTED_RESULT: &str = "The call ran, but its output is left out, because the server rejected it.";

/// The messages to omit, among those that no accepted request has contained.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// Prompts, context and the output of tool calls.
    Input,
    /// Also the last reply, and a summary.
    InputAndReply,
}

impl Scope {
    pub fn describe_change(self) -> &'static str {
        match self {
            Self::Input => "The prompts and tool output that were rejected earlier are left out of the context",
            Self::InputAndReply => {
                "The messages that were rejected earlier, and the reply before them, are left out of the context"
            }
        }
    }
}

/// A replacement for the messages up to the marker. It has not been applied to the conversation yet.
pub(super) struct Omission {
    marker_index: usize,
    replacement: Vec<Arc<Message>>,
    omits_latest_request: bool,
}

impl Omission {
    /// Returns `None` if no request has been rejected since the model's last reply.
    pub fn prepare(turn: &Turn, scope: Scope) -> Option<Self> {
        let journal = turn.shared.journal.lock();
        let state = &journal.conversation.state;
        let (start_index, marker_index) = find_rejected_range(&state.messages)?;
        let mut replacement = state.messages[..start_index].to_vec();
        let rejected = &state.messages[start_index..marker_index];
        if scope == Scope::Input {
            replacement.extend(rejected.iter().filter_map(omit_input));
        }
        let latest_request = state.latest_request.clone().map(create_user_message);
        let later_messages = &state.messages[marker_index + 1..];
        let omits_latest_request = latest_request
            .as_ref()
            .is_some_and(|request| rejected.contains(request) && !later_messages.contains(request));
        replacement.push(create_user_message(OMISSION_NOTE.into()));
        // Extensions do not add their pinned instructions again.
        let retained = [&replacement, later_messages].concat();
        replacement
            .extend(list_pinned_messages(state, &retained).filter(|pinned| Some(pinned) != latest_request.as_ref()));
        Some(Self { marker_index, replacement, omits_latest_request })
    }

    /// Returns the context after the omission. It uses the live `state`, which an immediate command may have extended.
    pub fn build_messages(&self, state: &ConversationSnapshot) -> Vec<Arc<Message>> {
        [&self.replacement, &state.messages[self.marker_index + 1..]].concat()
    }

    pub fn commit(self, turn: &Turn) -> Result<(), BoxError> {
        let mut journal = turn.shared.journal.lock();
        let state = &journal.conversation.state;
        let checkpoint = Box::new(ConversationSnapshot {
            messages: self.build_messages(state),
            latest_request: state.latest_request.clone().filter(|_| !self.omits_latest_request),
            unread_count: 0,
            ..state.clone()
        });
        let tokens_before = journal.conversation.estimated_tokens;
        journal.append(EntryKind::Compaction { summary: OMISSION_NOTE.into(), tokens_before, checkpoint })?;
        Ok(())
    }
}

/// Appends the marker, and returns `rejection` with the user's next step.
pub(super) fn record_rejection(turn: &Arc<Turn>, rejection: ModelError) -> Result<ModelError, BoxError> {
    let is_repeated = find_rejected_range(&turn.shared.journal.lock().conversation.state.messages).is_some();
    turn.create_context("session").add_context(MARKER)?;
    let next_step = if is_repeated {
        "omitting the messages that were rejected earlier did not help, so check the model's settings, or start an \
         empty conversation with `/new`"
    } else {
        "if the server rejects the next request too, the messages since the last reply are left out of the context"
    };
    Ok(rejection.map_message(|cause| format!("{cause}; {next_step}")))
}

/// Returns the index of the model's last reply (0 without one), and that of the last marker after it.
fn find_rejected_range(messages: &[Arc<Message>]) -> Option<(usize, usize)> {
    let is_reply = |message: &Arc<Message>| matches!(**message, Message::Assistant { model: Some(_), .. });
    let is_marker = |message: &Arc<Message>| matches!(&**message, Message::User { text } if text == MARKER);
    let start_index = messages.iter().rposition(is_reply).unwrap_or(0);
    Some((start_index, start_index + messages[start_index..].iter().rposition(is_marker)?))
}

/// Returns what remains of `message` under [`Scope::Input`]. A tool call must keep a result.
fn omit_input(message: &Arc<Message>) -> Option<Arc<Message>> {
    match &**message {
        Message::Assistant { .. } => Some(message.clone()),
        Message::User { text } if text.starts_with(SUMMARY_PREFIX) => Some(message.clone()),
        Message::User { .. } | Message::Image(_) => None,
        Message::ToolResult(result) => {
            let result = ToolResult { text: OMITTED_RESULT.into(), images: Vec::new(), ..result.clone() };
            Some(Arc::new(Message::ToolResult(result)))
        }
    }
}
