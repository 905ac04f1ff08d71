//! Finds extensions on disk, hashes their content, and selects the interpreter for each.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use agentd_harness::tools::Program;
use agentd_harness::{BoxError, Context};

const NODE_FILE_EXTENSIONS: [&str; 5] = ["ts", "mts", "js", "mjs", "cjs"];

/// Returns the runnable files in an `extensions/` directory, and its subdirectories that have an index file.
pub fn list_extensions(directory: &Path) -> Vec<PathBuf> {
    let is_extension = |path: &PathBuf| {
        let is_hidden = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(['.', '_']));
        !is_hidden
            && find_entry_point(path).is_some_and(|file| {
                is_executable(&file)
                    || has_file_extension(&file, &NODE_FILE_EXTENSIONS)
                    || has_file_extension(&file, &["py"])
            })
    };
    // The directory is optional, so an unreadable directory counts as empty.
    let mut paths: Vec<_> =
        directory.read_dir().into_iter().flatten().flatten().map(|file| file.path()).filter(is_extension).collect();
    paths.sort();
    paths
}

/// Returns the SHA-256 hash of the file at `path`, or of every file under it. Trust decisions depend on the content, so
/// file metadata is not sufficient.
pub fn compute_content_hash(path: &Path) -> io::Result<String> {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    let mut walker = ignore::WalkBuilder::new(path);
    for file in walker.standard_filters(false).follow_links(true).sort_by_file_name(Ord::cmp).build() {
        let file = file.map_err(io::Error::other)?;
        if file.file_type().is_some_and(|kind| kind.is_file()) {
            let content = std::fs::read(file.path())?;
            hash.update(format!("{:?}{}\n", file.path(), content.len()).as_bytes());
            hash.update(&content);
        }
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn build_program(cx: &Context, path: &Path) -> Result<Program, BoxError> {
    let workspace = cx.workspace();
    let file = find_entry_point(path).ok_or("there is no such file, or the directory has no index.ts or index.js")?;
    let name = file.display().to_string();
    let has_shebang = || std::fs::read(&file).is_ok_and(|text| text.starts_with(b"#!"));
    let (executable, arguments) = if has_file_extension(&file, &["py"]) && !(is_executable(&file) && has_shebang()) {
        let python = workspace.find_executable("python3").ok_or("it needs Python; install python3")?;
        // `-I` selects isolated mode, so that a file that a model writes next to the script cannot shadow a standard
        // module.
        (python, vec!["-I".into(), "-u".into(), name])
    } else if has_file_extension(&file, &NODE_FILE_EXTENSIONS) && !(is_executable(&file) && has_shebang()) {
        let node = workspace.find_executable("node").ok_or("it needs Node; install Node 26 or later")?;
        (
            node,
            ["--no-warnings", "--input-type=module", "-e", include_str!("pi-host.mjs"), &name].map(Into::into).into(),
        )
    } else if is_executable(&file) {
        (file, Vec::new())
    } else {
        return Err("it is not a .py, .js or .ts file, and is not executable; `chmod +x` it".into());
    };
    Ok(Program::new(executable, arguments, &workspace, &cx.get_secrets()))
}

/// Returns whether the source at `path` contains the quoted name of a gate hook. An unreadable source does not.
pub fn has_gate_hook_name(path: &Path) -> bool {
    let text =
        find_entry_point(path).and_then(|file| agentd_harness_state::files::read_text(&file).ok()?).unwrap_or_default();
    text.split(['"', '\'', '`']).any(|quoted| ["gate", "tool_call"].contains(&quoted))
}

fn find_entry_point(path: &Path) -> Option<PathBuf> {
    [path.into(), path.join("index.ts"), path.join("index.js")].into_iter().find(|file: &PathBuf| file.is_file())
}

fn has_file_extension(file: &Path, extensions: &[&str]) -> bool {
    file.extension().is_some_and(|extension| extensions.iter().any(|known| extension == *known))
}

fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o100 != 0)
}
