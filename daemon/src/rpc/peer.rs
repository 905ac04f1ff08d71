//! Identifies the peer of a connection, and restricts the calls that a session's processes may make.

use std::sync::Arc;

use agentd_harness::confine::{self, Peer};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

/// The methods that a session's processes may call, by service. All other methods are for the user only.
const SESSION_ALLOWED_METHODS: &[(&str, &[&str])] = &[
    ("Daemon", &["Status"]),
    ("Config", &["Models", "Usage"]),
    ("Sessions", &["Create", "List", "Send", "Ask", "Attach", "Log", "Wait", "Search", "Context"]),
    ("Schedule", &["Add", "List", "Show", "Runs", "Cancel", "Pause", "Resume", "RunNow"]),
    ("Learning", &["Find", "Events"]),
    ("Inbox", &["List"]),
    ("Guardrails", &["List", "Check", "Backtest"]),
];

/// Well below the daemon's file descriptor limit, so that descriptors remain for sessions.
const MAX_CLIENTS: usize = 2000;
static CLIENT_PERMITS: Semaphore = Semaphore::const_new(MAX_CLIENTS);

#[derive(Clone)]
pub struct ClientConnection {
    pub peer: Peer,
    /// `None` if `MAX_CLIENTS` clients were already connected.
    permit: Option<Arc<SemaphorePermit<'static>>>,
}

impl ClientConnection {
    /// Must be called right after `accept`, because the pid of an exited peer can be reused by a process of the user.
    /// Returns `None` if the peer belongs to another user or its credentials cannot be read.
    pub fn identify(stream: &UnixStream) -> Option<Self> {
        let credentials = stream.peer_cred().ok().filter(|peer| peer.uid() == rustix::process::geteuid().as_raw())?;
        let peer = credentials.pid().map_or(Peer::Unknown, confine::identify_peer);
        Some(Self { peer, permit: CLIENT_PERMITS.try_acquire().ok().map(Arc::new) })
    }

    /// Returns the status that rejects the call at `path`, or `None` if the call is allowed.
    pub fn find_rejection(&self, path: &str) -> Option<Status> {
        let is_allowed_for_sessions = |(service, method): (&str, &str)| {
            SESSION_ALLOWED_METHODS.iter().any(|(name, methods)| *name == service && methods.contains(&method))
        };
        // The `Daemon` service is exempt from the client limit, so that `status` and `shutdown` still work.
        if self.permit.is_none() && !path.starts_with("/agentd.v1.Daemon/") {
            let message = format!("{MAX_CLIENTS} clients are connected already; close some, or run `agent restart`");
            return Some(Status::resource_exhausted(message));
        }
        let is_allowed = self.peer == Peer::External
            || path.starts_with("/grpc.")
            || path
                .strip_prefix("/agentd.v1.")
                .and_then(|call| call.split_once('/'))
                .is_some_and(is_allowed_for_sessions);
        let message =
            "only a person can do that, from their own shell; a session's commands may read, send and schedule";
        if is_allowed { None } else { Some(Status::permission_denied(message)) }
    }
}
