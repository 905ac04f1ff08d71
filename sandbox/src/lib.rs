//! Kernel-enforced limits on processes and threads, and tags that identify a process tree.
//!
//! The caller decides what a [`SandboxPolicy`] allows and whom a [`ProcessTag`] identifies. This crate only enforces
//! the policy and applies the tag. A program that sandboxes commands must call [`serve_if_launcher`] first in `main`.
#![warn(missing_docs)]

mod command;
#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod launcher;
mod process_tag;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use command::CommandSpec;
#[cfg(target_os = "linux")]
pub use launcher::Launcher;
pub use process_tag::{ProcessTag, TagLookup, read_process_tag};

/// The paths that sandboxed code may access. Every file except `hidden_file` is readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxPolicy {
    /// Files and directories that may be modified.
    pub writable_paths: Vec<PathBuf>,
    /// Unix sockets, and directories of sockets, that may be connected to.
    pub socket_paths: Vec<PathBuf>,
    /// A file that may not be read. The path of its parent directory must contain no symbolic link.
    pub hidden_file: Option<PathBuf>,
    /// Overrides `TMPDIR` for sandboxed commands.
    pub temporary_directory: Option<PathBuf>,
}

impl SandboxPolicy {
    /// Runs `operation` on a new sandboxed thread. The kernel checks every access, so a symbolic link that is created
    /// after the caller's own checks cannot redirect a write.
    pub fn run_sandboxed<T: Send>(&self, operation: impl FnOnce() -> T + Send) -> io::Result<T> {
        let run_operation = || {
            #[cfg(target_os = "linux")]
            landlock::restrict_thread(landlock::get_ruleset(self)?)?;
            Ok(operation())
        };
        let result = std::thread::scope(|scope| scope.spawn(run_operation).join());
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Returns whether this system can enforce a [`SandboxPolicy`].
pub fn is_available() -> bool {
    #[cfg(target_os = "linux")]
    return landlock::is_available();
    #[cfg(not(target_os = "linux"))]
    false
}

/// If this process was started as a launcher of sandboxed commands, serves launch requests and then exits.
pub fn serve_if_launcher() {
    #[cfg(target_os = "linux")]
    launcher::serve_if_requested();
}
