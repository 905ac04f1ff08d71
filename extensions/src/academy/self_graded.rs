//! Practice with no model: the question, the learner's answer, the reference answer, then the learner's own grade.

use agentd_harness::{BoxError, Context, Flow};

use super::deck::Card;
use super::history::Correctness;
use super::review_session::{self, ReviewSession};
use super::truncate_text;

const GRADE_PROMPT: &str = "Grade your answer: type `correct`, `partial` or `incorrect` (or `c`, `p`, `i`).";
const MAX_ANSWER_CHARS: usize = 1000;

/// Handles `text` as the answer to the first card, or as the grade of a pending answer.
pub async fn handle_message(cx: &Context, mut review_session: ReviewSession, text: &str) -> Result<Flow, BoxError> {
    let deck = review_session.read_deck().await?;
    // The learner has not seen the next question, so this message cannot answer it.
    if let Some(saved) = review_session.finish_recording().await? {
        return review_session.ask_next_question(cx, &deck, &review_session::format_confirmation(cx, &saved));
    }
    let Some(card) = review_session.queue.first().and_then(|queued| deck.card(&queued.id)) else {
        return review_session.ask_next_question(
            cx,
            &deck,
            "That card is no longer in the deck; nothing was recorded.",
        );
    };
    match (&review_session.answer, parse_grade(text)) {
        (None, _) => {
            review_session.answer = Some(truncate_text(text.trim(), MAX_ANSWER_CHARS));
            review_session.save_or_end(cx)?;
            cx.append_assistant_message(format_reference_answer(card))?;
        }
        (Some(_), None) => cx.append_assistant_message(format!("That is not a grade. {GRADE_PROMPT}"))?,
        (Some(answer), Some(grade)) => {
            let evidence = format!("self-graded; the learner answered: {answer}");
            let saved = review_session.record_attempt(cx, &card.id, grade, false, &evidence).await?;
            return review_session.ask_next_question(cx, &deck, &review_session::format_confirmation(cx, &saved));
        }
    }
    Ok(Flow::Done)
}

/// Repeats the prompt for a pending grade. The learner has seen the reference answer, so must not answer again.
pub async fn repeat_grade_prompt(cx: &Context, review_session: &ReviewSession) -> Result<Option<Flow>, BoxError> {
    let (Some(answer), Some(queued)) = (&review_session.answer, review_session.queue.first()) else { return Ok(None) };
    let deck = review_session.read_deck().await?;
    let Some(card) = deck.card(&queued.id) else { return Ok(None) };
    cx.append_assistant_message(format!(
        "Your self-graded answer is waiting for its grade.\n\n{}\n\n**Your answer**\n{answer}\n\n{}",
        card.question,
        format_reference_answer(card)
    ))?;
    Ok(Some(Flow::Done))
}

fn format_reference_answer(card: &Card) -> String {
    let sources = match card.sources.as_slice() {
        [] => String::new(),
        sources => format!("\nSources: {}", sources.join(", ")),
    };
    format!("**Reference answer**\n{}{sources}\n\n{GRADE_PROMPT}", card.answer)
}

fn parse_grade(text: &str) -> Option<Correctness> {
    let text = text.trim().to_ascii_lowercase();
    Correctness::ALL.into_iter().find(|grade| text == grade.as_str() || text == grade.as_str()[..1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grade_is_the_word_or_its_first_letter_and_nothing_else() {
        assert_eq!([" Correct\n", "P", "i "].map(parse_grade), Correctness::ALL.map(Some));
        assert_eq!(["", "cor", "not correct", "I think so", "ç"].map(parse_grade), [None; 5]);
    }
}
