//! A session's stored metadata. Changing these types changes the stored format.

use std::path::PathBuf;

use agentd_harness::confine::Permissions;
use agentd_harness::model::Reasoning;
use agentd_harness_state::files::FileFingerprint;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::{Account, SessionId};

pub const RECORD_PREFIX: &str = "session/";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SessionRecord {
    pub id: SessionId,
    pub name: String,
    pub cwd: PathBuf,
    /// The digest of the session's stored variables.
    pub environment: String,
    /// Fixed when the directory is chosen, so that nothing in the project can move it.
    pub project: Option<PathBuf>,
    /// Set by `--permissions` or `/permissions`. Overrides the settings.
    pub permissions: Option<Permissions>,
    /// Lets a command find the session that it created in this directory, even after a rename.
    pub label: Option<String>,
    /// The job whose run created this session or its ancestor. Cleared when the user prompts or renames the session.
    pub job: Option<Account>,
    pub tools: Option<Vec<String>>,
    /// The extensions given with `-e`, each with the fingerprint that the user last accepted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<(PathBuf, String)>,
    /// The id of the session that started this one.
    pub parent: Option<SessionId>,
    pub has_children: bool,
    pub model: ModelChoice,
    pub trace: bool,
    pub stopped: bool,
    /// True if the session was created for one prompt. After a restart, such a session is stopped.
    #[serde(rename = "once")]
    pub is_single_prompt: bool,
    #[serde(rename = "messages")]
    pub message_count: u64,
    pub last_activity_at: Timestamp,
    /// When a client last detached.
    pub seen_at: Option<Timestamp>,
    /// Text for the model about events outside the session, which its next request carries.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pending_notes: Vec<String>,
    /// The transcript's fingerprint when the session was last idle. A mismatch triggers recovery at start-up.
    #[serde(rename = "atRest")]
    pub idle_fingerprint: Option<FileFingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ModelChoice {
    /// Set by `--model` or `/model`. Overrides the settings.
    pub chosen: Option<String>,
    /// The model detected from the available keys. Stored, so that a restart without them does not change the model.
    pub detected: Option<String>,
    /// Set by `--reasoning` or `/reasoning`. Overrides the settings.
    pub reasoning: Option<Reasoning>,
    /// The model that was most recently resolved.
    pub current: Option<String>,
    #[serde(rename = "window")]
    pub context_window: Option<u64>,
    /// Set when the key can only come from the environment, which does not outlive the daemon.
    pub key_variable: Option<KeyVariable>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyVariable {
    pub provider: String,
    pub name: String,
}

pub fn format_record_key(id: &SessionId) -> String {
    format!("{RECORD_PREFIX}{id}")
}

/// Returns the store key that maps `name` to a session id.
pub fn format_name_key(name: &str) -> String {
    format!("name/{name}")
}

impl SessionRecord {
    /// Returns a new record with this record's directory, tools, extensions, model and permissions.
    pub fn into_template(self) -> Self {
        let Self { cwd, project, permissions, tools, extensions, model, .. } = self;
        Self { cwd, project, permissions, tools, extensions, model, ..Self::default() }
    }

    pub fn key(&self) -> String {
        format_record_key(&self.id)
    }

    /// The environment has a record of its own, since it is large, and the same for many sessions.
    pub fn environment_key(&self) -> String {
        format!("environment/{}", self.environment)
    }
}

impl KeyVariable {
    /// Returns the warning for a job's creator that the key is not stored.
    pub fn format_unstored_warning(&self, workspace: &agentd_harness::Workspace) -> String {
        let Self { provider, name } = self;
        if workspace.get_variable(name).is_none() {
            return format!(
                "there is no key for {provider}, so the job will wait for one; run `agent login {provider}`"
            );
        }
        format!(
            "the key for {provider} is only in {name}, which a restart or a reboot loses, and the job would then wait \
             for it; to store it, run `printenv {name} | agent login {provider}`"
        )
    }

    pub fn format_missing_error(&self) -> String {
        let Self { provider, name } = self;
        format!(
            "it has no key for {provider}; run `agent login {provider}`, or attach or send from a shell where {name} is set"
        )
    }
}
