//! The events that a session sends to its subscribers.

use std::sync::Arc;
use std::time::Duration;

use crate::{Approval, Entry, ToolCall};

/// Something that happened in a session. Only entries are stored.
#[derive(Clone, Debug)]
pub enum Event {
    /// An entry was appended to the transcript.
    Entry(Arc<Entry>),
    /// More of the reply's text arrived.
    Text(Arc<str>),
    /// More of the model's reasoning arrived.
    Reasoning(Arc<str>),
    /// A tool call is about to be checked and run.
    ToolStart(Arc<ToolCall>),
    /// The tail of the running command's output. It replaces that of the previous `Output` event.
    Output(Arc<str>),
    /// A request failed and will be sent again. Subscribers must discard the text streamed so far.
    Retry {
        /// The delay before the next attempt.
        wait: Duration,
        /// The error of the failed attempt.
        reason: Arc<str>,
    },
    /// The session's status changed.
    Status(Status),
}

/// The execution state of a session.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    /// Nothing is running or queued.
    Idle,
    /// A turn is running.
    Running,
    /// The turn is waiting for the user to answer this approval request.
    Waiting(Arc<Approval>),
    /// The session cannot run until this error is fixed. Its queue is kept.
    Blocked(Arc<str>),
    /// The session has ended. A new session can resume its transcript.
    Stopped,
}
