//! Enforces a session's permissions, and those of each prompt's sender, on tool calls.

mod sandbox_policy;
mod worktree_paths;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use agentd_harness::confine::{self, PermissionScope, Permissions, Sandbox};
use agentd_harness::{
    ApprovalRequirement, BoxError, Context, Extension, PromptOrigin, ToolCall, Verdict, Workspace, async_trait, tools,
};
use agentd_harness_state::policy::PolicyStore;
use schemars::JsonSchema;
use serde::Deserialize;

pub use sandbox_policy::ProtectedPaths;

use crate::guardrails::format_grant_key;

/// Adjusts the `workspace` permissions. Paths may begin with `~`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// Replaces the default build caches.
    pub caches: Option<Vec<String>>,
    /// Additional writable paths.
    pub writable: Vec<String>,
    /// Additional sockets that tools may connect to.
    pub sockets: Vec<String>,
    /// `false` disables the kernel sandbox, so each command requires approval.
    pub kernel: Option<bool>,
}

impl Settings {
    /// Returns whether the kernel sandbox is both enabled and supported.
    pub fn is_sandbox_available(&self) -> bool {
        self.kernel != Some(false) && confine::is_available()
    }
}

type SettingsLoader = Box<dyn Fn() -> Result<(Permissions, Settings), BoxError> + Send + Sync>;

/// The extension that enforces permissions. It authorizes each call by the tool's declared effects, and supplies the
/// sandbox in which the call runs.
pub struct Permits {
    session_id: String,
    protected_paths: Arc<ProtectedPaths>,
    policies: Arc<PolicyStore>,
    load_settings: SettingsLoader,
    default_caches: OnceLock<Vec<PathBuf>>,
}

/// The permissions in effect for one turn.
struct EffectivePermissions {
    scope: PermissionScope,
    /// Whether `scope` is the session's own scope. Only then do the user's grants for the project apply.
    is_session_scope: bool,
    settings: Settings,
}

impl Permits {
    /// `load_settings` returns the session's current permissions and settings. It is called for every tool call.
    pub fn new(
        session_id: &str,
        protected_paths: Arc<ProtectedPaths>,
        policies: Arc<PolicyStore>,
        load_settings: impl Fn() -> Result<(Permissions, Settings), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            session_id: session_id.into(),
            protected_paths,
            policies,
            load_settings: Box::new(load_settings),
            default_caches: OnceLock::new(),
        }
    }

    /// Builds the sandbox for a command that runs within `scope`. The command need not belong to a turn.
    pub fn build_sandbox(
        &self,
        workspace: &Workspace,
        scope: PermissionScope,
        settings: Settings,
        job_id: Option<String>,
    ) -> Sandbox {
        let is_sandboxed = scope.permissions != Permissions::Full && settings.is_sandbox_available();
        let effective = EffectivePermissions { scope, is_session_scope: false, settings };
        let sandbox_policy = if is_sandboxed { Some(self.build_policy(workspace, &effective)) } else { None };
        let sender = PromptOrigin::Agent { session: self.session_id.clone(), job: job_id, scope: effective.scope };
        Sandbox { policy: sandbox_policy, sender }
    }

    fn resolve_permissions(&self, cx: &Context) -> Result<EffectivePermissions, BoxError> {
        let (permissions, settings) = (self.load_settings)()?;
        let session_scope = PermissionScope::new(permissions, &cx.workspace());
        let resolve_scope = |origin: &PromptOrigin| match origin {
            PromptOrigin::Job { granted: Some(job_permissions), scope: None, .. } => {
                PermissionScope { permissions: *job_permissions, ..session_scope.clone() }
            }
            origin => origin.scope().map_or(session_scope.clone(), |sender| intersect_scopes(&session_scope, sender)),
        };
        let intersection = cx.origins().iter().map(resolve_scope).reduce(|left, right| intersect_scopes(&left, &right));
        let scope = intersection.unwrap_or(session_scope.clone());
        Ok(EffectivePermissions { is_session_scope: scope == session_scope, scope, settings })
    }

    /// Requires approval to run without the sandbox, unless the user has already granted `grant_key`.
    fn require_approval(
        &self,
        effective: &EffectivePermissions,
        reason: String,
        grant_key: String,
    ) -> Result<Verdict, BoxError> {
        if effective.is_session_scope && self.policies.has_grant(&effective.scope.project, &grant_key)? {
            return Ok(Verdict::AllowUnconfined);
        }
        Ok(Verdict::Confirm(ApprovalRequirement { reason, grant_key: Some(grant_key), bypasses_sandbox: true }))
    }

    fn authorize_write(
        &self,
        cx: &Context,
        effective: &EffectivePermissions,
        path: &Path,
    ) -> Result<Verdict, BoxError> {
        // The host keeps worktrees among its own files.
        let is_in_worktree = cx.workspace().worktree.is_some_and(|worktree| path.starts_with(worktree.root));
        if self.protected_paths.contains(path) && !is_in_worktree {
            return Ok(Verdict::Block(format!(
                "{} is one of agentd's own files, which only the user can change.",
                path.display()
            )));
        }
        let policy = self.build_policy(&cx.workspace(), effective);
        if policy.writable_paths.iter().any(|writable| path.starts_with(writable)) {
            return Ok(Verdict::Allow);
        }
        let reason =
            format!("It writes {}, which is outside the folders that this session may change.", path.display());
        self.require_approval(effective, reason, format!("write {path:?}"))
    }
}

#[async_trait]
impl Extension for Permits {
    fn name(&self) -> &str {
        "permissions"
    }

    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        let effective = self.resolve_permissions(cx)?;
        let effects = cx.get_tool_effects(&call.name);
        let path =
            call.arguments["path"].as_str().map(|path| tools::resolve_symlinks(&cx.workspace().resolve_path(path)));
        let requests_bypass = effects.execute && call.arguments["unconfined"] == true;
        let runs_unsandboxed = requests_bypass || effects.execute && !effective.settings.is_sandbox_available();
        match (effective.scope.permissions, path) {
            (Permissions::Full, _) => Ok(Verdict::Allow),
            (Permissions::ReadOnly, _) if effects.write || requests_bypass => {
                Ok(Verdict::Block("This work has read-only permissions, so it cannot change anything.".into()))
            }
            (_, Some(Ok(path))) if path == self.protected_paths.credentials_file => {
                Ok(Verdict::Block("That file holds the stored keys.".into()))
            }
            // Approving a write lifts the sandbox, so a tool that also executes programs cannot use that approval.
            (_, Some(path)) if effects.write && !effects.execute => self.authorize_write(cx, &effective, &path?),
            _ if runs_unsandboxed => {
                let cause = if requests_bypass {
                    "The model asks to run this"
                } else {
                    "This system cannot confine it, so it would run"
                };
                let reason = format!("{cause} unconfined, able to change anything that you can.");
                self.require_approval(&effective, reason, format!("{} (unconfined)", format_grant_key(call)))
            }
            _ => Ok(Verdict::Allow),
        }
    }

    fn sandbox(&self, cx: &Context) -> Result<Option<Sandbox>, BoxError> {
        let effective = self.resolve_permissions(cx)?;
        let job_id = cx.origin().job_id().map(Into::into);
        Ok(Some(self.build_sandbox(&cx.workspace(), effective.scope, effective.settings, job_id)))
    }
}

/// Returns the scope that both scopes allow. If the projects are disjoint, the result has an empty project path.
fn intersect_scopes(left: &PermissionScope, right: &PermissionScope) -> PermissionScope {
    let project = match (left.permissions, right.permissions) {
        (_, Permissions::Full) => &left.project,
        (Permissions::Full, _) => &right.project,
        _ if !left.project.is_absolute() || !right.project.is_absolute() => Path::new(""),
        _ if left.project.starts_with(&right.project) => &left.project,
        _ if right.project.starts_with(&left.project) => &right.project,
        _ => Path::new(""),
    };
    let permissions = left.permissions.min(right.permissions);
    // A scope with a worktree never gains the project's own files. Of two worktrees, the left one is the session's.
    let is_right_isolated = right.worktree.is_some() && right.permissions != Permissions::Full;
    let isolated_scope = if left.worktree.is_some() { Some(left) } else { is_right_isolated.then_some(right) };
    match isolated_scope {
        Some(scope) if scope.project == project => PermissionScope { permissions, ..scope.clone() },
        Some(_) => PermissionScope { permissions, ..PermissionScope::default() },
        None => PermissionScope { permissions, project: project.into(), worktree: None },
    }
}
