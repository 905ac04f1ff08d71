//! The turn loop: tools, steering, interrupts and commands.

use agentd_testkit::{Latch, Output, Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::{AGENT, create_env_with_session};

#[test]
fn a_tool_runs_in_the_sessions_directory_and_its_result_is_sent_to_the_model() {
    let env = create_env_with_session();
    env.write_file("notes.txt", "one\ntwo\nthree\n");
    env.model.enqueue_replies([
        Reply::tool_call("read", json!({ "path": "notes.txt", "offset": 2 })),
        Reply::text("It says two."),
    ]);
    let output: Output = env.build_command(&["send", "s", "look", "--wait"]).current_dir("/").output().unwrap().into();
    assert_eq!(output.stdout, "It says two.\n");
    assert_eq!(env.model.wait_for_request(1).last_message(), "tool: two\nthree\n");
    assert_eq!(env.get_session("s")["messages"], 4);
}

#[test]
fn a_call_that_violates_its_schema_or_names_no_active_tool_does_not_run() {
    let env = create_env_with_session();
    let calls = [
        ("read", json!({ "path": 5 })),
        ("read", json!({})),
        ("read", json!({ "path": "a", "colour": "red" })),
        ("record_attempt", json!({})),
    ];
    env.model.enqueue_replies([Reply::tool_calls(calls), Reply::text("sorry")]);
    env.send_and_wait("s", "go");
    let results = &env.model.wait_for_request(1).messages()[2..];
    for (result, cause) in results.iter().zip(["/path", "\"path\" is a required", "'colour'", "No tool named"]) {
        assert!(result.contains(cause), "{result}");
    }
    assert_eq!(env.read_entries("s", "toolResult").iter().filter(|result| result["isError"] == true).count(), 4);
}

#[test]
fn steering_is_inserted_after_tool_results_and_follow_ups_and_jobs_wait_for_the_turn_to_end() {
    let env = create_env_with_session();
    let latch = Latch::default();
    env.write_file("a", "A");
    let read_call = ("read", json!({ "path": "a" }));
    env.model.enqueue_replies([Reply::tool_calls([read_call.clone(), read_call]).pause_after_events(1, &latch)]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.run_ok(&["send", "s", "start"]);
    env.model.wait_for_request(0);
    env.run_ok(&["send", "s", "afterwards", "--follow-up"]);
    env.run_ok(&["schedule", "--at", "now", "from a job"]);
    wait_until("the job's prompt", || (env.read_entries("s", "queued").len() == 2).then_some(()));
    env.run_ok(&["send", "s", "steer"]);
    assert_eq!(env.get_session("s")["status"], "running");
    latch.open();
    env.run_ok(&["wait", "s"]);
    let expected = [
        "user: start",
        "assistant: ",
        "tool: A",
        "tool: A",
        "user: steer",
        "assistant: ok",
        "user: afterwards",
        "assistant: ok",
        "user: from a job",
    ];
    assert_eq!(env.model.wait_for_request(3).messages(), expected);
    assert_eq!(env.read_entries("s", "turnEnd").len(), 3);
}

#[test]
fn an_interrupt_fails_the_waiting_sender_and_the_queue_continues() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::hanging(), Reply::text("next")]);
    let sender = env.build_command(&["send", "s", "work", "--wait"]).spawn().unwrap();
    env.model.wait_for_request(0);
    env.run_ok(&["send", "s", "then this", "--follow-up"]);
    assert_eq!(env.send_and_wait("s", "/name busy"), "This session is named busy.\n");
    assert_eq!(env.run_ok(&["interrupt", "busy"]), "Interrupted.\n");
    let sender_output: Output = sender.wait_with_output().unwrap().into();
    assert_eq!(sender_output.code, 1, "{sender_output:?}");
    assert!(sender_output.stderr.contains("interrupted"), "{sender_output:?}");
    env.run_ok(&["wait", "busy"]);
    assert_eq!(env.model.wait_for_request(1).last_message(), "user: then this");
    assert_eq!(env.run_ok(&["interrupt", "busy"]), "No turn was running.\n");
}

#[test]
fn an_unknown_command_is_an_error() {
    let env = create_env_with_session();
    assert!(env.run_expecting_failure(&["send", "s", "/nwe"]).contains("unknown command `/nwe`"));
    assert_eq!(env.get_session("s")["messages"], 0);
}

#[test]
fn a_prompt_that_starts_with_a_path_is_not_a_command() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("ok")]);
    env.send_and_wait("s", "/usr/bin/env is missing");
    assert_eq!(env.model.wait_for_request(0).messages(), ["user: /usr/bin/env is missing"]);
}

#[test]
fn new_empties_the_conversation_and_keeps_the_name_jobs_and_transcript() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.send_and_wait("s", "before");
    env.run_ok(&["schedule", "--at", "+1h", "later"]);
    env.send_and_wait("s", "/new");
    env.kill_daemon();
    env.send_and_wait("s", "after");
    assert_eq!(env.model.wait_for_request(1).messages(), ["user: after"]);
    assert_eq!(env.read_entries("s", "user").len(), 2);
    assert_eq!(env.get_session("s")["messages"], 5);
    assert!(env.get_session("s")["nextRunAt"].is_string());
}

#[test]
fn a_prompt_with_no_model_fails_with_setup_instructions() {
    let env = TestEnvironment::new(AGENT);
    let error = env.run_expecting_failure(&["-p", "hello"]);
    assert!(error.contains("OPENAI_API_KEY"), "{error}");
    assert!(error.contains("settings.json"), "{error}");
}

#[test]
fn followers_receive_the_same_entries_across_a_crash() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    let followers = [(); 2].map(|()| env.build_command(&["log", "s", "--follow", "--json"]).spawn().unwrap());
    let wait_for_both_clients = || wait_until("two clients", || (env.get_session("s")["clients"] == 2).then_some(()));
    wait_for_both_clients();
    env.send_and_wait("s", "one");
    env.kill_daemon();
    env.send_and_wait("s", "two");
    wait_for_both_clients();
    env.run_ok(&["stop", "s"]);
    for follower in followers {
        assert_eq!(Output::from(follower.wait_with_output().unwrap()).stdout, env.run_ok(&["log", "s", "--json"]));
    }
}

#[test]
fn a_client_that_stops_reading_blocks_no_turn_and_misses_no_entry() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text(&format!("{} ", "x".repeat(200)).repeat(3000)));
    // The test does not read this client's stdout until the end.
    let stalled_client = env.build_command(&["log", "s", "--follow", "--json"]).spawn().unwrap();
    wait_until("the client", || (env.get_session("s")["clients"] == 1).then_some(()));
    for round in 0..8 {
        env.send_and_wait("s", "/new");
        env.send_and_wait("s", "talk");
        if round == 4 {
            // The sleep exceeds the time for which the daemon retains live events for a stalled client.
            std::thread::sleep(std::time::Duration::from_millis(1100));
        }
    }
    env.run_ok(&["stop", "s"]);
    // `assert_eq!` would print several megabytes on failure.
    assert!(Output::from(stalled_client.wait_with_output().unwrap()).stdout == env.run_ok(&["log", "s", "--json"]));
}
