//! `/login`. The client handles it, so that a key or a code never appears in a prompt, a draft or on the screen.

use agentd_client::sign_in::{CONSENT_PROMPT, CONSENT_QUESTION, is_affirmative};
use agentd_proto::SignInProvider;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use unicode_width::UnicodeWidthStr;

use super::blocks::Block;
use super::sign_in::{SignInAction, SignInEvent};
use super::state::State;
use super::update::{Effect, Request};
use crate::terminal::Frame;
use crate::text::build_truncated_row;
use crate::theme::{ACCENT, DIM, PLAIN};

pub const COMMAND: &str = "login";

/// The prompt that replaces the draft during a login.
#[derive(Debug, PartialEq)]
pub struct Login {
    provider: String,
    pub input: String,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    ApiKey,
    /// A sign-in waits for the redirect, or for pasted input.
    Browser,
    /// The question on unattended use, whose answer is the only input that is shown.
    Consent,
}

/// Replaces a `/login` draft with the login prompt, when `is_submitted` or when further input can only be the key. The
/// provider defaults to that of the session's model. Returns whether the draft was consumed.
pub fn intercept_login_draft(state: &mut State, is_submitted: bool) -> bool {
    let Some(draft) = state.editor.get_first_line_with_prefix('/') else { return false };
    let mut words = draft[1..].split_whitespace();
    if !words.next().is_some_and(|name| name.eq_ignore_ascii_case(COMMAND)) {
        return false;
    }
    let named_provider = words.next();
    let input = words.collect::<String>();
    if !is_submitted && (named_provider.is_none() || input.is_empty() && !draft.ends_with(' ')) {
        return false;
    }
    let current_provider = state.session.model.as_deref().and_then(|model| model.split('/').next());
    // A longer name is probably an API key, which must not be displayed or quoted in an error.
    let provider = named_provider.or(current_provider).filter(|name| name.len() <= 24);
    state.login = provider.map(|name| Login { provider: name.into(), input, stage: Stage::ApiKey });
    if state.login.is_none() {
        state.scrollback.add(Block::Error("name the provider first, as in `/login chatgpt` or `/login anthropic`"));
    }
    state.editor.set_text("");
    true
}

/// Starts the browser sign-in, if the provider has one and no key has been typed.
pub fn begin_sign_in(state: &mut State) -> Option<Effect> {
    let login = state.login.as_mut()?;
    let provider = login.get_available_sign_in()?;
    login.stage = Stage::Browser;
    Some(Effect::SignIn(SignInAction::Begin(provider)))
}

pub fn handle_key(state: &mut State, key: KeyEvent) -> Option<Effect> {
    let login = state.login.as_mut()?;
    let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
    match key.code {
        KeyCode::Enter => return begin_sign_in(state).or_else(|| submit_input(state)),
        KeyCode::Esc => return cancel_login(state),
        KeyCode::Char('c' | 'd') if is_control => return cancel_login(state),
        KeyCode::Char('u') if is_control => login.input.clear(),
        KeyCode::Char(character) if !is_control => login.input.push(character),
        KeyCode::Backspace => _ = login.input.pop(),
        _ => {}
    }
    None
}

fn submit_input(state: &mut State) -> Option<Effect> {
    let Login { provider, input, stage } = state.login.take()?;
    Some(match stage {
        Stage::ApiKey => Effect::Request(Request::Login { provider, key: input }),
        Stage::Consent => Effect::Request(Request::SetUnattendedConsent(is_affirmative(&input))),
        Stage::Browser => {
            state.login = Some(Login { provider, input: String::new(), stage });
            Effect::SignIn(SignInAction::Submit(input))
        }
    })
}

fn cancel_login(state: &mut State) -> Option<Effect> {
    if state.login.take()?.stage != Stage::Browser {
        return None;
    }
    state.scrollback.add(Block::Quiet("the sign-in was cancelled"));
    Some(Effect::SignIn(SignInAction::Cancel))
}

pub fn handle_sign_in_event(state: &mut State, event: SignInEvent) {
    match event {
        SignInEvent::Started { heading, url, paste_hint } => {
            state.scrollback.add(Block::Notice(&heading));
            state.scrollback.add(Block::Url(&url));
            state.scrollback.add(Block::Quiet(paste_hint));
        }
        SignInEvent::InvalidInput(error) => state.scrollback.add(Block::Error(&error.to_string())),
        SignInEvent::Finished(result) => {
            state.login.take_if(|login| login.stage == Stage::Browser);
            let completed = match result {
                Ok(completed) => completed,
                Err(error) => return state.scrollback.add(Block::Error(&error.to_string())),
            };
            state.scrollback.add(Block::Notice(&completed.summary));
            if completed.needs_consent_answer && state.login.is_none() {
                state.scrollback.add(Block::Request(CONSENT_QUESTION));
                state.login = Some(Login { provider: completed.provider, input: String::new(), stage: Stage::Consent });
            }
        }
    }
}

impl Login {
    fn get_available_sign_in(&self) -> Option<SignInProvider> {
        if self.stage != Stage::ApiKey || !self.input.is_empty() {
            return None;
        }
        SignInProvider::from_name(&self.provider)
    }

    /// Renders the login prompt, which is displayed instead of the draft.
    pub fn render_frame(&self, width: usize) -> Frame {
        let provider = &self.provider;
        let takes_no_key = SignInProvider::from_name(provider) == Some(SignInProvider::ChatGpt);
        let label = match self.stage {
            Stage::ApiKey if takes_no_key => "Continue with ChatGPT ".into(),
            Stage::ApiKey => format!("API key for {provider}: "),
            Stage::Browser => format!("Signing in to {provider}: "),
            Stage::Consent => CONSENT_PROMPT.into(),
        };
        let hint = match (self.stage, self.input.is_empty()) {
            (Stage::Consent, _) => "",
            (Stage::ApiKey, true) if takes_no_key => "(Enter begins; Esc cancels)",
            _ if self.get_available_sign_in().is_some() => "(unseen; Enter alone signs in with a browser; Esc cancels)",
            (_, true) => "(unseen; Esc cancels)",
            (Stage::ApiKey, false) => "•••• (Enter stores it)",
            (Stage::Browser, false) => "•••• (Enter submits it)",
        };
        let shown_input = if self.stage == Stage::Consent { self.input.as_str() } else { "" };
        let rows = vec![build_truncated_row(&[(&label, ACCENT), (shown_input, PLAIN), (hint, DIM)], width)];
        Frame { rows, cursor_column: (label.width() + shown_input.width()).min(width), ..Frame::default() }
    }
}
