//! The terminal client. It depends on neither the harness nor the store.
//!
//! `session` displays one session, and `dashboard` lists all of them. Both lay out text with `text` and draw through
//! `terminal`, which are independent of sessions.

mod dashboard;
mod editor;
mod programs;
mod session;
mod terminal;
mod text;
mod theme;

pub use dashboard::run_dashboard;
pub use programs::edit_in_external_editor;
pub use session::run;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] agentd_client::Error),
    #[error("cannot use the terminal: {0}; the session carries on, and `agent attach` returns to it")]
    Terminal(#[from] std::io::Error),
}
