//! The features of agentd, one per module. Each accesses a session only through the public `Extension` trait.

pub mod academy;
pub mod external;
pub mod guardrails;
pub mod images;
pub mod learning;
pub mod mcp;
pub mod permissions;
pub mod python;
pub mod resources;
mod stderr;
pub mod trace;
