//! Reports the results of a child's turns to its parent. A stored cursor into the child's transcript records the
//! progress, so no report is lost in a restart.

use std::collections::HashMap;
use std::sync::Arc;

use agentd_checkpoint::worktree::SNAPSHOT_REF_PREFIX;
use agentd_harness::transcript::History;
use agentd_harness::{BoxError, EntryKind, Part, Prompt, PromptOrigin, truncate_middle};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::ids::SessionId;
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::store::{Batch, Store};

const CURSOR_PREFIX: &str = "child/";
const MAX_REPORT_BYTES: usize = 16 << 10;

pub struct ChildReports {
    store: Store,
    pub sessions: Arc<SessionRegistry>,
    /// The children that a call is waiting for, by id.
    awaited_ids: Mutex<Vec<SessionId>>,
    /// One lock for each child, held from reading its cursor until the next cursor is stored.
    cursor_locks: Mutex<HashMap<SessionId, Arc<tokio::sync::Mutex<()>>>>,
}

impl ChildReports {
    pub fn new(store: Store, sessions: Arc<SessionRegistry>) -> Self {
        Self { store, sessions, awaited_ids: Mutex::default(), cursor_locks: Mutex::default() }
    }

    async fn lock_cursor(&self, child: &SessionEntry) -> tokio::sync::OwnedMutexGuard<()> {
        let cursor_lock = {
            let mut locks = self.cursor_locks.lock();
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(child.id.clone()).or_default().clone()
        };
        cursor_lock.lock_owned().await
    }
}

/// The child's transcript has been reported up to and including the entry `seq`.
#[derive(Serialize, Deserialize)]
struct ReportCursor {
    child: SessionId,
    seq: u64,
}

/// While this guard exists, the child's report is returned to the waiting call instead of being sent as a message.
pub struct ChildWaitGuard {
    reports: Arc<ChildReports>,
    child: Arc<SessionEntry>,
}

impl ChildReports {
    /// Sends the reports that the previous daemon left unsent.
    pub async fn resume_reports(self: Arc<Self>) {
        let mut stale_cursors = Batch::default();
        for cursor in Vec::from_iter(self.store.scan::<ReportCursor>(CURSOR_PREFIX)) {
            let cursor = match cursor {
                Ok(cursor) => cursor,
                Err(error) => {
                    tracing::error!(%error, "cannot read a report cursor, so that child's pending reports are not sent");
                    continue;
                }
            };
            match self.sessions.find_by_id(&cursor.child) {
                Some(child) if child.is_stopped() => {}
                Some(child) => self.clone().send_pending_reports(child).await,
                None => _ = stale_cursors.remove(format_cursor_key(&cursor.child)),
            }
        }
        if !stale_cursors.is_empty() {
            self.store.write_deferred(stale_cursors);
        }
    }

    pub fn remove_cursor(&self, removed: &SessionEntry) {
        if removed.parent().is_some() {
            let mut batch = Batch::default();
            batch.remove(format_cursor_key(&removed.id));
            self.store.write_deferred(batch);
        }
    }

    pub(super) async fn save_cursor(&self, child: &SessionEntry, seq: u64) -> crate::Result<()> {
        let mut batch = Batch::default();
        batch.put(format_cursor_key(&child.id), &ReportCursor { child: child.id.clone(), seq });
        self.store.commit(batch).await
    }

    pub async fn send_pending_reports(self: Arc<Self>, child: Arc<SessionEntry>) {
        if let Err(cause) = self.send_reports(&child).await {
            tracing::warn!(session_id = %child.id, %cause, "cannot send the child's report; it is retried later");
        }
    }

    async fn send_reports(&self, child: &SessionEntry) -> Result<(), BoxError> {
        let _cursor_guard = self.lock_cursor(child).await;
        let Some(parent) = child.parent() else { return Ok(()) };
        if child.is_removed() || self.awaited_ids.lock().contains(&child.id) {
            return Ok(());
        }
        let reported_seq =
            self.store.get::<ReportCursor>(&format_cursor_key(&child.id))?.map_or(0, |cursor| cursor.seq);
        let recipient = self.sessions.find_by_id(&parent).filter(|parent| !parent.is_stopped());
        for (seq, report) in collect_turn_reports(child, &parent, reported_seq)? {
            if let (Some(recipient), Some(report)) = (&recipient, report) {
                self.sessions.acquire_lease(recipient).await?.session.send(report).await?;
            }
            self.save_cursor(child, seq).await?;
        }
        Ok(())
    }
}

impl ChildWaitGuard {
    pub fn new(reports: Arc<ChildReports>, child: Arc<SessionEntry>) -> Self {
        reports.awaited_ids.lock().push(child.id.clone());
        Self { reports, child }
    }

    /// Returns the report of the child's latest turn, and advances the cursor so that it is not also sent as a message.
    pub async fn take_report(self) -> Result<String, BoxError> {
        let Self { reports, child } = &self;
        let _cursor_guard = reports.lock_cursor(child).await;
        let history = History::open(&child.transcript_path())?;
        let report = format_report(child, &history)?;
        reports.save_cursor(child, history.read_last_seq()?).await?;
        Ok(report)
    }
}

impl Drop for ChildWaitGuard {
    fn drop(&mut self) {
        self.reports.awaited_ids.lock().retain(|id| *id != self.child.id);
        // The call may have been interrupted just after the child's end.
        tokio::spawn(self.reports.clone().send_pending_reports(self.child.clone()));
    }
}

/// Returns the sequence number of each turn end after `seq`, with a report if `parent` prompted that turn.
fn collect_turn_reports(child: &SessionEntry, parent: &str, seq: u64) -> Result<Vec<(u64, Option<Prompt>)>, BoxError> {
    let history = History::open(&child.transcript_path())?;
    let mut turns = Vec::new();
    let mut tasks = Vec::new();
    for entry in history.iter_after(seq)? {
        let entry = entry?;
        if let Some((id, PromptOrigin::Agent { session, job, scope })) = entry.get_started_prompt()
            && session == parent
        {
            tasks.push((
                id,
                PromptOrigin::Agent { session: child.id.to_string(), job: job.clone(), scope: scope.clone() },
            ));
        }
        if let EntryKind::TurnEnd { prompts, .. } = &entry.kind {
            let prompt = match tasks.extract_if(.., |(id, _)| prompts.contains(id)).last() {
                Some((_, origin)) => Some(Prompt {
                    text: format_report(child, &history.slice_through(entry.seq)?)?,
                    origin,
                    follow_up: true,
                }),
                None => None,
            };
            turns.push((entry.seq, prompt));
        }
    }
    Ok(turns)
}

fn format_cursor_key(child: &SessionId) -> String {
    format!("{CURSOR_PREFIX}{child}")
}

/// Formats the report of the last turn in `history`.
fn format_report(child: &SessionEntry, history: &History) -> Result<String, BoxError> {
    let mut error = None;
    let mut reply = String::new();
    for entry in history.iter_newest_first() {
        match entry?.kind {
            EntryKind::TurnEnd { error: cause, .. } => _ = error.get_or_insert(cause),
            EntryKind::Assistant { content, .. } => {
                reply = Part::concat_text(&content);
                break;
            }
            EntryKind::User { .. } => break,
            _ => {}
        }
    }
    let outcome = error.flatten().map_or("has finished".into(), |cause| format!("did not finish ({cause})"));
    let name = child.name();
    let mut report = format!("Your child {name} {outcome}.\n{}", truncate_middle(&reply, MAX_REPORT_BYTES));
    let record = child.record();
    if record.has_own_worktree
        && let Some(worktree_name) = record.worktree.as_ref().and_then(|worktree| worktree.root.file_name())
    {
        report += &format!(
            "\n\nIts changes are in its worktree. To take them, run `git diff --binary HEAD...{SNAPSHOT_REF_PREFIX}{} | \
             git apply` at the root of your checkout. The user can instead run `agent apply {name}`.",
            worktree_name.display()
        );
    }
    Ok(report)
}
