//! Providers and models as `settings.json` describes them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Workspace;
use crate::model::{Api, ApiKey, Price, QuirkSettings, Reasoning};

/// One provider. An omitted field comes from the preset of the same name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ProviderSettings {
    /// The protocol; the default is `openai-chat`.
    pub api: Option<Api>,
    /// The URL that the protocol's paths are added to.
    pub base_url: Option<String>,
    /// The origin of the authorization server, for a provider that has a sign-in.
    pub auth_url: Option<String>,
    /// The variable that holds the key.
    pub api_key_env: Option<String>,
    /// The variable that is read if `api_key_env` is unset. Only a preset has one.
    #[serde(skip)]
    pub fallback_key_env: Option<String>,
    /// A shell command line that prints the key.
    pub api_key_command: Option<String>,
    /// The header that carries the bare key, in place of the protocol's header.
    pub api_key_header: Option<String>,
    /// Additional request headers. `${NAME}` in a value is replaced by the session's variable.
    pub headers: BTreeMap<String, String>,
    /// The model that the provider's bare name stands for.
    pub default_model: Option<String>,
    /// The context window of a model that sets none.
    pub context_window: Option<u64>,
    /// The output limit of a model that sets none.
    pub max_output_tokens: Option<u64>,
    /// The maximum time for which the server may send nothing.
    pub timeout_seconds: Option<f64>,
    /// The maximum number of retries after a transient failure.
    pub max_retries: Option<u32>,
    /// Request fields that only some servers accept.
    pub quirks: Option<QuirkSettings>,
    /// Settings of single models. A model need not be listed to be used.
    pub models: BTreeMap<String, ModelSettings>,
}

/// One model. An omitted field comes from its provider's settings, else from the catalog.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ModelSettings {
    /// The maximum number of tokens in a request and its reply together.
    pub context_window: Option<u64>,
    /// The output limit to send.
    pub max_output_tokens: Option<u64>,
    /// The price of tokens.
    pub price: Option<Price>,
    /// The reasoning levels that the model accepts.
    pub reasoning_levels: Option<Vec<Reasoning>>,
    /// If false, images are replaced by a note.
    pub accepts_images: Option<bool>,
    /// Overrides the provider's quirks, field by field.
    pub quirks: Option<QuirkSettings>,
}

impl ProviderSettings {
    /// Returns the key from the first key variable that the workspace has.
    pub fn key_in(&self, workspace: &Workspace) -> Option<ApiKey> {
        self.key_variables().find_map(|name| workspace.get_variable(name)).map(ApiKey::new)
    }

    /// The variables that can hold the key, in order of precedence.
    pub fn key_variables(&self) -> impl Iterator<Item = &str> {
        self.api_key_env.iter().chain(&self.fallback_key_env).map(String::as_str)
    }

    /// Returns these settings with each omitted field taken from `base`.
    pub(super) fn merge_over(self, base: &Self) -> Self {
        let base = base.clone();
        let mut models = base.models;
        for (name, model) in self.models {
            let base_model = models.remove(&name).unwrap_or_default();
            models.insert(name, model.merge_over(base_model));
        }
        Self {
            api: self.api.or(base.api),
            base_url: self.base_url.or(base.base_url),
            auth_url: self.auth_url.or(base.auth_url),
            fallback_key_env: if self.api_key_env.is_some() { self.fallback_key_env } else { base.fallback_key_env },
            api_key_env: self.api_key_env.or(base.api_key_env),
            api_key_command: self.api_key_command.or(base.api_key_command),
            api_key_header: self.api_key_header.or(base.api_key_header),
            headers: base.headers.into_iter().chain(self.headers).collect(),
            default_model: self.default_model.or(base.default_model),
            context_window: self.context_window.or(base.context_window),
            max_output_tokens: self.max_output_tokens.or(base.max_output_tokens),
            timeout_seconds: self.timeout_seconds.or(base.timeout_seconds),
            max_retries: self.max_retries.or(base.max_retries),
            quirks: self.quirks.or(base.quirks),
            models,
        }
    }
}

impl ModelSettings {
    fn merge_over(self, base: Self) -> Self {
        Self {
            context_window: self.context_window.or(base.context_window),
            max_output_tokens: self.max_output_tokens.or(base.max_output_tokens),
            price: self.price.or(base.price),
            reasoning_levels: self.reasoning_levels.or(base.reasoning_levels),
            accepts_images: self.accepts_images.or(base.accepts_images),
            quirks: self.quirks.or(base.quirks),
        }
    }
}
