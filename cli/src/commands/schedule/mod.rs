//! `agent schedule` and its subcommands.

mod add;
mod views;

use agentd_proto::v1;
use anyhow::Result;
use clap::{Args, Subcommand};

use super::Env;
use crate::json;

/// Send a prompt to a session at set times or when files change, attached or not
#[derive(Args)]
#[command(subcommand_negates_reqs = true, args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:
  agent schedule --at +1m /academy
  agent schedule --cron '0 9 * * mon-fri' --to review 'Summarise the new commits'
  agent schedule --every 30m --if '! cargo test' --fresh 'Find out why the tests fail'")]
pub struct Schedule {
    #[command(flatten)]
    add: add::Add,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List jobs, soonest first
    #[command(after_help = "Example:\n  agent schedule list --all")]
    List {
        /// List only the jobs whose id has this prefix
        job: Option<String>,
        /// Include jobs that are done or cancelled
        #[arg(short, long)]
        all: bool,
    },
    /// Show a job's definition, next run times, usage and latest runs
    #[command(after_help = "Example:\n  agent schedule show 3f2a")]
    Show(JobId),
    /// List runs, newest first
    #[command(after_help = "Example:\n  agent schedule runs 3f2a")]
    Runs {
        /// List only this job's runs; an id or a unique prefix
        job: Option<String>,
        /// List only the newest N runs
        #[arg(short = 'n', long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Queue a run now, under the job's condition and limits
    #[command(after_help = "Example:\n  agent schedule run 3f2a")]
    Run(JobId),
    /// Pause a job until it is resumed, and drop its queued run
    #[command(after_help = "Example:\n  agent schedule pause 3f2a")]
    Pause(JobId),
    /// Restart a paused job, and its session if that is stopped
    #[command(after_help = "Example:\n  agent schedule resume 3f2a")]
    Resume(JobId),
    /// Cancel a job, and drop its queued run
    #[command(after_help = "Example:\n  agent schedule cancel 3f2a")]
    Cancel(JobId),
    Preview(views::Preview),
}

#[derive(Args)]
struct JobId {
    /// An id or a unique prefix
    job: String,
}

impl JobId {
    fn into_request(self) -> Result<v1::JobRequest> {
        Ok(v1::JobRequest { job: self.job, caller: Some(agentd_client::get_caller()?) })
    }
}

impl Schedule {
    pub async fn run(self, env: &Env) -> Result<()> {
        let connect_scheduler = async || anyhow::Ok(env.connect_client().await?.schedule());
        let response = match self.action {
            None => return self.add.run(env).await,
            Some(Action::Preview(preview)) => return preview.run(env),
            Some(Action::Show(id)) => return views::show_job(env, id.into_request()?).await,
            Some(Action::List { job, all }) => {
                return views::list_jobs(env, v1::ListJobsRequest { all, prefix: job.unwrap_or_default() }).await;
            }
            Some(Action::Runs { job, limit }) => {
                let request = v1::ListRunsRequest { job: job.unwrap_or_default(), limit: limit.unwrap_or(0) };
                return views::list_runs(env, request).await;
            }
            Some(Action::Run(id)) => connect_scheduler().await?.run_now(id.into_request()?).await,
            Some(Action::Pause(id)) => connect_scheduler().await?.pause(id.into_request()?).await,
            Some(Action::Resume(id)) => connect_scheduler().await?.resume(id.into_request()?).await,
            Some(Action::Cancel(id)) => connect_scheduler().await?.cancel(id.into_request()?).await,
        };
        let job = response?.into_inner();
        let text = match (&job.queued_run, job.status.as_str()) {
            (Some(_), _) => format!("Queued a run; `agent schedule runs {}` shows how it goes.", job.id),
            (None, "cancelled") => format!("Cancelled job {}.", job.id),
            (None, "paused") => format!("Paused job {}.", job.id),
            (None, _) => views::describe_next_run(&job, ""),
        };
        env.print_result(json::serialize_job(&job), text)
    }
}
