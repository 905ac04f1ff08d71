//! A session's permissions and sandbox. The `agentd-sandbox` crate enforces the policy.
//!
//! A program that sandboxes commands must call [`serve_if_launcher`] first in `main`.

pub(crate) mod peer;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use agentd_sandbox::{SandboxPolicy, is_available, serve_if_launcher};
pub use peer::{Peer, identify_peer};

use crate::{PromptOrigin, Workspace, WorktreePaths};

/// The permission level of a session's tools, from lowest to highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Permissions {
    /// Tools cannot modify anything.
    ReadOnly,
    /// Tools can write in the project, temporary directories and build caches.
    #[default]
    Workspace,
    /// Tools have all of the user's privileges.
    Full,
}

/// The permissions of a prompt's sender. The turn that handles the prompt cannot exceed them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PermissionScope {
    /// The sender's permission level.
    pub permissions: Permissions,
    /// The project root to which `permissions` applies.
    pub project: PathBuf,
    /// If set, this worktree of `project` is writable instead of the project's own files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worktree: Option<Box<WorktreePaths>>,
}

impl PermissionScope {
    /// Creates the scope of a session that has `permissions` in `workspace`.
    pub fn new(permissions: Permissions, workspace: &Workspace) -> Self {
        Self {
            permissions,
            project: workspace.project_root().into(),
            worktree: workspace.worktree.clone().map(Box::new),
        }
    }

    /// Whether the scope allows changing every file of the checkout at `root`.
    pub fn can_write_checkout(&self, root: &Path) -> bool {
        let writable_root = self.worktree.as_ref().map_or(&self.project, |worktree| &worktree.root);
        match self.permissions {
            Permissions::ReadOnly => false,
            Permissions::Workspace => root == writable_root,
            Permissions::Full => true,
        }
    }
}

/// The identity and the policy with which a tool call runs.
#[derive(Clone, Debug)]
pub struct Sandbox {
    /// The origin of any prompt that the call's processes send.
    pub sender: PromptOrigin,
    /// The policy to enforce. With `None`, the call is unrestricted.
    pub policy: Option<SandboxPolicy>,
}
