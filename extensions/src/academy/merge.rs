//! Merges cards into a deck file. Existing cards keep their ids, and their text changes only on request.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use agentd_harness::BoxError;
use agentd_harness_state::files;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::deck::{self, Deck};
use super::file::{self, FileError};
use super::{format_card_count, sheet};

#[derive(Clone, Serialize, Deserialize)]
pub struct ImportedCard {
    pub id: Option<String>,
    pub question: String,
    pub answer: String,
    pub sources: Vec<String>,
}

/// The result of an import. All lists except `warnings` hold card ids.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MergeReport {
    deck: String,
    added: Vec<String>,
    unchanged: usize,
    updated: Vec<String>,
    /// Cards that differ from the imported file and were not updated.
    differing: Vec<String>,
    /// Cards that are absent from the imported file and were kept.
    kept: Vec<String>,
    #[serde(rename = "remarks")]
    warnings: Vec<String>,
}

pub fn import_cards(
    sheet: &Path,
    deck: &Path,
    options: &sheet::Options,
    should_update: bool,
) -> Result<MergeReport, BoxError> {
    let bytes = deck::read_bounded(sheet).map_err(|error| FileError::Read(sheet.into(), error))?;
    let (incoming, warnings) =
        sheet::parse_cards(&bytes, options).map_err(|cause| format!("{}: {cause}", sheet.display()))?;
    let mut report = merge_cards(deck, incoming, should_update, true)?;
    report.warnings.splice(0..0, warnings);
    Ok(report)
}

/// Merges `incoming` into the deck at `path`. With `is_complete_deck`, also reports the cards that `incoming` lacks.
pub fn merge_cards(
    path: &Path,
    mut incoming: Vec<ImportedCard>,
    should_update: bool,
    is_complete_deck: bool,
) -> Result<MergeReport, BoxError> {
    let mut items: Vec<Value> = match deck::read_bounded(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        read => {
            let bytes = read.map_err(|error| FileError::Read(path.into(), error))?;
            let to_file_error = |parse_error| FileError::Invalid(path.into(), parse_error);
            Deck::parse(&bytes).map_err(to_file_error)?;
            serde_json::from_str(file::decode_utf8(&bytes).map_err(to_file_error)?)?
        }
    };
    let mut report = MergeReport { deck: path.display().to_string(), ..MergeReport::default() };
    let mut seen = HashSet::new();
    let original_count = incoming.len();
    incoming.retain(|card| seen.insert((card.question.clone(), card.answer.clone())));
    if incoming.len() < original_count {
        let duplicates = format_card_count(original_count - incoming.len());
        report.warnings.push(format!("Left out {duplicates} that repeated another."));
    }

    let get_field = |item: &Value, name: &str| item[name].as_str().unwrap_or_default().to_owned();
    let existing_cards: Vec<_> = items
        .iter()
        .map(|card| ImportedCard {
            id: Some(get_field(card, "id")),
            question: get_field(card, "question"),
            answer: get_field(card, "answer"),
            sources: Vec::new(),
        })
        .collect();
    let key_functions: [fn(&ImportedCard) -> Option<String>; 3] = [
        |card| card.id.clone(),
        |card| Some(format!("{}\0{}", card.question, card.answer)),
        |card| Some(card.question.to_lowercase()),
    ];
    let mut matched_indices = vec![None; incoming.len()];
    let mut is_matched = vec![false; existing_cards.len()];
    for get_key in key_functions {
        let mut unmatched_by_key: HashMap<_, _> = existing_cards
            .iter()
            .enumerate()
            .rev()
            .filter(|(matched_index, _)| !is_matched[*matched_index])
            .filter_map(|(matched_index, card)| Some((get_key(card)?, matched_index)))
            .collect();
        for (card, matched_index) in
            incoming.iter().zip(&mut matched_indices).filter(|(_, matched_index)| matched_index.is_none())
        {
            *matched_index = get_key(card).and_then(|key| unmatched_by_key.remove(&key));
            if let Some(index) = *matched_index {
                is_matched[index] = true;
            }
        }
    }

    let mut ids: HashSet<_> = existing_cards.iter().filter_map(|card| card.id.clone()).collect();
    for (ImportedCard { id, question, answer, sources }, matched_index) in incoming.into_iter().zip(matched_indices) {
        match matched_index {
            Some(index) if existing_cards[index].question == question && existing_cards[index].answer == answer => {
                report.unchanged += 1
            }
            Some(index) if should_update => {
                items[index]["question"] = question.into();
                items[index]["answer"] = answer.into();
                report.updated.extend(existing_cards[index].id.clone());
            }
            Some(index) => report.differing.extend(existing_cards[index].id.clone()),
            None => {
                // The id is derived from the card's text, so that a deck imported again from the same file matches its
                // history.
                let stem = id.unwrap_or_else(|| generate_id(&question));
                let suffix = files::compute_digest(answer.as_bytes());
                let candidates = [stem.clone()].into_iter().chain((1..).map(|n| format!("{stem}-{suffix:.6}{n}")));
                let id = candidates.into_iter().find(|id| ids.insert(id.clone())).unwrap_or_default();
                items.push(json!({ "id": id, "question": question, "answer": answer, "sources": sources }));
                report.added.push(id);
            }
        }
    }
    report.kept.extend(
        existing_cards
            .into_iter()
            .zip(is_matched)
            .filter(|(_, is_matched)| is_complete_deck && !is_matched)
            .filter_map(|(card, _)| card.id),
    );
    if !report.added.is_empty() || !report.updated.is_empty() {
        let text = serde_json::to_string_pretty(&items)? + "\n";
        if text.len() as u64 > deck::MAX_BYTES {
            return Err("the deck would be over its limit of 32 MiB; split the cards among several".into());
        }
        let write = agentd_harness::tools::resolve_symlinks(path)
            .and_then(|path| files::replace_keeping_mode(&path, text.as_bytes()));
        write.map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
    }
    Ok(report)
}

fn generate_id(question: &str) -> String {
    let words = question.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(5);
    format!(
        "{:.32}-{:.6}",
        words.collect::<Vec<_>>().join("-").to_lowercase(),
        &files::compute_digest(question.as_bytes())[10..]
    )
}

impl std::fmt::Display for MergeReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Added {} to {}; {} there already.", format_card_count(self.added.len()), self.deck, self.unchanged)?;
        for (ids, label) in [
            (&self.updated, "Updated"),
            (&self.differing, "Different in the deck, and left alone (`import --update` overwrites them)"),
            (&self.kept, "Not in the file, and kept"),
        ] {
            if !ids.is_empty() {
                write!(f, "\n{label}: {} ({:.300})", format_card_count(ids.len()), ids.join(", "))?;
            }
        }
        for warning in &self.warnings {
            write!(f, "\n{warning}")?;
        }
        Ok(())
    }
}
