//! The typed events of a session. Subscribers receive them in order, without loss, outside the transcript's lock, and
//! before the session continues. After a crash the same events are derived again from the transcript.

use std::sync::Arc;

use agentd_harness::{Builder, Entry, EntryKind, Event, Part, PromptId, PromptOrigin, Status, TurnEndReason, Usage};
use jiff::Timestamp;

#[derive(Clone, Copy)]
pub enum SessionEvent<'a> {
    PromptQueued {
        prompt_id: PromptId,
        origin: &'a PromptOrigin,
    },
    PromptStarted {
        prompt_id: PromptId,
        origin: &'a PromptOrigin,
        is_shell_command: bool,
        time: Timestamp,
    },
    UsageRecorded {
        model: &'a str,
        usage: Usage,
        time: Timestamp,
    },
    ReplyRecorded {
        content: &'a [Part],
    },
    /// The turn's messages were removed from the context.
    TurnExcluded,
    ApprovalRequested,
    ApprovalAnswered,
    ApprovedCallStarted,
    /// A call is about to be authorized and run. This event is not stored.
    ToolCallStarted,
    ToolCallFinished {
        is_error: bool,
    },
    TurnEnded(EndedTurn<'a>),
    /// This event is not stored.
    StatusChanged(&'a Status),
}

#[derive(Clone, Copy)]
pub struct EndedTurn<'a> {
    pub prompt_ids: &'a [PromptId],
    pub reason: TurnEndReason,
    /// The text for the user. Control flow uses `reason`.
    pub error: Option<&'a str>,
    pub usage: Usage,
    pub time: Timestamp,
}

/// Consumes the events of one session. A subscriber must not write to that session directly, but can spawn a task that
/// does.
pub trait SessionSubscriber: Send + Sync {
    fn handle_event(&self, event: SessionEvent<'_>);
}

impl<'a> SessionEvent<'a> {
    /// Returns the events that a transcript entry represents, in order.
    pub fn list_from_entry(entry: &'a Entry) -> impl Iterator<Item = Self> {
        let time = entry.time;
        let is_shell_command = matches!(&entry.kind, EntryKind::Command { text, .. } if text.trim().starts_with('!'));
        let started_event = entry.get_started_prompt().map(|(prompt_id, origin)| Self::PromptStarted {
            prompt_id,
            origin,
            is_shell_command,
            time,
        });
        let usage = entry.get_usage().map(|(model, usage)| Self::UsageRecorded { model, usage, time });
        let body_event = match &entry.kind {
            EntryKind::Queued(prompt) => Some(Self::PromptQueued { prompt_id: entry.seq, origin: &prompt.origin }),
            EntryKind::Assistant { content, .. } => Some(Self::ReplyRecorded { content }),
            EntryKind::TurnExcluded => Some(Self::TurnExcluded),
            EntryKind::Approval(_) => Some(Self::ApprovalRequested),
            EntryKind::Answer { .. } => Some(Self::ApprovalAnswered),
            EntryKind::ApprovedCallStarted => Some(Self::ApprovedCallStarted),
            EntryKind::ToolResult { result, .. } => Some(Self::ToolCallFinished { is_error: result.is_error }),
            EntryKind::TurnEnd { prompts, error, usage, .. } => entry.get_turn_end_reason().map(|reason| {
                Self::TurnEnded(EndedTurn { prompt_ids: prompts, reason, error: error.as_deref(), usage: *usage, time })
            }),
            _ => None,
        };
        [started_event, usage, body_event].into_iter().flatten()
    }
}

/// Makes the session publish each event to `subscribers`, in list order.
pub fn subscribe_all(builder: Builder, subscribers: Vec<Arc<dyn SessionSubscriber>>) -> Builder {
    builder.subscriber(move |event| {
        let publish_event = |event: SessionEvent<'_>| {
            for subscriber in &subscribers {
                subscriber.handle_event(event);
            }
        };
        match event {
            Event::Entry(entry) => SessionEvent::list_from_entry(entry).for_each(publish_event),
            Event::ToolStart(_) => publish_event(SessionEvent::ToolCallStarted),
            Event::Status(status) => publish_event(SessionEvent::StatusChanged(status)),
            Event::Text(_) | Event::Reasoning(_) | Event::Output(_) | Event::Retry { .. } => {}
        }
    })
}
