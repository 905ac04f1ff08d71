//! The rules of Gemini's `streamGenerateContent`.

use serde_json::Value;

use super::rule::{CheckResult, contains_word, define_rules, get_array, get_string, require};
use super::schema::list_subschemas;
use super::{Issuer, Request};

define_rules! {
    /// Includes the keywords of `parameters`, which is an OpenAPI subset. `parametersJsonSchema` takes any keyword.
    UNKNOWN_FIELD = "gemini.unknown-field", "google-genai types.py";
    MAX_OUTPUT_TOKENS = "gemini.max-output-tokens", "litellm model_prices_and_context_window_backup.json";
    THINKING_LEVEL = "gemini.thinking-level", "pi-ai providers/data/google.json";
    /// Neither model can turn thinking off, and a budget excludes a level.
    THINKING_BUDGET = "gemini.thinking-budget", "pi-ai api/google-shared.js; \
        litellm llms/vertex_ai/gemini/vertex_and_google_ai_studio_gemini.py";
    RESPONSE_MIME_TYPE = "gemini.response-mime-type", "google-genai types.py, response_json_schema";
    TOOL_NAME = "gemini.tool-name", "google-genai types.py, FunctionDeclaration";
    EMPTY_CONTENT = "gemini.empty-content", "litellm llms/vertex_ai/gemini/transformation.py; pi-ai api/google-shared.js";
    /// A turn with calls directly follows a user turn.
    CALL_ORDER = "gemini.call-order", "google-gemini/gemini-cli#26486";
    /// The next turn has one response for each call, with the same name, in the same order.
    PAIRING = "gemini.pairing", "google-gemini/gemini-cli#16543; google-genai types.py, FunctionResponse";
    /// From Gemini 3 on, a call and its response carry the same id.
    CALL_ID = "gemini.call-id", "pi-ai api/google-shared.js and providers/data/google.json";
    /// Before Gemini 3, a result's images go in a separate turn.
    RESPONSE_IMAGE = "gemini.response-image", "pi-ai api/google-shared.js";
    /// From Gemini 3 on, the first call of each step since the last prompt has a signature.
    MISSING_SIGNATURE = "gemini.missing-signature", "https://ai.google.dev/gemini-api/docs/thought-signatures";
    CORRUPT_SIGNATURE = "gemini.corrupt-signature", "decolua/9router#4136";
}

const REQUEST_FIELDS: &str =
    "contents systemInstruction tools toolConfig generationConfig safetySettings cachedContent";
const CONFIG_FIELDS: &str = "candidateCount frequencyPenalty logprobs maxOutputTokens mediaResolution presencePenalty \
    responseFormat responseJsonSchema responseLogprobs responseMimeType responseModalities responseSchema seed \
    stopSequences temperature thinkingConfig topK topP";
const DECLARATION_FIELDS: &str =
    "name description parameters parametersJsonSchema response responseJsonSchema behavior";
const OPENAPI_KEYWORDS: &str = "anyOf default description enum example format items maxItems maxLength maxProperties \
    maximum minItems minLength minProperties minimum nullable pattern properties propertyOrdering required title type";
const PART_FIELDS: &str = "text thought thoughtSignature inlineData fileData functionCall functionResponse";
/// The placeholder for a call that Gemini did not make, as text and as base64.
const PLACEHOLDER_SIGNATURES: &str = "skip_thought_signature_validator c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=";

pub fn check_request(request: &Request, issuer: &Issuer) -> CheckResult {
    UNKNOWN_FIELD.check_fields(&request.body, REQUEST_FIELDS)?;
    check_generation_config(request)?;
    for tool in request.list_tools() {
        UNKNOWN_FIELD.check_fields(tool.declaration, DECLARATION_FIELDS)?;
        TOOL_NAME.check_identifier(tool.name, "_.:-", 128)?;
        for subschema in list_subschemas(&tool.declaration["parameters"]) {
            UNKNOWN_FIELD.check_fields(subschema, OPENAPI_KEYWORDS)?;
        }
    }
    let contents = get_array(&request.body["contents"]);
    require!(EMPTY_CONTENT, !contents.is_empty(), "`contents` is empty");
    let mut previous_content = &Value::Null;
    for content in contents {
        check_parts(content, issuer)?;
        let has_calls = !list_parts(content, "functionCall").is_empty();
        require!(CALL_ORDER, !has_calls || previous_content["role"] == "user", "no user turn precedes {content}");
        check_responses(request, previous_content, content)?;
        previous_content = content;
    }
    check_responses(request, previous_content, &Value::Null)?;
    if request.model.uses_thinking_budget() { Ok(()) } else { check_current_signatures(contents) }
}

/// Returns the parts of `content` that have `field`.
fn list_parts<'a>(content: &'a Value, field: &str) -> Vec<&'a Value> {
    get_array(&content["parts"]).iter().filter(|part| !part[field].is_null()).collect()
}

fn check_generation_config(request: &Request) -> CheckResult {
    let config = &request.body["generationConfig"];
    UNKNOWN_FIELD.check_fields(config, CONFIG_FIELDS)?;
    MAX_OUTPUT_TOKENS.check_range(&config["maxOutputTokens"], 1, request.model.max_output_tokens)?;
    let lacks_mime_type = request.find_output_schema().is_some() && config["responseMimeType"] != "application/json";
    require!(RESPONSE_MIME_TYPE, !lacks_mime_type, "`responseJsonSchema` needs `responseMimeType`");
    let thinking = &config["thinkingConfig"];
    UNKNOWN_FIELD.check_fields(thinking, "includeThoughts thinkingBudget thinkingLevel")?;
    let level = Value::from(thinking["thinkingLevel"].as_str().map(str::to_lowercase));
    THINKING_LEVEL.check_option(&level, request.model.efforts)?;
    let budget = &thinking["thinkingBudget"];
    require!(THINKING_BUDGET, level.is_null() || budget.is_null(), "both `thinkingLevel` and `thinkingBudget` are set");
    // A budget of -1 lets the model decide.
    if budget == -1 { Ok(()) } else { THINKING_BUDGET.check_range(budget, 128, 32_768) }
}

fn check_parts(content: &Value, issuer: &Issuer) -> CheckResult {
    UNKNOWN_FIELD.check_fields(content, "role parts")?;
    UNKNOWN_FIELD.check_option(&content["role"], "user model")?;
    let parts = get_array(&content["parts"]);
    require!(EMPTY_CONTENT, !parts.is_empty(), "no parts in {content}");
    for part in parts {
        UNKNOWN_FIELD.check_fields(part, PART_FIELDS)?;
        UNKNOWN_FIELD.check_fields(&part["functionCall"], "id name args")?;
        UNKNOWN_FIELD.check_fields(&part["functionResponse"], "id name response parts")?;
        if let Some(signature) = part["thoughtSignature"].as_str() {
            let is_valid =
                issuer.thought_signatures.contains(signature) || contains_word(PLACEHOLDER_SIGNATURES, signature);
            require!(CORRUPT_SIGNATURE, is_valid, "this server did not issue `{signature}`");
        } else {
            require!(EMPTY_CONTENT, part["text"] != "", "an unsigned text part is empty");
        }
    }
    Ok(())
}

fn check_responses(request: &Request, call_content: &Value, response_content: &Value) -> CheckResult {
    let collect_values = |content: &Value, part_field: &str, field: &str| {
        Vec::from_iter(
            list_parts(content, part_field).iter().map(|part| get_string(&part[part_field][field]).to_owned()),
        )
    };
    let call_names = collect_values(call_content, "functionCall", "name");
    let response_names = collect_values(response_content, "functionResponse", "name");
    require!(PAIRING, call_names == response_names, "the calls are {call_names:?}, the responses {response_names:?}");
    if request.model.uses_thinking_budget() {
        let responses = list_parts(response_content, "functionResponse");
        let has_nested_image = responses.iter().any(|part| !part["functionResponse"]["parts"].is_null());
        let has_sibling_image = !responses.is_empty() && !list_parts(response_content, "inlineData").is_empty();
        require!(RESPONSE_IMAGE, !has_nested_image && !has_sibling_image, "an image is in the turn of {call_names:?}");
    } else {
        let call_ids = collect_values(call_content, "functionCall", "id");
        let response_ids = collect_values(response_content, "functionResponse", "id");
        let do_ids_match = call_ids == response_ids && !call_ids.contains(&String::new());
        require!(CALL_ID, do_ids_match, "the call ids are {call_ids:?}, the response ids {response_ids:?}");
    }
    Ok(())
}

fn check_current_signatures(contents: &[Value]) -> CheckResult {
    let is_prompt = |content: &Value| content["role"] == "user" && list_parts(content, "functionResponse").is_empty();
    for content in contents.iter().rev().take_while(|content| !is_prompt(content)) {
        if let Some(first_call) = list_parts(content, "functionCall").first() {
            require!(MISSING_SIGNATURE, first_call["thoughtSignature"].is_string(), "no signature in {first_call}");
        }
    }
    Ok(())
}
