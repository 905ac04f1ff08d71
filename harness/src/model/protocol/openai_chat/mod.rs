//! OpenAI's chat completions, with the variations of the servers that copy it.
//!
//! A reply's signature names the field that its reasoning came in, and the reasoning goes back in that field. A call's
//! `extra_content` is stored as the signature of an empty reasoning part just before the call.

mod decoder;

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::gemini::PLACEHOLDER_SIGNATURE;
use super::history::{AssistantPart, History, Item};
use super::{Decoder, FunctionDefinition, Protocol, build_json_schema_format, format_data_url};
use crate::model::{Endpoint, OutputConstraint, Reasoning, ReasoningFormat, Request};
use crate::{Image, Message, Part};

/// Separates the texts of merged messages.
const MESSAGE_SEPARATOR: &str = "\n\n";
/// Stands between a tool message and a user message where roles must alternate.
const ACKNOWLEDGEMENT_TEXT: &str = "(Received.)";

pub(super) struct OpenaiChat;

impl Protocol for OpenaiChat {
    fn format_path(&self, _: &Endpoint) -> String {
        "chat/completions".into()
    }

    fn create_decoder(&self, endpoint: &Endpoint) -> Box<dyn Decoder> {
        Box::new(decoder::ChatDecoder::new(endpoint.quirks.requires_reasoning_content))
    }
}

pub(super) fn encode_body(
    endpoint: &Endpoint,
    request: &Request,
    history: &History<'_>,
) -> serde_json::Result<Vec<u8>> {
    let quirks = &endpoint.quirks;
    let mut options = json!({ "model": endpoint.model, "stream": true });
    if quirks.stream_options {
        options["stream_options"] = json!({ "include_usage": true });
    }
    if let Some(limit) = endpoint.resolve_output_limit(request) {
        options[if quirks.max_completion_tokens { "max_completion_tokens" } else { "max_tokens" }] = limit.into();
    }
    if quirks.tools_exclude_reasoning && !request.tools.is_empty() {
        set_reasoning(&mut options, endpoint, Reasoning::Off);
    } else if let Some(level) = endpoint.resolve_reasoning_for(request) {
        set_reasoning(&mut options, endpoint, level);
    }
    if quirks.cache_control {
        options["cache_control"] = json!({ "type": "ephemeral" });
    }
    if let Some(key) = &request.cache_key
        && quirks.cache_key
    {
        options["prompt_cache_key"] = (**key).into();
    }
    match &request.output_constraint {
        Some(OutputConstraint::JsonSchema(output)) => {
            options["response_format"] =
                json!({ "type": "json_schema", "json_schema": build_json_schema_format(output) });
        }
        Some(OutputConstraint::ToolCall(name)) => {
            options["tool_choice"] = json!({ "type": "function", "function": { "name": name } });
        }
        None => {}
    }
    let tools = request.tools.iter().map(|tool| Tool { function: FunctionDefinition::new(tool) }).collect();
    serde_json::to_vec(&Body { options, tools, messages: build_messages(endpoint, request, history) })
}

fn set_reasoning(options: &mut Value, endpoint: &Endpoint, level: Reasoning) {
    let is_on = level != Reasoning::Off;
    let format = endpoint.quirks.reasoning_format;
    match format {
        ReasoningFormat::Effort => {}
        ReasoningFormat::ThinkingType => {
            options["thinking"]["type"] = if is_on { "enabled" } else { "disabled" }.into()
        }
        ReasoningFormat::ReasoningEnabled => options["reasoning"]["enabled"] = is_on.into(),
    }
    // A model with a switch and a single level takes no effort.
    let level_count = endpoint.reasoning_levels.iter().flatten().filter(|level| **level != Reasoning::Off).count();
    if format == ReasoningFormat::Effort || is_on && level_count > 1 {
        options["reasoning_effort"] = level.as_effort().into();
    }
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    messages: Vec<WireMessage<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Tool<'a> {
    function: FunctionDefinition<'a>,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum WireMessage<'a> {
    System { content: &'a str },
    User { content: Content<'a> },
    Assistant(AssistantMessage<'a>),
    Tool { tool_call_id: &'a str, content: &'a str },
}

#[derive(Default, Serialize)]
struct AssistantMessage<'a> {
    content: Option<Content<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<WireCall<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_details: Option<&'a Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireCall<'a> {
    id: &'a str,
    function: Invocation<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<Cow<'a, Value>>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Value>),
}

impl Content<'_> {
    fn append(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Text(text), Self::Text(other)) => text.to_mut().extend([MESSAGE_SEPARATOR, &other]),
            (_, other) => {
                let mut parts = std::mem::replace(self, Self::Parts(Vec::new())).into_parts();
                parts.extend(other.into_parts());
                *self = Self::Parts(parts);
            }
        }
    }

    fn into_parts(self) -> Vec<Value> {
        match self {
            Self::Text(text) => vec![build_text_part(&text)],
            Self::Parts(parts) => parts,
        }
    }
}

fn build_messages<'a>(endpoint: &Endpoint, request: &'a Request, history: &'a History<'_>) -> Vec<WireMessage<'a>> {
    let mut messages = Vec::with_capacity(history.items.len() + 1);
    if !request.system.trim().is_empty() {
        messages.push(WireMessage::System { content: &request.system });
    }
    let mut add = |message| add_message(&mut messages, message, history.alternates);
    // A tool message holds only text, so the images of results follow the last result as a user message.
    let mut deferred_images = Vec::new();
    for (index, item) in history.items.iter().enumerate() {
        match item {
            Item::Text(text) => add(WireMessage::User { content: Content::Text((**text).into()) }),
            Item::Image { caption, image } => {
                add(WireMessage::User {
                    content: Content::Parts(vec![build_text_part(caption), build_image_part(image)]),
                });
            }
            Item::Assistant(parts) => add(WireMessage::Assistant(build_assistant_message(parts))),
            Item::ToolResult(result) => {
                add(WireMessage::Tool { tool_call_id: &result.call_id, content: &result.text });
                deferred_images.extend(result.images.iter().map(build_image_part));
                if !deferred_images.is_empty() && !matches!(history.items.get(index + 1), Some(Item::ToolResult(_))) {
                    add(WireMessage::User { content: Content::Parts(std::mem::take(&mut deferred_images)) });
                }
            }
        }
    }
    add_required_fields(&mut messages, endpoint, request);
    messages
}

fn add_message<'a>(messages: &mut Vec<WireMessage<'a>>, message: WireMessage<'a>, alternates: bool) {
    match (messages.last_mut().filter(|_| alternates), message) {
        (Some(WireMessage::User { content: last }), WireMessage::User { content }) => last.append(content),
        (Some(WireMessage::Assistant(last)), WireMessage::Assistant(mut next)) => {
            if let Some(mut content) = last.content.take() {
                next.content.take().into_iter().for_each(|next_content| content.append(next_content));
                next.content = Some(content);
            }
            *last = next;
        }
        (Some(WireMessage::Tool { .. }), message @ WireMessage::User { .. }) => {
            let content = Some(Content::Text(ACKNOWLEDGEMENT_TEXT.into()));
            messages.extend([WireMessage::Assistant(AssistantMessage { content, ..Default::default() }), message]);
        }
        (_, message) => messages.push(message),
    }
}

fn build_assistant_message<'a>(parts: &'a [AssistantPart<'_>]) -> AssistantMessage<'a> {
    let mut message = AssistantMessage::default();
    let mut text = Cow::Borrowed("");
    let mut thinking = None;
    let mut extra_content = None;
    for part in parts {
        match part {
            AssistantPart::Text(more) => text += *more,
            AssistantPart::Reasoning { signature, .. } => {
                message.reasoning_content = message.reasoning_content.or(signature["reasoning_content"].as_str());
                message.reasoning = message.reasoning.or(signature["reasoning"].as_str());
                message.reasoning_details = message.reasoning_details.or(signature.get("reasoning_details"));
                thinking = thinking.or(signature["thinking_chunk"].as_str());
                extra_content = signature.get("extra_content");
            }
            AssistantPart::Call { id, name, arguments } => message.tool_calls.push(WireCall {
                id,
                function: Invocation { name, arguments: arguments.to_string() },
                extra_content: extra_content.take().map(Cow::Borrowed),
            }),
        }
    }
    let text = (!text.is_empty()).then_some(Content::Text(text));
    message.content = match thinking {
        Some(thinking) => {
            let chunk = json!({ "type": "thinking", "thinking": [build_text_part(thinking)] });
            Some(Content::Parts([chunk].into_iter().chain(text.into_iter().flat_map(Content::into_parts)).collect()))
        }
        None => text,
    };
    message
}

/// Gives placeholder reasoning to the assistant messages that lack it, where the server requires it. A server that
/// has sent such a field in this conversation is assumed to require it.
fn add_required_fields(messages: &mut [WireMessage<'_>], endpoint: &Endpoint, request: &Request) {
    let model_id = endpoint.id();
    let has_sent = |field: &str| {
        request.messages.iter().any(|message| match &**message {
            Message::Assistant { content, model: Some(author) } if *author == model_id => content.iter().any(
                |part| matches!(part, Part::Reasoning { signature: Some(fields), .. } if fields.get(field).is_some()),
            ),
            _ => false,
        })
    };
    let needs_reasoning_content =
        endpoint.quirks.requires_reasoning_content || !request.omit_reasoning && has_sent("reasoning_content");
    let needs_call_signature = endpoint.base_url.contains(".googleapis.com/") || has_sent("extra_content");
    for message in messages {
        let WireMessage::Assistant(message) = message else { continue };
        if needs_reasoning_content {
            message.reasoning_content.get_or_insert_default();
        }
        if needs_call_signature && let Some(first_call) = message.tool_calls.first_mut() {
            let build_placeholder = || Cow::Owned(json!({ "google": { "thought_signature": PLACEHOLDER_SIGNATURE } }));
            first_call.extra_content.get_or_insert_with(build_placeholder);
        }
    }
}

fn build_text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn build_image_part(image: &Image) -> Value {
    json!({ "type": "image_url", "image_url": { "url": format_data_url(image) } })
}
