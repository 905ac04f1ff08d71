//! Stores the contents of the files that a scan found new or changed.

use std::io::Read;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::blobs::{BlobWriter, Blobs};
use crate::changes::{DEFAULT_FILE_MODE, Entry, get_content};
use crate::error::{Error, Result};
use crate::git::{GitPart, classify};
use crate::ignore_rules::open_regular_file;
use crate::manifest::{Manifest, Node, get_state};
use crate::path::RelativePath;
use crate::project::Project;
use crate::scan::Found;

const MAX_THREAD_COUNT: usize = 8;
const MIN_FILES_PER_THREAD: usize = 64;

/// The progress of a checkpoint, which another thread can display.
#[derive(Debug, Default)]
pub struct Progress {
    stored_count: AtomicUsize,
    total_count: AtomicUsize,
}

impl Progress {
    /// Returns how many files have been stored, and how many are to be stored. Both are 0 while files are listed.
    pub fn get_counts(&self) -> (usize, usize) {
        let total_count = self.total_count.load(Ordering::Relaxed);
        (self.stored_count.load(Ordering::Relaxed).min(total_count), total_count)
    }
}

pub(crate) struct Ingester<'a> {
    pub project: &'a Project,
    pub manifest: &'a Manifest,
    pub blobs: &'a Blobs,
    pub progress: &'a Progress,
    /// The value of [`Blobs::written_bytes`] at which the store is full.
    pub written_bytes_limit: u64,
    pub max_store_bytes: u64,
    /// Whether a file that does not fit is excluded. Otherwise that is an error.
    pub allows_partial: bool,
}

impl Ingester<'_> {
    /// Returns the new node of each path, or `None` for a file that has disappeared.
    pub fn ingest(&self, paths: &[(RelativePath, Found)]) -> Result<Vec<(RelativePath, Option<Node>)>> {
        self.progress.stored_count.store(0, Ordering::Relaxed);
        self.progress.total_count.store(paths.len(), Ordering::Relaxed);
        let ingest_share = || {
            let mut writer = self.blobs.create_writer();
            let mut nodes = Vec::new();
            while let Some((path, found)) = paths.get(self.progress.stored_count.fetch_add(1, Ordering::Relaxed)) {
                nodes.push((path.clone(), self.ingest_path(&mut writer, path, found)?));
            }
            Ok(nodes)
        };
        let mut thread_count = (paths.len() / MIN_FILES_PER_THREAD).min(MAX_THREAD_COUNT);
        if thread_count > 1 {
            thread_count = thread_count.min(std::thread::available_parallelism().map_or(1, NonZero::get));
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> = (1..thread_count).map(|_| scope.spawn(ingest_share)).collect();
            let mut nodes = ingest_share()?;
            for thread in threads {
                nodes.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(nodes)
        })
    }

    fn ingest_path(&self, writer: &mut BlobWriter, path: &RelativePath, found: &Found) -> Result<Option<Node>> {
        let absolute_path = self.project.to_absolute(path);
        let (size, mut mode, fingerprint, identity) = match *found {
            Found::Known(ref node) => return Ok(Some(node.clone())),
            Found::PackedRef(ref bytes) => {
                let content = writer.store(&bytes[..], &absolute_path)?;
                return Ok(Some(Entry::File { content, mode: DEFAULT_FILE_MODE }.into()));
            }
            Found::UnreadFile { size, mode, fingerprint, identity } => (size, mode, fingerprint, identity),
        };
        let excluded = Node::from(Entry::Excluded { version: fingerprint, is_ignored: false });
        if self.blobs.written_bytes() >= self.written_bytes_limit {
            return if self.allows_partial {
                Ok(Some(excluded))
            } else {
                Err(Error::StoreFull { max_bytes: self.max_store_bytes })
            };
        }
        let file = match open_regular_file(&absolute_path) {
            Ok(file) => file,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            // A file that has only lost its read permission keeps its content, so that an undo can restore the mode.
            Err(_) => {
                return Ok(Some(
                    match get_content(&get_state(self.manifest, path)).filter(|content| content.size == size) {
                        Some(content) => Entry::File { content, mode }.into(),
                        None => excluded,
                    },
                ));
            }
        };
        // A packed ref has no mode of its own, and must equal its loose form.
        if matches!(classify(self.project, path), Some(GitPart::Reference | GitPart::Foreign)) {
            mode = DEFAULT_FILE_MODE;
        }
        // A file that grows meanwhile has an event pending, and a new fingerprint.
        let content = writer.store(file.take(size), &absolute_path)?;
        Ok(Some(Node { entry: Entry::File { content, mode }, fingerprint, identity }))
    }
}
