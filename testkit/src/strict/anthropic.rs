//! The rules of Anthropic's Messages API, other than those on thinking.

use serde_json::{Value, json};

use super::rule::{CheckResult, collect_strings, define_rules, get_array, get_string, require};
use super::schema::{check_closed_objects, check_object_root, forbid_keywords, list_subschemas};
use super::{Issuer, Request, anthropic_thinking};

define_rules! {
    UNKNOWN_FIELD = "anthropic.unknown-field", "anthropic types/*_param.py; guide shared/error-codes.md";
    MAX_TOKENS = "anthropic.max-tokens", "guide shared/error-codes.md";
    FIRST_ROLE = "anthropic.first-role", "guide shared/error-codes.md";
    /// Only the older models accept a final assistant message.
    PREFILL = "anthropic.prefill", "litellm model_prices_and_context_window_backup.json, supports_assistant_prefill";
    EMPTY_CONTENT = "anthropic.empty-content", "litellm llms/anthropic/common_utils.py";
    CALL_ID = "anthropic.call-id", "pi-ai api/transform-messages.js";
    UNIQUE_CALL_ID = "anthropic.unique-call-id", "litellm litellm_core_utils/prompt_templates/factory.py";
    /// The turn after a `tool_use` holds its `tool_result`, and no other.
    PAIRING = "anthropic.pairing", "pi-ai api/anthropic-messages.js";
    RESULTS_FIRST = "anthropic.results-first", "pi-ai api/anthropic-messages.js";
    ERROR_RESULT_IMAGE = "anthropic.error-result-image", "pi-ai api/anthropic-messages.js";
    CACHE_MARK_COUNT = "anthropic.cache-mark-count", "guide shared/prompt-caching.md";
    TOOL_NAME = "anthropic.tool-name", "litellm llms/anthropic/chat/transformation.py";
    TOOL_SCHEMA_ROOT = "anthropic.tool-schema-root", "pi-ai api/anthropic-messages.js; anthropics/claude-code#44788";
    /// Applies to `output_config.format` and to tools with `strict: true`.
    STRICT_SCHEMA = "anthropic.strict-schema", "guide shared/tool-use-concepts.md; pi-ai api/anthropic-messages.js";
}

const REQUEST_FIELDS: &str = "max_tokens messages model cache_control container diagnostics inference_geo metadata \
    output_config service_tier speed stop_sequences stream system thinking tool_choice tools";
const TOOL_FIELDS: &str = "input_schema name allowed_callers cache_control defer_loading description \
    eager_input_streaming input_examples strict type";
const UNSUPPORTED_STRICT_KEYWORDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength \
    maxLength maxItems uniqueItems minContains maxContains minProperties maxProperties nullable";
const STRICT_FORMATS: &str = "date-time time date duration email hostname uri ipv4 ipv6 uuid";
const MAX_CACHE_MARKS: usize = 4;

/// Consecutive messages of one role, which the API combines.
pub struct Turn<'a> {
    pub role: &'a str,
    pub blocks: Vec<Value>,
}

pub fn check_request(request: &Request, issuer: &Issuer) -> CheckResult {
    let body = &request.body;
    UNKNOWN_FIELD.check_fields(body, REQUEST_FIELDS)?;
    UNKNOWN_FIELD.check_fields(&body["output_config"], "effort format")?;
    UNKNOWN_FIELD.check_fields(&body["output_config"]["format"], "type schema")?;
    require!(MAX_TOKENS, !body["max_tokens"].is_null(), "`max_tokens` is required");
    MAX_TOKENS.check_range(&body["max_tokens"], 1, request.model.max_output_tokens)?;
    check_tools(request)?;
    request.find_output_schema().map_or(Ok(()), check_strict_schema)?;
    for (index, message) in get_array(&body["messages"]).iter().enumerate() {
        UNKNOWN_FIELD.check_fields(message, "role content")?;
        require!(EMPTY_CONTENT, !list_blocks(&message["content"]).is_empty(), "message {index} has no content");
    }
    let turns = list_turns(request);
    let mut blocks = list_blocks(&body["system"]);
    blocks.extend(turns.iter().flat_map(|turn| turn.blocks.clone()));
    blocks.iter().try_for_each(check_block)?;
    UNIQUE_CALL_ID.check_unique(&collect_strings(&blocks, "tool_use", "id"))?;
    check_turn_order(request, &turns)?;

    let nested_blocks = blocks.iter().flat_map(|block| get_array(&block["content"]));
    let markable = blocks.iter().chain(nested_blocks).chain(get_array(&body["tools"])).chain([body]);
    let mark_count = markable.filter(|value| value["cache_control"].is_object()).count();
    require!(CACHE_MARK_COUNT, mark_count <= MAX_CACHE_MARKS, "{mark_count} `cache_control` marks");
    anthropic_thinking::check_request(request, &turns, issuer)
}

/// A string is shorthand for one text block.
pub fn list_blocks(content: &Value) -> Vec<Value> {
    match content.as_str() {
        Some("") => Vec::new(),
        Some(text) => vec![json!({ "type": "text", "text": text })],
        None => get_array(content).to_vec(),
    }
}

pub fn list_turns(request: &Request) -> Vec<Turn<'_>> {
    let groups = get_array(&request.body["messages"]).chunk_by(|left, right| left["role"] == right["role"]);
    groups
        .map(|messages| Turn {
            role: get_string(&messages[0]["role"]),
            blocks: messages.iter().flat_map(|message| list_blocks(&message["content"])).collect(),
        })
        .collect()
}

fn check_tools(request: &Request) -> CheckResult {
    for tool in request.list_tools() {
        UNKNOWN_FIELD.check_fields(tool.declaration, TOOL_FIELDS)?;
        TOOL_NAME.check_identifier(tool.name, "_-", 128)?;
        check_object_root(TOOL_SCHEMA_ROOT, tool.schema, "anyOf oneOf allOf")?;
        if tool.declaration["strict"] == true {
            check_strict_schema(tool.schema)?;
        }
    }
    Ok(())
}

fn check_strict_schema(schema: &Value) -> CheckResult {
    for subschema in list_subschemas(schema) {
        forbid_keywords(STRICT_SCHEMA, subschema, UNSUPPORTED_STRICT_KEYWORDS)?;
        STRICT_SCHEMA.check_option(&subschema["format"], STRICT_FORMATS)?;
    }
    check_closed_objects(STRICT_SCHEMA, schema)
}

fn check_block(block: &Value) -> CheckResult {
    match get_string(&block["type"]) {
        "text" => {
            require!(EMPTY_CONTENT, !get_string(&block["text"]).trim().is_empty(), "a text block is blank");
            UNKNOWN_FIELD.check_fields(block, "type text cache_control citations")
        }
        "image" => UNKNOWN_FIELD.check_fields(block, "type source cache_control"),
        "thinking" => UNKNOWN_FIELD.check_fields(block, "type thinking signature"),
        "tool_use" => {
            CALL_ID.check_identifier(get_string(&block["id"]), "_-", 64)?;
            UNKNOWN_FIELD.check_fields(block, "type id name input cache_control caller toolset_name")
        }
        "tool_result" => {
            for nested_block in get_array(&block["content"]) {
                let is_allowed = block["is_error"] != true || nested_block["type"] == "text";
                require!(ERROR_RESULT_IMAGE, is_allowed, "`is_error` with a block of type {}", nested_block["type"]);
                check_block(nested_block)?;
            }
            UNKNOWN_FIELD.check_fields(block, "type tool_use_id content is_error cache_control status toolset_name")
        }
        block_type => Err(UNKNOWN_FIELD.build_violation(format!("unknown block type `{block_type}`"))),
    }
}

fn check_turn_order(request: &Request, turns: &[Turn]) -> CheckResult {
    let first_role = turns.first().map(|turn| turn.role);
    require!(FIRST_ROLE, first_role == Some("user"), "expected the first role to be `user`, got {first_role:?}");
    let is_prefilled = turns.last().is_some_and(|turn| turn.role == "assistant");
    require!(PREFILL, !is_prefilled || request.model.uses_thinking_budget(), "the last role is `assistant`");
    let mut call_ids = Vec::new();
    for (index, turn) in turns.iter().enumerate() {
        let result_ids = collect_strings(&turn.blocks, "tool_result", "tool_use_id");
        let are_results_first = turn.blocks[..result_ids.len()].iter().all(|block| block["type"] == "tool_result");
        require!(RESULTS_FIRST, are_results_first, "turn {index} has another block before a `tool_result`");
        PAIRING.check_pairing(call_ids, result_ids)?;
        call_ids = collect_strings(&turn.blocks, "tool_use", "id");
    }
    PAIRING.check_pairing(call_ids, Vec::new())
}
