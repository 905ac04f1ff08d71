//! What a session has learned about a model's server, and how that changes its requests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{ToolRegistry, Turn};
use crate::model::{Model, Request, StructuredOutput};
use crate::{BoxError, Image, Message, ToolResult, ToolSpec};

/// The source of the state entry that stores the adaptations of each model.
pub(super) const STATE_SOURCE: &str = "model-adaptations";

/// Observations that cost little to make again, and so are kept only in memory.
#[derive(Default)]
pub(crate) struct ObservedLimits {
    /// The context window, if the server has shown a smaller one than the settings give.
    pub window: Option<u64>,
    /// The strongest mechanism that the server has not rejected.
    pub structured_output: Option<StructuredOutput>,
    /// The third-party tools of the last accepted request.
    pub accepted_tools: Vec<Arc<ToolSpec>>,
}

/// The changes that one model's requests need. They are stored in the transcript, so they outlive a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Adaptations {
    pub omit_reasoning: bool,
    pub merge_roles: bool,
    /// The keys of the messages whose images were rejected. A later image is still tried.
    pub rejected_images: BTreeSet<String>,
    /// The keys of the rejected tools. A tool is offered again once its definition changes.
    pub rejected_tools: BTreeSet<String>,
    /// The third-party tools beyond the model's limit on the number of tools.
    excess_tools: BTreeSet<String>,
    has_reported_no_images: bool,
}

impl Adaptations {
    pub fn load(turn: &Arc<Turn>, model: &dyn Model) -> Result<Self, BoxError> {
        Ok(load_all(turn)?.remove(&model.info().id).unwrap_or_default())
    }

    /// Loads the model's adaptations, and adds those that its capabilities imply for `request`. The user is told about
    /// each addition once.
    pub fn load_for_request(
        turn: &Arc<Turn>,
        model: &dyn Model,
        tool_registry: &ToolRegistry,
        request: &Request,
    ) -> Result<Self, BoxError> {
        let cx = turn.create_context(STATE_SOURCE);
        let model_id = model.info().id;
        let capabilities = model.capabilities();
        let stored = Self::load(turn, model)?;
        let mut adaptations = stored.clone();
        if !capabilities.accepts_images && !stored.has_reported_no_images && list_image_keys(request).next().is_some() {
            cx.warn(format!(
                "{model_id} does not accept images, so they are left out; `/model` selects another model."
            ))?;
            adaptations.has_reported_no_images = true;
        }
        let excess_count = request.tools.len().saturating_sub(capabilities.max_tools);
        let third_party_names =
            request.tools.iter().map(|tool| &tool.name).filter(|name| tool_registry.is_third_party(name));
        adaptations.excess_tools = third_party_names.rev().take(excess_count).cloned().collect();
        if !adaptations.excess_tools.is_subset(&stored.excess_tools) {
            cx.warn(format!(
                "{model_id} accepts at most {} tools, so these are left out: {}. Disable an MCP server to choose others.",
                capabilities.max_tools,
                Vec::from_iter(adaptations.excess_tools.iter().map(String::as_str)).join(", ")
            ))?;
        }
        if adaptations != stored {
            adaptations.clone().save(turn, model)?;
        }
        Ok(adaptations)
    }

    pub fn save(self, turn: &Arc<Turn>, model: &dyn Model) -> Result<(), BoxError> {
        let mut adaptations_by_model = load_all(turn)?;
        adaptations_by_model.insert(model.info().id, self);
        turn.create_context(STATE_SOURCE).save_state(Some(&adaptations_by_model))
    }

    pub fn record_accepted_tools(
        turn: &Turn,
        model: &dyn Model,
        tool_registry: &ToolRegistry,
        tools: &[Arc<ToolSpec>],
    ) {
        let third_party_tools: Vec<_> =
            tools.iter().filter(|tool| tool_registry.is_third_party(&tool.name)).cloned().collect();
        if !third_party_tools.is_empty() {
            turn.shared.observed_limits.lock().entry(model.info().id).or_default().accepted_tools = third_party_tools;
        }
    }

    pub fn apply(&self, mut request: Request) -> Request {
        request.omit_reasoning = self.omit_reasoning;
        request.merge_roles = self.merge_roles;
        request.tools.retain(|tool| !self.excess_tools.contains(&tool.name));
        if !self.rejected_tools.is_empty() {
            request.tools.retain(|tool| !self.rejected_tools.contains(&format_tool_key(tool)));
        }
        for message in &mut request.messages {
            if format_image_key(message).is_some_and(|key| self.rejected_images.contains(&key)) {
                omit_images(message, "the server refused it");
            }
        }
        keep_latest_images(&mut request.messages);
        request
    }
}

fn load_all(turn: &Arc<Turn>) -> Result<BTreeMap<String, Adaptations>, BoxError> {
    Ok(turn.create_context(STATE_SOURCE).load_state()?.unwrap_or_default())
}

pub(super) fn format_tool_key(tool: &ToolSpec) -> String {
    let definition = [&tool.description, tool.parameters.to_portable().get()].concat();
    format!("{} {:016x}", tool.name, xxh3_64(definition.as_bytes()))
}

pub(super) fn list_image_keys(request: &Request) -> impl Iterator<Item = String> {
    request.messages.iter().filter_map(|message| format_image_key(message))
}

/// Returns the key that identifies a message with images. `None` for a message without any.
fn format_image_key(message: &Message) -> Option<String> {
    match message {
        Message::ToolResult(result) => Some(format!("{} {}", result.call_id, result.images.first()?.data.len())),
        Message::Image(attachment) => Some(format!("{} {}", attachment.caption, attachment.image.data.len())),
        Message::User { .. } | Message::Assistant { .. } => None,
    }
}

fn keep_latest_images(messages: &mut [Arc<Message>]) {
    let mut image_count = 0;
    let mut image_bytes = 0;
    for message in messages.iter_mut().rev().filter(|message| !message.images().is_empty()) {
        image_count += message.images().len();
        image_bytes += message.images().iter().map(|image| image.data.len()).sum::<usize>();
        if image_count > Image::MAX_COUNT_PER_REQUEST || image_bytes > Image::MAX_BYTES_PER_REQUEST {
            omit_images(message, "a request has no room for so many");
        }
    }
}

fn omit_images(message: &mut Arc<Message>, cause: &str) {
    let add_cause = |text: &str| format!("{text} It is left out, because {cause}.");
    *message = Arc::new(match &**message {
        Message::ToolResult(ToolResult { call_id, name, text, is_error, images: _ }) => {
            Message::ToolResult(ToolResult {
                call_id: call_id.clone(),
                name: name.clone(),
                text: add_cause(text),
                images: Vec::new(),
                is_error: *is_error,
            })
        }
        Message::Image(attachment) => Message::User { text: add_cause(&attachment.caption) },
        Message::User { .. } | Message::Assistant { .. } => return,
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_keeps_the_latest_images_that_fit() {
        for (image_bytes, image_count, expected_count) in [(5_000_000, 5, 3), (10, 60, 50)] {
            let image = Image { media_type: "image/png".into(), data: "x".repeat(image_bytes) };
            let message = Arc::new(Message::Image(crate::ImageAttachment { caption: "a.png".into(), image }));
            let mut messages = vec![message; image_count];
            keep_latest_images(&mut messages);
            for (index, message) in messages.iter().enumerate() {
                assert_eq!(message.images().is_empty(), index < image_count - expected_count);
            }
        }
    }
}
