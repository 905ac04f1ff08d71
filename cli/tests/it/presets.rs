//! The endpoints that the embedded catalog, the presets and settings resolve to, through the SDK.

use agentd_harness::Workspace;
use agentd_harness::model::Reasoning::{High, Low, Max, Medium, Off, Xhigh};
use agentd_harness::model::{Api, Catalog, Endpoint, ReasoningFormat, StructuredOutput, strip_url_credentials};
use serde_json::{Value, json};

fn resolve_with(provider: &str, settings: Value, name: &str) -> Endpoint {
    let catalog = Catalog::default().with(provider, serde_json::from_value(settings).unwrap());
    catalog.endpoint(name, &Workspace::new("/")).unwrap()
}

fn resolve(name: &str) -> Endpoint {
    Catalog::default().endpoint(name, &Workspace::new("/")).unwrap()
}

#[test]
fn every_listed_model_of_a_hosted_preset_has_a_line_in_the_table() {
    let catalog = Catalog::default();
    for (provider, _) in catalog.providers().filter(|(provider, _)| !catalog.is_local(provider)) {
        for model in catalog.list_models(provider).unwrap() {
            assert!(catalog.describe_model(provider, model).unwrap().output_cap.is_some(), "{provider}/{model}");
        }
    }
}

#[test]
fn a_prefix_of_a_models_name_has_no_price() {
    assert_eq!(resolve("anthropic/claude").price, None);
}

#[test]
fn reasoning_levels_are_those_that_the_model_accepts() {
    for (name, expected) in [
        ("anthropic/claude-sonnet-5-6", vec![Low, Medium, High, Xhigh, Max]),
        ("anthropic/claude-haiku-4-5", vec![Off, Low, Medium, High]),
        ("chatgpt/gpt-6.2-sol", vec![Low, Medium, High, Xhigh, Max]),
        ("deepseek/deepseek-flash", vec![Off, Low, High, Max]),
        ("moonshot/kimi-k2.6", vec![Off, High]),
        ("openai/gpt-4o", vec![]),
    ] {
        assert_eq!(resolve(name).reasoning_levels, Some(expected), "{name}");
    }
    assert!(!resolve("gemini/gemini-2.5-pro").reasoning_levels.unwrap().contains(&Off));
}

#[test]
fn quirks_are_layered_field_by_field() {
    let models = json!({ "deepseek-flash": { "quirks": { "maxTools": 3 } } });
    let settings = json!({ "quirks": { "maxTools": 5, "streamOptions": false }, "models": models });
    let quirks = resolve_with("deepseek", settings, "deepseek/deepseek-flash").quirks;
    assert_eq!(quirks.reasoning_format, ReasoningFormat::ThinkingType);
    assert_eq!(quirks.structured_output, StructuredOutput::Prompt);
    assert!(!quirks.stream_options);
    assert_eq!(quirks.max_tools, 3);
}

#[test]
fn a_providers_window_overrides_the_catalog_and_keeps_the_price() {
    let endpoint = resolve_with("openai", json!({ "contextWindow": 9 }), "OpenAI");
    assert_eq!(endpoint.context_window, 9);
    assert_eq!(endpoint.price, resolve("openai").price);
}

#[test]
fn a_gateways_model_has_its_vendors_levels_but_not_its_price() {
    let endpoint = resolve_with("gateway", json!({ "baseUrl": "u" }), "gateway/anthropic/claude-sonnet-5.6");
    assert_eq!(endpoint.reasoning_levels, resolve("anthropic").reasoning_levels);
    assert_eq!(endpoint.price, None);
}

#[test]
fn a_custom_url_keeps_only_a_primary_presets_protocol() {
    assert_eq!(resolve_with("xai", json!({ "baseUrl": "u" }), "xai/m").api, Api::OpenaiChat);
    assert_eq!(resolve_with("openai", json!({ "baseUrl": "u" }), "openai/m").api, Api::OpenaiResponses);
}

#[test]
fn a_bare_model_name_resolves_to_the_provider_that_lists_it() {
    assert_eq!(resolve("gpt-5.4").id(), "openai/gpt-5.4");
    let settings = json!({ "baseUrl": "u", "models": { "gpt-oss-120b": {} } });
    assert_eq!(resolve_with("own", settings, "gpt-oss-120b").provider, "own");
}

#[test]
fn only_credentials_are_stripped_from_a_url() {
    assert_eq!(strip_url_credentials("https://u:p@host/v1?api-key=k&v=1"), "https://host/v1?v=1");
    assert_eq!(strip_url_credentials("https://host"), "https://host");
}
