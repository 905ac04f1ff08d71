//! The `Learning` service.

use agentd_extensions::learning::{self, Delivery};
use agentd_harness::transcript::History;
use agentd_harness_state::{Change, Entry, Event, Kind};
use agentd_proto::v1::write_request::Action;
use agentd_proto::v1::{self, learning_server};
use tonic::Request;

use super::{Reply, Service, require_user, wire};
use crate::Result;
use crate::services::{EntryChange, EntrySelector};
use crate::sessions::SessionEntry;

#[tonic::async_trait]
impl learning_server::Learning for Service {
    async fn find(&self, request: Request<v1::FindRequest>) -> Reply<v1::FindResponse> {
        let v1::FindRequest { shelf: wire_selector, id, query, limit } = request.into_inner();
        let mut wire_selector = wire_selector.unwrap_or_default();
        self.run_in_project(wire_selector.caller.take(), move |services, root| {
            let (entries, warnings) = services.entries.find_entries(
                &root,
                &decode_selector(wire_selector),
                id.as_deref(),
                query.as_deref(),
                decode_limit(limit),
            )?;
            Ok(v1::FindResponse {
                entries: entries.iter().map(|stored_entry| encode_entry(stored_entry)).collect(),
                warnings,
            })
        })
        .await
    }

    async fn write(&self, request: Request<v1::WriteRequest>) -> Reply<v1::RefineEvent> {
        let v1::WriteRequest { shelf: wire_selector, id, action, expected_content } = request.into_inner();
        let mut wire_selector = wire_selector.unwrap_or_default();
        require_user(wire_selector.caller.as_ref(), "change notes and memories")?;
        let service = self.clone();
        self.run_in_project(wire_selector.caller.take(), move |services, root| {
            let change = action.and_then(|action| match action {
                Action::Content(content) => Some(EntryChange::Write(content)),
                Action::Remove(is_set) => is_set.then_some(EntryChange::Remove),
                Action::Share(is_set) => is_set.then_some(EntryChange::Share),
            });
            let selector = decode_selector(wire_selector);
            Ok(service.encode_event(services.entries.change_entry(
                &root,
                &selector,
                id.as_deref(),
                change,
                expected_content.as_deref(),
            )?))
        })
        .await
    }

    async fn events(&self, request: Request<v1::EventsRequest>) -> Reply<v1::EventsResponse> {
        let v1::EventsRequest { id, limit } = request.into_inner();
        self.run_blocking(move |service| {
            let store = &service.services.learning.store;
            let events = match id {
                Some(id) => vec![service.encode_event_details(store.find_event(&id)?)],
                None => store
                    .list_events()?
                    .into_iter()
                    .rev()
                    .take(decode_limit(limit))
                    .map(|event| service.encode_event(event))
                    .collect(),
            };
            Ok(v1::EventsResponse { events })
        })
        .await
    }

    async fn rollback(&self, request: Request<v1::RollbackRequest>) -> Reply<v1::RefineEvent> {
        self.run_blocking(move |service| {
            Ok(service.encode_event(service.services.learning.roll_back_event(&request.get_ref().id)?))
        })
        .await
    }
}

impl Service {
    fn encode_event(&self, event: Event) -> v1::RefineEvent {
        let learning = &self.services.learning;
        let encode_change = |change: Change| v1::FileChange {
            entry: learning.parse_entry_versions(&change).iter().flatten().last().map(|changed| v1::StateEntry {
                updated_at_ms: wire::encode_timestamp(event.time),
                ..encode_entry(changed)
            }),
            diff: learning.format_diff(&change),
            path: change.path.display().to_string(),
            before: change.before,
            after: change.after,
        };
        v1::RefineEvent {
            id: event.id,
            time_ms: wire::encode_timestamp(event.time),
            trigger: event.trigger,
            source: event.source.as_str().into(),
            session: event.session.map(|id| self.get_session_name(&id.into())),
            evidence: event.evidence,
            changes: event.changes.into_iter().map(encode_change).collect(),
            rollback_of: event.rollback_of,
            rolled_back_by: event.rolled_back_by,
            has_case: event.case.is_some(),
            evaluation_json: event.evaluation.map(|result| result.to_string()),
            delivered: Vec::new(),
        }
    }

    /// Encodes `event` with the deliveries to a model of the entries that it wrote.
    fn encode_event_details(&self, event: Event) -> v1::RefineEvent {
        let written: Vec<_> = event
            .changes
            .iter()
            .filter_map(|change| {
                self.services.learning.parse_entry_versions(change)[1].as_ref().map(Delivery::from_entry)
            })
            .collect();
        let is_written = |delivery: &Delivery| {
            written.iter().any(|version| version.id == delivery.id && version.digest == delivery.digest)
        };
        let candidate_sessions = self.services.sessions.list_all().into_iter().filter(|session_entry| {
            !written.is_empty()
                && (session_entry.session().is_some() || session_entry.record().last_activity_at >= event.time)
        });
        // An unreadable transcript contributes no deliveries; opening that session reports the error.
        let mut delivered: Vec<_> = candidate_sessions
            .flat_map(|session_entry| list_deliveries(&session_entry, false, is_written).unwrap_or_default())
            .collect();
        delivered.sort_by_key(|delivery| delivery.time_ms);
        v1::RefineEvent { delivered, ..self.encode_event(event) }
    }
}

pub fn list_deliveries(
    session_entry: &SessionEntry,
    is_current: bool,
    predicate: impl Fn(&Delivery) -> bool,
) -> Result<Vec<v1::Delivery>> {
    if session_entry.record().message_count == 0 {
        return Ok(Vec::new());
    }
    let deliveries =
        learning::read_deliveries(&History::open(&session_entry.transcript_path())?, is_current)?.into_iter();
    let encode_delivery = |(seq, time, Delivery { id, kind, scope, version, .. })| v1::Delivery {
        id,
        kind: kind.as_str().into(),
        scope,
        version,
        session: session_entry.name(),
        seq,
        time_ms: wire::encode_timestamp(time),
    };
    Ok(deliveries.filter(|(.., delivery)| predicate(delivery)).map(encode_delivery).collect())
}

fn decode_selector(wire_selector: v1::Shelf) -> EntrySelector {
    let kind = if wire_selector.notes { Kind::Note } else { Kind::Memory };
    EntrySelector {
        kind,
        session: wire_selector.session,
        is_global: wire_selector.global,
        includes_all_scopes: wire_selector.all,
    }
}

fn decode_limit(limit: u32) -> usize {
    if limit == 0 { usize::MAX } else { limit as usize }
}

fn encode_entry(entry: &Entry) -> v1::StateEntry {
    v1::StateEntry {
        id: entry.id.clone(),
        kind: entry.kind.as_str().into(),
        scope: entry.scope.as_str().into(),
        version: entry.version,
        source: entry.source.as_str().into(),
        content: entry.content.clone(),
        evidence: entry.evidence.clone(),
        path: entry.path.display().to_string(),
        updated_at_ms: wire::encode_timestamp(entry.updated_at),
        expires_at_ms: entry.expires_at.map(wire::encode_timestamp),
    }
}
