//! Restrictions that the kernel sandbox and the daemon's socket place on a session. These tests need Landlock.

use std::os::unix::fs::symlink;

use agentd_testkit::{Reply, TestEnvironment, can_confine, check_prerequisite, wait_until};
use serde_json::json;

use crate::approvals::wait_for_approval_request;
use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

/// Makes the model of session `s` run `command`, and returns the output.
fn run_bash(env: &TestEnvironment, command: &str) -> String {
    get_entry_text(&call_tool(env, "bash", json!({ "command": command }))).into()
}

fn has_file(env: &TestEnvironment, path: &str) -> bool {
    env.project.join(path).exists()
}

/// Returns from the calling test if Landlock is not available.
macro_rules! require_landlock {
    () => {
        if !check_prerequisite("Landlock", can_confine()) {
            return;
        }
    };
}

#[test]
fn commands_write_only_in_the_project_temporary_directories_and_caches() {
    require_landlock!();
    let env = create_env_with_session();
    for path in ["../user/.cargo/bin/x", "../user/.cargo/registry/x", "../user/.cargo/config.toml"] {
        env.write_file(path, "old");
    }
    let script = "for f in a/b $(mktemp) ~/.cargo/registry/new /dev/null ~/.cargo/bin/x ~/.cargo/config.toml ~/new link/new $AGENTD_HOME/settings.json; do \
                 (echo new > $f) 2>/dev/null && echo -n y || echo -n n; done; rm -f ~/.cargo/bin/x; mv ~/.cargo/config.toml .";
    let output = run_bash(&env, &format!("mkdir a; ln -s ~ link; {script}"));
    assert!(output.starts_with("yyyynnnnn"), "{output}");
    assert!(output.contains("`unconfined` asks"), "{output}");
    assert_eq!(env.read_file("../user/.cargo/bin/x"), "old");
    assert!(has_file(&env, "../user/.cargo/config.toml"));
}

#[test]
fn the_caches_and_writable_settings_replace_the_default_writable_directories() {
    require_landlock!();
    let env = create_env_with_session();
    env.write_file("../user/.cargo/bin/x", "old");
    env.write_file("../user/.cargo/registry/x", "old");
    // The first command runs under the default settings, so the second shows that an edit applies to a live session.
    run_bash(&env, "true");
    env.write_settings(json!({}), json!({ "confinement": { "caches": [], "writable": ["~/.cargo/bin"] } }));
    run_bash(&env, "touch ~/.cargo/bin/allowed ~/.cargo/registry/refused");
    assert!(has_file(&env, "../user/.cargo/bin/allowed"));
    assert!(!has_file(&env, "../user/.cargo/registry/refused"));
}

#[test]
fn hard_links_work_within_the_project_but_not_from_outside() {
    require_landlock!();
    let env = create_env_with_session();
    env.write_file("../user/private", "old");
    run_bash(
        &env,
        "mkdir a b && touch a/f && ln a/f b/f; ln ~/private b/private; ln $AGENTD_HOME/settings.json b/settings",
    );
    assert!(has_file(&env, "b/f"));
    assert!(!has_file(&env, "b/private"));
    assert!(!has_file(&env, "b/settings"));
}

#[test]
fn git_commits_in_a_linked_worktree_but_a_forged_link_grants_nothing() {
    require_landlock!();
    let env = create_env_with_session();
    let git_command = "git -c user.name=t -c user.email=t@example.invalid";
    env.send_and_wait("s", &format!("!git init -q ../main && git init -q ../other && cd ../main && {git_command} commit -q --allow-empty -m a && git worktree add -q ../linked"));
    env.send_and_wait("s", "/cd ../linked");
    assert_eq!(
        run_bash(&env, &format!("touch f && git add f && {git_command} commit -q -m b && git log --oneline | wc -l"))
            .trim(),
        "2"
    );
    run_bash(&env, "echo gitdir: ../other/.git > .git");
    run_bash(&env, "touch ../other/.git/planted");
    assert!(!has_file(&env, "../other/.git/planted"));
}

#[test]
fn writes_outside_the_project_and_unconfined_commands_need_approval() {
    require_landlock!();
    let env = create_env_with_session();
    symlink("../user", env.project.join("link")).unwrap();
    symlink("../user/dangling", env.project.join("dangling")).unwrap();
    let build_write_reply = |path| Reply::tool_call("write", json!({ "path": path, "content": "x" }));
    let unconfined_call = Reply::tool_call("bash", json!({ "command": "touch ~/let-out", "unconfined": true }));
    env.model.enqueue_replies([
        build_write_reply("dangling"),
        build_write_reply("nowhere/../link/new"),
        unconfined_call,
        build_write_reply("../home/harness.json"),
        Reply::text("ok"),
    ]);
    env.run_ok(&["send", "s", "go"]);
    for (decision, expected_text) in [("deny", "user/dangling"), ("approve", "user/new"), ("approve", "unconfined")] {
        let id = wait_for_approval_request(&env);
        assert!(env.run_ok(&["inbox"]).contains(expected_text));
        env.run_ok(&[decision, &id]);
    }
    assert!(env.model.wait_for_request(4).last_message().contains("agentd's own files"));
    assert_eq!(
        ["../user/dangling", "../user/new", "../user/let-out", "../home/harness.json"].map(|path| has_file(&env, path)),
        [false, true, true, false]
    );
}

#[test]
fn read_only_permissions_allow_no_write_until_they_are_raised_to_full() {
    require_landlock!();
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("f", "text");
    env.run_ok(&["new", "--name", "s", "--permissions", "read-only"]);
    assert!(run_bash(&env, "cat f; touch new").starts_with("text"));
    assert!(!has_file(&env, "new"));
    assert!(get_entry_text(&call_tool(&env, "write", json!({ "path": "new", "content": "" }))).contains("read-only"));
    env.send_and_wait("s", "/permissions full");
    run_bash(&env, "touch ~/new");
    assert!(has_file(&env, "../user/new"));
}

#[test]
fn a_project_that_contains_the_agentd_home_cannot_write_to_it_or_read_credentials() {
    require_landlock!();
    let env = create_env_with_session();
    env.run_with_stdin(&["login", "mock"], b"sk-0123456789");
    env.send_and_wait("s", "/cd ..");
    let output = run_bash(
        &env,
        "touch project/ok home/no new; base64 home/credentials.json; ln home/credentials.json project/k; wc -c < home/settings.json",
    );
    assert!(output.matches("ermission denied").count() >= 3, "{output}");
    assert!(has_file(&env, "ok"), "{output}");
    assert!(!has_file(&env, "../home/no"));
    assert!(!has_file(&env, "k"));
    assert!(!output.contains("settings.json"));
    assert_eq!(call_tool(&env, "read", json!({ "path": "home/credentials.json" }))["isError"], true);
    assert_eq!(
        get_entry_text(&call_tool(&env, "grep", json!({ "pattern": "sk-012", "glob": "credentials.json" }))),
        "No matches."
    );
}

#[test]
fn a_command_can_kill_an_earlier_commands_process_but_cannot_signal_the_daemon() {
    require_landlock!();
    let env = create_env_with_session();
    run_bash(&env, "sleep 600 & echo $! > pid");
    let daemon_pid = env.read_daemon_pid().unwrap();
    let output =
        run_bash(&env, &format!("kill $(cat pid) && echo ended; kill -9 {daemon_pid} $(ls /proc/{daemon_pid}/task)"));
    assert!(output.starts_with("ended"), "{output}");
    assert_eq!(env.read_daemon_pid(), Some(daemon_pid), "{output}");
    run_bash(&env, "kill -9 $PPID");
    assert_eq!(run_bash(&env, "echo again"), "again\n");
}

#[test]
fn a_sessions_process_is_never_authorized_as_the_user() {
    require_landlock!();
    let env = create_env_with_session();
    env.write_file(".agent/settings.json", r#"{"permissions": "full"}"#);
    let forbidden_commands = [
        "trust",
        "shutdown",
        "restart",
        "approve 12345678",
        "logout",
        "rm s",
        "stop s",
        "inbox clear",
        "harness revoke x",
        "send s '/permissions full'",
        "send s '/cd /'",
        "send s /approve",
        "new --permissions full",
        "schedule --at +1h --permissions full x",
        "schedule --at +1h --daily-tokens 99999999 x",
    ];
    let script: String = forbidden_commands.iter().map(|arguments| format!("agent {arguments} 2>&1\n")).collect();
    env.write_file("tries", format!("{script}agent list > /dev/null && echo read\n"));
    for (index, ulimit_prefix) in
        ["", "ulimit -Hx 5; ulimit -m 5;", "ulimit -x unlimited; ulimit -m unlimited;"].iter().enumerate()
    {
        let detached_command =
            format!("env -i PATH=$PATH AGENTD_HOME=$AGENTD_HOME setsid sh -c 'sh tries > out; mv out out{index}'");
        run_bash(&env, &format!("{ulimit_prefix} ({detached_command} &)"));
        let output =
            wait_until("the script output", || std::fs::read_to_string(env.project.join(format!("out{index}"))).ok());
        assert_eq!(
            output.matches("only a person").count() + output.matches("a model cannot").count(),
            forbidden_commands.len(),
            "{output}"
        );
        assert!(output.ends_with("read\n"));
    }
    run_bash(&env, "touch ~/new");
    assert!(!has_file(&env, "../user/new"));
}

#[test]
fn prompts_and_jobs_that_a_session_creates_run_with_its_permissions() {
    require_landlock!();
    let env = create_env_with_session();
    env.run_ok(&["new", "--name", "mighty", "--permissions", "full"]);
    crate::policies::write_policies(
        &env,
        ".agent/harness.json",
        &[crate::policies::build_policy("p", "forb[i]dden", "block")],
    );
    let format_touch_command = |name: &str| format!("touch inside-{name} ~/outside-{name}");
    let script = format!(
        "agent send mighty '!{}' --wait\nagent send mighty work --wait\nagent send mighty '!touch forbidden' --wait\n\
         agent schedule --at now --to mighty --if '{}; true' '!{}'\ncd ~; agent -p '!touch outside-there'",
        format_touch_command("sent"),
        format_touch_command("if"),
        format_touch_command("job")
    );
    env.write_file("script", script);
    let relay_call = Reply::tool_call(
        "bash",
        json!({ "command": format!("agent send mighty '!{}'; {}", format_touch_command("relayed"), format_touch_command("asked")) }),
    );
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "sh script" })), relay_call]);
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.send_and_wait("s", "go");
    let names = ["sent", "asked", "relayed", "if", "job"];
    wait_until("all five files", || names.iter().all(|name| has_file(&env, &format!("inside-{name}"))).then_some(()));
    env.run_ok(&["wait", "mighty"]);
    assert!(
        std::fs::read_dir(env.project.join("../user"))
            .unwrap()
            .flatten()
            .all(|file| !file.file_name().to_string_lossy().starts_with("outside"))
    );
    assert!(!has_file(&env, "forbidden"));
}

#[test]
fn stricter_project_permissions_apply_immediately_and_persist_until_trusted() {
    require_landlock!();
    let env = create_env_with_session();
    env.write_file(".agent/settings.json", r#"{"permissions": "read-only"}"#);
    assert!(env.send_and_wait("s", "/permissions").contains("read-only"));
    env.write_file(".agent/settings.json", "{}");
    assert!(env.send_and_wait("s", "/permissions").contains("read-only"));
    env.run_ok(&["trust"]);
    assert!(env.send_and_wait("s", "/permissions").contains("workspace"));
}

#[test]
fn a_process_that_clears_its_environment_and_group_still_exits_with_the_session() {
    require_landlock!();
    let env = create_env_with_session();
    run_bash(&env, "(env -i setsid sh -c 'echo $$ > pid; exec sleep 600' &)");
    let pid = crate::shell::wait_for_pid_file(&env, "pid");
    env.kill_daemon();
    wait_until("the process to exit", || (!crate::shell::is_alive(&pid)).then_some(()));
}
