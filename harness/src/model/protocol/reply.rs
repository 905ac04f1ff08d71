//! Accumulates a streamed reply and its usage, whichever protocol carries it.

use serde_json::Value;

use super::history::PREFIX_FIELD;
use crate::message::BYTES_PER_TOKEN;
use crate::model::{Endpoint, ModelError, Progress, ProgressSink, Request, Response};
use crate::{Part, ToolCall, Usage, is_portable_identifier};

/// Twice the average, so that only a server that ignores the output limit is cut off.
const MAX_CHARS_PER_TOKEN: u64 = 8;
/// Some providers do not count reasoning toward the output limit.
const MIN_REASONING_TOKENS: u64 = 64_000;
const MAX_CALL_ID_BYTES: usize = 40;

/// If it is dropped before it becomes a [`Response`], it reports what the request consumed as [`Progress::Billed`].
pub(in crate::model) struct Reply<'a> {
    endpoint: &'a Endpoint,
    request: &'a Request,
    progress: &'a ProgressSink<'a>,
    content: Vec<Part>,
    pub usage: Usage,
    /// Set when the server ends the reply: whether it reached the output limit, or why it failed.
    ending: Option<Result<bool, ModelError>>,
    output_chars: u64,
    reasoning_chars: u64,
    received_bytes: usize,
    /// Whether the client stopped reading the stream, so that the server's last output count is stale.
    is_aborted: bool,
    has_returned_usage: bool,
}

impl<'a> Reply<'a> {
    pub fn new(endpoint: &'a Endpoint, request: &'a Request, progress: &'a ProgressSink<'a>) -> Self {
        Self {
            endpoint,
            request,
            progress,
            content: Vec::new(),
            usage: Usage::default(),
            ending: None,
            output_chars: 0,
            reasoning_chars: 0,
            received_bytes: 0,
            is_aborted: false,
            has_returned_usage: false,
        }
    }

    pub fn add_text(&mut self, delta: &str) {
        if delta.is_empty() {
            return;
        }
        self.count_output(delta);
        (self.progress)(Progress::Text(delta));
        match self.content.last_mut() {
            Some(Part::Text { text }) => text.push_str(delta),
            _ => self.content.push(Part::text(delta)),
        }
    }

    pub fn has_text(&self) -> bool {
        self.content.iter().any(|part| matches!(part, Part::Text { .. }))
    }

    pub fn add_reasoning(&mut self, delta: &str) {
        if delta.is_empty() {
            return;
        }
        self.count_reasoning(delta);
        (self.progress)(Progress::Reasoning(delta));
        match self.content.last_mut() {
            Some(Part::Reasoning { text, signature: None }) => text.push_str(delta),
            _ => self.content.push(Part::Reasoning { text: delta.into(), signature: None }),
        }
    }

    /// Starts a reasoning part that must not be joined to the previous one.
    pub fn begin_reasoning(&mut self) {
        self.content.push(Part::Reasoning { text: String::new(), signature: None });
    }

    /// Attaches the data that the provider needs back to the open reasoning part, or else to a new, empty one.
    /// Returns the part's index.
    pub fn add_signature(&mut self, signature: Value) -> usize {
        self.reasoning_chars += 1;
        match self.content.last_mut() {
            Some(Part::Reasoning { signature: unsigned @ None, .. }) => *unsigned = Some(signature),
            _ => self.content.push(Part::Reasoning { text: String::new(), signature: Some(signature) }),
        }
        self.content.len() - 1
    }

    /// Replaces the signature of the part at `index`, which [`Self::add_signature`] returned.
    pub fn replace_signature(&mut self, index: usize, new_signature: Value) {
        if let Some(Part::Reasoning { signature, .. }) = self.content.get_mut(index) {
            *signature = Some(new_signature);
        }
    }

    /// Attaches a signature that covers the whole reply to its first reasoning part.
    pub fn sign_reply(&mut self, new_signature: Value) {
        match self.content.first_mut() {
            Some(Part::Reasoning { signature: unsigned @ None, .. }) => *unsigned = Some(new_signature),
            _ => self.content.insert(0, Part::Reasoning { text: String::new(), signature: Some(new_signature) }),
        }
    }

    /// Adds a complete call. Some servers give no id, repeat one, or use characters that other providers reject.
    pub fn add_call(&mut self, id: &str, name: &str, arguments: String) {
        let is_unique = Part::iter_tool_calls(&self.content).all(|call| call.id != id);
        let id = if is_unique && is_portable_identifier(id) && id.len() <= MAX_CALL_ID_BYTES {
            id.into()
        } else {
            format!("call_{:016x}", fastrand::u64(..))
        };
        let name = if is_portable_identifier(name) { name } else { "invalid_tool_name" };
        self.count_output(&id);
        self.content.push(Part::ToolCall(ToolCall::parse(id, name.into(), arguments)));
    }

    /// Counts output that a decoder buffers, such as a call's arguments.
    pub fn count_output(&mut self, delta: &str) {
        self.output_chars += delta.chars().count() as u64;
        self.received_bytes += delta.len();
    }

    /// Counts reasoning data that a decoder buffers, such as a signature.
    pub fn count_reasoning(&mut self, delta: &str) {
        self.reasoning_chars += delta.chars().count() as u64;
        self.received_bytes += delta.len();
    }

    /// The number of characters received so far.
    pub fn size(&self) -> u64 {
        self.output_chars + self.reasoning_chars
    }

    /// Whether the reply is far longer than the output limit allows.
    pub fn exceeds_limit(&self) -> bool {
        let known_limit = self.endpoint.resolve_output_limit(self.request).or(self.endpoint.output_cap);
        let tokens = known_limit.unwrap_or(self.endpoint.context_window);
        self.output_chars / MAX_CHARS_PER_TOKEN > tokens
            || self.reasoning_chars / MAX_CHARS_PER_TOKEN > tokens.max(MIN_REASONING_TOKENS)
    }

    pub fn end(&mut self, is_truncated: bool) {
        if matches!(self.ending, None | Some(Ok(false))) {
            self.ending = Some(Ok(is_truncated));
        }
    }

    /// Ends the reply as truncated, before the server has ended it.
    pub fn abort(&mut self) {
        self.is_aborted = true;
        self.end(true);
    }

    /// Ends the reply with an error. The stream is still read to its end, because the usage follows.
    pub fn fail(&mut self, error: ModelError) {
        self.ending = Some(Err(error));
    }

    pub fn is_complete(&self) -> bool {
        self.ending.is_some()
    }

    /// `prefix_hash` identifies the request that the reply's reasoning is bound to.
    pub fn into_response(mut self, prefix_hash: Option<String>) -> Result<Response, ModelError> {
        let truncated =
            self.ending.clone().ok_or_else(|| ModelError::transient("the stream was cut before its end"))??;
        for part in &mut self.content {
            match (part, &prefix_hash) {
                // Empty text means no arguments, unless the reply was cut off before they began.
                (Part::ToolCall(call), _) if call.arguments == "" && !truncated => {
                    call.arguments = serde_json::json!({})
                }
                (Part::Reasoning { signature: Some(signature), .. }, Some(hash)) => {
                    signature[PREFIX_FIELD] = hash.as_str().into();
                }
                _ => {}
            }
        }
        self.has_returned_usage = true;
        let usage = self.compute_billed_usage();
        Ok(Response { content: std::mem::take(&mut self.content), usage, truncated })
    }

    /// Estimates the counts that the server had not reported when the stream ended, and adds the cost.
    fn compute_billed_usage(&self) -> Usage {
        let mut usage = self.usage;
        if usage.input == 0 {
            usage.input = estimate_input_tokens(self.request);
            usage.is_input_estimated = true;
        }
        if usage.output == 0 || self.is_aborted || !self.is_complete() {
            usage.output = usage.output.max(self.received_bytes.div_ceil(BYTES_PER_TOKEN) as u64);
        }
        usage.cost = usage.cost.or_else(|| Some(self.endpoint.price.as_ref()?.compute_cost(&usage)));
        usage
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        let has_begun = self.usage.total_tokens() > 0 || self.size() > 0;
        if has_begun && !self.has_returned_usage {
            (self.progress)(Progress::Billed(self.compute_billed_usage()));
        }
    }
}

pub(super) fn estimate_input_tokens(request: &Request) -> u64 {
    let tool_bytes =
        request.tools.iter().map(|tool| tool.description.len() + tool.parameters.to_portable().get().len());
    let fixed_tokens = (request.system.len() + tool_bytes.sum::<usize>()) / BYTES_PER_TOKEN;
    fixed_tokens as u64 + request.messages.iter().map(|message| message.estimate_tokens()).sum::<u64>()
}
