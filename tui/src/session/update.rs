//! Applies an event to the state, and returns the effect for the event loop to perform.

use std::time::{Duration, Instant};

use agentd_client::{Error, Update, text};
use agentd_proto::v1::{ListRewindPointsResponse, RewindResponse, SendResponse};
use crossterm::event::KeyEvent;

use super::blocks::Block;
use super::rewind::{self, RewindOptions};
use super::sign_in::{SignInAction, SignInEvent};
use super::state::State;
use super::{feed, keys, login, menu};

/// How long detaching waits for the outcome of the last prompt, so that a failed command's error is displayed.
const OUTCOME_TIMEOUT: Duration = Duration::from_millis(150);

pub enum Event {
    Key(KeyEvent),
    Paste(String),
    Daemon(Update),
    Accepted(SendResponse),
    Rejected {
        text: String,
        error: Error,
    },
    /// The response to an interrupt request, with its error if it failed.
    Interrupted(Option<Error>),
    /// The text that confirms a stored key or a recorded consent.
    LoggedIn(Result<String, Error>),
    SignIn(SignInEvent),
    RewindPointsListed(Result<ListRewindPointsResponse, Error>),
    Rewound(RewindOptions, Result<RewindResponse, Error>),
    /// The session's total cost.
    Cost(Option<f64>),
    /// The process was asked to end.
    Signal,
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Request(Request),
    SignIn(SignInAction),
    Suspend,
    Edit,
    Page,
    Exit,
}

#[derive(Debug, PartialEq)]
pub enum Request {
    Send { text: String, follow_up: bool },
    Interrupt,
    Login { provider: String, key: String },
    SetUnattendedConsent(bool),
    ListRewindPoints,
    Rewind(RewindOptions),
}

pub fn apply_event(state: &mut State, event: Event, now: Instant) -> Option<Effect> {
    if matches!(
        event,
        Event::Accepted(_)
            | Event::Rejected { .. }
            | Event::Interrupted(_)
            | Event::LoggedIn(_)
            | Event::RewindPointsListed(_)
            | Event::Rewound(..)
    ) {
        state.pending_requests.in_flight = state.pending_requests.in_flight.saturating_sub(1);
    }
    let mut effect = None;
    match event {
        Event::Key(key) if rewind::detect_double_escape(state, key) => {
            effect = Some(Effect::Request(Request::ListRewindPoints))
        }
        Event::Key(key) if state.login.is_some() => effect = login::handle_key(state, key),
        Event::Key(key) if state.menu.is_some() && state.search.is_none() && state.editor.is_empty() => {
            effect = menu::handle_key(state, key)
        }
        Event::Key(key) => effect = keys::handle_key(state, key),
        Event::Paste(text) => match &mut state.login {
            Some(login) => login.input.push_str(&text),
            None => menu::handle_paste(state, &text),
        },
        Event::LoggedIn(Ok(summary)) => state.scrollback.add(Block::Notice(&summary)),
        Event::LoggedIn(Err(error)) => state.scrollback.add(Block::Error(&error.to_string())),
        Event::SignIn(event) => login::handle_sign_in_event(state, event),
        Event::Daemon(update) => effect = feed::handle_daemon_update(state, update, now),
        Event::Accepted(response) => handle_accepted_prompt(state, response, now),
        Event::Rejected { text, error } => handle_rejected_prompt(state, text, &error),
        Event::Interrupted(Some(error)) => state.scrollback.add(Block::Error(&format!("could not interrupt: {error}"))),
        Event::RewindPointsListed(result) => rewind::open_point_menu(state, result),
        Event::Rewound(options, result) => rewind::handle_result(state, options, result),
        Event::Cost(cost) => state.cost = cost,
        Event::Signal => effect = Some(detach_session(state)),
        Event::Interrupted(None) | Event::Tick => {}
    }
    login::intercept_login_draft(state, false);
    state.is_escape_pending &= rewind::is_shortcut_available(state);
    let is_working = state.is_running() && state.session.approval.is_none();
    state.running_since = if is_working { state.running_since.or(Some(now)) } else { None };
    match effect {
        Some(Effect::Request(_)) => state.pending_requests.in_flight += 1,
        None if state.is_detaching && state.pending_requests.are_complete(now) => effect = Some(detach_session(state)),
        _ => {}
    }
    effect
}

pub fn detach_session(state: &mut State) -> Effect {
    prepare_exit(state, "Detached. To come back:", true)
}

/// Moves the unfinished reply and the unsent draft to the scrollback, then adds the exit `message`.
pub fn prepare_exit(state: &mut State, message: &str, can_reattach: bool) -> Effect {
    state.scrollback.close_reply();
    if !state.editor.is_empty() {
        state.scrollback.add(Block::Quiet(&format!("not sent: {}", state.editor.get_text())));
    }
    let command = can_reattach.then(|| agentd_client::remote::format_command_line(&format!("attach {}", state.name())));
    state.scrollback.add(Block::ExitMessage { text: message, command: command.as_deref() });
    Effect::Exit
}

fn handle_accepted_prompt(state: &mut State, response: SendResponse, now: Instant) {
    // Only the name is copied, because the other fields may be older than the session events already received.
    let session = response.session.unwrap_or_default();
    state.pending_requests.new_name = Some(session.name).filter(|name| !name.is_empty() && *name != state.session.name);
    state.pending_requests.awaited_prompt = Some((response.prompt_id, now + OUTCOME_TIMEOUT));
    for warning in &session.warnings {
        state.scrollback.add(Block::Warning(warning));
    }
    if let Some(jobs) = text::format_paused_jobs(&response.paused_jobs) {
        state.scrollback.add(Block::Notice(&jobs));
    }
}

fn handle_rejected_prompt(state: &mut State, text: String, error: &Error) {
    state.scrollback.add(Block::Error(&match error {
        Error::Lost => "the daemon was lost before it answered; if the prompt does not appear, send it again".into(),
        error => error.to_string(),
    }));
    state.prepend_to_draft(text);
}
