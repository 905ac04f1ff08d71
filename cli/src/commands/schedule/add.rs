//! Job creation.

use std::io::{IsTerminal, stderr, stdin};

use agentd_client::Client;
use agentd_proto::v1;
use anyhow::Result;
use clap::{ArgGroup, Args};

use super::views::describe_next_run;
use crate::commands::{Env, new, send};
use crate::{json, output};

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new("when").required(true)), group(ArgGroup::new("session_per_run").multiple(true)))]
pub struct Add {
    /// Run once: +90s, +1h30m, 'in 30m', 17:00, 'tomorrow 9am', '2027-03-01 09:00' or RFC 3339
    #[arg(long, group = "when", value_name = "TIME", allow_hyphen_values = true)]
    at: Option<String>,
    /// Run on a cron schedule: five fields, or @hourly, @daily, @weekly, @monthly or @yearly
    #[arg(long, group = "when", value_name = "FIELDS")]
    cron: Option<String>,
    /// Run at this interval, such as 90m
    #[arg(long, group = "when", value_name = "LENGTH")]
    every: Option<String>,
    /// Run after matching files change, debounced; for example 'src/**/*.rs'
    #[arg(long, group = "when", value_name = "GLOB")]
    watch: Option<String>,
    /// The session [default: the one this runs in, else this directory's latest live one, else a new one]
    #[arg(long, value_name = "SESSION", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: Option<String>,
    /// Create a session in this directory for each run
    #[arg(long, group = "session_per_run", conflicts_with = "to")]
    fresh: bool,
    /// Give each run its own session and git worktree, from HEAD; implies --fresh
    #[arg(long, group = "session_per_run", conflicts_with = "to")]
    worktree: bool,
    /// The number of --fresh sessions to retain [default: 10]
    #[arg(long, requires = "session_per_run", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// The model of the --fresh sessions
    #[arg(long, requires = "session_per_run")]
    model: Option<String>,
    /// The time zone, such as Europe/Berlin [default: yours]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    /// Run this first: exit 0 sends the prompt with its output, 1 skips it, anything else fails the run
    #[arg(long = "if", value_name = "COMMAND")]
    condition: Option<String>,
    /// What the job's runs may change [default: the session's permissions]
    #[arg(long, value_parser = new::PERMISSIONS)]
    permissions: Option<String>,
    /// After downtime or sleep, run once or not at all [default: once]
    #[arg(long, value_parser = ["once", "skip"])]
    missed: Option<String>,
    /// The maximum delay between a run's due time and its start
    #[arg(long, value_name = "LENGTH")]
    max_late: Option<String>,
    /// The maximum number of model requests per run [default: 50]
    #[arg(long, value_name = "N", help_heading = "Budget")]
    max_requests: Option<u32>,
    /// The maximum duration of a run [default: 30m]
    #[arg(long, value_name = "LENGTH", help_heading = "Budget")]
    max_time: Option<String>,
    /// The maximum cost of a run, in US dollars
    #[arg(long, value_name = "DOLLARS", help_heading = "Budget")]
    max_cost: Option<f64>,
    /// The maximum number of tokens per day for this job [default: 5000000 for all jobs together]
    #[arg(long, value_name = "N", help_heading = "Budget")]
    daily_tokens: Option<u64>,
    /// The maximum cost per day for this job, in US dollars
    #[arg(long, value_name = "DOLLARS", help_heading = "Budget")]
    daily_cost: Option<f64>,
    /// A message or a slash command; `-` reads standard input
    #[arg(required = true)]
    prompt: Option<String>,
}

impl Add {
    pub async fn run(self, env: &Env) -> Result<()> {
        let Self { max_requests, max_cost, daily_tokens, daily_cost, .. } = self;
        let max_time = self.max_time.as_deref().map(agentd_daemon::time_parser::parse_duration).transpose()?;
        let max_minutes = max_time.map(|time| time.as_secs_f64() / 60.0);
        let request = v1::AddJobRequest {
            caller: Some(agentd_client::get_caller()?),
            prompt: send::resolve_text_argument(self.prompt.unwrap_or_default())?,
            session: self.to.unwrap_or_default(),
            at: self.at.unwrap_or_default(),
            cron: self.cron.unwrap_or_default(),
            every: self.every.unwrap_or_default(),
            watch: self.watch.unwrap_or_default(),
            time_zone: self.tz.unwrap_or_default(),
            condition: self.condition.unwrap_or_default(),
            missed: self.missed.unwrap_or_default(),
            max_late: self.max_late.unwrap_or_default(),
            limits: Some(v1::Limits { max_requests, max_minutes, max_cost, daily_tokens, daily_cost }),
            fresh: self.fresh,
            worktree: self.worktree,
            keep: self.keep,
            model: self.model,
            permissions: self.permissions,
        };
        let client = env.connect_client().await?;
        let response = client.schedule().add(request).await?.into_inner();
        output::print_warnings(&response.warnings);
        let job = response.job.unwrap_or_default();
        env.print_result(
            json::serialize_job(&job),
            describe_next_run(&job, if response.created_session { "the new session " } else { "" }),
        )?;
        match response.unstored_key {
            Some(key) => offer_to_store_key(&client, key).await,
            None => Ok(()),
        }
    }
}

async fn offer_to_store_key(client: &Client, unstored: v1::UnstoredKey) -> Result<()> {
    output::print_warning(&unstored.warning);
    let can_ask = stdin().is_terminal() && stderr().is_terminal();
    let Some(key) = agentd_client::get_caller()?.env.remove(&unstored.variable) else { return Ok(()) };
    if !can_ask {
        return Ok(());
    }
    eprint!("Store it now? [y/N] ");
    if stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase().starts_with('y') {
        let request = v1::LoginRequest { caller: Some(agentd_client::get_caller()?), provider: unstored.provider, key };
        output::print_diagnostic(format!(
            "Stored the key for {}.",
            client.config().login(request).await?.into_inner().provider
        ));
    }
    Ok(())
}
