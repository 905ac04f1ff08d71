//! Sends a request, retries its transient failures, and accounts for every attempt that was billed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tracing::Instrument;

use super::Turn;
use crate::extension::ReplyDisplay;
use crate::model::{Model, ModelError, Progress, Request, Response};
use crate::{BoxError, Event, Usage, get_error_kind};

const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// With the default of five retries, the delays add up to the one-minute window of most rate limits.
const INITIAL_RATE_LIMIT_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// If the server requests a longer delay, the request fails.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(15);
/// An unreachable server is more often a wrong address than an outage.
const MAX_RETRIES_IF_UNREACHABLE: u32 = 2;

/// The only retry layer. The outer error is an extension's refusal. With a `display`, the reply is streamed to the
/// session's subscribers. The caller records the usage of the returned response.
pub(crate) async fn send_with_retries(
    turn: &Arc<Turn>,
    model: &dyn Model,
    request: &Request,
    display: Option<&ReplyDisplay>,
) -> Result<Result<Response, ModelError>, BoxError> {
    let mut retry_count = 0;
    loop {
        for extension in &turn.shared.extensions {
            if let Err(error) = extension.before_request(&turn.create_context(extension.name())).await {
                tracing::info!(extension = extension.name(), kind = get_error_kind(&error), "model request refused");
                turn.record_refusal(&error);
                return Err(error);
            }
        }
        let span = tracing::info_span!("model_request", model = %model.info().id, retry_count);
        let error = match send_once(turn, model, request, display).instrument(span.clone()).await {
            Ok(response) => {
                let Usage { input, output, .. } = response.usage;
                tracing::debug!(parent: &span, input_tokens = input, output_tokens = output, "model request finished");
                return Ok(Ok(response));
            }
            Err(error) => error,
        };
        let delay = compute_retry_delay(&error, retry_count, fastrand::f64());
        let delay = delay.filter(|_| retry_count < model.info().max_retries);
        // The error's text is not logged, because a server can quote the prompt in it.
        tracing::warn!(parent: &span, kind = <&str>::from(&error), will_retry = delay.is_some(), "model request failed");
        let Some(delay) = delay else { return Ok(Err(error)) };
        if turn.parent.is_none() {
            emit_retry(turn, delay, error.to_string());
        }
        tokio::time::sleep(delay).await;
        retry_count += 1;
    }
}

async fn send_once(
    turn: &Arc<Turn>,
    model: &dyn Model,
    request: &Request,
    display: Option<&ReplyDisplay>,
) -> Result<Response, ModelError> {
    let journal = &turn.shared.journal;
    let has_reached_marker = AtomicBool::new(false);
    let on_progress = |progress: Progress<'_>| match (progress, display) {
        (Progress::Sending(body), _) => {
            for extension in &turn.shared.extensions {
                extension.observe_request(&request.system, body);
            }
        }
        (Progress::Billed(usage), _) => {
            report_usage(turn, usage);
            if let Err(error) = turn.record_usage(model, usage) {
                tracing::error!(%error, "cannot record the usage of a failed request");
            }
        }
        (Progress::Text(text), Some(display)) if !has_reached_marker.load(Ordering::Relaxed) => {
            let marker_index = text.find(display.markers);
            has_reached_marker.store(marker_index.is_some(), Ordering::Relaxed);
            journal.lock().emit(Event::Text(text[..marker_index.unwrap_or(text.len())].into()));
        }
        (Progress::Reasoning(text), Some(display)) if !display.hides_reasoning => {
            journal.lock().emit(Event::Reasoning(text.into()));
        }
        (Progress::Text(_) | Progress::Reasoning(_), _) => {}
    };
    let response = model.complete(request, &on_progress).await?;
    report_usage(turn, response.usage);
    Ok(response)
}

fn report_usage(turn: &Arc<Turn>, usage: Usage) {
    for extension in &turn.shared.extensions {
        extension.after_request(&turn.create_context(extension.name()), usage);
    }
}

/// `jitter`, from 0 to 1, keeps sessions that failed together from retrying together.
fn compute_retry_delay(error: &ModelError, retry_count: u32, jitter: f64) -> Option<Duration> {
    let compute_backoff = |initial: Duration| {
        initial.saturating_mul(1 << retry_count.min(16)).min(MAX_BACKOFF).mul_f64(1.0 + jitter / 4.0)
    };
    let delay = match error {
        ModelError::Transient { retry_after, .. } => retry_after.unwrap_or(compute_backoff(INITIAL_BACKOFF)),
        ModelError::RateLimited { reset_at: None, .. } => compute_backoff(INITIAL_RATE_LIMIT_BACKOFF),
        ModelError::RateLimited { reset_at: Some(time), .. } => {
            // A reset time in the past gives no delay.
            time.duration_since(Timestamp::now()).try_into().unwrap_or_default()
        }
        ModelError::Unreachable(_) if retry_count < MAX_RETRIES_IF_UNREACHABLE => compute_backoff(INITIAL_BACKOFF),
        _ => return None,
    };
    (delay <= MAX_RETRY_DELAY).then_some(delay)
}

/// Tells subscribers that the text streamed so far is discarded, and that the request is sent again after `delay`.
pub(super) fn emit_retry(turn: &Turn, delay: Duration, reason: String) {
    turn.shared.journal.lock().emit(Event::Retry { wait: delay, reason: reason.into() });
}
