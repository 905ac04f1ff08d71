//! The dashboard's full-screen view of a session's changes.

use agentd_client::{Client, Error as ClientError};
use agentd_proto::v1;
use crossterm::event::KeyCode;

use crate::terminal::{Frame, Size};
use crate::text::{Row, build_truncated_row, get_diff_style};
use crate::theme::{BOLD, DIM, WARNING};

const MAX_PATCH_BYTES: usize = 4 << 20;

pub struct DiffView {
    pub session: String,
    summary: String,
    lines: Vec<String>,
    top_index: usize,
}

impl DiffView {
    pub async fn fetch(client: &Client, session: String) -> Result<Self, ClientError> {
        let caller = Some(agentd_client::get_caller()?);
        let request = v1::DiffRequest { caller, target: session.clone(), patch: true, ..Default::default() };
        let mut parts = client.changes().diff(request).await?.into_inner();
        let mut diff = v1::DiffPart::default();
        while let Some(part) = parts.message().await? {
            if diff.patch.len() <= MAX_PATCH_BYTES {
                diff.patch.extend(part.patch);
            }
            diff.notes.extend(part.notes);
            diff.summary = part.summary;
        }
        if diff.patch.len() > MAX_PATCH_BYTES {
            diff.notes.push(format!("The patch is truncated; `agent diff {session}` prints all of it."));
        }
        let mut lines = diff.notes;
        lines.extend(String::from_utf8_lossy(&diff.patch).lines().map(Into::into));
        Ok(Self { session, summary: diff.summary.unwrap_or_default().to_string(), lines, top_index: 0 })
    }

    /// Scrolls for a navigation key, and ignores any other.
    pub fn handle_key(&mut self, key: KeyCode, size: Size) {
        let page_size = get_page_size(size);
        let top_index = match key {
            KeyCode::Up | KeyCode::Char('k') => self.top_index.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.top_index + 1,
            KeyCode::PageUp | KeyCode::Char('b') => self.top_index.saturating_sub(page_size),
            KeyCode::PageDown | KeyCode::Char(' ') => self.top_index + page_size,
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => usize::MAX,
            _ => self.top_index,
        };
        self.top_index = top_index.min(self.lines.len().saturating_sub(page_size));
    }

    /// `message` replaces the key hints, unless it is empty.
    pub fn render_frame(&self, message: &str, has_worktree: bool, size: Size) -> Frame {
        let width = size.text_width();
        let mut rows = vec![build_truncated_row(&[(&format!("{}: {}", self.session, self.summary), BOLD)], width)];
        let visible_lines = self.lines.iter().skip(self.top_index).take(get_page_size(size));
        rows.extend(visible_lines.map(|line| build_truncated_row(&[(line, get_diff_style(line))], width)));
        rows.resize(size.rows.saturating_sub(1), Row::default());
        let footer = match (message, has_worktree) {
            ("", true) => ("a apply  x discard  Space next page  q back", DIM),
            ("", false) => ("Space next page  q back", DIM),
            _ => (message, WARNING),
        };
        let cursor_row = rows.len();
        rows.push(build_truncated_row(&[footer], width));
        Frame { rows, cursor_row, ..Frame::default() }
    }
}

/// Returns the number of rows between the heading and the footer.
fn get_page_size(size: Size) -> usize {
    size.rows.saturating_sub(2).max(1)
}
