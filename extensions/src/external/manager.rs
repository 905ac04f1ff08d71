//! Starts, calls and stops a session's extension processes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use agentd_harness::tools::Processes;
use agentd_harness::{BoxError, Context};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::peer::{self, Peer};
use super::{Host, calls, launch};

pub const REGISTRATION_PREFIX: &str = "extensions/";

pub struct PeerManager {
    pub host: Arc<dyn Host>,
    pub processes: Arc<Processes>,
    pub peers: Mutex<Vec<Arc<Peer>>>,
    /// The active tools, if an extension has selected them.
    pub active_tool_names: Mutex<Option<Vec<String>>>,
    pub prompt_queue: Mutex<Option<mpsc::Sender<calls::PromptQueueItem>>>,
    pub is_running: watch::Sender<bool>,
    pub last_used_at: Mutex<Instant>,
}

/// The saved part of an extension's registration, which still applies if the extension cannot start.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SavedRegistration {
    pub replaces: Vec<String>,
    pub is_gate: bool,
}

impl PeerManager {
    /// Starts each extension that is not running.
    pub async fn start_peers(
        self: &Arc<Self>,
        cx: &Context,
        reason: &str,
        accepts_edits: bool,
    ) -> Result<(), BoxError> {
        let extensions = self.host.find_extensions(accepts_edits).await?;
        let previous_peers = self.peers.lock().clone();
        let mut peers = Vec::new();
        let mut started_peers = Vec::new();
        for (path, refusal) in extensions {
            let previous_peer = previous_peers.iter().find(|peer| peer.path == path);
            if let Some(peer) = previous_peer
                .filter(|peer| peer.is_ready() || refusal.is_some() && *peer.exit_reason.borrow() == refusal)
            {
                peers.push(peer.clone());
                continue;
            }
            // A gate that cannot run must still block tool calls. For an extension that has never run, the source text
            // decides whether it is a gate.
            let may_be_gate = refusal.is_none() && launch::has_gate_hook_name(&path);
            // The previous commands stay registered until the new registration arrives, so that using one restarts the
            // extension.
            let commands = match previous_peer {
                Some(peer) if refusal.is_none() => peer.registration.lock().commands.clone(),
                _ => Vec::new(),
            };
            let peer = Peer::spawn(self, cx, path, refusal).await;
            peer.registration.lock().commands = commands;
            let was_gate = previous_peer.is_some_and(|peer| peer.has_hook("gate"))
                || cx
                    .with_source(&format_registration_key(&peer))
                    .load_state::<SavedRegistration>()?
                    .is_some_and(|saved| saved.is_gate);
            if was_gate || may_be_gate {
                peer.registration.lock().hooks.push("gate".into());
            }
            peers.push(peer.clone());
            started_peers.push(peer);
        }
        let stale_peers =
            previous_peers.iter().filter(|stale_peer| !peers.iter().any(|peer| Arc::ptr_eq(peer, stale_peer)));
        for stale_peer in stale_peers {
            stale_peer.terminate(String::new());
            if peers.iter().all(|peer| peer.path != stale_peer.path) {
                cx.warn(format!("the extension {} has gone, and the session goes on without it", stale_peer.name))?;
            }
        }
        *self.peers.lock() = peers;
        cx.refresh_tools()?;
        let tools: Vec<_> = cx.list_tools().into_iter().map(|tool| tool.spec).collect();
        let initialize_peer = async |peer: &Arc<Peer>| {
            if let Some(cause) = peer.exit_reason.borrow().clone() {
                return cx.warn(format!("the extension {} did not start: {cause}", peer.name));
            }
            let params = json!({
                "version": peer::PROTOCOL_VERSION,
                "reason": reason,
                "state": cx.load_states_with_prefix(&calls::format_state_prefix(peer)),
                "tools": tools,
            });
            let registered = self
                .send_request(cx, peer, "initialize", params, self.host.get_hook_timeout())
                .await
                .and_then(|response| self.register_peer(cx, peer, serde_json::from_value(response)?));
            peer.is_initialized.store(true, Ordering::Relaxed);
            // A peer that has exited has already reported the cause.
            if !peer.is_alive() {
                return Ok(());
            }
            let Err(cause) = registered else { return Ok(()) };
            peer.terminate(String::new());
            cx.warn(format!("{cause}; the next turn tries {} again", peer.name))
        };
        futures_util::future::try_join_all(started_peers.iter().map(initialize_peer)).await.map(drop)
    }

    pub async fn send_request(
        &self,
        cx: &Context,
        peer: &Peer,
        method: &str,
        mut params: Value,
        timeout: Duration,
    ) -> Result<Value, BoxError> {
        let list_default_tools = || {
            cx.list_tools()
                .into_iter()
                .filter(|tool| tool.is_active_by_default)
                .map(|tool| tool.spec.name.clone())
                .collect()
        };
        let selected_tools = self.active_tool_names.lock().clone();
        let is_idle = !*self.is_running.borrow();
        params["session"] = json!({
            "cwd": cx.workspace().cwd,
            "model": self.host.get_model_name(),
            "isIdle": is_idle,
            "canAsk": self.host.can_ask(),
            "activeTools": selected_tools.unwrap_or_else(list_default_tools),
        });
        *self.last_used_at.lock() = Instant::now();
        peer.send_request(cx, method, params, timeout).await
    }

    /// Calls a hook other than `gate`. A failure is reported as a warning, and the result is then `null`.
    pub async fn call_hook(&self, cx: &Context, peer: &Peer, hook: &str, params: Value) -> Result<Value, BoxError> {
        if !peer.is_alive() {
            return Ok(Value::Null);
        }
        self.send_request(cx, peer, hook, params, self.host.get_hook_timeout()).await.or_else(|cause| {
            // A peer that has exited has already reported the cause.
            if peer.is_alive() {
                cx.warn(cause.to_string())?;
            }
            Ok(Value::Null)
        })
    }

    pub fn find_peers_with_hook(&self, hook: &str) -> Vec<Arc<Peer>> {
        self.peers.lock().iter().filter(|peer| peer.has_hook(hook)).cloned().collect()
    }

    pub async fn shut_down(&self) {
        let peers = self.peers.lock().clone();
        futures_util::future::join_all(peers.iter().map(|peer| peer.shut_down())).await;
        *self.active_tool_names.lock() = None;
        *self.prompt_queue.lock() = None;
        self.processes.kill_all().await;
    }
}

pub fn format_registration_key(peer: &Peer) -> String {
    format!("{REGISTRATION_PREFIX}{}", peer.name)
}
