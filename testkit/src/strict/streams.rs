//! Encodes an [`Answer`] as each provider's event stream.

use serde_json::{Value, json};

use super::{Answer, Issuer, Provider, Request, anthropic_thinking, deepseek, mistral};
use crate::{Latch, Reply};

const REASONING_TEXT: &str = "The request is clear.";
const BYTES_PER_TOKEN: usize = 4;
const OUTPUT_TOKENS: usize = 10;

struct Stream {
    content_events: Vec<Value>,
    /// The events that complete the reply. A hanging reply never sends them.
    final_events: Vec<Value>,
}

pub fn build_reply(request: &Request, answer: &Answer, issuer: &mut Issuer) -> Reply {
    let input_tokens = request.byte_count / BYTES_PER_TOKEN;
    let encode_stream = match request.provider {
        Provider::Anthropic => encode_anthropic,
        Provider::OpenAiResponses => encode_responses,
        Provider::Gemini => encode_gemini,
        Provider::OpenAiChat | Provider::DeepSeek | Provider::Mistral => encode_chat,
    };
    let Stream { content_events, final_events } = encode_stream(request, answer, input_tokens, issuer);
    let content_event_count = content_events.len();
    let mut reply = Reply::from_events(content_events.into_iter().chain(final_events));
    if matches!(request.provider, Provider::OpenAiChat | Provider::DeepSeek | Provider::Mistral) {
        reply = reply.with_done_event();
    }
    match answer.hang_percent {
        Some(percent) => reply.pause_after_events(content_event_count * percent / 100, &Latch::default()),
        None => reply,
    }
}

/// Splits the JSON text of `arguments` in two, so that a hanging reply can end inside a call.
fn split_arguments(arguments: &Value) -> [String; 2] {
    let mut head = arguments.to_string();
    let tail = head.split_off(head.floor_char_boundary(head.len() / 2));
    [head, tail]
}

fn encode_anthropic(request: &Request, answer: &Answer, input_tokens: usize, issuer: &mut Issuer) -> Stream {
    let mut blocks = Vec::new();
    let uses_budget = request.model.uses_thinking_budget();
    // A model with a thinking budget cannot skip its reasoning.
    if anthropic_thinking::can_think(request) && (uses_budget || !answer.skips_reasoning) {
        let is_displayed = uses_budget || request.body["thinking"]["display"] == "summarized";
        let text = if is_displayed { REASONING_TEXT } else { "" };
        let signature = anthropic_thinking::sign_block(request, text, issuer);
        let deltas = vec![
            json!({ "type": "thinking_delta", "thinking": text }),
            json!({ "type": "signature_delta", "signature": signature }),
        ];
        blocks.push((json!({ "type": "thinking", "thinking": "", "signature": "" }), deltas));
    }
    if !answer.text.is_empty() {
        let deltas = answer.text.split_inclusive(' ').map(|text| json!({ "type": "text_delta", "text": text }));
        blocks.push((json!({ "type": "text", "text": "" }), deltas.collect()));
    }
    for (name, arguments) in &answer.calls {
        let deltas = split_arguments(arguments).map(|text| json!({ "type": "input_json_delta", "partial_json": text }));
        let id = issuer.generate_id("toolu_", 24);
        blocks.push((json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), deltas.into()));
    }
    let usage = json!({ "input_tokens": input_tokens, "output_tokens": 1 });
    let message = json!({ "role": "assistant", "model": request.model.id, "content": [], "usage": usage });
    let mut content_events = vec![json!({ "type": "message_start", "message": message })];
    for (index, (block, deltas)) in blocks.into_iter().enumerate() {
        content_events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        let encode_delta = |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        content_events.extend(deltas.iter().map(encode_delta));
        content_events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let delta = json!({ "stop_reason": if answer.calls.is_empty() { "end_turn" } else { "tool_use" } });
    let final_events = vec![
        json!({ "type": "message_delta", "delta": delta, "usage": { "output_tokens": OUTPUT_TOKENS } }),
        json!({ "type": "message_stop" }),
    ];
    Stream { content_events, final_events }
}

/// Each paragraph of the text is a message of its own. Only the last, in a reply with no calls, is the final answer.
fn encode_responses(request: &Request, answer: &Answer, input_tokens: usize, issuer: &mut Issuer) -> Stream {
    // Each item has the name of its delta event and the deltas.
    let mut items: Vec<(Value, &str, Vec<String>)> = Vec::new();
    let has_reasoning = request.body["reasoning"]["effort"] != "none" && !answer.skips_reasoning;
    let reasoning_id = issuer.generate_id("rs_", 48);
    if has_reasoning {
        let content = issuer.generate_signature();
        issuer.encrypted_contents.insert(content.clone());
        let mut item = json!({ "type": "reasoning", "id": reasoning_id, "summary": [], "encrypted_content": content });
        let mut deltas = Vec::new();
        if request.body["reasoning"]["summary"].is_string() {
            item["summary"] = json!([{ "type": "summary_text", "text": REASONING_TEXT }]);
            deltas.push(REASONING_TEXT.into());
        }
        items.push((item, "reasoning_summary_text", deltas));
    }
    let mut paragraphs = answer.text.split_terminator("\n\n").peekable();
    while let Some(text) = paragraphs.next() {
        let phase = if paragraphs.peek().is_none() && answer.calls.is_empty() { "final_answer" } else { "commentary" };
        if answer.hang_percent.is_none() && !text.trim().is_empty() {
            issuer.phases.insert(text.into(), phase);
        }
        let item = json!({
            "type": "message", "id": issuer.generate_id("msg_", 48), "role": "assistant", "status": "completed",
            "phase": phase, "content": [{ "type": "output_text", "text": text, "annotations": [] }],
        });
        items.push((item, "output_text", text.split_inclusive(' ').map(String::from).collect()));
    }
    for (name, arguments) in &answer.calls {
        let id = issuer.generate_id("fc_", 48);
        if has_reasoning {
            issuer.reasoning_ids.insert(id.clone(), reasoning_id.clone());
        }
        let item = json!({
            "type": "function_call", "id": id, "call_id": issuer.generate_id("call_", 24), "status": "completed",
            "name": name, "arguments": arguments.to_string(),
        });
        items.push((item, "function_call_arguments", split_arguments(arguments).into()));
    }
    let mut content_events = vec![json!({ "type": "response.created", "response": { "status": "in_progress" } })];
    for (index, (item, delta_name, deltas)) in items.iter().enumerate() {
        let mut added_item = item.clone();
        let streamed_fields = ["content", "summary", "arguments", "encrypted_content", "status"];
        added_item.as_object_mut().unwrap().retain(|field, _| !streamed_fields.contains(&field.as_str()));
        content_events.push(json!({ "type": "response.output_item.added", "output_index": index, "item": added_item }));
        let event_type = format!("response.{delta_name}.delta");
        let encode_delta =
            |delta| json!({ "type": event_type, "output_index": index, "item_id": item["id"], "delta": delta });
        content_events.extend(deltas.iter().map(encode_delta));
        content_events.push(json!({ "type": "response.output_item.done", "output_index": index, "item": item }));
    }
    let response = json!({
        "status": "completed",
        "output": Vec::from_iter(items.iter().map(|(item, ..)| item)),
        "usage": { "input_tokens": input_tokens, "output_tokens": OUTPUT_TOKENS },
    });
    Stream { content_events, final_events: vec![json!({ "type": "response.completed", "response": response })] }
}

/// The signature is on the first call. In a reply with no calls, it is on a last, empty text part.
fn encode_gemini(request: &Request, answer: &Answer, input_tokens: usize, issuer: &mut Issuer) -> Stream {
    let signature = issuer.generate_signature();
    issuer.thought_signatures.insert(signature.clone());
    let mut parts = Vec::new();
    if request.body["generationConfig"]["thinkingConfig"]["includeThoughts"] == true && !answer.skips_reasoning {
        parts.push(json!({ "text": REASONING_TEXT, "thought": true }));
    }
    parts.extend(answer.text.split_inclusive(' ').map(|text| json!({ "text": text })));
    let signed_index = parts.len();
    for (name, arguments) in &answer.calls {
        let mut call = json!({ "name": name, "args": arguments });
        if !request.model.uses_thinking_budget() {
            call["id"] = issuer.generate_id("", 8).into();
        }
        parts.push(json!({ "functionCall": call }));
    }
    parts.push(json!({ "text": "" }));
    parts[signed_index]["thoughtSignature"] = signature.into();
    let encode_part = |part| json!({ "candidates": [{ "index": 0, "content": { "role": "model", "parts": [part] } }] });
    let mut content_events = Vec::from_iter(parts.iter().map(encode_part));
    let mut final_event = content_events.pop().unwrap();
    final_event["candidates"][0]["finishReason"] = "STOP".into();
    final_event["usageMetadata"] = json!({ "promptTokenCount": input_tokens, "candidatesTokenCount": OUTPUT_TOKENS });
    Stream { content_events, final_events: vec![final_event] }
}

fn encode_chat(request: &Request, answer: &Answer, input_tokens: usize, issuer: &mut Issuer) -> Stream {
    let mut deltas = vec![json!({ "role": "assistant", "content": "" })];
    match request.provider {
        _ if answer.skips_reasoning => {}
        Provider::DeepSeek if deepseek::is_thinking_enabled(request) => {
            deltas.push(json!({ "content": null, "reasoning_content": REASONING_TEXT }));
        }
        Provider::Mistral if request.body["reasoning_effort"] != "none" => {
            let thinking = json!([{ "type": "text", "text": REASONING_TEXT }]);
            deltas.push(json!({ "content": [{ "type": "thinking", "thinking": thinking }] }));
        }
        _ => {}
    }
    deltas.extend(answer.text.split_inclusive(' ').map(|text| json!({ "content": text })));
    for (index, (name, arguments)) in answer.calls.iter().enumerate() {
        let id = match request.provider {
            Provider::Mistral => issuer.generate_id("", mistral::CALL_ID_LENGTH),
            Provider::DeepSeek => issuer.generate_id(&format!("call_{index:02}_"), 24),
            _ => issuer.generate_id("call_", 24),
        };
        let [head, tail] = split_arguments(arguments);
        let function = json!({ "name": name, "arguments": head });
        deltas.push(json!({ "tool_calls": [{ "index": index, "id": id, "type": "function", "function": function }] }));
        deltas.push(json!({ "tool_calls": [{ "index": index, "function": { "arguments": tail } }] }));
    }
    let content_events = deltas.iter().map(|delta| json!({ "choices": [{ "index": 0, "delta": delta }] })).collect();
    let finish_reason = if answer.calls.is_empty() { "stop" } else { "tool_calls" };
    let mut final_events = vec![json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": finish_reason }] })];
    let usage = json!({ "prompt_tokens": input_tokens, "completion_tokens": OUTPUT_TOKENS });
    if request.provider != Provider::OpenAiChat {
        final_events[0]["usage"] = usage;
    } else if request.body["stream_options"]["include_usage"] == true {
        final_events.push(json!({ "choices": [], "usage": usage }));
    }
    Stream { content_events, final_events }
}
