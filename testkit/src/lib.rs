//! Test support: a mock model server, a temporary daemon and a virtual terminal. All servers listen on loopback.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod auth_server;
mod environment;
mod fault_injector;
mod model;
mod mutation;
mod strict;
mod terminal;

use std::io::Write;
use std::time::{Duration, Instant};

pub use agentd_harness::confine::is_available as can_confine;
pub use auth_server::{AuthServer, Fault, RefreshPhase, send_get_request};
pub use environment::{Output, TestEnvironment};
pub use fault_injector::FaultInjector;
pub use model::{Latch, ModelServer, ReceivedRequest, Reply};
pub use mutation::generate_mutations;
pub use strict::{Answer, Provider, Rejection, Rule, StrictMode, Violation};
pub use terminal::Terminal;

/// The timeout of every wait in a test. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Polls `poll` until it returns a value, for conditions that have no event, such as a process exit.
/// Panics with `description` after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started_at = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(started_at.elapsed() < WAIT_TIMEOUT, "timed out waiting for {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns `is_met`, and reports an unmet prerequisite so that no test is skipped silently.
///
/// # Panics
///
/// If `is_met` is false and the environment has `CI=true`, because CI must run every test.
#[track_caller]
#[must_use]
pub fn check_prerequisite(name: &str, is_met: bool) -> bool {
    if is_met {
        return true;
    }
    let thread = std::thread::current();
    let test_name = thread.name().unwrap_or("a test");
    let is_ci = std::env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!is_ci, "{test_name} needs {name}, and CI=true does not allow skipping it");
    // The test harness captures `eprintln!`, but not a direct write to stderr.
    let message = format!("skipped: {test_name} needs {name}\n");
    std::io::stderr().write_all(message.as_bytes()).unwrap();
    false
}
