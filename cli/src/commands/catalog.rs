//! `agent models`.

use agentd_client::get_caller;
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;

use super::Env;
use crate::output::format_optional_cell;
use crate::{json, output};

/// List the models that have a key or need none
#[derive(Args)]
#[command(after_help = "Examples:\n  agent models\n  agent models --all | grep claude\n  agent models --refresh")]
pub struct Models {
    /// Include the providers that have no key
    #[arg(long)]
    all: bool,
    /// Download current models and prices from the npm registry first
    #[arg(long)]
    refresh: bool,
}

impl Models {
    pub async fn run(self, env: &Env) -> Result<()> {
        let mut config = env.connect_client().await?.config();
        let caller = Some(get_caller()?);
        if self.refresh {
            let response = config.refresh_models(v1::RefreshModelsRequest { caller: caller.clone() }).await?;
            let v1::RefreshModelsResponse { source, version, model_count } = response.into_inner();
            output::print_diagnostic(format!("Refreshed the catalog: {model_count} models from {source} {version}."));
        }
        // A refresh contacts only the registry.
        let request =
            v1::ModelsRequest { caller, usable_only: !self.all, query_local_servers: !self.refresh, session: None };
        let v1::ModelsResponse { models, warnings } = config.models(request).await?.into_inner();
        for warning in warnings {
            output::print_diagnostic(warning);
        }
        if env.json {
            return Ok(output::print_json(&json::serialize_list(&models, json::serialize_model))?);
        }
        let header = ["MODEL", "API", "CONTEXT", "PER MILLION IN / OUT", "KEY"];
        output::print_table(header, models.into_iter().map(format_row), "")?;
        if !self.all {
            output::print_diagnostic("`agent models --all` also lists the providers that have no key.");
        }
        Ok(())
    }
}

fn format_row(model: v1::Model) -> [String; 5] {
    let tier_marker = if model.price_tiers.is_empty() { "" } else { " (tiered)" };
    let price = model.input_price.zip(model.output_price);
    let price = price.map(|(input, output)| format!("${input} / ${output}{tier_marker}"));
    let id = if model.is_default { format!("{} (default)", model.id) } else { model.id };
    [id, model.api, model.context_window.to_string(), format_optional_cell(price), model.key]
}
