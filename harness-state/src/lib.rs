//! Stores policies, prompt notes, memories and their ledger on disk. This crate depends on no model, runtime or wire
//! type.

pub mod agents_md;
mod cases;
mod entries;
pub mod files;
pub mod front_matter;
pub mod json_edit;
mod ledger;
pub mod policy;
pub mod secrets;
mod store;

use std::path::PathBuf;

pub use cases::CaseStore;
pub use entries::{Draft, Entry, Kind, Scope, Source};
pub use ledger::{Change, Event};
pub use store::{RankedEntry, Reader, Store};

/// A failure to read or change the stored state.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{} has changed since, and continuing would overwrite that edit; nothing was changed", .0.display())]
    Conflict(PathBuf),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
}

/// Returns a random id of 8 hexadecimal digits. The id is not guaranteed to be unique, and must not be used as a secret.
pub fn generate_id() -> String {
    format!("{:08x}", fastrand::u32(..))
}

/// Returns a function that converts an I/O error on `path` to an [`Error::Io`].
fn wrap_io_error(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Error {
    move |source| Error::Io { path: path.into(), source }
}
