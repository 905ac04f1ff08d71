//! Decodes a stream of chat completion chunks.

use std::borrow::Cow;
use std::ops::ControlFlow;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Usage;
use crate::model::ModelError;
use crate::model::protocol::think_tags::ThinkTagParser;
use crate::model::protocol::{Decoder, Reply, get_count, get_text, parse_event};

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<Cow<'a, str>>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    /// A string, or Mistral's array of text and thinking chunks.
    content: Option<Value>,
    refusal: Option<Cow<'a, str>>,
    reasoning: Option<Cow<'a, str>>,
    reasoning_content: Option<Cow<'a, str>>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<Value>>,
}

#[derive(Default)]
pub(super) struct ChatDecoder {
    /// Whether the server needs the reasoning of a reply without calls back, too.
    replays_all_reasoning: bool,
    think_tags: ThinkTagParser,
    calls: Vec<PartialCall>,
    reasoning: String,
    /// The signature's field for `reasoning`, which tells how it is sent back.
    reasoning_field: Option<&'static str>,
    /// OpenRouter's container for other providers' signatures.
    reasoning_details: Vec<Value>,
    refusal: String,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    /// Gemini's thought signature.
    extra_content: Option<Value>,
}

impl Decoder for ChatDecoder {
    fn decode_event(&mut self, data: &str, reply: &mut Reply<'_>) -> Result<ControlFlow<()>, ModelError> {
        if data == "[DONE]" {
            reply.end(false);
            return Ok(ControlFlow::Break(()));
        }
        let chunk: Chunk = parse_event(data)?;
        if let Some(usage) = &chunk.usage {
            reply.usage = parse_usage(usage);
        }
        if let Some(error) = &chunk.error {
            return Err(ModelError::from_stream_event(error));
        }
        for choice in chunk.choices.into_iter().flatten() {
            self.add_delta(choice.delta.unwrap_or_default(), reply);
            // The reason does not tell whether there are calls: some servers end them with `stop`.
            match choice.finish_reason.as_deref() {
                None | Some("") => {}
                Some(reason @ ("error" | "network_error" | "insufficient_system_resource")) => {
                    reply.fail(ModelError::transient(format!("the server ended the reply with `{reason}`")));
                }
                Some("content_filter" | "sensitive") => {
                    reply.fail(ModelError::Declined("a content filter ended the reply".into()));
                }
                Some(reason) => {
                    reply.end(matches!(reason, "length" | "model_length" | "model_context_window_exceeded"))
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn finish(self: Box<Self>, reply: &mut Reply<'_>) {
        self.think_tags.finish(reply);
        if !self.refusal.is_empty() {
            reply.fail(ModelError::Declined(format!("the model declined to answer: {:.600}", self.refusal)));
        }
        if !self.reasoning_details.is_empty() {
            reply.sign_reply(json!({ "reasoning_details": self.reasoning_details }));
        } else if let Some(field) = self.reasoning_field
            && (self.replays_all_reasoning || field == "thinking_chunk" || !self.calls.is_empty())
        {
            reply.sign_reply(json!({ field: self.reasoning }));
        }
        for call in self.calls {
            if let Some(extra_content) = call.extra_content {
                reply.add_signature(json!({ "extra_content": extra_content }));
            }
            reply.add_call(&call.id, &call.name, call.arguments);
        }
    }
}

impl ChatDecoder {
    pub fn new(replays_all_reasoning: bool) -> Self {
        Self { replays_all_reasoning, ..Self::default() }
    }

    fn add_delta(&mut self, delta: Delta<'_>, reply: &mut Reply<'_>) {
        // Some servers send the same text in both fields.
        match (delta.reasoning_content.as_deref(), delta.reasoning.as_deref()) {
            (Some(text), _) if !text.is_empty() => self.add_reasoning("reasoning_content", text, reply),
            (_, Some(text)) => self.add_reasoning("reasoning", text, reply),
            _ => {}
        }
        if let Some(content) = &delta.content {
            self.add_content(content, reply);
        }
        if let Some(refusal) = delta.refusal {
            reply.count_output(&refusal);
            self.refusal.push_str(&refusal);
        }
        for detail in delta.reasoning_details.into_iter().flatten() {
            if delta.reasoning.is_none() {
                reply.count_reasoning(get_text(&detail["text"]));
            }
            self.add_detail(detail);
        }
        for fragment in delta.tool_calls.iter().flatten() {
            self.add_call_fragment(fragment, reply);
        }
    }

    fn add_content(&mut self, content: &Value, reply: &mut Reply<'_>) {
        match content {
            Value::String(text) => self.think_tags.push(text, reply),
            Value::Array(chunks) => chunks.iter().for_each(|chunk| self.add_content(chunk, reply)),
            chunk if chunk["type"] == "thinking" => {
                let nested = chunk["thinking"].as_array().into_iter().flatten().map(|part| &part["text"]);
                for text in nested.chain([&chunk["thinking"]]) {
                    self.add_reasoning("thinking_chunk", get_text(text), reply);
                }
            }
            chunk => self.think_tags.push(get_text(&chunk["text"]), reply),
        }
    }

    fn add_reasoning(&mut self, field: &'static str, text: &str, reply: &mut Reply<'_>) {
        if !text.is_empty() {
            self.reasoning_field = Some(field);
            self.reasoning.push_str(text);
            reply.add_reasoning(text);
        }
    }

    /// Some servers give every parallel call index 0, so a new id, or a name after complete arguments, starts a call.
    fn add_call_fragment(&mut self, fragment: &Value, reply: &mut Reply<'_>) {
        let (index, function) = (fragment["index"].as_u64(), &fragment["function"]);
        let (id, name) = (get_text(&fragment["id"]), get_text(&function["name"]));
        let has_arguments = function["arguments"].is_object() || !get_text(&function["arguments"]).is_empty();
        let is_continued_by_fragment = |call: &PartialCall| {
            let is_repeated_header = !id.is_empty() && !has_arguments && call.name == name;
            name.is_empty()
                || is_repeated_header
                || serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_err()
        };
        let latest_match = self.calls.iter().rposition(|call| call.index == index && (id.is_empty() || id == call.id));
        let position = latest_match.filter(|&position| is_continued_by_fragment(&self.calls[position]));
        let position = position.unwrap_or_else(|| {
            reply.count_output(id);
            self.calls.push(PartialCall { index, id: id.into(), ..PartialCall::default() });
            self.calls.len() - 1
        });
        let call = &mut self.calls[position];
        if call.name.is_empty() {
            reply.count_output(name);
            call.name = name.into();
        }
        if let Some(extra_content) = fragment.get("extra_content").filter(|value| value.is_object()) {
            call.extra_content = Some(extra_content.clone());
        }
        match &function["arguments"] {
            Value::Null => {}
            Value::String(text) => {
                reply.count_output(text);
                call.arguments.push_str(text);
            }
            object => {
                call.arguments = object.to_string();
                reply.count_output(&call.arguments);
            }
        }
    }

    /// A detail streams in fragments that share its type and index, and its signature covers the joined text.
    fn add_detail(&mut self, detail: Value) {
        let Value::Object(fields) = detail else { return };
        let is_continued = |last: &&mut Value| {
            ["type", "index"].iter().all(|key| last.get(key) == fields.get(*key)) && !fields.contains_key("data")
        };
        let Some(last) = self.reasoning_details.last_mut().filter(is_continued) else {
            return self.reasoning_details.push(fields.into());
        };
        for (key, value) in fields {
            match (&mut last[&key], value) {
                (Value::String(text), Value::String(more)) if key == "text" || key == "summary" => text.push_str(&more),
                (_, Value::Null) => {}
                (field, value) => *field = value,
            }
        }
    }
}

fn parse_usage(usage: &Value) -> Usage {
    // With the user's own upstream key, OpenRouter's `cost` is only its fee.
    let upstream_cost = usage["cost_details"]["upstream_inference_cost"].as_f64().filter(|_| usage["is_byok"] == true);
    let cached_counts = ["/prompt_tokens_details/cached_tokens", "/prompt_cache_hit_tokens", "/cached_tokens"];
    let input = get_count(usage, "/prompt_tokens");
    Usage {
        input,
        cached: cached_counts.map(|pointer| get_count(usage, pointer)).into_iter().max().unwrap_or(0),
        cache_written: get_count(usage, "/prompt_tokens_details/cache_write_tokens"),
        // Some servers count reasoning tokens only in the total.
        output: get_count(usage, "/completion_tokens").max(get_count(usage, "/total_tokens").saturating_sub(input)),
        cost: usage["cost"].as_f64().map(|fee| fee + upstream_cost.unwrap_or(0.0)),
        ..Usage::default()
    }
}
