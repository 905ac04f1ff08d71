//! Pure functions that estimate a request's size and select the messages that compaction retains.

use std::sync::Arc;

use crate::message::BYTES_PER_TOKEN;
use crate::model::{ModelError, Request};
use crate::{Message, Part, Section, ToolSpec, Usage};

const MAX_RESERVED_TOKENS: u64 = 32_000;
const MAX_RETAINED_TOKENS: u64 = 20_000;
/// No real context window is smaller, so a lower token count from a server is a placeholder.
const MIN_WINDOW_TOKENS: u64 = 512;

/// Returns the request size above which too few tokens remain for the reply.
pub fn compute_compaction_threshold(window: u64) -> u64 {
    window - (window / 4).min(MAX_RESERVED_TOKENS)
}

pub fn estimate_text_tokens(text: &str) -> u64 {
    text.len().div_ceil(BYTES_PER_TOKEN) as u64
}

pub fn serialize_tool(tool: &ToolSpec) -> String {
    // A specification holds only strings and JSON values, so serialization cannot fail.
    serde_json::to_string(tool).unwrap_or_default()
}

/// Estimates the tokens of the system prompt and the tools, which every request has.
pub fn estimate_fixed_tokens(system: &[Section], tools: &[Arc<ToolSpec>]) -> u64 {
    system
        .iter()
        .map(|section| estimate_text_tokens(&section.text))
        .chain(tools.iter().map(|tool| estimate_text_tokens(&serialize_tool(tool))))
        .sum()
}

/// Returns the index of the first message that is retained verbatim. The retained messages fit `max_tokens`, exclude
/// the first message, and never start with a tool result or an image, which depend on the preceding message.
pub fn find_retained_start_index(messages: &[Arc<Message>], max_tokens: u64) -> usize {
    let mut start_index = messages.len();
    let mut tokens = 0;
    for (index, message) in messages.iter().enumerate().skip(1).rev() {
        tokens += message.estimate_tokens();
        if tokens > max_tokens.min(MAX_RETAINED_TOKENS) {
            break;
        }
        if !matches!(**message, Message::ToolResult(_) | Message::Image(_)) {
            start_index = index;
        }
    }
    start_index
}

/// Detects a server that truncated the input without reporting an error. Every word takes at least one token, so
/// a reported input count well below the word count indicates truncation.
pub fn detect_input_truncation(request: &Request, usage: Usage) -> Option<ModelError> {
    let reported_tokens = usage.get_reported_input().filter(|tokens| *tokens >= MIN_WINDOW_TOKENS)?;
    let texts = request.messages.iter().flat_map(|message| {
        let (text, parts) = match &**message {
            Message::User { text } => (text.as_str(), &[][..]),
            Message::Image(attachment) => (attachment.caption.as_str(), &[][..]),
            Message::ToolResult(result) => (result.text.as_str(), &[][..]),
            Message::Assistant { content, .. } => ("", &content[..]),
        };
        parts
            .iter()
            .filter_map(|part| if let Part::Text { text } = part { Some(text.as_str()) } else { None })
            .chain([text])
    });
    let texts = texts.chain([request.system.as_str()]);
    // Words are counted only if the estimate from bytes exceeds `reported_tokens`.
    if texts.clone().map(estimate_text_tokens).sum::<u64>() <= reported_tokens {
        return None;
    }
    let min_sent_tokens: u64 = texts.map(count_min_tokens).sum();
    if reported_tokens >= min_sent_tokens - min_sent_tokens / 8 {
        return None;
    }
    Some(ModelError::Overflow {
        message: format!(
            "the server read only {reported_tokens} tokens of a request of at least {min_sent_tokens}, and dropped the rest without saying so \
             (for Ollama, raise OLLAMA_CONTEXT_LENGTH)"
        ),
        window: Some(reported_tokens),
    })
}

/// Returns a lower bound on the tokens in `text`: one per word, and several for a long run in a script without spaces.
fn count_min_tokens(text: &str) -> u64 {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '\'').filter(|word| !word.is_empty());
    words.map(|word| if word.is_ascii() { 1 } else { word.len().div_ceil(24) as u64 }).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToolCall;

    #[test]
    fn retained_messages_are_a_proper_suffix_within_the_limit_and_never_start_with_a_result() {
        let mut random = fastrand::Rng::with_seed(5);
        let call = ToolCall::parse("id".into(), "read".into(), "{}".into());
        for _ in 0..500 {
            let create_message = |_| match (random.bool(), "x".repeat(random.usize(..2000))) {
                (true, text) => Arc::new(Message::User { text }),
                (false, text) => Arc::new(Message::ToolResult(call.to_result(text, false))),
            };
            let messages: Vec<_> = (0..12).map(create_message).collect();
            let max_tokens = random.u64(..4000);
            let retained = &messages[find_retained_start_index(&messages, max_tokens)..];
            assert!(retained.len() < messages.len());
            assert!(retained.iter().map(|message| message.estimate_tokens()).sum::<u64>() <= max_tokens);
            assert!(!matches!(retained.first().map(|message| &**message), Some(Message::ToolResult(_))));
        }
    }

    #[test]
    fn text_with_few_tokens_per_byte_is_not_detected_as_truncated() {
        let create_usage = |input| Usage { input, ..Usage::default() };
        let create_request =
            |text: String| Request { messages: vec![Arc::new(Message::User { text })], ..Request::default() };
        assert!(
            detect_input_truncation(
                &create_request(format!("{}internationalisation\n", " ".repeat(60)).repeat(1000)),
                create_usage(1000)
            )
            .is_none()
        );
        assert!(
            detect_input_truncation(&create_request("one two three four ".repeat(1000)), create_usage(2048)).is_some()
        );
        let estimate = Usage { is_input_estimated: true, ..create_usage(2048) };
        assert!(detect_input_truncation(&create_request("one two three four ".repeat(1000)), estimate).is_none());
    }
}
