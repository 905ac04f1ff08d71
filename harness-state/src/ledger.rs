//! The write-ahead log of refine events. An event's line is its commit point, and is written before its files. A second
//! line records that the files were written. These types define the stored format.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Source, files, wrap_io_error};

const FORMAT_VERSION: u32 = 1;

/// A set of changes that is applied atomically.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Event {
    pub id: String,
    pub time: Timestamp,
    /// The cause of the event, such as a command.
    pub trigger: String,
    pub source: Source,
    /// True if no user was present. The number of such events is unbounded, so only the latest are retained.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unattended: bool,
    /// The session's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    pub evidence: Vec<String>,
    pub changes: Vec<Change>,
    /// The id of the event that this event reverts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_of: Option<String>,
    /// The name of the stored case that evaluates this event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub case: Option<String>,
    /// This field and `rolled_back_by` are filled from later ledger lines.
    #[serde(skip)]
    pub evaluation: Option<Value>,
    #[serde(skip)]
    pub rolled_back_by: Option<String>,
}

/// A file's exact text before and after; `None` where there is no file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The path is relative for the store's own files, so that the state directory can be moved.
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Line {
    Ledger {
        version: u32,
    },
    Event(Event),
    Applied {
        id: String,
    },
    /// The event's files could not be written, and were restored.
    Abandoned {
        id: String,
    },
    Evaluated {
        id: String,
        result: Value,
    },
}

pub struct Ledger {
    pub path: PathBuf,
}

impl Ledger {
    /// Appends `line` and syncs it to disk. If the write fails, the ledger is truncated to its previous length.
    pub fn append(&self, line: &Line) -> Result<(), Error> {
        let write_line = || {
            let mut file = File::options().append(true).create(true).mode(0o600).open(&self.path)?;
            let length = file.metadata()?.len();
            let mut bytes = Vec::new();
            let header = if length == 0 { Some(&Line::Ledger { version: FORMAT_VERSION }) } else { None };
            for line in header.into_iter().chain([line]) {
                serde_json::to_writer(&mut bytes, line)?;
                bytes.push(b'\n');
            }
            if let Err(error) = file.write_all(&bytes).and_then(|()| file.sync_data()) {
                if let Err(error) = file.set_len(length) {
                    tracing::warn!(%error, length, "cannot truncate the ledger after a failed append");
                }
                return Err(error);
            }
            if length == 0 { File::open(self.path.with_file_name("."))?.sync_all() } else { Ok(()) }
        };
        write_line().map_err(wrap_io_error(&self.path))
    }

    pub fn len(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Removes the unattended events, except those in the last `retained_bytes` and those that were rolled back or
    /// evaluated. The last event must be complete.
    pub fn prune(&self, retained_bytes: u64) -> Result<(), Error> {
        let mut referenced_ids = HashSet::new();
        for line in self.read_lines()? {
            match line? {
                Line::Event(Event { rollback_of: Some(id), .. }) | Line::Evaluated { id, .. } => {
                    _ = referenced_ids.insert(id)
                }
                _ => {}
            }
        }
        let length = self.len();
        files::replace_file_with(&self.path, |file| {
            let mut file = BufWriter::new(file);
            let mut remaining_bytes = length;
            let mut is_retained = true;
            for line in BufReader::new(File::open(&self.path)?).split(b'\n') {
                let line = line?;
                remaining_bytes = remaining_bytes.saturating_sub(line.len() as u64 + 1);
                is_retained = match serde_json::from_slice(&line)? {
                    Line::Event(event) => {
                        remaining_bytes < retained_bytes || !event.unattended || referenced_ids.contains(&event.id)
                    }
                    Line::Applied { .. } | Line::Abandoned { .. } => is_retained,
                    Line::Ledger { .. } | Line::Evaluated { .. } => true,
                };
                if is_retained {
                    file.write_all(&line).and_then(|()| file.write_all(b"\n"))?;
                }
            }
            file.flush()
        })
        .map_err(wrap_io_error(&self.path))
    }

    /// Truncates a line that a crash left incomplete. Returns the last event if no later line records its outcome.
    pub fn recover_unfinished_event(&self) -> Result<Option<Event>, Error> {
        let Some(tail) = self.read_tail().map_err(wrap_io_error(&self.path))? else { return Ok(None) };
        if tail.ends_with(b"\n") {
            self.read_lines()?.next().transpose()?;
            // The common case must not read the whole ledger.
            let last = tail.rsplit(|byte| *byte == b'\n').nth(1).unwrap_or_default();
            if matches!(serde_json::from_slice(last), Ok(Line::Applied { .. })) {
                return Ok(None);
            }
        } else {
            let bytes = fs::read(&self.path).map_err(wrap_io_error(&self.path))?;
            let complete_length = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
            if complete_length > 0 {
                self.read_lines()?.next().transpose()?;
            }
            File::options()
                .write(true)
                .open(&self.path)
                .and_then(|file| file.set_len(complete_length as u64))
                .map_err(wrap_io_error(&self.path))?;
        }
        Ok(if let Some(Line::Event(event)) = self.read_lines()?.last().transpose()? { Some(event) } else { None })
    }

    fn read_tail(&self) -> io::Result<Option<Vec<u8>>> {
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut tail = Vec::new();
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(256)))?;
        file.read_to_end(&mut tail).map(|_| Some(tail))
    }

    /// Returns the lines that the ledger has at the time of the call, even if the iterator is consumed later.
    pub fn read_lines(&self) -> Result<impl Iterator<Item = Result<Line, Error>>, Error> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened.map_err(wrap_io_error(&self.path))?),
        };
        let file = file.map(|file| file.take(self.len()));
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n')).zip(1..);
        Ok(lines.map(|(line, line_number): (_, u64)| {
            match serde_json::from_slice(&line.map_err(wrap_io_error(&self.path))?) {
                Ok(Line::Ledger { version }) if version > FORMAT_VERSION => Err(Error::Invalid(format!(
                    "{} has format {version}, which is newer than this program reads; upgrade it",
                    self.path.display()
                ))),
                parsed => parsed.map_err(|error| {
                    Error::Invalid(format!(
                        "{} is damaged at line {line_number} ({error}); repair or restore it",
                        self.path.display()
                    ))
                }),
            }
        }))
    }
}

/// Returns the applied events, oldest first.
pub fn collect_events(lines: impl Iterator<Item = Result<Line, Error>>) -> Result<Vec<Event>, Error> {
    let mut events: Vec<Event> = Vec::new();
    for line in lines {
        match line? {
            Line::Event(event) => events.push(event),
            Line::Abandoned { id } => _ = events.pop_if(|event| event.id == id),
            Line::Applied { id } => {
                if let Some(reverted_id) = events.last().and_then(|event| event.rollback_of.clone())
                    && let Some(event) = events.iter_mut().rfind(|event| event.id == reverted_id)
                {
                    event.rolled_back_by = Some(id);
                }
            }
            Line::Evaluated { id, result } => {
                if let Some(event) = events.iter_mut().rfind(|event| event.id == id) {
                    event.evaluation = Some(result);
                }
            }
            Line::Ledger { .. } => {}
        }
    }
    Ok(events)
}
