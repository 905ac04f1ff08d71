//! Bounds the disk use of worktrees. Removing a checkout saves its work first, and a ref with unapplied work is kept.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::WorktreeService;
use crate::Result;
use crate::worktrees::{WorktreeGuard, WorktreeRecord};

/// Beyond this number, the least recently used checkouts are removed.
const MAX_CHECKOUTS: usize = 20;
const CHECKOUT_IDLE_TIMEOUT: SignedDuration = SignedDuration::from_hours(7 * 24);
/// How long the refs of applied or discarded work outlive the worktree's sessions.
pub(super) const REF_RETENTION: SignedDuration = SignedDuration::from_hours(14 * 24);
const FULL_SWEEP_INTERVAL: Duration = Duration::from_hours(1);

impl WorktreeService {
    /// Inspects every worktree at start-up and then periodically, and single worktrees on request.
    pub async fn run_cleanup(self: Arc<Self>) {
        let mut full_sweeps = tokio::time::interval(FULL_SWEEP_INTERVAL);
        loop {
            let requested_names = tokio::select! {
                _ = full_sweeps.tick() => None,
                names = self.worktrees.wait_for_cleanup_requests() => Some(names),
            };
            if let Err(error) = self.sweep_worktrees(requested_names).await {
                tracing::warn!(%error, "cannot list the worktrees to clean up");
            }
        }
    }

    /// Inspects the worktrees in `requested_names`, or all if it is `None`, and those over a limit.
    async fn sweep_worktrees(self: &Arc<Self>, requested_names: Option<BTreeSet<String>>) -> Result<()> {
        let service = self.clone();
        for (name, is_over_limit) in tokio::task::spawn_blocking(move || service.check_limits()).await?? {
            let is_requested = requested_names.as_ref().is_none_or(|names| names.contains(&name));
            if (is_requested || is_over_limit)
                && !self.sessions.is_closing()
                && let Err(error) = self.clean_up_worktree(&name, is_over_limit).await
            {
                tracing::warn!(worktree = name, %error, "cannot clean up the worktree, so it is kept");
            }
        }
        Ok(())
    }

    /// Returns each worktree's name, and whether its checkout exceeds the limit on age or count. Blocks.
    fn check_limits(&self) -> Result<Vec<(String, bool)>> {
        let mut records = self.worktrees.list_records()?;
        if records.is_empty() {
            return Ok(Vec::new());
        }
        let mut activity_times = HashMap::<String, Timestamp>::new();
        for session in self.sessions.list_all().iter().map(|session_entry| session_entry.record()) {
            if let Some(name) = self.worktrees.parse_name(&session.cwd) {
                let time = activity_times.entry(name.into()).or_default();
                *time = session.last_activity_at.max(*time);
            }
        }
        let get_activity_time =
            |record: &WorktreeRecord| activity_times.get(record.worktree.name()).copied().unwrap_or(record.created_at);
        records.sort_by_key(|record| std::cmp::Reverse(get_activity_time(record)));
        let idle_cutoff = Timestamp::now() - CHECKOUT_IDLE_TIMEOUT;
        let mut checkout_count = 0;
        let check_record = |record: &WorktreeRecord| {
            let has_checkout = record.worktree.has_checkout();
            checkout_count += usize::from(has_checkout);
            let is_over_limit = checkout_count > MAX_CHECKOUTS || get_activity_time(record) < idle_cutoff;
            (record.worktree.name().into(), has_checkout && is_over_limit)
        };
        Ok(records.iter().map(check_record).collect())
    }

    async fn clean_up_worktree(&self, name: &str, is_over_limit: bool) -> Result<()> {
        let Some(guard) = self.worktrees.lock(name).await? else { return Ok(()) };
        let has_files = guard.run_blocking(|worktree| Ok(worktree.has_files())).await?;
        if has_files && !self.remove_unneeded_checkout(&guard, is_over_limit).await? {
            return Ok(());
        }
        self.expire_refs(guard).await
    }

    /// Returns whether the checkout was removed.
    async fn remove_unneeded_checkout(&self, guard: &WorktreeGuard, is_over_limit: bool) -> Result<bool> {
        let name = guard.record.worktree.name();
        let sessions = self.worktrees.list_sessions(name);
        if !sessions.iter().all(|session_entry| session_entry.is_inactive()) {
            return Ok(false);
        }
        if !(is_over_limit || sessions.is_empty() || guard.record.is_discarded) {
            // The user may return to a live session, and would lose its ignored build products.
            if !sessions.iter().all(|session_entry| session_entry.is_stopped() || session_entry.record().job.is_some())
            {
                return Ok(false);
            }
            let snapshot = guard.run_blocking(|worktree| worktree.take_snapshot()).await?;
            let has_checkout = guard.run_blocking(|worktree| Ok(worktree.has_checkout())).await?;
            if has_checkout && snapshot.has_changes && !self.is_applied(guard, &snapshot).await? {
                return Ok(false);
            }
        }
        for session_entry in &sessions {
            self.sessions.unload_if_inactive(session_entry).await;
        }
        if guard.is_leased() {
            return Ok(false);
        }
        guard.run_blocking(|worktree| worktree.remove_checkout()).await?;
        tracing::info!(worktree = name, is_over_limit, "worktree checkout removed");
        Ok(true)
    }

    /// Deletes the refs, branch and record of a worktree that has no checkout, no session and no unapplied work.
    async fn expire_refs(&self, mut guard: WorktreeGuard) -> Result<()> {
        let now = Timestamp::now();
        let retained_until = guard.record.retained_until;
        if retained_until.is_some_and(|time| now < time) || guard.is_leased() || self.is_referenced(&guard.record) {
            return Ok(());
        }
        let snapshot = guard.run_blocking(|worktree| worktree.take_snapshot()).await?;
        let can_delete = if retained_until.is_none() {
            !snapshot.has_changes && !guard.run_blocking(|worktree| worktree.has_saved_ignored_files()).await?
        } else {
            !snapshot.has_changes || guard.record.is_discarded || self.is_applied(&guard, &snapshot).await?
        };
        if !can_delete {
            guard.record.retained_until = Some(now + REF_RETENTION);
            return self.worktrees.save_record(&guard.record).await;
        }
        guard
            .run_blocking(move |worktree| worktree.delete_branch(&snapshot).and_then(|()| worktree.delete_refs()))
            .await?;
        tracing::info!(worktree = guard.record.worktree.name(), "worktree refs deleted");
        self.worktrees.remove_record(guard).await
    }

    /// Whether a session works in the worktree, or a job creates sessions there.
    fn is_referenced(&self, record: &WorktreeRecord) -> bool {
        let jobs = self.scheduler.list_jobs("", true);
        let mut templates = jobs.iter().filter_map(|job| Some(&job.spec.session_per_run.as_ref()?.template));
        !self.worktrees.list_sessions(record.worktree.name()).is_empty()
            || templates.any(|template| template.cwd.starts_with(&record.worktree.root))
    }
}
