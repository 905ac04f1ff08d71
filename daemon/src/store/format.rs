//! The state directory's format version. It covers the store's records, and every file that has no version of its own.

use std::path::Path;

use crate::{Error, Result, files};

pub const VERSION_FILE_NAME: &str = "format";
const VERSION: u32 = 1;

/// Returns whether `state_directory` records a format version, and fails if that version is too new. The version is in
/// a plain file, because opening the store already writes to the store.
pub fn check_version(state_directory: &Path) -> Result<bool> {
    match files::read_json::<Option<u32>>(&state_directory.join(VERSION_FILE_NAME))? {
        Some(version) if version > VERSION => Err(Error::from_file_error(
            state_directory,
            format_args!("it has format {version}, which is newer than this program reads; upgrade it"),
        )),
        version => Ok(version.is_some()),
    }
}

/// Checks the format version, and writes the current version if none is recorded.
pub fn ensure_version(state_directory: &Path) -> Result<()> {
    if check_version(state_directory)? {
        Ok(())
    } else {
        files::update_json(&state_directory.join(VERSION_FILE_NAME), |version| *version = Some(VERSION))
    }
}
