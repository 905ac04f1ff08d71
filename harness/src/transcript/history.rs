//! Reads a transcript from either end, without holding it in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::{TranscriptError, TranscriptStorage, VERSION};
use crate::conversation::Conversation;
use crate::{Entry, PromptId};

const BLOCK_BYTES: usize = 64 * 1024;

/// A snapshot of a transcript. It excludes lines that are appended later.
#[derive(Clone)]
pub struct History {
    storage: TranscriptStorage,
    len: u64,
}

impl History {
    /// Opens a transcript for reading only. An incomplete last line is excluded.
    pub fn open(path: &Path) -> Result<Self, TranscriptError> {
        let to_transcript_error = |source| TranscriptError::Io { path: path.into(), source };
        let file = File::open(path).map_err(to_transcript_error)?;
        let len = file.metadata().map_err(to_transcript_error)?.len();
        Self::new(TranscriptStorage::from_file(path, file, false), len).without_torn_line()
    }

    /// Returns every entry, oldest first.
    pub fn iter_oldest_first(&self) -> impl Iterator<Item = Result<Entry, TranscriptError>> + Send + use<> {
        self.iter_filtered(0, |_| true)
    }

    /// Returns the entries whose raw line satisfies `predicate`, oldest first. Other lines are not parsed.
    pub fn iter_matching<F>(&self, predicate: F) -> impl Iterator<Item = Result<Entry, TranscriptError>> + Send + use<F>
    where
        F: FnMut(&[u8]) -> bool + Send,
    {
        self.iter_filtered(0, predicate)
    }

    /// Returns the last `count` entries, oldest first.
    pub fn iter_last(
        &self,
        count: usize,
    ) -> Result<impl Iterator<Item = Result<Entry, TranscriptError>> + Send + use<>, TranscriptError> {
        let start = self.iter_lines_backward().take(count).last().transpose()?.map_or(self.len, |(offset, _)| offset);
        Ok(self.iter_filtered(start, |_| true))
    }

    /// Returns every entry, newest first.
    pub fn iter_newest_first(&self) -> impl Iterator<Item = Result<Entry, TranscriptError>> + '_ {
        self.iter_lines_backward().map(|line| line.and_then(|(offset, line)| self.parse_entry(offset, &line)))
    }

    /// Returns the sequence number of the last entry, or 0 if there is none.
    pub fn read_last_seq(&self) -> Result<u64, TranscriptError> {
        Ok(self.iter_newest_first().next().transpose()?.map_or(0, |entry| entry.seq))
    }

    /// Returns the entries after `seq`, oldest first.
    pub fn iter_after(
        &self,
        seq: u64,
    ) -> Result<impl Iterator<Item = Result<Entry, TranscriptError>> + Send + use<>, TranscriptError> {
        Ok(self.iter_filtered(self.find_offset_after(seq)?, |_| true))
    }

    /// Returns a snapshot without the entries after `seq`.
    pub fn slice_through(&self, seq: u64) -> Result<Self, TranscriptError> {
        Ok(Self::new(self.storage.clone(), self.find_offset_after(seq)?))
    }

    /// Checks the syntax and the order of every line. Loading checks only the lines from the last checkpoint on.
    pub fn check_integrity(&self) -> Result<(), TranscriptError> {
        let mut offset = 0;
        let mut expected_seq = 1;
        for line in BufReader::with_capacity(BLOCK_BYTES, self.create_reader(0)).split(b'\n') {
            let line = line.map_err(|error| self.storage.wrap_error(error))?;
            let seq = self.parse_seq(offset, &line)?;
            if seq != expected_seq && self.parse_entry(offset, &line)?.first_seq() != expected_seq {
                return Err(self.build_damage_error(offset, format!("entry {seq} is out of order")));
            }
            offset += line.len() as u64 + 1;
            expected_seq = seq.saturating_add(1);
        }
        Ok(())
    }

    /// Returns the byte offset of the first entry after `seq`, by binary search.
    pub(super) fn find_offset_after(&self, seq: u64) -> Result<u64, TranscriptError> {
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let start = self.slice_before_offset(low.midpoint(high))?.len;
            let mut line = Vec::new();
            BufReader::new(self.create_reader(start))
                .read_until(b'\n', &mut line)
                .map_err(|error| self.storage.wrap_error(error))?;
            if self.parse_seq(start, &line)? <= seq { low = start + line.len() as u64 } else { high = start }
        }
        Ok(low)
    }

    /// Returns a snapshot of the lines before the line that contains the byte at `offset`.
    pub(super) fn slice_before_offset(&self, offset: u64) -> Result<Self, TranscriptError> {
        let line =
            Self::new(self.storage.clone(), self.len.min(offset + 1)).iter_lines_backward().next().transpose()?;
        Ok(Self::new(self.storage.clone(), line.map_or(0, |(start, _)| start)))
    }

    pub(super) fn new(storage: TranscriptStorage, len: u64) -> Self {
        Self { storage, len }
    }

    pub(crate) fn storage(&self) -> &TranscriptStorage {
        &self.storage
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn extend_len(&mut self, byte_count: u64) {
        self.len += byte_count;
    }

    /// Returns the intact part of the transcript, and its entries from the last checkpoint on.
    pub(crate) fn load_since_checkpoint(self) -> Result<(Self, Vec<Entry>), TranscriptError> {
        let intact = self.without_torn_line()?;
        let mut entries: Vec<Entry> = Vec::new();
        for line in intact.iter_lines_backward() {
            let (offset, line) = line?;
            let entry = intact.parse_entry(offset, &line)?;
            if let Some(next) = entries.last().filter(|next| next.seq.checked_sub(1) != Some(entry.seq)) {
                return Err(
                    intact.build_damage_error(offset, format!("entry {} is followed by entry {}", entry.seq, next.seq))
                );
            }
            let is_checkpoint = entry.is_checkpoint();
            entries.push(entry);
            if is_checkpoint {
                break;
            }
        }
        entries.reverse();
        Ok((intact, entries))
    }

    /// Returns the sequence number of the entry that started the prompt `prompt_id`, or 0 if there is none.
    pub(crate) fn find_start_seq(&self, prompt_id: PromptId) -> Result<u64, TranscriptError> {
        for entry in self.iter_after(prompt_id.saturating_sub(1))? {
            let entry = entry?;
            if entry.get_started_prompt().is_some_and(|(id, _)| id == prompt_id) {
                return Ok(entry.seq);
            }
        }
        Ok(0)
    }

    /// Returns the state that the entries before `seq` produced.
    pub(crate) fn rebuild_conversation_before(&self, seq: u64) -> Result<Conversation, TranscriptError> {
        let (_, entries) = self.slice_through(seq.saturating_sub(1))?.load_since_checkpoint()?;
        Ok(Conversation::from_entries(&entries))
    }

    /// Excludes a last line that is unterminated or is not JSON, which a crash during a write can leave.
    fn without_torn_line(self) -> Result<Self, TranscriptError> {
        self.check_version()?;
        let last_line = self.iter_lines_backward().next().transpose()?;
        let torn_line = last_line.filter(|(_, line)| {
            !line.ends_with(b"\n") || serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err()
        });
        Ok(Self::new(self.storage.clone(), torn_line.map_or(self.len, |(offset, _)| offset)))
    }

    fn check_version(&self) -> Result<(), TranscriptError> {
        let mut first_line = Vec::new();
        BufReader::new(self.create_reader(0).take(4096))
            .read_until(b'\n', &mut first_line)
            .map_err(|error| self.storage.wrap_error(error))?;
        // An invalid header has no version, which the `None` arm handles.
        let header: serde_json::Value = serde_json::from_slice(&first_line).unwrap_or_default();
        match header["version"].as_u64() {
            Some(version) if version > VERSION.into() => {
                Err(TranscriptError::Newer { path: self.storage.path().into(), version })
            }
            None if (first_line.len() as u64) < self.len => {
                Err(self.build_damage_error(0, "it is not a transcript's header".into()))
            }
            _ => Ok(()),
        }
    }

    fn iter_filtered<F>(
        &self,
        start: u64,
        mut predicate: F,
    ) -> impl Iterator<Item = Result<Entry, TranscriptError>> + use<F>
    where
        F: FnMut(&[u8]) -> bool,
    {
        let history = self.clone();
        let mut buffered = BufReader::with_capacity(BLOCK_BYTES, self.create_reader(start));
        let mut offset = start;
        let mut line = Vec::new();
        std::iter::from_fn(move || {
            loop {
                offset += line.len() as u64;
                line.clear();
                match buffered.read_until(b'\n', &mut line) {
                    Ok(0) => return None,
                    Ok(_) if predicate(&line) => return Some(history.parse_entry(offset, &line)),
                    Ok(_) => {}
                    Err(error) => return Some(Err(history.storage.wrap_error(error))),
                }
            }
        })
    }

    /// Returns each line with its byte offset, last line first.
    fn iter_lines_backward(&self) -> impl Iterator<Item = Result<(u64, Vec<u8>), TranscriptError>> + '_ {
        let mut start = self.len;
        let mut buffer = Vec::new();
        std::iter::from_fn(move || {
            loop {
                if let Some(newline) = memchr::memrchr(b'\n', &buffer[..buffer.len().saturating_sub(1)]) {
                    return Some(Ok((start + newline as u64 + 1, buffer.split_off(newline + 1))));
                }
                if start == 0 {
                    return if buffer.is_empty() { None } else { Some(Ok((0, std::mem::take(&mut buffer)))) };
                }
                // Doubling the block size keeps the cost linear in the length of a very long line.
                let mut block = vec![0; start.min(BLOCK_BYTES.max(buffer.len()) as u64) as usize];
                start -= block.len() as u64;
                if let Err(error) = self.storage.read_at(&mut block, start) {
                    start = 0;
                    buffer = Vec::new();
                    return Some(Err(self.storage.wrap_error(error)));
                }
                block.append(&mut buffer);
                buffer = block;
            }
        })
    }

    /// Parses only the sequence number, which is faster than [`Self::parse_entry`].
    fn parse_seq(&self, offset: u64, line: &[u8]) -> Result<u64, TranscriptError> {
        #[derive(serde::Deserialize)]
        struct SeqField {
            seq: u64,
        }
        serde_json::from_slice(line).map(|SeqField { seq }| seq).or_else(|_| Ok(self.parse_entry(offset, line)?.seq))
    }

    fn parse_entry(&self, offset: u64, line: &[u8]) -> Result<Entry, TranscriptError> {
        serde_json::from_slice(line)
            .map_err(|error| self.build_damage_error(offset, error.to_string().replace(" line 1 ", " ")))
    }

    fn build_damage_error(&self, offset: u64, cause: String) -> TranscriptError {
        let preceding_line_count =
            BufReader::new(self.create_reader(0).take(offset)).split(b'\n').map_while(Result::ok).count();
        TranscriptError::Damaged { path: self.storage.path().into(), line: preceding_line_count as u64 + 1, cause }
    }

    pub(super) fn create_reader(&self, offset: u64) -> impl Read + Send + use<> {
        HistoryReader { history: self.clone(), offset }
    }
}

struct HistoryReader {
    history: History,
    offset: u64,
}

impl Read for HistoryReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.history.len - self.offset).min(buffer.len() as u64);
        let offset = self.offset;
        self.offset += count;
        self.history.storage.read_at(&mut buffer[..count as usize], offset)?;
        Ok(count as usize)
    }
}
