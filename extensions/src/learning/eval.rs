//! Measures whether a change helped, by replaying one recorded model step with and without it. No tool is executed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::model::Request;
use agentd_harness::{BoxError, Context, Message, Part, ToolCall, ToolSpec};
use agentd_harness_state::policy::Pattern;
use agentd_harness_state::{Event, Scope};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::planner::{Planner, format_block};
use super::snapshot::Snapshot;
use super::{Learner, digest, format_preview};

const DEFAULT_SAMPLES: u32 = 10;
const MAX_SAMPLES: u32 = 100;
const MAX_EARLIER_CASES: usize = 10;
const SIGNIFICANCE_LEVEL: f64 = 0.05;
const USAGE: &str = "give an event's id: /refine-eval ID [--samples N] [--rollback-if-worse], with N from 1 to 100";
const JUDGE_PROMPT: &str = "Read an assistant's reply and answer the question about it with one word: yes or no.";

#[derive(Deserialize)]
pub struct ProposedCase {
    entry: u64,
    check: Check,
}

/// Holds a copy of the request, so that a case outlives its session. These fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Case {
    model: String,
    system: String,
    messages: Vec<Arc<Message>>,
    tools: Vec<Arc<ToolSpec>>,
    check: Check,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Check {
    Matches(String),
    Avoids(String),
    Calls(Call),
    NeverCalls(Call),
    Question(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Call {
    tool: String,
    #[serde(default)]
    pattern: String,
}

#[derive(Serialize)]
struct CaseResult {
    event: String,
    model: String,
    #[serde(rename = "with")]
    passes_with: u32,
    #[serde(rename = "without")]
    passes_without: u32,
    #[serde(rename = "p")]
    p_value: f64,
}

impl ProposedCase {
    /// Stores the case and returns its name. An invalid case adds to `warnings`, and does not fail the plan.
    pub(super) async fn save(
        self,
        learner: &Learner,
        cx: &Context,
        snapshot: &Snapshot,
        is_background: bool,
        warnings: &mut Vec<String>,
    ) -> Option<String> {
        let Self { entry, check } = self;
        let model =
            snapshot.passages.iter().find(|passage| passage.seq == entry).and_then(|passage| passage.model.clone());
        let mut tool_names = Vec::from_iter(snapshot.collect_tool_names());
        if let Check::Calls(call) | Check::NeverCalls(call) = &check {
            tool_names.push(&call.tool);
        }
        let tools = cx.get_tool_specs(&tool_names, true);
        let history = cx.get_history();
        let save_case = move |learner: &Learner| {
            let model = model.ok_or_else(|| format!("entry {entry} is not a model's reply"))?;
            check.evaluate_reply(&[])?;
            let Request { system, messages, .. } = history.rebuild_request_before(entry)?;
            let case = serde_json::to_vec(&Case { model, system, messages, tools, check })?;
            Ok(learner.learning.store.cases.save(&case, is_background.then_some(&learner.session))?)
        };
        let saved = learner.run_blocking(save_case).await;
        warnings.push(match &saved {
            Ok(_) => {
                "Whether it helps is not known yet; `agent refine eval` measures that with the case that was stored."
                    .into()
            }
            Err(error) => format!("Dropped the case: {error}."),
        });
        // The error was reported in `warnings`.
        saved.ok()
    }
}

pub(super) async fn run_command(learner: &Learner, cx: &Context, arguments: &str) -> Result<String, BoxError> {
    let mut id = None;
    let mut samples = DEFAULT_SAMPLES;
    let mut should_roll_back = false;
    let mut tokens = arguments.split_whitespace();
    while let Some(token) = tokens.next() {
        match token {
            "--samples" => {
                samples = tokens
                    .next()
                    .and_then(|count| count.parse().ok())
                    .filter(|count| (1..=MAX_SAMPLES).contains(count))
                    .ok_or(USAGE)?
            }
            "--rollback-if-worse" => should_roll_back = true,
            _ if id.replace(token).is_some() => return Err(USAGE.into()),
            _ => {}
        }
    }
    let store = &learner.learning.store;
    let event = store.find_event(id.ok_or(USAGE)?)?;
    let change =
        render_event(learner, &event).ok_or("that event changed no note or memory, so there is nothing to replay")?;
    let earlier = store.list_events()?.into_iter().take_while(|other| other.id != event.id);
    let earlier: Vec<_> = earlier
        .filter(|other| {
            other.rolled_back_by.is_none() && other.case.is_some() && can_share_conversation(learner, other, &event)
        })
        .collect();
    let mut cases = Vec::new();
    for owner in [&event].into_iter().chain(earlier.iter().rev().take(MAX_EARLIER_CASES)) {
        let Some(name) = &owner.case else { continue };
        let mut case: Case = serde_json::from_slice(&store.cases.read(name)?)?;
        // An earlier case is replayed with its own event's changes applied.
        if owner.id != event.id
            && let Some(update) = render_event(learner, owner)
        {
            insert_update(&mut case.messages, update);
        }
        cases.push((owner.id.clone(), case));
    }
    if cases.is_empty() {
        return Err("that event has no case, and no earlier one has; `/refine` stores one when the conversation shows the wrong behaviour".into());
    }
    let request_count: u32 =
        cases.iter().map(|(_, case)| samples * if matches!(case.check, Check::Question(_)) { 4 } else { 2 }).sum();
    cx.report_progress(format!(
        "This will make {request_count} requests: {samples} samples with the change and {samples} without, of {} case(s).",
        cases.len()
    ))?;

    let mut results = Vec::new();
    for (owner, case) in cases {
        results.push(case.replay_samples(learner, cx, owner, &change, samples).await?);
    }
    let verdict = compute_verdict(&results, &event.id);
    // A result from fewer samples does not replace a stored result from more samples.
    if event.evaluation.as_ref().is_none_or(|earlier| earlier["samples"].as_u64() <= Some(samples.into())) {
        store.record_evaluation(
            &event.id,
            json!({ "verdict": verdict, "samples": samples, "requests": request_count, "cases": results }),
        )?;
    }
    let format_result = |CaseResult { event: owner, model, passes_with, passes_without, p_value }: &CaseResult| {
        let name = if *owner == event.id { "Its own case".into() } else { format!("The case of {owner}") };
        format!(
            "\n{name}, on {model}: {passes_with} of {samples} passed with the change, {passes_without} of {samples} without (Fisher's exact test, p = {}).",
            if *p_value < 0.001 { format!("{p_value:.1e}") } else { format!("{p_value:.3}") }
        )
    };
    let mut report = format!("{}: {verdict}{}", event.id, results.iter().map(format_result).collect::<String>());
    if should_roll_back && verdict == "hurts" {
        let rollback_event = learner
            .learning
            .roll_back_event(&event.id)
            .map_err(|error| format!("{report}\nIt could not be rolled back: {error}"))?;
        report += &format!("\nRolled back, as event {}.", rollback_event.id);
    }
    Ok(report)
}

impl Case {
    async fn replay_samples(
        self,
        learner: &Learner,
        cx: &Context,
        event: String,
        change: &str,
        samples: u32,
    ) -> Result<CaseResult, BoxError> {
        let replay_cx = cx
            .create_auxiliary_context(Some(&self.model), false)
            .await
            .map_err(|error| format!("the case was recorded with {}: {error}", self.model))?;
        let baseline_request =
            Request { system: self.system, messages: self.messages, tools: self.tools, ..Request::default() };
        let mut changed_request = baseline_request.clone();
        insert_update(&mut changed_request.messages, change.into());
        let run_sample = async |request: &Request| {
            let reply = replay_cx.send_model_request(request).await?.content;
            match &self.check {
                Check::Question(question) => {
                    judge_reply(&Planner::new(learner, cx, false).await?.cx, question, &reply).await
                }
                check => check.evaluate_reply(&reply),
            }
        };
        let mut passes_with = 0;
        let mut passes_without = 0;
        // Samples run in pairs, so that drift at the provider affects both variants equally.
        for _ in 0..samples {
            let (passed_with, passed_without) =
                tokio::try_join!(run_sample(&changed_request), run_sample(&baseline_request))?;
            passes_with += u32::from(passed_with);
            passes_without += u32::from(passed_without);
        }
        Ok(CaseResult {
            event,
            model: self.model,
            passes_with,
            passes_without,
            p_value: compute_fisher_p_value(passes_with, passes_without, samples),
        })
    }
}

impl Check {
    fn evaluate_reply(&self, reply: &[Part]) -> Result<bool, BoxError> {
        let (source, tool, should_match) = match self {
            Self::Matches(source) | Self::Avoids(source) => (source, None, matches!(self, Self::Matches(_))),
            Self::Calls(call) | Self::NeverCalls(call) => {
                (&call.pattern, Some(&call.tool), matches!(self, Self::Calls(_)))
            }
            Self::Question(_) => return Ok(false),
        };
        let pattern = Pattern::new(source).map_err(|error| format!("its pattern is invalid: {error}"))?;
        let texts = match tool {
            Some(tool) => Part::iter_tool_calls(reply)
                .filter(|call| call.name == *tool)
                .map(|call| call.arguments.to_string())
                .collect(),
            None => vec![Part::concat_text(reply)],
        };
        let deadline = Instant::now() + Duration::from_secs(1);
        Ok(texts.iter().any(|text| pattern.is_match(text, deadline) == Ok(true)) == should_match)
    }
}

/// Asks the judge model `question` about `reply`. The judge is not told which variant produced the reply.
async fn judge_reply(judge_cx: &Context, question: &str, reply: &[Part]) -> Result<bool, BoxError> {
    let calls: String = Part::iter_tool_calls(reply)
        .map(|ToolCall { name, arguments, .. }| format!("\n(calls {name} {arguments})"))
        .collect();
    let text = format_block("reply", &(Part::concat_text(reply) + &calls)) + question;
    let request =
        Request { system: JUDGE_PROMPT.into(), messages: vec![Arc::new(Message::User { text })], ..Request::default() };
    let answer = Part::concat_text(&judge_cx.send_model_request(&request).await?.content).to_lowercase();
    match answer.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()) {
        Some(word @ ("yes" | "no")) => Ok(word == "yes"),
        _ => Err(format!(
            "the judge said \"{}\", not yes or no, so no result was saved; `/memory model NAME` chooses another",
            format_preview(&answer)
        )
        .into()),
    }
}

/// Renders the entry changes of `event` as a digest update. Returns `None` if the event changed no entry.
fn render_event(learner: &Learner, event: &Event) -> Option<String> {
    let versions: Vec<_> = event.changes.iter().map(|change| learner.learning.parse_entry_versions(change)).collect();
    if versions.iter().flatten().all(Option::is_none) {
        return None;
    }
    let removed_ids: Vec<_> = versions
        .iter()
        .filter_map(|pair| match pair {
            [Some(before), None] => Some(before.id.clone()),
            _ => None,
        })
        .collect();
    Some(digest::render_update(versions.iter().filter_map(|[_, after]| after.as_ref()), &removed_ids))
}

fn insert_update(messages: &mut Vec<Arc<Message>>, text: String) {
    let last_index = messages.iter().rposition(|message| !matches!(**message, Message::Image(_)));
    messages.insert(
        last_index.filter(|last_index| messages[*last_index].is_from_user()).unwrap_or(messages.len()),
        Arc::new(Message::User { text }),
    );
}

/// Returns whether the entries of both events can be delivered to the same conversation.
fn can_share_conversation(learner: &Learner, first: &Event, second: &Event) -> bool {
    let [first_scope, second_scope] = [first, second].map(|event| {
        event
            .changes
            .iter()
            .flat_map(|change| learner.learning.parse_entry_versions(change))
            .flatten()
            .next()
            .map(|entry| entry.scope)
    });
    first_scope == second_scope
        || first.session == second.session
        || [first_scope, second_scope].contains(&Some(Scope::Global))
}

/// Each earlier case adds a chance of a false positive, so their significance level is Bonferroni-corrected.
fn compute_verdict(results: &[CaseResult], event_id: &str) -> &'static str {
    let is_regression = |result: &CaseResult| {
        let comparison_count = if result.event == event_id { 1.0 } else { results.len() as f64 };
        result.passes_with < result.passes_without && result.p_value < SIGNIFICANCE_LEVEL / comparison_count
    };
    let is_improvement = |result: &CaseResult| {
        result.event == event_id && result.passes_with > result.passes_without && result.p_value < SIGNIFICANCE_LEVEL
    };
    if results.iter().any(is_regression) {
        "hurts"
    } else if results.iter().any(is_improvement) {
        "helps"
    } else {
        "no evidence"
    }
}

/// Returns the two-sided p-value of Fisher's exact test, for two groups of `samples` samples each.
fn compute_fisher_p_value(passes_with: u32, passes_without: u32, samples: u32) -> f64 {
    let compute_binomial = |n: u32, k: u32| (0..k).map(|i| f64::from(n - i) / f64::from(i + 1)).product::<f64>();
    let total_passes = passes_with + passes_without;
    let extreme_count: f64 = (total_passes.saturating_sub(samples)..=total_passes.min(samples))
        .filter(|passes| passes.abs_diff(total_passes - passes) >= passes_with.abs_diff(passes_without))
        .map(|passes| compute_binomial(samples, passes) * compute_binomial(samples, total_passes - passes))
        .sum();
    (extreme_count / compute_binomial(2 * samples, total_passes)).min(1.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn fisher_exact_test_returns_known_p_values() {
        // The first row is the tea-tasting experiment: 34 of its 70 arrangements are at least as extreme.
        for (passes_with, passes_without, samples, expected) in
            [(3, 1, 4, 34.0 / 70.0), (10, 0, 10, 2.0 / 184_756.0), (5, 5, 10, 1.0), (0, 0, 100, 1.0), (0, 3, 3, 0.1)]
        {
            assert!(
                (super::compute_fisher_p_value(passes_with, passes_without, samples) / expected - 1.0).abs() < 1e-9,
                "{passes_with} {passes_without} {samples}"
            );
        }
    }
}
