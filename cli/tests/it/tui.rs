//! The terminal client, as the real binary on a pseudo-terminal.

use agentd_testkit::{Latch, Reply, Terminal, TestEnvironment, wait_until};
use serde_json::json;

use crate::AGENT;

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const ESC: &str = "\x1b";

/// Starts the client in a new session named `s`, and waits for its footer.
fn start_client(env: &TestEnvironment) -> Terminal {
    let terminal = env.spawn_terminal(&["--name", "s"]);
    terminal.wait_for_text("mock/m");
    terminal
}

#[test]
fn a_reply_streams_and_escape_interrupts_it() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging()]);
    let mut terminal = start_client(&env);
    terminal.send_line("go");
    terminal.wait_for_text("Working");
    terminal.send_keys(ESC);
    terminal.wait_for_text("> go\n\nWorking\n\n· interrupted");
    assert_eq!(env.read_entries("s", "turnEnd")[0]["outcome"], "interrupted");
}

#[test]
fn several_lines_typed_or_pasted_are_one_prompt() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::text("First."), Reply::text("Second.")]);
    let mut terminal = start_client(&env);
    terminal.send_line("one\ntwo\x1b[13;2uthree");
    assert_eq!(env.model.wait_for_request(0).last_message(), "user: one\ntwo\nthree");
    terminal.wait_for_text("First.");
    let pasted_text = "\ta pasted line\r".repeat(500);
    terminal.send_line(&format!("\x1b[200~{pasted_text}\x1b[201~end"));
    assert_eq!(env.model.wait_for_request(1).last_message(), format!("user: {}end", pasted_text.replace('\r', "\n")));
}

#[test]
fn a_long_burst_of_keys_is_received_completely() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = start_client(&env);
    let burst = "x".repeat(1100);
    terminal.send_line(&burst);
    assert_eq!(env.model.wait_for_request(0).last_message(), format!("user: {burst}"));
}

#[test]
fn enter_steers_and_alt_enter_waits_for_the_turn_to_end() {
    let env = TestEnvironment::with_model(AGENT);
    let latch = Latch::default();
    env.model.enqueue_replies([
        Reply::text("Busy now.").pause_after_events(1, &latch),
        Reply::text("Steered."),
        Reply::text("Last."),
    ]);
    let mut terminal = start_client(&env);
    terminal.send_line("go");
    terminal.wait_for_text("Busy");
    terminal.send_keys("later\x1b\rsooner\r");
    terminal.wait_for_text("follow-up: later\n  waiting: sooner");
    latch.open();
    terminal.wait_for_text("Busy now.\n\n> sooner\n\nSteered.\n\n> later\n\nLast.");
}

#[test]
fn naming_and_detaching_in_one_burst_prints_the_new_name() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = start_client(&env);
    terminal.send_keys(&format!("/name review\r{CTRL_D}"));
    terminal.wait_for_text("agent attach review");
    assert_eq!(terminal.wait_for_exit_code(), 0);
    assert_eq!(env.get_session("review")["status"], "idle");
}

#[test]
fn keys_typed_before_the_first_paint_are_kept() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = env.spawn_terminal(&[]);
    terminal.send_keys(&format!("/name early\r{CTRL_D}"));
    terminal.wait_for_text("agent attach early");
    assert_eq!(terminal.wait_for_exit_code(), 0);
}

#[test]
fn quit_detaches_and_the_turn_continues() {
    let env = TestEnvironment::with_model(AGENT);
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("Begun and finished.").pause_after_events(1, &latch)]);
    let mut terminal = start_client(&env);
    terminal.send_line("go");
    terminal.wait_for_text("Begun");
    terminal.send_line("/quit");
    terminal.wait_for_text("agent attach s");
    assert_eq!(terminal.wait_for_exit_code(), 0);
    let terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("Begun");
    latch.open();
    terminal.wait_for_text("> go\n\nBegun and finished.");
}

#[test]
fn new_starts_an_empty_conversation() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::text("Noted."), Reply::text("Fresh.")]);
    let mut terminal = start_client(&env);
    terminal.send_line("old");
    terminal.wait_for_text("Noted.");
    terminal.send_line("/new");
    terminal.wait_for_text("· new conversation");
    terminal.send_line("fresh");
    assert_eq!(env.model.wait_for_request(1).messages(), ["user: fresh"]);
}

#[test]
fn an_unknown_command_returns_to_the_draft_and_help_adds_the_keys() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = start_client(&env);
    terminal.send_line("/nonsense");
    terminal.wait_for_text("error:");
    terminal.wait_for_text("> /nonsense");
    terminal.send_line(&format!("{CTRL_C}/hel\t"));
    terminal.wait_for_text("Ctrl+D or /quit detaches");
    assert!(env.model.requests().is_empty());
}

#[test]
fn with_no_model_the_first_screen_shows_setup_instructions() {
    let env = TestEnvironment::new(AGENT);
    let terminal = env.spawn_terminal(&[]);
    terminal.wait_for_text("OPENAI_API_KEY");
    terminal.wait_for_text("/academy");
}

#[test]
fn two_clients_render_the_same_screen() {
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("a.txt", "inside\n");
    env.model.enqueue_replies([Reply::tool_call("read", json!({ "path": "a.txt" })), Reply::text("It is **short**.")]);
    let mut first_client = start_client(&env);
    let second_client = env.spawn_terminal(&["attach", "s"]);
    first_client.wait_for_text("1 other client");
    first_client.send_line("look");
    for expected in ["> look\n\n• read a.txt · ok", "It is short."] {
        first_client.wait_for_text(expected);
        second_client.wait_for_text(expected);
    }
    // The number of leading blank rows depends on which frames each client drew.
    wait_until("the screens to agree", || {
        (first_client.read_text().trim() == second_client.read_text().trim()).then_some(())
    });
}

#[test]
fn a_long_reply_is_in_the_scrollback_exactly_once() {
    let env = TestEnvironment::with_model(AGENT);
    let latch = Latch::default();
    let lines: Vec<_> = (0..300).map(|number| format!("line {number}.")).collect();
    env.model.enqueue_replies([Reply::text(&lines.join("\n")).pause_after_events(150, &latch)]);
    let mut terminal = start_client(&env);
    terminal.send_line("go");
    terminal.wait_for_text("line 140.");
    latch.open();
    env.run_ok(&["wait", "s"]);
    env.run_ok(&["stop", "s"]);
    terminal.wait_for_text("This session was stopped");
    assert_eq!(terminal.wait_for_exit_code(), 0);
    assert_eq!(terminal.read_text().lines().filter(|row| row.starts_with("line")).collect::<Vec<_>>(), lines);
}

#[test]
fn escape_sequences_are_displayed_and_not_interpreted() {
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("a.txt", "file\x1b[2J\n");
    env.model.enqueue_replies([Reply::tool_call("read", json!({ "path": "a.txt" })), Reply::text("model\x1b[2J\rend")]);
    let terminal = start_client(&env);
    env.send_and_wait("s", "prompt\x1b[2J");
    for expected in ["model␛[2J␍end", "file␛[2J", "prompt␛[2J"] {
        terminal.wait_for_text(expected);
    }
}

#[test]
fn after_a_crash_the_client_reconnects_and_keeps_the_draft() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.enqueue_replies([Reply::hanging(), Reply::text("Back again.")]);
    let mut terminal = start_client(&env);
    terminal.send_keys("go\rhalf a");
    terminal.wait_for_text("Working");
    terminal.wait_for_text("> half a");
    env.kill_daemon();
    terminal.wait_for_text("· interrupted");
    terminal.send_line(" thought");
    terminal.wait_for_text("> half a thought\n\nBack again.");
    let text = terminal.read_text();
    assert_eq!(text.matches("> go").count(), 1, "{text}");
    assert_eq!(text.matches("Working").count(), 1, "{text}");
}

#[test]
fn after_a_shutdown_the_client_waits_for_the_next_daemon_and_starts_none() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = start_client(&env);
    env.run_ok(&["shutdown"]);
    terminal.wait_for_text("The daemon was shut down");
    terminal.send_line("kept");
    terminal.wait_for_text("> kept");
    assert_eq!(env.read_daemon_pid(), None);

    env.run_ok(&["rename", "s", "renamed"]);
    terminal.wait_for_text("renamed · ");
    env.run_ok(&["shutdown"]);
    terminal.wait_for_text("The daemon was shut down");
    terminal.send_keys(&format!("{CTRL_C}{CTRL_D}"));
    assert_eq!(terminal.wait_for_exit_code(), 0);
    assert_eq!(env.read_daemon_pid(), None);
}

#[test]
fn removing_the_session_ends_the_client() {
    let env = TestEnvironment::with_model(AGENT);
    let mut terminal = start_client(&env);
    env.run_ok(&["rm", "s"]);
    terminal.wait_for_text("This session was removed.");
    assert_eq!(terminal.wait_for_exit_code(), 0);
}

#[test]
fn a_commands_output_shows_while_it_runs() {
    let env = crate::create_env_with_session();
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    terminal.send_line("!echo $((6 * 7))nd line; sleep 600");
    terminal.wait_for_screen_text("42nd line");
    env.spawn_terminal(&["attach", "s"]).wait_for_screen_text("42nd line");
    assert_eq!(env.get_session("s")["status"], "running");
}
