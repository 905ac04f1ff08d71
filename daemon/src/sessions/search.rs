//! Finds text in a transcript.

use std::path::Path;

use agentd_harness::transcript::History;
use agentd_harness::{Entry, EntryKind, Part};
use regex::{RegexBuilder, bytes};

use crate::{ErrorKind, Result};

const MAX_QUERY_BYTES: usize = 1000;
const CONTEXT_BYTES: usize = 60;

/// A case-insensitive search for literal text.
pub struct SearchQuery {
    text: regex::Regex,
    /// Matches the JSON-escaped text in a stored line, so that only matching lines are parsed.
    line_pattern: bytes::Regex,
}

pub struct SearchMatch {
    pub entry: Entry,
    /// `user`, `assistant` or `tool`.
    pub role: &'static str,
    pub excerpt: String,
}

impl SearchQuery {
    pub fn new(text: &str) -> Result<Self> {
        let build_length_error =
            || ErrorKind::Invalid.with_message(format_args!("give 1 to {MAX_QUERY_BYTES} bytes of text to search for"));
        if text.trim().is_empty() || text.len() > MAX_QUERY_BYTES {
            return Err(build_length_error());
        }
        let quoted = serde_json::Value::from(text).to_string();
        let line_pattern =
            bytes::RegexBuilder::new(&regex::escape(&quoted[1..quoted.len() - 1])).case_insensitive(true).build();
        let text = RegexBuilder::new(&regex::escape(text)).case_insensitive(true).build();
        text.and_then(|text| Ok(Self { text, line_pattern: line_pattern? })).map_err(|_| build_length_error())
    }

    /// Returns the first `limit` messages that contain the text.
    pub fn find_matches(&self, transcript: &Path, limit: usize) -> Result<Vec<SearchMatch>> {
        let entries = History::open(transcript)?.iter_matching(|line| self.line_pattern.is_match(line));
        Ok(entries
            .filter_map(|entry| entry.map(|entry| self.match_entry(entry)).transpose())
            .take(limit)
            .collect::<Result<_, _>>()?)
    }

    fn match_entry(&self, entry: Entry) -> Option<SearchMatch> {
        let (role, text) = match &entry.kind {
            EntryKind::User { text, .. } | EntryKind::Command { text, .. } => ("user", text.clone()),
            EntryKind::ToolResult { result, .. } => ("tool", result.text.clone()),
            EntryKind::Assistant { content, .. } => {
                let calls = Part::iter_tool_calls(content)
                    .map(|call| format!("\n{} {}", call.name, join_values(&call.arguments)));
                ("assistant", [Part::concat_text(content)].into_iter().chain(calls).collect())
            }
            _ => return None,
        };
        let text_match = self.text.find(&text)?;
        let start = text.ceil_char_boundary(text_match.start().saturating_sub(CONTEXT_BYTES));
        let excerpt = text[start..text.floor_char_boundary(text_match.end() + CONTEXT_BYTES)].into();
        Some(SearchMatch { entry, role, excerpt })
    }
}

fn join_values(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::String(text) => text.clone(),
        serde_json::Value::Array(items) => items.iter().map(join_values).collect::<Vec<_>>().join(" "),
        serde_json::Value::Object(fields) => fields.values().map(join_values).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}
