//! Tells the model which files differ from what a rewound conversation shows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use agentd_checkpoint::{PatchDetail, Record, RecordKind};
use agentd_harness::EntryKind;
use agentd_harness::transcript::{History, TranscriptError};

use crate::Result;
use crate::checkpoints::{Checkpoints, Target};
use crate::sessions::SessionEntry;

const MAX_LISTED_PATHS: usize = 50;
const UNDONE_TEXT: &str = "The user undid changes that you made. Read these files before you rely on them:";
const RETAINED_TEXT: &str =
    "The user removed turns from this conversation, and kept their changes. Read these files before you rely on them:";

/// The entries that make up a conversation.
struct Branch {
    /// The sequence number of the last reset, or 0.
    start_seq: u64,
    rewound_ranges: Vec<Range<u64>>,
}

/// Returns the note for the record of an undo.
pub async fn build_undo_note(checkpoints: &Checkpoints, undo: Record) -> Result<String> {
    Ok(format_paragraph(UNDONE_TEXT, list_changed_paths(checkpoints, vec![undo]).await?))
}

/// Returns the note for the conversation that ends before entry `end_seq`, or `None` if the files match it. The note
/// covers earlier undos and rewinds too, because their own notes may be among the rewound entries.
pub async fn build_difference_note(
    checkpoints: &Checkpoints,
    session_entry: &Arc<SessionEntry>,
    history: History,
    end_seq: u64,
) -> Result<Option<String>> {
    let mut records = checkpoints.list_records(&Target::Session(session_entry.clone())).await?;
    records.retain(|(record, _)| record.kind == RecordKind::Turn && record.summary.is_revertible());
    let Some(oldest_seq) = records.iter().map(|(record, _)| record.author.turn_seq).min() else { return Ok(None) };
    let branch = tokio::task::spawn_blocking(move || read_branch(&history, oldest_seq..end_seq)).await??;
    let mut undone = Vec::new();
    let mut retained = Vec::new();
    for (record, is_reverted) in records {
        let seq = record.author.turn_seq;
        let is_rewound = branch.rewound_ranges.iter().any(|range| range.contains(&seq));
        match (is_reverted, is_rewound) {
            _ if seq < branch.start_seq => {}
            (true, false) => undone.push(record),
            (false, true) => retained.push(record),
            _ => {}
        }
    }
    let mut paragraphs = Vec::new();
    for (text, records) in [(UNDONE_TEXT, undone), (RETAINED_TEXT, retained)] {
        let paths = list_changed_paths(checkpoints, records).await?;
        if !paths.is_empty() {
            paragraphs.push(format_paragraph(text, paths));
        }
    }
    Ok(Some(paragraphs.join("\n\n")).filter(|note| !note.is_empty()))
}

fn format_paragraph(text: &str, mut paths: Vec<String>) -> String {
    if paths.len() > MAX_LISTED_PATHS {
        let omitted_count = paths.drain(MAX_LISTED_PATHS..).count();
        paths.push(format!("and {omitted_count} more"));
    }
    format!("{text}\n{}", paths.join("\n"))
}

/// Reads only the entries in `seqs`. Every later entry counts as rewound.
fn read_branch(history: &History, seqs: Range<u64>) -> Result<Branch, TranscriptError> {
    let mut branch = Branch { start_seq: 0, rewound_ranges: Vec::new() };
    branch.rewound_ranges.push(seqs.end..u64::MAX);
    for entry in history.slice_through(seqs.end - 1)?.iter_branch_newest_first() {
        let entry = entry?;
        if entry.seq < seqs.start {
            break;
        }
        if entry.is_reset() {
            branch.start_seq = entry.seq;
            break;
        }
        if let EntryKind::Rewind { to, .. } = entry.kind {
            branch.rewound_ranges.push(to..entry.seq);
        }
    }
    Ok(branch)
}

/// Returns the absolute paths that `records` changed, because `/cd` can put a session's turns in several projects.
async fn list_changed_paths(checkpoints: &Checkpoints, records: Vec<Record>) -> Result<Vec<String>> {
    let mut records_by_root = BTreeMap::<_, Vec<Record>>::new();
    for record in records {
        records_by_root.entry(record.project.root.clone()).or_default().push(record);
    }
    let list_paths = checkpoints.run(move |store, _| {
        let mut paths = BTreeSet::new();
        for (root, records) in records_by_root {
            let diff = store.build_diff(&records, PatchDetail::None)?;
            let git_directory = if diff.git_notes.is_empty() { None } else { Some(".git".into()) };
            let relative_paths = diff.files.into_iter().map(|file| file.path).chain(git_directory);
            paths.extend(relative_paths.map(|path| root.join(path).display().to_string()));
        }
        Ok(paths.into_iter().collect())
    });
    list_paths.await
}
