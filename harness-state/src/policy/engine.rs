//! Evaluates a set of policies against one tool call. It performs no I/O.

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use regex::{RegexSet, RegexSetBuilder};
use serde_json::Value;

use super::pattern::MatchLimitExceeded;
use super::{Action, Pattern, Policy};

const MATCH_TIMEOUT: Duration = Duration::from_secs(2);

/// Matches tool calls against policies. The patterns are compiled on the first check, so a turn without tool calls
/// compiles nothing.
pub struct Engine(LazyLock<CompiledPolicies, Box<dyn FnOnce() -> CompiledPolicies + Send>>);

struct CompiledPolicies {
    policies: Vec<CompiledPolicy>,
    /// The prefilters of all policies, so that one pass over a text excludes most policies. `None` if the set is too
    /// large to compile.
    prefilters: Option<RegexSet>,
}

struct CompiledPolicy {
    policy: Policy,
    /// Each pattern with its index in `prefilters`.
    patterns: Vec<(usize, Pattern)>,
    require: Option<Pattern>,
}

/// A policy that applies to a call.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub policy: String,
    pub action: Action,
    pub reason: String,
}

/// A string, number or boolean among a call's arguments.
struct Leaf<'a> {
    /// The keys from the root to this value, each followed by a dot.
    path: String,
    text: Cow<'a, str>,
}

impl Engine {
    /// Creates an engine for `policies`. A policy with an invalid pattern is skipped; [`Policy::validate`] reports the
    /// error.
    pub fn new(policies: impl IntoIterator<Item = Policy>) -> Self {
        let policies = Vec::from_iter(policies);
        Self(LazyLock::new(Box::new(|| CompiledPolicies::new(policies))))
    }

    /// Returns the policies that match the call, strictest first. A policy that exceeds the match limit blocks the
    /// call.
    pub fn find_matches(&self, tool: &str, arguments: &Value) -> Vec<Match> {
        self.0.find_matches(tool, arguments)
    }
}

impl CompiledPolicies {
    fn new(policies: Vec<Policy>) -> Self {
        let mut prefilters = Vec::new();
        let compile_policy = |policy: Policy| {
            let require = policy.require.as_ref().map(|require| Pattern::new(&require.pattern)).transpose().ok()?;
            let patterns =
                policy.iter_patterns().map(|source| Pattern::new(source)).collect::<Result<Vec<_>, _>>().ok()?;
            let first_index = prefilters.len();
            prefilters.extend(patterns.iter().map(|pattern| pattern.prefilter().to_owned()));
            Some(CompiledPolicy { policy, patterns: (first_index..).zip(patterns).collect(), require })
        };
        let policies = policies.into_iter().filter_map(compile_policy).collect();
        Self { policies, prefilters: RegexSetBuilder::new(prefilters).dfa_size_limit(8 << 20).build().ok() }
    }

    fn find_matches(&self, tool: &str, arguments: &Value) -> Vec<Match> {
        let deadline = Instant::now() + MATCH_TIMEOUT;
        let mut leaves = Vec::new();
        collect_leaves(arguments, "", &mut leaves);
        let prefilter_matches: Vec<_> =
            leaves.iter().map(|leaf| self.prefilters.as_ref().map(|set| set.matches(&leaf.text))).collect();
        let evaluate_policy = |compiled: &CompiledPolicy| {
            let CompiledPolicy { policy, patterns, require } = compiled;
            let selected_leaves = leaves.iter().zip(&prefilter_matches).filter(|(leaf, _)| {
                policy.paths.as_ref().is_none_or(|paths| paths.iter().any(|path| leaf.is_under(path)))
            });
            let mut candidates = selected_leaves
                .flat_map(|(leaf, prefilter_matches)| {
                    let passes_prefilter = move |index: usize| {
                        prefilter_matches.as_ref().is_none_or(|prefilter_matches| prefilter_matches.matched(index))
                    };
                    patterns
                        .iter()
                        .filter(move |(index, _)| passes_prefilter(*index))
                        .map(move |(_, pattern)| (pattern, leaf))
                })
                .peekable();
            if candidates.peek().is_none() {
                return Ok(false);
            }
            if let Some((pattern, requirement)) = require.as_ref().zip(policy.require.as_ref()) {
                let selected_leaves =
                    leaves.iter().filter(|leaf| requirement.path.as_ref().is_none_or(|path| leaf.is_under(path)));
                if !has_any_match(selected_leaves.map(|leaf| (pattern, leaf)), deadline)? {
                    return Ok(false);
                }
            }
            has_any_match(candidates, deadline)
        };
        let applies_to_tool = |compiled: &&CompiledPolicy| {
            compiled.policy.tools.as_ref().is_none_or(|tools| tools.iter().any(|name| name.eq_ignore_ascii_case(tool)))
        };
        let build_match = |compiled: &CompiledPolicy| {
            let Policy { name, action, reason, .. } = &compiled.policy;
            let (action, reason) = match evaluate_policy(compiled) {
                Ok(false) => return None,
                Ok(true) => (*action, reason.clone()),
                Err(MatchLimitExceeded) => (
                    Action::Block,
                    "Checking the call against its pattern hit the limit on matching. Try a smaller call.".into(),
                ),
            };
            Some(Match { policy: name.clone(), action, reason })
        };
        // Inner layers come last in `policies`. The order is reversed so that an inner layer's reason is first among
        // equal actions.
        let mut matches: Vec<_> = self.policies.iter().rev().filter(applies_to_tool).filter_map(build_match).collect();
        matches.sort_by_key(|policy_match| std::cmp::Reverse(policy_match.action));
        matches
    }
}

fn has_any_match<'a>(
    candidates: impl Iterator<Item = (&'a Pattern, &'a Leaf<'a>)>,
    deadline: Instant,
) -> Result<bool, MatchLimitExceeded> {
    let mut results = candidates.map(|(pattern, leaf)| {
        if Instant::now() < deadline { pattern.is_match(&leaf.text, deadline) } else { Err(MatchLimitExceeded) }
    });
    results.find(|result| *result != Ok(false)).unwrap_or(Ok(false))
}

impl Leaf<'_> {
    fn is_under(&self, path: &str) -> bool {
        self.path.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'))
    }
}

fn collect_leaves<'a>(value: &'a Value, path: &str, leaves: &mut Vec<Leaf<'a>>) {
    match value {
        Value::Null => {}
        Value::String(text) => leaves.push(Leaf { path: path.into(), text: text.into() }),
        Value::Bool(_) | Value::Number(_) => leaves.push(Leaf { path: path.into(), text: value.to_string().into() }),
        Value::Array(items) => {
            for item in items {
                collect_leaves(item, path, leaves);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                collect_leaves(field, &format!("{path}{key}."), leaves);
            }
        }
    }
}
