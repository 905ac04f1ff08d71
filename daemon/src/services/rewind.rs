//! Restores a session's files and conversation to their state before an earlier prompt.

use std::sync::Arc;

use agentd_checkpoint::{Outcome, PatchDetail};
use agentd_harness::transcript::{History, RewindPoint};
use agentd_harness::{Admission, Extension, Prompt, Rewind, Session};

use super::rewind_note::{build_difference_note, build_undo_note};
use crate::Result;
use crate::checkpoints::{Checkpoints, format_summary};
use crate::sessions::{SessionEntry, SessionRegistry};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RewindScope {
    Both,
    Files,
    Conversation,
}

#[derive(Clone, Copy)]
pub struct RewindOptions {
    pub seq: u64,
    pub scope: RewindScope,
    /// Whether files with conflicting later edits are overwritten.
    pub force: bool,
}

pub struct RewindResult {
    pub point: RewindPoint,
    pub restored_files: Vec<String>,
    /// What could not be restored, and why.
    pub warnings: Vec<String>,
}

pub struct RewindService {
    pub sessions: Arc<SessionRegistry>,
    pub checkpoints: Arc<Checkpoints>,
}

/// Keeps every prompt in the queue.
struct PromptDeferrer;

impl Extension for PromptDeferrer {
    fn name(&self) -> &str {
        "rewind"
    }

    fn admit_prompt(&self, _: &Prompt) -> Admission {
        Admission::Defer
    }
}

impl RewindService {
    /// Returns the session's latest `limit` rewind points, newest first.
    pub async fn list_points(&self, session_entry: &SessionEntry, limit: usize) -> Result<Vec<RewindPoint>> {
        let path = session_entry.transcript_path();
        let read_points = move || History::open(&path)?.iter_rewind_points().take(limit).collect::<Result<_, _>>();
        Ok(tokio::task::spawn_blocking(read_points).await??)
    }

    /// A stopped session stays stopped, because resuming it would run its queued prompts before the rewind.
    pub async fn rewind(&self, session_entry: &Arc<SessionEntry>, options: RewindOptions) -> Result<RewindResult> {
        let lifecycle_guard = session_entry.lifecycle_lock.lock().await;
        if !session_entry.is_stopped() || session_entry.is_removed() {
            drop(lifecycle_guard);
            let lease = self.sessions.acquire_lease(session_entry).await?;
            return self.rewind_session(session_entry, &lease.session, options).await;
        }
        let session = self.start_stopped_session(session_entry).await?;
        let result = self.rewind_session(session_entry, &session, options).await;
        session.stop("the session was stopped").await;
        result
    }

    /// The caller must hold `lifecycle_lock` until it has stopped the returned session.
    async fn start_stopped_session(&self, session_entry: &Arc<SessionEntry>) -> Result<Session> {
        let sessions = self.sessions.clone();
        let session_entry = session_entry.clone();
        let start_session = move || {
            // A missing transcript must be reported, not recreated.
            History::open(&session_entry.transcript_path())?;
            Ok(sessions.create_builder(&session_entry)?.extension(PromptDeferrer).start()?)
        };
        tokio::task::spawn_blocking(start_session).await?
    }

    async fn rewind_session(
        &self,
        session_entry: &Arc<SessionEntry>,
        session: &Session,
        RewindOptions { seq, scope, force }: RewindOptions,
    ) -> Result<RewindResult> {
        let rewind = session.begin_rewind(seq).await?;
        let point = rewind.point().clone();
        if scope != RewindScope::Files {
            rewind.validate_conversation()?;
        }
        let mut outcome = None;
        if scope != RewindScope::Conversation {
            outcome = self.checkpoints.undo_from(session_entry, point.seq, force).await?;
        }
        let has_restored_files = outcome.is_some();
        let result = self.complete_rewind(session_entry, session, &rewind, scope, outcome).await;
        tracing::info!(session_id = %session_entry.id, seq = point.seq, is_complete = result.is_ok(), "rewind ended");
        match result {
            Err(error) if has_restored_files => Err(error.kind.with_message(format_args!(
                "the files were restored, but the rewind did not finish: {error}; repeat it, or run `agent redo`"
            ))),
            result => result,
        }
    }

    /// Records the rewind in the transcript. `outcome` is the result of restoring the files, if any changed.
    async fn complete_rewind(
        &self,
        session_entry: &Arc<SessionEntry>,
        session: &Session,
        rewind: &Rewind,
        scope: RewindScope,
        outcome: Option<Outcome>,
    ) -> Result<RewindResult> {
        let mut result =
            RewindResult { point: rewind.point().clone(), restored_files: Vec::new(), warnings: Vec::new() };
        let seq = result.point.seq;
        let mut notice = None;
        if let Some(Outcome { record, warnings }) = outcome {
            notice = Some(format!("Restored the files to before #{seq}: {}", format_summary(record.summary)));
            if scope == RewindScope::Files {
                rewind.add_context(build_undo_note(&self.checkpoints, record.clone()).await?)?;
            }
            let diff = self.checkpoints.run(move |store, _| store.build_diff(&[record], PatchDetail::None)).await?;
            result.restored_files = diff.files.into_iter().map(|file| file.path).collect();
            result.warnings = warnings;
        }
        if scope == RewindScope::Files {
            notice.get_or_insert(format!("No file was restored: no change from #{seq} on is left to undo."));
        } else {
            let note = build_difference_note(&self.checkpoints, session_entry, session.attach().history, seq).await?;
            rewind.restore_conversation(note).await?;
        }
        if let Some(notice) = notice {
            rewind.report_progress(notice).await?;
        }
        Ok(result)
    }
}
