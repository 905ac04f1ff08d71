//! Keeps the open card equal to the question that the learner saw last.

use agentd_harness::{BoxError, Context};

use super::deck::{Card, Deck};
use super::review_session::ReviewSession;

impl ReviewSession {
    pub fn find_open_card<'a>(&self, deck: &'a Deck) -> Option<&'a Card> {
        deck.card(&self.get_open_card()?.id)
    }

    /// Returns the id of the queued card whose question ends `reply`.
    pub fn find_asked_id(&self, deck: &Deck, reply: &str) -> Option<String> {
        let cards = self.queue.iter().filter_map(|queued| deck.card(&queued.id));
        find_final_question(reply, cards.map(|card| (card.id.as_str(), card.question.as_str()))).map(Into::into)
    }

    /// Opens the card whose question ends `reply`, and saves the review session. Returns whether there is one.
    pub fn track_question(&mut self, cx: &Context, deck: &Deck, reply: &str) -> Result<bool, BoxError> {
        let Some(id) = self.find_asked_id(deck, reply) else { return Ok(false) };
        self.open_card(cx, Some(id));
        self.save_or_end(cx).map(|()| true)
    }

    /// Posts the open card's question again, and saves the review session.
    pub fn repost_question(&mut self, cx: &Context, deck: &Deck) -> Result<(), BoxError> {
        self.queue.retain(|queued| deck.card(&queued.id).is_some());
        if let Some(card) = self.find_open_card(deck) {
            cx.append_assistant_message(format!("**Open card** (answer it, or type `skip`)\n{}", card.question))?;
            self.open_card(cx, Some(card.id.clone()));
        }
        self.save_or_end(cx)
    }
}

/// Returns the id of the only `(id, question)` pair whose question is the last sentence or line of `reply`.
fn find_final_question<'a>(reply: &str, questions: impl Iterator<Item = (&'a str, &'a str)>) -> Option<&'a str> {
    let reply = normalize_text(reply);
    let mut matches = questions.filter(|(_, question)| {
        let question = normalize_text(question);
        let prefix = reply.strip_suffix(&question).filter(|_| !question.is_empty());
        prefix.is_some_and(|prefix| prefix.trim_end_matches(' ').chars().last().is_none_or(|c| "\n.!?:".contains(c)))
    });
    let (id, _) = matches.next()?;
    matches.next().is_none().then_some(id)
}

/// Removes Markdown emphasis and letter case.
fn normalize_text(text: &str) -> String {
    text.replace(['*', '_', '`'], "").trim().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unambiguous_question_at_the_end_of_a_reply_is_found() {
        let questions =
            [("a", "What is a?"), ("b", "Is a?"), ("c", "2+2"), ("d", "2-2"), ("e", "dog"), ("f", "Dog"), ("g", "cat")];
        for (reply, expected) in [
            ("Is a? No, first: **what is `a`**?\n", Some("a")),
            ("Right.\n2-2", Some("d")),
            ("What is a? And what about the other one?", None),
            ("The word means cat", None),
            ("Next: dog", None),
            ("", None),
        ] {
            assert_eq!(find_final_question(reply, questions.into_iter()), expected, "{reply}");
        }
    }
}
