//! Tests that send events to the session view and assert on an emulated terminal.

use std::time::{Duration, Instant};

use agentd_client::{Error, Update};
use agentd_proto::v1::attach_event::Kind;
use agentd_proto::v1::{self, entry};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::state::State;
use super::update::{Effect, Event, Request, apply_event};
use super::view;
use crate::terminal::{Painter, Size};

const SIZE: Size = Size { columns: 40, rows: 10 };

struct Screen {
    state: State,
    painter: Painter,
    terminal: vt100::Parser,
    now: Instant,
}

impl Screen {
    fn new(status: &str) -> Self {
        let terminal = vt100::Parser::new(10.try_into().unwrap(), 40.try_into().unwrap(), 10_000);
        let state = State::new(build_snapshot(status), SIZE, Some("/home/u".into()));
        Self { state, painter: Painter::new(true), terminal, now: Instant::now() }
    }

    fn paint(&mut self) -> String {
        let finished = self.state.scrollback.take_finished_rows();
        let output = self.painter.paint(&finished, view::render_live_region(&self.state, self.now), SIZE);
        self.terminal.process(output.as_bytes());
        output
    }

    fn send_event(&mut self, event: Event) -> Option<Effect> {
        let effect = apply_event(&mut self.state, event, self.now);
        let list_files = async |directory: Option<String>| {
            let names: &[&str] = match directory.as_deref() {
                Some("") => &[".git/", "notes.md", "src/"],
                Some("src/") => &["preview.rs", "ui/"],
                Some(_) => &[],
                None => &["notes.md", "src/", "src/preview.rs", "src/ui/", "src/ui/View.rs"],
            };
            names.iter().map(|name| name.to_string()).collect()
        };
        futures_util::FutureExt::now_or_never(
            self.state.files.update_candidates(self.state.editor.get_path_prefix(), list_files),
        )
        .unwrap();
        self.paint();
        effect
    }

    fn send_daemon_event(&mut self, kind: Kind) {
        self.send_event(Event::Daemon(Update::Event(kind)));
    }

    fn send_entry(&mut self, kind: entry::Kind) {
        self.send_daemon_event(Kind::Entries(v1::Entries {
            entries: vec![v1::Entry { kind: Some(kind), ..Default::default() }],
        }));
    }

    fn press_key(&mut self, code: KeyCode) -> Option<Effect> {
        self.send_event(Event::Key(code.into()))
    }

    fn press_control(&mut self, character: char) -> Option<Effect> {
        self.send_event(Event::Key(KeyEvent::new(KeyCode::Char(character), KeyModifiers::CONTROL)))
    }

    fn paste(&mut self, text: &str) {
        self.send_event(Event::Paste(text.into()));
    }

    /// Returns the text of the scrollback and the screen.
    fn read_text(&mut self) -> String {
        let screen = self.terminal.screen_mut();
        let mut rows = Vec::new();
        screen.set_scrollback(usize::MAX);
        for offset in (1..=screen.scrollback()).rev() {
            screen.set_scrollback(offset);
            rows.extend(screen.rows(0, 40).next());
        }
        screen.set_scrollback(0);
        rows.extend(screen.rows(0, 40));
        rows.iter().map(|row| row.trim_end()).collect::<Vec<_>>().join("\n").trim_end().into()
    }
}

fn build_session(name: &str, status: &str) -> v1::Session {
    let (name, status, cwd) = (name.into(), status.into(), "/home/u/src".into());
    v1::Session { name, status, cwd, model: Some("mock/m".into()), ..Default::default() }
}

fn build_snapshot(status: &str) -> v1::Snapshot {
    let commands = ["name", "new", "help"].map(|name| v1::Command { name: name.into(), ..Default::default() });
    v1::Snapshot { session: Some(build_session("s", status)), commands: commands.into(), ..Default::default() }
}

fn build_prompt(id: u64, text: &str) -> v1::Prompt {
    v1::Prompt { id, text: text.into(), origin: "person".into(), ..Default::default() }
}

fn build_reply(text: &str) -> entry::Kind {
    entry::Kind::Reply(v1::Reply { text: text.into(), ..Default::default() })
}

fn build_turn_end(id: u64, outcome: &str) -> entry::Kind {
    entry::Kind::TurnEnd(v1::TurnEnd { prompts: vec![id], outcome: outcome.into(), ..Default::default() })
}

#[test]
fn escape_twice_lists_rewind_points_only_if_both_presses_are_idle_and_consecutive() {
    let interrupt = Some(Effect::Request(Request::Interrupt));
    let mut screen = Screen::new("running");
    assert_eq!(screen.press_key(KeyCode::Esc), interrupt);
    assert_eq!(screen.press_key(KeyCode::Esc), interrupt);
    screen.send_daemon_event(Kind::Session(build_session("s", "idle")));
    assert_eq!(screen.press_key(KeyCode::Esc), interrupt);
    screen.press_key(KeyCode::Left);
    assert_eq!(screen.press_key(KeyCode::Esc), interrupt);
    assert!(screen.read_text().ends_with("Esc again to rewind"));
    assert_eq!(screen.press_key(KeyCode::Esc), Some(Effect::Request(Request::ListRewindPoints)));
}

#[test]
fn a_reply_is_written_once_across_deltas_a_resync_and_its_entry() {
    let mut screen = Screen::new("running");
    screen.send_daemon_event(Kind::Text("one\ntw".into()));
    screen.send_daemon_event(Kind::Snapshot(build_snapshot("running")));
    screen.send_daemon_event(Kind::CaughtUp("one\ntwo\nthr".into()));
    assert_eq!(screen.read_text(), "one\ntwo\nthr\n\n… working (Esc interrupts)\n>\ns · ~/src · mock/m");
    screen.send_daemon_event(Kind::Snapshot(build_snapshot("idle")));
    screen.send_entry(build_reply("one\ntwo\nthree\n\n"));
    screen.send_daemon_event(Kind::CaughtUp(String::new()));
    assert_eq!(screen.read_text(), "one\ntwo\nthree\n\n>\ns · ~/src · mock/m");
}

#[test]
fn a_failed_concurrent_command_does_not_end_the_streaming_reply() {
    let mut screen = Screen::new("running");
    screen.send_daemon_event(Kind::Text("first\nsec".into()));
    screen.send_entry(entry::Kind::Prompt(build_prompt(7, "/name taken")));
    screen.send_entry(build_turn_end(7, "failed"));
    screen.send_entry(build_reply("first\nsecond"));
    assert!(screen.read_text().starts_with("first\n\n> /name taken\n\n! error: the turn failed\n\nsecond\n"));
}

#[test]
fn a_retry_discards_the_reply_and_counts_down_until_idle() {
    let mut screen = Screen::new("running");
    screen.send_daemon_event(Kind::Text("half".into()));
    screen.send_daemon_event(Kind::Retry(v1::Retry { wait_ms: 1500, reason: "overloaded".into() }));
    assert!(screen.read_text().starts_with("half\n\n· the unfinished reply above is void\n"));
    assert!(screen.read_text().contains("retrying in 2 s"));
    assert_eq!(screen.state.get_next_tick(screen.now), Some(screen.now + Duration::from_millis(500)));
    screen.send_entry(build_reply("whole"));
    screen.send_daemon_event(Kind::Session(build_session("s", "idle")));
    assert_eq!(screen.state.get_next_tick(screen.now), None);
    assert_eq!(screen.paint(), "");
}

#[test]
fn twenty_thousand_deltas_on_one_line_all_reach_the_scrollback() {
    let mut screen = Screen::new("running");
    for index in 0..20_000 {
        apply_event(&mut screen.state, Event::Daemon(Update::Event(Kind::Text("word ".into()))), screen.now);
        if index % 100 == 0 {
            assert!(screen.paint().len() < 1000);
        }
    }
    screen.send_entry(build_reply(&"word ".repeat(20_000)));
    assert_eq!(screen.read_text().matches("word").count(), 20_000);
}

#[test]
fn an_edit_is_one_line_and_a_diff_which_needs_no_colour() {
    let call = v1::ToolCall { id: "c".into(), name: "edit".into(), arguments_json: r#"{"path":"a.rs"}"#.into() };
    let details_json = r#"{"diff":"--- a.rs\n+++ a.rs\n@@ -1 +1 @@\n-old\n+new\n"}"#.to_owned();
    for (has_colour, added) in [(true, vt100::Color::Idx(2)), (false, vt100::Color::Default)] {
        let mut screen = Screen { painter: Painter::new(has_colour), ..Screen::new("running") };
        screen.send_daemon_event(Kind::ToolStart(call.clone()));
        assert!(screen.read_text().contains("running edit a.rs"));
        let result = v1::ToolResult { call_id: "c".into(), details_json: details_json.clone(), ..Default::default() };
        screen.send_entry(entry::Kind::ToolResult(result));
        assert!(screen.read_text().starts_with("• edit a.rs · ok\n  @@ -1 +1 @@\n  -old\n  +new\n"));
        assert_eq!(screen.terminal.screen().cell(3, 2).unwrap().fgcolor(), added);
    }
}

#[test]
fn an_overflowing_live_region_fits_the_screen_and_is_fully_erased() {
    let mut screen = Screen::new("running");
    for id in 1..=9 {
        screen.send_entry(entry::Kind::Queued(build_prompt(id, "later")));
    }
    screen.send_daemon_event(Kind::Text(format!("**{}", "open ".repeat(40))));
    screen.paste(&"日本語 draft\n".repeat(20));
    assert_eq!(screen.read_text().lines().count(), 10);
    screen.press_control('c');
    for id in 1..=9 {
        screen.send_entry(build_turn_end(id, "withdrawn"));
    }
    assert!(!screen.read_text().contains("later"));
    assert!(!screen.read_text().contains("draft"));
}

#[test]
fn the_draft_wraps_and_the_cursor_follows_wide_characters() {
    let mut screen = Screen::new("idle");
    screen.paste(&"語".repeat(20));
    assert_eq!(screen.read_text(), format!("> {}\n  語語\ns · ~/src · mock/m", "語".repeat(18)));
    assert_eq!(screen.terminal.screen().cursor_position(), (1, 6));
}

#[test]
fn up_and_down_navigate_prompt_history_and_restore_the_draft() {
    let mut screen = Screen::new("idle");
    screen.send_entry(entry::Kind::Prompt(build_prompt(1, "first")));
    screen.send_entry(entry::Kind::Prompt(build_prompt(2, "two\nrows")));
    screen.paste("draft");
    let (up, down) = (KeyCode::Up, KeyCode::Down);
    let drafts = [up, up, up, up, down, down].map(|key| {
        screen.press_key(key);
        screen.state.editor.get_text()
    });
    assert_eq!(drafts, ["two\nrows", "two\nrows", "first", "first", "two\nrows", "draft"]);
}

#[test]
fn tab_completes_the_common_prefix_of_commands() {
    let mut screen = Screen::new("idle");
    screen.paste("/n");
    screen.press_key(KeyCode::Tab);
    assert_eq!(screen.read_text(), "> /n\n  /name\n  /new");
    screen.press_key(KeyCode::Char('a'));
    screen.press_key(KeyCode::Tab);
    assert_eq!(screen.state.editor.get_text(), "/name ");
    screen.press_control('c');
    screen.paste("/ne");
    assert_eq!((screen.press_key(KeyCode::Enter), screen.state.editor.get_text()), (None, "/new ".into()));
    screen.press_control('c');
    screen.paste("/n");
    screen.press_key(KeyCode::Down);
    screen.press_key(KeyCode::Down);
    assert_eq!(screen.read_text(), "> /n\n  /name\n› /new");
    assert_eq!((screen.press_key(KeyCode::Enter), screen.state.editor.get_text()), (None, "/new ".into()));
}

#[test]
fn control_c_clears_then_interrupts_then_detaches() {
    let mut screen = Screen::new("running");
    screen.paste("draft");
    assert_eq!(screen.press_control('c'), None);
    assert_eq!(screen.press_control('c'), Some(Effect::Request(Request::Interrupt)));
    screen.send_event(Event::Interrupted(None));
    screen.send_daemon_event(Kind::Session(build_session("s", "idle")));
    assert_eq!(screen.press_control('c'), Some(Effect::Exit));
}

#[test]
fn detaching_waits_for_a_send_and_uses_the_name_in_its_response() {
    let mut screen = Screen::new("idle");
    screen.paste("/name x");
    screen.press_key(KeyCode::Enter);
    assert_eq!(screen.press_control('d'), None);
    let response =
        v1::SendResponse { session: Some(build_session("x", "idle")), prompt_id: 3, paused_jobs: Vec::new() };
    assert_eq!(screen.send_event(Event::Accepted(response)), None);
    screen.send_daemon_event(Kind::Session(build_session("s", "idle")));
    screen.now = screen.state.get_next_tick(screen.now).unwrap();
    assert_eq!(screen.send_event(Event::Tick), Some(Effect::Exit));
    assert!(screen.read_text().contains("agent attach x"));
}

#[test]
fn a_rejected_prompt_is_prepended_to_the_draft() {
    let mut screen = Screen::new("idle");
    screen.paste("newer");
    screen.send_event(Event::Rejected { text: "older".into(), error: Error::Lost });
    assert_eq!(screen.state.editor.get_text(), "older\nnewer");
}

#[test]
fn control_r_searches_incrementally_and_escape_restores_the_draft() {
    let mut screen = Screen::new("idle");
    for text in ["run the tests", "read it", "Test again"] {
        screen.send_entry(entry::Kind::Prompt(build_prompt(1, text)));
    }
    screen.paste("draft");
    screen.press_control('r');
    for character in "tes".chars() {
        screen.press_key(KeyCode::Char(character));
    }
    assert!(screen.read_text().contains("> Test again\nsearch: tes"), "{}", screen.read_text());
    screen.press_control('r');
    assert_eq!(screen.state.editor.get_text(), "run the tests");
    assert_eq!((screen.press_key(KeyCode::Esc), screen.state.editor.get_text()), (None, "draft".into()));
}

#[test]
fn the_pager_fetches_only_what_a_search_needs_and_finds_a_phrase_across_rows() {
    let build_entry = |seq: u64| {
        let text =
            if seq == 700 { "some words that fill the first row needle point".into() } else { format!("reply {seq}") };
        v1::Entry { seq, kind: Some(build_reply(&text)), ..Default::default() }
    };
    let mut pager = super::pager::Pager::new(SIZE);
    let mut fetched_count = 0;
    let mut render_after_keys = |keys: &str| {
        for key in keys.chars() {
            pager.handle_key(if key == '\r' { KeyCode::Enter } else { KeyCode::Char(key) }.into());
        }
        while let Some(request) = pager.get_next_request() {
            let end = request.before_seq.unwrap_or(1001);
            let page = Vec::from_iter((end.saturating_sub(request.tail.unwrap().into()).max(1)..end).map(build_entry));
            fetched_count += page.len();
            pager.add_older_entries(page);
        }
        (Vec::from_iter(pager.render_frame().rows.iter().map(ToString::to_string)).join("|"), fetched_count)
    };
    assert_eq!(
        render_after_keys(""),
        ("reply 996||reply 997||reply 998||reply 999||reply 1000|q back  / find  n N  ↑↓ g G".into(), 100)
    );
    let (rendered, fetched_count) = render_after_keys("/ROW needle\r");
    assert!(rendered.contains("first row|needle point"), "{rendered}");
    assert!(fetched_count < 1000, "{rendered}");
    assert!(render_after_keys("n").0.ends_with("no earlier match"));
    assert!(render_after_keys("g").0.starts_with("reply 1||reply 2"));
}

#[test]
fn path_completion_uses_prefix_matches_and_then_fuzzy_matches() {
    let mut screen = Screen::new("idle");
    screen.paste("see @view");
    assert_eq!(screen.read_text(), "> see @view\n  src/ui/View.rs\n  src/preview.rs");
    for typed in ["", "@n", "@sprev", "@src/u", "@zz"] {
        screen.paste(typed);
        screen.press_key(KeyCode::Tab);
        screen.paste(if typed == "@src/u" { " " } else { "" });
    }
    assert_eq!(screen.state.editor.get_text(), "see @src/ui/View.rs @notes.md @src/preview.rs @src/ui/ @zz");
}

#[test]
fn a_running_commands_last_lines_show_and_stay_only_if_it_is_interrupted() {
    let mut screen = Screen::new("running");
    screen.send_daemon_event(Kind::Output("one\ntwo\n10%\r\x1b[K20%".into()));
    assert_eq!(screen.read_text(), "… working (Esc interrupts)\n  two\n  ␛[K20%\n>\ns · ~/src · mock/m");
    screen.send_entry(build_turn_end(1, "completed"));
    assert!(!screen.read_text().contains("two"));
    screen.send_daemon_event(Kind::Output("three".into()));
    screen.send_entry(build_turn_end(2, "interrupted"));
    assert!(screen.read_text().starts_with("  three\n"), "{}", screen.read_text());
}

#[test]
fn during_a_turn_the_cursor_is_drawn_and_the_real_one_marks_the_top_of_the_region() {
    let mut screen = Screen::new("running");
    screen.paste("語b");
    screen.press_key(KeyCode::Left);
    let rendered = screen.terminal.screen();
    assert!(rendered.hide_cursor());
    assert!(rendered.cursor_position() == (0, 0));
    assert!(rendered.cell(1, 4).unwrap().inverse());
    assert!(!rendered.cell(1, 2).unwrap().inverse());
    screen.send_daemon_event(Kind::Session(build_session("s", "idle")));
    let rendered = screen.terminal.screen();
    assert!(!rendered.hide_cursor());
    assert!(rendered.cursor_position() == (0, 4));
    assert!(!rendered.cell(0, 4).unwrap().inverse());
}

const REASONING: &str = "one\n\ntwo\nthree\nfour\nfive";

fn build_reasoning_reply(calls: Vec<v1::ToolCall>) -> entry::Kind {
    entry::Kind::Reply(v1::Reply { text: "Text.".into(), reasoning: REASONING.into(), calls, ..Default::default() })
}

#[test]
fn the_tail_of_streaming_reasoning_is_shown_until_the_text_begins() {
    let mut screen = Screen::new("running");
    screen.send_daemon_event(Kind::Reasoning("é".repeat(5000)));
    screen.send_daemon_event(Kind::Reasoning("\nfour\nfi".into()));
    screen.send_daemon_event(Kind::Reasoning("ve".into()));
    assert_eq!(screen.read_text(), "… thinking (Esc interrupts)\n  four\n  five\n>\ns · ~/src · mock/m");
    screen.send_daemon_event(Kind::Text("Text.".into()));
    screen.send_entry(build_reasoning_reply(Vec::new()));
    assert_eq!(screen.read_text(), "Text.\n\n… working (Esc interrupts)\n>\ns · ~/src · mock/m");
}

#[test]
fn reasoning_before_a_tool_call_is_folded_in_the_scrollback() {
    let mut screen = Screen::new("idle");
    screen.send_entry(build_reasoning_reply(vec![v1::ToolCall::default()]));
    assert_eq!(screen.read_text(), "Text.\n\n  one\n  two\n  … 3 more lines (Ctrl+O)\n\n>\ns · ~/src · mock/m");
}

#[test]
fn the_pager_shows_reasoning_unfolded() {
    let entry = v1::Entry { kind: Some(build_reasoning_reply(Vec::new())), ..Default::default() };
    let rows = super::feed::render_unfolded_entries(vec![entry], SIZE);
    let lines: Vec<_> = rows.iter().map(|row| row.to_string().trim().to_owned()).collect();
    assert_eq!(lines.join("\n"), format!("{REASONING}\n\nText."));
}
