//! Replaces the older part of a conversation with a summary. The transcript keeps everything.

use std::sync::Arc;

use super::{Turn, request, send, window};
use crate::message::BYTES_PER_TOKEN;
use crate::model::{Model, ModelError, Request};
use crate::{BoxError, ConversationSnapshot, EntryKind, Message, Part, ToolSpec, TypedError, truncate_middle};

pub(super) const SUMMARY_PREFIX: &str =
    "The earlier conversation was replaced by this summary. Carry on from where it leaves off.";
const MAX_SUMMARY_TOKENS: u64 = 4000;
/// More of one tool result than this adds little to a summary.
const MAX_RESULT_BYTES: usize = 6000;
const MIN_PART_BYTES: usize = 400;
/// A rejected request with less history than this is not too large.
const MIN_REPLACED_TOKENS: u64 = 200;
const MAX_REJECTED_PARTS: u32 = 4;
const WINDOW_WITHOUT_MODEL: u64 = 200_000;

/// The sizes, in estimated tokens, that decide whether and how to compact.
struct ContextSizes {
    window: u64,
    /// The system prompt and tools.
    fixed: u64,
    /// The pinned instructions and the latest request, which are never summarized.
    pinned: u64,
    /// The next request.
    total: u64,
    /// The number of tokens that the provider counts for each estimated token.
    token_ratio: f64,
}

/// Compacts if the next request would leave too few tokens for a reply.
pub(super) async fn compact_if_needed(
    turn: &Arc<Turn>,
    model: &dyn Model,
    tools: &[Arc<ToolSpec>],
) -> Result<(), BoxError> {
    let sizes = ContextSizes::measure(turn, model, tools)?;
    if sizes.to_provider_tokens(sizes.total) <= window::compute_compaction_threshold(sizes.window) {
        return Ok(());
    }
    let min_tokens = sizes.to_provider_tokens(sizes.fixed + sizes.pinned);
    if min_tokens > sizes.window {
        return Err(TypedError::new("Overflow", sizes.format_window_error()).into());
    }
    // If a summary would be no smaller than the messages that it replaces, the request is sent unchanged.
    if sizes.total > sizes.fixed + sizes.pinned + sizes.compute_summary_limit() * 2 {
        compact(turn, model, &sizes, "").await?;
    }
    Ok(())
}

/// Compacts after the server reported an overflow, which overrides the settings and the estimate.
pub(super) async fn compact_after_overflow(
    turn: &Arc<Turn>,
    model: &dyn Model,
    tools: &[Arc<ToolSpec>],
    reported_window: Option<u64>,
) -> Result<(), BoxError> {
    let mut sizes = ContextSizes::measure(turn, model, tools)?;
    if let Some(reported_window) = reported_window.filter(|reported_window| *reported_window < sizes.window) {
        turn.shared.observed_limits.lock().entry(model.info().id).or_default().window = Some(reported_window);
    }
    sizes.window = sizes.window.min(reported_window.unwrap_or(u64::MAX)).min(sizes.to_provider_tokens(sizes.total));
    if turn.shared.journal.lock().conversation.state.messages.len() < 2 {
        return Err(TypedError::new("Overflow", sizes.format_window_error()).into());
    }
    compact(turn, model, &sizes, "").await
}

/// Implements `/compact`. Returns the estimated token counts before and after.
pub(crate) async fn compact_on_command(turn: &Arc<Turn>, focus: &str) -> Result<(u64, u64), BoxError> {
    let model = turn.model.as_deref().ok_or_else(|| turn.shared.models.missing_model_message())?;
    let tool_registry = turn.shared.tool_registry();
    let tools = tool_registry.get_specs(&tool_registry.default_active_indices);
    if turn.shared.journal.lock().conversation.state.messages.len() < 2 {
        return Err("there is nothing to compact yet".into());
    }
    let before = ContextSizes::measure(turn, model, &tools)?;
    compact(turn, model, &before, focus).await?;
    Ok((before.total, before.fixed + turn.shared.journal.lock().conversation.estimated_tokens))
}

/// Prepares the compaction that may repair a request that the server rejected for an unknown reason. Returns `None`
/// if the request is no larger than the last one that `model` accepted, or too small for its size to be the cause.
pub(super) async fn prepare_after_rejection(
    turn: &Arc<Turn>,
    model: &dyn Model,
    tools: &[Arc<ToolSpec>],
) -> Result<Option<PendingCompaction>, BoxError> {
    let mut sizes = ContextSizes::measure(turn, model, tools)?;
    let messages = turn.shared.journal.lock().conversation.state.messages.clone();
    let model_id = model.info().id;
    let last_reply = messages.iter().rposition(
        |message| matches!(&**message, Message::Assistant { model: Some(author), .. } if *author == model_id),
    );
    let accepted_tokens = sizes.fixed + count_tokens(&messages[..last_reply.unwrap_or(0)]);
    sizes.window = sizes.window.min(sizes.to_provider_tokens(sizes.total));
    let retained_start = find_retained_start(&messages, &sizes);
    let replaced_tokens = count_tokens(&messages[..retained_start]);
    if messages.len() < 2 || sizes.total <= accepted_tokens || replaced_tokens < sizes.pinned + MIN_REPLACED_TOKENS {
        return Ok(None);
    }
    prepare_compaction(turn, model, &sizes, "").await.map(Some)
}

/// A summary that has been written, and has not replaced any message yet.
pub(super) struct PendingCompaction {
    summary: String,
    /// The index of the first message that is kept verbatim.
    retained_start: usize,
    /// The summarized images that the model has not seen, which a summary cannot replace.
    unseen_images: Vec<Arc<Message>>,
    tokens_before: u64,
}

impl PendingCompaction {
    /// Returns the context after the compaction. It uses the live `state`, which an immediate command may have extended.
    pub fn build_messages(&self, state: &ConversationSnapshot) -> Vec<Arc<Message>> {
        let retained = &state.messages[self.retained_start..];
        let summary_message = create_user_message(format!("{SUMMARY_PREFIX}\n<summary>\n{}\n</summary>", self.summary));
        [summary_message]
            .into_iter()
            .chain(list_pinned_messages(state, retained))
            .chain(self.unseen_images.iter().chain(retained).cloned())
            .collect()
    }

    pub fn commit(self, turn: &Turn) -> Result<(), BoxError> {
        let mut journal = turn.shared.journal.lock();
        let state = &journal.conversation.state;
        let checkpoint =
            Box::new(ConversationSnapshot { messages: self.build_messages(state), unread_count: 0, ..state.clone() });
        journal.append(EntryKind::Compaction {
            summary: self.summary,
            tokens_before: self.tokens_before,
            checkpoint,
        })?;
        Ok(())
    }
}

async fn compact(turn: &Arc<Turn>, model: &dyn Model, sizes: &ContextSizes, focus: &str) -> Result<(), BoxError> {
    let pending = prepare_compaction(turn, model, sizes, focus).await?;
    let is_smaller = {
        let conversation = &turn.shared.journal.lock().conversation;
        count_tokens(&pending.build_messages(&conversation.state)) < conversation.estimated_tokens
    };
    if !is_smaller && sizes.to_provider_tokens(sizes.total) >= window::compute_compaction_threshold(sizes.window) {
        let message = format!("compaction made no progress: {}", sizes.format_window_error());
        return Err(TypedError::new("Overflow", message).into());
    }
    pending.commit(turn)
}

async fn prepare_compaction(
    turn: &Arc<Turn>,
    model: &dyn Model,
    sizes: &ContextSizes,
    focus: &str,
) -> Result<PendingCompaction, BoxError> {
    let messages = turn.shared.journal.lock().conversation.state.messages.clone();
    let retained_start = find_retained_start(&messages, sizes);
    let summary = summarize(turn, model, sizes, &messages[..retained_start], focus).await?;
    let unanswered_start = messages.iter().rposition(|message| !message.is_from_user()).map_or(0, |index| index + 1);
    let unanswered = &messages[unanswered_start.min(retained_start)..retained_start];
    let unseen_images = unanswered.iter().filter(|message| matches!(***message, Message::Image(_))).cloned().collect();
    Ok(PendingCompaction {
        summary,
        retained_start,
        unseen_images,
        tokens_before: sizes.to_provider_tokens(sizes.total),
    })
}

fn find_retained_start(messages: &[Arc<Message>], sizes: &ContextSizes) -> usize {
    let free = sizes
        .to_estimated_tokens(window::compute_compaction_threshold(sizes.window))
        .min(sizes.total)
        .saturating_sub(sizes.fixed + sizes.pinned);
    let index = window::find_retained_start_index(messages, free / 4);
    if index == messages.len() && matches!(messages.last().map(|last| &**last), Some(Message::ToolResult(_))) {
        // The model has not seen these results, and without them it would only make the same calls again.
        return window::find_retained_start_index(messages, free * 2 / 3);
    }
    index
}

fn count_tokens(messages: &[Arc<Message>]) -> u64 {
    messages.iter().map(|message| message.estimate_tokens()).sum()
}

/// Drops the oldest unread messages once they exceed the context window. It runs after an unattended turn without a
/// model request, because nothing else compacts the output of such turns.
pub(super) fn drop_unread_messages(turn: &Turn) -> Result<(), BoxError> {
    let window =
        turn.model.as_ref().map_or(WINDOW_WITHOUT_MODEL, |model| turn.shared.get_context_window(&model.info()));
    let mut journal = turn.shared.journal.lock();
    let state = &journal.conversation.state;
    let tokens_before = journal.conversation.estimated_tokens;
    let (read, unread) = state.messages.split_at(state.messages.len().saturating_sub(state.unread_count));
    if unread.len() < 2 || unread.iter().map(|message| message.estimate_tokens()).sum::<u64>() <= window {
        return Ok(());
    }
    let retained =
        [read, &unread[window::find_retained_start_index(unread, window / 4).min(unread.len() - 1)..]].concat();
    let summary = "Older output of unattended runs, which no model had read, was left out here.".to_owned();
    let mut messages = retained.clone();
    let inserted = [create_user_message(summary.clone())].into_iter().chain(list_pinned_messages(state, &retained));
    messages.splice(read.len()..read.len(), inserted);
    let checkpoint =
        Box::new(ConversationSnapshot { unread_count: messages.len() - read.len(), messages, ..state.clone() });
    Ok(journal.append(EntryKind::Compaction { summary, tokens_before, checkpoint }).map(drop)?)
}

/// Returns the pinned instructions and the latest request, except those that are in `retained`.
pub(super) fn list_pinned_messages<'a>(
    state: &'a ConversationSnapshot,
    retained: &'a [Arc<Message>],
) -> impl Iterator<Item = Arc<Message>> + 'a {
    let messages =
        state.pinned_instructions.values().chain(&state.latest_request).map(|text| create_user_message(text.clone()));
    messages.filter(|pinned| !retained.contains(pinned))
}

pub(super) fn create_user_message(text: String) -> Arc<Message> {
    Arc::new(Message::User { text })
}

/// Folds the messages into a summary a part at a time, so that a history of any size fits the window.
async fn summarize(
    turn: &Arc<Turn>,
    model: &dyn Model,
    sizes: &ContextSizes,
    messages: &[Arc<Message>],
    focus: &str,
) -> Result<String, BoxError> {
    let max_summary_tokens = sizes.compute_summary_limit();
    let mut part_bytes = (sizes.to_estimated_tokens(sizes.window / 2) as usize * BYTES_PER_TOKEN).max(MIN_PART_BYTES);
    let text: String =
        messages.iter().map(|message| render_message(message, part_bytes.max(MAX_RESULT_BYTES) * 4)).collect();
    let mut system = format!("{}Use at most {} words.", include_str!("summarize.md"), max_summary_tokens / 2);
    if !focus.is_empty() {
        system += &format!(" The user asks you to: {focus}");
    }
    let mut summary = String::new();
    let mut rest = text.as_str();
    let mut rejection_count = 0;
    while !rest.is_empty() {
        let (part, remainder) = rest.split_at(rest.floor_char_boundary(part_bytes));
        let text =
            format!("<summary>\n{summary}\n</summary>\n<conversation>\n{part}\n</conversation>\nWrite the summary.");
        // The limit allows for reasoning tokens, and stops a small model that never ends its reply.
        let max_output_tokens =
            Some(if sizes.window > 64_000 { max_summary_tokens * 4 } else { max_summary_tokens * 2 });
        let request = Request {
            system: system.clone(),
            messages: vec![create_user_message(text)],
            max_output_tokens,
            ..Request::default()
        };
        let max_bytes = max_summary_tokens as usize * BYTES_PER_TOKEN;
        match request_summary(turn, model, request, max_bytes).await? {
            Ok(text) if text.is_empty() => {
                let message = "compaction failed: the model wrote no summary; try `/compact` again, or `/new`";
                return Err(TypedError::new("EmptySummary", message).into());
            }
            Ok(text) => {
                summary = truncate_middle(&text, max_bytes).into();
                rest = remainder;
            }
            Err(ModelError::Overflow { .. }) if part.len() > MIN_PART_BYTES => part_bytes = part.len() / 2,
            // The cause is unknown, and may be the size.
            Err(ModelError::Rejected(_)) if rejection_count < MAX_REJECTED_PARTS && part.len() > MAX_RESULT_BYTES => {
                rejection_count += 1;
                part_bytes = part.len() / 2;
            }
            Err(error) => return Err(error.map_message(|cause| format!("compaction failed: {cause}")).into()),
        }
    }
    Ok(summary)
}

/// If reasoning used up the output limit before `max_bytes` of text were written, the request is repeated with no
/// limit and the least reasoning.
async fn request_summary(
    turn: &Arc<Turn>,
    model: &dyn Model,
    mut request: Request,
    max_bytes: usize,
) -> Result<Result<String, ModelError>, BoxError> {
    loop {
        let response = match send::send_with_retries(turn, model, &request, None).await? {
            Ok(response) => response,
            Err(error) => return Ok(Err(error)),
        };
        turn.record_usage(model, response.usage)?;
        if let Some(error) = window::detect_input_truncation(&request, response.usage) {
            return Ok(Err(error));
        }
        let text = Part::concat_text(&response.content).trim().to_owned();
        // After the second request, a truncated summary is still better than a context that no longer fits.
        if !response.truncated || text.len() >= max_bytes || request.minimize_reasoning {
            return Ok(Ok(text));
        }
        request.max_output_tokens = None;
        request.minimize_reasoning = true;
    }
}

fn render_message(message: &Message, max_bytes: usize) -> String {
    match message {
        Message::User { text } => format!("[user]\n{}\n", truncate_middle(text, max_bytes)),
        Message::Image(attachment) => format!("[picture] {}\n", attachment.caption),
        Message::ToolResult(result) => {
            format!("[result of {}]\n{}\n", result.name, truncate_middle(&result.text, MAX_RESULT_BYTES))
        }
        Message::Assistant { content, .. } => {
            let render_call = |call: &crate::ToolCall| {
                format!("[calls {}] {}\n", call.name, truncate_middle(&call.arguments.to_string(), 1000))
            };
            let calls: String = Part::iter_tool_calls(content).map(render_call).collect();
            format!("[assistant]\n{}\n{calls}", truncate_middle(&Part::concat_text(content), max_bytes))
        }
    }
}

impl ContextSizes {
    fn measure(turn: &Turn, model: &dyn Model, tools: &[Arc<ToolSpec>]) -> Result<Self, BoxError> {
        let info = model.info();
        let fixed = window::estimate_fixed_tokens(&request::get_or_record_system_sections(turn)?, tools);
        let window = turn.shared.get_context_window(&info);
        let journal = turn.shared.journal.lock();
        let conversation = &journal.conversation;
        let state = &conversation.state;
        Ok(Self {
            window,
            fixed,
            pinned: state
                .pinned_instructions
                .values()
                .chain(&state.latest_request)
                .map(|text| window::estimate_text_tokens(text))
                .sum(),
            total: fixed + conversation.estimated_tokens,
            token_ratio: conversation.last_token_counts.map_or(1.0, |(provider_tokens, estimate)| {
                (provider_tokens as f64 / (fixed + estimate).max(1) as f64).max(1.0)
            }),
        })
    }

    fn to_provider_tokens(&self, estimated_tokens: u64) -> u64 {
        (estimated_tokens as f64 * self.token_ratio) as u64
    }

    /// The ratio is capped, because no text has more than one token per byte.
    fn to_estimated_tokens(&self, provider_tokens: u64) -> u64 {
        (provider_tokens as f64 / self.token_ratio.min(BYTES_PER_TOKEN as f64)) as u64
    }

    fn compute_summary_limit(&self) -> u64 {
        (self.window / 16).clamp(32, MAX_SUMMARY_TOKENS)
    }

    fn format_window_error(&self) -> String {
        format!(
            "the latest request and standing instructions (about {} tokens) and the system prompt and tools (about {}) do \
             not fit the model's window; send less at once, or use a larger model or `contextWindow` (now {})",
            self.pinned, self.fixed, self.window
        )
    }
}
