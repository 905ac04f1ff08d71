//! The `Sessions` service. Prompts and streams of entries have modules of their own.

use agentd_harness::SessionError;
use agentd_proto::v1::{self, sessions_server};
use tonic::{Request, Response};

use super::{Reply, Service, Stream};
use crate::Error;
use crate::features::children::SessionTerminator;
use crate::services::RemovalReason;
use crate::sessions::file_listing;

#[tonic::async_trait]
impl sessions_server::Sessions for Service {
    type AskStream = Stream<v1::AskEvent>;
    type AttachStream = Stream<v1::AttachEvent>;
    type LogStream = Stream<v1::Entries>;

    async fn create(&self, request: Request<v1::CreateRequest>) -> Reply<v1::Session> {
        self.with_peer(&request)
            .spawn_uncancellable(|service| async move { service.create_and_prompt(request.into_inner()).await })
            .await
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Reply<v1::ListResponse> {
        self.services.sessions.recover_all().await;
        let slots = self
            .services
            .sessions
            .list_all()
            .into_iter()
            .filter(|session_entry| request.get_ref().all || !session_entry.is_stopped());
        let inbox_counts = self.services.inbox.count_items_by_session();
        let add_inbox_count = |session: v1::Session| v1::Session {
            inbox: inbox_counts.get(session.id.as_str()).copied().unwrap_or(0),
            ..session
        };
        let mut sessions: Vec<_> =
            slots.map(|session_entry| add_inbox_count(self.encode_session(&session_entry))).collect();
        sessions.sort_by_key(|session| std::cmp::Reverse(session.last_activity_at_ms));
        Ok(Response::new(v1::ListResponse { sessions }))
    }

    async fn send(&self, request: Request<v1::SendRequest>) -> Reply<v1::SendResponse> {
        self.with_peer(&request)
            .spawn_uncancellable(|service| async move { service.send_prompt(request.into_inner()).await })
            .await
    }

    async fn ask(&self, request: Request<v1::AskRequest>) -> Reply<Self::AskStream> {
        self.with_peer(&request)
            .spawn_stream(|service, sink| async move { service.ask_and_report(request.into_inner(), &sink).await })
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<Self::AttachStream> {
        let attached = self.with_peer(&request).prepare_attach(request.into_inner()).await?;
        self.spawn_stream(|service, sink| attached.stream_events(service, sink))
    }

    async fn log(&self, request: Request<v1::LogRequest>) -> Reply<Self::LogStream> {
        self.spawn_stream(|service, sink| async move { service.send_log(request.into_inner(), sink).await })
    }

    async fn wait(&self, request: Request<v1::SessionRequest>) -> Reply<v1::Session> {
        let session_entry = self.services.sessions.find(&request.get_ref().session)?;
        if let Some(session) = session_entry.session()
            && session.wait_until_idle().await.is_err()
            && self.services.closing.is_cancelled()
        {
            return Err(Error::closing().into());
        }
        Ok(Response::new(self.encode_session(&session_entry)))
    }

    async fn interrupt(&self, request: Request<v1::SessionRequest>) -> Reply<v1::InterruptResponse> {
        let interrupted = match self.services.sessions.find(&request.get_ref().session)?.session() {
            Some(session) => session.interrupt().await,
            None => Err(SessionError::Stopped),
        };
        // A stopped session has no turn to interrupt.
        Ok(Response::new(v1::InterruptResponse { was_running: interrupted.unwrap_or(false) }))
    }

    async fn stop(&self, request: Request<v1::SessionRequest>) -> Reply<v1::StopResponse> {
        let session_entry = self.services.sessions.find(&request.get_ref().session)?;
        self.spawn_uncancellable(|service| async move {
            let (paused, queued) = service.services.remover.stop_session_tree(&session_entry).await?;
            Ok(v1::StopResponse {
                session: Some(service.encode_session(&session_entry)),
                paused_jobs: service.encode_jobs(&paused)?,
                queued: queued as u32,
            })
        })
        .await
    }

    async fn rename(&self, request: Request<v1::RenameRequest>) -> Reply<v1::Session> {
        let session_entry = self.services.sessions.find(&request.get_ref().session)?;
        self.services.sessions.rename(&session_entry, &request.get_ref().name).await?;
        Ok(Response::new(self.encode_session(&session_entry)))
    }

    async fn remove(&self, request: Request<v1::SessionRequest>) -> Reply<v1::RemoveResponse> {
        let session_entry = self.services.sessions.find(&request.get_ref().session)?;
        self.spawn_uncancellable(|service| async move {
            let cancelled = service.services.remover.remove_session(&session_entry, RemovalReason::UserRequest).await?;
            let mut cancelled_jobs = service.encode_jobs(&cancelled)?;
            for job in &mut cancelled_jobs {
                job.session = session_entry.name();
            }
            Ok(v1::RemoveResponse { session: Some(service.encode_session(&session_entry)), cancelled_jobs })
        })
        .await
    }

    async fn fork(&self, request: Request<v1::ForkRequest>) -> Reply<v1::Session> {
        self.with_peer(&request)
            .spawn_uncancellable(|service| async move { service.fork_session(request.into_inner()).await })
            .await
    }

    async fn search(&self, request: Request<v1::SearchRequest>) -> Reply<v1::SearchResponse> {
        Ok(Response::new(self.search_transcripts(request.into_inner()).await?))
    }

    async fn context(&self, request: Request<v1::SessionRequest>) -> Reply<v1::ContextResponse> {
        Ok(Response::new(self.preview_context(&request.get_ref().session).await?))
    }

    async fn files(&self, request: Request<v1::FilesRequest>) -> Reply<v1::FilesResponse> {
        let v1::FilesRequest { session, folder: directory } = request.into_inner(); // released name
        let cwd = self.services.sessions.find(&session)?.record().cwd;
        let names =
            tokio::task::spawn_blocking(move || file_listing::list_file_names(&cwd, directory.as_deref())).await;
        Ok(Response::new(v1::FilesResponse { names: names.map_err(Error::from)? }))
    }
}
