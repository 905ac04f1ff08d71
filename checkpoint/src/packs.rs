//! Compressed chunks, addressed by hash, in append-only pack files.
//!
//! `N.pack` is a sequence of records: a header with the hash and the length, then a zstd frame. `N.index` repeats the
//! headers of the records that have been synced, so that opening a pack need not read it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, PathContext, Result};
use crate::journal::open_durably;

pub(crate) type Hash = [u8; 20];

const HEADER_BYTES: usize = size_of::<Hash>() + 4;
const MAX_PACK_BYTES: u64 = 64 << 20;
const WRITE_BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Location {
    pack_id: u32,
    /// The position of the zstd frame.
    offset: u32,
    length: u32,
}

struct Pack {
    file: File,
    length: u64,
    /// The headers that are not in the index file yet.
    unindexed_headers: Vec<u8>,
    index_length: u64,
}

pub(crate) struct Packs {
    directory: PathBuf,
    packs: BTreeMap<u32, Pack>,
    locations: HashMap<Hash, Location>,
    /// Records that follow the last pack's `length`, and are not written yet.
    write_buffer: Vec<u8>,
}

pub(crate) fn compute_hash(bytes: &[u8]) -> Hash {
    let digest = blake3::hash(bytes);
    std::array::from_fn(|index| digest.as_bytes()[index])
}

fn parse_header(header: &[u8; HEADER_BYTES]) -> (Hash, u32) {
    let length = std::array::from_fn(|index| header[size_of::<Hash>() + index]);
    (std::array::from_fn(|index| header[index]), u32::from_le_bytes(length))
}

/// Returns the content of `frame`, if it has the expected hash.
fn decompress_verified(frame: &[u8], hash: &Hash) -> Option<Vec<u8>> {
    let size = zstd::zstd_safe::get_frame_content_size(frame).ok()??;
    let bytes = zstd::bulk::decompress(frame, size.min(MAX_PACK_BYTES) as usize).ok()?;
    (compute_hash(&bytes) == *hash).then_some(bytes)
}

impl Packs {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut packs = Self {
            directory: directory.into(),
            packs: BTreeMap::new(),
            locations: HashMap::new(),
            write_buffer: Vec::new(),
        };
        for entry in fs::read_dir(directory).with_path(directory)? {
            let name = entry.with_path(directory)?.file_name();
            if let Some(pack_id) = name.to_str().and_then(|name| name.strip_suffix(".pack")?.parse().ok()) {
                packs.open_pack(pack_id)?;
            }
        }
        Ok(packs)
    }

    fn get_path(&self, pack_id: u32, extension: &str) -> PathBuf {
        self.directory.join(format!("{pack_id}.{extension}"))
    }

    /// Loads the index, and verifies the records that follow it. An incomplete record is truncated.
    fn open_pack(&mut self, pack_id: u32) -> Result<()> {
        let path = self.get_path(pack_id, "pack");
        let file = open_durably(&path)?;
        let file_length = file.metadata().with_path(&path)?.len();
        // A missing index is rebuilt from the pack.
        let index = fs::read(self.get_path(pack_id, "index")).unwrap_or_default();
        let mut indexed_headers = index.as_chunks::<HEADER_BYTES>().0.iter();
        let mut pack = Pack { file, length: 0, unindexed_headers: Vec::new(), index_length: 0 };
        loop {
            let offset = pack.length + HEADER_BYTES as u64;
            let fits = |header: &[u8; HEADER_BYTES]| {
                (1..=file_length.saturating_sub(offset)).contains(&parse_header(header).1.into())
            };
            let header = match indexed_headers.next() {
                Some(header) if pack.unindexed_headers.is_empty() && fits(header) => {
                    pack.index_length += HEADER_BYTES as u64;
                    *header
                }
                _ => {
                    let mut header = [0; HEADER_BYTES];
                    if pack.file.read_exact_at(&mut header, pack.length).is_err() || !fits(&header) {
                        break;
                    }
                    let (hash, length) = parse_header(&header);
                    let mut frame = vec![0; length as usize];
                    pack.file.read_exact_at(&mut frame, offset).with_path(&path)?;
                    if decompress_verified(&frame, &hash).is_none() {
                        break;
                    }
                    pack.unindexed_headers.extend(header);
                    header
                }
            };
            let (hash, length) = parse_header(&header);
            self.locations.insert(hash, Location { pack_id, offset: offset as u32, length });
            pack.length = offset + u64::from(length);
        }
        if pack.length < file_length {
            pack.file.set_len(pack.length).with_path(&path)?;
        }
        self.packs.insert(pack_id, pack);
        Ok(())
    }

    pub fn contains(&self, hash: &Hash) -> bool {
        self.locations.contains_key(hash)
    }

    /// Adds a compressed chunk, and returns the number of bytes by which the store grows.
    pub fn append(&mut self, hash: Hash, frame: &[u8]) -> Result<u64> {
        if self.write_buffer.len() >= WRITE_BUFFER_BYTES {
            self.flush()?;
        }
        if self.packs.last_key_value().is_none_or(|(_, pack)| pack.length >= MAX_PACK_BYTES) {
            self.start_pack()?;
        }
        let (&pack_id, pack) = self.packs.iter_mut().next_back().expect("a pack was just started");
        let header = [&hash[..], &(frame.len() as u32).to_le_bytes()].concat();
        pack.unindexed_headers.extend(&header);
        self.write_buffer.extend(&header);
        let offset = (pack.length + self.write_buffer.len() as u64) as u32;
        self.write_buffer.extend(frame);
        self.locations.insert(hash, Location { pack_id, offset, length: frame.len() as u32 });
        Ok((2 * HEADER_BYTES + frame.len()) as u64)
    }

    fn start_pack(&mut self) -> Result<()> {
        self.flush()?;
        let pack_id = self.packs.last_key_value().map_or(0, |(pack_id, _)| pack_id + 1);
        self.open_pack(pack_id)
    }

    /// Writes the buffer. After an error the buffer is kept, so that the next call tries again.
    pub fn flush(&mut self) -> Result<()> {
        if let Some(pack) = self.packs.values_mut().next_back() {
            pack.file.write_all_at(&self.write_buffer, pack.length).with_path(&self.directory)?;
            pack.length += std::mem::take(&mut self.write_buffer).len() as u64;
        }
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.flush()?;
        for (pack_id, pack) in self.packs.iter_mut().filter(|(_, pack)| !pack.unindexed_headers.is_empty()) {
            let index_path = self.directory.join(format!("{pack_id}.index"));
            pack.file.sync_data().with_path(&self.directory)?;
            let mut index = File::options().create(true).append(true).open(&index_path).with_path(&index_path)?;
            index.set_len(pack.index_length).with_path(&index_path)?;
            index.write_all(&pack.unindexed_headers).with_path(&index_path)?;
            pack.index_length += std::mem::take(&mut pack.unindexed_headers).len() as u64;
        }
        Ok(())
    }

    fn read_frame(&self, location: Location) -> Result<Vec<u8>> {
        let pack = &self.packs[&location.pack_id];
        let mut frame = vec![0; location.length as usize];
        match u64::from(location.offset).checked_sub(pack.length) {
            Some(start) => frame.copy_from_slice(&self.write_buffer[start as usize..][..location.length as usize]),
            None => pack.file.read_exact_at(&mut frame, location.offset.into()).with_path(&self.directory)?,
        }
        Ok(frame)
    }

    pub fn read(&self, hash: &Hash) -> Result<Vec<u8>> {
        let frame = self.locations.get(hash).map(|location| self.read_frame(*location)).transpose()?;
        frame.and_then(|frame| decompress_verified(&frame, hash)).ok_or_else(|| Error::Io {
            path: self.directory.clone(),
            source: io::Error::new(io::ErrorKind::InvalidData, "a stored chunk is missing or damaged"),
        })
    }

    /// Rewrites each pack of which over a twentieth is not in `live_hashes`.
    pub fn compact(&mut self, live_hashes: &HashSet<Hash>) -> Result<()> {
        self.flush()?;
        self.locations.retain(|hash, _| live_hashes.contains(hash));
        let mut live_chunks: BTreeMap<u32, Vec<(Hash, Location)>> =
            self.packs.keys().map(|pack_id| (*pack_id, Vec::new())).collect();
        for (hash, location) in &self.locations {
            live_chunks.entry(location.pack_id).or_default().push((*hash, *location));
        }
        live_chunks.retain(|pack_id, chunks| {
            let live_bytes: u64 = chunks.iter().map(|(_, chunk)| u64::from(chunk.length) + HEADER_BYTES as u64).sum();
            live_bytes * 20 <= self.packs[pack_id].length * 19
        });
        if !live_chunks.is_empty() {
            self.start_pack()?;
        }
        for (pack_id, mut chunks) in live_chunks {
            chunks.sort_unstable_by_key(|(_, location)| location.offset);
            for (hash, location) in chunks {
                self.append(hash, &self.read_frame(location)?)?;
            }
            self.sync()?;
            self.packs.remove(&pack_id);
            // An empty pack has no index.
            let _ = fs::remove_file(self.get_path(pack_id, "index"));
            fs::remove_file(self.get_path(pack_id, "pack")).with_path(&self.directory)?;
        }
        Ok(())
    }
}
