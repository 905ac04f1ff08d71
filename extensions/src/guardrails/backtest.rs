//! Evaluates policies against the tool calls in past transcripts.

use std::collections::BTreeMap;
use std::path::Path;

use agentd_harness::transcript::{History, TranscriptError};
use agentd_harness::{Entry, EntryKind, Part, ToolCall};
use agentd_harness_state::policy::{Action, Engine};

const MAX_EXAMPLES: usize = 5;

#[derive(Default)]
pub struct Backtest {
    pub call_count: u64,
    /// Calls with the same name and arguments as one of these are counted, but never match.
    pub exempt_calls: Vec<ToolCall>,
    /// The matches, by policy name.
    pub matches_by_policy: BTreeMap<String, PolicyMatches>,
}

#[derive(Default)]
pub struct PolicyMatches {
    pub action: Action,
    pub count: u64,
    /// The first `MAX_EXAMPLES` matches, each with its session name and entry sequence number.
    pub examples: Vec<(String, u64, ToolCall)>,
}

impl Backtest {
    pub fn add_transcript(
        &mut self,
        engine: &Engine,
        session_name: &str,
        transcript_path: &Path,
    ) -> Result<(), TranscriptError> {
        let tool_call_finder = memchr::memmem::Finder::new(r#""type":"toolCall""#);
        for entry in History::open(transcript_path)?.iter_matching(|line| tool_call_finder.find(line).is_some()) {
            if let Entry { seq, kind: EntryKind::Assistant { content, .. }, .. } = entry? {
                for call in Part::iter_tool_calls(&content) {
                    self.check_call(engine, session_name, seq, call);
                }
            }
        }
        Ok(())
    }

    fn check_call(&mut self, engine: &Engine, session_name: &str, seq: u64, call: &ToolCall) {
        self.call_count += 1;
        if self
            .exempt_calls
            .iter()
            .any(|exempt_call| exempt_call.name == call.name && exempt_call.arguments == call.arguments)
        {
            return;
        }
        for policy_match in engine.find_matches(&call.name, &call.arguments) {
            let matched = self
                .matches_by_policy
                .entry(policy_match.policy)
                .or_insert(PolicyMatches { action: policy_match.action, ..PolicyMatches::default() });
            matched.count += 1;
            if matched.examples.len() < MAX_EXAMPLES {
                matched.examples.push((session_name.into(), seq, call.clone()));
            }
        }
    }
}
