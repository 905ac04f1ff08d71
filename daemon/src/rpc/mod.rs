//! The gRPC services: the only part of the daemon that sees wire types.

mod attach;
mod changes;
mod config;
mod daemon;
mod guardrails;
mod history;
mod inbox;
mod learning;
mod models;
mod peer;
mod prompts;
mod rewind;
mod schedule;
mod sessions;
mod sign_in;
mod transport;
mod wire;
mod worktrees;

use std::sync::Arc;

use agentd_harness::confine::{Peer, PermissionScope, Permissions};
use agentd_harness::{PromptOrigin, Workspace};
use agentd_proto::v1::changes_server::ChangesServer;
use agentd_proto::v1::config_server::ConfigServer;
use agentd_proto::v1::daemon_server::DaemonServer;
use agentd_proto::v1::guardrails_server::GuardrailsServer;
use agentd_proto::v1::inbox_server::InboxServer;
use agentd_proto::v1::learning_server::LearningServer;
use agentd_proto::v1::rewinds_server::RewindsServer;
use agentd_proto::v1::schedule_server::ScheduleServer;
use agentd_proto::v1::sessions_server::SessionsServer;
use agentd_proto::v1::sign_in_server::SignInServer;
use agentd_proto::v1::worktrees_server::WorktreesServer;
use agentd_proto::{DESCRIPTORS, JOB_VARIABLE, MAX_MESSAGE_BYTES, SESSION_VARIABLE, v1};
use jiff::tz::TimeZone;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tracing::Instrument;

pub use transport::serve;

use crate::services::{Caller, Services};
use crate::{Error, ErrorKind, Result};

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = ReceiverStream<Result<T, Status>>;
type Sink<T> = mpsc::Sender<Result<T, Status>>;

/// Implements every gRPC service, for one peer.
#[derive(Clone)]
struct Service {
    services: Arc<Services>,
    peer: Peer,
}

pub async fn build_routes(services: &Arc<Services>) -> std::io::Result<Routes> {
    let service = Service { services: services.clone(), peer: Peer::Unknown };
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<DaemonServer<Service>>().await;
    health.set_serving::<ConfigServer<Service>>().await;
    health.set_serving::<SignInServer<Service>>().await;
    health.set_serving::<SessionsServer<Service>>().await;
    health.set_serving::<RewindsServer<Service>>().await;
    health.set_serving::<ScheduleServer<Service>>().await;
    health.set_serving::<ChangesServer<Service>>().await;
    health.set_serving::<InboxServer<Service>>().await;
    health.set_serving::<LearningServer<Service>>().await;
    health.set_serving::<WorktreesServer<Service>>().await;
    let configure_reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    health.set_serving::<GuardrailsServer<Service>>().await;
    Ok(Routes::new(health_service)
        .add_service(configure_reflection().build_v1().map_err(std::io::Error::other)?)
        .add_service(configure_reflection().build_v1alpha().map_err(std::io::Error::other)?)
        .add_service(DaemonServer::new(service.clone()))
        .add_service(ConfigServer::new(service.clone()))
        .add_service(SignInServer::new(service.clone()))
        .add_service(RewindsServer::new(service.clone()))
        .add_service(LearningServer::new(service.clone()))
        .add_service(ChangesServer::new(service.clone()))
        .add_service(WorktreesServer::new(service.clone()))
        .add_service(InboxServer::new(service.clone()))
        .add_service(GuardrailsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(SessionsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(ScheduleServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .prepare())
}

impl Service {
    /// Returns the service bound to the peer of `request`. An unbound service has `Peer::Unknown`, which gets the
    /// narrowest permissions.
    fn with_peer<T>(&self, request: &Request<T>) -> Self {
        let client = request.extensions().get::<peer::ClientConnection>();
        Self { services: self.services.clone(), peer: client.map_or(Peer::Unknown, |client| client.peer.clone()) }
    }

    /// Returns the origin of the caller's prompts. A session's process keeps the permission scope that it was started
    /// with, and its usage is charged to the same job.
    fn resolve_origin(&self, caller: Option<&v1::Caller>) -> PromptOrigin {
        let build_narrowest_scope = || PermissionScope { permissions: Permissions::ReadOnly, ..Default::default() };
        match (&self.peer, get_calling_session_id(caller)) {
            (Peer::Session(sender), _) => sender.clone(),
            (Peer::External, None) => PromptOrigin::User,
            (Peer::Unknown, _) => PromptOrigin::Agent {
                session: String::new(),
                job: Some("unknown".into()),
                scope: build_narrowest_scope(),
            },
            // On a system that cannot tag processes, only the environment identifies the calling session.
            (Peer::External, Some(id)) => {
                let session_entry = self.services.sessions.find_by_id(&id.into());
                let job = caller.and_then(|caller| caller.env.get(JOB_VARIABLE).cloned());
                // If the workspace or the settings cannot be loaded, the narrowest scope applies.
                let scope = session_entry.as_ref().and_then(|session_entry| {
                    let workspace = session_entry.load_workspace().ok()?;
                    let permissions =
                        session_entry.resolve_permissions(&*self.services.settings.load(&workspace).ok()?);
                    Some(PermissionScope::new(permissions, &workspace))
                });
                PromptOrigin::Agent {
                    session: id.into(),
                    job: job.or_else(|| session_entry?.current_account().map(Into::into)),
                    scope: scope.unwrap_or_else(build_narrowest_scope),
                }
            }
        }
    }

    fn decode_caller(&self, caller: Option<&v1::Caller>) -> Caller {
        Caller { origin: self.resolve_origin(caller), environment: caller.map(|caller| caller.env.clone()) }
    }

    /// Returns the caller's workspace. A session's process gets its session's variables, not its own.
    fn resolve_trusted_workspace(&self, caller: Option<&v1::Caller>) -> Result<Workspace> {
        self.services.sessions.restrict_environment(decode_workspace(caller)?, &self.resolve_origin(caller))
    }

    /// Runs `handler` in its own task, so that a client that disconnects cannot leave a change partly applied.
    async fn spawn_uncancellable<T, F>(&self, handler: impl FnOnce(Self) -> F) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Ok(Response::new(tokio::spawn(handler(self.clone()).in_current_span()).await.map_err(Error::from)??))
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        handler: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let service = self.clone();
        Ok(Response::new(tokio::task::spawn_blocking(move || handler(service)).await.map_err(Error::from)??))
    }

    /// Runs `produce` in its own task. The channel is bounded, so a slow reader blocks only that task.
    fn spawn_stream<T, F>(&self, produce: impl FnOnce(Self, Sink<T>) -> F) -> Reply<Stream<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sink, stream) = mpsc::channel(2);
        let producer = produce(self.clone(), sink.clone()).in_current_span();
        tokio::spawn(async move {
            if let Err(error) = producer.await {
                // The send fails only if the client has disconnected.
                let _ = sink.send(Err(error.into())).await;
            }
        });
        Ok(Response::new(stream.into()))
    }
}

/// Returns the id of the session that the caller runs inside, if any.
fn get_calling_session_id(caller: Option<&v1::Caller>) -> Option<&str> {
    caller?.env.get(SESSION_VARIABLE).map(String::as_str).filter(|id| !id.is_empty())
}

fn require_user(caller: Option<&v1::Caller>, action: &str) -> Result<()> {
    match get_calling_session_id(caller) {
        Some(_) => {
            Err(ErrorKind::Denied.with_message(format_args!("only a person can {action}; run it in your own shell")))
        }
        None => Ok(()),
    }
}

fn resolve_time_zone(caller: Option<&v1::Caller>) -> TimeZone {
    decode_workspace(caller).map_or_else(|_| TimeZone::system(), |workspace| workspace.time_zone())
}

fn decode_workspace(caller: Option<&v1::Caller>) -> Result<Workspace> {
    let v1::Caller { cwd, env } = caller.cloned().unwrap_or_default();
    let path = std::path::Path::new(&cwd);
    // The error below covers a path that cannot be resolved.
    let resolved = if path.is_absolute() { path.canonicalize().ok() } else { None };
    match resolved.filter(|cwd| cwd.is_dir() && cwd.to_str().is_some()) {
        Some(cwd) => Ok(Workspace { cwd, env: Arc::new(env), project: None, worktree: None }),
        None => Err(ErrorKind::Invalid
            .with_message(format_args!("`caller.cwd` must be a directory's absolute path, not `{cwd}`"))),
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::NotReady => Code::FailedPrecondition,
            ErrorKind::Denied => Code::PermissionDenied,
            ErrorKind::Closing => Code::Unavailable,
            ErrorKind::Storage => Code::Internal,
        };
        // The message is not logged, because it can quote the request.
        if error.kind == ErrorKind::Storage {
            tracing::warn!(kind = ?error.kind, "call failed");
        } else {
            tracing::debug!(kind = ?error.kind, "call failed");
        }
        // The message is truncated, because it is sent in a header and may quote input of any length.
        Self::new(code, &error.message[..error.message.floor_char_boundary(2000)])
    }
}
