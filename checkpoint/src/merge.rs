//! The three-way merge of one path's states.

use similar::TextMerge;

use crate::blobs::{Blobs, Content};
use crate::changes::{Change, Entry, State};
use crate::error::Result;

const MAX_TEXT_BYTES: u64 = 16 << 20;
/// Like git, only this many bytes are searched for a NUL.
const BINARY_PROBE_BYTES: usize = 8000;

/// Returns the bytes of `content`, or `None` if it is binary or too large to compare by lines.
pub(crate) fn read_text(blobs: &Blobs, content: Content) -> Result<Option<Vec<u8>>> {
    if content.size > MAX_TEXT_BYTES {
        return Ok(None);
    }
    let bytes = blobs.read_bytes(content)?;
    Ok((!bytes.iter().take(BINARY_PROBE_BYTES).any(|byte| *byte == 0)).then_some(bytes))
}

/// Returns `current` with `change` made to it, or `None` if the two conflict.
pub(crate) fn merge_state(blobs: &Blobs, change: &Change, current: &State) -> Result<Option<State>> {
    use Entry::{Directory, Excluded, File};
    Ok(match (&change.before, &change.after, current) {
        // The current content is not stored, so overwriting it would lose it.
        (_, _, Some(Excluded { .. })) => None,
        (before, after, _) if current == before || current == after => Some(after.clone()),
        (Some(Directory { mode: before }), Some(Directory { mode: after }), Some(Directory { mode })) => {
            Some(Some(Directory { mode: merge_mode(*before, *after, *mode) }))
        }
        (_, Some(Directory { .. }), Some(Directory { .. }))
        | (Some(Directory { .. }), Some(Directory { .. }), None) => Some(current.clone()),
        (Some(Directory { .. }), after, Some(Directory { .. })) => Some(after.clone()),
        (
            Some(File { content: before, mode: before_mode }),
            Some(File { content: after, mode: after_mode }),
            Some(File { content, mode }),
        ) => merge_content(blobs, *before, *after, *content)?
            .map(|content| Some(File { content, mode: merge_mode(*before_mode, *after_mode, *mode) })),
        (_, Some(File { content: after, .. }), Some(File { content, .. })) if after == content => Some(current.clone()),
        // Git records only the executable bit, so other bits can differ between two checkouts.
        (Some(File { content: before, mode: before_mode }), after, Some(File { content, mode }))
            if before == content && (before_mode ^ mode) & 0o100 == 0 =>
        {
            Some(after.clone())
        }
        _ => None,
    })
}

fn merge_mode(before: u32, after: u32, current: u32) -> u32 {
    let changed_bits = before ^ after;
    current & !changed_bits | after & changed_bits
}

fn merge_content(blobs: &Blobs, before: Content, after: Content, current: Content) -> Result<Option<Content>> {
    if before == after {
        return Ok(Some(current));
    }
    if current == before || current == after {
        return Ok(Some(after));
    }
    let [Some(before), Some(after), Some(current)] =
        [read_text(blobs, before)?, read_text(blobs, after)?, read_text(blobs, current)?]
    else {
        return Ok(None);
    };
    let merge = TextMerge::from_lines(&before[..], &current[..], &after[..]);
    let mut merged = Vec::new();
    if merge.is_conflicted() || merge.to_writer(&mut merged).is_err() {
        return Ok(None);
    }
    blobs.store_bytes(&merged).map(Some)
}
