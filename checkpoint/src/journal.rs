//! An append-only file of events. Each frame is a length and a zstd frame with a checksum.

use std::fs::{self, File};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{PathContext, Result};

const MIN_REWRITE_BYTES: u64 = 256 << 10;

pub(crate) struct Journal<T> {
    path: PathBuf,
    file: File,
    length: u64,
    first_frame_length: u64,
    events: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    /// Opens or creates the file, and passes its events to `replay`. It is truncated at the first invalid frame, which
    /// a crash can leave.
    pub fn open(path: &Path, mut replay: impl FnMut(T)) -> Result<Self> {
        let file = open_durably(path)?;
        let bytes = fs::read(path).with_path(path)?;
        let mut journal = Self { path: path.into(), file, length: 0, first_frame_length: 0, events: PhantomData };
        while let Some((event, frame_length)) = decode_frame(&bytes[journal.length as usize..]) {
            replay(event);
            journal.advance(frame_length);
        }
        if journal.length < bytes.len() as u64 {
            tracing::warn!(path = %path.display(), offset = journal.length, "truncating an incomplete journal");
            journal.file.set_len(journal.length).with_path(path)?;
        }
        Ok(journal)
    }

    /// A failed append is overwritten by the next one.
    pub fn append(&mut self, event: &T) -> Result<()> {
        let frame = encode_frame(event).with_path(&self.path)?;
        self.file.write_all_at(&frame, self.length).with_path(&self.path)?;
        self.advance(frame.len());
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().with_path(&self.path)
    }

    /// Whether the events after the first are large enough to be worth replacing with a snapshot.
    pub fn needs_rewrite(&self) -> bool {
        self.length > 2 * self.first_frame_length + MIN_REWRITE_BYTES
    }

    /// Atomically replaces all events with `snapshot`.
    pub fn rewrite(&mut self, snapshot: &T) -> Result<()> {
        let frame = encode_frame(snapshot).with_path(&self.path)?;
        let temporary_path = self.path.with_added_extension("new");
        let mut file = File::create(&temporary_path).with_path(&temporary_path)?;
        file.write_all(&frame).and_then(|()| file.sync_data()).with_path(&temporary_path)?;
        fs::rename(&temporary_path, &self.path).with_path(&self.path)?;
        self.file = file;
        self.length = 0;
        self.advance(frame.len());
        sync_parent(&self.path)
    }

    fn advance(&mut self, frame_length: usize) {
        if self.length == 0 {
            self.first_frame_length = frame_length as u64;
        }
        self.length += frame_length as u64;
    }
}

/// Opens `path` for reading and writing. A new file's directory entry is synced.
pub(crate) fn open_durably(path: &Path) -> Result<File> {
    let is_new = !path.exists();
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path).with_path(path)?;
    if is_new {
        sync_parent(path)?;
    }
    Ok(file)
}

pub(crate) fn sync_parent(path: &Path) -> Result<()> {
    File::open(path.with_file_name(".")).and_then(|directory| directory.sync_all()).with_path(path)
}

fn encode_frame(event: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    compressor.include_checksum(true)?;
    let payload = compressor.compress(&postcard::to_vec(event).map_err(io::Error::other)?)?;
    Ok([&(payload.len() as u32).to_le_bytes()[..], &payload].concat())
}

fn decode_frame<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, usize)> {
    let (length, rest) = bytes.split_first_chunk()?;
    let payload = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let event = postcard::from_bytes(&zstd::decode_all(payload).ok()?).ok()?;
    Some((event, length.len() + payload.len()))
}
