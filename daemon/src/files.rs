//! Reads and atomically replaces small private files in the state directory.

use std::io;
use std::path::Path;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub use agentd_harness_state::files::replace_file;

pub fn create_private_dir(path: &Path) -> Result<()> {
    agentd_harness_state::files::create_private_dir(path).map_err(|error| Error::from_file_error(path, error))
}

/// Returns `T::default()` if `path` does not exist.
pub fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    match std::fs::read(path) {
        // The parser's message is omitted, because it may quote the content, which can include an API key.
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
            Error::from_file_error(path, format_args!("line {} is damaged; fix or delete the file", error.line()))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        Err(error) => Err(Error::from_file_error(path, error)),
    }
}

pub fn update_json<T: Serialize + DeserializeOwned + Default, R>(
    path: &Path,
    update: impl FnOnce(&mut T) -> R,
) -> Result<R> {
    static UPDATE_LOCK: Mutex<()> = Mutex::new(());
    let _guard = UPDATE_LOCK.lock();
    let mut value = read_json(path)?;
    let result = update(&mut value);
    let write_result =
        serde_json::to_vec_pretty(&value).map_err(io::Error::from).and_then(|bytes| replace_file(path, &bytes));
    write_result.map(|()| result).map_err(|error| Error::from_file_error(path, error))
}
