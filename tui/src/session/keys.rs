//! The key bindings of the session view.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::state::{Connection, QUIT, State};
use super::update::{Effect, Request, detach_session};
use super::{completion, login, rewind};

pub const HELP: &str = "/login signs in or stores a key. /rewind, or Esc Esc, goes back to before an earlier prompt.
Enter sends, or steers a running turn; Alt+Enter waits for its end; Esc interrupts.
Ctrl+J or Shift+Enter is a new line, Ctrl+A E K U W Y edit as in a shell, Ctrl+G opens $EDITOR.
Tab completes a /command or @path, Ctrl+R searches earlier prompts, Ctrl+O shows the whole history.
Ctrl+C clears, Ctrl+Z suspends, Ctrl+D or /quit detaches.";

pub fn handle_key(state: &mut State, key: KeyEvent) -> Option<Effect> {
    const CTRL: KeyModifiers = KeyModifiers::CONTROL;
    const NONE: KeyModifiers = KeyModifiers::NONE;
    match (key.modifiers, key.code) {
        (CTRL, KeyCode::Char('z')) => return Some(Effect::Suspend),
        // A second request detaches immediately, in case the daemon is unresponsive.
        (CTRL, KeyCode::Char('c')) if state.is_detaching => return Some(detach_session(state)),
        _ if state.is_detaching || handle_search_key(state, key) || completion::handle_key(state, key) => {}
        (CTRL, KeyCode::Char('c')) if !state.editor.is_empty() => state.editor.set_text(""),
        (CTRL, KeyCode::Char('c')) if state.is_running() => return Some(Effect::Request(Request::Interrupt)),
        (CTRL, KeyCode::Char('c' | 'd')) if state.editor.is_empty() => state.is_detaching = true,
        // Esc interrupts even if the session appears idle, because a prompt may be in flight.
        (_, KeyCode::Esc) if state.connection == Connection::Up => return Some(Effect::Request(Request::Interrupt)),
        (CTRL, KeyCode::Char('j')) | (KeyModifiers::SHIFT, KeyCode::Enter) => state.editor.insert_text("\n"),
        (modifiers, KeyCode::Enter) => return submit_draft(state, modifiers.contains(KeyModifiers::ALT)),
        (NONE, KeyCode::Up) | (CTRL, KeyCode::Char('p')) => state.editor.move_up(),
        (NONE, KeyCode::Down) | (CTRL, KeyCode::Char('n')) => state.editor.move_down(),
        (CTRL, KeyCode::Char('g')) => return Some(Effect::Edit),
        (CTRL, KeyCode::Char('o')) => return Some(Effect::Page),
        (CTRL, KeyCode::Char('r')) => state.search = Some((String::new(), true)),
        (CTRL, KeyCode::Char('u')) => state.editor.delete_to_line_start(),

        _ => state.editor.handle_key(key),
    }
    None
}

fn submit_draft(state: &mut State, follow_up: bool) -> Option<Effect> {
    let text = Some(state.editor.get_text().trim_end().to_owned()).filter(|text| text != "?").unwrap_or("/help".into());
    if text.trim_start().strip_prefix('/') == Some(QUIT) {
        state.editor.set_text("");
        state.is_detaching = true;
        return None;
    }
    if text.is_empty() || state.connection != Connection::Up {
        return None;
    }
    if login::intercept_login_draft(state, true) {
        return login::begin_sign_in(state);
    }
    state.editor.set_text("");
    if let Some(arguments) = rewind::strip_command(&text) {
        return rewind::run_command(state, arguments);
    }
    let text = state
        .session
        .approval
        .as_ref()
        .and_then(|request| expand_approval_shortcut(&request.id, &text))
        .unwrap_or(text);
    Some(Effect::Request(Request::Send { text, follow_up }))
}

/// Expands `y`, `a` or `n` to a command. The command includes the request `id`, so it cannot answer a later request.
fn expand_approval_shortcut(id: &str, text: &str) -> Option<String> {
    let (word, rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
    match (word.to_lowercase().trim_end_matches(','), rest) {
        ("y" | "yes", "") => Some(format!("/approve {id}")),
        ("a" | "always", "") => Some(format!("/approve {id} always")),
        ("n" | "no", reason) => Some(format!("/deny {id} {reason}")),
        _ => None,
    }
}

/// Returns whether the Ctrl+R search consumed `key`. Any other key ends the search and keeps the match as the draft.
fn handle_search_key(state: &mut State, key: KeyEvent) -> bool {
    let Some((mut query, _)) = state.search.take() else { return false };
    let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
    match (is_control, key.code) {
        (true, KeyCode::Char('r')) => {}
        (false, KeyCode::Char(character)) => query.push(character),
        (_, KeyCode::Backspace) => _ = query.pop(),
        (_, KeyCode::Esc) | (true, KeyCode::Char('c' | 'g')) => {
            state.editor.return_to_draft();
            return true;
        }
        (_, code) => return code == KeyCode::Enter,
    }
    let is_found = state.editor.search_history(&query, is_control);
    state.search = Some((query, is_found));
    true
}
