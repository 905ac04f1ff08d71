//! Keyed jobs: they have no schedule, and a feature sets their due time after each run.

use jiff::Timestamp;

use super::state::SchedulerState;
use super::{Job, Scheduler};
use crate::Result;
use crate::store::Batch;

impl SchedulerState {
    fn find_keyed_job(&self, key: &str) -> Option<&Job> {
        self.list_jobs("").find(|job| job.is_live() && job.spec.keyed_data.as_ref().is_some_and(|entry| entry.0 == key))
    }

    fn set_due_time(&mut self, key: &str, due: Option<Timestamp>, batch: &mut Batch) {
        if let Some(job) = self.find_keyed_job(key).cloned() {
            self.save_job(Job { due, ..job }, batch);
        }
    }
}

impl Scheduler {
    pub fn find_keyed_job(&self, key: &str) -> Option<Job> {
        self.state.lock().find_keyed_job(key).cloned()
    }

    pub async fn set_due_time(&self, key: &str, due: Option<Timestamp>) -> Result<()> {
        self.commit_change(|state, batch| {
            state.set_due_time(key, due, batch);
            Ok(())
        })
        .await
    }

    pub async fn cancel_keyed_job(&self, key: &str) -> Result<()> {
        let Some(job) = self.find_keyed_job(key) else { return Ok(()) };
        self.commit_change(|state, batch| state.cancel_job(&job.id, Timestamp::now(), batch).map(drop)).await
    }
}
