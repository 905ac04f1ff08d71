//! One provider: a preset with the user's settings over it, and the endpoints that they describe.

use std::time::Duration;

use reqwest::Url;

use super::presets::Preset;
use super::table::ModelFacts;
use super::{CatalogError, ProviderSettings};
use crate::Workspace;
use crate::model::{Api, Endpoint, Price, Secrets};

#[derive(Clone, Debug)]
pub struct Provider {
    pub name: String,
    pub preset: Option<&'static Preset>,
    /// The user's settings, merged over the preset's.
    pub settings: ProviderSettings,
    /// Whether the user's settings have an entry for it.
    pub is_configured: bool,
    /// The variable that replaces `settings.base_url`. It is `None` once the user has set `baseUrl`.
    pub base_url_env: Option<&'static str>,
}

impl Provider {
    pub fn from_preset(preset: &'static Preset) -> Self {
        Self {
            name: preset.name.clone(),
            preset: Some(preset),
            settings: ProviderSettings { fallback_key_env: preset.fallback_key_env.clone(), ..preset.settings.clone() },
            is_configured: false,
            base_url_env: preset.base_url_env.as_deref(),
        }
    }

    pub fn from_settings(name: &str, settings: ProviderSettings) -> Self {
        Self { name: name.into(), preset: None, settings, is_configured: true, base_url_env: None }
    }

    pub fn apply_settings(&mut self, settings: ProviderSettings) {
        if settings.base_url.is_some() {
            self.base_url_env = None;
            if !self.is_configured && !self.preset.is_some_and(Preset::keeps_api_at_custom_url) {
                self.settings.api = None;
            }
        }
        self.settings = settings.merge_over(&self.settings);
        self.is_configured = true;
    }

    pub fn is_local(&self) -> bool {
        self.preset.is_some_and(|preset| preset.is_local)
    }

    pub fn resolve_base_url(&self, workspace: &Workspace) -> Result<String, CatalogError> {
        let Some(variable) = self.base_url_env else {
            return self.settings.base_url.clone().ok_or_else(|| CatalogError::NoBaseUrl(self.name.clone()));
        };
        let invalid_variable = || CatalogError::InvalidBaseUrlVariable { provider: self.name.clone(), variable };
        let Some(value) = workspace.get_variable(variable) else {
            return self.settings.base_url.clone().ok_or_else(invalid_variable);
        };
        let url = Url::parse(value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(invalid_variable)?;
        if let Some(suffix) = self.preset.and_then(|preset| preset.base_url_path.as_deref()) {
            let path = url.path().trim_end_matches('/').trim_end_matches(suffix).to_owned();
            url.set_path(&(path + suffix));
        }
        Ok(url.into())
    }

    /// Returns the endpoint of `model` without the parts that depend on a workspace: URL, key, headers and network.
    pub fn describe_model(&self, model: &str, facts: ModelFacts) -> Endpoint {
        let no_preset = Preset::default();
        let preset = self.preset.unwrap_or(&no_preset);
        let settings = &self.settings;
        let model_settings = settings.models.get(model).cloned().unwrap_or_default();
        let defaults = Endpoint::new(settings.api.unwrap_or(Api::OpenaiChat), "", model);
        let timeout = settings.timeout_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let windows = [
            model_settings.context_window,
            settings.context_window,
            facts.context_window,
            preset.fallback_context_window,
        ];
        let quirk_layers = [facts.quirks, Some(preset.quirks), settings.quirks, model_settings.quirks];
        // A command's output can be an Entra ID token, which Azure accepts only as a bearer token.
        let preset_key_header = if settings.api_key_command.is_some() { None } else { preset.key_header.clone() };
        Endpoint {
            provider: self.name.clone(),
            key_header: settings.api_key_header.clone().or(preset_key_header),
            key_check_path: preset.key_check_path.clone(),
            context_window: windows.into_iter().flatten().next().unwrap_or(defaults.context_window),
            max_output_tokens: model_settings.max_output_tokens.or(settings.max_output_tokens),
            output_cap: facts.output_cap,
            reasoning_levels: model_settings.reasoning_levels.or(facts.reasoning_levels),
            accepts_images: model_settings.accepts_images.or(facts.accepts_images).unwrap_or(true),
            price: model_settings.price.or(if preset.is_free { Some(Price::default()) } else { facts.price }),
            stall_timeout: timeout.unwrap_or(defaults.stall_timeout),
            max_retries: settings.max_retries.unwrap_or(defaults.max_retries),
            quirks: quirk_layers.into_iter().flatten().fold(defaults.quirks, |quirks, layer| layer.apply_to(quirks)),
            ..defaults
        }
    }
}

/// Returns `url` without its user information and secret query parameters, or unchanged if it has none.
pub fn strip_url_credentials(url: &str) -> String {
    let Ok(original) = Url::parse(url) else { return url.into() };
    let mut stripped = original.clone();
    // These fail only for a URL that cannot have user information.
    let _ = stripped.set_username("");
    let _ = stripped.set_password(None);
    let is_public = |parameter: &&str| !Secrets::is_secret_name(parameter.split('=').next().unwrap_or_default());
    let query = original.query().unwrap_or_default().split('&').filter(is_public).collect::<Vec<_>>().join("&");
    stripped.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
    if stripped == original { url.into() } else { stripped.into() }
}
