//! Runs a program on a pseudo-terminal, with an emulator that renders its output.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::{WAIT_TIMEOUT, wait_until};

const SCROLLBACK_LINES: usize = 10_000;

pub struct Terminal {
    screen: Arc<(Mutex<vt100::Parser>, Condvar)>,
    changed_at: Arc<Mutex<Instant>>,
    input_writer: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    _master: Box<dyn MasterPty + Send>,
}

impl Terminal {
    /// Runs `command` with exactly the variables that it sets.
    pub fn spawn(command: &Command, cols: u16, rows: u16) -> Self {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        builder.cwd(command.get_current_dir().unwrap());
        builder.env_clear();
        builder.env("TERM", "xterm-256color");
        for (name, value) in command.get_envs() {
            builder.env(name, value.unwrap());
        }
        let pty = native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        let child = pty.slave.spawn_command(builder).unwrap();
        let screen = Arc::new((
            Mutex::new(vt100::Parser::new(rows.try_into().unwrap(), cols.try_into().unwrap(), SCROLLBACK_LINES)),
            Condvar::new(),
        ));
        let mut output_reader = pty.master.try_clone_reader().unwrap();
        let reader_screen = screen.clone();
        let changed_at = Arc::new(Mutex::new(Instant::now()));
        let reader_changed_at = changed_at.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(byte_count @ 1..) = output_reader.read(&mut buffer) {
                reader_screen.0.lock().process(&buffer[..byte_count]);
                *reader_changed_at.lock() = Instant::now();
                reader_screen.1.notify_all();
            }
        });
        Self { screen, changed_at, child, input_writer: pty.master.take_writer().unwrap(), _master: pty.master }
    }

    /// Sends raw keys: `\r` is Enter, `\x04` is Ctrl+D and `\x1b` is Esc.
    pub fn send_keys(&mut self, keys: &str) {
        self.input_writer.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line and presses Enter.
    pub fn send_line(&mut self, line: &str) {
        self.send_keys(&format!("{line}\r"));
    }

    /// Returns the scrollback and the screen, one line for each row.
    pub fn read_text(&self) -> String {
        render_all_rows(&mut self.screen.0.lock())
    }

    /// Blocks until `text` is on the screen. This is faster than [`Self::wait_for_text`], which also reads the scrollback.
    #[track_caller]
    pub fn wait_for_screen_text(&self, text: &str) {
        let mut parser = self.screen.0.lock();
        self.screen.1.wait_while_for(&mut parser, |parser| !parser.screen().contents().contains(text), WAIT_TIMEOUT);
        assert!(
            parser.screen().contents().contains(text),
            "timed out waiting for {text:?} in:\n{}",
            parser.screen().contents()
        );
    }

    pub fn changed_at(&self) -> Instant {
        *self.changed_at.lock()
    }

    /// Blocks for up to `duration`, and returns whether the program wrote nothing in that time.
    pub fn is_silent_for(&self, duration: std::time::Duration) -> bool {
        self.screen.1.wait_for(&mut self.screen.0.lock(), duration).timed_out()
    }

    /// Blocks until `text` is on the screen or in the scrollback.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        let mut parser = self.screen.0.lock();
        self.screen.1.wait_while_for(&mut parser, |parser| !render_all_rows(parser).contains(text), WAIT_TIMEOUT);
        let rendered_text = render_all_rows(&mut parser);
        assert!(rendered_text.contains(text), "timed out waiting for {text:?} in:\n{rendered_text}");
    }

    #[track_caller]
    pub fn wait_for_exit_code(&mut self) -> u32 {
        wait_until("the program to exit", || self.child.try_wait().unwrap()).exit_code()
    }
}

fn render_all_rows(parser: &mut vt100::Parser) -> String {
    let screen = parser.screen_mut();
    let width = screen.size().1.get();
    screen.set_scrollback(usize::MAX);
    let mut rows = Vec::new();
    for offset in (1..=screen.scrollback()).rev() {
        screen.set_scrollback(offset);
        rows.extend(screen.rows(0, width).next());
    }
    screen.set_scrollback(0);
    rows.extend(screen.rows(0, width));
    rows.join("\n")
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // The child may exit first, and `drop` must not panic.
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
