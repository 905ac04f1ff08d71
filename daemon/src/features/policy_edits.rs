//! Applies an edit of a policy file immediately, and reports the result to attached clients. Every tool call also
//! checks the files, so enforcement does not depend on a timely event.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use agentd_extensions::guardrails::Guardrails;
use agentd_harness::{BoxError, Context, Extension, async_trait};
use agentd_harness_state::policy::{Layer, PolicySet, PolicyStore};
use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::ids::SessionId;
use crate::sessions::SessionEntry;

/// Lets a save finish, and avoids creating a watch for a short-lived session.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);
const WATCHED_NAMES: [&str; 3] = ["harness.json", "harness.local.json", ".agent"];

type SessionsByDirectory = HashMap<PathBuf, HashSet<SessionId>>;

/// One watcher for all sessions.
#[derive(Default)]
pub struct PolicyWatcher {
    watched: Mutex<Option<(RecommendedWatcher, SessionsByDirectory)>>,
    changed: watch::Sender<()>,
}

pub struct PolicyEdits {
    reloader: PolicyReloader,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// Reloads one session's policies whenever their files change.
#[derive(Clone)]
struct PolicyReloader {
    config_directory: PathBuf,
    policies: Arc<PolicyStore>,
    watcher: Arc<PolicyWatcher>,
    session_entry: Arc<SessionEntry>,
}

impl PolicyWatcher {
    /// Sets the directories that are watched for `session`. A repeated call detects a directory that was created or
    /// replaced.
    fn set_directories(&self, session: &SessionId, directories: &[&Path]) -> notify::Result<()> {
        let mut watched = self.watched.lock();
        let (watcher, sessions_by_directory) = match &mut *watched {
            Some(watched) => watched,
            None if directories.is_empty() => return Ok(()),
            None => watched.insert((self.create_watcher()?, HashMap::new())),
        };
        sessions_by_directory.retain(|directory, sessions| {
            let is_unused = !directories.contains(&&**directory) && sessions.remove(session) && sessions.is_empty();
            if is_unused {
                // Fails if the directory was deleted, which has already removed the watch.
                let _ = watcher.unwatch(directory);
            }
            !is_unused
        });
        for directory in directories.iter().filter(|directory| directory.is_dir()) {
            watcher.watch(directory, RecursiveMode::NonRecursive)?;
            sessions_by_directory.entry(directory.into()).or_default().insert(session.clone());
        }
        Ok(())
    }

    fn create_watcher(&self) -> notify::Result<RecommendedWatcher> {
        let changed = self.changed.clone();
        let on_event = move |event: notify::Result<notify::Event>| {
            let is_relevant = |path: &PathBuf| WATCHED_NAMES.iter().any(|name| path.ends_with(name));
            changed.send_if_modified(|()| {
                event.is_ok_and(|event| event.need_rescan() || event.paths.iter().any(is_relevant))
            });
        };
        // A log in the project's root is written far more often than it is closed. Only Linux reports closing.
        let save_kind =
            if cfg!(target_os = "linux") { EventKindMask::ACCESS_CLOSE } else { EventKindMask::MODIFY_DATA };
        let kinds = save_kind | EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME;
        RecommendedWatcher::new(on_event, Config::default().with_event_kinds(kinds))
    }
}

impl PolicyEdits {
    pub fn new(
        config_directory: PathBuf,
        policies: Arc<PolicyStore>,
        watcher: Arc<PolicyWatcher>,
        session_entry: Arc<SessionEntry>,
    ) -> Self {
        Self { reloader: PolicyReloader { config_directory, policies, watcher, session_entry }, task: Mutex::default() }
    }
}

#[async_trait]
impl Extension for PolicyEdits {
    fn name(&self) -> &str {
        "policy-edits"
    }

    async fn start(&self, cx: &Context) -> Result<(), BoxError> {
        let watch_future = watch_policies(self.reloader.clone(), cx.clone());
        let task = tokio::spawn(async {
            if let Err(error) = watch_future.await {
                tracing::warn!(%error, "cannot watch the policy files");
            }
        });
        *self.task.lock() = Some(AbortOnDropHandle::new(task));
        Ok(())
    }

    async fn stop(&self) {
        let task = self.task.lock().take();
        if let Some(task) = task {
            task.abort();
            // The expected result is a cancellation error.
            let _ = task.await;
        }
        if let Err(error) = self.reloader.watcher.set_directories(&self.reloader.session_entry.id, &[]) {
            tracing::warn!(%error, "cannot stop watching the policy files");
        }
    }
}

async fn watch_policies(reloader: PolicyReloader, cx: Context) -> Result<(), BoxError> {
    let PolicyReloader { config_directory, policies, watcher, session_entry } = reloader;
    let mut changed = watcher.changed.subscribe();
    let mut previous_rules = None::<Arc<PolicySet>>;
    loop {
        tokio::time::sleep(DEBOUNCE_DELAY).await;
        changed.mark_unchanged();
        let policies = policies.clone();
        let root = cx.workspace().project_root().to_owned();
        let policy_directory = policies.get_file_path(&root, Layer::Project).with_file_name("");
        watcher.set_directories(&session_entry.id, &[&config_directory, &root, &policy_directory])?;
        let rules = tokio::task::spawn_blocking(move || policies.get_policy_set(&root)).await??;
        // If no client is attached, the next turn reports problems to its sender.
        if session_entry.to_view().client_count > 0 {
            if previous_rules.is_some_and(|previous_rules| previous_rules.policies != rules.policies) {
                cx.report_progress(format!("The policies have changed, and {} are in force.", rules.policies.len()))?;
            }
            Guardrails::report_problems(&cx, &rules)?;
        }
        previous_rules = Some(rules);
        changed.changed().await?;
    }
}
