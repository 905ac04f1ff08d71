//! Checks that each of the daemon's modules imports only from the layers below its own.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::collections::BTreeSet;
use std::path::Path;

use regex::Regex;

/// The top-level modules, lowest layer first.
const LAYERS: [&[&str]; 10] = [
    &["error"],
    &["allocator", "files", "home_lock", "logging", "supervisor"],
    &["config", "ids", "store"],
    &["events", "sessions"],
    &["checkpoints", "inbox", "models", "scheduler", "usage"],
    &["features"],
    &["services"],
    &["rpc"],
    &["session_factory"],
    &["server"],
];

fn find_layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

/// Returns the first segment of each `crate::` path in `source`, also inside a braced import.
fn list_imported_modules(source: &str) -> BTreeSet<String> {
    let paths = Regex::new(r"\bcrate::(\w+|\{[^;]*)").unwrap();
    let first_segments = Regex::new(r"(?:^|[{,]\s*)(\w+)").unwrap();
    let paths = paths.captures_iter(source).map(|captures| captures.get(1).unwrap().as_str());
    paths.flat_map(|path| first_segments.captures_iter(path).map(|captures| captures[1].to_owned())).collect()
}

#[test]
fn imports_are_found_in_paths_and_in_braces() {
    let imports = list_imported_modules("use crate::{Error, rpc::wire};\nfn f() { crate::server::run(); }");
    assert_eq!(Vec::from_iter(imports), ["Error", "rpc", "server"]);
}

#[test]
fn no_import_points_to_the_same_or_a_higher_layer() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut violations = Vec::new();
    for entry in ignore::Walk::new(&source_directory) {
        let path = entry.unwrap().into_path();
        let relative_path = path.strip_prefix(&source_directory).unwrap();
        if path.extension().is_none_or(|extension| extension != "rs") || relative_path == "lib.rs" {
            continue;
        }
        let module = relative_path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let layer = find_layer(module).unwrap_or_else(|| panic!("add the module `{module}` to `LAYERS`"));
        for import in list_imported_modules(&std::fs::read_to_string(&path).unwrap()) {
            if import != module && find_layer(&import).is_some_and(|import_layer| import_layer >= layer) {
                violations.push(format!("{} imports `{import}`", relative_path.display()));
            }
        }
    }
    assert_eq!(violations, Vec::<String>::new());
}
