//! Creates jobs for a session, and collects the warnings that their creator should see.

use std::sync::Arc;

use agentd_harness::confine::Permissions;
use agentd_harness::{Status, Workspace};

use crate::Result;
use crate::config::SettingsSource;
use crate::models::Models;
use crate::scheduler::{Job, JobTarget, Scheduler, ValidatedJobRequest};
use crate::sessions::{SessionEntry, SessionRegistry, SessionView, select_storable_variables};

const DEFAULT_RETAINED_SESSIONS: usize = 10;

#[derive(Clone)]
pub struct JobCreator {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub models: Arc<Models>,
}

impl JobCreator {
    /// Creates a job that prompts the session of `session_entry`, and resumes that session if it is stopped.
    pub async fn create_job(
        &self,
        draft: ValidatedJobRequest,
        session_entry: &Arc<SessionEntry>,
        warnings: &mut Vec<String>,
    ) -> Result<Job> {
        if self.sessions.resume(session_entry).await? {
            warnings.push(format!("{} was stopped, and is live again", session_entry.name()));
        }
        self.sessions.acquire_lease(session_entry).await?.session.validate_prompt(&draft.prompt)?;
        let SessionView { record, status, .. } = session_entry.to_view();
        if record.is_single_prompt {
            session_entry.update(|record| record.is_single_prompt = false).await?;
        }
        if let Status::Blocked(reason) = status {
            warnings.push(format!("the job will wait while its session is parked: {reason}"));
        }
        let workspace = session_entry.load_workspace()?;
        warnings.extend(self.list_warnings(&draft, session_entry, &workspace));
        self.add_job(draft, JobTarget::Session(session_entry.id.clone()), &workspace).await
    }

    /// Creates a job whose runs each get a new session, configured like `template`.
    pub async fn create_session_per_run_job(
        &self,
        draft: ValidatedJobRequest,
        template: &SessionEntry,
        retained_session_count: Option<usize>,
        warnings: &mut Vec<String>,
    ) -> Result<Job> {
        let workspace = template.load_workspace()?;
        warnings.extend(self.list_warnings(&draft, template, &workspace));
        let target = JobTarget::SessionPerRun {
            template: Box::new(template.record().into_template()),
            retained_session_count: retained_session_count.unwrap_or(DEFAULT_RETAINED_SESSIONS).max(1),
            environment: workspace.env.clone(),
            stored_environment: select_storable_variables(&workspace.env, &*self.settings.load(&workspace)?),
        };
        self.add_job(draft, target, &workspace).await
    }

    async fn add_job(&self, mut draft: ValidatedJobRequest, target: JobTarget, workspace: &Workspace) -> Result<Job> {
        draft.prompt.text = self.models.try_get_secrets(workspace)?.redact(&draft.prompt.text);
        self.scheduler.add_job(draft, target).await
    }

    fn list_warnings(
        &self,
        draft: &ValidatedJobRequest,
        session_entry: &SessionEntry,
        workspace: &Workspace,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        // Invalid settings block the session, which then reports them.
        if let Ok(settings) = self.settings.load(workspace)
            && draft.spec.granted_permissions.unwrap_or(session_entry.resolve_permissions(&settings))
                != Permissions::Full
            && !settings.confinement.is_sandbox_available()
        {
            let warning = "this system cannot confine commands, so each one will wait for your approval; \
                           `--permissions full` lets this job run them unasked";
            warnings.push(warning.into());
        }
        warnings.extend(self.models.accounts.get_job_warning(&session_entry.record().model));
        warnings
    }
}
