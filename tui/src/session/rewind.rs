//! `/rewind`: a menu of earlier prompts, followed by a menu of what to restore.

use agentd_client::Error;
use agentd_client::text::{format_rewind_point, truncate_to_line};
use agentd_proto::v1::{Choice, ListRewindPointsResponse, RewindPoint, RewindResponse, RewindScope};
use crossterm::event::{KeyCode, KeyEvent};

use super::blocks::Block;
use super::menu::Menu;
use super::state::{Connection, State};
use super::update::{Effect, Request};

pub const COMMAND: &str = "rewind";
pub const DESCRIPTION: &str = "Restore the files or the conversation to before an earlier prompt (Esc Esc)";
pub const MAX_LISTED_POINTS: u32 = 1000;

const USAGE: &str = "usage: /rewind [SEQ [--files-only | --conversation-only] [--force]]";

/// The arguments of a rewind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RewindOptions {
    pub seq: u64,
    pub scope: RewindScope,
    pub force: bool,
}

/// Returns the arguments of `text`, if it is the `/rewind` command.
pub fn strip_command(text: &str) -> Option<&str> {
    let arguments = text.trim().strip_prefix('/')?.strip_prefix(COMMAND)?;
    (arguments.is_empty() || arguments.starts_with(char::is_whitespace)).then_some(arguments)
}

pub fn run_command(state: &mut State, arguments: &str) -> Option<Effect> {
    if arguments.is_empty() {
        return Some(Effect::Request(Request::ListRewindPoints));
    }
    let Some(options) = parse_options(arguments) else {
        state.scrollback.add(Block::Error(&format!("invalid arguments `{}`; {USAGE}", arguments.trim())));
        return None;
    };
    Some(Effect::Request(Request::Rewind(options)))
}

/// Records `key`, and returns whether it completes Esc Esc. An Esc that interrupts a turn or closes a menu does not
/// count, so that repeated presses open nothing. There is no timeout, because tmux can merge two quick presses into
/// one key, and the user then needs time to read the hint.
pub fn detect_double_escape(state: &mut State, key: KeyEvent) -> bool {
    let is_escape = key.code == KeyCode::Esc && is_shortcut_available(state);
    let is_double = is_escape && state.is_escape_pending;
    state.is_escape_pending = is_escape && !is_double;
    is_double
}

pub fn is_shortcut_available(state: &State) -> bool {
    state.connection == Connection::Up
        && !state.is_running()
        && !state.is_detaching
        && state.editor.is_empty()
        && state.menu.is_none()
        && state.login.is_none()
        && state.search.is_none()
}

pub fn open_point_menu(state: &mut State, result: Result<ListRewindPointsResponse, Error>) {
    let to_choice = |point: &RewindPoint| Choice {
        label: format_rewind_point(point),
        command: format!("/{COMMAND} {}", point.seq),
        draft: false,
    };
    match result {
        Ok(response) if response.points.is_empty() => state.scrollback.add(Block::Notice("No prompt to rewind to.")),
        Ok(response) => {
            let choices = response.points.iter().map(to_choice).collect();
            state.menu =
                Some(Menu::new(choices).with_handler("Rewind to before which prompt?".into(), open_scope_menu));
        }
        Err(error) => state.scrollback.add(Block::Error(&format!("could not list the prompts: {error}"))),
    }
}

/// Puts the rewound prompt in the editor, before any draft. After a files-only rewind the prompt is still in the
/// conversation, so it is not restored.
pub fn handle_result(state: &mut State, options: RewindOptions, result: Result<RewindResponse, Error>) {
    let response = match result {
        Ok(response) => response,
        Err(error) => return state.scrollback.add(Block::Error(&error.to_string())),
    };
    for warning in &response.warnings {
        state.scrollback.add(Block::Warning(warning));
    }
    if options.scope != RewindScope::Files {
        state.prepend_to_draft(response.point.and_then(|point| point.prompt).unwrap_or_default().text);
    }
}

fn open_scope_menu(state: &mut State, point: Choice) -> Option<Effect> {
    let to_choice = |(label, flag): (&str, &str)| Choice {
        label: label.into(),
        command: format!("{}{flag}", point.command),
        draft: false,
    };
    let scopes = [
        ("Restore the files and the conversation", ""),
        ("Restore only the conversation", " --conversation-only"),
        ("Restore only the files", " --files-only"),
    ];
    let title = format!("Before {}", truncate_to_line(&point.label, 200));
    let run_choice = |state: &mut State, choice: Choice| run_command(state, strip_command(&choice.command)?);
    state.menu = Some(Menu::new(scopes.map(to_choice).into()).with_handler(title, run_choice));
    None
}

fn parse_options(arguments: &str) -> Option<RewindOptions> {
    let mut words = arguments.split_whitespace();
    let seq = words.next()?.trim_prefix('#').parse().ok()?;
    let mut options = RewindOptions { seq, scope: RewindScope::Both, force: false };
    for word in words {
        match (word, options.scope) {
            ("--force", _) => options.force = true,
            ("--files-only", RewindScope::Both) => options.scope = RewindScope::Files,
            ("--conversation-only", RewindScope::Both) => options.scope = RewindScope::Conversation,
            _ => return None,
        }
    }
    Some(options)
}
