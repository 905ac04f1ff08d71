//! Takes a checkpoint before and after each tool call that can write, and reports what a turn changed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agentd_checkpoint::{Author, Progress, Project};
use agentd_harness::tools::resolve_symlinks;
use agentd_harness::{
    ApprovalRequirement, BoxError, Context, Extension, InterruptSource, PromptOrigin, Step, ToolCall, ToolOutput,
    TurnEnd, TurnEndReason, Verdict, async_trait,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, interval_at};

use super::turn_notices::TurnResultNotifier;
use crate::checkpoints::{Checkpoints, format_summary, resolve_project};
use crate::config::SettingsSource;
use crate::ids::{RunId, SessionId};
use crate::sessions::SessionEntry;

/// Below the timeout of a gate. A slower checkpoint continues, and the call waits for it.
const GATE_WAIT_TIMEOUT: Duration = Duration::from_secs(50);
const FIRST_PROGRESS_DELAY: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
const MAX_LISTED_PATHS: usize = 5;

pub struct TurnCheckpoints {
    checkpoints: Arc<Checkpoints>,
    settings: SettingsSource,
    notifier: TurnResultNotifier,
    session_entry: Arc<SessionEntry>,
    turn: Mutex<TurnState>,
}

#[derive(Default)]
struct TurnState {
    /// Set once the store may have an open turn.
    project: Option<Project>,
    is_call_open: bool,
    /// Why no checkpoint can be taken. It is not tried again in the same turn, because a failure can be slow.
    failure: Option<String>,
    is_approved_without_checkpoint: bool,
}

/// The warnings that the user has been shown in this conversation.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Warnings {
    failure: Option<String>,
    omissions: Option<String>,
}

/// What a call can change in the project.
enum WriteScope {
    Anywhere,
    File(PathBuf),
}

impl TurnCheckpoints {
    pub fn new(
        checkpoints: Arc<Checkpoints>,
        settings: SettingsSource,
        notifier: TurnResultNotifier,
        session_entry: Arc<SessionEntry>,
    ) -> Self {
        Self { checkpoints, settings, notifier, session_entry, turn: Mutex::default() }
    }

    fn is_attended(&self) -> bool {
        self.session_entry.is_observed(|_| true)
    }

    /// Returns `None` if the call cannot write, or if checkpoints are turned off.
    fn get_write_scope(&self, cx: &Context, call: &ToolCall) -> Result<Option<WriteScope>, BoxError> {
        let effects = cx.get_tool_effects(&call.name);
        if !effects.can_change_project() || !self.settings.load(&cx.workspace())?.checkpoints.enabled {
            return Ok(None);
        }
        // Other tools run in processes that the turn's sandbox may not cover.
        let is_sandboxed = effects.write || effects.execute;
        if is_sandboxed && cx.is_read_only()? && cx.get_sandbox()?.is_some_and(|sandbox| sandbox.policy.is_some()) {
            return Ok(None);
        }
        Ok(Some(match call.arguments["path"].as_str() {
            Some(path) if effects.write && !effects.execute => WriteScope::File(cx.workspace().resolve_path(path)),
            _ => WriteScope::Anywhere,
        }))
    }

    async fn load_project(&self, cx: &Context) -> Result<Project, BoxError> {
        if let Some(project) = self.turn.lock().project.clone() {
            return Ok(project);
        }
        let workspace = cx.workspace();
        let project = tokio::task::spawn_blocking(move || resolve_project(workspace.checkout_root())).await?;
        Ok(self.turn.lock().project.insert(project).clone())
    }

    /// Awaits a checkpoint, shows its progress if it is slow, and remembers a failure.
    async fn await_checkpoint(
        &self,
        cx: &Context,
        progress: &Progress,
        checkpoint: impl Future<Output = crate::Result<()>>,
    ) -> Result<(), BoxError> {
        let mut checkpoint = std::pin::pin!(checkpoint);
        let mut ticks = interval_at(Instant::now() + FIRST_PROGRESS_DELAY, PROGRESS_INTERVAL);
        let result = loop {
            tokio::select! {
                result = &mut checkpoint => break result,
                _ = ticks.tick() => cx.report_progress(match progress.get_counts() {
                    (_, 0) => "Taking a checkpoint: listing files".into(),
                    (stored_count, total_count) => format!("Taking a checkpoint: {stored_count} of {total_count} files"),
                })?,
            }
        };
        if let Err(error) = result {
            tracing::warn!(%error, "cannot take a checkpoint");
            self.turn.lock().failure =
                Some(format!("No checkpoint can be taken, so changes cannot be undone: {error}"));
        }
        Ok(())
    }

    async fn begin_call(&self, cx: &Context, scope: WriteScope) -> Result<(), BoxError> {
        let project = self.load_project(cx).await?;
        let session_id = &self.session_entry.id;
        let run_id = self.checkpoints.run_ids.lock().get(session_id).cloned();
        let author = Author { session_id: session_id.to_string(), turn_seq: cx.turn_start_seq(), run_id };
        let progress = Arc::new(Progress::default());
        let shared_progress = progress.clone();
        let checkpoint = self.checkpoints.run(move |store, limits| {
            // A path that cannot be resolved makes the tool fail, so its scope does not matter.
            let file = if let WriteScope::File(path) = scope { resolve_symlinks(&path).ok() } else { None };
            store.begin_call(&project, &author, file.as_deref(), limits, &shared_progress)
        });
        self.await_checkpoint(cx, &progress, checkpoint).await
    }

    /// Ends the turn in the store, and reports what it changed.
    async fn record_turn(&self, cx: &Context) -> Result<(), BoxError> {
        let turn = std::mem::take(&mut *self.turn.lock());
        let Some(project) = turn.project else { return Ok(()) };
        let session_id = self.session_entry.id.clone();
        let is_seen = self.is_attended();
        let ended_project = project.clone();
        let result =
            self.checkpoints.run(move |store, limits| store.end_turn(&ended_project, &session_id, is_seen, limits));
        let record = result.await.map_err(|error| format!("The turn's changes cannot be recorded: {error}"))?;
        let Some(record) = record.filter(|record| record.summary != Default::default()) else { return Ok(()) };
        self.notifier.set_changes(record.summary);
        self.report_omissions(cx, project).await?;
        let summary = format_summary(record.summary);
        cx.report_progress(if record.number > 0 { format!("{summary} (turn {})", record.number) } else { summary })
    }

    async fn report_omissions(&self, cx: &Context, project: Project) -> Result<(), BoxError> {
        let paths = self.checkpoints.run(move |store, _| store.list_omitted_files(&project)).await?;
        let mut listing = paths[..paths.len().min(MAX_LISTED_PATHS)].join(", ");
        if paths.len() > MAX_LISTED_PATHS {
            listing += &format!(" and {} more", paths.len() - MAX_LISTED_PATHS);
        }
        let text = format!("Checkpoints omit what is unreadable or too large for `checkpoints.maxBytes`: {listing}");
        if paths.is_empty() { Ok(()) } else { warn_once(cx, |warnings| &mut warnings.omissions, text) }
    }
}

fn warn_once(cx: &Context, select: fn(&mut Warnings) -> &mut Option<String>, text: String) -> Result<(), BoxError> {
    let mut warnings: Warnings = cx.load_state()?.unwrap_or_default();
    if select(&mut warnings).replace(text.clone()).as_ref() == Some(&text) {
        return Ok(());
    }
    cx.save_state(Some(&warnings))?;
    cx.warn(text)
}

#[async_trait]
impl Extension for TurnCheckpoints {
    fn name(&self) -> &str {
        "checkpoints"
    }

    /// The state lists the warnings that the user has seen.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        source == self.name()
    }

    async fn stop(&self) {
        self.checkpoints.run_ids.lock().remove(&self.session_entry.id);
    }

    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        *self.turn.lock() = TurnState::default();
        let mut run_ids = self.checkpoints.run_ids.lock();
        let run_id = match cx.origin() {
            PromptOrigin::Agent { session, job: Some(_), .. } => {
                run_ids.get(&SessionId::from(session.as_str())).cloned()
            }
            origin => RunId::from_origin(&origin).map(|run_id| run_id.to_string()),
        };
        match run_id {
            Some(run_id) => run_ids.insert(self.session_entry.id.clone(), run_id),
            None => run_ids.remove(&self.session_entry.id),
        };
        Ok(())
    }

    /// Tells the model of the changes that the user has reverted or restored.
    async fn before_step(&self, cx: &Context, _: &mut Step) -> Result<(), BoxError> {
        let notes = self.session_entry.record().pending_notes;
        if !notes.is_empty() {
            cx.add_context(notes.join("\n\n"))?;
            self.session_entry.update(|record| record.pending_notes.retain(|note| !notes.contains(note))).await?;
        }
        Ok(())
    }

    /// An unattended write without a checkpoint needs approval.
    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        let is_rechecking = cx.is_rechecking_after_approval();
        if is_rechecking {
            // The turn may have begun before a restart, and must still be ended.
            self.load_project(cx).await?;
        }
        let is_decided = {
            let turn = self.turn.lock();
            turn.is_approved_without_checkpoint || turn.project.is_some() && turn.failure.is_none() && !is_rechecking
        };
        if is_decided || self.is_attended() && !is_rechecking || self.get_write_scope(cx, call)?.is_none() {
            return Ok(Verdict::Allow);
        }
        if self.turn.lock().failure.is_none() {
            let project = self.load_project(cx).await?;
            let progress = Arc::new(Progress::default());
            let shared_progress = progress.clone();
            let checkpoint =
                self.checkpoints.run(move |store, limits| store.prepare(&project, limits, &shared_progress));
            let wait = tokio::time::timeout(GATE_WAIT_TIMEOUT, self.await_checkpoint(cx, &progress, checkpoint));
            wait.await.unwrap_or(Ok(()))?;
        }
        let failure = self.turn.lock().failure.clone();
        Ok(failure
            .map_or(Verdict::Allow, |reason| Verdict::Confirm(ApprovalRequirement { reason, ..Default::default() })))
    }

    async fn before_tool(&self, cx: &Context, call: &ToolCall) -> Result<(), BoxError> {
        let Some(scope) = self.get_write_scope(cx, call)? else { return Ok(()) };
        if self.turn.lock().failure.is_some() {
            self.turn.lock().is_approved_without_checkpoint |= cx.is_rechecking_after_approval();
        } else {
            self.begin_call(cx, scope).await?;
        }
        let mut turn = self.turn.lock();
        turn.is_call_open = turn.failure.is_none();
        let Some(failure) = turn.failure.clone().filter(|_| !turn.is_approved_without_checkpoint) else {
            return Ok(());
        };
        drop(turn);
        if self.is_attended() {
            return warn_once(cx, |warnings| &mut warnings.failure, failure);
        }
        Err(format!("This did not run, because it needs the user's approval. {failure}").into())
    }

    async fn after_tool(&self, _: &Context, _: &ToolCall, _: &mut ToolOutput) -> Result<(), BoxError> {
        let project = {
            let mut turn = self.turn.lock();
            if std::mem::take(&mut turn.is_call_open) { turn.project.clone() } else { None }
        };
        let Some(project) = project else { return Ok(()) };
        let session_id = self.session_entry.id.clone();
        let result = self.checkpoints.run(move |store, limits| store.end_call(&project, &session_id, limits)).await;
        Ok(result.map_err(|error| format!("The call's changes cannot be recorded: {error}"))?)
    }

    async fn on_turn_end(&self, cx: &Context, end: TurnEnd<'_>) -> Result<(), BoxError> {
        if end.reason == (TurnEndReason::Interrupted { source: InterruptSource::Crash }) {
            let project = self.load_project(cx).await?;
            let session_id = self.session_entry.id.clone();
            if let Err(error) = self.checkpoints.run(move |store, _| store.mark_crashed(&project, &session_id)).await {
                tracing::warn!(%error, "cannot note the crash in the checkpoint store");
            }
        }
        self.record_turn(cx).await?;
        // A run's figures include those of its child agents.
        let run_id = self.checkpoints.run_ids.lock().get(&self.session_entry.id).cloned();
        if let Some(run_id) = run_id
            && self.session_entry.record().has_children
            && let Some(summary) = self.checkpoints.summarize_runs(Some(run_id)).await?.into_values().next()
        {
            self.notifier.set_changes(summary);
        }
        Ok(())
    }
}
