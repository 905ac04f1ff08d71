//! Converts the model data of the npm package `@earendil-works/pi-ai` (MIT) to a model table.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::presets::{PRESETS, Preset};
use super::table::{EMBEDDED_TABLE, ModelFacts, format_table, is_older_than_embedded};
use crate::BoxError;
use crate::model::{Api, Price, PriceTier, QuirkSettings, Reasoning, ReasoningFormat};

const MAX_ID_BYTES: usize = 200;

/// Collects models from the files of the source package.
#[derive(Debug, Default)]
pub struct CatalogImport {
    models: BTreeMap<String, ModelFacts>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SourceModel {
    id: String,
    api: String,
    r#type: String,
    reasoning: bool,
    input: Vec<String>,
    cost: SourceCost,
    context_window: u64,
    max_tokens: u64,
    /// A `None` value marks an unsupported level.
    #[serde(default)]
    thinking_level_map: BTreeMap<String, Option<String>>,
    #[serde(default)]
    compat: SourceCompatibility,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SourceCost {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
    input_tokens_above: u64,
    tiers: Vec<SourceCost>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SourceCompatibility {
    thinking_format: String,
    thinking_config: String,
    max_tokens_field: String,
    force_adaptive_thinking: bool,
    supports_reasoning_effort: Option<bool>,
    requires_reasoning_content_on_assistant_messages: Option<bool>,
}

impl CatalogImport {
    /// The name of the source package on npm.
    pub const PACKAGE: &str = "@earendil-works/pi-ai";

    /// Imports the file at `path` in the package's tarball, if it holds the models of a preset.
    /// A model that lacks a required field is skipped.
    pub fn add_file(&mut self, path: &str, content: impl std::io::Read) -> Result<(), BoxError> {
        let source = path.strip_prefix("package/dist/providers/data/").and_then(|name| name.strip_suffix(".json"));
        let Some(preset) = PRESETS.iter().find(|preset| source.is_some() && preset.source.as_deref() == source) else {
            return Ok(());
        };
        let models_by_api: BTreeMap<String, BTreeMap<String, Value>> =
            serde_json::from_str(&std::io::read_to_string(content)?).map_err(|error| format!("{path}: {error}"))?;
        let values = models_by_api.values().flat_map(BTreeMap::values);
        for model in values.filter_map(|value| SourceModel::deserialize(value).ok()) {
            if model.is_usable_with(preset) {
                self.models.insert(format!("{}/{}", preset.name, model.id), model.to_facts(preset));
            }
        }
        Ok(())
    }

    /// The number of models imported so far.
    pub fn model_count(&self) -> usize {
        self.models.len()
    }

    /// Returns the content of a file for [`Catalog::with_refreshed_table`](super::Catalog::with_refreshed_table).
    /// It fails if nothing was imported, or if the package's `version` is older than the embedded table's.
    pub fn format_table(&self, version: &str) -> Result<String, BoxError> {
        if is_older_than_embedded(version) {
            return Err(format!("version {version} is older than the built-in {}", EMBEDDED_TABLE.version()).into());
        }
        if self.models.is_empty() {
            return Err(format!("version {version} has no models in a format that this release can read").into());
        }
        Ok(format_table(Self::PACKAGE, version, &self.models)?)
    }
}

fn get_api(preset: &Preset) -> Api {
    preset.settings.api.unwrap_or(Api::OpenaiChat)
}

impl SourceModel {
    fn is_usable_with(&self, preset: &Preset) -> bool {
        let has_valid_id =
            (1..=MAX_ID_BYTES).contains(&self.id.len()) && self.id.bytes().all(|byte| byte.is_ascii_graphic());
        // A chat endpoint serves all of a provider's models, but another protocol may not.
        let has_protocol = get_api(preset) == Api::OpenaiChat || self.api != "openai-completions";
        // The batch variants are not interactive.
        self.r#type == "chat" && has_valid_id && has_protocol && !self.id.ends_with(":batch")
    }

    fn to_facts(&self, preset: &Preset) -> ModelFacts {
        let api = get_api(preset);
        let is_free = self.id.ends_with(":free") || self.id.ends_with("-free");
        ModelFacts {
            context_window: Some(self.context_window).filter(|tokens| *tokens > 0),
            output_cap: Some(self.max_tokens).filter(|tokens| *tokens > 0),
            price: self.cost.to_price().or(is_free.then(Price::default)),
            reasoning_levels: Some(self.list_reasoning_levels(preset)),
            accepts_images: Some(self.input.iter().any(|kind| kind == "image")),
            quirks: Some(self.to_quirks(api)).filter(|quirks| *quirks != QuirkSettings::default()),
        }
    }

    /// Returns the chat format that turns reasoning on and off, if the model has one.
    fn find_reasoning_switch(&self) -> Option<ReasoningFormat> {
        match self.compat.thinking_format.as_str() {
            "deepseek" | "zai" => Some(ReasoningFormat::ThinkingType),
            "together" => Some(ReasoningFormat::ReasoningEnabled),
            _ => None,
        }
    }

    fn list_reasoning_levels(&self, preset: &Preset) -> Vec<Reasoning> {
        let api = get_api(preset);
        let has_switch = self.find_reasoning_switch().is_some();
        let takes_effort = self.compat.supports_reasoning_effort != Some(false);
        if !self.reasoning || !takes_effort && !has_switch {
            return Vec::new();
        }
        let is_plain_effort = matches!(api, Api::OpenaiChat | Api::OpenaiResponses) && !has_switch;
        let is_supported = |level: &Reasoning| match (*level, self.thinking_level_map.get(level.as_str())) {
            (_, Some(None)) => false,
            // OpenRouter translates the effort `none` for every model whose reasoning is optional.
            (Reasoning::Off, None) if preset.name == "openrouter" => true,
            (Reasoning::Off, value) if is_plain_effort => value.and_then(Option::as_deref) == Some("none"),
            // The source omits that this model rejects a budget of 0.
            (Reasoning::Off, _) => !self.id.starts_with("gemini-2.5-pro"),
            // A single level makes the protocol send the switch without an effort.
            (level, _) if !takes_effort => level == Reasoning::High,
            (Reasoning::Minimal, _) if api == Api::Anthropic || self.api == "anthropic-messages" => false,
            // The level's own name is sent, so an alias of another level would be rejected.
            (level, Some(Some(value))) => value.eq_ignore_ascii_case(level.as_str()) || !is_level_name(value),
            (level, None) => level <= Reasoning::High,
        };
        Reasoning::ALL.into_iter().filter(is_supported).collect()
    }

    fn to_quirks(&self, api: Api) -> QuirkSettings {
        let mut quirks = QuirkSettings::default();
        match api {
            Api::Anthropic => quirks.thinking_budget = Some(!self.compat.force_adaptive_thinking),
            Api::Gemini => quirks.thinking_budget = Some(self.compat.thinking_config == "budget"),
            Api::OpenaiResponses => quirks.reasons = Some(self.reasoning),
            Api::OpenaiChat => {
                quirks.reasoning_format = self.find_reasoning_switch();
                quirks.requires_reasoning_content = self.compat.requires_reasoning_content_on_assistant_messages;
                quirks.max_completion_tokens =
                    (self.compat.max_tokens_field == "max_completion_tokens").then_some(true);
            }
        }
        quirks
    }
}

fn is_level_name(name: &str) -> bool {
    Reasoning::ALL.iter().any(|level| level.as_str().eq_ignore_ascii_case(name))
}

impl SourceCost {
    /// The source writes an unknown price as 0 or as a negative number.
    fn to_price(&self) -> Option<Price> {
        let keep_known = |rate: f64| Some(rate).filter(|rate| *rate > 0.0);
        let to_tier =
            |tier: &Self| Some(PriceTier { above_input_tokens: tier.input_tokens_above, price: tier.to_price()? });
        Some(Price {
            input: keep_known(self.input)?,
            output: keep_known(self.output)?,
            cached: keep_known(self.cache_read),
            cache_written: keep_known(self.cache_write),
            tiers: self.tiers.iter().filter_map(to_tier).collect(),
        })
    }
}
