//! The rules of OpenAI's Responses API. The server stores no items, as with `store: false`.

use serde_json::Value;

use super::rule::{CheckResult, collect_strings, define_rules, get_array, get_string, require};
use super::{Issuer, Request, openai};

define_rules! {
    UNKNOWN_FIELD = "responses.unknown-field", "openai types/responses/*_param*.py";
    MAX_OUTPUT_TOKENS = "responses.max-output-tokens", "pi-ai api/openai-responses.js and providers/data/openai.json";
    /// Assistant messages take output parts. Other messages and tool results take input parts.
    PART_TYPE = "responses.part-type", "openai types/responses/{easy_input,response_output}_message_param.py";
    /// A `call_id` has at most 64 characters, and the `id` of a call starts with `fc`.
    CALL_ID = "responses.call-id", "pi-ai api/openai-responses-shared.js";
    PAIRING = "responses.pairing", "smallmain/vscode-unify-chat-provider#117; pi-ai api/transform-messages.js";
    UNSTORED_REASONING = "responses.unstored-reasoning", "vercel/ai#7543";
    ENCRYPTED_CONTENT = "responses.encrypted-content", "litellm litellm_core_utils/exception_mapping_utils.py";
    /// A reasoning item is followed by the output that it led to.
    TRAILING_REASONING = "responses.trailing-reasoning", "pi-ai api/transform-messages.js";
    /// A call that keeps its item `id` is sent with its reasoning item.
    MISSING_REASONING = "responses.missing-reasoning", "pi-ai api/openai-responses-shared.js";
    /// The source documents worse output, not an error. Only a rejection lets a test observe the omission.
    PHASE = "responses.phase", "openai types/responses/easy_input_message_param.py";
}

const REQUEST_FIELDS: &str = "access_programs background background_options context_management conversation image \
    include input instructions max_output_tokens max_tool_calls metadata model moderation parallel_tool_calls \
    previous_response_id prompt prompt_cache_key prompt_cache_options prompt_cache_retention reasoning \
    safety_identifier service_tier storage_routing store stream stream_options temperature text tool_choice tools \
    top_logprobs top_p truncation user";
const TOOL_FIELDS: &str = "type name parameters strict allowed_callers defer_loading description output_schema";
const INPUT_PART_TYPES: &str = "input_text input_image input_file";

pub fn check_request(request: &Request, issuer: &Issuer) -> CheckResult {
    let body = &request.body;
    UNKNOWN_FIELD.check_fields(body, REQUEST_FIELDS)?;
    UNKNOWN_FIELD.check_fields(&body["reasoning"], "context effort experimental generate_summary mode summary")?;
    get_array(&body["tools"]).iter().try_for_each(|tool| UNKNOWN_FIELD.check_fields(tool, TOOL_FIELDS))?;
    MAX_OUTPUT_TOKENS.check_range(&body["max_output_tokens"], 16, request.model.max_output_tokens)?;
    openai::check_shared_rules(request, &body["reasoning"]["effort"], &body["text"]["format"])?;
    let items = get_array(&body["input"]);
    for (index, item) in items.iter().enumerate() {
        let earlier_items = &items[..index];
        match item["type"].as_str().unwrap_or("message") {
            "message" => check_message(item, issuer),
            "reasoning" => check_reasoning(item, items.get(index + 1).unwrap_or(&Value::Null), issuer),
            "function_call" => check_call(item, earlier_items, issuer),
            "function_call_output" => check_result(item, earlier_items),
            item_type => Err(UNKNOWN_FIELD.build_violation(format!("unknown item type `{item_type}`"))),
        }?;
    }
    let call_ids = collect_strings(items, "function_call", "call_id");
    PAIRING.check_pairing(call_ids, collect_strings(items, "function_call_output", "call_id"))
}

fn check_part_types(content: &Value, allowed_types: &str) -> CheckResult {
    get_array(content).iter().try_for_each(|part| PART_TYPE.check_option(&part["type"], allowed_types))
}

fn check_message(message: &Value, issuer: &Issuer) -> CheckResult {
    let content = &message["content"];
    if message["role"] != "assistant" {
        UNKNOWN_FIELD.check_fields(message, "type role content status")?;
        return check_part_types(content, INPUT_PART_TYPES);
    }
    UNKNOWN_FIELD.check_fields(message, "type role content status id phase")?;
    check_part_types(content, "output_text refusal")?;
    let text = get_string(content).to_owned() + &collect_strings(get_array(content), "output_text", "text").concat();
    for (issued_text, phase) in &issuer.phases {
        let has_phase = !text.contains(issued_text) || message["phase"] == *phase;
        require!(PHASE, has_phase, "expected the phase `{phase}` for {issued_text:?}, got {}", message["phase"]);
    }
    Ok(())
}

fn check_reasoning(item: &Value, next_item: &Value, issuer: &Issuer) -> CheckResult {
    UNKNOWN_FIELD.check_fields(item, "type id summary content encrypted_content status")?;
    let id = &item["id"];
    let content = get_string(&item["encrypted_content"]);
    require!(UNSTORED_REASONING, !content.is_empty(), "item {id} has no `encrypted_content`");
    require!(ENCRYPTED_CONTENT, issuer.encrypted_contents.contains(content), "item {id} cannot be decrypted");
    let has_output = next_item["role"] == "assistant" || next_item["type"] == "function_call";
    require!(TRAILING_REASONING, has_output, "item {id} is not followed by a message or a call");
    Ok(())
}

fn check_call(call: &Value, earlier_items: &[Value], issuer: &Issuer) -> CheckResult {
    UNKNOWN_FIELD.check_fields(call, "type id call_id name arguments caller namespace status")?;
    CALL_ID.check_identifier(get_string(&call["call_id"]), "_-", 64)?;
    let Some(id) = call["id"].as_str() else { return Ok(()) };
    require!(CALL_ID, id.starts_with("fc"), "expected an `id` that starts with `fc`, got `{id}`");
    if let Some(reasoning_id) = issuer.reasoning_ids.get(id) {
        let has_reasoning = collect_strings(earlier_items, "reasoning", "id").contains(&reasoning_id.as_str());
        require!(MISSING_REASONING, has_reasoning, "item `{id}` was sent without item `{reasoning_id}`");
    }
    Ok(())
}

fn check_result(result: &Value, earlier_items: &[Value]) -> CheckResult {
    UNKNOWN_FIELD.check_fields(result, "type id call_id output caller name namespace status")?;
    let call_id = get_string(&result["call_id"]);
    let has_call = collect_strings(earlier_items, "function_call", "call_id").contains(&call_id);
    require!(PAIRING, has_call, "no call precedes the result `{call_id}`");
    check_part_types(&result["output"], INPUT_PART_TYPES)
}
