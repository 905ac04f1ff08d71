//! The choices that came with a notice, selected from the keyboard. The model picker is a menu with a filter.

use agentd_client::text::truncate_to_line;
use agentd_proto::v1::Choice;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::keys;
use super::picker::MODEL_COMMAND;
use super::state::State;
use super::update::{Effect, Request};
use crate::text::{Row, build_truncated_row};
use crate::theme::{ACCENT, BOLD, DIM, PLAIN};

const MAX_ROWS: usize = 8;

pub struct Menu {
    /// The choices, of which there is at least one.
    pub choices: Vec<Choice>,
    /// An index into the choices that match `filter`.
    selected: usize,
    /// The search text. It is `None` in a menu that typing closes.
    filter: Option<String>,
    title: Option<String>,
    handle_choice: ChoiceHandler,
}

type ChoiceHandler = fn(&mut State, Choice) -> Option<Effect>;

/// Handles `key` in the open menu. A key that the menu does not bind closes it and goes to the default key handler.
pub fn handle_key(state: &mut State, key: KeyEvent) -> Option<Effect> {
    let mut menu = state.menu.take()?;
    let count = menu.list_matches().len().max(1);
    match (key.modifiers, key.code) {
        _ if menu.edit_filter(key) => {}
        (_, KeyCode::Up) => menu.selected = (menu.selected + count - 1) % count,
        (_, KeyCode::Down | KeyCode::Tab) => menu.selected = (menu.selected + 1) % count,
        (_, KeyCode::Esc) | (KeyModifiers::CONTROL, KeyCode::Char('c')) => return None,
        (_, KeyCode::Enter) => return (menu.handle_choice)(state, menu.get_selection()),
        (_, KeyCode::Char(_)) if !key.modifiers.contains(KeyModifiers::CONTROL) => {
            menu.begin_answer(state);
            return keys::handle_key(state, key);
        }
        _ => return keys::handle_key(state, key),
    }
    state.menu = Some(menu);
    None
}

fn submit_choice(state: &mut State, Choice { command, draft, .. }: Choice) -> Option<Effect> {
    if draft {
        state.editor.set_text(&command);
        return None;
    }
    Some(Effect::Request(Request::Send { text: command, follow_up: false }))
}

/// Adds pasted text to the picker's filter, or else closes the menu and adds the text to the draft.
pub fn handle_paste(state: &mut State, text: &str) {
    let menu = state.menu.take();
    let menu = if state.editor.is_empty() { menu } else { None };
    match menu {
        Some(menu @ Menu { filter: Some(_), .. }) if !text.starts_with('/') && !text.trim().contains('\n') => {
            let filter = menu.filter.map(|filter| filter + text.trim());
            state.menu = Some(Menu { selected: 0, filter, ..menu });
        }
        _ => {
            if let Some(menu) = menu {
                menu.begin_answer(state);
            }
            state.editor.paste_text(text);
        }
    }
}

impl Menu {
    pub fn new(choices: Vec<Choice>) -> Self {
        let is_model_picker = choices.iter().all(|choice| choice.command.starts_with(MODEL_COMMAND));
        Self {
            choices,
            selected: 0,
            filter: is_model_picker.then(String::new),
            title: None,
            handle_choice: submit_choice,
        }
    }

    /// Makes this a menu of the client, which shows `title` and passes the chosen item to `handle_choice`.
    pub fn with_handler(self, title: String, handle_choice: ChoiceHandler) -> Self {
        Self { title: Some(title), handle_choice, ..self }
    }

    /// Whether the daemon truncated the list of models, which it marks with a final draft of the bare command.
    pub fn is_truncated(&self) -> bool {
        matches!(&self.choices[..], [_, .., last] if last.command == MODEL_COMMAND)
    }

    /// Replaces the truncation marker with those of `choices` that the menu lacks.
    pub fn extend_choices(&mut self, mut choices: Vec<Choice>) {
        self.choices.pop();
        choices.retain(|choice| !self.choices.contains(choice));
        self.choices.extend(choices);
    }

    /// Prefills the answer command for a free-text question, so that the typed text is not sent to the model.
    fn begin_answer(&self, state: &mut State) {
        if let [Choice { command, draft: true, .. }] = &self.choices[..] {
            state.editor.set_text(command);
        }
    }

    /// Returns whether `key` edited the filter. A leading `/` starts another command instead.
    fn edit_filter(&mut self, key: KeyEvent) -> bool {
        let Some(filter) = &mut self.filter else { return false };
        match (key.modifiers.contains(KeyModifiers::CONTROL), key.code) {
            (false, KeyCode::Char('/')) if filter.is_empty() => return false,
            (false, KeyCode::Char(character)) => filter.push(character),
            (true, KeyCode::Char('u')) => filter.clear(),
            (_, KeyCode::Backspace) => _ = filter.pop(),
            _ => return false,
        }
        self.selected = 0;
        true
    }

    /// Returns the choices whose label contains every word of the filter, in any letter case. An exact match is first.
    fn list_matches(&self) -> Vec<&Choice> {
        let filter = self.filter.as_deref().unwrap_or_default().trim().to_lowercase();
        let is_match = |choice: &&Choice| {
            let label = choice.label.to_lowercase();
            filter.split_whitespace().all(|word| label.contains(word))
        };
        let mut matches: Vec<_> = self.choices.iter().filter(is_match).collect();
        matches.sort_by_key(|choice| !choice.label.eq_ignore_ascii_case(&filter));
        matches
    }

    /// If nothing matches, the filter becomes a draft, because a model need not be listed to be used.
    fn get_selection(&self) -> Choice {
        self.list_matches().get(self.selected).copied().cloned().unwrap_or_else(|| Choice {
            command: format!("{MODEL_COMMAND}{}", self.filter.as_deref().unwrap_or_default()),
            draft: true,
            ..Choice::default()
        })
    }

    pub fn render_rows(&self, width: usize, height: usize) -> Vec<Row> {
        let matches = self.list_matches();
        let search_row = self.filter.as_deref().map(|filter| {
            let (text, style) = if filter.is_empty() { ("type to filter", DIM) } else { (filter, PLAIN) };
            build_truncated_row(&[("Search: ", ACCENT), (&truncate_to_line(text, width), style)], width)
        });
        let title_row = self.title.as_deref().map(|title| build_truncated_row(&[(title, ACCENT)], width));
        let header_row = search_row.or(title_row);
        let row_count = height.saturating_sub(1 + usize::from(header_row.is_some())).clamp(1, MAX_ROWS);
        let format_row = |(index, choice): (usize, &&Choice)| {
            let (marker, style) = if index == self.selected { ("› ", BOLD) } else { ("  ", PLAIN) };
            build_truncated_row(&[(marker, ACCENT), (&truncate_to_line(&choice.label, width), style)], width)
        };
        let first_index = (self.selected + 1).saturating_sub(row_count);
        let rows = matches.iter().enumerate().skip(first_index).take(row_count).map(format_row);
        let hint = match matches.len() {
            0 => "  No match: Enter edits it as a command, Esc closes".into(),
            count => {
                let more = if self.is_truncated() { "+" } else { "" };
                format!("  {} of {count}{more}: ↑ ↓ move, Enter picks, Esc closes", self.selected + 1)
            }
        };
        header_row.into_iter().chain(rows).chain([build_truncated_row(&[(&hint, DIM)], width)]).collect()
    }
}
