//! The user's configuration and state directories. Each home has one daemon.

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

/// `sun_path` holds 108 bytes on Linux and 104 on macOS, with the terminator.
const MAX_SOCKET_PATH: usize = if cfg!(target_os = "linux") { 107 } else { 103 };

#[derive(Clone, Debug)]
pub struct Home {
    pub config: PathBuf,
    pub state: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("cannot find your home directory; set HOME, or AGENTD_HOME to a directory for agentd")]
    NoHome,
    #[error("the socket path {} is over the system's limit of {MAX_SOCKET_PATH} bytes; set AGENTD_HOME to a shorter path", .0.display())]
    SocketPathTooLong(PathBuf),
    #[error("cannot use {}: {source}; fix that, or set AGENTD_HOME to another directory", path.display())]
    Io { path: PathBuf, source: io::Error },
}

impl Home {
    /// Uses `AGENTD_HOME` if it is set, and otherwise the XDG directories.
    pub fn from_env() -> Result<Self, HomeError> {
        let home = match std::env::var_os("AGENTD_HOME").filter(|dir| !dir.is_empty()) {
            Some(dir) => {
                let dir = std::path::absolute(&dir).map_err(|source| HomeError::Io { path: dir.into(), source })?;
                Self { config: dir.clone(), state: dir }
            }
            None => {
                let xdg = etcetera::base_strategy::Xdg::new().map_err(|_| HomeError::NoHome)?;
                let state = xdg.state_dir().ok_or(HomeError::NoHome)?;
                Self { config: xdg.config_dir().join("agentd"), state: state.join("agentd") }
            }
        };
        match home.socket_path() {
            socket if socket.as_os_str().len() > MAX_SOCKET_PATH => Err(HomeError::SocketPathTooLong(socket)),
            _ => Ok(home),
        }
    }

    pub fn academy_directory(&self) -> PathBuf {
        self.state.join("academy")
    }

    pub fn socket_path(&self) -> PathBuf {
        self.state.join("agentd.sock")
    }

    /// Returns the path of the file that the daemon locks while it runs, and writes its pid to.
    pub fn lock_path(&self) -> PathBuf {
        self.state.join("agentd.lock")
    }

    pub fn log_path(&self) -> PathBuf {
        self.state.join("agentd.log")
    }

    /// Opens the private file `path` in the state directory for appending. Creates both if needed, and sets the
    /// directory's mode to 0700.
    pub fn open_private_file(&self, path: &Path) -> Result<File, HomeError> {
        let open_file = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.state)?;
            std::fs::set_permissions(&self.state, Permissions::from_mode(0o700))?;
            OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
        };
        open_file().map_err(|source| HomeError::Io { path: path.into(), source })
    }
}
