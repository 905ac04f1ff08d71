//! Computes the contents of a session's next request, without running or changing the session.

use std::sync::Arc;

use super::{SessionState, Turn, request, window};
use crate::{BoxError, Message, Part, PromptOrigin};

/// One piece of a request.
#[derive(Clone, Debug)]
pub struct ContextItem {
    /// `system`, `tool`, `user`, `assistant` or `result`.
    pub kind: &'static str,
    /// The file, extension, tool or model that produced the item. It is empty if there is none.
    pub source: String,
    /// The text that the model receives.
    pub text: String,
    /// The estimated size in tokens.
    pub tokens: u64,
}

pub(super) async fn list_context_items(shared: Arc<SessionState>) -> Result<Vec<ContextItem>, BoxError> {
    let turn = Turn::new(shared.clone(), vec![(0, PromptOrigin::User)], 0, None);
    let step = turn.plan_step().await?;
    let tools = step.tool_registry.get_specs(&step.active);
    let create_item = |kind, source: &str, text: String| ContextItem {
        kind,
        source: source.into(),
        tokens: window::estimate_text_tokens(&text),
        text,
    };
    let mut items: Vec<_> = request::get_or_record_system_sections(&turn)?
        .iter()
        .map(|section| create_item("system", &section.source, section.text.clone()))
        .collect();
    items.extend(tools.iter().map(|tool| create_item("tool", &tool.name, window::serialize_tool(tool))));

    let journal = shared.journal.lock();
    let state = &journal.conversation.state;
    items.extend(state.messages.iter().map(|message| {
        let item = match &**message {
            Message::User { text } => {
                let instructions = state.pinned_instructions.iter().find(|(_, instructions)| *instructions == text);
                create_item("user", instructions.map_or("", |(source, _)| source), text.clone())
            }
            Message::Image(attachment) => create_item("user", "picture", attachment.caption.clone()),
            Message::ToolResult(result) => create_item("result", &result.name, result.text.clone()),
            Message::Assistant { content, model } => {
                let calls = Part::iter_tool_calls(content).map(|call| format!("\n{} {}", call.name, call.arguments));
                create_item(
                    "assistant",
                    model.as_deref().unwrap_or(""),
                    [Part::concat_text(content)].into_iter().chain(calls).collect(),
                )
            }
        };
        ContextItem { tokens: message.estimate_tokens(), ..item }
    }));
    Ok(items)
}

/// Returns the next step of a running session. It is planned on a copy, because planning can add context.
pub(super) async fn plan_next_step(live: &SessionState) -> Result<crate::Step, BoxError> {
    let journal = crate::journal::Journal::new(crate::transcript::Transcript::in_memory(), &[], Vec::new(), None);
    journal.lock().conversation.state = live.journal.lock().conversation.state.clone();
    let copy = SessionState {
        journal,
        extensions: live.extensions.clone(),
        tool_registry: live.tool_registry().into(),
        has_started: Default::default(),
        is_queue_paused: Default::default(),
        base_prompt: live.base_prompt.clone(),
        models: live.models.clone(),
        workspace: live.workspace().into(),
        observed_limits: Default::default(),
        cache_key: live.cache_key.clone(),
        span: live.span.clone(),
    };
    Turn::new(Arc::new(copy), vec![(0, PromptOrigin::User)], 0, None).plan_step().await
}
