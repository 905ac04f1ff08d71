//! Phase 2: derives policies and skill prompts from corrections, refusals and approvals.

use agentd_harness::BoxError;
use agentd_harness_state::policy::{Action, Layer, PolicySet};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Consolidation;
use crate::learning::edits::{NO_EVIDENCE, NO_USER_EVIDENCE};
use crate::learning::rules::{self, PolicyDraft};
use crate::learning::{ValidatedPlan, get_project_root};

const MAX_RULES: usize = 3;
/// A learned policy may match at most one in this many past calls that the user did not correct.
const MIN_CALLS_PER_MATCH: u64 = 50;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    policies: Vec<PolicyDraft>,
    #[serde(default)]
    skill_prompts: Vec<SkillPromptDraft>,
}

#[derive(Deserialize)]
struct SkillPromptDraft {
    skill: String,
    prompt: String,
    evidence: Vec<String>,
}

pub async fn run_phase(consolidation: &Consolidation<'_>) -> Result<String, BoxError> {
    let root = get_project_root(consolidation.cx);
    let store = &consolidation.learner.learning.policies;
    let task = format!("{}{}", include_str!("guardrails.md"), rules::POLICY_FORMAT);
    let plan: Plan = consolidation
        .planner
        .request_plan(&task, &rules::format_active_rules(&*store.get_policy_set(&root)?), &consolidation.snapshot)
        .await?;

    let rules = store.get_policy_set(&root)?;
    let mut validated = ValidatedPlan::default();
    let mut policies = Vec::new();
    let mut prompts = Vec::new();
    if rules.is_incomplete {
        return Err("a policy file cannot be read, so its rules are unknown; `agent harness` names it".into());
    }
    for (index, draft) in plan.policies.iter().enumerate() {
        let name = &draft.policy.name;
        let result = if index >= MAX_RULES {
            Err(format!("a plan holds at most {MAX_RULES} policies").into())
        } else if plan.policies[..index].iter().any(|earlier| earlier.policy.name == *name) {
            Err("the plan has two policies with that name".into())
        } else {
            validate_policy(consolidation, &rules, draft).await
        };
        match result {
            Ok(quotes) => {
                validated.evidence.extend(quotes);
                policies.push(draft.policy.clone());
            }
            Err(error) => validated.warnings.push(format!("Dropped the policy `{name:.64}`: {error}.")),
        }
    }
    for SkillPromptDraft { skill, prompt, evidence } in plan.skill_prompts {
        let verified = consolidation.snapshot.verify_quotes(evidence.iter().map(String::as_str));
        let result = if prompts.len() >= MAX_RULES || prompts.iter().any(|(earlier, _)| *earlier == skill) {
            Err(format!("a plan may have at most {MAX_RULES} skill prompts, and one per skill"))
        } else if !verified.has_user_quote {
            Err(if verified.quotes.is_empty() { NO_EVIDENCE } else { NO_USER_EVIDENCE }.into())
        } else {
            rules::check_skill_prompt(consolidation.cx, &rules, &skill, &prompt)
        };
        match result {
            Ok(()) => {
                validated.evidence.extend(verified.quotes);
                prompts.push((skill, prompt));
            }
            Err(error) => validated.warnings.push(format!("Dropped the skill prompt for `{skill:.64}`: {error}.")),
        }
    }
    validated.changes = consolidation.learner.plan_rule_additions(&root, Layer::ProjectLocal, &policies, &prompts)?;
    consolidation.apply_plan("guardrails", validated).await
}

/// Validates `draft` against the existing rules, common calls and past calls. Returns its verified quotes.
async fn validate_policy(
    consolidation: &Consolidation<'_>,
    rules: &PolicySet,
    draft: &PolicyDraft,
) -> Result<Vec<String>, BoxError> {
    let verified = consolidation.snapshot.verify_quotes(draft.evidence.iter().map(String::as_str));
    if rules.names.contains(&draft.policy.name) {
        return Err("a rule has that name, and this would override it".into());
    }
    if verified.occurrences.is_empty() {
        return Err(if verified.quotes.is_empty() {
            NO_EVIDENCE
        } else {
            "no quote is a correction, a refusal or an answer of the user's"
        }
        .into());
    }
    let engine = draft.compile_and_test(consolidation.cx)?;
    if draft.policy.action > Action::Observe {
        if let Some((tool, arguments)) =
            build_common_calls().into_iter().find(|(tool, arguments)| !engine.find_matches(tool, arguments).is_empty())
        {
            return Err(format!("it would block ordinary work, such as {tool} {arguments}").into());
        }
        let backtest = consolidation
            .learner
            .run_backtest(consolidation.cx, engine, consolidation.snapshot.find_corrected_calls(&verified))
            .await?;
        if backtest.match_count * MIN_CALLS_PER_MATCH > backtest.call_count {
            return Err(format!(
                "it would block ordinary work: {} of {} past calls that drew no correction, such as {}",
                backtest.match_count, backtest.call_count, backtest.examples[0]
            )
            .into());
        }
    }
    Ok(verified.quotes)
}

/// Returns calls that no policy may block. They stand in for the backtest in a project that has no history.
fn build_common_calls() -> Vec<(&'static str, Value)> {
    let commands =
        ["ls -la", "git status", "git diff", "cat README.md"].map(|command| ("bash", json!({ "command": command })));
    let files = [
        ("read", json!({ "path": "README.md" })),
        ("grep", json!({ "pattern": "main" })),
        ("find", json!({ "pattern": "*.md" })),
        ("write", json!({ "path": "notes.txt", "content": "Some text.\n" })),
        ("edit", json!({ "path": "notes.txt", "edits": [{ "oldText": "Some", "newText": "More" }] })),
    ];
    commands.into_iter().chain(files).collect()
}
