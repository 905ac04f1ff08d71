//! Loads instruction files: the user's, then one per directory from the root down. `AGENTS.md` takes precedence over
//! `CLAUDE.md`.

use std::path::Path;

use agentd_harness::{Section, Workspace};

use super::document::read_text;

const FILE_NAMES: [&str; 4] = ["AGENTS.md", "agents.md", "AGENTS.MD", "CLAUDE.md"];

pub fn load_sections(user_dir: &Path, workspace: &Workspace, problems: &mut Vec<String>) -> Vec<Section> {
    let project_cwd = workspace.map_cwd_to_project();
    // A worktree lacks the project's untracked instruction files, and those of the project's ancestors.
    let find_file = |directory: &Path| {
        let worktree_directory = (workspace.worktree.as_ref())
            .and_then(|worktree| Some(worktree.root.join(directory.strip_prefix(workspace.project_root()).ok()?)));
        worktree_directory.as_deref().and_then(find_instruction_file).or_else(|| find_instruction_file(directory))
    };
    let mut directories: Vec<_> =
        project_cwd.ancestors().filter(|directory| *directory != user_dir).chain([user_dir]).collect();
    directories.reverse();
    let files = directories.into_iter().filter_map(find_file);
    let build_section = |path: std::path::PathBuf| {
        let text = read_text(&path).map_err(|problem| problems.push(problem)).ok().filter(|text| !text.is_empty())?;
        let source = path.display().to_string();
        Some(Section { text: format!("<instructions from=\"{source}\">\n{text}\n</instructions>"), source })
    };
    files.filter_map(build_section).collect()
}

/// Returns the instruction file that takes precedence in `directory`.
pub fn find_instruction_file(directory: &Path) -> Option<std::path::PathBuf> {
    FILE_NAMES.iter().map(|name| directory.join(name)).find(|file| file.is_file())
}
