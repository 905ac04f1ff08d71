//! Child agents and goals.

use agentd_testkit::{Reply, wait_until};
use serde_json::json;

use crate::refine::get_string_field;
use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

#[test]
fn a_child_is_an_ordinary_session_within_its_parents_limits_and_stops_with_it() {
    let env = create_env_with_session();
    env.send_and_wait("s", "/permissions read-only");
    let start_call =
        Reply::tool_call("agent", json!({ "action": "start", "name": "kid", "text": "Write it.", "wait": true }));
    env.model.enqueue_replies([
        start_call,
        Reply::tool_call("write", json!({ "path": "x", "content": "" })),
        Reply::text("I could not."),
        Reply::text("done"),
    ]);
    env.send_and_wait("s", "go");
    assert_eq!(env.model.wait_for_request(3).last_message(), "tool: Your child kid has finished.\nI could not.");
    assert!(env.model.wait_for_request(2).last_message().contains("read-only"));
    assert!(env.run_ok(&["list"]).contains("\n  kid "));
    env.run_ok(&["stop", "s"]);
    assert_eq!(get_string_field(&env.get_session("kid"), "parent"), "s");
    assert_eq!(get_string_field(&env.get_session("kid"), "status"), "stopped");
}

#[test]
fn a_parent_is_notified_when_a_child_ends_and_nesting_depth_is_limited() {
    let env = create_env_with_session();
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: Delegate." => Reply::tool_call("agent", json!({ "action": "start", "text": "Delegate." })),
        last_message => Reply::text(&format!("saw {last_message}")),
    });
    env.send_and_wait("s", "Delegate.");
    wait_until("the reports", || {
        env.read_entries("s", "user").iter().any(|entry| get_entry_text(entry).contains("has finished")).then_some(())
    });
    wait_until("the limit", || {
        env.model.requests().iter().any(|request| request.last_message().contains("at most 2 deep")).then_some(())
    });
    assert_eq!(env.run_json(&["list"]).as_array().unwrap().len(), 3);
}

#[test]
fn child_count_message_rate_and_token_usage_are_limited() {
    let env = create_env_with_session();
    env.run_ok(&["new", "--name", "other"]);
    env.write_settings(json!({}), json!({ "budget": { "dailyTokens": 1 } }));
    let build_calls = |action, name, count| {
        vec![("agent", json!({ "action": action, "name": name, "text": "Hi.", "wait": true })); count]
    };
    env.model.enqueue_replies([Reply::tool_calls(
        [build_calls("start", "", 9), build_calls("message", "other", 22)].concat(),
    )]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.send_and_wait("s", "go");
    let results = env.read_entries("s", "toolResult");
    for (index, expected) in [(0, "has finished"), (1, "budget"), (8, "may have 8"), (29, "Sent."), (30, "a minute")] {
        assert!(get_entry_text(&results[index]).contains(expected), "{}", results[index]);
    }
}

#[test]
fn a_session_cannot_stop_a_session_that_is_not_its_child() {
    let env = create_env_with_session();
    env.run_ok(&["new", "--name", "other"]);
    assert!(
        get_entry_text(&call_tool(&env, "agent", json!({ "action": "stop", "name": "other" })))
            .contains("not your child")
    );
}

#[test]
fn a_goal_survives_a_kill_and_is_reported_in_the_inbox_when_its_command_succeeds() {
    let env = agentd_testkit::TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([
        Reply::hanging(),
        Reply::tool_call("write", json!({ "path": "made", "content": "" })),
        Reply::text("Made."),
    ]);
    env.run_ok(&["new", "--name", "s", "--goal", "Make the file", "--until", "ls 'made'"]);
    assert!(env.model.wait_for_request(0).last_message().contains("No such file"));
    env.kill_daemon();
    assert!(get_string_field(&env.wait_for_inbox_item("The goal"), "text").starts_with("The goal is met"));
}

#[test]
fn a_goal_ends_without_progress_and_the_next_ends_on_the_exhausted_budget() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("Trying."));
    env.send_and_wait("s", "/goal Do it --until 'echo took 0.$RANDOM s; false'");
    assert!(get_string_field(&env.wait_for_inbox_item("given up"), "text").contains("no progress"));
    assert_eq!(env.model.requests().len(), 3);
    env.run_ok(&["inbox", "clear"]);
    env.write_settings(json!({}), json!({ "budget": { "dailyTokens": 1 } }));
    env.send_and_wait("s", "/goal Do it --until false");
    assert!(get_string_field(&env.wait_for_inbox_item("given up"), "text").contains("budget"));
}

#[test]
fn a_childs_requests_count_against_the_limits_of_its_parents_run() {
    let env = create_env_with_session();
    let job = env.create_job(&["--at", "+1h", "--to", "s", "--max-requests", "2", "delegate"]);
    let start_call = json!({ "action": "start", "text": "look", "wait": true });
    env.model.enqueue_replies([
        Reply::tool_call("agent", start_call),
        Reply::text("Seen.").with_usage(5000, 0),
        Reply::text("Over."),
    ]);
    let run = env.run_job(&job);
    assert!(run["error"].to_string().contains("2 model requests"), "{run}");
    assert_eq!(env.model.requests().len(), 2, "{run}");
    assert_eq!(env.run_json(&["schedule", "show", &job])["spentToday"]["input"], 5100);
}

#[test]
fn a_childs_report_reaches_its_parent_after_a_kill_at_any_sync() {
    let env = create_env_with_session();
    env.model.set_default_reply(|request| match request.last_message().split_once(" as ") {
        Some(("user: Delegate", name)) => {
            Reply::tool_call("agent", json!({ "action": "start", "name": name, "text": "Count." }))
        }
        _ => Reply::text("ok"),
    });
    let mut injector = agentd_testkit::FaultInjector::new(&env);
    for sync_count in 1.. {
        let parent = format!("parent-{sync_count}");
        let child = format!("child-{sync_count}");
        injector.restart_daemon();
        env.run_ok(&["new", "--name", &parent]);
        let transcript = env.get_transcript_path(&parent);
        let has_report = || std::fs::read_to_string(&transcript).is_ok_and(|text| text.contains("Your child"));
        injector.kill_at_sync(sync_count);
        env.run_command(&["send", &parent, &format!("Delegate as {child}")]);
        let has_survived = wait_until("a daemon exit or a report", || {
            let is_alive = env.run_command(&["status"]).code == 0;
            (!is_alive || has_report()).then_some(is_alive)
        });
        injector.restart_daemon();
        env.run_command(&["wait", &child]);
        if env.run_command(&["log", &child, "--json"]).stdout.contains("turnEnd") {
            wait_until("the report", || has_report().then_some(()));
        }
        if has_survived {
            assert!(sync_count > 3);
            assert!(has_report());
            return;
        }
    }
}

#[test]
fn a_jobs_old_sessions_are_deleted_with_their_children_and_notes() {
    let env = agentd_testkit::TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: work" => Reply::tool_call("agent", json!({ "action": "start", "text": "help", "wait": true })),
        _ => Reply::text("done"),
    });
    let job = env.create_job(&["--every", "1h", "--fresh", "--keep", "1", "work"]);
    let first_run = env.run_job(&job);
    env.run_ok(&["note", "add", "--session", get_string_field(&first_run, "session"), "Be brief."]);
    env.run_job(&job);
    wait_until("the removal of the first run's sessions and notes", || {
        let session_count = env.run_json(&["list", "--all"]).as_array().unwrap().len();
        let note_directory_count = env.home.join("harness/sessions").read_dir().unwrap().count();
        (session_count == 2 && note_directory_count == 0).then_some(())
    });
}

#[test]
fn removing_a_parent_pauses_its_childs_jobs() {
    let env = create_env_with_session();
    let start_call =
        Reply::tool_call("agent", json!({ "action": "start", "name": "kid", "text": "Hi.", "wait": true }));
    env.model.enqueue_replies([start_call, Reply::text("Hello."), Reply::text("done")]);
    env.send_and_wait("s", "go");
    let job = env.create_job(&["--every", "1h", "--to", "kid", "work"]);
    env.run_ok(&["rm", "s"]);
    assert_eq!(env.run_json(&["schedule", "show", &job])["status"], "paused");
}

/// Creates a session whose model starts the child `kid` without waiting. The child runs until the file `go` exists.
fn create_env_with_slow_child() -> agentd_testkit::TestEnvironment {
    let env = create_env_with_session();
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: Wait." => {
            Reply::tool_call("bash", json!({ "command": "until [ -e go ]; do sleep 0.01; done; touch made" }))
        }
        last_message if last_message.contains("Delegate") => {
            Reply::tool_call("agent", json!({ "action": "start", "name": "kid", "text": "Wait." }))
        }
        _ => Reply::text("ok"),
    });
    env
}

#[test]
fn a_parent_is_notified_when_the_user_stops_or_removes_its_child() {
    for command in ["stop", "rm"] {
        let env = create_env_with_slow_child();
        env.send_and_wait("s", "Delegate.");
        env.run_ok(&[command, "kid"]);
        wait_until("the report", || {
            env.read_entries("s", "user").into_iter().find(|entry| get_entry_text(entry).contains("did not finish"))
        });
    }
}

#[test]
fn a_goal_waits_for_children_before_it_checks() {
    let env = create_env_with_slow_child();
    env.run_ok(&["send", "s", "/goal Delegate --until 'test -f made'"]);
    wait_until("the second round", || (env.read_entries("s", "command").len() > 2).then_some(()));
    env.write_file("go", "");
    assert!(get_string_field(&env.wait_for_inbox_item("The goal"), "text").contains("passes, after 1 round"));
}

#[test]
fn a_run_that_timed_out_makes_no_more_requests_through_its_child() {
    let env = create_env_with_slow_child();
    let start_call = json!({ "action": "start", "name": "kid", "text": "Wait.", "wait": true });
    env.model.enqueue_replies([Reply::tool_call("agent", start_call)]);
    env.run_job(&env.create_job(&["--at", "+1h", "--to", "s", "--max-time", "2s", "work"]));
    wait_until("the report's turn", || (env.read_entries("s", "turnEnd").len() == 2).then_some(()));
    assert!(env.model.requests().iter().all(|request| !request.last_message().contains("Your child")));
}
