//! The rules of the Chat Completions protocol, and those of OpenAI's own endpoint.

use serde_json::Value;

use super::rule::{CheckResult, define_rules, get_array, get_string, require};
use super::{Request, openai};

define_rules! {
    /// The messages directly after an assistant message hold one result for each of its calls.
    PAIRING = "chat.pairing", "mistral-common validator.py; pi-ai api/transform-messages.js";
    UNIQUE_CALL_ID = "chat.unique-call-id", "pi-ai api/openai-completions.js";
    EMPTY_ASSISTANT = "chat.empty-assistant", "mistral-common validator.py; pi-ai api/openai-completions.js";
    OUTPUT_LIMIT = "chat.output-limit", "litellm model_prices_and_context_window_backup.json";
    UNKNOWN_FIELD = "openai-chat.unknown-field", "openai types/chat/*_param*.py";
    /// Reasoning models take `max_completion_tokens` only.
    MAX_TOKENS = "openai-chat.max-tokens", "openai types/chat/completion_create_params.py";
    TOOL_COUNT = "openai-chat.tool-count", "zed-industries/zed#42393";
    /// With tools, GPT-5.4 and later accept no effort but `none`. From GPT-5.6 on, `none` must be explicit.
    TOOLS_WITH_EFFORT = "openai-chat.tools-with-effort", "BerriAI/litellm#34569; onyx-dot-app/onyx#15008";
    CALL_ID = "openai-chat.call-id", "pi-ai api/openai-completions.js";
    /// Only user messages hold images.
    PART_TYPE = "openai-chat.part-type", "openai types/chat/chat_completion_*_message_param.py";
}

const REQUEST_FIELDS: &str = "messages model audio frequency_penalty function_call functions logit_bias logprobs \
    max_completion_tokens max_tokens metadata modalities moderation n parallel_tool_calls prediction presence_penalty \
    prompt_cache_key prompt_cache_options prompt_cache_retention reasoning_effort response_format safety_identifier \
    seed service_tier stop store stream stream_options temperature tool_choice tools top_logprobs top_p user \
    verbosity web_search_options";
const MAX_TOOLS: usize = 128;

pub fn get_messages(request: &Request) -> &[Value] {
    get_array(&request.body["messages"])
}

pub fn list_calls(request: &Request) -> impl Iterator<Item = &Value> {
    get_messages(request).iter().flat_map(|message| get_array(&message["tool_calls"]))
}

/// Checks the rules of every provider that uses this protocol.
pub fn check_shared_rules(request: &Request) -> CheckResult {
    for field in ["max_tokens", "max_completion_tokens"] {
        OUTPUT_LIMIT.check_range(&request.body[field], 1, request.model.max_output_tokens)?;
    }
    UNIQUE_CALL_ID.check_unique(&Vec::from_iter(list_calls(request).map(|call| get_string(&call["id"]))))?;
    for group in get_messages(request).chunk_by(|_, next_message| next_message["role"] == "tool") {
        let message = &group[0];
        let call_ids = Vec::from_iter(get_array(&message["tool_calls"]).iter().map(|call| get_string(&call["id"])));
        let has_content = !get_string(&message["content"]).is_empty() || !get_array(&message["content"]).is_empty();
        let is_empty_reply = message["role"] == "assistant" && !has_content && call_ids.is_empty();
        require!(EMPTY_ASSISTANT, !is_empty_reply, "no `content` and no `tool_calls` in {message}");
        let results = group.iter().filter(|message| message["role"] == "tool");
        PAIRING.check_pairing(call_ids, results.map(|result| get_string(&result["tool_call_id"])).collect())?;
    }
    Ok(())
}

pub fn check_openai_request(request: &Request) -> CheckResult {
    let body = &request.body;
    let effort = &body["reasoning_effort"];
    UNKNOWN_FIELD.check_fields(body, REQUEST_FIELDS)?;
    require!(MAX_TOKENS, body["max_tokens"].is_null(), "`max_tokens` is not supported; use `max_completion_tokens`");
    openai::check_shared_rules(request, effort, &body["response_format"]["json_schema"])?;
    let tool_count = get_array(&body["tools"]).len();
    require!(TOOL_COUNT, tool_count <= MAX_TOOLS, "expected at most {MAX_TOOLS} tools, got {tool_count}");
    let allows_tools = effort == "none" || (effort.is_null() && request.model.id == "gpt-5.5");
    require!(TOOLS_WITH_EFFORT, tool_count == 0 || allows_tools, "`tools` with `reasoning_effort` {effort}");
    for message in get_messages(request) {
        let (allowed_fields, part_types) = match get_string(&message["role"]) {
            "assistant" => ("role audio content function_call name refusal tool_calls", "text refusal"),
            "tool" => ("role content tool_call_id", "text"),
            "user" => ("role content name", "text image_url input_audio file"),
            _ => ("role content name", "text"),
        };
        UNKNOWN_FIELD.check_fields(message, allowed_fields)?;
        get_array(&message["content"]).iter().try_for_each(|part| PART_TYPE.check_option(&part["type"], part_types))?;
    }
    for call in list_calls(request) {
        UNKNOWN_FIELD.check_fields(call, "id type function")?;
        CALL_ID.check_identifier(get_string(&call["id"]), "_-", 40)?;
    }
    check_shared_rules(request)
}
