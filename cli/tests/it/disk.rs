//! Durability that SIGKILL cannot test: a sync precedes each acknowledgement, and a full disk is reported as an error.

use std::fs;
use std::process::Command;

use agentd_testkit::{Latch, Reply, TestEnvironment, check_prerequisite, wait_until};
use serde_json::json;

use crate::refine::list_entry_contents;
use crate::{AGENT, create_env_with_session, get_entry_text};

#[test]
fn each_write_is_synced_before_it_is_acknowledged_or_acted_on() {
    let can_trace =
        Command::new("strace").args(["-o", "/dev/null", "true"]).status().is_ok_and(|status| status.success());
    if !check_prerequisite("strace with permission to trace", can_trace) {
        return;
    }
    let env = TestEnvironment::with_model(AGENT);
    let syscall_filter = "trace=write,writev,pwrite64,sendto,sendmsg,fsync,fdatasync,execve";
    let trace_path = env.project.join("../trace");
    let mut strace = env.build_program_command("strace");
    let mut strace = strace
        .args(["-f", "-yy", "-s", "4000", "-e", syscall_filter, "-o"])
        .arg(&trace_path)
        .args([AGENT, "daemon"])
        .spawn()
        .unwrap();
    wait_until("the daemon", || (env.run_command(&["status"]).code == 0).then_some(()));
    env.model
        .enqueue_replies([Reply::tool_call("bash", json!({ "command": "echo the-call" })), Reply::text("the-reply")]);
    env.run_ok(&["new", "--name", "the-session"]);
    env.send_and_wait("the-session", "the-prompt");
    env.create_job(&["--at", "+1h", "the-job"]);
    env.run_ok(&["memory", "add", "the-memory"]);
    env.run_ok(&["shutdown"]);
    strace.wait().unwrap();

    let trace = fs::read_to_string(trace_path).unwrap();
    let lines = Vec::from_iter(trace.lines());
    let find_line = |start_index: usize, parts: &[&str]| {
        let offset = lines[start_index..].iter().position(|line| parts.iter().all(|part| line.contains(part)));
        start_index + offset.unwrap_or_else(|| panic!("no {parts:?} after line {start_index}"))
    };
    for (file, written_text, acknowledgement) in [
        ("/store/db>", "the-session", ["<UNIX", "the-session"]),
        (".jsonl>", "the-prompt", ["<UNIX", "the-session"]),
        (".jsonl>", "the-call", ["execve", "the-call"]),
        (".jsonl>", "turnEnd", ["<UNIX", "the-reply"]),
        ("/store/db>", "the-job", ["<UNIX", "the-job"]),
        ("/ledger.jsonl>", "the-memory", ["/memories/.tmp", "the-memory"]),
        ("/memories/.tmp", "the-memory", ["<UNIX", "the-memory"]),
    ] {
        let write_index = find_line(0, &["write", file, written_text]);
        let mut sync_index = find_line(write_index, &["fdatasync(", file]);
        if lines[sync_index].contains("<unfinished") {
            sync_index = find_line(
                sync_index,
                &[&format!("{} ", lines[sync_index].split(' ').next().unwrap()), "fdatasync resumed"],
            );
        }
        assert!(lines[sync_index].ends_with("= 0"), "{written_text} in {file}");
        assert!(sync_index < find_line(write_index, &acknowledgement), "{written_text} in {file}");
    }
}

/// This test re-executes itself in a mount namespace whose temporary directory is a 16 MiB tmpfs.
#[test]
fn a_full_disk_is_an_error_with_no_false_acknowledgement_and_work_resumes_when_space_is_freed() {
    if std::env::var_os("ON_SMALL_DISK").is_none() {
        let mount_directory = tempfile::tempdir().unwrap();
        let test_name = std::thread::current().name().unwrap().to_owned();
        let run_in_namespace = |shell_command: &str| {
            let mut command = Command::new("unshare");
            command.args([
                "-rm",
                "sh",
                "-c",
                &format!("mount -t tmpfs -o size=16m none \"$TMPDIR\" && exec {shell_command}"),
            ]);
            command
                .arg(std::env::current_exe().unwrap())
                .env("TMPDIR", mount_directory.path())
                .env("ON_SMALL_DISK", "1")
                .output()
        };
        let can_mount = run_in_namespace("true").is_ok_and(|output| output.status.success());
        if !check_prerequisite("unshare with a private tmpfs mount", can_mount) {
            return;
        }
        let output = run_in_namespace(&format!("\"$0\" --exact {test_name}")).unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
        return;
    }
    let env = create_env_with_session();
    let latch = Latch::default();
    let long_text = "word ".repeat(2000);
    env.model.enqueue_replies([Reply::text(&long_text).pause_after_events(0, &latch)]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let job = env.create_job(&["--at", "+1h", "--to", "s", "cut off"]);
    env.run_ok(&["schedule", "run", &job]);
    env.model.wait_for_request(0);
    let pid = env.read_daemon_pid();
    let filler_path = env.project.join("filler");
    let mut fill_command = env.build_program_command("sh");
    fill_command.args(["-c", "cat /dev/zero > filler"]).output().unwrap();
    latch.open();

    for arguments in
        [&["send", "s", &long_text][..], &["memory", "add", &long_text], &["schedule", "--at", "+1h", &long_text]]
    {
        assert!(env.run_expecting_failure(arguments).contains("No space left"), "{arguments:.40?}");
    }
    assert!(env.run_expecting_failure(&["export", "s", "-o", "s.md"]).contains("No space"));
    assert!(!env.project.join("s.md").exists());
    let mut accepted_prompts = Vec::new();
    for index in 0..20 {
        let prompt = format!("{index} {}", &long_text[..500]);
        if env.run_command(&["send", "s", &prompt, "--follow-up"]).code == 0 {
            accepted_prompts.push(prompt);
        }
    }
    assert!(accepted_prompts.len() < 20);
    assert_eq!(env.get_session("s")["name"], "s");

    fs::remove_file(filler_path).unwrap();
    assert_eq!(env.run_ok(&["send", "s", "again", "--follow-up", "--wait"]).trim(), "ok");
    assert!(env.wait_for_run_status(&job, "failed")["error"].to_string().contains("No space left"));
    env.run_ok(&["memory", "add", "A fact."]);
    env.create_job(&["--at", "+1h", &long_text]);
    assert_eq!(env.read_daemon_pid(), pid);
    env.kill_daemon();
    let prompts = env.read_entries("s", "user");
    assert_eq!(Vec::from_iter(prompts[1..prompts.len() - 1].iter().map(get_entry_text)), accepted_prompts);
    assert_eq!(list_entry_contents(&env, "memory"), ["A fact."]);
    assert_eq!(env.run_json(&["schedule", "list"]).as_array().unwrap().len(), 2);

    env.run_ok(&["shutdown"]);
    fill_command.output().unwrap();
    env.run_ok(&["rm", "s"]);
}
