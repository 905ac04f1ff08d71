//! The four model protocols, and the protocol violations that real servers commit.

use crate::images::{PNG, PNG_IN_BASE64};
use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::{AGENT, create_env_with_session, get_entry_text};

const SIGNATURE: &str = "sig-0123";
const APIS: [&str; 4] = ["openai-chat", "openai-responses", "anthropic", "gemini"];

/// Configures one provider per protocol, named after the protocol and served by the mock model.
fn create_env_with_all_protocols() -> TestEnvironment {
    let mut env = TestEnvironment::new(AGENT);
    let build_provider = |api| (api, json!({ "api": api, "baseUrl": env.model.url, "apiKeyEnv": "MOCK_KEY" }));
    env.write_settings(json!({}), json!({ "providers": Value::from_iter(APIS.map(build_provider)) }));
    env.variables.insert("MOCK_KEY".into(), "secret-key-1".into());
    env.write_file("a.txt", "alpha");
    env.write_file("b.png", PNG);
    env
}

/// Builds a reply with signed reasoning and two parallel `read` calls.
/// Its usage is 100 input tokens, of which 40 are cached, and 10 output tokens.
fn build_reasoning_reply(api: &str) -> Reply {
    let [text_arguments, image_arguments] = ["a.txt", "b.png"].map(|path| json!({ "path": path }));
    match api {
        "openai-chat" => {
            let build_call = |index: u8, arguments: &Value| {
                let function = json!({ "name": "read", "arguments": arguments.to_string() });
                json!({ "tool_calls": [{ "index": index, "id": format!("c{index}"), "function": function }] })
            };
            let detail = json!({ "type": "reasoning.text", "text": "hmm", "signature": SIGNATURE });
            Reply::chat(
                [
                    json!({ "reasoning": "hmm", "reasoning_details": [detail] }),
                    build_call(0, &text_arguments),
                    build_call(1, &image_arguments),
                ],
                "tool_calls",
            )
        }
        "openai-responses" => {
            let build_done_event = |item| json!({ "type": "response.output_item.done", "item": item });
            let build_call = |id, arguments: &Value| {
                build_done_event(
                    json!({ "type": "function_call", "call_id": id, "name": "read", "arguments": arguments.to_string() }),
                )
            };
            let usage =
                json!({ "input_tokens": 100, "input_tokens_details": { "cached_tokens": 40 }, "output_tokens": 10 });
            Reply::from_events([
                json!({ "type": "response.reasoning_summary_text.delta", "delta": "hmm" }),
                build_done_event(
                    json!({ "type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE }),
                ),
                build_call("c0", &text_arguments),
                build_call("c1", &image_arguments),
                json!({ "type": "response.completed", "response": { "usage": usage } }),
            ])
        }
        "anthropic" => {
            let build_block = |index: u8, content_block: Value, deltas: Vec<Value>| {
                let start = json!({ "type": "content_block_start", "index": index, "content_block": content_block });
                let build_delta = move |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
                let stop = json!({ "type": "content_block_stop", "index": index });
                [start].into_iter().chain(deltas.into_iter().map(build_delta)).chain([stop])
            };
            let build_call = |index: u8, arguments: &Value| {
                let content_block =
                    json!({ "type": "tool_use", "id": format!("c{index}"), "name": "read", "input": {} });
                build_block(
                    index,
                    content_block,
                    vec![json!({ "type": "input_json_delta", "partial_json": arguments.to_string() })],
                )
            };
            let thinking_deltas = vec![
                json!({ "type": "thinking_delta", "thinking": "hmm" }),
                json!({ "type": "signature_delta", "signature": SIGNATURE }),
            ];
            let usage = json!({ "input_tokens": 60, "cache_read_input_tokens": 40 });
            let end = json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": { "output_tokens": 10 } });
            Reply::from_events(
                [json!({ "type": "message_start", "message": { "usage": usage } })]
                    .into_iter()
                    .chain(build_block(0, json!({ "type": "thinking", "thinking": "" }), thinking_deltas))
                    .chain(build_call(1, &text_arguments).chain(build_call(2, &image_arguments)))
                    .chain([end, json!({ "type": "message_stop" })]),
            )
        }
        _ => {
            let parts = json!([
                { "text": "hmm", "thought": true },
                { "functionCall": { "name": "read", "args": text_arguments }, "thoughtSignature": SIGNATURE },
                { "functionCall": { "name": "read", "args": image_arguments } },
            ]);
            let usage = json!({ "promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 7, "thoughtsTokenCount": 3 });
            Reply::from_events([
                json!({ "candidates": [{ "content": { "parts": parts }, "finishReason": "STOP" }], "usageMetadata": usage }),
            ])
        }
    }
}

/// Replies "fine" in the protocol of `request`, and reports one input token and one output token.
fn reply_fine(request: &ReceivedRequest) -> Reply {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    match request.path.as_str() {
        "/v1/chat/completions" => Reply::text("fine").with_usage(1, 1),
        "/v1/responses" => Reply::from_events([
            json!({ "type": "response.output_text.delta", "delta": "fine" }),
            json!({ "type": "response.completed", "response": { "usage": usage } }),
        ]),
        "/v1/messages" => Reply::from_events([
            json!({ "type": "message_start", "message": { "usage": usage } }),
            json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": "fine" } }),
            json!({ "type": "message_stop" }),
        ]),
        "/v1/models/m:streamGenerateContent?alt=sse" => Reply::from_events([
            json!({ "candidates": [{ "content": { "parts": [{ "text": "fine" }] }, "finishReason": "STOP" }] }),
            json!({ "usageMetadata": { "promptTokenCount": 1, "candidatesTokenCount": 1 } }),
        ]),
        _ => Reply::error(404, json!({})),
    }
}

#[test]
fn each_protocol_transmits_reasoning_parallel_calls_an_image_the_key_and_usage() {
    let env = create_env_with_all_protocols();
    env.model.set_default_reply(reply_fine);
    let request_fields = [
        ("authorization", "/reasoning_effort"),
        ("authorization", "/reasoning/effort"),
        ("x-api-key", "/output_config/effort"),
        ("x-goog-api-key", "/generationConfig/thinkingConfig/thinkingLevel"),
    ];
    for (api, (key_header, level_pointer)) in APIS.into_iter().zip(request_fields) {
        env.model.enqueue_replies([build_reasoning_reply(api)]);
        let result = env.run_json(&["-p", "look", "--model", &format!("{api}/m"), "--reasoning", "high"]);
        assert_eq!(result["reply"], "fine", "{api}");
        assert_eq!(result["usage"], json!({ "input": 101, "cached": 40, "output": 11, "cost": null }), "{api}");
        let second_request = env.model.take_requests().remove(1);
        assert!(second_request.headers[key_header].to_str().unwrap().ends_with("secret-key-1"));
        assert_eq!(second_request.to_json().pointer(level_pointer).unwrap().as_str().unwrap().to_lowercase(), "high");
        for expected in [SIGNATURE, "alpha", PNG_IN_BASE64] {
            assert!(
                second_request.as_text().contains(expected),
                "{api} lacks {expected}: {}",
                second_request.as_text()
            );
        }
        assert_eq!(second_request.as_text().contains("cache_control"), api == "anthropic");
    }
}

#[test]
fn each_protocol_transmits_an_image_attached_to_a_prompt() {
    let env = create_env_with_all_protocols();
    env.model.set_default_reply(reply_fine);
    let image_pointers = [
        "/messages/2/content/1/image_url/url",
        "/input/1/content/1/image_url",
        "/messages/0/content/2/source/data",
        "/contents/0/parts/2/inlineData/data",
    ];
    for (api, pointer) in APIS.into_iter().zip(image_pointers) {
        env.run_ok(&["-p", "What is in b.png?", "--model", &format!("{api}/m")]);
        let request = env.model.take_requests().remove(0).to_json();
        assert!(
            request.pointer(pointer).and_then(|value| value.as_str()).unwrap_or("").contains(PNG_IN_BASE64),
            "{request}"
        );
    }
}

#[test]
fn the_model_can_change_across_providers_and_a_signature_is_sent_only_to_its_issuer() {
    let env = create_env_with_all_protocols();
    env.model.set_default_reply(reply_fine);
    for source_api in APIS {
        env.run_ok(&["new", "--name", source_api, "--model", &format!("{source_api}/m")]);
        env.model.enqueue_replies([build_reasoning_reply(source_api)]);
        env.send_and_wait(source_api, "look");
        for target_api in APIS {
            env.send_and_wait(source_api, &format!("/model {target_api}/m"));
            assert_eq!(env.send_and_wait(source_api, "again"), "fine\n");
            let request = env.model.take_requests().pop().unwrap();
            assert!(request.as_text().contains("alpha"));
            assert_eq!(request.as_text().contains(SIGNATURE), source_api == target_api, "{source_api} to {target_api}");
        }
    }
}

#[test]
fn a_truncated_stream_is_retried_without_a_partial_signature_or_call() {
    let env = create_env_with_all_protocols();
    env.model.set_default_reply(reply_fine);
    // `event_count` is the number of events before the protocol's end-of-reply event.
    for (api, event_count) in APIS.into_iter().zip([3, 4, 11, 0]) {
        env.model.enqueue_replies([build_reasoning_reply(api).truncate_after_events(event_count)]);
        let output = env.run_command(&["-p", "look", "--model", &format!("{api}/m")]);
        assert_eq!(output.stdout, "fine\n", "{api}: {output:?}");
        assert!(output.stderr.contains("the stream was cut"), "{api}: {output:?}");
        let requests = env.model.take_requests();
        assert_eq!(requests[0].body, requests[1].body);
    }
}

fn build_call_fragment(id: Option<&str>, name: Option<&str>, arguments: &str) -> Value {
    json!({ "tool_calls": [{ "index": 0, "id": id, "function": { "name": name, "arguments": arguments } }] })
}

#[test]
fn parallel_calls_that_all_have_index_0_stay_separate_even_when_the_stream_ends_with_stop() {
    let env = create_env_with_session();
    for name in ["a", "b"] {
        env.write_file(name, name.to_uppercase());
    }
    for [first_id, second_id] in [[Some("c1"), Some("c2")], [None, None], [Some("same"), Some("same")]] {
        let fragments = [
            build_call_fragment(first_id, Some("read"), r#"{"path":"#),
            build_call_fragment(None, None, r#""a"}"#),
            build_call_fragment(second_id, Some("read"), r#"{"path":"b"}"#),
        ];
        env.model.enqueue_replies([Reply::chat(fragments, "stop"), Reply::text("ok")]);
        env.send_and_wait("s", "go");
        let request = env.model.take_requests().remove(1);
        assert!(request.messages().ends_with(&["tool: A".into(), "tool: B".into()]), "{:?}", request.messages());
        let body = request.to_json();
        let [.., first_result, second_result] = &body["messages"].as_array().unwrap()[..] else {
            panic!("expected at least two messages: {body}")
        };
        assert_ne!(first_result["tool_call_id"], second_result["tool_call_id"]);
    }
}

#[test]
fn a_call_with_incomplete_arguments_gets_an_error_and_never_runs() {
    let env = create_env_with_session();
    for (arguments, finish_reason) in
        [(r#"{"command": "touch ran"#, "length"), (r#"{"command": "touch ran""#, "stop"), ("", "length")]
    {
        env.model.enqueue_replies([
            Reply::chat([build_call_fragment(Some("c"), Some("bash"), arguments)], finish_reason),
            Reply::text("ok"),
        ]);
        env.send_and_wait("s", "go");
        let request = env.model.take_requests().remove(1);
        assert!(request.last_message().contains("not a complete JSON object"), "{}", request.last_message());
    }
    assert!(!env.project.join("ran").exists());
}

#[test]
fn a_call_aborted_by_an_interrupt_or_a_crash_gets_a_result_and_is_not_run_again() {
    let env = create_env_with_session();
    let slow_call = ("bash", json!({ "command": "echo x >> ran; sleep 600" }));
    for (expected_count, should_crash) in [(1, false), (2, true)] {
        env.model.enqueue_replies([Reply::tool_calls([slow_call.clone(), slow_call.clone()]), Reply::text("ok")]);
        env.run_ok(&["send", "s", "go"]);
        // The file does not exist until the command has run once.
        let count_executions = || std::fs::read_to_string(env.project.join("ran")).unwrap_or_default().lines().count();
        agentd_testkit::wait_until("the command", || (count_executions() == expected_count).then_some(()));
        if should_crash {
            env.kill_daemon();
        } else {
            env.run_ok(&["interrupt", "s"]);
        }
        env.run_ok(&["wait", "s"]);
        env.send_and_wait("s", "carry on");
        let messages = env.model.take_requests().remove(1).messages();
        assert!(
            messages.iter().rev().skip(1).take(2).all(|message| message.starts_with("tool: This call was interrupted")),
            "{messages:?}"
        );
        assert_eq!(count_executions(), expected_count);
    }
}

#[test]
fn a_model_without_image_support_gets_the_conversation_without_images() {
    let env = create_env_with_session();
    env.write_file("b.png", PNG);
    let refusal = Reply::error(500, json!({ "message": "image input is not supported" }));
    env.model.enqueue_replies([Reply::tool_call("read", json!({ "path": "b.png" })), refusal, Reply::text("ok")]);
    assert_eq!(env.send_and_wait("s", "look"), "ok\n");
    assert!(!env.model.wait_for_request(2).as_text().contains("image_url"));
    assert!(get_entry_text(&env.read_entries("s", "notice")[0]).contains("image input is not supported"));
    crate::call_tool(&env, "read", json!({ "path": "b.png" }));
    assert_eq!(env.model.wait_for_request(4).as_text().matches("base64").count(), 1);
}

#[test]
fn the_default_first_request_is_under_8_kb_in_every_protocol() {
    let env = create_env_with_all_protocols();
    env.model.set_default_reply(reply_fine);
    for api in APIS {
        env.run_ok(&["-p", "hi", "--model", &format!("{api}/m")]);
    }
    let tools = env.model.wait_for_request(0).tool_names();
    for expected in ["read", "write", "edit", "bash", "grep", "find"] {
        assert!(tools.contains(&expected.to_string()), "{expected}: {tools:?}");
    }
    let sizes: Vec<_> = env.model.requests().iter().map(|request| request.body.len()).collect();
    assert!(sizes.iter().all(|size| *size < 8000), "{sizes:?}");
}
