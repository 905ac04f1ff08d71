//! Validates and writes the policies and skill prompts that a planner drafts, and implements `/harness REQUEST`.

use std::path::Path;
use std::sync::Arc;

use agentd_harness::tools::resolve_symlinks;
use agentd_harness::{BoxError, Context, ToolCall};
use agentd_harness_state::policy::{self, Engine, Layer, Policy, PolicyFile, PolicySet, SkillPrompt};
use agentd_harness_state::{Change, Event, Source, json_edit};
use serde::Deserialize;
use serde_json::Value;

use super::edits::check_text;
use super::planner::{Planner, format_block};
use super::snapshot::Snapshot;
use super::state::plan_rewrite;
use super::{Learner, ValidatedPlan, format_preview, get_project_root, parse_options};
use crate::guardrails::backtest::{Backtest, PolicyMatches};

const SHARED_FLAGS: [&str; 3] = ["--shared", "--project", "--repo"];
const GLOBAL_FLAGS: [&str; 2] = ["--global", "--user"];
pub const POLICY_FORMAT: &str = include_str!("policy.md");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyDraft {
    pub policy: Policy,
    must_match: Vec<Example>,
    must_not_match: Vec<Example>,
    #[serde(default)]
    pub evidence: Vec<String>,
}

#[derive(Deserialize)]
struct Example {
    tool: String,
    arguments: Value,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "give `policy`, `mustMatch` and `mustNotMatch` as described, or `refusal`")]
enum PlannerResponse {
    Draft(Box<PolicyDraft>),
    Refused { refusal: String },
}

/// The result of testing a policy against the project's past calls.
pub struct BacktestSummary {
    pub call_count: u64,
    pub match_count: u64,
    /// The first few matching calls.
    pub examples: Vec<String>,
}

impl PolicyDraft {
    /// Compiles the policy and tests it against `must_match` and `must_not_match`.
    pub fn compile_and_test(&self, cx: &Context) -> Result<Arc<Engine>, String> {
        self.policy.validate().map_err(|(_, error)| error)?;
        check_text(cx, &self.policy.reason).map_err(|error| format!("its `reason` is invalid: {error}"))?;
        check_text(cx, &serde_json::json!(self.policy).to_string())?;
        let engine = Engine::new([self.policy.clone()]);
        for (examples, should_match, failure) in
            [(&self.must_match, true, "misses"), (&self.must_not_match, false, "wrongly matches")]
        {
            if examples.is_empty() {
                return Err("it needs a call that it must match, and one that it must not".into());
            }
            if let Some(Example { tool, arguments }) = examples
                .iter()
                .find(|example| engine.find_matches(&example.tool, &example.arguments).is_empty() == should_match)
            {
                return Err(format!(
                    "it {failure} its own example, {}",
                    format_preview(&format!("{tool} {arguments}"))
                ));
            }
        }
        Ok(Arc::new(engine))
    }
}

impl Learner {
    /// Tests `engine` against the project's past calls. A call equal to one in `excluded_calls` is not a match.
    pub(super) async fn run_backtest(
        &self,
        cx: &Context,
        engine: Arc<Engine>,
        excluded_calls: Vec<ToolCall>,
    ) -> Result<BacktestSummary, BoxError> {
        let root = get_project_root(cx);
        self.run_blocking(move |learner| {
            let mut backtest = Backtest { exempt_calls: excluded_calls, ..Backtest::default() };
            for (session, transcript) in learner.host.list_transcripts(&root) {
                let result = backtest.add_transcript(&engine, &session, &transcript);
                result.map_err(|error| format!("the backtest cannot read the session {session}: {error}"))?;
            }
            let PolicyMatches { count, examples, .. } =
                backtest.matches_by_policy.into_values().next().unwrap_or_default();
            let format_example = |(session, seq, call): (_, _, ToolCall)| {
                format!("{session} #{seq}: {}", format_preview(&format!("{} {}", call.name, call.arguments)))
            };
            Ok(BacktestSummary {
                call_count: backtest.call_count,
                match_count: count,
                examples: examples.into_iter().map(format_example).collect(),
            })
        })
        .await
    }

    /// Returns the changes that add `policies` and `prompts` to the policy file of `layer`.
    pub(super) fn plan_rule_additions(
        &self,
        root: &Path,
        layer: Layer,
        policies: &[Policy],
        prompts: &[(String, String)],
    ) -> Result<Vec<Change>, BoxError> {
        if policies.is_empty() && prompts.is_empty() {
            return Ok(Vec::new());
        }
        let path = self.learning.policies.get_file_path(root, layer);
        // A user-level file is often a symlink, so the change is written to its target.
        let path = if layer < Layer::Project { resolve_symlinks(&path)? } else { path };
        let policy_change = plan_rewrite(path.clone(), |text| {
            let mut text = text.unwrap_or_default().to_owned();
            for policy in policies {
                text = json_edit::upsert_policy(Some(&text), policy)?;
            }
            for (skill, prompt) in prompts {
                let prompt =
                    SkillPrompt { prompt: prompt.clone(), target: Default::default(), user_message_pattern: None };
                text = json_edit::upsert_skill_prompt(Some(&text), skill, &prompt)?;
            }
            Ok(text)
        })?;
        PolicyFile::parse(&path, policy_change.after.as_deref().unwrap_or_default())
            .map_err(|error| format!("{error}; fix that first"))?;
        if layer == Layer::ProjectLocal {
            let gitignore_change =
                plan_rewrite(path.with_file_name(".gitignore"), |text| Ok(policy::add_local_ignore_rule(text)))?;
            if gitignore_change.before != gitignore_change.after {
                return Ok(vec![gitignore_change, policy_change]);
            }
        }
        Ok(vec![policy_change])
    }
}

/// Checks that `skill` exists and has no skill prompt yet, and that `prompt` may be stored.
pub fn check_skill_prompt(cx: &Context, rules: &PolicySet, skill: &str, prompt: &str) -> Result<(), String> {
    if !cx.has_command(&format!("skill:{skill}")) {
        return Err(format!("there is no skill `{skill:.64}`"));
    }
    if rules.skill_prompts.contains_key(skill) {
        return Err(format!("`{skill}` has a skill prompt, which this would override"));
    }
    check_text(cx, prompt)
}

/// Formats the active policies for a planner's prompt.
pub fn format_active_rules(rules: &PolicySet) -> String {
    let policies = rules
        .policies
        .iter()
        .take(100)
        .map(|(_, policy)| format!("{}: {}\n", policy.name, format_preview(&policy.reason)));
    format_block("policies_in_force", &policies.collect::<String>())
}

pub(super) async fn run_command(learner: &Learner, cx: &Context, arguments: &str) -> Result<String, BoxError> {
    let (flags, request) = parse_options(arguments, &[&SHARED_FLAGS[..], &GLOBAL_FLAGS, &["--dry-run"]].concat())?;
    let layer = match [&SHARED_FLAGS[..], &GLOBAL_FLAGS].map(|names| names.iter().any(|name| flags.contains(name))) {
        _ if request.is_empty() => {
            return Err("say what to stop, such as: /harness stop me from committing with --no-verify".into());
        }
        [true, true] => return Err("give `--shared` or `--global`, not both".into()),
        [true, _] => Layer::Project,
        [_, true] => Layer::UserLocal,
        _ => Layer::ProjectLocal,
    };
    let root = get_project_root(cx);
    let policies = &learner.learning.policies;
    let snapshot = Snapshot { instruction: request.into(), ..Snapshot::default() };
    let planner = Planner::new(learner, cx, false).await?;
    let task = format!("{}{POLICY_FORMAT}", include_str!("harness.md"));
    let mut draft =
        match planner.request_plan(&task, &format_active_rules(&*policies.get_policy_set(&root)?), &snapshot).await? {
            PlannerResponse::Draft(draft) => draft,
            PlannerResponse::Refused { refusal } => {
                return Err(format!("a pattern cannot express that, so nothing was written: {refusal:.500}").into());
            }
        };
    let rules = policies.get_policy_set(&root)?;
    let name = draft.policy.name.clone();
    draft.policy.name = (1..)
        .map(|suffix| if suffix == 1 { name.clone() } else { format!("{name}-{suffix}") })
        .find(|name| !rules.names.contains(name))
        .unwrap_or(name);
    let engine = draft
        .compile_and_test(cx)
        .map_err(|error| format!("the drafted policy was not written: {error}. Try other words"))?;
    let backtest = learner.run_backtest(cx, engine, Vec::new()).await?;

    let format_examples = |verb: &str, examples: &[Example]| {
        examples.iter().map(|example| format!("{verb} {} {}", example.tool, example.arguments)).collect::<Vec<_>>()
    };
    let mut warnings =
        [format_examples("Matches", &draft.must_match), format_examples("Leaves alone", &draft.must_not_match)]
            .concat();
    warnings.push(format!(
        "Backtest: it matches {} of this project's {} past calls.",
        backtest.match_count, backtest.call_count
    ));
    warnings.extend(backtest.examples.iter().map(|example| format!("  {example}")));
    let changes = learner.plan_rule_additions(&root, layer, std::slice::from_ref(&draft.policy), &[])?;
    let validated = ValidatedPlan { changes, evidence: snapshot.verify_quotes(["instruction"]).quotes, warnings };
    let dry_run = flags.contains(&"--dry-run");
    let report = learner
        .apply_plan(
            cx,
            validated,
            Event { trigger: "/harness".into(), source: Source::Manual, ..Event::default() },
            dry_run,
        )
        .await?;
    if !dry_run && !policies.get_policy_set(&root)?.policies.contains(&(layer, draft.policy)) {
        return Err(format!("{report}\nRead back, the policy is not in force; `agent harness` shows why").into());
    }
    Ok(report)
}
