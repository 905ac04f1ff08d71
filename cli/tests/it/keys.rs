//! API keys, model selection, and usage accounting.

use std::os::unix::fs::PermissionsExt;

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

const KEY: &str = "sk-test-0123456789abcdef";

/// Returns the paths of the files in the home and project directories that contain `KEY`, one per line.
fn find_files_with_key(env: &TestEnvironment) -> String {
    let mut grep = env.build_program_command("grep");
    String::from_utf8(grep.args(["-rlF", KEY, "."]).arg(&env.home).output().unwrap().stdout).unwrap()
}

#[test]
fn a_stored_key_is_private_and_reaches_only_the_requests_header() {
    let env = TestEnvironment::with_model(AGENT);
    // A checkpoint would hold an exact copy of the project file that has the key in it.
    env.write_settings(json!({}), json!({ "checkpoints": { "enabled": false } }));
    let login = env.run_with_stdin(&["login", "mock"], format!("{KEY}\r\n").as_bytes());
    assert_eq!(login.stdout, "Stored the key for mock.\n");
    let file = env.home.join("credentials.json");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    env.run_ok(&["new", "--name", "s", "--trace"]);
    env.write_file("notes", format!("the key is {KEY}"));
    assert_eq!(
        get_entry_text(&call_tool(&env, "bash", json!({ "command": "cat notes; rm notes" }))),
        "the key is [key]"
    );
    env.model.enqueue_replies([Reply::error(401, json!({ "message": format!("Incorrect key {KEY}") }))]);
    assert!(
        env.run_expecting_failure(&["send", "s", &format!("is {KEY} right?"), "--wait"])
            .contains("Incorrect key [key]")
    );
    assert_eq!(env.model.wait_for_request(0).headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(find_files_with_key(&env).trim(), file.to_str().unwrap());

    env.run_ok(&["logout", "mock"]);
    assert_eq!(find_files_with_key(&env), "");
}

#[test]
fn login_in_the_client_hides_the_key_and_unblocks_the_session() {
    let env = TestEnvironment::new(AGENT);
    env.write_settings(json!({ "apiKeyEnv": "MOCK_KEY" }), json!({}));
    env.model.enqueue_replies([Reply::text("At last.")]);
    let mut terminal = env.spawn_terminal(&[]);
    terminal.wait_for_text("no key for mock");
    terminal.send_line("hello");
    terminal.send_line("/login");
    terminal.wait_for_text("API key for mock");
    terminal.send_keys("\x03/login mock ");
    terminal.wait_for_text("API key for mock");
    terminal.send_keys(KEY);
    terminal.wait_for_text("Enter stores it");
    assert!(!terminal.read_text().contains(&KEY[8..14]));
    terminal.send_keys("\r");
    terminal.wait_for_text("At last.");
    assert_eq!(env.model.wait_for_request(0).headers["authorization"], format!("Bearer {KEY}"));
    assert!(find_files_with_key(&env).trim().ends_with("credentials.json"));
    assert!(!terminal.read_text().contains(KEY));
}

#[test]
fn provider_keys_are_removed_from_a_tools_environment() {
    let mut env = TestEnvironment::with_model(AGENT);
    let variables = [("ANTHROPIC_API_KEY", KEY), ("OPENAI_API_KEY", "x"), ("A_COPY", KEY), ("HARMLESS", "kept")];
    env.variables.extend(variables.map(|(name, value)| (name.into(), value.into())));
    env.run_ok(&["new", "--name", "s"]);
    let result = call_tool(&env, "bash", json!({ "command": "env" }));
    assert!(get_entry_text(&result).contains("HARMLESS=kept"));
    assert!(!get_entry_text(&result).contains("API_KEY"));
    assert!(!get_entry_text(&result).contains("A_COPY"));
    assert_eq!(find_files_with_key(&env), "");
}

#[test]
fn a_placeholder_key_is_not_redacted() {
    let mut env = TestEnvironment::with_model(AGENT);
    env.variables.insert("OPENAI_API_KEY".into(), "placeholder".into());
    env.run_ok(&["new", "--name", "s"]);
    assert_eq!(env.send_and_wait("s", "!echo placeholder"), "placeholder\n");
}

#[test]
fn a_standard_key_variable_alone_selects_a_model() {
    for (variable, provider) in [
        ("ANTHROPIC_API_KEY", "anthropic/"),
        ("OPENAI_API_KEY", "openai/"),
        ("GEMINI_API_KEY", "gemini/"),
        ("OPENROUTER_API_KEY", "openrouter/"),
    ] {
        let mut env = TestEnvironment::new(AGENT);
        env.variables.insert(variable.into(), KEY.into());
        env.isolate_local_providers();
        let session = env.run_json(&["new"]);
        assert!(session["model"].as_str().unwrap().starts_with(provider), "{session}");
        assert_eq!(session["status"], "idle", "{session}");
        let models = env.run_json(&["models"]);
        let default = models.as_array().unwrap().iter().find(|model| model["default"] == true).unwrap();
        assert_eq!(default["id"], session["model"]);
        assert_eq!(default["key"], "environment");
    }
}

#[test]
fn usage_is_counted_and_priced_by_session_and_day_and_retained_after_session_removal() {
    let env = create_env_with_session();
    let price = json!({ "input": 1000, "cached": 100, "output": 2000 });
    env.write_settings(json!({ "models": { "m": { "price": price } } }), json!({}));
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.send_and_wait("s", "one");
    env.send_and_wait("s", "two");
    assert!(env.send_and_wait("s", "/usage").contains("This session: 200 tokens in (80 cached), 20 out, $0.1680"));
    env.run_ok(&["rm", "s"]);
    env.terminate_daemon();
    let row = &env.run_json(&["usage"])[0];
    assert_eq!(row["session"], "s", "{row}");
    assert_eq!(row["requests"], 2, "{row}");
    assert_eq!(row["cached"], 80, "{row}");
    assert!(row["day"].is_string(), "{row}");
}
