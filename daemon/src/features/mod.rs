//! The session extensions that need the daemon's state.

pub mod approvals;
pub mod budget;
pub mod change_commands;
pub mod children;
pub mod credential_guard;
pub mod extension_host;
pub mod goal;
pub mod job_creator;
pub mod job_notices;
pub mod model_commands;
pub mod policy_edits;
pub mod pricing;
pub mod questions;
pub mod reminders;
pub mod retention;
pub mod run_hooks;
pub mod schedule_commands;
mod schedule_tool;
pub mod session_commands;
pub mod turn_checkpoints;
pub mod turn_notices;
pub mod usage_meter;
