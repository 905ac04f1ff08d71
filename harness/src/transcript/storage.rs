//! The storage backend of a transcript, which is a file or memory.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::TranscriptError;

#[derive(Clone)]
pub(crate) struct TranscriptStorage(Arc<Backend>);

enum Backend {
    File { path: PathBuf, file: File, is_new: AtomicBool },
    Memory(Mutex<Vec<u8>>),
}

impl TranscriptStorage {
    pub fn from_file(path: &Path, file: File, is_new: bool) -> Self {
        Self(Arc::new(Backend::File { path: path.into(), file, is_new: is_new.into() }))
    }

    pub fn in_memory() -> Self {
        Self(Arc::new(Backend::Memory(Mutex::default())))
    }

    pub fn path(&self) -> &Path {
        match &*self.0 {
            Backend::File { path, .. } => path,
            Backend::Memory(_) => Path::new("(in memory)"),
        }
    }

    pub fn is_same_storage(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_file(&self) -> bool {
        matches!(*self.0, Backend::File { .. })
    }

    pub fn wrap_error(&self, source: io::Error) -> TranscriptError {
        TranscriptError::Io { path: self.path().into(), source }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match &*self.0 {
            Backend::File { file, .. } => file.read_exact_at(buffer, offset),
            Backend::Memory(bytes) => io::Read::read_exact(&mut &bytes.lock()[offset as usize..], buffer),
        }
    }

    pub fn append(&self, line: &[u8]) -> io::Result<()> {
        match &*self.0 {
            Backend::File { file, .. } => (&*file).write_all(line),
            Backend::Memory(bytes) => bytes.lock().write_all(line),
        }
    }

    /// Returns whether the path still refers to the open file, and that file has the length `len`. The inode is
    /// compared because editors replace a file on save. A file that cannot be inspected counts as modified.
    pub fn is_unmodified(&self, len: u64) -> bool {
        let Backend::File { path, file, .. } = &*self.0 else { return true };
        let metadata = path.metadata().ok().zip(file.metadata().ok());
        metadata.is_some_and(|(at_path, opened)| {
            (at_path.dev(), at_path.ino(), at_path.len()) == (opened.dev(), opened.ino(), len)
        })
    }

    pub fn truncate(&self, len: u64) -> io::Result<()> {
        match &*self.0 {
            Backend::File { file, .. } => file.set_len(len)?,
            Backend::Memory(bytes) => bytes.lock().truncate(len as usize),
        }
        Ok(())
    }

    /// Blocks until all appended data is on disk. For a new file, this also syncs the directory entry.
    pub fn sync(&self) -> io::Result<()> {
        let Backend::File { path, file, is_new } = &*self.0 else { return Ok(()) };
        file.sync_data()?;
        if is_new.load(Ordering::Acquire) {
            File::open(path.with_file_name("."))?.sync_all()?;
            is_new.store(false, Ordering::Release);
        }
        Ok(())
    }
}
