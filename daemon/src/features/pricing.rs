//! A cost limit cannot be enforced on a model with no price, so such work is refused.

use agentd_harness::Workspace;
use serde_json::json;

use crate::config::{Limits, SettingsSource};
use crate::models::Models;
use crate::sessions::ModelChoice;

/// Returns the name of a cost limit that applies, given a job's limits and those in the settings.
pub fn find_cost_limit(job_limits: &Limits, shared_limits: &Limits) -> Option<&'static str> {
    let limits = [
        (job_limits.max_cost, "`--max-cost`"),
        (job_limits.daily_cost, "`--daily-cost`"),
        (shared_limits.max_cost, "`budget.maxCost`"),
        (shared_limits.daily_cost, "`budget.dailyCost`"),
    ];
    limits.into_iter().find_map(|(limit, name)| limit.and(Some(name)))
}

pub fn format_missing_price(model_id: &str, limit_name: &str) -> String {
    let (provider, model) = model_id.split_once('/').unwrap_or_default();
    let provider = json!(provider);
    let model = json!(model);
    format!(
        "{model_id} has no price, so {limit_name} cannot be enforced. Run `agent models --refresh`, remove the limit, \
         or set the price in settings.json, in US dollars per million tokens (0 if it is free): \
         \"providers\": {{{provider}: {{\"models\": {{{model}: {{\"price\": {{\"input\": 2, \"output\": 10}}}}}}}}}}"
    )
}

/// Fails if a cost limit applies and the model has no price.
/// Invalid settings and a missing model pass, because other checks report them.
pub fn check_price(
    settings: &SettingsSource,
    models: &Models,
    model: &ModelChoice,
    workspace: &Workspace,
    job_limits: &Limits,
) -> Result<(), String> {
    if let Ok(settings) = settings.load(workspace)
        && let Some(limit_name) = find_cost_limit(job_limits, &settings.budget)
        && let Ok(Some(endpoint)) = models.resolve_endpoint(&mut model.clone(), &settings, workspace)
        && endpoint.price.is_none()
    {
        return Err(format_missing_price(&endpoint.id(), limit_name));
    }
    Ok(())
}
