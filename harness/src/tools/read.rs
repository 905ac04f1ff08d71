//! The `read` tool, which returns a page of a text file, or an image.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read as _};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3Default;

use super::encoding::{self, BOM};
use super::replace::MAX_FILE_BYTES;
use super::{MAX_OUTPUT_BYTES, image_file, resolve_symlinks};
use crate::file_view::{FileView, subtract_ranges};
use crate::model::Secrets;
use crate::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec};

const DEFAULT_LINE_LIMIT: usize = 2000;
/// The space that is reserved for the notes on pagination and encoding.
const NOTE_BYTES: usize = 300;

/// Reads a text file a page at a time, or an image.
pub struct Read;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: String,
    /// First line, from 1
    offset: Option<usize>,
    /// Most lines
    limit: Option<NonZeroUsize>,
}

#[async_trait]
impl Tool for Read {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<Arguments>("read", "Read a text file, a page at a time, or an image (png, jpeg, gif, webp).")
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::READ
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { path, offset, limit } = serde_json::from_value(arguments)?;
        let resolved_path = cx.workspace().resolve_path(&path);
        let first_line = offset.unwrap_or(1).max(1);
        let limit = limit.map_or(DEFAULT_LINE_LIMIT, NonZeroUsize::get);
        let max_bytes = MAX_OUTPUT_BYTES.min(cx.max_tool_output_bytes() - NOTE_BYTES);
        let secrets = cx.get_secrets();
        let output =
            cx.run_sandboxed(move || read_file(&resolved_path, first_line, limit, max_bytes, &secrets)).await?;
        output.map_err(|error| format!("Cannot read {path}: {error}").into())
    }
}

/// Opens a regular file. Other file types are rejected, because a pipe or a device could block indefinitely.
pub(super) fn open_regular_file(path: &Path) -> io::Result<File> {
    match path.metadata()? {
        metadata if metadata.is_file() => File::open(path),
        metadata if metadata.is_dir() => Err(io::Error::other("it is a directory")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Hashes the bytes as they are read, so that the hash and the page belong to the same version of a file.
struct HashingReader {
    file: File,
    hasher: Xxh3Default,
    byte_count: usize,
}

impl io::Read for HashingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        self.byte_count += length;
        Ok(length)
    }
}

struct Page {
    output: ToolOutput,
    /// The ranges of the file that `output` shows unmasked.
    seen_ranges: Vec<Range<usize>>,
}

fn read_file(
    path: &Path,
    first_line: usize,
    limit: usize,
    max_bytes: usize,
    secrets: &Secrets,
) -> io::Result<ToolOutput> {
    let file = open_regular_file(path)?;
    let is_replaceable = file.metadata()?.len() <= MAX_FILE_BYTES;
    let mut reader = BufReader::new(HashingReader { file, hasher: Xxh3Default::new(), byte_count: 0 });
    let header = reader.fill_buf()?;
    if let Some(format) = image_file::detect_format(header) {
        return image_file::read_image(reader, format);
    }
    if encoding::is_binary(header) {
        return Err(io::Error::other(encoding::BINARY_CAUSE));
    }
    let Page { mut output, seen_ranges } = read_page(&mut reader, first_line, limit, max_bytes, secrets)?;
    if is_replaceable {
        io::copy(&mut (&mut reader).take(MAX_FILE_BYTES), &mut io::sink())?;
        let HashingReader { hasher, byte_count, .. } = reader.into_inner();
        let unseen_ranges = subtract_ranges(std::slice::from_ref(&(0..byte_count)), &seen_ranges);
        let view = FileView::from_read(&resolve_symlinks(path)?, hasher.digest(), unseen_ranges);
        view.add_to_details(&mut output.details);
    }
    Ok(output)
}

fn read_page(
    mut file: impl BufRead,
    first_line: usize,
    limit: usize,
    max_bytes: usize,
    secrets: &Secrets,
) -> io::Result<Page> {
    let mut skipped_lines = 0;
    let mut start_offset = 0;
    while skipped_lines + 1 < first_line
        && let line_length @ 1.. = file.skip_until(b'\n')?
    {
        skipped_lines += 1;
        start_offset += line_length;
    }
    let mut bytes = Vec::new();
    file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.is_empty() {
        return match first_line {
            1 => Ok(Page { output: "(The file is empty.)".to_owned().into(), seen_ranges: Vec::new() }),
            _ => Err(io::Error::other(format!("offset {first_line} is past its end; it has {skipped_lines} lines"))),
        };
    }
    let line_ends = memchr::memchr_iter(b'\n', &bytes).map(|offset| offset + 1);
    let unterminated_end = (!bytes.ends_with(b"\n")).then_some(bytes.len());
    let last_line =
        line_ends.chain(unterminated_end).take(limit).take_while(|end| *end <= max_bytes).enumerate().last();
    let (line_count, end) = match last_line {
        Some((index, end)) => (index + 1, end),
        None => (1, trim_incomplete_character(&bytes[..max_bytes]).len()),
    };
    let page = &bytes[..end];
    let visible = if start_offset == 0 { page.strip_prefix(BOM).unwrap_or(page) } else { page };
    let mut text = String::from_utf8_lossy(visible).into_owned();
    if !encoding::is_utf8(page) {
        text += "\n[The file is not UTF-8. Each U+FFFD stands for bytes that `edit` keeps and `write` would destroy.]";
    }
    let next_line = first_line + line_count;
    if last_line.is_none() {
        text += &format!(
            "\n[Line {first_line} is cut at {end} bytes; a shell command can show the rest. Any next line is at offset={next_line}.]"
        );
    } else if end < bytes.len() {
        text += &format!("\n[Lines {first_line}-{}. There is more: continue with offset={next_line}.]", next_line - 1);
    }
    let unmasked_ranges = subtract_ranges(std::slice::from_ref(&(0..end)), &secrets.find_key_ranges(page));
    Ok(Page {
        output: ToolOutput { details: json!({ "firstLine": first_line, "lines": line_count }), ..text.into() },
        seen_ranges: unmasked_ranges.iter().map(|range| start_offset + range.start..start_offset + range.end).collect(),
    })
}

/// Removes a character that truncation has split, which would otherwise be reported as invalid UTF-8.
fn trim_incomplete_character(bytes: &[u8]) -> &[u8] {
    match str::from_utf8(bytes) {
        Err(error) if error.error_len().is_none() => &bytes[..error.valid_up_to()],
        _ => bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_cut_inside_a_character_is_not_reported_as_invalid() {
        let page = read_page("ééé".as_bytes(), 1, 1, 3, &Secrets::default()).unwrap();
        assert!(page.output.text.starts_with("é\n[Line 1 is cut at 2 bytes"));
    }

    #[test]
    fn following_the_offsets_yields_every_line_once() {
        let mut random = fastrand::Rng::with_seed(3);
        let all_lines: Vec<String> =
            (0..3000).map(|index| format!("{index}{}", "é".repeat(random.usize(0..60)))).collect();
        let file = all_lines.join("\n");
        let mut read_lines = Vec::new();
        while read_lines.len() < all_lines.len() {
            let limit = random.usize(1..2000);
            let page = read_page(file.as_bytes(), read_lines.len() + 1, limit, MAX_OUTPUT_BYTES, &Secrets::default());
            let text = page.unwrap().output.text;
            assert!(text.len() < MAX_OUTPUT_BYTES + 100);
            let (lines, note) = text.split_once("\n\n[").unwrap_or((&text, ""));
            read_lines.extend(lines.lines().map(String::from));
            assert!(read_lines.len() == all_lines.len() || note.contains(&format!("offset={}", read_lines.len() + 1)));
        }
        assert_eq!(read_lines, all_lines);
    }
}
