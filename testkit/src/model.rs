//! A mock model server that returns scripted replies and records the requests that it receives.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Response, Uri};
use axum::serve::ListenerExt;
use futures_util::{StreamExt, stream};
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};

use crate::WAIT_TIMEOUT;

/// A mock model server. It runs on its own thread, so both synchronous and async tests can use it.
pub struct ModelServer {
    pub url: String,
    state: Arc<ServerState>,
    _shutdown_sender: oneshot::Sender<()>,
}

type Responder = Box<dyn FnMut(&ReceivedRequest) -> Reply + Send>;

#[derive(Default)]
struct ServerState {
    reply_queue: Mutex<VecDeque<Reply>>,
    default_responder: Mutex<Option<Responder>>,
    requests: Mutex<Vec<ReceivedRequest>>,
    request_arrived: Condvar,
}

/// An HTTP request that the server received.
#[derive(Clone)]
pub struct ReceivedRequest {
    pub received_at: SystemTime,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// One scripted HTTP response.
#[derive(Clone)]
pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    chunks: Vec<String>,
    /// The number of chunks to send before pausing, and the latch that ends the pause.
    pause_point: Option<(usize, Latch)>,
    event_delay: Option<Duration>,
}

/// Pauses a reply until the test calls [`Self::open`].
#[derive(Clone, Default)]
pub struct Latch(watch::Sender<bool>);

impl ModelServer {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let state = Arc::<ServerState>::default();
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let app =
            axum::Router::new().fallback(handle_request).layer(DefaultBodyLimit::disable()).with_state(state.clone());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                tokio::spawn(axum::serve(listener.tap_io(|tcp| tcp.set_nodelay(true).unwrap()), app).into_future());
                // The sender is only ever dropped, so the error is the shutdown signal.
                let _ = shutdown_receiver.await;
            });
        });
        Self { url, state, _shutdown_sender: shutdown_sender }
    }

    /// Appends `replies` to the reply queue. If the queue is empty and no default is set, a request gets HTTP 400.
    pub fn enqueue_replies(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.reply_queue.lock().extend(replies);
    }

    pub fn clear_replies(&self) {
        self.state.reply_queue.lock().clear();
    }

    /// Sets the function that replies while the reply queue is empty.
    pub fn set_default_reply(&self, responder: impl FnMut(&ReceivedRequest) -> Reply + Send + 'static) {
        *self.state.default_responder.lock() = Some(Box::new(responder));
    }

    pub fn requests(&self) -> Vec<ReceivedRequest> {
        self.state.requests.lock().clone()
    }

    /// Removes and returns the recorded requests.
    pub fn take_requests(&self) -> Vec<ReceivedRequest> {
        std::mem::take(&mut self.state.requests.lock())
    }

    /// Blocks until the request with the zero-based `index` has arrived, and returns that request.
    #[track_caller]
    pub fn wait_for_request(&self, index: usize) -> ReceivedRequest {
        let mut requests = self.state.requests.lock();
        self.state.request_arrived.wait_while_for(&mut requests, |requests| requests.len() <= index, WAIT_TIMEOUT);
        requests.get(index).unwrap_or_else(|| panic!("timed out waiting for request {index}")).clone()
    }
}

async fn handle_request(
    State(state): State<Arc<ServerState>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response<Body> {
    let request = ReceivedRequest { received_at: SystemTime::now(), path: uri.to_string(), headers, body };
    let queued_reply = state.reply_queue.lock().pop_front();
    let reply = queued_reply
        .or_else(|| state.default_responder.lock().as_mut().map(|responder| responder(&request)))
        .unwrap_or_else(|| Reply::error(400, json!({ "message": "the script has run out" })));
    state.requests.lock().push(request);
    state.request_arrived.notify_all();

    let response =
        reply.headers.iter().fold(Response::builder(), |builder, (name, value)| builder.header(*name, value));
    let body = match (reply.pause_point, reply.event_delay) {
        (None, None) => Body::from(reply.chunks.concat()),
        (None, Some(delay)) => Body::from_stream(stream::iter(reply.chunks).then(move |chunk| async move {
            tokio::time::sleep(delay).await;
            std::io::Result::Ok(chunk)
        })),
        (Some((event_count, latch)), _) => {
            let head = reply.chunks[..event_count].concat();
            let tail = reply.chunks[event_count..].concat();
            let tail_stream =
                stream::once(async move { latch.0.subscribe().wait_for(|is_open| *is_open).await.map(|_| tail) });
            Body::from_stream(stream::iter([Ok(head)]).chain(tail_stream))
        }
    };
    response.status(reply.status).body(body).unwrap()
}

impl ReceivedRequest {
    pub fn to_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn as_text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    /// Returns a chat request's messages after the system prompt, each as `role: content`.
    pub fn messages(&self) -> Vec<String> {
        let format_message = |message: &Value| {
            format!("{}: {}", message["role"].as_str().unwrap(), message["content"].as_str().unwrap_or_default())
        };
        self.to_json()["messages"].as_array().unwrap().iter().skip(1).map(format_message).collect()
    }

    pub fn last_message(&self) -> String {
        self.messages().pop().unwrap()
    }

    /// Returns the names of the tools that a chat request offers.
    pub fn tool_names(&self) -> Vec<String> {
        let get_name = |tool: &Value| tool["function"]["name"].as_str().unwrap().to_owned();
        self.to_json()["tools"].as_array().into_iter().flatten().map(get_name).collect()
    }
}

impl Reply {
    /// Creates a chat reply that streams `text` one word at a time.
    pub fn text(text: &str) -> Self {
        Self::chat(text.split_inclusive(' ').map(|word| json!({ "content": word })), "stop")
    }

    /// Creates a chat reply that calls one tool.
    pub fn tool_call(name: &str, arguments: Value) -> Self {
        Self::tool_calls([(name, arguments)])
    }

    pub fn tool_calls<'a>(calls: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let build_delta = |(index, (name, arguments)): (usize, (&str, Value))| {
            let function = json!({ "name": name, "arguments": arguments.to_string() });
            let id = format!("call_{:08x}", fastrand::u32(..));
            json!({ "tool_calls": [{ "index": index, "id": id, "type": "function", "function": function }] })
        };
        Self::chat(calls.into_iter().enumerate().map(build_delta), "tool_calls")
    }

    /// Creates a chat stream of `deltas` that reports 100 input tokens (40 cached) and 10 output tokens.
    pub fn chat(deltas: impl IntoIterator<Item = Value>, finish_reason: &str) -> Self {
        let deltas = deltas.into_iter().map(|delta| json!({ "choices": [{ "index": 0, "delta": delta }] }));
        let finish = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": finish_reason }] });
        Self::from_events(deltas.chain([finish, Value::Null])).with_done_event().with_usage(100, 10)
    }

    /// Appends the event that ends a chat stream.
    pub(crate) fn with_done_event(mut self) -> Self {
        self.chunks.push("data: [DONE]\n\n".into());
        self
    }

    /// Sets the token counts that a chat reply reports.
    pub fn with_usage(mut self, input_tokens: u64, output_tokens: u64) -> Self {
        let usage = json!({
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "prompt_tokens_details": { "cached_tokens": input_tokens * 2 / 5 },
        });
        let usage_index = self.chunks.len() - 2;
        self.chunks[usage_index] = format!("data: {}\n\n", json!({ "choices": [], "usage": usage }));
        self
    }

    /// Creates a stream of exactly these server-sent `events`, for any protocol.
    pub fn from_events(events: impl IntoIterator<Item = Value>) -> Self {
        let format_event = |event: Value| match event["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        };
        Self::from_raw_events(events.into_iter().map(format_event).collect())
    }

    /// Creates an event stream whose body is exactly `chunks`.
    pub fn from_raw_events(chunks: Vec<String>) -> Self {
        let headers = vec![("content-type", "text/event-stream".into())];
        Self { status: 200, headers, chunks, pause_point: None, event_delay: None }
    }

    pub fn error(status: u16, error: Value) -> Self {
        Self::from_json(json!({ "error": error })).with_status(status)
    }

    pub(crate) fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    /// Creates a non-streaming response with a JSON `body`.
    pub fn from_json(body: Value) -> Self {
        let headers = vec![("content-type", "application/json".into())];
        Self { status: 200, headers, chunks: vec![body.to_string()], pause_point: None, event_delay: None }
    }

    /// Waits for `delay` before each event.
    pub fn with_event_delay(self, delay: Duration) -> Self {
        Self { event_delay: Some(delay), ..self }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Sends the first `event_count` events, then pauses until `latch` opens.
    pub fn pause_after_events(self, event_count: usize, latch: &Latch) -> Self {
        Self { pause_point: Some((event_count, latch.clone())), ..self }
    }

    /// Creates a reply that begins with "Working " and never ends.
    pub fn hanging() -> Self {
        Self::text("Working for ever").pause_after_events(1, &Latch::default())
    }

    /// Ends the body after the first `event_count` events.
    pub fn truncate_after_events(mut self, event_count: usize) -> Self {
        self.chunks.truncate(event_count);
        self
    }
}

impl Latch {
    pub fn open(&self) {
        self.0.send_replace(true);
    }
}
