//! Google's Gemini API. A thought signature is stored as a reasoning part just before the part that carried it.

use std::ops::ControlFlow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::history::{AssistantPart, History, Item};
use super::{Decoder, Protocol, Reply, append_blocks, get_count, get_text, parse_event};
use crate::model::{Endpoint, ModelError, OutputConstraint, Reasoning, Request};
use crate::{Image, Usage};

/// Gemini requires a signature on the current turn's calls, and accepts this one for calls that it did not sign.
pub(super) const PLACEHOLDER_SIGNATURE: &str = "skip_thought_signature_validator";
/// Function responses have the role `user` on the wire, but may not share a message with other parts.
const RESPONSE_ROLE: &str = "response";

pub(super) struct Gemini;

impl Protocol for Gemini {
    fn format_path(&self, endpoint: &Endpoint) -> String {
        format!("models/{}:streamGenerateContent?alt=sse", endpoint.model)
    }

    fn find_missing_version(&self, base_path: &str) -> &'static str {
        if base_path.rsplit('/').next().is_some_and(|segment| segment.starts_with("v1")) { "" } else { "/v1beta" }
    }

    /// The key goes in a header, because URLs appear in error messages.
    fn format_key_header(&self, key: &str) -> (&'static str, String) {
        ("x-goog-api-key", key.into())
    }

    fn create_decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::new(GeminiDecoder)
    }
}

pub(super) fn encode_body(
    endpoint: &Endpoint,
    request: &Request,
    history: &History<'_>,
) -> serde_json::Result<Vec<u8>> {
    let mut options = json!({});
    if !request.system.trim().is_empty() {
        options["systemInstruction"] = json!({ "parts": [{ "text": request.system }] });
    }
    if let Some(limit) = endpoint.resolve_output_limit(request) {
        options["generationConfig"]["maxOutputTokens"] = limit.into();
    }
    if let Some(level) = endpoint.resolve_reasoning_for(request) {
        options["generationConfig"]["thinkingConfig"] = match level {
            Reasoning::Off => json!({ "thinkingBudget": 0 }),
            _ if endpoint.quirks.thinking_budget => {
                json!({ "thinkingBudget": level.to_token_budget(), "includeThoughts": true })
            }
            _ => json!({ "thinkingLevel": level.as_effort().to_uppercase(), "includeThoughts": true }),
        };
    }
    match &request.output_constraint {
        Some(OutputConstraint::JsonSchema(output)) => {
            options["generationConfig"]["responseMimeType"] = "application/json".into();
            options["generationConfig"]["responseJsonSchema"] = output.parameters.to_closed().json;
        }
        Some(OutputConstraint::ToolCall(name)) => {
            options["toolConfig"] =
                json!({ "functionCallingConfig": { "mode": "ANY", "allowedFunctionNames": [name] } });
        }
        None => {}
    }
    let declarations = request.tools.iter().map(|tool| FunctionDeclaration {
        name: &tool.name,
        description: &tool.description,
        parameters_json_schema: tool.parameters.to_portable(),
    });
    let tools = (!request.tools.is_empty()).then(|| [Tools { function_declarations: declarations.collect() }]);
    serde_json::to_vec(&Body { options, tools, contents: build_contents(endpoint, history) })
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<[Tools<'a>; 1]>,
    contents: Vec<Content<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Tools<'a> {
    function_declarations: Vec<FunctionDeclaration<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FunctionDeclaration<'a> {
    name: &'a str,
    description: &'a str,
    parameters_json_schema: &'a RawValue,
}

#[derive(Serialize)]
struct Content<'a> {
    role: &'static str,
    parts: Vec<WirePart<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WirePart<'a> {
    #[serde(flatten)]
    data: PartData<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thought_signature: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum PartData<'a> {
    Text(&'a str),
    InlineData {
        mime_type: &'a str,
        data: &'a str,
    },
    FunctionCall {
        id: &'a str,
        name: &'a str,
        args: &'a Value,
    },
    FunctionResponse {
        id: &'a str,
        name: &'a str,
        response: FunctionResult<'a>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        parts: Vec<WirePart<'a>>,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum FunctionResult<'a> {
    Output(&'a str),
    Error(&'a str),
}

impl<'a> From<PartData<'a>> for WirePart<'a> {
    fn from(data: PartData<'a>) -> Self {
        Self { data, thought_signature: None }
    }
}

fn build_contents<'a>(endpoint: &Endpoint, history: &'a History<'_>) -> Vec<Content<'a>> {
    let turn_start = history.items.iter().rposition(|item| matches!(item, Item::Text(_) | Item::Image { .. }));
    let mut contents = Vec::new();
    let mut deferred_images = Vec::new();
    for (index, item) in history.items.iter().enumerate() {
        match item {
            Item::Text(text) => append_blocks(&mut contents, "user", [PartData::Text(text).into()]),
            Item::Image { caption, image } => {
                append_blocks(&mut contents, "user", [PartData::Text(caption).into(), build_image_part(image)]);
            }
            Item::Assistant(parts) => {
                append_blocks(&mut contents, "model", build_reply_parts(parts, Some(index) > turn_start));
            }
            Item::ToolResult(result) => {
                let mut parts: Vec<_> = result.images.iter().map(build_image_part).collect();
                if !endpoint.quirks.nested_tool_images {
                    deferred_images.append(&mut parts);
                }
                let response = if result.is_error {
                    FunctionResult::Error(&result.text)
                } else {
                    FunctionResult::Output(&result.text)
                };
                let data = PartData::FunctionResponse { id: &result.call_id, name: result.name, response, parts };
                append_blocks(&mut contents, RESPONSE_ROLE, [data.into()]);
                if !deferred_images.is_empty() && !matches!(history.items.get(index + 1), Some(Item::ToolResult(_))) {
                    append_blocks(&mut contents, "user", deferred_images.drain(..));
                }
            }
        }
    }
    let build_content = |(role, parts)| Content { role: if role == RESPONSE_ROLE { "user" } else { role }, parts };
    contents.into_iter().map(build_content).collect()
}

fn build_reply_parts<'a>(parts: &'a [AssistantPart<'_>], is_current_turn: bool) -> Vec<WirePart<'a>> {
    let mut wire_parts = Vec::new();
    let mut pending_signature = None;
    // Only the first call of a reply carries a signature.
    let mut placeholder = is_current_turn.then_some(PLACEHOLDER_SIGNATURE);
    for part in parts {
        match part {
            AssistantPart::Reasoning { signature, .. } => pending_signature = signature["thought"].as_str(),
            AssistantPart::Text(text) => {
                wire_parts.push(WirePart { data: PartData::Text(text), thought_signature: pending_signature.take() });
            }
            AssistantPart::Call { id, name, arguments } => wire_parts.push(WirePart {
                data: PartData::FunctionCall { id, name, args: arguments },
                thought_signature: pending_signature.take().or(placeholder.take()),
            }),
        }
    }
    if pending_signature.is_some() {
        wire_parts.push(WirePart { data: PartData::Text(""), thought_signature: pending_signature });
    }
    wire_parts
}

fn build_image_part(image: &Image) -> WirePart<'_> {
    PartData::InlineData { mime_type: &image.media_type, data: &image.data }.into()
}

struct GeminiDecoder;

impl Decoder for GeminiDecoder {
    fn decode_event(&mut self, data: &str, reply: &mut Reply<'_>) -> Result<ControlFlow<()>, ModelError> {
        let event: Value = parse_event(data)?;
        if event["error"].is_object() {
            return Err(ModelError::from_stream_event(&event["error"]));
        }
        if let Some(usage) = event.get("usageMetadata") {
            reply.usage = Usage {
                input: get_count(usage, "/promptTokenCount"),
                cached: get_count(usage, "/cachedContentTokenCount"),
                output: get_count(usage, "/candidatesTokenCount")
                    .saturating_add(get_count(usage, "/thoughtsTokenCount")),
                ..Usage::default()
            };
        }
        if let Some(reason) = event["promptFeedback"]["blockReason"].as_str() {
            reply.fail(ModelError::Declined(format!("the prompt was blocked ({reason})")));
        }
        let candidate = &event["candidates"][0];
        for part in candidate["content"]["parts"].as_array().into_iter().flatten() {
            decode_part(part, reply);
        }
        let explanation = candidate["finishMessage"].as_str().map(|text| format!(": {text:.300}")).unwrap_or_default();
        match get_text(&candidate["finishReason"]) {
            "" | "FINISH_REASON_UNSPECIFIED" => {}
            "STOP" => reply.end(false),
            "MAX_TOKENS" | "CONTINUATION" => reply.end(true),
            reason @ "MISSING_THOUGHT_SIGNATURE" => {
                reply.fail(ModelError::Rejected(format!("the reply ended with {reason}{explanation}")));
            }
            reason @ ("MALFORMED_FUNCTION_CALL" | "MALFORMED_RESPONSE" | "UNEXPECTED_TOOL_CALL" | "OTHER") => {
                reply.fail(ModelError::transient(format!("the reply ended with {reason}{explanation}")));
            }
            // Every other documented reason is a filter or a restriction of the account.
            reason => reply.fail(ModelError::Declined(format!("the provider ended the reply ({reason}){explanation}"))),
        }
        Ok(ControlFlow::Continue(()))
    }
}

fn decode_part(part: &Value, reply: &mut Reply<'_>) {
    let is_thought = part["thought"] == true;
    if is_thought {
        reply.add_reasoning(get_text(&part["text"]));
    }
    if let Some(signature) = part["thoughtSignature"].as_str() {
        reply.add_signature(json!({ "thought": signature }));
    }
    if let Some(call) = part.get("functionCall") {
        let arguments = call.get("args").map(Value::to_string).unwrap_or_default();
        reply.count_output(&arguments);
        reply.add_call(get_text(&call["id"]), get_text(&call["name"]), arguments);
    } else if !is_thought {
        reply.add_text(get_text(&part["text"]));
    }
}
