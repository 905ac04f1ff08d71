//! Converts a request's messages into a history that any provider accepts. Every protocol encodes this form.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::model::{Api, Endpoint, Request};
use crate::{Image, ImageAttachment, Message, Part, ToolCall, ToolResult};

/// The field of a reasoning signature that holds the hash of the request that produced it.
pub(super) const PREFIX_FIELD: &str = "prefixHash";
const OPENING_TEXT: &str = "(The conversation begins.)";
const CLOSING_TEXT: &str = "(Go on.)";
const BLANK_RESULT_TEXT: &str = "(no output)";
const OMITTED_IMAGE_TEXT: &str = "(The image is omitted: this model does not accept images.)";
const SHORT_CALL_ID_LENGTH: usize = 9;

/// A history that ends with user input, has no blank text, and has unique call ids.
pub(super) struct History<'a> {
    pub items: Vec<Item<'a>>,
    /// Whether user and assistant messages must alternate. If so, the first item is user input.
    pub alternates: bool,
    /// The hash of the system prompt, the tools and `items`, if the model binds reasoning to them.
    pub prefix_hash: Option<String>,
}

pub(super) enum Item<'a> {
    Text(Cow<'a, str>),
    Image { caption: &'a str, image: &'a Image },
    Assistant(Vec<AssistantPart<'a>>),
    ToolResult(ResultItem<'a>),
}

pub(super) enum AssistantPart<'a> {
    Text(&'a str),
    /// Reasoning of the model that receives the request. Other models' reasoning is never replayed.
    Reasoning {
        text: &'a str,
        signature: &'a Value,
    },
    Call {
        id: Cow<'a, str>,
        name: &'a str,
        arguments: Cow<'a, Value>,
    },
}

pub(super) struct ResultItem<'a> {
    pub call_id: Cow<'a, str>,
    pub name: &'a str,
    pub text: Cow<'a, str>,
    pub images: &'a [Image],
    pub is_error: bool,
}

struct Builder<'a> {
    endpoint: &'a Endpoint,
    model_id: String,
    omit_reasoning: bool,
    items: Vec<Item<'a>>,
    hasher: Option<Box<Xxh3>>,
    /// The number of calls so far with each stored id. Some servers number calls from zero in every reply.
    call_id_counts: HashMap<&'a str, u64>,
}

impl<'a> History<'a> {
    pub fn build(endpoint: &'a Endpoint, request: &'a Request) -> Self {
        let alternates = matches!(endpoint.api, Api::Anthropic | Api::Gemini)
            || endpoint.quirks.alternating_roles
            || request.merge_roles;
        let mut builder = Builder {
            endpoint,
            model_id: endpoint.id(),
            omit_reasoning: request.omit_reasoning,
            items: Vec::with_capacity(request.messages.len() + 1),
            hasher: endpoint.quirks.binds_reasoning.then(|| hash_preamble(request, alternates)),
            call_id_counts: HashMap::new(),
        };
        for message in &request.messages {
            if alternates && builder.items.is_empty() && matches!(**message, Message::Assistant { .. }) {
                builder.push(Item::Text(OPENING_TEXT.into()));
            }
            builder.add_message(message);
        }
        if matches!(builder.items.last(), None | Some(Item::Assistant(_))) {
            builder.push(Item::Text(CLOSING_TEXT.into()));
        }
        Self { prefix_hash: builder.format_hash(), items: builder.items, alternates }
    }
}

impl<'a> Builder<'a> {
    fn add_message(&mut self, message: &'a Message) {
        match message {
            Message::User { text } if text.trim().is_empty() => {}
            Message::User { text } => self.push(Item::Text(text.into())),
            Message::Image(ImageAttachment { caption, image }) if self.endpoint.accepts_images => {
                self.push(Item::Image { caption, image });
            }
            Message::Image(attachment) => {
                self.push(Item::Text(format!("{} {OMITTED_IMAGE_TEXT}", attachment.caption).into()))
            }
            Message::ToolResult(result) => self.add_result(result),
            Message::Assistant { content, model } => self.add_reply(content, model.as_deref()),
        }
    }

    fn add_result(&mut self, result: &'a ToolResult) {
        let mut text = Cow::from(if result.text.trim().is_empty() { BLANK_RESULT_TEXT } else { &result.text });
        let mut images = &result.images[..];
        if !images.is_empty() && !self.endpoint.accepts_images {
            text = format!("{text}\n{OMITTED_IMAGE_TEXT}").into();
            images = &[];
        }
        let call_id = self.map_call_id(&result.call_id);
        self.push(Item::ToolResult(ResultItem {
            call_id,
            name: &result.name,
            text,
            images,
            is_error: result.is_error,
        }));
    }

    fn add_reply(&mut self, content: &'a [Part], author: Option<&str>) {
        let replays_reasoning = !self.omit_reasoning && author == Some(&self.model_id);
        // A message's `phase` is not reasoning, so every model of the provider that wrote it can read it.
        let author_provider = author.and_then(|id| id.split_once('/')).map(|(provider, _)| provider);
        let replays_phase = !self.omit_reasoning && author_provider == Some(&self.endpoint.provider);
        let mut parts = Vec::with_capacity(content.len());
        for part in content {
            match part {
                Part::Text { text } if !text.trim().is_empty() => parts.push(AssistantPart::Text(text)),
                Part::Reasoning { text, signature: Some(signature) }
                    if (replays_reasoning && self.is_valid(signature))
                        || (replays_phase && signature["phase"].is_string()) =>
                {
                    parts.push(AssistantPart::Reasoning { text, signature });
                }
                Part::ToolCall(call) => parts.push(self.convert_call(call)),
                Part::Text { .. } | Part::Reasoning { .. } => {}
            }
        }
        // Providers reject reasoning that no text or call follows. Only Gemini signs the end of a reply.
        let last_output = parts.iter().rposition(|part| !matches!(part, AssistantPart::Reasoning { .. }));
        let Some(last_output) = last_output else { return };
        if self.endpoint.api != Api::Gemini {
            parts.truncate(last_output + 1);
        }
        self.push(Item::Assistant(parts));
    }

    /// Bound reasoning is valid only if everything before it is what the model saw when it wrote the reasoning.
    fn is_valid(&self, signature: &Value) -> bool {
        self.format_hash().is_none_or(|hash| signature[PREFIX_FIELD] == hash)
    }

    fn convert_call(&mut self, call: &'a ToolCall) -> AssistantPart<'a> {
        *self.call_id_counts.entry(&call.id).or_default() += 1;
        // Servers reject arguments that are not an object. The call's result tells the model what was wrong.
        let arguments = match &call.arguments {
            Value::Object(_) => Cow::Borrowed(&call.arguments),
            _ => Cow::Owned(serde_json::json!({})),
        };
        AssistantPart::Call { id: self.map_call_id(&call.id), name: &call.name, arguments }
    }

    /// Returns the wire id of the latest call whose stored id is `id`.
    fn map_call_id(&self, id: &'a str) -> Cow<'a, str> {
        let count = self.call_id_counts.get(id).copied().unwrap_or(1);
        let is_short = id.len() == SHORT_CALL_ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if count == 1 && (is_short || !self.endpoint.quirks.short_call_ids) {
            return id.into();
        }
        format!("{:016x}", xxh3_64_with_seed(id.as_bytes(), count))[..SHORT_CALL_ID_LENGTH].to_owned().into()
    }

    fn push(&mut self, item: Item<'a>) {
        if let Some(hasher) = &mut self.hasher {
            hash_item(hasher, &item);
        }
        self.items.push(item);
    }

    fn format_hash(&self) -> Option<String> {
        self.hasher.as_ref().map(|hasher| format!("{:016x}", hasher.digest()))
    }
}

fn hash_preamble(request: &Request, alternates: bool) -> Box<Xxh3> {
    let mut hasher = Box::new(Xxh3::new());
    hash_fields(&mut hasher, &[if alternates { "alternating" } else { "plain" }, &request.system]);
    for tool in &request.tools {
        hash_fields(&mut hasher, &[&tool.name, &tool.description, tool.parameters.to_portable().get()]);
    }
    hasher
}

fn hash_item(hasher: &mut Xxh3, item: &Item<'_>) {
    match item {
        Item::Text(text) => hash_fields(hasher, &["user", text]),
        Item::Image { caption, image } => hash_fields(hasher, &["image", caption, &image.data]),
        Item::ToolResult(result) => {
            hash_fields(hasher, &[if result.is_error { "error" } else { "result" }, &result.call_id, &result.text]);
            result.images.iter().for_each(|image| hash_fields(hasher, &[&image.data]));
        }
        Item::Assistant(parts) => {
            for part in parts {
                match part {
                    AssistantPart::Text(text) => hash_fields(hasher, &["assistant", text]),
                    AssistantPart::Reasoning { text, .. } => hash_fields(hasher, &["reasoning", text]),
                    AssistantPart::Call { id, name, arguments } => {
                        hash_fields(hasher, &["call", id, name, &arguments.to_string()]);
                    }
                }
            }
        }
    }
}

fn hash_fields(hasher: &mut Xxh3, fields: &[&str]) {
    for field in fields {
        hasher.update(&(field.len() as u64).to_le_bytes());
        hasher.update(field.as_bytes());
    }
}
