//! Provider-independent types for the input and output of a model.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One item of a model's context.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
pub enum Message {
    /// A prompt, or context that an extension added.
    User {
        /// The text of the prompt or context.
        text: String,
    },
    /// An image that belongs to the preceding prompt.
    #[serde(rename = "picture")]
    Image(ImageAttachment),
    /// A reply.
    Assistant {
        /// The parts of the reply, in the order in which they were generated.
        content: Vec<Part>,
        /// The model that generated the reply; `None` if the harness appended it.
        model: Option<String>,
    },
    /// The answer to a tool call.
    ToolResult(ToolResult),
}

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Part {
    /// Text for the reader.
    Text {
        /// The text.
        text: String,
    },
    /// The model's reasoning.
    Reasoning {
        /// The readable part, which may be empty.
        text: String,
        /// The data that the provider requires when the reasoning is sent back. `None` if the reasoning is incomplete.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signature: Option<Value>,
    },
    /// A request to run a tool.
    ToolCall(ToolCall),
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Pairs the call with its result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// An object, or the raw text as a string when the model wrote anything else.
    pub arguments: Value,
}

/// The result of a tool call, as the model receives it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    /// The id of the tool call.
    pub call_id: String,
    /// The tool's name.
    pub name: String,
    /// The output, or the error.
    pub text: String,
    /// The images in the output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    /// Whether the call failed or was refused.
    pub is_error: bool,
}

/// An encoded image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// For example `image/png`.
    pub media_type: String,
    /// The file, in base64.
    pub data: String,
}

/// An image with a caption, attached to a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageAttachment {
    /// The text that identifies the image to the model.
    pub caption: String,
    /// The image data.
    #[serde(flatten)]
    pub image: Image,
}

/// What one or more model requests consumed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    /// Every token of the request, cached or not.
    pub input: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached: u64,
    /// The part of `input` that was written to the provider's cache.
    pub cache_written: u64,
    /// Tokens generated, reasoning included.
    pub output: u64,
    /// US dollars, where the price is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    /// Whether `input` includes an estimate, because the server reported no count.
    #[serde(rename = "inputEstimated", skip_serializing_if = "std::ops::Not::not")]
    pub is_input_estimated: bool,
}

impl Image {
    /// The maximum base64 size of all images in one request. Providers reject a request of over 20 or 32 MB.
    pub const MAX_BYTES_PER_REQUEST: usize = 16_000_000;
    /// The maximum number of images in one request. Providers reject more than 100.
    pub const MAX_COUNT_PER_REQUEST: usize = 50;
}

impl Usage {
    /// Returns the sum of input and output tokens.
    pub fn total_tokens(&self) -> u64 {
        self.input.saturating_add(self.output)
    }

    /// Returns `input` if the server reported it. An estimate says nothing about the server's tokenizer or window.
    pub(crate) fn get_reported_input(&self) -> Option<u64> {
        (self.input > 0 && !self.is_input_estimated).then_some(self.input)
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input = self.input.saturating_add(other.input);
        self.cached = self.cached.saturating_add(other.cached);
        self.cache_written = self.cache_written.saturating_add(other.cache_written);
        self.output = self.output.saturating_add(other.output);
        self.cost = self.cost.into_iter().chain(other.cost).reduce(|a, b| a + b);
        self.is_input_estimated = self.is_input_estimated || other.is_input_estimated;
    }
}

/// The field of a reasoning signature that marks the reasoning as hidden from the user.
const HIDDEN_FIELD: &str = "hidden";

impl Part {
    /// Creates a text part.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    /// Concatenates the text parts of `parts`.
    pub fn concat_text(parts: &[Self]) -> String {
        let texts = parts.iter().filter_map(|part| match part {
            Self::Text { text } => Some(text.as_str()),
            Self::Reasoning { .. } | Self::ToolCall(_) => None,
        });
        texts.collect()
    }

    /// Returns the readable reasoning of this part, unless [`crate::Step::hide_reasoning`] applied to its reply.
    pub fn get_visible_reasoning(&self) -> Option<&str> {
        match self {
            Self::Reasoning { text, signature }
                if signature.as_ref().is_none_or(|fields| fields[HIDDEN_FIELD] != true) =>
            {
                Some(text)
            }
            _ => None,
        }
    }

    /// Signed reasoning keeps its text, because the provider checks the text against the signature.
    pub(crate) fn hide_reasoning(&mut self) {
        match self {
            Self::Reasoning { signature: Some(Value::Object(fields)), .. } => {
                _ = fields.insert(HIDDEN_FIELD.into(), true.into())
            }
            Self::Reasoning { text, .. } => text.clear(),
            Self::Text { .. } | Self::ToolCall(_) => {}
        }
    }

    /// Iterates over the tool calls in `parts`.
    pub fn iter_tool_calls(parts: &[Self]) -> impl Iterator<Item = &ToolCall> {
        parts.iter().filter_map(|part| match part {
            Self::ToolCall(call) => Some(call),
            Self::Text { .. } | Self::Reasoning { .. } => None,
        })
    }
}

impl ToolCall {
    /// Creates a call from unparsed `arguments`. Text that is not a JSON object, or is nested too deeply, is kept as a
    /// string.
    pub fn parse(id: String, name: String, arguments: String) -> Self {
        let arguments = match serde_json::from_str::<Value>(&arguments) {
            Ok(value) if value.is_object() && is_storable(&value) => value,
            _ => Value::String(arguments),
        };
        Self { id, name, arguments }
    }

    pub(crate) fn to_result(&self, text: String, is_error: bool) -> ToolResult {
        ToolResult { call_id: self.id.clone(), name: self.name.clone(), text, images: Vec::new(), is_error }
    }
}

/// The JSON parser stops at 128 levels, so an entry with a much deeper value could be written but never read.
pub(crate) const MAX_NESTING_DEPTH: usize = 100;

pub(crate) fn is_storable(value: &Value) -> bool {
    fn is_within_depth(value: &Value, max_depth: usize) -> bool {
        match value {
            Value::Array(items) => max_depth > 0 && items.iter().all(|item| is_within_depth(item, max_depth - 1)),
            Value::Object(fields) => {
                max_depth > 0 && fields.values().all(|field| is_within_depth(field, max_depth - 1))
            }
            _ => true,
        }
    }
    is_within_depth(value, MAX_NESTING_DEPTH)
}

/// The harness has no tokenizer, so it estimates token counts from byte counts.
pub(crate) const BYTES_PER_TOKEN: usize = 4;
const IMAGE_TOKENS: usize = 1600;
const FRAMING_TOKENS: usize = 4;

impl Message {
    /// Whether the message belongs to a prompt, and not to a reply or its tool calls.
    pub fn is_from_user(&self) -> bool {
        matches!(self, Self::User { .. } | Self::Image(_))
    }

    pub(crate) fn images(&self) -> &[Image] {
        match self {
            Self::Image(attachment) => std::slice::from_ref(&attachment.image),
            Self::ToolResult(result) => &result.images,
            Self::User { .. } | Self::Assistant { .. } => &[],
        }
    }

    /// Estimates the number of tokens that the message takes in a request.
    pub fn estimate_tokens(&self) -> u64 {
        let bytes = match self {
            Self::User { text } => text.len(),
            Self::Image(attachment) => attachment.caption.len() + IMAGE_TOKENS * BYTES_PER_TOKEN,
            Self::Assistant { content, .. } => content.iter().map(count_part_bytes).sum(),
            Self::ToolResult(result) => result.text.len() + result.images.len() * IMAGE_TOKENS * BYTES_PER_TOKEN,
        };
        (bytes / BYTES_PER_TOKEN + FRAMING_TOKENS) as u64
    }
}

fn count_part_bytes(part: &Part) -> usize {
    match part {
        Part::Text { text } => text.len(),
        // Most providers drop earlier reasoning from the context.
        Part::Reasoning { .. } => 0,
        Part::ToolCall(call) => call.name.len() + call.arguments.to_string().len(),
    }
}
