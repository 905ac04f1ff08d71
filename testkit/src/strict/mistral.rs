//! The rules of Mistral's chat endpoint.

use super::rule::{CheckResult, contains_word, define_rules, get_string, require};
use super::{Request, chat};

define_rules! {
    /// Includes `stream_options`, `store`, `max_completion_tokens` and a message's `reasoning_content`.
    UNKNOWN_FIELD = "mistral.unknown-field", "mistralai client/models/*.py; openai/openai-agents-python#442; \
        charmbracelet/crush#1590";
    EFFORT = "mistral.effort", "litellm model_prices_and_context_window_backup.json; pi-ai providers/data/mistral.json";
    CALL_ID = "mistral.call-id", "mistral-common validator.py; pi-ai api/mistral-conversations.js";
    TOOL_NAME = "mistral.tool-name", "mistral-common validator.py";
    /// In particular, a user message cannot follow a tool message.
    ROLE_ORDER = "mistral.role-order", "mistral-common validator.py; avante-corp/avante.nvim#2695";
    LAST_ROLE = "mistral.last-role", "mistral-common validator.py";
}

const REQUEST_FIELDS: &str = "model messages temperature top_p max_tokens stream stop random_seed metadata \
    response_format tools tool_choice presence_penalty frequency_penalty min_tokens repetition_penalty top_k logprobs \
    top_logprobs prompt_logprobs top_prompt_logprobs n prediction parallel_tool_calls reasoning_effort prompt_mode \
    guardrails prompt_cache_key service_tier watermarking safe_prompt";
pub const CALL_ID_LENGTH: usize = 9;

pub fn check_request(request: &Request) -> CheckResult {
    UNKNOWN_FIELD.check_fields(&request.body, REQUEST_FIELDS)?;
    EFFORT.check_option(&request.body["reasoning_effort"], request.model.efforts)?;
    for tool in request.list_tools() {
        UNKNOWN_FIELD.check_fields(tool.declaration, "name parameters description strict")?;
        TOOL_NAME.check_identifier(tool.name, "_-", 64)?;
    }
    for call in chat::list_calls(request) {
        UNKNOWN_FIELD.check_fields(call, "id type function index")?;
        let id = get_string(&call["id"]);
        require!(CALL_ID, id.len() == CALL_ID_LENGTH, "expected {CALL_ID_LENGTH} characters, got `{id}`");
        CALL_ID.check_identifier(id, "", CALL_ID_LENGTH)?;
    }
    let mut previous_role = "system";
    for message in chat::get_messages(request) {
        let role = get_string(&message["role"]);
        let (allowed_fields, allowed_previous_roles) = match role {
            "system" => ("role content", "system user"),
            "user" => ("role content", "system user assistant"),
            "assistant" => ("role content tool_calls prefix", "system user assistant tool"),
            "tool" => ("role content tool_call_id name", "assistant tool"),
            _ => ("", ""),
        };
        require!(ROLE_ORDER, contains_word(allowed_previous_roles, previous_role), "`{role}` after `{previous_role}`");
        UNKNOWN_FIELD.check_fields(message, allowed_fields)?;
        previous_role = role;
    }
    require!(LAST_ROLE, contains_word("user tool", previous_role), "the last role is `{previous_role}`");
    chat::check_shared_rules(request)
}
