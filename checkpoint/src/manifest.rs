//! The last known state of every path of a project.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::changes::{Entry, State, UNKNOWN, is_excluded};
use crate::path::RelativePath;

pub(crate) type Manifest = BTreeMap<RelativePath, Node>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub entry: Entry,
    /// A hash of a file's metadata at the time its content was read. 0 means that the file must be read again.
    pub fingerprint: u64,
    /// Present for a file with one name, if the file system records its creation time.
    pub identity: Option<FileIdentity>,
}

/// Identifies a file across renames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FileIdentity {
    pub inode: u64,
    pub created_at: SystemTime,
}

impl From<Entry> for Node {
    fn from(entry: Entry) -> Self {
        Self { entry, fingerprint: 0, identity: None }
    }
}

/// Returns the state of `path`, which is unknown inside an excluded directory.
pub(crate) fn get_state(manifest: &Manifest, path: &RelativePath) -> State {
    let get_entry = |path: &RelativePath| manifest.get(path).map(|node| node.entry.clone());
    match get_entry(path) {
        None if is_excluded(&path.iter_ancestors().rev().find_map(|ancestor| get_entry(&ancestor))) => UNKNOWN,
        state => state,
    }
}
