//! The `Daemon` service.

use std::time::Duration;

use agentd_proto::v1::{self, daemon_server};
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::Error;
use crate::services::Finding;

/// Changes within this interval of the first one are reported as one event.
const CHANGE_DEBOUNCE: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl daemon_server::Daemon for Service {
    type WatchStream = super::Stream<v1::Changed>;

    async fn watch(&self, _: Request<v1::WatchRequest>) -> Reply<Self::WatchStream> {
        self.spawn_stream(|service, sink| async move {
            let mut changes = service.services.store.changes.subscribe();
            while sink.send(Ok(v1::Changed {})).await.is_ok() {
                tokio::select! {
                    _ = changes.changed() => tokio::time::sleep(CHANGE_DEBOUNCE).await,
                    () = sink.closed() => break,
                    () = service.services.closing.cancelled() => break,
                }
                changes.mark_unchanged();
            }
            Ok(())
        })
    }

    async fn status(&self, _: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let services = &self.services;
        Ok(Response::new(v1::StatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            socket: services.settings.home().socket_path().display().to_string(),
            started_at_ms: services.started_at.as_millisecond(),
            sessions: services.sessions.list_all().iter().filter(|session_entry| !session_entry.is_stopped()).count()
                as u32,
            loaded_sessions: services.sessions.list_loaded().len() as u32,
            jobs: services.scheduler.count_active_jobs() as u32,
        }))
    }

    async fn doctor(&self, request: Request<v1::DoctorRequest>) -> Reply<v1::DoctorResponse> {
        let encode_finding = |Finding { check, level, detail, fix }| v1::Finding {
            check: check.into(),
            level: level.to_string(),
            detail,
            fix,
        };
        let workspace = self.with_peer(&request).resolve_trusted_workspace(request.get_ref().caller.as_ref())?;
        let findings = self.services.doctor.run_checks(&workspace).await;
        Ok(Response::new(v1::DoctorResponse { findings: findings.into_iter().map(encode_finding).collect() }))
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Reply<v1::BackupResponse> {
        let path = std::path::PathBuf::from(request.into_inner().path);
        if !path.is_absolute() {
            let message = format!("`path` must be absolute, got `{}`", path.display());
            return Err(crate::ErrorKind::Invalid.with_message(message).into());
        }
        self.services.store.commit(Default::default()).await?;
        self.run_blocking(move |service| Ok(v1::BackupResponse { bytes: service.services.backup.write_backup(&path)? }))
            .await
    }

    async fn shutdown(&self, request: Request<v1::ShutdownRequest>) -> Reply<v1::ShutdownResponse> {
        let services = self.services.clone();
        let grace_period = Duration::from_millis(request.get_ref().grace_ms);
        // The task outlives the call. Otherwise a disconnect would leave the daemon draining, unable to start a turn.
        let shutdown_task = tokio::spawn(async move {
            // The shutdown proceeds even if turns are still running after `grace_period`.
            let _ = tokio::time::timeout(grace_period, services.sessions.drain()).await;
            services.closing.cancel();
        });
        shutdown_task.await.map_err(Error::from)?;
        Ok(Response::new(v1::ShutdownResponse {}))
    }
}
