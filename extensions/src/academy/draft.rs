//! `/academy draft` and `accept`: the model proposes cards from notes, each card's quote is verified against the notes,
//! and the learner selects the cards to add.

use agentd_harness::{BoxError, Context};
use serde::Deserialize;

use super::merge::{self, ImportedCard};
use super::{file, format_card_count};
use crate::learning::planner::Planner;
use crate::learning::snapshot::{Snapshot, is_quotable};

pub const STATE_KEY: &str = "academy-draft";
const MAX_CARDS: usize = 30;
const DRAFT_PROMPT: &str = r#"You write flashcards from a learner's notes, which stand where the conversation would. Each card asks one thing that the notes state. At most 30.
{"cards": [{"question": "…", "answer": "…", "quote": "the words in the notes that support the answer"}]}"#;

#[derive(Deserialize)]
struct DraftResponse {
    cards: Vec<ProposedCard>,
}

#[derive(Deserialize)]
struct ProposedCard {
    question: String,
    answer: String,
    quote: String,
}

pub async fn propose_cards(cx: &Context, path: &str) -> Result<String, BoxError> {
    let text = agentd_harness_state::files::read_text(&cx.workspace().resolve_path(path))
        .map_err(|cause| format!("cannot read {path}: {cause}"))?;
    let notes = text
        .filter(|text| !text.trim().is_empty())
        .ok_or("give a file that has notes in it: /academy draft NOTES.md")?;
    // Line wrapping is arbitrary, so quotes are compared with each run of whitespace collapsed to one space.
    let normalize_whitespace = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let planner = Planner::from_context(cx.create_auxiliary_context(None, false).await?);
    let normalized_notes = normalize_whitespace(&notes);
    let plan: DraftResponse =
        planner.request_plan(DRAFT_PROMPT, "", &Snapshot::from_text(cx.get_secrets().redact(&notes))).await?;
    let proposed_count = plan.cards.len().min(MAX_CARDS);
    let mut drafts = Vec::new();
    let mut listing = String::new();
    for ProposedCard { question, answer, quote } in plan.cards.into_iter().take(MAX_CARDS) {
        let question = question.trim().to_owned();
        let answer = answer.trim().to_owned();
        let quote = normalize_whitespace(&quote);
        if is_quotable(&quote) && normalized_notes.contains(&quote) && !question.is_empty() && !answer.is_empty() {
            listing += &format!("{}. {question}\n   {answer}\n   \"{quote}\"\n", drafts.len() + 1);
            drafts.push(ImportedCard { id: None, question, answer, sources: vec![path.into()] });
        }
    }
    cx.with_source(STATE_KEY).save_state(Some(&drafts))?;
    if drafts.len() < proposed_count {
        listing += &format!(
            "Dropped {} that did not quote the notes word for word.\n",
            format_card_count(proposed_count - drafts.len())
        );
    }
    Ok(listing
        + if drafts.is_empty() {
            "No card was drafted."
        } else {
            "`/academy accept all`, or `/academy accept 1 3`, adds them to cards.json here."
        })
}

pub async fn accept_cards(cx: &Context, numbers: &str) -> Result<String, BoxError> {
    let drafts: Vec<ImportedCard> = cx
        .with_source(STATE_KEY)
        .load_state()?
        .filter(|drafts: &Vec<_>| !drafts.is_empty())
        .ok_or("no cards are drafted; use `/academy draft NOTES.md`")?;
    let get_draft = |word: &str| drafts.get(word.parse::<usize>().ok()?.checked_sub(1)?).cloned();
    let selected = if numbers.eq_ignore_ascii_case("all") {
        Some(drafts.clone())
    } else {
        numbers.split([' ', ',']).filter(|word| !word.is_empty()).map(get_draft).collect()
    };
    let selected = selected
        .filter(|drafts| !drafts.is_empty())
        .ok_or_else(|| format!("give `all`, or numbers from 1 to {}", drafts.len()))?;
    let deck = cx.workspace().cwd.join("cards.json");
    Ok(file::run_blocking(move || merge::merge_cards(&deck, selected, false, false)).await?.to_string())
}
