//! The Academy tutor: spaced repetition on a deck of cards. The model explains and grades; this module selects the
//! cards and records the attempts. User-facing text calls a review session a "sitting".

mod anki;
mod command;
mod deck;
mod draft;
mod file;
mod grading;
mod history;
mod merge;
mod model_led;
mod open_card;
mod progress;
mod record_attempt;
mod redaction;
mod reminder;
mod review_session;
mod selection;
mod self_graded;
mod sheet;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use agentd_harness::{
    BoxError, Command, Context, EntryKind, Event, Extension, Flow, PromptOrigin, Rewind, Step, Tool, ToolCall, TurnEnd,
    Verdict, Workspace, async_trait, time,
};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

pub use deck::Source;
pub use merge::import_cards;
pub use progress::{compute_stats, get_status};
pub use reminder::{Preference, Reminders};
pub use sheet::Options as ImportOptions;

use model_led::TurnState;
use record_attempt::RecordAttempt;
use review_session::{Mode, ReviewSession};
use selection::Selection;

const NAME: &str = "academy";
const PRACTICE_TOOLS: [&str; 2] = ["read", record_attempt::NAME];

/// Adds `/academy` and `record_attempt` to one session. Practice with a model also needs the `read` tool.
#[derive(Clone)]
pub struct Academy {
    state_dir: PathBuf,
    settings: Arc<dyn Fn() -> Result<Settings, BoxError> + Send + Sync>,
    /// The running turn began with `/academy`, so it is practice even if a job sent it.
    is_command_turn: Arc<AtomicBool>,
    turn: Arc<Mutex<TurnState>>,
    reminders: Option<Arc<dyn Reminders>>,
    notes: Arc<NotesProvider>,
}

type NotesProvider = dyn Fn(&Context) -> BTreeMap<String, String> + Send + Sync;

/// The tutor's settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// The most cards in one sitting.
    pub cards_per_sitting: NonZeroUsize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { cards_per_sitting: const { NonZeroUsize::new(20).unwrap() } }
    }
}

impl Academy {
    /// A tutor that keeps the built-in deck's history in `state_dir`, which it creates on the first write.
    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: state_dir.into(),
            settings: Arc::new(|| Ok(Settings::default())),
            is_command_turn: Arc::default(),
            turn: Arc::default(),
            reminders: None,
            notes: Arc::new(|_| BTreeMap::new()),
        }
    }

    /// Sets the settings provider, which is called at the start of each review session. The provider may block.
    #[must_use]
    pub fn settings(self, settings: impl Fn() -> Result<Settings, BoxError> + Send + Sync + 'static) -> Self {
        Self { settings: Arc::new(settings), ..self }
    }

    /// Enables `/academy remind`.
    #[must_use]
    pub fn reminders(self, reminders: impl Reminders) -> Self {
        Self { reminders: Some(Arc::new(reminders)), ..self }
    }

    /// Sets the provider of the notes in effect at each attempt, keyed by id. The statistics compare recall with and
    /// without each note.
    #[must_use]
    pub fn notes(self, notes: impl Fn(&Context) -> BTreeMap<String, String> + Send + Sync + 'static) -> Self {
        Self { notes: Arc::new(notes), ..self }
    }

    /// Returns whether a review session is active after `event`, or `None` if `event` does not save the tutor's state.
    pub fn sitting_active(event: &Event) -> Option<bool> {
        let Event::Entry(entry) = event else { return None };
        match &entry.kind {
            EntryKind::State { source, value } if source == NAME => Some(!value.is_null()),
            _ => None,
        }
    }

    /// Returns the review session if it is model-led and the running turn belongs to it.
    fn load_model_led_session(&self, cx: &Context) -> Result<Option<ReviewSession>, BoxError> {
        let review_session = if self.is_command_turn.load(Ordering::Relaxed) {
            ReviewSession::load(cx)
        } else {
            ReviewSession::load_if_addressed(cx)
        };
        Ok(review_session?.filter(|review_session| review_session.mode == Mode::ModelLed))
    }

    async fn handle_message(&self, cx: &Context, review_session: ReviewSession, text: &str) -> Result<Flow, BoxError> {
        match review_session.mode {
            _ if text.trim().eq_ignore_ascii_case("skip") => {
                self.turn.lock().advance();
                review_session.skip_card(cx).await
            }
            Mode::SelfGraded => self_graded::handle_message(cx, review_session, text).await,
            Mode::ModelLed => self.receive_message(cx, review_session, text).await,
        }
    }

    /// Selects cards and starts a review session. All validation happens before the active review session is replaced.
    async fn start_review_session(&self, cx: &Context, mode: Mode, source: Source) -> Result<Flow, BoxError> {
        let mut active_session = ReviewSession::load(cx)?;
        if let Some(active_session) = &mut active_session {
            active_session.finish_recording().await?;
            if let Some(flow) = self_graded::repeat_grade_prompt(cx, active_session).await? {
                return Ok(flow);
            }
        }
        // Only the learner can discard an ungraded message, by choosing another deck or mode.
        let is_job = cx.origin() != PromptOrigin::User;
        if let Some(active_session) = active_session.take_if(|active_session| {
            let is_same_practice = mode == Mode::ModelLed && active_session.source.key() == source.key();
            active_session.ungraded_message.is_some() && (is_job || is_same_practice)
        }) {
            return self.resume_grading(cx, active_session).await;
        }
        let deck_source = source.clone();
        let settings = self.settings.clone();
        let (deck, selection, is_first) = file::run_blocking(move || {
            let limit = settings()?.cards_per_sitting;
            let deck = deck_source.read_deck()?;
            let due_dates = history::read_due_dates(&deck_source.history)?;
            let selection = selection::select_cards(&deck, &due_dates, time::now(), limit);
            Ok::<_, BoxError>((deck, selection, due_dates.is_empty()))
        })
        .await?;
        // A job must not switch a self-graded review session to model-led mode.
        let mode = match &active_session {
            Some(active_session) if cx.origin() != PromptOrigin::User && mode == Mode::ModelLed => active_session.mode,
            _ => mode,
        };
        if let Some(active_session) = &active_session {
            active_session.end(cx)?;
        }
        match selection {
            Selection::Queue(queue) => {
                let mut review_session = ReviewSession::new(cx, mode, source, queue, active_session);
                review_session.is_first = is_first;
                review_session.start(cx, &deck)
            }
            Selection::NothingDueUntil(next_due_at) => {
                cx.reply_to_user(format!(
                    "Nothing is due. The next review is {}.",
                    review_session::format_local_time(cx, next_due_at)
                ))?;
                Ok(Flow::Done)
            }
        }
    }
}

#[async_trait]
impl Extension for Academy {
    fn name(&self) -> &str {
        NAME
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(RecordAttempt(self.clone()))]
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![Command::new(
            NAME,
            "Practise the cards that are due (a deck; --self; skip; stop; status; stats; remind; draft)",
        )]
    }

    async fn before_turn(&self, _: &Context) -> Result<(), BoxError> {
        self.is_command_turn.store(false, Ordering::Relaxed);
        *self.turn.lock() = TurnState::default();
        Ok(())
    }

    async fn run_command(&self, cx: &Context, _: &str, arguments: &str) -> Result<Flow, BoxError> {
        self.is_command_turn.store(true, Ordering::Relaxed);
        self.run_practice_step(cx, self.dispatch_command(cx, arguments)).await
    }

    async fn on_message(&self, cx: &Context, text: &str) -> Result<Flow, BoxError> {
        let Some(review_session) = ReviewSession::load_if_addressed(cx)? else { return Ok(Flow::AskModel) };
        self.run_practice_step(cx, self.handle_message(cx, review_session, text)).await
    }

    /// A reset discards the unanswered question, so the reminder is rescheduled.
    async fn before_reset(&self, cx: &Context) -> Result<(), BoxError> {
        // Unreadable state is ignored, because a reset is how the user clears it.
        let Ok(Some(review_session)) = ReviewSession::load(cx) else { return Ok(()) };
        self.update_reminder(cx, &review_session).await
    }

    /// Saved attempts stay in the deck's history, so an earlier queue would ask and record their cards again. A rewind
    /// therefore ends the review session.
    async fn before_rewind(&self, cx: &Context, _: &Rewind) -> Result<(), BoxError> {
        let Some(mut review_session) = ReviewSession::load(cx)? else { return Ok(()) };
        review_session.finish_recording().await?;
        review_session.end(cx)?;
        cx.report_progress("The rewind ends this sitting. Saved attempts are kept, and `/academy` starts another.")?;
        self.update_reminder(cx, &review_session).await
    }

    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        [NAME, draft::STATE_KEY].contains(&source)
    }

    async fn before_step(&self, cx: &Context, step: &mut Step) -> Result<(), BoxError> {
        let is_leading = self.load_model_led_session(cx)?.is_some();
        if is_leading {
            step.set_active_tools(&PRACTICE_TOOLS)?;
            self.turn.lock().is_question_uncertain = true;
        }
        // The reply after the last card's attempt comes when the sitting has ended.
        let is_practice = is_leading || self.turn.lock().has_advanced;
        if is_practice {
            step.rewrite_reply(redaction::MARKERS, redaction::redact_reply);
        }
        // The reference answers are in the context of every turn of a sitting, including a job's.
        if is_practice || ReviewSession::load(cx)?.is_some() {
            step.hide_reasoning();
        }
        Ok(())
    }

    /// Clients show what `read` returns, so the deck and its history would reveal the answers.
    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        let ("read", Some(path)) = (call.name.as_str(), call.arguments["path"].as_str()) else {
            return Ok(Verdict::Allow);
        };
        let Some(review_session) = self.load_model_led_session(cx)? else { return Ok(Verdict::Allow) };
        let path = cx.workspace().resolve_path(path);
        if tokio::task::spawn_blocking(move || review_session.source.contains_file(&path)).await? {
            let reason = "The deck and its history cannot be read during a sitting. Use the cards that you were given.";
            return Ok(Verdict::Block(reason.into()));
        }
        Ok(Verdict::Allow)
    }

    async fn after_reply(&self, cx: &Context, reply: &str) -> Result<Flow, BoxError> {
        self.review_reply(cx, reply).await
    }

    async fn on_turn_end(&self, cx: &Context, end: TurnEnd<'_>) -> Result<(), BoxError> {
        self.finish_turn(cx, end.reason).await
    }
}

async fn stop_review_session(cx: &Context) -> Result<Flow, BoxError> {
    let Some(mut review_session) = ReviewSession::load(cx)? else {
        cx.reply_to_user("No sitting is under way.")?;
        return Ok(Flow::Done);
    };
    // Stopping must succeed even if the deck or history is corrupt, so this error is only a warning.
    if let Err(error) = review_session.finish_recording().await {
        cx.warn(format!("The last attempt may not have been saved: {error}"))?;
    }
    review_session.end(cx)?;
    cx.reply_to_user(format!(
        "Stopped the sitting, with {} left for another time.",
        format_card_count(review_session.queue.len())
    ))?;
    Ok(Flow::Done)
}

/// Returns the first `limit` characters of `text`, followed by an ellipsis if `text` is longer.
fn truncate_text(text: &str, limit: usize) -> String {
    text.char_indices().nth(limit).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

fn format_card_count(count: usize) -> String {
    format!("{count} card{}", if count == 1 { "" } else { "s" })
}
