//! Asks a model for a plan. The model reads a snapshot and the project, and has only read-only tools.

use std::sync::Arc;

use agentd_harness::model::Request;
use agentd_harness::{BoxError, Context, Message, Part};
use serde::de::DeserializeOwned;

use super::snapshot::Snapshot;
use super::{Learner, format_preview};

const READ_ONLY_TOOLS: [&str; 3] = ["read", "grep", "find"];
const MAX_STEPS: usize = 12;
const MIN_PART_BYTES: usize = 1000;
const MAX_OUTPUT_TOKENS: u64 = 16_000;

pub struct Planner {
    pub cx: Context,
    /// The model's context window, in tokens.
    context_window: u64,
}

impl Planner {
    pub(super) async fn new(learner: &Learner, cx: &Context, is_background: bool) -> Result<Self, BoxError> {
        Ok(Self::from_context(
            cx.create_auxiliary_context(learner.host.load_settings()?.planner_model.as_deref(), is_background).await?,
        ))
    }

    /// Creates a planner from an auxiliary context. See [`Context::create_auxiliary_context`].
    pub fn from_context(cx: Context) -> Self {
        Self { context_window: cx.model().map_or(0, |model| model.info().context_window), cx }
    }

    /// Returns how many bytes of entries a request may contain: about a sixth of the context window.
    pub fn get_max_entry_bytes(&self) -> usize {
        (self.context_window as usize / 2).min(100_000)
    }

    /// Requests a plan. A conversation that exceeds the context window is sent in parts, each with the plan so far.
    pub async fn request_plan<P: DeserializeOwned>(
        &self,
        task: &str,
        state: &str,
        snapshot: &Snapshot,
    ) -> Result<P, BoxError> {
        let system = format!("{task}\n{}", include_str!("planner.md"));
        let conversation = snapshot.render();
        let instruction = format_block("instruction", &snapshot.instruction);
        let mut rest = conversation.as_str();
        let mut draft = String::new();
        for part_number in 1.. {
            // At two bytes per token, about a third of the context window remains for tool results and the reply.
            let available_bytes = (self.context_window as usize * 2)
                .saturating_sub(system.len() + state.len() + instruction.len() + draft.len());
            if available_bytes < MIN_PART_BYTES {
                break;
            }
            let end = rest.floor_char_boundary(available_bytes);
            let passage_boundary = rest[..end].rfind("\n[#").filter(|offset| end < rest.len() && *offset > end / 2);
            let (part, remainder) = rest.split_at(passage_boundary.map_or(end, |offset| offset + 1));
            let mut directive = "Answer with the plan.".to_owned();
            if part_number > 1 || !remainder.is_empty() {
                directive = format!(
                    "This is part {part_number} of the conversation. Answer with the whole plan so far, keeping what still holds."
                );
                if !self.cx.is_background() {
                    self.cx.report_progress(format!("Reading part {part_number} of the conversation."))?;
                }
            }
            let text = format!(
                "{state}{}{}{instruction}{directive}",
                format_block("conversation", part),
                format_block("plan_so_far", &draft)
            );
            let (plan, plan_json) = self.run_tool_loop(&system, text).await?;
            if remainder.is_empty() {
                return Ok(plan);
            }
            rest = remainder;
            draft = plan_json;
        }
        Err(format!(
            "the planner's window of {} tokens is too small for this; choose a larger model with `/memory model NAME`",
            self.context_window
        )
        .into())
    }

    async fn run_tool_loop<P: DeserializeOwned>(&self, system: &str, text: String) -> Result<(P, String), BoxError> {
        let mut request = Request {
            system: system.into(),
            messages: vec![Arc::new(Message::User { text })],
            tools: self.cx.get_tool_specs(&READ_ONLY_TOOLS, false),
            max_output_tokens: Some((self.context_window / 8).min(MAX_OUTPUT_TOKENS)),
            ..Request::default()
        };
        let model = self.cx.model().map(|model| model.info().id);
        let mut is_retry = false;
        for step in 1..=MAX_STEPS {
            let content = self.cx.send_model_request(&request).await?.content;
            let text = Part::concat_text(&content);
            let calls: Vec<_> = Part::iter_tool_calls(&content).cloned().collect();
            request.messages.push(Arc::new(Message::Assistant { content, model: model.clone() }));
            for call in &calls {
                let mut result = self.cx.run_tool(&READ_ONLY_TOOLS, call).await;
                // The planner's model may not accept images.
                result.images.clear();
                let used_tokens: u64 = request.messages.iter().map(|message| message.estimate_tokens()).sum();
                if used_tokens + result.text.len() as u64 / 3 > self.context_window * 2 / 3 || step + 2 >= MAX_STEPS {
                    result.text = "There is no room to read more. Answer with the plan now.".into();
                    result.is_error = true;
                }
                request.messages.push(Arc::new(Message::ToolResult(result)));
            }
            if calls.is_empty() {
                let json =
                    text.find('{').zip(text.rfind('}')).and_then(|(start, end)| text.get(start..=end)).unwrap_or(&text);
                match serde_json::from_str(json) {
                    Ok(plan) => return Ok((plan, json.into())),
                    Err(error) if is_retry => {
                        let model = model.unwrap_or_default();
                        let error = format_preview(&error.to_string());
                        return Err(format!(
                            "the planner ({model}) gave a malformed plan twice ({error}), so nothing was changed. It said \"{}\". Try again, or choose a stronger model with `/memory model NAME`",
                            format_preview(&text)
                        ).into());
                    }
                    Err(error) => {
                        is_retry = true;
                        let text = format!("That is not a valid plan: {error}. Answer with the JSON object alone.");
                        request.messages.push(Arc::new(Message::User { text }));
                    }
                }
            }
        }
        Err(format!("the planner gave no plan in {MAX_STEPS} steps, so nothing was changed; try again").into())
    }
}

/// Wraps `text` in `tag`. Returns an empty string if `text` is empty.
pub fn format_block(tag: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("<{tag}>\n{}\n</{tag}>\n", text.trim_end()) }
}
