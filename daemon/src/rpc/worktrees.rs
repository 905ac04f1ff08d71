//! The `Worktrees` service.

use agentd_checkpoint::PatchDetail;
use agentd_proto::v1::{self, worktrees_server};
use tonic::Request;

use super::changes::encode_reversal;
use super::wire::encode_timestamp;
use super::{Reply, Service, require_user};
use crate::Result;
use crate::features::change_commands::Reversal;
use crate::services::WorktreeView;

#[tonic::async_trait]
impl worktrees_server::Worktrees for Service {
    async fn list(&self, _: Request<v1::ListWorktreesRequest>) -> Reply<v1::ListWorktreesResponse> {
        self.spawn_uncancellable(|service| async move {
            let views = service.services.worktrees.list_worktrees().await?;
            let worktrees = views.into_iter().map(|view| service.encode_worktree(view)).collect();
            Ok(v1::ListWorktreesResponse { worktrees })
        })
        .await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<v1::RevertResponse> {
        self.spawn_uncancellable(|service| async move { service.apply_worktree(request.into_inner()).await }).await
    }

    async fn discard(&self, request: Request<v1::DiscardRequest>) -> Reply<v1::Worktree> {
        self.spawn_uncancellable(|service| async move {
            let v1::DiscardRequest { caller, target } = request.into_inner();
            require_user(caller.as_ref(), "discard a worktree")?;
            Ok(service.encode_worktree(service.services.worktrees.discard_worktree(&target).await?))
        })
        .await
    }
}

impl Service {
    async fn apply_worktree(&self, request: v1::ApplyRequest) -> Result<v1::RevertResponse> {
        require_user(request.caller.as_ref(), "apply a worktree")?;
        let service = &self.services.worktrees;
        let (outcome, warnings) = service.apply_worktree(&request.target, request.force).await?;
        let Some(mut outcome) = outcome else { return Ok(v1::RevertResponse { warnings, ..Default::default() }) };
        outcome.warnings.extend(warnings);
        let records = [outcome.record.clone()];
        let diff = service.checkpoints.run(move |store, _| store.build_diff(&records, PatchDetail::None)).await?;
        Ok(encode_reversal(Reversal { outcome, diff }))
    }

    fn encode_worktree(&self, WorktreeView { record, status, has_checkout }: WorktreeView) -> v1::Worktree {
        let session_entry = self.services.sessions.find_by_id(&record.session_id);
        v1::Worktree {
            branch: record.worktree.format_branch(),
            session: session_entry.map_or(record.session_name, |session_entry| session_entry.name()),
            run: record.run_id,
            status: status.to_string(),
            path: has_checkout.then(|| record.worktree.root.display().to_string()),
            project: record.worktree.repository.root.display().to_string(),
            r#ref: record.worktree.format_snapshot_ref(),
            created_at_ms: encode_timestamp(record.created_at),
        }
    }
}
