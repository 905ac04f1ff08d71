//! Stored keys and `apiKeyCommand` are resolved for each request.

use std::fs;

use agentd_testkit::{Latch, Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::create_env_with_session;
use crate::sign_in::assert_contains;

/// Runs `action` between the two requests of one turn of session `s`, and returns once the turn has ended.
pub fn run_during_turn(env: &TestEnvironment, action: impl FnOnce()) {
    let latch = Latch::default();
    env.model
        .enqueue_replies([Reply::tool_call("bash", json!({ "command": "touch ran" })).pause_after_events(0, &latch)]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.run_ok(&["send", "s", "go"]);
    env.model.wait_for_request(0);
    action();
    latch.open();
    wait_until("the turn to end", || env.read_entries("s", "turnEnd").pop());
}

#[test]
fn a_key_of_release_0_1_0_opens_and_a_login_replaces_it_in_mid_turn() {
    let env = create_env_with_session();
    fs::write(env.home.join("credentials.json"), r#"{"mock": "old-key"}"#).unwrap();
    run_during_turn(&env, || _ = env.run_with_stdin(&["login", "mock"], b"new-key"));
    assert_eq!(env.model.wait_for_request(0).headers["authorization"], "Bearer old-key");
    assert_eq!(env.model.wait_for_request(1).headers["authorization"], "Bearer new-key");
}

#[test]
fn unreadable_credentials_stop_tools_and_requests() {
    let env = create_env_with_session();
    run_during_turn(&env, || fs::write(env.home.join("credentials.json"), "{").unwrap());
    assert!(!env.project.join("ran").exists());
    assert_eq!(env.model.requests().len(), 1);
    assert_contains(&env.read_entries("s", "turnEnd")[0].to_string(), "credentials.json");
}

#[test]
fn a_rejected_command_key_is_replaced_in_the_same_request() {
    let env = create_env_with_session();
    env.write_settings(json!({ "apiKeyCommand": "cat key" }), json!({}));
    env.write_file("key", "first-key");
    env.model.enqueue_replies([
        Reply::text("ok"),
        Reply::error(401, json!({ "message": "expired" })),
        Reply::text("ok"),
    ]);
    env.send_and_wait("s", "one");
    env.write_file("key", "second-key");
    env.send_and_wait("s", "two");
    assert_eq!(env.model.wait_for_request(1).headers["authorization"], "Bearer first-key");
    assert_eq!(env.model.wait_for_request(2).headers["authorization"], "Bearer second-key");
}
