//! The state transitions of runs. Each due time is counted in exactly one run record, as run, merged or missed.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use super::records::{ENDED_RUN_PREFIX, OPEN_RUN_PREFIX, RunOutcome, format_run_key};
use super::state::SchedulerState;
use super::{EndedRun, Job, JobStatus, Run, RunStatus, Trigger};
use crate::ids::{JobId, RunId, SessionId};
use crate::store::Batch;
use crate::{ErrorKind, Result};

pub const MAX_RETAINED_RUNS: u64 = 200;
pub const MAX_CONSECUTIVE_FAILURES: u32 = 5;
pub const MAX_CHANGED_FILES: usize = 50;
/// Greater lateness in a running daemon means that the machine was suspended, or its clock was set forward.
const LATENESS_TOLERANCE: SignedDuration = SignedDuration::from_secs(5);

pub struct OpenRun {
    run: Run,
    /// Whether the run's prompt has been built, so that no more changed files can be added.
    is_sealed: bool,
}

impl OpenRun {
    pub fn new(run: Run) -> Self {
        Self { run, is_sealed: true }
    }
}

impl SchedulerState {
    pub fn list_open_runs(&self) -> impl Iterator<Item = &Run> {
        self.open_runs_by_job.values().flatten().map(|open| &open.run)
    }

    /// Returns each job's oldest open run, which is the only one that can have been delivered.
    pub fn list_oldest_open_runs(&self) -> impl Iterator<Item = &Run> {
        self.open_runs_by_job.values().filter_map(|runs| Some(&runs.first()?.run))
    }

    pub fn get_open_run(&self, id: &RunId) -> Option<&Run> {
        self.find_run_index(id).map(|index| &self.open_runs_by_job[&id.job][index].run)
    }

    /// Records every due time up to `now` and advances its job in the same batch, so that no time is claimed twice.
    pub fn claim_due_jobs(&mut self, now: Timestamp, batch: &mut Batch) {
        let due_entries = self.jobs_by_due_time.iter().take_while(|(due, _)| *due <= now);
        let mut due_jobs: Vec<_> =
            due_entries.filter_map(|(due, id)| Some((*due, self.get_job(id)?.clone()))).collect();
        due_jobs.sort_by_key(|(due, job)| (*due, job.created_at));
        for (first_due, mut job) in due_jobs {
            let elapsed = job.spec.compute_elapsed_times(first_due, now);
            let lateness = now.duration_since(elapsed.last);
            let is_late = elapsed.last < self.daemon_started_at || lateness > LATENESS_TOLERANCE;
            let should_run =
                !is_late || !job.spec.skip_missed && job.spec.max_late.is_none_or(|max_late| lateness <= max_late);
            if let Some(merged) = (elapsed.count - u64::from(should_run)).checked_sub(1) {
                let run =
                    allocate_run(&mut job, Run { scheduled_at: first_due, merged_count: merged, ..Run::default() });
                let reason = "the daemon was not running, or the machine was asleep";
                self.record_ended_run(&mut job, run, RunOutcome::new(RunStatus::Missed, reason, now), false, batch);
            }
            let stays_active = elapsed.next.is_some() || job.spec.keyed_data.is_some();
            job.due = elapsed.next;
            job.status = if stays_active { JobStatus::Active } else { JobStatus::Done };
            if should_run {
                self.enqueue_run(&mut job, Run { scheduled_at: elapsed.last, is_late, ..Run::default() }, batch);
            }
            self.save_job(job, batch);
        }
    }

    /// Queues a run outside the job's schedule, on request or because `files` changed.
    pub fn trigger_run(
        &mut self,
        prefix: &str,
        files: BTreeSet<PathBuf>,
        now: Timestamp,
        batch: &mut Batch,
    ) -> Result<Run> {
        let mut job = self.find_job(prefix)?.clone();
        if job.status == JobStatus::Cancelled || job.status == JobStatus::Paused && !files.is_empty() {
            return Err(
                ErrorKind::NotReady.with_message(format_args!("job {} was cancelled; schedule a new one", job.id))
            );
        }
        let run = self.enqueue_run(&mut job, Run { scheduled_at: now, files, ..Run::default() }, batch);
        self.save_job(job, batch);
        Ok(run)
    }

    /// Seals the run and returns it for building its prompt. Returns `None` if the run has ended.
    pub fn seal_run(&mut self, id: &RunId) -> Option<Run> {
        let open = self.get_open_run_mut(id)?;
        open.is_sealed = true;
        Some(open.run.clone())
    }

    pub fn update_run(&mut self, id: &RunId, change: impl FnOnce(&mut Run), batch: &mut Batch) {
        if let Some(OpenRun { run, .. }) = self.get_open_run_mut(id) {
            change(run);
            batch.put(format_run_key(OPEN_RUN_PREFIX, &run.job, run.number), run);
        }
    }

    pub fn end_run(&mut self, id: &RunId, ending: RunOutcome, batch: &mut Batch) {
        let Some(index) = self.find_run_index(id) else { return };
        let Some(mut runs) = self.open_runs_by_job.remove(&id.job) else { return };
        let Some(mut job) = self.get_job(&id.job).cloned() else { return };
        let ended_at = ending.ended_at;
        let run = runs.remove(index).run;
        if let Some(next) = runs.first() {
            if index == 0 {
                self.ready_runs.push(next.run.clone());
            }
            self.open_runs_by_job.insert(job.id.clone(), runs);
        }
        let failures = match ending.status {
            RunStatus::Completed => 0,
            RunStatus::Failed => job.consecutive_failure_count + 1,
            _ => job.consecutive_failure_count,
        };
        let should_pause = failures >= MAX_CONSECUTIVE_FAILURES.max(job.consecutive_failure_count + 1)
            && job.status == JobStatus::Active;
        batch.remove(format_run_key(OPEN_RUN_PREFIX, &run.job, run.number));
        self.record_ended_run(&mut job, run, ending, should_pause, batch);
        let job = self.save_job(Job { consecutive_failure_count: failures, ..job }, batch);
        if should_pause {
            // Pausing fails only for a job that has ended, and this job is active.
            let _ = self.pause_job(&job.id, ended_at, batch);
        }
    }

    /// Skips the job's queued runs, and returns their count.
    pub(super) fn skip_queued_runs(&mut self, job: &JobId, reason: &str, now: Timestamp, batch: &mut Batch) -> usize {
        let runs = self.open_runs_by_job.get(job).into_iter().flatten().map(|open| &open.run);
        let ids: Vec<_> = runs.filter(|run| run.status == RunStatus::Queued).map(Run::id).collect();
        for id in ids.iter().rev() {
            self.end_run(id, RunOutcome::new(RunStatus::Skipped, reason, now), batch);
        }
        ids.len()
    }

    pub(super) fn skip_queued_runs_in_session(&mut self, session: &SessionId, now: Timestamp, batch: &mut Batch) {
        let runs = self
            .list_open_runs()
            .filter(|run| run.session.as_ref() == Some(session) && run.status == RunStatus::Queued);
        for id in runs.map(Run::id).collect::<Vec<_>>() {
            self.end_run(&id, RunOutcome::new(RunStatus::Skipped, "its session was removed", now), batch);
        }
    }

    /// Queues `new_run`, or merges it into the job's queued run if there is one. The caller must save `job`.
    fn enqueue_run(&mut self, job: &mut Job, new_run: Run, batch: &mut Batch) -> Run {
        let runs = self.open_runs_by_job.entry(job.id.clone()).or_default();
        let is_watch_job = matches!(job.spec.trigger, Trigger::Watch { .. });
        // Only a job's first open run can have been sealed, by this daemon process or the previous one.
        let is_first = runs.len() == 1;
        let can_merge =
            |open: &&mut OpenRun| open.run.status == RunStatus::Queued && !(is_watch_job && open.is_sealed && is_first);
        let run = match runs.last_mut().filter(can_merge) {
            Some(OpenRun { run, .. }) => {
                run.merged_count += 1;
                run.merged_at = Some(new_run.scheduled_at);
                run.files.extend(new_run.files.into_iter().take(MAX_CHANGED_FILES.saturating_sub(run.files.len())));
                run.clone()
            }
            None => {
                let run = allocate_run(job, new_run);
                if runs.is_empty() {
                    self.ready_runs.push(run.clone());
                }
                runs.push(OpenRun { run: run.clone(), is_sealed: false });
                run
            }
        };
        batch.put(format_run_key(OPEN_RUN_PREFIX, &run.job, run.number), &run);
        run
    }

    /// Stores `run` as ended, and deletes the record that exceeds the retention limit. The caller must save `job`.
    fn record_ended_run(&mut self, job: &mut Job, run: Run, ending: RunOutcome, should_pause: bool, batch: &mut Batch) {
        let RunOutcome { status, error, usage, ended_at: at, is_over_daily_budget } = ending;
        job.recent_statuses = [Some(status), job.recent_statuses[0], job.recent_statuses[1]];
        let run = Run { status, error, usage, finished_at: Some(at), files: BTreeSet::new(), ..run };
        batch.put(format_run_key(ENDED_RUN_PREFIX, &run.job, run.number), &run);
        if run.number > MAX_RETAINED_RUNS {
            batch.remove(format_run_key(ENDED_RUN_PREFIX, &run.job, run.number - MAX_RETAINED_RUNS));
        }
        self.effects.ended_runs.push(EndedRun { run, has_paused_job: should_pause, is_over_daily_budget });
    }

    fn find_run_index(&self, id: &RunId) -> Option<usize> {
        self.open_runs_by_job.get(&id.job)?.iter().position(|open| open.run.number == id.number)
    }

    fn get_open_run_mut(&mut self, id: &RunId) -> Option<&mut OpenRun> {
        let index = self.find_run_index(id)?;
        self.open_runs_by_job.get_mut(&id.job)?.get_mut(index)
    }
}

fn allocate_run(job: &mut Job, run: Run) -> Run {
    job.run_count += 1;
    job.last_due = job.last_due.max(Some(run.scheduled_at));
    Run { job: job.id.clone(), number: job.run_count, session: job.session.clone(), ..run }
}
