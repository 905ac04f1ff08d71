//! The `edit` tool, which applies exact replacements atomically. It works on bytes, so all other bytes are preserved.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::path::Path;

use async_trait::async_trait;
use memchr::memmem;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::diff::{Change, format_diff};
use super::replace::LoadedFile;
use super::seen_content::SeenContent;
use super::{encoding, masks, write};
use crate::file_view::{FileView, subtract_ranges};
use crate::model::Secrets;
use crate::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec};

/// Replaces text in a file.
pub struct Edit;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    #[schemars(length(min = 1))]
    edits: Vec<Replacement>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Replacement {
    old_text: String,
    new_text: String,
}

#[async_trait]
impl Tool for Edit {
    fn spec(&self) -> ToolSpec {
        let description = "Replace text in a file. Each oldText must match exactly one place in the file as it is now, \
                           and they must not overlap. All edits apply, or none.";
        ToolSpec::new::<Arguments>("edit", description)
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::READ | ToolEffects::WRITE
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { path, edits } = serde_json::from_value(arguments)?;
        let edit_count = edits.len();
        let details =
            write::change_file(cx, &path, move |path, seen, secrets| edit_file(path, &edits, seen, secrets)).await;
        let details = details.map_err(|error| format!("{path} was not changed: {error}"))?;
        let text = format!("Made {edit_count} edit{} to {path}.", if edit_count == 1 { "" } else { "s" });
        Ok(ToolOutput { details, ..text.into() })
    }
}

/// Applies `edits` to the file at `path`, and returns the result's details. The model need not have read the file,
/// because it supplies every byte that is replaced.
fn edit_file(path: &Path, edits: &[Replacement], seen: &SeenContent, secrets: &Secrets) -> io::Result<Value> {
    let file = LoadedFile::load(path)?;
    let old = &file.content;
    if encoding::is_binary(old) {
        return Err(io::Error::other(format!("{}; change it with a shell command", encoding::BINARY_CAUSE)));
    }
    let (new, changes) = apply_edits(old, edits).map_err(io::Error::other)?;
    masks::check_secrets_preserved(old, &new, secrets).map_err(io::Error::other)?;
    file.replace_content(&new)?;
    let mut details = json!({ "diff": format_diff(old, &new, &changes, secrets) });
    // An outdated record stays outdated, so that an edit does not authorize a `write` over unseen changes.
    if let Some(record) = seen.find_current_record(old) {
        FileView::from_write(path, &new, map_ranges(&record.view.unseen_ranges, &changes)).add_to_details(&mut details);
    }
    Ok(details)
}

/// Returns the new content, and its changes in ascending order.
fn apply_edits(file: &[u8], edits: &[Replacement]) -> Result<(Vec<u8>, Vec<Change>), String> {
    let replacements = locate_edits(file, edits)?;
    let mut new = Vec::with_capacity(file.len() + replacements.iter().map(|(_, text)| text.len()).sum::<usize>());
    let mut changes = Vec::new();
    let mut copied_offset = 0;
    for (range, text) in replacements {
        new.extend_from_slice(&file[copied_offset..range.start]);
        copied_offset = range.end;
        changes.push(Change { old: range, new: new.len()..new.len() + text.len() });
        new.extend_from_slice(text.as_bytes());
    }
    new.extend_from_slice(&file[copied_offset..]);
    Ok((new, changes))
}

/// Returns the range of `file` that each edit replaces, with its new text, in ascending order.
fn locate_edits(file: &[u8], edits: &[Replacement]) -> Result<Vec<(Range<usize>, String)>, String> {
    let normalized = NormalizedText::new(file);
    let is_utf8 = encoding::is_utf8(file);
    let mut replacements = Vec::new();
    for (number, edit) in (1..).zip(edits) {
        let range = normalized
            .find_unique_match(&edit.old_text.replace("\r\n", "\n"))
            .map_err(|reason| format!("the oldText of edit {number} {reason}"))?;
        let new_text = edit.new_text.replace("\r\n", "\n").replace('\n', detect_line_ending(file, range.start));
        if !is_utf8 {
            encoding::check_replacement(file, range.clone(), &new_text)
                .map_err(|reason| format!("edit {number} {reason}"))?;
        }
        replacements.push((range, number, new_text));
    }
    replacements.sort_by_key(|(range, ..)| range.start);
    if let Some(pair) = replacements.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
        return Err(format!("edits {} and {} overlap; make them one", pair[0].1, pair[1].1));
    }
    Ok(replacements.into_iter().map(|(range, _, text)| (range, text)).collect())
}

/// Returns the offsets in the new content of the bytes in `ranges` that `changes` do not replace.
fn map_ranges(ranges: &[Range<usize>], changes: &[Change]) -> Vec<Range<usize>> {
    let replaced_ranges = Vec::from_iter(changes.iter().map(|change| change.old.clone()));
    let shift_range = |range: Range<usize>| match changes.iter().rfind(|change| change.old.end <= range.start) {
        Some(change) => range.start - change.old.end + change.new.end..range.end - change.old.end + change.new.end,
        None => range,
    };
    subtract_ranges(ranges, &replaced_ranges).into_iter().map(shift_range).collect()
}

/// File content with CRLF normalized to LF, because models send text with LF line endings.
struct NormalizedText<'a> {
    file: &'a [u8],
    bytes: Cow<'a, [u8]>,
}

impl<'a> NormalizedText<'a> {
    fn new(file: &'a [u8]) -> Self {
        if memmem::find(file, b"\r\n").is_none() {
            return Self { file, bytes: file.into() };
        }
        let mut bytes = Vec::with_capacity(file.len());
        let mut copied_offset = 0;
        for offset in memmem::find_iter(file, b"\r\n") {
            bytes.extend_from_slice(&file[copied_offset..offset]);
            copied_offset = offset + 1;
        }
        bytes.extend_from_slice(&file[copied_offset..]);
        Self { file, bytes: bytes.into() }
    }

    /// Returns the byte range of the only match of `text` in the original file.
    fn find_unique_match(&self, text: &str) -> Result<Range<usize>, String> {
        if text.is_empty() {
            return Err("is empty; give the text to replace".into());
        }
        let find_from = |start: usize| memmem::find(&self.bytes[start..], text.as_bytes()).map(|offset| start + offset);
        let first = find_from(0).ok_or_else(|| self.explain_missing_match(text))?;
        if let Some(second) = find_from(first + 1) {
            let [first, second] =
                [first, second].map(|offset| memchr::memchr_iter(b'\n', &self.bytes[..offset]).count() + 1);
            return Err(format!(
                "matches more than once (lines {first} and {second}); add nearby text to make it unique"
            ));
        }
        Ok(self.to_file_offset(first)..self.to_file_offset(first + text.len()))
    }

    fn explain_missing_match(&self, text: &str) -> String {
        let mask = Secrets::MASK;
        if text.contains(char::REPLACEMENT_CHARACTER) && !encoding::is_utf8(self.file) {
            "has U+FFFD, which stands for bytes that are not UTF-8; edit only the text around them".into()
        } else if text.contains(mask) && memmem::find(self.file, mask.as_bytes()).is_none() {
            format!("is not in the file; if `{mask}` masks a secret there, edit only the text around it")
        } else {
            "is not in the file; read it again, and copy the text with its exact white space".into()
        }
    }

    /// The file is scanned again, because a table of offsets can be several times as large as the file.
    fn to_file_offset(&self, offset: usize) -> usize {
        let crlf_offsets = memmem::find_iter(self.file, b"\r\n").enumerate();
        offset + crlf_offsets.take_while(|(index, file_offset)| file_offset - index < offset).count()
    }
}

/// Returns the line ending of the line at `offset`, or of the previous line if that line is unterminated.
fn detect_line_ending(file: &[u8], offset: usize) -> &'static str {
    let line_feed = memchr::memchr(b'\n', &file[offset..])
        .map(|distance| offset + distance)
        .or_else(|| memchr::memrchr(b'\n', file));
    if line_feed.is_some_and(|offset| file[..offset].ends_with(b"\r")) { "\r\n" } else { "\n" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_replacement(old_text: &str, new_text: &str) -> Replacement {
        Replacement { old_text: old_text.into(), new_text: new_text.into() }
    }

    fn apply_text_edits(file: &[u8], edits: &[(&str, &str)]) -> Result<Vec<u8>, String> {
        let edits = Vec::from_iter(edits.iter().map(|(old_text, new_text)| build_replacement(old_text, new_text)));
        apply_edits(file, &edits).map(|(new, _)| new)
    }

    #[test]
    fn the_diff_and_the_mapped_ranges_of_random_edits_match_the_new_content() {
        let mut random = fastrand::Rng::with_seed(6);
        let old: String = (0..40).map(|line| format!("{line}:{line}\n")).collect();
        let mut applied_count = 0;
        for _ in 0..2000 {
            let generate_edit = |_| {
                let start = random.usize(..old.len());
                let end = old.len().min(start + random.usize(4..12));
                build_replacement(&old[start..end], ["", "x", "\n", "x\nx\n"][random.usize(..4)])
            };
            let edits = Vec::from_iter((0..3).map(generate_edit));
            let Ok((new, changes)) = apply_edits(old.as_bytes(), &edits) else { continue };
            applied_count += 1;
            let diff = format_diff(old.as_bytes(), &new, &changes, &Secrets::default());
            assert_eq!(crate::tools::diff::tests::apply_diff(&old, &diff).as_bytes(), new);

            let ranges = [10..50, 90..old.len()];
            let is_kept = |offset: &usize| changes.iter().all(|change| !change.old.contains(offset));
            let expected = ranges.iter().cloned().flatten().filter(is_kept).map(|offset| old.as_bytes()[offset]);
            assert!(map_ranges(&ranges, &changes).into_iter().flatten().map(|offset| new[offset]).eq(expected));
        }
        assert!(applied_count > 500);
    }

    #[test]
    fn an_edit_of_a_crlf_file_is_the_same_edit_with_crlf() {
        let mut random = fastrand::Rng::with_seed(2);
        let file: String = (0..40).map(|line| format!("line {line}{}", "\n".repeat(random.usize(1..3)))).collect();
        for _ in 0..500 {
            let start = random.usize(..file.len() - 30);
            let edit = [(&file[start..start + random.usize(1..30)], "new\ntext")];
            let expected = apply_text_edits(file.as_bytes(), &edit)
                .map(|new| String::from_utf8(new).unwrap().replace('\n', "\r\n"));
            assert_eq!(
                apply_text_edits(file.replace('\n', "\r\n").as_bytes(), &edit),
                expected.map(String::into_bytes)
            );
        }
    }

    #[test]
    fn bytes_outside_the_edit_are_preserved() {
        assert_eq!(
            apply_text_edits(b"\xef\xbb\xbfa\r\ncaf\xe9\nb", &[("a\n", "x\ny\n"), ("b", "1\n2")]).unwrap(),
            b"\xef\xbb\xbfx\r\ny\r\ncaf\xe9\n1\n2"
        );
    }

    #[test]
    fn ambiguous_overlapping_and_empty_edits_are_rejected() {
        assert!(apply_text_edits(b"aaa", &[("aa", "b")]).unwrap_err().contains("more than once"));
        assert!(apply_text_edits(b"abc", &[("ab", ""), ("bc", "")]).unwrap_err().contains("overlap"));
        assert!(apply_text_edits(b"abc", &[("", "x")]).unwrap_err().contains("empty"));
    }
}
