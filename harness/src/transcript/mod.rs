//! Transcripts: one versioned JSON Lines file per session. A transcript is append-only, except for pruning.

mod branch;
mod fork;
mod history;
mod prune;
mod storage;

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub use branch::RewindPoint;
pub use history::History;
pub use prune::PrunedCopy;
pub(crate) use storage::TranscriptStorage;

use crate::{Entry, EntryKind};

/// The format version that this build writes, and the newest that it reads.
pub const VERSION: u32 = 1;

/// An error in reading or writing a transcript.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the error messages document the variants")]
pub enum TranscriptError {
    #[error("cannot use the transcript {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("the transcript {} is damaged at line {line} ({cause}); it was left as it is, so repair that line or restore the file", path.display())]
    Damaged { path: PathBuf, line: u64, cause: String },
    #[error("the transcript {} has format {version}, which is newer than this program reads; upgrade it", path.display())]
    Newer { path: PathBuf, version: u64 },
}

/// The writer of a transcript.
pub(crate) struct Transcript {
    history: History,
    next_seq: u64,
    /// Whether a failed write may have left a partial line after the end of `history`.
    needs_truncation: bool,
}

impl Transcript {
    pub fn in_memory() -> Self {
        Self { history: History::new(TranscriptStorage::in_memory(), 0), next_seq: 1, needs_truncation: false }
    }

    /// Opens or creates the file, and returns its entries from the last checkpoint on.
    pub fn open(path: &Path) -> Result<(Self, Vec<Entry>), TranscriptError> {
        let to_transcript_error = |source| TranscriptError::Io { path: path.into(), source };
        let file = open_private_file(path).map_err(to_transcript_error)?;
        let len = file.metadata().map_err(to_transcript_error)?.len();
        let storage = TranscriptStorage::from_file(path, file, len == 0);
        let (history, entries) = History::new(storage.clone(), len).load_since_checkpoint()?;
        if history.len() < len {
            quarantine_torn_line(&storage, history.len(), len).map_err(to_transcript_error)?;
        }
        let next_seq = entries.last().map_or(1, |entry| entry.seq + 1);
        Ok((Self { history, next_seq, needs_truncation: false }, entries))
    }

    /// Returns the sequence number of the last entry, or 0 if there is none.
    pub fn last_seq(&self) -> u64 {
        self.next_seq - 1
    }

    /// Appends one entry. The entry is durable after [`TranscriptStorage::sync`].
    pub fn append(&mut self, body: EntryKind) -> Result<Entry, TranscriptError> {
        let entry = Entry { seq: self.next_seq, time: crate::time::now(), kind: body };
        self.write_entry(&entry).map_err(|source| self.history.storage().wrap_error(source))?;
        self.next_seq += 1;
        Ok(entry)
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Returns whether another program has modified or replaced the file.
    pub fn is_modified_externally(&self) -> bool {
        !self.needs_truncation && !self.history.storage().is_unmodified(self.history.len())
    }

    fn write_entry(&mut self, entry: &Entry) -> io::Result<()> {
        let line = serialize_entry(entry)?;
        if self.needs_truncation {
            self.history.storage().truncate(self.history.len())?;
        }
        self.needs_truncation = false;
        if self.is_modified_externally() {
            return Err(io::Error::other(
                "another program changed it; send a message to go on from the file as it is now",
            ));
        }
        self.needs_truncation = true;
        self.history.storage().append(&line)?;
        self.needs_truncation = false;
        self.history.extend_len(line.len() as u64);
        Ok(())
    }
}

fn serialize_entry(entry: &Entry) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(entry)?;
    line.push(b'\n');
    Ok(line)
}

fn open_private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

/// Moves a torn last line to `<transcript>.torn`, so that the next line starts cleanly and no byte is lost.
fn quarantine_torn_line(storage: &TranscriptStorage, start: u64, end: u64) -> io::Result<()> {
    let mut torn_line = vec![0; (end - start) as usize];
    storage.read_at(&mut torn_line, start)?;
    torn_line.push(b'\n');
    let mut quarantine_file = open_private_file(&storage.path().with_added_extension("torn"))?;
    quarantine_file.write_all(&torn_line)?;
    quarantine_file.sync_data()?;
    storage.truncate(start)
}

#[cfg(test)]
mod tests;
