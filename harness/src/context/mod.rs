//! The API through which a tool, command or hook reads its turn and changes its session.
//!
//! This module has the identity and control of the turn. Each submodule adds one group of methods.

mod model_requests;
mod output;
mod state;
mod structured_output;
mod tools;
mod transcript;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::Secrets;
use crate::session::Turn;
use crate::{BoxError, EntryKind, PromptId, PromptOrigin, TurnError, Workspace};

/// An extension's handle on the running turn. Its writes are durable when the turn ends, or after [`Self::sync`].
#[derive(Clone)]
pub struct Context {
    pub(crate) turn: Arc<Turn>,
    /// The name of the extension that holds this handle.
    pub(crate) source: Arc<str>,
    /// Whether the current tool call may run outside the sandbox.
    pub(crate) unconfined: bool,
}

impl Context {
    /// Returns the session's directory and environment.
    pub fn workspace(&self) -> Workspace {
        self.turn.shared.workspace()
    }

    /// Returns the API keys that must not appear in processes or output.
    pub fn get_secrets(&self) -> Secrets {
        self.turn.shared.secrets()
    }

    /// Returns the sender of the latest prompt of this turn.
    pub fn origin(&self) -> PromptOrigin {
        self.turn.record.lock().origins.last().cloned().unwrap_or(PromptOrigin::User)
    }

    /// Returns the sender of each prompt of this turn, oldest first.
    pub fn origins(&self) -> Vec<PromptOrigin> {
        self.turn.record.lock().origins.clone()
    }

    /// Returns the id of the prompt that started this turn.
    pub fn prompt_id(&self) -> PromptId {
        self.turn.record.lock().prompts[0].0
    }

    /// Returns the sequence number of the first entry of this turn.
    pub fn turn_start_seq(&self) -> u64 {
        self.turn.start_seq
    }

    /// Whether this context belongs to background work, which no prompt requested.
    pub fn is_background(&self) -> bool {
        self.turn.is_background
    }

    /// Whether the session has a command called `name`.
    pub fn has_command(&self, name: &str) -> bool {
        self.turn.shared.list_commands().any(|(_, command)| command.name == name)
    }

    /// Returns this context under the name `source`, for an extension that hosts several others.
    pub fn with_source(&self, source: &str) -> Self {
        Self { source: source.into(), ..self.clone() }
    }

    /// Sleeps for `duration`. Time that the turn spends waiting for the user does not count.
    pub async fn sleep_active_time(&self, mut duration: Duration) {
        let mut is_waiting = self.turn.is_waiting.subscribe();
        loop {
            // The turn owns the sender, so the channel cannot close.
            let _ = is_waiting.wait_for(|waiting| !waiting).await;
            let started_at = Instant::now();
            if tokio::time::timeout(duration, is_waiting.wait_for(|waiting| *waiting)).await.is_err() {
                return;
            }
            duration = duration.saturating_sub(started_at.elapsed());
        }
    }

    /// Awaits `future`, and counts that time as waiting for the user. See [`Self::sleep_active_time`].
    pub async fn wait_for_user<T>(&self, future: impl Future<Output = T>) -> T {
        self.turn.is_waiting.send_replace(true);
        let result = future.await;
        self.turn.is_waiting.send_replace(false);
        result
    }

    /// Ends the turn with `error` immediately. Any task can call this method.
    pub fn fail_turn(&self, error: TurnError) {
        self.turn.failure.send_replace(Some(error));
    }

    /// Appends an entry to the transcript.
    fn append(&self, body: EntryKind) -> Result<(), BoxError> {
        self.turn.shared.journal.append(body)?;
        Ok(())
    }
}
