//! Unusual, empty, unbounded and refused model replies, and their recorded cost.

use std::time::Duration;

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::create_env_with_session;

/// Creates session `s`, whose model costs one dollar for a million tokens.
fn create_priced_session(mut provider: Value) -> TestEnvironment {
    let env = create_env_with_session();
    provider["models"]["m"]["price"] = json!({ "input": 1, "output": 1 });
    env.write_settings(provider, json!({}));
    env
}

fn get_usage(env: &TestEnvironment) -> Value {
    env.run_json(&["usage"])[0].clone()
}

fn build_text_reply(deltas: &[&str]) -> Reply {
    Reply::chat(deltas.iter().map(|delta| json!({ "content": delta })), "stop")
}

#[test]
fn content_parts_are_read_as_reasoning_and_text() {
    let env = create_env_with_session();
    let thinking = json!([{ "type": "thinking", "thinking": [{ "type": "text", "text": "hmm" }] }]);
    env.model.enqueue_replies([Reply::chat([json!({ "content": thinking }), json!({ "content": "Paris" })], "stop")]);
    assert_eq!(env.send_and_wait("s", "hi"), "Paris\n");
}

#[test]
fn think_tags_are_not_part_of_the_answer() {
    let env = create_env_with_session();
    env.model.enqueue_replies([build_text_reply(&["<thi", "nk>hmm</th", "ink>\n\n", "Paris"])]);
    assert_eq!(env.run_ok(&["-p", "hi"]), "Paris\n");
}

#[test]
fn a_calls_thought_signature_and_the_reasoning_field_are_sent_back() {
    let env = create_env_with_session();
    let extra_content = json!({ "google": { "thought_signature": "signature-1" } });
    let function = json!({ "name": "find", "arguments": "{}" });
    let call = json!({ "index": 0, "id": "c", "function": function, "extra_content": extra_content });
    env.model
        .enqueue_replies([Reply::chat([json!({ "reasoning": "hmm" }), json!({ "tool_calls": [call] })], "tool_calls")]);
    env.model.enqueue_replies([Reply::text("ok")]);
    env.send_and_wait("s", "hi");
    let replayed_message = &env.model.wait_for_request(1).to_json()["messages"][2];
    assert_eq!(replayed_message["tool_calls"][0]["extra_content"], extra_content);
    assert_eq!(replayed_message["reasoning"], "hmm");
}

#[test]
fn responses_keep_each_messages_phase_and_one_cache_key_across_a_restart() {
    let env = create_priced_session(json!({ "api": "openai-responses" }));
    let build_message = |phase: &str, text: &str| {
        let item = json!({ "type": "message", "phase": phase });
        [
            json!({ "type": "response.output_item.added", "item": item }),
            json!({ "type": "response.output_text.delta", "delta": text }),
            json!({ "type": "response.output_item.done", "item": item }),
        ]
    };
    let events = [build_message("commentary", "Checking."), build_message("final_answer", "Done.")].concat();
    let reply = Reply::from_events(events.into_iter().chain([json!({ "type": "response.completed", "response": {} })]));
    env.model.enqueue_replies([reply.clone(), reply]);
    assert_eq!(env.send_and_wait("s", "one"), "Checking.\n\nDone.\n");
    env.kill_daemon();
    env.send_and_wait("s", "two");
    let [first_request, second_request] = [0, 1].map(|index| env.model.wait_for_request(index).to_json());
    let replayed_messages =
        [1, 2].map(|index| json!([second_request["input"][index]["phase"], second_request["input"][index]["content"]]));
    assert_eq!(replayed_messages, [json!(["commentary", "Checking."]), json!(["final_answer", "Done."])]);
    assert_eq!(first_request["prompt_cache_key"].as_str().unwrap(), second_request["prompt_cache_key"]);
}

#[test]
fn claude_requests_ask_for_summarized_thinking_when_no_reasoning_level_is_set() {
    let env = create_priced_session(json!({ "api": "anthropic" }));
    env.run_expecting_failure(&["-p", "hi", "--model", "mock/claude-sonnet-5-6"]);
    assert_eq!(
        env.model.wait_for_request(0).to_json()["thinking"],
        json!({ "type": "adaptive", "display": "summarized" })
    );
}

#[test]
fn an_empty_reply_is_retried_once() {
    let env = create_env_with_session();
    env.model.enqueue_replies([build_text_reply(&[" "]), Reply::text("ok")]);
    assert_eq!(env.send_and_wait("s", "hi"), "ok\n");
}

#[test]
fn a_job_whose_reply_is_only_reasoning_twice_fails_and_both_requests_are_counted() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::chat([json!({ "reasoning_content": "hmm" })], "stop"));
    let run = env.run_job(&env.create_job(&["--at", "+1h", "--to", "s", "hi"]));
    assert_eq!(run["status"], "failed");
    env.wait_for_inbox_item("reply was empty");
    assert_eq!(get_usage(&env)["requests"], 2);
}

#[test]
fn keep_alives_without_content_time_out() {
    let env = create_priced_session(json!({ "timeoutSeconds": 0.5, "maxRetries": 0 }));
    env.model.enqueue_replies([
        Reply::from_raw_events(vec![": waiting\n\n".into(); 2000]).with_event_delay(Duration::from_millis(20))
    ]);
    assert!(env.run_expecting_failure(&["send", "s", "hi", "--wait"]).contains("no content came for 1.5s"));
}

#[test]
fn a_reply_that_ignores_the_output_limit_is_truncated_and_charged() {
    let env = create_priced_session(json!({ "maxOutputTokens": 100 }));
    env.model.enqueue_replies([Reply::text(&"word ".repeat(5000))]);
    let output = env.run_command(&["send", "s", "hi", "--wait"]);
    assert!((400..1000).contains(&output.stdout.len()), "{}", output.stdout.len());
    assert!(output.stderr.contains("cut short"), "{output:?}");
    assert!(get_usage(&env)["cost"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_call_written_as_text_does_not_run_and_the_model_is_notified_once() {
    let env = create_env_with_session();
    let call = r#"<tool_call>{"name": "bash", "arguments": {"command": "touch ran"}}</tool_call>"#;
    env.model.set_default_reply(move |_| Reply::text(call));
    let output = env.run_command(&["send", "s", "hi", "--wait"]);
    assert!(output.stderr.contains("the call did not run"), "{output:?}");
    assert_eq!(env.model.requests().len(), 2);
    assert!(env.model.wait_for_request(1).last_message().contains("as plain text"));
    assert!(!env.project.join("ran").exists());
}

#[test]
fn a_refusal_shows_its_cause_is_counted_and_is_excluded_from_the_context() {
    let env = create_priced_session(json!({ "api": "anthropic" }));
    let delta =
        json!({ "stop_reason": "refusal", "stop_details": { "category": "cyber", "explanation": "Not this." } });
    env.model.enqueue_replies([Reply::from_events([
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 90_000 } } }),
        json!({ "type": "message_delta", "delta": delta }),
    ])]);
    assert!(env.run_expecting_failure(&["send", "s", "flagged words", "--wait"]).contains("(cyber): Not this."));
    assert_eq!(get_usage(&env)["cost"], 0.09);
    env.run_expecting_failure(&["send", "s", "hi", "--wait"]);
    assert!(!env.model.wait_for_request(1).as_text().contains("flagged words"));
}

#[test]
fn a_retried_attempt_counts_toward_a_runs_cost_limit() {
    let env = create_priced_session(json!({}));
    env.model.set_default_reply(|_| Reply::chat([json!({ "content": "a" })], "error").with_usage(200_000, 1));
    let run = env.run_job(&env.create_job(&["--at", "+1h", "--to", "s", "--max-cost", "0.1", "hi"]));
    assert!(run["error"].as_str().unwrap().contains("cost limit"), "{run}");
    assert_eq!(env.model.requests().len(), 1);
}

#[test]
fn an_interrupted_request_is_counted_by_estimate() {
    let env = create_priced_session(json!({}));
    env.model.enqueue_replies([Reply::hanging()]);
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    terminal.send_line("hi");
    terminal.wait_for_text("Working");
    env.run_ok(&["interrupt", "s"]);
    let turn_end = wait_until("the end of the turn", || env.read_entries("s", "turnEnd").pop());
    assert!(turn_end["usage"]["cost"].as_f64().unwrap() > 0.0, "{turn_end}");
}

#[test]
fn the_upstream_cost_of_a_users_own_key_is_added_to_the_gateways_fee() {
    let env = create_env_with_session();
    let usage = json!({ "prompt_tokens": 1, "cost": 0.25, "is_byok": true, "cost_details": { "upstream_inference_cost": 0.5 } });
    let chunk = json!({ "choices": [{ "delta": { "content": "ok" }, "finish_reason": "stop" }], "usage": usage });
    env.model.enqueue_replies([Reply::from_events([chunk])]);
    assert_eq!(env.run_json(&["-p", "hi"])["usage"]["cost"], 0.75);
}

#[test]
fn a_long_rate_limit_fails_immediately_with_its_reset_time() {
    let env = create_env_with_session();
    let message = "Rate limit reached. Please try again in 2h30m.";
    env.model.enqueue_replies([Reply::from_events([
        json!({ "error": { "code": "rate_limit_exceeded", "message": message } }),
    ])]);
    assert!(env.run_expecting_failure(&["-p", "hi"]).contains("the limit resets at 20"));
    assert_eq!(env.model.requests().len(), 1);
}

#[test]
fn a_reply_without_usage_is_counted_by_estimate() {
    let env = create_priced_session(json!({}));
    let chunk = json!({ "choices": [{ "delta": { "content": "語".repeat(400) }, "finish_reason": "stop" }] });
    env.model.enqueue_replies([Reply::from_events([chunk])]);
    let job = env.create_job(&["--every", "1h", "--to", "s", "hi"]);
    env.run_job(&job);
    for usage in [get_usage(&env), env.run_json(&["schedule", "show", &job])["spentToday"].clone()] {
        let input_tokens = usage["input"].as_f64().unwrap();
        assert!(input_tokens > 100.0, "{usage}");
        assert_eq!(usage["output"], 300);
        assert!((usage["cost"].as_f64().unwrap() - (input_tokens + 300.0) / 1e6).abs() < 1e-12, "{usage}");
    }
}

#[test]
fn a_truncated_stream_is_counted_by_estimate_despite_an_earlier_output_count() {
    let env = create_priced_session(json!({ "api": "anthropic", "maxOutputTokens": 100 }));
    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 50, "output_tokens": 1 } } });
    let delta = json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": "x".repeat(1000) } });
    env.model.enqueue_replies([Reply::from_events([start, delta])]);
    env.run_command(&["send", "s", "hi", "--wait"]);
    let usage = get_usage(&env);
    assert_eq!([&usage["input"], &usage["output"]], [50, 250]);
}
