//! Checkpoints, `diff`, `undo` and `redo`, through the daemon.

use agentd_testkit::{FaultInjector, Reply, TestEnvironment, check_prerequisite, wait_until};
use serde_json::{Value, json};

use crate::{call_tool, create_env_with_session, get_entry_text};

const DIRTY_REPOSITORY: &str = "git init -q; printf '1\\n2\\n3\\n' > a; git add a
    git -c user.name=test -c user.email=test@example.com commit -qm one; echo work >> a; echo draft > b";

fn run_shell(env: &TestEnvironment, script: &str) -> String {
    let output = env.build_program_command("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn build_bash_call(command: &str) -> Reply {
    Reply::tool_call("bash", json!({ "command": command }))
}

fn run_bash_turn(env: &TestEnvironment, command: &str) -> Value {
    call_tool(env, "bash", json!({ "command": command }))
}

fn list_changed_paths(env: &TestEnvironment, arguments: &[&str]) -> Vec<String> {
    let files = env.run_json(&[&["diff"], arguments].concat());
    files.as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().into()).collect()
}

fn create_env_over_limit() -> TestEnvironment {
    let env = create_env_with_session();
    env.write_settings(json!({}), json!({ "checkpoints": { "maxBytes": 10_000 } }));
    run_shell(&env, "for n in $(seq 10); do head -c 2000 /dev/zero > file$n; done");
    env
}

#[test]
fn a_job_that_destroys_uncommitted_work_is_reported_and_undone() {
    let env = create_env_with_session();
    run_shell(&env, DIRTY_REPOSITORY);
    env.model.enqueue_replies([build_bash_call("git reset --hard && git clean -fd"), Reply::text("Clean.")]);
    let run = env.run_job(&env.create_job(&["--every", "1h", "--fresh", "tidy up"]));
    let run_id = run["id"].as_str().unwrap();
    assert_eq!(run["changes"], json!({ "files": 2, "additions": 0, "deletions": 2 }));
    assert!(env.run_ok(&["schedule", "runs"]).contains("2 files, +0 −2"));
    assert_eq!(env.wait_for_inbox_item("Clean.")["changes"], run["changes"]);
    assert_eq!(
        env.run_json(&["diff", run_id])[1],
        json!({ "path": "b", "status": "deleted", "additions": 0, "deletions": 1, "binary": false })
    );

    env.run_ok(&["rm", run["session"].as_str().unwrap()]);
    env.run_ok(&["undo", run_id]);
    assert_eq!(run_shell(&env, "cat a b"), "1\n2\n3\nwork\ndraft\n");
    assert!(env.run_expecting_failure(&["undo", run_id]).contains("already undone"));
    env.run_ok(&["redo", run_id]);
    assert_eq!(run_shell(&env, "git status -s"), "");
}

#[test]
fn a_scheduled_shell_command_is_covered_and_reaches_the_inbox() {
    let env = create_env_with_session();
    env.write_file("notes", "precious\n");
    let run = env.run_job(&env.create_job(&["--every", "1h", "!rm notes"]));
    assert_eq!(env.wait_for_inbox_item("changed files")["changes"]["files"], 1);
    env.run_ok(&["undo", run["id"].as_str().unwrap()]);
    assert_eq!(env.read_file("notes"), "precious\n");
}

#[test]
fn a_child_agents_changes_count_toward_the_run_and_are_named_for_the_parent() {
    let env = create_env_with_session();
    let start_call =
        Reply::tool_call("agent", json!({ "action": "start", "name": "kid", "text": "Go.", "wait": true }));
    env.model.enqueue_replies([
        start_call,
        build_bash_call("echo a > a"),
        Reply::text("ok"),
        Reply::text("Delegated."),
    ]);
    let run = env.run_job(&env.create_job(&["--every", "1h", "--to", "s", "work"]));
    assert_eq!(run["changes"]["files"], 1);
    assert_eq!(env.wait_for_inbox_item("Delegated.")["changes"], run["changes"]);
    assert!(env.run_expecting_failure(&["undo", "s"]).contains("on: kid"));
    env.run_ok(&["undo", run["id"].as_str().unwrap()]);
    assert!(!env.project.join("a").exists());
}

#[test]
fn a_turn_that_only_reads_creates_no_store() {
    let env = create_env_with_session();
    env.write_file("a", "text");
    call_tool(&env, "read", json!({ "path": "a" }));
    assert_eq!(env.run_json(&["diff", "s"]), json!([]));
    assert!(!env.home.join("checkpoints").exists());
}

#[test]
fn checkpoints_can_be_turned_off() {
    let env = create_env_with_session();
    env.write_settings(json!({}), json!({ "checkpoints": { "enabled": false } }));
    run_bash_turn(&env, "echo a > a");
    assert!(!env.home.join("checkpoints").exists());
}

#[test]
fn turns_are_numbered_and_undone_latest_first_and_the_model_is_told() {
    let env = create_env_with_session();
    call_tool(&env, "write", json!({ "path": "src/first", "content": "1\n" }));
    run_bash_turn(&env, "echo 2 > second");
    assert_eq!(get_entry_text(&env.read_entries("s", "notice").pop().unwrap()), "1 file, +1 −0 (turn 2)");
    assert_eq!(list_changed_paths(&env, &["s"]), ["second", "src/first"]);
    assert_eq!(list_changed_paths(&env, &["s", "--turn", "1"]), ["src/first"]);
    assert!(env.run_expecting_failure(&["diff", "s", "--turn", "3"]).contains("1 to 2"));

    env.run_ok(&["undo", "s"]);
    assert_eq!(run_shell(&env, "ls"), "src\n");
    env.send_and_wait("s", "/undo");
    assert_eq!(run_shell(&env, "ls"), "");
    env.model.enqueue_replies([Reply::text("ok")]);
    env.send_and_wait("s", "next");
    let request = env.model.requests().pop().unwrap();
    assert_eq!(request.as_text().matches("The user undid").count(), 2);
    assert!(request.as_text().contains("src/first: deleted"));
}

#[test]
fn an_edit_between_two_calls_is_not_the_turns() {
    let env = create_env_with_session();
    let project = env.project.clone();
    env.model.enqueue_replies([build_bash_call("echo 1 > first")]);
    let mut replies = vec![Reply::text("done"), build_bash_call("echo 2 > second")];
    env.model.set_default_reply(move |_| {
        std::fs::write(project.join("mine"), replies.len().to_string()).unwrap();
        replies.pop().unwrap()
    });
    env.send_and_wait("s", "go");
    assert_eq!(list_changed_paths(&env, &["s"]), ["first", "second"]);
}

#[test]
fn a_conflict_names_the_file_and_force_overrides_it() {
    let env = create_env_with_session();
    env.write_file("a", "original\n");
    run_bash_turn(&env, "echo agent > a; echo agent > b");
    env.write_file("a", "user\n");
    assert!(env.run_expecting_failure(&["undo", "s"]).contains("conflict in: a."));
    assert_eq!(run_shell(&env, "cat a b"), "user\nagent\n");
    env.run_ok(&["undo", "s", "--force"]);
    assert_eq!(run_shell(&env, "cat *"), "original\n");
}

#[test]
fn the_piped_diff_is_a_patch_that_git_applies() {
    let env = create_env_with_session();
    run_shell(&env, DIRTY_REPOSITORY);
    run_bash_turn(&env, r"printf '\033[2Jx\r\n' >> a; printf '\0\1' > binary; rm b");
    let expected = run_shell(&env, "cat a binary; ls");
    let patch = env.run_ok(&["diff", "s"]);
    env.run_ok(&["undo", "s"]);
    env.write_file("../patch", patch);
    assert_eq!(run_shell(&env, "git apply ../patch; cat a binary; ls"), expected);
}

#[test]
fn an_interrupted_call_is_recorded() {
    let env = create_env_with_session();
    env.model.enqueue_replies([build_bash_call("echo a > a; sleep 600")]);
    env.run_ok(&["send", "s", "go"]);
    wait_until("the write", || env.project.join("a").exists().then_some(()));
    assert!(env.run_expecting_failure(&["undo", "s"]).contains("still working"));
    env.run_ok(&["interrupt", "s"]);
    env.run_ok(&["wait", "s"]);
    assert_eq!(list_changed_paths(&env, &["s"]), ["a"]);
}

#[test]
fn a_model_can_neither_undo_nor_touch_the_store() {
    if !check_prerequisite("a kernel sandbox", agentd_testkit::can_confine()) {
        return;
    }
    let env = create_env_with_session();
    run_bash_turn(&env, "echo a > a");
    let command = format!("{} undo s; rm -r {}", crate::AGENT, env.home.join("checkpoints").display());
    assert!(get_entry_text(&run_bash_turn(&env, &command)).contains("only a person"));
    assert_eq!(list_changed_paths(&env, &["s"]), ["a"]);
}

#[test]
fn without_a_checkpoint_an_attended_turn_is_warned_once() {
    let env = create_env_over_limit();
    run_bash_turn(&env, "echo a > a");
    run_bash_turn(&env, "echo b > b");
    assert_eq!(run_shell(&env, "cat a b"), "a\nb\n");
    let notices = env.read_entries("s", "notice");
    assert_eq!(notices.len(), 1);
    assert!(get_entry_text(&notices[0]).contains("checkpoints.maxBytes"));
}

#[test]
fn without_a_checkpoint_an_unattended_turn_needs_one_approval() {
    let env = create_env_over_limit();
    env.model.enqueue_replies([build_bash_call("echo a > a"), build_bash_call("echo b > b"), Reply::text("done")]);
    let job = env.create_job(&["--at", "+1ms", "--to", "s", "work"]);
    let item = wait_until("the request", || {
        env.run_json(&["inbox"]).as_array().unwrap().iter().find(|item| item["kind"] == "approval").cloned()
    });
    assert!(item["reason"].as_str().unwrap().contains("No checkpoint"), "{item}");
    assert!(!env.project.join("a").exists());
    env.run_ok(&["approve", item["id"].as_str().unwrap()]);
    env.wait_for_run_status(&job, "completed");
    assert_eq!(run_shell(&env, "cat a b"), "a\nb\n");
}

#[test]
fn without_a_checkpoint_an_unattended_shell_command_does_not_run() {
    let env = create_env_over_limit();
    let run = env.run_job(&env.create_job(&["--every", "1h", "!rm file1"]));
    assert_eq!(run["status"], "failed");
    assert!(env.project.join("file1").exists());
}

#[cfg(target_os = "linux")]
mod kills {
    use super::*;

    const SETUP: &str =
        "rm -rf ./*; mkdir kept retyped; for file in a kept/b retyped/c gone; do echo old > $file; done";
    const CHANGE: &str =
        "echo new > a; echo new > kept/b; rm -r gone retyped; echo new > retyped; mkdir made; ln -s a made/link";

    fn read_state(env: &TestEnvironment) -> String {
        run_shell(env, "find . | sort; find . -type f | sort | xargs cat")
    }

    #[test]
    fn a_kill_at_any_sync_of_a_turn_leaves_its_changes_undoable() {
        let env = create_env_with_session();
        let mut injector = FaultInjector::new(&env);
        for sync_count in 1.. {
            run_shell(&env, SETUP);
            let expected = read_state(&env);
            injector.restart_daemon();
            injector.kill_at_sync(sync_count);
            let has_completed = env.run_command(&["send", "s", &format!("!{CHANGE}"), "--wait"]).code == 0;
            injector.restart_daemon();
            env.run_ok(&["wait", "s"]);
            if read_state(&env) != expected {
                env.run_ok(&["undo", "s"]);
            }
            assert_eq!(read_state(&env), expected, "killed at sync {sync_count}");
            if has_completed
                && env.read_entries("s", "turnEnd").pop().unwrap()["outcome"] == "completed"
                && sync_count > 8
            {
                break;
            }
        }
    }

    #[test]
    fn a_kill_at_any_sync_of_an_undo_leaves_all_of_it_or_none() {
        let env = create_env_with_session();
        let mut injector = FaultInjector::new(&env);
        run_shell(&env, SETUP);
        let undone_state = read_state(&env);
        env.send_and_wait("s", &format!("!{CHANGE}"));
        let changed_state = read_state(&env);
        for sync_count in 1.. {
            injector.restart_daemon();
            injector.kill_at_sync(sync_count);
            let has_completed = env.run_command(&["undo", "s"]).code == 0;
            injector.restart_daemon();
            if list_changed_paths(&env, &["s"]).is_empty() {
                assert_eq!(read_state(&env), undone_state, "killed at sync {sync_count}");
                env.run_ok(&["redo", "s"]);
            }
            assert_eq!(read_state(&env), changed_state, "killed at sync {sync_count}");
            if has_completed {
                assert!(sync_count > 8, "the undo had only {sync_count} syncs");
                break;
            }
        }
    }
}
