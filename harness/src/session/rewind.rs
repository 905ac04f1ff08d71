//! Returns the context to its state before an earlier prompt, by appending one entry that holds that state.

use std::sync::atomic::Ordering;

use super::actor::Request;
use super::{Session, SessionError, Turn, adaptations};
use crate::conversation::Conversation;
use crate::transcript::{History, RewindPoint, TranscriptError};
use crate::{EntryKind, Level, PromptOrigin, Status};

const SOURCE: &str = "rewind";
const MAX_EXCERPT_BYTES: usize = 200;

/// A rewind that has been validated and has changed nothing yet. No turn starts until it is dropped, so that its holder
/// can first restore other state, such as files.
pub struct Rewind {
    pause: QueuePause,
    point: RewindPoint,
    /// The conversation before `point`, or `None` if an earlier rewind has discarded `point`.
    earlier: Option<Conversation>,
}

/// Defers the session's prompts until it is dropped.
pub(super) struct QueuePause(Session);

impl QueuePause {
    /// Only the actor may call this function, because it must first check that no turn is running.
    pub fn acquire(session: Session) -> Result<Self, SessionError> {
        if session.shared.is_queue_paused.swap(true, Ordering::AcqRel) {
            return Err(SessionError::RewindInProgress);
        }
        Ok(Self(session))
    }
}

impl Drop for QueuePause {
    fn drop(&mut self) {
        let session = self.0.clone();
        session.shared.is_queue_paused.store(false, Ordering::Release);
        if session.get_stats().queued_count > 0 {
            // The call fails only if the session has stopped, and its queue then stays in the transcript.
            tokio::spawn(async move { session.recheck_queue().await });
        }
    }
}

impl Session {
    /// Prepares a rewind to the prompt whose entry or id is `seq`. Fails while a turn is running.
    pub async fn begin_rewind(&self, seq: u64) -> Result<Rewind, SessionError> {
        let pause = self.call_actor(|reply| Request::PauseQueue(self.clone(), reply)).await??;
        let history = self.attach().history;
        let storage = history.storage().clone();
        let loaded = tokio::task::spawn_blocking(move || load_point(&history, seq)).await;
        let (point, earlier) = loaded.map_err(|error| storage.wrap_error(error.into()))??;
        Ok(Rewind { pause, point, earlier })
    }
}

impl Rewind {
    /// Returns the prompt that the session is rewound to.
    pub fn point(&self) -> &RewindPoint {
        &self.point
    }

    /// Checks that [`Self::restore_conversation`] can restore the conversation.
    pub fn validate_conversation(&self) -> Result<(), SessionError> {
        self.get_earlier_conversation().map(drop)
    }

    /// Whether the saved state of a source whose name starts with `prefix` was different before the prompt.
    pub fn has_state_changed(&self, prefix: &str) -> bool {
        let Some(earlier) = &self.earlier else { return false };
        let journal = self.pause.0.shared.journal.lock();
        let [earlier_states, current_states] = [earlier, &journal.conversation]
            .map(|conversation| conversation.state.states.iter().filter(|(source, _)| source.starts_with(prefix)));
        earlier_states.ne(current_states)
    }

    /// Restores the conversation, and returns once that is on disk. The model receives `note` after the restored
    /// messages.
    pub async fn restore_conversation(&self, note: Option<String>) -> Result<(), SessionError> {
        let earlier = self.get_earlier_conversation()?;
        let shared = &self.pause.0.shared;
        let turn = Turn::new(shared.clone(), vec![(0, PromptOrigin::User)], 0, None);
        for extension in &shared.extensions {
            if let Err(error) = extension.before_rewind(&turn.create_context(extension.name()), self).await {
                self.append_notice(Level::Warning, error.to_string())?;
            }
        }
        let is_kept = |source: &str| {
            source == adaptations::STATE_SOURCE
                || shared.extensions.iter().any(|extension| extension.keeps_state_on_rewind(source))
        };
        // The directory or the instruction files may have changed since the prompt.
        let sections = shared.build_system_sections();
        let excerpt = &self.point.text[..self.point.text.floor_char_boundary(MAX_EXCERPT_BYTES)];
        self.append_entry(|current| {
            let restored = current.build_rewound(earlier.clone(), is_kept, &sections, note);
            restored.into_rewind_entry(self.point.seq, excerpt.into())
        })?;
        Ok(shared.journal.sync().await?)
    }

    /// Gives the model `text` at the end of the conversation.
    pub fn add_context(&self, text: String) -> Result<(), SessionError> {
        self.append_entry(|_| EntryKind::Context { source: SOURCE.into(), text, is_request: false })
    }

    /// Shows `text` to the user, and returns once every entry is on disk.
    pub async fn report_progress(&self, text: String) -> Result<(), SessionError> {
        self.append_notice(Level::Progress, text)?;
        Ok(self.pause.0.shared.journal.sync().await?)
    }

    fn get_earlier_conversation(&self) -> Result<&Conversation, SessionError> {
        self.earlier.as_ref().ok_or(SessionError::AlreadyRewound(self.point.seq))
    }

    fn append_notice(&self, level: Level, text: String) -> Result<(), SessionError> {
        self.append_entry(|_| EntryKind::Notice { level, text, choices: Vec::new() })
    }

    /// Fails if the session has stopped, because another session may then own the transcript.
    fn append_entry(&self, build_entry: impl FnOnce(&Conversation) -> EntryKind) -> Result<(), SessionError> {
        let mut journal = self.pause.0.shared.journal.lock();
        if journal.get_stats().status == Status::Stopped {
            return Err(SessionError::Stopped);
        }
        let entry = build_entry(&journal.conversation);
        journal.append(entry)?;
        Ok(())
    }
}

/// Returns the point `seq`, with the conversation before it if the point is on the current branch.
fn load_point(history: &History, seq: u64) -> Result<(RewindPoint, Option<Conversation>), SessionError> {
    let Some(point) = find_point(history.iter_rewind_points(), seq)? else {
        let point = find_point(history.iter_all_rewind_points(), seq)?;
        return Ok((point.ok_or(SessionError::UnknownRewindPoint(seq))?, None));
    };
    let earlier = history.rebuild_conversation_before(point.seq)?;
    // No provider accepts a history with a call that has no result.
    if !earlier.pending_calls.is_empty() {
        return Err(SessionError::UnknownRewindPoint(seq));
    }
    Ok((point, Some(earlier)))
}

/// `points` is newest first.
fn find_point(
    points: impl Iterator<Item = Result<RewindPoint, TranscriptError>>,
    seq: u64,
) -> Result<Option<RewindPoint>, TranscriptError> {
    for point in points {
        let point = point?;
        if point.seq == seq || point.prompt_id == seq {
            return Ok(Some(point));
        }
        if point.seq < seq {
            break;
        }
    }
    Ok(None)
}
