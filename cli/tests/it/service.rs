//! Restarts, `agent doctor`, and running under a service manager.

use std::fs;

use agentd_testkit::{Latch, Output, Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::{AGENT, create_env_with_session};

#[test]
fn restart_lets_the_turn_finish_keeps_the_queue_and_clients_reconnect() {
    let env = create_env_with_session();
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("first done").pause_after_events(0, &latch), Reply::text("second done")]);
    let terminal = env.spawn_terminal(&["attach", "s"]);
    env.run_ok(&["send", "s", "one"]);
    env.model.wait_for_request(0);
    terminal.wait_for_text("one");
    let old_pid = env.read_daemon_pid();
    let restart_process = env.build_command(&["restart"]).spawn().unwrap();
    env.run_ok(&["new", "--name", "probe"]);
    let is_turn_deferred = || {
        env.run_ok(&["send", "probe", "/reload"]);
        env.run_ok(&["wait", "probe"]);
        let queued_count = env.read_entries("probe", "queued").len();
        let started_count =
            env.read_entries("probe", "command").iter().filter(|entry| !entry["queued"].is_null()).count();
        queued_count > started_count
    };
    wait_until("new turns to be deferred", || is_turn_deferred().then_some(()));
    env.run_ok(&["send", "s", "two", "--follow-up"]);
    latch.open();
    assert_eq!(Output::from(restart_process.wait_with_output().unwrap()).code, 0);
    terminal.wait_for_text("second done");
    assert_ne!(env.read_daemon_pid(), old_pid);
    assert_eq!(env.read_entries("s", "turnEnd")[0]["outcome"], "completed");
}

#[test]
fn restart_times_out_and_the_interrupted_run_is_reported() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::hanging()]);
    let job = env.create_job(&["--at", "now", "work"]);
    env.model.wait_for_request(0);
    env.run_ok(&["restart", "--timeout", "100ms"]);
    assert_eq!(env.wait_for_run_status(&job, "interrupted")["job"], env.wait_for_inbox_item("was interrupted")["job"]);
}

#[test]
fn a_client_detects_that_the_daemons_executable_was_replaced() {
    let env = TestEnvironment::new(AGENT);
    let old_executable = env.project.join("agent");
    // `cp` makes the copy. If this process wrote the file, a concurrent fork could inherit the open descriptor,
    // and executing the file would fail with ETXTBSY.
    assert!(env.build_program_command("cp").arg(AGENT).arg(&old_executable).status().unwrap().success());
    assert!(env.build_program_command(&old_executable).arg("list").output().unwrap().status.success());
    assert!(!env.run_command(&["list"]).stderr.contains("older"));
    fs::remove_file(old_executable).unwrap();
    for command in ["list", "status"] {
        assert!(env.run_command(&[command]).stderr.contains("`agent restart`"), "{command}");
    }
    env.run_ok(&["restart"]);
    assert!(!env.run_command(&["list"]).stderr.contains("older"));
}

#[test]
fn doctor_reports_each_problem_with_its_fix() {
    let env = create_env_with_session();
    assert!(env.run_ok(&["doctor"]).contains("mock/m answers"));
    env.write_file("sub/f", "");
    env.send_and_wait("s", "/cd sub");
    env.create_job(&["--every", "1h", "--to", "s", "work"]);
    fs::remove_dir_all(env.project.join("sub")).unwrap();
    env.model.enqueue_replies([Reply::error(401, json!({ "message": "bad key" }))]);
    let list_problems = || {
        let output = env.run_command(&["doctor", "--json"]);
        let findings: Vec<serde_json::Value> = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(output.code, 1);
        assert!(findings.iter().all(|finding| (finding["level"] == "ok") == finding["fix"].is_null()));
        findings
            .iter()
            .filter(|finding| finding["level"] == "problem")
            .map(|finding| finding["check"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(list_problems(), ["directories", "model"]);
    fs::write(env.home.join("settings.json"), r#"{"modle": 1}"#).unwrap();
    assert_eq!(list_problems()[0], "configuration");
}

#[cfg(target_os = "linux")]
mod systemd {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::{UnixDatagram, UnixListener};

    use super::*;

    #[test]
    fn after_installation_clients_start_the_daemon_only_through_the_service_manager() {
        let mut env = create_env_with_session();
        let script = "#!/bin/sh\necho \"$*\" >> calls\n[ -e broken ] && { echo no bus >&2; exit 1; }\n\
                      case $2 in *start) agent daemon </dev/null >/dev/null 2>&1 & esac\n";
        env.write_file("bin/script", script);
        assert!(env.build_program_command("cp").args(["bin/script", "bin/systemctl"]).status().unwrap().success());
        fs::set_permissions(env.project.join("bin/systemctl"), PermissionsExt::from_mode(0o755)).unwrap();
        env.variables.insert("PATH".into(), format!("{}/bin:{}", env.project.display(), env.variables["PATH"]));

        assert!(env.run_ok(&["service", "install"]).to_lowercase().contains("lingering"));
        let unit = env.read_file("../user/.config/systemd/user/agentd.service");
        let program = std::path::Path::new(AGENT).canonicalize().unwrap();
        assert!(unit.contains(&format!("ExecStart=\"{}\" daemon", program.display())));
        assert!(unit.contains("AGENTD_HOME="));
        wait_until("the managed daemon", || (env.run_command(&["status"]).code == 0).then_some(()));
        env.run_ok(&["shutdown"]);
        env.write_file("calls", "");
        env.run_ok(&["list"]);
        assert!(env.read_file("calls").contains("start agentd.socket agentd.service"));

        env.run_ok(&["shutdown"]);
        env.write_file("broken", "");
        assert!(env.run_expecting_failure(&["list"]).contains("no bus"));
        assert!(env.read_daemon_pid().is_none());
        assert_eq!(env.run_json(&["service", "uninstall"])["installed"], false);
        env.run_ok(&["list"]);
    }

    #[test]
    fn the_daemon_inherits_its_socket_from_the_service_manager_and_sends_it_notifications() {
        let env = TestEnvironment::new(AGENT);
        let socket_path = env.home.join("agentd.sock");
        let notify_path = env.home.join("reports");
        let listener = UnixListener::bind(&socket_path).unwrap();
        let notify_socket = UnixDatagram::bind(&notify_path).unwrap();
        notify_socket.set_read_timeout(Some(agentd_testkit::WAIT_TIMEOUT)).unwrap();
        assert!(env.run_expecting_failure(&["status"]).contains("not running"));
        let mut command = env.build_program_command("sh");
        command.args(["-c", "export LISTEN_PID=$$ WATCHDOG_PID=$$; exec agent daemon 3<&0 </dev/null"]);
        command.env("LISTEN_FDS", "1").env("WATCHDOG_USEC", "60000000").env("NOTIFY_SOCKET", &notify_path);
        let mut daemon = command.stdin(std::os::fd::OwnedFd::from(listener)).spawn().unwrap();
        let wait_for_notification = |expected: &str| {
            let mut buffer = [0; 64];
            loop {
                let byte_count = notify_socket.recv(&mut buffer).unwrap();
                if buffer[..byte_count].starts_with(expected.as_bytes()) {
                    break;
                }
            }
        };
        wait_for_notification("READY=1");
        wait_for_notification("WATCHDOG=1");
        assert_eq!(env.run_json(&["status"])["pid"], daemon.id());
        env.run_ok(&["shutdown"]);
        wait_for_notification("STOPPING=1");
        assert!(daemon.wait().unwrap().success());
        assert!(socket_path.exists());
    }
}
