//! File names for a client's completion, since the client may be on another machine.

use std::path::Path;
use std::time::{Duration, Instant};

const MAX_NAMES: usize = 50_000;
/// The client's key presses block during the walk, and the directory may be an entire home directory.
const WALK_TIMEOUT: Duration = Duration::from_millis(150);

/// Returns the names in `directory`, or if it is `None`, every path under `cwd` that git does not ignore. Unreadable
/// entries are omitted, because completion is best-effort.
pub fn list_file_names(cwd: &Path, directory: Option<&str>) -> Vec<String> {
    let mut names = directory.map_or_else(|| walk_tree(cwd), |directory| list_directory(&cwd.join(directory)));
    names.sort();
    names
}

fn list_directory(directory: &Path) -> Vec<String> {
    let files = directory.read_dir().into_iter().flatten().flatten().take(MAX_NAMES);
    files.map(|file| format_path(file.file_name().as_ref(), file.path().is_dir())).collect()
}

fn walk_tree(root: &Path) -> Vec<String> {
    let started_at = Instant::now();
    let walk = ignore::WalkBuilder::new(root).hidden(false).filter_entry(|file| file.file_name() != ".git").build();
    let files = walk.flatten().skip(1).take(MAX_NAMES).take_while(|_| started_at.elapsed() < WALK_TIMEOUT);
    let format_entry = |file: ignore::DirEntry| {
        Some(format_path(file.path().strip_prefix(root).ok()?, file.file_type().is_some_and(|kind| kind.is_dir())))
    };
    files.filter_map(format_entry).collect()
}

fn format_path(path: &Path, is_directory: bool) -> String {
    format!("{}{}", path.display(), if is_directory { "/" } else { "" })
}
