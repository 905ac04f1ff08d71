//! A file that is written completely before it appears at its path.
//!
//! On Linux it has no name until then (`O_TMPFILE`), so a killed process leaves nothing. Elsewhere, and between the
//! `linkat` and the `rename` of a replacement, it has a temporary name. That name depends only on the target's name, so
//! the next write of the target removes what a killed process left.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

pub(super) struct StagedFile<'a> {
    file: File,
    target_path: &'a Path,
    /// `None` while the file has no name. Dropping the value deletes the file.
    temporary_path: Option<TempPath>,
}

impl<'a> StagedFile<'a> {
    pub fn create(target_path: &'a Path, mode: u32) -> io::Result<Self> {
        match fs::remove_file(get_temporary_path(target_path)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        #[cfg(target_os = "linux")]
        match open_unnamed_file(get_directory(target_path), mode) {
            Ok(file) => return Ok(Self { file, target_path, temporary_path: None }),
            Err(error) => tracing::debug!(%error, "cannot use O_TMPFILE, so the temporary file has a name"),
        }
        Self::create_named(target_path, mode)
    }

    fn create_named(target_path: &'a Path, mode: u32) -> io::Result<Self> {
        let path = get_temporary_path(target_path);
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path)?;
        Ok(Self { file, target_path, temporary_path: Some(TempPath::try_from_path(path)?) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Moves the file to its target path. Fails with [`ErrorKind::AlreadyExists`] if that path exists.
    pub fn persist_new(self) -> io::Result<()> {
        match self.temporary_path {
            Some(path) => path.persist_noclobber(self.target_path)?,
            None => link_unnamed_file(&self.file, self.target_path)?,
        }
        sync_directory(self.target_path);
        Ok(())
    }

    /// Atomically replaces the file at the target path.
    pub fn persist_replacing(self) -> io::Result<()> {
        let path = match self.temporary_path {
            Some(path) => path,
            None => {
                // `linkat` cannot replace a file.
                let path = get_temporary_path(self.target_path);
                link_unnamed_file(&self.file, &path)?;
                TempPath::try_from_path(path)?
            }
        };
        path.persist(self.target_path)?;
        sync_directory(self.target_path);
        Ok(())
    }
}

fn get_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The name holds a hash, because the target's own name may already have the maximum length.
fn get_temporary_path(target_path: &Path) -> PathBuf {
    let hash = xxhash_rust::xxh3::xxh3_64(target_path.file_name().unwrap_or_default().as_encoded_bytes());
    get_directory(target_path).join(format!(".agentd-{hash:016x}.tmp"))
}

fn get_descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}

#[cfg(target_os = "linux")]
fn open_unnamed_file(directory: &Path, mode: u32) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(directory, flags, Mode::from_raw_mode(mode))?);
    // The file could never be linked if `/proc` is not mounted.
    fs::symlink_metadata(get_descriptor_path(&file))?;
    Ok(file)
}

fn link_unnamed_file(file: &File, path: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD};
    Ok(rustix::fs::linkat(CWD, get_descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

/// Makes the directory entry of `path` durable. A failure is only logged, because the file has already been written.
fn sync_directory(path: &Path) {
    if let Err(error) = File::open(get_directory(path)).and_then(|directory| directory.sync_all()) {
        tracing::warn!(%error, "cannot sync the directory of a written file");
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_named_temporary_file_creates_and_replaces_its_target() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("x".repeat(255));
        StagedFile::create_named(&path, 0o600).unwrap().persist_new().unwrap();
        let error = StagedFile::create_named(&path, 0o600).unwrap().persist_new().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        let staged = StagedFile::create_named(&path, 0o600).unwrap();
        staged.file().write_all(b"new").unwrap();
        staged.persist_replacing().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn the_next_write_removes_the_temporary_file_of_a_killed_process() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        fs::write(get_temporary_path(&path), "partial").unwrap();
        StagedFile::create(&path, 0o600).unwrap().persist_new().unwrap();
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}
