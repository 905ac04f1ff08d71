//! Records which executable the daemon runs, so that a client can detect an upgrade without an RPC.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Home;

const VERSION: &str = env!("CARGO_PKG_VERSION");

impl Home {
    /// Records the version and executable of this process. The daemon calls this after it acquires the lock.
    pub fn record_build(&self) -> io::Result<()> {
        let program = std::env::current_exe()?;
        std::fs::write(
            self.build_file_path(),
            format!("{VERSION}\n{}\n{}", get_fingerprint(&program), program.display()),
        )
    }

    /// Returns whether the daemon's version is older than this program's, or its executable was replaced since startup.
    /// A missing or unreadable build file counts as outdated.
    pub fn is_daemon_outdated(&self) -> bool {
        let parse_version =
            |version: &str| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u64>>();
        match std::fs::read_to_string(self.build_file_path()).unwrap_or_default().splitn(3, '\n').collect::<Vec<_>>()[..]
        {
            [version, fingerprint, program] => {
                parse_version(version) < parse_version(VERSION) || get_fingerprint(Path::new(program)) != fingerprint
            }
            _ => true,
        }
    }

    fn build_file_path(&self) -> PathBuf {
        self.state.join("agentd.build")
    }
}

/// Returns the size and mtime of `program`, or an empty string if it cannot be read.
fn get_fingerprint(program: &Path) -> String {
    program.metadata().map(|metadata| format!("{} {}", metadata.len(), metadata.mtime())).unwrap_or_default()
}
