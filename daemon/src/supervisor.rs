//! systemd socket activation and status notifications. Without systemd, these functions do nothing.

use std::os::unix::net::UnixListener;

#[cfg(target_os = "linux")]
use sd_notify::NotifyState;

/// Returns the listening socket that the service manager passed to this process, if any.
pub fn take_inherited_socket() -> std::io::Result<Option<UnixListener>> {
    #[cfg(target_os = "linux")]
    return listenfd::ListenFd::from_env().take_unix_listener(0);
    #[cfg(not(target_os = "linux"))]
    Ok(None)
}

pub fn notify_ready() {
    #[cfg(target_os = "linux")]
    send_state(NotifyState::Ready);
}

pub fn notify_watchdog() {
    #[cfg(target_os = "linux")]
    if sd_notify::watchdog_enabled().is_some() {
        send_state(NotifyState::Watchdog);
    }
}

pub fn notify_stopping() {
    #[cfg(target_os = "linux")]
    send_state(NotifyState::Stopping);
}

#[cfg(target_os = "linux")]
fn send_state(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!(%error, "cannot notify the service manager");
    }
}
