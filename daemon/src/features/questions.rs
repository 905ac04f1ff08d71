//! Questions from an extension to the user. A question stays in the inbox until it is answered or its process exits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use agentd_harness::{BoxError, Choice, Context};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::config::SettingsSource;
use crate::ids::SessionId;
use crate::inbox::{Inbox, Notification, NotificationKind};
use crate::sessions::SessionEntry;
use crate::{ErrorKind, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_hours(1);

pub struct Questions {
    settings: SettingsSource,
    inbox: Arc<Inbox>,
    /// The unanswered questions, by id.
    open_questions: Mutex<HashMap<String, Question>>,
}

struct Question {
    session: SessionId,
    choices: Vec<String>,
    answer: oneshot::Sender<Option<String>>,
}

/// Withdraws the question when dropped.
struct QuestionGuard<'a> {
    questions: &'a Questions,
    id: String,
}

impl Questions {
    pub fn new(settings: SettingsSource, inbox: Arc<Inbox>) -> Self {
        Self { settings, inbox, open_questions: Mutex::default() }
    }

    pub async fn ask_question(
        &self,
        session_entry: &Arc<SessionEntry>,
        cx: &Context,
        text: String,
        choices: Vec<String>,
    ) -> Result<Option<String>, BoxError> {
        if session_entry.is_noninteractive() {
            return cx.warn(format!("there is nobody to answer this. {text}")).map(|()| None);
        }
        let guard = QuestionGuard { questions: self, id: agentd_harness_state::generate_id() };
        let id = &guard.id;
        let (answer, answer_receiver) = oneshot::channel();
        let offered = choices.iter().map(|label| Choice {
            label: label.clone(),
            command: format!("/answer {id} {label}"),
            draft: false,
        });
        let mut menu: Vec<_> = offered.collect();
        if choices.is_empty() {
            menu.push(Choice { label: "Type an answer".into(), command: format!("/answer {id} "), draft: true });
        }
        let answer_usage =
            format!("/answer {id} {}", if choices.is_empty() { "TEXT".into() } else { choices.join(" | ") });
        self.open_questions.lock().insert(id.clone(), Question { session: session_entry.id.clone(), choices, answer });
        let text = format!("{text}\nTo answer, send: {answer_usage}");
        cx.reply_with_choices(&text, menu)?;
        self.inbox.add_notification(Notification {
            kind: NotificationKind::Question,
            changes: None,
            subject: id.clone(),
            session: Some(session_entry.id.clone()),
            job: session_entry.current_account(),
            text,
        });
        let seconds = self.settings.load(&cx.workspace())?.approval_timeout_seconds;
        let time_limit =
            seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(DEFAULT_TIMEOUT);
        // A timeout or a withdrawn question counts as declined.
        Ok(tokio::time::timeout(time_limit, answer_receiver).await.ok().and_then(Result::ok).flatten())
    }

    /// Answers the question `id`, and returns its session's id. `text` is a choice or its number, or `None` to decline.
    pub fn answer_question(&self, id: &str, text: Option<&str>) -> Result<SessionId> {
        let mut open_questions = self.open_questions.lock();
        let question = open_questions.remove(id).ok_or_else(|| {
            ErrorKind::NotFound.with_message("no such question is waiting; `agent inbox` shows those that are")
        })?;
        let choices = &question.choices;
        let find_choice = |text: &str| {
            choices
                .iter()
                .find(|choice| choice.eq_ignore_ascii_case(text))
                .or_else(|| choices.get(text.parse::<usize>().ok()?.checked_sub(1)?))
        };
        let selection = if choices.is_empty() { None } else { text.map(find_choice) };
        let answer = match selection {
            None => text.map(Into::into),
            Some(Some(choice)) => Some(choice.clone()),
            Some(None) => {
                let error = ErrorKind::Invalid
                    .with_message(format_args!("send `/answer {id}` with one of: {}", choices.join(" | ")));
                open_questions.insert(id.into(), question);
                return Err(error);
            }
        };
        // Fails only if the extension has stopped waiting for the answer.
        let _ = question.answer.send(answer);
        Ok(question.session)
    }
}

impl Drop for QuestionGuard<'_> {
    fn drop(&mut self) {
        self.questions.open_questions.lock().remove(&self.id);
        self.questions.inbox.remove_items(|item| item.id == self.id);
    }
}
