//! Linked git worktrees that can be saved under a ref, removed and restored.
//!
//! Every function blocks, and runs the `git` program. A process may be killed at any point: a marker file exists while
//! a checkout is being created or deleted, and a checkout is deleted only after its work is saved.

mod checkout;
mod git;
mod included_files;
mod snapshot;
mod versions;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use snapshot::Snapshot;

use git::Git;

/// With a worktree's name, this forms the ref of its latest snapshot.
pub const SNAPSHOT_REF_PREFIX: &str = "refs/agentd/worktrees/";
/// The directory, beside the checkouts, that holds each worktree's private git directory.
const PRIVATE_DIRECTORY: &str = ".private";

/// A failed worktree operation.
#[derive(Debug, thiserror::Error)]
pub enum WorktreeError {
    /// The directory has no `.git` entry.
    #[error("{} is not in a git repository, which a worktree needs; run `git init` and commit first", .0.display())]
    NotRepository(PathBuf),
    /// `HEAD` is unborn.
    #[error("the repository at {} has no commit to start a worktree from; commit first", .0.display())]
    NoCommit(PathBuf),
    /// A snapshot cannot hold the files of another repository, so deleting the checkout would lose them.
    #[error("{} is another git repository, whose work cannot be saved; move or delete it first", .0.display())]
    NestedRepository(PathBuf),
    /// The changed files do not fit in memory.
    #[error("the changed files exceed {max_bytes} bytes; merge `{snapshot_ref}` with git instead")]
    TooLarge {
        /// The limit.
        max_bytes: u64,
        /// The ref that holds the changes.
        snapshot_ref: String,
    },
    /// The `git` program failed, or could not start.
    #[error("`git {command}` failed: {message}")]
    Git {
        /// The subcommand.
        command: String,
        /// The standard error, or the reason why the program did not run.
        message: String,
    },
    /// A file operation failed.
    #[error("cannot use {}: {source}", path.display())]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
}

type Result<T, E = WorktreeError> = std::result::Result<T, E>;

fn wrap_io_error(path: &Path) -> impl Fn(io::Error) -> WorktreeError {
    move |source| WorktreeError::Io { path: path.into(), source }
}

/// A git repository, as seen from its main checkout.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repository {
    /// The user's checkout, from which the files in `.worktreeinclude` are copied.
    pub root: PathBuf,
    /// The git directory that all of the repository's worktrees share.
    pub common_directory: PathBuf,
    /// The variables that locate `git` and the user's global configuration.
    environment: BTreeMap<String, String>,
}

/// A worktree's identity. Its checkout may or may not exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Worktree {
    /// The repository that the worktree is linked to.
    pub repository: Repository,
    /// The checkout's path. Its file name is the worktree's name.
    pub root: PathBuf,
    /// The commit that the worktree started from.
    pub base: String,
}

impl Repository {
    /// Finds the repository of the checkout at `root`, and returns it with the commit of that checkout's `HEAD`.
    pub fn discover(root: &Path, variables: &BTreeMap<String, String>) -> Result<(Self, String)> {
        let git_directory = root.join(".git");
        if !git_directory.exists() {
            return Err(WorktreeError::NotRepository(root.into()));
        }
        let environment = git::select_variables(variables, root);
        let build_command = || Git::new(&environment, &git_directory);
        let common_directory = build_command().run_text(&["rev-parse", "--git-common-dir"])?;
        let common_directory = Path::new(&common_directory);
        let common_directory = common_directory.canonicalize().map_err(wrap_io_error(common_directory))?;
        let head = build_command().resolve_commit("HEAD")?.ok_or_else(|| WorktreeError::NoCommit(root.into()))?;
        Ok((Self { root: root.into(), common_directory, environment }, head))
    }

    /// Chooses a worktree in `parent_directory` whose name resembles `name_hint`, and that nothing in the repository or
    /// the directory uses. Creates nothing.
    pub fn plan_worktree(
        self,
        parent_directory: &Path,
        name_hint: &str,
        base: String,
        is_name_taken: impl Fn(&str) -> bool,
    ) -> Result<Worktree> {
        let stem: String = name_hint.chars().map(|c| if c.is_alphanumeric() || c == '_' { c } else { '-' }).collect();
        let mut worktree = Worktree { repository: self, root: parent_directory.join(&stem), base };
        for number in 2.. {
            if !is_name_taken(worktree.name()) && !worktree.is_name_in_use()? {
                break;
            }
            worktree.root.set_file_name(format!("{stem}-{number}"));
        }
        Ok(worktree)
    }

    fn build_command(&self) -> Git {
        Git::new(&self.environment, &self.common_directory)
    }
}

impl Worktree {
    /// Returns the name from which the branch and the refs are derived.
    pub fn name(&self) -> &str {
        self.root.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Returns the short name of the worktree's branch.
    pub fn format_branch(&self) -> String {
        format!("agentd/{}", self.name())
    }

    /// Returns the ref of the latest snapshot.
    pub fn format_snapshot_ref(&self) -> String {
        format!("{SNAPSHOT_REF_PREFIX}{}", self.name())
    }

    /// Returns the commit of the worktree's `HEAD`, if it has one.
    pub fn resolve_head(&self) -> Result<Option<String>> {
        self.repository.build_command().resolve_commit(&format!("worktrees/{}/HEAD", self.name()))
    }

    fn resolve_branch(&self) -> Result<Option<String>> {
        self.repository.build_command().resolve_commit(&format!("refs/heads/{}", self.format_branch()))
    }

    fn format_ignored_files_ref(&self) -> String {
        format!("refs/agentd/ignored/{}", self.name())
    }

    /// Returns the directory in which git keeps the worktree's `HEAD` and index. The agent can write it.
    fn get_admin_directory(&self) -> PathBuf {
        self.repository.common_directory.join("worktrees").join(self.name())
    }

    fn get_private_directory(&self) -> PathBuf {
        self.root.with_file_name(PRIVATE_DIRECTORY).join(self.name())
    }

    fn is_name_in_use(&self) -> Result<bool> {
        let has_directory =
            [&self.root, &self.get_admin_directory()].iter().any(|path| path.symlink_metadata().is_ok());
        Ok(has_directory
            || self.resolve_branch()?.is_some()
            || self.repository.build_command().resolve_commit(&self.format_snapshot_ref())?.is_some())
    }
}
