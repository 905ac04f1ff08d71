//! The stored records of jobs and runs. Changing their fields changes the stored format.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use agentd_harness::confine::{PermissionScope, Permissions};
use agentd_harness::{BudgetLimit, TurnEndReason, TurnError, Usage};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Trigger;
use crate::config::Limits;
use crate::events::EndedTurn;
use crate::ids::{JobId, RunId, SessionId};
use crate::sessions::SessionRecord;

pub const JOB_PREFIX: &str = "job/";
/// Open runs have their own key prefix, so that startup does not read ended runs.
pub const OPEN_RUN_PREFIX: &str = "open-run/";
pub const ENDED_RUN_PREFIX: &str = "run/";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub id: JobId,
    /// The target session's id, which a rename or a reused name does not affect. `None` if each run creates a session.
    #[serde(with = "crate::ids::optional_session_id")]
    pub session: Option<SessionId>,
    pub status: JobStatus,
    /// The next due time that has not been claimed.
    pub due: Option<Timestamp>,
    pub created_at: Timestamp,
    /// The number of runs recorded so far.
    #[serde(rename = "runs")]
    pub run_count: u64,
    /// The due time of the latest run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_due: Option<Timestamp>,
    #[serde(rename = "rules", default)]
    pub spec: Arc<JobSpec>,
    #[serde(rename = "failures", default, skip_serializing_if = "is_default")]
    pub consecutive_failure_count: u32,
    /// The statuses of the last three ended runs, newest first.
    #[serde(rename = "results", default, skip_serializing_if = "is_default")]
    pub recent_statuses: [Option<RunStatus>; 3],
}

/// The immutable definition of a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct JobSpec {
    pub trigger: Trigger,
    /// The time zone's IANA name, if it has one.
    pub zone: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_missed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_late: Option<SignedDuration>,
    /// The `--if` shell command, which decides whether the prompt is sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Box<Limits>>,
    #[serde(rename = "fresh", skip_serializing_if = "Option::is_none")]
    pub session_per_run: Option<Box<SessionPerRun>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub heartbeat: bool,
    /// Whether the session of each run gets its own worktree.
    #[serde(rename = "worktree", skip_serializing_if = "std::ops::Not::not")]
    pub has_worktree_per_run: bool,
    /// The session whose agent created the job. `None` if the user created it.
    #[serde(rename = "madeBy", skip_serializing_if = "Option::is_none")]
    pub created_by: Option<String>,
    /// The permission scope of the agent that created the job.
    #[serde(rename = "bounds", skip_serializing_if = "Option::is_none")]
    pub permission_scope: Option<Box<PermissionScope>>,
    /// The permissions that the user granted to the job.
    #[serde(rename = "granted", skip_serializing_if = "Option::is_none")]
    pub granted_permissions: Option<Permissions>,
    /// For a keyed job: the key that its feature finds it by, and that feature's data.
    #[serde(rename = "standing", skip_serializing_if = "Option::is_none")]
    pub keyed_data: Option<Box<(String, serde_json::Value)>>,
}

/// The configuration of a job that creates a session for each run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionPerRun {
    pub template: SessionRecord,
    #[serde(rename = "keep")]
    pub retained_session_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum JobStatus {
    Active,
    Paused,
    Done,
    Cancelled,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Run {
    pub job: JobId,
    /// The 1-based sequence number among the job's runs.
    pub number: u64,
    /// `None` until a session has been created for the run, if its job creates a session per run.
    #[serde(with = "crate::ids::optional_session_id")]
    pub session: Option<SessionId>,
    pub status: RunStatus,
    pub scheduled_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub error: Option<String>,
    pub usage: Usage,
    /// The number of additional due times that were merged into this run.
    #[serde(rename = "merged")]
    pub merged_count: u64,
    /// The latest merged due time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged_at: Option<Timestamp>,
    /// Whether the run makes up for a missed due time.
    #[serde(rename = "late")]
    pub is_late: bool,
    /// Whether the run's `--if` command has started.
    #[serde(rename = "checked", skip_serializing_if = "std::ops::Not::not")]
    pub has_condition_started: bool,
    /// The changed files that triggered the run. Cleared when the run ends.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum RunStatus {
    #[default]
    Queued,
    Running,
    Completed,
    Failed,
    Skipped,
    Missed,
    Interrupted,
}

/// How a run ended.
pub struct RunOutcome {
    pub status: RunStatus,
    pub error: Option<String>,
    pub usage: Usage,
    pub ended_at: Timestamp,
    pub is_over_daily_budget: bool,
}

/// A run whose outcome has been decided.
pub struct EndedRun {
    pub run: Run,
    /// Whether this failure made the scheduler pause the job.
    pub has_paused_job: bool,
    pub is_over_daily_budget: bool,
}

impl Job {
    pub fn format_key(&self) -> String {
        format!("{JOB_PREFIX}{}", self.id)
    }

    /// The prompt is a separate record, because it may be long, is immutable, and is not needed in memory.
    pub fn format_prompt_key(&self) -> String {
        format!("prompt/{}", self.id)
    }

    /// Returns the key of the stored environment variables for the sessions that the job creates.
    pub fn format_environment_key(&self) -> String {
        format!("job-environment/{}", self.id)
    }

    pub fn is_live(&self) -> bool {
        matches!(self.status, JobStatus::Active | JobStatus::Paused)
    }

    pub fn get_next_run_time(&self) -> Option<Timestamp> {
        if self.status == JobStatus::Active { self.due } else { None }
    }
}

impl Run {
    pub fn id(&self) -> RunId {
        RunId { job: self.job.clone(), number: self.number }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn format_run_key(prefix: &str, job: &JobId, number: u64) -> String {
    format!("{prefix}{job}/{number:012}")
}

impl RunOutcome {
    pub fn new(status: RunStatus, reason: impl ToString, at: Timestamp) -> Self {
        Self {
            status,
            error: Some(reason.to_string()),
            usage: Usage::default(),
            ended_at: at,
            is_over_daily_budget: false,
        }
    }

    /// Returns the outcome of a run that the daily budget prevents from starting.
    pub fn from_budget_error(error: &TurnError) -> Self {
        Self { is_over_daily_budget: true, ..Self::new(RunStatus::Skipped, error, Timestamp::now()) }
    }

    /// An exhausted daily budget is not a failure of the job, so its run counts as skipped.
    pub fn from_turn(end: EndedTurn<'_>) -> Self {
        let is_over_daily_budget = end.reason == TurnEndReason::BudgetExceeded { limit: BudgetLimit::Daily };
        let status = match end.reason {
            _ if is_over_daily_budget => RunStatus::Skipped,
            TurnEndReason::Completed => RunStatus::Completed,
            TurnEndReason::Interrupted { .. } => RunStatus::Interrupted,
            TurnEndReason::Withdrawn => RunStatus::Skipped,
            TurnEndReason::BudgetExceeded { .. } | TurnEndReason::RateLimited { .. } | TurnEndReason::Failed => {
                RunStatus::Failed
            }
        };
        Self { status, error: end.error.map(Into::into), usage: end.usage, ended_at: end.time, is_over_daily_budget }
    }
}
