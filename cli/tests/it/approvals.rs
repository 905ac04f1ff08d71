//! Tool calls that require user approval.

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::policies::{build_policy, write_policies};
use crate::{create_env_with_session, get_entry_text};

const RISKY_COMMAND: &str = "echo risky >> ran";

fn create_env_with_confirm_policy() -> TestEnvironment {
    let env = create_env_with_session();
    write_policies(&env, ".agent/harness.json", &[build_policy("ask", "risky", "confirm")]);
    env.model.set_default_reply(|_| Reply::text("done"));
    env
}

fn build_bash_reply(command: &str) -> Reply {
    Reply::tool_call("bash", json!({ "command": command }))
}

/// Waits for an approval request in the inbox, and returns its id.
pub fn wait_for_approval_request(env: &TestEnvironment) -> String {
    let find_request = || env.run_json(&["inbox"]).as_array()?.iter().find(|item| item["kind"] == "approval").cloned();
    wait_until("an approval request", find_request)["id"].as_str().unwrap().into()
}

/// Returns the number of lines in the file `ran`, which does not exist until a command appends to it.
fn count_executions(env: &TestEnvironment) -> usize {
    std::fs::read_to_string(env.project.join("ran")).unwrap_or_default().lines().count()
}

fn wait_for_last_result(env: &TestEnvironment) -> Value {
    env.run_ok(&["wait", "s"]);
    env.read_entries("s", "toolResult").pop().unwrap()
}

#[test]
fn a_request_survives_a_crash_and_a_restart_and_is_answered_once() {
    let env = create_env_with_confirm_policy();
    let calls = ["echo before >> ran", RISKY_COMMAND, "echo after >> ran"]
        .map(|command| ("bash", json!({ "command": command })));
    env.model.enqueue_replies([Reply::tool_calls(calls)]);
    let job = env.create_job(&["--at", "now", "go"]);
    let id = wait_for_approval_request(&env);
    env.kill_daemon();
    env.run_ok(&["restart"]);
    env.run_ok(&["restart"]);
    wait_until("the waiting status", || (env.get_session("s")["status"] == "waiting").then_some(()));
    assert_eq!(wait_for_approval_request(&env), id);
    assert_eq!(count_executions(&env), 1);
    assert_eq!(env.run_json(&["inbox"])[0]["call"]["arguments"]["command"], json!(RISKY_COMMAND));

    assert!(env.run_expecting_failure(&["approve", "ffffffff"]).contains("no request"));
    env.run_ok(&["approve", &id]);
    assert!(env.run_expecting_failure(&["deny", &id]).contains("no request"));
    env.wait_for_run_status(&job, "completed");
    assert_eq!(env.read_file("ran"), "before\nrisky\nafter\n");
    assert_eq!(env.model.requests().len(), 2);
    assert_eq!(env.run_json(&["inbox"]), json!([env.wait_for_inbox_item("done")]));
}

#[test]
fn an_approved_call_that_a_crash_interrupts_is_not_run_again() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([build_bash_reply("echo risky >> ran; sleep 600")]);
    env.run_ok(&["send", "s", "go"]);
    env.run_ok(&["approve", &wait_for_approval_request(&env)]);
    wait_until("the call", || (count_executions(&env) == 1).then_some(()));
    env.kill_daemon();
    assert!(get_entry_text(&wait_for_last_result(&env)).contains("interrupted"));
    assert_eq!(count_executions(&env), 1);
}

/// Asserts that the call did not run, that its result contains `expected_text`, and that its request is closed.
#[track_caller]
fn assert_request_ended(env: &TestEnvironment, expected_text: &str) {
    let result = wait_for_last_result(env);
    assert!(get_entry_text(&result).contains(expected_text), "{result}");
    let approval = env.read_entries("s", "approval").pop().unwrap();
    assert!(env.run_expecting_failure(&["approve", approval["id"].as_str().unwrap()]).contains("no request"));
    assert_eq!(count_executions(env), 0);
}

#[test]
fn a_denial_ends_the_request_and_the_model_gets_the_reason() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
    env.run_ok(&["send", "s", "go"]);
    env.run_ok(&["deny", &wait_for_approval_request(&env), "Not today"]);
    assert_request_ended(&env, "denied it. Not today");
}

#[test]
fn an_interrupt_or_a_stop_ends_the_request_and_the_model_is_told() {
    let env = create_env_with_confirm_policy();
    for command in ["interrupt", "stop"] {
        env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
        env.run_ok(&["send", "s", "go"]);
        wait_for_approval_request(&env);
        env.run_ok(&[command, "s"]);
        assert_request_ended(&env, "did not run");
    }
}

#[test]
fn a_timeout_ends_the_request_and_the_model_is_told() {
    let env = create_env_with_confirm_policy();
    env.write_settings(json!({}), json!({ "approvalTimeoutSeconds": 0.2 }));
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
    env.run_ok(&["send", "s", "go"]);
    assert_request_ended(&env, "timed out");
}

#[test]
fn print_mode_denies_immediately_without_a_terminal() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
    assert!(env.run_command(&["-p", "go"]).stderr.contains("nobody to ask"));
    assert_eq!(count_executions(&env), 0);
}

#[test]
fn print_mode_asks_for_approval_on_a_terminal() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
    let mut terminal = env.spawn_terminal(&["-p", "go"]);
    terminal.wait_for_text("Run it?");
    terminal.send_line("y");
    assert_eq!(terminal.wait_for_exit_code(), 0);
    assert_eq!(count_executions(&env), 1);
}

#[test]
fn a_client_that_attaches_later_sees_the_exact_call_and_can_answer() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([build_bash_reply("echo risky >> ran # \x1b[2K\r\u{200b}hidden")]);
    env.run_ok(&["send", "s", "go"]);
    wait_for_approval_request(&env);
    assert!(env.run_ok(&["inbox"]).contains(r"# \u{1b}[2K\r\u{200b}hidden"));
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text(r"\u{200b}hidden");
    terminal.wait_for_text("Waiting for you");
    terminal.send_line("y");
    terminal.wait_for_text("done");
    assert_eq!(count_executions(&env), 1);
}

#[test]
fn an_always_grant_is_stored_listed_and_revocable_and_covers_no_chained_command() {
    let env = create_env_with_confirm_policy();
    env.model.enqueue_replies([
        build_bash_reply(RISKY_COMMAND),
        build_bash_reply(RISKY_COMMAND),
        build_bash_reply(&format!("{RISKY_COMMAND}; touch more")),
    ]);
    env.run_ok(&["send", "s", "go"]);
    env.run_ok(&["approve", &wait_for_approval_request(&env), "--always"]);
    env.run_ok(&["deny", &wait_for_approval_request(&env)]);
    assert_eq!(wait_for_last_result(&env)["isError"], true);
    assert_eq!(count_executions(&env), 2);

    env.kill_daemon();
    let grant = &env.run_json(&["harness"])["grants"][0];
    assert!(grant["covers"].as_str().unwrap().contains(RISKY_COMMAND));
    env.run_ok(&["harness", "revoke", grant["id"].as_str().unwrap()]);
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND)]);
    assert!(env.run_command(&["-p", "go"]).stderr.contains("nobody to ask"));
}

#[test]
fn waiting_for_approval_pauses_the_run_timeout_and_releases_the_concurrency_permit() {
    let env = create_env_with_confirm_policy();
    env.write_settings(json!({}), json!({ "concurrentRuns": 1 }));
    env.model.enqueue_replies([build_bash_reply(RISKY_COMMAND), build_bash_reply("sleep 3")]);
    let waiting_job = env.create_job(&["--at", "now", "--max-time", "2s", "go"]);
    let id = wait_for_approval_request(&env);
    env.wait_for_run_status(&env.create_job(&["--at", "now", "--fresh", "meanwhile"]), "completed");
    env.run_ok(&["approve", &id]);
    assert!(env.wait_for_run_status(&waiting_job, "completed")["durationMs"].as_u64() > Some(3000));
}

#[test]
fn without_a_sandbox_each_command_needs_approval_unless_the_job_has_full_permissions() {
    let env = create_env_with_confirm_policy();
    env.write_settings(json!({}), json!({ "permissions": "workspace", "confinement": { "kernel": false } }));
    env.model.enqueue_replies([
        build_bash_reply("echo x >> ran"),
        Reply::text("done"),
        build_bash_reply("echo y >> ran"),
    ]);
    let granted_output = env.run_command(&["schedule", "--at", "now", "--permissions", "full", "go"]);
    env.wait_for_run_status(granted_output.stdout.split(' ').nth(1).unwrap(), "completed");
    assert!(granted_output.stderr.is_empty());
    assert!(env.run_command(&["schedule", "--at", "now", "go"]).stderr.contains("cannot confine"));
    wait_for_approval_request(&env);
    assert_eq!(count_executions(&env), 1);
}
