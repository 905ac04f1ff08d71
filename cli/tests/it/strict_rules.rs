//! The strict model server itself: each rule rejects a request that violates it.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use agentd_testkit::Provider::{self, Anthropic, DeepSeek, Gemini, Mistral, OpenAiChat, OpenAiResponses};
use agentd_testkit::{Answer, ModelServer, StrictMode};
use serde_json::{Value, json};

type Target = (Provider, &'static str);
/// Sets the value at a JSON pointer. Null removes it.
type Edit = (&'static str, Value);

const SONNET: Target = (Anthropic, "claude-sonnet-5-6");
const HAIKU: Target = (Anthropic, "claude-haiku-4-5");
const RESPONSES: Target = (OpenAiResponses, "gpt-6.2-sol");
const CHAT: Target = (OpenAiChat, "gpt-6-sol");
const GEMINI_4: Target = (Gemini, "gemini-4-argon");
const GEMINI_2: Target = (Gemini, "gemini-2.5-pro");
const DEEPSEEK: Target = (DeepSeek, "deepseek-v4-pro");
const MISTRAL: Target = (Mistral, "mistral-large-latest");

/// A client whose request is valid after each step of a tool loop.
struct Client {
    target: Target,
    request: Value,
    strict: StrictMode,
    _server: ModelServer,
}

impl Client {
    fn new(target: Target) -> Self {
        let server = ModelServer::start();
        let answer = Answer { text: "Checking.".into(), calls: vec![("f".into(), json!({}))], ..Answer::default() };
        let strict = StrictMode::enable(&server, 1, move |_, _| answer.clone());
        let (provider, model) = target;
        let schema = json!({ "type": "object", "properties": { "a": { "type": "string" } } });
        let messages = json!([{ "role": "user", "content": "hi" }]);
        let mut request = match provider {
            Anthropic => json!({
                "model": model, "max_tokens": 4096, "system": "rules", "messages": messages,
                "tools": [{ "name": "f", "input_schema": schema }],
            }),
            OpenAiResponses => json!({
                "model": model, "input": messages, "tools": [{ "type": "function", "name": "f", "parameters": schema }],
            }),
            Gemini => json!({
                "contents": [{ "role": "user", "parts": [{ "text": "hi" }] }],
                "tools": [{ "functionDeclarations": [{ "name": "f", "parametersJsonSchema": schema }] }],
            }),
            _ => json!({
                "model": model, "messages": messages,
                "tools": [{ "type": "function", "function": { "name": "f", "parameters": schema } }],
            }),
        };
        match target {
            HAIKU => request["thinking"] = json!({ "type": "enabled", "budget_tokens": 1024 }),
            CHAT => request["reasoning_effort"] = "none".into(),
            _ => {}
        }
        Self { target, request, strict, _server: server }
    }

    /// Returns a client that has completed three steps of a tool loop.
    fn with_history(target: Target) -> Self {
        let mut client = Self::new(target);
        for _ in 0..3 {
            client.append_step();
        }
        client
    }

    /// Sends the request with `edits`. Returns the events, or the name of the violated rule.
    fn send_request(&self, edits: &[Edit]) -> Result<Vec<Value>, &'static str> {
        let mut request = self.request.clone();
        for edit in edits {
            apply_edit(&mut request, edit);
        }
        let (provider, model) = self.target;
        let url = self.strict.get_base_url(provider) + &provider.format_endpoint(model);
        let (address, path) = url.trim_start_matches("http://").split_once('/').unwrap();
        let body = request.to_string();
        let mut socket = TcpStream::connect(address).unwrap();
        let message = format!("POST /{path} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        socket.write_all(message.as_bytes()).unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        if response.starts_with("HTTP/1.0 4") {
            return Err(self.strict.take_rejections().pop().unwrap().violation.rule.name);
        }
        Ok(response.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect())
    }

    /// Sends the request, and appends the reply and the result of its call.
    fn append_step(&mut self) {
        let events = self.send_request(&[]).unwrap();
        let find_value = |pointer| events.iter().find_map(|event| event.pointer(pointer)).cloned().unwrap_or_default();
        let (field, messages) = match self.target.0 {
            Anthropic => {
                let id = find_value("/content_block/id");
                let signature = find_value("/delta/signature");
                let mut blocks = vec![json!({ "type": "tool_use", "id": id, "name": "f", "input": {} })];
                if signature.is_string() {
                    let text = find_value("/delta/thinking");
                    blocks.insert(0, json!({ "type": "thinking", "thinking": text, "signature": signature }));
                }
                let result = json!({ "type": "tool_result", "tool_use_id": id, "content": "ok" });
                let reply = json!({ "role": "assistant", "content": blocks });
                ("messages", vec![reply, json!({ "role": "user", "content": [result] })])
            }
            OpenAiResponses => {
                let mut items = find_value("/response/output").as_array().unwrap().clone();
                items.push(json!({ "type": "function_call_output", "call_id": items[2]["call_id"], "output": "ok" }));
                ("input", items)
            }
            Gemini => {
                let reply = events[events.len() - 2]["candidates"][0]["content"].clone();
                let response = json!({ "id": reply["parts"][0]["functionCall"]["id"], "name": "f", "response": {} });
                ("contents", vec![reply, json!({ "role": "user", "parts": [{ "functionResponse": response }] })])
            }
            provider => {
                let id = find_value("/choices/0/delta/tool_calls/0/id");
                let call = json!({ "id": id, "type": "function", "function": { "name": "f", "arguments": "{}" } });
                let mut reply = json!({ "role": "assistant", "tool_calls": [call] });
                if provider == DeepSeek {
                    reply["reasoning_content"] = find_value("/choices/0/delta/reasoning_content");
                }
                ("messages", vec![reply, json!({ "role": "tool", "tool_call_id": id, "content": "ok" })])
            }
        };
        self.request[field].as_array_mut().unwrap().extend(messages);
    }
}

/// A last segment of `+INDEX` inserts into an array.
fn apply_edit(request: &mut Value, (pointer, value): &Edit) {
    let (parent_pointer, key) = pointer.rsplit_once('/').unwrap();
    match request.pointer_mut(parent_pointer).unwrap() {
        Value::Array(items) if value.is_null() => drop(items.remove(key.parse().unwrap())),
        Value::Array(items) => items.insert(key.parse().unwrap(), value.clone()),
        Value::Object(fields) if value.is_null() => drop(fields.remove(key).unwrap()),
        parent => parent[key] = value.clone(),
    }
}

/// Returns the expected rule, the target and the edits that make its valid request violate the rule.
#[rustfmt::skip]
fn list_violations() -> Vec<(&'static str, Target, Vec<Edit>)> {
    let remove = |pointer| (pointer, Value::Null);
    let user = json!({ "role": "user", "content": "more" });
    let assistant = json!({ "role": "assistant", "content": "more" });
    let marked_text = json!({ "type": "text", "text": "a", "cache_control": { "type": "ephemeral" } });
    let image_url = json!([{ "type": "image_url", "image_url": { "url": "data:image/png;base64,AA==" } }]);
    let chat_tool = json!({ "type": "function", "function": { "name": "f", "parameters": { "type": "object", "properties": {} } } });
    let open_format = json!({ "type": "json_schema", "name": "g", "strict": true, "schema": { "type": "object", "properties": {} } });
    let bounded_schema = json!({ "type": "object", "properties": { "a": { "type": "string", "minLength": 1 } }, "additionalProperties": false });
    let set_thinking = |config: Value| vec![("/generationConfig", json!({ "thinkingConfig": config }))];
    vec![
        ("unknown-model", SONNET, vec![("/model", json!("claude-sonnet-5.6"))]),

        ("anthropic.unknown-field", SONNET, vec![("/temperature", json!(0))]),
        ("anthropic.unknown-field", SONNET, vec![("/messages/0/name", json!("a"))]),
        ("anthropic.unknown-field", SONNET, vec![("/thinking", json!({ "type": "adaptive", "block_binding": {} }))]),
        ("anthropic.max-tokens", SONNET, vec![remove("/max_tokens")]),
        ("anthropic.max-tokens", HAIKU, vec![("/max_tokens", json!(64_001))]),
        ("anthropic.first-role", SONNET, vec![remove("/messages/0")]),
        ("anthropic.prefill", SONNET, vec![("/messages/+7", assistant.clone())]),
        ("anthropic.empty-content", SONNET, vec![("/messages/0/content", json!([]))]),
        ("anthropic.empty-content", SONNET, vec![("/messages/0/content", json!("\n"))]),
        ("anthropic.call-id", SONNET, vec![("/messages/1/content/1/id", json!("a|b"))]),
        ("anthropic.unique-call-id", SONNET, vec![("/messages/1/content/1/id", json!("a")), ("/messages/3/content/1/id", json!("a"))]),
        ("anthropic.pairing", SONNET, vec![("/messages/6/content", json!("no result"))]),
        ("anthropic.results-first", SONNET, vec![("/messages/+6", user.clone())]),
        ("anthropic.error-result-image", SONNET, vec![("/messages/6/content/0/is_error", json!(true)), ("/messages/6/content/0/content", json!([{ "type": "image" }]))]),
        ("anthropic.cache-mark-count", SONNET, vec![("/system", json!(vec![marked_text; 5]))]),
        ("anthropic.tool-name", SONNET, vec![("/tools/0/name", json!("a.b"))]),
        ("anthropic.tool-schema-root", SONNET, vec![("/tools/0/input_schema/anyOf", json!([{}]))]),
        ("anthropic.strict-schema", SONNET, vec![("/tools/0/strict", json!(true))]),
        ("anthropic.strict-schema", SONNET, vec![("/output_config", json!({ "format": { "type": "json_schema", "schema": bounded_schema } }))]),
        ("anthropic.thinking-type", SONNET, vec![("/thinking", json!({ "type": "disabled" }))]),
        ("anthropic.thinking-type", HAIKU, vec![("/thinking", json!({ "type": "adaptive" }))]),
        ("anthropic.thinking-budget", HAIKU, vec![("/thinking/budget_tokens", json!(4096))]),
        ("anthropic.effort", SONNET, vec![("/output_config", json!({ "effort": "minimal" }))]),
        ("anthropic.effort", HAIKU, vec![("/output_config", json!({ "effort": "low" }))]),
        ("anthropic.forced-tool", SONNET, vec![("/tool_choice", json!({ "type": "tool", "name": "f" }))]),
        ("anthropic.forced-tool", HAIKU, vec![("/tool_choice", json!({ "type": "any" }))]),
        ("anthropic.leading-thinking", HAIKU, vec![remove("/messages/1/content/0")]),
        ("anthropic.tampered-signature", HAIKU, vec![("/messages/1/content/0/signature", json!("AAAA"))]),
        ("anthropic.tampered-signature", SONNET, vec![("/messages/1/content/0/thinking", json!("edited"))]),
        ("anthropic.prefix-binding", SONNET, vec![("/system", json!("other rules"))]),
        ("anthropic.prefix-binding", SONNET, vec![("/tools/0/description", json!("new"))]),
        ("anthropic.prefix-binding", SONNET, vec![("/messages/2/content/0/content", json!("edited"))]),
        ("anthropic.thinking-chain", SONNET, vec![remove("/messages/3/content/0")]),

        ("openai.effort", RESPONSES, vec![("/reasoning", json!({ "effort": "none" }))]),
        ("openai.effort", CHAT, vec![("/reasoning_effort", json!("minimal"))]),
        ("openai.name", RESPONSES, vec![("/tools/0/name", json!("a".repeat(65)))]),
        ("openai.schema-root", RESPONSES, vec![("/tools/0/parameters/oneOf", json!([{}]))]),
        ("openai.schema-properties", CHAT, vec![remove("/tools/0/function/parameters/properties")]),
        ("openai.schema-items", RESPONSES, vec![("/tools/0/parameters/properties/a/type", json!(["array", "null"]))]),
        ("openai.strict-schema", RESPONSES, vec![("/text", json!({ "format": open_format }))]),
        ("openai.strict-schema", CHAT, vec![("/tools/0/function/strict", json!(true)), ("/tools/0/function/parameters/additionalProperties", json!(false))]),

        ("responses.unknown-field", RESPONSES, vec![("/max_tokens", json!(100))]),
        ("responses.unknown-field", RESPONSES, vec![("/input/0/phase", json!("commentary"))]),
        ("responses.max-output-tokens", RESPONSES, vec![("/max_output_tokens", json!(15))]),
        ("responses.part-type", RESPONSES, vec![("/input/2/content/0/type", json!("input_text"))]),
        ("responses.call-id", RESPONSES, vec![("/input/3/id", json!("toolu_1"))]),
        ("responses.pairing", RESPONSES, vec![remove("/input/3")]),
        ("responses.pairing", RESPONSES, vec![remove("/input/4")]),
        ("responses.unstored-reasoning", RESPONSES, vec![remove("/input/1/encrypted_content")]),
        ("responses.encrypted-content", RESPONSES, vec![("/input/1/encrypted_content", json!("AAAA"))]),
        ("responses.trailing-reasoning", RESPONSES, vec![("/input/+2", user.clone())]),
        ("responses.missing-reasoning", RESPONSES, vec![remove("/input/1")]),
        ("responses.phase", RESPONSES, vec![remove("/input/2/phase")]),

        ("chat.pairing", CHAT, vec![("/messages/+2", user.clone())]),
        ("chat.pairing", DEEPSEEK, vec![remove("/messages/1")]),
        ("chat.unique-call-id", CHAT, vec![("/messages/1/tool_calls/0/id", json!("a")), ("/messages/3/tool_calls/0/id", json!("a"))]),
        ("chat.empty-assistant", MISTRAL, vec![("/messages/+1", json!({ "role": "assistant", "content": "" }))]),
        ("chat.output-limit", MISTRAL, vec![("/max_tokens", json!(262_145))]),
        ("openai-chat.unknown-field", CHAT, vec![("/messages/1/reasoning_content", json!(""))]),
        ("openai-chat.max-tokens", CHAT, vec![("/max_tokens", json!(100))]),
        ("openai-chat.tool-count", CHAT, vec![("/tools", json!(vec![chat_tool; 129]))]),
        ("openai-chat.tools-with-effort", CHAT, vec![remove("/reasoning_effort")]),
        ("openai-chat.tools-with-effort", CHAT, vec![("/model", json!("gpt-5.5")), ("/reasoning_effort", json!("low"))]),
        ("openai-chat.call-id", CHAT, vec![("/messages/1/tool_calls/0/id", json!("a".repeat(41)))]),
        ("openai-chat.part-type", CHAT, vec![("/messages/2/content", image_url.clone())]),

        ("gemini.unknown-field", GEMINI_4, vec![("/stream", json!(true))]),
        ("gemini.unknown-field", GEMINI_4, vec![("/tools/0/functionDeclarations/0/parameters", json!({ "const": 1 }))]),
        ("gemini.max-output-tokens", GEMINI_2, vec![("/generationConfig", json!({ "maxOutputTokens": 65_537 }))]),
        ("gemini.thinking-level", GEMINI_4, set_thinking(json!({ "thinkingLevel": "MINIMAL" }))),
        ("gemini.thinking-level", GEMINI_2, set_thinking(json!({ "thinkingLevel": "LOW" }))),
        ("gemini.thinking-budget", GEMINI_2, set_thinking(json!({ "thinkingBudget": 0 }))),
        ("gemini.thinking-budget", GEMINI_4, set_thinking(json!({ "thinkingLevel": "LOW", "thinkingBudget": 128 }))),
        ("gemini.response-mime-type", GEMINI_4, vec![("/generationConfig", json!({ "responseJsonSchema": {} }))]),
        ("gemini.tool-name", GEMINI_4, vec![("/tools/0/functionDeclarations/0/name", json!("a b"))]),
        ("gemini.empty-content", GEMINI_4, vec![("/contents/0/parts/0/text", json!(""))]),
        ("gemini.call-order", GEMINI_4, vec![remove("/contents/0")]),
        ("gemini.pairing", GEMINI_4, vec![remove("/contents/6")]),
        ("gemini.pairing", GEMINI_2, vec![("/contents/2/parts/0/functionResponse/name", json!("g"))]),
        ("gemini.call-id", GEMINI_4, vec![remove("/contents/2/parts/0/functionResponse/id")]),
        ("gemini.response-image", GEMINI_2, vec![("/contents/2/parts/+1", json!({ "inlineData": {} }))]),
        ("gemini.missing-signature", GEMINI_4, vec![remove("/contents/1/parts/0/thoughtSignature")]),
        ("gemini.corrupt-signature", GEMINI_4, vec![("/contents/1/parts/0/thoughtSignature", json!("AAAA"))]),

        ("deepseek.effort", DEEPSEEK, vec![("/reasoning_effort", json!("none"))]),
        ("deepseek.reasoning-content", DEEPSEEK, vec![remove("/messages/1/reasoning_content")]),
        ("deepseek.image", DEEPSEEK, vec![("/messages/0/content", image_url)]),
        ("deepseek.response-format", DEEPSEEK, vec![("/response_format", json!({ "type": "json_schema" }))]),
        ("deepseek.forced-tool", DEEPSEEK, vec![("/tool_choice", json!("required"))]),

        ("mistral.unknown-field", MISTRAL, vec![("/stream_options", json!({ "include_usage": true }))]),
        ("mistral.unknown-field", MISTRAL, vec![("/messages/1/reasoning_content", json!(""))]),
        ("mistral.effort", MISTRAL, vec![("/reasoning_effort", json!("none"))]),
        ("mistral.call-id", MISTRAL, vec![("/messages/1/tool_calls/0/id", json!("call_1234"))]),
        ("mistral.tool-name", MISTRAL, vec![("/tools/0/function/name", json!("a.b"))]),
        ("mistral.role-order", MISTRAL, vec![("/messages/+7", user)]),
        ("mistral.last-role", MISTRAL, vec![("/messages/+7", assistant)]),
    ]
}

#[test]
fn each_rule_rejects_a_request_that_violates_it() {
    for (expected_rule, target, edits) in list_violations() {
        let client = Client::with_history(target);
        assert_eq!(client.send_request(&[]).err(), None, "{target:?}");
        assert_eq!(client.send_request(&edits).err(), Some(expected_rule), "{target:?} with {edits:?}");
    }
}

#[test]
fn every_rule_has_a_violating_request() {
    let tested_rules = BTreeSet::from_iter(list_violations().into_iter().map(|(rule, ..)| rule));
    assert_eq!(BTreeSet::from_iter(StrictMode::list_rules().iter().map(|rule| rule.name)), tested_rules);
}

#[test]
fn thinking_blocks_stay_valid_after_the_edits_that_the_binding_ignores() {
    let client = Client::with_history(SONNET);
    let marked_prompt = json!([{ "type": "text", "text": "hi\n", "cache_control": { "type": "ephemeral" } }]);
    for edit in [
        ("/messages/0/content", marked_prompt),
        ("/tools/0/cache_control", json!({ "type": "ephemeral" })),
        ("/output_config", json!({ "effort": "max" })),
        ("/messages/1/content/0", Value::Null),
        ("/messages/5/content/0", Value::Null),
    ] {
        assert_eq!(client.send_request(std::slice::from_ref(&edit)).err(), None, "{edit:?}");
    }
}

#[test]
fn a_schema_constrained_request_gets_a_value_that_fits() {
    let schema = json!({
        "type": "object", "required": ["grades"], "additionalProperties": false,
        "properties": { "grades": { "type": "array", "items": { "$ref": "#/$defs/grade" } } },
        "$defs": { "grade": { "enum": ["correct"] } },
    });
    let format = json!({ "type": "json_schema", "name": "g", "strict": true, "schema": schema });
    let anthropic_config = json!({ "format": { "type": "json_schema", "schema": schema } });
    let gemini_config = json!({ "responseMimeType": "application/json", "responseJsonSchema": schema });
    let chat_format =
        json!({ "type": "json_schema", "json_schema": { "name": "g", "strict": true, "schema": schema } });
    let forced_call = vec![
        ("/thinking", json!({ "type": "disabled" })),
        ("/tool_choice", json!({ "type": "function", "function": { "name": "f" } })),
        ("/tools/0/function/parameters", schema),
    ];
    for (target, edits, text_pointer) in [
        (SONNET, vec![("/output_config", anthropic_config)], "/delta/text"),
        (RESPONSES, vec![("/text", json!({ "format": format }))], "/delta"),
        (GEMINI_4, vec![("/generationConfig", gemini_config)], "/candidates/0/content/parts/0/text"),
        (MISTRAL, vec![("/response_format", chat_format)], "/choices/0/delta/content"),
        (DEEPSEEK, forced_call, "/choices/0/delta/tool_calls/0/function/arguments"),
    ] {
        let events = Client::new(target).send_request(&edits).unwrap();
        let text = String::from_iter(events.iter().filter_map(|event| event.pointer(text_pointer)?.as_str()));
        assert_eq!(text, r#"{"grades":["correct"]}"#, "{target:?}");
    }
}
