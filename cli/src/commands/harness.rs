//! `agent harness`.

use std::path::PathBuf;

use agentd_client::get_caller;
use agentd_client::text::{format_tool_call, truncate_to_line};
use agentd_proto::v1;
use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::Env;
use crate::{json, output};

/// List and test the policies that apply in this project
#[derive(Args)]
#[command(after_help = "Example:\n  agent harness check bash '{\"command\": \"npm login\"}'")]
pub struct Harness {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the active policies with their layers and hit counts, the grants, and the diagnostics
    #[command(after_help = "Example:\n  agent harness list --json")]
    List,
    /// Show the decision for one tool call, without running it
    #[command(after_help = "Example:\n  agent harness check write '{\"path\": \"a.rs\", \"content\": \"dbg!(x)\"}'")]
    Check {
        tool: String,
        /// A JSON object; `-` reads standard input
        arguments: String,
    },
    /// Evaluate the policies against the tool calls in this project's transcripts
    #[command(after_help = "Example:\n  agent harness backtest candidate.json")]
    Backtest {
        /// Evaluate this policy file instead
        file: Option<PathBuf>,
    },
    /// Revoke an "always allow" grant
    #[command(after_help = "Example:\n  agent harness revoke 3f2a9c1e")]
    Revoke { id: String },
}

impl Harness {
    pub async fn run(self, env: &Env) -> Result<()> {
        let mut guardrails = env.connect_client().await?.guardrails();
        let caller = Some(get_caller()?);
        match self.action.unwrap_or(Action::List) {
            Action::List => {
                print_policies(env, guardrails.list(v1::ListPoliciesRequest { caller }).await?.into_inner())
            }
            Action::Check { tool, arguments } => {
                let request =
                    v1::CheckRequest { caller, tool, arguments_json: super::send::resolve_text_argument(arguments)? };
                let v1::CheckResponse { action, policy, reason, diagnostics } =
                    guardrails.check(request).await?.into_inner();
                output::print_warnings(&diagnostics);
                let explanation =
                    policy.as_ref().zip(reason.as_ref()).map(|(policy, reason)| format!(", by {policy}: {reason}"));
                env.print_result(
                    json!({ "action": action, "policy": policy, "reason": reason }),
                    action + &explanation.unwrap_or_default(),
                )
            }
            Action::Backtest { file } => {
                let read_policy_file = |path: &PathBuf| {
                    std::fs::read_to_string(path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))
                };
                let candidate = file.as_ref().map(read_policy_file).transpose()?;
                let candidate_name = file.unwrap_or_default().display().to_string();
                print_backtest(
                    env,
                    guardrails.backtest(v1::BacktestRequest { caller, candidate, candidate_name }).await?.into_inner(),
                )
            }
            Action::Revoke { id } => {
                let revoked = guardrails.revoke(v1::RevokeRequest { caller, id }).await?.into_inner();
                env.print_result(
                    serialize_grant(&revoked),
                    format!("No longer allowed without asking: {}", revoked.covers),
                )
            }
        }
    }
}

fn serialize_grant(grant: &v1::Grant) -> Value {
    json!({ "id": grant.id, "covers": grant.covers })
}

fn print_policies(env: &Env, response: v1::ListPoliciesResponse) -> Result<()> {
    let v1::ListPoliciesResponse { policies, skill_prompts, grants, diagnostics } = response;
    if env.json {
        let serialize_policy = |policy: &v1::Policy| json!({ "name": policy.name, "layer": policy.layer, "action": policy.action, "tools": policy.tools, "reason": policy.reason, "hits": policy.hits });
        let policies = json::serialize_list(&policies, serialize_policy);
        let grants = json::serialize_list(&grants, serialize_grant);
        return Ok(output::print_json(
            &json!({ "policies": policies, "skillPrompts": skill_prompts, "grants": grants, "diagnostics": diagnostics }),
        )?);
    }
    let format_row = |policy: v1::Policy| {
        let tools = if policy.tools.is_empty() { "all".into() } else { truncate_to_line(&policy.tools.join(","), 40) };
        [
            truncate_to_line(&policy.name, 80),
            policy.layer,
            policy.action,
            tools,
            policy.hits.to_string(),
            truncate_to_line(&policy.reason, 60),
        ]
    };
    output::print_table(
        ["POLICY", "LAYER", "ACTION", "TOOLS", "HITS", "REASON"],
        policies.into_iter().map(format_row),
        "No policies.",
    )?;
    if !skill_prompts.is_empty() {
        output::print_line(format!("\nSkill prompts: {}", skill_prompts.join(", ")))?;
    }
    if !grants.is_empty() {
        let lines: String = grants.iter().map(|grant| format!("\n  {}  {}", grant.id, grant.covers)).collect();
        output::print_line(format!("\nAlways allowed (`agent harness revoke ID` takes one back):{lines}"))?;
    }
    output::print_warnings(&diagnostics);
    Ok(())
}

fn print_backtest(env: &Env, result: v1::BacktestResponse) -> Result<()> {
    output::print_warnings(&result.warnings);
    let serialize_example = |past_call: &v1::PastCall| json!({ "session": past_call.session, "seq": past_call.seq, "call": past_call.call.as_ref().map(json::serialize_call) });
    let serialize_policy = |policy: &v1::BacktestedPolicy| json!({ "policy": policy.policy, "action": policy.action, "count": policy.count, "examples": json::serialize_list(&policy.examples, serialize_example) });
    let calls = output::format_count(result.calls as usize, "call");
    let sessions = output::format_count(result.sessions as usize, "session");
    let mut text = format!(
        "Checked {calls} in {sessions}.{}",
        if result.policies.is_empty() { " No policy matched." } else { "" }
    );
    for policy in &result.policies {
        text += &format!(
            "\n{} would {} {}:",
            policy.policy,
            policy.action,
            output::format_count(policy.count as usize, "call")
        );
        let format_example = |past_call: &v1::PastCall| {
            Some(format!(
                "\n  {} #{}  {}",
                past_call.session,
                past_call.seq,
                format_tool_call(past_call.call.as_ref()?, 120)
            ))
        };
        text.extend(policy.examples.iter().filter_map(format_example));
    }
    env.print_result(
        json!({ "sessions": result.sessions, "calls": result.calls, "policies": json::serialize_list(&result.policies, serialize_policy) }),
        text,
    )
}
