//! Selects the cards of a review session. Pure: the current time is a parameter.

use std::num::NonZeroUsize;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::deck::Deck;
use super::history::DueDates;

#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    /// At least one card.
    Queue(Vec<QueuedCard>),
    /// Every card has a review in the future, and this is the earliest.
    NothingDueUntil(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuedCard {
    pub id: String,
    /// True if the card has no attempt in the history; false if it is a review.
    pub unseen: bool,
}

/// Selects up to `limit` cards: due reviews first, then unseen cards, each group in deck order.
pub fn select_cards(deck: &Deck, due: &DueDates, now: Timestamp, limit: NonZeroUsize) -> Selection {
    let iter_due_dates = || deck.cards().iter().map(|card| (card, due.get(&card.id).copied()));
    let reviews = iter_due_dates().filter(|(_, due)| due.is_some_and(|due| due <= now));
    let unseen = iter_due_dates().filter(|(_, due)| due.is_none());
    let selected = reviews.chain(unseen).take(limit.get());
    let queue: Vec<_> = selected.map(|(card, due)| QueuedCard { id: card.id.clone(), unseen: due.is_none() }).collect();
    match iter_due_dates().filter_map(|(_, due)| due).min() {
        Some(next) if queue.is_empty() => Selection::NothingDueUntil(next),
        _ => Selection::Queue(queue),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_deck_yields_its_first_eligible_cards_or_its_next_review() {
        let mut random = fastrand::Rng::with_seed(7);
        let to_timestamp = |second| Timestamp::from_second(second).unwrap();
        for _ in 0..2000 {
            let dates: Vec<_> =
                (0..random.usize(1..12)).map(|_| (random.u8(..4) > 0).then(|| random.i64(-2..6))).collect();
            let build_card =
                |index: usize| json!({ "id": index.to_string(), "question": "q", "answer": "a", "sources": [] });
            let deck =
                Deck::parse(&serde_json::to_vec(&Vec::from_iter((0..dates.len()).map(build_card))).unwrap()).unwrap();
            let mut due: DueDates = dates
                .iter()
                .enumerate()
                .filter_map(|(index, date)| Some((index.to_string(), to_timestamp((*date)?))))
                .collect();
            due.insert("not in the deck".into(), to_timestamp(-9));
            let limit = random.usize(1..8);

            let mut eligible: Vec<_> =
                (0..dates.len()).filter(|&index| dates[index].is_none_or(|date| date <= 0)).collect();
            eligible.sort_by_key(|&index| (dates[index].is_none(), index));
            let to_queued = |&index: &usize| QueuedCard { id: index.to_string(), unseen: dates[index].is_none() };
            let expected = if eligible.is_empty() {
                Selection::NothingDueUntil(to_timestamp(*dates.iter().flatten().min().unwrap()))
            } else {
                Selection::Queue(eligible.iter().take(limit).map(to_queued).collect())
            };
            assert_eq!(select_cards(&deck, &due, to_timestamp(0), limit.try_into().unwrap()), expected, "{dates:?}");
        }
    }
}
