//! Captures a command's output. The model gets the head and the tail, and long output is also saved to a file.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::Instant;

use crate::model::Secrets;
use crate::{Context, Event};

const HEAD_BYTES: usize = 8 << 10;
const TAIL_BYTES: usize = 16 << 10;
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 16;
/// The maximum capacity of a pipe. Any bytes beyond it were written after draining began.
const MAX_PIPE_BYTES: usize = 1 << 20;
const PROGRESS_BYTES: usize = 2 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Collects a process's output. It keeps the head and the tail in memory, and saves long output to a file.
pub struct Capture<'a> {
    directory: &'a Path,
    secrets: &'a Secrets,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total_bytes: u64,
    /// The output file, which is created when the output exceeds the head and the tail.
    file: Option<io::Result<(File, PathBuf)>>,
    /// The time of the next progress event. `None` if there is no new output.
    next_progress_at: Option<Instant>,
}

impl<'a> Capture<'a> {
    /// Creates a capture that saves long output in `directory`, and deletes the oldest files there.
    pub fn new(directory: &'a Path, secrets: &'a Secrets) -> Self {
        Self {
            directory,
            secrets,
            head: Vec::new(),
            tail: VecDeque::new(),
            total_bytes: 0,
            file: None,
            next_progress_at: None,
        }
    }

    /// Reads the bytes that `pipe` currently holds, even if the runtime has not reported it as readable yet.
    pub fn drain_pipe(&mut self, pipe: &tokio::net::unix::pipe::Receiver) {
        let mut drained_bytes = 0;
        let mut buffer = [0; 16 << 10];
        while drained_bytes < MAX_PIPE_BYTES
            && let Ok(count @ 1..) = rustix::io::read(pipe, &mut buffer[..])
        {
            self.push(&buffer[..count]);
            drained_bytes += count;
        }
    }

    /// Appends `bytes` to the output.
    pub fn push(&mut self, bytes: &[u8]) {
        // Secrets are redacted before truncating or saving. The turn redacts a secret that is split across two reads.
        let bytes = &*self.secrets.redact_bytes(bytes);
        if self.file.is_none() && self.total_bytes as usize + bytes.len() > HEAD_BYTES + TAIL_BYTES {
            self.file = Some(self.create_output_file());
        }
        let writable_bytes = MAX_FILE_BYTES.saturating_sub(self.total_bytes).min(bytes.len() as u64) as usize;
        if let Some(Ok((file, _))) = &mut self.file
            && let Err(error) = file.write_all(&bytes[..writable_bytes])
        {
            self.file = Some(Err(error));
        }
        self.total_bytes += bytes.len() as u64;
        let (head_bytes, tail_bytes) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend(head_bytes);
        self.tail.extend(tail_bytes);
        self.tail.retain_back(TAIL_BYTES);
        self.next_progress_at.get_or_insert_with(|| Instant::now() + PROGRESS_INTERVAL);
    }

    /// Emits the end of the output to the subscribers of the session of `cx`, `PROGRESS_INTERVAL` after new output
    /// arrives. Never completes if `cx` is `None` or there is no new output. This method is cancellation safe.
    pub async fn emit_progress(&mut self, cx: Option<&Context>) {
        let Some((cx, deadline)) = cx.zip(self.next_progress_at) else { return std::future::pending().await };
        tokio::time::sleep_until(deadline).await;
        self.next_progress_at = None;
        let skipped_bytes = (self.head.len() + self.tail.len()).saturating_sub(PROGRESS_BYTES);
        let latest_output = Vec::from_iter(self.head.iter().chain(&self.tail).skip(skipped_bytes).copied());
        cx.turn
            .shared
            .journal
            .lock()
            .emit(Event::Output(self.secrets.redact(&String::from_utf8_lossy(&latest_output)).into()));
    }

    /// Returns the text for the model.
    pub fn into_text(mut self) -> String {
        let omitted_bytes = self.total_bytes - (self.head.len() + self.tail.len()) as u64;
        let file_note = match &self.file {
            None => String::new(),
            Some(Ok((_, path))) if self.total_bytes > MAX_FILE_BYTES => {
                format!("The first 16 MiB are in {}", path.display())
            }
            Some(Ok((_, path))) => format!("The whole output is in {}", path.display()),
            Some(Err(error)) => format!("They could not be saved: {error}"),
        };
        if omitted_bytes > 0 {
            self.head.extend(format!("\n[{omitted_bytes} bytes left out. {file_note}]\n").bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into()
    }

    fn create_output_file(&mut self) -> io::Result<(File, PathBuf)> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.directory)?;
        let mut existing_files: Vec<_> = fs::read_dir(self.directory)?.flatten().map(|file| file.path()).collect();
        existing_files.sort();
        for path in existing_files.iter().rev().skip(MAX_FILES - 1) {
            if let Err(error) = fs::remove_file(path) {
                tracing::debug!(path = %path.display(), %error, "cannot delete an old output file");
            }
        }
        let path = self.directory.join(format!("{}.log", jiff::Timestamp::now().as_microsecond()));
        let mut file = File::create_new(&path)?;
        file.write_all(&self.head)?;
        file.write_all(self.tail.make_contiguous())?;
        Ok((file, path))
    }
}
