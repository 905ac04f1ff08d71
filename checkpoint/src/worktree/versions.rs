//! Reads the files that differ between two commits, as a checkout would have them.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::git::{LockedWorktree, decode_path, split_records};
use super::{Result, Worktree, WorktreeError, wrap_io_error};
use crate::{FileUpdate, FileVersion};

/// Both versions of every changed file are held in memory.
const MAX_TOTAL_BYTES: u64 = 1 << 30;
const ABSENT_MODE: &[u8] = b"000000";
const SUBMODULE_MODE: &[u8] = b"160000";

impl Worktree {
    /// Returns the changes from the commit `base` to the commit `result`. Submodules count as absent.
    pub fn read_updates(&self, base: &str, result: &str) -> Result<Vec<FileUpdate>> {
        let locked = LockedWorktree::acquire(self)?;
        let arguments = ["diff-tree", "-r", "-z", "--no-renames", "--end-of-options", base, result];
        let listing = locked.build_private_command(&locked.private_directory).run(&arguments)?;
        // Each change is a record `:BASE_MODE RESULT_MODE …`, followed by a record with the path.
        let records = Vec::from_iter(split_records(&listing));
        let changes = records.as_chunks().0;
        let list_file_paths = |mode_offset: usize| {
            let is_file = |header: &[u8]| {
                ![ABSENT_MODE, SUBMODULE_MODE].iter().any(|mode| header.get(mode_offset..mode_offset + 6) == Some(mode))
            };
            Vec::from_iter(changes.iter().map(|[header, path]| is_file(header).then_some(decode_path(path))))
        };
        let mut remaining_bytes = MAX_TOTAL_BYTES;
        let base_versions = locked.read_versions(base, &list_file_paths(1), &mut remaining_bytes)?;
        let result_versions = locked.read_versions(result, &list_file_paths(8), &mut remaining_bytes)?;
        locked.release()?;
        let updates = changes.iter().zip(base_versions.into_iter().zip(result_versions));
        let updates =
            updates.map(|([_, path], (base, result))| FileUpdate { path: decode_path(path).into(), base, result });
        Ok(updates.filter(|update| update.base != update.result).collect())
    }
}

impl LockedWorktree<'_> {
    /// Checks `paths` out of `commit`, so that line endings are converted as in the user's checkout, and reads them.
    fn read_versions(
        &self,
        commit: &str,
        paths: &[Option<&Path>],
        remaining_bytes: &mut u64,
    ) -> Result<Vec<FileVersion>> {
        let index_directory = self.create_temporary_directory()?;
        let output_directory = self.create_temporary_directory()?;
        let git = || self.build_private_command(output_directory.path()).index(&index_directory.path().join("index"));
        git().run(&["read-tree", commit])?;
        git().paths(paths.iter().flatten().copied()).run(&["checkout-index", "-z", "--stdin"])?;
        let read_path = |path: &Option<&Path>| {
            let Some(path) = path else { return Ok(FileVersion::Absent) };
            let file = output_directory.path().join(path);
            let metadata = file.symlink_metadata().map_err(wrap_io_error(path))?;
            *remaining_bytes = remaining_bytes.checked_sub(metadata.len()).ok_or_else(|| WorktreeError::TooLarge {
                max_bytes: MAX_TOTAL_BYTES,
                snapshot_ref: self.worktree.format_snapshot_ref(),
            })?;
            read_version(&file, &metadata).map_err(wrap_io_error(path))
        };
        paths.iter().map(read_path).collect()
    }
}

fn read_version(file: &Path, metadata: &fs::Metadata) -> io::Result<FileVersion> {
    if metadata.is_symlink() {
        return Ok(FileVersion::Symlink(file.read_link()?.into_os_string().into_vec()));
    }
    Ok(FileVersion::File { bytes: fs::read(file)?, is_executable: metadata.permissions().mode() & 0o100 != 0 })
}
