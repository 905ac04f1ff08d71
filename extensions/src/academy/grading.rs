//! The schema-constrained request that grades one message against one card.

use std::sync::Arc;

use agentd_harness::model::{ModelError, Request};
use agentd_harness::{BoxError, Context, Message};
use schemars::JsonSchema;
use serde::Deserialize;

use super::deck::Card;
use super::history::Correctness;

const INSTRUCTIONS: &str = include_str!("grader.md");
pub const MAX_MESSAGE_CHARS: usize = 8000;
/// The grade takes about 15 tokens. The rest is for a model whose reasoning cannot be disabled.
const MAX_OUTPUT_TOKENS: u64 = 2048;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct GradeResponse {
    // A small model grades hint requests as incorrect unless it classifies the message first.
    kind: MessageKind,
    grade: Grade,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum MessageKind {
    Answer,
    Request,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Grade {
    Correct,
    Partial,
    Incorrect,
    NotAnAnswer,
}

/// Returns `None` if `message` is not an answer. The request omits the conversation, so its size is independent of
/// the review session's length, and the tutor's own reply cannot bias the grade.
pub async fn request_grade(cx: &Context, card: &Card, message: &str) -> Result<Option<Correctness>, BoxError> {
    let text =
        format!("Question: {}\nReference answer: {}\nLearner's message: \"{message}\"", card.question, card.answer,);
    let request = Request {
        system: INSTRUCTIONS.trim_end().into(),
        messages: vec![Arc::new(Message::User { text })],
        minimize_reasoning: true,
        max_output_tokens: Some(MAX_OUTPUT_TOKENS),
        ..Request::default()
    };
    let response: GradeResponse = cx.request_structured("grade", request).await?;
    Ok(match (response.kind, response.grade) {
        (MessageKind::Request, _) | (_, Grade::NotAnAnswer) => None,
        (MessageKind::Answer, Grade::Correct) => Some(Correctness::Correct),
        (MessageKind::Answer, Grade::Partial) => Some(Correctness::Partial),
        (MessageKind::Answer, Grade::Incorrect) => Some(Correctness::Incorrect),
    })
}

/// Whether the request that failed with `error` may succeed later. Otherwise the message itself may be the cause.
pub fn is_retryable(error: &BoxError) -> bool {
    error.downcast_ref::<ModelError>().is_some_and(|error| {
        !error.is_rejection() && !matches!(error, ModelError::Declined(_) | ModelError::Overflow { .. })
    })
}
