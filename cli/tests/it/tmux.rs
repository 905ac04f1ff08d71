//! The terminal client in a real tmux and under a shell. tmux rewraps lines immediately on a resize, and reports the
//! new size to the program later.

use std::process::Command;

use agentd_testkit::{Latch, Reply, TestEnvironment, check_prerequisite, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::AGENT;

/// Window sizes as (columns, rows): a gradual narrowing, as when a border is dragged, and then large changes.
const WINDOW_SIZES: [(u16, u16); 14] = [
    (84, 30),
    (80, 30),
    (76, 30),
    (70, 30),
    (60, 30),
    (120, 30),
    (40, 30),
    (100, 14),
    (70, 24),
    (45, 40),
    (160, 40),
    (50, 40),
    (90, 12),
    (100, 30),
];

/// A private tmux server with one pane of 100 columns and 30 rows.
struct Tmux<'a>(&'a TestEnvironment);

impl<'a> Tmux<'a> {
    /// Runs `command` and waits for `expected_text`. Returns `None` if tmux is not installed.
    fn open(env: &'a TestEnvironment, command: &str, expected_text: &str) -> Option<Self> {
        if !check_prerequisite("tmux", Command::new("tmux").arg("-V").output().is_ok()) {
            return None;
        }
        let tmux = Self(env);
        tmux.run(&["new", "-d", "-x", "100", "-y", "30", command]);
        tmux.wait_for_text(expected_text);
        Some(tmux)
    }

    fn run(&self, arguments: &[&str]) -> String {
        let mut tmux = self.0.build_program_command("tmux");
        let output = tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.home.join("tmux")).args(arguments).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    fn resize(&self, (columns, rows): (u16, u16)) {
        self.run(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
    }

    /// Waits for `text`, and returns the non-empty lines of the scrollback and the screen.
    #[track_caller]
    fn wait_for_text(&self, text: &str) -> String {
        wait_until(text, || {
            let capture = self.run(&["capture-pane", "-pJS-"]);
            let lines = Vec::from_iter(capture.lines().map(str::trim_end).filter(|line| !line.is_empty()));
            let content = lines.join("\n");
            content.contains(text).then_some(content)
        })
    }

    /// Applies each of `WINDOW_SIZES` as soon as the client has drawn the step number, which is before the client
    /// receives the previous size.
    fn resize_at_each_step(&self, mut show_step: impl FnMut(usize)) {
        for (step, size) in WINDOW_SIZES.into_iter().enumerate() {
            show_step(step);
            self.wait_for_text(&format!("step {step} "));
            self.resize(size);
        }
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[test]
fn resizing_while_a_command_prints_leaves_nothing_in_the_scrollback() {
    let env = TestEnvironment::with_model(AGENT);
    // The files that this test writes during the command would add a summary line.
    env.write_settings(json!({}), json!({ "checkpoints": { "enabled": false } }));
    env.write_file("print.sh", r#"until test -e stop; do printf 'step %s %078d\n' "$(cat step)" 0; sleep 0.01; done"#);
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "sh print.sh" })), Reply::text("Done.")]);
    let Some(tmux) = Tmux::open(&env, "agent --name s", "mock/m") else { return };
    env.write_file("step", "none");
    tmux.run(&["send-keys", "go", "Enter"]);
    tmux.resize_at_each_step(|step| env.write_file("step", step.to_string()));
    // Each of these widths rewraps the whole live region.
    for columns in [80, 70, 60, 50] {
        env.write_file("step", format!("at{columns}"));
        tmux.wait_for_text(&format!("step at{columns} {}", "0".repeat(columns as usize - 12)));
        tmux.resize((columns, 30));
    }
    env.write_file("stop", "");
    let screen_text = tmux.wait_for_text("Done.\n>\n");
    assert!(screen_text.starts_with("> go\n• bash"), "{screen_text}");
    assert!(!screen_text.contains("running"), "{screen_text}");
    assert!(!screen_text.contains("step at"), "{screen_text}");
    assert_eq!(screen_text.matches("mock/m").count(), 1, "{screen_text}");
}

#[test]
fn resizing_under_an_open_table_and_a_draft_writes_each_row_once() {
    let env = TestEnvironment::with_model(AGENT);
    let latch = Latch::default();
    let rows = String::from_iter((0..40).map(|row| format!("| row {row}. | {} |\n", "x".repeat(70))));
    let deltas = [format!("| a | b |\n|---|---|\n{rows}"), "\nDone.".into()].map(|text| json!({ "content": text }));
    env.model.enqueue_replies([Reply::chat(deltas, "stop").pause_after_events(1, &latch)]);
    let Some(tmux) = Tmux::open(&env, "agent --name s", "mock/m") else { return };
    tmux.run(&["send-keys", "go", "Enter"]);
    tmux.wait_for_text("row 39.");
    tmux.resize_at_each_step(|step| _ = tmux.run(&["send-keys", "C-u", &format!("step {step} drafted")]));
    tmux.run(&["send-keys", "C-u"]);
    latch.open();
    let screen_text = tmux.wait_for_text("Done.\n>\n");
    assert!(screen_text.starts_with("> go\na "), "{screen_text}");
    assert!(!screen_text.contains("working"), "{screen_text}");
    assert!(!screen_text.contains("drafted"), "{screen_text}");
    assert!((0..40).all(|row| screen_text.matches(&format!("row {row}.")).count() == 1), "{screen_text}");
}

#[test]
fn a_dashboard_restores_the_screen_after_the_window_shrinks() {
    let env = crate::create_env_with_session();
    let Some(tmux) = Tmux::open(&env, "echo before; agent attach; echo after; cat", "Sessions") else { return };
    tmux.resize((100, 12));
    tmux.run(&["send-keys", "q"]);
    assert_eq!(tmux.wait_for_text("after"), "before\nafter");
}

#[test]
fn a_signal_during_a_turn_restores_the_terminal_for_the_shell() {
    let env = crate::create_env_with_session();
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["send", "s", "go"]);
    env.write_file("client.sh", "echo $$ > pid; exec agent attach s");
    let Some(tmux) = Tmux::open(&env, "PS1=ready bash --norc", "ready") else { return };
    for (line, signal, expected_message) in
        [("sh client.sh", Signal::TSTP, "Stopped"), ("fg", Signal::QUIT, "Detached")]
    {
        tmux.run(&["send-keys", line, "Enter"]);
        tmux.wait_for_text("Esc interrupts");
        kill_process(Pid::from_raw(env.read_file("pid").trim().parse().unwrap()).unwrap(), signal).unwrap();
        assert!(!tmux.wait_for_text(expected_message).contains("Esc interrupts"));
        wait_until("the cursor", || {
            (tmux.run(&["display", "-p", "#{cursor_flag}#{wrap_flag}"]) == "11\n").then_some(())
        });
    }
}
