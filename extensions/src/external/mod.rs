//! Runs extensions in any language as processes that use JSON-RPC over stdio. docs/extensions.md defines the protocol.

mod calls;
mod launch;
mod manager;
mod peer;
mod tool;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::tools::Processes;
use agentd_harness::{
    ApprovalRequirement, BoxError, Command, Context, Event, Extension, Flow, Prompt, PromptHandle, Rewind, Status,
    Step, Tool, ToolCall, ToolOutput, Verdict, Workspace, async_trait,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub use launch::{compute_content_hash, list_extensions};

use manager::{PeerManager, SavedRegistration, format_registration_key};
use peer::Peer;
use tool::{ExternalTool, OutputPatch};

const HOOKS: [&str; 7] = ["input", "step", "gate", "result", "event", "request", "shutdown"];
/// How long running extensions keep an idle session loaded.
const IDLE_TIMEOUT: Duration = Duration::from_hours(1);

/// The services that external extensions require from the program that owns the session.
#[async_trait]
pub trait Host: Send + Sync + 'static {
    /// Returns the path of each extension, with the reason if it must not run. `accepts_edits` is true if the user
    /// requested a reload.
    async fn find_extensions(&self, accepts_edits: bool) -> Result<Vec<(PathBuf, Option<String>)>, BoxError>;

    /// Returns whether the session may have external extensions.
    fn has_extensions(&self) -> bool;

    /// Returns the timeout of one hook call.
    fn get_hook_timeout(&self) -> Duration;

    fn get_model_name(&self) -> Option<String>;

    fn can_ask(&self) -> bool;

    /// Asks the user `question`. Returns `None` if the user declines or does not answer.
    async fn ask_user(&self, cx: &Context, question: String, choices: Vec<String>) -> Result<Option<String>, BoxError>;

    async fn send_prompt(&self, prompt: Prompt) -> Result<PromptHandle, BoxError>;
}

/// Runs a session's external extensions.
pub struct ExternalExtensions(Arc<PeerManager>);

impl ExternalExtensions {
    pub fn new(host: impl Host) -> Self {
        Self(Arc::new(PeerManager {
            host: Arc::new(host),
            processes: Processes::new(),
            peers: Mutex::default(),
            active_tool_names: Mutex::default(),
            prompt_queue: Mutex::default(),
            is_running: Default::default(),
            last_used_at: Mutex::new(Instant::now()),
        }))
    }
}

#[async_trait]
impl Extension for ExternalExtensions {
    fn name(&self) -> &str {
        "extensions"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        let build_tools = |peer: &Arc<Peer>| {
            let specs = peer.registration.lock().tools.clone();
            Vec::from_iter(
                specs
                    .into_iter()
                    .map(|spec| Arc::new(ExternalTool { manager: self.0.clone(), peer: peer.clone(), spec }) as _),
            )
        };
        self.0.peers.lock().iter().flat_map(build_tools).collect()
    }

    fn adds_tools_later(&self) -> bool {
        self.0.host.has_extensions()
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        let commands: Vec<_> =
            self.0.peers.lock().iter().flat_map(|peer| peer.registration.lock().commands.clone()).collect();
        commands
            .into_iter()
            .map(|command| Command { replaces: true, ..Command::new(command.name, command.description).background() })
            .collect()
    }

    async fn start(&self, cx: &Context) -> Result<(), BoxError> {
        if self.0.host.has_extensions() { self.0.start_peers(cx, "startup", false).await } else { Ok(()) }
    }

    async fn reload(&self, cx: &Context) -> Result<(), BoxError> {
        self.0.shut_down().await;
        self.0.start_peers(cx, "reload", cx.origin() == agentd_harness::PromptOrigin::User).await
    }

    /// A process receives its saved state only when it starts, so the next turn must start it again.
    async fn before_rewind(&self, _: &Context, rewind: &Rewind) -> Result<(), BoxError> {
        let peers = self.0.peers.lock().clone();
        if peers.iter().any(|peer| rewind.has_state_changed(&calls::format_state_prefix(peer))) {
            self.0.shut_down().await;
        }
        Ok(())
    }

    /// A registration records that an extension is a gate, which must still apply if the extension cannot start.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        source.starts_with(manager::REGISTRATION_PREFIX)
    }

    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        let peers = self.0.peers.lock().clone();
        for peer in &peers {
            *peer.cx.lock() = cx.clone();
        }
        // `/new` clears the saved state that records which extensions have a gate hook.
        for extension_cx in
            peers.iter().filter(|peer| peer.has_hook("gate")).map(|peer| cx.with_source(&format_registration_key(peer)))
        {
            if extension_cx.load_state::<SavedRegistration>()?.is_none() {
                extension_cx.save_state(Some(&SavedRegistration { is_gate: true, ..SavedRegistration::default() }))?;
            }
        }
        if peers.iter().all(|peer| peer.is_ready()) { Ok(()) } else { self.0.start_peers(cx, "restart", false).await }
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        let find_owner = || {
            self.0
                .peers
                .lock()
                .iter()
                .find(|peer| peer.registration.lock().commands.iter().any(|command| command.name == name))
                .cloned()
        };
        if find_owner().is_some_and(|peer| !peer.is_ready()) {
            self.0.start_peers(cx, "restart", false).await?;
        }
        let peer = find_owner().ok_or("the command's extension is not running; `/reload` starts it")?;
        let _earlier_handles = self.0.flush_prompts(true)?;
        let command_cx = Arc::new(cx.clone());
        peer.command_contexts.lock().push(Arc::downgrade(&command_cx));
        self.0
            .send_request(cx, &peer, "command", json!({ "name": name, "arguments": arguments }), Duration::MAX)
            .await?;
        drop(command_cx);
        // The caller that awaits the command also receives the replies to the prompts that the command sent.
        for handle in self.0.flush_prompts(true)?.await? {
            let result = handle.finished().await?;
            cx.append_replies(result.replies);
            if result.outcome == agentd_harness::Outcome::Failed
                && let Some(error) = result.error
            {
                return Err(error.into());
            }
        }
        Ok(Flow::Done)
    }

    async fn on_message(&self, cx: &Context, original: &str) -> Result<Flow, BoxError> {
        let mut text = original.to_owned();
        for peer in self.0.find_peers_with_hook("input") {
            let response = self.0.call_hook(cx, &peer, "input", json!({ "text": text, "origin": cx.origin() })).await?;
            if response["handled"] == true {
                return cx.exclude_turn_from_context().map(|()| Flow::Done);
            }
            text = response["text"].as_str().map_or(text, Into::into);
        }
        if text != original {
            cx.exclude_turn_from_context().and_then(|()| cx.expand_command(text))?;
        }
        Ok(Flow::AskModel)
    }

    async fn before_step(&self, cx: &Context, step: &mut Step) -> Result<(), BoxError> {
        let mut system = None;
        // A context without a model only previews the request, so the hooks do not run.
        let peers = if cx.model().is_some() { self.0.find_peers_with_hook("step") } else { Vec::new() };
        for peer in peers {
            let current = system.clone().map_or_else(|| cx.get_system_prompt(), Ok)?;
            let params = json!({ "system": current, "turn": cx.prompt_id(), "prompt": cx.latest_request() });
            system = self.0.call_hook(cx, &peer, "step", params).await?["system"].as_str().map(Into::into).or(system);
        }
        if let Some(text) = system {
            step.set_system_prompt(text);
        }
        let Some(mut names) = self.0.active_tool_names.lock().clone() else { return Ok(()) };
        let tools = cx.list_tools();
        // An extension must not enable a tool that `--tools` excluded.
        names.retain(|name| {
            tools.iter().any(|tool| {
                tool.spec.name == *name
                    && (tool.is_active_by_default || step.active_tools().any(|active_name| active_name == name))
            })
        });
        Ok(step.set_active_tools(&names)?)
    }

    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        let mut verdict = Verdict::Allow;
        for peer in self.0.find_peers_with_hook("gate") {
            let response =
                self.0.send_request(cx, &peer, "gate", json!({ "call": call }), self.0.host.get_hook_timeout()).await?;
            match (&response["block"], &response["confirm"]) {
                (Value::String(reason), _) => return Ok(Verdict::Block(reason.clone())),
                (Value::Null, Value::String(reason)) => {
                    verdict = Verdict::Confirm(ApprovalRequirement {
                        reason: format!("{} asks first. {reason}", peer.name),
                        ..ApprovalRequirement::default()
                    })
                }
                _ if response.is_null() || response == json!({}) => {}
                _ => {
                    let expected = "expected null, or a string in `block` or `confirm`";
                    return Err(
                        format!("the extension {} answered `gate` with {response}; {expected}", peer.name).into()
                    );
                }
            }
        }
        Ok(verdict)
    }

    async fn after_tool(&self, cx: &Context, call: &ToolCall, output: &mut ToolOutput) -> Result<(), BoxError> {
        for peer in self.0.find_peers_with_hook("result") {
            let params = json!({
                "call": call,
                "text": cx.get_secrets().redact(&output.text),
                "isError": output.is_error,
                "details": output.details,
            });
            let response = self.0.call_hook(cx, &peer, "result", params).await?;
            OutputPatch::apply_response(response, output).or_else(|cause| cx.warn(cause.to_string()))?;
        }
        Ok(())
    }

    fn observe_event(&self, event: &Event) {
        if let Event::Status(status) = event {
            self.0.is_running.send_replace(matches!(status, Status::Running | Status::Waiting(_)));
        }
        for peer in self.0.find_peers_with_hook("event") {
            match event {
                Event::Entry(entry) => peer.send_notification("event", json!(entry)),
                Event::ToolStart(call) => peer.send_notification("event", json!({ "type": "toolStart", "call": call })),
                Event::Status(_) => {
                    peer.send_notification("event", json!({ "type": "status", "isIdle": !*self.0.is_running.borrow() }))
                }
                Event::Text(_) | Event::Reasoning(_) | Event::Output(_) | Event::Retry { .. } => {}
            }
        }
    }

    fn observe_request(&self, _: &str, body: &[u8]) {
        for peer in self.0.find_peers_with_hook("request") {
            // A body that is not JSON is sent as `null`.
            peer.send_notification(
                "request",
                json!({ "body": serde_json::from_slice::<Value>(body).unwrap_or_default() }),
            );
        }
    }

    fn is_busy(&self) -> bool {
        self.0.last_used_at.lock().elapsed() < IDLE_TIMEOUT && self.0.peers.lock().iter().any(|peer| peer.is_alive())
    }

    async fn stop(&self) {
        self.0.shut_down().await;
        // Each peer and each of its tools holds a context, which keeps the session alive.
        let last_peer = std::mem::take(&mut *self.0.peers.lock()).pop();
        if let Some(peer) = last_peer
            && let Err(error) = peer.cx.lock().clone().refresh_tools()
        {
            tracing::debug!(%error, "cannot unregister the tools of stopped extensions");
        }
    }
}
