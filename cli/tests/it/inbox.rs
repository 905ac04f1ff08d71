//! The inbox and its notifications.

use std::os::unix::fs::PermissionsExt;

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::{AGENT, create_env_with_session};

/// Waits until `file` has at least `line_count` complete lines, and returns all its lines.
fn wait_for_lines(env: &TestEnvironment, file: &str, line_count: usize) -> Vec<String> {
    let read_when_complete =
        || std::fs::read_to_string(env.project.join(file)).ok().filter(|text| text.matches('\n').count() >= line_count);
    wait_until("the notifications", read_when_complete).lines().map(Into::into).collect()
}

#[test]
fn only_an_unseen_reply_is_an_item_and_attaching_clears_it_but_not_a_failure() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("seen"), Reply::text("unseen")]);
    env.send_and_wait("s", "one");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
    env.run_ok(&["send", "s", "two"]);
    env.run_ok(&["send", "s", "fails", "--follow-up"]);
    let failure = env.wait_for_inbox_item("did not finish");
    env.run_ok(&["wait", "s"]);
    env.terminate_daemon();
    assert_eq!(env.wait_for_inbox_item("unseen")["session"], "s");
    assert!(env.run_ok(&["list"]).contains("2 in inbox"));
    env.spawn_terminal(&["attach", "s"]).wait_for_text("unseen");
    assert_eq!(env.run_json(&["inbox"]), json!([failure]));
    env.run_ok(&["inbox", "clear", &failure["id"].as_str().unwrap()[..4]]);
    assert_eq!(env.get_session("s")["inbox"], 0);
}

#[test]
fn a_notification_is_json_on_stdin_repeats_are_merged_and_a_command_failure_is_ignored() {
    let env = create_env_with_session();
    env.write_settings(json!({}), json!({ "notify": { "command": "cat >> notices; exit 1" } }));
    let shell_syntax = "$(touch ran); `touch ran` ' \"";
    env.model.enqueue_replies([shell_syntax, shell_syntax, "something new"].map(Reply::text));
    let job = env.create_job(&["--every", "1h", "work"]);
    assert_eq!(env.run_job(&job)["status"], "completed");
    wait_for_lines(&env, "notices", 1);
    for _ in 0..2 {
        assert_eq!(env.run_job(&job)["status"], "completed");
    }
    let notifications: Vec<Value> =
        wait_for_lines(&env, "notices", 2).iter().map(|line| line.parse().unwrap()).collect();
    assert_eq!(notifications[0]["text"], shell_syntax);
    assert_eq!(notifications[0]["session"], "s");
    assert!(!env.project.join("ran").exists());
    assert_eq!(json!([notifications[1]]), env.run_json(&["inbox"]));
}

#[test]
#[cfg(target_os = "linux")]
fn a_desktop_gets_the_item_as_plain_text() {
    let mut env = TestEnvironment::with_model(AGENT);
    env.write_file("bin/notify-send", "#!/bin/sh\nprintf '%s\\n' \"$@\" >> shown\n");
    std::fs::set_permissions(env.project.join("bin/notify-send"), PermissionsExt::from_mode(0o755)).unwrap();
    env.variables.insert("PATH".into(), env.project.join("bin").display().to_string());
    env.variables.insert("DISPLAY".into(), "none".into());
    env.model.enqueue_replies([Reply::text("--<b>done")]);
    env.run_ok(&["new", "--name", "s", "work"]);
    assert_eq!(wait_for_lines(&env, "shown", 4)[1..], ["--", "agentd: s", "--&lt;b>done"]);
}

#[test]
fn a_turn_that_a_crash_interrupted_is_reported_and_one_that_the_user_interrupted_is_not() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::hanging());
    env.run_ok(&["send", "s", "one"]);
    env.model.wait_for_request(0);
    env.run_ok(&["interrupt", "s"]);
    env.run_ok(&["send", "s", "two", "--follow-up"]);
    env.model.wait_for_request(1);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
    env.kill_daemon();
    assert_eq!(env.wait_for_inbox_item("ended during this turn")["kind"], "failure");
}

#[test]
fn an_environment_only_key_causes_a_warning_an_inbox_item_after_restart_and_an_offer_to_store_it() {
    let mut env = TestEnvironment::new(AGENT);
    env.write_settings(json!({ "apiKeyEnv": "MOCK_KEY" }), json!({}));
    env.variables.insert("MOCK_KEY".into(), "sk-0123456789".into());
    env.model.set_default_reply(|_| Reply::text("ok"));
    let output = env.run_command(&["schedule", "--every", "1h", "--fresh", "work"]);
    assert!(output.stderr.contains("printenv MOCK_KEY | agent login mock"), "{output:?}");
    let job = output.stdout.split(' ').nth(1).unwrap();
    assert_eq!(env.run_job(job)["status"], "completed");

    env.run_ok(&["restart"]);
    env.run_ok(&["schedule", "run", job]);
    assert!(crate::get_entry_text(&env.wait_for_inbox_item("is waiting")).contains("no key for mock"));
    let mut terminal = env.spawn_terminal(&["schedule", "--at", "+1h", "later"]);
    terminal.wait_for_text("Store it now?");
    terminal.send_line("y");
    env.wait_for_run_status(job, "completed");
}

#[test]
fn invalid_settings_that_block_a_job_do_not_suppress_the_notification() {
    let env = create_env_with_session();
    let job = env.create_job(&["--every", "1h", "work"]);
    env.write_settings(json!({}), json!({ "notify": { "command": "cat >> notices" }, "budgt": 1 }));
    env.run_ok(&["schedule", "run", &job]);
    assert!(wait_for_lines(&env, "notices", 1)[0].contains("unknown key `budgt`"));
}

#[test]
fn a_caller_that_waits_for_a_later_prompt_does_not_hide_a_jobs_reply() {
    let env = create_env_with_session();
    let blocking_arguments = json!({ "command": "until [ -e go ]; do sleep 0.01; done" });
    env.model.enqueue_replies([
        Reply::tool_call("bash", blocking_arguments),
        Reply::text("the job's"),
        Reply::text("the caller's"),
    ]);
    env.run_ok(&["schedule", "run", &env.create_job(&["--every", "1h", "--to", "s", "work"])]);
    env.model.wait_for_request(0);
    let caller = env.build_command(&["send", "s", "later", "--follow-up", "--wait"]).spawn().unwrap();
    wait_until("the prompt", || env.read_entries("s", "queued").into_iter().find(|entry| entry["text"] == "later"));
    env.write_file("go", "");
    assert_eq!(caller.wait_with_output().unwrap().stdout, b"the caller's\n");
    assert_eq!(json!([env.wait_for_inbox_item("the job's")]), env.run_json(&["inbox"]));
}
