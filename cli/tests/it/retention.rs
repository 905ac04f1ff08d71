//! Retention limits on the data that unattended work stores.

use std::fs;

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::refine::{build_plan_reply, get_string_field, list_refine_events};
use crate::{create_env_with_session, get_entry_text};

const MAX_HISTORY_BYTES: u64 = 20_000;

pub fn create_session_with_history_limit() -> TestEnvironment {
    let env = create_env_with_session();
    env.write_settings(json!({}), json!({ "unattendedHistoryBytes": MAX_HISTORY_BYTES }));
    env.model.set_default_reply(|_| Reply::text("Hello."));
    env
}

fn create_daily_job(env: &TestEnvironment, prompt: &str) -> String {
    env.create_job(&["--every", "24h", "--to", "s", prompt])
}

#[test]
fn old_job_turns_are_pruned_and_user_turns_are_retained_with_their_context() {
    let env = create_session_with_history_limit();
    let terminal = env.spawn_terminal(&["attach", "s"]);
    env.send_and_wait("s", "Mine, first.");
    // `/help` adds nothing to the context, so the job never triggers a compaction.
    let job = create_daily_job(&env, "/help");
    let transcript_path = env.get_transcript_path("s");
    let mut run_count = 0;
    while env.read_entries("s", "pruned").len() < 2 || run_count < 100 {
        run_count += 1;
        assert_eq!(env.run_job(&job)["status"], "completed");
        assert!(run_count < 300);
        if run_count == 30 {
            env.send_and_wait("s", "Mine, second.");
        }
    }
    wait_until("the file to be within its bound", || {
        (transcript_path.metadata().unwrap().len() < 3 * MAX_HISTORY_BYTES).then_some(())
    });
    assert_eq!(
        Vec::from_iter(env.read_entries("s", "user").iter().map(get_entry_text)),
        ["Mine, first.", "Mine, second."]
    );
    env.send_and_wait("s", "Mine, third.");
    terminal.wait_for_text("Mine, third.");
    assert!(!terminal.read_text().contains("pruned"));
    assert!(env.run_ok(&["log", "s"]).contains("were pruned"));

    let previous_request = env.model.take_requests().pop().unwrap().to_json();
    let message_count = env.get_session("s")["messages"].clone();
    env.kill_daemon();
    assert_eq!(env.get_session("s")["messages"], message_count);
    env.send_and_wait("s", "Mine, fourth.");
    let get_messages = |request: &Value| request["messages"].as_array().unwrap().clone();
    assert!(get_messages(&env.model.wait_for_request(0).to_json()).starts_with(&get_messages(&previous_request)));

    let pruned_range = env.read_entries("s", "pruned").remove(0);
    assert!(
        env.run_expecting_failure(&["fork", "s", "--at", &pruned_range["first"].to_string()])
            .contains("has been pruned")
    );
    env.run_ok(&["fork", "s", "--name", "copy", "--at", &env.read_entries("s", "assistant")[1]["seq"].to_string()]);
    env.send_and_wait("copy", "Again.");
    assert_eq!(env.model.wait_for_request(1).messages().len(), 5);
}

#[test]
fn a_project_cannot_have_history_pruned_until_it_is_trusted() {
    let env = create_env_with_session();
    env.write_file(".agent/settings.json", r#"{ "unattendedHistoryBytes": 1 }"#);
    assert!(env.run_command(&["new"]).stderr.contains("`unattendedHistoryBytes`"));
}

#[test]
fn a_job_that_starts_a_child_per_run_retains_the_last_twenty_and_those_a_user_prompted() {
    let env = create_env_with_session();
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: Delegate." => Reply::tool_call(
            "agent",
            json!({ "action": "start", "name": derive_child_name(request), "text": "Work.", "wait": true }),
        ),
        last_message if last_message.contains("has finished") => {
            Reply::tool_call("agent", json!({ "action": "stop", "name": derive_child_name(request) }))
        }
        _ => Reply::text("Done."),
    });
    fn derive_child_name(request: &agentd_testkit::ReceivedRequest) -> String {
        format!("kid{}", request.as_text().matches("Delegate.").count())
    }
    env.send_and_wait("s", "Delegate.");
    let job = create_daily_job(&env, "Delegate.");
    for run_number in 2..=26 {
        assert_eq!(env.run_job(&job)["status"], "completed");
        if run_number == 3 {
            env.send_and_wait("kid3", "Now you are mine.");
            env.run_ok(&["stop", "kid3"]);
        }
    }
    let removed_children = Vec::from_iter((1..=26).filter(|number| env.get_session(&format!("kid{number}")).is_null()));
    assert_eq!(removed_children, [2, 4, 5]);
}

#[test]
fn the_case_of_a_jobs_refinement_is_deleted_with_its_session() {
    let env = create_session_with_history_limit();
    env.send_and_wait("s", "Say something.");
    let case = json!({ "entry": env.read_entries("s", "assistant")[0]["seq"], "check": { "matches": "Hi" } });
    let edit = json!({ "op": "add", "kind": "memory", "content": "A fact.", "evidence": ["instruction"] });
    env.model.enqueue_replies([build_plan_reply(json!({ "edits": [edit], "case": case }))]);
    env.run_job(&create_daily_job(&env, "/refine --project note a fact"));
    let event = list_refine_events(&env).remove(0);
    let count_cases = || fs::read_dir(env.home.join("harness/cases/auto")).unwrap().count();
    assert_eq!(count_cases(), 1);
    env.run_ok(&["rm", "s"]);
    assert_eq!(count_cases(), 0);
    env.run_ok(&["new", "--name", "other"]);
    assert!(
        env.run_expecting_failure(&[
            "send",
            "other",
            "--wait",
            &format!("/refine-eval {}", get_string_field(&event, "id"))
        ])
        .contains("has no case")
    );
}

/// Runs a `/help` job repeatedly until the transcript is pruned once more.
pub fn run_until_pruned(env: &TestEnvironment) {
    let job = create_daily_job(env, "/help");
    let get_last_pruned_entry = || env.read_entries("s", "pruned").pop();
    let previous_entry = get_last_pruned_entry();
    for _ in 0..300 {
        assert_eq!(env.run_job(&job)["status"], "completed");
        if get_last_pruned_entry() != previous_entry {
            return;
        }
    }
    panic!("the transcript was not pruned within 300 runs");
}

#[test]
fn a_planner_receives_user_turns_before_a_pruned_range_unless_the_range_contained_a_reset() {
    let env = create_session_with_history_limit();
    let is_prompt_sent_to_planner = || {
        env.model.take_requests();
        env.model.enqueue_replies([build_plan_reply(json!({ "edits": [] }))]);
        env.send_and_wait("s", "/refine anything");
        env.model.wait_for_request(0).as_text().contains("Always use tabs.")
    };
    env.send_and_wait("s", "Always use tabs.");
    run_until_pruned(&env);
    assert!(is_prompt_sent_to_planner());
    env.run_job(&create_daily_job(&env, "/new"));
    while !env.read_entries("s", "reset").is_empty() {
        run_until_pruned(&env);
    }
    assert!(!is_prompt_sent_to_planner());
}

#[test]
fn goal_rounds_a_one_shot_job_and_a_users_denial_are_not_pruned() {
    let env = create_session_with_history_limit();
    env.write_file(
        ".agent/harness.json",
        r#"{"policies": [{"name": "ask", "pattern": "risky", "action": "confirm"}]}"#,
    );
    env.model.enqueue_replies([
        Reply::tool_call("bash", json!({ "command": "touch made" })),
        Reply::text("The goal's answer."),
    ]);
    env.send_and_wait("s", "/goal Make it --until 'test -e made'");
    env.wait_for_inbox_item("The goal is met");
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "echo risky" }))]);
    let approval_job = create_daily_job(&env, "Try.");
    env.run_ok(&["schedule", "run", &approval_job]);
    env.run_ok(&["deny", env.wait_for_inbox_item("risky")["id"].as_str().unwrap(), "Not on Fridays."]);
    env.wait_for_run_status(&approval_job, "completed");
    env.wait_for_run_status(&env.create_job(&["--at", "now", "--to", "s", "Only once."]), "completed");
    run_until_pruned(&env);
    let log = env.run_ok(&["log", "s"]);
    assert!(log.contains("Only once."), "{log}");
    assert!(log.contains("The goal's answer."), "{log}");
    assert!(log.contains("Not on Fridays."), "{log}");
}

#[test]
fn output_that_no_model_reads_does_not_accumulate_in_the_context() {
    let env = create_session_with_history_limit();
    env.write_settings(json!({ "contextWindow": 8000 }), json!({}));
    env.send_and_wait("s", "Mine.");
    env.send_and_wait("s", "!echo my output");
    let job = create_daily_job(&env, "!echo >> runs; echo run $(wc -l < runs) is here; seq 700");
    for _ in 0..30 {
        assert_eq!(env.run_job(&job)["status"], "completed");
    }
    let retained_messages = env.read_entries("s", "compaction").pop().unwrap()["checkpoint"]["messages"].to_string();
    assert!(retained_messages.contains("Mine."));
    assert!(retained_messages.contains("my output"));
    assert!(retained_messages.contains("Hello."));
    assert!(!retained_messages.contains("run 1 is"));
    assert!(retained_messages.len() < 4 * 8000);
    assert_eq!(env.model.take_requests().len(), 1);
    env.send_and_wait("s", "And now?");
    assert!(env.model.take_requests().pop().unwrap().as_text().contains("run 30 is"));
}

#[test]
fn a_job_that_runs_the_agent_command_retains_the_last_twenty_sessions_that_it_created() {
    let env = create_session_with_history_limit();
    env.run_ok(&["-p", "Mine."]);
    let job = create_daily_job(&env, &format!("!!{} -p hi", crate::AGENT));
    for _ in 0..24 {
        assert_eq!(env.run_job(&job)["status"], "completed");
    }
    // The total is 20 retained sessions, the newest session, the user's session and session `s`.
    assert_eq!(env.run_json(&["list", "--all"]).as_array().unwrap().len(), 23);
    assert!(env.run_ok(&["search", "Mine."]).contains("Mine."));
}

#[test]
fn an_event_is_marked_unattended_by_the_origin_of_its_turn() {
    let env = create_session_with_history_limit();
    env.model
        .enqueue_replies([Reply::tool_call("memory", json!({ "action": "save", "text": "Tests run with make." }))]);
    env.send_and_wait("s", "Remember that.");
    env.run_job(&create_daily_job(&env, "/memory add The build is green."));
    let ledger = fs::read_to_string(env.home.join("harness/ledger.jsonl")).unwrap();
    let lines = ledger.lines().filter(|line| line.contains("trigger"));
    assert_eq!(Vec::from_iter(lines.map(|line| line.contains("unattended"))), [false, true]);
}
