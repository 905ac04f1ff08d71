//! Formats a change to a file as a unified diff, in memory that does not grow with the file's line count.

use std::ops::Range;
use std::time::{Duration, Instant};

use memchr::{memchr, memchr_iter, memrchr};
use similar::{Algorithm, DiffTag};

use super::MAX_OUTPUT_BYTES;
use crate::model::Secrets;

const CONTEXT_LINE_COUNT: usize = 2;
/// The diff algorithm needs about 100 bytes for each line, so a longer range is shown as removed and then added.
const MAX_COMPARED_LINE_COUNT: usize = 200_000;
const MAX_LINE_BYTES: usize = MAX_OUTPUT_BYTES / 8;
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

/// A byte range of the old content, and the range of the new content that replaces it.
#[derive(Clone, Debug)]
pub(super) struct Change {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

impl Change {
    /// Returns the change that covers everything except the common prefix and suffix of `old` and `new`.
    pub fn from_contents(old: &[u8], new: &[u8]) -> Self {
        let start = old.iter().zip(new).take_while(|(left, right)| left == right).count();
        let reversed_pairs = old[start..].iter().rev().zip(new[start..].iter().rev());
        let suffix_length = reversed_pairs.take_while(|(left, right)| left == right).count();
        Self { old: start..old.len() - suffix_length, new: start..new.len() - suffix_length }
    }
}

/// Returns the hunks that turn `old` into `new`, with `secrets` masked, up to about [`MAX_OUTPUT_BYTES`]. `changes` is
/// sorted, and the contents are equal outside it.
pub(super) fn format_diff(old: &[u8], new: &[u8], changes: &[Change], secrets: &Secrets) -> String {
    let deadline = Instant::now() + DIFF_TIMEOUT;
    let line_changes = expand_to_lines(old, changes);
    let changes = Vec::from_iter(line_changes.iter().flat_map(|change| find_changed_lines(old, new, change, deadline)));
    let is_same_hunk =
        |left: &Change, right: &Change| count_lines(&old[left.old.end..right.old.start]) <= CONTEXT_LINE_COUNT * 2;
    let mut writer = DiffWriter { text: String::new(), omitted_line_count: 0, secrets };
    let mut old_cursor = LineCursor::new(old);
    let mut new_cursor = LineCursor::new(new);
    for hunk in changes.chunk_by(is_same_hunk) {
        let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
        let mut context = first.old.start..last.old.end;
        for _ in 0..CONTEXT_LINE_COUNT {
            context = find_line_start(old, context.start.saturating_sub(1))..find_line_end(old, context.end);
        }
        let new_range =
            first.new.start - (first.old.start - context.start)..last.new.end + (context.end - last.old.end);
        let header =
            format!("@@ -{} +{} @@\n", old_cursor.format_range(context.clone()), new_cursor.format_range(new_range));
        writer.write_lines("", header.as_bytes());
        let mut offset = context.start;
        for change in hunk {
            writer.write_lines(" ", &old[offset..change.old.start]);
            writer.write_lines("-", &old[change.old.clone()]);
            writer.write_lines("+", &new[change.new.clone()]);
            offset = change.old.end;
        }
        writer.write_lines(" ", &old[offset..context.end]);
    }
    if writer.omitted_line_count > 0 {
        writer.text += &format!("[{} more lines of the diff are omitted]\n", writer.omitted_line_count);
    }
    writer.text
}

pub(super) fn find_line_start(content: &[u8], offset: usize) -> usize {
    memrchr(b'\n', &content[..offset]).map_or(0, |line_feed| line_feed + 1)
}

/// Returns the offset after the first line feed from `offset`, or the length of `content` if there is none.
pub(super) fn find_line_end(content: &[u8], offset: usize) -> usize {
    memchr(b'\n', &content[offset..]).map_or(content.len(), |distance| offset + distance + 1)
}

fn count_lines(content: &[u8]) -> usize {
    memchr_iter(b'\n', content).count() + usize::from(content.last().is_some_and(|byte| *byte != b'\n'))
}

fn split_lines(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content.split_inclusive(|byte| *byte == b'\n')
}

/// Extends each change to whole lines, and merges the changes that then touch.
fn expand_to_lines(old: &[u8], changes: &[Change]) -> Vec<Change> {
    let mut expanded: Vec<Change> = Vec::new();
    for change in changes {
        let start = find_line_start(old, change.old.start);
        let end = find_line_end(old, change.old.end);
        let new_end = change.new.end + (end - change.old.end);
        match expanded.last_mut() {
            Some(previous) if start <= previous.old.end => {
                previous.old.end = end;
                previous.new.end = new_end;
            }
            _ => expanded.push(Change { old: start..end, new: change.new.start - (change.old.start - start)..new_end }),
        }
    }
    expanded
}

/// Splits `change`, which covers whole lines, into the runs of lines that differ.
fn find_changed_lines(old: &[u8], new: &[u8], change: &Change, deadline: Instant) -> Vec<Change> {
    let (old, new) = (&old[change.old.clone()], &new[change.new.clone()]);
    if count_lines(old) + count_lines(new) > MAX_COMPARED_LINE_COUNT {
        return vec![change.clone()];
    }
    let old_lines = Vec::from_iter(split_lines(old));
    let new_lines = Vec::from_iter(split_lines(new));
    let advance_range = |range: &Range<usize>, lines: &[&[u8]]| {
        range.end..range.end + lines.iter().map(|line| line.len()).sum::<usize>()
    };
    let mut current = Change { old: 0..change.old.start, new: 0..change.new.start };
    let mut changes = Vec::new();
    for operation in similar::capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, Some(deadline)) {
        let (tag, old_indices, new_indices) = operation.as_tag_tuple();
        current.old = advance_range(&current.old, &old_lines[old_indices]);
        current.new = advance_range(&current.new, &new_lines[new_indices]);
        if tag != DiffTag::Equal {
            changes.push(current.clone());
        }
    }
    changes
}

/// Converts ascending byte ranges to line numbers in one pass over `content`.
struct LineCursor<'a> {
    content: &'a [u8],
    offset: usize,
    preceding_line_count: usize,
}

impl<'a> LineCursor<'a> {
    fn new(content: &'a [u8]) -> Self {
        Self { content, offset: 0, preceding_line_count: 0 }
    }

    /// Returns `range` in the notation of a hunk header.
    fn format_range(&mut self, range: Range<usize>) -> String {
        self.preceding_line_count += count_lines(&self.content[self.offset..range.start]);
        self.offset = range.start;
        match count_lines(&self.content[range]) {
            0 => format!("{},0", self.preceding_line_count),
            1 => format!("{}", self.preceding_line_count + 1),
            line_count => format!("{},{line_count}", self.preceding_line_count + 1),
        }
    }
}

struct DiffWriter<'a> {
    text: String,
    omitted_line_count: usize,
    secrets: &'a Secrets,
}

impl DiffWriter<'_> {
    fn write_lines(&mut self, marker: &str, mut content: &[u8]) {
        while !content.is_empty() && self.text.len() < MAX_OUTPUT_BYTES {
            let line;
            (line, content) = content.split_at(find_line_end(content, 0));
            // Secrets are masked first, because truncation could leave a fragment of one that no longer matches.
            let masked = self.secrets.redact_bytes(line.strip_suffix(b"\n").unwrap_or(line));
            self.text += marker;
            self.text += &String::from_utf8_lossy(&masked[..masked.len().min(MAX_LINE_BYTES)]);
            if masked.len() > MAX_LINE_BYTES {
                self.text += &format!("[{} more bytes]", masked.len() - MAX_LINE_BYTES);
            }
            self.text += if line.ends_with(b"\n") { "\n" } else { "\n\\ No newline at end of file\n" };
        }
        self.omitted_line_count += count_lines(content);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Applies `diff` to `old`, and asserts that each hunk's header and context are correct.
    pub fn apply_diff(old: &str, diff: &str) -> String {
        let old_lines = Vec::from_iter(old.split_inclusive('\n'));
        let mut new_lines = Vec::new();
        let mut old_index = 0;
        let parse_range = |text: &str| {
            let (first, count) = text[1..].split_once(',').unwrap_or((&text[1..], "1"));
            let count: usize = count.parse().unwrap();
            let start = first.parse::<usize>().unwrap() - usize::from(count > 0);
            start..start + count
        };
        for hunk in diff.split("@@ ").skip(1) {
            let (header, body) = hunk.split_once(" @@\n").unwrap();
            let (old_range, new_range) = header.split_once(' ').unwrap();
            let (old_range, new_range) = (parse_range(old_range), parse_range(new_range));
            new_lines.extend(old_lines[old_index..old_range.start].iter().map(|line| line.to_string()));
            let body = body.replace("\n\\ No newline at end of file", "$");
            let collect_side = |excluded_marker| {
                let lines = body.split_inclusive('\n').filter(|line| !line.starts_with(excluded_marker));
                Vec::from_iter(lines.map(|line| line[1..].replace("$\n", "")))
            };
            assert_eq!(collect_side('+'), old_lines[old_range.clone()], "{diff}");
            assert_eq!(new_lines.len(), new_range.start, "{diff}");
            new_lines.extend(collect_side('-'));
            assert_eq!(new_lines.len(), new_range.end, "{diff}");
            old_index = old_range.end;
        }
        new_lines.concat() + &old_lines[old_index..].concat()
    }

    fn diff_texts(old: &str, new: &str) -> String {
        let (old, new) = (old.as_bytes(), new.as_bytes());
        format_diff(old, new, &[Change::from_contents(old, new)], &Secrets::default())
    }

    #[test]
    fn applying_the_diff_of_random_texts_yields_the_new_text() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let old = String::from_iter((0..random.usize(..60)).map(|_| ['a', 'b', '\n'][random.usize(..3)]));
            let mut new = old.clone();
            for _ in 0..random.usize(..4) {
                let start = random.usize(..=new.len());
                let end = new.len().min(start + random.usize(..5));
                new.replace_range(start..end, ["", "c", "\n", "c\na\n"][random.usize(..4)]);
            }
            assert_eq!(apply_diff(&old, &diff_texts(&old, &new)), new);
        }
    }

    #[test]
    fn the_diff_of_many_lines_or_of_one_long_line_is_bounded() {
        let diff = diff_texts(&"a\n".repeat(MAX_COMPARED_LINE_COUNT), "b\n");
        assert!(diff.len() < MAX_OUTPUT_BYTES + 100);
        assert!(diff.ends_with("more lines of the diff are omitted]\n"));
        assert!(diff_texts(&"a".repeat(1 << 20), "b").len() < MAX_LINE_BYTES + 200);
    }
}
