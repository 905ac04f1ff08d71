//! Routes a request to its provider and model, and reads the fields that every protocol has.

use serde_json::Value;

use super::models::{MODELS, Model};
use super::rule::{Violation, contains_word, define_rules, get_array, get_string};
use crate::ReceivedRequest;

define_rules! {
    /// The path is a provider's generation endpoint, the body is JSON and the provider serves the model.
    UNKNOWN_MODEL = "unknown-model", "pi-ai providers/data/*.json";
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Anthropic,
    OpenAiResponses,
    OpenAiChat,
    Gemini,
    DeepSeek,
    Mistral,
}

pub struct Request {
    pub provider: Provider,
    pub model: &'static Model,
    pub body: Value,
    pub beta_header: String,
    pub byte_count: usize,
}

pub struct Tool<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
    pub declaration: &'a Value,
}

impl Provider {
    pub const ALL: [Self; 6] =
        [Self::Anthropic, Self::OpenAiResponses, Self::OpenAiChat, Self::Gemini, Self::DeepSeek, Self::Mistral];

    /// The first path segment of the provider's base URL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAiResponses => "openai",
            Self::OpenAiChat => "openai-chat",
            Self::Gemini => "gemini",
            Self::DeepSeek => "deepseek",
            Self::Mistral => "mistral",
        }
    }

    pub(super) fn format_base_path(self) -> String {
        format!("/{}/{}", self.name(), if self == Self::Gemini { "v1beta" } else { "v1" })
    }

    /// Returns the path of the streaming endpoint, relative to the base URL.
    pub fn format_endpoint(self, model_id: &str) -> String {
        match self {
            Self::Anthropic => "/messages".into(),
            Self::OpenAiResponses => "/responses".into(),
            Self::Gemini => format!("/models/{model_id}:streamGenerateContent?alt=sse"),
            Self::OpenAiChat | Self::DeepSeek | Self::Mistral => "/chat/completions".into(),
        }
    }

    pub(super) fn from_path(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|provider| path.split('/').nth(1) == Some(provider.name()))
    }
}

impl Request {
    pub fn parse(received: &ReceivedRequest) -> Result<Self, Violation> {
        let path = &received.path;
        let body: Value = serde_json::from_slice(&received.body).unwrap_or_default();
        let build_violation = || UNKNOWN_MODEL.build_violation(format!("no model {} at `{path}`", body["model"]));
        let provider = Provider::from_path(path).ok_or_else(build_violation)?;
        let is_requested = |model: &&Model| {
            model.providers.contains(&provider)
                && *path == provider.format_base_path() + &provider.format_endpoint(model.id)
                && (provider == Provider::Gemini || body["model"] == model.id)
        };
        let model = MODELS.iter().find(is_requested).ok_or_else(build_violation)?;
        let beta_header = received.headers.get("anthropic-beta").map_or("", |value| value.to_str().unwrap()).into();
        Ok(Self { provider, model, body, beta_header, byte_count: received.body.len() })
    }

    pub fn list_tools(&self) -> Vec<Tool<'_>> {
        let entries = get_array(&self.body["tools"]).iter();
        let declarations: Vec<_> = match self.provider {
            Provider::Anthropic | Provider::OpenAiResponses => entries.collect(),
            Provider::Gemini => entries.flat_map(|entry| get_array(&entry["functionDeclarations"])).collect(),
            _ => entries.map(|entry| &entry["function"]).collect(),
        };
        declarations.into_iter().map(Tool::from_declaration).collect()
    }

    /// Returns the tool that the model must call. If any tool would do, that is the first.
    pub fn find_forced_tool(&self) -> Option<Tool<'_>> {
        let choice = &self.body["tool_choice"];
        let gemini_config = &self.body["toolConfig"]["functionCallingConfig"];
        let mode = [choice, &choice["type"], &gemini_config["mode"]].into_iter().find_map(Value::as_str)?;
        if !contains_word("any ANY required tool function", mode) {
            return None;
        }
        let names = [&choice["name"], &choice["function"]["name"], &gemini_config["allowedFunctionNames"][0]];
        let forced_name = names.into_iter().find_map(Value::as_str);
        self.list_tools().into_iter().find(|tool| forced_name.is_none_or(|name| name == tool.name))
    }

    pub fn find_output_schema(&self) -> Option<&Value> {
        self.body.pointer(match self.provider {
            Provider::Anthropic => "/output_config/format/schema",
            Provider::OpenAiResponses => "/text/format/schema",
            Provider::Gemini => "/generationConfig/responseJsonSchema",
            _ => "/response_format/json_schema/schema",
        })
    }
}

impl<'a> Tool<'a> {
    fn from_declaration(declaration: &'a Value) -> Self {
        let schema = ["input_schema", "parametersJsonSchema"].into_iter().find_map(|field| declaration.get(field));
        Self {
            name: get_string(&declaration["name"]),
            schema: schema.unwrap_or(&declaration["parameters"]),
            declaration,
        }
    }
}
