//! Repairs of requests that a server rejects with an error whose wording is unknown.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::images::PNG;
use crate::{create_env_with_session, get_entry_text};

/// Rejects the requests that `is_invalid` selects, and answers the others with `respond`. Returns the rejection count.
fn reject_if(
    env: &TestEnvironment,
    is_invalid: impl Fn(&ReceivedRequest) -> bool + Send + 'static,
    respond: fn(&ReceivedRequest) -> Reply,
) -> Arc<AtomicUsize> {
    let rejection_count = Arc::<AtomicUsize>::default();
    let counter = rejection_count.clone();
    env.model.set_default_reply(move |request| {
        if !is_invalid(request) {
            return respond(request);
        }
        counter.fetch_add(1, Ordering::Relaxed);
        Reply::error(400, json!({ "message": "E1234" }))
    });
    rejection_count
}

fn answer_ok(_: &ReceivedRequest) -> Reply {
    Reply::text("ok")
}

fn answer_with_signature(_: &ReceivedRequest) -> Reply {
    let detail = json!({ "type": "reasoning.text", "text": "hmm", "signature": "signature-1" });
    Reply::chat([json!({ "reasoning": "hmm", "reasoning_details": [detail] }), json!({ "content": "ok" })], "stop")
}

fn list_warnings(env: &TestEnvironment) -> Vec<String> {
    let notices = env.read_entries("s", "notice");
    notices.iter().filter(|notice| notice["level"] == "warning").map(|notice| get_entry_text(notice).into()).collect()
}

fn add_mcp_tools(env: &TestEnvironment, provider: Value, schemas: Value) {
    env.write_file("server.py", include_str!("../fixtures/mcp_schemas.py"));
    let server = json!({ "command": "python3", "args": ["server.py", schemas.to_string()] });
    env.write_settings(provider, json!({ "mcpServers": { "t": server } }));
    env.send_and_wait("s", "/reload");
    agentd_testkit::wait_until("the tools", || env.send_and_wait("s", "/tools").contains("mcp__t__").then_some(()));
}

fn list_last_mcp_tools(env: &TestEnvironment) -> Vec<String> {
    let tools = env.model.requests().pop().unwrap().tool_names();
    tools.iter().filter_map(|name| name.strip_prefix("mcp__t__")).map(Into::into).collect()
}

#[test]
fn rejected_reasoning_is_omitted_from_then_on_even_after_a_restart() {
    let env = create_env_with_session();
    let rejection_count = reject_if(&env, |request| request.as_text().contains("signature-1"), answer_with_signature);
    for prompt in ["one", "two", "three"] {
        assert_eq!(env.send_and_wait("s", prompt), "ok\n");
    }
    env.kill_daemon();
    assert_eq!(env.send_and_wait("s", "four"), "ok\n");
    assert_eq!(rejection_count.load(Ordering::Relaxed), 1);
    assert_eq!(list_warnings(&env).len(), 1);
}

#[test]
fn adjacent_user_messages_are_merged_for_a_server_that_rejects_them() {
    let env = create_env_with_session();
    let has_repeated_role =
        |request: &ReceivedRequest| request.messages().windows(2).any(|pair| pair[0][..4] == pair[1][..4]);
    let rejection_count = reject_if(&env, has_repeated_role, answer_ok);
    env.send_and_wait("s", "!echo context");
    assert_eq!(env.send_and_wait("s", "one"), "ok\n");
    assert_eq!(env.send_and_wait("s", "two"), "ok\n");
    assert!(env.model.requests().pop().unwrap().messages()[0].contains("context"));
    assert_eq!(rejection_count.load(Ordering::Relaxed), 1);
}

#[test]
fn rejected_images_are_omitted_and_valid_reasoning_is_restored() {
    let env = create_env_with_session();
    env.write_file("a.png", PNG);
    reject_if(&env, |request| request.as_text().contains("image_url"), answer_with_signature);
    env.send_and_wait("s", "one");
    assert_eq!(env.send_and_wait("s", "What is in a.png?"), "ok\n");
    env.model.take_requests();
    env.send_and_wait("s", "three");
    assert_eq!(env.model.requests().len(), 1);
    assert!(env.model.wait_for_request(0).as_text().contains("signature-1"));
}

#[test]
fn only_the_rejected_third_party_tool_is_omitted() {
    let env = create_env_with_session();
    let valid_schema = json!({ "type": "object" });
    let invalid_schema = json!({ "properties": { "x": { "format": "unsupported" } } });
    add_mcp_tools(
        &env,
        json!({}),
        json!({ "a": valid_schema, "b": valid_schema, "c": invalid_schema, "d": valid_schema, "e": valid_schema }),
    );
    let rejection_count = reject_if(&env, |request| request.as_text().contains("unsupported"), answer_ok);
    assert_eq!(env.send_and_wait("s", "one"), "ok\n");
    let first_turn_rejections = rejection_count.load(Ordering::Relaxed);
    env.send_and_wait("s", "two");
    assert_eq!(rejection_count.load(Ordering::Relaxed), first_turn_rejections);
    assert_eq!(list_last_mcp_tools(&env), ["a", "b", "d", "e"]);
    assert!(list_warnings(&env)[0].contains("`mcp__t__c`"));
}

#[test]
fn tools_beyond_the_models_limit_are_omitted_with_one_warning() {
    let env = create_env_with_session();
    env.model.set_default_reply(answer_ok);
    env.send_and_wait("s", "one");
    let max_tools = env.model.wait_for_request(0).tool_names().len() + 1;
    add_mcp_tools(&env, json!({ "quirks": { "maxTools": max_tools } }), json!({ "a": {}, "b": {} }));
    env.send_and_wait("s", "two");
    env.send_and_wait("s", "three");
    assert_eq!(list_last_mcp_tools(&env), ["a"]);
    assert_eq!(list_warnings(&env).len(), 1);
}

#[test]
fn a_request_that_exceeds_an_unknown_limit_is_compacted() {
    let env = create_env_with_session();
    reject_if(&env, |request| request.body.len() > 30_000, answer_ok);
    for turn in 0..12 {
        assert_eq!(env.send_and_wait("s", &format!("{turn} {}", "x".repeat(5000))), "ok\n");
    }
    assert!(!env.read_entries("s", "compaction").is_empty());
}

#[test]
fn a_compaction_that_does_not_help_is_discarded() {
    let env = create_env_with_session();
    reject_if(&env, |request| request.last_message().ends_with("invalid"), answer_ok);
    for turn in 0..4 {
        env.send_and_wait("s", &format!("{turn} {}", "x".repeat(5000)));
    }
    assert!(env.run_expecting_failure(&["send", "s", "invalid", "--wait"]).contains("HTTP 400: E1234"));
    assert!(env.model.requests().iter().any(|request| request.as_text().contains("Write the summary")));
    assert!(env.read_entries("s", "compaction").is_empty());
    assert!(list_warnings(&env).is_empty());
}

#[test]
fn a_short_conversation_with_nothing_to_repair_fails_immediately() {
    let env = create_env_with_session();
    let rejection_count = reject_if(&env, |request| request.last_message().ends_with("two"), answer_ok);
    env.send_and_wait("s", "one");
    env.run_expecting_failure(&["send", "s", "two", "--wait"]);
    assert_eq!(rejection_count.load(Ordering::Relaxed), 1);
    assert_eq!(env.model.requests().len(), 2);
}

#[test]
fn a_summary_truncated_by_reasoning_is_requested_again_without_a_limit() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("ok"), Reply::chat([json!({ "content": "The user" })], "length")]);
    env.model.enqueue_replies([Reply::text("The user said one.")]);
    env.send_and_wait("s", "one");
    env.send_and_wait("s", "/compact");
    assert_eq!(env.read_entries("s", "compaction")[0]["summary"], "The user said one.");
    assert_eq!(env.model.wait_for_request(2).to_json().get("max_tokens"), None);
}

fn contains_poison(request: &ReceivedRequest) -> bool {
    request.as_text().contains("POISON")
}

fn send_expecting_failure(env: &TestEnvironment, prompt: &str) -> String {
    env.run_expecting_failure(&["send", "s", prompt, "--wait"])
}

fn get_last_request_text(env: &TestEnvironment) -> String {
    env.model.requests().pop().unwrap().messages().join("\n")
}

#[test]
fn rejected_prompts_are_left_out_of_later_requests_even_after_a_restart() {
    let env = create_env_with_session();
    let rejection_count = reject_if(&env, contains_poison, answer_ok);
    env.send_and_wait("s", "first prompt");
    assert!(send_expecting_failure(&env, "POISON").contains("left out of the context"));
    assert!(send_expecting_failure(&env, "POISON").contains("`/new`"));
    env.kill_daemon();
    assert_eq!(env.send_and_wait("s", "second prompt"), "ok\n");
    assert!(list_warnings(&env)[0].contains("left out of the context"));
    env.kill_daemon();
    rejection_count.store(0, Ordering::Relaxed);
    env.send_and_wait("s", "third prompt");
    assert_eq!(rejection_count.load(Ordering::Relaxed), 0);
    let text = get_last_request_text(&env);
    assert!(text.contains("first prompt\nassistant: ok") && text.contains("second prompt"), "{text}");
}

#[test]
fn a_rejected_tool_result_or_call_is_left_out_and_the_prompt_stays() {
    for (command, is_call_kept) in [("cat data.txt", true), ("true POISON", false)] {
        let env = create_env_with_session();
        env.write_file("data.txt", "POISON");
        reject_if(&env, contains_poison, answer_ok);
        env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": command }))]);
        send_expecting_failure(&env, "the task");
        assert_eq!(env.send_and_wait("s", "continue"), "ok\n");
        let text = get_last_request_text(&env);
        assert!(text.contains("the task"), "{text}");
        assert_eq!(text.contains("tool: The call ran"), is_call_kept, "{text}");
    }
}

#[test]
fn a_prompt_that_was_rejected_because_of_a_setting_stays_in_the_context() {
    let env = create_env_with_session();
    env.write_settings(json!({ "maxOutputTokens": 7777 }), json!({}));
    reject_if(&env, |request| request.as_text().contains(":7777"), answer_ok);
    for prompt in ["the task", "try again"] {
        send_expecting_failure(&env, prompt);
    }
    env.write_settings(json!({ "maxOutputTokens": 100 }), json!({}));
    assert_eq!(env.send_and_wait("s", "continue"), "ok\n");
    assert!(get_last_request_text(&env).contains("the task"));
}

#[test]
fn a_message_that_fails_the_request_for_a_summary_is_left_out() {
    let env = create_env_with_session();
    env.write_settings(json!({ "contextWindow": 8000 }), json!({}));
    reject_if(&env, contains_poison, answer_ok);
    env.send_and_wait("s", &"x".repeat(8000));
    send_expecting_failure(&env, &"POISON ".repeat(2000));
    assert_eq!(env.send_and_wait("s", "next"), "ok\n");
}
