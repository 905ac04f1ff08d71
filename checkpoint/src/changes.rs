//! The state of a path, and sets of changes to such states.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::blobs::Content;
use crate::git::split_git_path;
use crate::path::{RelativePath, format_paths};

pub(crate) const DEFAULT_FILE_MODE: u32 = 0o644;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entry {
    File {
        content: Content,
        mode: u32,
    },
    Symlink {
        target: Box<[u8]>,
    },
    Directory {
        mode: u32,
    },
    /// The path may exist, but its content is not stored. For a file, `version` differs after each modification.
    Excluded {
        version: u64,
        is_ignored: bool,
    },
}

/// `None` means that the path does not exist.
pub(crate) type State = Option<Entry>;

pub(crate) const UNKNOWN: State = Some(Entry::Excluded { version: 0, is_ignored: true });

pub(crate) fn is_directory(state: &State) -> bool {
    matches!(state, Some(Entry::Directory { .. }))
}

pub(crate) fn is_excluded(state: &State) -> bool {
    matches!(state, Some(Entry::Excluded { .. }))
}

pub(crate) fn get_content(state: &State) -> Option<Content> {
    match state {
        Some(Entry::File { content, .. }) => Some(*content),
        _ => None,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub before: State,
    pub after: State,
}

/// The changes to each path, oldest first. A path has several only if someone else changed it in between.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ChangeSet {
    pub by_path: BTreeMap<RelativePath, Vec<Change>>,
    /// The git objects that the refs and the index needed, before or after the changes.
    pub git_objects: BTreeMap<RelativePath, Entry>,
    /// Files that were moved here from a path that checkpoints do not cover. Deleting one would lose the only copy.
    pub imported_paths: BTreeSet<RelativePath>,
    /// Paths whose changes someone else may have made.
    pub ambiguous_paths: BTreeSet<RelativePath>,
}

impl ChangeSet {
    /// Appends `change`, joining it with the path's previous change if that one ended where `change` begins.
    pub fn push(&mut self, path: &RelativePath, mut change: Change) {
        let changes = self.by_path.entry(path.clone()).or_default();
        if let Some(previous) = changes.pop_if(|previous| previous.after == change.before) {
            change.before = previous.before;
        }
        if change.before != change.after {
            changes.push(change);
        }
        if changes.is_empty() {
            self.by_path.remove(path);
        }
    }

    pub fn append(&mut self, later: Self) {
        for (path, changes) in later.by_path {
            for change in changes {
                self.push(&path, change);
            }
        }
        self.git_objects.extend(later.git_objects);
        self.imported_paths.extend(later.imported_paths);
        self.ambiguous_paths.extend(later.ambiguous_paths);
    }

    pub fn into_inverse(mut self) -> Self {
        for changes in self.by_path.values_mut() {
            changes.reverse();
            for change in changes {
                std::mem::swap(&mut change.before, &mut change.after);
            }
        }
        self
    }

    /// Returns the first and the last state of `path`, if it changed.
    pub fn get_net_change(&self, path: &RelativePath) -> Option<Change> {
        let changes = self.by_path.get(path)?;
        Some(Change { before: changes.first()?.before.clone(), after: changes.last()?.after.clone() })
    }

    /// Returns a warning that names the changed paths with an uncertain author, if there are any.
    pub fn describe_ambiguity(&self) -> Option<String> {
        let is_changed = |path: &&RelativePath| self.by_path.contains_key(*path) && split_git_path(path).is_none();
        let listing = format_paths(self.ambiguous_paths.iter().filter(is_changed))?;
        Some(format!(
            "these changed while another session's command ran, or around a crash, so the change may be someone else's: {listing}"
        ))
    }

    pub fn iter_contents(&self) -> impl Iterator<Item = Content> {
        let states = self.by_path.values().flatten().flat_map(|change| [&change.before, &change.after]);
        let object_contents = self.git_objects.values().filter_map(|entry| get_content(&Some(entry.clone())));
        states.filter_map(get_content).chain(object_contents)
    }
}
