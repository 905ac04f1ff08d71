//! The `Config` service.

use agentd_proto::v1::{self, config_server};
use jiff::{Timestamp, ToSpan};
use tonic::{Request, Response};

use super::{Reply, Service, decode_workspace, require_user, wire};
use crate::Error;

#[tonic::async_trait]
impl config_server::Config for Service {
    async fn trust(&self, request: Request<v1::TrustRequest>) -> Reply<v1::TrustResponse> {
        let v1::TrustRequest { caller, dry_run } = request.into_inner();
        require_user(caller.as_ref(), "trust a project")?;
        let response = self.run_in_project(caller, move |services, root| {
            let report = services.trust.trust_project(&root, dry_run)?;
            let settings_json = serde_json::json!(report.guarded_settings).to_string();
            Ok(v1::TrustResponse { project: root.display().to_string(), settings_json, changes: report.changes })
        });
        let response = response.await;
        self.services.sessions.recheck_blocked_sessions().await;
        response
    }

    async fn login(&self, request: Request<v1::LoginRequest>) -> Reply<v1::LoginResponse> {
        let v1::LoginRequest { caller, provider, key } = request.into_inner();
        require_user(caller.as_ref(), "store a key")?;
        let catalog = self.services.settings.load(&decode_workspace(caller.as_ref())?)?.build_catalog();
        let provider = catalog.provider(&provider).map_err(Error::from)?.0;
        self.services.models.keys.store_key(provider, &key)?;
        self.services.opener.resume_sessions_after_login(provider).await?;
        Ok(Response::new(v1::LoginResponse { provider: provider.into() }))
    }

    async fn logout(&self, request: Request<v1::LogoutRequest>) -> Reply<v1::LogoutResponse> {
        let v1::LogoutRequest { caller, provider } = request.into_inner();
        require_user(caller.as_ref(), "remove a key")?;
        // The workspace only selects the proxy for the revocation, so a caller need not have one.
        let workspace = decode_workspace(caller.as_ref()).unwrap_or_else(|_| agentd_harness::Workspace::new("/"));
        self.spawn_uncancellable(|service| async move {
            let logout = service.services.models.log_out(provider.as_deref(), &workspace).await?;
            Ok(v1::LogoutResponse { providers: logout.providers, revocation_note: logout.revocation_note })
        })
        .await
    }

    async fn models(&self, request: Request<v1::ModelsRequest>) -> Reply<v1::ModelsResponse> {
        Ok(Response::new(self.with_peer(&request).list_models(request.into_inner()).await?))
    }

    async fn refresh_models(&self, request: Request<v1::RefreshModelsRequest>) -> Reply<v1::RefreshModelsResponse> {
        Ok(Response::new(self.with_peer(&request).refresh_catalog(request.get_ref().caller.as_ref()).await?))
    }

    async fn usage(&self, request: Request<v1::UsageRequest>) -> Reply<v1::UsageResponse> {
        let v1::UsageRequest { caller, session, days } = request.into_inner();
        let session = session.map(|session| self.services.sessions.find(&session)).transpose()?;
        let today = super::resolve_time_zone(caller.as_ref()).to_datetime(Timestamp::now()).date();
        let cutoff_day = days.map(|days| today.saturating_sub(i64::from(days.min(1_000_000)).days()));
        let records = self.services.usage.list_records().await?.into_iter();
        let records = records.filter(|record| {
            Some(record.day) > cutoff_day
                && session.as_ref().is_none_or(|session_entry| record.session.as_ref() == Some(&session_entry.id))
        });
        let rows = records.map(|record| v1::UsageRow {
            day: record.day.to_string(),
            session: record
                .session
                .as_ref()
                .and_then(|id| self.services.sessions.find_by_id(id))
                .map_or(record.name, |session_entry| session_entry.name()),
            model: record.model,
            requests: record.request_count,
            usage: Some(wire::encode_usage(record.usage)),
        });
        Ok(Response::new(v1::UsageResponse { rows: rows.collect() }))
    }
}
