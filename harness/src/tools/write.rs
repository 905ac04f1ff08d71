//! The `write` tool, which creates a file, or replaces one whose content the model has seen.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::diff::{Change, format_diff};
use super::encoding::{self, BOM};
use super::masks;
use super::replace::{self, LoadedFile};
use super::seen_content::SeenContent;
use crate::file_view::FileView;
use crate::model::Secrets;
use crate::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec};

/// Creates or replaces a file.
pub struct Write;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    content: String,
}

#[async_trait]
impl Tool for Write {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<Arguments>("write", "Create a file and its directories, or replace a file that you have read.")
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::WRITE
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { path, content } = serde_json::from_value(arguments)?;
        let byte_count = content.len();
        let details =
            change_file(cx, &path, move |path, seen, secrets| write_file(path, &content, seen, secrets)).await;
        let details = details.map_err(|error| format!("Cannot write {path}: {error}"))?;
        Ok(ToolOutput { details, ..format!("Wrote {byte_count} bytes to {path}.").into() })
    }
}

/// Runs `operation` in the sandbox and under the write lock, with `path` resolved. Returns the result's details.
pub(super) async fn change_file(
    cx: &Context,
    path: &str,
    operation: impl FnOnce(&Path, &SeenContent, &Secrets) -> io::Result<Value> + Send + 'static,
) -> Result<Value, BoxError> {
    let path = cx.workspace().resolve_path(path);
    let secrets = cx.get_secrets();
    let thread_cx = cx.clone();
    let run_operation = move || {
        let path = resolve_symlinks(&path)?;
        let seen = SeenContent::from_context(&thread_cx, &path);
        replace::with_write_lock(|| operation(&path, &seen, &secrets))
    };
    Ok(cx.run_sandboxed(run_operation).await??)
}

fn write_file(path: &Path, content: &str, seen: &SeenContent, secrets: &Secrets) -> io::Result<Value> {
    let (old, new) = match LoadedFile::load(path) {
        Ok(file) => {
            let new = prepare_replacement(path, &file.content, content, seen, secrets).map_err(io::Error::other)?;
            file.replace_content(&new)?;
            (file.content, new)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            replace::create_file(path, content.as_bytes())?;
            (Vec::new(), content.into())
        }
        Err(error) => return Err(error),
    };
    let mut details = json!({ "diff": format_diff(&old, &new, &[Change::from_contents(&old, &new)], secrets) });
    FileView::from_write(path, &new, secrets.find_key_ranges(&new)).add_to_details(&mut details);
    Ok(details)
}

/// Returns `content` with what `read` hides of `old`: its BOM and its secrets. Fails if other unseen bytes would be lost.
fn prepare_replacement(
    path: &Path,
    old: &[u8],
    content: &str,
    seen: &SeenContent,
    secrets: &Secrets,
) -> Result<Vec<u8>, String> {
    if encoding::is_binary(old) {
        return Err(format!("{}; to replace it, delete it first", encoding::BINARY_CAUSE));
    }
    if !encoding::is_utf8(old) {
        return Err("it is not UTF-8, and `write` would destroy the bytes that `read` cannot show; use `edit`, which \
                    keeps them, or convert the file with `iconv` first"
            .into());
    }
    let old_text = old.strip_prefix(BOM).unwrap_or(old);
    let new_text = content.as_bytes().strip_prefix(BOM).unwrap_or(content.as_bytes());
    let has_bom = old.starts_with(BOM) && !content.is_empty() || content.as_bytes().starts_with(BOM);
    let new = [if has_bom { BOM } else { b"" }, &masks::restore_secrets(old_text, new_text, secrets)].concat();
    seen.check_fully_seen(path, old, secrets)?;
    masks::check_secrets_preserved(old, &new, secrets)?;
    Ok(new)
}

/// Resolves every symbolic link in `path`. Unlike `canonicalize`, this succeeds if the target does not exist yet.
pub fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    resolve_symlinks_with_limit(path, &mut 40)
}

fn resolve_symlinks_with_limit(path: &Path, remaining_links: &mut u32) -> io::Result<PathBuf> {
    let mut resolved_path = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = resolved_path.pop(),
            name => resolved_path.push(name),
        }
        if let Ok(target) = fs::read_link(&resolved_path) {
            *remaining_links =
                remaining_links.checked_sub(1).ok_or_else(|| io::Error::other("its symbolic links form a loop"))?;
            resolved_path =
                resolve_symlinks_with_limit(&resolved_path.with_file_name("").join(target), remaining_links)?;
        }
    }
    Ok(resolved_path)
}
