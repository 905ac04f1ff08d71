//! The known providers and models, and the resolution of a model's name to an [`Endpoint`].

mod headers;
mod import;
mod presets;
mod provider;
mod settings;
mod table;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use async_trait::async_trait;

pub use headers::HeaderVariable;
pub use import::CatalogImport;
pub use provider::strip_url_credentials;
pub use settings::{ModelSettings, ProviderSettings};

use super::{ApiKey, Endpoint, HttpModel, Model, ModelSource, NetworkSettings, Secrets};
use crate::{BoxError, Workspace};
use presets::PRESETS;
use provider::Provider;
use table::{EMBEDDED_TABLE, ModelFacts, ModelTable};

/// The reason why a name resolves to no endpoint.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum CatalogError {
    #[error(
        "`{name}` names no known provider; write PROVIDER/MODEL with one of {known}, or add it to `providers` in settings.json"
    )]
    UnknownProvider { name: String, known: String },
    #[error("the provider `{0}` has no `baseUrl`; add one in settings.json, such as \"http://127.0.0.1:8080/v1\"")]
    NoBaseUrl(String),
    #[error("`{0}` is a provider with no default model; write `{0}/MODEL`")]
    NoDefaultModel(String),
    #[error(
        "{variable} must be the http:// or https:// URL of the provider `{provider}`; set it, or set `providers.{provider}.baseUrl` in settings.json"
    )]
    InvalidBaseUrlVariable { provider: String, variable: &'static str },
    #[error(
        "the header `{header}` of the provider `{provider}` needs the variable {variable}, which is not set; start, attach or send from a shell where it is set"
    )]
    MissingHeaderVariable { provider: String, header: String, variable: String },
}

/// The known providers. As a [`ModelSource`], it selects the first whose key is in the session's environment.
#[derive(Clone, Debug)]
pub struct Catalog {
    providers: Vec<Arc<Provider>>,
    refreshed_table_path: Option<PathBuf>,
    refreshed_table: OnceLock<Option<ModelTable>>,
}

impl Default for Catalog {
    /// The presets, with the embedded model table.
    fn default() -> Self {
        static PROVIDERS: LazyLock<Vec<Arc<Provider>>> =
            LazyLock::new(|| PRESETS.iter().map(Provider::from_preset).map(Arc::new).collect());
        Self { providers: PROVIDERS.clone(), refreshed_table_path: None, refreshed_table: OnceLock::new() }
    }
}

impl Catalog {
    /// Adds a provider, or changes the given fields of a preset.
    pub fn with(mut self, name: &str, settings: ProviderSettings) -> Self {
        match self.providers.iter_mut().find(|provider| provider.name == name) {
            Some(provider) => Arc::make_mut(provider).apply_settings(settings),
            None => self.providers.push(Arc::new(Provider::from_settings(name, settings))),
        }
        self
    }

    /// Prefers the table that [`CatalogImport`] wrote to `path`. The file is read at the first lookup, and is ignored
    /// if it is missing, damaged, or older than the embedded table.
    pub fn with_refreshed_table(self, path: Option<PathBuf>) -> Self {
        Self { refreshed_table_path: path, refreshed_table: OnceLock::new(), ..self }
    }

    /// Every provider, presets first.
    pub fn providers(&self) -> impl Iterator<Item = (&str, &ProviderSettings)> {
        self.providers.iter().map(|provider| (provider.name.as_str(), &provider.settings))
    }

    /// The provider of this name, in any letter case.
    pub fn provider(&self, name: &str) -> Result<(&str, &ProviderSettings), CatalogError> {
        self.find_provider(name).map(|provider| (provider.name.as_str(), &provider.settings))
    }

    /// Whether `provider` is a preset for a server on the user's hardware, which lists its own models.
    pub fn is_local(&self, provider: &str) -> bool {
        self.find_provider(provider).is_ok_and(Provider::is_local)
    }

    /// Returns the variable that can replace the base URL of `provider`, unless settings fix that URL.
    pub fn get_base_url_variable(&self, provider: &str) -> Option<&'static str> {
        self.find_provider(provider).ok()?.base_url_env
    }

    /// The default model of the first provider that `has_key`.
    pub fn default_model(&self, has_key: impl Fn(&str, &ProviderSettings) -> bool) -> Option<String> {
        let mut usable = self.sort_by_precedence().filter(|provider| has_key(&provider.name, &provider.settings));
        usable.find_map(|provider| Some(format!("{}/{}", provider.name, provider.settings.default_model.as_ref()?)))
    }

    /// The providers' secret variables, and the keys that those variables and the providers' headers hold.
    pub fn secrets_in(&self, workspace: &Workspace) -> Secrets {
        let mut secrets = Secrets::default();
        for (_, settings) in self.providers() {
            let header_variables = settings.header_variables().filter(|variable| variable.is_secret);
            for name in settings.key_variables().chain(header_variables.map(|variable| variable.name)) {
                secrets.variables.push(name.into());
                secrets.keys.extend(workspace.get_variable(name).map(ApiKey::new));
            }
            secrets.keys.extend(settings.literal_header_secrets());
        }
        secrets
    }

    /// Returns the names of the models of `provider` that the table or the settings have.
    pub fn list_models(&self, provider: &str) -> Result<BTreeSet<&str>, CatalogError> {
        let Provider { name, settings, .. } = self.find_provider(provider)?;
        let imported = self.load_refreshed_table().unwrap_or(&EMBEDDED_TABLE).list_models(name);
        Ok(settings.models.keys().chain(&settings.default_model).map(String::as_str).chain(imported).collect())
    }

    /// Returns a model's properties, for display. The result has no URL, key or headers, and cannot send requests.
    pub fn describe_model(&self, provider: &str, model: &str) -> Result<Endpoint, CatalogError> {
        let provider = self.find_provider(provider)?;
        let facts = self.find_facts(&provider.name, model).or_else(|| self.find_vendor_facts(provider, model));
        Ok(provider.describe_model(model, facts.unwrap_or_default()))
    }

    /// Resolves `provider/model`, a provider's name or a listed model's. The key is taken from the environment only.
    pub fn endpoint(&self, name: &str, workspace: &Workspace) -> Result<Endpoint, CatalogError> {
        let (provider, model) = self.parse_name(name)?;
        let model = model.or(provider.settings.default_model.as_deref());
        let model = model.ok_or_else(|| CatalogError::NoDefaultModel(provider.name.clone()))?;
        let base_url = provider.resolve_base_url(workspace)?;
        Ok(Endpoint {
            key: provider.settings.key_in(workspace),
            headers: provider.settings.expand_headers(&provider.name, workspace)?,
            network: NetworkSettings::from_workspace(workspace, &base_url),
            base_url,
            ..self.describe_model(&provider.name, model)?
        })
    }

    fn parse_name<'a>(&self, name: &'a str) -> Result<(&Provider, Option<&'a str>), CatalogError> {
        if let Some((provider, model)) = name.split_once('/') {
            return Ok((self.find_provider(provider)?, Some(model).filter(|model| !model.is_empty())));
        }
        if let Some(provider) = self.providers.iter().find(|provider| provider.settings.models.contains_key(name)) {
            return Ok((provider, Some(name)));
        }
        self.find_provider(name).map(|provider| (provider, None)).or_else(|error| {
            let provider = self.sort_by_precedence().find(|provider| self.find_facts(&provider.name, name).is_some());
            Ok((provider.ok_or(error)?, Some(name)))
        })
    }

    fn find_provider(&self, name: &str) -> Result<&Provider, CatalogError> {
        // The search is in reverse so that the user's `Groq` is found, and not the preset `groq`.
        let provider = self.providers.iter().rfind(|provider| provider.name.eq_ignore_ascii_case(name));
        provider.map(Arc::as_ref).ok_or_else(|| {
            let known = self.providers().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
            CatalogError::UnknownProvider { name: name.into(), known }
        })
    }

    /// Returns the primary presets, then the providers in the user's settings, then the other presets.
    fn sort_by_precedence(&self) -> impl Iterator<Item = &Provider> {
        let mut providers: Vec<&Provider> = self.providers.iter().map(Arc::as_ref).collect();
        providers.sort_by_key(|provider| match provider.preset {
            Some(preset) if preset.is_primary => 0,
            _ if provider.is_configured => 1,
            _ => 2,
        });
        providers.into_iter()
    }

    fn load_refreshed_table(&self) -> Option<&ModelTable> {
        self.refreshed_table.get_or_init(|| ModelTable::load(self.refreshed_table_path.as_ref()?)).as_ref()
    }

    /// A model that a refresh has removed keeps its embedded facts, since sessions may still use it.
    fn find_facts(&self, provider: &str, model: &str) -> Option<ModelFacts> {
        let id = format!("{provider}/{model}");
        self.load_refreshed_table().into_iter().chain([&EMBEDDED_TABLE]).find_map(|table| table.find_facts(&id))
    }

    /// Returns the facts of the vendor's model of the same name, except those that a gateway can change.
    fn find_vendor_facts(&self, provider: &Provider, model: &str) -> Option<ModelFacts> {
        if provider.is_local() {
            return None;
        }
        let name = model.rsplit('/').next()?;
        // Gateways write `claude-sonnet-5.6` for Anthropic's `claude-sonnet-5-6`.
        let dashed_name = name.replace('.', "-");
        let facts = PRESETS.iter().filter(|preset| preset.is_vendor).find_map(|vendor| {
            self.find_facts(&vendor.name, name).or_else(|| self.find_facts(&vendor.name, &dashed_name))
        })?;
        Some(ModelFacts { context_window: None, output_cap: None, price: None, ..facts })
    }
}

#[async_trait]
impl ModelSource for Catalog {
    async fn resolve(&self, workspace: &Workspace) -> Result<Option<Arc<dyn Model>>, BoxError> {
        let Some(name) = self.default_model(|_, settings| settings.key_in(workspace).is_some()) else {
            return Ok(None);
        };
        Ok(Some(Arc::new(HttpModel::new(self.endpoint(&name, workspace)?))))
    }

    fn get_secrets(&self, workspace: &Workspace) -> Secrets {
        self.secrets_in(workspace)
    }
}
