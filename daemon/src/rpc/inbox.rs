//! The `Inbox` service.

use agentd_proto::v1::{self, inbox_server};
use tonic::{Request, Response};

use super::{Reply, Service, require_user, wire};
use crate::ErrorKind;
use crate::checkpoints::to_wire_summary;
use crate::features::approvals::Decision;
use crate::inbox::{InboxItem, NotificationKind};

#[tonic::async_trait]
impl inbox_server::Inbox for Service {
    async fn list(&self, _: Request<v1::ListItemsRequest>) -> Reply<v1::ListItemsResponse> {
        let encode_item = |InboxItem { id, notification, count, time, .. }| v1::Item {
            approval: notification
                .session
                .as_ref()
                .and_then(|id| self.services.sessions.find_by_id(id)?.session()?.get_pending_approval())
                .filter(|approval| approval.id == id)
                .map(|approval| wire::encode_approval(&approval)),
            id,
            kind: notification.kind.to_string(),
            session: self.format_optional_session_name(notification.session.as_ref()),
            job: notification.job.map(Into::into),
            text: notification.text,
            changes: notification.changes.map(to_wire_summary),
            count,
            time_ms: wire::encode_timestamp(time),
        };
        Ok(Response::new(v1::ListItemsResponse {
            items: self.services.inbox.list_items().into_iter().map(encode_item).collect(),
        }))
    }

    async fn answer(&self, request: Request<v1::AnswerRequest>) -> Reply<v1::AnswerResponse> {
        let v1::AnswerRequest { caller, id, approve, always, reason } = request.into_inner();
        require_user(caller.as_ref(), "answer a request for approval")?;
        // An id that matches no inbox item is looked up as an approval request below.
        if let Some(item) =
            self.services.inbox.find_item(&id).ok().filter(|item| item.notification.kind == NotificationKind::Question)
        {
            let session = self.services.questions.answer_question(&item.id, approve.then_some("yes"))?;
            return Ok(Response::new(v1::AnswerResponse { approval: None, session: self.get_session_name(&session) }));
        }
        let decision = match (approve, always) {
            (false, _) => Decision::Deny(reason),
            (true, false) => Decision::Once,
            (true, true) => Decision::Always,
        };
        let (approval, session_entry) = self.services.approvals.apply_decision(&id, decision).await?;
        Ok(Response::new(v1::AnswerResponse {
            approval: Some(wire::encode_approval(&approval)),
            session: session_entry.name(),
        }))
    }

    async fn clear(&self, request: Request<v1::ClearItemsRequest>) -> Reply<v1::ClearItemsResponse> {
        let v1::ClearItemsRequest { caller, item } = request.into_inner();
        require_user(caller.as_ref(), "clear the inbox")?;
        let selected_item = item.map(|prefix| self.services.inbox.find_item(&prefix)).transpose()?;
        let needs_answer = |item: &InboxItem| {
            matches!(item.notification.kind, NotificationKind::Approval | NotificationKind::Question)
        };
        if selected_item.as_ref().is_some_and(needs_answer) {
            return Err(ErrorKind::Invalid
                .with_message("that is a request; answer it with `agent approve` or `agent deny`")
                .into());
        }
        let is_cleared = |item: &InboxItem| {
            !needs_answer(item) && selected_item.as_ref().is_none_or(|selected_item| selected_item.id == item.id)
        };
        let cleared_items = self.services.inbox.list_items().into_iter().filter(is_cleared).collect();
        let cleared_count = self.services.inbox.remove_items(is_cleared);
        if let Err(error) = self.services.changes.mark_reported_changes_seen(cleared_items).await {
            tracing::warn!(%error, "cannot mark changes as seen");
        }
        Ok(Response::new(v1::ClearItemsResponse { cleared: cleared_count as u32 }))
    }
}
