//! Posts a turn's result to the inbox when no client saw it. The scheduler reports the failures of its own runs.

use std::sync::Arc;

use agentd_checkpoint::Summary;
use agentd_harness::{BoxError, Context, Extension, InterruptSource, Part, PromptId, TurnEndReason, async_trait};
use parking_lot::Mutex;

use crate::events::{EndedTurn, SessionEvent, SessionSubscriber};
use crate::ids::{Account, RunId};
use crate::inbox::{Inbox, Notification, NotificationKind};
use crate::sessions::SessionEntry;

#[derive(Clone)]
pub struct TurnResultNotifier {
    inbox: Arc<Inbox>,
    session_entry: Arc<SessionEntry>,
    turn: Arc<Mutex<TurnState>>,
}

#[derive(Default)]
struct TurnState {
    /// The active prompts, oldest first, each with its run. Later prompts steer the turn, or run concurrently with it.
    prompts: Vec<(PromptId, Option<RunId>)>,
    last_reply: String,
    changes: Option<Summary>,
}

impl TurnResultNotifier {
    pub fn new(inbox: Arc<Inbox>, session_entry: Arc<SessionEntry>) -> Self {
        Self { inbox, session_entry, turn: Arc::default() }
    }

    /// Adds the running turn's file changes to its notification.
    pub fn set_changes(&self, changes: Summary) {
        self.turn.lock().changes = Some(changes);
    }

    fn notify_turn_end(&self, turn: &mut TurnState, end: EndedTurn<'_>) {
        let is_concurrent_command =
            turn.prompts.first().is_some_and(|(first_id, _)| !end.prompt_ids.contains(first_id));
        // A turn that the previous daemon left open has no prompt in `turn`.
        let recovered_account = if turn.prompts.is_empty() { self.session_entry.current_account() } else { None };
        let ended_prompts: Vec<_> = turn.prompts.extract_if(.., |(id, _)| end.prompt_ids.contains(id)).collect();
        if is_concurrent_command || end.reason == TurnEndReason::Withdrawn {
            return;
        }
        let can_have_waiter = ended_prompts.iter().any(|(_, run_id)| run_id.is_none());
        let job_account = ended_prompts.into_iter().find_map(|(_, run_id)| Some(Account::Job(run_id?.job)));
        let changes = turn.changes.take();
        let reply = std::mem::take(&mut turn.last_reply);
        let notification = self.build_notification(recovered_account.or(job_account), end, reply, changes.is_some());
        let is_observed =
            self.session_entry.is_observed(|id| id.map_or(can_have_waiter, |id| end.prompt_ids.contains(&id)));
        if let Some(notification) = notification
            && !is_observed
        {
            self.inbox.add_notification(Notification { changes, ..notification });
        }
    }

    fn build_notification(
        &self,
        account: Option<Account>,
        end: EndedTurn<'_>,
        reply: String,
        has_changes: bool,
    ) -> Option<Notification> {
        // A goal reports its own end, and a child reports to its parent.
        let reports_itself = self.session_entry.current_account().is_some_and(|current_account| {
            current_account == Account::Goal || self.session_entry.parent().is_some() && account.is_none()
        });
        if reports_itself {
            return None;
        }
        let session_id = self.session_entry.id.clone();
        let build_reply = |text: String| Notification {
            kind: NotificationKind::Reply,
            subject: format!("reply/{}", account.as_ref().map_or(session_id.to_string(), Account::to_string)),
            session: Some(session_id.clone()),
            job: account.clone(),
            text,
            changes: None,
        };
        match end.reason {
            TurnEndReason::Completed if !reply.is_empty() => Some(build_reply(reply)),
            TurnEndReason::Completed if has_changes => Some(build_reply("It changed files, and gave no reply.".into())),
            TurnEndReason::Completed => None,
            _ if has_changes && account.is_some() => Some(build_reply("It changed files, and did not finish.".into())),
            TurnEndReason::Interrupted { source: InterruptSource::User } => None,
            _ if account.is_some() || self.session_entry.is_stopped() || self.session_entry.is_removed() => None,
            _ => Some(Notification::failure(
                Some(session_id),
                None,
                "turn",
                format!("A turn did not finish: {}", end.error?),
            )),
        }
    }
}

#[async_trait]
impl Extension for TurnResultNotifier {
    fn name(&self) -> &str {
        "inbox"
    }

    /// A turn that resumes after a restart publishes no `PromptStarted` event.
    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        let prompt = (cx.prompt_id(), RunId::from_origin(&cx.origin()));
        let mut turn = self.turn.lock();
        turn.changes = None;
        if turn.prompts.iter().all(|(id, _)| *id != prompt.0) {
            turn.prompts.insert(0, prompt);
        }
        Ok(())
    }
}

impl SessionSubscriber for TurnResultNotifier {
    fn handle_event(&self, event: SessionEvent<'_>) {
        let mut turn = self.turn.lock();
        match event {
            SessionEvent::PromptStarted { prompt_id, origin, .. } => {
                turn.prompts.push((prompt_id, RunId::from_origin(origin)))
            }
            SessionEvent::ReplyRecorded { content } => turn.last_reply = Part::concat_text(content).trim().into(),
            SessionEvent::TurnExcluded => turn.last_reply.clear(),
            SessionEvent::TurnEnded(end) => self.notify_turn_end(&mut turn, end),
            _ => {}
        }
    }
}
