//! Integration tests that use the real binaries, socket and store.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod academy;
mod approvals;
mod backup;
mod budget;
mod catalog;
mod changes;
mod children;
mod compaction;
mod confinement;
mod consolidate;
mod context;
#[cfg(target_os = "linux")]
mod crashes;
mod daemon;
mod dashboard;
mod decks;
#[cfg(target_os = "linux")]
mod disk;
mod extensions;
#[cfg(target_os = "linux")]
mod file_metadata;
mod files;
mod grading;
mod histories;
mod history;
mod images;
mod inbox;
mod key_resolution;
mod keys;
mod limits;
mod logs;
mod manual;
mod networks;
mod overwrites;
mod policies;
mod presets;
mod protocols;
mod python;
mod recurring;
mod refine;
mod repairs;
mod replies;
mod retention;
mod retries;
mod rewind;
mod schedule;
mod service;
mod sessions;
mod settings;
mod shell;
mod sign_in;
mod strict_rules;
mod tmux;
mod tui;
mod turns;
mod watch;
mod worktrees;

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::Value;

const AGENT: &str = env!("CARGO_BIN_EXE_agent");

/// Creates a test environment with the mock model and a session named `s`.
fn create_env_with_session() -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.run_ok(&["new", "--name", "s"]);
    env
}

/// Makes the model of session `s` call `tool` once, and returns the `toolResult` entry.
fn call_tool(env: &TestEnvironment, tool: &str, arguments: Value) -> Value {
    env.model.enqueue_replies([Reply::tool_call(tool, arguments), Reply::text("done")]);
    env.send_and_wait("s", "go");
    env.read_entries("s", "toolResult").pop().unwrap()
}

fn get_entry_text(entry: &Value) -> &str {
    entry["text"].as_str().unwrap()
}
