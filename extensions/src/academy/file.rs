//! File helpers for decks and histories: opening regular files, and errors that name the file and line.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use agentd_harness::BoxError;
use serde::de::DeserializeOwned;

use super::truncate_text;

const BOM: &[u8] = "\u{feff}".as_bytes();

/// An error in a file's content.
#[derive(Debug, PartialEq, Eq)]
pub struct ParseError {
    /// The 1-based line number.
    pub line: usize,
    /// The cause and the next step.
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{}:{}: {}", .0.display(), .1.line, .1.message)]
    Invalid(PathBuf, ParseError),
    #[error("cannot read {}: {}; fix that and try again", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("cannot save the attempt in {}: {}; fix that and try again", .0.display(), .1)]
    Write(PathBuf, io::Error),
}

impl ParseError {
    pub fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }

    /// Adds `line_count` to the line number, for an error in a fragment that starts after that many lines.
    pub fn with_line_offset(self, line_count: usize) -> Self {
        Self { line: self.line + line_count, ..self }
    }
}

/// Runs `operation` on the blocking thread pool. The operation completes even if the caller is cancelled.
pub async fn run_blocking<T: Send + 'static, E: Into<BoxError> + Send + 'static>(
    operation: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, BoxError> {
    tokio::task::spawn_blocking(operation).await?.map_err(Into::into)
}

/// Opens a path unless it is a directory, or a pipe or device, which could block for ever.
pub fn open_regular_file(path: &Path, options: &OpenOptions) -> io::Result<File> {
    match path.metadata() {
        Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => options.open(path),
    }
}

/// Decodes `bytes` as UTF-8 and strips the byte-order mark.
pub fn decode_utf8(bytes: &[u8]) -> Result<&str, ParseError> {
    let bytes = bytes.trim_prefix(BOM);
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=0x7f, 0, ..] | [0, 1..=0x7f, ..] = bytes {
        return Err(ParseError::new(1, "the text looks like UTF-16; save the file as UTF-8"));
    }
    str::from_utf8(bytes).map_err(|error| {
        ParseError::new(
            1 + count_newlines(&bytes[..error.valid_up_to()]),
            "the text is not UTF-8; save the file as UTF-8",
        )
    })
}

pub fn count_newlines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// Parses one JSON object. A missing field is reported on the object's first line.
pub fn parse_json_object<T: DeserializeOwned>(json: &str, hint: &str) -> Result<T, ParseError> {
    if !json.starts_with('{') {
        return Err(ParseError::new(1, format!("expected a JSON object, found `{}`; {hint}", format_excerpt(json))));
    }
    serde_json::from_str(json).map_err(|error| {
        let parse_error = convert_json_error(&error, hint);
        if parse_error.message.starts_with("missing field") {
            ParseError { line: 1, ..parse_error }
        } else {
            parse_error
        }
    })
}

pub fn convert_json_error(error: &serde_json::Error, hint: &str) -> ParseError {
    let message = error.to_string();
    // The position is relative to the piece that was parsed, not to the file.
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let kind = if error.is_data() { "" } else { "invalid JSON: " };
    ParseError::new(error.line().max(1), format!("{kind}{}; {hint}", truncate_text(cause, 200)))
}

/// Returns the start of the first line of `text`, for use in an error message.
pub fn format_excerpt(text: &str) -> String {
    truncate_text(text.lines().next().unwrap_or_default(), 40)
}
