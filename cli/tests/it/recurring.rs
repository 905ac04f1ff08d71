//! Recurring jobs, conditions, fresh sessions, heartbeats and the `schedule` tool.

use std::collections::HashSet;

use agentd_testkit::{Latch, Reply, TestEnvironment, wait_until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::schedule::parse_timestamp;
use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

/// Makes the model add a `/help` job with the `schedule` tool, and returns the tool result's text.
fn add_job_as_model(env: &TestEnvironment, mut arguments: Value) -> String {
    arguments["action"] = "add".into();
    arguments["prompt"] = "/help".into();
    get_entry_text(&call_tool(env, "schedule", arguments)).to_owned()
}

/// Returns the runs of `job`, oldest first.
fn list_runs(env: &TestEnvironment, job: &str) -> Vec<Value> {
    env.run_json(&["schedule", "runs", job]).as_array().unwrap().iter().rev().cloned().collect()
}

#[test]
fn a_cron_preview_handles_daylight_saving_time_without_starting_the_daemon() {
    let env = TestEnvironment::new(AGENT);
    let preview_arguments =
        ["schedule", "preview", "--cron", "30 2 * * *", "--tz", "Europe/Berlin", "--from", "2027-03-27"];
    let expected_times = ["2027-03-27T01:30:00.000Z", "2027-03-28T01:00:00.000Z", "2027-03-29T00:30:00.000Z"];
    assert_eq!(env.run_json(&preview_arguments), json!(expected_times));
    assert_eq!(env.read_daemon_pid(), None);
}

#[test]
fn a_cron_expression_that_never_fires_is_rejected() {
    let env = TestEnvironment::new(AGENT);
    assert!(env.run_expecting_failure(&["schedule", "--cron", "0 0 30 2 *", "hi"]).contains("never fires"));
}

#[test]
fn a_cron_job_stores_its_time_zone_and_is_described_in_english_with_three_due_times() {
    let mut env = TestEnvironment::new(AGENT);
    // The daemon starts before `TZ` changes, so only the client has the new time zone.
    env.run_ok(&["list"]);
    env.variables.insert("TZ".into(), "Asia/Tokyo".into());
    let stdout = env.run_ok(&["schedule", "--cron", "0 9 * * mon", "hi"]);
    assert!(stdout.contains("Monday (Asia/Tokyo)"), "{stdout}");
    assert_eq!(stdout.matches("\n  Mon ").count(), 3, "{stdout}");
    env.variables.insert("TZ".into(), "UTC".into());
    env.kill_daemon();
    let job = &env.run_json(&["schedule", "list"])[0];
    assert_eq!(job["timeZone"], "Asia/Tokyo");
    assert!(job["nextRunAt"].as_str().unwrap().ends_with("T00:00:00.000Z"));
}

#[test]
fn due_times_during_a_run_are_merged_into_one_counted_run_without_drift() {
    let env = create_env_with_session();
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("slow").pause_after_events(0, &latch)]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--every", "1s", "tick"]);
    env.run_ok(&["rename", "s", "renamed"]);
    env.run_ok(&["new", "--name", "s"]);
    let pending_runs = wait_until("two due times to be merged", || {
        let runs = list_runs(&env, &job);
        runs.iter().any(|run| run["count"].as_u64() > Some(1)).then_some(runs)
    });
    assert_eq!(pending_runs.len(), 2);
    assert_eq!(pending_runs[1]["status"], "queued");
    assert_eq!(env.model.requests().len(), 1);
    latch.open();
    env.model.wait_for_request(2);
    env.run_ok(&["schedule", "pause", &job]);
    let runs = list_runs(&env, &job);
    let interval = parse_timestamp(&runs[2]["scheduledAt"]).duration_since(parse_timestamp(&runs[0]["scheduledAt"]));
    assert_eq!(interval, SignedDuration::from_secs(1 + runs[1]["count"].as_i64().unwrap()));
    assert!(runs.iter().all(|run| run["session"] == "renamed"));
    assert_eq!(env.get_session("s")["messages"], 0);
}

#[test]
fn after_downtime_once_runs_and_skip_does_not_and_both_record_the_miss() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    let [once_job, skip_job, max_late_job] = [["--missed", "once"], ["--missed", "skip"], ["--max-late", "1ms"]]
        .map(|option| env.create_job(&[option[0], option[1], "--at", "+2s", option[1]]));
    let due_at = parse_timestamp(&env.run_json(&["schedule", "show", &max_late_job])["nextRunAt"]);
    env.terminate_daemon();
    wait_until("the due time", || (Timestamp::now() > due_at).then_some(()));
    assert_eq!(env.wait_for_run_status(&once_job, "completed")["late"], true);
    for job in [skip_job, max_late_job] {
        assert!(env.wait_for_run_status(&job, "missed")["finishedAt"].is_string());
        assert_eq!(env.wait_for_inbox_item(&format!("Job {job} missed"))["kind"], "failure");
    }
    assert_eq!(env.model.requests().len(), 1);
}

#[test]
fn each_due_time_is_delivered_once_across_randomly_timed_kills() {
    let env = create_env_with_session();
    let mut rng = fastrand::Rng::with_seed(4);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let jobs: Vec<_> = (0..30)
        .map(|index| env.create_job(&["--at", &format!("+{}ms", 300 + index * 40), &format!("job {index}")]))
        .collect();
    while env.run_json(&["schedule", "list"]) != json!([]) {
        // The sleep only randomizes the time of the kill. It does not synchronize anything.
        std::thread::sleep(std::time::Duration::from_millis(rng.u64(..60)));
        env.kill_daemon();
    }
    let are_all_finished = |runs: &Value| runs.as_array().unwrap().iter().all(|run| run["finishedAt"].is_string());
    let runs = wait_until("every run", || Some(env.run_json(&["schedule", "runs"])).filter(are_all_finished));
    let delivered_job_ids: Vec<_> =
        env.read_entries("s", "user").iter().map(|entry| entry["origin"]["job"].to_string()).collect();
    assert_eq!(runs.as_array().unwrap().len(), jobs.len());
    assert_eq!(delivered_job_ids.len(), jobs.len());
    assert_eq!(HashSet::<_>::from_iter(&delivered_job_ids).len(), jobs.len());
}

#[test]
fn the_concurrent_run_limit_queues_jobs_and_does_not_delay_a_user_prompt() {
    let env = create_env_with_session();
    let latch = Latch::default();
    env.write_settings(json!({}), json!({ "concurrentRuns": 3 }));
    let reply_latch = latch.clone();
    env.model.set_default_reply(move |request| match request.last_message().as_str() {
        "user: mine" => Reply::text("at once"),
        _ => Reply::text("ok").pause_after_events(0, &reply_latch),
    });
    for _ in 0..50 {
        env.create_job(&["--at", "now", "--fresh", "work"]);
    }
    env.model.wait_for_request(2);
    assert_eq!(env.send_and_wait("s", "mine"), "at once\n");
    assert_eq!(env.model.requests().len(), 4);
    latch.open();
    let count_completed_runs = || {
        env.run_json(&["schedule", "runs"])
            .as_array()
            .unwrap()
            .iter()
            .filter(|run| run["status"] == "completed")
            .count()
    };
    wait_until("50 completed runs", || (count_completed_runs() == 50).then_some(()));
}

#[test]
fn a_condition_adds_its_output_or_skips_or_fails_the_run_by_exit_code() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--every", "1h", "--if", "echo found $((2 + 2)); exit $(cat code)", "look"]);
    for (exit_code, expected_status) in [("1", "skipped"), ("7", "failed"), ("0", "completed")] {
        env.write_file("code", exit_code);
        assert_eq!(env.run_job(&job)["status"], expected_status);
    }
    let requests = env.model.requests();
    assert_eq!(requests.len(), 1);
    assert!(requests[0].last_message().ends_with("\nfound 4"));
    assert!(get_entry_text(&env.wait_for_inbox_item("`--if` command failed")).contains("Exit code 7"));
}

#[test]
fn the_output_of_a_condition_is_not_appended_to_a_shell_command() {
    let env = create_env_with_session();
    let shell_job = env.create_job(&["--every", "1h", "--if", "echo touch leaked", "!true"]);
    assert_eq!(env.run_job(&shell_job)["status"], "completed");
    assert!(!env.project.join("leaked").exists());
}

#[test]
fn a_daemon_kill_during_a_condition_causes_no_crash_loop() {
    let env = create_env_with_session();
    let job = env.create_job(&["--every", "1h", "--if", "echo $$ > pid; sleep 600", "never"]);
    env.run_ok(&["schedule", "run", &job]);
    crate::shell::wait_for_pid_file(&env, "pid");
    env.kill_daemon();
    assert_eq!(env.wait_for_run_status(&job, "interrupted")["job"], job);
}

#[test]
fn fresh_creates_a_session_per_run_and_retains_the_newest_and_those_a_user_prompted() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--every", "1h", "--fresh", "--keep", "2", "work"]);
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));
    let first_session = env.run_job(&job)["session"].as_str().unwrap().to_owned();
    env.send_and_wait(&first_session, "mine now");
    env.kill_daemon();
    for _ in 0..4 {
        assert_eq!(env.run_job(&job)["status"], "completed");
    }
    assert_eq!(env.model.wait_for_request(5).messages(), ["user: work"]);
    wait_until("three sessions", || (env.run_json(&["list", "--all"]).as_array()?.len() == 3).then_some(()));
    assert_eq!(env.get_session(&first_session)["messages"], 4);
}

#[test]
fn a_heartbeat_ok_reply_creates_no_inbox_item_and_is_excluded_from_later_context() {
    let env = create_env_with_session();
    env.write_file("log", "fine");
    env.send_and_wait("s", "/heartbeat every 1h old text");
    env.send_and_wait("s", "/heartbeat every 10m check the log");
    let jobs = env.run_json(&["schedule", "list"]);
    let job = jobs[0]["id"].as_str().unwrap();
    assert!(jobs[1].is_null());
    assert_eq!(jobs[0]["trigger"], "heartbeat");
    let read_call = Reply::tool_call("read", json!({ "path": "log" }));
    env.model.enqueue_replies([
        read_call,
        Reply::text("HEARTBEAT_OK."),
        Reply::text("The disk is full."),
        Reply::text("ok"),
    ]);
    assert_eq!(env.run_job(job)["status"], "completed");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
    env.run_job(job);
    assert_eq!(env.wait_for_inbox_item("disk is full")["kind"], "reply");
    env.kill_daemon();
    env.send_and_wait("s", "what?");
    assert_eq!(env.model.wait_for_request(3).messages()[1..], ["assistant: The disk is full.", "user: what?"]);
    for (command, expected) in [
        ("pause", "(paused)"),
        ("resume", "(active)"),
        ("status", "completed"),
        ("clear", "(cancelled)"),
        ("", "no heartbeat"),
    ] {
        assert!(env.send_and_wait("s", &format!("/heartbeat {command}")).contains(expected), "{command}");
    }
}

#[test]
fn the_slash_command_accepts_the_command_line_options() {
    let env = create_env_with_session();
    assert!(
        env.send_and_wait("s", "/schedule --cron '0 9 * * *' --tz Asia/Tokyo --if \"test -f x\" it's time")
            .contains("00:00:00 UTC")
    );
    assert!(env.send_and_wait("s", "/schedule at tomorrow 9am stand up").contains("\"stand up\""));
    assert!(
        env.run_expecting_failure(&["send", "s", "/schedule soon please do", "--wait"]).contains("usage: /schedule")
    );
    let job_list = env.send_and_wait("s", "/schedule");
    assert!(job_list.contains("\"it's time\""), "{job_list}");
    assert!(!job_list.contains("model"), "{job_list}");
}

#[test]
fn a_model_can_schedule_and_show_a_job() {
    let env = create_env_with_session();
    env.run_ok(&["new", "--name", "study"]);
    let result = add_job_as_model(&env, json!({ "at": "now", "to": "study" }));
    let job = result.split(' ').nth(1).unwrap();
    assert_eq!(env.wait_for_run_status(job, "completed")["session"], "study");
    assert!(
        get_entry_text(&call_tool(&env, "schedule", json!({ "action": "show", "job": job }))).contains(": completed")
    );
    assert_eq!(env.run_json(&["schedule", "show", job])["madeByModel"], true);
}

#[test]
fn a_model_is_limited_in_the_frequency_and_the_number_of_its_jobs() {
    let env = create_env_with_session();
    for trigger in [json!({ "every": "1m" }), json!({ "cron": "0,1 9 * * *" })] {
        assert!(add_job_as_model(&env, trigger).contains("more often"));
    }
    for _ in 0..10 {
        assert!(add_job_as_model(&env, json!({ "every": "1h" })).starts_with("Job "));
    }
    assert!(add_job_as_model(&env, json!({ "at": "+1h" })).contains("10 jobs waiting"));
}

#[test]
fn an_unattended_run_cannot_create_a_recurring_job_by_tool_or_by_shell() {
    let env = create_env_with_session();
    let calls = [
        ("schedule", json!({ "action": "add", "every": "1h", "prompt": "again" })),
        (
            "bash",
            json!({ "command": "agent schedule --every 1h again; agent send s '/heartbeat every 1h again' --wait" }),
        ),
        ("schedule", json!({ "action": "add", "at": "+1h", "prompt": "once" })),
    ];
    env.model.enqueue_replies([Reply::tool_calls(calls), Reply::text("ok")]);
    env.wait_for_run_status(&env.create_job(&["--at", "now", "go"]), "completed");
    assert_eq!(env.model.wait_for_request(1).as_text().matches("unattended run cannot").count(), 3);
    assert_eq!(env.run_json(&["schedule", "list"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_chain_of_one_shot_jobs_is_limited_to_the_minimum_recurring_interval() {
    let env = create_env_with_session();
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: again" => Reply::tool_call("schedule", json!({ "action": "add", "at": "now", "prompt": "again" })),
        _ => Reply::text("ok"),
    });
    env.create_job(&["--at", "now", "again"]);
    assert!(env.model.wait_for_request(3).last_message().contains("no sooner than"));
}

#[test]
fn max_late_also_applies_to_a_run_queued_in_its_session() {
    let env = create_env_with_session();
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("ok").pause_after_events(0, &latch)]);
    env.run_ok(&["send", "s", "busy"]);
    let job = env.create_job(&["--at", "now", "--max-late", "1s", "stale"]);
    let due_at = parse_timestamp(&env.wait_for_run_status(&job, "queued")["scheduledAt"]);
    wait_until("the `--max-late` deadline", || {
        (Timestamp::now() > due_at + SignedDuration::from_secs(1)).then_some(())
    });
    latch.open();
    assert!(env.wait_for_run_status(&job, "missed")["startedAt"].is_null());
}
