//! The pager: the full, unfolded history on the alternate screen. Older entries are fetched on demand.

use agentd_client::Client;
use agentd_proto::v1::{self, entry};
use crossterm::event::{Event as Input, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use ratatui::text::Span;
use tokio::sync::watch;

use super::feed;
use crate::Error;
use crate::terminal::{Frame, Size, Terminal};
use crate::text::{Row, build_truncated_row};
use crate::theme::{DIM, PLAIN, WARNING};

const INITIAL_PAGE_SIZE: u32 = 100;
const MAX_PAGE_SIZE: u32 = 12_800;

pub struct Pager {
    size: Size,
    /// Newest first, so that loading older rows does not change existing indices.
    rows: Vec<Row>,
    /// The index of the screen's last row. It may exceed the number of loaded rows.
    bottom_index: usize,
    /// The sequence number of the oldest loaded entry.
    first_seq: Option<u64>,
    page_size: u32,
    query: String,
    is_typing: bool,
    /// The row index from which a pending search continues towards older rows.
    search_index: Option<usize>,
    match_index: Option<usize>,
    search_status: &'static str,
    notification: &'static str,
}

/// Runs the pager until the user closes it. `notification` supplies status text about new session activity.
pub async fn run(
    terminal: &mut Terminal,
    client: Client,
    session: String,
    mut notification: watch::Receiver<&'static str>,
) -> Result<(), Error> {
    let mut screen = terminal.enter_alternate_screen()?;
    let mut pager = Pager::new(Size::current());
    loop {
        // The size is polled, because no resize event arrives while the process is suspended.
        if Size::current() != pager.size {
            pager.resize(Size::current());
        }
        screen.draw(pager.render_frame(), pager.size)?;
        tokio::select! {
            biased;
            input = screen.read_event() => match input? {
                Input::Key(key) if key == KeyEvent::new(KeyCode::Char('z'), KeyModifiers::CONTROL) => {
                    screen.suspend()?;
                }
                Input::Key(key) if key.kind != KeyEventKind::Release && !pager.handle_key(key) => return Ok(()),
                Input::Paste(text) if pager.is_typing => pager.query += &text,
                _ => {}
            },
            Ok(()) = notification.changed(), if pager.get_next_request().is_none() => {
                pager.notification = *notification.borrow();
            }
            Some(page) = fetch_page(&client, &session, pager.get_next_request()) => pager.add_older_entries(page?),
        }
    }
}

async fn fetch_page(
    client: &Client,
    session: &str,
    request: Option<v1::LogRequest>,
) -> Option<Result<Vec<v1::Entry>, Error>> {
    let request = v1::LogRequest { session: session.into(), ..request? };
    let read = async {
        let mut pages = client.sessions().log(request).await?.into_inner();
        let mut entries = Vec::new();
        while let Some(page) = pages.message().await? {
            entries.extend(page.entries);
        }
        Ok::<_, agentd_client::Error>(entries)
    };
    Some(read.await.map_err(Error::from))
}

impl Pager {
    pub fn new(size: Size) -> Self {
        Self {
            size,
            rows: Vec::new(),
            bottom_index: 0,
            first_seq: None,
            page_size: INITIAL_PAGE_SIZE,
            query: String::new(),
            is_typing: false,
            search_index: None,
            match_index: None,
            search_status: "",
            notification: "",
        }
    }

    pub fn get_next_request(&self) -> Option<v1::LogRequest> {
        let needs_more_rows =
            self.search_index.is_some() || self.bottom_index.saturating_add(self.height() * 2) > self.rows.len();
        let request = v1::LogRequest { tail: Some(self.page_size), before_seq: self.first_seq, ..Default::default() };
        (needs_more_rows && !self.is_fully_loaded()).then_some(request)
    }

    pub fn add_older_entries(&mut self, mut entries: Vec<v1::Entry>) {
        // Leading tool results are dropped here and loaded with the next page, which has their calls.
        let is_start = |entry: &v1::Entry| {
            entry.seq == 1 || matches!(entry.kind, Some(entry::Kind::Prompt(_) | entry::Kind::Reply(_)))
        };
        entries.drain(..entries.iter().position(is_start).unwrap_or(0));
        self.first_seq = Some(entries.first().map_or(1, |entry| entry.seq));
        self.page_size = (self.page_size * 2).min(MAX_PAGE_SIZE);
        if !self.rows.is_empty() {
            self.rows.push(Row::default());
        }
        self.rows.extend(feed::render_unfolded_entries(entries, self.size).into_iter().rev());
        self.advance_search();
    }

    /// Returns whether the pager stays open.
    pub fn handle_key(&mut self, key: KeyEvent) -> bool {
        let height = self.height() as isize;
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        let was_loading = self.search_index.take().is_some() || self.bottom_index > self.get_max_bottom_index();
        self.search_status = "";
        self.bottom_index = self.bottom_index.min(self.get_max_bottom_index());
        let mut scroll_delta = 0;
        match key.code {
            KeyCode::Char('c' | 'd' | 'o') if is_control => return false,
            KeyCode::Char(character) if self.is_typing => self.query.push(character),
            KeyCode::Backspace if self.is_typing => self.is_typing = self.query.pop().is_some(),
            KeyCode::Esc if self.is_typing || was_loading => self.is_typing = false,
            KeyCode::Enter if self.is_typing => {
                self.is_typing = false;
                self.search_index = Some(self.bottom_index);
            }
            KeyCode::Esc | KeyCode::Char('q') => return false,
            KeyCode::Char('/' | '?') => {
                self.is_typing = true;
                self.query.clear();
                self.match_index = None;
            }
            KeyCode::Char('n') => {
                self.search_index = Some(self.get_visible_match().map_or(self.bottom_index, |index| index + 1))
            }
            KeyCode::Char('N') => {
                let below = 0..self.get_visible_match().unwrap_or(self.bottom_index);
                self.show_match(below.rev().find(|index| self.is_match(*index)), "no later match");
            }
            KeyCode::Up | KeyCode::Char('k') => scroll_delta = 1,
            KeyCode::Down | KeyCode::Enter | KeyCode::Char('j') => scroll_delta = -1,
            KeyCode::PageUp | KeyCode::Char('b') => scroll_delta = height,
            KeyCode::PageDown | KeyCode::Char(' ' | 'f') => scroll_delta = -height,
            KeyCode::Home | KeyCode::Char('g') => self.bottom_index = usize::MAX,
            KeyCode::End | KeyCode::Char('G') => self.reset(self.size, 0),
            _ => {}
        }
        self.bottom_index = self.bottom_index.saturating_add_signed(scroll_delta);
        self.advance_search();
        true
    }

    pub fn render_frame(&self) -> Frame {
        let bottom_index = self.bottom_index.min(self.get_max_bottom_index());
        let width = self.size.text_width();
        let render_row =
            |index| if self.is_match(index) { self.highlight_row(index) } else { self.rows[index].clone() };
        let mut rows: Vec<_> =
            (bottom_index..self.rows.len().min(bottom_index + self.height())).rev().map(render_row).collect();
        rows.resize(self.height(), Row::default());
        let key_hints = if width < 60 {
            "q back  / find  n N  ↑↓ g G"
        } else {
            "q back  / find  n earlier  N later  ↑ ↓ PgUp PgDn  g start  G end"
        };
        let status_row = if self.is_typing {
            build_truncated_row(&[("/", PLAIN), (&self.query, PLAIN)], width)
        } else if self.search_index.is_some() || self.bottom_index > self.get_max_bottom_index() {
            build_truncated_row(&[("loading (Esc stops)", DIM)], width)
        } else if self.search_status.is_empty() {
            build_truncated_row(&[(self.notification, WARNING), (key_hints, DIM)], width)
        } else {
            build_truncated_row(&[(self.search_status, WARNING)], width)
        };
        let (cursor_row, cursor_column) = (rows.len(), status_row.width());
        Frame { rows: [rows, vec![status_row]].concat(), cursor_row, cursor_column, ..Frame::default() }
    }

    /// A width change discards the rows, because they must be wrapped again.
    fn resize(&mut self, size: Size) {
        if size.columns != self.size.columns {
            self.reset(size, self.bottom_index.saturating_mul(self.size.columns) / size.columns);
        }
        self.size = size;
    }

    fn reset(&mut self, size: Size, bottom_index: usize) {
        *self = Self { bottom_index, query: std::mem::take(&mut self.query), ..Self::new(size) };
    }

    /// Advances a pending search and clamps the scroll position, using the loaded rows.
    fn advance_search(&mut self) {
        if let Some(from) = self.search_index.take()
            && !self.query.is_empty()
        {
            match (from..self.rows.len()).find(|index| self.is_match(*index)) {
                None if !self.is_fully_loaded() => self.search_index = Some(self.rows.len()),
                None if self.match_index.is_none() => {
                    self.show_match((0..self.rows.len()).rfind(|index| self.is_match(*index)), "no match")
                }
                match_index => self.show_match(match_index, "no earlier match"),
            }
        }
        if self.is_fully_loaded() {
            self.bottom_index = self.bottom_index.min(self.get_max_bottom_index());
        }
    }

    fn show_match(&mut self, match_index: Option<usize>, no_match_message: &'static str) {
        match match_index {
            Some(index) => {
                self.match_index = match_index;
                self.bottom_index = index.saturating_sub(self.height() / 2);
            }
            None => self.search_status = no_match_message,
        }
    }

    /// Returns whether a case-insensitive match starts in row `index`. The match may continue in the next row.
    fn is_match(&self, index: usize) -> bool {
        if self.query.is_empty() {
            return false;
        }
        let get_text = |index: usize| self.rows[index].to_string().to_lowercase();
        let row_text = get_text(index);
        let next_text = index.checked_sub(1).map(get_text).unwrap_or_default();
        let find_query =
            |separator| format!("{row_text}{separator}{}", next_text.trim_start()).find(&self.query.to_lowercase());
        [" ", ""].into_iter().filter_map(find_query).any(|offset| offset < row_text.len())
    }

    fn highlight_row(&self, index: usize) -> Row {
        let style = if self.match_index == Some(index) { PLAIN.reversed() } else { PLAIN.underlined() };
        self.rows[index].spans.iter().map(|span| Span::styled(span.content.clone(), span.style.patch(style))).collect()
    }

    fn get_visible_match(&self) -> Option<usize> {
        self.match_index.filter(|index| (self.bottom_index..self.bottom_index + self.height()).contains(index))
    }

    fn is_fully_loaded(&self) -> bool {
        self.first_seq == Some(1)
    }

    fn height(&self) -> usize {
        self.size.rows.saturating_sub(1).max(1)
    }

    fn get_max_bottom_index(&self) -> usize {
        self.rows.len().saturating_sub(self.height())
    }
}
