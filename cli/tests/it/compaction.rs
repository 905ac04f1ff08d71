//! Compaction, which keeps a conversation within the model's context window.

use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment};
use serde_json::json;

use crate::create_env_with_session;

const CONTEXT_WINDOW_TOKENS: usize = 6000;

fn is_summary_request(request: &ReceivedRequest) -> bool {
    request.last_message().ends_with("Write the summary.")
}

fn build_overflow_error() -> Reply {
    Reply::error(
        400,
        json!({ "type": "exceed_context_size_error", "message": "too long", "n_ctx": CONTEXT_WINDOW_TOKENS }),
    )
}

/// Makes the mock server enforce the context window. Requests other than summary requests get `build_reply()`.
fn enforce_context_window(env: &TestEnvironment, mut build_reply: impl FnMut() -> Reply + Send + 'static) {
    env.model.set_default_reply(move |request| match request.body.len() as u64 / 4 {
        token_count if token_count > CONTEXT_WINDOW_TOKENS as u64 => build_overflow_error(),
        token_count if is_summary_request(request) => Reply::text("THE SUMMARY").with_usage(token_count, 3),
        token_count => build_reply().with_usage(token_count, 3),
    });
}

/// Adds `turn_count` turns of about 1,500 tokens each to session `s`.
fn add_long_turns(env: &TestEnvironment, turn_count: usize) {
    for turn in 0..turn_count {
        env.model.enqueue_replies([Reply::text("noted")]);
        env.send_and_wait("s", &format!("topic-{turn} {}", "word ".repeat(1200)));
    }
    env.model.take_requests();
}

#[test]
fn a_long_turn_compacts_between_steps_keeps_the_prompt_verbatim_and_continues() {
    let env = create_env_with_session();
    env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW_TOKENS }), json!({}));
    env.write_file("AGENTS.md", "standing rule");
    env.write_file("big", "some text\n".repeat(500));
    let mut replies = (0..10).map(|_| Reply::tool_call("read", json!({ "path": "big" })));
    enforce_context_window(&env, move || replies.next().unwrap_or(Reply::text("finished")));
    assert_eq!(env.send_and_wait("s", "Read it ten times,  exactly."), "finished\n");
    let requests = env.model.requests();
    assert!(requests.iter().all(|request| request.body.len() / 4 <= CONTEXT_WINDOW_TOKENS));
    let last_request = requests.last().unwrap();
    assert!(last_request.messages()[0].contains("THE SUMMARY"));
    assert!(last_request.as_text().contains("standing rule"));
    assert_eq!(last_request.messages()[1], "user: Read it ten times,  exactly.");
    assert!(env.read_entries("s", "compaction").len() > 1);
    assert_eq!(env.read_entries("s", "toolResult").len(), 10);
}

#[test]
fn after_an_overflow_a_history_larger_than_the_window_is_summarised_in_parts_with_nothing_skipped() {
    let env = create_env_with_session();
    add_long_turns(&env, 20);
    enforce_context_window(&env, || Reply::text("ok"));
    assert_eq!(env.send_and_wait("s", "and now?"), "ok\n");
    let requests = env.model.requests();
    let accepted_bodies: String = requests
        .iter()
        .filter(|request| request.body.len() / 4 <= CONTEXT_WINDOW_TOKENS)
        .map(ReceivedRequest::as_text)
        .collect();
    assert!((0..20).all(|turn| accepted_bodies.contains(&format!("topic-{turn} "))));
    assert_eq!(requests.last().unwrap().last_message(), "user: and now?");
    env.kill_daemon();
    env.send_and_wait("s", "still there?");
    assert!(env.model.requests().last().unwrap().messages()[0].contains("THE SUMMARY"));
    assert_eq!(env.read_entries("s", "user").len(), 22);
}

#[test]
fn silent_input_truncation_is_detected_and_the_reply_is_discarded() {
    let env = create_env_with_session();
    add_long_turns(&env, 8);
    env.model.enqueue_replies([Reply::text("made from half the story").with_usage(CONTEXT_WINDOW_TOKENS as u64, 5)]);
    enforce_context_window(&env, || Reply::text("ok"));
    let output = env.run_command(&["send", "s", "and now?", "--wait"]);
    assert_eq!(output.stdout, "ok\n", "{output:?}");
    assert!(output.stderr.contains("dropped the rest"), "{output:?}");
    assert!(!env.run_ok(&["log", "s"]).contains("half the story"));
}

#[test]
fn a_prompt_larger_than_the_window_fails_with_the_cause_and_the_session_continues() {
    let env = create_env_with_session();
    env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW_TOKENS }), json!({}));
    enforce_context_window(&env, || Reply::text("ok"));
    assert!(
        env.run_expecting_failure(&["send", "s", &"word ".repeat(20_000), "--wait"])
            .contains("do not fit the model's window")
    );
    assert_eq!(env.model.requests().len(), 0);
    assert_eq!(env.send_and_wait("s", "something shorter"), "ok\n");
}

#[test]
fn a_server_that_always_reports_overflow_fails_the_turn_after_a_bounded_number_of_requests() {
    let env = create_env_with_session();
    env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW_TOKENS }), json!({}));
    enforce_context_window(&env, || Reply::text("ok"));
    env.send_and_wait("s", "an earlier turn");
    env.model.set_default_reply(|request| {
        if is_summary_request(request) { Reply::text("short") } else { build_overflow_error() }
    });
    env.model.take_requests();
    assert!(env.run_expecting_failure(&["send", "s", "again", "--wait"]).contains("too long"));
    assert!(env.model.requests().len() < 12);
}

#[test]
fn compact_takes_a_focus_and_changes_nothing_if_the_summary_fails() {
    let env = create_env_with_session();
    add_long_turns(&env, 3);
    let original_context = env.run_json(&["context", "s"]);
    env.model.enqueue_replies([Reply::text(""), Reply::text("THE SUMMARY")]);
    assert!(env.run_expecting_failure(&["send", "s", "/compact", "--wait"]).contains("wrote no summary"));
    assert_eq!(env.run_json(&["context", "s"]), original_context);
    env.send_and_wait("s", "/compact keep the numbers");
    assert!(env.model.wait_for_request(1).as_text().contains("keep the numbers"));
    assert!(env.run_json(&["context", "s"])["tokens"].as_u64() < original_context["tokens"].as_u64());
}

#[test]
fn a_model_with_a_small_window_receives_every_large_tool_result() {
    let env = create_env_with_session();
    env.write_settings(json!({ "contextWindow": 4096 }), json!({}));
    let mut replies = (0..6).map(|_| Reply::tool_call("bash", json!({ "command": "seq 5000" })));
    enforce_context_window(&env, move || replies.next().unwrap_or(Reply::text("finished")));
    env.send_and_wait("s", "count");
    let step_requests: Vec<_> =
        env.model.requests().into_iter().filter(|request| !is_summary_request(request)).collect();
    assert_eq!(step_requests.len(), 7);
    assert!(step_requests[1..].iter().all(|request| request.last_message().contains("5000")));
}
