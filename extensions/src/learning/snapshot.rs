//! A conversation in the form that a planner reads, and verification of quotes against it.

use std::collections::BTreeSet;

use agentd_harness::transcript::{History, TranscriptError};
use agentd_harness::{Answer, EntryKind, Part, PromptOrigin, ToolCall, ToolResult, truncate_middle};
use agentd_harness_state::secrets;

/// A shorter quote could match by chance.
const MIN_QUOTE_BYTES: usize = 8;
const MAX_QUOTE_BYTES: usize = 1000;
const MAX_QUOTES: usize = 6;
const MAX_TOOL_BYTES: usize = 2000;
const LEARNING_COMMANDS: [&str; 4] = ["/refine", "/consolidate", "/harness", "/memory"];

#[derive(Default)]
pub struct Snapshot {
    pub passages: Vec<Passage>,
    /// The user's instruction to the planner.
    pub instruction: String,
}

pub struct Passage {
    pub seq: u64,
    pub role: Role,
    pub text: String,
    calls: Vec<ToolCall>,
    /// For an assistant message, the model that generated it.
    pub model: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    User,
    /// Another agent, or a job, whose prompt can carry a command's output.
    Agent,
    Assistant,
    Tool,
    /// An authorization hook's denial, or the answer to an approval request.
    Guard,
}

/// The cited quotes that occur in the snapshot.
#[derive(Default)]
pub struct VerifiedEvidence {
    pub quotes: Vec<String>,
    /// True if at least one quote is from a user message or the instruction.
    pub has_user_quote: bool,
    /// The indices of the user and guard passages that contain a quote.
    pub occurrences: BTreeSet<usize>,
}

impl Snapshot {
    /// Reads the current conversation after the entry `after_seq`, including messages that compaction replaced.
    pub fn from_history(history: &History, after_seq: u64) -> Result<Self, TranscriptError> {
        let mut passages = Vec::new();
        let mut is_excluded = false;
        let mut is_rewritten = false;
        for entry in history.iter_branch_newest_first() {
            let entry = entry?;
            if entry.seq <= after_seq || entry.is_reset() {
                break;
            }
            let was_excluded = is_excluded;
            is_excluded = entry.kind == EntryKind::TurnExcluded && !is_rewritten
                || is_excluded && !matches!(entry.kind, EntryKind::User { .. });
            // A prompt that an extension rewrote stays in the snapshot, because the user did send it.
            is_rewritten = matches!(entry.kind, EntryKind::Context { is_request: true, .. });
            if !was_excluded {
                passages.extend(Passage::from_entry(entry.seq, entry.kind));
            }
        }
        passages.reverse();
        Ok(Self { passages, instruction: String::new() })
    }

    /// Creates a snapshot of a document instead of a conversation.
    pub fn from_text(text: String) -> Self {
        Self {
            passages: vec![Passage { seq: 1, role: Role::Tool, text, calls: Vec::new(), model: None }],
            ..Self::default()
        }
    }

    pub fn render(&self) -> String {
        let format_passage = |Passage { seq, role, text, .. }: &Passage| {
            let role = match role {
                Role::User => "user",
                Role::Agent => "another agent or a job",
                Role::Assistant => "assistant",
                Role::Tool => "tool result",
                Role::Guard => "guard",
            };
            format!("[#{seq} {role}]\n{text}\n")
        };
        self.passages.iter().map(format_passage).collect()
    }

    /// Returns the query that entries are ranked by: the instruction and the latest user messages.
    pub fn build_search_query(&self) -> String {
        let user_passages = self.passages.iter().rev().filter(|passage| passage.role == Role::User).take(20);
        user_passages.fold(self.instruction.clone(), |query, passage| format!("{query}\n{:.400}", passage.text))
    }

    /// Returns the quotes in `cited` that occur in the snapshot. The word `instruction` cites the whole instruction.
    pub fn verify_quotes<'a>(&self, cited: impl IntoIterator<Item = &'a str>) -> VerifiedEvidence {
        let mut verified = VerifiedEvidence::default();
        for quote in cited.into_iter().take(MAX_QUOTES).map(str::trim) {
            let cites_instruction = quote == "instruction" && !self.instruction.is_empty();
            let quote = if cites_instruction {
                &self.instruction[..self.instruction.floor_char_boundary(MAX_QUOTE_BYTES)]
            } else {
                quote
            };
            if !(cites_instruction || is_quotable(quote)) || secrets::reject_secrets(quote).is_err() {
                continue;
            }
            let matches: Vec<_> =
                self.passages.iter().enumerate().filter(|(_, passage)| passage.text.contains(quote)).collect();
            let is_instruction = self.instruction.contains(quote);
            verified.has_user_quote |= is_instruction || matches.iter().any(|(_, passage)| passage.role == Role::User);
            verified.occurrences.extend(
                matches
                    .iter()
                    .filter(|(_, passage)| matches!(passage.role, Role::User | Role::Guard))
                    .map(|(index, _)| index),
            );
            if (is_instruction || !matches.is_empty()) && !verified.quotes.iter().any(|earlier| earlier == quote) {
                verified.quotes.push(quote.into());
            }
        }
        verified
    }

    /// Returns the calls between each passage in `verified.occurrences` and the user message before it.
    pub fn find_corrected_calls(&self, verified: &VerifiedEvidence) -> Vec<ToolCall> {
        let get_preceding_turn =
            |index: &usize| self.passages[..*index].iter().rev().take_while(|passage| passage.role != Role::User);
        verified.occurrences.iter().flat_map(get_preceding_turn).flat_map(|passage| passage.calls.clone()).collect()
    }

    pub fn collect_tool_names(&self) -> BTreeSet<&str> {
        self.passages.iter().flat_map(|passage| &passage.calls).map(|call| call.name.as_str()).collect()
    }
}

pub fn is_quotable(quote: &str) -> bool {
    (MIN_QUOTE_BYTES..=MAX_QUOTE_BYTES).contains(&quote.len()) && secrets::reject_secrets(quote).is_ok()
}

impl Passage {
    fn from_entry(seq: u64, body: EntryKind) -> Option<Self> {
        let new_passage = |role, text: String| Self { seq, role, text, calls: Vec::new(), model: None };
        Some(match body {
            EntryKind::Command { text, .. }
                if LEARNING_COMMANDS.iter().any(|name| text.trim_start().starts_with(name)) =>
            {
                return None;
            }
            EntryKind::User { text, origin, .. } | EntryKind::Command { text, origin, .. } => {
                new_passage(if origin == PromptOrigin::User { Role::User } else { Role::Agent }, text)
            }
            EntryKind::Assistant { content, model, .. } => {
                let calls: Vec<_> = Part::iter_tool_calls(&content).cloned().collect();
                let lines = calls.iter().map(|call| {
                    format!("\n{} {}", call.name, truncate_middle(&call.arguments.to_string(), MAX_TOOL_BYTES))
                });
                let text: String = [Part::concat_text(&content)].into_iter().chain(lines).collect();
                Self { calls, model, ..new_passage(Role::Assistant, text.trim_start().into()) }
            }
            EntryKind::ToolResult { result: ToolResult { text, is_error, .. }, details } => {
                // A denied call has no details, which distinguishes it from a command that prints the same text.
                let is_refusal = is_error && details.is_null() && text.starts_with("The policy `");
                new_passage(
                    if is_refusal { Role::Guard } else { Role::Tool },
                    truncate_middle(&text, MAX_TOOL_BYTES).into(),
                )
            }
            EntryKind::Answer { answer: Answer::Approved, .. } => {
                new_passage(Role::Guard, "The user approved the call.".into())
            }
            EntryKind::Answer { answer: Answer::Denied { reason }, .. } => {
                new_passage(Role::Guard, format!("The call was denied: {reason}"))
            }
            _ => return None,
        })
    }
}
