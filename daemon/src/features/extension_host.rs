//! Which external extensions a session may run, and what they can reach in the daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use agentd_extensions::external::{self, compute_content_hash, list_extensions};
use agentd_harness::{BoxError, Context, Prompt, PromptHandle, async_trait};
use agentd_proto::Home;

use super::questions::Questions;
use crate::config::SettingsSource;
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::{Error, Result, files};

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ExtensionHost {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub questions: Arc<Questions>,
    pub session_entry: Arc<SessionEntry>,
}

/// The fingerprint of each project's `extensions/`, as it was trusted.
type TrustedFingerprints = BTreeMap<PathBuf, String>;

#[async_trait]
impl external::Host for ExtensionHost {
    /// Extensions run outside the sandbox, so code that a model could have written requires the user's approval.
    async fn find_extensions(&self, accepts_edits: bool) -> Result<Vec<(PathBuf, Option<String>)>, BoxError> {
        let home = self.settings.home().clone();
        let root = self.project_root();
        let explicit_extensions = self.session_entry.record().extensions;
        let find_extensions = move || {
            let mut found: Vec<_> =
                list_extensions(&home.config.join("extensions")).into_iter().map(|path| (path, None)).collect();
            let refusal = if list_untrusted_extensions(&home, &root)?.is_empty() {
                None
            } else {
                Some("it is new or has changed; review it, then run `agent trust` and `/reload`".to_owned())
            };
            found.extend(
                list_extensions(&get_extensions_directory(&root)).into_iter().map(|path| (path, refusal.clone())),
            );
            found.retain(|(path, _)| explicit_extensions.iter().all(|(explicit_path, _)| explicit_path != path));
            let mut accepted = explicit_extensions;
            accepted.retain(|(path, _)| !accepts_edits || path.exists());
            for (path, accepted_fingerprint) in &mut accepted {
                let refusal = match compute_content_hash(path) {
                    Ok(current_fingerprint) if accepts_edits || current_fingerprint == *accepted_fingerprint => {
                        *accepted_fingerprint = current_fingerprint;
                        None
                    }
                    Ok(_) => Some("it has been edited since it was loaded; `/reload` accepts that".into()),
                    Err(_) if !path.exists() => Some("it has gone; restore it, or `/reload` goes on without it".into()),
                    Err(cause) => Some(cause.to_string()),
                };
                found.push((path.clone(), refusal));
            }
            Ok::<_, Error>((found, accepted))
        };
        let (found, accepted) = tokio::task::spawn_blocking(find_extensions).await??;
        if accepted != self.session_entry.record().extensions {
            self.session_entry.update(|record| record.extensions = accepted).await?;
        }
        Ok(found)
    }

    fn has_extensions(&self) -> bool {
        !self.session_entry.record().extensions.is_empty()
            || [self.settings.home().config.join("extensions"), get_extensions_directory(&self.project_root())]
                .iter()
                .any(|directory| directory.is_dir())
    }

    fn get_hook_timeout(&self) -> Duration {
        // Invalid settings block the session, which then reports them.
        let load_seconds =
            || self.settings.load(&self.session_entry.load_workspace().ok()?).ok()?.extension_timeout_seconds;
        load_seconds().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(HOOK_TIMEOUT)
    }

    fn get_model_name(&self) -> Option<String> {
        self.session_entry.record().model.current
    }

    fn can_ask(&self) -> bool {
        !self.session_entry.is_noninteractive()
    }

    async fn ask_user(&self, cx: &Context, question: String, choices: Vec<String>) -> Result<Option<String>, BoxError> {
        self.questions.ask_question(&self.session_entry, cx, question, choices).await
    }

    async fn send_prompt(&self, prompt: Prompt) -> Result<PromptHandle, BoxError> {
        Ok(self.sessions.acquire_lease(&self.session_entry).await?.session.send(prompt).await?)
    }
}

impl ExtensionHost {
    fn project_root(&self) -> PathBuf {
        let record = self.session_entry.record();
        record.project.unwrap_or(record.cwd)
    }
}

/// Returns the project's extensions, or none if their fingerprint is trusted.
pub fn list_untrusted_extensions(home: &Home, root: &Path) -> Result<Vec<PathBuf>> {
    let directory = get_extensions_directory(root);
    let found = list_extensions(&get_extensions_directory(root));
    let is_trusted = found.is_empty()
        || files::read_json::<TrustedFingerprints>(&get_trust_file_path(home))?.get(root)
            == Some(&compute_content_hash(&directory)?);
    Ok(if is_trusted { Vec::new() } else { found })
}

pub fn trust_extensions(home: &Home, root: &Path) -> Result<()> {
    let current_fingerprint = compute_content_hash(&get_extensions_directory(root))?;
    files::update_json(&get_trust_file_path(home), |fingerprints: &mut TrustedFingerprints| {
        _ = fingerprints.insert(root.into(), current_fingerprint)
    })
}

fn get_extensions_directory(root: &Path) -> PathBuf {
    root.join(".agent/extensions")
}

fn get_trust_file_path(home: &Home) -> PathBuf {
    home.state.join("trusted-extensions.json")
}
