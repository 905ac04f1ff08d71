//! The paths that a session in a worktree may write.

use std::fs;
use std::path::PathBuf;

use agentd_harness::WorktreePaths;

/// The directories of the repository's `agentd/` branches and of their reflogs.
const BRANCH_DIRECTORIES: [&str; 2] = ["refs/heads/agentd", "logs/refs/heads/agentd"];
/// A repository has `reftable` instead of a directory of branches if it uses that ref format.
const SHARED_DIRECTORIES: [&str; 3] = ["objects", "lfs", "reftable"];

/// Returns the checkout, and the parts of the git directory that a commit writes. The main checkout's index and `HEAD`,
/// the other branches, the hooks and the configuration stay read-only.
pub(super) fn list_writable_paths(WorktreePaths { root, common_directory }: &WorktreePaths) -> Vec<PathBuf> {
    let mut paths = Vec::from(BRANCH_DIRECTORIES.map(|name| common_directory.join(name)));
    // A rule needs an existing path, and `git gc` deletes an empty directory of branches.
    for directory in paths.iter().filter(|directory| directory.parent().is_some_and(|parent| parent.is_dir())) {
        if let Err(error) = fs::create_dir_all(directory) {
            tracing::debug!(path = %directory.display(), %error, "cannot create the directory of worktree branches");
        }
    }
    paths.extend(SHARED_DIRECTORIES.map(|name| common_directory.join(name)));
    paths.extend(root.file_name().map(|name| common_directory.join("worktrees").join(name)));
    paths.push(root.clone());
    // A symbolic link in one of the paths would grant an arbitrary target.
    paths.retain(|path| path.canonicalize().is_ok_and(|canonical| canonical == *path));
    paths
}
