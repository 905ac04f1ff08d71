//! The daemon: owns the sessions, the scheduler and the store, and serves them over gRPC. It has no terminal code.
//!
//! The modules are listed by layer, lowest first. A module imports only from lower layers; `tests/layers.rs` checks that.

// Utilities.
mod allocator;
mod error;
mod files;
mod home_lock;
mod logging;
mod supervisor;

// Layer 0: settings, storage and ids.
mod config;
mod ids;
mod store;

// Layer 1: sessions and their events.
mod events;
mod sessions;

// Layer 2: parts that each own their state.
mod checkpoints;
mod inbox;
mod models;
mod scheduler;
mod usage;

// Layer 3: session extensions that need the daemon's state.
mod features;

// Layer 4: use cases that span parts.
mod services;

// Layer 5: conversion of wire types.
mod rpc;

// Layer 6: the composition root.
mod server;
mod session_factory;

pub use agentd_extensions::academy;
pub use agentd_harness::Prompt;
pub use agentd_harness::confine::serve_if_launcher;
pub use error::{Error, ErrorKind};
pub use home_lock::StartError;
pub use scheduler::{Cron, time_parser};
pub use server::run;
pub use services::restore;

use error::Result;
