//! The list of all recorded changes: turns, and the undos, redos and applies that followed them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::blobs::Content;
use crate::error::Result;
use crate::journal::Journal;
use crate::project::Project;

/// Identifies a record. A later record has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RecordId(u64);

/// Who made a change. The store only compares these values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// The session, which has at most one open turn.
    pub session_id: String,
    /// The position of the turn's prompt in the session.
    pub turn_seq: u64,
    /// The run that the turn belongs to.
    pub run_id: Option<String>,
}

/// What a record describes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecordKind {
    /// The changes of a turn's tool calls.
    Turn,
    /// The reversal of these records.
    Undo(Vec<RecordId>),
    /// The reversal of this undo.
    Redo(RecordId),
    /// Changes brought in from elsewhere, with a label that identifies their source.
    Apply(String),
}

/// The size of a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// The number of changed files.
    #[serde(rename = "files")]
    pub file_count: u64,
    /// The number of added lines.
    pub additions: u64,
    /// The number of removed lines.
    pub deletions: u64,
    /// Whether refs, the index or other files of a git directory changed.
    pub has_git_changes: bool,
    /// The number of changed paths whose content is not stored.
    pub uncovered_count: u64,
}

impl Summary {
    /// Whether an undo would have anything to do.
    pub fn is_revertible(&self) -> bool {
        self.file_count > 0 || self.has_git_changes
    }
}

/// One recorded change. Its fields are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// The record's id.
    pub id: RecordId,
    /// The position among the session's revertible turns and applies, from 1. It is 0 for other records.
    pub number: u64,
    /// What the record describes.
    pub kind: RecordKind,
    /// Who made the change.
    pub author: Author,
    /// Where the change was made.
    pub project: Project,
    /// When the record was made.
    pub time: SystemTime,
    /// The size of the change.
    pub summary: Summary,
    /// Whether the user has seen the change. An unseen record is never evicted.
    pub is_seen: bool,
    pub(crate) changes: Content,
}

#[derive(Serialize, Deserialize)]
enum Event {
    Snapshot(Vec<Record>),
    Put(Box<Record>),
    MarkSeen(Vec<RecordId>),
}

pub(crate) struct Records {
    pub by_id: BTreeMap<RecordId, Record>,
    last_id: u64,
    journal: Journal<Event>,
}

fn apply_event(records: &mut BTreeMap<RecordId, Record>, event: Event) {
    match event {
        Event::Snapshot(all) => *records = all.into_iter().map(|record| (record.id, record)).collect(),
        Event::Put(record) => {
            records.insert(record.id, *record);
        }
        Event::MarkSeen(ids) => {
            for id in ids {
                records.entry(id).and_modify(|record| record.is_seen = true);
            }
        }
    }
}

impl Records {
    pub fn open(path: &Path) -> Result<Self> {
        let mut by_id = BTreeMap::new();
        let journal = Journal::open(path, |event| apply_event(&mut by_id, event))?;
        let last_id = by_id.last_key_value().map_or(0, |(id, _)| id.0);
        Ok(Self { by_id, last_id, journal })
    }

    /// Ids follow the clock, so that eviction cannot make a later record reuse one.
    pub fn generate_id(&mut self) -> RecordId {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        self.last_id = now.max(self.last_id + 1);
        RecordId(self.last_id)
    }

    /// Numbers `record`, and stores it durably.
    pub fn add(&mut self, mut record: Record) -> Result<Record> {
        if record.summary.is_revertible() && matches!(record.kind, RecordKind::Turn | RecordKind::Apply(_)) {
            let is_numbered = |other: &&Record| other.number > 0 && other.author.session_id == record.author.session_id;
            record.number = self.by_id.values().rev().find(is_numbered).map_or(1, |other| other.number + 1);
        }
        self.append(Event::Put(Box::new(record.clone())))?;
        self.journal.sync()?;
        Ok(record)
    }

    pub fn mark_seen(&mut self, mut ids: Vec<RecordId>) -> Result<()> {
        ids.retain(|id| self.by_id.get(id).is_some_and(|record| !record.is_seen));
        if ids.is_empty() { Ok(()) } else { self.append(Event::MarkSeen(ids)) }
    }

    pub fn remove(&mut self, ids: &HashSet<RecordId>) -> Result<()> {
        let remaining = self.by_id.values().filter(|record| !ids.contains(&record.id)).cloned().collect();
        self.journal.rewrite(&Event::Snapshot(remaining))?;
        self.by_id.retain(|id, _| !ids.contains(id));
        Ok(())
    }

    fn append(&mut self, event: Event) -> Result<()> {
        self.journal.append(&event)?;
        apply_event(&mut self.by_id, event);
        Ok(())
    }

    /// Returns the redo that last brought back exactly the records `ids`.
    pub fn find_redo(&self, ids: &[RecordId]) -> Option<Record> {
        let touches_ids = |record: &&Record| matches!(&record.kind, RecordKind::Undo(undone) if undone.iter().any(|id| ids.contains(id)));
        let undo = self.by_id.values().rfind(touches_ids).filter(|undo| undo.kind == RecordKind::Undo(ids.into()))?;
        self.by_id.values().rfind(|record| record.kind == RecordKind::Redo(undo.id)).cloned()
    }

    /// Returns the records that are reverted now.
    pub fn list_reverted_ids(&self) -> HashSet<RecordId> {
        let mut reverted_ids = HashSet::new();
        for record in self.by_id.values().rev() {
            match &record.kind {
                RecordKind::Undo(ids) if !reverted_ids.contains(&record.id) => reverted_ids.extend(ids),
                RecordKind::Redo(id) => reverted_ids.extend([id]),
                _ => {}
            }
        }
        reverted_ids
    }
}
