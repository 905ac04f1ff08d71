//! Caches one directory of entries in memory, and keeps the cache consistent with the disk.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;

use super::index::SearchIndex;
use super::{DirectoryWatcher, Entry, Kind, Scope};
use crate::files::FileFingerprint;

const MAX_FILE_BYTES: u64 = 64 << 10;

pub struct EntryDirectory {
    path: PathBuf,
    kind: Kind,
    scope: Scope,
    /// The directory's inode and its watch descriptor.
    watched: Option<(u64, Option<i32>)>,
    files: HashMap<OsString, (Option<FileFingerprint>, Option<usize>)>,
    /// The entries, in the search index's order. A changed entry leaves its slot empty and takes a new slot.
    slots: Vec<Option<Arc<Entry>>>,
    empty_slot_count: usize,
    index: SearchIndex,
    /// The error message for each Markdown file that is not a valid entry, by file name. The empty name stands for the
    /// directory.
    pub problems: BTreeMap<OsString, String>,
    /// Incremented on every change.
    pub generation: u64,
}

impl EntryDirectory {
    pub fn new(path: PathBuf, kind: Kind, scope: Scope) -> Self {
        Self {
            path,
            kind,
            scope,
            watched: None,
            files: HashMap::new(),
            slots: Vec::new(),
            empty_slot_count: 0,
            index: SearchIndex::default(),
            problems: BTreeMap::new(),
            generation: 0,
        }
    }

    pub fn refresh(&mut self, watcher: &mut DirectoryWatcher) {
        // An inaccessible directory has no inode here, and `list_file_names` reports the error.
        let inode = self.path.metadata().ok().map(|metadata| metadata.ino());
        let descriptor = self
            .watched
            .filter(|(watched_inode, _)| Some(*watched_inode) == inode)
            .and_then(|(_, descriptor)| descriptor);
        let names = watcher.take_changed_names(descriptor).unwrap_or_else(|| {
            self.watched = inode.map(|inode| (inode, watcher.add_directory(&self.path)));
            self.problems.remove(OsStr::new(""));
            let listing = self.list_file_names().unwrap_or_else(|cause| {
                self.problems.insert("".into(), format!("{} is ignored: {cause}", self.path.display()));
                HashSet::new()
            });
            listing.into_iter().chain(self.files.keys().cloned()).collect()
        });
        let is_entry = |name: &OsString| {
            name.to_str().is_some_and(|name| !name.starts_with('.') && name.to_lowercase().ends_with(".md"))
        };
        for name in names.into_iter().filter(is_entry) {
            self.reload_file(name);
        }
        if self.empty_slot_count > 64 && self.empty_slot_count > self.slots.len() / 2 {
            *self = Self { generation: self.generation, ..Self::new(self.path.clone(), self.kind, self.scope.clone()) };
            self.refresh(watcher);
        }
    }

    pub fn close(self, watcher: &mut DirectoryWatcher) {
        if let Some((_, Some(descriptor))) = self.watched {
            watcher.remove_watch(descriptor);
        }
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.slots.iter().flatten()
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Entry>> {
        self.slots[self.files.get(OsStr::new(&format!("{id}.md")))?.1?].as_ref()
    }

    pub fn score_entries(&self, query: &[String]) -> impl Iterator<Item = (f32, &Arc<Entry>)> + use<'_> {
        self.index
            .compute_scores(query)
            .into_iter()
            .zip(&self.slots)
            .filter_map(|(score, slot)| Some((score, slot.as_ref()?)))
    }

    fn list_file_names(&self) -> Result<HashSet<OsString>, String> {
        match fs::read_dir(&self.path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(HashSet::new()),
            _ if self.is_shared() && self.path.is_symlink() => Err("it is a symbolic link".into()),
            listing => Ok(listing.map_err(|error| error.to_string())?.flatten().map(|file| file.file_name()).collect()),
        }
    }

    fn is_shared(&self) -> bool {
        matches!(self.scope, Scope::Shared(_))
    }

    fn reload_file(&mut self, name: OsString) {
        let path = self.path.join(&name);
        let is_directory_ignored = self.problems.contains_key(OsStr::new(""));
        // A file without readable metadata is treated as deleted.
        let metadata = if is_directory_ignored { None } else { path.symlink_metadata().ok() };
        let fingerprint = metadata.as_ref().map(FileFingerprint::from_metadata);
        if metadata.is_some() && self.files.get(&name).is_some_and(|(cached, _)| *cached == fingerprint) {
            return;
        }
        self.generation += 1;
        self.problems.remove(&name);
        if let Some((_, Some(slot))) = self.files.remove(&name) {
            self.slots[slot] = None;
            self.empty_slot_count += 1;
        }
        let Some(metadata) = metadata else { return };
        let slot = match self.read_entry(path.clone(), &metadata) {
            Ok(entry) => {
                self.index.push(&entry.content);
                self.slots.push(Some(Arc::new(entry)));
                Some(self.slots.len() - 1)
            }
            Err(cause) => {
                self.problems
                    .insert(name.clone(), format!("{} is ignored, and left as it is: {cause}", path.display()));
                None
            }
        };
        self.files.insert(name, (fingerprint, slot));
    }

    fn read_entry(&self, path: PathBuf, metadata: &fs::Metadata) -> Result<Entry, String> {
        if metadata.is_symlink() {
            return Err("it is a symbolic link".into());
        }
        if !metadata.is_file() {
            return Err("it is not a regular file".into());
        }
        if metadata.len() > MAX_FILE_BYTES {
            return Err("it is over 64 KiB".into());
        }
        let text = fs::read_to_string(&path).map_err(|error| format!("{error}; save it as readable UTF-8 text"))?;
        // A modification time that is out of range only affects ranking, so the Unix epoch replaces it.
        let updated_at = Timestamp::from_millisecond(metadata.mtime() * 1000 + metadata.mtime_nsec() / 1_000_000)
            .unwrap_or_default();
        Entry::parse(self.kind, self.scope.clone(), path, text, updated_at)
    }
}
