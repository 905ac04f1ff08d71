//! Buffers rows for the terminal's scrollback. Written rows cannot be erased, so this module ensures that a reply is
//! written once, whether it arrives as deltas, as an entry or as both.

use super::blocks::Block;
use crate::text::{Markdown, Row};

pub struct Scrollback {
    pub width: usize,
    /// Whether long output and prompts are truncated.
    pub should_fold: bool,
    finished_rows: Vec<Row>,
    reply: Reply,
    last_row_kind: RowKind,
}

#[derive(Default)]
struct Reply {
    /// The raw text received so far.
    text: String,
    markdown: Markdown,
    /// The number of blank rows deferred until the next non-blank row, so that a reply is trimmed at both ends.
    empty_rows: usize,
}

/// The kind of the last row, which determines whether a blank row precedes the next block.
#[derive(Clone, Copy, PartialEq)]
enum RowKind {
    Nothing,
    OpenReply,
    Tool,
    Other,
}

impl Scrollback {
    pub fn new(width: usize, should_fold: bool) -> Self {
        Self { width, should_fold, finished_rows: Vec::new(), reply: Reply::default(), last_row_kind: RowKind::Nothing }
    }

    /// Takes the rows that have been finished since the last call.
    pub fn take_finished_rows(&mut self) -> Vec<Row> {
        self.flush_stable_rows();
        std::mem::take(&mut self.finished_rows)
    }

    /// Renders the reply rows that may still change. Call it after `take_finished_rows`.
    pub fn render_unfinished_rows(&self, width: usize) -> Vec<Row> {
        let rest = self.reply.markdown.render_pending_rows(width);
        if rest.iter().all(is_blank) {
            return Vec::new();
        }
        [vec![Row::default(); self.count_rows_before_reply()], rest].concat()
    }

    pub fn is_empty(&self) -> bool {
        self.last_row_kind == RowKind::Nothing
    }

    pub fn add(&mut self, block: Block) {
        self.flush_stable_rows();
        let kind = if matches!(block, Block::Tool { .. }) { RowKind::Tool } else { RowKind::Other };
        if !matches!((self.last_row_kind, kind), (RowKind::Nothing, _) | (RowKind::Tool, RowKind::Tool)) {
            self.finished_rows.push(Row::default());
        }
        self.finished_rows.extend(block.render_rows(self.width, self.should_fold));
        self.last_row_kind = kind;
    }

    pub fn has_reply(&self) -> bool {
        !self.reply.text.trim().is_empty()
    }

    /// Appends `delta`. Layout is deferred to `take_finished_rows`, so a burst of deltas is laid out once.
    pub fn extend_reply(&mut self, delta: &str) {
        self.reply.text.push_str(delta);
        self.reply.markdown.push(delta);
    }

    /// Sets the reply to `text`, writing only the part that has not been written yet.
    pub fn replace_reply(&mut self, text: &str) {
        match text.strip_prefix(&self.reply.text) {
            Some(delta) => self.extend_reply(delta),
            None if text.trim() == self.reply.text.trim() => {}
            None => {
                self.discard_reply();
                self.extend_reply(text);
            }
        }
    }

    pub fn close_reply(&mut self) {
        self.write_reply(self.reply.markdown.render_pending_rows(self.width));
        self.reply = Reply::default();
        if self.last_row_kind == RowKind::OpenReply {
            self.last_row_kind = RowKind::Other;
        }
    }

    /// Closes a reply that the session discarded, and adds a notice if any of its text was displayed.
    pub fn discard_reply(&mut self) {
        let was_shown = self.has_reply();
        self.close_reply();
        if was_shown {
            self.add(Block::Quiet("the unfinished reply above is void"));
        }
    }

    fn flush_stable_rows(&mut self) {
        let rows = self.reply.markdown.take_final_rows(self.width);
        self.write_reply(rows);
    }

    fn write_reply(&mut self, rows: Vec<Row>) {
        for row in rows {
            if is_blank(&row) {
                self.reply.empty_rows += 1;
                continue;
            }
            self.finished_rows.extend(vec![Row::default(); self.count_rows_before_reply()]);
            self.finished_rows.push(row);
            self.reply.empty_rows = 0;
            self.last_row_kind = RowKind::OpenReply;
        }
    }

    fn count_rows_before_reply(&self) -> usize {
        match self.last_row_kind {
            RowKind::Nothing => 0,
            RowKind::OpenReply => self.reply.empty_rows,
            RowKind::Tool | RowKind::Other => 1,
        }
    }
}

fn is_blank(row: &Row) -> bool {
    row.spans.iter().all(|span| span.content.trim().is_empty())
}
