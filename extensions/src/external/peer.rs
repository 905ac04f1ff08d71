//! One extension's process, and the JSON-RPC connection to it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use agentd_harness::confine::Sandbox;
use agentd_harness::tools::PipedProcess;
use agentd_harness::{BoxError, Context, ToolSpec};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{PeerManager, launch};
use crate::stderr::StderrTail;

pub const PROTOCOL_VERSION: u32 = 1;
const MAX_LINE_BYTES: usize = 16 << 20;
const MAX_QUEUED_MESSAGES: usize = 4096;
const MAX_INVALID_LINE_REPORTS: usize = 3;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Peer {
    pub name: String,
    pub path: PathBuf,
    pub registration: Mutex<Registration>,
    /// The context of the latest turn or request. Calls from the extension use this context.
    pub cx: Mutex<Context>,
    /// The contexts of the running commands. A notice from the extension is a reply to the latest command.
    pub command_contexts: Mutex<Vec<Weak<Context>>>,
    /// True once `initialize` has completed. An interrupt can arrive between spawning and `initialize`.
    pub is_initialized: AtomicBool,
    /// `None` while the process runs, and then the reason that it stopped. An empty reason means an intentional stop.
    pub exit_reason: watch::Sender<Option<String>>,
    /// Signals that a request was cancelled, which also cancels any pending question to the user.
    pub cancelled: watch::Sender<()>,
    outgoing_sender: mpsc::Sender<String>,
    pending_requests: Mutex<HashMap<u64, oneshot::Sender<Value>>>,
    next_id: AtomicU64,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub version: Option<u32>,
    pub tools: Vec<ToolSpec>,
    pub commands: Vec<CommandSpec>,
    pub hooks: Vec<String>,
}

#[derive(Clone, Deserialize)]
pub struct CommandSpec {
    pub name: String,
    #[serde(default)]
    pub description: String,
}

/// Sends `cancel` to the extension if it is dropped before the response arrives.
struct PendingRequestGuard<'a> {
    peer: &'a Peer,
    id: u64,
}

impl Peer {
    /// Spawns the extension at `path`. If spawning fails or `refusal` is set, the returned peer has an exit reason.
    pub(super) async fn spawn(
        manager: &Arc<PeerManager>,
        cx: &Context,
        path: PathBuf,
        refusal: Option<String>,
    ) -> Arc<Self> {
        let (outgoing_sender, outgoing_receiver) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let peer = Arc::new(Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            path,
            registration: Mutex::default(),
            cx: Mutex::new(cx.clone()),
            command_contexts: Mutex::default(),
            is_initialized: AtomicBool::new(false),
            exit_reason: Default::default(),
            cancelled: Default::default(),
            outgoing_sender,
            pending_requests: Mutex::default(),
            next_id: AtomicU64::new(1),
        });
        let spawn_process = async {
            if let Some(refusal) = refusal {
                return Err(refusal.into());
            }
            // The process is tagged as the session's, so that a tool that runs a model's commands cannot act as the
            // user.
            let sandbox = cx.get_sandbox()?.map(|sandbox| Sandbox { policy: None, ..sandbox });
            Ok::<_, BoxError>(manager.processes.spawn_piped(launch::build_program(cx, &peer.path)?, sandbox).await?)
        };
        match spawn_process.await {
            Ok(piped) => _ = tokio::spawn(peer.clone().serve_process(manager.clone(), piped, outgoing_receiver)),
            Err(cause) => _ = peer.exit_reason.send_replace(Some(cause.to_string())),
        }
        peer
    }

    pub fn has_hook(&self, hook: &str) -> bool {
        self.registration.lock().hooks.iter().any(|name| name == hook)
    }

    pub fn is_alive(&self) -> bool {
        self.exit_reason.borrow().is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.is_alive() && self.is_initialized.load(Ordering::Relaxed)
    }

    pub fn get_latest_command_context(&self) -> Option<Arc<Context>> {
        let mut commands = self.command_contexts.lock();
        commands.retain(|command| command.strong_count() > 0);
        commands.last()?.upgrade()
    }

    /// Sends a request and awaits the response. The extension is terminated after `timeout`, which excludes time spent
    /// waiting for the user.
    pub async fn send_request(
        &self,
        cx: &Context,
        method: &str,
        params: Value,
        timeout: Duration,
    ) -> Result<Value, BoxError> {
        *self.cx.lock() = cx.clone();
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, response) = oneshot::channel();
        let mut exit_reason = self.exit_reason.subscribe();
        self.pending_requests.lock().insert(id, sender);
        let _guard = PendingRequestGuard { peer: self, id };
        self.write_message(json!({ "id": id, "method": method, "params": params }));
        let response = tokio::select! {
            biased;
            Ok(response) = response => Some(response),
            _ = exit_reason.wait_for(Option::is_some) => None,
            () = cx.sleep_active_time(timeout) => {
                self.terminate(format!("it did not answer `{method}` in {timeout:?}"));
                None
            }
        };
        let cause = match response {
            Some(mut response) if response["error"].is_null() => return Ok(response["result"].take()),
            Some(response) => {
                response["error"]["message"].as_str().map_or_else(|| response["error"].to_string(), Into::into)
            }
            None => self
                .exit_reason
                .borrow()
                .clone()
                .filter(|cause| !cause.is_empty())
                .unwrap_or("it is not running".into()),
        };
        Err(cx.get_secrets().redact(&format!("the extension {} failed: {cause}", self.name)).into())
    }

    pub fn send_notification(&self, method: &str, params: Value) {
        self.write_message(json!({ "method": method, "params": params }));
    }

    pub fn send_response(&self, id: Value, result: Result<Value, BoxError>) {
        match result {
            Ok(_) if id.is_null() => {}
            Err(cause) if id.is_null() => {
                let cx = self.cx.lock().clone();
                self.report_warning(&cx, format!("the extension {}: {cause}", self.name));
            }
            Ok(result) => self.write_message(json!({ "id": id, "result": result })),
            Err(cause) => {
                self.write_message(json!({ "id": id, "error": { "code": -32000, "message": cause.to_string() } }))
            }
        }
    }

    pub async fn shut_down(&self) {
        if self.is_alive() && self.has_hook("shutdown") {
            let cx = self.cx.lock().clone();
            // The process is terminated next, whether or not its hook succeeds.
            let _ =
                tokio::time::timeout(SHUTDOWN_TIMEOUT, self.send_request(&cx, "shutdown", json!({}), Duration::MAX))
                    .await;
        }
        self.terminate(String::new());
    }

    /// Stops the process, unless it has already stopped. An empty `cause` means an intentional stop.
    pub fn terminate(&self, cause: String) {
        self.exit_reason.send_if_modified(|exit_reason| exit_reason.is_none() && exit_reason.replace(cause).is_none());
    }

    fn report_warning(&self, cx: &Context, text: impl Into<String>) {
        if let Err(error) = cx.warn(text) {
            tracing::warn!(extension = %self.name, %error, "cannot record an extension's warning");
        }
    }

    fn write_message(&self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        // Some line readers treat U+2028 and U+2029 as line terminators.
        let line = format!("{message}\n").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029");
        if let Err(mpsc::error::TrySendError::Full(_)) = self.outgoing_sender.try_send(line) {
            self.terminate("it stopped reading its input".into());
        }
    }

    async fn serve_process(
        self: Arc<Self>,
        manager: Arc<PeerManager>,
        piped: PipedProcess,
        mut outgoing_receiver: mpsc::Receiver<String>,
    ) {
        let PipedProcess { mut process, mut stdin, stdout, stderr } = piped;
        let stderr = StderrTail::from_pipe(stderr);
        let mut exit_reason = self.exit_reason.subscribe();
        let writer = async {
            while let Some(line) = outgoing_receiver.recv().await {
                // A write fails if the process has closed stdin. The reader or the request timeout reports that.
                let _ = stdin.write_all(line.as_bytes()).await;
            }
        };
        let mut cause = tokio::select! {
            cause = self.read_messages(&manager, stdout) => cause,
            () = writer => String::new(),
            Ok(cause) = exit_reason.wait_for(Option::is_some) => cause.clone().unwrap_or_default(),
        };
        if self.is_alive()
            && let Ok(Ok(status)) = tokio::time::timeout(SHUTDOWN_TIMEOUT, process.wait()).await
        {
            cause = format!("it ended ({status})");
        }
        drop(process);
        if !cause.is_empty() {
            cause += &stderr.format_error_suffix().await;
            let cx = self.cx.lock().clone();
            tracing::warn!(extension = %self.name, "extension process stopped");
            self.report_warning(&cx, cx.get_secrets().redact(&format!("the extension {} stopped: {cause}", self.name)));
            self.terminate(cause);
        }
    }

    /// Dispatches the messages on `stdout` until reading ends, and returns the reason that it ended.
    async fn read_messages(self: &Arc<Self>, manager: &Arc<PeerManager>, stdout: pipe::Receiver) -> String {
        let mut lines = FramedRead::new(stdout, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let mut invalid_line_count = 0;
        loop {
            let line = match lines.next().await {
                Some(Ok(line)) => line,
                Some(Err(cause)) => {
                    return format!("its output cannot be read ({cause}); a message is UTF-8, of at most 16 MiB");
                }
                None => return "it closed its output".into(),
            };
            // A line that is not a JSON object is reported below as an invalid message.
            let mut message = serde_json::from_str(&line).ok().filter(Value::is_object).unwrap_or(json!({}));
            match (message["method"].take(), message["id"].as_u64()) {
                (Value::String(method), _) => {
                    manager.handle_call(self, &method, message["id"].take(), message["params"].take())
                }
                (_, Some(id)) if message.get("result").or(message.get("error")).is_some() => {
                    if let Some(sender) = self.pending_requests.lock().remove(&id) {
                        // The receiver is dropped if the request was cancelled.
                        let _ = sender.send(message);
                    }
                }
                _ if invalid_line_count < MAX_INVALID_LINE_REPORTS && !line.trim().is_empty() => {
                    invalid_line_count += 1;
                    self.send_response(
                        Value::Null,
                        Err(format!("it printed `{line:.200}`, which is no message; print to stderr").into()),
                    );
                }
                _ => {}
            }
        }
    }
}

impl Drop for PendingRequestGuard<'_> {
    fn drop(&mut self) {
        if self.peer.pending_requests.lock().remove(&self.id).is_some() {
            self.peer.send_notification("cancel", json!({ "id": self.id }));
            self.peer.cancelled.send_replace(());
        }
    }
}
