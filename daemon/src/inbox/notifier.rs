//! Announces inbox items on the desktop and to `notify.command`. A failed announcement is only logged.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::{Workspace, truncate_middle};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{Inbox, InboxItem};
use crate::config::{self, SettingsSource};
use crate::ids::JobId;
use crate::store::Batch;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// A burst of items within this interval produces one desktop notification.
const MIN_POPUP_INTERVAL: Duration = Duration::from_secs(3);

impl Inbox {
    /// Sends pending announcements one at a time, including those left by the previous daemon process. Never returns.
    pub async fn run_notifier(
        self: Arc<Self>,
        settings: SettingsSource,
        get_job_workspace: impl Fn(&JobId) -> Option<Workspace>,
    ) {
        let mut last_popup_at = None::<Instant>;
        loop {
            let is_pending = |item: &&InboxItem| item.announced_at.is_none();
            let next = self.items.lock().values().filter(is_pending).min_by_key(|item| item.time).cloned();
            let Some(item) = next else {
                self.announcement_signal.notified().await;
                continue;
            };
            let session_entry = item.notification.session.as_ref().and_then(|id| self.sessions.find_by_id(id));
            // If the session's workspace cannot be loaded, the job's or the fallback workspace is used.
            let workspace = session_entry.as_ref().and_then(|session_entry| session_entry.load_workspace().ok());
            let workspace = workspace
                .or_else(|| get_job_workspace(item.notification.job.as_ref()?.as_job_id()?))
                .unwrap_or_else(build_fallback_workspace);
            let name = session_entry.map(|session_entry| session_entry.name());
            let Ok(notify) = config::load_notify_settings(&settings, &workspace) else {
                // The settings are unreadable, so the announcement stays pending until they are fixed.
                tokio::time::sleep(MIN_POPUP_INTERVAL).await;
                continue;
            };
            if notify.desktop != Some(false) && last_popup_at.is_none_or(|time| time.elapsed() > MIN_POPUP_INTERVAL) {
                let title = format!("agentd: {}", name.as_deref().unwrap_or("a job"));
                if let Some(command) =
                    build_popup_command(&workspace, &title, &truncate_middle(&item.notification.text, 300))
                {
                    last_popup_at = Some(Instant::now());
                    // Many desktops have no notification program, so a failure is not a warning.
                    if let Err(cause) = run_command(command, &workspace, String::new()).await {
                        tracing::debug!(item_id = %item.id, %cause, "the desktop notification failed");
                    }
                }
            }
            if let Some(command_line) = notify.command {
                let InboxItem { id, notification, count, time, .. } = &item;
                let data = json!({
                    "id": id, "kind": notification.kind, "session": name, "job": notification.job, "text": notification.text,
                    "count": count, "time": format!("{time:.3}"),
                });
                let mut command = Command::new("/bin/sh");
                command.args(["-c", &command_line]);
                if let Err(cause) = run_command(command, &workspace, format!("{data}\n")).await {
                    tracing::warn!(item_id = %item.id, %cause, "`notify.command` failed");
                }
            }
            self.mark_announced(&item);
            tokio::task::yield_now().await;
        }
    }

    fn mark_announced(&self, announced_item: &InboxItem) {
        let mut items = self.items.lock();
        let mut batch = Batch::default();
        if let Some(item) =
            items.get_mut(&announced_item.id).filter(|item| item.notification.text == announced_item.notification.text)
        {
            item.announced_at = Some(jiff::Timestamp::now());
            batch.put(item.format_key(), item);
            self.store.write_batched(batch);
        }
    }
}

/// Returns the workspace for an item that has neither a session's nor a job's workspace.
fn build_fallback_workspace() -> Workspace {
    Workspace { cwd: "/".into(), ..Workspace::of_this_process().unwrap_or_else(|_| Workspace::new("/")) }
}

/// Returns `None` if there is no desktop. `title` and `text` are passed as arguments, and never parsed as a script.
fn build_popup_command(workspace: &Workspace, title: &str, text: &str) -> Option<Command> {
    if cfg!(target_os = "macos") {
        let script = "on run argv\ndisplay notification (item 2 of argv) with title (item 1 of argv)\nend run";
        let mut command = Command::new("osascript");
        command.args(["-e", script, "--", title, text]);
        return Some(command);
    }
    ["DBUS_SESSION_BUS_ADDRESS", "WAYLAND_DISPLAY", "DISPLAY"].iter().find_map(|name| workspace.get_variable(name))?;
    let mut command = Command::new("notify-send");
    command.args(["--app-name=agentd", "--", title, &text.replace('&', "&amp;").replace('<', "&lt;")]);
    Some(command)
}

async fn run_command(mut command: Command, workspace: &Workspace, input: String) -> std::io::Result<()> {
    command.current_dir(if workspace.cwd.is_dir() { &workspace.cwd } else { std::path::Path::new("/") });
    command.env_clear().envs(&*workspace.env).stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
    let mut child = command.spawn()?;
    let process_group_id = child.id().and_then(|id| rustix::process::Pid::from_raw(id as i32));
    let completion = tokio::time::timeout(COMMAND_TIMEOUT, async {
        if let Some(mut stdin) = child.stdin.take() {
            // The write may fail, because the command is not required to read its input.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait().await
    });
    match completion.await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(result) => Err(std::io::Error::other(result?.to_string())),
        Err(_) => {
            if let Some(process_group_id) = process_group_id {
                // The process group may have exited since the timeout.
                let _ = rustix::process::kill_process_group(process_group_id, rustix::process::Signal::KILL);
            }
            Err(std::io::Error::other(format!("the command timed out after {COMMAND_TIMEOUT:?}")))
        }
    }
}
