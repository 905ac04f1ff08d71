//! The daemon's lifecycle: single start, clean shutdown and crash recovery.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use agentd_testkit::{Output, Reply, TestEnvironment, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request::MessageRequest};

use crate::AGENT;

fn count_logged_starts(env: &TestEnvironment) -> usize {
    fs::read_to_string(env.home.join("agentd.log")).unwrap().matches("is listening").count()
}

#[test]
fn status_and_shutdown_never_start_a_daemon() {
    let env = TestEnvironment::new(AGENT);
    assert!(env.run_expecting_failure(&["status"]).contains("not running"));
    assert!(env.run_ok(&["shutdown"]).contains("not running"));
    assert_eq!(env.read_daemon_pid(), None);
}

#[test]
fn status_reports_the_pid_and_shutdown_removes_the_socket() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["list"]);
    assert_eq!(env.run_json(&["status"])["pid"], env.read_daemon_pid().unwrap());
    env.run_ok(&["shutdown"]);
    assert_eq!(env.read_daemon_pid(), None);
    assert!(!env.home.join("agentd.sock").exists());
}

#[test]
fn twenty_concurrent_commands_start_one_daemon() {
    let env = TestEnvironment::new(AGENT);
    let children: Vec<_> = (0..20).map(|_| env.build_command(&["new"]).spawn().unwrap()).collect();
    let outputs: Vec<Output> = children.into_iter().map(|child| child.wait_with_output().unwrap().into()).collect();
    assert!(outputs.iter().all(|output| output.code == 0), "{outputs:?}");
    assert_eq!(outputs.iter().map(|output| &output.stdout).collect::<HashSet<_>>().len(), 20);
    assert_eq!(env.run_json(&["list"]).as_array().unwrap().len(), 20);
    assert_eq!(count_logged_starts(&env), 1);
}

#[test]
fn the_state_directory_and_socket_are_private() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["new", "--name", "s"]);
    let get_mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [env.home.clone(), env.home.join("agentd.sock"), env.get_transcript_path("s")].map(get_mode),
        [0o700, 0o600, 0o600]
    );
}

#[test]
fn a_suspended_daemon_keeps_its_lock() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["list"]);
    let pid = Pid::from_raw(env.read_daemon_pid().unwrap()).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    let waiting_client = env.build_command(&["list"]).spawn().unwrap();
    let second_output: Output = env.build_program_command(env!("CARGO_BIN_EXE_agentd")).output().unwrap().into();
    assert!(second_output.code != 0, "{second_output:?}");
    assert!(second_output.stderr.contains("already running"), "{second_output:?}");
    kill_process(pid, Signal::CONT).unwrap();
    assert!(waiting_client.wait_with_output().unwrap().status.success());
    assert_eq!(count_logged_starts(&env), 1);
}

#[test]
fn a_killed_daemons_socket_is_replaced() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["list"]);
    env.kill_daemon();
    assert!(env.home.join("agentd.sock").exists());
    env.run_ok(&["list"]);
    assert_eq!(count_logged_starts(&env), 2);
}

#[test]
fn sigterm_stops_a_busy_daemon_cleanly_and_a_follower_does_not_restart_it() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["new", "--name", "s", "work"]);
    env.model.wait_for_request(0);
    let follower = env.build_command(&["log", "s", "--follow"]).spawn().unwrap();
    wait_until("the follower", || (env.get_session("s")["clients"] == 1).then_some(()));
    env.terminate_daemon();
    let follower_output: Output = follower.wait_with_output().unwrap().into();
    assert_eq!(follower_output.code, 0, "{follower_output:?}");
    assert!(follower_output.stdout.contains("interrupted: the daemon was shut down"), "{follower_output:?}");
    assert_eq!(env.read_daemon_pid(), None);
    assert!(!env.home.join("agentd.sock").exists());
}

#[test]
fn prompts_and_jobs_pending_at_a_kill_resume_with_no_client() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging()]);
    env.model.set_default_reply(|_| Reply::text("done"));
    env.run_ok(&["new", "--name", "s", "first"]);
    env.model.wait_for_request(0);
    env.run_ok(&["send", "s", "second", "--follow-up"]);
    let queued_job = env.run_json(&["schedule", "--at", "now", "third"]);
    wait_until("the job's prompt", || (env.read_entries("s", "queued").len() == 2).then_some(()));
    let future_job = env.run_json(&["schedule", "--at", "+1h", "fourth"]);
    env.kill_daemon();

    let mut daemon = env.build_program_command(env!("CARGO_BIN_EXE_agentd")).spawn().unwrap();
    assert_eq!(
        env.model.wait_for_request(2).messages(),
        ["user: first", "user: second", "assistant: done", "user: third"]
    );
    env.wait_for_run_status(queued_job["id"].as_str().unwrap(), "completed");
    let outcomes: Vec<_> = env.read_entries("s", "turnEnd").iter().map(|end| end["outcome"].clone()).collect();
    assert_eq!(outcomes, ["interrupted", "completed", "completed"]);
    assert_eq!(env.get_session("s")["nextRunAt"], future_job["nextRunAt"]);
    assert_eq!(env.model.requests().len(), 3);
    env.terminate_daemon();
    assert!(daemon.wait().unwrap().success());
}

#[test]
fn a_torn_last_line_is_quarantined_and_other_corruption_blocks_only_that_session() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("ok"));
    for name in ["torn", "damaged"] {
        env.run_ok(&["new", "--name", name]);
        env.send_and_wait(name, "hello");
    }
    let torn_path = env.get_transcript_path("torn");
    let damaged_path = env.get_transcript_path("damaged");
    env.run_ok(&["shutdown"]);
    fs::write(&torn_path, fs::read_to_string(&torn_path).unwrap() + "{\"seq\":7,\"ti").unwrap();
    let valid_content = fs::read_to_string(&damaged_path).unwrap();
    let corrupt_content = valid_content.replace("\"text\":\"hello\"", "\"text\"?\"hello\"");
    fs::write(&damaged_path, &corrupt_content).unwrap();

    let record = env.get_session("damaged");
    assert_eq!(record["status"], "parked", "{record}");
    assert!(record["reason"].as_str().unwrap().contains("line 2"), "{record}");
    assert!(env.run_expecting_failure(&["send", "damaged", "again"]).contains("damaged at line 2"));
    assert_eq!(fs::read_to_string(&damaged_path).unwrap(), corrupt_content);
    assert_eq!(env.send_and_wait("torn", "again"), "ok\n");
    assert_eq!(fs::read_to_string(torn_path.with_added_extension("torn")).unwrap(), "{\"seq\":7,\"ti\n");

    fs::write(&damaged_path, valid_content).unwrap();
    assert_eq!(env.send_and_wait("damaged", "repaired"), "ok\n");
}

#[test]
fn an_environment_key_is_never_stored_so_a_restart_blocks_its_session_until_a_client_sends_it() {
    let mut env = TestEnvironment::new(AGENT);
    env.write_settings(json!({ "apiKeyEnv": "MOCK_KEY" }), json!({}));
    env.variables.insert("MOCK_KEY".into(), "sk-very-secret".into());
    env.model.enqueue_replies([Reply::hanging(), Reply::text("a"), Reply::text("b")]);
    env.run_ok(&["new", "--name", "s", "first"]);
    assert_eq!(env.model.wait_for_request(0).headers["authorization"], "Bearer sk-very-secret");
    env.run_ok(&["send", "s", "second", "--follow-up"]);
    env.kill_daemon();
    let grep_status = env.build_program_command("grep").args(["-r", "sk-very-secret"]).arg(&env.home).status().unwrap();
    assert_eq!(grep_status.code(), Some(1));

    assert!(env.run_expecting_failure(&["wait", "s"]).contains("MOCK_KEY"));
    assert_eq!(env.get_session("s")["status"], "parked");
    assert_eq!(env.run_ok(&["send", "s", "third", "--follow-up", "--wait"]), "b\n");
    assert_eq!(env.model.wait_for_request(1).last_message(), "user: second");
}

#[test]
fn an_incomplete_snapshot_does_not_prevent_opening_the_store() {
    let env = crate::create_env_with_session();
    env.kill_daemon();
    fs::write(env.home.join("store/snap.00000000FFFFFFFF.generating"), "").unwrap();
    assert_eq!(env.get_session("s")["status"], "idle");
}

#[tokio::test]
async fn health_and_reflection_are_served() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["list"]);
    let home = agentd_proto::Home { config: env.home.clone(), state: env.home.clone() };
    let channel = agentd_client::Client::connect(&home).await.unwrap().channel();
    let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    let list_request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let responses =
        ServerReflectionClient::new(channel).server_reflection_info(tokio_stream::iter([list_request])).await;
    assert!(format!("{:?}", responses.unwrap().into_inner().message().await).contains("agentd.v1.Sessions"));
}

#[test]
fn a_transcript_that_another_program_changes_is_reloaded_and_fully_validated() {
    let env = crate::create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    for text in ["before", "/new", "after"] {
        env.send_and_wait("s", text);
    }
    let path = env.get_transcript_path("s");
    let replace_transcript = |content: &str| {
        fs::write(env.home.join("saved"), content).unwrap();
        fs::rename(env.home.join("saved"), &path).unwrap();
    };
    replace_transcript(&fs::read_to_string(&path).unwrap());
    env.send_and_wait("s", "kept");
    let valid_content = fs::read_to_string(&path).unwrap();
    assert!(valid_content.contains("kept"));

    let second_line = valid_content.split_inclusive('\n').nth(1).unwrap();
    for (corrupt_content, expected_cause) in [
        (valid_content.replace(second_line, "oops\n"), "line 2"),
        (valid_content.replace(second_line, ""), "line 2"),
        (String::new(), "emptied"),
    ] {
        replace_transcript(&corrupt_content);
        assert!(env.run_expecting_failure(&["send", "s", "again"]).contains(expected_cause));
        assert_eq!(env.get_session("s")["status"], "parked");
        assert_eq!(fs::read_to_string(&path).unwrap(), corrupt_content);
    }
}
