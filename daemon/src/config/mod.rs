//! Reads `settings.json`. The project's settings override the user's. [`SettingsSource`] caches the result.

mod checkpoints;
mod jsonc;
mod limits;
mod source;

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use agentd_extensions::{academy, learning, mcp, permissions};
use agentd_harness::Workspace;
use agentd_harness::confine::Permissions;
use agentd_harness::model::{Catalog, ProviderSettings, Reasoning};
use agentd_proto::Home;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

pub use limits::Limits;
pub use source::SettingsSource;

use crate::logging::LogLevel;
use crate::{ErrorKind, Result, files};

/// Keys that can run code, reach a server, store a secret, spend money or erase history. A project's values require
/// `agent trust`, because anyone can commit them to a repository.
const TRUST_REQUIRED_KEYS: &[&str] = &[
    "providers",
    "keepEnv",
    "notify",
    "budget",
    "permissions",
    "confinement",
    "approvalTimeoutSeconds",
    "mcpServers",
    "checkpoints",
    "unattendedHistoryBytes",
];
/// Removing one of these keys from a project can loosen a restriction, so the trusted value applies until the removal
/// is trusted.
const RESTRICTING_KEYS: &[&str] = &["budget", "permissions", "confinement", "unattendedHistoryBytes"];

type JsonObject = Map<String, Value>;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// Read by [`read_log_level`], since it applies before any project is known.
    #[serde(rename = "logLevel")]
    _log_level: LogLevel,
    pub model: Option<String>,
    pub reasoning: Option<Reasoning>,
    pub providers: BTreeMap<String, ProviderSettings>,
    /// Additional environment variables that a session keeps across a restart.
    pub keep_env: Vec<String>,
    pub budget: Limits,
    pub concurrent_runs: Option<NonZeroUsize>,
    pub notify: NotifySettings,
    pub permissions: Permissions,
    pub confinement: permissions::Settings,
    pub approval_timeout_seconds: Option<f64>,
    /// Only `enabled` applies from a project, since all projects share one store.
    pub checkpoints: checkpoints::CheckpointSettings,
    pub academy: academy::Settings,
    pub mcp_servers: mcp::Servers,
    pub extension_timeout_seconds: Option<f64>,
    pub auto_refine: learning::AutoRefine,
    pub auto_memory: Option<bool>,
    pub memory_budget_bytes: Option<u32>,
    pub agents_md: learning::AgentsMd,
    pub planner_model: Option<String>,
    unattended_history_bytes: Option<NonZeroU64>,
    /// A warning that lists the project's keys that are ignored until they are trusted.
    #[serde(skip)]
    pub trust_warning: Option<String>,
    /// The file that `agent models --refresh` writes.
    #[serde(skip)]
    refreshed_table_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct NotifySettings {
    /// A shell command that receives the inbox item as JSON on its standard input.
    pub command: Option<String>,
    pub desktop: Option<bool>,
}

impl Settings {
    pub fn build_learning_settings(&self) -> learning::Settings {
        learning::Settings {
            auto_refine: self.auto_refine.clone(),
            auto_memory: self.auto_memory.unwrap_or(true),
            memory_budget_bytes: self.memory_budget_bytes.unwrap_or(4096) as usize,
            agents_md: self.agents_md,
            planner_model: self.planner_model.clone(),
        }
    }

    pub fn unattended_history_bytes(&self) -> u64 {
        self.unattended_history_bytes.map_or(64 << 20, NonZeroU64::get)
    }

    pub fn build_catalog(&self) -> Catalog {
        let presets = Catalog::default().with_refreshed_table(self.refreshed_table_path.clone());
        self.providers.iter().fold(presets, |catalog, (name, provider)| catalog.with(name, provider.clone()))
    }
}

pub fn get_user_settings_path(home: &Home) -> PathBuf {
    home.config.join("settings.json")
}

/// The file that `agent models --refresh` writes.
pub fn get_refreshed_table_path(home: &Home) -> PathBuf {
    home.state.join("models.tsv")
}

/// Returns `logLevel`, or the default if the user's settings are invalid. Sessions report that error.
pub fn read_log_level(home: &Home) -> LogLevel {
    let keys = jsonc::read_object::<Settings>(&get_user_settings_path(home)).unwrap_or_default();
    keys.get("logLevel").and_then(|level| LogLevel::deserialize(level).ok()).unwrap_or_default()
}

fn read_settings(home: &Home, root: &Path) -> Result<Settings> {
    let mut merged = jsonc::read_object::<Settings>(&get_user_settings_path(home))?;
    let (unguarded, guarded) = read_project_settings(home, root)?;
    merge_objects(&mut merged, unguarded);
    // A trusted value applies until the change to it is also trusted.
    let mut trusted = files::read_json::<TrustedSettings>(&get_trust_file_path(home))?.remove(root).unwrap_or_default();
    trusted.retain(|key, _| guarded.contains_key(key) || RESTRICTING_KEYS.contains(&key.as_str()));
    let get_level = |keys: &JsonObject| keys.get("permissions").and_then(|level| Permissions::deserialize(level).ok());
    if get_level(&guarded)
        .is_some_and(|project_level| project_level < get_level(&trusted).or(get_level(&merged)).unwrap_or_default())
    {
        trusted.insert("permissions".into(), guarded["permissions"].clone());
        files::update_json(&get_trust_file_path(home), |projects: &mut TrustedSettings| {
            projects.insert(root.into(), trusted.clone())
        })?;
    }
    let is_redundant = |key: &str| {
        key == "permissions"
            && get_level(&trusted).is_none()
            && get_level(&guarded) == Some(get_level(&merged).unwrap_or_default())
    };
    let needs_trust = |key: &&str| guarded.get(*key) != trusted.get(*key) && !is_redundant(key);
    let untrusted_keys: Vec<_> = TRUST_REQUIRED_KEYS.iter().copied().filter(needs_trust).collect();
    let untrusted = if untrusted_keys.is_empty() {
        None
    } else {
        let keys = untrusted_keys.join("` and `");
        Some(format!(
            "the change to `{keys}` in {} will not apply until you review it and run `agent trust` there",
            get_project_settings_path(root).display()
        ))
    };
    merge_objects(&mut merged, trusted);
    let settings = Settings::deserialize(Value::Object(merged)).map_err(|error| {
        ErrorKind::NotReady.with_message(format_args!("the user's and project's settings clash: {error}"))
    })?;
    Ok(Settings { trust_warning: untrusted, refreshed_table_path: Some(get_refreshed_table_path(home)), ..settings })
}

/// Returns the `notify` settings. If the settings are invalid, reads only that key from the user's file, so that the
/// user can still be notified of the error.
pub fn load_notify_settings(source: &SettingsSource, workspace: &Workspace) -> Result<NotifySettings> {
    #[derive(Deserialize, JsonSchema)]
    struct NotifyOnlySettings {
        #[serde(default)]
        notify: NotifySettings,
    }
    source.load(workspace).map(|settings| settings.notify.clone()).or_else(|error| {
        let keys = jsonc::read_object::<NotifyOnlySettings>(&get_user_settings_path(source.home()))?;
        Ok(NotifyOnlySettings::deserialize(Value::Object(keys)).map_err(|_| error)?.notify)
    })
}

/// Returns the project's settings that require trust.
pub fn read_guarded_settings(home: &Home, root: &Path) -> Result<JsonObject> {
    Ok(read_project_settings(home, root)?.1)
}

/// Records `guarded` as the trusted settings of the project at `root`, in a file that the project cannot write.
pub fn trust_settings(home: &Home, root: &Path, guarded: JsonObject) -> Result<()> {
    files::update_json(&get_trust_file_path(home), |projects: &mut TrustedSettings| {
        _ = projects.insert(root.into(), guarded)
    })
}

type TrustedSettings = BTreeMap<PathBuf, JsonObject>;

fn get_trust_file_path(home: &Home) -> PathBuf {
    home.state.join("trusted.json")
}

fn get_project_settings_path(root: &Path) -> PathBuf {
    root.join(".agent/settings.json")
}

/// Returns the project's settings that need no trust, and those that require it.
fn read_project_settings(home: &Home, root: &Path) -> Result<(JsonObject, JsonObject)> {
    let file = get_project_settings_path(root);
    let keys =
        if file == get_user_settings_path(home) { JsonObject::new() } else { jsonc::read_object::<Settings>(&file)? };
    if let Some(key) = ["concurrentRuns", "logLevel"].into_iter().find(|key| keys.contains_key(*key)) {
        let file = file.display();
        let user_path = get_user_settings_path(home);
        return Err(ErrorKind::NotReady
            .with_message(format_args!("{file}: `{key}` covers all projects; move it to {}", user_path.display())));
    }
    Ok(keys.into_iter().partition(|(key, _)| !TRUST_REQUIRED_KEYS.contains(&key.as_str())))
}

fn merge_objects(base: &mut JsonObject, overrides: JsonObject) {
    for (key, value) in overrides {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) => merge_objects(inner, value),
            (_, value) => _ = base.insert(key, value),
        }
    }
}
