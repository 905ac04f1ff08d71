//! `/goal`: keeps a session working until a command passes.
//!
//! Each round queues the next before it does anything else, so the transcript alone carries a goal across a restart.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::tools::Shell;
use agentd_harness::{
    BoxError, Command, Context, Extension, Flow, InterruptSource, Outcome, Prompt, PromptId, TurnEndReason, Workspace,
    async_trait, truncate_middle,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::budget;
use super::children::ChildReports;
use crate::events::{SessionEvent, SessionSubscriber};
use crate::ids::Account;
use crate::inbox::{Inbox, Notification, NotificationKind};
use crate::sessions::SessionEntry;

const ROUND_COMMAND: &str = "goal-round";
const MAX_ROUNDS: u32 = 50;
const MAX_ROUNDS_WITHOUT_PROGRESS: u32 = 3;
const CHECK_TIMEOUT: Duration = Duration::from_mins(10);
const USAGE: &str = "give the goal and its check: /goal TEXT --until 'COMMAND'; `/goal off` ends one";

#[derive(Clone)]
pub struct Goals {
    child_reports: Arc<ChildReports>,
    inbox: Arc<Inbox>,
    session_entry: Arc<SessionEntry>,
    shell: Shell,
    /// The prompt id of the latest round, and its error if that error ends the goal.
    round: Arc<Mutex<(PromptId, Option<String>)>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Goal {
    id: String,
    text: String,
    until: String,
    rounds: u32,
    /// The digests of the check's outputs so far.
    #[serde(rename = "seen")]
    output_digests: Vec<String>,
    #[serde(rename = "unchanged")]
    unchanged_round_count: u32,
}

impl Goals {
    pub fn new(
        child_reports: Arc<ChildReports>,
        inbox: Arc<Inbox>,
        session_entry: Arc<SessionEntry>,
        shell: Shell,
    ) -> Self {
        Self { child_reports, inbox, session_entry, shell, round: Arc::default() }
    }

    async fn queue_round(&self, cx: &Context, goal: &Goal) -> Result<(), BoxError> {
        let prompt = Prompt {
            text: format!("/{ROUND_COMMAND} {}", goal.id),
            origin: budget::derive_unattended_origin(cx, Account::Goal)?,
            follow_up: true,
        };
        self.child_reports.sessions.acquire_lease(&self.session_entry).await?.session.send(prompt).await?;
        Ok(())
    }

    async fn run_round(&self, cx: &Context, mut goal: Goal) -> Result<Flow, BoxError> {
        let (_, failure) = std::mem::replace(&mut *self.round.lock(), (cx.prompt_id(), None));
        if let Some(cause) = failure {
            return self.end_goal(
                cx,
                NotificationKind::Failure,
                format!("The goal was given up ({cause}): {}", goal.text),
            );
        }
        self.queue_round(cx, &goal).await?;
        for report in self.child_reports.await_children(&self.session_entry).await {
            cx.add_context(report)?;
        }
        let check_result = self
            .shell
            .run_command_line(
                &goal.until,
                &cx.workspace(),
                &cx.get_secrets(),
                cx.get_sandbox()?,
                CHECK_TIMEOUT,
                Some(cx),
            )
            .await?;
        let text = &goal.text;
        let until = &goal.until;
        let rounds = &goal.rounds;
        if !check_result.is_error {
            return self.end_goal(
                cx,
                NotificationKind::Reply,
                format!("The goal is met: `{until}` passes, after {rounds} round(s). {text}"),
            );
        }
        let digest = agentd_harness_state::files::compute_digest(strip_timings(&check_result.text).as_bytes());
        goal.unchanged_round_count =
            if goal.output_digests.contains(&digest) { goal.unchanged_round_count + 1 } else { 0 };
        if goal.unchanged_round_count >= MAX_ROUNDS_WITHOUT_PROGRESS || *rounds >= MAX_ROUNDS {
            let cause = if *rounds >= MAX_ROUNDS { "that is the limit" } else { "it made no progress" };
            return self.end_goal(
                cx,
                NotificationKind::Failure,
                format!(
                    "The goal was given up after {rounds} rounds, as {cause}: {text}\n{}",
                    truncate_middle(&check_result.text, 1000)
                ),
            );
        }
        let output = truncate_middle(&check_result.text, cx.max_tool_output_bytes());
        cx.expand_command(format!("Your goal: {text}\nIt is met when `{until}` passes, which is checked when you stop. It now fails:\n{output}"))?;
        goal.output_digests.push(digest);
        cx.save_state(Some(&Goal { rounds: goal.rounds + 1, ..goal }))?;
        Ok(Flow::AskModel)
    }

    fn end_goal(&self, cx: &Context, kind: NotificationKind, text: String) -> Result<Flow, BoxError> {
        cx.reply_to_user(&text)?;
        let session = self.session_entry.id.clone();
        self.inbox.add_notification(Notification {
            changes: None,
            kind,
            subject: format!("goal/{session}"),
            session: Some(session),
            job: None,
            text,
        });
        cx.save_state(None::<&Goal>).map(|()| Flow::Done)
    }
}

#[async_trait]
impl Extension for Goals {
    fn name(&self) -> &str {
        "goal"
    }

    /// A rewind must not revive a goal that has ended, or reset its round count.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        source == self.name()
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("goal", "Keep working until a command passes (TEXT --until 'COMMAND'; off)")
                .immediate()
                .user_only(),
            Command { listed: false, ..Command::new(ROUND_COMMAND, "One round of a goal") },
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        let current = cx.load_state::<Goal>()?;
        match (name, arguments, current) {
            (ROUND_COMMAND, id, Some(goal)) if goal.id == id => return self.run_round(cx, goal).await,
            (ROUND_COMMAND, ..) => {}
            (_, "", Some(Goal { text, until, rounds, .. })) => {
                cx.reply_to_user(format!("In round {rounds}, until `{until}` passes: {text}"))?
            }
            (_, "" | "off", None) => cx.reply_to_user("There is no goal.")?,
            (_, "off", _) => cx.save_state(None::<&Goal>).and_then(|()| cx.reply_to_user("The goal is ended."))?,
            _ => {
                let (text, until) = arguments.split_once(" --until").ok_or(USAGE)?;
                let until = strip_quotes(until.trim_start_matches('=').trim());
                if until.is_empty() {
                    return Err(USAGE.into());
                }
                let goal = Goal {
                    id: agentd_harness_state::generate_id(),
                    text: strip_quotes(text.trim()).into(),
                    until: until.into(),
                    ..Goal::default()
                };
                *self.round.lock() = Default::default();
                cx.save_state(Some(&goal))?;
                self.queue_round(cx, &goal).await?;
                cx.reply_to_user(format!(
                    "Working until `{until}` passes. The result goes to the inbox; `/goal off` ends it."
                ))?;
            }
        }
        Ok(Flow::Done)
    }
}

impl SessionSubscriber for Goals {
    /// A round that a restart interrupted does not end the goal.
    fn handle_event(&self, event: SessionEvent<'_>) {
        let SessionEvent::TurnEnded(end) = event else { return };
        let ends_goal = end.reason.to_outcome() == Outcome::Failed
            || end.reason == TurnEndReason::Interrupted { source: InterruptSource::User };
        let mut round = self.round.lock();
        if end.prompt_ids.contains(&round.0) {
            round.1 = if ends_goal { end.error.map(Into::into) } else { None };
        }
    }
}

fn strip_quotes(text: &str) -> &str {
    let strip_quote = |quote| text.strip_circumfix(quote, quote).filter(|inside: &&str| !inside.contains(quote));
    strip_quote('\'').or(strip_quote('"')).unwrap_or(text)
}

/// Removes durations from `text`. They differ in every run, and must not count as progress.
fn strip_timings(text: &str) -> String {
    let is_timing = |word: &str| {
        let word = word.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        let number = word.trim_end_matches(['m', 's']);
        number.parse::<f64>().is_ok() && (number.contains('.') || number.len() < word.len())
    };
    text.split_whitespace().filter(|word| !is_timing(word)).collect()
}
