//! The models that the strict server serves.
//!
//! Sources: pi-ai `providers/data/*.json` and litellm `model_prices_and_context_window_backup.json`. Where they
//! disagree on an output limit, the larger one applies. DeepSeek's efforts are from
//! <https://api-docs.deepseek.com/guides/thinking_mode>.

use super::Provider::{self, Anthropic, DeepSeek, Gemini, Mistral, OpenAiChat, OpenAiResponses};

pub struct Model {
    pub id: &'static str,
    pub providers: &'static [Provider],
    pub max_output_tokens: u64,
    /// The accepted efforts or thinking levels, separated by spaces. Empty if the model takes a token budget.
    pub efforts: &'static str,
}

const OPENAI: &[Provider] = &[OpenAiResponses, OpenAiChat];
const DEEPSEEK_EFFORTS: &str = "minimal low medium high xhigh max ultra";

pub const MODELS: &[Model] = &[
    Model::new("claude-sonnet-5-6", &[Anthropic], 128_000, "low medium high xhigh max"),
    Model::new("claude-haiku-4-5", &[Anthropic], 64_000, ""),
    Model::new("gpt-6.2-sol", OPENAI, 128_000, "low medium high xhigh max"),
    Model::new("gpt-6-sol", OPENAI, 128_000, "none low medium high xhigh max"),
    Model::new("gpt-5.5", OPENAI, 128_000, "none low medium high xhigh"),
    Model::new("gemini-4-argon", &[Gemini], 1_048_576, "low medium high"),
    Model::new("gemini-2.5-pro", &[Gemini], 65_536, ""),
    Model::new("deepseek-v4-pro", &[DeepSeek], 393_216, DEEPSEEK_EFFORTS),
    Model::new("deepseek-flash", &[DeepSeek], 393_216, DEEPSEEK_EFFORTS),
    Model::new("mistral-large-latest", &[Mistral], 262_144, "low medium high"),
    Model::new("mistral-medium-latest", &[Mistral], 262_144, "none high"),
];

impl Model {
    const fn new(
        id: &'static str,
        providers: &'static [Provider],
        max_output_tokens: u64,
        efforts: &'static str,
    ) -> Self {
        Self { id, providers, max_output_tokens, efforts }
    }

    /// True for the older generation of Claude and of Gemini, whose other rules differ too.
    pub fn uses_thinking_budget(&self) -> bool {
        self.efforts.is_empty()
    }
}
