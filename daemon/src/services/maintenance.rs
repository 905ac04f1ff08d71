//! The daemon's own periodic work. It follows the wall clock, which Tokio's timers do not do across a suspend.

use std::sync::Arc;

use agentd_proto::Home;
use futures_util::FutureExt;
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

use crate::checkpoints::Checkpoints;
use crate::scheduler::Scheduler;
use crate::sessions::SessionRegistry;
use crate::usage::{BudgetTracker, UsageHistory};
use crate::{allocator, config, logging, supervisor};

pub struct Maintenance {
    pub home: Home,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub checkpoints: Arc<Checkpoints>,
    pub usage: Arc<UsageHistory>,
    pub spending: Arc<BudgetTracker>,
}

impl Maintenance {
    pub async fn start(self) {
        allocator::release_free_memory();
        if let Err(error) = Arc::new(self).schedule_tasks().await {
            tracing::error!(%error, "cannot start the periodic maintenance");
        }
    }

    async fn schedule_tasks(self: Arc<Self>) -> Result<(), JobSchedulerError> {
        let timer = JobScheduler::new_with_channel_size(8).await?;
        let scheduler = self.scheduler.clone();
        let check_scheduler = move |_, _| {
            if scheduler.wake_if_due() {
                supervisor::notify_watchdog();
            }
        };
        timer.add(Job::new("* * * * * *", check_scheduler)?).await?;
        let maintenance = self.clone();
        timer.add(Job::new_async("0 0 * * * *", move |_, _| maintenance.clone().aggregate_usage().boxed())?).await?;
        let maintenance = self.clone();
        timer.add(Job::new_async("0 30 * * * *", move |_, _| maintenance.clone().evict_checkpoints().boxed())?).await?;
        timer.add(Job::new_async("*/15 * * * * *", move |_, _| self.clone().run_cleanup().boxed())?).await?;
        timer.start().await
    }

    async fn run_cleanup(self: Arc<Self>) {
        self.sessions.run_maintenance().await;
        self.usage.evict_stored_records().await;
        if self.usage.is_aggregation_due() {
            self.clone().aggregate_usage().await;
        }
        self.scheduler.prune_ended_jobs();
        // An ended job can run again, and its children may still be working, for as long as it is listed.
        self.spending.retain_runs(|job_id| self.scheduler.get_job(job_id).is_some());
        let release_resources = move || {
            logging::set_log_level(config::read_log_level(&self.home));
            logging::rotate_log(&self.home.log_path());
            self.checkpoints.unload_idle_projects();
            allocator::release_free_memory();
        };
        if let Err(error) = tokio::task::spawn_blocking(release_resources).await {
            tracing::error!(%error, "cannot release idle resources");
        }
    }

    async fn evict_checkpoints(self: Arc<Self>) {
        if let Err(error) = self.checkpoints.run(|store, limits| store.enforce_limits(limits)).await {
            tracing::warn!(%error, "cannot evict old checkpoints");
        }
    }

    async fn aggregate_usage(self: Arc<Self>) {
        let sessions = self.sessions.clone();
        let today = jiff::ZonedDateTime::now().date();
        if let Err(error) =
            self.usage.clone().aggregate_records(today, move |id| sessions.find_by_id(id).is_some()).await
        {
            tracing::warn!(%error, "cannot aggregate old usage records");
        }
    }
}
