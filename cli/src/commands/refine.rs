//! `agent refine` and `agent consolidate`.

use agentd_client::get_caller;
use agentd_client::text::{format_local_time, truncate_to_line};
use agentd_proto::v1;
use agentd_proto::v1::ask_request::Target;
use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{Env, entries, send};
use crate::{json, output};

/// Inspect, roll back or evaluate the recorded refinement events
#[derive(Args)]
#[command(after_help = "Example:\n  agent refine log")]
pub struct Refine {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the events, newest first
    #[command(after_help = "Example:\n  agent refine log --limit 5")]
    Log {
        #[arg(long, short = 'n')]
        limit: Option<u32>,
    },
    /// Show an event's evidence, its diffs, and the sessions that received it
    #[command(after_help = "Example:\n  agent refine show 9c1e")]
    Show { id: String },
    /// Undo an event, unless that would destroy a later edit
    #[command(after_help = "Example:\n  agent refine rollback 9c1e")]
    Rollback { id: String },
    /// Replay the event's case with the change and without it, and earlier events' cases too
    #[command(after_help = "Example:\n  agent refine eval 9c1e --samples 20")]
    Eval {
        id: String,
        /// The number of replies to sample with the change, and again without it
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100))]
        samples: u32,
        /// Undo the event if the verdict is `hurts`
        #[arg(long)]
        rollback_if_worse: bool,
    },
}

/// Turn a conversation into project memories, guardrails and AGENTS.md edits
#[derive(Args)]
#[command(after_help = "Example:\n  agent consolidate --dry-run")]
pub struct Consolidate {
    /// Only review the memories, without the conversation
    #[arg(value_parser = ["no-context"])]
    mode: Option<String>,
    /// The session whose conversation to use [default: this directory's latest session]
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Refine {
    pub async fn run(self, env: &Env) -> Result<()> {
        let mut learning = env.connect_client().await?.learning();
        let mut fetch_events =
            async |id, limit| anyhow::Ok(learning.events(v1::EventsRequest { id, limit }).await?.into_inner().events);
        match self.action.unwrap_or(Action::Log { limit: None }) {
            Action::Log { limit } => print_events(env, fetch_events(None, limit.unwrap_or(0)).await?),
            Action::Show { id } => print_event(env, &fetch_events(Some(id), 0).await?.pop().unwrap_or_default()),
            Action::Rollback { id } => {
                print_event(env, &learning.rollback(v1::RollbackRequest { id }).await?.into_inner())
            }
            Action::Eval { id, samples, rollback_if_worse } => {
                let id = fetch_events(Some(id), 0).await?.pop().unwrap_or_default().id;
                let prompt = format!(
                    "/refine-eval {id} --samples {samples}{}",
                    if rollback_if_worse { " --rollback-if-worse" } else { "" }
                );
                let request =
                    v1::CreateRequest { caller: Some(get_caller()?), prompt: Some(prompt), ..Default::default() };
                let (_, result) = send::wait_for_turn(env, Target::Once(request)).await?;
                send::require_completed(&result)?;
                env.print_result(
                    serialize_event(&fetch_events(Some(id), 0).await?.pop().unwrap_or_default()),
                    result.replies.join("\n"),
                )
            }
        }
    }
}

impl Consolidate {
    pub async fn run(self, env: &Env) -> Result<()> {
        let text =
            format!("/consolidate {}{}", self.mode.unwrap_or_default(), if self.dry_run { " --dry-run" } else { "" });
        let caller = Some(get_caller()?);
        let target = match self.session {
            Some(session) => Target::Send(v1::SendRequest { session, caller, text, follow_up: true }),
            None => Target::Once(v1::CreateRequest {
                caller,
                prompt: Some(text),
                reuse: Some(Default::default()),
                ..Default::default()
            }),
        };
        send::send_and_print(env, target, |replies| replies.join("\n")).await
    }
}

/// Returns the event's evaluation, or `null` if it is absent or not valid JSON.
fn parse_evaluation(event: &v1::RefineEvent) -> Value {
    event.evaluation_json.as_ref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

fn get_verdict(event: &v1::RefineEvent) -> String {
    parse_evaluation(event)["verdict"].as_str().unwrap_or("unevaluated").into()
}

fn serialize_event(event: &v1::RefineEvent) -> Value {
    let serialize_change = |change: &v1::FileChange| {
        json!({
            "path": change.path,
            "before": change.before,
            "after": change.after,
            "diff": change.diff,
            "entry": change.entry.as_ref().map(entries::serialize_entry),
        })
    };
    json!({
        "id": event.id,
        "time": json::serialize_time(event.time_ms),
        "trigger": event.trigger,
        "source": event.source,
        "session": event.session,
        "evidence": event.evidence,
        "changes": json::serialize_list(&event.changes, serialize_change),
        "rollbackOf": event.rollback_of,
        "rolledBackBy": event.rolled_back_by,
        "hasCase": event.has_case,
        "verdict": get_verdict(event),
        "evaluation": parse_evaluation(event),
        "delivered": json::serialize_list(&event.delivered, json::serialize_delivery),
    })
}

fn print_events(env: &Env, events: Vec<v1::RefineEvent>) -> Result<()> {
    if env.json {
        return Ok(output::print_json(&json::serialize_list(&events, serialize_event))?);
    }
    let format_row = |event: v1::RefineEvent| {
        let first_line = event.changes.last().and_then(|change| change.diff.lines().next()).unwrap_or_default();
        let remainder_suffix =
            if event.changes.len() > 1 { format!(", and {} more", event.changes.len() - 1) } else { String::new() };
        let state = get_verdict(&event) + if event.rolled_back_by.is_some() { ", rolled back" } else { "" };
        [
            event.id.clone(),
            output::format_relative_time(event.time_ms),
            event.source.clone(),
            truncate_to_line(&event.trigger, 30),
            state,
            truncate_to_line(first_line, 100) + &remainder_suffix,
        ]
    };
    Ok(output::print_table(
        ["ID", "WHEN", "SOURCE", "TRIGGER", "EFFECT", "CHANGES"],
        events.into_iter().map(format_row),
        "Nothing has been learned yet.",
    )?)
}

fn print_event(env: &Env, event: &v1::RefineEvent) -> Result<()> {
    let session = event.session.as_ref().map(|name| format!(", in {name}")).unwrap_or_default();
    let mut lines = vec![format!(
        "Event {}: {} ({}), {}{session}",
        event.id,
        event.trigger,
        event.source,
        format_local_time(event.time_ms)
    )];
    lines.extend(event.rolled_back_by.as_ref().map(|id| format!("Rolled back by {id}")));
    lines.push(format!(
        "Effect: {}{}",
        get_verdict(event),
        if event.has_case { "" } else { " (it has no case of its own)" }
    ));
    let result = parse_evaluation(event);
    let format_case = |case: &Value| {
        format!(
            "  case {}: {} of {n} passed with it, {} of {n} without",
            case["event"].as_str().unwrap_or_default(),
            case["with"],
            case["without"],
            n = result["samples"]
        )
    };
    lines.extend(result["cases"].as_array().into_iter().flatten().map(format_case));
    lines.extend(event.evidence.iter().map(|quote| format!("Evidence: {}", truncate_to_line(quote, 1000))));
    lines.extend(event.delivered.iter().map(format_delivery));
    lines.extend(event.changes.iter().map(|change| format!("\n{}", change.diff.trim_end())));
    env.print_result(serialize_event(event), lines.join("\n"))
}

pub fn format_delivery(delivery: &v1::Delivery) -> String {
    let v1::Delivery { id, kind, scope, version, session, seq, time_ms } = delivery;
    format!(
        "Delivered: {scope} {kind} {id}, version {version}, to {session} at entry {seq}, {}",
        format_local_time(*time_ms)
    )
}
