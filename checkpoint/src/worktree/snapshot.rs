//! Commits a checkout's files under private refs, without changing its index, `HEAD` or branch.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::git::{LockedWorktree, decode_path, split_records};
use super::{Result, Worktree, WorktreeError};

/// A larger ignored file is assumed to be a build product.
const MAX_IGNORED_FILE_BYTES: u64 = 1 << 20;

/// The saved state of a worktree.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// A commit of the tracked and untracked files. Its first parent is the worktree's `HEAD`, and every earlier
    /// snapshot is an ancestor. It is the same commit for as long as the files and `HEAD` are unchanged.
    pub commit: String,
    /// Whether the files or `HEAD` differ from the base.
    pub has_changes: bool,
    /// The other repositories in the checkout, whose files the commit lacks. The paths are relative.
    pub nested_repositories: Vec<PathBuf>,
}

impl Worktree {
    /// Saves the checkout's files under the snapshot ref. Without a checkout, returns the latest snapshot.
    pub fn take_snapshot(&self) -> Result<Snapshot> {
        let locked = LockedWorktree::acquire(self)?;
        let snapshot = locked.take_snapshot()?;
        locked.release()?;
        Ok(snapshot)
    }

    /// Whether two commits have the same tree.
    pub fn have_same_files(&self, left: &str, right: &str) -> Result<bool> {
        let resolve_tree =
            |commit| self.repository.build_command().run_text(&["rev-parse", &format!("{commit}^{{tree}}")]);
        Ok(resolve_tree(left)? == resolve_tree(right)?)
    }

    /// Whether removing the checkout saved any ignored file.
    pub fn has_saved_ignored_files(&self) -> Result<bool> {
        Ok(self.repository.build_command().resolve_commit(&self.format_ignored_files_ref())?.is_some())
    }
}

impl LockedWorktree<'_> {
    pub fn take_snapshot(&self) -> Result<Snapshot> {
        let base = &self.worktree.base;
        let git = || self.build_repository_command();
        let previous = git().resolve_commit(&self.worktree.format_snapshot_ref())?;
        let mut nested_repositories = Vec::new();
        let commit = if self.worktree.has_checkout() {
            let tree = self.write_tree(&mut nested_repositories)?;
            self.commit_tree(&tree, previous)?
        } else if let Some(commit) = previous {
            commit
        } else {
            // The checkout was deleted by another program, or was never completed, so only its commits remain.
            let tip = self.worktree.resolve_branch()?;
            self.commit_tree(&format!("{}^{{tree}}", tip.as_ref().unwrap_or(base)), None)?
        };
        let state = git().run_text(&["rev-parse", &format!("{commit}^{{tree}}"), &format!("{commit}^@")])?;
        let base_state = git().run_text(&["rev-parse", &format!("{base}^{{tree}}"), base])?;
        let has_changes =
            !state.starts_with(&base_state) || self.worktree.resolve_branch()?.is_some_and(|tip| tip != *base);
        Ok(Snapshot { commit, has_changes, nested_repositories })
    }

    /// Updates the private index to match the checkout, and returns its tree. `git add` is avoided, because it runs
    /// `git status` in each submodule, with that submodule's configuration.
    fn write_tree(&self, nested_repositories: &mut Vec<PathBuf>) -> Result<String> {
        let root = &self.worktree.root;
        let git = || self.build_private_command(root);
        let listed = self.list_files(&["--cached", "--others"])?;
        let base_files = git().run(&["ls-tree", "-r", "-z", "--name-only", &self.worktree.base])?;
        let mut paths = BTreeSet::new();
        let mut submodules = BTreeSet::new();
        for path in BTreeSet::from_iter(split_records(&listed).chain(split_records(&base_files)).map(decode_path)) {
            match read_metadata_beneath(root, path)? {
                Some(metadata) if metadata.is_file() || metadata.is_symlink() => _ = paths.insert(path),
                Some(metadata) if metadata.is_dir() => _ = submodules.insert(path),
                _ => {}
            }
        }
        // Any other directory has replaced a tracked file, and its own files are listed separately.
        let staged = git().run(&["ls-files", "-z", "--stage"])?;
        let mut stale_paths = Vec::new();
        for record in split_records(&staged) {
            let path = decode_path(record.splitn(2, |byte| *byte == b'\t').last().unwrap_or_default());
            if !(if record.starts_with(b"160000") { &submodules } else { &paths }).contains(path) {
                stale_paths.push(path);
            }
        }
        nested_repositories
            .extend(submodules.iter().filter(|path| root.join(path).join(".git").exists()).map(|path| path.into()));
        git().paths(stale_paths).run(&["update-index", "--force-remove", "-z", "--stdin"])?;
        git().paths(paths).run(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"])?;
        git().run_text(&["write-tree"])
    }

    /// Commits `tree` and updates the snapshot ref, unless `previous` has the same tree and `HEAD`.
    fn commit_tree(&self, tree: &str, previous: Option<String>) -> Result<String> {
        let git = || self.build_repository_command();
        let head = match self.worktree.resolve_head()? {
            Some(head) => head,
            None => self.worktree.resolve_branch()?.unwrap_or_else(|| self.worktree.base.clone()),
        };
        if let Some(previous) = &previous
            && git().run_text(&["rev-parse", &format!("{previous}^{{tree}}"), &format!("{previous}^")])?
                == format!("{tree}\n{head}")
        {
            return Ok(previous.clone());
        }
        // The second parent keeps the commits that a later merge uses as its base from being collected.
        let second_parent = previous.as_ref().unwrap_or(&self.worktree.base);
        self.save_commit(&self.worktree.format_snapshot_ref(), tree, &["-p", &head, "-p", second_parent])
    }

    fn save_commit(&self, ref_name: &str, tree: &str, parent_options: &[&str]) -> Result<String> {
        let message = format!("Save the worktree {}", self.worktree.name());
        let arguments = [&["commit-tree", "--no-gpg-sign", "-m", &message], parent_options, &[tree]].concat();
        let commit = self.build_repository_command().run_text(&arguments)?;
        self.build_repository_command().run(&["update-ref", "--no-deref", ref_name, &commit])?;
        Ok(commit)
    }

    /// Saves the small ignored files that differ from the main checkout's. Ignored directories are left out.
    pub fn save_ignored_files(&self) -> Result<()> {
        let Worktree { root, repository, .. } = self.worktree;
        let listed = self.list_files(&["--others", "--ignored", "--directory"])?;
        let read_small_file = |path: PathBuf| {
            let metadata = path.symlink_metadata().ok()?;
            if metadata.is_file() && metadata.len() <= MAX_IGNORED_FILE_BYTES { fs::read(path).ok() } else { None }
        };
        let is_modified = |path: &&Path| {
            read_small_file(root.join(path))
                .is_some_and(|bytes| Some(bytes) != read_small_file(repository.root.join(path)))
        };
        let paths = Vec::from_iter(split_records(&listed).map(decode_path).filter(is_modified));
        let ref_name = self.worktree.format_ignored_files_ref();
        if paths.is_empty() {
            return self.build_repository_command().run(&["update-ref", "--no-deref", "-d", &ref_name]).map(drop);
        }
        let directory = self.create_temporary_directory()?;
        let git = || self.build_private_command(root).index(&directory.path().join("index"));
        git().paths(paths).run(&["update-index", "--add", "-z", "--stdin"])?;
        self.save_commit(&ref_name, &git().run_text(&["write-tree"])?, &[]).map(drop)
    }

    pub fn restore_ignored_files(&self) -> Result<()> {
        let ref_name = self.worktree.format_ignored_files_ref();
        let Some(commit) = self.build_repository_command().resolve_commit(&ref_name)? else { return Ok(()) };
        let directory = self.create_temporary_directory()?;
        let git = || self.build_private_command(&self.worktree.root).index(&directory.path().join("index"));
        git().run(&["read-tree", &commit])?;
        git().run(&["checkout-index", "--all", "--force"]).map(drop)
    }
}

/// Returns the metadata of `path`, or `None` if it does not exist or one of its ancestors is not a real directory.
fn read_metadata_beneath(root: &Path, path: &Path) -> Result<Option<fs::Metadata>> {
    let mut current_path = root.to_owned();
    let mut metadata = None::<fs::Metadata>;
    for component in path {
        if metadata.is_some_and(|parent| !parent.is_dir()) {
            return Ok(None);
        }
        current_path.push(component);
        metadata = match current_path.symlink_metadata() {
            Ok(metadata) => Some(metadata),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(source) => return Err(WorktreeError::Io { path: current_path, source }),
        };
    }
    Ok(metadata)
}
