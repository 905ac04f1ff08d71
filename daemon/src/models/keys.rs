//! Keys that do not come from the environment: stored ones, and those that a command prints.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use agentd_harness::model::ApiKey;
use agentd_harness::{Workspace, truncate_middle};
use agentd_proto::{Home, SignInProvider};
use parking_lot::Mutex;

use super::credential_file::{Credential, Credentials};
use crate::{ErrorKind, Result, files};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// Key commands often print tokens that expire, but are too slow to run for every request.
const COMMAND_CACHE_TTL: Duration = Duration::from_mins(5);
const MAX_RECENT_SECRETS: usize = 256;

pub struct Keys {
    file: PathBuf,
    /// The keys that commands printed, by command line and workspace.
    command_cache: Mutex<HashMap<(String, Workspace), (ApiKey, Instant)>>,
    /// Secrets that the file does not hold but that may still be valid: printed keys and replaced tokens.
    recent_secrets: Mutex<VecDeque<ApiKey>>,
    /// The file's secrets at its last successful read, which stay masked while it is unreadable.
    last_read: Mutex<Vec<ApiKey>>,
}

impl Keys {
    pub fn new(home: &Home) -> Self {
        let file = home.state.join("credentials.json");
        Self { file, command_cache: Mutex::default(), recent_secrets: Mutex::default(), last_read: Mutex::default() }
    }

    pub fn file(&self) -> &std::path::Path {
        &self.file
    }

    pub(super) fn read_credentials(&self) -> Result<Credentials> {
        let mut last_read = self.last_read.lock();
        let credentials: Credentials = files::read_json(&self.file)?;
        *last_read = credentials.values().flat_map(Credential::list_secrets).collect();
        Ok(credentials)
    }

    /// Returns once the change is on disk.
    pub(super) fn update_credentials<R>(&self, change: impl FnOnce(&mut Credentials) -> R) -> Result<R> {
        files::update_json(&self.file, change)
    }

    /// Returns each provider's key, or its access token, which may have expired.
    pub fn read_stored_keys(&self) -> Result<BTreeMap<String, ApiKey>> {
        let credentials = self.read_credentials()?.into_iter();
        Ok(credentials.filter_map(|(name, credential)| Some((name, credential.get_key()?))).collect())
    }

    /// Returns every known secret. This method cannot fail, so a fallible caller calls [`Self::read_stored_keys`] first.
    pub fn list_secrets(&self) -> Vec<ApiKey> {
        // If the read fails, `last_read` retains the previous secrets.
        let _ = self.read_credentials();
        let mut secrets = self.last_read.lock().clone();
        secrets.extend(self.recent_secrets.lock().iter().cloned());
        secrets
    }

    pub fn store_key(&self, provider: &str, key: &str) -> Result<()> {
        // Its preset has a price of zero, so no money limit would count what an API key spends there.
        if provider == SignInProvider::ChatGpt.name() {
            return Err(ErrorKind::Invalid.with_message(
                "chatgpt takes no API key; run `agent login chatgpt` to sign in, or `agent login openai` to store a key",
            ));
        }
        let key = key.trim_start_matches('\u{feff}').trim();
        if !(1..=4096).contains(&key.len()) || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                ErrorKind::Invalid.with_message("that is not a key: give one line of visible ASCII, with no spaces")
            );
        }
        self.update_credentials(|credentials| _ = credentials.insert(provider.into(), Credential::Key(key.into())))
    }

    /// Removes the API key of `provider`, or all keys, and returns the affected providers. Accounts are unchanged.
    pub(super) fn remove_keys(&self, provider: Option<&str>) -> Result<Vec<String>> {
        let is_selected = |name: &String, credential: &mut Credential| {
            matches!(credential, Credential::Key(_))
                && provider.is_none_or(|provider| provider.eq_ignore_ascii_case(name))
        };
        self.update_credentials(|credentials| credentials.extract_if(.., is_selected).map(|(name, _)| name).collect())
    }

    /// Returns the key that `command_line` prints. A cached key is not used if it is `rejected_key`.
    pub async fn get_command_key(
        &self,
        command_line: &str,
        workspace: &Workspace,
        rejected_key: Option<&ApiKey>,
    ) -> Result<ApiKey> {
        let cache_key = (command_line.to_owned(), workspace.clone());
        if let Some((key, printed_at)) = self.command_cache.lock().get(&cache_key)
            && printed_at.elapsed() < COMMAND_CACHE_TTL
            && Some(key) != rejected_key
        {
            return Ok(key.clone());
        }
        let mut command = tokio::process::Command::new("/bin/sh");
        command.args(["-c", command_line]).current_dir(&workspace.cwd).env_clear().envs(&*workspace.env);
        let output =
            tokio::time::timeout(COMMAND_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
        let cause = match output {
            Err(_) => format!("it took over {COMMAND_TIMEOUT:?}"),
            Ok(Err(error)) => error.to_string(),
            Ok(Ok(output)) => match String::from_utf8_lossy(&output.stdout).split_whitespace().next() {
                Some(key) if output.status.success() => {
                    self.cache_command_key(cache_key, ApiKey::new(key));
                    return Ok(ApiKey::new(key));
                }
                _ => format!(
                    "{}; {}",
                    output.status,
                    truncate_middle(String::from_utf8_lossy(&output.stderr).trim(), 300)
                ),
            },
        };
        Err(ErrorKind::NotReady
            .with_message(format_args!("`apiKeyCommand` printed no key ({cause}); try it in your shell")))
    }

    fn cache_command_key(&self, cache_key: (String, Workspace), key: ApiKey) {
        self.mask_secrets([key.clone()]);
        let mut command_cache = self.command_cache.lock();
        command_cache.retain(|_, (_, printed_at)| printed_at.elapsed() < COMMAND_CACHE_TTL);
        command_cache.insert(cache_key, (key, Instant::now()));
    }

    /// Keeps `secrets` masked although the file does not hold them.
    pub(super) fn mask_secrets(&self, secrets: impl IntoIterator<Item = ApiKey>) {
        let mut recent_secrets = self.recent_secrets.lock();
        for secret in secrets {
            recent_secrets.retain(|earlier| *earlier != secret);
            recent_secrets.push_front(secret);
        }
        recent_secrets.truncate(MAX_RECENT_SECRETS);
    }
}
