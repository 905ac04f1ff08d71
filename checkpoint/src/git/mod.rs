//! The parts of a git directory. It is checkpointed as files, so no git program, hook or filter runs.

pub(crate) mod index;
pub(crate) mod refs;

use std::collections::BTreeSet;

use crate::blobs::Blobs;
use crate::changes::{Change, ChangeSet, State, get_content, is_directory};
use crate::error::Result;
use crate::manifest::Manifest;
use crate::path::RelativePath;
use crate::project::Project;

/// The top-level name under which a git directory outside the root appears. No real file can have it.
pub(crate) const SHARED_DIRECTORY: &str = "\0git";

const SHORT_ID_LENGTH: usize = 10;

/// The files that belong to the checked-out commit or to an operation in progress.
const HEAD_STATE_NAMES: [&str; 12] = [
    "HEAD",
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "AUTO_MERGE",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "reftable",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GitPart {
    Object,
    /// A branch, a tag or the stash.
    Reference,
    Index,
    HeadState,
    Configuration,
    /// Refs and directories that belong to other checkouts.
    Foreign,
    /// Logs, caches and remote-tracking refs. An undo restores them only if they were deleted.
    Auxiliary,
}

/// Returns the git directory that `path` is or is in, and the rest of `path`.
pub(crate) fn split_git_path(path: &RelativePath) -> Option<(RelativePath, &[u8])> {
    let mut length = 0;
    for name in path.as_bytes().split(|byte| *byte == b'/') {
        length += name.len() + 1;
        if name == b".git" || name == SHARED_DIRECTORY.as_bytes() {
            let rest = path.as_bytes().get(length..).unwrap_or_default();
            return Some((RelativePath::new(&path.as_bytes()[..length - 1]), rest));
        }
    }
    None
}

/// Returns `None` for a path outside every git directory.
pub(crate) fn classify(project: &Project, path: &RelativePath) -> Option<GitPart> {
    let (git_directory, rest) = split_git_path(path)?;
    let private_rest = if git_directory.as_bytes() == SHARED_DIRECTORY.as_bytes() {
        path.strip_prefix(&project.get_private_git_path())
    } else {
        Some(rest)
    };
    let private_rest = private_rest.map(String::from_utf8_lossy);
    let is_head_state = |rest: &str| HEAD_STATE_NAMES.contains(&rest.split('/').next().unwrap_or_default());
    let rest = String::from_utf8_lossy(rest);
    Some(match rest.split('/').collect::<Vec<_>>()[..] {
        _ if private_rest.as_deref() == Some("index") => GitPart::Index,
        _ if private_rest.as_deref().is_some_and(is_head_state) => GitPart::HeadState,
        ["objects", "pack", name] if name.starts_with("pack-") => GitPart::Object,
        ["objects", directory, name] if directory.len() == 2 && !name.starts_with("tmp_") => GitPart::Object,
        ["worktrees", ..] | ["refs", "agentd", ..] | ["refs", "heads", "agentd", ..] => GitPart::Foreign,
        ["logs", "refs", "heads", "agentd", ..] => GitPart::Foreign,
        ["refs", "remotes", ..] => GitPart::Auxiliary,
        ["refs", _, ..] | ["logs", "refs", "stash"] => GitPart::Reference,
        // A `.git` file refers to the git directory.
        [""] | ["config"] | ["hooks", _] | ["info", "exclude" | "attributes"] => GitPart::Configuration,
        _ => GitPart::Auxiliary,
    })
}

/// Returns the git directories that `changes` creates or deletes whole.
pub(crate) fn list_replaced_directories(changes: &ChangeSet) -> BTreeSet<RelativePath> {
    let head_directories = changes.by_path.keys().filter_map(split_git_path).filter(|(_, rest)| *rest == b"HEAD");
    let is_replaced = |directory: &RelativePath| {
        changes
            .get_net_change(&directory.join("HEAD"))
            .is_some_and(|head| head.before.is_none() || head.after.is_none())
    };
    head_directories.map(|(directory, _)| directory).filter(is_replaced).collect()
}

/// Drops the changes that git makes as a side effect, and adds the objects that an undo or a redo needs.
/// `manifest` is the state after `changes`.
pub(crate) fn normalize_changes(
    project: &Project,
    changes: &mut ChangeSet,
    manifest: &Manifest,
    blobs: &Blobs,
) -> Result<()> {
    let replaced_directories = list_replaced_directories(changes);
    let own_branch = find_own_branch(project, manifest, blobs)?;
    let is_linked_worktree =
        project.external_git.as_ref().is_some_and(|git| git.common_directory != git.private_directory);
    let mut changed_directories = BTreeSet::new();
    for path in changes.by_path.keys().cloned().collect::<Vec<_>>() {
        let Some(((directory, _), part)) = split_git_path(&path).zip(classify(project, &path)) else { continue };
        if replaced_directories.contains(&directory) {
            continue;
        }
        let Some(Change { before, after }) = changes.get_net_change(&path) else { continue };
        let part = match part {
            _ if own_branch.as_ref() == Some(&path) => GitPart::Reference,
            // The other branches of a linked worktree move because of work in other checkouts.
            GitPart::Reference if is_linked_worktree => GitPart::Auxiliary,
            part => part,
        };
        let is_relevant = match part {
            GitPart::Foreign => false,
            GitPart::Auxiliary => after.is_none(),
            GitPart::HeadState => true,
            _ if [&before, &after].iter().all(|state| state.is_none() || is_directory(state)) => false,
            GitPart::Object => before.is_some() && get_content(&before) != get_content(&after),
            // `git status` rewrites the index without changing its entries.
            GitPart::Index => !index::have_equal_entries(blobs, &before, &after)?,
            GitPart::Reference | GitPart::Configuration => true,
        };
        if !is_relevant {
            changes.by_path.remove(&path);
        } else if matches!(part, GitPart::Reference | GitPart::Index | GitPart::HeadState) {
            changed_directories.insert(directory);
        }
    }
    for directory in changed_directories {
        let objects = directory.join("objects").iter_descendants(manifest);
        let objects = objects.filter(|(path, _)| classify(project, path) == Some(GitPart::Object));
        changes.git_objects.extend(objects.map(|(path, node)| (path.clone(), node.entry.clone())));
    }
    Ok(())
}

/// Returns the name or the abbreviated commit id that a ref file holds.
pub(crate) fn read_ref_target(blobs: &Blobs, state: &State) -> Result<String> {
    let Some(content) = get_content(state) else { return Ok("none".into()) };
    let text = String::from_utf8_lossy(&blobs.read_bytes(content)?).trim().to_owned();
    Ok(text.strip_prefix("ref: ").map_or_else(|| text.chars().take(SHORT_ID_LENGTH).collect(), Into::into))
}

/// Returns the path of the branch that is checked out at the root.
fn find_own_branch(project: &Project, manifest: &Manifest, blobs: &Blobs) -> Result<Option<RelativePath>> {
    let head_path = project.get_private_git_path().join("HEAD");
    let head = manifest.get(&head_path).map(|node| node.entry.clone());
    let Some((content, (directory, _))) = get_content(&head).zip(split_git_path(&head_path)) else { return Ok(None) };
    Ok(blobs.read_bytes(content)?.trim_ascii().strip_prefix(b"ref: ").map(|name| directory.join(name)))
}
