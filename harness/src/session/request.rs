//! One step's model request: fits it to the window, recovers from its failures, and records the reply.

use std::sync::Arc;
use std::time::Duration;

use super::adaptations::Adaptations;
use super::rejected_messages::{self, Omission, Scope};
use super::{Turn, compaction, repair, send, text_call, window};
use crate::model::{Model, ModelError, Request, Response};
use crate::transcript::History;
use crate::{BoxError, EntryKind, Message, Part, Section, Step, TypedError};

const MAX_OVERFLOWS: usize = 3;
const EMPTY_REPLY_KIND: &str = "EmptyReply";

/// A reply as it was stored.
pub(super) struct Completion {
    pub content: Vec<Part>,
    /// The offered tool whose call the model wrote as plain text, if any.
    pub text_call_name: Option<String>,
}

pub(super) async fn request_completion(
    turn: &Arc<Turn>,
    model: &dyn Model,
    step: &Step,
) -> Result<Completion, BoxError> {
    let tools = step.tool_registry.get_specs(&step.active);
    let mut overflow_count = 0;
    let mut has_retried_empty_reply = false;
    loop {
        if let Err(error) = compaction::compact_if_needed(turn, model, &tools).await {
            // The request for a summary quotes the messages, so a message that was rejected is rejected there too.
            let rejection = error.downcast_ref::<ModelError>().filter(|error| error.is_rejection()).cloned();
            let rejection = rejection.ok_or(error)?;
            let Some(omission) = Omission::prepare(turn, Scope::Input) else {
                return Err(rejected_messages::record_rejection(turn, rejection)?.into());
            };
            omission.commit(turn)?;
            repair::report_repair(turn, Scope::Input.describe_change(), &rejection)?;
            continue;
        }
        let original = build_request(turn, step)?;
        let adaptations = Adaptations::load_for_request(turn, model, &step.tool_registry, &original)?;
        let request = adaptations.apply(original.clone());
        let mut result = send::send_with_retries(turn, model, &request, Some(&step.display)).await?;
        match result {
            Err(rejection) if rejection.is_rejection() => {
                result = repair::repair_request(turn, model, step, &original, &adaptations, rejection).await?;
            }
            Ok(ref response) => {
                if let Some(overflow) = window::detect_input_truncation(&request, response.usage) {
                    turn.record_usage(model, response.usage)?;
                    result = Err(overflow);
                }
            }
            Err(_) => {}
        }
        match result {
            Ok(response) if is_empty(&response) => {
                turn.record_usage(model, response.usage)?;
                let reason = format_empty_reply(model, &response);
                let will_retry = !std::mem::replace(&mut has_retried_empty_reply, true);
                tracing::warn!(model = %model.info().id, kind = EMPTY_REPLY_KIND, will_retry, "model request failed");
                if !will_retry {
                    let message = format!("{reason}, twice; try again, or choose another model with `/model`");
                    return Err(TypedError::new(EMPTY_REPLY_KIND, message).into());
                }
                send::emit_retry(turn, Duration::ZERO, reason);
            }
            Ok(response) => {
                Adaptations::record_accepted_tools(turn, model, &step.tool_registry, &request.tools);
                let text_call_name = text_call::find_text_call(&Part::concat_text(&response.content), &request.tools);
                return Ok(Completion { content: record_reply(turn, model, step, response)?, text_call_name });
            }
            Err(error @ ModelError::Overflow { window, .. }) if overflow_count < MAX_OVERFLOWS => {
                overflow_count += 1;
                send::emit_retry(turn, Duration::ZERO, format!("{error}; compacting"));
                let compacted = compaction::compact_after_overflow(turn, model, &tools, window).await;
                compacted.map_err(|cause| TypedError::new("Overflow", format!("{error}; {cause}")))?;
            }
            Err(error @ ModelError::Declined(_)) => {
                exclude_declined_turn(turn)?;
                return Err(error.into());
            }
            Err(error) if error.is_rejection() => return Err(rejected_messages::record_rejection(turn, error)?.into()),
            Err(error) => return Err(error.into()),
        }
    }
}

fn build_request(turn: &Turn, step: &Step) -> Result<Request, BoxError> {
    let sections = get_or_record_system_sections(turn)?;
    let mut system = step.system.clone().unwrap_or_else(|| join_sections(&sections));
    system.extend(step.instructions.iter().map(|text| format!("\n\n{text}")));
    Ok(Request {
        system,
        messages: turn.shared.journal.lock().conversation.state.messages.clone(),
        tools: step.tool_registry.get_specs(&step.active),
        cache_key: Some(turn.shared.cache_key.clone()),
        ..Request::default()
    })
}

fn is_empty(response: &Response) -> bool {
    response.content.iter().all(|part| match part {
        Part::Text { text } => text.trim().is_empty(),
        Part::Reasoning { .. } => true,
        Part::ToolCall(_) => false,
    })
}

fn format_empty_reply(model: &dyn Model, response: &Response) -> String {
    let cause = if response.truncated { " (its reasoning reached the output limit)" } else { "" };
    format!("{}: the model's reply was empty{cause}", model.info().id)
}

fn record_reply(turn: &Arc<Turn>, model: &dyn Model, step: &Step, response: Response) -> Result<Vec<Part>, BoxError> {
    let Response { mut content, usage, truncated } = response;
    for part in &mut content {
        if step.display.hides_reasoning {
            part.hide_reasoning();
        }
        if let (Part::Text { text }, Some(rewrite)) = (part, &step.display.rewrite) {
            *text = rewrite(text);
        }
    }
    let entry = EntryKind::Assistant { content: content.clone(), model: Some(model.info().id), usage: Some(usage) };
    turn.shared.journal.append(entry)?;
    if truncated {
        turn.create_context("session").warn("The reply was cut short at the model's output limit.")?;
    }
    let mut record = turn.record.lock();
    record.usage += usage;
    record.replies.extend(Some(Part::concat_text(&content)).filter(|text| !text.trim().is_empty()));
    Ok(content)
}

/// A provider declines every later request with the same content, so the turn is excluded from the context.
fn exclude_declined_turn(turn: &Arc<Turn>) -> Result<(), BoxError> {
    let has_run_tools = {
        let mut journal = turn.shared.journal.lock();
        journal.partial.clear();
        let Some(messages) = journal.conversation.find_messages_since(turn.start_seq) else { return Ok(()) };
        messages.iter().any(|message| matches!(**message, Message::ToolResult(_)))
    };
    let cx = turn.create_context("session");
    cx.exclude_turn_from_context()?;
    if has_run_tools {
        cx.add_context(
            "A request that the provider declined was removed here. The tool calls made for it took effect.",
        )?;
    }
    cx.warn("The declined prompt is left out of later requests, so that the conversation can continue.")
}

pub(crate) fn join_sections(sections: &[Section]) -> String {
    sections.iter().map(|section| section.text.as_str()).collect::<Vec<_>>().join("\n\n")
}

/// The first request of a conversation records its system prompt, so that the provider's prompt cache stays valid.
pub(crate) fn get_or_record_system_sections(turn: &Turn) -> Result<Arc<[Section]>, BoxError> {
    let recorded = turn.shared.journal.lock().conversation.system.clone();
    recorded.map(Ok).unwrap_or_else(|| {
        let sections = turn.shared.build_system_sections();
        turn.shared.journal.append(EntryKind::System { sections: sections.clone() })?;
        Ok(sections.into())
    })
}

impl History {
    /// Returns the system prompt and messages that the model had when it wrote entry `seq`.
    pub fn rebuild_request_before(&self, seq: u64) -> Result<Request, BoxError> {
        let conversation = self.rebuild_conversation_before(seq)?;
        let system = join_sections(&conversation.system.unwrap_or_default());
        Ok(Request { system, messages: conversation.state.messages, ..Request::default() })
    }
}
