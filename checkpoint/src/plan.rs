//! Decides what making a set of changes does to the current files. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use crate::blobs::Blobs;
use crate::changes::{Change, ChangeSet, DEFAULT_FILE_MODE, Entry, State, get_content, is_directory, is_excluded};
use crate::error::{Error, Result};
use crate::git::{self, GitPart, classify, split_git_path};
use crate::manifest::{Manifest, get_state};
use crate::merge::merge_state;
use crate::path::{RelativePath, format_paths};
use crate::project::Project;

const DEFAULT_DIRECTORY: State = Some(Entry::Directory { mode: 0o755 });

pub(crate) struct Plan {
    /// One change for each path, from its current state.
    pub steps: ChangeSet,
    /// What is left as it is, and why.
    pub warnings: Vec<String>,
}

struct Planner<'a> {
    project: &'a Project,
    blobs: &'a Blobs,
    manifest: &'a Manifest,
    force: bool,
    targets: BTreeMap<RelativePath, State>,
    conflicts: BTreeSet<RelativePath>,
    warnings: Vec<String>,
}

/// Fails with [`Error::Conflict`] if other edits overlap `changes`. With `force`, `changes` overwrites them instead.
pub(crate) fn plan_changes(
    project: &Project,
    blobs: &Blobs,
    manifest: &Manifest,
    changes: &ChangeSet,
    force: bool,
) -> Result<Plan> {
    let mut planner = Planner {
        project,
        blobs,
        manifest,
        force,
        targets: BTreeMap::new(),
        conflicts: BTreeSet::new(),
        warnings: Vec::new(),
    };
    let mut git_paths = BTreeMap::<RelativePath, Vec<&RelativePath>>::new();
    for (path, path_changes) in &changes.by_path {
        match split_git_path(path) {
            Some((directory, _)) => git_paths.entry(directory).or_default().push(path),
            None => planner.plan_file(path, path_changes)?,
        }
    }
    let replaced_directories = git::list_replaced_directories(changes);
    for (directory, paths) in git_paths {
        let head_change = changes.get_net_change(&directory.join("HEAD"));
        if !replaced_directories.contains(&directory) {
            planner.plan_git_changes(changes, &paths)?;
        } else if head_change.is_some_and(|head| head.after.is_none()) {
            planner.plan_git_removal(changes, &directory);
        } else {
            planner.plan_git_restoration(changes, &paths)?;
        }
    }
    planner.keep_imported_files(changes);
    planner.warnings.extend(changes.describe_ambiguity());
    planner.plan_missing_objects(changes);
    planner.keep_occupied_directories();
    planner.create_parent_directories();
    planner.finish()
}

impl Planner<'_> {
    fn get_current(&self, path: &RelativePath) -> State {
        get_state(self.manifest, path)
    }

    fn get_target(&self, path: &RelativePath) -> State {
        self.targets.get(path).cloned().unwrap_or_else(|| self.get_current(path))
    }

    fn plan_file(&mut self, path: &RelativePath, changes: &[Change]) -> Result<()> {
        let mut state = self.get_current(path);
        for change in changes {
            if is_excluded(&change.after) || is_excluded(&change.before) && change.after.is_none() {
                self.warnings.push(format!("{path} is left as it is, because checkpoints do not cover it"));
                return Ok(());
            }
            state = merge_state(self.blobs, change, &state)?.unwrap_or_else(|| {
                self.conflicts.insert(path.clone());
                change.after.clone()
            });
        }
        self.targets.insert(path.clone(), state);
        Ok(())
    }

    /// Returns the result of `changes`, if nobody else has changed the path's content.
    fn follow_changes(&self, path: &RelativePath, changes: &[Change]) -> Option<State> {
        let is_equal = |left: &State, right: &State| {
            left == right || get_content(left).is_some() && get_content(left) == get_content(right)
        };
        changes.iter().try_fold(self.get_current(path), |state, change| {
            let applies = is_equal(&state, &change.before) || is_equal(&state, &change.after);
            (applies && !is_excluded(&change.after)).then(|| change.after.clone())
        })
    }

    /// A ref that has moved since stays, even with `force`, since moving it back would drop someone's commits.
    fn plan_git_changes(&mut self, changes: &ChangeSet, paths: &[&RelativePath]) -> Result<()> {
        let mut head_targets = Vec::new();
        let mut has_moved = false;
        for &path in paths {
            let path_changes = &changes.by_path[path];
            match (classify(self.project, path), self.follow_changes(path, path_changes)) {
                (Some(GitPart::Configuration), _) => self.plan_file(path, path_changes)?,
                (Some(GitPart::Index), _) => head_targets.push((path.clone(), self.merge_index(path, path_changes)?)),
                (Some(GitPart::HeadState), Some(target)) => head_targets.push((path.clone(), target)),
                (Some(GitPart::Reference), Some(target)) => {
                    self.targets.insert(path.clone(), target);
                }
                (Some(GitPart::Reference | GitPart::HeadState), None) => {
                    let is_ref = !path.as_bytes().ends_with(b"/logs/refs/stash");
                    if let Some(change) = path_changes.last().filter(|_| is_ref) {
                        let target = git::read_ref_target(self.blobs, &change.after)?;
                        self.warnings.push(format!(
                            "{path} has changed since, so it stays instead of becoming {target}; HEAD and the index stay too"
                        ));
                    }
                    has_moved = true;
                }
                // Objects and logs are never deleted, since later commits can need them.
                (_, Some(target @ Some(_))) => {
                    self.targets.insert(path.clone(), target);
                }
                _ => {}
            }
        }
        if !has_moved {
            self.targets.extend(head_targets);
        }
        Ok(())
    }

    fn merge_index(&mut self, path: &RelativePath, changes: &[Change]) -> Result<State> {
        let mut state = self.get_current(path);
        for Change { before, after } in changes.iter().filter(|change| !is_excluded(&change.after)) {
            if state == *before || git::index::have_equal_entries(self.blobs, &state, before)? {
                state = after.clone();
            } else if let Some(bytes) = git::index::merge_indexes(self.blobs, before, after, &state)? {
                state = Some(Entry::File { content: self.blobs.store_bytes(&bytes)?, mode: DEFAULT_FILE_MODE });
            } else if state != *after {
                self.warnings.push(format!("{path} has changed since and cannot be merged, so it stays"));
            }
        }
        Ok(state)
    }

    /// Restores a whole git directory. Each file goes back as far as it can without dropping someone else's change.
    fn plan_git_restoration(&mut self, changes: &ChangeSet, paths: &[&RelativePath]) -> Result<()> {
        for &path in paths {
            let path_changes = &changes.by_path[path];
            let part = classify(self.project, path);
            if part == Some(GitPart::Index) {
                let target = self.merge_index(path, path_changes)?;
                self.targets.insert(path.clone(), target);
                continue;
            }
            let follow_prefix = |count| Some((count, self.follow_changes(path, &path_changes[..count])?));
            let (count, target) =
                (1..=path_changes.len()).rev().find_map(follow_prefix).unwrap_or((0, self.get_current(path)));
            if path_changes.iter().any(|change| is_excluded(&change.after)) {
                self.warnings.push(format!("{path} is left as it is, because checkpoints do not cover it"));
            } else if count < path_changes.len() && !matches!(part, Some(GitPart::Auxiliary | GitPart::Object)) {
                self.warnings.push(format!("{path} has changed since, so that change stays"));
            }
            self.targets.insert(path.clone(), target);
        }
        Ok(())
    }

    /// Removes a whole git directory, unless it has gained work since.
    fn plan_git_removal(&mut self, changes: &ChangeSet, directory: &RelativePath) {
        let is_expected = |path: &RelativePath, entry: &Entry| {
            let is_derived = matches!(classify(self.project, path), Some(GitPart::Auxiliary | GitPart::Index));
            let is_unchanged =
                changes.by_path.get(path).is_some_and(|changes| self.follow_changes(path, changes).is_some());
            !matches!(entry, Entry::Excluded { .. }) && (is_derived || is_unchanged)
        };
        if !directory.iter_descendants(self.manifest).all(|(path, node)| is_expected(path, &node.entry)) {
            self.warnings.push(format!("{directory} has changed since, so it stays"));
            return;
        }
        self.targets.extend(directory.iter_descendants(self.manifest).map(|(path, _)| (path.clone(), None)));
        self.targets.insert(directory.clone(), None);
    }

    fn keep_imported_files(&mut self, changes: &ChangeSet) {
        let is_deleted =
            |path: &&RelativePath| self.targets.get(*path) == Some(&None) && self.get_current(path).is_some();
        let kept_paths: Vec<_> = changes.imported_paths.iter().filter(is_deleted).collect();
        if let Some(listing) = format_paths(kept_paths.iter().copied()) {
            self.warnings.push(format!(
                "these stay, because they were moved here from outside what checkpoints cover: {listing}"
            ));
        }
        for path in kept_paths {
            self.targets.remove(path);
        }
    }

    /// Restores objects that `git gc` may have pruned since.
    fn plan_missing_objects(&mut self, changes: &ChangeSet) {
        for (path, entry) in &changes.git_objects {
            let has_repository =
                split_git_path(path).is_some_and(|(directory, _)| is_directory(&self.get_target(&directory)));
            if has_repository && matches!(entry, Entry::File { .. }) && self.get_current(path).is_none() {
                self.targets.insert(path.clone(), Some(entry.clone()));
            }
        }
    }

    /// A directory with other files in it is not removed. Children are decided before their parents.
    fn keep_occupied_directories(&mut self) {
        let is_replaced =
            |path: &&RelativePath| !is_directory(&self.targets[*path]) && is_directory(&self.get_current(path));
        for path in self.targets.keys().rev().filter(is_replaced).cloned().collect::<Vec<_>>() {
            let known_paths = path.iter_descendants(self.manifest).map(|(child, _)| child);
            let planned_paths = path.iter_descendants(&self.targets).map(|(child, _)| child);
            let mut remaining =
                known_paths.chain(planned_paths).filter(|child| self.get_target(child).is_some()).peekable();
            if remaining.peek().is_none() {
                continue;
            }
            if self.targets[&path].is_none() {
                drop(remaining);
                self.targets.remove(&path);
                continue;
            }
            let removals: Vec<_> = remaining.map(|child| (child.clone(), None)).collect();
            self.targets.extend(removals);
            self.conflicts.insert(path);
        }
    }

    fn create_parent_directories(&mut self) {
        let created =
            self.targets.iter().filter(|(path, target)| target.is_some() && **target != self.get_current(path));
        for parent in created.flat_map(|(path, _)| path.iter_ancestors()).collect::<BTreeSet<_>>() {
            let target = self.get_target(&parent);
            if !is_directory(&target) {
                if target.is_some() {
                    self.conflicts.insert(parent.clone());
                }
                self.targets.insert(parent, DEFAULT_DIRECTORY);
            }
        }
    }

    fn finish(self) -> Result<Plan> {
        if !self.force && !self.conflicts.is_empty() {
            return Err(Error::Conflict(self.conflicts.iter().map(ToString::to_string).collect()));
        }
        let mut steps = ChangeSet::default();
        for (path, after) in &self.targets {
            steps.push(path, Change { before: self.get_current(path), after: after.clone() });
        }
        Ok(Plan { steps, warnings: self.warnings })
    }
}
