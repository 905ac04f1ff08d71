//! The daemon's log.

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::create_env_with_session;

fn wait_for_log_line(env: &TestEnvironment, text: &str) -> String {
    wait_until(text, || std::fs::read_to_string(env.home.join("agentd.log")).ok().filter(|log| log.contains(text)))
}

#[test]
fn a_failed_run_can_be_followed_by_its_id_without_its_prompt() {
    let env = create_env_with_session();
    env.model.enqueue_replies([
        Reply::tool_call("bash", json!({ "command": "echo private-output; exit 3" })),
        Reply::error(401, json!({ "message": "invalid key" })),
    ]);
    let run = env.run_job(&env.create_job(&["--every", "1h", "private-prompt"]));
    assert_eq!(run["status"], "failed");

    let log = wait_for_log_line(&env, "run ended");
    let run_lines: Vec<_> = log.lines().filter(|line| line.contains(run["id"].as_str().unwrap())).collect();
    for expected in ["prompt was delivered", "tool call failed", "model_request", "turn ended", "status=failed"] {
        assert!(run_lines.iter().any(|line| line.contains(expected)), "no `{expected}` in {log}");
    }
    assert!(!log.contains("private-"), "{log}");
}

#[test]
fn the_log_level_setting_selects_the_events() {
    let env = TestEnvironment::with_model(crate::AGENT);
    env.write_settings(json!({}), json!({ "logLevel": "debug" }));
    env.model.enqueue_replies([Reply::text("ok")]);
    env.run_ok(&["-p", "private-prompt"]);
    let log = wait_for_log_line(&env, "turn ended");
    assert!(log.contains("DEBUG"), "{log}");
    assert!(!log.contains("private-prompt"), "{log}");
}

#[test]
fn the_environment_variable_overrides_the_log_level_setting() {
    let mut env = TestEnvironment::with_model(crate::AGENT);
    env.write_settings(json!({}), json!({ "logLevel": "off" }));
    env.variables.insert("AGENTD_LOG".into(), "agentd_harness=info".into());
    env.model.enqueue_replies([Reply::text("ok")]);
    env.run_ok(&["-p", "hello"]);
    let log = wait_for_log_line(&env, "turn ended");
    assert!(!log.contains("is listening"), "{log}");
}

#[test]
fn a_failed_turn_is_logged_with_the_kind_of_its_error() {
    let env = create_env_with_session();
    let job = env.create_job(&["--every", "1h", "private-prompt"]);
    env.model.enqueue_replies([Reply::text(" "), Reply::text(" ")]);
    env.run_job(&job);
    env.model.set_default_reply(|_| Reply::error(400, json!({ "message": "invalid text: private-prompt" })));
    env.run_job(&job);
    env.write_settings(json!({}), json!({ "budget": { "dailyCost": 1 } }));
    env.run_job(&job);
    let log = wait_for_log_line(&env, r#"reason=Failed kind="MissingPrice""#);
    for expected in [
        r#"kind="EmptyReply" will_retry=true"#,
        r#"reason=Failed kind="EmptyReply""#,
        r#"reason=Failed kind="Rejected""#,
        r#"extension="budget" kind="MissingPrice""#,
    ] {
        assert!(log.contains(expected), "no `{expected}` in {log}");
    }
    assert!(!log.contains("private-"), "{log}");
}
