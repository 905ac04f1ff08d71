//! Stores small JSON records in sled. One dedicated thread applies the writes in order, and each batch is atomic.

pub mod format;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Result, files};

const BATCHED_SYNC_DELAY: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum disk space to reserve for sled's log, because sled fails permanently after one failed write.
const MIN_RESERVED_BYTES: u64 = 1 << 20;
/// sled stores larger values in files that it never syncs, so the store spills such values to its own files.
const MAX_INLINE_BYTES: usize = 4096;
/// The prefix of a value that names a spill file. No JSON text starts with it.
const SPILL_MARKER: &[u8] = b"@";

#[derive(Clone)]
pub struct Store {
    disk: Arc<Database>,
    writer: mpsc::Sender<WriteRequest>,
    /// Signals every commit, and any other change to the data that clients list.
    pub changes: tokio::sync::watch::Sender<()>,
}

/// Changes that are stored atomically.
#[derive(Default)]
pub struct Batch(Vec<(String, Option<Vec<u8>>)>);

/// Resolves when a batch is on disk. The batch is written whether or not this future is awaited.
pub struct CommitFuture(oneshot::Receiver<Result<()>>);

impl Future for CommitFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let build_stopped_error = |_| Err(ErrorKind::Storage.with_message("the store has stopped; restart the daemon"));
        Pin::new(&mut self.0).poll(cx).map(|result| result.unwrap_or_else(build_stopped_error))
    }
}

struct WriteRequest {
    batch: Batch,
    durability: Durability,
    result_sender: Option<oneshot::Sender<Result<()>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Immediate,
    Batched,
    Deferred,
}

struct Database {
    db: sled::Db,
    /// sled's log file. On Linux, sled's `flush` only starts the write-back; syncing this handle completes it.
    log: File,
    directory: PathBuf,
    /// Held while writing. A reader holds it to get a consistent snapshot.
    write_lock: Mutex<()>,
}

impl Batch {
    pub fn put(&mut self, key: String, record: &impl Serialize) -> &mut Self {
        self.0.push((key, Some(serde_json::to_vec(record).expect("records are plain data"))));
        self
    }

    pub fn remove(&mut self, key: String) -> &mut Self {
        self.0.push((key, None));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[cfg(test)]
    pub fn apply_to(self, disk: &mut BTreeMap<String, Vec<u8>>) {
        for (key, value) in self.0 {
            disk.remove(&key);
            disk.extend(value.map(|value| (key, value)));
        }
    }
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        files::create_private_dir(&directory.join("large"))?;
        prepare_directory(directory).map_err(|error| Error::from_file_error(directory, error))?;
        let config = sled::Config::new().path(directory).cache_capacity(1 << 20).flush_every_ms(Some(60_000));
        let db = config.open().map_err(|error| Error::from_file_error(directory, error))?;
        let log = File::options()
            .write(true)
            .open(directory.join("db"))
            .map_err(|error| Error::from_file_error(directory, error))?;
        let disk = Arc::new(Database { db, log, directory: directory.into(), write_lock: Mutex::default() });
        let (writer, requests) = mpsc::channel();
        let writer_database = disk.clone();
        let thread =
            std::thread::Builder::new().name("store".into()).spawn(move || writer_database.run_writer(&requests));
        thread.map_err(|error| Error::from_file_error(directory, error))?;
        Ok(Self { disk, writer, changes: Default::default() })
    }

    /// Queues `batch` for an immediate sync. To preserve write order, call this under the lock that ordered the change.
    pub fn commit(&self, batch: Batch) -> CommitFuture {
        self.changes.send_if_modified(|()| !batch.is_empty());
        self.submit_batch(batch, Durability::Immediate)
    }

    /// Queues `batch` without requesting a sync. Use this for records that recovery can rebuild from a transcript.
    pub fn write_deferred(&self, batch: Batch) {
        self.enqueue_write(WriteRequest { batch, durability: Durability::Deferred, result_sender: None });
    }

    /// Queues `batch` to be synced within `BATCHED_SYNC_DELAY`. Writes in that interval share one sync.
    pub fn write_batched(&self, batch: Batch) {
        self.enqueue_write(WriteRequest { batch, durability: Durability::Batched, result_sender: None });
    }

    /// Waits for the queued writes, and returns whether reads now see all of them. Returns `false` if the disk is full.
    pub async fn wait_for_writes(&self) -> bool {
        self.submit_batch(Batch::default(), Durability::Deferred).await.is_ok()
    }

    /// Calls `callback` with each key and record of a consistent snapshot. Writes are blocked meanwhile.
    pub fn visit_records(&self, mut callback: impl FnMut(&str, &RawValue) -> Result<()>) -> Result<()> {
        let _write_guard = self.disk.write_lock.lock();
        self.disk.db.iter().try_for_each(|item| {
            let (key, value) = item.map_err(|error| self.disk.wrap_error(error))?;
            callback(&String::from_utf8_lossy(&key), &self.disk.decode_record::<Box<RawValue>>(&key, &value)?)
        })
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.disk.db.get(key).map_err(|error| self.disk.wrap_error(error))?;
        value.map(|value| self.disk.decode_record(key.as_bytes(), &value)).transpose()
    }

    /// Returns the records whose key starts with `prefix`, in key order.
    pub fn scan<T: DeserializeOwned>(&self, prefix: &str) -> impl DoubleEndedIterator<Item = Result<T>> + use<T> {
        let disk = self.disk.clone();
        self.disk.db.scan_prefix(prefix).map(move |item| {
            let (key, value) = item.map_err(|error| disk.wrap_error(error))?;
            disk.decode_record(&key, &value)
        })
    }

    fn enqueue_write(&self, request: WriteRequest) {
        if self.writer.send(request).is_err() {
            tracing::error!("cannot queue a write: the store's writer thread has stopped");
        }
    }

    fn submit_batch(&self, batch: Batch, durability: Durability) -> CommitFuture {
        let (result_sender, result) = oneshot::channel();
        self.enqueue_write(WriteRequest { batch, durability, result_sender: Some(result_sender) });
        CommitFuture(result)
    }
}

impl Database {
    /// Applies write requests until the channel closes. Queued requests share one sync, and failed writes are retried.
    fn run_writer(&self, requests: &mpsc::Receiver<WriteRequest>) {
        let mut pending_writes = BTreeMap::new();
        let mut unused_files = Vec::new();
        let mut deadline = None::<Instant>;
        loop {
            let timeout = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            let first = match requests.recv_timeout(timeout) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let was_failing = !pending_writes.is_empty();
            let mut needs_sync = timeout.is_zero();
            let mut result_senders = Vec::new();
            for WriteRequest { batch, durability, result_sender } in first.into_iter().chain(requests.try_iter()) {
                pending_writes.extend(batch.0);
                result_senders.extend(result_sender);
                needs_sync |= durability == Durability::Immediate;
                if durability == Durability::Batched && deadline.is_none() {
                    deadline = Some(Instant::now() + BATCHED_SYNC_DELAY);
                }
            }
            if needs_sync {
                deadline = None;
            }
            let mut result = self
                .apply_pending_writes(&mut pending_writes, &mut unused_files)
                .map_err(|error| self.wrap_error(error));
            match &result {
                Ok(()) if needs_sync || was_failing => result = self.sync_log(&mut unused_files),
                Ok(()) => {}
                Err(_) => deadline = Some(Instant::now() + RETRY_INTERVAL),
            }
            if let Err(error) = &result
                && !was_failing
            {
                tracing::error!(%error, "cannot write to the store");
            }
            for result_sender in result_senders {
                // The caller may have dropped its `CommitFuture`.
                let _ = result_sender.send(result.clone());
            }
        }
    }

    /// Writes `pending_writes` to sled and clears it. On failure, `pending_writes` is unchanged.
    fn apply_pending_writes(
        &self,
        pending_writes: &mut BTreeMap<String, Option<Vec<u8>>>,
        unused_files: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        if pending_writes.is_empty() {
            return Ok(());
        }
        let _write_guard = self.write_lock.lock();
        let mut changes = Vec::new();
        let mut replaced_files = Vec::new();
        let mut spill_files = Vec::new();
        #[cfg(target_os = "linux")]
        self.reserve_space(
            pending_writes.values().flatten().map(|value| value.len().min(MAX_INLINE_BYTES) as u64).sum(),
        )?;
        for (key, value) in &*pending_writes {
            replaced_files.extend(self.db.get(key)?.and_then(|old| self.get_spill_path(&old)));
            let stored = match value {
                Some(value) if value.len() > MAX_INLINE_BYTES => {
                    let name = format!("{:016x}", fastrand::u64(..));
                    let path = self.directory.join("large").join(&name);
                    let write_result = files::replace_file(&path, value);
                    spill_files.push(path);
                    if let Err(error) = write_result {
                        remove_spill_files(&mut spill_files);
                        return Err(error);
                    }
                    Some([SPILL_MARKER, name.as_bytes()].concat().into())
                }
                value => value.as_deref().map(sled::IVec::from),
            };
            changes.push((key.as_str(), stored));
        }
        self.write_changes(changes)?;
        unused_files.append(&mut replaced_files);
        pending_writes.clear();
        Ok(())
    }

    fn write_changes(&self, changes: Vec<(&str, Option<sled::IVec>)>) -> sled::Result<()> {
        // A single change avoids sled's batch, which costs two more disk waits.
        if let [(key, value)] = &changes[..] {
            return self.db.fetch_and_update(key, |_| value.clone()).map(drop);
        }
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.db.apply_batch(batch)
    }

    /// Preallocates space for sled's log, so that a full disk fails this call instead of a write inside sled.
    #[cfg(target_os = "linux")]
    fn reserve_space(&self, bytes: u64) -> io::Result<()> {
        use rustix::io::Errno;
        use std::os::unix::fs::MetadataExt;
        let file = self.log.metadata()?;
        let required_bytes = MIN_RESERVED_BYTES + bytes * 4;
        let reserved_bytes = (file.blocks() * 512).saturating_sub(file.len());
        if reserved_bytes >= required_bytes + MIN_RESERVED_BYTES {
            return Ok(());
        }
        let allocate_space = |extra_bytes| {
            rustix::fs::fallocate(
                &self.log,
                rustix::fs::FallocateFlags::KEEP_SIZE,
                0,
                file.len() + required_bytes + extra_bytes,
            )
        };
        match allocate_space(2 * MIN_RESERVED_BYTES).or_else(|_| allocate_space(0)) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) if reserved_bytes < required_bytes => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn sync_log(&self, unused_files: &mut Vec<PathBuf>) -> Result<()> {
        self.db
            .flush()
            .map_err(io::Error::from)
            .and_then(|_| self.log.sync_data())
            .map_err(|error| self.wrap_error(error))?;
        remove_spill_files(unused_files);
        Ok(())
    }

    fn decode_record<T: DeserializeOwned>(&self, key: &[u8], value: &[u8]) -> Result<T> {
        let spilled = self
            .get_spill_path(value)
            .map(|path| std::fs::read(&path).map_err(|error| Error::from_file_error(&path, error)));
        serde_json::from_slice(spilled.transpose()?.as_deref().unwrap_or(value))
            .map_err(|error| self.wrap_error(format_args!("the record {} is damaged: {error}", key.escape_ascii())))
    }

    fn get_spill_path(&self, value: &[u8]) -> Option<PathBuf> {
        Some(self.directory.join("large").join(std::str::from_utf8(value.strip_prefix(SPILL_MARKER)?).ok()?))
    }

    fn wrap_error(&self, cause: impl std::fmt::Display) -> Error {
        Error::from_file_error(&self.directory, cause)
    }
}

/// Deletes the files in `paths`, and clears it. A file that cannot be deleted only wastes disk space.
fn remove_spill_files(paths: &mut Vec<PathBuf>) {
    for path in paths.drain(..) {
        if let Err(error) = std::fs::remove_file(&path) {
            tracing::debug!(path = %path.display(), %error, "cannot remove an unused spill file");
        }
    }
}

/// Removes partial snapshots. sled writes a snapshot when it opens, and reports corruption if a crash or a full disk
/// truncated an earlier one.
fn prepare_directory(directory: &Path) -> io::Result<()> {
    for file in std::fs::read_dir(directory)?
        .flatten()
        .filter(|file| file.path().extension().is_some_and(|extension| extension == "generating"))
    {
        std::fs::remove_file(file.path())?;
    }
    // On a full disk, releasing the space preallocated past the log's end lets sled write its snapshot.
    let statistics = rustix::fs::statvfs(directory)?;
    match File::options().write(true).open(directory.join("db")) {
        Ok(log) if statistics.f_bavail.saturating_mul(statistics.f_frsize) < MIN_RESERVED_BYTES => {
            log.set_len(log.metadata()?.len())
        }
        _ => Ok(()),
    }
}

/// Returns a short random id that is not a key of `map`.
pub fn generate_unique_id<K: Borrow<str> + From<String> + Ord, T>(map: &BTreeMap<K, T>) -> K {
    loop {
        let id = agentd_harness_state::generate_id();
        if !map.contains_key(id.as_str()) {
            return id.into();
        }
    }
}

/// Returns the values whose key starts with `prefix`.
pub fn find_by_prefix<'a, K: Borrow<str> + Ord, T>(
    map: &'a BTreeMap<K, T>,
    prefix: &'a str,
) -> impl Iterator<Item = &'a T> {
    let entries = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    entries.take_while(move |(key, _)| (*key).borrow().starts_with(prefix)).map(|(_, value)| value)
}
