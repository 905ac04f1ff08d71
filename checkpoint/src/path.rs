//! Paths relative to a project's root.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

const MAX_LISTED_PATHS: usize = 10;

/// A path without a leading or trailing slash. The empty path is the root. A directory sorts before its descendants.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RelativePath(Box<[u8]>);

impl RelativePath {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&self, name: impl AsRef<[u8]>) -> Self {
        if self.is_root() { Self::new(name) } else { Self([&self.0, &b"/"[..], name.as_ref()].concat().into()) }
    }

    pub fn file_name(&self) -> &[u8] {
        self.0.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
    }

    /// Returns the containing directory, which is the root for a top-level path.
    pub fn parent(&self) -> Self {
        self.iter_ancestors().next_back().unwrap_or_default()
    }

    /// Returns the directories between the root and this path, outermost first.
    pub fn iter_ancestors(&self) -> impl DoubleEndedIterator<Item = Self> {
        (0..self.0.len()).filter(|&index| self.0[index] == b'/').map(|index| Self::new(&self.0[..index]))
    }

    /// Returns the rest of this path, if it is `base` or is under `base`.
    pub fn strip_prefix(&self, base: &Self) -> Option<&[u8]> {
        match self.0.strip_prefix(&*base.0)? {
            rest if rest.is_empty() || base.is_root() => Some(rest),
            rest => rest.strip_prefix(b"/"),
        }
    }

    pub fn starts_with(&self, base: &Self) -> bool {
        self.strip_prefix(base).is_some()
    }

    /// Returns the entries of `map` that are under this path, in order.
    pub fn iter_descendants<'a, T>(
        &self,
        map: &'a BTreeMap<Self, T>,
    ) -> impl Iterator<Item = (&'a Self, &'a T)> + use<'a, T> {
        let prefix = self.join("");
        map.range(prefix.clone()..).take_while(move |(path, _)| path.0.starts_with(&prefix.0))
    }
}

/// Lists the first few of `paths`, or returns `None` if there are none.
pub(crate) fn format_paths<'a>(mut paths: impl Iterator<Item = &'a RelativePath>) -> Option<String> {
    let mut listing = Vec::from_iter(paths.by_ref().take(MAX_LISTED_PATHS).map(ToString::to_string)).join(", ");
    if let omitted_count @ 1.. = paths.count() {
        listing += &format!(" and {omitted_count} more");
    }
    (!listing.is_empty()).then_some(listing)
}

impl std::fmt::Display for RelativePath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        String::from_utf8_lossy(&self.0).replace(crate::git::SHARED_DIRECTORY, ".git").fmt(formatter)
    }
}
