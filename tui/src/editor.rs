//! The prompt editor: a wrapping text area with prompt history.

use agentd_client::text::escape_control_characters;
use crossterm::event::KeyEvent;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Span;
use ratatui::widgets::Widget;
use ratatui_textarea::{CursorMove, TextArea, WrapMode};
use unicode_width::UnicodeWidthStr;

use crate::terminal::Frame;
use crate::text::Row;
use crate::theme;

const MAX_HISTORY_LENGTH: usize = 200;
const LONG_PASTE_LINES: usize = 20;
const MARKER: &str = "> ";
const SCROLLED_MARKER: &str = "↑ ";

pub struct Editor {
    area: TextArea<'static>,
    /// Earlier prompts, oldest first.
    history: Vec<String>,
    /// The index of the displayed history entry, and the draft that it replaced.
    recalled: Option<(usize, String)>,
    /// The placeholder label and full text of each long paste.
    collapsed_pastes: Vec<(String, String)>,
}

impl Editor {
    pub fn new() -> Self {
        let mut area = TextArea::default();
        area.set_wrap_mode(WrapMode::WordOrGlyph);
        area.set_cursor_line_style(theme::PLAIN);
        // The frame positions the cursor, so the text area must not draw one.
        area.set_cursor_style(theme::PLAIN);
        area.set_selection_style(theme::PLAIN.reversed());
        Self { area, history: Vec::new(), recalled: None, collapsed_pastes: Vec::new() }
    }

    pub fn get_text(&self) -> String {
        self.collapsed_pastes
            .iter()
            .fold(self.area.lines().join("\n"), |text, (label, full_text)| text.replace(label, full_text))
    }

    pub fn is_empty(&self) -> bool {
        self.area.is_empty()
    }

    /// Returns the partial command name, if the draft is only a slash command.
    pub fn get_command_prefix(&self) -> Option<&str> {
        let [line] = self.area.lines() else { return None };
        line.strip_prefix('/').filter(|name| !name.contains(' '))
    }

    /// Returns the draft's first line, if it starts with `prefix`.
    pub fn get_first_line_with_prefix(&self, prefix: char) -> Option<&str> {
        Some(self.area.lines().first()?.trim_start()).filter(|line| line.starts_with(prefix))
    }

    pub fn set_text(&mut self, text: &str) {
        self.recalled = None;
        self.collapsed_pastes.clear();
        self.area.clear();
        self.insert_text(text);
    }

    pub fn insert_text(&mut self, text: &str) {
        self.area.insert_str(normalize_input(text));
    }

    /// Replaces `prefix`, which is directly before the cursor, with `completion`.
    pub fn apply_completion(&mut self, prefix: &str, completion: &str) {
        if self.get_command_prefix().is_some() {
            self.area.move_cursor(CursorMove::End);
        }
        for _ in prefix.chars() {
            self.area.delete_char();
        }
        self.insert_text(completion);
    }

    /// Inserts pasted `text`. A long paste is displayed as a label, and sent in full.
    pub fn paste_text(&mut self, text: &str) {
        let text = normalize_input(text);
        let label = format!("[paste {}: {} lines]", self.collapsed_pastes.len() + 1, text.lines().count());
        if text.lines().count() > LONG_PASTE_LINES {
            self.area.insert_str(&label);
            self.collapsed_pastes.push((label, text));
        } else {
            self.area.insert_str(&text);
        }
    }

    /// Returns the partial path, if the cursor is directly after an `@path`.
    pub fn get_path_prefix(&self) -> Option<String> {
        let cursor = self.area.cursor();
        let before: String = self.area.lines()[cursor.0].chars().take(cursor.1).collect();
        let (prefix, path) = before.rsplit_once('@')?;
        if prefix.ends_with(char::is_alphanumeric) { None } else { Some(path.into()) }
    }

    /// Passes `key` to the text area. An edit inside a paste's label expands the paste, which would otherwise be lost.
    pub fn handle_key(&mut self, key: KeyEvent) {
        let before = if self.collapsed_pastes.is_empty() { String::new() } else { self.area.lines().join("\n") };
        self.area.input(key);
        let is_broken =
            |label: &String| before.contains(label) && !self.area.lines().iter().any(|line| line.contains(label));
        if self.collapsed_pastes.iter().any(|(label, _)| is_broken(label)) {
            self.area.undo();
            self.set_text(&self.get_text());
        }
    }

    pub fn delete_to_line_start(&mut self) {
        self.area.delete_line_by_head();
    }

    pub fn add_to_history(&mut self, prompt: &str) {
        if self.history.last().is_none_or(|last| last != prompt) {
            self.history.push(prompt.into());
        }
        if self.recalled.is_none() {
            self.history.drain(..self.history.len().saturating_sub(MAX_HISTORY_LENGTH));
        }
    }

    /// Moves the cursor up. On the top row, shows the previous history entry.
    pub fn move_up(&mut self) {
        let current_index = self.recalled.as_ref().map_or(self.history.len(), |(index, _)| *index);
        if !self.try_move_cursor(CursorMove::Up) && current_index > 0 {
            let draft = self.recalled.take().map_or_else(|| self.get_text(), |(_, draft)| draft);
            self.show_history_entry(current_index - 1, draft);
        }
    }

    /// Shows the latest history entry that contains `query`, and returns whether there is one.
    /// If `continue_search` is true, only entries before the displayed one are searched.
    pub fn search_history(&mut self, query: &str, continue_search: bool) -> bool {
        let (current_index, draft) = self.recalled.clone().unwrap_or_else(|| (self.history.len(), self.get_text()));
        let earlier = if continue_search { &self.history[..current_index] } else { &self.history };
        let query = query.to_lowercase();
        let match_index = earlier.iter().rposition(|prompt| prompt.to_lowercase().contains(&query));
        match match_index {
            Some(match_index) => self.show_history_entry(match_index, draft),
            None if continue_search => {}
            None => self.return_to_draft(),
        }
        match_index.is_some()
    }

    pub fn is_recalling(&self) -> bool {
        self.recalled.is_some()
    }

    pub fn return_to_draft(&mut self) {
        if let Some((_, draft)) = self.recalled.take() {
            self.set_text(&draft);
        }
    }

    /// Moves the cursor down. On the bottom row, shows the next history entry, or the draft after the last entry.
    pub fn move_down(&mut self) {
        if !self.try_move_cursor(CursorMove::Down)
            && let Some((current_index, draft)) = self.recalled.take()
        {
            self.show_history_entry(current_index + 1, draft);
        }
    }

    /// Renders as many rows as the text needs, and scrolls if it needs more than `max_rows`.
    pub fn render_frame(&self, width: usize, max_rows: usize) -> Frame {
        let area = Rect::new(0, 0, width.saturating_sub(MARKER.len()).max(2) as u16, max_rows as u16);
        let mut buffer = Buffer::empty(area);
        self.area.render(area, &mut buffer);
        // The text area does not expose its row count, but maps every row past the end to the last row.
        let is_existing_row = |row: &usize| self.area.screen_to_data(*row, 0) != self.area.screen_to_data(row - 1, 0);
        let height = 1 + (1..max_rows).take_while(is_existing_row).count();
        let cursor = self.area.screen_cursor();
        let top = usize::from(self.area.scroll_offset().0);
        let first_marker = if top == 0 { MARKER } else { SCROLLED_MARKER };
        let get_marker = |y| if y == 0 { Span::styled(first_marker, theme::ACCENT) } else { Span::raw("  ") };
        Frame {
            rows: (0..height as u16).map(|y| read_row(get_marker(y), &buffer, y)).collect(),
            cursor_row: cursor.row.saturating_sub(top).min(height - 1),
            cursor_column: (MARKER.len() + cursor.col).min(width),
            hides_cursor: false,
        }
    }

    /// Returns whether the cursor could move.
    fn try_move_cursor(&mut self, direction: CursorMove) -> bool {
        let before = self.area.cursor();
        self.area.cancel_selection();
        self.area.move_cursor(direction);
        self.area.cursor() != before
    }

    fn show_history_entry(&mut self, index: usize, draft: String) {
        match self.history.get(index).cloned() {
            Some(prompt) => {
                self.set_text("");
                self.paste_text(&prompt);
                self.recalled = Some((index, draft));
            }
            None => self.set_text(&draft),
        }
    }
}

/// Converts line breaks, which terminals paste as CR, to LF, and escapes control characters.
fn normalize_input(text: &str) -> String {
    escape_control_characters(&text.replace("\r\n", "\n").replace('\r', "\n")).into()
}

fn read_row(marker: Span<'static>, buffer: &Buffer, y: u16) -> Row {
    let mut spans = vec![marker];
    let mut x = 0;
    while let Some(cell) = buffer.cell((x, y)) {
        spans.push(Span::styled(cell.symbol().to_owned(), cell.style()));
        x += cell.symbol().width().max(1) as u16;
    }
    while spans.pop_if(|span| span.content == " ").is_some() {}
    spans.into()
}
