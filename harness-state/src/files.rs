//! Reads, fingerprints and atomically replaces small files.

use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Creates `path` and its missing ancestors with mode 0700. Returns after the new directories are synced to disk.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let missing_count = path.ancestors().take_while(|directory| !directory.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    path.ancestors().skip(1).take(missing_count).try_for_each(|directory| File::open(directory)?.sync_all())
}

/// Atomically replaces `path` with `content` and mode 0600. Returns after the file is synced to disk.
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_file_with(path, |file| file.write_all(content))
}

/// Like [`replace_file`], but keeps the mode of `path`, or uses 0644 for a new file. Use it for files that the user
/// owns.
pub fn replace_keeping_mode(path: &Path, content: &[u8]) -> io::Result<()> {
    let mode = path.metadata().map_or(Permissions::from_mode(0o644), |metadata| metadata.permissions());
    replace_file_with(path, |file| file.write_all(content).and_then(|()| file.set_permissions(mode)))
}

pub(crate) fn replace_file_with(
    path: &Path,
    write_content: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let directory = path.with_file_name(".");
    let mut file = tempfile::NamedTempFile::new_in(&directory)?;
    file.as_file().set_permissions(Permissions::from_mode(0o600))?;
    write_content(file.as_file_mut())?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    File::open(directory)?.sync_all()
}

/// Reads a UTF-8 file of at most 1 MiB. Returns `None` if `path` does not exist.
pub fn read_text(path: &Path) -> io::Result<Option<String>> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Ok(metadata) if !metadata.is_file() || metadata.len() > MAX_TEXT_BYTES => {
            Err(io::Error::other("it is not a regular file of at most 1 MiB"))
        }
        _ => std::fs::read_to_string(path).map(Some),
    }
}

/// Returns the git directory that the `.git` file under `root` refers to.
pub fn resolve_git_directory(root: &Path) -> Option<PathBuf> {
    read_path_reference(&root.join(".git"))
}

/// Returns the repository of the linked worktree at `root`. A tool can write the `.git` file, so the repository must
/// also refer back to the worktree.
pub fn find_linked_repository(root: &Path) -> Option<PathBuf> {
    let worktree_directory = resolve_git_directory(root)?;
    let repository = worktree_directory.parent().filter(|directory| directory.ends_with("worktrees"))?.parent()?;
    let is_repository = repository.join("HEAD").is_file() && repository.join("objects").is_dir();
    (is_repository && read_path_reference(&worktree_directory.join("gitdir"))? == root.join(".git"))
        .then(|| repository.into())
}

/// Returns the common and the private git directory of the submodule or linked worktree at `root`.
pub fn find_external_git_directories(root: &Path) -> Option<(PathBuf, PathBuf)> {
    let private_directory = resolve_git_directory(root)?;
    let is_submodule =
        root.ancestors().skip(1).any(|ancestor| private_directory.starts_with(ancestor.join(".git/modules")));
    let common_directory = if is_submodule { private_directory.clone() } else { find_linked_repository(root)? };
    Some((common_directory, private_directory))
}

/// Returns the canonical path that `file` contains, or `None` if `file` is unreadable or the path does not exist.
fn read_path_reference(file: &Path) -> Option<PathBuf> {
    file.with_file_name("").join(read_text(file).ok()??.trim().trim_start_matches("gitdir: ")).canonicalize().ok()
}

/// The metadata that detects a change to a file without reading it. Compare only fingerprints of the same constructor.
///
/// The stored form is `[length, seconds, nanoseconds]`. It omits the inode, so store only the result of
/// [`Self::read_persistent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredFingerprint", into = "StoredFingerprint")]
pub struct FileFingerprint {
    inode: Option<u64>,
    length: u64,
    seconds: i64,
    nanoseconds: i64,
}

#[derive(Serialize, Deserialize)]
struct StoredFingerprint(u64, i64, i64);

impl FileFingerprint {
    /// Uses the inode, length and status change time, so that it also detects an edit that restores the modification time.
    pub fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            inode: Some(metadata.ino()),
            length: metadata.len(),
            seconds: metadata.ctime(),
            nanoseconds: metadata.ctime_nsec(),
        }
    }

    /// Applies [`Self::from_metadata`] to `path`. Returns `None` if `path` is missing or inaccessible.
    pub fn read(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from_metadata)
    }

    /// Uses only the length and modification time, which a move to another file system can preserve.
    /// Returns `None` if `path` is missing or inaccessible.
    pub fn read_persistent(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self {
            inode: None,
            length: metadata.len(),
            seconds: metadata.mtime(),
            nanoseconds: metadata.mtime_nsec(),
        })
    }
}

impl From<StoredFingerprint> for FileFingerprint {
    fn from(StoredFingerprint(length, seconds, nanoseconds): StoredFingerprint) -> Self {
        Self { inode: None, length, seconds, nanoseconds }
    }
}

impl From<FileFingerprint> for StoredFingerprint {
    fn from(fingerprint: FileFingerprint) -> Self {
        Self(fingerprint.length, fingerprint.seconds, fingerprint.nanoseconds)
    }
}

/// Returns the FNV-1a hash of `bytes` in hexadecimal. Stored file names depend on the result, so it must never change.
pub fn compute_digest(bytes: &[u8]) -> String {
    let hash = bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    format!("{hash:016x}")
}

/// Returns a readable file name for the project at `root`, which differs for each path.
pub fn compute_project_key(root: &Path) -> String {
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(40).collect();
    format!("{name}-{}", compute_digest(root.as_os_str().as_encoded_bytes()))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_persistent_fingerprint_is_stored_as_length_and_modification_time() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(b"abc").unwrap();
        file.as_file().set_modified(SystemTime::UNIX_EPOCH + Duration::new(7, 500_000_000)).unwrap();
        let fingerprint = FileFingerprint::read_persistent(file.path()).unwrap();
        let stored = serde_json::to_string(&fingerprint).unwrap();
        assert_eq!(stored, "[3,7,500000000]");
        assert_eq!(serde_json::from_str::<FileFingerprint>(&stored).unwrap(), fingerprint);
    }
}
