//! The lock that allows one daemon, or one restore, for each home.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::time::Duration;

use agentd_proto::{Home, HomeError};

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("a daemon is already running for this home (pid {0}); `agent shutdown` ends it")]
    AlreadyRunning(String),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Failed(#[from] Error),
    #[error("cannot serve: {0}")]
    Io(#[from] io::Error),
}

pub fn lock_home(home: &Home) -> Result<File, StartError> {
    let mut lock = home.open_private_file(&home.lock_path())?;
    loop {
        match lock.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(error.into()),
            // A client that probes for a daemon briefly holds a shared lock. Only a daemon or a restore holds the lock
            // exclusively.
            Err(TryLockError::WouldBlock) if lock.try_lock_shared().is_ok() => {
                lock.unlock()?;
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(StartError::AlreadyRunning(io::read_to_string(lock)?.trim().into()));
            }
        }
    }
    lock.set_len(0)?;
    lock.write_all(format!("{}\n", std::process::id()).as_bytes())?;
    Ok(lock)
}
