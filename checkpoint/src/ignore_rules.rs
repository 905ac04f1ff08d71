//! Decides which paths git ignores and which it tracks.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::OFlags;

use crate::git::index::Index;
use crate::git::split_git_path;
use crate::path::RelativePath;
use crate::project::Project;

const MAX_IGNORE_FILE_BYTES: u64 = 1 << 20;
pub(crate) const MAX_GIT_FILE_BYTES: u64 = 1 << 30;

/// The rules that apply to the entries of one directory.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// Each rule set with its directory, outermost first.
    rules: Vec<(RelativePath, Arc<Gitignore>)>,
    /// The root and the index file of the innermost checkout.
    checkout: Option<(RelativePath, RelativePath)>,
    /// Whether the directory itself is ignored.
    pub is_ignored: bool,
}

/// Compiled rules, keyed by the text of their file.
pub(crate) type RuleCache = HashMap<Vec<u8>, Arc<Gitignore>>;

pub(crate) struct IgnoreRules<'a> {
    project: &'a Project,
    cache: &'a mut RuleCache,
    /// An index is parsed only when an ignored path is found.
    indexes: HashMap<RelativePath, Option<Index>>,
}

impl Scope {
    pub fn ignores(&self, path: &RelativePath, is_directory: bool) -> bool {
        let find_match = |(directory, rules): &(RelativePath, Arc<Gitignore>)| {
            let rest = path.as_path().strip_prefix(directory.as_path()).ok()?;
            let result = rules.matched(rest, is_directory);
            (!result.is_none()).then(|| result.is_ignore())
        };
        self.is_ignored || self.rules.iter().rev().find_map(find_match).unwrap_or(false)
    }
}

impl<'a> IgnoreRules<'a> {
    pub fn new(project: &'a Project, cache: &'a mut RuleCache) -> Self {
        Self { project, cache, indexes: HashMap::new() }
    }

    /// Returns the scope inside `directory`, whose own scope is `outer`.
    pub fn enter(&mut self, outer: &Scope, directory: &RelativePath) -> Scope {
        if split_git_path(directory).is_some() {
            return Scope::default();
        }
        let mut scope = Scope { is_ignored: !directory.is_root() && outer.ignores(directory, true), ..outer.clone() };
        let git_path = if directory.is_root() { self.project.get_private_git_path() } else { directory.join(".git") };
        if self.project.to_absolute(&git_path).is_dir() {
            scope.checkout = Some((directory.clone(), git_path.join("index")));
            scope.rules.clear();
            if let Some((common_directory, _)) = split_git_path(&git_path) {
                scope.rules.extend(self.load_rules(directory, &common_directory.join("info/exclude")));
            }
        }
        scope.rules.extend(self.load_rules(directory, &directory.join(".gitignore")));
        scope
    }

    pub fn is_tracked(&mut self, scope: &Scope, path: &RelativePath) -> bool {
        let Some((root, index_path)) = &scope.checkout else { return false };
        // Without a readable index, nothing is tracked.
        let index = self.indexes.entry(index_path.clone()).or_insert_with(|| {
            Index::parse(&read_regular_file(&self.project.to_absolute(index_path), MAX_GIT_FILE_BYTES).ok()?)
        });
        index.as_ref().zip(path.strip_prefix(root)).is_some_and(|(index, rest)| index.tracks(rest))
    }

    /// Like git, this skips a file that cannot be read and a line that is invalid.
    fn load_rules(&mut self, directory: &RelativePath, file: &RelativePath) -> Option<(RelativePath, Arc<Gitignore>)> {
        let bytes = read_regular_file(&self.project.to_absolute(file), MAX_IGNORE_FILE_BYTES).ok()?;
        let rules = self.cache.entry(bytes).or_insert_with_key(|bytes| {
            let mut builder = GitignoreBuilder::new(".");
            for line in String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').lines() {
                let _ = builder.add_line(None, line);
            }
            Arc::new(builder.build().unwrap_or_else(|_| Gitignore::empty()))
        });
        Some((directory.clone(), rules.clone()))
    }
}

/// Opens `path` without following a final symbolic link or blocking on a FIFO.
pub(crate) fn open_regular_file(path: &Path) -> io::Result<File> {
    let file =
        File::options().read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

pub(crate) fn read_regular_file(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular_file(path)?.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}
