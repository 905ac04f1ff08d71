//! Terminal modes, input events and size. The terminal is never queried, so no code waits for a response.

mod paint;
mod signals;

use std::io::{self, Write};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crossterm::event::{Event, EventStream, KeyCode, KeyEvent, KeyModifiers};
use futures_util::StreamExt;
use rustix::process::{Signal, kill_current_process_group};

use crate::text::Row;
pub use paint::{Frame, Painter, compute_wrapped_height};
pub use signals::{ExitSignal, ExitSignals, run_ignoring_interrupts};

/// Enables bracketed paste, and the keyboard protocol that distinguishes Shift+Enter from Enter.
/// A terminal ignores modes that it does not support.
const MODES_ON: &str = "\x1b[?2004h\x1b[>1u";
/// Disables those modes and shows the cursor, which the last frame may have hidden.
const MODES_OFF: &str = "\x1b[<u\x1b[?2004l\x1b[?25h";

/// A static, so that the panic hook can read it.
static IS_RAW_MODE: AtomicBool = AtomicBool::new(false);
static IS_ALTERNATE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

/// Holds the terminal in raw mode until it is dropped.
pub struct Terminal {
    painter: Painter,
    events: EventStream,
    stop_requests: tokio::signal::unix::Signal,
    /// The number of unread input bytes that were typed before raw mode was enabled.
    typeahead_bytes: usize,
}

/// A guard for the alternate screen, which does not change the scrollback.
pub struct AlternateScreen<'a> {
    painter: Painter,
    terminal: &'a mut Terminal,
}

impl Size {
    /// The minimum supported size.
    pub const MIN: Self = Self { columns: 40, rows: 10 };

    pub fn clamp_to(self, other: Self) -> Self {
        Self { columns: self.columns.min(other.columns), rows: self.rows.min(other.rows) }
    }

    pub fn current() -> Self {
        match crossterm::terminal::window_size() {
            Ok(size) if size.columns > 0 && size.rows > 0 => {
                Self { columns: size.columns.into(), rows: size.rows.into() }
            }
            _ => Self { columns: 80, rows: 24 },
        }
    }

    /// Returns the width available for text. The last column is reserved for the cursor, and because some
    /// terminals wrap on reaching it.
    pub fn text_width(self) -> usize {
        self.columns.saturating_sub(1).max(1)
    }
}

impl Terminal {
    pub fn open() -> io::Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let previous_hook = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                restore_terminal();
                previous_hook(panic);
            }));
        });
        let stop_requests = signals::listen_for_sigtstp()?;
        let typeahead_bytes = enter_raw_mode()?;
        let has_color = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let mut painter = Painter::new(has_color);
        painter.reset_position();
        Ok(Self { painter, events: EventStream::new(), stop_requests, typeahead_bytes })
    }

    /// Returns the next key, paste or redraw event. This method is cancel-safe.
    pub async fn read_event(&mut self) -> io::Result<Event> {
        match self.read_event_or_sigtstp().await? {
            Some(event) => Ok(event),
            None => self.suspend().map(|()| Event::FocusGained),
        }
    }

    async fn read_event_or_sigtstp(&mut self) -> io::Result<Option<Event>> {
        let event = tokio::select! {
            event = self.events.next() => event.ok_or(io::ErrorKind::UnexpectedEof)??,
            _ = self.stop_requests.recv() => return Ok(None),
        };
        Ok(Some(match event {
            Event::Key(key) if self.typeahead_bytes > 0 => {
                self.typeahead_bytes =
                    self.typeahead_bytes.saturating_sub(key.code.as_char().map_or(1, char::len_utf8));
                Event::Key(normalize_typeahead_key(key))
            }
            event => event,
        }))
    }

    /// Adds `finished` to the scrollback, and draws `live` below it.
    pub fn draw(&mut self, finished: &[Row], live: Frame, size: Size) -> io::Result<()> {
        write_stdout(&self.painter.paint(finished, live, size))
    }

    fn erase_frame(&mut self) -> io::Result<()> {
        self.draw(&[], Frame::default(), Size::current())
    }

    pub fn enter_alternate_screen(&mut self) -> io::Result<AlternateScreen<'_>> {
        self.erase_frame()?;
        enter_alternate_screen()
            .map(|()| AlternateScreen { painter: self.painter.for_alternate_screen(), terminal: self })
    }

    /// Stops the job as Ctrl+Z does in a shell, and returns when it is continued.
    pub fn suspend(&mut self) -> io::Result<()> {
        self.painter.reset_position();
        Ok(self.run_in_cooked_mode(|| kill_current_process_group(Signal::TSTP))??)
    }

    /// Restores the terminal's original modes while `action` runs.
    pub fn run_in_cooked_mode<T>(&mut self, action: impl FnOnce() -> T) -> io::Result<T> {
        self.erase_frame()?;
        restore_terminal();
        let result = signals::run_stoppable(action);
        self.typeahead_bytes = enter_raw_mode()?;
        Ok(result)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // After a panic the cursor is below its message, which must not be erased.
        if IS_RAW_MODE.load(Ordering::SeqCst) {
            // `drop` cannot report an error, and the terminal may already be closed.
            let _ = self.erase_frame();
        }
        restore_terminal();
    }
}

impl AlternateScreen<'_> {
    pub async fn read_event(&mut self) -> io::Result<Event> {
        match self.terminal.read_event_or_sigtstp().await? {
            Some(event) => Ok(event),
            None => self.suspend().map(|()| Event::FocusGained),
        }
    }

    pub fn suspend(&mut self) -> io::Result<()> {
        self.leave_screen();
        self.terminal.suspend().and_then(|()| enter_alternate_screen())
    }

    pub fn draw(&mut self, frame: Frame, size: Size) -> io::Result<()> {
        write_stdout(&self.painter.paint(&[], frame, size))
    }

    fn leave_screen(&mut self) {
        // A terminal that has no alternate screen would keep the last frame.
        if IS_ALTERNATE.load(Ordering::SeqCst) {
            // A write error means that the terminal is closed, so there is nothing to erase.
            let _ = self.draw(Frame::default(), Size::current());
        }
        leave_alternate_screen();
    }
}

impl Drop for AlternateScreen<'_> {
    fn drop(&mut self) {
        self.leave_screen();
    }
}

fn enter_alternate_screen() -> io::Result<()> {
    IS_ALTERNATE.store(true, Ordering::SeqCst);
    write_stdout("\x1b[?1049h\x1b[H")
}

fn leave_alternate_screen() {
    if IS_ALTERNATE.swap(false, Ordering::SeqCst) {
        // A write error means that the terminal is closed, so there is nothing to restore.
        let _ = write_stdout("\x1b[?1049l");
    }
}

/// Enables raw mode, and returns the number of input bytes that were already pending.
fn enter_raw_mode() -> io::Result<usize> {
    crossterm::terminal::enable_raw_mode()?;
    let pending_bytes = rustix::io::ioctl_fionread(io::stdin()).unwrap_or(0);
    IS_RAW_MODE.store(true, Ordering::SeqCst);
    if let Err(error) = write_stdout(MODES_ON) {
        restore_terminal();
        return Err(error);
    }
    Ok(pending_bytes as usize)
}

fn restore_terminal() {
    leave_alternate_screen();
    if IS_RAW_MODE.swap(false, Ordering::SeqCst) {
        // A write error means that the terminal is closed, so there is nothing to restore.
        let _ = write_stdout(MODES_OFF);
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

/// Before raw mode, the kernel stores Enter as a line feed (Ctrl+J), and Linux stores Ctrl+D as NUL (Ctrl+Space).
fn normalize_typeahead_key(key: KeyEvent) -> KeyEvent {
    match (key.modifiers, key.code) {
        (KeyModifiers::CONTROL, KeyCode::Char('j')) => KeyCode::Enter.into(),
        (KeyModifiers::CONTROL, KeyCode::Char(' ')) => KeyEvent::new(KeyCode::Char('d'), KeyModifiers::CONTROL),
        _ => key,
    }
}

fn write_stdout(output: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(output.as_bytes())?;
    stdout.flush()
}
