//! Names the cause of an error for the log. An error's text is never logged, because it can quote a prompt.

use crate::model::ModelError;
use crate::transcript::TranscriptError;
use crate::{BoxError, SessionError, TurnError};

/// An error with a constant name that is safe to log.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TypedError {
    /// The name for the log, such as `MissingPrice`.
    pub kind: &'static str,
    /// The text for the user.
    pub message: String,
}

impl TypedError {
    /// Creates an error that is logged as `kind` and displayed as `message`.
    pub fn new(kind: &'static str, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// Returns the name under which `error` is logged.
pub(crate) fn get_error_kind(error: &BoxError) -> &'static str {
    if let Some(error) = error.downcast_ref::<TypedError>() {
        error.kind
    } else if let Some(error) = error.downcast_ref::<ModelError>() {
        error.into()
    } else if let Some(error) = error.downcast_ref::<TurnError>() {
        error.reason.into()
    } else if let Some(error) = error.downcast_ref::<SessionError>() {
        error.into()
    } else if error.is::<TranscriptError>() {
        "Transcript"
    } else if error.is::<std::io::Error>() {
        "Io"
    } else {
        "Other"
    }
}
