//! Tests the dashboard on an emulated terminal of 40 columns and 10 rows.

use agentd_proto::v1::{Approval, Session, ToolCall};
use crossterm::event::KeyCode;

use super::state::{Action, Overview, State};
use super::view;
use crate::terminal::{Painter, Size};

fn render_screen(state: &State) -> Vec<String> {
    let size = Size { columns: 40, rows: 10 };
    let mut terminal = vt100::Parser::new(10.try_into().unwrap(), 40.try_into().unwrap(), 0);
    terminal.process(Painter::new(false).paint(&[], view::render_frame(state, size), size).as_bytes());
    terminal.screen().contents().lines().map(|line| line.trim_end().into()).collect()
}

fn build_large_overview(waiting_index: Option<usize>) -> Overview {
    let call = ToolCall { name: "bash".into(), arguments_json: r#"{"command": "ls"}"#.into(), ..Default::default() };
    let build_session = |index: usize| Session {
        id: index.to_string(),
        name: format!("s{index}"),
        status: if waiting_index == Some(index) { "waiting" } else { "idle" }.into(),
        approval: (waiting_index == Some(index)).then(|| Approval {
            id: "a1".into(),
            call: Some(call.clone()),
            ..Default::default()
        }),
        ..Default::default()
    };
    Overview { sessions: (0..1000).map(build_session).collect(), ..Overview::default() }
}

#[test]
fn waiting_sessions_sort_first_and_the_selection_follows_its_session() {
    let mut state = State::new();
    state.set_overview(build_large_overview(None));
    state.set_overview(build_large_overview(Some(700)));
    assert_eq!(
        render_screen(&state),
        [
            "Sessions 1000  Jobs 0  Inbox 0  today …",
            "  s700      waiting",
            "› s0        idle",
            "  s1        idle",
            "── s0 ────────────────────────────────…",
            "",
            "",
            "",
            "Enter attach  r reply  s stop  d diff",
            "Tab next list  q leave",
        ]
    );
    assert!(state.handle_key(KeyCode::Char('y').into()).is_none());
    state.handle_key(KeyCode::Up.into());
    assert!(render_screen(&state).concat().contains("command: ls"));
    assert!(
        matches!(state.handle_key(KeyCode::Char('y').into()), Some(Action::Answer { id, approve: true }) if id == "a1")
    );
}
