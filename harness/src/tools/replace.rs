//! Loads and replaces a file for `write` and `edit`. Preserves its mode, owner, extended attributes and hard links.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::read::open_regular_file;
use super::staged_file::StagedFile;

/// The maximum size of a file that `write` or `edit` loads.
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;
/// These attributes describe the old content. The kernel also removes or recomputes them on a write in place.
const CONTENT_BOUND_ATTRIBUTES: [&[u8]; 3] = [b"security.capability", b"security.ima", b"security.evm"];

/// Runs `operation` under a global lock. Sessions can share a project, and concurrent edits must not lose an update.
pub(super) fn with_write_lock<T>(operation: impl FnOnce() -> T) -> T {
    static WRITE_LOCK: Mutex<()> = Mutex::new(());
    let _guard = WRITE_LOCK.lock();
    operation()
}

/// Creates the file at `path`, and its parent directories. Fails if another process creates the file first.
pub(super) fn create_file(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let staged = StagedFile::create(path, 0o666)?;
    staged.file().write_all(content)?;
    staged.file().sync_data()?;
    staged.persist_new().map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => build_concurrent_change_error(),
        _ => error,
    })
}

/// An existing file, with its content at the time of loading.
pub(super) struct LoadedFile<'a> {
    pub content: Vec<u8>,
    path: &'a Path,
    file: File,
    metadata: Metadata,
}

impl<'a> LoadedFile<'a> {
    /// `path` has no symbolic links.
    pub fn load(path: &'a Path) -> io::Result<Self> {
        let file = open_regular_file(path)?;
        let metadata = file.metadata()?;
        if metadata.permissions().readonly() {
            return Err(io::Error::other("it is read-only"));
        }
        if metadata.len() > MAX_FILE_BYTES {
            return Err(io::Error::other("it is over 64 MiB; change it with a shell command"));
        }
        let mut content = Vec::with_capacity(metadata.len() as usize);
        (&file).take(MAX_FILE_BYTES).read_to_end(&mut content)?;
        Ok(Self { content, path, file, metadata })
    }

    /// Replaces the content, atomically where that loses no metadata. Fails if the file has changed since loading.
    pub fn replace_content(&self, content: &[u8]) -> io::Result<()> {
        // Renaming over one of several hard links would separate it from the other links.
        if content == self.content || self.metadata.nlink() == 1 && self.try_replace_by_rename(content)? {
            return Ok(());
        }
        self.write_in_place(content)
    }

    /// Returns false, and changes nothing, if the file can only be written in place.
    fn try_replace_by_rename(&self, content: &[u8]) -> io::Result<bool> {
        let staged = match StagedFile::create(self.path, 0o600) {
            // The file may be writable although its directory is not.
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
                return Ok(false);
            }
            result => result?,
        };
        staged.file().write_all(content)?;
        if let Err(error) = self.copy_metadata(staged.file()) {
            tracing::debug!(%error, "cannot copy a file's metadata, so the file is written in place");
            return Ok(false);
        }
        staged.file().sync_all()?;
        self.check_unchanged()?;
        match staged.persist_replacing() {
            // The file is a mount point, as is a single file that is bound into a container.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn write_in_place(&self, content: &[u8]) -> io::Result<()> {
        let file = OpenOptions::new().write(true).open(self.path)?;
        self.check_unchanged()?;
        let (overwritten, appended) = content.split_at(content.len().min(self.content.len()));
        // The file grows first, so that a full disk fails before any old byte is overwritten.
        if let Err(error) = file.write_all_at(appended, overwritten.len() as u64) {
            file.set_len(self.metadata.len())?;
            return Err(error);
        }
        file.write_all_at(overwritten, 0)?;
        file.set_len(content.len() as u64)?;
        // A write by an unprivileged user clears the set-user-ID and set-group-ID bits.
        if file.metadata()?.mode() != self.metadata.mode()
            && let Err(error) = file.set_permissions(self.metadata.permissions())
        {
            tracing::warn!(%error, "cannot restore the mode of a file that was written in place");
        }
        file.sync_data()
    }

    fn check_unchanged(&self) -> io::Result<()> {
        let get_fingerprint =
            |metadata: &Metadata| (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        if get_fingerprint(&self.path.metadata()?) != get_fingerprint(&self.metadata) {
            return Err(build_concurrent_change_error());
        }
        Ok(())
    }

    /// Call this after writing the content. The mode is set last, because `write` and `chown` clear set-user-ID.
    fn copy_metadata(&self, target: &File) -> io::Result<()> {
        let target_metadata = target.metadata()?;
        if (target_metadata.uid(), target_metadata.gid()) != (self.metadata.uid(), self.metadata.gid()) {
            std::os::unix::fs::fchown(target, Some(self.metadata.uid()), Some(self.metadata.gid()))?;
        }
        let attributes = read_extended_attributes(&self.file)?;
        // A new file inherits attributes such as its directory's default ACL.
        let inherited_attributes = read_extended_attributes(target)?;
        for (name, _) in &inherited_attributes {
            if attributes.iter().all(|(original_name, _)| original_name != name) {
                rustix::fs::fremovexattr(target, &name[..])?;
            }
        }
        for (name, value) in attributes.iter().filter(|attribute| !inherited_attributes.contains(attribute)) {
            rustix::fs::fsetxattr(target, &name[..], value, XattrFlags::empty())?;
        }
        target.set_permissions(self.metadata.permissions())
    }
}

fn build_concurrent_change_error() -> io::Error {
    io::Error::other("another process changed it during this call; `read` it, and try again")
}

/// Returns the name and value of each extended attribute that a replacement must keep.
fn read_extended_attributes(file: &File) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = match rustix::fs::flistxattr_query(file) {
        Ok(0) | Err(Errno::NOTSUP | Errno::NOSYS) => return Ok(Vec::new()),
        length => vec![0; length?],
    };
    let length = rustix::fs::flistxattr(file, &mut names[..])?;
    let mut attributes = Vec::new();
    for name in names[..length].split(|byte| *byte == 0) {
        if name.is_empty() || CONTENT_BOUND_ATTRIBUTES.contains(&name) {
            continue;
        }
        // One more byte, because an empty buffer would be another size query.
        let mut value = vec![0; rustix::fs::fgetxattr_query(file, name)? + 1];
        let length = rustix::fs::fgetxattr(file, name, &mut value[..])?;
        value.truncate(length);
        attributes.push((name.to_vec(), value));
    }
    Ok(attributes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_between_loading_and_replacing_is_not_overwritten() {
        for has_hard_link in [false, true] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("file");
            fs::write(&path, "old").unwrap();
            if has_hard_link {
                fs::hard_link(&path, directory.path().join("link")).unwrap();
            }
            let file = LoadedFile::load(&path).unwrap();
            fs::write(&path, "concurrent").unwrap();
            assert!(file.replace_content(b"new").unwrap_err().to_string().contains("another process"));
            assert_eq!(fs::read(&path).unwrap(), b"concurrent");
        }
    }

    #[test]
    fn a_file_that_appears_before_creation_is_not_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        fs::write(&path, "concurrent").unwrap();
        assert!(create_file(&path, b"new").unwrap_err().to_string().contains("another process"));
        assert_eq!(fs::read(&path).unwrap(), b"concurrent");
    }
}
