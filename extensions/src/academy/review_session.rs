//! A review session ("sitting" in user-facing text): its card queue, and the steps that both grading modes share.

use std::collections::BTreeSet;

use agentd_harness::{BoxError, Context, Flow, PromptOrigin, time};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::deck::{Deck, Source};
use super::history::{self, Attempt, Correctness};
use super::selection::QueuedCard;
use super::{file, format_card_count, truncate_text};

const TUTOR_INSTRUCTIONS: &str = include_str!("tutor.md");
pub const TIME_FORMAT: &str = "%a %Y-%m-%d %H:%M %Z";
pub const END_MESSAGE: &str = "That ends this sitting. `/academy` shows what is next.";
pub const NOT_ANSWERED_ERROR: &str =
    "Not recorded: the learner has not answered. Ask the question and wait for a reply.";
const MAX_EVIDENCE_CHARS: usize = 2000;

/// The state that is saved in the transcript on every change. It stores only card ids; card text is read from the deck.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReviewSession {
    pub mode: Mode,
    #[serde(flatten)]
    pub source: Source,
    /// True if the deck had no history when the review session started.
    #[serde(default)]
    pub is_first: bool,
    pub queue: Vec<QueuedCard>,
    /// The sequence number at which the review session started. Earlier messages are not addressed to the tutor.
    #[serde(rename = "beganAt")]
    start_seq: u64,
    /// The ids of the cards that the model was explaining when an earlier review session was replaced.
    #[serde(rename = "taught", default, skip_serializing_if = "Vec::is_empty")]
    explained_ids: Vec<String>,
    /// The id of the card whose question the model asked last, if it did not follow the queue's order.
    #[serde(rename = "asked", default, skip_serializing_if = "Option::is_none")]
    pub asked_id: Option<String>,
    /// The ids of the cards on which the model has replied to the learner without an attempt being saved.
    #[serde(rename = "helped", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub assisted_ids: BTreeSet<String>,
    /// A message with this sequence number or a lower one cannot be an answer, because it predates the open card's
    /// question or has been consumed.
    #[serde(rename = "heardUpTo")]
    last_consumed_seq: u64,
    /// A self-graded answer to the first card, waiting for its grade.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    /// A message on the open card that the model has replied to, and that has no grade yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ungraded_message: Option<UngradedMessage>,
    /// The learner may have seen another question last, and the open card's could not be posted again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub must_repost_question: bool,
    #[serde(rename = "recording", default, skip_serializing_if = "Option::is_none")]
    pending_attempt: Option<PendingAttempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Mode {
    ModelLed,
    SelfGraded,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UngradedMessage {
    pub text: String,
    /// Whether the learner had help before sending the message.
    pub assisted: bool,
}

/// An accepted attempt that may not be in the history yet. It is persisted before the append starts, so that after an
/// interrupt or a crash the append is completed and the answer is not graded twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PendingAttempt {
    attempt: Attempt,
    history_length: u64,
    #[serde(rename = "heardUpTo")]
    last_consumed_seq: u64,
}

impl ReviewSession {
    pub fn new(cx: &Context, mode: Mode, source: Source, queue: Vec<QueuedCard>, replaced: Option<Self>) -> Self {
        let assisted_ids = replaced.as_ref().map_or_default(|previous| previous.assisted_ids.clone());
        let explained_ids = replaced.map_or_default(|mut previous| {
            let current = previous.queue.first().filter(|card| card.unseen && previous.mode == Mode::ModelLed);
            previous
                .explained_ids
                .extend(current.map(|card| card.id.clone()).filter(|id| !previous.explained_ids.contains(id)));
            previous.explained_ids
        });
        let start_seq = cx.turn_start_seq();
        Self {
            mode,
            source,
            is_first: false,
            queue,
            start_seq,
            explained_ids,
            asked_id: None,
            assisted_ids,
            last_consumed_seq: start_seq,
            answer: None,
            ungraded_message: None,
            must_repost_question: false,
            pending_attempt: None,
        }
    }

    /// Returns the review session if the learner's latest message was sent after it started.
    pub fn load_if_addressed(cx: &Context) -> Result<Option<Self>, BoxError> {
        Ok(Self::load(cx)?.filter(|review_session| {
            cx.origin() == PromptOrigin::User && cx.last_user_message_seq() > review_session.start_seq
        }))
    }

    pub fn load(cx: &Context) -> Result<Option<Self>, BoxError> {
        cx.load_state().map_err(|error| format!("the saved sitting cannot be read ({error}); `/new` clears it").into())
    }

    /// Returns the queued card whose question was asked last, or else the first.
    pub fn get_open_card(&self) -> Option<&QueuedCard> {
        self.queue.iter().find(|queued| self.asked_id.as_ref() == Some(&queued.id)).or(self.queue.first())
    }

    /// Opens the card `id`, or else the first, whose question the learner has just been shown. The caller saves the
    /// review session.
    pub fn open_card(&mut self, cx: &Context, id: Option<String>) {
        self.asked_id = id;
        self.ungraded_message = None;
        self.must_repost_question = false;
        // A self-graded answer is shown beside its reference answer before it is saved, so it may be typed ahead.
        let seq = if self.mode == Mode::ModelLed { cx.last_entry_seq() } else { cx.last_user_message_seq() };
        self.last_consumed_seq = self.last_consumed_seq.max(seq);
    }

    /// Whether the learner's latest message was sent after the open card's question, and has not been consumed.
    pub fn has_new_message(&self, cx: &Context) -> bool {
        cx.last_user_message_seq() > self.last_consumed_seq
    }

    pub fn has_pending_attempt(&self) -> bool {
        self.pending_attempt.is_some()
    }

    pub async fn read_deck(&self) -> Result<Deck, BoxError> {
        let source = self.source.clone();
        let deck = file::run_blocking(move || source.read_deck()).await;
        deck.map_err(|error| format!("{error}\n`/academy stop` ends the sitting.").into())
    }

    /// Pins the tutor's instructions in model-led mode, and presents the first card.
    pub fn start(self, cx: &Context, deck: &Deck) -> Result<Flow, BoxError> {
        let mode_hint = match self.mode {
            Mode::ModelLed => {
                cx.set_pinned_instructions(Some(self.format_instructions(deck)))?;
                "Answer from memory."
            }
            Mode::SelfGraded if cx.model().is_some() => {
                "Practice is self-graded: answer, compare, then grade yourself."
            }
            Mode::SelfGraded => {
                "No model is configured, so practice is self-graded: answer, compare, then grade yourself."
            }
        };
        // A job's message appears in a notification, so its introduction is short.
        let introduction = match cx.origin().job_id() {
            Some(_) if self.mode == Mode::SelfGraded => "Self-graded practice is due.".into(),
            Some(_) => "Practice is due.".into(),
            None => format!("{mode_hint} `skip` passes over a card and `/academy stop` ends the sitting."),
        };
        self.ask_next_question(cx, deck, &introduction)
    }

    /// Posts `introduction` with the next question, has the model explain an unseen card, or ends the review session.
    pub fn ask_next_question(mut self, cx: &Context, deck: &Deck, introduction: &str) -> Result<Flow, BoxError> {
        self.queue.retain(|queued| deck.card(&queued.id).is_some());
        self.answer = None;
        self.open_card(cx, None);
        let mut flow = Flow::Done;
        match self.queue.first().and_then(|queued| Some((queued.unseen, deck.card(&queued.id)?))) {
            None => cx.append_assistant_message(format!("{introduction}\n\n{END_MESSAGE}").trim_start())?,
            Some((true, card)) if self.mode == Mode::ModelLed => {
                cx.add_context(format!(
                    "{} Explain `{}` now, then ask its question.",
                    self.format_remaining_cards(),
                    card.id
                ))?;
                flow = Flow::AskModel;
            }
            Some((unseen, card)) => {
                let kind = if unseen { "New card" } else { "Review" };
                let remaining_count = format_card_count(self.queue.len());
                cx.append_assistant_message(
                    format!("{introduction}\n\n**{kind}** ({remaining_count} left)\n{}", card.question).trim_start(),
                )?;
            }
        }
        self.save_or_end(cx)?;
        Ok(flow)
    }

    /// Drops the open card without recording it.
    pub async fn skip_card(mut self, cx: &Context) -> Result<Flow, BoxError> {
        let deck = self.read_deck().await?;
        // A completed pending attempt has removed the card that the learner saw, so the next card must not be skipped.
        if let Some(saved) = self.finish_recording().await? {
            return self.report_and_ask_next(cx, &deck, &format_confirmation(cx, &saved));
        }
        let skipped = self.get_open_card().ok_or("there is no card to skip")?.id.clone();
        self.queue.retain(|queued| queued.id != skipped);
        self.report_and_ask_next(cx, &deck, &format!("Skipped `{skipped}`; nothing was recorded."))
    }

    /// Like [`Self::ask_next_question`], but shows `outcome` even when the model is to explain the next card.
    fn report_and_ask_next(self, cx: &Context, deck: &Deck, outcome: &str) -> Result<Flow, BoxError> {
        let flow = self.ask_next_question(cx, deck, outcome)?;
        if flow == Flow::AskModel {
            cx.reply_to_user(outcome)?;
        }
        Ok(flow)
    }

    /// Validates an attempt, appends it to the history and dequeues its card. The caller saves the review session.
    pub async fn record_attempt(
        &mut self,
        cx: &Context,
        concept: &str,
        correctness: Correctness,
        assisted: bool,
        evidence: &str,
    ) -> Result<Attempt, BoxError> {
        let Some(card) = self.queue.iter().find(|queued| queued.id == concept) else {
            return Err(format!(
                "Not recorded: `{}` is not in the queue. {}",
                truncate_text(concept, 80),
                self.format_remaining_cards()
            )
            .into());
        };
        if !self.has_new_message(cx) {
            return Err(NOT_ANSWERED_ERROR.into());
        }
        let last_consumed_seq = cx.last_user_message_seq();
        let was_explained = card.unseen && (self.mode == Mode::ModelLed || self.explained_ids.contains(&card.id));
        let evidence = truncate_text(evidence, MAX_EVIDENCE_CHARS);
        let attempt = Attempt::new(concept.into(), correctness, assisted || was_explained, evidence, time::now());

        let path = self.source.history.clone();
        let history_length = tokio::task::spawn_blocking(move || history::get_file_length(&path)).await?;
        self.pending_attempt = Some(PendingAttempt { attempt: attempt.clone(), history_length, last_consumed_seq });
        self.save_or_end(cx)?;
        cx.sync().await?;
        let path = self.source.history.clone();
        let validate_and_save = async {
            file::run_blocking(move || history::read_due_dates(&path)).await?;
            self.finish_recording().await
        };
        let saved = validate_and_save.await;
        if saved.is_err() {
            self.pending_attempt = None;
            self.save_or_end(cx)?;
        }
        Ok(saved?.unwrap_or(attempt))
    }

    /// Appends the pending attempt, if any, and returns it. Idempotent until the review session is saved.
    pub async fn finish_recording(&mut self) -> Result<Option<Attempt>, BoxError> {
        let Some(PendingAttempt { attempt, history_length, last_consumed_seq }) = self.pending_attempt.clone() else {
            return Ok(None);
        };
        let path = self.source.history.clone();
        let line = attempt.clone();
        let conflicting_attempt =
            file::run_blocking(move || history::append_once(&path, &line, history_length)).await?;
        self.queue.retain(|queued| queued.id != attempt.concept);
        self.assisted_ids.remove(&attempt.concept);
        self.last_consumed_seq = last_consumed_seq;
        self.answer = None;
        self.ungraded_message = None;
        self.pending_attempt = None;
        Ok(conflicting_attempt.or(Some(attempt)))
    }

    pub fn save_or_end(&self, cx: &Context) -> Result<(), BoxError> {
        if self.queue.is_empty() { self.end(cx) } else { cx.save_state(Some(self)) }
    }

    pub fn end(&self, cx: &Context) -> Result<(), BoxError> {
        if self.ungraded_message.is_some() {
            cx.reply_to_user("No attempt was saved for the message that was waiting for its grade.")?;
        }
        if self.mode == Mode::ModelLed {
            cx.set_pinned_instructions(None)?;
            cx.add_context("The Academy sitting is over: ask no more of its cards. Its instructions no longer apply.")?;
        }
        cx.save_state(None::<&Self>)
    }

    pub fn list_remaining_ids(&self) -> Vec<&str> {
        self.queue.iter().map(|queued| queued.id.as_str()).collect()
    }

    /// Formats the queue as a sentence for the model.
    pub fn format_remaining_cards(&self) -> String {
        format!("Remaining cards: {}.", json!(self.list_remaining_ids()))
    }

    /// Formats the context that tells the model of an attempt saved without a tool call.
    pub fn format_saved_context(&self, saved: &Attempt) -> String {
        format!("The attempt at `{}` was saved. {}", saved.concept, self.format_remaining_cards())
    }

    fn format_instructions(&self, deck: &Deck) -> String {
        let lines = self.queue.iter().filter_map(|queued| {
            let card = deck.card(&queued.id)?;
            let kind = if queued.unseen { "unseen" } else { "review" };
            let line = json!({
                "id": card.id, "kind": kind, "question": card.question, "answer": card.answer, "sources": card.sources,
            });
            Some(format!("\n{line}"))
        });
        TUTOR_INSTRUCTIONS.trim_end().to_owned() + &lines.collect::<String>()
    }
}

/// Formats the message that tells the learner what was saved.
pub fn format_confirmation(cx: &Context, saved: &Attempt) -> String {
    let introduction = if saved.is_from_other_session {
        "Not saved: another session has recorded this review, as"
    } else {
        "Saved as"
    };
    format!(
        "{introduction} {}. The next review of `{}` is {}.",
        saved.correctness.as_str(),
        saved.concept,
        format_local_time(cx, saved.due_at)
    )
}

pub fn format_local_time(cx: &Context, time: Timestamp) -> String {
    time.to_zoned_datetime(cx.workspace().time_zone()).strftime(TIME_FORMAT).to_string()
}
