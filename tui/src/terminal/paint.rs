//! Converts rows to escape sequences. Every move is relative to the cursor, so the live region can have any position
//! and height, and the rows above it are never modified.

use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Span;

use super::Size;
use crate::text::Row;

/// Begins a synchronized update, and hides the cursor for terminals that do not support those.
const BEGIN_UPDATE: &str = "\x1b[?2026h\x1b[?25l";
const END_UPDATE: &str = "\x1b[?2026l";
const SHOW_CURSOR: &str = "\x1b[?25h";
/// Live rows are truncated instead of wrapped, so that their count is correct even if the reported width is stale.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";
/// Erases from the second column, because tmux treats an erase from the top left as a clear, and copies the screen
/// to its history.
const ERASE_DOWN: &str = "\r\x1b[C\x1b[J\r\x1b[2K";

/// The live region.
#[derive(Default, PartialEq)]
pub struct Frame {
    pub rows: Vec<Row>,
    pub cursor_row: usize,
    pub cursor_column: usize,
    pub hides_cursor: bool,
}

pub struct Painter {
    last_frame: Frame,
    size: Option<Size>,
    /// How many empty rows a shell or a resize may have left below the live region.
    rows_below: usize,
    has_color: bool,
}

impl Frame {
    /// Draws the cursor in reverse video, and hides the real cursor at the frame's top left. A terminal keeps the real
    /// cursor on the same text during a resize, so the next frame can erase this one without the new size, which tmux
    /// reports up to 250 ms late.
    pub fn into_anchored(mut self) -> Self {
        if let Some(row) = self.rows.get_mut(self.cursor_row) {
            let padding = (self.cursor_column + 1).saturating_sub(row.width());
            row.spans.extend(std::iter::repeat_n(Span::raw(" "), padding));
            let mut end = 0;
            let under_cursor = row.spans.iter_mut().find(|span| {
                end += span.width();
                end > self.cursor_column
            });
            if let Some(span) = under_cursor {
                span.style = span.style.reversed();
            }
        }
        Self { rows: self.rows, hides_cursor: true, ..Self::default() }
    }
}

/// Returns the height of `rows` after a terminal wraps them to `columns`.
pub fn compute_wrapped_height<'a>(rows: impl IntoIterator<Item = &'a Row>, columns: usize) -> usize {
    rows.into_iter().map(|row| row.width().div_ceil(columns).max(1)).sum()
}

impl Painter {
    pub fn new(has_color: bool) -> Self {
        Self { last_frame: Frame::default(), size: None, rows_below: 0, has_color }
    }

    /// Creates a painter with the same color setting and no previous frame.
    pub fn for_alternate_screen(&self) -> Self {
        Self::new(self.has_color)
    }

    /// Records that the next frame starts where a shell left the cursor, which may be the top of the screen.
    pub fn reset_position(&mut self) {
        self.rows_below = u16::MAX.into();
    }

    /// Returns the output that replaces the last frame with `finished` and `live`. It is empty if nothing would change.
    pub fn paint(&mut self, finished: &[Row], live: Frame, size: Size) -> String {
        if finished.is_empty() && live == self.last_frame && Some(size) == self.size {
            return String::new();
        }
        let mut output = String::from(BEGIN_UPDATE);
        output += &format_cursor_move(self.count_rows_above_cursor(size.columns), 'A');
        output += ERASE_DOWN;
        output += &format_cursor_move(self.compute_downward_shift(finished, &live, size), 'B');
        for row in finished {
            self.write_row(row, &mut output);
            output += "\r\n";
        }
        // Scrolling happens while the rows are empty, so no text scrolls off if the reported height is stale.
        let later_rows = live.rows.len().saturating_sub(1);
        output += &"\n".repeat(later_rows);
        output += &format_cursor_move(later_rows, 'A');
        output += WRAP_OFF;
        for (index, row) in live.rows.iter().enumerate() {
            output += if index > 0 { "\r\x1b[B" } else { "" };
            self.write_row(row, &mut output);
        }
        output += &format_cursor_move(later_rows.saturating_sub(live.cursor_row), 'A');
        output += "\r";
        output += WRAP_ON;
        output += &format_cursor_move(live.cursor_column, 'C');
        output += if live.hides_cursor { "" } else { SHOW_CURSOR };
        self.last_frame = live;
        self.size = Some(size);
        output + END_UPDATE
    }

    /// Returns how many rows to move the live region down. When a resize wraps rows, tmux moves the top rows into its
    /// history, even if the bottom rows are empty. History cannot be erased, so the region must not be near the top.
    fn compute_downward_shift(&mut self, finished: &[Row], live: &Frame, size: Size) -> usize {
        let wrapped_row_count =
            compute_wrapped_height(&self.last_frame.rows, size.columns) - self.last_frame.rows.len();
        let below = (self.rows_below + wrapped_row_count + size.rows).saturating_sub(self.size.unwrap_or(size).rows);
        self.rows_below = below.saturating_sub(finished.len());
        let excess =
            (self.rows_below + compute_wrapped_height(&live.rows, Size::MIN.columns)).saturating_sub(size.rows);
        let shift = if live.rows.is_empty() { 0 } else { excess.min(self.rows_below) };
        // A move down stops at the last row.
        let max_shift = size.rows.saturating_sub(finished.len() + live.rows.len());
        self.rows_below = if shift > max_shift { 0 } else { self.rows_below - shift };
        shift.min(max_shift)
    }

    /// Includes the extra rows that wrapping added if the terminal was narrowed to `columns`.
    fn count_rows_above_cursor(&self, columns: usize) -> usize {
        let Frame { rows, cursor_row, cursor_column, .. } = &self.last_frame;
        let above = compute_wrapped_height(rows.iter().take(*cursor_row), columns);
        let last_column = rows.get(*cursor_row).map_or(0, |row| row.width().saturating_sub(1));
        above + last_column.min(*cursor_column) / columns
    }

    fn write_row(&self, row: &Row, output: &mut String) {
        for span in &row.spans {
            match self.format_sgr_codes(span.style).as_str() {
                "" => *output += &span.content,
                codes => *output += &format!("\x1b[{codes}m{}\x1b[0m", span.content),
            }
        }
    }

    fn format_sgr_codes(&self, style: Style) -> String {
        let color = match style.fg {
            _ if !self.has_color => None,
            Some(Color::Red) => Some("31"),
            Some(Color::Green) => Some("32"),
            Some(Color::Magenta) => Some("35"),
            Some(Color::Cyan) => Some("36"),
            _ => None,
        };
        let modifiers = [
            (Modifier::BOLD, "1"),
            (Modifier::DIM, "2"),
            (Modifier::ITALIC, "3"),
            (Modifier::UNDERLINED, "4"),
            (Modifier::REVERSED, "7"),
        ];
        let modifiers = modifiers.into_iter().filter(|(modifier, _)| style.add_modifier.contains(*modifier));
        modifiers.map(|(_, code)| code).chain(color).collect::<Vec<_>>().join(";")
    }
}

/// Returns an empty string for a `count` of 0, which terminals would interpret as 1.
fn format_cursor_move(count: usize, direction: char) -> String {
    if count == 0 { String::new() } else { format!("\x1b[{count}{direction}") }
}
