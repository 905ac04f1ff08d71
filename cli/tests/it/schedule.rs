//! One-shot jobs.

use agentd_testkit::{Latch, Output, Reply, TestEnvironment, wait_until};
use jiff::Timestamp;
use serde_json::Value;

use crate::AGENT;

pub fn parse_timestamp(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

pub fn get_id(job: &Value) -> &str {
    job["id"].as_str().unwrap()
}

#[test]
fn a_named_session_starts_a_scheduled_review_with_no_client_attached() {
    let env = TestEnvironment::new(AGENT);
    let mut terminal = env.spawn_terminal(&[]);
    terminal.wait_for_text("/academy");
    terminal.send_line("/name academy-review-today");
    terminal.send_keys("\x04");
    terminal.wait_for_text("agent attach academy-review-today");
    assert_eq!(terminal.wait_for_exit_code(), 0);
    let session_before = wait_until("the detach", || {
        Some(env.get_session("academy-review-today")).filter(|session| session["clients"] == 0)
    });

    let stdout = env.run_ok(&["schedule", "--at", "+1s", "/academy"]);
    let job = stdout.split(' ').nth(1).unwrap();
    assert!(stdout.contains("in academy-review-today at 20"), "{stdout}");
    assert!(stdout.contains("UTC"), "{stdout}");
    let run = env.wait_for_run_status(job, "completed");
    assert!(parse_timestamp(&run["scheduledAt"]) <= parse_timestamp(&run["startedAt"]));
    assert!(parse_timestamp(&run["startedAt"]) <= parse_timestamp(&run["finishedAt"]));
    let session_after = env.get_session("academy-review-today");
    assert_eq!(session_after["clients"], 0);
    assert!(session_after["messages"].as_u64() > session_before["messages"].as_u64());

    let deck: Value = serde_json::from_str(include_str!("../../../cards.json")).unwrap();
    let get_card_prefix = |field: &str| deck[0][field].as_str().unwrap()[..20].to_owned();
    let mut terminal = env.spawn_terminal(&["attach", "academy-review-today"]);
    terminal.wait_for_text(&get_card_prefix("question"));
    terminal.send_line("my answer");
    terminal.wait_for_text(&get_card_prefix("answer"));
    terminal.send_line("partial");
    let history_path = env.home.join("academy/attempts.jsonl");
    let attempt =
        wait_until("the attempt", || serde_json::from_slice::<Value>(&std::fs::read(&history_path).ok()?).ok());
    assert_eq!(attempt["concept"], deck[0]["id"]);
    assert_eq!(attempt["correctness"], "partial");

    env.run_ok(&["stop", "academy-review-today"]);
    assert_eq!(terminal.wait_for_exit_code(), 0);
}

#[test]
fn a_run_is_completed_only_when_its_turn_has_succeeded() {
    let env = TestEnvironment::with_model(AGENT);
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("done").pause_after_events(0, &latch)]);
    let succeeding_job = env.run_json(&["schedule", "--at", "now", "first"]);
    assert!(env.wait_for_run_status(get_id(&succeeding_job), "running")["finishedAt"].is_null());
    let failing_job = env.run_json(&["schedule", "--at", "now", "second"]);
    assert!(env.wait_for_run_status(get_id(&failing_job), "queued")["startedAt"].is_null());
    latch.open();
    assert_eq!(env.wait_for_run_status(&get_id(&succeeding_job)[..6], "completed")["usage"]["output"], 10);
    assert!(env.wait_for_run_status(get_id(&failing_job), "failed")["error"].as_str().unwrap().contains("HTTP 400"));
}

#[test]
fn the_target_is_the_calling_session_else_the_latest_active_one_in_the_directory_else_a_new_one() {
    let env = TestEnvironment::new(AGENT);
    let resolve_target = |command: &mut std::process::Command| {
        let output: Output = command.args(["--at", "+1h", "hi", "--json"]).output().unwrap().into();
        serde_json::from_str::<Value>(&output.stdout).unwrap()["session"].as_str().unwrap().to_owned()
    };
    let older_session = env.run_json(&["new", "--name", "older"]);
    env.run_ok(&["new", "--name", "newer"]);
    assert_eq!(resolve_target(&mut env.build_command(&["schedule"])), "newer");
    assert_eq!(resolve_target(env.build_command(&["schedule"]).env("AGENTD_SESSION", get_id(&older_session))), "older");
    env.send_and_wait("older", "/help");
    assert_eq!(resolve_target(&mut env.build_command(&["schedule"])), "older");
    env.run_ok(&["stop", "older"]);
    assert_eq!(resolve_target(&mut env.build_command(&["schedule"])), "newer");
    let new_session = resolve_target(env.build_command(&["schedule"]).current_dir(&env.home));
    assert_eq!(env.get_session(&new_session)["cwd"], env.home.to_str().unwrap());
}

#[test]
fn a_past_time_or_an_unknown_command_is_rejected_and_creates_no_session() {
    let env = TestEnvironment::new(AGENT);
    assert!(env.run_expecting_failure(&["schedule", "--at", "2020-01-01 09:00", "hi"]).contains("in the past"));
    assert!(env.run_expecting_failure(&["schedule", "--at", "+1m", "/acadmy"]).contains("unknown command"));
    assert_eq!(env.run_json(&["list", "--all"]), serde_json::json!([]));
}

#[test]
fn times_are_parsed_in_the_clients_time_zone() {
    let mut env = TestEnvironment::new(AGENT);
    // The daemon starts before `TZ` changes, so only the client has the new time zone.
    env.run_ok(&["list"]);
    env.variables.insert("TZ".into(), "JST-9".into());
    assert_eq!(env.run_json(&["schedule", "--at", "2099-03-01 09:00", "hi"])["nextRunAt"], "2099-03-01T00:00:00.000Z");
}

#[test]
fn a_job_that_came_due_while_the_daemon_was_down_runs_once_at_start_up() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("ok"));
    // The prompt is long enough for the store to write it to a separate file.
    let prompt = "long ".repeat(2000) + "prompt";
    let job = env.run_json(&["schedule", "--at", "+1s", &prompt]);
    env.kill_daemon();
    wait_until("the due time", || (Timestamp::now() > parse_timestamp(&job["nextRunAt"])).then_some(()));
    assert_eq!(env.wait_for_run_status(get_id(&job), "completed")["scheduledAt"], job["nextRunAt"]);
    env.kill_daemon();
    assert_eq!(env.wait_for_run_status(get_id(&job), "completed")["job"], job["id"]);
    assert_eq!(
        env.model.requests().iter().map(|request| request.last_message()).collect::<Vec<_>>(),
        [format!("user: {prompt}")]
    );
}

#[test]
fn a_run_aborted_by_a_crash_is_interrupted_and_not_repeated() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging()]);
    let job = env.run_json(&["schedule", "--at", "now", "work"]);
    env.model.wait_for_request(0);
    env.kill_daemon();
    assert!(env.wait_for_run_status(get_id(&job), "interrupted")["finishedAt"].is_string());
    env.run_ok(&["wait", job["session"].as_str().unwrap()]);
    assert_eq!(env.model.requests().len(), 1);
    assert_eq!(env.run_json(&["inbox"]), serde_json::json!([env.wait_for_inbox_item("was interrupted")]));
}

#[test]
fn cancelling_drops_a_queued_run_even_in_a_stopped_session() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging(), Reply::text("ok")]);
    env.run_ok(&["new", "--name", "s", "busy"]);
    env.model.wait_for_request(0);
    let jobs = ["one", "two"].map(|text| env.run_json(&["schedule", "--at", "now", text]));
    wait_until("both to queue", || (env.read_entries("s", "queued").len() == 2).then_some(()));
    assert_eq!(env.run_json(&["schedule", "cancel", &get_id(&jobs[0])[..6]])["status"], "cancelled");
    env.run_ok(&["stop", "s"]);
    env.run_ok(&["schedule", "cancel", get_id(&jobs[1])]);
    env.run_ok(&["send", "s", "back", "--follow-up", "--wait"]);
    let messages = env.model.wait_for_request(1).messages();
    assert!(!messages.iter().any(|message| ["user: one", "user: two"].contains(&message.as_str())), "{messages:?}");
    assert!(jobs.iter().all(|job| env.wait_for_run_status(get_id(job), "skipped")["finishedAt"].is_string()));
}

#[test]
fn the_newest_runs_are_found_when_the_job_count_exceeds_the_limit() {
    let env = crate::create_env_with_session();
    let jobs = [(); 4].map(|()| env.create_job(&["--every", "1h", "/name"]));
    for index in [0, 1, 2, 1] {
        env.run_job(&jobs[index]);
    }
    let all_runs = env.run_json(&["schedule", "runs"]);
    assert_eq!(
        env.run_json(&["schedule", "runs", "-n", "3"]).as_array().unwrap()[..],
        all_runs.as_array().unwrap()[..3]
    );
}
