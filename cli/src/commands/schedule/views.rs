//! Formatting of jobs, runs and run times.

use agentd_client::text::{format_local_time, to_timestamp, truncate_to_line};
use agentd_daemon::{Cron, time_parser};
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::commands::Env;
use crate::output::format_optional_cell;
use crate::{json, output};

/// Print a cron expression in English with its next times; needs no daemon
#[derive(Args)]
#[command(after_help = "Example:\n  agent schedule preview --cron '30 2 * * *' --tz Europe/Berlin --count 5")]
pub struct Preview {
    /// Crontab's five fields, or a name such as @daily
    #[arg(long, value_name = "FIELDS")]
    cron: String,
    /// The time zone [default: yours]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    /// Show times after this time [default: now]
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// How many times to show
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,
}

impl Preview {
    pub fn run(self, env: &Env) -> Result<()> {
        let zone = self.tz.as_deref().map_or_else(|| Ok(TimeZone::system()), time_parser::parse_time_zone)?;
        let now = Timestamp::now().to_zoned_datetime(zone.clone());
        // A date without a time means 00:00. If both forms fail, the error for the original text is reported.
        let parse_time = |text: &str| {
            time_parser::parse_time(text, &now)
                .or_else(|error| time_parser::parse_time(&format!("{text} 00:00"), &now).or(Err(error)))
        };
        let from = self.from.as_deref().map_or(Ok(now.timestamp()), parse_time)?;
        let cron = Cron::parse(&self.cron, zone.clone())?;
        let times: Vec<_> =
            cron.list_upcoming_times(from, self.count as usize)?.iter().map(|time| time.as_millisecond()).collect();
        env.print_result(
            json::serialize_list(&times, |ms| json::serialize_time(*ms)),
            cron.describe() + &format_times(&times, &zone),
        )
    }
}

fn format_times(times: &[i64], zone: &TimeZone) -> String {
    times
        .iter()
        .map(|ms| to_timestamp(*ms).to_zoned_datetime(zone.clone()).strftime("\n  %a %F %T %Z").to_string())
        .collect()
}

fn describe_target(job: &v1::Job) -> &str {
    if job.fresh { "a new session" } else { &job.session }
}

/// Describes the session and time of the job's next run. A recurring job's times use the job's time zone.
pub fn describe_next_run(job: &v1::Job, target_prefix: &str) -> String {
    let next_run =
        job.next_run_at_ms.map(|ms| format!(" at {} ({})", format_local_time(ms), output::format_relative_time(ms)));
    let text =
        format!("Job {} will run in {target_prefix}{}{}.", job.id, describe_target(job), next_run.unwrap_or_default());
    if job.trigger == "at" { text } else { format!("{text}\n{}", describe_trigger(job)) }
}

fn describe_trigger(job: &v1::Job) -> String {
    // A zone that is missing from this machine's database falls back to the system zone.
    let zone = job.time_zone.as_ref().and_then(|name| TimeZone::get(name).ok()).unwrap_or_else(TimeZone::system);
    job.description.clone() + &format_times(&job.upcoming_ms, &zone)
}

fn format_status(job: &v1::Job) -> String {
    job.reason.as_ref().map_or(job.status.clone(), |reason| format!("{}: {reason}", job.status))
}

pub async fn list_jobs(env: &Env, request: v1::ListJobsRequest) -> Result<()> {
    let jobs = env.connect_client().await?.schedule().list(request).await?.into_inner().jobs;
    if env.json {
        return Ok(output::print_json(&json::serialize_list(&jobs, json::serialize_job))?);
    }
    let format_row = |job: &v1::Job| {
        let when = truncate_to_line(&job.description, 50) + if job.made_by_model { " (made by a model)" } else { "" };
        let next = format_optional_cell(job.next_run_at_ms.map(format_local_time));
        [job.id.clone(), describe_target(job).into(), format_status(job), when, next, truncate_to_line(&job.prompt, 60)]
    };
    let empty_message = "No jobs are waiting; `agent schedule --at TIME PROMPT` adds one.";
    Ok(output::print_table(
        ["JOB", "SESSION", "STATUS", "WHEN", "NEXT RUN", "PROMPT"],
        jobs.iter().map(format_row),
        empty_message,
    )?)
}

pub async fn show_job(env: &Env, request: v1::JobRequest) -> Result<()> {
    let mut schedule = env.connect_client().await?.schedule();
    let job = schedule.show(request).await?.into_inner();
    let runs = schedule.runs(v1::ListRunsRequest { job: job.id.clone(), limit: 10 }).await?.into_inner().runs;
    let mut data = json::serialize_job(&job);
    data["runs"] = json::serialize_list(&runs, json::serialize_run);
    if env.json {
        return Ok(output::print_json(&data)?);
    }
    let job_limits = data["limits"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let job_limits: Vec<_> = job_limits.map(|(name, value)| format!("{name} {value}")).collect();
    let max_delay =
        job.max_late_ms.map(|ms| format!(", at most {:#} late", jiff::SignedDuration::from_millis(ms as i64)));
    let fields = [
        ("job", Some(job.id.clone() + if job.made_by_model { ", made by a model" } else { "" })),
        ("status", Some(format_status(&job))),
        ("session", Some(describe_target(&job).into())),
        ("when", Some(describe_trigger(&job))),
        ("if", job.condition.clone()),
        ("may do", job.permissions.clone()),
        ("missed", Some(job.missed.clone() + &max_delay.unwrap_or_default())),
        ("limits", Some(if job_limits.is_empty() { "those in the settings".into() } else { job_limits.join(", ") })),
        ("today", job.spent_today.map(|usage| format_usage(&usage))),
        ("prompt", Some(job.prompt.clone())),
    ];
    let format_field =
        |(name, value): (&str, Option<String>)| Some(format!("{name:9}{}\n", value?.replace('\n', "\n         ")));
    output::print_line(fields.into_iter().filter_map(format_field).collect::<String>())?;
    print_runs(runs)
}

pub async fn list_runs(env: &Env, request: v1::ListRunsRequest) -> Result<()> {
    let runs = env.connect_client().await?.schedule().runs(request).await?.into_inner().runs;
    if env.json { Ok(output::print_json(&json::serialize_list(&runs, json::serialize_run))?) } else { print_runs(runs) }
}

fn format_usage(usage: &v1::Usage) -> String {
    format!(
        "{} tokens{}",
        usage.input + usage.output,
        usage.cost.map(|cost| format!(", ${cost:.4}")).unwrap_or_default()
    )
}

fn print_runs(runs: Vec<v1::Run>) -> Result<()> {
    let zone = TimeZone::system();
    let format_row = |run: v1::Run| {
        // The date is omitted if it equals the date in the SCHEDULED column.
        let to_local_time = |ms| to_timestamp(ms).to_zoned_datetime(zone.clone());
        let select_format =
            |ms| if to_local_time(ms).date() == to_local_time(run.scheduled_at_ms).date() { "%T" } else { "%F %T" };
        let [started, finished] = [run.started_at_ms, run.finished_at_ms]
            .map(|ms| format_optional_cell(ms.map(|ms| to_local_time(ms).strftime(select_format(ms)).to_string())));
        let duration_and_usage = json::get_duration_ms(&run)
            .zip(run.usage)
            .map(|(ms, usage)| format!("{:.1} s, {}", ms as f64 / 1e3, format_usage(&usage)));
        let mut status = run.status;
        if run.late {
            status += " (late)";
        }
        if run.count > 1 {
            status += &format!(" (for {} times)", run.count);
        }
        if let Some(error) = &run.error {
            status += &format!(": {}", truncate_to_line(error, 200));
        }
        [
            run.id,
            run.session,
            format_local_time(run.scheduled_at_ms),
            started,
            finished,
            format_optional_cell(duration_and_usage),
            format_optional_cell(run.changes.map(|changes| changes.to_string())),
            status,
        ]
    };
    let header = ["RUN", "SESSION", "SCHEDULED", "STARTED", "FINISHED", "TOOK", "CHANGES", "STATUS"];
    Ok(output::print_table(header, runs.into_iter().map(format_row), "No runs yet.")?)
}
