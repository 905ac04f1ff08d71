//! Handles the signals that would otherwise terminate or stop the client without restoring the terminal.

use std::ffi::c_int;
use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct ExitSignals {
    requests: [Signal; 3],
    hangup: Signal,
}

pub enum ExitSignal {
    Requested,
    /// The terminal is closed, so nothing more can be printed.
    Hangup,
}

impl ExitSignals {
    pub fn listen() -> io::Result<Self> {
        let requests =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::quit())?];
        Ok(Self { requests, hangup: signal(SignalKind::hangup())? })
    }

    pub async fn next(&mut self) -> ExitSignal {
        let [terminate, interrupt, quit] = &mut self.requests;
        tokio::select! {
            _ = terminate.recv() => ExitSignal::Requested,
            _ = interrupt.recv() => ExitSignal::Requested,
            _ = quit.recv() => ExitSignal::Requested,
            _ = self.hangup.recv() => ExitSignal::Hangup,
        }
    }
}

pub fn listen_for_sigtstp() -> io::Result<Signal> {
    signal(SignalKind::from_raw(libc::SIGTSTP))
}

/// Runs `action` with the default SIGTSTP disposition. SIGSTOP is not a substitute, because it also stops a process
/// that no shell can continue.
pub fn run_stoppable<T>(action: impl FnOnce() -> T) -> T {
    with_handler(libc::SIGTSTP, None, action)
}

/// Runs `action` with no-op handlers for SIGINT and SIGQUIT, so that only its child process reacts to them.
/// The child would inherit `SIG_IGN`, but does not inherit a handler.
pub fn run_ignoring_interrupts<T>(action: impl FnOnce() -> T) -> T {
    extern "C" fn ignore_signal(_: c_int) {}
    with_handler(libc::SIGINT, Some(ignore_signal), || with_handler(libc::SIGQUIT, Some(ignore_signal), action))
}

/// Runs `action` with `handler` installed for `signal`. `None` selects the default disposition.
#[expect(unsafe_code, reason = "Tokio cannot unregister a signal handler")]
fn with_handler<T>(signal: c_int, handler: Option<extern "C" fn(c_int)>, action: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed `sigaction` is valid, and each installed action is the default, a no-op handler,
    // or the one that the system returned.
    let swap_action = |new_action: libc::sigaction| unsafe {
        let mut previous = std::mem::zeroed();
        libc::sigaction(signal, &new_action, &mut previous);
        previous
    };
    // SAFETY: a zeroed `sigaction` is valid.
    let mut new_action: libc::sigaction = unsafe { std::mem::zeroed() };
    new_action.sa_sigaction = handler.map_or(libc::SIG_DFL, |handler| handler as usize);
    let original_action = swap_action(new_action);
    let result = action();
    swap_action(original_action);
    result
}
