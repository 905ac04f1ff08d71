//! Lists the current state of a project's paths, without reading file contents.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::changes::{Entry, is_directory};
use crate::error::{Error, Result};
use crate::git::refs::parse_packed_refs;
use crate::git::{SHARED_DIRECTORY, split_git_path};
use crate::ignore_rules::{IgnoreRules, MAX_GIT_FILE_BYTES, Scope, read_regular_file};
use crate::manifest::{FileIdentity, Manifest, Node, get_state};
use crate::path::RelativePath;
use crate::project::Project;
use crate::restore::TEMPORARY_NAME;
use crate::watcher::Watcher;

const MAX_PATH_COUNT: usize = 500_000;
const MAX_DEPTH: usize = 200;
const MAX_IGNORED_FILE_BYTES: u64 = 1 << 20;
/// A file can change twice within one tick of the file system's clock, so newer metadata proves nothing.
pub(crate) const CLOCK_TICK: Duration = Duration::from_millis(20);
const WHOLE_SECOND_CLOCK_TICK: Duration = Duration::from_secs(2);

pub(crate) enum Found {
    Known(Node),
    UnreadFile { size: u64, mode: u32, fingerprint: u64, identity: Option<FileIdentity> },
    PackedRef(Vec<u8>),
}

pub(crate) struct Scanner<'a> {
    pub project: &'a Project,
    pub manifest: &'a Manifest,
    pub rules: IgnoreRules<'a>,
    pub watcher: &'a mut Option<Watcher>,
    pub max_store_bytes: u64,
    /// Directories that are never covered, such as the store itself.
    pub private_directories: &'a [PathBuf],
    /// Paths to cover even if they are ignored, with their ancestors.
    pub forced_paths: &'a BTreeSet<RelativePath>,
    /// Whether a covered path stays covered when it becomes ignored, so that a turn cannot hide its own changes.
    pub keeps_coverage: bool,
    /// The limit on the total size of the files outside git directories.
    pub max_working_bytes: u64,
    pub output: ScanOutput,
}

#[derive(Default)]
pub(crate) struct ScanOutput {
    pub found: BTreeMap<RelativePath, Found>,
    /// The paths that were scanned, each with all its descendants.
    pub scanned_paths: BTreeSet<RelativePath>,
    /// Files that can change through another name, without an event for this one.
    pub hard_linked_paths: Vec<RelativePath>,
    pub covers_ignored_paths: bool,
    working_file_bytes: u64,
}

impl Scanner<'_> {
    pub fn scan_all(&mut self) -> Result<()> {
        self.output.scanned_paths.insert(RelativePath::default());
        let shared_git_path = self.project.external_git.as_ref().map(|_| RelativePath::new(SHARED_DIRECTORY));
        for path in std::iter::once(RelativePath::default()).chain(shared_git_path) {
            self.scan_path(&path, &Scope::default())?;
        }
        Ok(())
    }

    /// Scans each of `paths`, or its outermost ancestor that the manifest does not have as a directory.
    pub fn scan_paths(&mut self, paths: &BTreeSet<RelativePath>) -> Result<()> {
        let widen_path = |path: &RelativePath| {
            let is_unknown = |ancestor: &RelativePath| !is_directory(&get_state(self.manifest, ancestor));
            path.iter_ancestors().find(is_unknown).unwrap_or_else(|| path.clone())
        };
        let mut last_scope: Option<(RelativePath, Scope)> = None;
        for path in paths.iter().map(widen_path).collect::<BTreeSet<_>>() {
            if path.iter_ancestors().any(|ancestor| self.output.scanned_paths.contains(&ancestor)) {
                continue;
            }
            let parent = path.parent();
            let (_, scope) = match last_scope.take_if(|(directory, _)| *directory == parent) {
                Some(cached) => last_scope.insert(cached),
                None => {
                    let directories = std::iter::once(RelativePath::default()).chain(path.iter_ancestors());
                    let scope =
                        directories.fold(Scope::default(), |scope, directory| self.rules.enter(&scope, &directory));
                    last_scope.insert((parent, scope))
                }
            };
            self.scan_path(&path, scope)?;
            self.output.scanned_paths.insert(path);
        }
        Ok(())
    }

    fn scan_path(&mut self, path: &RelativePath, scope: &Scope) -> Result<()> {
        match self.project.to_absolute(path).symlink_metadata() {
            Ok(metadata) => self.visit(path.clone(), &metadata, scope),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
            Err(_) => self.exclude(path.clone(), 0),
        }
    }

    fn visit(&mut self, path: RelativePath, metadata: &Metadata, scope: &Scope) -> Result<()> {
        let git_rest = split_git_path(&path).map(|(_, rest)| rest);
        let is_transient_git_file = git_rest.is_some_and(|rest| rest == b"packed-refs" || rest.ends_with(b".lock"));
        if is_transient_git_file || path.file_name() == TEMPORARY_NAME.as_bytes() {
            return Ok(());
        }
        let is_git_file = git_rest.is_some();
        let is_pack = git_rest.is_some_and(|rest| rest.starts_with(b"objects/pack/"));
        if !path.is_root() && !self.is_covered(&path, metadata, scope) {
            let version = if metadata.is_dir() { 0 } else { compute_fingerprint(metadata) };
            return self.add(path, Found::Known(Entry::Excluded { version, is_ignored: true }.into()));
        }
        if metadata.is_dir() {
            return self.visit_directory(path, metadata, scope);
        }
        if metadata.is_symlink() {
            // A link that has just been removed has an event pending.
            let Ok(target) = fs::read_link(self.project.to_absolute(&path)) else { return Ok(()) };
            return self
                .add(path, Found::Known(Entry::Symlink { target: target.into_os_string().into_vec().into() }.into()));
        }
        if !metadata.is_file() {
            return Ok(());
        }
        let fingerprint = compute_fingerprint(metadata);
        if !is_pack && metadata.len() > self.max_store_bytes / 4 {
            return self.exclude(path, fingerprint);
        }
        if !is_git_file {
            self.output.working_file_bytes += metadata.len();
            if metadata.nlink() > 1 {
                self.output.hard_linked_paths.push(path.clone());
            }
        }
        let found = match self.manifest.get(&path) {
            Some(node) if node.fingerprint == fingerprint => Found::Known(node.clone()),
            _ => Found::UnreadFile {
                size: metadata.len(),
                mode: metadata.mode() & 0o7777,
                fingerprint: if is_within_clock_tick(metadata) { 0 } else { fingerprint },
                identity: read_identity(metadata),
            },
        };
        self.add(path, found)
    }

    fn is_covered(&mut self, path: &RelativePath, metadata: &Metadata, scope: &Scope) -> bool {
        if path.file_name() == b".git" && !scope.is_ignored || !scope.ignores(path, metadata.is_dir()) {
            return true;
        }
        if !scope.is_ignored && !metadata.is_dir() && metadata.len() <= MAX_IGNORED_FILE_BYTES {
            return true;
        }
        if self.rules.is_tracked(scope, path) {
            return true;
        }
        let was_covered = self.manifest.get(path).is_some_and(|node| !matches!(node.entry, Entry::Excluded { .. }));
        let is_exception = self.forced_paths.contains(path) || self.keeps_coverage && was_covered;
        self.output.covers_ignored_paths |= is_exception;
        is_exception
    }

    fn visit_directory(&mut self, path: RelativePath, metadata: &Metadata, outer_scope: &Scope) -> Result<()> {
        let absolute_path = self.project.to_absolute(&path);
        if self.private_directories.contains(&absolute_path) || path.iter_ancestors().count() > MAX_DEPTH {
            return self.exclude(path, 0);
        }
        self.watcher.take_if(|watcher| !watcher.watch(&path, &absolute_path, metadata.dev()));
        let listing = match fs::read_dir(&absolute_path) {
            Ok(listing) => listing,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(_) => return self.add_unreadable_directory(path, metadata),
        };
        let mut children = Vec::new();
        for child in listing {
            let Ok(child) = child else { return self.add_unreadable_directory(path, metadata) };
            match child.metadata() {
                Ok(metadata) => children.push((path.join(child.file_name().as_bytes()), metadata)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(_) => return self.add_unreadable_directory(path, metadata),
            }
        }
        let git_path = split_git_path(&path);
        if git_path.as_ref().is_some_and(|(_, rest)| *rest == b"objects/pack") {
            self.exclude_largest_packs(&mut children)?;
        }
        let scope = self.rules.enter(outer_scope, &path);
        for (child, metadata) in children {
            self.visit(child, &metadata, &scope)?;
        }
        if let Some((git_directory, b"refs")) = git_path {
            self.add_packed_refs(&git_directory);
        }
        self.add(path, Found::Known(Entry::Directory { mode: metadata.mode() & 0o7777 }.into()))
    }

    /// A directory that a turn has made unreadable keeps its known entries, so that an undo can restore its mode.
    fn add_unreadable_directory(&mut self, path: RelativePath, metadata: &Metadata) -> Result<()> {
        if !(self.keeps_coverage || self.forced_paths.contains(&path))
            || !is_directory(&get_state(self.manifest, &path))
        {
            return self.exclude(path, 0);
        }
        self.output.covers_ignored_paths = true;
        let descendants = path.iter_descendants(self.manifest);
        self.output.found.extend(descendants.map(|(path, node)| (path.clone(), Found::Known(node.clone()))));
        self.add(path, Found::Known(Entry::Directory { mode: metadata.mode() & 0o7777 }.into()))
    }

    /// Packs may take half of the store. The smallest are kept, since recent commits are usually in those.
    fn exclude_largest_packs(&mut self, packs: &mut Vec<(RelativePath, Metadata)>) -> Result<()> {
        packs.sort_by_key(|(_, metadata)| metadata.len());
        let mut total_bytes: u64 = packs.iter().map(|(_, metadata)| metadata.len()).sum();
        while let Some((path, metadata)) = packs.pop_if(|_| total_bytes > self.max_store_bytes / 2) {
            total_bytes -= metadata.len();
            self.exclude(path, metadata.len())?;
        }
        Ok(())
    }

    /// Git packs a ref before it deletes the loose file, so reading in the opposite order misses none.
    fn add_packed_refs(&mut self, git_directory: &RelativePath) {
        let path = self.project.to_absolute(&git_directory.join("packed-refs"));
        // Most repositories have no such file until their first `git gc`.
        let bytes = read_regular_file(&path, MAX_GIT_FILE_BYTES).unwrap_or_default();
        for (name, content) in parse_packed_refs(&bytes) {
            self.output.found.entry(git_directory.join(name)).or_insert(Found::PackedRef(content));
        }
    }

    fn exclude(&mut self, path: RelativePath, version: u64) -> Result<()> {
        self.add(path, Found::Known(Entry::Excluded { version, is_ignored: false }.into()))
    }

    fn add(&mut self, path: RelativePath, found: Found) -> Result<()> {
        if !path.is_root() {
            self.output.found.insert(path, found);
        }
        let limit = if self.output.found.len() > MAX_PATH_COUNT {
            format!("{MAX_PATH_COUNT} files")
        } else if self.output.working_file_bytes > self.max_working_bytes {
            format!("`checkpoints.maxBytes` ({}) in files", self.max_store_bytes)
        } else {
            return Ok(());
        };
        Err(Error::TooLarge { root: self.project.root.clone(), limit })
    }
}

/// The result is never 0. It includes the status change time, which no program can set back.
fn compute_fingerprint(metadata: &Metadata) -> u64 {
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    let identity = [metadata.ino(), metadata.len(), metadata.mode().into(), 0];
    let fields = [times.map(i64::to_le_bytes), identity.map(u64::to_le_bytes)];
    xxhash_rust::xxh3::xxh3_64(fields.as_flattened().as_flattened()).max(1)
}

fn read_identity(metadata: &Metadata) -> Option<FileIdentity> {
    let created_at = metadata.created().ok().filter(|time| *time > SystemTime::UNIX_EPOCH)?;
    (metadata.nlink() == 1).then_some(FileIdentity { inode: metadata.ino(), created_at })
}

fn is_within_clock_tick(metadata: &Metadata) -> bool {
    let tick = if metadata.ctime_nsec() == 0 { WHOLE_SECOND_CLOCK_TICK } else { CLOCK_TICK };
    let changed_at =
        SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    !changed_at.elapsed().is_ok_and(|age| age > tick)
}
