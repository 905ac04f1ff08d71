//! Describes a set of changes: line counts, a patch, and notes on git and on uncovered paths.

use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag};

use crate::blobs::Blobs;
use crate::changes::{Change, ChangeSet, Entry, State, get_content, is_directory, is_excluded};
use crate::error::Result;
use crate::git::{self, GitPart, classify, split_git_path};
use crate::merge::{merge_state, read_text};
use crate::patch;
use crate::path::RelativePath;
use crate::project::Project;
use crate::records::Summary;

/// After this time a line diff is still correct, but may not be minimal.
const LINE_DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// How much of a patch to build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchDetail {
    /// No patch.
    None,
    /// A patch that only names each binary file.
    Text,
    /// A patch that `git apply` accepts.
    Complete,
}

/// What happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileStatus {
    /// It was created.
    Added,
    /// Its content, mode or type changed.
    Modified,
    /// It was deleted.
    Deleted,
}

/// The change to one file.
#[derive(Clone, Debug)]
pub struct FileDiff {
    /// The path, relative to the project's root.
    pub path: String,
    /// What happened to the file.
    pub status: FileStatus,
    /// The number of added lines.
    pub additions: u64,
    /// The number of removed lines.
    pub deletions: u64,
    /// Whether the file is binary, or too large to compare by lines.
    pub is_binary: bool,
    /// The file's part of the patch.
    pub patch: Vec<u8>,
}

/// A description of recorded changes.
#[derive(Clone, Debug, Default)]
pub struct Diff {
    /// The changed files, sorted by path.
    pub files: Vec<FileDiff>,
    /// A sentence on each change to a git directory.
    pub git_notes: Vec<String>,
    /// The changed paths whose content is not stored.
    pub uncovered_paths: Vec<String>,
    /// A warning that someone else may have made some of the changes.
    pub ambiguity: Option<String>,
}

/// Two versions of a text, split into lines.
pub(crate) struct LineDiff<'a> {
    pub old_lines: Vec<&'a [u8]>,
    pub new_lines: Vec<&'a [u8]>,
    pub operations: Vec<DiffOp>,
}

impl Diff {
    /// Returns the totals.
    pub fn summarize(&self) -> Summary {
        Summary {
            file_count: self.files.len() as u64,
            additions: self.files.iter().map(|file| file.additions).sum(),
            deletions: self.files.iter().map(|file| file.deletions).sum(),
            has_git_changes: !self.git_notes.is_empty(),
            uncovered_count: self.uncovered_paths.len() as u64,
        }
    }
}

pub(crate) fn build_diff(project: &Project, blobs: &Blobs, changes: &ChangeSet, detail: PatchDetail) -> Result<Diff> {
    let mut diff = Diff { ambiguity: changes.describe_ambiguity(), ..Diff::default() };
    let replaced_directories = git::list_replaced_directories(changes);
    for (path, path_changes) in &changes.by_path {
        let Some(net_change) = changes.get_net_change(path) else { continue };
        if is_excluded(&net_change.before) || is_excluded(&net_change.after) {
            if !path.iter_ancestors().any(|ancestor| diff.uncovered_paths.last() == Some(&ancestor.to_string())) {
                diff.uncovered_paths.push(path.to_string());
            }
        } else if let Some((directory, rest)) = split_git_path(path) {
            let note = match (replaced_directories.contains(&directory), rest) {
                (true, b"HEAD") => Some(format!("{directory}: {}", describe_status(&net_change))),
                (true, _) => None,
                (false, _) => describe_git_change(project, blobs, path, &directory, &net_change)?,
            };
            diff.git_notes.extend(note.filter(|note| !diff.git_notes.contains(note)));
        } else {
            let before = remove_own_changes(blobs, path_changes, &net_change)?;
            let [before, after] =
                [before, net_change.after].map(|state| if is_directory(&state) { None } else { state });
            if before != after {
                diff.files.push(build_file_diff(blobs, path, &before, &after, detail)?);
            }
        }
    }
    Ok(diff)
}

/// Returns the final state without `changes`, so that edits made between them do not show in the diff.
fn remove_own_changes(blobs: &Blobs, changes: &[Change], net_change: &Change) -> Result<State> {
    let mut state = net_change.after.clone();
    for Change { before, after } in changes.iter().rev() {
        match merge_state(blobs, &Change { before: after.clone(), after: before.clone() }, &state)? {
            Some(merged) if !is_excluded(&merged) => state = merged,
            _ => return Ok(net_change.before.clone()),
        }
    }
    Ok(state)
}

fn describe_status(change: &Change) -> &'static str {
    match (&change.before, &change.after) {
        (None, _) => "created",
        (_, None) => "deleted",
        _ => "changed",
    }
}

fn describe_git_change(
    project: &Project,
    blobs: &Blobs,
    path: &RelativePath,
    directory: &RelativePath,
    change: &Change,
) -> Result<Option<String>> {
    let read_target = |state| git::read_ref_target(blobs, state);
    let is_ref = path.file_name() == b"HEAD" || path.starts_with(&directory.join("refs"));
    Ok(match classify(project, path) {
        Some(GitPart::Reference | GitPart::HeadState) if is_ref => {
            Some(format!("{path}: {} → {}", read_target(&change.before)?, read_target(&change.after)?))
        }
        Some(GitPart::Object) => Some(format!("{directory}/objects: changed")),
        Some(GitPart::Auxiliary | GitPart::Foreign) if !is_ref => None,
        _ => Some(format!("{path}: {}", describe_status(change))),
    })
}

fn build_file_diff(
    blobs: &Blobs,
    path: &RelativePath,
    before: &State,
    after: &State,
    detail: PatchDetail,
) -> Result<FileDiff> {
    let status = match (before, after) {
        (None, _) => FileStatus::Added,
        (_, None) => FileStatus::Deleted,
        _ => FileStatus::Modified,
    };
    let mut file =
        FileDiff { path: path.to_string(), status, additions: 0, deletions: 0, is_binary: false, patch: Vec::new() };
    // Git represents a change between a file and a symbolic link as a deletion and a creation.
    let has_type_changed =
        status == FileStatus::Modified && get_content(before).is_some() != get_content(after).is_some();
    let pairs = if has_type_changed { vec![(before, &None), (&None, after)] } else { vec![(before, after)] };
    let read_state = |state: &State| match state {
        Some(Entry::File { content, .. }) => read_text(blobs, *content),
        Some(Entry::Symlink { target }) => Ok(Some(target.to_vec())),
        _ => Ok(Some(Vec::new())),
    };
    for (before, after) in pairs {
        let texts = read_state(before)?.zip(read_state(after)?);
        let lines = texts.as_ref().map(|(old, new)| LineDiff::new(old, new));
        let operations = lines.iter().flat_map(|lines| &lines.operations);
        for operation in operations.filter(|operation| operation.tag() != DiffTag::Equal) {
            file.additions += operation.new_range().len() as u64;
            file.deletions += operation.old_range().len() as u64;
        }
        file.is_binary |= lines.is_none();
        if detail != PatchDetail::None {
            file.patch.extend(patch::format_file_patch(blobs, path, [before, after], lines, detail)?);
        }
    }
    Ok(file)
}

impl<'a> LineDiff<'a> {
    fn new(old: &'a [u8], new: &'a [u8]) -> Self {
        let [old_lines, new_lines] =
            [old, new].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
        let deadline = Some(Instant::now() + LINE_DIFF_TIMEOUT);
        let operations = similar::capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, deadline);
        Self { old_lines, new_lines, operations }
    }
}
