//! File checkpoints: what each turn changed in a project, as a diff and as an atomic three-way undo.
//!
//! A [`Store`] keeps a manifest of each project, and the content of every file in it. Taking a checkpoint brings the
//! manifest up to date. The differences that appear while a tool call runs are that turn's changes, and become a
//! [`Record`] when the turn ends. Every method blocks.
#![warn(missing_docs)]

mod blobs;
mod changes;
mod diff;
mod error;
mod git;
mod ignore_rules;
mod ingest;
mod journal;
mod manifest;
mod merge;
mod packs;
mod patch;
mod path;
mod plan;
mod project;
mod records;
mod repository;
mod restore;
mod scan;
mod store;
mod tracker;
mod watcher;

pub use diff::{Diff, FileDiff, FileStatus, PatchDetail};
pub use error::Error;
pub use ingest::Progress;
pub use project::{ExternalGit, Project};
pub use records::{Author, Record, RecordId, RecordKind, Summary};
pub use store::{FileUpdate, FileVersion, Limits, Outcome, Store};
