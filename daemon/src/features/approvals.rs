//! Posts approval requests to the inbox, applies their answers, and adds `/approve` and `/deny`.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::{Answer, Approval, BoxError, Command, Context, Extension, Flow, Status, Workspace, async_trait};
use agentd_harness_state::policy::PolicyStore;

use super::questions::Questions;
use crate::config::SettingsSource;
use crate::events::{SessionEvent, SessionSubscriber};
use crate::inbox::{Inbox, Notification, NotificationKind};
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::{Error, ErrorKind, Result};

pub enum Decision {
    Once,
    /// Approves the call, and stores a grant for this project.
    Always,
    Deny(String),
}

/// Applies the user's answer to an approval request.
#[derive(Clone)]
pub struct ApprovalResolver {
    pub sessions: Arc<SessionRegistry>,
    pub inbox: Arc<Inbox>,
    pub policies: Arc<PolicyStore>,
}

impl ApprovalResolver {
    /// Returns the request, and its session.
    pub async fn apply_decision(&self, id: &str, decision: Decision) -> Result<(Arc<Approval>, Arc<SessionEntry>)> {
        let build_unknown_error = || Error::from(agentd_harness::SessionError::UnknownApproval(id.into()));
        let item = self
            .inbox
            .find_item(id)
            .ok()
            .filter(|item| item.notification.kind == NotificationKind::Approval)
            .ok_or_else(build_unknown_error)?;
        let session_entry = item
            .notification
            .session
            .as_ref()
            .and_then(|id| self.sessions.find_by_id(id))
            .ok_or_else(build_unknown_error)?;
        let answer = match &decision {
            Decision::Once | Decision::Always => Answer::Approved,
            Decision::Deny(reason) => {
                Answer::Denied { reason: format!("the user denied it. {reason}").trim_end().into() }
            }
        };
        let lease = self.sessions.acquire_lease(&session_entry).await?;
        let workspace = session_entry.load_workspace()?;
        let approval = lease
            .session
            .get_pending_approval()
            .filter(|approval| approval.id == item.id)
            .ok_or_else(build_unknown_error)?;
        // Grants are stored before the answer, so that the model's next call does not need approval again.
        if matches!(decision, Decision::Always) {
            for grant in approval.requirements.iter().filter_map(|requirement| requirement.grant_key.as_ref()) {
                self.policies
                    .add_grant(workspace.project_root(), grant)
                    .map_err(|error| ErrorKind::Storage.with_message(error))?;
            }
        }
        Ok((lease.session.answer_approval(&item.id, answer).await?, session_entry))
    }
}

#[derive(Clone)]
pub struct Approvals {
    pub settings: SettingsSource,
    pub resolver: ApprovalResolver,
    pub questions: Arc<Questions>,
    pub session_entry: Arc<SessionEntry>,
}

#[async_trait]
impl Extension for Approvals {
    fn name(&self) -> &str {
        "approvals"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("approve", "Let the waiting call run; add `always` to allow it for good here")
                .immediate()
                .user_only(),
            Command::new("answer", "Answer an extension's question (ID TEXT); with no text, decline")
                .immediate()
                .user_only(),
            Command::new("deny", "Refuse the waiting call; add a reason for the model").immediate().user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        if cx.origin().job_id().is_some() {
            return Err("a job cannot answer a request for approval".into());
        }
        let pending_approval = self.session_entry.session().and_then(|session| session.get_pending_approval());
        // A client sends the id of the request that it showed, in case another request has replaced it.
        let (first_word, rest) = arguments.split_once(' ').unwrap_or((arguments, ""));
        if name == "answer" {
            self.questions.answer_question(first_word, Some(rest.trim()).filter(|text| !text.is_empty()))?;
            return Ok(Flow::Done);
        }
        let is_approval_id = first_word.len() == 8 && first_word.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (id, rest) = if is_approval_id {
            (first_word.into(), rest.trim())
        } else {
            (pending_approval.ok_or("no call is waiting for approval")?.id.clone(), arguments)
        };
        let decision = match (name, rest) {
            ("deny", reason) => Decision::Deny(reason.into()),
            (_, "") => Decision::Once,
            (_, "always") => Decision::Always,
            _ => return Err("usage: /approve [always]".into()),
        };
        self.resolver.apply_decision(&id, decision).await?;
        Ok(Flow::Done)
    }

    fn get_approval_timeout(&self, cx: &Context) -> Option<Duration> {
        if self.session_entry.is_noninteractive() {
            return Some(Duration::ZERO);
        }
        // Invalid settings block the session, which then reports them.
        Duration::try_from_secs_f64(self.settings.load(&cx.workspace()).ok()?.approval_timeout_seconds?).ok()
    }
}

impl SessionSubscriber for Approvals {
    fn handle_event(&self, event: SessionEvent<'_>) {
        let inbox = &self.resolver.inbox;
        match event {
            SessionEvent::StatusChanged(Status::Waiting(approval)) => {
                let Approval { id, call, .. } = &**approval;
                let text = format!("{} {}\n{}", call.name, call.arguments, approval.format_reasons());
                let session = Some(self.session_entry.id.clone());
                inbox.add_notification(Notification {
                    kind: NotificationKind::Approval,
                    changes: None,
                    subject: id.clone(),
                    session,
                    job: self.session_entry.current_account(),
                    text,
                });
            }
            // A request that ends with its turn gets an error result.
            SessionEvent::ApprovalAnswered
            | SessionEvent::ApprovedCallStarted
            | SessionEvent::ToolCallFinished { is_error: true } => {
                inbox.remove_items(|item| {
                    item.notification.kind == NotificationKind::Approval
                        && item.notification.session.as_ref() == Some(&self.session_entry.id)
                });
            }
            _ => {}
        }
    }
}
