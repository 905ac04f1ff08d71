//! Creating, naming, stopping and removing sessions.

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::AGENT;

#[test]
fn a_session_is_resolved_by_name_id_or_id_prefix() {
    let env = TestEnvironment::new(AGENT);
    let session = env.run_json(&["new"]);
    let id = session["id"].as_str().unwrap();
    let name = session["name"].as_str().unwrap();
    assert!(name.split('-').all(|word| word.chars().all(char::is_lowercase)), "{name}");
    for (query, new_name) in [(name, "x-one"), (id, "x-two"), (&id[..3], "x-three")] {
        assert_eq!(env.run_json(&["rename", query, new_name])["id"], id);
    }
    assert!(env.run_expecting_failure(&["log", "x-thre"]).contains("did you mean `x-three`?"));
    assert!(env.run_expecting_failure(&["rm", ""]).contains("no session"));
}

#[test]
fn a_name_in_use_is_rejected() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["new", "--name", "taken"]);
    env.run_ok(&["new", "--name", "other"]);
    for command in
        [&["new", "--name", "taken"][..], &["rename", "other", "taken"], &["send", "other", "/name taken", "--wait"]]
    {
        assert!(env.run_expecting_failure(command).contains("already in use"));
    }
    assert_eq!(env.run_json(&["list", "--all"]).as_array().unwrap().len(), 2);
}

#[test]
fn a_name_that_is_not_shell_safe_is_rejected() {
    let env = TestEnvironment::new(AGENT);
    for name in ["a b", "a\x1b[2J", "../x", &"n".repeat(65)] {
        assert!(env.run_expecting_failure(&["new", "--name", name]).contains("letters, digits"));
    }
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));
}

#[test]
fn a_rejected_request_creates_no_session() {
    let env = TestEnvironment::with_model(AGENT);
    assert!(env.run_expecting_failure(&["new", "--tools", "read,reed"]).contains("no tool named `reed`"));
    assert!(env.run_expecting_failure(&["new", "--model", "nowhere/m"]).contains("no known provider"));
    assert!(env.run_expecting_failure(&["new", "/acadmy"]).contains("did you mean `/academy`?"));
    assert!(env.run_expecting_failure(&["-p", " "]).contains("empty"));
    assert!(env.run_with_stdin(&["-p", "!./count"], b"touch ran").stderr.contains("piped text would run"));
    assert_eq!(env.run_with_stdin(&["-p", "x"], &vec![b'x'; 9 << 20]).code, 1);
    for invalid_arguments in [&["lsit"][..], &["hello there"], &["--name", "x", "new"], &["schedule", "hi"]] {
        assert_eq!(env.run_command(invalid_arguments).code, 2, "{invalid_arguments:?}");
    }
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));
    assert_eq!(std::fs::read_dir(env.home.join("sessions")).unwrap().count(), 0);
    assert!(env.model.requests().is_empty());
}

#[test]
fn stop_ends_the_turn_and_pauses_jobs_and_send_resumes_and_lists_them() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging(), Reply::text("back")]);
    env.run_ok(&["new", "--name", "s", "work"]);
    env.model.wait_for_request(0);
    let job = env.run_json(&["schedule", "--at", "+1h", "later"])["id"].as_str().unwrap().to_owned();

    let stdout = env.run_ok(&["stop", "s"]);
    assert!(stdout.contains("jobs are paused"), "{stdout}");
    assert!(stdout.contains(&job), "{stdout}");
    env.kill_daemon();
    assert_eq!(env.run_json(&["list"]), json!([]));
    assert_eq!(env.get_session("s")["status"], "stopped");
    assert_eq!(env.read_entries("s", "turnEnd")[0]["outcome"], "interrupted");

    let resume_output = env.run_command(&["send", "s", "again", "--wait"]);
    assert_eq!(resume_output.stdout, "back\n", "{resume_output:?}");
    assert!(resume_output.stderr.contains(&job), "{resume_output:?}");
    assert_eq!(env.model.wait_for_request(1).messages()[0], "user: work");
    assert_eq!(env.run_json(&["schedule", "list"])[0]["status"], "paused");
    assert_eq!(env.run_json(&["schedule", "resume", &job])["status"], "active");
}

#[test]
fn rm_deletes_the_transcript_and_cancels_the_jobs() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["new", "--name", "s"]);
    env.run_ok(&["schedule", "--at", "+1h", "later"]);
    let transcript = env.get_transcript_path("s");
    assert_eq!(env.run_ok(&["rm", "s"]), "Removed s and cancelled 1 job.\n");
    env.kill_daemon();
    assert!(!transcript.exists());
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));
    assert_eq!(env.run_json(&["schedule", "list", "--all"])[0]["status"], "cancelled");
}

#[test]
fn print_gives_one_answer_and_leaves_a_stopped_session_that_c_continues() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::text("one"), Reply::text("two")]);
    let output = env.run_with_stdin(&["-p", "Review", "--name", "s"], b"piped\n");
    assert_eq!(output.code, 0);
    assert_eq!(output.stdout, "one\n");
    assert_eq!(output.stderr, "");
    assert_eq!(env.get_session("s")["status"], "stopped");
    assert_eq!(env.run_ok(&["-c", "-p", "more"]), "two\n");
    assert_eq!(
        env.model.wait_for_request(1).messages(),
        ["user: Review\n\n```text\npiped\n```", "assistant: one", "user: more"]
    );
    assert_eq!(env.get_session("s")["status"], "stopped");
    assert!(env.run_expecting_failure(&["-p", "no script left"]).contains("HTTP 400"));
}

#[test]
fn killing_print_stops_its_turn() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging()]);
    let mut client = env.build_command(&["-p", "work", "--name", "s"]).spawn().unwrap();
    env.model.wait_for_request(0);
    client.kill().unwrap();
    client.wait().unwrap();
    wait_until("the turn to end", || env.read_entries("s", "turnEnd").pop());
    assert_eq!(env.get_session("s")["status"], "stopped");
}

#[test]
fn idle_sessions_are_unloaded_and_reloaded_with_their_history() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("ok"));
    for number in 0..20 {
        env.run_ok(&["new", "--name", &format!("s{number}"), "hello"]);
    }
    wait_until("unloading", || (env.run_json(&["status"])["loadedSessions"].as_u64().unwrap() <= 8).then_some(()));
    env.model.wait_for_request(19);
    env.send_and_wait("s0", "again");
    assert_eq!(env.model.wait_for_request(20).messages(), ["user: hello", "assistant: ok", "user: again"]);
}

#[test]
fn a_session_whose_directory_was_deleted_is_blocked_until_cd_sets_another() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::text("ok")]);
    env.write_file("old/file", "");
    assert!(
        env.build_command(&["new", "--name", "s"]).current_dir(env.project.join("old")).status().unwrap().success()
    );
    std::fs::remove_dir_all(env.project.join("old")).unwrap();
    assert!(env.run_expecting_failure(&["send", "s", "kept", "--wait"]).contains("has gone"));
    assert_eq!(env.get_session("s")["status"], "parked");
    env.send_and_wait("s", &format!("/cd {}", env.project.display()));
    assert_eq!(env.model.wait_for_request(0).last_message(), "user: kept");
}

#[test]
fn log_tail_prints_the_last_entries_with_control_characters_escaped() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::text("red \x1b[31m")]);
    env.run_ok(&["new", "--name", "s"]);
    env.send_and_wait("s", "hi");
    let tail = env.run_ok(&["log", "s", "--tail", "1"]);
    assert!(tail.ends_with("assistant: red ␛[31m\n"), "{tail}");
    assert_eq!(tail.lines().count(), 1, "{tail}");
    assert_eq!(env.run_json(&["log", "s", "--tail", "1"])["type"], "turnEnd");
}
