//! Converts between the daemon's types and the protocol's messages.

use crate::scheduler::JobSpec;
use agentd_harness::{
    Answer, Approval, Command, Entry, EntryKind, Level, Outcome, Part, Prompt, PromptId, PromptOrigin, Status,
    ToolCall, TurnResult, Usage,
};
use agentd_proto::v1::{self, entry::Kind};
use jiff::Timestamp;
use serde::Serialize;
use std::collections::HashMap;

use super::Service;
use crate::Result;
use crate::config::Limits;
use crate::ids::{Account, SessionId};
use crate::scheduler::{Job, JobStatus, MAX_CONSECUTIVE_FAILURES, Run, Trigger};
use crate::sessions::{SessionEntry, SessionView};

impl Service {
    pub(super) fn encode_session(&self, session_entry: &SessionEntry) -> v1::Session {
        let SessionView { record: row, status, client_count: clients } = session_entry.to_view();
        let approval = if let Status::Waiting(request) = &status { Some(encode_approval(request)) } else { None };
        let (status, reason) = match status {
            Status::Waiting(_) => ("waiting", None),
            Status::Idle => ("idle", None),
            Status::Running => ("running", None),
            Status::Blocked(reason) => ("parked", Some(reason.to_string())),
            Status::Stopped => ("stopped", None),
        };
        v1::Session {
            next_run_at_ms: self.services.scheduler.get_next_run_time(&row.id).map(encode_timestamp),
            parent: row.parent.map(|id| self.get_session_name(&id)),
            id: row.id.into(),
            name: row.name,
            status: status.into(),
            reason,
            clients,
            messages: row.message_count,
            worktree: row.worktree.map(|worktree| worktree.root.display().to_string()),
            cwd: row.cwd.display().to_string(),
            context_window: row.model.context_window,
            model: row.model.current,
            last_activity_at_ms: encode_timestamp(row.last_activity_at),
            warnings: Vec::new(),
            inbox: 0,
            seen_at_ms: row.seen_at.map(encode_timestamp),
            approval,
        }
    }

    pub(super) fn encode_jobs<'a>(&self, jobs: &'a [Job]) -> Result<Vec<v1::Job>> {
        // Descriptions are cached, because describing a cron expression dominates the cost and many jobs share a schedule.
        let mut descriptions = HashMap::new();
        let encode_with_description = |job: &'a Job| {
            let JobSpec { trigger, zone, .. } = &*job.spec;
            self.encode_job(
                job,
                descriptions.entry((trigger, zone)).or_insert_with(|| job.spec.describe_trigger()).clone(),
            )
        };
        jobs.iter().map(encode_with_description).collect()
    }

    fn encode_job(&self, job: &Job, description: String) -> Result<v1::Job> {
        let rules = &job.spec;
        let pause_reason =
            if job.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES && job.status == JobStatus::Paused {
                Some(format!("it failed {} times in a row", job.consecutive_failure_count))
            } else {
                None
            };
        Ok(v1::Job {
            id: job.id.to_string(),
            session: self.format_optional_session_name(job.session.as_ref()),
            session_id: job.session.as_deref().unwrap_or_default().into(),
            prompt: self.services.scheduler.load_prompt(job)?,
            status: job.status.to_string(),
            next_run_at_ms: job.get_next_run_time().map(encode_timestamp),
            created_at_ms: encode_timestamp(job.created_at),
            trigger: match &rules.trigger {
                Trigger::Once => "at",
                Trigger::Cron(_) => "cron",
                Trigger::Every(_) if rules.heartbeat => "heartbeat",
                Trigger::Every(_) => "every",
                Trigger::Watch { .. } => "watch",
            }
            .into(),
            description,
            time_zone: rules.zone.clone(),
            condition: rules.condition.clone(),
            missed: if rules.skip_missed { "skip" } else { "once" }.into(),
            max_late_ms: rules.max_late.map(|late| late.as_millis() as u64),
            limits: rules.limits.as_deref().map(encode_limits),
            worktree: rules.has_worktree_per_run,
            fresh: rules.session_per_run.is_some(),
            permissions: rules.granted_permissions.map(encode_variant_name),
            made_by_model: rules.created_by.is_some(),
            failures: job.consecutive_failure_count,
            results: job.recent_statuses.into_iter().flatten().map(|status| status.to_string()).collect(),
            reason: pause_reason,
            ..Default::default()
        })
    }

    /// Encodes `job` with the fields that are too expensive to compute for a list.
    pub(super) fn encode_job_details(&self, job: &Job) -> Result<v1::Job> {
        Ok(v1::Job {
            upcoming_ms: job.spec.list_times_from(job.get_next_run_time()).take(3).map(encode_timestamp).collect(),
            spent_today: Some(encode_usage(
                self.services.spending.get_usage_today(Some(&Account::Job(job.id.clone()))),
            )),
            ..self.encode_job(job, job.spec.describe_trigger())?
        })
    }

    pub(super) fn encode_run(&self, run: Run) -> v1::Run {
        v1::Run {
            id: run.id().to_string(),
            job: run.job.into(),
            session: self.format_optional_session_name(run.session.as_ref()),
            status: run.status.to_string(),
            scheduled_at_ms: encode_timestamp(run.scheduled_at),
            started_at_ms: run.started_at.map(encode_timestamp),
            finished_at_ms: run.finished_at.map(encode_timestamp),
            error: run.error,
            usage: Some(encode_usage(run.usage)),
            count: run.merged_count + 1,
            late: run.is_late,
            changes: None,
        }
    }

    /// Returns the session's name, or `id` if the session was removed.
    pub(super) fn get_session_name(&self, id: &SessionId) -> String {
        self.services.sessions.find_by_id(id).map_or_else(|| id.to_string(), |session_entry| session_entry.name())
    }

    /// The protocol represents a missing session as an empty string.
    pub(super) fn format_optional_session_name(&self, id: Option<&SessionId>) -> String {
        id.map(|id| self.get_session_name(id)).unwrap_or_default()
    }
}

pub fn encode_entry(entry: &Entry, with_json: bool) -> v1::Entry {
    // Serializing an `Entry` cannot fail.
    let json = if with_json { serde_json::to_string(entry).unwrap_or_default() } else { String::new() };
    v1::Entry { seq: entry.seq, time_ms: encode_timestamp(entry.time), json, kind: encode_entry_kind(entry) }
}

/// Whether clients display `entry`.
pub fn is_displayed(entry: &Entry) -> bool {
    match &entry.kind {
        EntryKind::TurnEnd { outcome, .. } => *outcome != Outcome::Completed,
        EntryKind::Notice { .. }
        | EntryKind::Compaction { .. }
        | EntryKind::Pruned { .. }
        | EntryKind::Rewind { .. }
        | EntryKind::Approval(_) => true,
        _ => entry.is_message(),
    }
}

fn encode_entry_kind(entry: &Entry) -> Option<Kind> {
    Some(match &entry.kind {
        EntryKind::Queued(queued_prompt) => return encode_queued_prompt(entry.seq, queued_prompt).kind,
        EntryKind::User { text, origin, queued } | EntryKind::Command { text, origin, queued } => {
            Kind::Prompt(encode_prompt(queued.unwrap_or(entry.seq), text, origin))
        }
        EntryKind::Assistant { content, model, usage: token_usage } => Kind::Reply(v1::Reply {
            text: Part::concat_text(content),
            reasoning: content.iter().filter_map(Part::get_visible_reasoning).collect(),
            calls: Part::iter_tool_calls(content).map(encode_tool_call).collect(),
            model: model.clone(),
            usage: token_usage.map(encode_usage),
        }),
        EntryKind::ToolResult { result, details } => Kind::ToolResult(v1::ToolResult {
            call_id: result.call_id.clone(),
            name: result.name.clone(),
            text: result.text.clone(),
            is_error: result.is_error,
            details_json: if details.is_null() { String::new() } else { details.to_string() },
        }),
        EntryKind::Notice { level, text, choices } => Kind::Notice(v1::Notice {
            text: text.clone(),
            warning: *level == Level::Warning,
            progress: *level == Level::Progress,
            choices: choices
                .iter()
                .cloned()
                .map(|choice| v1::Choice { label: choice.label, command: choice.command, draft: choice.draft })
                .collect(),
        }),
        EntryKind::TurnEnd { prompts, outcome, error, usage: token_usage, .. } => Kind::TurnEnd(v1::TurnEnd {
            prompts: prompts.clone(),
            outcome: encode_variant_name(outcome),
            error: error.clone(),
            usage: Some(encode_usage(*token_usage)),
        }),
        EntryKind::Approval(request) => Kind::Approval(encode_approval(request)),
        EntryKind::Answer { id, answer } => {
            let text =
                format!("The request {id} was {}.", if *answer == Answer::Approved { "approved" } else { "denied" });
            Kind::Notice(v1::Notice { text, ..Default::default() })
        }
        EntryKind::Pruned { first, .. } => {
            let text = format!("Entries {first} to {}, of unattended turns, were pruned to save room.", entry.seq);
            Kind::Notice(v1::Notice { text, progress: true, ..Default::default() })
        }
        EntryKind::Reset { .. } => Kind::Reset(v1::Reset {}),
        EntryKind::Rewind { to, excerpt, .. } => Kind::Rewind(v1::Rewind { to_seq: *to, excerpt: excerpt.clone() }),
        EntryKind::Compaction { summary, tokens_before, .. } => {
            Kind::Compaction(v1::Compaction { summary: summary.clone(), tokens_before: *tokens_before })
        }
        EntryKind::Session { .. }
        | EntryKind::InjectedContext { .. }
        | EntryKind::Image(_)
        | EntryKind::System { .. }
        | EntryKind::Context { .. }
        | EntryKind::PinnedInstructions { .. }
        | EntryKind::AuxiliaryUsage { .. }
        | EntryKind::TurnExcluded
        | EntryKind::ApprovedCallStarted
        | EntryKind::State { .. } => {
            return None;
        }
    })
}

pub fn encode_queued_prompt(id: PromptId, queued_prompt: &Prompt) -> v1::Entry {
    let prompt = v1::Prompt {
        follow_up: queued_prompt.follow_up,
        ..encode_prompt(id, &queued_prompt.text, &queued_prompt.origin)
    };
    v1::Entry { seq: id, kind: Some(Kind::Queued(prompt)), ..Default::default() }
}

pub fn encode_prompt(id: PromptId, text: &str, origin: &PromptOrigin) -> v1::Prompt {
    let (origin, sender) = match origin {
        PromptOrigin::User => ("person", ""),
        PromptOrigin::Job { job, .. } => ("job", job.as_str()),
        PromptOrigin::Agent { session, .. } => ("agent", session.as_str()),
    };
    v1::Prompt { id, text: text.into(), origin: origin.into(), sender: sender.into(), follow_up: false }
}

pub fn encode_tool_call(call: &ToolCall) -> v1::ToolCall {
    v1::ToolCall { id: call.id.clone(), name: call.name.clone(), arguments_json: call.arguments.to_string() }
}

pub fn encode_approval(approval: &Approval) -> v1::Approval {
    v1::Approval {
        id: approval.id.clone(),
        call: Some(encode_tool_call(&approval.call)),
        reason: approval.format_reasons(),
        expires_at_ms: encode_timestamp(approval.expires_at),
    }
}

pub fn encode_command(command: Command) -> v1::Command {
    v1::Command { name: command.name, description: command.description }
}

pub fn encode_turn_result(result: TurnResult) -> v1::TurnResult {
    let TurnResult { outcome, error, replies, usage: token_usage, .. } = result;
    v1::TurnResult { outcome: encode_variant_name(outcome), error, replies, usage: Some(encode_usage(token_usage)) }
}

pub fn encode_usage(usage: Usage) -> v1::Usage {
    v1::Usage { input: usage.input, cached: usage.cached, output: usage.output, cost: usage.cost }
}

fn encode_limits(limits: &Limits) -> v1::Limits {
    let Limits { max_requests, max_minutes, max_cost, daily_tokens, daily_cost } = *limits;
    v1::Limits { max_requests, max_minutes, max_cost, daily_tokens, daily_cost }
}

pub fn decode_limits(limits: v1::Limits) -> Limits {
    let v1::Limits { max_requests, max_minutes, max_cost, daily_tokens, daily_cost } = limits;
    Limits { max_requests, max_minutes, max_cost, daily_tokens, daily_cost }
}

pub fn encode_timestamp(time: Timestamp) -> i64 {
    time.as_millisecond()
}

/// Returns the serde name of a unit variant, which is the same in the protocol and in storage.
pub fn encode_variant_name(status: impl Serialize) -> String {
    serde_json::to_value(status).ok().and_then(|name| name.as_str().map(Into::into)).unwrap_or_default()
}
