//! Text utilities for messages to users and models.

use std::borrow::Cow;

/// Returns the candidate that is most similar to `word`, if it is similar enough to suggest a typo.
pub fn find_closest_match<'left>(word: &str, candidates: impl IntoIterator<Item = &'left str>) -> Option<&'left str> {
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(similarity, _)| *similarity > 0.7)
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .map(|(_, candidate)| candidate)
}

/// Returns `text` if it fits in `max_bytes`. Otherwise returns about `max_bytes` of its head and tail, separated by
/// the number of omitted bytes.
pub fn truncate_middle(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let head_end = text.floor_char_boundary(max_bytes * 2 / 3);
    let tail_start = text.ceil_char_boundary(text.len() - max_bytes / 3);
    format!("{}\n[{} bytes left out]\n{}", &text[..head_end], tail_start - head_end, &text[tail_start..]).into()
}

/// Returns whether every provider accepts `text` as a tool name or a call id.
pub fn is_portable_identifier(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
