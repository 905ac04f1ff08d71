//! The slash commands that change a session's record.

use std::sync::Arc;

use agentd_harness::confine::Permissions;
use agentd_harness::{BoxError, Command, Context, Extension, Flow, Workspace, async_trait};
use parking_lot::Mutex;

use crate::ErrorKind;
use crate::config::SettingsSource;
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::worktrees::{WorktreeLease, Worktrees};

pub fn parse_permissions(name: &str) -> crate::Result<Permissions> {
    let build_error = |_| {
        ErrorKind::Invalid.with_message(format_args!(
            "invalid value `{name}`: the permissions are one of read-only, workspace and full"
        ))
    };
    serde_json::from_value(name.to_lowercase().into()).map_err(build_error)
}

pub struct SessionCommands {
    settings: SettingsSource,
    registry: Arc<SessionRegistry>,
    worktrees: Arc<Worktrees>,
    session_entry: Arc<SessionEntry>,
    /// The lease of the worktree that `/cd` last entered.
    worktree_lease: Mutex<Option<WorktreeLease>>,
}

impl SessionCommands {
    pub fn new(
        settings: SettingsSource,
        registry: Arc<SessionRegistry>,
        worktrees: Arc<Worktrees>,
        session_entry: Arc<SessionEntry>,
    ) -> Self {
        Self { settings, registry, worktrees, session_entry, worktree_lease: Mutex::default() }
    }

    async fn rename(&self, name: &str) -> Result<String, BoxError> {
        if !name.is_empty() {
            self.registry.rename(&self.session_entry, name).await?;
        }
        Ok(format!("This session is named {}.", self.session_entry.name()))
    }

    async fn set_permissions(&self, cx: &Context, name: &str) -> Result<String, BoxError> {
        if !name.is_empty() {
            let chosen = if name == "default" { None } else { Some(parse_permissions(name)?) };
            self.session_entry.update(|record| record.permissions = chosen).await?;
        }
        let permissions = self.session_entry.resolve_permissions(&*self.settings.load(&cx.workspace())?);
        Ok(format!("The permissions are {}.", serde_json::json!(permissions).as_str().unwrap_or_default()))
    }

    async fn change_directory(&self, cx: &Context, path: &str) -> Result<String, BoxError> {
        if path.is_empty() {
            return Ok(format!("The directory is {}.", cx.workspace().cwd.display()));
        }
        let requested_path = cx.workspace().resolve_path(path);
        let cwd = requested_path.canonicalize().ok().filter(|cwd| cwd.is_dir() && cwd.to_str().is_some());
        let cwd =
            cwd.ok_or_else(|| format!("{} is not a directory; give the full path of one", requested_path.display()))?;
        let worktree_lease = self.worktrees.acquire_lease(&cwd).await?;
        let destination = self.worktrees.resolve_workspace(Workspace::new(&cwd))?;
        self.session_entry
            .update(|record| {
                record.cwd = cwd.clone();
                record.project = Some(destination.project_root().into());
                record.worktree = destination.worktree;
            })
            .await?;
        *self.worktree_lease.lock() = worktree_lease;
        let workspace = self.session_entry.load_workspace()?;
        if let Some(session) = self.session_entry.session() {
            session.set_workspace(workspace);
        }
        cx.reload_instructions()?;
        Ok(format!("The directory is now {}.", cwd.display()))
    }
}

#[async_trait]
impl Extension for SessionCommands {
    fn name(&self) -> &str {
        "session"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("name", "Show this session's name, or give it a new one").immediate().user_only(),
            Command::new("cd", "Show this session's directory, or move it to another").immediate().user_only(),
            Command::new("permissions", "Show or set what tools may change (read-only; workspace; full; default)")
                .immediate()
                .user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        cx.reply_to_user(match name {
            "name" => self.rename(arguments).await?,
            "permissions" => self.set_permissions(cx, arguments).await?,
            _ => self.change_directory(cx, arguments).await?,
        })?;
        Ok(Flow::Done)
    }
}
