//! The `Changes` service.

use agentd_checkpoint::{FileDiff, PatchDetail};
use agentd_proto::v1::{self, changes_server};
use tonic::Request;

use super::{Reply, Service, Stream, require_user};
use crate::Result;
use crate::checkpoints::{Target, to_wire_summary};
use crate::features::change_commands::{Reversal, format_status, list_notes};

const PART_PATCH_BYTES: usize = 1 << 20;
const PART_FILE_COUNT: usize = 1000;

#[tonic::async_trait]
impl changes_server::Changes for Service {
    type DiffStream = Stream<v1::DiffPart>;

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<Self::DiffStream> {
        self.with_peer(&request).spawn_stream(|service, sink| async move {
            let v1::DiffRequest { caller, target, turn, patch, binary } = request.into_inner();
            require_user(caller.as_ref(), "review changes")?;
            let target = service.services.changes.resolve_target(&target).await?;
            let detail = match (patch, binary) {
                (false, _) => PatchDetail::None,
                (true, false) => PatchDetail::Text,
                (true, true) => PatchDetail::Complete,
            };
            let (diff, notes) = service.services.changes.reverter.build_diff(&target, turn, detail).await?;
            let last_part = v1::DiffPart {
                summary: Some(to_wire_summary(diff.summarize())),
                notes: list_notes(&diff).chain(notes).collect(),
                ..Default::default()
            };
            let mut parts = Vec::new();
            for files in diff.files.chunks(PART_FILE_COUNT) {
                parts.push(v1::DiffPart { files: files.iter().map(encode_file).collect(), ..Default::default() });
            }
            let patch: Vec<u8> = diff.files.into_iter().flat_map(|file| file.patch).collect();
            let patch_parts =
                patch.chunks(PART_PATCH_BYTES).map(|bytes| v1::DiffPart { patch: bytes.into(), ..Default::default() });
            let mut parts = parts.into_iter().chain(patch_parts).chain([last_part]);
            // A send fails only if the client has disconnected.
            while let Some(part) = parts.next()
                && sink.send(Ok(part)).await.is_ok()
            {}
            Ok(())
        })
    }

    async fn undo(&self, request: Request<v1::RevertRequest>) -> Reply<v1::RevertResponse> {
        let service = self.with_peer(&request);
        let request = request.into_inner();
        service
            .spawn_uncancellable(|service| async move {
                let target = service.resolve_revert_target(&request).await?;
                service.services.changes.reverter.undo(&target, request.turn, request.force).await.map(encode_reversal)
            })
            .await
    }

    async fn redo(&self, request: Request<v1::RevertRequest>) -> Reply<v1::RevertResponse> {
        let service = self.with_peer(&request);
        let request = request.into_inner();
        service
            .spawn_uncancellable(|service| async move {
                let target = service.resolve_revert_target(&request).await?;
                service.services.changes.reverter.redo(&target, request.force).await.map(encode_reversal)
            })
            .await
    }
}

impl Service {
    /// The daemon writes outside any sandbox, so only the user may ask for that.
    async fn resolve_revert_target(&self, request: &v1::RevertRequest) -> Result<Target> {
        require_user(request.caller.as_ref(), "undo or redo changes")?;
        self.services.changes.resolve_idle_target(&request.target).await
    }
}

pub(super) fn encode_file(file: &FileDiff) -> v1::ChangedFile {
    v1::ChangedFile {
        path: file.path.clone(),
        status: format_status(file.status).into(),
        additions: file.additions,
        deletions: file.deletions,
        binary: file.is_binary,
    }
}

pub(super) fn encode_reversal(Reversal { outcome, diff }: Reversal) -> v1::RevertResponse {
    v1::RevertResponse {
        summary: Some(to_wire_summary(outcome.record.summary)),
        files: diff.files.iter().map(encode_file).collect(),
        notes: list_notes(&diff).collect(),
        warnings: outcome.warnings,
    }
}
