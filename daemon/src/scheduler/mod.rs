//! The job scheduler: stores jobs, claims each due time exactly once, and delivers each run to its session.

mod cron;
mod delivery;
mod keyed_jobs;
mod limiter;
mod records;
mod recovery;
mod request;
mod runs;
#[cfg(test)]
mod simulation;
mod state;
pub mod time_parser;
mod tracker;
mod trigger;
mod watch;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use agentd_harness::{Environment, Prompt, Workspace};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use cron::Cron;
pub use delivery::{DispatchResult, PromptDispatcher};
pub use records::{EndedRun, Job, JobSpec, JobStatus, Run, RunOutcome, RunStatus};
pub use request::{JobAction, JobRequest, JobTarget, ValidatedJobRequest};
pub use runs::{MAX_CHANGED_FILES, MAX_CONSECUTIVE_FAILURES};
use state::{Effects, SchedulerState};
pub use tracker::RunTracker;
pub use trigger::Trigger;

use crate::ids::{JobId, RunId, SessionId};
use crate::sessions::SessionRegistry;
use crate::store::{Batch, CommitFuture, Store};
use crate::{Error, Result};

/// The planner is considered stuck if a job has been due for this long.
const MAX_PLANNER_LATENESS: SignedDuration = SignedDuration::from_secs(30);

/// Receives the job events that the user must be notified of.
pub trait RunListener: Send + Sync {
    /// Called under the scheduler's lock before the run's outcome is stored, so that a crash cannot persist the outcome
    /// without this call's writes.
    fn on_run_ending(&self, ended: &EndedRun);

    fn on_run_ended(&self, run: &Run);

    /// Called when `run` waits for a session that is blocked for `reason`.
    fn on_run_blocked(&self, run: &Run, reason: &str);

    fn on_watch_failed(&self, job: &Job, error: &Error);
}

pub struct Scheduler {
    state: Mutex<SchedulerState>,
    replan_signal: Notify,
    limiter: limiter::RunLimiter,
    watchers: watch::Watchers,
    /// The full environment, including API keys, of each job that creates a session per run. It is never stored.
    environments: Mutex<HashMap<JobId, Arc<Environment>>>,
    state_directory: PathBuf,
    store: Store,
    sessions: Arc<SessionRegistry>,
    listener: Box<dyn RunListener>,
}

impl Scheduler {
    pub fn open(
        state_directory: PathBuf,
        store: Store,
        sessions: Arc<SessionRegistry>,
        listener: Box<dyn RunListener>,
    ) -> Result<Self> {
        let stored_runs: Vec<_> = store.scan(records::OPEN_RUN_PREFIX).collect::<Result<_>>()?;
        // Jobs are indexed as they are read, so that duplicate specs are not all in memory at once.
        let mut scan_result = Ok(());
        let jobs = store.scan(records::JOB_PREFIX).map_while(|job| job.map_err(|error| scan_result = Err(error)).ok());
        let state = SchedulerState::new(jobs, stored_runs, Timestamp::now());
        scan_result?;
        Ok(Self {
            state: Mutex::new(state),
            replan_signal: Notify::new(),
            limiter: limiter::RunLimiter::default(),
            watchers: watch::Watchers::default(),
            environments: Mutex::default(),
            state_directory,
            store,
            sessions,
            listener,
        })
    }

    pub fn set_concurrent_runs(&self, limit: Option<NonZeroUsize>) {
        self.limiter.resize(limit);
    }

    /// While a job is writing, its watcher ignores file changes.
    pub fn set_job_writing(&self, id: &JobId, is_writing: bool) {
        self.watchers.set_writing(id, is_writing);
    }

    pub fn get_job(&self, id: &JobId) -> Option<Job> {
        self.state.lock().get_job(id).cloned()
    }

    /// Returns the workspace of the sessions that `job` creates. `None` if it prompts an existing session.
    pub fn load_template_workspace(&self, job: &Job) -> Result<Option<Workspace>> {
        let Some(session_per_run) = &job.spec.session_per_run else { return Ok(None) };
        let cached_environment = self.environments.lock().get(&job.id).cloned();
        let env = match cached_environment {
            Some(env) => env,
            None => Arc::new(self.store.get(&job.format_environment_key())?.unwrap_or_default()),
        };
        Ok(Some(session_per_run.template.to_workspace(env)))
    }

    /// Runs the planner until `closing` is cancelled: claims the due jobs, then sleeps until the next due time.
    pub async fn run(self: Arc<Self>, dispatcher: Arc<dyn PromptDispatcher>, closing: CancellationToken) {
        while !closing.is_cancelled() {
            let (ready_runs, stored) = self.apply_change(|state, batch| {
                state.claim_due_jobs(Timestamp::now(), batch);
                std::mem::take(&mut state.ready_runs)
            });
            // An earlier batch may have created a ready run. Batches are stored in order, so committing an empty batch
            // waits for the earlier ones.
            let stored = match stored {
                None if !ready_runs.is_empty() => Some(self.store.commit(Batch::default())),
                stored => stored,
            };
            match wait_until_stored(stored).await {
                Ok(()) => self.deliver_runs(ready_runs, &dispatcher),
                Err(error) => {
                    tracing::error!(%error, "cannot claim the jobs that are due");
                    for run in &ready_runs {
                        self.end_run(&run.id(), RunOutcome::new(RunStatus::Failed, &error, Timestamp::now()));
                    }
                }
            }
            let remaining = self.state.lock().get_next_due_time().map(|due| due.duration_since(Timestamp::now()));
            // A negative duration fails to convert, and becomes zero.
            let delay = remaining.map_or(std::time::Duration::MAX, |delay| delay.try_into().unwrap_or_default());
            let sleep = tokio::time::sleep(delay);
            tokio::select! {
                () = sleep => {}
                () = self.replan_signal.notified() => {}
                () = closing.cancelled() => {}
            }
        }
    }

    /// Wakes the planner if a job is due, because the planner's timer does not follow the wall clock across a suspend
    /// or a clock change.
    /// Returns `false` if the planner is at least `MAX_PLANNER_LATENESS` late.
    pub fn wake_if_due(&self) -> bool {
        let lateness = self.state.lock().get_next_due_time().map(|due| Timestamp::now().duration_since(due));
        if lateness >= Some(SignedDuration::ZERO) {
            self.replan_signal.notify_one();
        }
        lateness < Some(MAX_PLANNER_LATENESS)
    }

    pub fn prune_ended_jobs(&self) {
        self.apply_change(SchedulerState::prune_ended_jobs);
        // An ended job can be run again until it is pruned, so its environment is retained until then.
        let state = self.state.lock();
        self.environments.lock().retain(|job, _| state.get_job(job).is_some());
    }

    /// Returns the jobs whose id starts with `prefix`, ordered by next due time.
    pub fn list_jobs(&self, prefix: &str, include_ended: bool) -> Vec<Job> {
        let mut jobs: Vec<_> =
            self.state.lock().list_jobs(prefix).filter(|job| include_ended || job.is_live()).cloned().collect();
        jobs.sort_by_key(|job| (job.get_next_run_time().is_none(), job.due, job.created_at));
        jobs
    }

    pub fn count_active_jobs(&self) -> usize {
        self.state.lock().list_jobs("").filter(|job| job.status == JobStatus::Active).count()
    }

    pub fn find_job(&self, prefix: &str) -> Result<Job> {
        self.state.lock().find_job(prefix).cloned()
    }

    pub fn load_prompt(&self, job: &Job) -> Result<String> {
        Ok(self.store.get(&job.format_prompt_key())?.unwrap_or_default())
    }

    pub fn list_session_jobs(&self, session: &SessionId) -> Vec<Job> {
        self.state.lock().list_session_jobs(session).cloned().collect()
    }

    pub fn get_next_run_time(&self, session: &SessionId) -> Option<Timestamp> {
        self.state.lock().list_session_jobs(session).filter_map(Job::get_next_run_time).min()
    }

    /// Returns whether an active job or an open run may still send a prompt to `session`.
    pub fn has_pending_work(&self, session: &SessionId) -> bool {
        let state = self.state.lock();
        state.list_session_jobs(session).any(|job| job.status == JobStatus::Active)
            || state.list_open_runs().any(|run| run.session.as_ref() == Some(session))
    }

    /// Returns the newest `limit` runs of `job`, or of all jobs if `job` is `None`, newest first.
    pub async fn list_runs(&self, job: Option<&Job>, limit: usize) -> Result<Vec<Run>> {
        self.store.wait_for_writes().await;
        let store = self.store.clone();
        let prefixes = self.list_run_key_prefixes(job, limit);
        // Open runs are scanned first, so that a run that ends between the two scans is read twice instead of missed.
        let read_runs = move || {
            let build_prefixes = |kind| prefixes.iter().map(move |prefix| format!("{kind}{prefix}"));
            build_prefixes(records::OPEN_RUN_PREFIX)
                .chain(build_prefixes(records::ENDED_RUN_PREFIX))
                .flat_map(|prefix| store.scan::<Run>(&prefix))
                .collect::<Result<Vec<_>>>()
        };
        let mut runs = tokio::task::spawn_blocking(read_runs).await??;
        runs.reverse();
        runs.sort_by(|a, b| (b.scheduled_at, &b.job, b.number).cmp(&(a.scheduled_at, &a.job, a.number)));
        runs.dedup_by(|a, b| (&a.job, a.number) == (&b.job, b.number));
        runs.truncate(limit);
        Ok(runs)
    }

    /// Returns the store key prefixes to scan for the newest `limit` runs. If `job` is `None`, only the `limit` jobs
    /// with the latest `last_due` can own those runs.
    fn list_run_key_prefixes(&self, job: Option<&Job>, limit: usize) -> Vec<String> {
        let state = self.state.lock();
        let mut jobs = job.map_or_else(|| state.list_jobs("").collect(), |job| vec![job]);
        if job.is_none() && jobs.len() <= limit {
            return vec![String::new()];
        }
        jobs.sort_by_key(|job| std::cmp::Reverse((job.last_due, &job.id)));
        jobs.iter().take(limit).map(|job| format!("{}/", job.id)).collect()
    }

    /// Pauses a session's active jobs, and returns them.
    pub async fn pause_session_jobs(&self, session: &SessionId) -> Result<Vec<Job>> {
        self.commit_change(|state, batch| Ok(state.pause_session_jobs(session, Timestamp::now(), batch))).await
    }

    /// Cancels a session's jobs, and returns them.
    pub async fn cancel_session_jobs(&self, session: &SessionId) -> Result<Vec<Job>> {
        self.commit_change(|state, batch| Ok(state.cancel_session_jobs(session, Timestamp::now(), batch))).await
    }

    /// Applies `change`, wakes the planner, and returns once the change is on disk.
    async fn commit_change<T>(&self, change: impl FnOnce(&mut SchedulerState, &mut Batch) -> Result<T>) -> Result<T> {
        let (result, stored) = self.apply_change(change);
        self.replan_signal.notify_one();
        wait_until_stored(stored).await.and(result)
    }

    /// Applies `change` to the state, queues the write, and performs the resulting [`Effects`].
    fn apply_change<T>(&self, change: impl FnOnce(&mut SchedulerState, &mut Batch) -> T) -> (T, Option<CommitFuture>) {
        let mut state = self.state.lock();
        let mut batch = Batch::default();
        let result = change(&mut state, &mut batch);
        let Effects { changed_jobs, ended_runs } = std::mem::take(&mut state.effects);
        for ended_run in &ended_runs {
            self.listener.on_run_ending(ended_run);
        }
        let stored = if batch.is_empty() { None } else { Some(self.store.commit(batch)) };
        if !state.ready_runs.is_empty() {
            self.replan_signal.notify_one();
        }
        drop(state);
        for job in changed_jobs {
            if let Some(session_entry) = job.session.as_ref().and_then(|id| self.sessions.find_by_id(id)) {
                session_entry.notify_clients();
            }
            if job.status != JobStatus::Active {
                self.watchers.stop(&job.id);
            }
        }
        for ended_run in ended_runs {
            self.release_run_resources(ended_run.run);
        }
        (result, stored)
    }

    /// Returns once the change is on disk.
    pub async fn update_run(&self, run: &RunId, change: impl FnOnce(&mut Run)) -> Result<()> {
        wait_until_stored(self.apply_change(|state, batch| state.update_run(run, change, batch)).1).await
    }

    /// Does nothing if the run has ended already.
    pub fn end_run(&self, id: &RunId, ending: RunOutcome) {
        self.apply_change(|state, batch| state.end_run(id, ending, batch));
    }

    /// Releases an ended run's permit, notifies the listener, and withdraws the prompt of a skipped run.
    fn release_run_resources(&self, run: Run) {
        let id = run.id();
        self.limiter.release(&id);
        self.listener.on_run_ended(&run);
        let session_id = run.session.as_ref().map(tracing::field::display);
        if run.status == RunStatus::Failed {
            tracing::warn!(run_id = %id, session_id, status = %run.status, "run ended");
        } else {
            tracing::info!(run_id = %id, session_id, status = %run.status, "run ended");
        }
        let is_dropped = run.status == RunStatus::Skipped && run.started_at.is_none();
        if is_dropped && let Some(session) = run.session.as_ref().and_then(|id| self.sessions.find_by_id(id)?.session())
        {
            let is_run_prompt = move |prompt: &Prompt| RunId::from_origin(&prompt.origin).as_ref() == Some(&id);
            // If the withdrawal misses the prompt, `admit_run` rejects the prompt before its turn starts.
            tokio::spawn(async move { session.withdraw(is_run_prompt, &run.error.unwrap_or_default()).await });
        }
    }
}

async fn wait_until_stored(stored: Option<CommitFuture>) -> Result<()> {
    match stored {
        Some(stored) => stored.await,
        None => Ok(()),
    }
}
