//! Retains the tail of a helper process's stderr, for use in its failure message.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

const MAX_TAIL_BYTES: usize = 2000;
/// How long to wait for more output, because a failed process may still be writing its error.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct StderrTail(watch::Receiver<Arc<[u8]>>);

impl StderrTail {
    pub fn from_pipe(mut pipe: pipe::Receiver) -> Self {
        let (sender, receiver) = watch::channel(Arc::from([]));
        tokio::spawn(async move {
            let mut tail = Vec::new();
            while let Ok(1..) = pipe.read_buf(&mut tail).await {
                tail.drain(..tail.len().saturating_sub(MAX_TAIL_BYTES));
                sender.send_replace(tail[..].into());
                tail.reserve(MAX_TAIL_BYTES);
            }
        });
        Self(receiver)
    }

    /// Returns the stderr tail as a suffix for an error message, or an empty string if the process wrote nothing.
    pub async fn format_error_suffix(&self) -> String {
        // The wait ends when stderr closes or the timeout expires, and neither is an error.
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.0.clone().wait_for(|_| false)).await;
        match String::from_utf8_lossy(&self.0.borrow()).trim() {
            "" => String::new(),
            text => format!(". Its stderr ends:\n{text}"),
        }
    }
}
