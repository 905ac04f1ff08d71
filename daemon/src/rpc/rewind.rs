//! The `Rewinds` service.

use agentd_harness::transcript::RewindPoint;
use agentd_proto::v1::{self, rewinds_server};
use tonic::{Request, Response};

use super::{Reply, Service, require_user, wire};
use crate::services::{RewindOptions, RewindResult, RewindScope};
use crate::{ErrorKind, Result};

const DEFAULT_POINT_LIMIT: usize = 100;
const MAX_LISTED_PROMPT_BYTES: usize = 1000;

#[tonic::async_trait]
impl rewinds_server::Rewinds for Service {
    async fn list_points(&self, request: Request<v1::ListRewindPointsRequest>) -> Reply<v1::ListRewindPointsResponse> {
        let request = request.into_inner();
        let session_entry = self.services.sessions.find(&request.session)?;
        let limit = if request.limit == 0 { DEFAULT_POINT_LIMIT } else { request.limit as usize };
        let points = self.services.rewinds.list_points(&session_entry, limit + 1).await?;
        let has_more = points.len() > limit;
        let encode_truncated = |mut point: RewindPoint| {
            point.text.truncate(point.text.floor_char_boundary(MAX_LISTED_PROMPT_BYTES));
            encode_point(&point)
        };
        let points = points.into_iter().take(limit).map(encode_truncated).collect();
        Ok(Response::new(v1::ListRewindPointsResponse { points, has_more }))
    }

    async fn rewind(&self, request: Request<v1::RewindRequest>) -> Reply<v1::RewindResponse> {
        let request = request.into_inner();
        require_user(request.caller.as_ref(), "rewind a session")?;
        let session_entry = self.services.sessions.find(&request.session)?;
        let options = RewindOptions { seq: request.to_seq, scope: decode_scope(request.scope)?, force: request.force };
        self.spawn_uncancellable(|service| async move {
            let RewindResult { point, restored_files, warnings } =
                service.services.rewinds.rewind(&session_entry, options).await?;
            Ok(v1::RewindResponse { point: Some(encode_point(&point)), restored_files, warnings })
        })
        .await
    }
}

fn decode_scope(scope: i32) -> Result<RewindScope> {
    match v1::RewindScope::try_from(scope) {
        Ok(v1::RewindScope::Both) => Ok(RewindScope::Both),
        Ok(v1::RewindScope::Files) => Ok(RewindScope::Files),
        Ok(v1::RewindScope::Conversation) => Ok(RewindScope::Conversation),
        Err(_) => {
            Err(ErrorKind::Invalid.with_message(format_args!("invalid `scope`: expected 0, 1 or 2, got {scope}")))
        }
    }
}

fn encode_point(point: &RewindPoint) -> v1::RewindPoint {
    v1::RewindPoint {
        seq: point.seq,
        time_ms: wire::encode_timestamp(point.time),
        prompt: Some(wire::encode_prompt(point.prompt_id, &point.text, &point.origin)),
    }
}
