//! Creates, forks and resumes sessions for a caller.

use std::sync::Arc;

use agentd_extensions::external::compute_content_hash;
use agentd_harness::confine::Permissions;
use agentd_harness::transcript::History;
use agentd_harness::{EntryKind, Environment, Level, Prompt, PromptOrigin, Workspace};

use super::SessionRemover;
use super::concurrent_writers::find_concurrent_writer_warning;
use crate::config::SettingsSource;
use crate::features::children::SessionTerminator;
use crate::features::model_commands::parse_reasoning_level;
use crate::features::session_commands::parse_permissions;
use crate::ids::Account;
use crate::models::Models;
use crate::scheduler::{Job, JobStatus, Scheduler};
use crate::sessions::{Lease, ModelChoice, NewSession, SessionEntry, SessionRecord, SessionRegistry};
use crate::worktrees::{Worktrees, check_worktree_access};
use crate::{ErrorKind, Result};

/// The sender of a request.
pub struct Caller {
    pub origin: PromptOrigin,
    /// The variables of the caller's process, if the request has them.
    pub environment: Option<Environment>,
}

/// The options of a new session, as the user typed them.
#[derive(Default)]
pub struct SessionOptions {
    pub name: Option<String>,
    pub model: Option<String>,
    pub reasoning: Option<String>,
    pub permissions: Option<String>,
    pub tools: Option<Vec<String>>,
    pub extension_paths: Vec<String>,
    pub is_traced: bool,
    /// Whether the directory's latest session with `label` is opened instead, if there is one.
    pub can_reuse: bool,
    pub label: Option<String>,
    /// Whether the session exists for one prompt.
    pub is_single_use: bool,
    /// Whether the session gets a new git worktree.
    pub has_worktree: bool,
    /// Whether the session is created for a job, and so does no work yet.
    pub is_for_job: bool,
}

/// A session that is ready for a prompt.
pub struct OpenedSession {
    pub lease: Lease,
    /// The jobs that stay paused, if the session was resumed.
    pub paused_jobs: Vec<Job>,
    pub warnings: Vec<String>,
    /// Whether the session was neither new nor stopped.
    pub was_live: bool,
}

#[derive(Clone)]
pub struct SessionOpener {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub models: Arc<Models>,
    pub remover: Arc<SessionRemover>,
    pub worktrees: Arc<Worktrees>,
}

impl SessionOpener {
    /// Resumes and loads a session. The caller's keys may unblock it.
    pub async fn open_session(&self, session_entry: &Arc<SessionEntry>, caller: &Caller) -> Result<OpenedSession> {
        self.supply_keys(session_entry, caller)?;
        let was_stopped = self.sessions.resume(session_entry).await?;
        let mut paused_jobs =
            if was_stopped { self.scheduler.list_session_jobs(&session_entry.id) } else { Vec::new() };
        paused_jobs.retain(|job| job.status == JobStatus::Paused);
        let lease = self.sessions.acquire_lease(session_entry).await?;
        lease.session.recheck_queue().await?;
        Ok(OpenedSession { lease, paused_jobs, warnings: Vec::new(), was_live: !was_stopped })
    }

    /// Creates a session in `workspace`, unless `options` allow an existing one. `first_prompt` is checked, not sent.
    pub async fn create_session(
        &self,
        options: SessionOptions,
        workspace: Workspace,
        caller: &Caller,
        first_prompt: Option<&Prompt>,
    ) -> Result<OpenedSession> {
        let permissions = options.permissions.as_deref().map(parse_permissions).transpose()?;
        if let PromptOrigin::Agent { scope, .. } = &caller.origin
            && (options.is_traced || !options.extension_paths.is_empty() || permissions > Some(scope.permissions))
        {
            return Err(ErrorKind::Denied.with_message(
                "only a person can trace a session, or give one an extension or more permissions than the sender has",
            ));
        }
        let workspace = self.worktrees.resolve_workspace(workspace)?;
        let has_worktree = options.has_worktree;
        if has_worktree {
            check_worktree_access(&caller.origin, workspace.checkout_root())?;
        }
        if options.can_reuse
            && !has_worktree
            && let Some(session_entry) = self
                .sessions
                .find_latest_in_directory(&workspace.cwd, |row| options.label.is_none() || row.label == options.label)
        {
            return self.reuse_session(&session_entry, options, caller).await;
        }
        if options.name.as_deref() == Some("") {
            return Err(ErrorKind::Invalid.with_message("the name is empty; give one, or leave it out"));
        }
        let settings = self.settings.load(&workspace)?;
        let reasoning = options.reasoning.as_deref().map(parse_reasoning_level).transpose()?.flatten();
        let mut model = ModelChoice { chosen: options.model.clone(), reasoning, ..ModelChoice::default() };
        self.models.resolve_endpoint(&mut model, &settings, &workspace)?;
        let starts_working_now = options.label.is_none() && !options.is_for_job;
        let row = SessionRecord { model, ..build_record(options, permissions, &workspace, &caller.origin)? };
        if let Some(account) = &row.job {
            self.remover.prune_stopped_sessions(self.sessions.list_command_sessions(account)).await;
        }
        let env = Arc::unwrap_or_clone(workspace.env);
        let request = NewSession { id: None, record: row, env, settings: &settings, first_prompt, history: None };
        let (lease, mut warnings) = if has_worktree {
            self.worktrees.create_session(request, None).await?
        } else {
            (self.sessions.create(request).await?, Vec::new())
        };
        if starts_working_now {
            warnings.extend(find_concurrent_writer_warning(
                &self.sessions,
                &lease.session_entry,
                &settings,
                &caller.origin,
            ));
        }
        // Extensions can warn as they start, before the caller has subscribed.
        let history = lease.session.attach().history;
        let startup_warnings = history.iter_oldest_first().flatten().filter_map(|entry| match entry.kind {
            EntryKind::Notice { level: Level::Warning, text, .. } => Some(text),
            _ => None,
        });
        warnings.extend(settings.trust_warning.clone().into_iter().chain(startup_warnings));
        Ok(OpenedSession { lease, paused_jobs: Vec::new(), warnings, was_live: false })
    }

    /// Applies `options` to an existing session, as the equivalent slash commands.
    async fn reuse_session(
        &self,
        session_entry: &Arc<SessionEntry>,
        options: SessionOptions,
        caller: &Caller,
    ) -> Result<OpenedSession> {
        let opened = self.open_session(session_entry, caller).await?;
        let trace = if options.is_traced { Some("on".into()) } else { None };
        let commands = [
            ("model", options.model),
            ("reasoning", options.reasoning),
            ("trace", trace),
            ("permissions", options.permissions),
        ];
        for (command, value) in commands {
            let Some(value) = value else { continue };
            let prompt = Prompt { origin: caller.origin.clone(), ..Prompt::person(format!("/{command} {value}")) };
            if let Some(error) = opened.lease.session.send(prompt).await?.finished().await?.error {
                return Err(ErrorKind::Invalid.with_message(error));
            }
        }
        Ok(opened)
    }

    /// Creates a session with `source`'s configuration, and its transcript through entry `last_seq`.
    pub async fn fork_session(
        &self,
        source: &SessionEntry,
        name: String,
        last_seq: Option<u64>,
        caller: &Caller,
    ) -> Result<Arc<SessionEntry>> {
        let mut history = History::open(&source.transcript_path())?;
        if let Some(seq) = last_seq {
            let source_name = source.name();
            let max_seq = history.read_last_seq()?;
            if !(1..=max_seq).contains(&seq) {
                return Err(ErrorKind::Invalid.with_message(format_args!(
                    "{source_name} has entries 1 to {max_seq}; `agent log {source_name}` numbers them"
                )));
            }
            history = tokio::task::spawn_blocking(move || history.slice_through(seq)).await??;
            if history.read_last_seq()? != seq {
                return Err(ErrorKind::Invalid.with_message(format_args!(
                    "entry {seq} has been pruned; `agent log {source_name}` shows those that remain"
                )));
            }
        }
        let workspace = source.load_workspace()?;
        let settings = self.settings.load(&workspace)?;
        let row = SessionRecord { name, ..source.record().into_template() };
        let env = Arc::unwrap_or_clone(workspace.env);
        let new_session =
            NewSession { id: None, record: row, env, settings: &settings, first_prompt: None, history: Some(history) };
        let lease = self.sessions.create(new_session).await?;
        self.open_session(&lease.session_entry, caller).await?;
        Ok(lease.session_entry.clone())
    }

    /// Gives the session the provider keys that the user's shell has and the session lacks.
    pub fn supply_keys(&self, session_entry: &SessionEntry, caller: &Caller) -> Result<()> {
        let (PromptOrigin::User, Some(environment)) = (&caller.origin, &caller.environment) else { return Ok(()) };
        // Invalid settings block the session, which then reports them.
        let Ok(settings) = self.settings.load(&session_entry.load_workspace()?) else { return Ok(()) };
        self.sessions.supply_keys(session_entry, environment, &settings)
    }

    /// Wakes the sessions that were blocked for the credentials of `provider`, which are now stored.
    pub async fn resume_sessions_after_login(&self, provider: &str) -> Result<()> {
        for session_entry in self.sessions.list_all() {
            session_entry
                .choose_model(|choice| Ok(choice.key_variable.take_if(|variable| variable.provider == provider)))?;
        }
        self.sessions.recheck_sessions(|_| true).await;
        Ok(())
    }

    /// Stops a single-use session after its turn, unless the turn scheduled a job that needs it.
    pub async fn close_single_use_session(&self, session_entry: &Arc<SessionEntry>) -> Result<()> {
        if !self.scheduler.has_pending_work(&session_entry.id) {
            self.remover.stop_session_tree(session_entry).await?;
        }
        Ok(())
    }
}

fn build_record(
    options: SessionOptions,
    permissions: Option<Permissions>,
    workspace: &Workspace,
    origin: &PromptOrigin,
) -> Result<SessionRecord> {
    let accept_extension = |path: &String| {
        let accepted =
            workspace.resolve_path(path).canonicalize().and_then(|path| Ok((compute_content_hash(&path)?, path)));
        accepted
            .map(|(fingerprint, path)| (path, fingerprint))
            .map_err(|cause| ErrorKind::Invalid.with_message(format_args!("cannot load the extension {path}: {cause}")))
    };
    Ok(SessionRecord {
        extensions: options.extension_paths.iter().map(accept_extension).collect::<Result<_>>()?,
        name: options.name.unwrap_or_default(),
        project: Some(workspace.project_root().into()),
        worktree: workspace.worktree.clone(),
        permissions,
        cwd: workspace.cwd.clone(),
        tools: options.tools,
        job: if options.label.is_none() { Account::from_origin(origin) } else { None },
        label: options.label,
        is_single_prompt: options.is_single_use,
        trace: options.is_traced,
        ..SessionRecord::default()
    })
}
