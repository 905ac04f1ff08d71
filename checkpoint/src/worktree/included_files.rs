//! Copies the ignored files that `.worktreeinclude` names from the main checkout into a new checkout.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::git::{LockedWorktree, decode_path, split_records};
use super::{Result, Worktree};

const INCLUDE_FILE: &str = ".worktreeinclude";

impl LockedWorktree<'_> {
    /// Returns a warning for each file that could not be copied.
    pub fn copy_included_files(&self) -> Result<Vec<String>> {
        let Worktree { root, repository, .. } = self.worktree;
        if !repository.root.join(INCLUDE_FILE).is_file() {
            return Ok(Vec::new());
        }
        // The new checkout's index excludes the tracked files. Neither command reads the contents of a listed file.
        let git =
            || self.build_repository_command().work_tree(&repository.root).index(&self.private_directory.join("index"));
        let matching = git().run(&["ls-files", "-z", "--others", "--ignored", "--exclude-from", INCLUDE_FILE])?;
        let ignored = git()
            .paths(split_records(&matching).map(decode_path))
            .run_accepting(&["check-ignore", "--no-index", "-z", "--stdin"], &[0, 1])?;
        let copy_or_warn = |path: &Path| {
            let error = copy_file(&repository.root, root, path).err()?;
            Some(format!("{INCLUDE_FILE} names {}, which cannot be copied: {error}", path.display()))
        };
        Ok(split_records(&ignored).map(decode_path).filter_map(copy_or_warn).collect())
    }
}

/// Copies a file or a symbolic link, unless the destination exists. No link is followed in either tree.
fn copy_file(source_root: &Path, destination_root: &Path, path: &Path) -> io::Result<()> {
    let source = source_root.join(path);
    let destination = destination_root.join(path);
    if path.ancestors().skip(1).any(|ancestor| destination_root.join(ancestor).is_symlink()) {
        return Err(io::Error::other("one of its directories is a symbolic link in the worktree"));
    }
    if destination.symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir_all(destination.parent().unwrap_or(destination_root))?;
    match source.symlink_metadata()?.file_type() {
        kind if kind.is_symlink() => symlink(source.read_link()?, destination),
        kind if kind.is_file() => fs::copy(source, destination).map(drop),
        _ => Err(io::Error::other("it is another git repository, or a special file")),
    }
}
