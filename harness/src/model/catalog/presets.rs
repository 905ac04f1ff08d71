//! The built-in providers. Every URL and variable name comes from here or from settings, never from imported data.

use std::sync::LazyLock;

use serde::Deserialize;

use super::ProviderSettings;
use crate::model::QuirkSettings;

/// In order of precedence.
pub static PRESETS: LazyLock<Vec<Preset>> =
    LazyLock::new(|| serde_json::from_str(include_str!("presets.json")).expect("a test parses the presets"));

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    /// The provider's name in the imported data set.
    pub source: Option<String>,
    /// The fields that the user's settings replace.
    pub settings: ProviderSettings,
    pub fallback_key_env: Option<String>,
    /// The variable that replaces the preset's base URL.
    pub base_url_env: Option<String>,
    /// The path that is appended to the URL in `base_url_env`, unless the URL ends with it.
    pub base_url_path: Option<String>,
    pub key_header: Option<String>,
    pub key_check_path: Option<String>,
    /// The window of a model that the catalog lacks.
    pub fallback_context_window: Option<u64>,
    pub quirks: QuirkSettings,
    /// Its key is preferred to those of the providers in the user's settings when a default model is selected.
    pub is_primary: bool,
    /// It makes its models, so its data describes a model of the same name at a gateway.
    pub is_vendor: bool,
    /// It runs on the user's hardware, and lists its own models.
    pub is_local: bool,
    /// Its tokens are not billed.
    pub is_free: bool,
}

impl Preset {
    /// Whether the protocol stays when settings give a `baseUrl` and no `api`. Otherwise the entry is treated like
    /// any other server, so that adding a preset does not change the protocol of an existing entry with its name.
    pub fn keeps_api_at_custom_url(&self) -> bool {
        self.is_primary || self.settings.auth_url.is_some()
    }
}
