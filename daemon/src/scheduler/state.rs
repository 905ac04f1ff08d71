//! The scheduler's state and its job transitions. It does no I/O: callers pass the time, and writes go into a
//! [`Batch`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;

use super::records::{ENDED_RUN_PREFIX, format_run_key};
use super::runs::{MAX_RETAINED_RUNS, OpenRun};
use super::{EndedRun, Job, JobSpec, JobStatus, Run, Trigger};
use crate::ids::{JobId, SessionId};
use crate::store::{self, Batch};
use crate::{ErrorKind, Result};

const MAX_RETAINED_ENDED_JOBS: usize = 5000;

#[derive(Default)]
pub struct SchedulerState {
    /// Jobs are boxed, because about half of the slots in a B-tree's nodes are unused.
    jobs: BTreeMap<JobId, Box<Job>>,
    /// Interned specs, keyed by their JSON. Jobs with equal specs share one allocation.
    interned_specs: HashMap<String, Arc<JobSpec>>,
    /// The active jobs, ordered by next due time.
    pub(super) jobs_by_due_time: BTreeSet<(Timestamp, JobId)>,
    /// The live jobs' ids, by session.
    jobs_by_session: HashMap<Option<SessionId>, BTreeSet<JobId>>,
    /// The runs that have not ended, by job, oldest first. Only the first of a job is delivered.
    pub(super) open_runs_by_job: HashMap<JobId, Vec<OpenRun>>,
    /// A due time before this one passed while the daemon was not running.
    pub(super) daemon_started_at: Timestamp,
    /// The runs to deliver once the pending batch is on disk.
    pub ready_runs: Vec<Run>,
    pub effects: Effects,
}

/// The side effects of state changes, which accumulate until the [`Scheduler`](super::Scheduler) performs them.
#[derive(Default)]
pub struct Effects {
    pub changed_jobs: Vec<Job>,
    pub ended_runs: Vec<EndedRun>,
}

impl SchedulerState {
    pub fn new(jobs: impl IntoIterator<Item = Job>, runs: impl IntoIterator<Item = Run>, now: Timestamp) -> Self {
        let mut state = Self { daemon_started_at: now, ..Self::default() };
        for job in jobs {
            state.index_job(job);
        }
        for run in runs {
            state.open_runs_by_job.entry(run.job.clone()).or_default().push(OpenRun::new(run));
        }
        state
    }

    pub fn get_next_due_time(&self) -> Option<Timestamp> {
        self.jobs_by_due_time.first().map(|(due, _)| *due)
    }

    pub fn get_job(&self, id: &JobId) -> Option<&Job> {
        self.jobs.get(id).map(Box::as_ref)
    }

    pub fn list_jobs<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Job> {
        store::find_by_prefix(&self.jobs, prefix).map(Box::as_ref)
    }

    pub fn list_session_jobs(&self, session: &SessionId) -> impl Iterator<Item = &Job> {
        self.jobs_by_session.get(&Some(session.clone())).into_iter().flatten().filter_map(|id| self.get_job(id))
    }

    pub fn find_job<'a>(&'a self, prefix: &'a str) -> Result<&'a Job> {
        let max_matches = if prefix.is_empty() { 0 } else { 2 };
        let mut matches = self.list_jobs(prefix).take(max_matches);
        match (matches.next(), matches.next()) {
            (Some(job), None) => Ok(job),
            (Some(first), Some(second)) => Err(ErrorKind::Invalid.with_message(format_args!(
                "`{prefix}` starts more than one job's id ({}, {}); give more of it",
                first.id, second.id
            ))),
            (None, _) => Err(ErrorKind::NotFound.with_message(format_args!(
                "no job's id starts with `{prefix}`; `agent schedule list --all` shows them"
            ))),
        }
    }

    pub fn add_job(
        &mut self,
        session: Option<SessionId>,
        spec: JobSpec,
        due: Option<Timestamp>,
        now: Timestamp,
        batch: &mut Batch,
    ) -> Job {
        let id = store::generate_unique_id(&self.jobs);
        self.save_job(
            Job {
                id,
                session,
                status: JobStatus::Active,
                due,
                created_at: now,
                run_count: 0,
                last_due: None,
                spec: spec.into(),
                consecutive_failure_count: 0,
                recent_statuses: [None; 3],
            },
            batch,
        )
    }

    pub fn pause_job(&mut self, prefix: &str, now: Timestamp, batch: &mut Batch) -> Result<Job> {
        let id = self.find_live_job(prefix)?.id;
        self.skip_queued_runs(&id, "its job was paused", now, batch);
        Ok(self.save_job(Job { status: JobStatus::Paused, ..self.find_live_job(&id)? }, batch))
    }

    /// Reactivates the job. A recurring job skips the due times that passed while it was paused.
    pub fn resume_job(&mut self, prefix: &str, now: Timestamp, batch: &mut Batch) -> Result<Job> {
        let mut job = self.find_live_job(prefix)?;
        if let Some(due) = job.due.filter(|due| *due <= now && job.status == JobStatus::Paused) {
            job.due = if job.spec.trigger == Trigger::Once {
                Some(due)
            } else {
                job.spec.compute_elapsed_times(due, now).next
            };
        }
        Ok(self.save_job(Job { status: JobStatus::Active, consecutive_failure_count: 0, ..job }, batch))
    }

    pub fn cancel_job(&mut self, prefix: &str, now: Timestamp, batch: &mut Batch) -> Result<Job> {
        let job = self.find_job(prefix)?.clone();
        if self.skip_queued_runs(&job.id, "its job was cancelled", now, batch) == 0 && job.status == JobStatus::Done {
            return Err(ErrorKind::NotReady.with_message(format_args!(
                "job {0} has already run; `agent schedule runs {0}` shows how it went, and `agent interrupt` ends a turn",
                job.id
            )));
        }
        Ok(self.save_job(Job { status: JobStatus::Cancelled, due: None, ..self.find_job(&job.id)?.clone() }, batch))
    }

    pub fn pause_session_jobs(&mut self, session: &SessionId, now: Timestamp, batch: &mut Batch) -> Vec<Job> {
        let active: Vec<_> =
            self.list_session_jobs(session).filter(|job| job.status == JobStatus::Active).cloned().collect();
        // Pausing fails only for a job that has ended, and these jobs are active.
        active.iter().filter_map(|job| self.pause_job(&job.id, now, batch).ok()).collect()
    }

    pub fn cancel_session_jobs(&mut self, session: &SessionId, now: Timestamp, batch: &mut Batch) -> Vec<Job> {
        let live: Vec<_> = self.list_session_jobs(session).cloned().collect();
        // Cancelling fails only for a job that is done, and these jobs are live.
        let cancelled = live.iter().filter_map(|job| self.cancel_job(&job.id, now, batch).ok()).collect();
        self.skip_queued_runs_in_session(session, now, batch);
        cancelled
    }

    /// Deletes the oldest ended jobs beyond `MAX_RETAINED_ENDED_JOBS`, with their runs.
    pub fn prune_ended_jobs(&mut self, batch: &mut Batch) {
        self.interned_specs.retain(|_, spec| Arc::strong_count(spec) > 2);
        let live_count: usize = self.jobs_by_session.values().map(BTreeSet::len).sum();
        let excess_count = (self.jobs.len() - live_count).saturating_sub(MAX_RETAINED_ENDED_JOBS);
        if excess_count == 0 {
            return;
        }
        let ended = self.jobs.values().filter(|job| !job.is_live() && !self.open_runs_by_job.contains_key(&job.id));
        let mut ended: Vec<_> = ended.cloned().collect();
        ended.sort_by_key(|job| job.created_at);
        for job in ended.into_iter().take(excess_count) {
            batch.remove(job.format_key()).remove(job.format_prompt_key()).remove(job.format_environment_key());
            for number in (1..=job.run_count).rev().take(MAX_RETAINED_RUNS as usize) {
                batch.remove(format_run_key(ENDED_RUN_PREFIX, &job.id, number));
            }
            self.jobs.remove(&job.id);
        }
    }

    pub(super) fn save_job(&mut self, job: Job, batch: &mut Batch) -> Job {
        batch.put(job.format_key(), &job);
        self.effects.changed_jobs.push(job.clone());
        self.index_job(job.clone());
        job
    }

    fn find_live_job(&self, prefix: &str) -> Result<Job> {
        match self.find_job(prefix)? {
            job if job.is_live() => Ok(job.clone()),
            job => Err(ErrorKind::NotReady.with_message(format_args!("job {} has ended; schedule a new one", job.id))),
        }
    }

    fn index_job(&mut self, mut job: Job) {
        if !self.jobs.contains_key(&job.id) && job.spec.session_per_run.is_none() {
            job.spec = self.interned_specs.entry(serde_json::json!(job.spec).to_string()).or_insert(job.spec).clone();
        }
        if let Some(previous_due) = self.get_job(&job.id).and_then(Job::get_next_run_time) {
            self.jobs_by_due_time.remove(&(previous_due, job.id.clone()));
        }
        self.jobs_by_due_time.extend(job.get_next_run_time().map(|due| (due, job.id.clone())));
        let session_jobs = self.jobs_by_session.entry(job.session.clone()).or_default();
        if job.is_live() {
            session_jobs.insert(job.id.clone());
        } else {
            session_jobs.remove(&job.id);
        }
        if session_jobs.is_empty() {
            self.jobs_by_session.remove(&job.session);
        }
        self.jobs.insert(job.id.clone(), job.into());
    }
}
