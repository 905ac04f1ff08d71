//! Deck path resolution, and validation of `cards.json`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::file::{self, FileError, ParseError};

const BUILT_IN_DECK: &[u8] = include_bytes!("../../../cards.json");
pub const MAX_BYTES: u64 = 32 << 20;
const CARD_FORMAT_HINT: &str = r#"write each card as {"id": "…", "question": "…", "answer": "…", "sources": ["…"]}"#;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub id: String,
    pub question: String,
    pub answer: String,
    pub sources: Vec<String>,
}

/// A non-empty list of cards with unique ids, in file order.
#[derive(Debug)]
pub struct Deck {
    cards: Vec<Card>,
    indices_by_id: HashMap<String, usize>,
}

/// The paths of a deck and its history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// `None` is the built-in deck.
    pub deck: Option<PathBuf>,
    pub history: PathBuf,
}

impl Source {
    /// Returns the deck in `dir`, or else the built-in deck. An unreadable `cards.json` is still selected.
    fn find(dir: &Path, state_dir: &Path) -> Self {
        let deck = dir.join("cards.json");
        let is_absent = deck.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if is_absent {
            Self::built_in(state_dir)
        } else {
            Self { deck: Some(deck), history: dir.join("attempts.jsonl") }
        }
    }

    pub(super) fn built_in(state_dir: &Path) -> Self {
        Self { deck: None, history: state_dir.join("attempts.jsonl") }
    }

    /// Returns the deck at `path`, which is a file or a directory. Without `path`, uses [`Self::find`].
    pub fn resolve(path: Option<&Path>, dir: &Path, state_dir: &Path) -> Result<Self, FileError> {
        let Some(path) = path.map(|path| dir.join(path)) else { return Ok(Self::find(dir, state_dir)) };
        let deck = if path.is_dir() { path.join("cards.json") } else { path };
        // The directory is canonicalized, so that equivalent paths share one history and one reminder.
        let directory = agentd_harness::tools::resolve_symlinks(&deck.with_file_name(""))
            .map_err(|error| FileError::Read(deck.clone(), error))?;
        let deck = directory.join(deck.file_name().unwrap_or_default());
        let history = if deck.ends_with("cards.json") {
            directory.join("attempts.jsonl")
        } else {
            deck.with_extension("attempts.jsonl")
        };
        Ok(Self { deck: Some(deck), history })
    }

    /// Returns the deck's `/academy` argument with a leading space, or an empty string for the built-in deck.
    pub(super) fn format_argument(&self) -> String {
        self.deck.iter().map(|deck| format!(" {}", deck.display())).collect()
    }

    pub(super) fn name(&self) -> String {
        self.deck.as_ref().map_or("the built-in deck".into(), |deck| deck.display().to_string())
    }

    pub(super) fn key(&self) -> String {
        self.history.display().to_string()
    }

    /// Returns whether `path` resolves to the deck or its history.
    pub(super) fn contains_file(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        self.deck.iter().chain([&self.history]).any(|file| file.canonicalize().is_ok_and(|file| file == path))
    }

    pub(super) fn read_deck(&self) -> Result<Deck, FileError> {
        let Some(path) = &self.deck else {
            return Deck::parse(BUILT_IN_DECK)
                .map_err(|parse_error| FileError::Invalid("the built-in deck".into(), parse_error));
        };
        let bytes = read_bounded(path).map_err(|error| FileError::Read(path.clone(), error))?;
        Deck::parse(&bytes).map_err(|parse_error| FileError::Invalid(path.clone(), parse_error))
    }
}

impl Deck {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let text = file::decode_utf8(bytes)?;
        let count_lines_before =
            |part: &str| file::count_newlines(&text.as_bytes()[..part.as_ptr().addr() - text.as_ptr().addr()]);
        let content = text.trim_start();
        let items: Vec<&RawValue> = match content.chars().next() {
            None => Vec::new(),
            Some('[') => serde_json::from_str(text).map_err(|error| file::convert_json_error(&error, "correct it"))?,
            Some(_) => {
                let found = file::format_excerpt(content);
                let message = format!(
                    "expected a JSON array of cards, found `{found}`; start the file with `[`, or convert a sheet with `agent academy import`"
                );
                return Err(ParseError::new(1 + count_lines_before(content), message));
            }
        };
        if items.is_empty() {
            let message = format!("the deck is empty; delete the file to use the built-in deck, or {CARD_FORMAT_HINT}");
            return Err(ParseError::new(1, message));
        }
        let mut deck = Self { cards: Vec::new(), indices_by_id: HashMap::new() };
        for item in &items {
            let card = Card::parse(item.get())
                .map_err(|parse_error| parse_error.with_line_offset(count_lines_before(item.get())))?;
            if let Some(first) = deck.indices_by_id.insert(card.id.clone(), deck.cards.len()) {
                let id = file::format_excerpt(&card.id);
                let first_line = 1 + count_lines_before(items[first].get());
                let message =
                    format!("duplicate card id `{id}`, first used on line {first_line}; give each card its own");
                return Err(ParseError::new(1 + count_lines_before(item.get()), message));
            }
            deck.cards.push(card);
        }
        Ok(deck)
    }

    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    pub fn card(&self, id: &str) -> Option<&Card> {
        self.indices_by_id.get(id).map(|&index| &self.cards[index])
    }
}

impl Card {
    fn parse(json: &str) -> Result<Self, ParseError> {
        let card: Self = file::parse_json_object(json, CARD_FORMAT_HINT)?;
        let fields = [("id", &card.id), ("question", &card.question), ("answer", &card.answer)];
        match fields.iter().find(|(_, value)| value.trim().is_empty()) {
            Some((name, _)) => Err(ParseError::new(1, format!("this card's `{name}` is empty; fill it in"))),
            None => Ok(card),
        }
    }
}

pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file::open_regular_file(path, File::options().read(true))?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64
        > MAX_BYTES
    {
        return Err(io::Error::other(format!("it is over the limit of {} MiB for one deck", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARD_JSON: &str = r#"{"id": "a", "question": "Q?", "answer": "A.", "sources": []}"#;

    #[test]
    fn a_bom_crlf_and_unknown_fields_are_accepted() {
        let text = format!("\u{feff}[\r\n{}\r\n]", CARD_JSON.replace('{', r#"{"tags": [1], "#));
        assert_eq!(Deck::parse(text.as_bytes()).unwrap().card("a").unwrap().question, "Q?");
    }

    #[test]
    fn a_parse_error_names_its_line_and_cause() {
        let utf16: Vec<u8> = format!("\u{feff}[{CARD_JSON}]").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (bytes, line, cause) in [
            (format!("[\n{CARD_JSON},\n\n{CARD_JSON}]").into_bytes(), 4, "duplicate card id `a`, first used on line 2"),
            (format!("[{CARD_JSON},\n{{\n\"id\": \"b\"\n}}]").into(), 2, "missing field `question`"),
            (format!("[{CARD_JSON},\n{{\n\"id\": 7\n}}]").into(), 3, "expected a string"),
            (format!("[\n{}]", CARD_JSON.replace(r#", "sources": []"#, "")).into(), 2, "missing field `sources`"),
            (format!("[\n{}]", CARD_JSON.replace("A.", " ")).into(), 2, "`answer` is empty"),
            (format!("[{CARD_JSON},\n[\"b\", \"Q\", \"A\", []]]").into(), 2, "expected a JSON object"),
            (format!("[{CARD_JSON}\n{CARD_JSON}]").into(), 2, "invalid JSON"),
            (format!("\nMy cards\n[{CARD_JSON}]").into(), 2, "found `My cards`"),
            (b"[\n\"caf\xe9\"]".into(), 2, "not UTF-8"),
            (utf16, 1, "UTF-16"),
            (Vec::new(), 1, "empty"),
            (b"[]".into(), 1, "empty"),
        ] {
            let parse_error = Deck::parse(&bytes).unwrap_err();
            assert_eq!(parse_error.line, line, "{cause}: {parse_error:?}");
            assert!(parse_error.message.contains(cause), "{cause}: {parse_error:?}");
        }
    }

    #[test]
    fn every_built_in_card_points_at_a_heading_in_the_docs() {
        let to_anchor = |title: &str| title.to_lowercase().replace(',', "").replace(' ', "-");
        let headings = include_str!("../../../docs/concepts.md").lines().filter_map(|line| line.strip_prefix("## "));
        let sections: Vec<_> = headings.map(|title| format!("docs/concepts.md#{}", to_anchor(title))).collect();
        let deck = Deck::parse(BUILT_IN_DECK).unwrap();
        assert_eq!(deck.cards().iter().flat_map(|card| card.sources.clone()).collect::<Vec<_>>(), sections);
        assert_eq!(sections.len(), 8);
    }

    #[test]
    fn mutated_files_are_rejected_or_yield_cards_indexed_by_id() {
        let sample = r#"[{"id": "a", "question": "q", "answer": "é", "sources": []},
            {"id": "aa", "question": "r", "answer": "b", "sources": ["s"]}]"#;
        for text in agentd_testkit::generate_mutations(&[sample], 2000) {
            let is_found =
                |deck: Deck| deck.cards().iter().all(|card| std::ptr::eq(deck.card(&card.id).unwrap(), card));
            assert!(Deck::parse(text.as_bytes()).ok().is_none_or(is_found), "{text:?}");
        }
    }
}
