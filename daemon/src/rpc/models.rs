//! The `Models` and `RefreshModels` calls of the `Config` service.

use agentd_harness::PromptOrigin;
use agentd_harness::model::{CatalogImport, Price};
use agentd_proto::v1;

use super::{Service, decode_workspace, wire};
use crate::models::{ListOptions, ListedModel, refresh_catalog};
use crate::sessions::ModelChoice;
use crate::{ErrorKind, Result};

impl Service {
    pub(super) async fn list_models(&self, request: v1::ModelsRequest) -> Result<v1::ModelsResponse> {
        let v1::ModelsRequest { caller, usable_only, query_local_servers, session } = request;
        let workspace = match session {
            Some(session) => self.services.sessions.find(&session)?.load_workspace()?,
            None => self.resolve_trusted_workspace(caller.as_ref())?,
        };
        let settings = self.services.settings.load(&workspace)?;
        let mut choice = ModelChoice::default();
        // The error is ignored, because a user with an invalid `model` setting needs this list to correct it.
        let _ = self.services.models.resolve_endpoint(&mut choice, &settings, &workspace);
        let current_model = choice.current.as_deref();
        let options = ListOptions { current_model, usable_only, query_local_servers };
        let list = self.services.models.list_models(&settings, &workspace, options).await?;
        let models = list.models.into_iter().map(|model| encode_model(model, current_model)).collect();
        Ok(v1::ModelsResponse { models, warnings: list.warnings })
    }

    pub(super) async fn refresh_catalog(&self, caller: Option<&v1::Caller>) -> Result<v1::RefreshModelsResponse> {
        // The caller's environment selects the registry, and so the prices that cost limits rely on.
        if self.resolve_origin(caller) != PromptOrigin::User {
            return Err(
                ErrorKind::Denied.with_message("only a person can refresh the catalog; run it in your own shell")
            );
        }
        let summary = refresh_catalog(self.services.settings.home(), &decode_workspace(caller)?).await?;
        Ok(v1::RefreshModelsResponse {
            source: CatalogImport::PACKAGE.into(),
            version: summary.version,
            model_count: summary.model_count as u64,
        })
    }
}

fn encode_model(ListedModel { endpoint, key_source, .. }: ListedModel, default_model: Option<&str>) -> v1::Model {
    let id = endpoint.id();
    let price = endpoint.price.as_ref();
    let levels = endpoint.reasoning_levels.map(|levels| levels.iter().map(|level| level.as_str().into()).collect());
    v1::Model {
        is_default: default_model == Some(&id),
        id,
        provider: endpoint.provider,
        api: wire::encode_variant_name(endpoint.api),
        context_window: endpoint.context_window,
        input_price: price.map(|price| price.input),
        output_price: price.map(|price| price.output),
        key: key_source.into(),
        max_output_tokens: endpoint.max_output_tokens.or(endpoint.output_cap),
        reasoning_levels: levels.map(|names| v1::ReasoningLevels { names }),
        accepts_images: endpoint.accepts_images,
        price_tiers: price.map(encode_tiers).unwrap_or_default(),
    }
}

fn encode_tiers(price: &Price) -> Vec<v1::PriceTier> {
    let tiers = price.tiers.iter().map(|tier| v1::PriceTier {
        above_input_tokens: tier.above_input_tokens,
        input_price: tier.price.input,
        output_price: tier.price.output,
    });
    tiers.collect()
}
