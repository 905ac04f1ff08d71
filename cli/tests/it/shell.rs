//! `bash` and `!`, and the processes that they start.

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::{call_tool, create_env_with_session, get_entry_text};

/// Starts a child process that ignores SIGTERM, and writes its pid to the file `pid`.
const IGNORE_SIGTERM_COMMAND: &str = "trap '' TERM; sleep 600 & echo $! > pid; wait";

/// Waits until a command has written a pid to `file` in the project directory, and returns the pid.
pub fn wait_for_pid_file(env: &TestEnvironment, file: &str) -> String {
    // A read error means that the command has not created the file yet.
    let read_pid = || std::fs::read_to_string(env.project.join(file)).ok().filter(|pid| pid.ends_with('\n'));
    wait_until("a pid", read_pid).trim().into()
}

/// Returns whether process `pid` is running. On Linux, a zombie process counts as exited.
pub fn is_alive(pid: &str) -> bool {
    if cfg!(target_os = "linux") {
        return std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    }
    rustix::process::test_kill_process(rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap()).is_ok()
}

fn wait_for_exit(pid: &str) {
    wait_until("the process to end", || (!is_alive(pid)).then_some(()));
}

#[test]
fn bash_has_no_stdin_and_reports_both_streams_and_the_exit_code() {
    let result =
        call_tool(&create_env_with_session(), "bash", json!({ "command": "cat; echo out; echo err >&2; exit 3" }));
    assert_eq!(get_entry_text(&result), "out\nerr\n[Exit code 3.]", "{result}");
    assert_eq!(result["isError"], true, "{result}");
}

#[test]
fn a_background_process_does_not_block_the_call_and_exits_with_its_session_or_the_daemon() {
    let terminators: [fn(&TestEnvironment); 3] =
        [|env| _ = env.run_ok(&["stop", "s"]), |env| _ = env.run_ok(&["rm", "s"]), TestEnvironment::kill_daemon];
    for terminate in terminators {
        let env = create_env_with_session();
        let detach_command = if cfg!(target_os = "linux") { "setsid" } else { "" };
        let command = format!(
            "sleep 600 & echo $! > plain; ({detach_command} sh -c 'echo $$ > detached; exec sleep 600' &); echo up"
        );
        assert_eq!(get_entry_text(&call_tool(&env, "bash", json!({ "command": command }))), "up\n");
        let pids = ["plain", "detached"].map(|file| wait_for_pid_file(&env, file));
        assert!(pids.iter().all(|pid| is_alive(pid)));
        terminate(&env);
        for pid in &pids {
            wait_for_exit(pid);
        }
    }
}

#[test]
fn a_timeout_kills_the_process_group() {
    let env = create_env_with_session();
    let result = call_tool(&env, "bash", json!({ "command": IGNORE_SIGTERM_COMMAND, "timeout": 1 }));
    assert!(get_entry_text(&result).contains("Timed out"));
    wait_for_exit(&wait_for_pid_file(&env, "pid"));
}

#[test]
fn an_interrupt_kills_the_process_group() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": IGNORE_SIGTERM_COMMAND }))]);
    env.run_ok(&["send", "s", "go"]);
    let child_pid = wait_for_pid_file(&env, "pid");
    env.run_ok(&["interrupt", "s"]);
    wait_for_exit(&child_pid);
}

#[test]
fn the_model_gets_a_head_and_tail_and_the_rest_goes_to_a_capped_file() {
    let env = create_env_with_session();
    let result = call_tool(&env, "bash", json!({ "command": "seq 1 3000000" }));
    let output = get_entry_text(&result);
    assert!(output.starts_with("1\n2\n"));
    assert!(output.ends_with("\n3000000\n"));
    assert!(output.len() < 25_000);
    let output_path = output.split_once("16 MiB are in ").unwrap().1.split(']').next().unwrap();
    assert_eq!(std::fs::metadata(output_path).unwrap().len(), 16 << 20);
}

#[test]
fn a_single_bang_sends_the_output_to_the_model_and_a_double_bang_does_not() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("ok")]);
    assert_eq!(env.send_and_wait("s", "!echo $((6 * 7))"), "42\n");
    assert_eq!(env.send_and_wait("s", "!!echo private"), "private\n");
    env.send_and_wait("s", "well?");
    let request = env.model.wait_for_request(0);
    assert!(request.messages()[0].ends_with("42"));
    assert!(!request.as_text().contains("private"));
}
