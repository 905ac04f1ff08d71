//! Compares and merges git index files by their entries.

use std::collections::{BTreeMap, BTreeSet};

use gix_index::entry::{Flags, Mode};
use gix_index::hash::{Kind, ObjectId};
use gix_index::write::{Extensions, Options};

use crate::blobs::Blobs;
use crate::changes::{State, get_content};
use crate::error::Result;

pub(crate) struct Index(gix_index::State);

/// The entries of each path, one for each merge stage.
type EntriesByPath<'a> = BTreeMap<&'a [u8], Vec<(ObjectId, Mode, Flags)>>;

impl Index {
    /// Returns `None` if the bytes are not a valid index.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        [Kind::Sha1, Kind::Sha256].into_iter().find_map(|kind| {
            let timestamp = std::time::SystemTime::UNIX_EPOCH.into();
            let (state, _) = gix_index::State::from_bytes(bytes, timestamp, kind, Default::default()).ok()?;
            Some(Self(state))
        })
    }

    /// Whether `path` is a tracked file, or a directory that holds one.
    pub fn tracks(&self, path: &[u8]) -> bool {
        self.0.entry_index_by_path(path.into()).is_ok() || self.0.path_is_directory(path.into())
    }

    fn group_entries(&self) -> EntriesByPath<'_> {
        let mut entries = EntriesByPath::new();
        let significant_flags =
            Flags::STAGE_MASK | Flags::EXTENDED | Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE | Flags::ASSUME_VALID;
        for entry in self.0.entries() {
            entries.entry(entry.path(&self.0)).or_default().push((
                entry.id,
                entry.mode,
                entry.flags & significant_flags,
            ));
        }
        entries
    }
}

/// Returns `None` for a missing or invalid index, and for a split index, which holds only some of the entries.
fn read_index(blobs: &Blobs, state: &State) -> Result<Option<Index>> {
    let bytes = get_content(state).map(|content| blobs.read_bytes(content)).transpose()?;
    Ok(bytes.and_then(|bytes| Index::parse(&bytes)).filter(|index| index.0.link().is_none()))
}

pub(crate) fn have_equal_entries(blobs: &Blobs, left: &State, right: &State) -> Result<bool> {
    let indexes = read_index(blobs, left)?.zip(read_index(blobs, right)?);
    Ok(indexes.is_some_and(|(left, right)| left.group_entries() == right.group_entries()))
}

/// Returns the index `current` with the entry changes between `before` and `after`. A path that `current` has changed
/// too stays as it is. Returns `None` if an index cannot be merged.
pub(crate) fn merge_indexes(blobs: &Blobs, before: &State, after: &State, current: &State) -> Result<Option<Vec<u8>>> {
    let Some(current_index) = read_index(blobs, current)?.filter(|index| !index.0.is_sparse()) else { return Ok(None) };
    let read_or_empty = |state: &State| match state {
        None => Ok(Some(Index(gix_index::State::new(current_index.0.object_hash())))),
        state => read_index(blobs, state),
    };
    let Some((before_index, after_index)) = read_or_empty(before)?.zip(read_or_empty(after)?) else { return Ok(None) };
    let [before, after, current] = [&before_index, &after_index, &current_index].map(Index::group_entries);
    let is_replaced = |path: &&[u8]| before.get(path) != after.get(path) && before.get(path) == current.get(path);
    let replaced_paths: BTreeSet<&[u8]> = before.keys().chain(after.keys()).copied().filter(is_replaced).collect();

    // Without cached file metadata git compares contents, so the new file's timestamp cannot hide a modification.
    let mut merged = gix_index::State::new(current_index.0.object_hash());
    let kept_entries = current.iter().filter(|(path, _)| !replaced_paths.contains(*path));
    for (path, entries) in kept_entries.chain(after.iter().filter(|(path, _)| replaced_paths.contains(*path))) {
        for (id, mode, flags) in entries {
            merged.dangerously_push_entry(Default::default(), *id, *flags, *mode, (*path).into());
        }
    }
    merged.sort_entries();
    let mut bytes = Vec::new();
    let options = Options { extensions: Extensions::None, skip_hash: false };
    let is_written = gix_index::File::from_state(merged, "index").write_to(&mut bytes, options).is_ok();
    Ok(is_written.then_some(bytes))
}
