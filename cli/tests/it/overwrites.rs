//! `write` and `edit` never destroy content that the model has not seen.

use std::fs;

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

const KEY: &str = "sk-test-0123456789abcdef";

fn call_read(env: &TestEnvironment, path: &str) -> Value {
    call_tool(env, "read", json!({ "path": path }))
}

fn call_write(env: &TestEnvironment, path: &str, content: &str) -> Value {
    call_tool(env, "write", json!({ "path": path, "content": content }))
}

fn call_edit(env: &TestEnvironment, path: &str, old_text: &str, new_text: &str) -> Value {
    call_tool(env, "edit", json!({ "path": path, "edits": [{ "oldText": old_text, "newText": new_text }] }))
}

#[track_caller]
fn assert_refused(result: &Value, expected_cause: &str) {
    assert_eq!(result["isError"], true, "{result}");
    assert!(get_entry_text(result).contains(expected_cause), "{result}");
}

#[track_caller]
fn assert_succeeded(result: &Value) {
    assert_eq!(result["isError"], false, "{result}");
}

/// Creates session `s` with a stored key, and a file `.env` that holds the key and that the model has read.
fn create_env_with_masked_file() -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.run_with_stdin(&["login", "mock"], KEY.as_bytes());
    env.run_ok(&["new", "--name", "s"]);
    env.write_file(".env", format!("PORT=1\nKEY={KEY}\n"));
    assert_eq!(get_entry_text(&call_read(&env, ".env")), "PORT=1\nKEY=[key]\n");
    env
}

#[test]
fn write_refuses_a_file_that_was_never_read_unless_it_is_empty() {
    let env = create_env_with_session();
    env.write_file("f", "old\n");
    env.write_file("empty", "");
    assert_refused(&call_write(&env, "f", "new\n"), "`read` it first");
    assert_eq!(env.read_file("f"), "old\n");
    assert_succeeded(&call_write(&env, "empty", "new\n"));
    call_read(&env, "f");
    assert_succeeded(&call_write(&env, "f", "new\n"));
    assert_eq!(env.read_file("f"), "new\n");
}

#[test]
fn write_refuses_a_file_that_changed_since_it_was_read_until_it_is_read_again() {
    let env = create_env_with_session();
    env.write_file("f", "a\n");
    call_read(&env, "f");
    env.write_file("f", "a\nappended\n");
    assert_refused(&call_write(&env, "f", "b\n"), "changed since it was read");
    assert_refused(&call_write(&env, "f", "b\n"), "changed since it was read");
    assert_eq!(env.read_file("f"), "a\nappended\n");
    call_read(&env, "f");
    assert_succeeded(&call_write(&env, "f", "b\nappended\n"));
}

#[test]
fn a_change_is_detected_by_content_and_through_any_path() {
    let env = create_env_with_session();
    let path = env.project.join("f");
    env.write_file("f", "a\n");
    std::os::unix::fs::symlink("f", env.project.join("link")).unwrap();
    call_read(&env, "link");
    let modified_time = path.metadata().unwrap().modified().unwrap();
    env.write_file("f", "b\n");
    fs::File::open(&path).unwrap().set_modified(modified_time).unwrap();
    assert_refused(&call_write(&env, "./f", "c\n"), "changed since it was read");
    env.write_file("f", "a\n");
    assert_succeeded(&call_write(&env, path.to_str().unwrap(), "c\n"));
}

#[test]
fn reads_survive_a_compaction_and_a_restart_but_not_a_new_conversation() {
    let env = create_env_with_session();
    for path in ["changed", "unchanged"] {
        env.write_file(path, "old\n");
        call_read(&env, path);
    }
    env.model.enqueue_replies([Reply::text("the summary")]);
    env.send_and_wait("s", "/compact");
    assert_eq!(env.read_entries("s", "compaction").len(), 1);
    env.kill_daemon();
    env.write_file("changed", "old\nappended\n");
    assert_refused(&call_write(&env, "changed", "new\n"), "changed since it was read");
    assert_succeeded(&call_write(&env, "unchanged", "new\n"));
    env.kill_daemon();
    assert_succeeded(&call_write(&env, "unchanged", "newer\n"));
    env.send_and_wait("s", "/new");
    assert_refused(&call_write(&env, "unchanged", "newest\n"), "have not read it");
}

#[test]
fn write_needs_every_page_of_the_current_version() {
    let env = create_env_with_session();
    let read_line = |offset: usize| call_tool(&env, "read", json!({ "path": "f", "offset": offset, "limit": 1 }));
    env.write_file("f", "a\nb\nc\n");
    read_line(1);
    read_line(3);
    assert_refused(&call_write(&env, "f", "x\n"), "offset=2");
    assert_succeeded(&call_edit(&env, "f", "a", "a1\na2"));
    assert_refused(&call_write(&env, "f", "x\n"), "offset=3");
    read_line(3);
    assert_succeeded(&call_write(&env, "f", "x\ny\n"));

    env.write_file("f", "x\nchanged\n");
    read_line(1);
    assert_refused(&call_write(&env, "f", "z\n"), "only part");
}

#[test]
fn edit_applies_to_a_changed_file_and_does_not_authorize_a_write() {
    let env = create_env_with_session();
    env.write_file("f", "a\n");
    call_read(&env, "f");
    env.write_file("f", "a\nextra\n");
    assert_succeeded(&call_edit(&env, "f", "a\ne", "b\ne"));
    assert_refused(&call_write(&env, "f", "c\n"), "changed since it was read");
    assert_eq!(env.read_file("f"), "b\nextra\n");
}

#[test]
fn a_read_does_not_authorize_a_write_in_the_same_reply() {
    let env = create_env_with_session();
    env.write_file("f", "old\n");
    let build_reply = || {
        let write_call = ("write", json!({ "path": "f", "content": "new\n" }));
        Reply::tool_calls([("read", json!({ "path": "f" })), write_call.clone(), write_call])
    };
    env.model.enqueue_replies([build_reply(), build_reply(), Reply::text("done")]);
    env.send_and_wait("s", "go");
    let error_flags = Vec::from_iter(env.read_entries("s", "toolResult").iter().map(|entry| entry["isError"] == true));
    assert_eq!(error_flags, [false, true, true, false, false, false]);
}

#[test]
fn a_command_that_prints_the_whole_file_counts_as_a_read() {
    let env = create_env_with_session();
    env.write_file("notes", "a\nb\n");
    env.write_file("copy", "a\nb\n");
    call_tool(&env, "bash", json!({ "command": "head -1 notes" }));
    assert_refused(&call_write(&env, "notes", "c\n"), "have not read it");
    call_tool(&env, "bash", json!({ "command": "cat notes" }));
    assert_refused(&call_write(&env, "copy", "c\n"), "have not read it");
    assert_succeeded(&call_write(&env, "notes", "c\n"));
    env.write_file("notes", "a\nb\n");
    assert_refused(&call_write(&env, "notes", "d\n"), "changed since it was read");
}

#[test]
fn write_keeps_a_masked_secret_and_the_transcript_never_has_it() {
    let env = create_env_with_masked_file();
    let result = call_write(&env, ".env", "PORT=2\nKEY=[key]\n");
    assert_eq!(result["details"]["diff"], "@@ -1,2 +1,2 @@\n-PORT=1\n+PORT=2\n KEY=[key]\n");
    assert_succeeded(&call_edit(&env, ".env", "KEY=", "API_KEY="));
    assert_succeeded(&call_write(&env, ".env", "API_KEY=[key]\nPORT=3\n"));
    assert_eq!(env.read_file(".env"), format!("API_KEY={KEY}\nPORT=3\n"));
    assert!(!env.read_file(env.get_transcript_path("s")).contains(KEY));
}

#[test]
fn a_change_that_would_destroy_a_masked_secret_is_refused() {
    let env = create_env_with_masked_file();
    assert_refused(&call_write(&env, ".env", "PORT=1\nRENAMED=[key]\n"), "line 2 has a secret");
    assert_refused(&call_write(&env, ".env", "PORT=1\n"), "line 2 has a secret");
    assert_refused(&call_edit(&env, ".env", "KEY=[key]", "KEY="), "masks a secret");
    assert_refused(&call_edit(&env, ".env", "sk-", ""), "line 2 has a secret");
    assert_eq!(env.read_file(".env"), format!("PORT=1\nKEY={KEY}\n"));
}

#[test]
fn a_secret_that_is_no_longer_masked_must_be_read_before_a_write() {
    let env = create_env_with_masked_file();
    env.run_ok(&["logout", "mock"]);
    assert_refused(&call_write(&env, ".env", "PORT=2\nKEY=[key]\n"), "offset=2");
}

#[test]
fn read_reports_a_file_that_is_not_utf8_and_only_harmless_edits_apply() {
    let env = create_env_with_session();
    env.write_file("f", b"caf\xe9 one\n\x95\\\n");
    assert!(get_entry_text(&call_read(&env, "f")).contains("not UTF-8"));
    assert_refused(&call_write(&env, "f", "caf\u{fffd} two\n"), "not UTF-8");
    assert_refused(&call_edit(&env, "f", "caf\u{fffd}", "tea"), "not UTF-8");
    assert_refused(&call_edit(&env, "f", "one", "thé"), "not UTF-8");
    assert_refused(&call_edit(&env, "f", "\\", "/"), "multibyte character");
    assert_succeeded(&call_edit(&env, "f", "one", "two"));
    assert_eq!(fs::read(env.project.join("f")).unwrap(), b"caf\xe9 two\n\x95\\\n");
}

#[test]
fn a_utf16_file_is_neither_written_nor_edited() {
    let env = create_env_with_session();
    env.write_file("f", b"a\0b\0");
    assert_refused(&call_write(&env, "f", "ab"), "binary");
    assert_refused(&call_edit(&env, "f", "a", "xy"), "binary");
}

#[test]
fn write_keeps_the_bom_that_read_hides() {
    let env = create_env_with_session();
    env.write_file("f", "\u{feff}old\n");
    assert_eq!(get_entry_text(&call_read(&env, "f")), "old\n");
    call_write(&env, "f", "new\n");
    assert_eq!(env.read_file("f"), "\u{feff}new\n");
}
