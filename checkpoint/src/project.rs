//! The directories that a checkpoint covers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::git::SHARED_DIRECTORY;
use crate::path::RelativePath;

/// A directory tree to track. Its paths contain no symbolic link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    /// The top directory.
    pub root: PathBuf,
    /// The git directories of a linked worktree or a submodule, which are outside `root`.
    pub external_git: Option<ExternalGit>,
}

/// Git directories outside a project's root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExternalGit {
    /// The directory with the objects and the refs.
    pub common_directory: PathBuf,
    /// The directory with this checkout's `HEAD` and index. It is `common_directory` or is inside it.
    pub private_directory: PathBuf,
}

impl Project {
    /// Creates a project whose git directory, if it has one, is inside `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), external_git: None }
    }

    /// Returns the name of the project's state file.
    pub(crate) fn compute_key(&self) -> String {
        hash_path(&self.root)
    }

    /// Returns the name of the project's directory in the store. Linked worktrees share that of their main checkout.
    pub(crate) fn compute_repository_key(&self) -> String {
        let git_directory = self.external_git.as_ref().map(|git| git.common_directory.clone());
        hash_path(&git_directory.unwrap_or_else(|| self.root.join(".git")))
    }

    /// Returns the directory on disk that holds `path`, and the rest of `path`.
    pub(crate) fn split_path<'a>(&'a self, path: &'a RelativePath) -> (&'a Path, &'a Path) {
        match (&self.external_git, path.strip_prefix(&RelativePath::new(SHARED_DIRECTORY))) {
            (Some(git), Some(rest)) => (&git.common_directory, Path::new(OsStr::from_bytes(rest))),
            _ => (&self.root, path.as_path()),
        }
    }

    pub(crate) fn to_absolute(&self, path: &RelativePath) -> PathBuf {
        let (base, rest) = self.split_path(path);
        base.join(rest)
    }

    pub(crate) fn to_relative(&self, path: &Path) -> Option<RelativePath> {
        Some(RelativePath::new(path.strip_prefix(&self.root).ok()?.as_os_str().as_bytes()))
    }

    /// Returns the directory of the `HEAD` and the index of the checkout at the root.
    pub(crate) fn get_private_git_path(&self) -> RelativePath {
        let Some(git) = &self.external_git else { return RelativePath::new(".git") };
        let suffix = git.private_directory.strip_prefix(&git.common_directory).unwrap_or(Path::new(""));
        suffix.iter().fold(RelativePath::new(SHARED_DIRECTORY), |path, name| path.join(name.as_bytes()))
    }
}

fn hash_path(path: &Path) -> String {
    blake3::hash(path.as_os_str().as_bytes()).to_hex()[..20].into()
}
