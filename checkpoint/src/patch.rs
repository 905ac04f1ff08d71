//! Git's patch format.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use gix_index::hash::{Kind, hasher};
use similar::DiffTag;

use crate::blobs::Blobs;
use crate::changes::{Entry, State, get_content};
use crate::diff::{LineDiff, PatchDetail};
use crate::error::{PathContext, Result};
use crate::path::RelativePath;

const CONTEXT_LINE_COUNT: usize = 3;
const BASE85_DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BINARY_LINE_BYTES: usize = 52;

/// `lines` is `None` for a binary file. The result is empty for a change of mode that git cannot represent.
pub(crate) fn format_file_patch(
    blobs: &Blobs,
    path: &RelativePath,
    [before, after]: [&State; 2],
    lines: Option<LineDiff>,
    detail: PatchDetail,
) -> Result<Vec<u8>> {
    let [old_name, new_name] = ["a/", "b/"].map(|prefix| quote_path(prefix, path));
    let mode_lines = match (format_mode(before), format_mode(after)) {
        (None, Some(mode)) => format!("new file mode {mode}\n"),
        (Some(mode), None) => format!("deleted file mode {mode}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old}\nnew mode {new}\n"),
        _ => String::new(),
    };
    let label_side = |state: &State, name: &str| match state {
        None => "/dev/null".to_owned(),
        Some(_) if name.contains(' ') => format!("{name}\t"),
        Some(_) => name.to_owned(),
    };
    let [old_label, new_label] = [label_side(before, &old_name), label_side(after, &new_name)];
    let body = match lines.map(|lines| format_hunks(&lines)) {
        Some(hunks) if hunks.is_empty() => hunks,
        Some(hunks) => [format!("--- {old_label}\n+++ {new_label}\n").into_bytes(), hunks].concat(),
        None if get_content(before) == get_content(after) => Vec::new(),
        None if detail == PatchDetail::Text => format!("Binary files {old_label} and {new_label} differ\n").into(),
        None => {
            let read_state = |state: &State| get_content(state).map(|content| blobs.read_bytes(content)).transpose();
            format_binary_patch(read_state(before)?, read_state(after)?).with_path(path.as_path())?
        }
    };
    if mode_lines.is_empty() && body.is_empty() {
        return Ok(body);
    }
    Ok([format!("diff --git {old_name} {new_name}\n{mode_lines}").into_bytes(), body].concat())
}

fn format_mode(state: &State) -> Option<&'static str> {
    state.as_ref().map(|entry| match entry {
        Entry::File { mode, .. } if mode & 0o100 != 0 => "100755",
        Entry::Symlink { .. } => "120000",
        _ => "100644",
    })
}

fn quote_path(prefix: &str, path: &RelativePath) -> String {
    let needs_escape = |character: char| character.is_control() || matches!(character, '"' | '\\');
    match str::from_utf8(path.as_bytes()) {
        Ok(text) if !text.contains(needs_escape) => format!("{prefix}{text}"),
        _ => {
            let escape_byte = |&byte: &u8| match char::from(byte) {
                character if character.is_ascii() && !needs_escape(character) => character.to_string(),
                _ => format!("\\{byte:03o}"),
            };
            format!("\"{prefix}{}\"", path.as_bytes().iter().map(escape_byte).collect::<String>())
        }
    }
}

fn format_hunks(diff: &LineDiff) -> Vec<u8> {
    let mut output = Vec::new();
    let mut push_lines = |marker: &[u8], lines: &[&[u8]]| {
        for line in lines {
            output.extend([marker, line].concat());
            if !line.ends_with(b"\n") {
                output.extend(b"\n\\ No newline at end of file\n");
            }
        }
    };
    for hunk in similar::group_diff_ops(diff.operations.clone(), CONTEXT_LINE_COUNT) {
        push_lines(b"", &[format!("{}\n", similar::udiff::UnifiedHunkHeader::new(&hunk)).as_bytes()]);
        for (tag, old_range, new_range) in hunk.iter().map(|operation| operation.as_tag_tuple()) {
            if tag == DiffTag::Equal {
                push_lines(b" ", &diff.old_lines[old_range]);
            } else {
                push_lines(b"-", &diff.old_lines[old_range]);
                push_lines(b"+", &diff.new_lines[new_range]);
            }
        }
    }
    output
}

/// Git requires both object ids. The second literal lets it apply the patch in reverse.
fn format_binary_patch(old: Option<Vec<u8>>, new: Option<Vec<u8>>) -> io::Result<Vec<u8>> {
    let compute_object_id = |bytes: &Option<Vec<u8>>| {
        let Some(bytes) = bytes else { return Ok(Kind::Sha1.null()) };
        let mut hasher = hasher(Kind::Sha1);
        hasher.update(format!("blob {}\0", bytes.len()).as_bytes());
        hasher.update(bytes);
        hasher.try_finalize().map_err(|error| io::Error::other(error.to_string()))
    };
    let mut output = Vec::new();
    writeln!(output, "index {}..{}\nGIT binary patch", compute_object_id(&old)?, compute_object_id(&new)?)?;
    for bytes in [new, old].map(Option::unwrap_or_default) {
        writeln!(output, "literal {}", bytes.len())?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&bytes)?;
        for line in encoder.finish()?.chunks(BINARY_LINE_BYTES) {
            // The letters `A` to `z` encode the lengths 1 to 52.
            output.push(BASE85_DIGITS[9 + line.len()]);
            for group in line.chunks(4) {
                let value = u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
                output.extend((0..5).rev().map(|power| BASE85_DIGITS[(value / 85_u32.pow(power) % 85) as usize]));
            }
            output.push(b'\n');
        }
        output.push(b'\n');
    }
    Ok(output)
}
