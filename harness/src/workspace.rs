//! A session's working directory and environment. Sessions share a process, so they never use the process's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

/// Environment variables by name.
pub type Environment = BTreeMap<String, String>;

/// A session's working directory and environment.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Workspace {
    /// The directory against which relative paths are resolved.
    pub cwd: PathBuf,
    /// The session's environment variables.
    pub env: Arc<Environment>,
    /// Pins the project root, so that creating or removing a `.git` entry cannot change it.
    pub project: Option<PathBuf>,
    /// The worktree that contains `cwd`. Its files replace the project's, whose settings and policies still apply.
    pub worktree: Option<WorktreePaths>,
}

/// The location of a linked git worktree. The paths contain no symbolic link.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorktreePaths {
    /// The checkout. Git keeps its `HEAD` and index in `worktrees/` of `common_directory`, under the same file name.
    pub root: PathBuf,
    /// The git directory that the worktree shares with the project.
    pub common_directory: PathBuf,
}

impl Workspace {
    /// Creates a workspace in `cwd` with an empty environment.
    pub fn new(cwd: impl Into<PathBuf>) -> Self {
        Self { cwd: cwd.into(), env: Arc::default(), project: None, worktree: None }
    }

    /// Uses this process's directory and environment, for a program that embeds a single session.
    /// Variables that are not valid UTF-8 are omitted.
    #[expect(clippy::disallowed_methods, reason = "the embedding program requested the process state")]
    pub fn of_this_process() -> std::io::Result<Self> {
        let env =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Ok(Self { cwd: std::env::current_dir()?, env: Arc::new(env.collect()), project: None, worktree: None })
    }

    /// Returns the value of the variable `name`, or `None` if it is unset or empty.
    pub fn get_variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Makes `path` absolute, expanding a leading `~`.
    pub fn resolve_path(&self, path: &str) -> PathBuf {
        match (Path::new(path).strip_prefix("~"), self.get_variable("HOME")) {
            (Ok(relative_path), Some(home)) => Path::new(home).join(relative_path),
            _ => self.cwd.join(path),
        }
    }

    /// Returns `project` if it is set, else the root of the git repository that contains `cwd`, else `cwd`.
    pub fn project_root(&self) -> &Path {
        self.project
            .as_deref()
            .or_else(|| self.cwd.ancestors().find(|directory| directory.join(".git").exists()))
            .unwrap_or(&self.cwd)
    }

    /// Returns the root of the files that the session works on: the worktree if there is one, else the project.
    pub fn checkout_root(&self) -> &Path {
        self.worktree.as_ref().map_or_else(|| self.project_root(), |worktree| &worktree.root)
    }

    /// Returns the directory of the project that corresponds to `cwd`. The two differ only in a worktree.
    pub fn map_cwd_to_project(&self) -> PathBuf {
        match self.worktree.as_ref().and_then(|worktree| self.cwd.strip_prefix(&worktree.root).ok()) {
            Some(subdirectory) => self.project_root().iter().chain(subdirectory).collect(),
            None => self.cwd.clone(),
        }
    }

    /// Finds `program` on the workspace's `PATH`, or relative to `cwd` if `program` contains a slash.
    pub fn find_executable(&self, program: &str) -> Option<PathBuf> {
        if program.contains('/') {
            return Some(self.resolve_path(program)).filter(|path| path.is_file());
        }
        let directories =
            self.get_variable("PATH").unwrap_or_default().split(':').map(Path::new).filter(|path| path.is_absolute());
        directories.map(|directory| directory.join(program)).find(|path| path.is_file())
    }

    /// Returns the time zone that `TZ` names, or the system's if `TZ` is unset or invalid.
    pub fn time_zone(&self) -> TimeZone {
        self.get_variable("TZ")
            .map(|name| name.trim_start_matches(':'))
            .and_then(|name| TimeZone::get(name).or_else(|_| TimeZone::posix(name)).ok())
            .unwrap_or_else(TimeZone::system)
    }
}
