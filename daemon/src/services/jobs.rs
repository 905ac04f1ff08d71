//! Schedules a job for a client: selects or creates its session, and checks that it can run.

use std::sync::Arc;

use agentd_harness::{PromptOrigin, Workspace};

use super::{Caller, SessionOpener, SessionOptions};
use crate::features::job_creator::JobCreator;
use crate::features::pricing::check_price;
use crate::scheduler::{Job, JobRequest, ValidatedJobRequest};
use crate::sessions::{KeyVariable, SessionEntry, select_storable_variables};
use crate::worktrees::check_worktree_access;
use crate::{ErrorKind, Result};

/// Where a job sends its prompt.
pub enum JobDestination {
    /// The session with this name or id.
    Session(String),
    /// The caller's own session, else the latest live one in its directory, else a new one.
    Default,
    /// A new session for each run, of which this many are retained.
    SessionPerRun { retained_session_count: Option<usize>, has_worktree: bool },
}

pub struct ScheduledJob {
    pub job: Job,
    pub has_created_session: bool,
    pub warnings: Vec<String>,
    /// The variable that is the only source of the model's key, with a warning about that.
    pub unstored_key: Option<(KeyVariable, String)>,
}

pub struct JobService {
    pub creator: JobCreator,
    pub opener: SessionOpener,
}

impl JobService {
    /// `caller_workspace` is needed unless the job goes to a named session. `model` applies to a new session.
    pub async fn schedule_job(
        &self,
        request: JobRequest,
        destination: JobDestination,
        model: Option<String>,
        caller: &Caller,
        caller_workspace: Result<Workspace>,
    ) -> Result<ScheduledJob> {
        let existing_session = self.find_session(&destination, caller, &caller_workspace)?;
        let mut workspace =
            caller_workspace.or_else(|error| existing_session.as_ref().ok_or(error)?.load_workspace())?;
        let validated_request = request.validate(&workspace, &caller.origin)?;
        let is_session_per_run = matches!(destination, JobDestination::SessionPerRun { .. });
        let mut warnings = Vec::new();
        let session_entry = match &existing_session {
            Some(session_entry) => {
                self.opener.supply_keys(session_entry, caller)?;
                session_entry.clone()
            }
            None => {
                // With a session for each run, this session only checks the prompt, selects the model, and is the template.
                let options = SessionOptions {
                    model,
                    is_single_use: is_session_per_run,
                    is_for_job: true,
                    ..SessionOptions::default()
                };
                workspace = self.creator.sessions.restrict_environment(workspace, &caller.origin)?;
                let opened =
                    self.opener.create_session(options, workspace, caller, Some(&validated_request.prompt)).await?;
                warnings = opened.warnings;
                opened.lease.session_entry.clone()
            }
        };
        let workspace = session_entry.load_workspace()?;
        let job = self.create_job(validated_request, &destination, &session_entry, &workspace, &mut warnings).await;
        warnings.extend(self.find_unstored_header_warning(&session_entry, &workspace));
        if existing_session.is_none() && (is_session_per_run || job.is_err()) {
            self.creator.sessions.remove(&session_entry).await?;
        }
        let unstored_key = session_entry
            .record()
            .model
            .key_variable
            .map(|variable| (variable.clone(), variable.format_unstored_warning(&workspace)));
        Ok(ScheduledJob {
            job: job?,
            has_created_session: existing_session.is_none() && !is_session_per_run,
            warnings,
            unstored_key,
        })
    }

    async fn create_job(
        &self,
        mut validated_request: ValidatedJobRequest,
        destination: &JobDestination,
        session_entry: &Arc<SessionEntry>,
        workspace: &Workspace,
        warnings: &mut Vec<String>,
    ) -> Result<Job> {
        // A shell command makes no model request.
        if !validated_request.prompt.text.starts_with('!') {
            let limits = validated_request.spec.limits.as_deref().copied().unwrap_or_default();
            check_price(
                &self.creator.settings,
                &self.creator.models,
                &session_entry.record().model,
                workspace,
                &limits,
            )
            .map_err(|message| ErrorKind::NotReady.with_message(message))?;
        }
        match destination {
            JobDestination::SessionPerRun { retained_session_count, has_worktree } => {
                if *has_worktree {
                    check_worktree_access(&validated_request.prompt.origin, workspace.checkout_root())?;
                    self.opener.worktrees.find_base(workspace).await?;
                    validated_request.spec.has_worktree_per_run = true;
                }
                self.creator
                    .create_session_per_run_job(validated_request, session_entry, *retained_session_count, warnings)
                    .await
            }
            JobDestination::Session(_) | JobDestination::Default => {
                self.creator.create_job(validated_request, session_entry, warnings).await
            }
        }
    }

    fn find_session(
        &self,
        destination: &JobDestination,
        caller: &Caller,
        workspace: &Result<Workspace>,
    ) -> Result<Option<Arc<SessionEntry>>> {
        let sessions = &self.creator.sessions;
        match destination {
            JobDestination::SessionPerRun { .. } => Ok(None),
            JobDestination::Session(name) => sessions.find(name).map(Some),
            JobDestination::Default => {
                if let PromptOrigin::Agent { session, .. } = &caller.origin
                    && let Some(own_session) = sessions.find_by_id(&session.as_str().into())
                {
                    return Ok(Some(own_session));
                }
                let directory = &workspace.as_ref().map_err(Clone::clone)?.cwd;
                Ok(sessions.find_latest_in_directory(directory, |record| {
                    !record.stopped && !record.is_single_prompt && record.job.is_none()
                }))
            }
        }
    }

    fn find_unstored_header_warning(&self, session_entry: &SessionEntry, workspace: &Workspace) -> Option<String> {
        // Invalid settings and an unknown provider block the session, which then reports them.
        let settings = self.creator.settings.load(workspace).ok()?;
        let model_id = session_entry.record().model.current?;
        let catalog = settings.build_catalog();
        let (provider, provider_settings) = catalog.provider(model_id.split_once('/')?.0).ok()?;
        let stored = select_storable_variables(&workspace.env, &settings);
        let name = provider_settings.header_variables().find(|variable| !stored.contains_key(variable.name))?.name;
        Some(format!(
            "a header of {provider} needs {name}, which a restart loses, and the job would then wait for it; to store \
             it, add it to `keepEnv` in settings.json and create the job in a new session"
        ))
    }
}
