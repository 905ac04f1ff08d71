//! The calls that read transcripts without running their sessions: fork, search and context.

use agentd_proto::v1;

use super::{Service, wire};
use crate::sessions::{SearchMatch, SearchQuery};
use crate::{ErrorKind, Result};

const DEFAULT_HIT_LIMIT: usize = 200;

impl Service {
    pub(super) async fn fork_session(&self, request: v1::ForkRequest) -> Result<v1::Session> {
        let source = self.services.sessions.find(&request.session)?;
        let caller = self.decode_caller(request.caller.as_ref());
        let session_entry = self.services.opener.fork_session(&source, request.name, request.at_seq, &caller).await?;
        Ok(self.encode_session(&session_entry))
    }

    pub(super) async fn search_transcripts(&self, request: v1::SearchRequest) -> Result<v1::SearchResponse> {
        let query = SearchQuery::new(&request.text)?;
        let sessions = &self.services.sessions;
        let mut slots =
            if request.session.is_empty() { sessions.list_all() } else { vec![sessions.find(&request.session)?] };
        slots.sort_by_cached_key(|session_entry| std::cmp::Reverse(session_entry.record().last_activity_at));
        let limit = if request.limit == 0 { DEFAULT_HIT_LIMIT } else { request.limit as usize };
        let search_sessions = move || {
            let mut response = v1::SearchResponse::default();
            for session_entry in slots {
                let encode_hit = |SearchMatch { entry, role, excerpt }| v1::SearchHit {
                    session: session_entry.name(),
                    seq: entry.seq,
                    time_ms: wire::encode_timestamp(entry.time),
                    role: role.into(),
                    excerpt,
                };
                match query.find_matches(&session_entry.transcript_path(), limit + 1 - response.hits.len()) {
                    Ok(hits) => response.hits.extend(hits.into_iter().map(encode_hit)),
                    Err(error) => response.warnings.push(format!("{} was not searched: {error}", session_entry.name())),
                }
                if response.hits.len() > limit {
                    response.hits.truncate(limit);
                    response.warnings.push(format!("stopped at {limit} matches; raise `--limit` for more"));
                    break;
                }
            }
            response
        };
        Ok(tokio::task::spawn_blocking(search_sessions).await?)
    }

    pub(super) async fn preview_context(&self, session: &str) -> Result<v1::ContextResponse> {
        let session_entry = self.services.sessions.find(session)?;
        let items = self
            .services
            .sessions
            .create_builder(&session_entry)?
            .preview()
            .await
            .map_err(|error| ErrorKind::NotReady.with_message(error))?;
        let workspace = session_entry.load_workspace()?;
        let endpoint = self.services.models.resolve_endpoint(
            &mut session_entry.record().model,
            &*self.services.settings.load(&workspace)?,
            &workspace,
        )?;
        let encode_item = |item: agentd_harness::ContextItem| v1::ContextItem {
            kind: item.kind.into(),
            source: item.source,
            bytes: item.text.len() as u64,
            tokens: item.tokens,
            start: item.text.chars().take(200).collect(),
        };
        let delivered =
            tokio::task::spawn_blocking(move || super::learning::list_deliveries(&session_entry, true, |_| true))
                .await??;
        Ok(v1::ContextResponse {
            delivered,
            items: items.into_iter().map(encode_item).collect(),
            model: endpoint.as_ref().map(|endpoint| endpoint.id()),
            context_window: endpoint.map(|endpoint| endpoint.context_window),
        })
    }
}
