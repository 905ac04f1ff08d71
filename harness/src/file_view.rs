//! Tracks which version of each file the model has seen, and which bytes of that version. This module does no I/O.
//!
//! A file tool reports a [`FileView`] in its result's details. The record therefore exists exactly if the result is in
//! the transcript, and an interrupted or auxiliary call leaves none.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

const DETAILS_FIELD: &str = "fileView";
/// Every snapshot stores the records. Evicting one is safe, because the model only has to read that file again.
const MAX_RECORD_COUNT: usize = 256;

/// What the model has seen of one version of a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FileView {
    /// The absolute path, without symbolic links.
    path: String,
    /// The XXH3 hash of the whole file, as text because JavaScript clients round large numbers.
    digest: String,
    /// The byte ranges that the model has not seen, including masked secrets. They are sorted and disjoint.
    pub unseen_ranges: Vec<Range<usize>>,
    /// Whether this version resulted from the model's own `write` or `edit`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_written: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FileRecord {
    pub view: FileView,
    /// The number of the model response whose call last updated this record.
    pub updated_in_response: u64,
    /// The number of the model response whose call last read unseen bytes. Only later responses can depend on them.
    pub read_in_response: u64,
}

/// The records of a conversation, least recently used first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileRecords(Vec<FileRecord>);

impl FileView {
    pub fn from_read(path: &Path, hash: u64, unseen_ranges: Vec<Range<usize>>) -> Self {
        Self { path: path.to_string_lossy().into(), digest: format_digest(hash), unseen_ranges, is_written: false }
    }

    pub fn from_write(path: &Path, content: &[u8], unseen_ranges: Vec<Range<usize>>) -> Self {
        Self { is_written: true, ..Self::from_read(path, xxhash_rust::xxh3::xxh3_64(content), unseen_ranges) }
    }

    pub fn matches_content(&self, content: &[u8]) -> bool {
        self.digest == format_digest(xxhash_rust::xxh3::xxh3_64(content))
    }

    /// `details` must be an object or null.
    pub fn add_to_details(&self, details: &mut Value) {
        details[DETAILS_FIELD] = serde_json::json!(self);
    }

    pub fn from_details(details: &Value) -> Option<Self> {
        // A third-party tool may use the same field name for other data, which is not an error.
        Self::deserialize(details.get(DETAILS_FIELD)?).ok()
    }

    pub fn remove_from_details(details: &mut Value) {
        if let Some(fields) = details.as_object_mut() {
            fields.shift_remove(DETAILS_FIELD);
        }
    }
}

impl FileRecords {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find_record(&self, path: &Path) -> Option<&FileRecord> {
        let path = path.to_string_lossy();
        self.0.iter().find(|record| record.view.path == path)
    }

    /// Adds the `view` that a call in response `response_number` reported. Pages of the same version accumulate.
    pub fn add_view(&mut self, mut view: FileView, response_number: u64) {
        let previous = self.0.extract_if(.., |record| record.view.path == view.path).next();
        let mut has_read_new_bytes = !view.is_written;
        if let Some(previous) = &previous
            && previous.view.digest == view.digest
            && !view.is_written
        {
            let newly_seen_ranges = subtract_ranges(&previous.view.unseen_ranges, &view.unseen_ranges);
            has_read_new_bytes = !newly_seen_ranges.is_empty();
            view.unseen_ranges = subtract_ranges(&previous.view.unseen_ranges, &newly_seen_ranges);
        }
        let read_in_response =
            if has_read_new_bytes { response_number } else { previous.map_or(0, |record| record.read_in_response) };
        if self.0.len() >= MAX_RECORD_COUNT {
            self.0.remove(0);
        }
        self.0.push(FileRecord { view, updated_in_response: response_number, read_in_response });
    }

    /// Removes the records that depend on a response after `response_number`.
    pub fn remove_records_after(&mut self, response_number: u64) {
        self.0.retain(|record| record.updated_in_response <= response_number);
    }
}

fn format_digest(hash: u64) -> String {
    format!("{hash:016x}")
}

/// Returns the non-empty parts of `ranges` that are outside `removed_ranges`. Both lists are sorted and disjoint.
pub(crate) fn subtract_ranges(ranges: &[Range<usize>], removed_ranges: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut remainder = Vec::new();
    for range in ranges {
        let mut start = range.start;
        let first_index = removed_ranges.partition_point(|removed| removed.end <= range.start);
        for removed in removed_ranges[first_index..].iter().take_while(|removed| removed.start < range.end) {
            remainder.push(start..removed.start);
            start = removed.end;
        }
        remainder.push(start..range.end);
    }
    remainder.retain(|range| !range.is_empty());
    remainder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtracting_ranges_equals_set_difference() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut generate_ranges = || {
            let mut offsets: Vec<_> = (0..8).map(|_| random.usize(..30)).collect();
            offsets.sort_unstable();
            Vec::from_iter(offsets.chunks(2).map(|pair| pair[0]..pair[1]))
        };
        for _ in 0..1000 {
            let ranges = generate_ranges();
            let removed_ranges = generate_ranges();
            let is_kept = |offset: &usize| !removed_ranges.iter().any(|range| range.contains(offset));
            let expected = Vec::from_iter(ranges.iter().cloned().flatten().filter(is_kept));
            assert_eq!(Vec::from_iter(subtract_ranges(&ranges, &removed_ranges).into_iter().flatten()), expected);
        }
    }

    #[test]
    fn the_least_recently_used_record_is_evicted() {
        let mut records = FileRecords::default();
        for index in (0..MAX_RECORD_COUNT).chain([0, MAX_RECORD_COUNT]) {
            records.add_view(FileView::from_read(Path::new(&index.to_string()), 0, Vec::new()), 1);
        }
        assert_eq!(records.0.len(), MAX_RECORD_COUNT);
        assert!(records.find_record(Path::new("0")).is_some());
        assert!(records.find_record(Path::new("1")).is_none());
    }
}
