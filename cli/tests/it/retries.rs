//! Which failed model requests are retried, and after what delay.

use std::time::Duration;

use agentd_testkit::{Reply, wait_until};
use serde_json::json;

use crate::create_env_with_session;

fn build_rate_limit_reply(retry_after: &str) -> Reply {
    Reply::error(429, json!({ "message": "slow down" })).header("retry-after", retry_after)
}

#[test]
fn retry_after_is_honoured_and_shown() {
    let env = create_env_with_session();
    env.model.enqueue_replies([build_rate_limit_reply("1"), Reply::text("ok")]);
    let output = env.run_command(&["send", "s", "hi", "--wait"]);
    assert_eq!(output.stdout, "ok\n", "{output:?}");
    assert!(output.stderr.contains("trying again in 1.0 s"), "{output:?}");
    assert!(
        env.model.wait_for_request(1).received_at.duration_since(env.model.wait_for_request(0).received_at).unwrap()
            >= Duration::from_secs(1)
    );
}

#[test]
fn the_retry_delay_can_be_interrupted() {
    let env = create_env_with_session();
    env.model.enqueue_replies([build_rate_limit_reply("600")]);
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    terminal.send_line("hi");
    terminal.wait_for_text("retrying in");
    terminal.send_keys("\x1b");
    wait_until("the turn to be interrupted", || {
        env.read_entries("s", "turnEnd").pop().filter(|turn_end| turn_end["outcome"] == "interrupted")
    });
    assert_eq!(env.model.requests().len(), 1);
}

#[test]
fn a_plain_400_or_401_or_an_exhausted_quota_is_never_retried() {
    let env = create_env_with_session();
    for (status, code) in [(400, "invalid_request"), (401, "invalid_api_key"), (429, "insufficient_quota")] {
        env.model.enqueue_replies([Reply::error(status, json!({ "message": "overloaded, try again", "code": code }))]);
        assert!(env.run_expecting_failure(&["send", "s", "hi", "--wait"]).contains(&format!("HTTP {status}")));
        assert_eq!(env.model.take_requests().len(), 1);
    }
}

#[test]
fn retries_are_bounded_and_an_error_inside_the_stream_counts() {
    let env = create_env_with_session();
    env.write_settings(json!({ "maxRetries": 2 }), json!({}));
    env.model.enqueue_replies([Reply::from_events([
        json!({ "error": { "type": "overloaded_error", "message": "Overloaded" } }),
    ])]);
    env.model.set_default_reply(|_| build_rate_limit_reply("0"));
    assert!(env.run_expecting_failure(&["send", "s", "hi", "--wait"]).contains("error: mock/m: HTTP 429"));
    assert_eq!(env.model.requests().len(), 3);
}

#[test]
fn a_stalled_stream_times_out_and_its_text_is_discarded() {
    let env = create_env_with_session();
    env.write_settings(json!({ "timeoutSeconds": 0.5 }), json!({}));
    env.model.enqueue_replies([Reply::hanging()]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let output = env.run_command(&["send", "s", "hi", "--wait"]);
    assert_eq!(output.stdout, "ok\n", "{output:?}");
    assert!(output.stderr.contains("`timeoutSeconds`"), "{output:?}");
    assert_eq!(env.read_entries("s", "assistant").len(), 1);
}
