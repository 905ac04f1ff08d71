//! Model access: the [`Model`] trait, and its implementation over providers' HTTP protocols.

mod catalog;
mod endpoint;
mod error;
mod http;
mod price;
mod protocol;
mod quirks;
mod reasoning;
mod secrets;

use std::sync::Arc;

use async_trait::async_trait;

pub use catalog::{
    Catalog, CatalogError, CatalogImport, HeaderVariable, ModelSettings, ProviderSettings, strip_url_credentials,
};
pub use endpoint::{Api, CredentialSource, Endpoint};
pub use error::ModelError;
pub use http::{HttpModel, NetworkSettings, format_root_cause, http_client};
pub use price::{Price, PriceTier};
pub use quirks::{QuirkSettings, Quirks, ReasoningFormat, StructuredOutput};
pub use reasoning::Reasoning;
pub use secrets::{ApiKey, Secrets};

use crate::{BoxError, Message, Part, ToolSpec, Usage, Workspace};

/// A language model that answers requests.
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// Returns the model's name and size.
    fn info(&self) -> ModelInfo;

    /// Makes one attempt at a request, and reports the reply to `progress` as it arrives.
    async fn complete(&self, request: &Request, progress: &ProgressSink<'_>) -> Result<Response, ModelError>;

    /// Returns the optional features and limits of the model.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Returns a hash of the bytes that `request` is sent as. The session skips a repair that leaves the hash
    /// unchanged. With `None`, the model ignores [`Request::omit_reasoning`] and [`Request::merge_roles`].
    fn hash_request(&self, _request: &Request) -> Option<u64> {
        None
    }
}

/// Selects the model for each turn, so that a change of settings applies to a running session.
#[async_trait]
pub trait ModelSource: Send + Sync + 'static {
    /// Returns the model for the next turn. `None` lets turns run without a model. An error blocks the session, with
    /// its text as the reason.
    async fn resolve(&self, workspace: &Workspace) -> Result<Option<Arc<dyn Model>>, BoxError>;

    /// Returns the model called `name`, which need not be the session's.
    async fn resolve_by_name(&self, name: &str, _workspace: &Workspace) -> Result<Arc<dyn Model>, BoxError> {
        Err(format!("this session has no model named `{name}`").into())
    }

    /// Returns the keys to remove from tools' environments and results. The default is the presets' variables.
    fn get_secrets(&self, workspace: &Workspace) -> Secrets {
        Catalog::default().secrets_in(workspace)
    }

    /// Returns the error message for a turn that needs a model when none is configured.
    fn missing_model_message(&self) -> String {
        "no model is configured; set a provider's key variable, such as OPENAI_API_KEY".into()
    }
}

#[async_trait]
impl<M: Model + Clone> ModelSource for M {
    async fn resolve(&self, _: &Workspace) -> Result<Option<Arc<dyn Model>>, BoxError> {
        Ok(Some(Arc::new(self.clone())))
    }
}

/// A model's name and size.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    /// `provider/model`, as transcripts record it.
    pub id: String,
    /// The maximum number of tokens in a request and its reply together.
    pub context_window: u64,
    /// The maximum number of retries after a transient failure.
    pub max_retries: u32,
}

/// The optional features and limits of a model.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// If false, images in a request are not sent.
    pub accepts_images: bool,
    /// The maximum number of tools in one request.
    pub max_tools: usize,
    /// The strongest mechanism that constrains a reply to a schema.
    pub structured_output: StructuredOutput,
    /// Whether every response has a cost.
    pub has_price: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            accepts_images: true,
            max_tools: usize::MAX,
            structured_output: StructuredOutput::Prompt,
            has_price: false,
        }
    }
}

/// The input of one model request.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The system prompt.
    pub system: String,
    /// The conversation, oldest first.
    pub messages: Vec<Arc<Message>>,
    /// The tools that the model may call.
    pub tools: Vec<Arc<ToolSpec>>,
    /// A limit on the reply, below the model's own.
    pub max_output_tokens: Option<u64>,
    /// Constrains the reply. It is set only to a mechanism that [`Capabilities::structured_output`] allows.
    pub output_constraint: Option<OutputConstraint>,
    /// Requests the lowest reasoning level that the model is known to accept, instead of the session's.
    pub minimize_reasoning: bool,
    /// Identifies the conversation to a provider that routes requests to its prompt cache by key.
    pub cache_key: Option<Arc<str>>,
    /// Omits the reasoning of earlier replies.
    pub omit_reasoning: bool,
    /// Merges adjacent messages of one role, so that user and assistant messages alternate.
    pub merge_roles: bool,
}

/// A constraint on the form of a reply.
#[derive(Clone, Debug)]
pub enum OutputConstraint {
    /// The reply's text is a JSON value that matches the `parameters` of this specification.
    JsonSchema(Arc<ToolSpec>),
    /// The reply calls the tool with this name.
    ToolCall(String),
}

/// A complete reply.
#[derive(Clone, Debug, Default)]
pub struct Response {
    /// The text, reasoning and tool calls, in order.
    pub content: Vec<Part>,
    /// The tokens and cost of the request.
    pub usage: Usage,
    /// Whether the reply reached the output limit.
    pub truncated: bool,
}

/// An event of a request in progress.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// This exact body is being sent.
    Sending(&'a [u8]),
    /// A delta of the reply's text.
    Text(&'a str),
    /// A delta of the model's reasoning.
    Reasoning(&'a str),
    /// The request failed or was cancelled after it had consumed this usage. No [`Response`] follows.
    Billed(Usage),
}

/// Receives [`Progress`].
pub type ProgressSink<'a> = dyn Fn(Progress<'_>) + Send + Sync + 'a;
