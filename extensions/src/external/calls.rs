//! Handles the calls that an extension makes to its session.

use std::sync::Arc;

use agentd_harness::{BoxError, Context, Prompt, PromptHandle};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::PeerManager;
use super::peer::{PROTOCOL_VERSION, Peer, Registration};

const MAX_PROMPT_HANDLES: usize = 16;

#[derive(Deserialize)]
#[serde(tag = "method", content = "params", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Call {
    Register(Registration),
    SetActiveTools {
        names: Option<Vec<String>>,
    },
    Notice {
        text: String,
        #[serde(default)]
        warning: bool,
    },
    Context {
        text: String,
    },
    Send {
        text: String,
        #[serde(default)]
        follow_up: bool,
    },
    Ask {
        text: String,
        #[serde(default)]
        choices: Vec<String>,
    },
    Save {
        key: String,
        value: Value,
    },
    WaitForIdle {},
}

/// An item of the prompt queue. A separate task sends the prompts in order, because the session may be waiting for the
/// extension that sent them.
pub enum PromptQueueItem {
    Send(Arc<Peer>, Value, Prompt),
    /// Responds after all earlier prompts are accepted. The response contains their handles if `takes_handles` is true.
    Flush {
        takes_handles: bool,
        reply_sender: oneshot::Sender<Vec<PromptHandle>>,
    },
}

impl PeerManager {
    pub(super) fn handle_call(self: &Arc<Self>, peer: &Arc<Peer>, method: &str, id: Value, params: Value) {
        let params = if params.is_null() { json!({}) } else { params };
        let call = Call::deserialize(json!({ "method": method, "params": params }))
            .map_err(|cause| format!("`{method:.64}` is refused: {cause}").into());
        if let Some(result) = call.and_then(|call| self.execute_call(peer, &id, call)).transpose() {
            peer.send_response(id, result);
        }
    }

    /// Executes `call`. Returns `None` if a task sends the response later.
    fn execute_call(self: &Arc<Self>, peer: &Arc<Peer>, id: &Value, call: Call) -> Result<Option<Value>, BoxError> {
        let cx = peer.cx.lock().clone();
        let manager = self.clone();
        let id = id.clone();
        let peer = peer.clone();
        match call {
            Call::Register(registration) => self.register_peer(&cx, &peer, registration)?,
            Call::SetActiveTools { names } => *self.active_tool_names.lock() = names,
            Call::Notice { text, warning: true } => cx.warn(cx.get_secrets().redact(&text))?,
            Call::Notice { text, .. } => peer
                .get_latest_command_context()
                .as_deref()
                .unwrap_or(&cx)
                .reply_to_user(cx.get_secrets().redact(&text))?,
            Call::Context { text } => cx.with_source(&peer.name).add_context(cx.get_secrets().redact(&text))?,
            Call::Save { key, value } => {
                cx.with_source(&format!("{}{key}", format_state_prefix(&peer))).save_state(Some(&value))?
            }
            Call::Send { text, follow_up } => {
                // The prompt inherits the permissions of the current turn, and never counts as the user's input.
                let origin = cx.get_sandbox()?.map_or_else(|| cx.origin(), |sandbox| sandbox.sender);
                return self
                    .enqueue_item(PromptQueueItem::Send(peer, id, Prompt { text, origin, follow_up }))
                    .map(|()| None);
            }
            Call::Ask { text, choices } => {
                let question = format!("{} asks: {text}", peer.name);
                let mut exit_reason = peer.exit_reason.subscribe();
                let mut cancelled = peer.cancelled.subscribe();
                tokio::spawn(async move {
                    let user_answer = async {
                        tokio::select! {
                            answer = manager.host.ask_user(&cx, question, choices) => answer,
                            _ = exit_reason.wait_for(Option::is_some) => Ok(None),
                            _ = cancelled.changed() => Ok(None),
                        }
                    };
                    let answer = cx.wait_for_user(user_answer).await;
                    peer.send_response(id, answer.map(Value::from));
                });
                return Ok(None);
            }
            Call::WaitForIdle {} => {
                let flushed = self.flush_prompts(false)?;
                tokio::spawn(async move {
                    // Either wait fails only during shutdown, when there is nothing left to wait for.
                    let _ = flushed.await;
                    let _ = manager.is_running.subscribe().wait_for(|is_running| !is_running).await;
                    peer.send_response(id, Ok(Value::Null));
                });
                return Ok(None);
            }
        }
        Ok(Some(Value::Null))
    }

    /// Validates `registration`, and replaces the previous registration of `peer` with it.
    pub(super) fn register_peer(&self, cx: &Context, peer: &Peer, registration: Registration) -> Result<(), BoxError> {
        if let Some(version) = registration.version.filter(|version| *version != PROTOCOL_VERSION) {
            return Err(
                format!("it speaks version {version} of the protocol, and this is version {PROTOCOL_VERSION}").into()
            );
        }
        if let Some(hook) = registration.hooks.iter().find(|hook| !super::HOOKS.contains(&hook.as_str())) {
            return Err(format!("there is no hook `{hook}`; the hooks are {}", super::HOOKS.join(", ")).into());
        }
        if let Some(tool) = registration.tools.iter().find(|tool| !agentd_harness::is_portable_identifier(&tool.name)) {
            return Err(
                format!("`{:.80}` cannot be a tool's name; use up to 64 letters, digits, _ and -", tool.name).into()
            );
        }
        let previous = peer.registration.lock().clone();
        let tools = cx.list_tools();
        let replaced_tools = registration.tools.iter().filter(|spec| {
            previous.tools.iter().all(|old_spec| old_spec.name != spec.name)
                && tools.iter().any(|tool| tool.spec.name == spec.name)
        });
        let replaced_commands = registration.commands.iter().filter(|spec| {
            previous.commands.iter().all(|old_spec| old_spec.name != spec.name) && cx.has_command(&spec.name)
        });
        let replaced: Vec<_> = replaced_tools
            .map(|spec| format!("the tool `{}`", spec.name))
            .chain(replaced_commands.map(|spec| format!("/{}", spec.name)))
            .collect();
        let saved = super::SavedRegistration {
            replaces: replaced,
            is_gate: registration.hooks.iter().any(|hook| hook == "gate"),
        };
        let extension_cx = cx.with_source(&super::format_registration_key(peer));
        let previous_saved = extension_cx.load_state::<super::SavedRegistration>()?.unwrap_or_default();
        let newly_replaced: Vec<_> =
            saved.replaces.iter().filter(|name| !previous_saved.replaces.contains(name)).cloned().collect();
        if !newly_replaced.is_empty() {
            cx.report_progress(format!("The extension {} replaces {}.", peer.name, newly_replaced.join(" and ")))?;
        }
        if !newly_replaced.is_empty() || saved.is_gate != previous_saved.is_gate {
            extension_cx.save_state(Some(&saved))?;
        }
        *peer.registration.lock() = registration;
        Ok(cx.refresh_tools()?)
    }

    pub(super) fn flush_prompts(
        self: &Arc<Self>,
        takes_handles: bool,
    ) -> Result<oneshot::Receiver<Vec<PromptHandle>>, BoxError> {
        let (reply_sender, flushed) = oneshot::channel();
        self.enqueue_item(PromptQueueItem::Flush { takes_handles, reply_sender }).map(|()| flushed)
    }

    fn enqueue_item(self: &Arc<Self>, item: PromptQueueItem) -> Result<(), BoxError> {
        let spawn_queue_task = || {
            let (sender, mut receiver) = mpsc::channel(256);
            let host = self.host.clone();
            let mut handles = Vec::new();
            tokio::spawn(async move {
                while let Some(item) = receiver.recv().await {
                    match item {
                        PromptQueueItem::Send(peer, id, prompt) => peer.send_response(
                            id,
                            host.send_prompt(prompt).await.map(|handle| handles.push(handle)).map(Value::from),
                        ),
                        PromptQueueItem::Flush { takes_handles, reply_sender } => {
                            // The caller may have dropped the receiver, if it only discards earlier handles.
                            _ = reply_sender.send(if takes_handles { std::mem::take(&mut handles) } else { Vec::new() })
                        }
                    }
                    handles.drain(..handles.len().saturating_sub(MAX_PROMPT_HANDLES));
                }
            });
            sender
        };
        self.prompt_queue
            .lock()
            .get_or_insert_with(spawn_queue_task)
            .try_send(item)
            .map_err(|_| "it is sending prompts faster than they are taken".into())
    }
}

pub fn format_state_prefix(peer: &Peer) -> String {
    format!("extension/{}/", peer.name)
}
