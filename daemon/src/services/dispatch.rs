//! Dispatches a claimed run: checks the budget and the condition, builds the prompt, and sends it to the session.

use std::sync::Arc;
use std::time::Duration;

use agentd_extensions::guardrails;
use agentd_extensions::permissions::{Permits, ProtectedPaths};
use agentd_harness::confine::{PermissionScope, Permissions, Sandbox};
use agentd_harness::tools::Shell;
use agentd_harness::{Extension, Prompt, PromptOrigin, ToolCall, Workspace, async_trait, truncate_middle};
use agentd_harness_state::policy::{Action, PolicyStore};
use agentd_proto::{JOB_VARIABLE, SESSION_VARIABLE};
use jiff::Timestamp;

use super::SessionRemover;
use crate::config::SettingsSource;
use crate::features::budget::Budgets;
use crate::ids::Account;
use crate::models::Models;
use crate::scheduler::{
    DispatchResult, Job, MAX_CHANGED_FILES, PromptDispatcher, Run, RunOutcome, RunStatus, Scheduler,
};
use crate::sessions::{Lease, NewSession, SessionEntry, SessionRecord, SessionRegistry};
use crate::worktrees::Worktrees;
use crate::{ErrorKind, Result};

const CONDITION_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RunDispatcher {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub models: Arc<Models>,
    pub budgets: Budgets,
    pub remover: Arc<SessionRemover>,
    pub worktrees: Arc<Worktrees>,
    pub condition_sandboxes: ConditionSandboxes,
}

/// Builds the sandbox of a job's `--if` command.
pub struct ConditionSandboxes {
    pub policies: Arc<PolicyStore>,
    pub own_files: Arc<ProtectedPaths>,
}

#[async_trait]
impl PromptDispatcher for RunDispatcher {
    async fn dispatch_run(&self, job: &Job, run: &Run) -> Result<DispatchResult> {
        let workspace = match self.scheduler.load_template_workspace(job)? {
            Some(workspace) => workspace,
            None => self.get_session(run)?.load_workspace()?,
        };
        if let Err(error) = self.budgets.check_run(job, &workspace) {
            return Ok(DispatchResult::Skipped(RunOutcome::from_budget_error(&error)));
        }
        // The `--if` command needs the directory before any session is loaded.
        let _worktree_lease = self.worktrees.acquire_lease(&workspace.cwd).await?;
        let mut condition_output = String::new();
        if let Some(command) = &job.spec.condition {
            let Some(output) = self.run_condition(job, run, command, &workspace).await? else {
                let reason = "its `--if` command exited with 1";
                return Ok(DispatchResult::Skipped(RunOutcome::new(RunStatus::Skipped, reason, Timestamp::now())));
            };
            condition_output = format!("Output of `{command}`:\n{output}");
        }
        let prompt = self.build_prompt(job, run, &workspace, condition_output)?;
        self.lease_session(job, run, workspace).await?.session.send(prompt).await?;
        // The run has been delivered, so a failure here must not fail it.
        if let Err(error) = self.remover.prune_run_sessions(job).await {
            tracing::warn!(%error, "cannot remove the job's old sessions");
        }
        Ok(DispatchResult::Sent)
    }
}

impl RunDispatcher {
    fn get_session(&self, run: &Run) -> Result<Arc<SessionEntry>> {
        let session_entry = run.session.as_ref().and_then(|id| self.sessions.find_by_id(id));
        session_entry.ok_or_else(|| ErrorKind::NotFound.with_message("its session was removed"))
    }

    fn build_prompt(&self, job: &Job, run: &Run, workspace: &Workspace, condition_output: String) -> Result<Prompt> {
        let origin = PromptOrigin::Job {
            job: job.id.to_string(),
            run: run.id().to_string(),
            granted: job.spec.granted_permissions,
            scope: job.spec.permission_scope.as_deref().cloned(),
        };
        let mut prompt = Prompt { text: self.scheduler.load_prompt(job)?, origin, follow_up: true };
        // A command would take added text as its arguments, and `!` would execute it.
        if prompt.parse_command().is_none() {
            let heartbeat_instructions = if job.spec.heartbeat { include_str!("heartbeat.md") } else { "" };
            let additions =
                [format_changed_files(run, workspace), condition_output, heartbeat_instructions.trim_end().into()];
            prompt.text.extend(additions.iter().filter(|text| !text.is_empty()).map(|text| format!("\n\n{text}")));
        }
        Ok(prompt)
    }

    /// Creates the run's session if its job has one for each run.
    async fn lease_session(&self, job: &Job, run: &Run, workspace: Workspace) -> Result<Lease> {
        let existing_session = self.get_session(run);
        let (Err(_), Some(session_per_run)) = (&existing_session, &job.spec.session_per_run) else {
            return self.sessions.acquire_lease(&existing_session?).await;
        };
        let settings = self.settings.load(&workspace)?;
        let id = self.sessions.generate_unused_id();
        // The run records the id first, so that recovery knows which transcript to search.
        self.scheduler.update_run(&run.id(), |run| run.session = Some(id.clone())).await?;
        let label = Some(format!("job-{}", run.id()));
        let row = SessionRecord { label, job: Some(Account::Job(job.id.clone())), ..session_per_run.template.clone() };
        let env = Arc::unwrap_or_clone(workspace.env);
        let request =
            NewSession { id: Some(id), record: row, env, settings: &settings, first_prompt: None, history: None };
        if job.spec.has_worktree_per_run {
            self.worktrees.create_unattended_session(request, Some(run.id())).await
        } else {
            self.sessions.create(request).await
        }
    }

    /// Returns the command's output if it exits with 0, and `None` if it exits with 1.
    async fn run_condition(
        &self,
        job: &Job,
        run: &Run,
        command: &str,
        workspace: &Workspace,
    ) -> Result<Option<String>> {
        let sandbox = self.condition_sandboxes.build_sandbox(job, workspace, &self.settings)?;
        self.scheduler.update_run(&run.id(), |run| run.has_condition_started = true).await?;
        let secrets = self.models.try_get_secrets(workspace)?;
        let shell = Shell::new(self.settings.home().state.join("conditions"))
            .variable(JOB_VARIABLE, &job.id)
            .variable(SESSION_VARIABLE, get_process_owner(job));
        self.scheduler.set_job_writing(&job.id, true);
        let output = shell.run_command_line(command, workspace, &secrets, Some(sandbox), CONDITION_TIMEOUT, None).await;
        shell.stop().await;
        self.scheduler.set_job_writing(&job.id, false);
        let build_error = |cause: &str| {
            ErrorKind::NotReady.with_message(format_args!("its `--if` command failed: {}", truncate_middle(cause, 600)))
        };
        let output = output.map_err(|error| build_error(&format!("{error}, in {}", workspace.cwd.display())))?;
        let text = secrets.redact(output.text.trim_end());
        let exit_code = output.details["exitCode"].as_i64();
        tracing::info!(exit_code, "the `--if` command finished");
        match exit_code {
            Some(0) => Ok(Some(text)),
            Some(1) => Ok(None),
            _ => Err(build_error(&text)),
        }
    }
}

impl ConditionSandboxes {
    /// The user's own command is unrestricted. A model's command is checked like a `bash` call that cannot be approved.
    fn build_sandbox(&self, job: &Job, workspace: &Workspace, settings: &SettingsSource) -> Result<Sandbox> {
        let confinement = settings.load(workspace)?.confinement.clone();
        let full_access = PermissionScope::new(Permissions::Full, workspace);
        let scope = job.spec.permission_scope.as_deref().cloned().unwrap_or(full_access);
        if job.spec.permission_scope.is_some() {
            let arguments = serde_json::json!({ "command": job.spec.condition });
            let call = ToolCall { id: String::new(), name: "bash".into(), arguments };
            let matches = guardrails::find_policy_matches(&*self.policies.get_policy_set(&scope.project)?, &call);
            if let Some(strictest) = matches.first().filter(|strictest| strictest.action > Action::Observe) {
                return Err(ErrorKind::Denied.with_message(format_args!(
                    "the policy `{}` refuses its `--if` command. {}",
                    strictest.policy, strictest.reason
                )));
            }
            if scope.permissions != Permissions::Full && !confinement.is_sandbox_available() {
                return Err(ErrorKind::Denied
                    .with_message("a model made its `--if` command, and this system cannot confine that"));
            }
        }
        let permits = Permits::new(get_process_owner(job), self.own_files.clone(), self.policies.clone(), || {
            Ok(Default::default())
        });
        Ok(permits.build_sandbox(workspace, scope, confinement, Some(job.id.to_string())))
    }
}

/// Returns the id that the processes of a job's `--if` command are tagged with.
fn get_process_owner(job: &Job) -> &str {
    job.session.as_deref().unwrap_or(&job.id)
}

/// A name with a control character is quoted, so that it cannot appear as several lines.
fn format_changed_files(run: &Run, workspace: &Workspace) -> String {
    let names = run.files.iter().map(|path| path.strip_prefix(&workspace.cwd).unwrap_or(path).to_string_lossy());
    let format_line =
        |name: &str| if name.contains(char::is_control) { format!("\n{name:?}") } else { format!("\n{name}") };
    let lines: String = names.map(|name| format_line(&name)).collect();
    match run.files.len() {
        0 => lines,
        MAX_CHANGED_FILES.. => format!("Changed files (the first {MAX_CHANGED_FILES}):{lines}"),
        _ => format!("Changed files:{lines}"),
    }
}
