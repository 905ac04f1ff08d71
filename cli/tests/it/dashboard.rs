//! The dashboard, the terminal client and `--host`.

use std::os::unix::fs::PermissionsExt;

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::json;

use crate::{AGENT, create_env_with_session};

#[test]
fn the_dashboard_updates_automatically_and_controls_sessions_and_jobs() {
    let env = create_env_with_session();
    env.write_file(
        ".agent/harness.json",
        r#"{"policies": [{"name": "ask", "pattern": "risky", "action": "confirm"}]}"#,
    );
    let mut terminal = env.spawn_terminal(&["attach"]);
    terminal.wait_for_text("› s ");
    env.model.enqueue_replies([
        Reply::tool_call("bash", json!({ "command": "echo risky" })),
        Reply::text("All \x1b[2J done."),
    ]);
    terminal.send_keys("r");
    terminal.send_line("go");
    terminal.wait_for_text("y approve");
    terminal.send_keys("y");
    terminal.wait_for_text("All ␛[2J done.");

    env.run_ok(&["schedule", "--every", "1h", "--to", "s", "/name"]);
    terminal.wait_for_text("Jobs 1");
    for (keys, expected_text) in [
        ("\tg", "completed"),
        ("p", "paused"),
        ("\r", "mock/m"),
        ("\x04", "g run now"),
        ("\t\t", "› s "),
        ("s", "Sessions 0"),
    ] {
        terminal.send_keys(keys);
        terminal.wait_for_text(expected_text);
    }
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit_code(), 0);
}

#[test]
fn the_draft_opens_in_the_editor_and_the_pager_expands_and_searches_the_history() {
    let mut env = create_env_with_session();
    env.variables.insert("EDITOR".into(), "echo /name edited >".into());
    crate::call_tool(&env, "bash", json!({ "command": "seq 5000 5100" }));
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    for (keys, expected_text) in [
        ("", "97 more lines"),
        ("\x07", "> /name edited"),
        ("\r", "named edited"),
        ("\x0f", "q back"),
        ("/5042\r", "5043"),
        ("q", "edited · "),
    ] {
        terminal.send_keys(keys);
        terminal.wait_for_screen_text(expected_text);
    }
    terminal.send_keys("\x0f");
    terminal.wait_for_screen_text("q back");
    env.send_and_wait("edited", "/name later");
    terminal.wait_for_screen_text("G shows what is new");
    env.run_ok(&["shutdown"]);
    terminal.wait_for_screen_text("was shut down");
    assert!(!terminal.read_text().contains("5043"));
    assert_eq!(terminal.read_text().matches("97 more lines").count(), 1);
}

#[test]
fn a_long_paste_is_collapsed_but_sent_in_full_and_turns_while_detached_are_marked() {
    let env = create_env_with_session();
    env.write_file("src/main.rs", "");
    env.model.set_default_reply(|_| Reply::text("Read."));
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    let pasted_text = "line\n".repeat(50);
    let keys = format!("\x1b[200~{pasted_text}\x1b[201~ @s\t\t");
    for (keys, expected_text) in [
        ("", "mock/m"),
        (keys.as_str(), "[paste 1: 50 lines] @src/main.rs"),
        ("\r", "110 context (0%)"),
        ("\x04", "Detached"),
    ] {
        terminal.send_keys(keys);
        terminal.wait_for_text(expected_text);
    }
    assert_eq!(env.model.wait_for_request(0).last_message(), format!("user: {pasted_text} @src/main.rs"));
    wait_until("the client to disconnect", || (env.get_session("s")["clients"] == 0).then_some(()));
    env.send_and_wait("s", "Later.");
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("while you were away");
    terminal.send_keys(&format!("\x1b[200~{pasted_text}\x1b[201~\x7f\r"));
    assert_eq!(env.model.wait_for_request(2).last_message(), format!("user: {}", pasted_text.trim_end()));
}

#[test]
fn with_a_host_commands_use_that_machines_daemon_directory_and_environment() {
    let remote_env = create_env_with_session();
    let mut local_env = TestEnvironment::new(AGENT);
    // A fake `ssh` that prints a login banner, then runs its last argument in `remote_env`.
    let variables: String = remote_env.variables.iter().map(|(name, value)| format!(" {name}='{value}'")).collect();
    let script = format!(
        "#!/bin/sh\nfor line; do :; done\ncase $line in *relay*) echo Welcome;; esac\ncd {} && exec env -i{variables} sh -c \"$line\"\n",
        remote_env.project.display()
    );
    local_env.write_file("bin/ssh", script);
    std::fs::set_permissions(local_env.project.join("bin/ssh"), PermissionsExt::from_mode(0o755)).unwrap();
    local_env
        .variables
        .insert("PATH".into(), format!("{}/bin:{}", local_env.project.display(), local_env.variables["PATH"]));

    let output = wait_until("the script to be runnable", || {
        Some(local_env.run_command(&["--host", "far", "new", "--name", "t"]))
            .filter(|output| !output.stderr.contains("busy"))
    });
    assert_eq!(output.code, 0, "{output:?}");
    assert_eq!(remote_env.get_session("t")["cwd"], json!(remote_env.project), "{output:?}");
    local_env.variables.insert("AGENT_HOST".into(), "far".into());
    assert_eq!(local_env.send_and_wait("t", "!echo $AGENTD_HOME").trim(), remote_env.home.to_str().unwrap());
    assert_eq!(local_env.run_json(&["status"])["pid"], remote_env.run_json(&["status"])["pid"]);
    assert!(!local_env.home.join("agentd.sock").exists());
    for path in [".git/view", ".gitignore", "src/ui/View.rs", "out/view.rs"] {
        remote_env.write_file(path, "out/");
    }
    let mut terminal = local_env.spawn_terminal(&["attach", "t"]);
    terminal.wait_for_screen_text("mock/m");
    terminal.send_keys("@view\t@s\t\t");
    terminal.wait_for_screen_text("> @src/ui/View.rs @src/ui/");
    assert!(local_env.run_ok(&["stop", "t"]).contains("`agent --host far attach t`"));
}

#[test]
fn the_dashboard_restarts_a_crashed_daemon_and_waits_for_one_that_was_shut_down() {
    let env = create_env_with_session();
    let mut terminal = env.spawn_terminal(&["attach"]);
    terminal.wait_for_screen_text("› s ");
    env.kill_daemon();
    terminal.wait_for_screen_text("Lost the daemon");
    terminal.wait_for_screen_text("Sessions 1");
    terminal.send_keys("r/name la");
    terminal.wait_for_screen_text("/name la");
    env.run_ok(&["shutdown"]);
    terminal.wait_for_screen_text("was shut down");
    terminal.send_keys("\r");
    terminal.send_keys("te");
    terminal.wait_for_screen_text("/name late");
    assert!(!env.home.join("agentd.sock").exists());
    env.run_ok(&["new", "--name", "t"]);
    terminal.wait_for_screen_text("Sessions 2");
    terminal.send_keys("\r");
    terminal.wait_for_screen_text("› late ");
}

#[test]
fn ctrl_c_in_the_editor_interrupts_only_the_editor() {
    let mut env = create_env_with_session();
    env.write_file("edit.sh", "trap 'echo /name edited > \"$1\"; exit 0' INT; echo editing; read line");
    env.variables.insert("EDITOR".into(), "sh edit.sh".into());
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    for (keys, expected_text) in
        [("", "mock/m"), ("\x07", "editing"), ("\x03", "> /name edited"), ("\r", "named edited")]
    {
        terminal.send_keys(keys);
        terminal.wait_for_screen_text(expected_text);
    }
}

#[test]
fn a_signal_ends_the_client_in_a_session_that_was_opened_from_the_dashboard() {
    let mut env = create_env_with_session();
    env.variables.insert("EDITOR".into(), "kill $PPID; :".into());
    let mut terminal = env.spawn_terminal(&["attach"]);
    for (expected_text, keys) in [("› s ", "\r"), ("mock/m", "\x07")] {
        terminal.wait_for_screen_text(expected_text);
        terminal.send_keys(keys);
    }
    assert_eq!(terminal.wait_for_exit_code(), 0);
}

#[test]
fn the_dashboard_keeps_its_selection_and_exits_with_the_cause_and_the_draft_if_no_daemon_can_start() {
    let env = create_env_with_session();
    env.run_ok(&["new", "--name", "t"]);
    let mut terminal = env.spawn_terminal(&["attach"]);
    for (expected_text, keys) in [("› t ", "j\r"), ("mock/m", "\x04"), ("› s ", "\r"), ("mock/m", "")] {
        terminal.wait_for_screen_text(expected_text);
        terminal.send_keys(keys);
    }
    env.run_ok(&["stop", "s"]);
    terminal.wait_for_screen_text("s was stopped.");
    terminal.wait_for_screen_text("› t ");
    terminal.send_keys("rhalf typed");
    terminal.wait_for_screen_text("half typed");
    std::fs::write(env.home.join("format"), "99").unwrap();
    env.kill_daemon();
    terminal.wait_for_screen_text("not sent: half typed");
    terminal.wait_for_screen_text("could not start");
    assert_eq!(terminal.wait_for_exit_code(), 1);
}
