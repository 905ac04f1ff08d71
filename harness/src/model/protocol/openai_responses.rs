//! OpenAI's Responses API, without server-side state: each request carries the whole conversation.
//!
//! A message's `phase` is stored as the signature of an empty reasoning part just before the message's text.

use std::borrow::Cow;
use std::ops::ControlFlow;

use serde::Serialize;
use serde_json::{Value, json};

use super::history::{AssistantPart, History, Item};
use super::{
    Decoder, FunctionDefinition, Protocol, Reply, build_json_schema_format, format_data_url, get_count, get_text,
    parse_event,
};
use crate::model::{Endpoint, ModelError, OutputConstraint, Reasoning, Request};
use crate::{Image, Usage};

const MIN_OUTPUT_TOKENS: u64 = 16;
const TOOL_NAMESPACE: &str = "agentd";
/// Separates the texts of two messages in one reply.
const MESSAGE_SEPARATOR: &str = "\n\n";

pub(super) struct OpenaiResponses;

impl Protocol for OpenaiResponses {
    fn format_path(&self, _: &Endpoint) -> String {
        "responses".into()
    }

    fn create_decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::<ResponsesDecoder>::default()
    }
}

pub(super) fn encode_body(
    endpoint: &Endpoint,
    request: &Request,
    history: &History<'_>,
) -> serde_json::Result<Vec<u8>> {
    let quirks = &endpoint.quirks;
    let mut options =
        json!({ "model": endpoint.model, "stream": true, "store": false, "instructions": request.system });
    if let Some(limit) = endpoint.resolve_output_limit(request)
        && !quirks.chatgpt_plan
    {
        options["max_output_tokens"] = limit.max(MIN_OUTPUT_TOKENS).into();
    }
    let level = endpoint.resolve_reasoning_for(request);
    match level {
        None => {}
        Some(Reasoning::Off) => options["reasoning"] = json!({ "effort": "none" }),
        Some(level) => options["reasoning"] = json!({ "effort": level.as_effort(), "summary": "auto" }),
    }
    // A model that does not reason rejects this field.
    if level.map_or(quirks.reasons, |level| level != Reasoning::Off) {
        options["include"] = json!(["reasoning.encrypted_content"]);
    }
    if let Some(key) = &request.cache_key
        && quirks.cache_key
    {
        options["prompt_cache_key"] = (**key).into();
    }
    match &request.output_constraint {
        Some(OutputConstraint::JsonSchema(output)) => {
            options["text"]["format"] = build_json_schema_format(output);
            options["text"]["format"]["type"] = "json_schema".into();
        }
        // The request offers no other tool, and this form also reaches a tool inside a namespace.
        Some(OutputConstraint::ToolCall(_)) => options["tool_choice"] = "required".into(),
        None => {}
    }
    // Strict mode, the default, would make every optional argument required.
    let functions =
        request.tools.iter().map(|tool| Tool::Function { definition: FunctionDefinition::new(tool), strict: false });
    let mut tools: Vec<_> = functions.collect();
    let namespace = quirks.chatgpt_plan.then_some(TOOL_NAMESPACE);
    if let Some(name) = namespace
        && !tools.is_empty()
    {
        tools = vec![Tool::Namespace { name, description: "The tools of this session.", tools }];
    }
    serde_json::to_vec(&Body { options, tools, input: build_input(history, namespace) })
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    input: Vec<InputItem<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Tool<'a> {
    Function {
        #[serde(flatten)]
        definition: FunctionDefinition<'a>,
        strict: bool,
    },
    Namespace {
        name: &'static str,
        description: &'static str,
        tools: Vec<Tool<'a>>,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputItem<'a> {
    Message {
        role: &'static str,
        content: Content<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        phase: Option<&'a str>,
    },
    Reasoning {
        id: &'a Value,
        summary: &'a Value,
        encrypted_content: &'a Value,
    },
    FunctionCall {
        call_id: &'a str,
        name: &'a str,
        arguments: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'static str>,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: Content<'a>,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Value>),
}

impl<'a> Content<'a> {
    fn new(text: &'a str, images: &[Image]) -> Self {
        if images.is_empty() {
            return Self::Text(text.into());
        }
        let build_image =
            |image| json!({ "type": "input_image", "image_url": format_data_url(image), "detail": "auto" });
        Self::Parts(
            [json!({ "type": "input_text", "text": text })].into_iter().chain(images.iter().map(build_image)).collect(),
        )
    }
}

fn build_input<'a>(history: &'a History<'_>, namespace: Option<&'static str>) -> Vec<InputItem<'a>> {
    let mut input = Vec::with_capacity(history.items.len());
    let add_message = |input: &mut Vec<InputItem<'a>>, role, content, phase| match (input.last_mut(), content) {
        (Some(InputItem::Message { role: last_role, content: Content::Text(last_text), .. }), Content::Text(text))
            if history.alternates && *last_role == role =>
        {
            last_text.to_mut().extend([MESSAGE_SEPARATOR, &text]);
        }
        (_, content) => input.push(InputItem::Message { role, content, phase }),
    };
    for item in &history.items {
        match item {
            Item::Text(text) => add_message(&mut input, "user", Content::new(text, &[]), None),
            Item::Image { caption, image } => {
                add_message(&mut input, "user", Content::new(caption, std::slice::from_ref(image)), None);
            }
            Item::ToolResult(result) => {
                let output = Content::new(&result.text, result.images);
                input.push(InputItem::FunctionCallOutput { call_id: &result.call_id, output });
            }
            Item::Assistant(parts) => {
                let mut phase = None;
                for part in parts {
                    match part {
                        AssistantPart::Text(text) => {
                            let text = text.strip_prefix(MESSAGE_SEPARATOR).unwrap_or(text);
                            add_message(&mut input, "assistant", Content::new(text, &[]), phase.take());
                        }
                        AssistantPart::Reasoning { signature, .. } if signature["type"] == "reasoning" => {
                            let [id, summary, encrypted_content] =
                                ["id", "summary", "encrypted_content"].map(|key| &signature[key]);
                            input.push(InputItem::Reasoning { id, summary, encrypted_content });
                        }
                        AssistantPart::Reasoning { signature, .. } => phase = signature["phase"].as_str(),
                        AssistantPart::Call { id, name, arguments } => {
                            input.push(InputItem::FunctionCall {
                                call_id: id,
                                name,
                                arguments: arguments.to_string(),
                                namespace,
                            });
                        }
                    }
                }
            }
        }
    }
    input
}

#[derive(Default)]
struct ResponsesDecoder {
    /// The calls that were announced and not finished, each with its arguments so far.
    open_calls: Vec<(Value, String)>,
    /// The index of the part that stores the open message's phase.
    phase_index: Option<usize>,
    /// Whether the next text begins a message that follows another.
    needs_separator: bool,
    refusal: String,
}

impl Decoder for ResponsesDecoder {
    fn decode_event(&mut self, data: &str, reply: &mut Reply<'_>) -> Result<ControlFlow<()>, ModelError> {
        let event: Value = parse_event(data)?;
        let (item, delta, response) = (&event["item"], get_text(&event["delta"]), &event["response"]);
        match (get_text(&event["type"]).trim_start_matches("response."), get_text(&item["type"])) {
            ("output_text.delta", _) => {
                if std::mem::take(&mut self.needs_separator) {
                    reply.add_text(MESSAGE_SEPARATOR);
                }
                reply.add_text(delta);
            }
            ("refusal.delta", _) => {
                reply.count_output(delta);
                self.refusal.push_str(delta);
            }
            ("reasoning_summary_text.delta" | "reasoning_text.delta", _) => reply.add_reasoning(delta),
            ("output_item.added", "message") => {
                self.needs_separator = reply.has_text();
                self.phase_index = Some(reply.add_signature(json!({ "phase": item["phase"] })));
            }
            ("output_item.done", "message") => {
                if let Some(index) = self.phase_index.take()
                    && item["phase"].is_string()
                {
                    reply.replace_signature(index, json!({ "phase": item["phase"] }));
                }
            }
            ("output_item.added", "function_call") => {
                reply.count_output(get_text(&item["name"]));
                self.open_calls.push((item.clone(), String::new()));
            }
            ("function_call_arguments.delta", _) => {
                reply.count_output(delta);
                // A server that omits `item_id` means the latest call.
                let index = self.open_calls.iter().rposition(|(call, _)| call["id"] == event["item_id"]);
                if let Some(index) = index.or(self.open_calls.len().checked_sub(1)) {
                    self.open_calls[index].1.push_str(delta);
                }
            }
            ("output_item.done", "function_call") => self.close_call(item, reply),
            // The server stores nothing, so an item without its encrypted content cannot be replayed.
            ("output_item.done", "reasoning") if !get_text(&item["encrypted_content"]).is_empty() => {
                reply.add_signature(json!({
                    "type": "reasoning",
                    "id": item["id"],
                    "summary": item.get("summary").unwrap_or(&json!([])),
                    "encrypted_content": item["encrypted_content"],
                }));
            }
            (status @ ("completed" | "incomplete" | "failed"), _) => {
                self.end_reply(status, response, reply);
                return Ok(ControlFlow::Break(()));
            }
            _ if event["error"].is_object() => return Err(ModelError::from_stream_event(&event["error"])),
            ("error", _) => return Err(ModelError::from_stream_event(&event)),
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn finish(self: Box<Self>, reply: &mut Reply<'_>) {
        for (call, arguments) in self.open_calls {
            reply.add_call(get_text(&call["call_id"]), get_text(&call["name"]), arguments);
        }
    }
}

impl ResponsesDecoder {
    fn close_call(&mut self, item: &Value, reply: &mut Reply<'_>) {
        let index = self.open_calls.iter().position(|(call, _)| call["call_id"] == item["call_id"]);
        let streamed_arguments = index.map(|index| self.open_calls.remove(index).1).unwrap_or_default();
        let final_arguments = get_text(&item["arguments"]);
        if streamed_arguments.is_empty() {
            reply.count_output(final_arguments);
        }
        let arguments = if final_arguments.is_empty() { streamed_arguments } else { final_arguments.into() };
        reply.add_call(get_text(&item["call_id"]), get_text(&item["name"]), arguments);
    }

    fn end_reply(&self, status: &str, response: &Value, reply: &mut Reply<'_>) {
        let usage = &response["usage"];
        reply.usage = Usage {
            input: get_count(usage, "/input_tokens"),
            cached: get_count(usage, "/input_tokens_details/cached_tokens"),
            cache_written: get_count(usage, "/input_tokens_details/cache_write_tokens"),
            output: get_count(usage, "/output_tokens"),
            ..Usage::default()
        };
        if status == "failed" {
            reply.fail(ModelError::from_stream_event(&response["error"]));
        } else if response["incomplete_details"]["reason"] == "content_filter" {
            reply.fail(ModelError::Declined("a content filter ended the reply".into()));
        } else if !self.refusal.is_empty() {
            reply.fail(ModelError::Declined(format!("the model declined to answer: {:.600}", self.refusal)));
        } else {
            reply.end(status == "incomplete");
        }
    }
}
