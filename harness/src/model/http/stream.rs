//! Reads a response's event stream into a [`Reply`], within limits on its size and on its time without content.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use sse_stream::SseByteStream;
use tokio::time::{Instant, timeout, timeout_at};

use super::client::format_root_cause;
use crate::model::ModelError;
use crate::model::protocol::{Decoder, Reply};

const MAX_STREAM_BYTES: usize = 256 << 20;
const MAX_EVENT_BYTES: usize = 16 << 20;
/// A stream may send only keep-alives for this multiple of the stall timeout.
const CONTENT_TIMEOUT_FACTOR: u32 = 3;
/// After the last event, the end of the body is awaited this long so that the connection can be reused.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn read_events(
    response: reqwest::Response,
    stall_timeout: Duration,
    decoder: &mut dyn Decoder,
    reply: &mut Reply<'_>,
) -> Result<(), ModelError> {
    let unparsed_bytes = Arc::new(AtomicUsize::new(0));
    let mut events = Box::pin(SseByteStream::new(read_chunks(response, stall_timeout, unparsed_bytes.clone())));
    let content_timeout = stall_timeout.min(Duration::from_hours(24)) * CONTENT_TIMEOUT_FACTOR;
    let mut content_deadline = Instant::now() + content_timeout;
    loop {
        let event = timeout_at(content_deadline, events.next()).await;
        let data = match event {
            Ok(Some(Ok(event))) => event.data.unwrap_or_default(),
            Ok(None) => return Ok(()),
            // Only the usage can follow the end of the reply, so a later failure loses no content.
            _ if reply.is_complete() => return Ok(()),
            Err(_) => return Err(build_stall_error("no content", content_timeout)),
            Ok(Some(Err(error))) => {
                let chunk_error = error.source().and_then(|source| source.downcast_ref::<ModelError>()).cloned();
                return Err(chunk_error.unwrap_or(ModelError::transient(format!("the stream is malformed: {error}"))));
            }
        };
        unparsed_bytes.store(0, Ordering::Relaxed);
        let size_before = reply.size();
        if !data.trim().is_empty() && decoder.decode_event(data.trim(), reply)?.is_break() {
            tokio::spawn(timeout(DRAIN_TIMEOUT, events.count()));
            return Ok(());
        }
        if reply.exceeds_limit() {
            reply.abort();
            return Ok(());
        }
        if reply.size() > size_before {
            content_deadline = Instant::now() + content_timeout;
        } else if Instant::now() > content_deadline && !reply.is_complete() {
            // `timeout_at` does not fire while events are ready.
            return Err(build_stall_error("no content", content_timeout));
        }
    }
}

/// Yields the body's chunks, and adds their sizes to `unparsed_bytes`, which the consumer resets at each event.
fn read_chunks(
    response: reqwest::Response,
    stall_timeout: Duration,
    unparsed_bytes: Arc<AtomicUsize>,
) -> impl Stream<Item = Result<bytes::Bytes, ModelError>> {
    stream::try_unfold((response, unparsed_bytes, 0), move |(mut response, unparsed_bytes, total_bytes)| async move {
        let chunk = await_with_stall_timeout(stall_timeout, response.chunk()).await?;
        let chunk = chunk
            .map_err(|error| ModelError::transient(format!("the stream was cut: {}", format_root_cause(&error))))?;
        let Some(chunk) = chunk else { return Ok(None) };
        let total_bytes = total_bytes + chunk.len();
        if unparsed_bytes.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_EVENT_BYTES || total_bytes > MAX_STREAM_BYTES
        {
            return Err(ModelError::Refused(format!(
                "the stream exceeded {} MiB in one event or {} MiB in total; check the server",
                MAX_EVENT_BYTES >> 20,
                MAX_STREAM_BYTES >> 20
            )));
        }
        Ok(Some((chunk, (response, unparsed_bytes, total_bytes))))
    })
}

pub(super) async fn await_with_stall_timeout<T>(
    stall_timeout: Duration,
    future: impl Future<Output = T>,
) -> Result<T, ModelError> {
    timeout(stall_timeout, future).await.map_err(|_| build_stall_error("nothing", stall_timeout))
}

fn build_stall_error(missing: &str, elapsed: Duration) -> ModelError {
    ModelError::transient(format!(
        "the stream stalled: {missing} came for {elapsed:?}; for a slow model, raise the provider's `timeoutSeconds`"
    ))
}
