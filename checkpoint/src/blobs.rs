//! Stores file contents as deduplicated chunks. Chunk boundaries depend on the content, so an edit adds few chunks.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use fastcdc::v2020::StreamCDC;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{PathContext, Result};
use crate::packs::{Hash, Packs, compute_hash};

const MIN_CHUNK_BYTES: usize = 4 << 10;
const AVERAGE_CHUNK_BYTES: usize = 16 << 10;
const MAX_CHUNK_BYTES: usize = 64 << 10;

/// Identifies stored bytes. `hash` is that of the only chunk, or of the list of chunk hashes if the content is large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Content {
    hash: Hash,
    pub size: u64,
}

impl Content {
    fn is_chunked(&self) -> bool {
        self.size > AVERAGE_CHUNK_BYTES as u64
    }
}

pub(crate) struct Blobs {
    directory: PathBuf,
    packs: RwLock<Packs>,
    written_bytes: AtomicU64,
}

/// Each thread has its own writer, to reuse the compression context.
pub(crate) struct BlobWriter<'a> {
    blobs: &'a Blobs,
    compressor: zstd::bulk::Compressor<'static>,
}

impl Blobs {
    pub fn open(directory: &Path) -> Result<Self> {
        let packs = RwLock::new(Packs::open(directory)?);
        Ok(Self { directory: directory.into(), packs, written_bytes: AtomicU64::new(0) })
    }

    pub fn create_writer(&self) -> BlobWriter<'_> {
        BlobWriter { blobs: self, compressor: zstd::bulk::Compressor::default() }
    }

    /// The number of bytes added since the store was opened.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Ordering::Relaxed)
    }

    /// A list is stored after its chunks, so its presence implies theirs.
    pub fn contains(&self, content: Content) -> bool {
        self.packs.read().contains(&content.hash)
    }

    pub fn flush(&self) -> Result<()> {
        self.packs.write().flush()
    }

    pub fn sync(&self) -> Result<()> {
        self.packs.write().sync()
    }

    pub fn store_bytes(&self, bytes: &[u8]) -> Result<Content> {
        self.create_writer().store(bytes, &self.directory)
    }

    pub fn store_value(&self, value: &impl Serialize) -> Result<Content> {
        self.store_bytes(&postcard::to_vec(value).map_err(io::Error::other).with_path(&self.directory)?)
    }

    pub fn read_bytes(&self, content: Content) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(content.size as usize);
        self.copy_to(content, &mut bytes, &self.directory)?;
        Ok(bytes)
    }

    pub fn read_value<T: DeserializeOwned>(&self, content: Content) -> Result<T> {
        postcard::from_bytes(&self.read_bytes(content)?).map_err(io::Error::other).with_path(&self.directory)
    }

    /// `path` names `output` in errors.
    pub fn copy_to(&self, content: Content, output: &mut impl Write, path: &Path) -> Result<()> {
        for hash in self.list_chunks(content)? {
            output.write_all(&self.packs.read().read(&hash)?).with_path(path)?;
        }
        Ok(())
    }

    fn list_chunks(&self, content: Content) -> Result<Vec<Hash>> {
        if !content.is_chunked() {
            return Ok(vec![content.hash]);
        }
        Ok(self.packs.read().read(&content.hash)?.as_chunks().0.to_vec())
    }

    /// Frees the chunks that no content in `live_contents` uses.
    pub fn retain(&self, live_contents: HashSet<Content>) -> Result<()> {
        let mut live_hashes = HashSet::new();
        for content in live_contents.into_iter().filter(|content| self.contains(*content)) {
            live_hashes.insert(content.hash);
            live_hashes.extend(self.list_chunks(content)?);
        }
        self.packs.write().compact(&live_hashes)
    }
}

impl BlobWriter<'_> {
    /// Stores everything that `input` yields. `path` names `input` in errors.
    pub fn store(&mut self, mut input: impl Read, path: &Path) -> Result<Content> {
        let mut head = Vec::with_capacity(AVERAGE_CHUNK_BYTES + 1);
        input.by_ref().take(AVERAGE_CHUNK_BYTES as u64 + 1).read_to_end(&mut head).with_path(path)?;
        if head.len() <= AVERAGE_CHUNK_BYTES {
            return Ok(Content { hash: self.store_chunk(&head)?, size: head.len() as u64 });
        }
        let mut hashes = Vec::new();
        let mut size = 0;
        for chunk in StreamCDC::new(head.chain(input), MIN_CHUNK_BYTES, AVERAGE_CHUNK_BYTES, MAX_CHUNK_BYTES) {
            let chunk = chunk.with_path(path)?;
            hashes.push(self.store_chunk(&chunk.data)?);
            size += chunk.length as u64;
        }
        Ok(Content { hash: self.store_chunk(hashes.as_flattened())?, size })
    }

    fn store_chunk(&mut self, bytes: &[u8]) -> Result<Hash> {
        let hash = compute_hash(bytes);
        if !self.blobs.packs.read().contains(&hash) {
            self.compressor.set_compression_level(1).with_path(&self.blobs.directory)?;
            let frame = self.compressor.compress(bytes).with_path(&self.blobs.directory)?;
            let added_bytes = self.blobs.packs.write().append(hash, &frame)?;
            self.blobs.written_bytes.fetch_add(added_bytes, Ordering::Relaxed);
        }
        Ok(hash)
    }
}
