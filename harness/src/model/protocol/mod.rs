//! The wire protocols. Each encodes a request as a body, and decodes a stream's events into a reply.

mod anthropic;
mod gemini;
mod history;
mod openai_chat;
mod openai_responses;
mod reply;
mod think_tags;

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub(super) use reply::Reply;

use super::{Api, Endpoint, ModelError, Request};
use crate::{Image, ToolSpec};
use history::History;

pub(super) trait Protocol: Sync {
    /// Returns the path, and any query, that follows the base URL and the version.
    fn format_path(&self, endpoint: &Endpoint) -> String;

    /// Returns the version segment to insert after `base_path`. Some SDKs take a base URL without one.
    fn find_missing_version(&self, _base_path: &str) -> &'static str {
        ""
    }

    fn format_key_header(&self, key: &str) -> (&'static str, String) {
        ("authorization", format!("Bearer {key}"))
    }

    fn fixed_headers(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    fn create_decoder(&self, endpoint: &Endpoint) -> Box<dyn Decoder>;
}

pub(super) trait Decoder: Send {
    /// Decodes one event's data. Breaks at the last event of the stream.
    fn decode_event(&mut self, data: &str, reply: &mut Reply<'_>) -> Result<ControlFlow<()>, ModelError>;

    /// Adds the content that was buffered until the end of the stream.
    fn finish(self: Box<Self>, _reply: &mut Reply<'_>) {}
}

pub(super) struct EncodedRequest {
    pub body: Vec<u8>,
    /// The hash that the reasoning of this request's reply is bound to.
    pub prefix_hash: Option<String>,
}

pub(super) fn get_protocol(api: Api) -> &'static dyn Protocol {
    match api {
        Api::OpenaiChat => &openai_chat::OpenaiChat,
        Api::OpenaiResponses => &openai_responses::OpenaiResponses,
        Api::Anthropic => &anthropic::Anthropic,
        Api::Gemini => &gemini::Gemini,
    }
}

pub(super) fn encode_request(endpoint: &Endpoint, request: &Request) -> Result<EncodedRequest, ModelError> {
    let history = History::build(endpoint, request);
    let encode = match endpoint.api {
        Api::OpenaiChat => openai_chat::encode_body,
        Api::OpenaiResponses => openai_responses::encode_body,
        Api::Anthropic => anthropic::encode_body,
        Api::Gemini => gemini::encode_body,
    };
    let body = encode(endpoint, request, &history)
        .map_err(|error| ModelError::Refused(format!("cannot encode the request: {error}")))?;
    Ok(EncodedRequest { body, prefix_hash: history.prefix_hash })
}

/// A tool as both OpenAI protocols describe it.
#[derive(Serialize)]
struct FunctionDefinition<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a RawValue,
}

impl<'a> FunctionDefinition<'a> {
    fn new(tool: &'a ToolSpec) -> Self {
        Self { name: &tool.name, description: &tool.description, parameters: tool.parameters.to_portable() }
    }
}

/// Describes an output schema as both OpenAI protocols do. Their strict mode allows no optional property.
fn build_json_schema_format(output: &ToolSpec) -> Value {
    let closed = output.parameters.to_closed();
    json!({ "name": output.name, "schema": closed.json, "strict": !closed.has_optional_property })
}

fn parse_event<'a, T: Deserialize<'a>>(data: &'a str) -> Result<T, ModelError> {
    serde_json::from_str(data).map_err(|error| ModelError::transient(format!("the stream is malformed: {error}")))
}

/// Returns the string, or an empty one for any other value.
fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn get_count(usage: &Value, pointer: &str) -> u64 {
    usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0)
}

fn format_data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.data)
}

/// Appends `blocks` to the last message if that has the same role, and otherwise starts a message.
fn append_blocks<B>(
    messages: &mut Vec<(&'static str, Vec<B>)>,
    role: &'static str,
    blocks: impl IntoIterator<Item = B>,
) {
    match messages.last_mut() {
        Some((last_role, last_blocks)) if *last_role == role => last_blocks.extend(blocks),
        _ => messages.push((role, blocks.into_iter().collect())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Part;

    #[test]
    fn any_stream_fails_or_gives_calls_that_can_be_answered() {
        let streams = [
            (
                Api::OpenaiChat,
                r#"{"choices":[{"delta":{"content":"é","tool_calls":[{"index":0,"id":"c","function":{"name":"a","arguments":"{}"}}]}}]}
                {"choices":[{"delta":{"tool_calls":[{"index":1,"function":{"name":"b"}}]},"finish_reason":"stop"}],"usage":{"prompt_tokens":1}}"#,
            ),
            (
                Api::OpenaiResponses,
                r#"{"type":"response.output_item.done","item":{"type":"function_call","call_id":"c","name":"a","arguments":"{}"}}
                {"type":"response.completed","response":{"usage":{"input_tokens":1,"output_tokens":2}}}"#,
            ),
            (
                Api::Anthropic,
                r#"{"type":"message_start","message":{"usage":{"input_tokens":1,"cache_read_input_tokens":2}}}
                {"type":"content_block_start","index":0,"content_block":{"type":"tool_use","id":"c","name":"a"}}
                {"type":"content_block_stop","index":0}
                {"type":"message_stop"}"#,
            ),
            (
                Api::Gemini,
                r#"{"candidates":[{"content":{"parts":[{"functionCall":{"name":"a","args":{}}}]},"finishReason":"STOP"}],"usageMetadata":{"candidatesTokenCount":1,"thoughtsTokenCount":2}}"#,
            ),
        ];
        for (api, stream) in streams {
            let calls_in = |text: String| {
                let (endpoint, request) = (Endpoint::new(api, "", "m"), Request::default());
                let mut decoder = get_protocol(api).create_decoder(&endpoint);
                let mut reply = Reply::new(&endpoint, &request, &|_| {});
                text.lines().try_for_each(|data| decoder.decode_event(data.trim(), &mut reply).map(drop)).ok()?;
                decoder.finish(&mut reply);
                let ids = Vec::from_iter(
                    Part::iter_tool_calls(&reply.into_response(None).ok()?.content).map(|call| call.id.clone()),
                );
                assert!(
                    ids.iter().all(|id| !id.is_empty() && ids.iter().filter(|other| *other == id).count() == 1),
                    "{text}"
                );
                Some(ids.len())
            };
            assert!(
                agentd_testkit::generate_mutations(&[stream], 2000).filter_map(calls_in).sum::<usize>() > 0,
                "{api:?}"
            );
        }
    }

    #[test]
    fn leading_think_tags_become_reasoning_wherever_the_deltas_split() {
        for (text, expected_text, expected_reasoning) in [
            ("\n<think>a <é </t</think>\n\nParis", "Paris", "a <é </t"),
            ("<thinker> is a <think>tag</think>", "<thinker> is a <think>tag</think>", ""),
            ("<think>never closed </thi", "", "never closed </thi"),
            ("<thi", "<thi", ""),
        ] {
            for delta_chars in 1..=text.len() {
                let (endpoint, request) = (Endpoint::new(Api::OpenaiChat, "", "m"), Request::default());
                let mut reply = Reply::new(&endpoint, &request, &|_| {});
                let mut parser = think_tags::ThinkTagParser::default();
                for delta in Vec::from_iter(text.chars()).chunks(delta_chars) {
                    parser.push(&String::from_iter(delta), &mut reply);
                }
                parser.finish(&mut reply);
                reply.end(false);
                let content = reply.into_response(None).unwrap().content;
                let reasoning = if let Some(Part::Reasoning { text, .. }) = content.first() { text } else { "" };
                assert_eq!((&*Part::concat_text(&content), reasoning), (expected_text, expected_reasoning));
            }
        }
    }
}
