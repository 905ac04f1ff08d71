//! `attempts.jsonl`: the line format, the due date rule, and the idempotent append.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use agentd_harness::time;
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::file::{self, FileError, ParseError};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The due date of each concept, taken from its last line in the history.
pub type DueDates = HashMap<String, Timestamp>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Correctness {
    Correct,
    Partial,
    Incorrect,
}

/// One line of the history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub concept: String,
    pub correctness: Correctness,
    pub assisted: bool,
    pub evidence: String,
    #[serde(serialize_with = "time::serialize", deserialize_with = "deserialize_date")]
    pub reviewed_at: Timestamp,
    #[serde(serialize_with = "time::serialize", deserialize_with = "deserialize_date")]
    pub due_at: Timestamp,
    /// True if another session recorded this review first, and this is that session's attempt.
    #[serde(skip)]
    pub is_from_other_session: bool,
}

impl Correctness {
    pub const ALL: [Self; 3] = [Self::Correct, Self::Partial, Self::Incorrect];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Correct => "correct",
            Self::Partial => "partial",
            Self::Incorrect => "incorrect",
        }
    }
}

impl Attempt {
    /// Applies the review rule: three days for unassisted recall, else one. A day is 24 hours in every zone.
    pub fn new(concept: String, correctness: Correctness, assisted: bool, evidence: String, now: Timestamp) -> Self {
        let days = if correctness == Correctness::Correct && !assisted { 3 } else { 1 };
        let due_at = now.checked_add(SignedDuration::from_hours(24 * days)).unwrap_or(Timestamp::MAX);
        Self { concept, correctness, assisted, evidence, reviewed_at: now, due_at, is_from_other_session: false }
    }

    pub fn is_self_graded(&self) -> bool {
        self.evidence.starts_with("self-graded")
    }

    /// Parses a line, which may be blank.
    fn parse(line: &[u8]) -> Result<Option<Self>, ParseError> {
        let json = Some(file::decode_utf8(line)?.trim()).filter(|json| !json.is_empty());
        let hint = if json.is_some_and(|json| json.contains('\r')) {
            "the lines end in CR alone, so save the file with LF or CRLF"
        } else {
            "correct or delete that line (each line is one attempt)"
        };
        json.map(|json| file::parse_json_object(json, hint)).transpose()
    }
}

/// Reads and checks a whole history. A missing file is an empty one.
pub fn read_due_dates(path: &Path) -> Result<DueDates, FileError> {
    let mut due_dates = DueDates::new();
    visit_attempts(path, |attempt| _ = due_dates.insert(attempt.concept, attempt.due_at)).map(|()| due_dates)
}

/// Validates the history at `path` and calls `on_attempt` for each attempt, in file order.
pub fn visit_attempts(path: &Path, on_attempt: impl FnMut(Attempt)) -> Result<(), FileError> {
    let to_read_error = |error| FileError::Read(path.into(), error);
    let file = match file::open_regular_file(path, File::options().read(true)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        open_result => open_result.map_err(to_read_error)?,
    };
    wait_for_lock(|| file.try_lock_shared()).map_err(to_read_error)?;
    parse(path, BufReader::new(file), on_attempt)
}

/// Returns the history's length in bytes, which is a lower bound for the offset of the next append. A missing or
/// unreadable file counts as 0; the append reports any error.
pub fn get_file_length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

/// Appends `attempt` and syncs the file, unless the line already exists after `start_offset`, so a retry after a crash
/// is safe. If another attempt has since moved the card's due date, appends nothing and returns that attempt.
pub fn append_once(path: &Path, attempt: &Attempt, start_offset: u64) -> Result<Option<Attempt>, FileError> {
    append_attempt(path, attempt, start_offset).map_err(|error| FileError::Write(path.into(), error))
}

fn parse(path: &Path, lines: impl BufRead, mut on_attempt: impl FnMut(Attempt)) -> Result<(), FileError> {
    for (index, line) in lines.split(b'\n').enumerate() {
        let line = line.map_err(|error| FileError::Read(path.into(), error))?;
        let attempt = Attempt::parse(&line)
            .map_err(|parse_error| FileError::Invalid(path.into(), parse_error.with_line_offset(index)))?;
        if let Some(attempt) = attempt {
            on_attempt(attempt);
        }
    }
    Ok(())
}

fn append_attempt(path: &Path, attempt: &Attempt, start_offset: u64) -> io::Result<Option<Attempt>> {
    let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let new_directory_count = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(dir)?;
    let mut file = file::open_regular_file(path, File::options().read(true).append(true).create(true))?;
    wait_for_lock(|| file.try_lock())?;

    let mut contents = Vec::new();
    let length = file.read_to_end(&mut contents)? as u64;
    let id = serde_json::to_vec(&attempt.concept)?;
    let candidate_lines =
        contents.rsplit(|&byte| byte == b'\n').filter(|line| memchr::memmem::find(line, &id).is_some());
    // Invalid lines are skipped, because a crash can leave a partial line that this append completes.
    let last =
        candidate_lines.filter_map(|line| Attempt::parse(line).ok()?).find(|other| other.concept == attempt.concept);
    if let Some(other) = last.filter(|other| other != attempt && other.due_at > attempt.reviewed_at) {
        return Ok(Some(Attempt { is_from_other_session: true, ..other }));
    }
    // The preceding byte shows whether the last line is terminated. A truncated file is searched from its start.
    let tail = &contents[if start_offset <= length { start_offset.saturating_sub(1) as usize } else { 0 }..];
    let write_result =
        file.write_all(&compute_missing_bytes(tail, &serde_json::to_vec(attempt)?)).and_then(|()| file.sync_data());
    let sync_result = write_result.and_then(|()| match start_offset {
        0 => dir.ancestors().take(new_directory_count + 1).try_for_each(|dir| File::open(dir)?.sync_all()),
        _ => Ok(()),
    });
    // A failed rollback of the partial line is ignored, so that the write error is the one reported.
    if let Err(error) = sync_result {
        let _ = file.set_len(length);
        return Err(error);
    }
    Ok(None)
}

/// Returns the bytes to append so that `tail` contains `line` exactly once, as a complete line.
fn compute_missing_bytes(tail: &[u8], line: &[u8]) -> Vec<u8> {
    let mut lines = tail.split(|&byte| byte == b'\n');
    let unterminated_line = lines.next_back().unwrap_or_default();
    if lines.any(|other| other == line) {
        return Vec::new();
    }
    match line.strip_prefix(unterminated_line) {
        Some(rest) => [rest, b"\n"].concat(),
        None => [b"\n", line, b"\n"].concat(),
    }
}

/// Polls `try_lock` for up to `LOCK_TIMEOUT`. A blocking lock call has no timeout and could prevent process exit.
fn wait_for_lock(try_lock: impl Fn() -> Result<(), TryLockError>) -> io::Result<()> {
    let started_at = Instant::now();
    loop {
        match try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if started_at.elapsed() > LOCK_TIMEOUT => {
                return Err(io::Error::other("another program keeps it locked"));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn deserialize_date<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    value.as_str().and_then(|text| text.parse().ok()).ok_or_else(|| {
        let found = file::format_excerpt(&value.to_string());
        de::Error::custom(format!("invalid date {found}: expected a time and offset like 2027-01-02T09:00:00.000Z"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_attempt(correctness: Correctness, assisted: bool) -> Attempt {
        Attempt::new("a".into(), correctness, assisted, "said so".into(), "2027-01-02T09:00:00Z".parse().unwrap())
    }

    fn build_line() -> String {
        serde_json::to_string(&build_attempt(Correctness::Correct, false)).unwrap()
    }

    fn parse_due_dates(text: &str) -> Result<DueDates, String> {
        let mut due_dates = DueDates::new();
        parse(Path::new("h"), text.as_bytes(), |attempt| _ = due_dates.insert(attempt.concept, attempt.due_at))
            .map_err(|error| error.to_string())?;
        Ok(due_dates)
    }

    #[test]
    fn only_unassisted_recall_has_a_three_day_interval() {
        for (correctness, assisted) in Correctness::ALL.into_iter().flat_map(|c| [(c, false), (c, true)]) {
            let day = if (correctness, assisted) == (Correctness::Correct, false) { 5 } else { 3 };
            assert_eq!(build_attempt(correctness, assisted).due_at.to_string(), format!("2027-01-0{day}T09:00:00Z"));
        }
    }

    #[test]
    fn the_last_line_determines_the_due_date_regardless_of_timestamps() {
        let older = build_line().replace("2027", "2020").replace(".000Z", "+01:00").replace('{', r#"{"note":1,"#);
        let due_dates = parse_due_dates(&format!("\u{feff}{}\r\n\r\n  \n{older}", build_line())).unwrap();
        assert_eq!(due_dates["a"].to_string(), "2020-01-05T08:00:00Z");
    }

    #[test]
    fn a_parse_error_names_its_line_and_cause() {
        for (invalid_line, cause) in [
            (build_line().replace("01-05", "02-30"), "invalid date \"2027-02-30"),
            (build_line().replace(".000Z", ""), "invalid date"),
            (build_line().replace(r#""assisted":false,"#, ""), "missing field `assisted`"),
            (build_line().replace(r#":"correct""#, r#":"good""#), "unknown variant `good`"),
            (build_line()[..30].into(), "invalid JSON"),
            (format!("{0}\r{0}", build_line()), "CR alone"),
            ("My attempts".into(), "found `My attempts`"),
        ] {
            let error = parse_due_dates(&format!("{}\n\n{invalid_line}\n", build_line())).unwrap_err();
            assert!(error.starts_with("h:3: "), "{error}");
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn an_append_truncated_at_any_byte_is_completed_without_duplication() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("attempts.jsonl");
        for (before, separator) in [("", ""), ("{\"old\":1}\n", ""), ("{\"old\":1}", "\n")] {
            let contents = format!("{before}{separator}{}\n", build_line());
            for truncation_offset in before.len()..=contents.len() {
                fs::write(&path, &contents[..truncation_offset]).unwrap();
                append_once(&path, &build_attempt(Correctness::Correct, false), before.len() as u64).unwrap();
                assert_eq!(fs::read_to_string(&path).unwrap(), contents, "cut at {truncation_offset}");
            }
        }
    }

    #[test]
    fn mutated_lines_are_rejected_or_round_trip() {
        for text in agentd_testkit::generate_mutations(&[&build_line()], 2000) {
            if let Ok(Some(attempt)) = Attempt::parse(text.as_bytes()) {
                assert_eq!(
                    parse_due_dates(&serde_json::to_string(&attempt).unwrap()),
                    parse_due_dates(&text.replace('\n', " "))
                );
            }
        }
    }
}
