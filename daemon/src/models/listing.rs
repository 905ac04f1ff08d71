//! The list of models for `agent models` and `/model`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agentd_harness::Workspace;
use agentd_harness::model::{Catalog, Endpoint, HttpModel, ModelError, ProviderSettings};
use futures_util::future::join_all;

use super::{Models, get_key_source};
use crate::Result;
use crate::config::Settings;
use crate::sessions::ModelChoice;

/// The model name under which a provider with no known models is listed.
pub const PLACEHOLDER_MODEL: &str = "MODEL";
const LOCAL_LISTING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LOCAL_MODELS: usize = 1000;

/// A local server's models, each with the context window that the server listed.
pub(super) type WindowsByModel = BTreeMap<String, Option<u64>>;

pub struct ModelList {
    pub models: Vec<ListedModel>,
    /// One message for each local server that refused the credentials.
    pub warnings: Vec<String>,
}

pub struct ListedModel {
    /// The model's properties, without a URL or a key.
    pub endpoint: Endpoint,
    /// `command`, `stored`, `environment`, `missing` or `none needed`.
    pub key_source: &'static str,
    /// Whether it is its provider's default, is named in the settings, or was listed by a local server.
    pub is_featured: bool,
}

pub struct ListOptions<'a> {
    /// The id of a model that is listed in any case.
    pub current_model: Option<&'a str>,
    /// Omits the providers whose key is missing.
    pub usable_only: bool,
    /// Requests the model lists of the local presets' servers.
    pub query_local_servers: bool,
}

impl Models {
    /// Lists models by provider, then by name.
    pub async fn list_models(
        &self,
        settings: &Settings,
        workspace: &Workspace,
        options: ListOptions<'_>,
    ) -> Result<ModelList> {
        let catalog = settings.build_catalog();
        let stored_keys = self.keys.read_stored_keys()?;
        let (mut local_models, warnings) = if options.query_local_servers {
            self.query_local_servers(&catalog, settings, workspace).await
        } else {
            Default::default()
        };
        let mut models = Vec::new();
        for (provider, provider_settings) in catalog.providers() {
            let key_source = get_key_source(settings, provider, provider_settings, &stored_keys, workspace);
            let served_models = local_models.remove(provider).unwrap_or_default();
            let mut names = BTreeSet::new();
            let mut featured_names = BTreeSet::new();
            if !options.usable_only || key_source != "missing" {
                // A local preset's default model is an alias for whichever model its server lists.
                let default_model = if served_models.is_empty() {
                    names = catalog.list_models(provider)?;
                    provider_settings.default_model.as_ref()
                } else {
                    settings.providers.get(provider).and_then(|configured| configured.default_model.as_ref())
                };
                let configured = provider_settings.models.keys().chain(default_model);
                featured_names.extend(configured.chain(served_models.keys()).map(String::as_str));
            }
            featured_names.extend(options.current_model.and_then(|id| id.strip_prefix(provider)?.strip_prefix('/')));
            if featured_names.is_empty() && (!options.usable_only || key_source != "missing") {
                featured_names.insert(PLACEHOLDER_MODEL);
            }
            for name in names.union(&featured_names) {
                let mut endpoint = catalog.describe_model(provider, name)?;
                apply_window(&mut endpoint, provider_settings, served_models.get(*name).copied().flatten());
                models.push(ListedModel { endpoint, key_source, is_featured: featured_names.contains(name) });
            }
        }
        Ok(ModelList { models, warnings })
    }

    /// Applies the window that the endpoint's server last listed.
    pub(super) fn apply_listed_window(&self, endpoint: &mut Endpoint, provider_settings: &ProviderSettings) {
        let windows = self.listed_windows.lock();
        let window = windows.get(&endpoint.base_url).and_then(|models| *models.get(&endpoint.model)?);
        apply_window(endpoint, provider_settings, window);
    }

    /// Returns each provider's models, and a warning for each server that refused the credentials. A server that is
    /// absent, slow or otherwise failing is omitted, because another program may be using its port.
    async fn query_local_servers(
        &self,
        catalog: &Catalog,
        settings: &Settings,
        workspace: &Workspace,
    ) -> (BTreeMap<String, WindowsByModel>, Vec<String>) {
        let query_server = async |provider: String| {
            let chosen = Some(format!("{provider}/{PLACEHOLDER_MODEL}"));
            let mut choice = ModelChoice { chosen, ..ModelChoice::default() };
            let endpoint = self.resolve_endpoint(&mut choice, settings, workspace).ok()??;
            let endpoint = self.attach_credentials(endpoint, choice.key_variable, settings, workspace).await.ok()?;
            Some((provider, endpoint.base_url.clone(), HttpModel::new(endpoint).list_models().await))
        };
        let mut queries = Vec::new();
        for (provider, _) in catalog.providers() {
            if catalog.is_local(provider) {
                queries.push(tokio::time::timeout(LOCAL_LISTING_TIMEOUT, query_server(provider.into())));
            }
        }
        let mut models_by_provider = BTreeMap::new();
        let mut warnings = Vec::new();
        // The server's text becomes commands and terminal output, so it must have no control characters.
        for (provider, base_url, result) in join_all(queries).await.into_iter().flatten().flatten() {
            match result {
                Ok(mut models) => {
                    models.retain(|(name, _)| !name.is_empty() && !name.contains(char::is_control));
                    let models: WindowsByModel = models.into_iter().take(MAX_LOCAL_MODELS).collect();
                    self.listed_windows.lock().insert(base_url, models.clone());
                    models_by_provider.insert(provider, models);
                }
                Err(ModelError::Unauthorized(cause)) => {
                    warnings
                        .push(format!("Cannot list the models of {provider}: {cause}").replace(char::is_control, " "));
                }
                Err(error) => tracing::debug!(provider, kind = <&str>::from(&error), "cannot list the models"),
            }
        }
        (models_by_provider, warnings)
    }
}

/// Replaces the preset's assumed window with `listed_window`. A window in the settings takes precedence.
fn apply_window(endpoint: &mut Endpoint, provider_settings: &ProviderSettings, listed_window: Option<u64>) {
    let model_window = provider_settings.models.get(&endpoint.model).and_then(|model| model.context_window);
    let window = model_window.or(provider_settings.context_window).or(listed_window);
    endpoint.context_window = window.unwrap_or(endpoint.context_window);
}
