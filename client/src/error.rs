//! Errors between a client and the daemon. Each message includes the next step.

use std::path::PathBuf;

use agentd_proto::HomeError;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the daemon is not running; any command that needs it starts it, such as `agent list`")]
    NotRunning,
    #[error("the daemon could not start: {0}")]
    Start(String),
    #[error("a daemon holds {} but does not answer; its pid is in that file, and its log is beside it", .0.display())]
    Unresponsive(PathBuf),
    #[error("cannot connect to {}: {source}", socket.display())]
    Connect { socket: PathBuf, source: std::io::Error },
    #[error("lost the connection to the daemon; what it had accepted is kept, and the next command starts it again")]
    Lost,
    #[error("the running daemon is older than this program; run `agent restart`, then try again")]
    OlderDaemon,
    #[error("cannot use the current directory: {0}; change to another")]
    Directory(String),
    #[error("{0}")]
    Service(String),
    #[error("cannot reach the daemon on {host}: {cause}\nCheck that `ssh {host} agent status` works")]
    Remote { host: String, cause: String },
    #[error("cannot listen on 127.0.0.1 for the browser's redirect: {0}")]
    Callback(std::io::Error),
    #[error("the input ended before a code was pasted; run `agent login` in a terminal, or pipe an API key to it")]
    NoSignInCode,
    #[error("the sign-in was not completed within {0} minutes; run `agent login` again")]
    SignInTimeout(u64),
    /// An error status that the daemon returned.
    #[error("{message}")]
    Refused { code: Code, message: String },
    #[error(transparent)]
    Home(#[from] HomeError),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // Only a status that the transport generated has a source; one that the daemon sent has none.
        if std::error::Error::source(&status).is_some() {
            return Self::Lost;
        }
        match status.code() {
            Code::Unimplemented => Self::OlderDaemon,
            Code::Unknown | Code::Cancelled => Self::Lost,
            code => Self::Refused { code, message: status.message().into() },
        }
    }
}

impl Error {
    /// Returns whether a later retry may succeed.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::NotRunning | Self::Lost | Self::Remote { .. } | Self::Refused { code: Code::Unavailable, .. }
        )
    }
}
