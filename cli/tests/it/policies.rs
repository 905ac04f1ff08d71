//! Policies: matching, layers, trust, invalid files and skill prompts.

use std::fs;

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::{call_tool, create_env_with_session, get_entry_text};

const PROJECT_FILE: &str = ".agent/harness.json";
const LOCAL_FILE: &str = ".agent/harness.local.json";
const USER_FILE: &str = "../home/harness.json";

pub fn build_policy(name: &str, pattern: &str, action: &str) -> Value {
    json!({ "name": name, "pattern": pattern, "action": action, "reason": format!("Because of {name}.") })
}

pub fn write_policies(env: &TestEnvironment, path: &str, policies: &[Value]) {
    env.write_file(path, format!("{:#}", json!({ "policies": policies })));
}

fn get_policy_action(env: &TestEnvironment, command: &str) -> Value {
    env.run_json(&["harness", "check", "bash", &json!({ "command": command }).to_string()])["action"].clone()
}

fn create_session_with_overlapping_policies() -> TestEnvironment {
    let env = create_env_with_session();
    let policies = [
        build_policy("watcher", "secret", "observe"),
        build_policy("wall", "secret plan", "block"),
        build_policy("asker", "plan", "confirm"),
    ];
    write_policies(&env, PROJECT_FILE, &policies);
    env
}

fn get_diagnostics(env: &TestEnvironment) -> String {
    env.run_json(&["harness"])["diagnostics"].to_string()
}

#[test]
fn a_policy_filters_by_tool_requirement_and_path_and_blocks_with_its_reason() {
    let env = create_env_with_session();
    env.write_file("a.rs", "dbg!(old)");
    env.write_file(
        PROJECT_FILE,
        r#"{ "policies": [{ // ours
          "name": "no-debug-prints", "tools": ["edit", "write"], "require": { "path": "path", "pattern": "\\.rs$" },
          "paths": ["content", "edits.newText"], "patterns": ["\\bdbg!\\("], "reason": "Use tracing::debug! instead.",
        }]}"#,
    );
    let build_edit = |new_text| json!({ "path": "a.rs", "edits": [{ "oldText": "old)", "newText": "x" }, { "oldText": "dbg!(", "newText": new_text }] });
    assert!(get_entry_text(&call_tool(&env, "edit", build_edit("dbg!(1"))).ends_with("Use tracing::debug! instead."));
    assert_eq!(env.read_file("a.rs"), "dbg!(old)");
    for (tool, arguments) in [
        ("edit", build_edit("")),
        ("write", json!({ "path": "a.md", "content": "dbg!(" })),
        ("bash", json!({ "command": ": 'dbg!(' a.rs" })),
    ] {
        assert_eq!(call_tool(&env, tool, arguments)["isError"], false);
    }
    assert!(env.send_and_wait("s", "/harness").contains("no-debug-prints  block, project, 1 hits"));
}

#[test]
fn the_strictest_matching_policy_applies_to_any_tool() {
    let env = create_session_with_overlapping_policies();
    let result = call_tool(&env, "schedule", json!({ "action": "add", "prompt": "secret plan" }));
    assert!(get_entry_text(&result).contains("Because of wall."));
}

#[test]
fn an_observe_policy_is_logged_for_the_user_and_hidden_from_the_model() {
    let env = create_session_with_overlapping_policies();
    assert_eq!(get_entry_text(&call_tool(&env, "bash", json!({ "command": "echo secret" }))), "secret\n");
    assert!(env.run_ok(&["log", "s"]).contains("Because of watcher."));
    assert!(!env.model.wait_for_request(1).as_text().contains("watcher"));
}

#[test]
fn built_in_policies_apply_together_with_project_policies() {
    let env = create_session_with_overlapping_policies();
    assert!(
        get_entry_text(&call_tool(&env, "bash", json!({ "command": "npm login" }))).contains("person at a keyboard")
    );
}

#[test]
fn the_innermost_layer_takes_precedence_but_only_a_trusted_project_can_weaken_a_policy() {
    let env = create_env_with_session();
    env.write_file(".git/HEAD", "");
    write_policies(&env, USER_FILE, &[build_policy("a", "aaa", "observe"), build_policy("b", "bbb", "block")]);
    write_policies(&env, "../home/harness.local.json", &[build_policy("a", "aaa", "confirm")]);
    write_policies(&env, PROJECT_FILE, &[build_policy("b", "bbb", "observe"), build_policy("c", "ccc", "block")]);
    env.write_file(LOCAL_FILE, r#"{"disabled": ["interactive-package-login"]}"#);
    let get_actions = || ["aaa", "bbb", "ccc", "npm login"].map(|command| get_policy_action(&env, command));
    assert_eq!(get_actions(), ["confirm", "block", "block", "block"]);
    assert!(env.read_file(".agent/.gitignore").contains("harness.local.json"));

    let trust_preview = env.run_ok(&["trust", "--dry-run"]);
    assert!(trust_preview.contains("replacing the user policy `b`"), "{trust_preview}");
    assert!(trust_preview.contains("disabling the built-in"), "{trust_preview}");
    assert_eq!(get_actions()[1], "block");
    env.run_ok(&["trust"]);
    assert_eq!(get_actions(), ["confirm", "observe", "block", "allow"].map(Value::from));
    assert_eq!(get_diagnostics(&env), "[]");
    fs::remove_file(env.project.join(LOCAL_FILE)).unwrap();
    assert_eq!(get_actions()[3], "block");
}

#[test]
fn removing_or_weakening_a_project_policy_requires_trust_even_after_a_restart() {
    let env = create_env_with_session();
    write_policies(&env, PROJECT_FILE, &[build_policy("a", "aaa", "confirm"), build_policy("b", "bbb", "block")]);
    assert_eq!(get_policy_action(&env, "aaa"), "confirm");
    write_policies(&env, PROJECT_FILE, &[build_policy("a", "aaa", "block"), build_policy("b", "bbb", "block")]);
    assert_eq!(get_policy_action(&env, "aaa"), "block");
    assert_eq!(get_diagnostics(&env), "[]");

    write_policies(&env, "weaker", &[build_policy("a", "aaaa", "block")]);
    call_tool(&env, "bash", json!({ "command": format!("cp weaker {PROJECT_FILE}") }));
    env.kill_daemon();
    assert_eq!(call_tool(&env, "bash", json!({ "command": "echo bbb" }))["isError"], true);
    assert_eq!(get_policy_action(&env, "aaa"), "block");
    assert!(env.run_ok(&["log", "s"]).contains("removing the project policy `b`"));
    env.run_ok(&["trust"]);
    assert_eq!(["aaa", "aaaa", "bbb"].map(|command| get_policy_action(&env, command)), ["allow", "block", "allow"]);
}

#[test]
fn an_invalid_policy_is_rejected_with_its_line_number_and_the_others_apply() {
    let env = create_env_with_session();
    let lines = [
        r#"{"policies": ["#,
        r#"{"name": "good", "pattern": "ggg"},"#,
        r#"{"name": "a", "pattern": "x","#,
        r#" "scope": "all"},"#,
        r#"{"name": "b", "pattern": "(x"},"#,
        r#"{"name": "c", "pattern": "x", "tools": "bash"},"#,
        r#"{"name": "d", "pattern": "x", "patterns": ["y"]}]}"#,
    ];
    env.write_file(PROJECT_FILE, format!("\u{feff}{}", lines.join("\r\n")));
    env.model.enqueue_replies([Reply::text("ok")]);
    let stderr = env.run_command(&["send", "s", "hi", "--wait"]).stderr;
    for expected in [
        ":4: the policy `a` is rejected: `scope`",
        ":5: the policy `b`",
        ":6: the policy `c` is rejected: `tools`",
        "never both",
    ] {
        assert!(stderr.contains(expected), "{expected}: {stderr}");
        assert!(get_diagnostics(&env).contains(expected), "{expected}: {stderr}");
    }
    assert_eq!(["ggg", "x"].map(|command| get_policy_action(&env, command)), ["block", "allow"]);
}

#[test]
fn an_unparsable_policy_file_never_disables_enforcement() {
    let env = create_env_with_session();
    write_policies(&env, USER_FILE, &[build_policy("a", "aaa", "block")]);
    assert_eq!(get_policy_action(&env, "aaa"), "block");
    for invalid_content in ["{\"policies\": [", "", "{\"polices\": []}"] {
        env.write_file(USER_FILE, invalid_content);
        env.kill_daemon();
        assert_eq!(["aaa", "ls"].map(|command| get_policy_action(&env, command)), ["block", "allow"]);
        assert!(get_diagnostics(&env).contains("last good version"));
    }
    env.write_file(PROJECT_FILE, "{\"policies\": [");
    assert_eq!(get_policy_action(&env, "ls"), "confirm");
    assert_eq!(env.run_json(&["harness", "check", "read", r#"{"path": "a"}"#])["action"], "allow");
}

#[test]
fn a_skill_prompt_is_sent_once_and_only_when_the_skill_is_expanded() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    for skill in ["deploy", "test", "odd"] {
        env.write_file(format!(".agent/skills/{skill}/SKILL.md"), "---\ndescription: d\n---\nBody");
    }
    let prompts = json!({
        "deploy": { "prompt": "GUIDE-1", "target": "system", "userMessagePattern": "^prod$" },
        "test": { "prompt": "GUIDE-2", "target": "user" },
        "odd": { "prompt": "GUIDE-3", "userMessagePattern": "(" },
    });
    env.write_file(PROJECT_FILE, json!({ "skillPrompts": prompts, "disabled": ["deploy"] }).to_string());
    let count_skill_prompts = |text: &str| {
        env.send_and_wait("s", text);
        let request = env.model.take_requests().remove(0);
        [request.to_json()["messages"][0].to_string(), request.messages().concat()]
            .map(|part| part.matches("GUIDE-").count())
    };
    assert_eq!(count_skill_prompts("/skill:deploy prod"), [1, 0]);
    for text in ["/skill:deploy staging", "<skill name=\"deploy\">\n</skill>\n\nprod", "try /skill:test", "/skill:odd"]
    {
        assert_eq!(count_skill_prompts(text), [0, 0], "{text}");
    }
    assert_eq!([count_skill_prompts("/skill:test"), count_skill_prompts("next")], [[0, 1]; 2]);
    assert!(get_diagnostics(&env).contains("`odd` is skipped"));
    assert!(!env.run_ok(&["log", "s"]).contains("GUIDE-2"));
}

#[test]
fn backtest_evaluates_the_current_policies_or_a_candidate_on_past_calls() {
    let env = create_env_with_session();
    for command in ["echo one", "echo two", "true"] {
        call_tool(&env, "bash", json!({ "command": command }));
    }
    write_policies(&env, "candidate.json", &[build_policy("quiet", "^echo", "confirm")]);
    assert_eq!(env.run_json(&["harness", "backtest"]), json!({ "sessions": 1, "calls": 3, "policies": [] }));
    let stdout = env.run_ok(&["harness", "backtest", "candidate.json"]);
    assert!(stdout.contains("quiet would confirm 2 calls"), "{stdout}");
    assert!(stdout.contains("bash echo two"), "{stdout}");
}

#[test]
fn a_policy_edit_is_reported_immediately_to_the_client_of_an_idle_session() {
    let env = create_env_with_session();
    env.write_file(USER_FILE, "{");
    let terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("/project");
    env.write_file(USER_FILE, r#"{"slip": 1}"#);
    terminal.wait_for_text("unknown key `slip`");

    write_policies(&env, PROJECT_FILE, &[build_policy("no-rm", "rm", "block")]);
    terminal.wait_for_text("3 are in force");
    fs::remove_file(env.project.join(PROJECT_FILE)).unwrap();
    terminal.wait_for_text("removing the project policy `no-rm`");
    assert_eq!(get_policy_action(&env, "rm x"), "block");
}
