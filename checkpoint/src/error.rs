//! The crate's errors.

use std::io;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on the store failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot use {}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// The directory exceeds what one checkpoint may hold.
    #[error("{} has more than {limit}; add large directories to .gitignore, or work in a smaller directory", root.display())]
    TooLarge {
        /// The directory.
        root: PathBuf,
        /// The limit that it exceeds.
        limit: String,
    },
    /// The store has reached its size limit.
    #[error(
        "the checkpoint store has reached `checkpoints.maxBytes` ({max_bytes}); raise that setting, or review unseen changes with `agent diff` so that they can be evicted"
    )]
    StoreFull {
        /// The limit.
        max_bytes: u64,
    },
    /// Later edits overlap the changes to make.
    #[error("nothing was changed, because other edits conflict in: {}. `--force` overwrites them", .0.join(", "))]
    Conflict(Vec<String>),
}

/// Adds the path to an I/O error.
pub(crate) trait PathContext<T> {
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for Result<T, E> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { path: path.into(), source: source.into() })
    }
}
