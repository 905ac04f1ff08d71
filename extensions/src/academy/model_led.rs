//! Practice with a model: each learner message ends in a saved attempt, or in a notice that none was saved.

use agentd_harness::{BoxError, Context, Flow, InterruptSource, PromptOrigin, TurnEndReason};

use super::deck::Deck;
use super::record_attempt::Assessment;
use super::review_session::{self, Mode, ReviewSession, UngradedMessage};
use super::{Academy, grading, truncate_text};

const NOT_SAVED_PREFIX: &str = "No attempt was saved";

/// The tutor's state for the running turn.
#[derive(Default)]
pub struct TurnState {
    /// The learner's text for which no outcome has been reported yet.
    pub pending_message: Option<String>,
    /// The open card has changed. A later message of this turn may predate its question, so it is not an answer.
    pub has_advanced: bool,
    /// The learner may have seen a question other than the open card's.
    pub is_question_uncertain: bool,
}

impl TurnState {
    /// Marks the pending message as consumed by a saved attempt or a skip.
    pub fn advance(&mut self) {
        self.pending_message = None;
        self.has_advanced = true;
    }
}

impl Academy {
    /// Keeps the learner's `text` until the model has replied to it.
    pub(super) async fn receive_message(
        &self,
        cx: &Context,
        mut review_session: ReviewSession,
        text: &str,
    ) -> Result<Flow, BoxError> {
        if let Some(saved) = review_session.finish_recording().await? {
            cx.reply_to_user(review_session::format_confirmation(cx, &saved))?;
            cx.add_context(review_session.format_saved_context(&saved))?;
            review_session.save_or_end(cx)?;
            self.turn.lock().advance();
        } else if review_session.ungraded_message.is_some() {
            return self.resume_grading(cx, review_session).await;
        } else if review_session.must_repost_question {
            let deck = review_session.read_deck().await?;
            cx.reply_to_user(format!("{NOT_SAVED_PREFIX}: the previous turn did not finish."))?;
            return review_session.repost_question(cx, &deck).map(|()| Flow::Done);
        }
        let is_stale = !review_session.has_new_message(cx);
        let mut turn = self.turn.lock();
        turn.has_advanced |= is_stale;
        let earlier_text = turn.pending_message.take();
        turn.pending_message = Some(earlier_text.map_or_else(|| text.into(), |earlier| format!("{earlier}\n{text}")));
        Ok(Flow::AskModel)
    }

    /// Grades the pending message if the model recorded nothing for it, and ensures that the open card was asked last.
    pub(super) async fn review_reply(&self, cx: &Context, reply: &str) -> Result<Flow, BoxError> {
        let pending_message = self.turn.lock().pending_message.take();
        let Some(mut review_session) = load_if_model_led(cx) else { return Ok(Flow::Done) };
        if pending_message.is_none() && !self.turn.lock().is_question_uncertain {
            // Another sender's turn has the cards in its context. An unreadable deck is reported when a message needs it.
            if review_session.ungraded_message.is_none()
                && let Ok(deck) = review_session.read_deck().await
            {
                review_session.track_question(cx, &deck, reply)?;
            }
            return Ok(Flow::Done);
        }
        let has_advanced = self.turn.lock().has_advanced;
        let flow = match pending_message {
            Some(message) if !has_advanced => {
                keep_message(cx, &mut review_session, &message)?;
                self.grade_kept_message(cx, review_session, reply).await?
            }
            _ => {
                if pending_message.is_some() {
                    cx.reply_to_user(format!(
                        "{NOT_SAVED_PREFIX} for your last message: it arrived while the card was changing."
                    ))?;
                }
                // After a read error, `finish_turn` defers the question.
                let Ok(deck) = review_session.read_deck().await else { return Ok(Flow::Done) };
                if !review_session.track_question(cx, &deck, reply)? {
                    review_session.repost_question(cx, &deck)?;
                }
                Flow::Done
            }
        };
        self.turn.lock().is_question_uncertain = false;
        Ok(flow)
    }

    /// Grades the message that an earlier turn left ungraded. A job only repeats the notice, so that it costs no tokens.
    pub(super) async fn resume_grading(&self, cx: &Context, review_session: ReviewSession) -> Result<Flow, BoxError> {
        if cx.origin() != PromptOrigin::User {
            return report_kept_message(cx, &review_session, &review_session.read_deck().await?).map(|()| Flow::Done);
        }
        cx.reply_to_user("Grading the message that was kept, instead of this one.")?;
        self.turn.lock().is_question_uncertain = true;
        let flow = self.grade_kept_message(cx, review_session, "").await?;
        self.turn.lock().is_question_uncertain = false;
        Ok(flow)
    }

    /// Reports the outcome of a turn that ended before [`Self::review_reply`] finished, and restores the question.
    pub(super) async fn finish_turn(&self, cx: &Context, reason: TurnEndReason) -> Result<(), BoxError> {
        let turn = std::mem::take(&mut *self.turn.lock());
        // After a crash this runs when the session next starts, which a message that is already typed can cause.
        let has_crashed = reason == TurnEndReason::Interrupted { source: InterruptSource::Crash }
            && cx.origin() == PromptOrigin::User;
        if !has_crashed && !turn.is_question_uncertain && turn.pending_message.is_none() {
            return Ok(());
        }
        let Some(mut review_session) = load_if_model_led(cx) else { return Ok(()) };
        if review_session.has_pending_attempt() {
            return cx.reply_to_user("Saving the attempt did not finish. Your next message completes it.");
        }
        if turn.pending_message.is_some() {
            cx.reply_to_user(format!("{NOT_SAVED_PREFIX} for your last message: the turn did not finish."))?;
        }
        // An unreadable deck is reported when a message needs it.
        match (review_session.read_deck().await, review_session.ungraded_message.is_some()) {
            (Ok(deck), true) => report_kept_message(cx, &review_session, &deck),
            (Ok(deck), false) if !has_crashed => review_session.repost_question(cx, &deck),
            _ => {
                review_session.must_repost_question = true;
                review_session.save_or_end(cx)
            }
        }
    }

    /// `reply` is the text that the learner saw last.
    async fn grade_kept_message(
        &self,
        cx: &Context,
        mut review_session: ReviewSession,
        reply: &str,
    ) -> Result<Flow, BoxError> {
        let deck = review_session.read_deck().await.map_err(|cause| format!("{NOT_SAVED_PREFIX}: {cause}"))?;
        let (Some(card), Some(message)) =
            (review_session.find_open_card(&deck), review_session.ungraded_message.clone())
        else {
            cx.reply_to_user(format!("{NOT_SAVED_PREFIX}: that card is no longer in the deck."))?;
            return self.run_practice_step(cx, async { review_session.ask_next_question(cx, &deck, "") }).await;
        };
        let correctness = match grading::request_grade(cx, card, &message.text).await {
            Ok(Some(correctness)) => correctness,
            Ok(None) => {
                cx.reply_to_user(format!("{NOT_SAVED_PREFIX}: that was not an answer."))?;
                // The reply may have taken the message for an answer, and asked the next card.
                if review_session.find_asked_id(&deck, reply).as_ref() == Some(&card.id) {
                    review_session.ungraded_message = None;
                    review_session.save_or_end(cx)?;
                } else {
                    review_session.repost_question(cx, &deck)?;
                }
                return Ok(Flow::Done);
            }
            Err(cause) => {
                cx.add_context(format!("{NOT_SAVED_PREFIX}. {}", review_session.format_remaining_cards()))?;
                if grading::is_retryable(&cause) {
                    cx.reply_to_user(format!("Grading failed ({cause})."))?;
                    report_kept_message(cx, &review_session, &deck)?;
                } else {
                    cx.reply_to_user(format!("{NOT_SAVED_PREFIX}: grading failed ({cause})."))?;
                    review_session.repost_question(cx, &deck)?;
                }
                return Ok(Flow::Done);
            }
        };
        let evidence = format!("The learner answered: {}", message.text.trim());
        let assessment = Assessment { concept: card.id.clone(), correctness, assisted: message.assisted, evidence };
        let saved = self.save_attempt(cx, &mut review_session, assessment).await?;
        if review_session.queue.is_empty() {
            cx.append_assistant_message(review_session::END_MESSAGE)?;
            return Ok(Flow::Done);
        }
        cx.add_context(review_session.format_saved_context(&saved))?;
        if review_session.track_question(cx, &deck, reply)? {
            return Ok(Flow::Done);
        }
        self.run_practice_step(cx, async { review_session.ask_next_question(cx, &deck, "") }).await
    }
}

/// Unreadable state counts as no review session, because the hooks before the request have reported it.
fn load_if_model_led(cx: &Context) -> Option<ReviewSession> {
    ReviewSession::load(cx).ok()?.filter(|review_session| review_session.mode == Mode::ModelLed)
}

/// Saves `text` before its grading request, which can fail or be interrupted. The model's reply may have revealed the
/// answer, so any later message on the card is assisted.
fn keep_message(cx: &Context, review_session: &mut ReviewSession, text: &str) -> Result<(), BoxError> {
    let open_id = review_session.get_open_card().ok_or("the sitting has no open card")?.id.clone();
    let assisted = !review_session.assisted_ids.insert(open_id);
    let text = truncate_text(text, grading::MAX_MESSAGE_CHARS);
    review_session.ungraded_message = Some(UngradedMessage { text, assisted });
    review_session.save_or_end(cx)
}

fn report_kept_message(cx: &Context, review_session: &ReviewSession, deck: &Deck) -> Result<(), BoxError> {
    let question = review_session.find_open_card(deck).map_or("", |card| &card.question);
    cx.append_assistant_message(format!(
        "{NOT_SAVED_PREFIX} yet. Your message on this card is kept: send any message to have it graded, or type \
         `skip`.\n{question}"
    ))
}
