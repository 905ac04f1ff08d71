//! Validates and applies requests to create or change a job, including the restrictions on requests from agents.

use std::sync::Arc;

use agentd_harness::confine::Permissions;
use agentd_harness::{Environment, Prompt, PromptOrigin, Workspace};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::records::SessionPerRun;
use super::state::SchedulerState;
use super::watch::WatchPattern;
use super::{Cron, Job, JobSpec, Scheduler, Trigger, time_parser};
use crate::config::Limits;
use crate::ids::{RunId, SessionId};
use crate::sessions::SessionRecord;
use crate::{Error, ErrorKind, Result};

const MIN_PERIOD: SignedDuration = SignedDuration::from_secs(1);
const MIN_AGENT_PERIOD: SignedDuration = SignedDuration::from_mins(5);
const MAX_LIVE_AGENT_JOBS: usize = 10;
const MAX_AGENT_JOBS_PER_HOUR: usize = 30;

/// An unvalidated job request, with the text values that the sender wrote.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "kebab-case", default, deny_unknown_fields)]
pub struct JobRequest {
    pub at: Option<String>,
    pub cron: Option<String>,
    pub every: Option<String>,
    pub watch: Option<String>,
    pub to: Option<String>,
    pub tz: Option<String>,
    #[serde(rename = "if")]
    pub condition: Option<String>,
    pub missed: Option<String>,
    pub max_late: Option<String>,
    #[serde(skip)]
    pub limits: Limits,
    pub permissions: Option<Permissions>,
    #[serde(skip)]
    pub heartbeat: bool,
    #[serde(skip)]
    pub prompt: String,
}

/// A job request that has passed validation.
pub struct ValidatedJobRequest {
    pub spec: JobSpec,
    pub due: Option<Timestamp>,
    pub prompt: Prompt,
}

/// The session that receives a job's runs.
pub enum JobTarget {
    Session(SessionId),
    SessionPerRun {
        template: Box<SessionRecord>,
        retained_session_count: usize,
        environment: Arc<Environment>,
        /// The part of `environment` that may be written to disk.
        stored_environment: Environment,
    },
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobAction {
    Pause,
    Resume,
    Cancel,
    Run,
}

fn build_invalid_error(message: impl std::fmt::Display) -> Error {
    ErrorKind::Invalid.with_message(message)
}

impl JobRequest {
    /// Validates the request. `workspace` is the sender's; it supplies the default time zone and the base directory of
    /// a glob.
    pub fn validate(self, workspace: &Workspace, sender: &PromptOrigin) -> Result<ValidatedJobRequest> {
        let zone = time_parser::resolve_time_zone(self.tz.as_deref(), workspace)?;
        let now = agentd_harness::time::now();
        let (trigger, due) = match (self.at, self.cron, self.every, self.watch) {
            (Some(at), None, None, None) => {
                (Trigger::Once, Some(time_parser::parse_future_time(&at, &now.to_zoned_datetime(zone.clone()))?))
            }
            (None, Some(expression), None, None) => {
                zone.iana_name().ok_or_else(|| {
                    build_invalid_error("your time zone has no name to store; give one, as in `--tz Europe/Berlin`")
                })?;
                let first_due = Cron::parse(&expression, zone.clone())?.list_upcoming_times(now, 1)?[0];
                (Trigger::Cron(expression), Some(first_due))
            }
            (None, None, Some(every), None) => {
                let period = time_parser::parse_duration(&every)?;
                if period < MIN_PERIOD {
                    return Err(build_invalid_error("the shortest period is 1s"));
                }
                (
                    Trigger::Every(period),
                    Some(now.checked_add(period).map_err(|_| build_invalid_error("that period is too long"))?),
                )
            }
            (None, None, None, Some(glob)) if !glob.trim().is_empty() => {
                let glob =
                    if glob.starts_with("~/") { workspace.resolve_path(&glob).display().to_string() } else { glob };
                WatchPattern::new(&workspace.cwd, &glob)?;
                (Trigger::Watch { directory: workspace.cwd.clone(), glob }, None)
            }
            _ => return Err(build_invalid_error("say when, with exactly one of `at`, `cron`, `every` and `watch`")),
        };
        let spec = JobSpec {
            trigger,
            zone: zone.iana_name().map(Into::into),
            skip_missed: match self.missed.as_deref() {
                None | Some("once") => false,
                Some("skip") => true,
                Some(value) => {
                    return Err(build_invalid_error(format_args!(
                        "invalid value `{value}` for `--missed`: expected `once` or `skip`"
                    )));
                }
            },
            max_late: self.max_late.as_deref().map(time_parser::parse_duration).transpose()?,
            condition: self.condition.filter(|line| !line.trim().is_empty()),
            limits: Some(self.limits.validate()?).filter(|limits| *limits != Limits::default()).map(Box::new),
            heartbeat: self.heartbeat,
            session_per_run: None,
            has_worktree_per_run: false,
            created_by: sender.scope().map(|_| match sender {
                PromptOrigin::Agent { session, .. } => session.clone(),
                other => other.job_id().unwrap_or_default().into(),
            }),
            permission_scope: sender.scope().cloned().map(Box::new),
            granted_permissions: self.permissions,
            keyed_data: None,
        };
        if *sender != PromptOrigin::User
            && let Some(reason) = check_agent_job_restrictions(&spec, due, sender)
        {
            return Err(ErrorKind::Denied.with_message(format_args!("{reason}; the user can, with `agent schedule`")));
        }
        Ok(ValidatedJobRequest { spec, due, prompt: Prompt { origin: sender.clone(), ..Prompt::person(self.prompt) } })
    }
}

/// Returns the reason that an agent may not create this job, or `None` if it may.
fn check_agent_job_restrictions(spec: &JobSpec, due: Option<Timestamp>, sender: &PromptOrigin) -> Option<&'static str> {
    let times: Vec<_> = spec.list_times_from(due).take(300).collect();
    Some(match spec.trigger {
        _ if spec.limits.is_some() => "a model cannot set a job's budget",
        _ if spec.granted_permissions.is_some() => "a model cannot set a job's permissions",
        Trigger::Once => return None,
        _ if sender.job_id().is_some() => "an unattended run cannot make a recurring job",
        Trigger::Watch { .. } => "a model cannot make a job that watches files",
        _ if times.windows(2).any(|pair| pair[1].duration_since(pair[0]) < MIN_AGENT_PERIOD) => {
            "a model cannot make a job that runs more often than every 5 minutes"
        }
        _ => return None,
    })
}

fn check_quota(state: &SchedulerState, creator: &str, now: Timestamp) -> Result<()> {
    let list_agent_jobs = || state.list_jobs("").filter(|job| job.spec.created_by.is_some());
    let live_count =
        list_agent_jobs().filter(|job| job.is_live() && job.spec.created_by.as_deref() == Some(creator)).count();
    let recent_count = list_agent_jobs().filter(|job| now.duration_since(job.created_at).as_hours() < 1).count();
    if live_count >= MAX_LIVE_AGENT_JOBS || recent_count >= MAX_AGENT_JOBS_PER_HOUR {
        return Err(ErrorKind::Denied.with_message(format_args!(
            "models may have {MAX_LIVE_AGENT_JOBS} jobs waiting for each session, and make {MAX_AGENT_JOBS_PER_HOUR} an hour; \
             cancel one, or ask the user"
        )));
    }
    Ok(())
}

impl Scheduler {
    /// Applies `action` to the job whose id starts with `prefix`. Returns the job and, for [`JobAction::Run`], the new
    /// run's id.
    pub async fn apply_job_action(
        self: &Arc<Self>,
        action: JobAction,
        prefix: &str,
        sender: &PromptOrigin,
    ) -> Result<(Job, Option<RunId>)> {
        let job = self.find_job(prefix)?;
        let now = agentd_harness::time::now();
        let is_attended = sender.job_id().is_none();
        let is_agent_job = job.spec.created_by.is_some();
        let is_allowed = match action {
            _ if *sender == PromptOrigin::User => true,
            JobAction::Pause | JobAction::Cancel => is_attended || is_agent_job,
            JobAction::Resume | JobAction::Run => is_attended && is_agent_job,
        };
        if !is_allowed {
            return Err(ErrorKind::Denied.with_message("only a person can do that to this job, with `agent schedule`"));
        }
        let needs_session = action == JobAction::Run || action == JobAction::Resume && job.is_live();
        if needs_session && let Some(session_entry) = job.session.as_ref().and_then(|id| self.sessions.find_by_id(id)) {
            self.sessions.resume(&session_entry).await?;
        }
        if action == JobAction::Resume && job.is_live() {
            self.start_watcher(&job).await?;
        }
        let run = self.commit_change(|state, batch| match action {
            JobAction::Pause => state.pause_job(&job.id, now, batch).map(|_| None),
            JobAction::Resume => state.resume_job(&job.id, now, batch).map(|_| None),
            JobAction::Cancel => state.cancel_job(&job.id, now, batch).map(|_| None),
            JobAction::Run => state.trigger_run(&job.id, Default::default(), now, batch).map(|run| Some(run.id())),
        });
        let run = run.await?;
        Ok((self.find_job(&job.id)?, run))
    }

    /// Returns once the job is on disk. The caller has redacted the secrets in its prompt.
    pub async fn add_job(self: &Arc<Self>, request: ValidatedJobRequest, target: JobTarget) -> Result<Job> {
        let ValidatedJobRequest { mut spec, due, prompt } = request;
        let now = Timestamp::now();
        let (session_id, environments) = match target {
            JobTarget::Session(id) => (Some(id), None),
            JobTarget::SessionPerRun { template, retained_session_count, environment, stored_environment } => {
                spec.session_per_run = Some(Box::new(SessionPerRun { template: *template, retained_session_count }));
                (None, Some((environment, stored_environment)))
            }
        };
        let (job, stored) = self.apply_change(|state, batch| {
            if let Some(creator) = &spec.created_by {
                check_quota(state, creator, now)?;
            }
            let is_chained = prompt
                .origin
                .job_id()
                .and_then(|id| state.get_job(&id.into()))
                .is_some_and(|job| job.spec.created_by.is_some());
            if is_chained && due.is_some_and(|due| due.duration_since(now) < MIN_AGENT_PERIOD - MIN_PERIOD) {
                return Err(ErrorKind::Denied
                    .with_message("a run that a model scheduled can schedule the next no sooner than in 5 minutes"));
            }
            let job = state.add_job(session_id, spec, due, now, batch);
            batch.put(job.format_prompt_key(), &prompt.text);
            if let Some((environment, stored_environment)) = environments {
                batch.put(job.format_environment_key(), &stored_environment);
                self.environments.lock().insert(job.id.clone(), environment);
            }
            Ok(job)
        });
        let job = job?;
        self.replan_signal.notify_one();
        // If creation returns an error, the job must not run, so it is cancelled.
        let store_result = super::wait_until_stored(stored).await;
        let watch_result = self.start_watcher(&job).await;
        if let Err(error) = store_result.and(watch_result) {
            if let Err(error) = self.commit_change(|state, batch| state.cancel_job(&job.id, now, batch)).await {
                tracing::error!(job_id = %job.id, %error, "cannot cancel a job whose creation failed");
            }
            return Err(error);
        }
        tracing::debug!(job_id = %job.id, "job created");
        Ok(job)
    }
}
