//! Validates and generates session names.

use crate::{ErrorKind, Result};

const MAX_CHARS: usize = 64;

const ADJECTIVES: &[&str] = &[
    "amber", "bold", "brisk", "calm", "clear", "crisp", "deft", "eager", "fair", "fleet", "gentle", "glad", "golden",
    "hardy", "keen", "kind", "lively", "lucid", "mellow", "merry", "nimble", "plain", "proud", "quiet", "rapid",
    "silver", "snug", "steady", "sunny", "tidy", "vivid", "warm",
];

const NOUNS: &[&str] = &[
    "alder", "badger", "birch", "brook", "cedar", "comet", "crane", "delta", "ember", "falcon", "fern", "finch",
    "fjord", "harbor", "heron", "island", "lark", "lynx", "maple", "meadow", "moth", "otter", "pebble", "pine",
    "quail", "reef", "ridge", "river", "spruce", "tern", "willow", "wren",
];

/// A name must be safe to paste into a shell, and must not look like an option.
pub fn validate_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.:+@".contains(c);
    if name.starts_with(char::is_alphanumeric) && name.chars().all(is_allowed) && name.chars().count() <= MAX_CHARS {
        return Ok(());
    }
    Err(ErrorKind::Invalid.with_message(format_args!(
        "a session's name is 1 to {MAX_CHARS} letters, digits and `-_.:+@`, starting with a letter or digit, \
         such as `nightly-review`"
    )))
}

/// Returns `stem`, or a random pair of words, with a numeric suffix if that name is in use.
pub fn generate_name(stem: Option<&str>, mut is_taken: impl FnMut(&str) -> bool) -> String {
    let pick_word = |words: &[&'static str]| words[fastrand::usize(..words.len())];
    let stem = stem.map_or_else(|| format!("{}-{}", pick_word(ADJECTIVES), pick_word(NOUNS)), Into::into);
    let mut name = stem.clone();
    for number in 2.. {
        if !is_taken(&name) {
            break;
        }
        name = format!("{stem}-{number}");
    }
    name
}
