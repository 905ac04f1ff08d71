//! OAuth sign-in. The client process receives the browser's redirect; everything secret stays in the daemon.

mod accounts;
mod attempts;
mod chatgpt;
mod id_token;
mod oauth;
mod openrouter;

pub use accounts::Accounts;
pub use attempts::{ATTEMPT_TIMEOUT, SignInAttempts, SignInOptions};

/// The only provider whose sign-in ends in tokens, and so the only one with an account.
pub const CHATGPT: &str = agentd_proto::SignInProvider::ChatGpt.name();
