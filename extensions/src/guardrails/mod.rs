//! Checks every tool call against the policies, and adds the skill prompts that the policies define.

pub mod backtest;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::{
    ApprovalRequirement, BoxError, Context, Extension, Step, ToolCall, ToolEffects, Verdict, async_trait, tools,
};
use agentd_harness_state::policy::{Action, Match, Pattern, PolicySet, PolicyStore, Target};
use parking_lot::Mutex;

const NAME: &str = "guardrails";

/// Enforces policies in one session.
pub struct Guardrails {
    policies: Arc<PolicyStore>,
    /// The text that a skill prompt adds to this turn's system prompt.
    skill_instructions: Mutex<Option<String>>,
}

impl Guardrails {
    pub fn new(policies: Arc<PolicyStore>) -> Self {
        Self { policies, skill_instructions: Mutex::default() }
    }

    async fn load_rules(&self, root: &Path) -> Result<Arc<PolicySet>, BoxError> {
        let policies = self.policies.clone();
        let root = root.to_owned();
        Ok(tokio::task::spawn_blocking(move || policies.get_policy_set(&root)).await??)
    }

    /// Warns about each problem in `rules` that has not been reported to this session yet.
    pub fn report_problems(cx: &Context, rules: &PolicySet) -> Result<(), BoxError> {
        static REPORT_LOCK: Mutex<()> = Mutex::new(());
        let _guard = REPORT_LOCK.lock();
        let cx = cx.with_source(NAME);
        let reported = cx.load_state::<Vec<String>>()?.unwrap_or_default();
        let current = list_problems(rules);
        if reported != current {
            for problem in current.iter().filter(|problem| !reported.contains(problem)) {
                cx.warn(problem)?;
            }
            if current.is_empty() {
                cx.report_progress("The policy files are in order again.")?;
            }
            cx.save_state(Some(&current))?;
        }
        Ok(())
    }
}

#[async_trait]
impl Extension for Guardrails {
    fn name(&self) -> &str {
        NAME
    }

    /// The state lists the warnings that the user has seen.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        source == NAME
    }

    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        *self.skill_instructions.lock() = None;
        Self::report_problems(cx, &*self.load_rules(cx.workspace().project_root()).await?)
    }

    async fn after_expansion(&self, cx: &Context, name: &str, arguments: &str) -> Result<(), BoxError> {
        let rules = self.load_rules(cx.workspace().project_root()).await?;
        let Some(skill_prompt) = name.strip_prefix("skill:").and_then(|skill| rules.skill_prompts.get(skill)) else {
            return Ok(());
        };
        let pattern = skill_prompt.user_message_pattern.as_deref().map(Pattern::new).transpose()?;
        let deadline = Instant::now() + Duration::from_secs(1);
        if pattern.is_none_or(|pattern| pattern.is_match(arguments, deadline) == Ok(true)) {
            match skill_prompt.target {
                Target::System => *self.skill_instructions.lock() = Some(skill_prompt.prompt.clone()),
                Target::User => cx.add_context(&skill_prompt.prompt)?,
            }
        }
        Ok(())
    }

    async fn before_step(&self, _: &Context, step: &mut Step) -> Result<(), BoxError> {
        if let Some(text) = &*self.skill_instructions.lock() {
            step.add_instructions(text);
        }
        Ok(())
    }

    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        let root = cx.workspace().project_root().to_owned();
        // A prompt from a session in another project is also subject to that project's policies.
        let sender_roots = cx.origins().into_iter().filter_map(|origin| Some(origin.scope()?.project.clone()));
        let other_roots: BTreeSet<PathBuf> =
            sender_roots.filter(|other_root| *other_root != root && other_root.is_absolute()).collect();
        let is_local = other_roots.is_empty();
        let effects = cx.get_tool_effects(&call.name);
        let policies = self.policies.clone();
        let session_root = root.clone();
        let checked_call = call.clone();
        let evaluate_policies = move || {
            let rules = policies.get_policy_set(&session_root)?;
            let mut matches = match_policies(&rules, &checked_call, effects);
            for other_root in other_roots {
                matches.extend(match_policies(&*policies.get_policy_set(&other_root)?, &checked_call, effects));
            }
            Ok::<_, std::io::Error>((rules, matches))
        };
        let (rules, mut matches) = tokio::task::spawn_blocking(evaluate_policies).await??;
        Self::report_problems(cx, &rules)?;
        matches.sort_by_key(|policy_match| std::cmp::Reverse(policy_match.action));
        let Some(strictest_action) = matches.first().map(|policy_match| policy_match.action) else {
            return Ok(Verdict::Allow);
        };

        if !cx.is_rechecking_after_approval() {
            let policy_names: BTreeSet<_> = matches.iter().map(|policy_match| policy_match.policy.clone()).collect();
            let policies = self.policies.clone();
            let root = root.clone();
            let record_hits = move || policies.record_hits(&root, policy_names.iter().map(String::as_str));
            tokio::task::spawn_blocking(record_hits).await?.or_else(|error| cx.warn(error.to_string()))?;
            for Match { policy, reason, .. } in
                matches.iter().filter(|policy_match| policy_match.action == Action::Observe)
            {
                cx.report_progress(format!("The policy `{policy}` observed a call of `{}`. {reason}", call.name))?;
            }
        }
        matches.retain(|policy_match| policy_match.action == strictest_action);
        matches.dedup();
        let format_reasons = |verb: &str| {
            let format_line = |Match { policy, reason, .. }: &Match| format!("The policy `{policy}` {verb}. {reason}");
            matches.iter().map(format_line).collect::<Vec<_>>().join("\n")
        };
        let policy_names =
            matches.iter().map(|policy_match| policy_match.policy.as_str()).collect::<Vec<_>>().join(", ");
        let grant = format!("{} (despite {policy_names})", format_grant_key(call));
        Ok(match strictest_action {
            Action::Observe => Verdict::Allow,
            Action::Block => Verdict::Block(format_reasons("blocked this call")),
            Action::Confirm if is_local && self.policies.has_grant(&root, &grant)? => Verdict::Allow,
            Action::Confirm => Verdict::Confirm(ApprovalRequirement {
                reason: format_reasons("asks first"),
                grant_key: Some(grant),
                bypasses_sandbox: false,
            }),
        })
    }
}

/// Formats the active policies with their hit counts, followed by the skill prompts, grants and problems.
pub fn format_overview(store: &PolicyStore, root: &Path) -> Result<String, BoxError> {
    let rules = store.get_policy_set(root)?;
    let hit_counts = store.get_hit_counts(root)?;
    let policies = rules.policies.iter().map(|(layer, policy)| {
        let hit_count = hit_counts.get(&policy.name).unwrap_or(&0);
        format!("{}  {}, {}, {hit_count} hits", policy.name, policy.action.as_str(), layer.as_str())
    });
    let prompts = rules.skill_prompts.keys().map(|skill| format!("/skill:{skill}  has a skill prompt"));
    let grants =
        store.list_grants(root)?.into_iter().map(|grant| format!("Always allowed ({}): {}", grant.id, grant.call_key));
    Ok(policies.chain(prompts).chain(grants).chain(list_problems(&rules)).collect::<Vec<_>>().join("\n"))
}

/// Returns the policies that match `call`, strictest first, for a caller that has no session. The built-in file tools
/// have their declared effects, and the effects of any other tool count as undeclared.
pub fn find_policy_matches(rules: &PolicySet, call: &ToolCall) -> Vec<Match> {
    let file_tool = tools::Files.list_tools().into_iter().find(|tool| tool.spec().name == call.name);
    match_policies(rules, call, file_tool.map_or(ToolEffects::UNDECLARED, |tool| tool.effects()))
}

/// Returns the policies that match `call`, strictest first. While a policy file is unreadable, every call requires
/// approval unless `effects` is read-only.
fn match_policies(rules: &PolicySet, call: &ToolCall, effects: ToolEffects) -> Vec<Match> {
    let mut matches = rules.engine.find_matches(&call.name, &call.arguments);
    if rules.is_incomplete && !effects.is_read_only() {
        let reason = "A policy file cannot be read, so what it forbids is unknown; `agent harness` names it.".into();
        matches.push(Match { policy: "unreadable-file".into(), action: Action::Confirm, reason });
        matches.sort_by_key(|policy_match| std::cmp::Reverse(policy_match.action));
    }
    matches
}

/// Returns the diagnostics of `rules`, and the changes that require `agent trust`.
pub fn list_problems(rules: &PolicySet) -> Vec<String> {
    let untrusted_changes = rules
        .untrusted_changes
        .iter()
        .map(|change| format!("This project is {change}, which waits for `agent trust`."));
    rules.diagnostics.iter().map(ToString::to_string).chain(untrusted_changes).collect()
}

/// Returns the key that identifies `call` in a grant. Keys are stored, so the format must not change. The key of a
/// `bash` call holds the whole command, so that no other command can be chained to it. Other keys hold all arguments.
pub(crate) fn format_grant_key(call: &ToolCall) -> String {
    let command = if call.name == "bash" { call.arguments.get("command") } else { None };
    format!("{} {}", call.name, command.unwrap_or(&call.arguments))
}
