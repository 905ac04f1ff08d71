//! What a session in a worktree shares with its project, and what it cannot change.

use agentd_testkit::{Reply, can_confine, check_prerequisite};
use serde_json::json;

use super::{create_repository_env, create_worktree_session, run_bash, run_in_project, run_script};
use crate::{call_tool, get_entry_text};

#[test]
fn the_projects_settings_policies_notes_and_instructions_apply() {
    let env = create_repository_env();
    env.write_file(
        ".agent/harness.json",
        r#"{"policies": [{"name": "no-risk", "pattern": "risky", "action": "block"}]}"#,
    );
    env.write_file(".agent/settings.json", r#"{"model": "mock/other"}"#);
    env.write_file("AGENTS.md", "Untracked instructions.");
    env.run_ok(&["trust"]);
    env.run_ok(&["note", "add", "A project note."]);
    create_worktree_session(&env, "s");
    assert!(run_bash(&env, "echo risky").contains("no-risk"));
    let request = env.model.wait_for_request(0);
    assert_eq!(request.to_json()["model"], "other");
    assert!(request.as_text().contains("Untracked instructions."));
    assert!(request.as_text().contains("A project note."));
}

#[test]
fn commands_can_commit_but_cannot_change_the_main_checkout() {
    if !check_prerequisite("Landlock", can_confine()) {
        return;
    }
    let env = create_repository_env();
    env.write_settings(json!({}), json!({ "confinement": { "writable": [env.project] } }));
    create_worktree_session(&env, "other");
    create_worktree_session(&env, "s");
    run_in_project(&env, "git gc -q");
    let protected_paths = "old new .git/index .git/HEAD .git/config .git/hooks/pre-commit .git/packed-refs \
                           .git/refs/heads/main .git/refs/new .git/worktrees/other/HEAD ../home/worktrees/other/old";
    let script = format!(
        "cd {}; for path in {protected_paths}; do (: >> $path) 2>/dev/null && echo wrote $path; done; true",
        env.project.display()
    );
    let output = run_bash(&env, &script);
    assert!(!output.contains("wrote"), "{output}");
    let output = run_bash(&env, "echo agent > old && git commit -qam edit");
    assert_eq!(run_in_project(&env, "git log -1 --format=%s agentd/s"), "edit", "{output}");
}

#[test]
fn a_session_cannot_reach_the_main_checkout_through_apply_or_another_session() {
    if !check_prerequisite("Landlock", can_confine()) {
        return;
    }
    let env = create_repository_env();
    env.run_ok(&["new", "--name", "plain"]);
    create_worktree_session(&env, "s");
    assert!(run_bash(&env, "echo agent > old; agent apply s").contains("only a person"));
    env.model.enqueue_replies([
        Reply::tool_call("bash", json!({ "command": "agent send plain go --wait" })),
        Reply::tool_call("bash", json!({ "command": "echo agent > old" })),
        Reply::text("tried"),
        Reply::text("done"),
    ]);
    env.send_and_wait("s", "go");
    assert!(get_entry_text(&env.read_entries("plain", "toolResult")[0]).contains("Permission denied"));
    assert_eq!(env.read_file("old"), "old\n");
}

#[test]
fn a_read_only_session_cannot_create_a_worktree() {
    let env = create_repository_env();
    env.run_ok(&["new", "--name", "s", "--permissions", "read-only"]);
    let result = call_tool(&env, "agent", json!({ "action": "start", "text": "go", "worktree": true }));
    assert!(get_entry_text(&result).contains("cannot create a worktree"), "{result}");
    assert_eq!(run_in_project(&env, "git branch"), "* main");
}

#[test]
fn cd_keeps_the_project_inside_the_worktree_and_leaves_the_worktree_outside() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "mkdir sub");
    env.send_and_wait("s", "/cd sub");
    run_bash(&env, "touch added");
    assert!(root.join("sub/added").exists());
    env.send_and_wait("s", &format!("/cd {}", env.project.display()));
    assert_eq!(env.get_session("s")["worktree"], json!(null));
    env.run_ok(&["apply", "s"]);
    assert!(env.project.join("sub/added").exists());
}

#[test]
fn the_daemon_runs_no_program_that_the_repository_names() {
    let env = create_repository_env();
    env.write_file(".gitattributes", "* filter=probe\n");
    env.write_file(".worktreeinclude", ".env\n");
    env.write_file(".env", "");
    env.write_file("../probe", format!("#!/bin/sh\necho \"$0\" >> {}/../ran\ncat\n", env.project.display()));
    run_in_project(
        &env,
        "git add -A; git commit -qm attributes; probe=$(realpath ../probe); chmod +x $probe; mkdir -p .git/hooks; \
         for hook in post-checkout reference-transaction post-index-change; do cp $probe .git/hooks/$hook; done; \
         for key in core.fsmonitor filter.probe.clean filter.probe.smudge; do git config $key $probe; done",
    );
    let root = create_worktree_session(&env, "s");
    run_script(&env, &root, "echo agent > old; echo gitdir: /nonexistent > .git");
    env.run_ok(&["discard", "s"]);
    env.run_ok(&["apply", "s"]);
    env.send_and_wait("s", "/name");
    assert_eq!(env.read_file("old"), "agent\n");
    assert_eq!(run_in_project(&env, "cat ../ran 2>/dev/null || true"), "");
}
