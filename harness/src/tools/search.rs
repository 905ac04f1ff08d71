//! The `grep` and `find` tools, which search a directory tree and skip the files that git ignores.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use globset::{GlobBuilder, GlobMatcher};
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, SearcherBuilder, sinks};
use ignore::{DirEntry, WalkBuilder, WalkState};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::MAX_OUTPUT_BYTES;
use crate::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec, truncate_middle};

const DEFAULT_RESULT_LIMIT: usize = 200;
const MAX_RESULTS: usize = 5000;
const MAX_LINE_BYTES: usize = 400;

/// Searches the contents of files.
pub struct Grep;
/// Finds files by name.
pub struct Find;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct GrepArguments {
    pattern: String,
    path: Option<String>,
    /// Only files that match, such as *.rs
    glob: Option<String>,
    #[serde(default)]
    ignore_case: bool,
    #[serde(default)]
    literal: bool,
    limit: Option<NonZeroUsize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FindArguments {
    pattern: String,
    path: Option<String>,
    limit: Option<NonZeroUsize>,
}

#[async_trait]
impl Tool for Grep {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<GrepArguments>("grep", "Search files for a regular expression. Skips what git ignores.")
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::READ
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let GrepArguments { pattern, path, glob, ignore_case, literal, limit } = serde_json::from_value(arguments)?;
        let mut matcher = RegexMatcherBuilder::new();
        matcher
            .case_insensitive(ignore_case)
            .fixed_strings(literal)
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'));
        let matcher = matcher.build(&pattern).map_err(|error| format!("{error}\nFor plain text, set `literal`."))?;
        let mut searcher = SearcherBuilder::new();
        searcher.binary_detection(BinaryDetection::quit(0)).heap_limit(Some(64 << 20));
        let search = Search::new(cx, path.as_deref(), glob.as_deref(), limit)?;
        let max_results = search.limit;
        search
            .run_search(cx, move || {
                let mut searcher = searcher.build();
                let matcher = matcher.clone();
                move |entry: &DirEntry, display_path: &str| {
                    let mut lines = Vec::new();
                    let sink = sinks::Lossy(|number, line: &str| {
                        lines.push(format!(
                            "{display_path}:{number}:{}",
                            truncate_middle(line.trim_end(), MAX_LINE_BYTES).replace('\n', " ")
                        ));
                        Ok(lines.len() <= max_results)
                    });
                    if entry.file_type().is_some_and(|file_type| file_type.is_file()) {
                        // A file that cannot be read has no matches.
                        let _ = searcher.search_path(&matcher, entry.path(), sink);
                    }
                    lines
                }
            })
            .await
    }
}

#[async_trait]
impl Tool for Find {
    fn spec(&self) -> ToolSpec {
        let description = "Find files and folders by glob, such as *.rs or src/**/mod.rs. Skips what git ignores.";
        ToolSpec::new::<FindArguments>("find", description)
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::READ
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let FindArguments { pattern, path, limit } = serde_json::from_value(arguments)?;
        let format_entry = |entry: &DirEntry, display_path: &str| {
            if !entry.file_type().is_some_and(|file_type| file_type.is_dir()) {
                vec![display_path.into()]
            } else if entry.depth() == 0 {
                Vec::new()
            } else {
                vec![format!("{display_path}/")]
            }
        };
        Search::new(cx, path.as_deref(), Some(&pattern), limit)?.run_search(cx, move || format_entry).await
    }
}

#[derive(Default)]
struct SearchResults {
    line_count: usize,
    lines_by_file: Vec<(PathBuf, Vec<String>)>,
}

struct Search {
    cwd: PathBuf,
    root: PathBuf,
    glob: Option<GlobMatcher>,
    limit: usize,
}

impl Search {
    fn new(
        cx: &Context,
        path: Option<&str>,
        glob: Option<&str>,
        limit: Option<NonZeroUsize>,
    ) -> Result<Self, BoxError> {
        let workspace = cx.workspace();
        let root: PathBuf = workspace.resolve_path(path.unwrap_or("")).components().collect();
        root.metadata().map_err(|error| format!("Cannot search {}: {error}", root.display()))?;
        // A glob matches at any depth, because models expect `*.rs` to search recursively.
        let root_prefix = format!("{}/", root.display());
        let to_recursive_glob =
            |glob: &str| format!("**/{}", glob.trim_prefix(&root_prefix).trim_start_matches("./").trim_matches('/'));
        let glob = glob
            .filter(|glob| !glob.is_empty())
            .map(|glob| GlobBuilder::new(&to_recursive_glob(glob)).literal_separator(true).build());
        let limit = limit.map_or(DEFAULT_RESULT_LIMIT, NonZeroUsize::get).min(MAX_RESULTS);
        Ok(Self { cwd: workspace.cwd, root, glob: glob.transpose()?.map(|glob| glob.compile_matcher()), limit })
    }

    /// Walks the tree in parallel. `create_handler` returns one handler per thread, which maps an entry to result lines.
    async fn run_search<V>(
        self,
        cx: &Context,
        create_handler: impl Fn() -> V + Send + 'static,
    ) -> Result<ToolOutput, BoxError>
    where
        V: FnMut(&DirEntry, &str) -> Vec<String> + Send + 'static,
    {
        let cancellation = CancellationToken::new();
        let _cancel_on_drop = cancellation.clone().drop_guard();
        cx.run_sandboxed(move || self.format_results(self.walk_tree(create_handler, &cancellation))).await
    }

    fn walk_tree<V>(&self, create_handler: impl Fn() -> V, cancellation: &CancellationToken) -> Vec<String>
    where
        V: FnMut(&DirEntry, &str) -> Vec<String> + Send + 'static,
    {
        let results = Mutex::new(SearchResults::default());
        let mut walker = WalkBuilder::new(&self.root);
        walker.hidden(false).require_git(false).git_global(false).filter_entry(|entry| entry.file_name() != ".git");
        walker.build_parallel().run(|| {
            let mut handle_entry = create_handler();
            let results = &results;
            Box::new(move |entry| {
                // An entry that cannot be read is skipped.
                let Some(entry) = entry.ok().filter(|entry| self.matches_glob(entry.path())) else {
                    return if cancellation.is_cancelled() { WalkState::Quit } else { WalkState::Continue };
                };
                let lines = handle_entry(
                    &entry,
                    &entry.path().strip_prefix(&self.cwd).unwrap_or(entry.path()).to_string_lossy(),
                );
                let mut results = results.lock();
                if !lines.is_empty() {
                    results.line_count += lines.len();
                    results.lines_by_file.push((entry.into_path(), lines));
                }
                if results.line_count > self.limit || cancellation.is_cancelled() {
                    WalkState::Quit
                } else {
                    WalkState::Continue
                }
            })
        });
        let mut files = results.into_inner().lines_by_file;
        files.sort();
        files.into_iter().flat_map(|(_, lines)| lines).collect()
    }

    fn matches_glob(&self, path: &Path) -> bool {
        let base = if self.root.starts_with(&self.cwd) { &self.cwd } else { self.root.parent().unwrap_or(&self.root) };
        self.glob.as_ref().is_none_or(|glob| glob.is_match(path.strip_prefix(base).unwrap_or(path)))
    }

    fn format_results(&self, lines: Vec<String>) -> ToolOutput {
        let mut byte_count = 0;
        let is_within_limit = |line: &&String| {
            byte_count += line.len() + 1;
            byte_count <= MAX_OUTPUT_BYTES
        };
        let result_count = lines.iter().take(self.limit).take_while(is_within_limit).count();
        let mut text = if lines.is_empty() { "No matches.".into() } else { lines[..result_count].join("\n") };
        if result_count < lines.len() {
            text += &format!("\n[Stopped at {result_count} results. Narrow the search, or raise `limit`.]");
        }
        ToolOutput { details: json!({ "results": result_count }), ..text.into() }
    }
}
