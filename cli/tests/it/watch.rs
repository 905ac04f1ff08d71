//! Jobs that run when files change.

use agentd_testkit::{Latch, Reply};
use serde_json::json;

use crate::create_env_with_session;

#[test]
fn changes_are_debounced_into_one_run_that_lists_them_also_after_a_restart_and_in_new_directories() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--watch", "src/**/*.rs", "review"]);
    for path in ["src/a.rs", "src/deep/er/b.rs", "src/notes.txt", "c.rs"] {
        env.write_file(path, "x");
    }
    assert_eq!(
        env.model.wait_for_request(0).last_message(),
        "user: review\n\nChanged files:\nsrc/a.rs\nsrc/deep/er/b.rs"
    );
    env.wait_for_run_status(&job, "completed");
    env.kill_daemon();
    env.run_ok(&["list"]);
    std::fs::remove_file(env.project.join("src/a.rs")).unwrap();
    assert!(env.model.wait_for_request(1).last_message().ends_with("files:\nsrc/a.rs"));
}

#[test]
fn changes_by_the_runs_own_tools_are_ignored_and_any_other_change_queues_one_more_run() {
    let env = create_env_with_session();
    let latch = Latch::default();
    let tool_calls =
        [("write", json!({ "path": "own.rs", "content": "" })), ("bash", json!({ "command": "touch first.rs" }))];
    env.model.enqueue_replies([
        Reply::tool_calls(tool_calls),
        Reply::text("ok").pause_after_events(0, &latch),
        Reply::text("ok"),
    ]);
    let job = env.create_job(&["--watch", "*.rs", "fix"]);
    env.write_file("first.rs", "x");
    env.model.wait_for_request(1);
    env.write_file("saved.rs", "x");
    env.wait_for_run_status(&job, "queued");
    latch.open();
    assert!(env.model.wait_for_request(2).last_message().ends_with("files:\nsaved.rs"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_name_that_is_not_utf8_triggers_a_run() {
    use std::os::unix::ffi::OsStrExt;
    let env = crate::create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--watch", "*.txt", "look"]);
    env.write_file(std::ffi::OsStr::from_bytes(b"caf\xe9.txt"), "");
    env.wait_for_run_status(&job, "completed");
    assert!(env.model.wait_for_request(0).last_message().ends_with("caf\u{fffd}.txt"));
}
