//! Lists worktrees, and applies or discards their work.

use std::sync::Arc;

use agentd_checkpoint::worktree::Snapshot;
use agentd_checkpoint::{Author, Outcome};
use agentd_harness::Status;
use jiff::Timestamp;

use super::SessionRemover;
use super::worktree_cleanup::REF_RETENTION;
use crate::checkpoints::Checkpoints;
use crate::features::children::SessionTerminator;
use crate::scheduler::Scheduler;
use crate::sessions::SessionRegistry;
use crate::worktrees::{WorktreeGuard, WorktreeRecord, Worktrees};
use crate::{ErrorKind, Result};

pub struct WorktreeService {
    pub worktrees: Arc<Worktrees>,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub checkpoints: Arc<Checkpoints>,
    pub remover: Arc<SessionRemover>,
}

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum WorktreeStatus {
    /// A turn is running in the worktree.
    Active,
    Unchanged,
    Unapplied,
    Applied,
    Discarded,
    /// The repository cannot be read.
    Unavailable,
}

/// A worktree as `agent worktrees` shows it.
pub struct WorktreeView {
    pub record: WorktreeRecord,
    pub status: WorktreeStatus,
    pub has_checkout: bool,
}

impl WorktreeService {
    pub async fn list_worktrees(&self) -> Result<Vec<WorktreeView>> {
        let mut views = Vec::new();
        for record in self.worktrees.list_records()? {
            let Some(guard) = self.worktrees.lock(record.worktree.name()).await? else { continue };
            let status = self.compute_status(&guard).await.unwrap_or_else(|error| {
                tracing::warn!(worktree = record.worktree.name(), %error, "cannot inspect the worktree");
                WorktreeStatus::Unavailable
            });
            let has_checkout = guard.run_blocking(|worktree| Ok(worktree.has_checkout())).await?;
            views.push(WorktreeView { record, status, has_checkout });
        }
        Ok(views)
    }

    /// Merges what the worktree has changed since its last apply. Returns `None` if that is nothing, and warnings.
    pub async fn apply_worktree(&self, target: &str, force: bool) -> Result<(Option<Outcome>, Vec<String>)> {
        let record = self.find_record(target)?;
        // A worktree that was created from another one is applied to that one, for as long as it has a record.
        let source_lease = self.worktrees.acquire_lease(&record.source_root).await?;
        let destination = if source_lease.is_some() { &record.source_root } else { &record.worktree.repository.root };
        let mut guard = self.lock_idle_worktree(&record).await?;
        let Snapshot { commit, nested_repositories, .. } =
            guard.run_blocking(|worktree| worktree.take_snapshot()).await?;
        let warnings = nested_repositories.iter().map(|path| {
            format!("{} is another git repository, so it is not applied", record.worktree.root.join(path).display())
        });
        let warnings = Vec::from_iter(warnings);
        let base =
            self.checkpoints.find_applied_label(&record.session_id).await?.unwrap_or(record.worktree.base.clone());
        let result = commit.clone();
        let updates = guard.run_blocking(move |worktree| worktree.read_updates(&base, &result)).await?;
        if updates.is_empty() {
            return Ok((None, warnings));
        }
        let author = Author { session_id: record.session_id.to_string(), run_id: record.run_id.clone(), turn_seq: 0 };
        let outcome = self.checkpoints.apply(destination.clone(), author, commit, updates, force).await?;
        tracing::info!(
            worktree = record.worktree.name(),
            file_count = outcome.record.summary.file_count,
            "worktree applied"
        );
        guard.record.is_discarded = false;
        guard.record.retained_until = Some(Timestamp::now() + REF_RETENTION);
        // The files have changed, so the apply is reported as a success in any case.
        if let Err(error) = self.worktrees.save_record(&guard.record).await {
            tracing::warn!(worktree = record.worktree.name(), %error, "cannot extend the retention of the worktree");
        }
        self.worktrees.request_cleanup(&record.worktree.root);
        Ok((Some(outcome), warnings))
    }

    /// Stops the worktree's sessions, saves its work under a ref, and deletes its checkout and branch.
    pub async fn discard_worktree(&self, target: &str) -> Result<WorktreeView> {
        let record = self.find_record(target)?;
        // The guard is not held meanwhile, because a session that is being loaded waits for it and cannot be stopped.
        drop(self.lock_idle_worktree(&record).await?);
        for session_entry in self.worktrees.list_sessions(record.worktree.name()) {
            self.remover.stop_session_tree(&session_entry).await?;
        }
        let mut guard = self.lock_idle_worktree(&record).await?;
        if guard.is_leased() {
            return Err(ErrorKind::NotReady.with_message(format_args!(
                "a session that was in the worktree {} is still loaded; stop it, or try again in a minute",
                record.worktree.root.display()
            )));
        }
        guard.run_blocking(|worktree| worktree.delete_branch(&worktree.remove_checkout()?)).await?;
        guard.record.is_discarded = true;
        guard.record.retained_until = Some(Timestamp::now() + REF_RETENTION);
        self.worktrees.save_record(&guard.record).await?;
        tracing::info!(worktree = record.worktree.name(), "worktree discarded");
        Ok(WorktreeView { record: guard.record, status: WorktreeStatus::Discarded, has_checkout: false })
    }

    /// Whether the last apply that is not undone had the files of `snapshot`.
    pub(super) async fn is_applied(&self, guard: &WorktreeGuard, snapshot: &Snapshot) -> Result<bool> {
        let Some(label) = self.checkpoints.find_applied_label(&guard.record.session_id).await? else {
            return Ok(false);
        };
        let commit = snapshot.commit.clone();
        guard.run_blocking(move |worktree| worktree.have_same_files(&label, &commit)).await
    }

    async fn compute_status(&self, guard: &WorktreeGuard) -> Result<WorktreeStatus> {
        if guard.record.is_discarded {
            return Ok(WorktreeStatus::Discarded);
        }
        if self.find_working_session(&guard.record).is_some() {
            return Ok(WorktreeStatus::Active);
        }
        let snapshot = guard.run_blocking(|worktree| worktree.take_snapshot()).await?;
        Ok(match (self.is_applied(guard, &snapshot).await?, snapshot.has_changes) {
            (true, _) => WorktreeStatus::Applied,
            (false, true) => WorktreeStatus::Unapplied,
            (false, false) => WorktreeStatus::Unchanged,
        })
    }

    /// `target` is a run id, a branch, a session, the name of a removed session, or a job, in that order of precedence.
    fn find_record(&self, target: &str) -> Result<WorktreeRecord> {
        let records = self.worktrees.list_records()?;
        let find =
            |predicate: &dyn Fn(&WorktreeRecord) -> bool| records.iter().find(|record| predicate(record)).cloned();
        let find_run = |run_id: &str| find(&|record| record.run_id.as_deref() == Some(run_id));
        let record = find_run(target).or_else(|| find(&|record| record.worktree.format_branch() == target));
        let record = record.or_else(|| match self.sessions.find(target) {
            Ok(session_entry) => find(&|record| session_entry.cwd().starts_with(&record.worktree.root))
                .or_else(|| find(&|record| record.session_id == session_entry.id)),
            // The error below covers an unknown session and an unknown job.
            Err(_) => find(&|record| record.session_name == target || *record.session_id == *target).or_else(|| {
                let job = self.scheduler.find_job(target).ok()?;
                find_run(&format!("{}-{}", job.id, job.run_count))
            }),
        });
        record.ok_or_else(|| {
            ErrorKind::NotFound.with_message(format_args!(
                "`{target}` has no worktree; `agent worktrees` lists those that exist, and `--worktree` creates one"
            ))
        })
    }

    /// Fails while a turn runs in the worktree, since its work is incomplete.
    async fn lock_idle_worktree(&self, record: &WorktreeRecord) -> Result<WorktreeGuard> {
        let guard = self.worktrees.lock(record.worktree.name()).await?;
        if let Some(name) = self.find_working_session(record) {
            return Err(ErrorKind::NotReady.with_message(format_args!(
                "the session {name} is still working in that worktree; run `agent wait {name}` or `agent interrupt {name}`"
            )));
        }
        guard.ok_or_else(|| {
            ErrorKind::NotFound
                .with_message(format_args!("the worktree {} has expired", record.worktree.format_branch()))
        })
    }

    fn find_working_session(&self, record: &WorktreeRecord) -> Option<String> {
        let mut views = self.sessions.list_loaded().into_iter().map(|session_entry| session_entry.to_view());
        let working = views.find(|view| {
            matches!(view.status, Status::Running | Status::Waiting(_))
                && view.record.cwd.starts_with(&record.worktree.root)
        });
        working.map(|view| view.record.name)
    }
}
