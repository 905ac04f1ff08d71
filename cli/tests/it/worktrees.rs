//! Sessions, runs and child agents in git worktrees, and `agent apply` and `discard`.

mod cleanup;
mod isolation;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use agentd_testkit::{Output, Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::{AGENT, call_tool, get_entry_text};

const NUMBERS: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";

/// Runs `script` as the user in `directory`, asserts that it succeeds, and returns its output.
#[track_caller]
fn run_script(env: &TestEnvironment, directory: &Path, script: &str) -> String {
    let mut command = env.build_program_command("sh");
    let output = Output::from(command.current_dir(directory).args(["-ec", script]).output().unwrap());
    assert_eq!(output.code, 0, "{script}: {output:?}");
    output.stdout.trim_end().into()
}

#[track_caller]
fn run_in_project(env: &TestEnvironment, script: &str) -> String {
    run_script(env, &env.project, script)
}

/// Creates an environment whose project is a git repository with one commit.
fn create_repository_env() -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("../user/.gitconfig", "[user]\nname = t\nemail = t@example.invalid\n[init]\ndefaultBranch = main\n");
    env.write_file("numbers", NUMBERS);
    env.write_file("old", "old\n");
    env.write_file(".gitignore", ".env\n*.log\nbuild/\n");
    run_in_project(&env, "git init -q && git add -A && git commit -qm first");
    env
}

/// Creates the session `name` in a new worktree, and returns the worktree's path.
#[track_caller]
fn create_worktree_session(env: &TestEnvironment, name: &str) -> PathBuf {
    env.run_json(&["new", "--name", name, "--worktree"])["worktree"].as_str().unwrap().into()
}

/// Makes the model of session `s` run `command`, and returns the output.
fn run_bash(env: &TestEnvironment, command: &str) -> String {
    get_entry_text(&call_tool(env, "bash", json!({ "command": command }))).into()
}

/// Makes the model run `command` in every turn.
fn set_default_command(env: &TestEnvironment, command: &'static str) {
    env.model.set_default_reply(move |request| {
        if request.last_message().starts_with("tool:") {
            Reply::text("done")
        } else {
            Reply::tool_call("bash", json!({ "command": command }))
        }
    });
}

fn list_worktrees(env: &TestEnvironment) -> Vec<Value> {
    env.run_json(&["worktrees"]).as_array().unwrap().clone()
}

#[track_caller]
fn wait_for_removal(path: &Path) {
    let private_directory = path.with_file_name(".private").join(path.file_name().unwrap());
    wait_until("the checkout's removal", || (!path.exists() && !private_directory.exists()).then_some(()));
}

#[test]
fn a_session_starts_from_head_on_its_own_branch_in_the_same_subdirectory() {
    let env = create_repository_env();
    env.write_file("old", "uncommitted\n");
    env.write_file("sub/untracked", "");
    let mut command = env.build_command(&["new", "--name", "s", "--worktree"]);
    let output = Output::from(command.current_dir(env.project.join("sub")).output().unwrap());
    assert!(output.stderr.contains("`agent apply s` merges"), "{output:?}");
    let root = env.home.join("worktrees/s");
    assert_eq!(env.get_session("s")["cwd"], json!(root.join("sub")));
    assert_eq!(run_bash(&env, "git branch --show-current; git status --short; cat ../old").trim(), "agentd/s\nold");
    assert!(env.model.wait_for_request(0).as_text().contains("your own git worktree"));
}

#[test]
fn a_worktree_needs_a_repository_with_a_commit() {
    let env = TestEnvironment::with_model(AGENT);
    assert!(env.run_expecting_failure(&["new", "--worktree"]).contains("not in a git repository"));
    run_in_project(&env, "git init -q");
    assert!(env.run_expecting_failure(&["schedule", "--every", "1h", "--worktree", "go"]).contains("no commit"));
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));
    assert_eq!(env.run_json(&["schedule", "list"]), json!([]));
}

#[test]
fn a_name_is_made_valid_for_git_and_does_not_reuse_a_branch() {
    let env = create_repository_env();
    run_in_project(&env, "git branch agentd/a-b--lock");
    assert!(create_worktree_session(&env, "a:b..lock").ends_with("a-b--lock-2"));
}

#[test]
fn worktreeinclude_copies_only_the_ignored_files_that_it_names() {
    let env = create_repository_env();
    env.write_file(".worktreeinclude", ".env\nbuild/keep/\nuntracked\nold\n");
    for path in [".env", "other.log", "untracked", "old", "build/keep/a", "build/other"] {
        env.write_file(path, "local\n");
    }
    run_in_project(&env, "chmod 600 .env");
    let root = create_worktree_session(&env, "s");
    assert_eq!(run_script(&env, &root, "grep -rl local . | sort"), "./.env\n./build/keep/a");
    assert_eq!(root.join(".env").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn apply_merges_commits_and_uncommitted_work_into_a_dirty_checkout_and_undo_reverts_it() {
    let env = create_repository_env();
    create_worktree_session(&env, "s");
    run_bash(&env, "sed -i s/1/one/ numbers && git commit -qam edit");
    run_bash(&env, "rm old; mkdir new; printf '\\0\\1' > new/tool; chmod +x new/tool; ln -s numbers link; touch a.log");
    run_in_project(&env, "sed -i s/9/nine/ numbers && chmod 600 numbers && echo mine > staged && git add staged");
    let status_before = run_in_project(&env, "git status --short");
    assert!(env.run_ok(&["diff", "s"]).contains("+one"));

    assert!(env.run_ok(&["apply", "s"]).contains("Applied: 4 files"));
    assert_eq!(env.read_file("numbers"), NUMBERS.replace('1', "one").replace('9', "nine"));
    assert_eq!(run_in_project(&env, "git status --short"), " M numbers\n D old\nA  staged\n?? link\n?? new/");
    assert_eq!(env.project.join("numbers").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    run_in_project(&env, "test -x new/tool; test -L link; test ! -e a.log");
    assert_eq!(list_worktrees(&env)[0]["status"], "applied");

    env.run_ok(&["undo", "s"]);
    assert_eq!(run_in_project(&env, "git status --short"), status_before);
    assert_eq!(list_worktrees(&env)[0]["status"], "unapplied");
}

#[test]
fn a_conflict_changes_nothing_unless_apply_is_forced() {
    let env = create_repository_env();
    create_worktree_session(&env, "s");
    run_bash(&env, "echo agent > old; echo agent > added");
    env.write_file("old", "user\n");
    assert!(env.run_expecting_failure(&["apply", "s"]).contains("conflict in: old"));
    assert_eq!(run_in_project(&env, "git status --short"), " M old");
    env.run_ok(&["apply", "s", "--force"]);
    assert_eq!(env.read_file("old"), "agent\n");
    env.run_ok(&["undo", "s"]);
    assert_eq!(env.read_file("old"), "user\n");
}

#[test]
fn a_second_apply_merges_only_the_later_work() {
    let env = create_repository_env();
    create_worktree_session(&env, "s");
    run_bash(&env, "echo agent > old");
    env.run_ok(&["apply", "s"]);
    assert!(env.run_ok(&["apply", "s"]).contains("Nothing to apply"));
    env.write_file("old", "user\n");
    run_bash(&env, "echo later > added");
    env.run_ok(&["apply", "s"]);
    assert_eq!(run_in_project(&env, "cat old added"), "user\nlater");
}

#[test]
fn apply_handles_changes_of_type_line_endings_and_newly_ignored_files() {
    let env = create_repository_env();
    env.write_file(".gitattributes", "*.bat eol=crlf\n");
    env.write_file("run.bat", "a\r\n");
    env.write_file("directory/file", "x\n");
    run_in_project(&env, "git add -A && git commit -qm second");
    create_worktree_session(&env, "s");
    run_bash(&env, "touch cache");
    list_worktrees(&env);
    run_bash(
        &env,
        "echo cache >> .gitignore; printf 'b\\r\\n' >> run.bat; rm -r old directory; mkdir old; echo y > old/file; \
         echo z > directory; touch forced.log 'a b\nc'; git add -f forced.log",
    );
    env.run_ok(&["apply", "s"]);
    assert_eq!(env.read_file("run.bat"), "a\r\nb\r\n");
    assert_eq!(run_in_project(&env, "cat old/file directory"), "y\nz");
    run_in_project(&env, "test ! -e cache; test -e forced.log; test -e 'a b\nc'");
}

#[test]
fn discarded_work_can_still_be_applied_or_resumed() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "echo one > old && git commit -qam edit; echo two > added; echo three > .env");
    env.run_ok(&["discard", "s"]);
    assert!(!root.exists());
    assert_eq!(env.get_session("s")["status"], "stopped");
    assert_eq!(run_in_project(&env, "git branch; git worktree list | wc -l; git status --short"), "* main\n1");

    run_in_project(&env, "git gc -q --prune=now");
    env.run_ok(&["apply", "s"]);
    assert_eq!(run_in_project(&env, "cat old added"), "one\ntwo");
    let state = run_bash(&env, "git branch --show-current; git log -1 --format=%s; git status --short; cat .env");
    assert_eq!(state.trim(), "agentd/s\nedit\n?? added\nthree");
}

#[test]
fn apply_and_discard_refuse_a_running_session_and_a_target_without_a_worktree() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    env.run_ok(&["new", "--name", "plain"]);
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["send", "s", "go"]);
    env.model.wait_for_request(0);
    for command in ["apply", "discard"] {
        assert!(env.run_expecting_failure(&[command, "s"]).contains("still working"));
        assert!(env.run_expecting_failure(&[command, "plain"]).contains("has no worktree"));
    }
    assert!(root.exists());
}

#[test]
fn each_run_gets_a_worktree_whose_work_outlives_its_session() {
    let env = create_repository_env();
    set_default_command(&env, "git branch --show-current > branch");
    let job_id = env.create_job(&["--every", "1h", "--worktree", "--keep", "1", "go"]);
    let run_ids = [(); 2].map(|()| env.run_job(&job_id)["id"].as_str().unwrap().to_owned());
    wait_for_removal(&env.home.join(format!("worktrees/job-{}", run_ids[0])));
    assert_eq!(run_in_project(&env, "git status --short"), "");
    assert!(env.run_ok(&["diff", &run_ids[0]]).contains("+agentd/job-"));

    env.run_ok(&["apply", &run_ids[0]]);
    assert_eq!(env.read_file("branch"), format!("agentd/job-{}\n", run_ids[0]));
    env.run_ok(&["undo", &run_ids[0]]);
    env.run_ok(&["apply", &job_id]);
    assert_eq!(env.read_file("branch"), format!("agentd/job-{}\n", run_ids[1]));
}

#[test]
fn print_mode_leaves_its_changes_in_the_worktree() {
    let env = create_repository_env();
    set_default_command(&env, "echo agent > old");
    assert_eq!(env.run_ok(&["-p", "go", "--worktree", "--name", "s"]), "done\n");
    assert_eq!(env.read_file("old"), "old\n");
    env.run_ok(&["apply", "s"]);
    assert_eq!(env.read_file("old"), "agent\n");
    wait_for_removal(&env.home.join("worktrees/s"));
}

/// Makes session `s` start the child `kid` in a worktree, where it creates `added`. Returns the child's report.
fn run_worktree_child(env: &TestEnvironment) -> String {
    env.model.enqueue_replies([
        Reply::tool_call(
            "agent",
            json!({ "action": "start", "name": "kid", "text": "go", "wait": true, "worktree": true }),
        ),
        Reply::tool_call("write", json!({ "path": "added", "content": "kid\n" })),
        Reply::text("written"),
        Reply::text("done"),
    ]);
    env.send_and_wait("s", "go");
    get_entry_text(&env.read_entries("s", "toolResult").pop().unwrap()).into()
}

#[test]
fn a_parent_takes_the_changes_of_a_child_in_a_worktree() {
    let env = create_repository_env();
    env.run_ok(&["new", "--name", "s"]);
    let report = run_worktree_child(&env);
    assert!(!env.project.join("added").exists());
    run_bash(&env, report.split('`').nth(1).unwrap());
    assert_eq!(env.read_file("added"), "kid\n");
}

#[test]
fn a_nested_worktree_starts_from_its_parents_and_is_applied_to_it() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "echo parent > old && git commit -qam edit");
    run_worktree_child(&env);
    assert_eq!(fs::read_to_string(env.home.join("worktrees/kid/old")).unwrap(), "parent\n");
    env.run_ok(&["apply", "kid"]);
    assert!(root.join("added").exists());
    assert!(!env.project.join("added").exists());
}

#[test]
fn a_second_writing_session_in_a_checkout_gets_a_warning() {
    let env = create_repository_env();
    let get_warnings = |options: &[&str]| env.run_command(&[&["new"], options].concat()).stderr;
    env.run_ok(&["new", "--name", "s"]);
    assert_eq!(get_warnings(&[]), "");
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["send", "s", "go"]);
    env.model.wait_for_request(0);
    let warnings = get_warnings(&[]);
    assert!(warnings.contains("the session s is already running"), "{warnings}");
    assert!(warnings.contains("--worktree"), "{warnings}");
    for options in [&["--worktree"][..], &["--permissions", "read-only"], &["--tools", "read"]] {
        assert!(!get_warnings(options).contains("already running"), "{options:?}");
    }
}

#[test]
fn the_dashboard_shows_applies_and_discards_changes() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "echo reviewed > old");
    let mut terminal = env.spawn_terminal(&["attach"]);
    terminal.wait_for_text("d diff  a apply  x discard");
    for (keys, expected_text) in [
        ("d", "+reviewed"),
        ("q", "Sessions 1"),
        ("d", "s: 1 file, +1 −1"),
        ("a", "Press a again"),
        ("a", "Applied 1 file"),
        ("x", "Press x again"),
        ("x", "Discarded"),
    ] {
        terminal.send_keys(keys);
        terminal.wait_for_screen_text(expected_text);
    }
    assert_eq!(env.read_file("old"), "reviewed\n");
    assert!(!root.exists());
}
