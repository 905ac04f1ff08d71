//! Completion of a `/command` or an `@path` in the draft.

use crossterm::event::{KeyCode, KeyEvent};

use agentd_client::text::truncate_to_line;

use super::state::State;
use crate::text::{Row, build_truncated_row};
use crate::theme::{ACCENT, BOLD, DIM, PLAIN};

const MAX_ROWS: usize = 7;

/// Returns whether completion consumed `key`. Tab inserts the selected candidate, or else the common prefix.
pub fn handle_key(state: &mut State, key: KeyEvent) -> bool {
    let selected_candidate = state.selected_candidate.take();
    if !key.modifiers.is_empty() {
        return false;
    }
    let Some((prefix, candidates)) = list_candidates(state) else { return false };
    let names = Vec::from_iter(candidates.into_iter().map(|(name, _)| name));
    let count = names.len();
    let can_move = !names.is_empty() && !state.editor.is_recalling();
    let find_common_prefix =
        |a: String, b: String| a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a).collect();
    let completion = match (key.code, selected_candidate) {
        (KeyCode::Down | KeyCode::Up, _) if can_move => {
            let next = selected_candidate.map_or(0, |index| index + 1);
            state.selected_candidate = Some(
                if key.code == KeyCode::Down { next } else { selected_candidate.unwrap_or(0) + count - 1 } % count,
            );
            None
        }
        (KeyCode::Tab | KeyCode::Enter, Some(index)) => names.into_iter().nth(index),
        (KeyCode::Tab, None) if names.iter().all(|name| name.starts_with(&prefix)) => {
            names.into_iter().reduce(find_common_prefix)
        }
        (KeyCode::Tab, None) => names.into_iter().next(),
        // Enter completes a unique partial command name, because sending it would fail.
        (KeyCode::Enter, None)
            if count == 1 && state.editor.get_command_prefix().is_some() && names[0].trim_end() != prefix =>
        {
            names.into_iter().next()
        }
        (KeyCode::Esc, Some(_)) => None,
        _ => return false,
    };
    if let Some(name) = completion {
        state.editor.apply_completion(&prefix, &name);
    }
    true
}

pub fn render_rows(state: &State, width: usize, height: usize) -> Vec<Row> {
    let candidates = list_candidates(state).unwrap_or_default().1;
    let max_rows = height.clamp(2, MAX_ROWS);
    let visible_count = if candidates.len() > max_rows { max_rows - 1 } else { max_rows };
    let visible_candidates = candidates
        .iter()
        .enumerate()
        .skip(state.selected_candidate.map_or(0, |index| (index + 1).saturating_sub(visible_count)))
        .take(visible_count);
    let name_width = visible_candidates.clone().map(|(_, (name, _))| name.chars().count()).max().unwrap_or(0);
    let render_row = |(index, (name, description)): (usize, &(String, &str))| {
        let (marker, style) = if state.selected_candidate == Some(index) { ("› ", BOLD) } else { ("  ", PLAIN) };
        build_truncated_row(
            &[
                (marker, ACCENT),
                (&format!("{:<name_width$} ", truncate_to_line(name, width)), style),
                (description, DIM),
            ],
            width,
        )
    };
    let overflow_hint =
        (candidates.len() > visible_count).then(|| format!("  … {} in all; ↑ ↓ pick", candidates.len()));
    visible_candidates
        .map(render_row)
        .chain(overflow_hint.map(|overflow_hint| build_truncated_row(&[(&overflow_hint, DIM)], width)))
        .collect()
}

/// Returns the typed prefix, and each candidate's name and description.
fn list_candidates(state: &State) -> Option<(String, Vec<(String, &str)>)> {
    if let Some(prefix) = state.editor.get_command_prefix() {
        let commands = state.commands.iter().filter(|command| command.name.starts_with(prefix) && command.name != "!");
        let names = commands.map(|command| (format!("/{} ", command.name), command.description.as_str()));
        return Some((format!("/{prefix}"), names.collect()));
    }
    let names = state.files.candidates.iter().map(|name| (name.clone(), ""));
    state.editor.get_path_prefix().map(|_| (state.files.replaced_suffix.clone(), names.collect()))
}
