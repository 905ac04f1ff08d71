//! Resolves a session's model and its credentials.

mod credential_file;
mod credential_source;
mod keys;
mod listing;
mod refresh;
mod sign_in;

use std::collections::BTreeMap;
use std::sync::Arc;

use agentd_harness::model::{ApiKey, Catalog, Endpoint, HttpModel, Model, ModelSource, ProviderSettings, Secrets};
use agentd_harness::{BoxError, Workspace, async_trait};
use parking_lot::Mutex;

pub use keys::Keys;
pub use listing::{ListOptions, ListedModel, PLACEHOLDER_MODEL};
pub use refresh::refresh_catalog;
pub use sign_in::{ATTEMPT_TIMEOUT, Accounts, SignInAttempts, SignInOptions};

use crate::config::{self, Settings, SettingsSource};
use crate::sessions::{KeyVariable, ModelChoice, SessionEntry};
use crate::{ErrorKind, Result};
use credential_source::{ProviderCredentials, describe_missing_credentials};
use sign_in::CHATGPT;

pub struct Models {
    pub settings: SettingsSource,
    pub keys: Arc<Keys>,
    pub accounts: Arc<Accounts>,
    pub sign_in_attempts: SignInAttempts,
    /// The last model list of each local server, keyed by base URL.
    listed_windows: Mutex<BTreeMap<String, listing::WindowsByModel>>,
}

/// The result of [`Models::log_out`].
pub struct Logout {
    /// The providers whose key or tokens were removed.
    pub providers: Vec<String>,
    pub revocation_note: Option<String>,
}

impl Models {
    pub fn new(settings: SettingsSource) -> Self {
        let keys = Arc::new(Keys::new(settings.home()));
        let accounts = Arc::new(Accounts::new(keys.clone()));
        let sign_in_attempts = SignInAttempts::new(keys.clone(), accounts.clone());
        Self { sign_in_attempts, keys, accounts, settings, listed_windows: Mutex::default() }
    }

    /// Brings `choice` up to date with the settings, and returns its endpoint. A key command has not been run.
    pub fn resolve_endpoint(
        &self,
        choice: &mut ModelChoice,
        settings: &Settings,
        workspace: &Workspace,
    ) -> Result<Option<Endpoint>> {
        let catalog = settings.build_catalog();
        let mut stored = self.keys.read_stored_keys()?;
        if choice.chosen.is_none() && settings.model.is_none() && choice.detected.is_none() {
            choice.detected = catalog.default_model(|name, provider| {
                provider.api_key_command.is_some() || stored.contains_key(name) || provider.key_in(workspace).is_some()
            });
        }
        let Some(name) = choice.chosen.as_ref().or(settings.model.as_ref()).or(choice.detected.as_ref()) else {
            choice.current = None;
            choice.key_variable = None;
            return Ok(None);
        };
        let mut endpoint = catalog.endpoint(name, workspace).map_err(|error| match &settings.trust_warning {
            Some(untrusted) => ErrorKind::Invalid.with_message(format_args!("{error}. Note: {untrusted}")),
            None => error.into(),
        })?;
        let (provider, provider_settings) = catalog.provider(&endpoint.provider)?;
        self.apply_listed_window(&mut endpoint, provider_settings);
        let has_used_variable = choice.key_variable.as_ref().is_some_and(|variable| variable.provider == provider);
        let needs_variable = provider_settings.api_key_command.is_none()
            && !stored.contains_key(provider)
            && (endpoint.key.is_some() || has_used_variable || requires_key(settings, provider, provider_settings));
        let set_variable = provider_settings.key_variables().find(|name| workspace.get_variable(name).is_some());
        let variable = set_variable.or(provider_settings.api_key_env.as_deref()).filter(|_| needs_variable);
        choice.key_variable = variable.map(|name| KeyVariable { provider: provider.into(), name: name.into() });
        choice.current = Some(endpoint.id());
        choice.context_window = Some(endpoint.context_window);
        endpoint.key = stored.remove(provider).or(endpoint.key);
        endpoint.reasoning = choice.reasoning.or(settings.reasoning);
        Ok(Some(endpoint))
    }

    /// Makes `endpoint` resolve its key for each request. A key that is missing now is an error, which blocks the session.
    /// Tokens are not refreshed here, so a turn that sends no request needs no network.
    pub async fn attach_credentials(
        &self,
        mut endpoint: Endpoint,
        variable: Option<KeyVariable>,
        settings: &Settings,
        workspace: &Workspace,
    ) -> Result<Endpoint> {
        let catalog = settings.build_catalog();
        let (name, provider) = catalog.provider(&endpoint.provider)?;
        if let Some(command) = &provider.api_key_command {
            endpoint.key = Some(self.keys.get_command_key(command, workspace, None).await?);
        }
        let is_key_required = variable.is_some() || requires_key(settings, name, provider);
        if is_key_required && endpoint.key.is_none() {
            let message =
                variable.map_or_else(|| describe_missing_credentials(name), |variable| variable.format_missing_error());
            return Err(ErrorKind::NotReady.with_message(message));
        }
        endpoint.credentials = Some(Arc::new(ProviderCredentials {
            keys: self.keys.clone(),
            accounts: self.accounts.clone(),
            provider: name.into(),
            key_command: provider.api_key_command.clone(),
            environment_key: provider.key_in(workspace),
            is_key_required,
            workspace: workspace.clone(),
        }));
        Ok(endpoint)
    }

    /// Removes the credentials of `provider`, or of every provider, and revokes a sign-in among them.
    pub async fn log_out(&self, provider: Option<&str>, workspace: &Workspace) -> Result<Logout> {
        let mut logout = Logout { providers: self.keys.remove_keys(provider)?, revocation_note: None };
        if provider.is_none_or(|provider| provider.eq_ignore_ascii_case(CHATGPT)) {
            logout.revocation_note = self.accounts.sign_out(workspace).await?;
        }
        if logout.revocation_note.is_some() {
            logout.providers.push(CHATGPT.into());
        }
        Ok(logout)
    }

    pub fn collect_secrets(&self, workspace: &Workspace) -> Secrets {
        // If the settings are invalid, the default catalog still identifies the presets' secrets.
        let catalog =
            self.settings.load(workspace).map_or_else(|_| Catalog::default(), |settings| settings.build_catalog());
        let mut secrets = catalog.secrets_in(workspace);
        secrets.keys.extend(self.keys.list_secrets());
        secrets
    }

    /// Like [`Self::collect_secrets`], but fails if the stored credentials are unreadable.
    pub fn try_get_secrets(&self, workspace: &Workspace) -> Result<Secrets> {
        self.keys.read_stored_keys()?;
        Ok(self.collect_secrets(workspace))
    }
}

/// Returns `command`, `stored`, `environment`, `missing` or `none needed`. `stored` comes from [`Keys::read_stored_keys`].
fn get_key_source(
    settings: &Settings,
    name: &str,
    provider: &ProviderSettings,
    stored: &BTreeMap<String, ApiKey>,
    workspace: &Workspace,
) -> &'static str {
    if provider.api_key_command.is_some() {
        "command"
    } else if stored.contains_key(name) {
        "stored"
    } else if provider.key_in(workspace).is_some() {
        "environment"
    } else if requires_key(settings, name, provider) {
        "missing"
    } else {
        "none needed"
    }
}

/// A preset that was pointed at another server may need no key there.
fn requires_key(settings: &Settings, name: &str, provider: &ProviderSettings) -> bool {
    let is_redirected = settings.providers.get(name).is_some_and(|provider_settings| {
        provider_settings.base_url.is_some() && provider_settings.api_key_env.is_none()
    });
    name == CHATGPT || provider.api_key_env.is_some() && !is_redirected
}

/// One session's source of models.
pub struct SessionModels {
    models: Arc<Models>,
    session_entry: Arc<SessionEntry>,
}

impl SessionModels {
    pub fn new(models: Arc<Models>, session_entry: Arc<SessionEntry>) -> Self {
        Self { models, session_entry }
    }
}

#[async_trait]
impl ModelSource for SessionModels {
    async fn resolve(&self, workspace: &Workspace) -> Result<Option<Arc<dyn Model>>, BoxError> {
        // The project's settings and policies cannot be loaded without the working directory.
        if !workspace.cwd.is_dir() {
            let cwd = workspace.cwd.display();
            return Err(format!("its directory {cwd} has gone; restore it, or choose another with `/cd DIR`").into());
        }
        let settings = self.models.settings.load(workspace)?;
        let (endpoint, variable) = self.session_entry.choose_model(|choice| {
            Ok((self.models.resolve_endpoint(choice, &settings, workspace)?, choice.key_variable.clone()))
        })?;
        let Some(endpoint) = endpoint else { return Ok(None) };
        Ok(Some(Arc::new(HttpModel::new(
            self.models.attach_credentials(endpoint, variable, &settings, workspace).await?,
        ))))
    }

    async fn resolve_by_name(&self, name: &str, workspace: &Workspace) -> Result<Arc<dyn Model>, BoxError> {
        let settings = self.models.settings.load(workspace)?;
        let mut choice = ModelChoice { chosen: Some(name.into()), ..ModelChoice::default() };
        let endpoint = self
            .models
            .resolve_endpoint(&mut choice, &settings, workspace)?
            .ok_or_else(|| self.missing_model_message())?;
        Ok(Arc::new(HttpModel::new(
            self.models.attach_credentials(endpoint, choice.key_variable, &settings, workspace).await?,
        )))
    }

    fn get_secrets(&self, workspace: &Workspace) -> Secrets {
        self.models.collect_secrets(workspace)
    }

    fn missing_model_message(&self) -> String {
        format!(
            "no model is configured. Run `agent login`, set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, or name a \
             local model in {}, like {{\"model\": \"ollama/qwen3\"}}. `/academy` works without one",
            config::get_user_settings_path(self.models.settings.home()).display()
        )
    }
}
