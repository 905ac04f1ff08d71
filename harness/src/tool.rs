//! Tools, which are the functions that a model can call.

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::{BoxError, Context, Image, Schema};

/// A function that a model can call. The arguments are validated against the schema before `call` runs.
///
/// ```
/// use agentd_harness::{BoxError, Context, Tool, ToolOutput, ToolSpec, async_trait};
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Arguments {
///     text: String,
/// }
///
/// struct CountWords;
///
/// #[async_trait]
/// impl Tool for CountWords {
///     fn spec(&self) -> ToolSpec {
///         ToolSpec::new::<Arguments>("count_words", "Count the words in a text.")
///     }
///
///     async fn call(&self, _: &Context, arguments: serde_json::Value) -> Result<ToolOutput, BoxError> {
///         let Arguments { text } = serde_json::from_value(arguments)?;
///         Ok(text.split_whitespace().count().to_string().into())
///     }
/// }
/// ```
#[async_trait]
pub trait Tool: Send + Sync + 'static {
    /// Returns the description of the tool that is sent to the model.
    fn spec(&self) -> ToolSpec;

    /// Returns the effects of a call, which gates read through [`Context::get_tool_effects`].
    fn effects(&self) -> ToolEffects {
        ToolEffects::UNDECLARED
    }

    /// Returns whether the tool is offered when no active set is configured.
    fn is_active_by_default(&self) -> bool {
        true
    }

    /// Returns whether the tool overrides another tool of the same name. Otherwise a duplicate name is an error.
    /// The overriding tool also inherits the effects of the overridden tool, so that the same checks apply.
    fn overrides_existing_tool(&self) -> bool {
        false
    }

    /// Returns the third party that provides the tool, such as an MCP server.
    fn provider(&self) -> Option<&str> {
        None
    }

    /// Runs the call. An error is sent to the model as the result. An interrupt drops the future.
    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError>;
}

/// The effects that a tool declares, so that gates need not recognize tools by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ToolEffects {
    /// The tool reads files.
    pub read: bool,
    /// The tool writes the file that its `path` argument names.
    pub write: bool,
    /// The tool runs programs in the call's sandbox. The argument `unconfined: true` requests to run without it.
    pub execute: bool,
    /// The tool can access the network.
    pub network: bool,
    /// The tool changes state that the host program manages, such as jobs or memories.
    pub host_state: bool,
}

impl ToolEffects {
    /// The default. Gates apply no check that is specific to an effect, and do not assume that the tool is read-only.
    pub const UNDECLARED: Self = Self { read: false, write: false, execute: false, network: false, host_state: false };
    /// The tool reads files, and has no other effect.
    pub const READ: Self = Self { read: true, ..Self::UNDECLARED };
    /// The tool writes the file that its `path` argument names.
    pub const WRITE: Self = Self { write: true, ..Self::UNDECLARED };
    /// The tool runs programs.
    pub const EXECUTE: Self = Self { execute: true, ..Self::UNDECLARED };
    /// The tool can access the network.
    pub const NETWORK: Self = Self { network: true, ..Self::UNDECLARED };
    /// The tool changes only state that the host program manages.
    pub const HOST_STATE: Self = Self { host_state: true, ..Self::UNDECLARED };

    /// Returns whether a call may change a project's files. A tool that declares no effect may.
    pub fn can_change_project(self) -> bool {
        self.write || self.execute || self == Self::UNDECLARED
    }

    /// Returns whether reading is the only declared effect.
    pub fn is_read_only(self) -> bool {
        self == Self::READ
    }
}

impl std::ops::BitOr for ToolEffects {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            read: self.read || other.read,
            write: self.write || other.write,
            execute: self.execute || other.execute,
            network: self.network || other.network,
            host_state: self.host_state || other.host_state,
        }
    }
}

/// The description of a tool that is sent to the model.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
pub struct ToolSpec {
    /// The name by which the model calls the tool.
    pub name: String,
    /// Explains what the tool does and when to use it.
    pub description: String,
    /// The JSON Schema of the arguments.
    pub parameters: Schema,
}

impl ToolSpec {
    /// Describes a tool whose arguments are an `A`. Field comments become descriptions.
    pub fn new<A: JsonSchema + 'static>(name: &str, description: &str) -> Self {
        Self { name: name.into(), description: description.into(), parameters: Schema::of::<A>() }
    }
}

/// The result of a tool call.
#[derive(Clone, Debug, Default)]
pub struct ToolOutput {
    /// The text for the model. The tool must limit its size.
    pub text: String,
    /// The images for the model.
    pub images: Vec<Image>,
    /// Structured data for clients to display. It is not sent to the model.
    pub details: Value,
    /// Whether the tool ran and its operation failed.
    pub is_error: bool,
}

impl From<String> for ToolOutput {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl From<BoxError> for ToolOutput {
    fn from(error: BoxError) -> Self {
        Self { is_error: true, ..error.to_string().into() }
    }
}
