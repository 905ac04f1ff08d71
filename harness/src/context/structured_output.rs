//! Requests whose answer must match a JSON Schema.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::{OutputConstraint, Request, StructuredOutput};
use crate::session::{send, window};
use crate::{BoxError, Context, Message, Part, ToolSpec, TypedError, truncate_middle};

const MAX_QUOTED_BYTES: usize = 2000;

impl Context {
    /// Asks this turn's model for a `T`, outside the conversation. `T` must be a struct, and `name` a valid tool name.
    ///
    /// It uses the provider's JSON Schema mode, else a forced tool call, else the prompt alone, and falls back in that
    /// order if the server rejects one. An invalid answer is sent back once with the cause. `request.tools` is ignored.
    pub async fn request_structured<T: DeserializeOwned + JsonSchema + 'static>(
        &self,
        name: &str,
        mut request: Request,
    ) -> Result<T, BoxError> {
        let turn = &self.turn;
        let model = turn.model.as_deref().ok_or_else(|| turn.shared.models.missing_model_message())?;
        let model_id = model.info().id;
        let output = Arc::new(ToolSpec::new::<T>(name, "Submit the answer."));
        let observed = turn.shared.observed_limits.lock().get(&model_id).and_then(|limits| limits.structured_output);
        let mut mechanism = observed.unwrap_or(model.capabilities().structured_output);
        let mut has_repaired = false;
        loop {
            let constrained = constrain_request(request.clone(), &output, mechanism);
            let response = match send::send_with_retries(turn, model, &constrained, None).await? {
                Ok(response) => response,
                Err(error) if error.is_rejection() && mechanism != StructuredOutput::Prompt => {
                    let is_native = mechanism == StructuredOutput::Native;
                    mechanism = if is_native { StructuredOutput::Tool } else { StructuredOutput::Prompt };
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            turn.record_usage(model, response.usage)?;
            if let Some(overflow) = window::detect_input_truncation(&constrained, response.usage) {
                return Err(overflow.into());
            }
            turn.shared.observed_limits.lock().entry(model_id.clone()).or_default().structured_output = Some(mechanism);
            let call = Part::iter_tool_calls(&response.content).next();
            let answer = call.map_or_else(|| Part::concat_text(&response.content), |call| call.arguments.to_string());
            let cause = match parse_answer(&answer, &output) {
                Ok(value) => return Ok(value),
                Err(cause) => cause,
            };
            if std::mem::replace(&mut has_repaired, true) {
                let message = format!("{model_id} gave an invalid `{name}` twice: {cause}");
                return Err(TypedError::new("InvalidOutput", message).into());
            }
            if response.truncated {
                request.max_output_tokens = None;
            }
            let content = vec![Part::text(truncate_middle(&answer, MAX_QUOTED_BYTES))];
            let text = format!("That answer is invalid: {cause}. Answer again, exactly as the schema requires.");
            request
                .messages
                .extend([Message::Assistant { content, model: None }, Message::User { text }].map(Arc::new));
        }
    }
}

/// The schema is also in the prompt, because constrained decoding does not show it to the model.
fn constrain_request(mut request: Request, output: &Arc<ToolSpec>, mechanism: StructuredOutput) -> Request {
    if mechanism == StructuredOutput::Tool {
        request.system += &format!("\n\nAnswer by calling `{}`.", output.name);
        request.tools = vec![output.clone()];
        request.output_constraint = Some(OutputConstraint::ToolCall(output.name.clone()));
        return request;
    }
    request.system +=
        &format!("\n\nAnswer with one JSON object, and no other text. Its schema: {}", output.parameters.json());
    request.tools.clear();
    request.output_constraint = match mechanism {
        StructuredOutput::Native => Some(OutputConstraint::JsonSchema(output.clone())),
        _ => None,
    };
    request
}

/// Accepts prose or a code fence around the object.
fn parse_answer<T: DeserializeOwned>(answer: &str, output: &ToolSpec) -> Result<T, String> {
    let object_start = answer.find('{').ok_or("it has no JSON object")?;
    let mut deserializer = serde_json::Deserializer::from_str(&answer[object_start..]);
    let value: Value = serde::Deserialize::deserialize(&mut deserializer).map_err(|error| error.to_string())?;
    let problems = output.parameters.list_violations(&value).map_err(Clone::clone)?;
    if !problems.is_empty() {
        return Err(problems.join("; "));
    }
    T::deserialize(value).map_err(|error| error.to_string())
}
