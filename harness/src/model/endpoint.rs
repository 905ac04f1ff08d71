//! The address, credentials and properties of one model.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiKey, ModelError, NetworkSettings, Price, Quirks, Reasoning, Request};

/// One model at one provider.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// The provider's name, for messages and transcripts.
    pub provider: String,
    /// The wire protocol.
    pub api: Api,
    /// The URL that the protocol's paths are added to. Its query is kept.
    pub base_url: String,
    /// The provider's name for the model.
    pub model: String,
    /// The key, if the provider needs one.
    pub key: Option<ApiKey>,
    /// Supplies the key for each request, in place of `key`.
    pub credentials: Option<Arc<dyn CredentialSource>>,
    /// The header that carries the bare key, in place of the protocol's header.
    pub key_header: Option<String>,
    /// The path that checks a key, for a provider whose list of models needs none.
    pub key_check_path: Option<String>,
    /// Additional headers, which replace the protocol's headers of the same name. Their values can be secrets.
    pub headers: Vec<(String, ApiKey)>,
    /// The maximum number of tokens in a request and its reply together.
    pub context_window: u64,
    /// The output limit to send. `None` leaves it to the provider where the protocol allows.
    pub max_output_tokens: Option<u64>,
    /// The largest output limit that the model accepts, if known.
    pub output_cap: Option<u64>,
    /// The requested reasoning level. `None` leaves it to the provider.
    pub reasoning: Option<Reasoning>,
    /// The levels that the model accepts, if known. The list is empty if the model takes no level.
    pub reasoning_levels: Option<Vec<Reasoning>>,
    /// If false, images are replaced by a note.
    pub accepts_images: bool,
    /// The price of tokens, if known.
    pub price: Option<Price>,
    /// The maximum time for which the server may send nothing.
    pub stall_timeout: Duration,
    /// The maximum number of retries after a transient failure.
    pub max_retries: u32,
    /// The proxy and the trusted certificates.
    pub network: NetworkSettings,
    /// The server's differences from the plain protocol.
    pub quirks: Quirks,
}

/// Supplies a key that can change between requests, such as an OAuth access token.
#[async_trait]
pub trait CredentialSource: Debug + Send + Sync {
    /// Returns the key for the next request. After HTTP 401 it is called again with the `rejected_key`, and the
    /// request is sent once more if the result differs.
    async fn get_key(&self, rejected_key: Option<&ApiKey>) -> Result<Option<ApiKey>, ModelError>;
}

/// A wire protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    /// OpenAI's chat completions, which most other servers also implement.
    OpenaiChat,
    /// OpenAI's Responses.
    OpenaiResponses,
    /// Anthropic's messages.
    Anthropic,
    /// Google's Gemini.
    Gemini,
}

impl Endpoint {
    /// Creates an endpoint with no key and conservative defaults.
    pub fn new(api: Api, base_url: impl Into<String>, model: impl Into<String>) -> Self {
        let model = model.into();
        Self {
            provider: "custom".into(),
            api,
            base_url: base_url.into(),
            key: None,
            credentials: None,
            key_header: None,
            key_check_path: None,
            headers: Vec::new(),
            context_window: 128_000,
            max_output_tokens: None,
            output_cap: None,
            reasoning: None,
            reasoning_levels: None,
            accepts_images: true,
            price: None,
            stall_timeout: Duration::from_mins(5),
            max_retries: 5,
            network: NetworkSettings::default(),
            quirks: Quirks::infer(api, &model),
            model,
        }
    }

    /// `provider/model`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.provider, self.model)
    }

    /// Returns `base_url` without its password and query, which can be secrets.
    pub fn format_url(&self) -> String {
        let Ok(mut url) = reqwest::Url::parse(&self.base_url) else { return self.base_url.clone() };
        url.set_query(None);
        // This fails only for a URL that cannot have a password.
        let _ = url.set_password(None);
        url.into()
    }

    /// Returns the accepted level that is nearest to the requested one. `None` means that no level is sent.
    pub fn resolve_reasoning(&self) -> Option<Reasoning> {
        match &self.reasoning_levels {
            Some(levels) => self.reasoning?.clamp_to(levels),
            None => self.reasoning,
        }
    }

    pub(super) fn resolve_reasoning_for(&self, request: &Request) -> Option<Reasoning> {
        if request.minimize_reasoning {
            return Reasoning::Off.clamp_to(self.reasoning_levels.as_deref().unwrap_or_default()).or_else(|| {
                // Without a list of levels, only the user's own choice is known to be accepted.
                self.resolve_reasoning()
            });
        }
        self.resolve_reasoning()
    }

    /// Returns the output limit to send with `request`, if either the settings or the request have one.
    pub(super) fn resolve_output_limit(&self, request: &Request) -> Option<u64> {
        let Some(requested_limit) = request.max_output_tokens else { return self.max_output_tokens };
        Some(requested_limit.min(self.max_output_tokens.or(self.output_cap).unwrap_or(u64::MAX)))
    }
}
