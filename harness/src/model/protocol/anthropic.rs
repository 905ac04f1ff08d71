//! Anthropic's Messages API.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::history::{AssistantPart, History, Item, ResultItem};
use super::reply::estimate_input_tokens;
use super::{Decoder, Protocol, Reply, append_blocks, get_text, parse_event};
use crate::model::{Endpoint, ModelError, OutputConstraint, Reasoning, Request};
use crate::{Image, Usage};

/// The protocol requires an output limit, and every current model allows this one.
const DEFAULT_MAX_TOKENS: u64 = 32_000;
const MIN_THINKING_BUDGET: u64 = 1024;

pub(super) struct Anthropic;

impl Protocol for Anthropic {
    fn format_path(&self, _: &Endpoint) -> String {
        "messages".into()
    }

    fn find_missing_version(&self, base_path: &str) -> &'static str {
        if base_path.ends_with("/v1") { "" } else { "/v1" }
    }

    fn format_key_header(&self, key: &str) -> (&'static str, String) {
        ("x-api-key", key.into())
    }

    fn fixed_headers(&self) -> &'static [(&'static str, &'static str)] {
        &[("anthropic-version", "2023-06-01")]
    }

    fn create_decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::<AnthropicDecoder>::default()
    }
}

pub(super) fn encode_body(
    endpoint: &Endpoint,
    request: &Request,
    history: &History<'_>,
) -> serde_json::Result<Vec<u8>> {
    let max_tokens = select_max_tokens(endpoint, request);
    let mut options = json!({ "model": endpoint.model, "max_tokens": max_tokens, "stream": true });
    let mut messages = build_messages(history);
    match &request.output_constraint {
        // A forced call cannot be combined with thinking.
        Some(OutputConstraint::ToolCall(name)) => options["tool_choice"] = json!({ "type": "tool", "name": name }),
        Some(OutputConstraint::JsonSchema(output)) => {
            set_thinking(&mut options, endpoint, request, &messages, max_tokens);
            options["output_config"]["format"] =
                json!({ "type": "json_schema", "schema": output.parameters.to_closed().json });
        }
        None => set_thinking(&mut options, endpoint, request, &messages, max_tokens),
    }
    let cache_mark = json!({ "type": "ephemeral" });
    if !request.system.trim().is_empty() {
        options["system"] = if endpoint.quirks.cache_control {
            json!([{ "type": "text", "text": request.system, "cache_control": cache_mark }])
        } else {
            request.system.as_str().into()
        };
    }
    if endpoint.quirks.cache_control {
        // The previous request's end is marked too, because the cache looks back only 20 blocks from a mark.
        let last_user_messages = messages.iter_mut().rev().filter(|message| message.role == "user").take(2);
        for block in last_user_messages.filter_map(|message| message.content.last_mut()) {
            block.cache_control = Some(cache_mark.clone());
        }
    }
    // Gateways in front of other models may not know the field.
    let eager_input_streaming = endpoint.model.contains("claude").then_some(true);
    let tools = request.tools.iter().map(|tool| ToolDefinition {
        name: &tool.name,
        description: &tool.description,
        input_schema: tool.parameters.to_portable(),
        eager_input_streaming,
    });
    serde_json::to_vec(&Body { options, tools: tools.collect(), messages })
}

/// Thinking counts toward the limit, so the default is the model's cap, as far as the window has space for it.
fn select_max_tokens(endpoint: &Endpoint, request: &Request) -> u64 {
    endpoint.resolve_output_limit(request).unwrap_or_else(|| {
        let safe_limit = DEFAULT_MAX_TOKENS.min(endpoint.context_window / 4);
        let Some(cap) = endpoint.output_cap else { return safe_limit };
        let free_tokens = endpoint.context_window.saturating_sub(estimate_input_tokens(request) * 2);
        cap.min(free_tokens.max(safe_limit))
    })
}

fn set_thinking(
    options: &mut Value,
    endpoint: &Endpoint,
    request: &Request,
    messages: &[WireMessage<'_>],
    max_tokens: u64,
) {
    // Without `display`, the thinking blocks are empty, and they carry the model's notes between tool calls.
    let adaptive = json!({ "type": "adaptive", "display": "summarized" });
    match endpoint.resolve_reasoning_for(request) {
        None if endpoint.quirks.reasons => options["thinking"] = adaptive,
        None => {}
        Some(Reasoning::Off) => options["thinking"] = json!({ "type": "disabled" }),
        Some(level) if endpoint.quirks.thinking_budget => {
            let budget = level.to_token_budget().min(max_tokens / 2);
            if budget >= MIN_THINKING_BUDGET && !is_in_unsigned_tool_loop(messages) {
                options["thinking"] = json!({ "type": "enabled", "budget_tokens": budget });
            }
        }
        Some(level) => {
            options["thinking"] = adaptive;
            options["output_config"]["effort"] = level.max(Reasoning::Low).as_effort().into();
        }
    }
}

/// With a thinking budget, a tool loop that is still open must have begun with a thinking block.
fn is_in_unsigned_tool_loop(messages: &[WireMessage<'_>]) -> bool {
    let starts_with_result =
        |message: &WireMessage<'_>| matches!(message.first_block(), Some(Block::ToolResult { .. }));
    let prompt_index = messages.iter().rposition(|message| message.role == "user" && !starts_with_result(message));
    let first_reply = messages.get(prompt_index.unwrap_or(0) + 1).and_then(WireMessage::first_block);
    first_reply.is_some_and(|block| !matches!(block, Block::Thinking { .. } | Block::RedactedThinking { .. }))
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<ToolDefinition<'a>>,
    messages: Vec<WireMessage<'a>>,
}

#[derive(Serialize)]
struct ToolDefinition<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    eager_input_streaming: Option<bool>,
}

#[derive(Serialize)]
struct WireMessage<'a> {
    role: &'static str,
    content: Vec<CacheableBlock<'a>>,
}

impl<'a> WireMessage<'a> {
    fn first_block(&self) -> Option<&Block<'a>> {
        self.content.first().map(|first| &first.block)
    }
}

#[derive(Serialize)]
struct CacheableBlock<'a> {
    #[serde(flatten)]
    block: Block<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text { text: &'a str },
    Image { source: ImageSource<'a> },
    Thinking { thinking: &'a str, signature: &'a str },
    RedactedThinking { data: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: &'a Value },
    ToolResult { tool_use_id: &'a str, content: ResultContent<'a>, is_error: bool },
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "base64")]
struct ImageSource<'a> {
    media_type: &'a str,
    data: &'a str,
}

#[derive(Serialize)]
#[serde(untagged)]
enum ResultContent<'a> {
    Text(&'a str),
    Blocks(Vec<Block<'a>>),
}

fn build_messages<'a>(history: &'a History<'_>) -> Vec<WireMessage<'a>> {
    let mut messages = Vec::new();
    // An error result may hold only text, so its images follow the last result.
    let mut error_images = Vec::new();
    for (index, item) in history.items.iter().enumerate() {
        match item {
            Item::Text(text) => append_blocks(&mut messages, "user", [Block::Text { text }]),
            Item::Image { caption, image } => {
                append_blocks(&mut messages, "user", [Block::Text { text: caption }, build_image_block(image)]);
            }
            Item::Assistant(parts) => {
                append_blocks(&mut messages, "assistant", parts.iter().filter_map(build_reply_block))
            }
            Item::ToolResult(result) => {
                append_blocks(&mut messages, "user", [build_result_block(result)]);
                if result.is_error {
                    error_images.extend(result.images.iter().map(build_image_block));
                }
                if !matches!(history.items.get(index + 1), Some(Item::ToolResult(_))) {
                    append_blocks(&mut messages, "user", error_images.drain(..));
                }
            }
        }
    }
    let build_message = |(role, blocks): (_, Vec<_>)| WireMessage {
        role,
        content: blocks.into_iter().map(|block| CacheableBlock { block, cache_control: None }).collect(),
    };
    messages.into_iter().map(build_message).collect()
}

fn build_reply_block<'a>(part: &'a AssistantPart<'_>) -> Option<Block<'a>> {
    match part {
        AssistantPart::Text(text) => Some(Block::Text { text }),
        AssistantPart::Call { id, name, arguments } => Some(Block::ToolUse { id, name, input: arguments }),
        AssistantPart::Reasoning { text, signature } => match signature["redacted"].as_str() {
            Some(data) => Some(Block::RedactedThinking { data }),
            None => Some(Block::Thinking { thinking: text, signature: signature["thinking"].as_str()? }),
        },
    }
}

fn build_result_block<'a>(result: &'a ResultItem<'_>) -> Block<'a> {
    let content = if result.images.is_empty() || result.is_error {
        ResultContent::Text(&result.text)
    } else {
        let images = result.images.iter().map(build_image_block);
        ResultContent::Blocks([Block::Text { text: &result.text }].into_iter().chain(images).collect())
    };
    Block::ToolResult { tool_use_id: &result.call_id, content, is_error: result.is_error }
}

fn build_image_block(image: &Image) -> Block<'_> {
    Block::Image { source: ImageSource { media_type: &image.media_type, data: &image.data } }
}

#[derive(Default)]
struct AnthropicDecoder {
    /// The open tool calls by block index: the opening block, and the arguments so far.
    open_calls: BTreeMap<u64, (Value, String)>,
    signature: String,
    /// Token counts arrive in two events, and a later count replaces an earlier one.
    token_counts: HashMap<String, u64>,
}

impl Decoder for AnthropicDecoder {
    fn decode_event(&mut self, data: &str, reply: &mut Reply<'_>) -> Result<ControlFlow<()>, ModelError> {
        let mut event: Value = parse_event(data)?;
        let index = event["index"].as_u64().unwrap_or(0);
        let block = event.get_mut("content_block").map(Value::take).unwrap_or_default();
        let delta = &event["delta"];
        match (get_text(&event["type"]), get_text(block.get("type").unwrap_or(&delta["type"]))) {
            ("content_block_start", "text") => reply.add_text(get_text(&block["text"])),
            ("content_block_start", "thinking") => {
                reply.begin_reasoning();
                reply.add_reasoning(get_text(&block["thinking"]));
                self.signature = get_text(&block["signature"]).into();
            }
            ("content_block_start", "redacted_thinking") => {
                reply.count_reasoning(get_text(&block["data"]));
                reply.add_signature(json!({ "redacted": block["data"] }));
            }
            ("content_block_start", "tool_use") => {
                self.close_call(index, reply);
                reply.count_output(get_text(&block["name"]));
                self.open_calls.insert(index, (block, String::new()));
            }
            ("content_block_delta", "text_delta") => reply.add_text(get_text(&delta["text"])),
            ("content_block_delta", "thinking_delta") => reply.add_reasoning(get_text(&delta["thinking"])),
            ("content_block_delta", "signature_delta") => self.signature.push_str(get_text(&delta["signature"])),
            ("content_block_delta", "input_json_delta") => {
                let fragment = get_text(&delta["partial_json"]);
                reply.count_output(fragment);
                self.open_calls.entry(index).and_modify(|(_, arguments)| arguments.push_str(fragment));
            }
            ("content_block_stop", _) => {
                if !self.signature.is_empty() {
                    reply.add_signature(json!({ "thinking": std::mem::take(&mut self.signature) }));
                }
                self.close_call(index, reply);
            }
            ("message_start", _) => reply.usage = self.update_usage(&event["message"]["usage"]),
            ("message_delta", _) => {
                reply.usage = self.update_usage(&event["usage"]);
                match get_text(&delta["stop_reason"]) {
                    "" => {}
                    "refusal" | "sensitive" => reply.fail(build_refusal(&delta["stop_details"])),
                    reason => reply.end(matches!(reason, "max_tokens" | "model_context_window_exceeded")),
                }
            }
            ("message_stop", _) => {
                reply.end(false);
                return Ok(ControlFlow::Break(()));
            }
            _ if event["error"].is_object() => return Err(ModelError::from_stream_event(&event["error"])),
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn finish(mut self: Box<Self>, reply: &mut Reply<'_>) {
        while let Some(&index) = self.open_calls.keys().next() {
            self.close_call(index, reply);
        }
    }
}

impl AnthropicDecoder {
    fn close_call(&mut self, index: u64, reply: &mut Reply<'_>) {
        let Some((block, streamed_arguments)) = self.open_calls.remove(&index) else { return };
        let has_inline_input = block["input"].as_object().is_some_and(|input| !input.is_empty());
        let arguments = if streamed_arguments.is_empty() && has_inline_input {
            block["input"].to_string()
        } else {
            streamed_arguments
        };
        reply.add_call(get_text(&block["id"]), get_text(&block["name"]), arguments);
    }

    fn update_usage(&mut self, usage: &Value) -> Usage {
        for (name, count) in usage.as_object().into_iter().flatten() {
            if let Some(count @ 1..) = count.as_u64() {
                self.token_counts.insert(name.clone(), count);
            }
        }
        let [uncached, cached, cache_written, output] =
            ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"]
                .map(|name| self.token_counts.get(name).copied().unwrap_or(0));
        let input = uncached.saturating_add(cached).saturating_add(cache_written);
        Usage { input, cached, cache_written, output, ..Usage::default() }
    }
}

fn build_refusal(stop_details: &Value) -> ModelError {
    let category = stop_details["category"].as_str().map(|category| format!(" ({category})")).unwrap_or_default();
    let explanation = stop_details["explanation"].as_str().map(|text| format!(": {text}")).unwrap_or_default();
    ModelError::Declined(format!("the model declined to answer{category}{explanation}"))
}
