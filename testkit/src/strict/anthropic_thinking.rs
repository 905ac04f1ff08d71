//! Anthropic's rules on the thinking configuration and on replayed thinking blocks.

use serde_json::{Value, json};

use super::anthropic::{Turn, UNKNOWN_FIELD, list_blocks, list_turns};
use super::rule::{CheckResult, define_rules, get_array, get_string, require};
use super::{Issuer, Request};

define_rules! {
    THINKING_TYPE = "anthropic.thinking-type", "guide shared/error-codes.md";
    THINKING_BUDGET = "anthropic.thinking-budget", "guide SKILL.md";
    EFFORT = "anthropic.effort", "guide SKILL.md; pi-ai providers/data/anthropic.json";
    /// The newer models never accept a forced call. The older ones accept it while thinking is off.
    FORCED_TOOL = "anthropic.forced-tool", "guide shared/error-codes.md; anthropics/claude-code#19414";
    /// With a thinking budget, the reply that begins an unfinished tool loop starts with a thinking block.
    LEADING_THINKING = "anthropic.leading-thinking", "litellm llms/anthropic/common_utils.py";
    TAMPERED_SIGNATURE = "anthropic.tampered-signature", "guide shared/error-codes.md";
    /// A block is valid only while `system`, `tools` and all earlier messages are unchanged.
    PREFIX_BINDING = "anthropic.prefix-binding", "guide shared/preserved-thinking-migration.md";
    /// The replayed blocks are a contiguous run of the original ones.
    THINKING_CHAIN = "anthropic.thinking-chain", "guide shared/preserved-thinking-migration/causes.md";
}

const BINDING_BETA: &str = "thinking-binding-controls-2026-08-01";

/// What a signature covers.
pub struct ThinkingRecord {
    text: String,
    model_id: &'static str,
    prefix: Vec<Value>,
    previous_signature: Option<String>,
}

pub fn check_request(request: &Request, turns: &[Turn], issuer: &Issuer) -> CheckResult {
    check_configuration(request)?;
    if request.body["thinking"]["type"] == "enabled"
        && let Some(turn) = find_tool_loop_start(turns)
    {
        let block_type = &turn.blocks[0]["type"];
        require!(LEADING_THINKING, block_type == "thinking", "the tool loop starts with {block_type}");
    }
    trace_conversation(request, turns, issuer).map(drop)
}

/// With a thinking budget, the model thinks only at the start of a tool loop.
pub fn can_think(request: &Request) -> bool {
    !request.model.uses_thinking_budget()
        || (request.body["thinking"]["type"] == "enabled" && find_tool_loop_start(&list_turns(request)).is_none())
}

/// Returns the signature of a new thinking block at the start of the reply to the accepted `request`.
pub fn sign_block(request: &Request, text: &str, issuer: &mut Issuer) -> String {
    let (prefix, previous_signature) = trace_conversation(request, &list_turns(request), issuer).unwrap();
    let signature = issuer.generate_signature();
    let record = ThinkingRecord { text: text.into(), model_id: request.model.id, prefix, previous_signature };
    issuer.thinking_blocks.insert(signature.clone(), record);
    signature
}

fn check_configuration(request: &Request) -> CheckResult {
    let thinking = &request.body["thinking"];
    let uses_budget = request.model.uses_thinking_budget();
    THINKING_TYPE.check_option(&thinking["type"], if uses_budget { "enabled disabled" } else { "adaptive" })?;
    let binding_field = if request.beta_header.contains(BINDING_BETA) { "block_binding" } else { "" };
    let allowed_fields = match get_string(&thinking["type"]) {
        "enabled" => format!("type budget_tokens display {binding_field}"),
        "adaptive" => format!("type display {binding_field}"),
        _ => "type".into(),
    };
    UNKNOWN_FIELD.check_fields(thinking, &allowed_fields)?;
    let has_budget = thinking["type"] == "enabled";
    if has_budget {
        require!(THINKING_BUDGET, !thinking["budget_tokens"].is_null(), "`budget_tokens` is required");
        let max_tokens = request.body["max_tokens"].as_u64().unwrap();
        THINKING_BUDGET.check_range(&thinking["budget_tokens"], 1024, max_tokens - 1)?;
    }
    EFFORT.check_option(&request.body["output_config"]["effort"], request.model.efforts)?;
    let can_force = uses_budget && !has_budget;
    require!(FORCED_TOOL, can_force || request.find_forced_tool().is_none(), "`tool_choice` forces a call");
    Ok(())
}

/// Returns the first assistant turn after the last prompt, if only tool results have followed that prompt.
fn find_tool_loop_start<'a>(turns: &'a [Turn<'a>]) -> Option<&'a Turn<'a>> {
    let is_prompt = |turn: &Turn| turn.role == "user" && turn.blocks.iter().any(|block| block["type"] != "tool_result");
    turns.get(turns.iter().rposition(is_prompt)? + 1)
}

/// Verifies every thinking block. Returns the normalised conversation and the last bound signature.
fn trace_conversation(
    request: &Request,
    turns: &[Turn],
    issuer: &Issuer,
) -> Result<(Vec<Value>, Option<String>), super::Violation> {
    let body = &request.body;
    let tools = get_array(&body["tools"]).iter().map(|tool| (get_string(&tool["name"]), normalize_block(tool)));
    let mut prefix = vec![list_blocks(&body["system"]).iter().map(normalize_block).collect(), tools.collect()];
    let mut previous_signature = None;
    let drops_mismatches = body["thinking"]["block_binding"]["prefix_mismatch_behavior"] == "drop_block";
    let checks_binding = !request.model.uses_thinking_budget() && !drops_mismatches;
    for (index, turn) in turns.iter().enumerate() {
        for block in &turn.blocks {
            if block["type"] != "thinking" {
                prefix.push(json!([turn.role, normalize_block(block)]));
                continue;
            }
            let signature = get_string(&block["signature"]);
            let record = issuer.thinking_blocks.get(signature).filter(|record| block["thinking"] == record.text);
            let Some(record) = record else {
                return Err(
                    TAMPERED_SIGNATURE.build_violation(format!("turn {index}: this server did not sign {block}"))
                );
            };
            if record.model_id != request.model.id {
                continue;
            }
            if checks_binding {
                check_binding(record, &prefix, previous_signature.as_deref(), index)?;
            }
            previous_signature = Some(signature.to_owned());
        }
    }
    Ok((prefix, previous_signature))
}

fn check_binding(record: &ThinkingRecord, prefix: &[Value], previous: Option<&str>, turn_index: usize) -> CheckResult {
    let equal_count = record.prefix.iter().zip(prefix).take_while(|(signed, sent)| signed == sent).count();
    let changed_part = match equal_count {
        0 => "`system`".into(),
        1 => "`tools`".into(),
        _ => format!("content block {}", equal_count - 2),
    };
    require!(PREFIX_BINDING, record.prefix == prefix, "turn {turn_index}: {changed_part} changed after signing");
    let is_contiguous = previous.is_none() || previous == record.previous_signature.as_deref();
    require!(THINKING_CHAIN, is_contiguous, "turn {turn_index}: the previous thinking block differs");
    Ok(())
}

/// Removes the differences that the comparison ignores: cache marks, outer whitespace and the string shorthand.
fn normalize_block(block: &Value) -> Value {
    let mut normalized = block.clone();
    normalized.as_object_mut().unwrap().remove("cache_control");
    if block["type"] == "text" {
        normalized["text"] = get_string(&block["text"]).trim().into();
    } else if block["type"] == "tool_result" {
        normalized["content"] = list_blocks(&block["content"]).iter().map(normalize_block).collect();
    }
    normalized
}
