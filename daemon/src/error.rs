//! The daemon's error type: a message for the user, and a kind for control flow.

use std::fmt::Display;
use std::path::Path;

use agentd_harness::SessionError;
use agentd_harness::model::CatalogError;
use agentd_harness::transcript::TranscriptError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is malformed, or has an invalid value.
    Invalid,
    NotFound,
    AlreadyExists,
    /// The request is valid, but a precondition is not met.
    NotReady,
    Denied,
    /// The daemon is shutting down.
    Closing,
    Storage,
}

impl ErrorKind {
    pub fn with_message(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    pub fn from_file_error(path: &Path, cause: impl Display) -> Self {
        ErrorKind::Storage.with_message(format_args!("cannot use {}: {cause}", path.display()))
    }

    pub fn closing() -> Self {
        ErrorKind::Closing.with_message("the daemon is shutting down; try again in a moment")
    }
}

impl From<SessionError> for Error {
    fn from(error: SessionError) -> Self {
        use SessionError::*;
        let kind = match &error {
            UnknownCommand { .. } | UnknownTool { .. } | DuplicateTool(_) | EmptyPrompt | PromptTooLarge => {
                ErrorKind::Invalid
            }
            UserOnlyCommand(_) => ErrorKind::Denied,
            UnknownApproval(_) => {
                return ErrorKind::NotFound.with_message(format_args!("{error}; `agent inbox` shows those that are"));
            }
            UnknownRewindPoint(_) => {
                return ErrorKind::Invalid.with_message(format_args!("{error}; `agent rewind SESSION` lists those"));
            }
            AlreadyRewound(_) => {
                return ErrorKind::Invalid.with_message(format_args!("{error}; use `--files-only`"));
            }
            QueueFull | Blocked(_) | Stopped | TurnRunning | RewindInProgress => ErrorKind::NotReady,
            Transcript(_) => ErrorKind::Storage,
        };
        kind.with_message(error)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        ErrorKind::Storage.with_message(error)
    }
}

impl From<agentd_harness_state::Error> for Error {
    fn from(error: agentd_harness_state::Error) -> Self {
        use agentd_harness_state::Error::*;
        let kind = match &error {
            Io { .. } => ErrorKind::Storage,
            Conflict(_) => ErrorKind::NotReady,
            NotFound(_) => ErrorKind::NotFound,
            Invalid(_) => ErrorKind::Invalid,
        };
        kind.with_message(error)
    }
}

impl From<agentd_checkpoint::Error> for Error {
    fn from(error: agentd_checkpoint::Error) -> Self {
        let is_storage_error = matches!(error, agentd_checkpoint::Error::Io { .. });
        if is_storage_error { ErrorKind::Storage } else { ErrorKind::NotReady }.with_message(error)
    }
}

impl From<TranscriptError> for Error {
    fn from(error: TranscriptError) -> Self {
        ErrorKind::Storage.with_message(error)
    }
}

impl From<CatalogError> for Error {
    fn from(error: CatalogError) -> Self {
        ErrorKind::Invalid.with_message(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        ErrorKind::Storage.with_message(format_args!("an internal task failed while handling this request: {error}"))
    }
}
