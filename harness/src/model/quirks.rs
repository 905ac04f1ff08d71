//! The differences between servers that share a protocol.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Api;

/// Defines [`Quirks`] and its partial form, [`QuirkSettings`], from one list of fields.
macro_rules! define_quirks {
    ($($(#[$documentation:meta])* $field:ident: $type:ty,)*) => {
        /// The request fields and rules that only some servers have.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct Quirks {
            $($(#[$documentation])* pub $field: $type,)*
        }

        /// Overrides of [`Quirks`]. A field that is `None` keeps its value.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", default, deny_unknown_fields)]
        pub struct QuirkSettings {
            $(
                $(#[$documentation])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
        }

        impl QuirkSettings {
            /// Returns `quirks` with these overrides applied.
            pub(super) fn apply_to(self, quirks: Quirks) -> Quirks {
                Quirks { $($field: self.$field.unwrap_or(quirks.$field),)* }
            }
        }
    };
}

define_quirks! {
    /// Chat: the output limit is `max_completion_tokens`, not `max_tokens`.
    max_completion_tokens: bool,
    /// Anthropic and chat: caching is requested with `cache_control`.
    cache_control: bool,
    /// Chat and Responses: requests carry `prompt_cache_key`.
    cache_key: bool,
    /// Anthropic and Gemini: the model takes a budget of thinking tokens, not a level.
    thinking_budget: bool,
    /// Anthropic and Responses: the model reasons even when no level is set.
    reasons: bool,
    /// Chat: the fields that set the reasoning level.
    reasoning_format: ReasoningFormat,
    /// Chat: a request with tools must turn reasoning off.
    tools_exclude_reasoning: bool,
    /// Chat: every earlier assistant message must have `reasoning_content`.
    requires_reasoning_content: bool,
    /// Reasoning is valid only after the system prompt, tools and messages that preceded it originally.
    binds_reasoning: bool,
    /// Chat and Responses: user and assistant messages must alternate.
    alternating_roles: bool,
    /// Tool call ids must be nine letters and digits.
    short_call_ids: bool,
    /// Chat: the server accepts `stream_options`.
    stream_options: bool,
    /// Gemini: a tool's images go inside its function response.
    nested_tool_images: bool,
    /// The maximum number of tools in one request.
    max_tools: usize,
    /// The strongest mechanism that constrains a reply to a schema.
    structured_output: StructuredOutput,
    /// Responses: the key is a ChatGPT plan's token, which allows no output limit and needs tools in a namespace.
    chatgpt_plan: bool,
}

/// The fields of a chat request that set the reasoning level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReasoningFormat {
    /// `reasoning_effort` alone.
    Effort,
    /// `thinking.type` turns reasoning on or off.
    ThinkingType,
    /// `reasoning.enabled` turns reasoning on or off.
    ReasoningEnabled,
}

/// A mechanism that constrains a reply to a schema, from strongest to weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StructuredOutput {
    /// The provider's own JSON Schema mode.
    Native,
    /// A forced call of a tool whose parameters are the schema.
    Tool,
    /// An instruction in the prompt.
    Prompt,
}

impl Quirks {
    /// Returns the quirks that follow from the protocol and the model's family, which its name shows.
    /// They hold through any gateway, and for models that are newer than the catalog.
    pub fn infer(api: Api, model: &str) -> Self {
        let model = model.to_lowercase();
        let has_any = |parts: &[&str]| parts.iter().any(|part| model.contains(part));
        let is_claude = model.contains("claude");
        let is_claude_5_or_later = is_claude && !has_any(&["claude-3", "opus-4", "sonnet-4", "haiku-4"]);
        let is_openai_reasoner = has_any(&["gpt-5", "gpt-6", "gpt-7"]);
        let is_openai = model.starts_with("gpt-") && !model.contains("oss");
        // A hosted DeepSeek model has no namespace or tag in its name, unlike one that is served from open weights.
        let is_deepseek = model.starts_with("deepseek") && !model.contains(':');
        let is_mistral = has_any(&["stral", "mixtral", "pixtral", "voxtral"]);
        let is_gemini_2 = has_any(&["gemini-1", "gemini-2"]);
        Self {
            max_completion_tokens: is_openai,
            cache_control: api == Api::Anthropic || model.contains("anthropic/"),
            cache_key: api == Api::OpenaiResponses || is_openai,
            thinking_budget: is_gemini_2,
            reasons: is_claude_5_or_later || is_openai_reasoner,
            reasoning_format: ReasoningFormat::Effort,
            tools_exclude_reasoning: is_openai && has_any(&["gpt-5.4", "gpt-5.5", "gpt-5.6", "gpt-6", "gpt-7"]),
            requires_reasoning_content: is_deepseek,
            binds_reasoning: api == Api::Anthropic || is_claude,
            alternating_roles: is_mistral,
            short_call_ids: is_mistral,
            stream_options: true,
            nested_tool_images: !is_gemini_2 && !model.contains("gemma"),
            max_tools: if api == Api::OpenaiChat && (is_openai || is_deepseek) { 128 } else { usize::MAX },
            structured_output: StructuredOutput::Native,
            chatgpt_plan: false,
        }
    }
}
