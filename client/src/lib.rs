//! Finds or starts the daemon, connects to it, and streams sessions. It depends on neither the harness nor the store.

mod error;
mod follow;
mod launch;
pub mod remote;
pub mod service;
pub mod sign_in;
pub mod text;

use std::time::Duration;

use std::sync::Arc;

use agentd_proto::v1::changes_client::ChangesClient;
use agentd_proto::v1::config_client::ConfigClient;
use agentd_proto::v1::daemon_client::DaemonClient;
use agentd_proto::v1::guardrails_client::GuardrailsClient;
use agentd_proto::v1::inbox_client::InboxClient;
use agentd_proto::v1::learning_client::LearningClient;
use agentd_proto::v1::rewinds_client::RewindsClient;
use agentd_proto::v1::schedule_client::ScheduleClient;
use agentd_proto::v1::sessions_client::SessionsClient;
use agentd_proto::v1::sign_in_client::SignInClient;
use agentd_proto::v1::worktrees_client::WorktreesClient;
use agentd_proto::{Home, v1};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub use error::Error;
pub use follow::{Follower, Update};
pub use launch::wait_for_exit;

/// Responses are unlimited, because a list grows with the stored data.
const MAX_RESPONSE_BYTES: usize = usize::MAX;
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

/// A connection to the daemon. Clones share it.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    home: Home,
}

impl Client {
    /// Connects to the running daemon, and never starts one.
    pub async fn connect(home: &Home) -> Result<Self, Error> {
        match remote::HOST.get() {
            Some(host) => Self::from_stream(remote::connect(host, false).await?, home).await,
            None => Self::from_stream(launch::connect(home).await?, home).await,
        }
    }

    /// Connects, starting the daemon if there is none.
    pub async fn connect_or_start(home: &Home) -> Result<Self, Error> {
        match remote::HOST.get() {
            Some(host) => Self::from_stream(remote::connect(host, true).await?, home).await,
            None => Self::from_stream(launch::connect_or_start(home).await?, home).await,
        }
    }

    /// Waits for a new connection after this one is lost. It starts the daemon after a crash, but not after a shutdown.
    pub async fn reconnect(&self, was_shut_down: bool) -> Result<Self, Error> {
        loop {
            tokio::time::sleep(RECONNECT_DELAY).await;
            let connected = if was_shut_down || self.has_ended_cleanly() {
                Self::connect(&self.home).await
            } else {
                Self::connect_or_start(&self.home).await
            };
            if !connected.as_ref().is_err_and(Error::is_transient) {
                return connected;
            }
        }
    }

    /// Returns whether the daemon removed its socket, which shows a clean shutdown even if its `closed` event was lost.
    /// It is always false for a remote daemon, whose socket cannot be checked.
    pub fn has_ended_cleanly(&self) -> bool {
        remote::get_host().is_none() && !self.home.socket_path().exists()
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn daemon(&self) -> DaemonClient<Channel> {
        DaemonClient::new(self.channel.clone())
    }

    pub fn config(&self) -> ConfigClient<Channel> {
        ConfigClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn sign_in(&self) -> SignInClient<Channel> {
        SignInClient::new(self.channel.clone())
    }

    pub fn sessions(&self) -> SessionsClient<Channel> {
        SessionsClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn rewinds(&self) -> RewindsClient<Channel> {
        RewindsClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn schedule(&self) -> ScheduleClient<Channel> {
        ScheduleClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn guardrails(&self) -> GuardrailsClient<Channel> {
        GuardrailsClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn learning(&self) -> LearningClient<Channel> {
        LearningClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn changes(&self) -> ChangesClient<Channel> {
        ChangesClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn inbox(&self) -> InboxClient<Channel> {
        InboxClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn worktrees(&self) -> WorktreesClient<Channel> {
        WorktreesClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    /// For services that have no method here, such as health and reflection.
    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    async fn from_stream(stream: UnixStream, home: &Home) -> Result<Self, Error> {
        let mut initial_stream = Some(stream);
        let socket = Arc::new(home.socket_path());
        let connector = tower::service_fn(move |_| {
            let initial_stream = initial_stream.take();
            let socket = socket.clone();
            async move {
                match initial_stream {
                    Some(stream) => Ok(TokioIo::new(stream)),
                    None if remote::HOST.get().is_some() => Err(std::io::ErrorKind::NotConnected.into()),
                    None => UnixStream::connect(&*socket).await.map(TokioIo::new),
                }
            }
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        Ok(Self { channel: channel.map_err(|_| Error::Lost)?, home: home.clone() })
    }
}

/// Returns this process's working directory and environment, which the sessions that it creates inherit.
#[expect(clippy::disallowed_methods, reason = "the client reads its own working directory")]
pub fn get_caller() -> Result<v1::Caller, Error> {
    if let Some(remote) = remote::CALLER.get() {
        return Ok(remote.clone());
    }
    let cwd = std::env::current_dir().map_err(|error| Error::Directory(error.to_string()))?;
    let cwd = cwd.into_os_string().into_string().map_err(|_| Error::Directory("its name is not UTF-8".into()))?;
    // Variables that are not UTF-8 are skipped, because protobuf strings cannot hold them.
    let env =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Ok(v1::Caller { cwd, env: env.collect() })
}
