//! `/schedule` and `/heartbeat`, and the work that they share with the `schedule` tool.

use std::sync::Arc;

use agentd_harness::{BoxError, Command, Context, Extension, Flow, PromptOrigin, Tool, Workspace, async_trait};
use jiff::Timestamp;
use serde_json::Map;

use super::job_creator::JobCreator;
use crate::scheduler::{Job, JobAction, JobRequest, Run, time_parser};
use crate::sessions::SessionEntry;

const SCHEDULE_USAGE: &str = "usage: /schedule [list | at TIME TEXT | every PERIOD TEXT | cron \"FIELDS\" TEXT | \
    watch GLOB TEXT | show JOB | pause JOB | resume JOB | run JOB | cancel JOB]; \
    --to, --tz, --if, --missed and --max-late go before the text";
const HEARTBEAT_USAGE: &str = "usage: /heartbeat [every PERIOD TEXT | status | pause | resume | clear]";
const MAX_LISTED_JOBS: usize = 50;

#[derive(Clone)]
pub struct ScheduleCommands {
    pub creator: JobCreator,
    pub session_entry: Arc<SessionEntry>,
}

impl ScheduleCommands {
    pub(super) async fn add_job(
        &self,
        cx: &Context,
        request: JobRequest,
        sender: &PromptOrigin,
    ) -> Result<String, BoxError> {
        let target =
            request.to.as_ref().map_or(Ok(self.session_entry.clone()), |name| self.creator.sessions.find(name))?;
        let mut warnings = Vec::new();
        let job = self.creator.create_job(request.validate(&cx.workspace(), sender)?, &target, &mut warnings).await?;
        let workspace = target.load_workspace()?;
        warnings.extend(target.record().model.key_variable.map(|key| key.format_unstored_warning(&workspace)));
        Ok([self.describe_job(cx, &job, 3)?].into_iter().chain(warnings).collect::<Vec<_>>().join("\nNote: "))
    }

    pub(super) async fn apply_action(
        &self,
        cx: &Context,
        action: JobAction,
        job: &str,
        sender: &PromptOrigin,
    ) -> Result<String, BoxError> {
        let (job, run) = self.creator.scheduler.apply_job_action(action, job, sender).await?;
        Ok(self.describe_job(cx, &job, 1)? + &run.map(|run| format!("\nRun {run} is queued.")).unwrap_or_default())
    }

    /// Lists this session's jobs, and the jobs that its model created for other sessions.
    pub(super) fn list_jobs(&self, cx: &Context) -> Result<String, BoxError> {
        let session_id = Some(&self.session_entry.id);
        let mut jobs = self.creator.scheduler.list_jobs("", false);
        jobs.retain(|job| {
            job.session.as_ref() == session_id || job.spec.created_by.as_deref() == Some(&self.session_entry.id)
        });
        let mut lines = jobs
            .iter()
            .take(MAX_LISTED_JOBS)
            .map(|job| self.describe_job(cx, job, 1))
            .collect::<Result<Vec<_>, _>>()?;
        if jobs.len() > MAX_LISTED_JOBS {
            lines.push("`agent schedule list` has the rest.".into());
        }
        Ok(if lines.is_empty() { "This session has no jobs waiting.".into() } else { lines.join("\n") })
    }

    pub(super) async fn show_job(&self, cx: &Context, job: &str) -> Result<String, BoxError> {
        let job = self.creator.scheduler.find_job(job)?;
        let format_run = |run: Run| {
            let due = format_local_time(cx, run.scheduled_at);
            let status = run.status;
            let tokens = run.usage.total_tokens();
            let times = [("started", run.started_at), ("finished", run.finished_at)];
            let times: String = times
                .iter()
                .filter_map(|(label, time)| Some(format!(", {label} {}", format_local_time(cx, (*time)?))))
                .collect();
            format!("\nDue {due}{times}: {status}, {tokens} tokens. {}", run.error.unwrap_or_default())
        };
        let runs: String = self.creator.scheduler.list_runs(Some(&job), 5).await?.into_iter().map(format_run).collect();
        Ok(self.describe_job(cx, &job, 3)? + if runs.is_empty() { "\nIt has not run yet." } else { &runs })
    }

    fn describe_job(&self, cx: &Context, job: &Job, time_count: usize) -> Result<String, BoxError> {
        let target = job
            .session
            .as_ref()
            .and_then(|id| self.creator.sessions.find_by_id(id))
            .map_or("a new session".into(), |session_entry| session_entry.name());
        let next: Vec<_> = job
            .spec
            .list_times_from(job.get_next_run_time())
            .take(time_count)
            .map(|time| format_local_time(cx, time))
            .collect();
        let next = if next.is_empty() { String::new() } else { format!(" Next: {}.", next.join(", ")) };
        let creator_note = if job.spec.created_by.is_some() { ", made by a model" } else { "" };
        let prompt = self.creator.scheduler.load_prompt(job)?;
        let rule = job.spec.describe_trigger();
        Ok(format!("Job {} ({}{creator_note}): {rule}, sends {target} \"{prompt:.200}\".{next}", job.id, job.status))
    }

    async fn run_schedule_command(&self, cx: &Context, arguments: &str) -> Result<String, BoxError> {
        let (first, rest) = split_first_word(arguments);
        match (first, serde_json::from_value::<JobAction>(first.into())) {
            ("" | "list", _) => self.list_jobs(cx),
            ("show" | "runs", _) => self.show_job(cx, rest).await,
            (_, Ok(action)) => self.apply_action(cx, action, rest, &cx.origin()).await,
            _ => self.add_job(cx, parse_job_request(arguments).ok_or(SCHEDULE_USAGE)?, &cx.origin()).await,
        }
    }

    async fn run_heartbeat_command(&self, cx: &Context, arguments: &str) -> Result<String, BoxError> {
        let heartbeat_job =
            self.creator.scheduler.list_session_jobs(&self.session_entry.id).into_iter().find(|job| job.spec.heartbeat);
        let sender = cx.origin();
        match (split_first_word(arguments).0.to_lowercase().as_str(), heartbeat_job) {
            ("every", previous_job) => {
                let request =
                    parse_job_request(arguments).filter(|request| request.to.is_none()).ok_or(HEARTBEAT_USAGE)?;
                let text = self.add_job(cx, JobRequest { heartbeat: true, ..request }, &sender).await?;
                if let Some(previous_job) = previous_job {
                    self.creator.scheduler.apply_job_action(JobAction::Cancel, &previous_job.id, &sender).await?;
                }
                Ok(text)
            }
            ("" | "status" | "clear", None) => Ok("This session has no heartbeat.".into()),
            ("" | "status", Some(heartbeat_job)) => self.show_job(cx, &heartbeat_job.id).await,
            ("pause", Some(heartbeat_job)) => self.apply_action(cx, JobAction::Pause, &heartbeat_job.id, &sender).await,
            ("resume", Some(heartbeat_job)) => {
                self.apply_action(cx, JobAction::Resume, &heartbeat_job.id, &sender).await
            }
            ("clear", Some(heartbeat_job)) => {
                self.apply_action(cx, JobAction::Cancel, &heartbeat_job.id, &sender).await
            }
            ("pause" | "resume", None) => {
                Err("this session has no heartbeat; `/heartbeat every 10m TEXT` starts one".into())
            }
            _ => Err(HEARTBEAT_USAGE.into()),
        }
    }
}

#[async_trait]
impl Extension for ScheduleCommands {
    fn name(&self) -> &str {
        "schedule"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(self.clone())]
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("schedule", "List this session's jobs, or add one (at 17:00 TEXT; every 2h TEXT)").immediate(),
            Command::new("heartbeat", "Look around now and then (every 10m TEXT; status; pause; resume; clear)")
                .immediate(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        cx.reply_to_user(if name == "schedule" {
            self.run_schedule_command(cx, arguments).await
        } else {
            self.run_heartbeat_command(cx, arguments).await
        }?)?;
        Ok(Flow::Done)
    }
}

/// Parses options as `agent schedule` accepts them, followed by the prompt. The first option's dashes are optional.
fn parse_job_request(arguments: &str) -> Option<JobRequest> {
    let mut options = Map::new();
    let mut rest = arguments;
    while options.is_empty() || rest.starts_with("--") {
        let (name, remainder) = split_first_word(rest);
        let (value, remainder) = if name.ends_with("at") { split_time(remainder) } else { split_first_word(remainder) };
        options.insert(name.trim_start_matches("--").to_lowercase(), value.into());
        rest = remainder;
    }
    let (first_word, remainder) = split_first_word(rest);
    let prompt = Some(if remainder.is_empty() { first_word } else { rest }).filter(|prompt| !prompt.is_empty())?;
    Some(JobRequest { prompt: prompt.into(), ..serde_json::from_value(options.into()).ok()? })
}

/// Splits a leading time from `text`. A time has up to three words, as in `tomorrow at 9am`.
fn split_time(text: &str) -> (&str, &str) {
    let now = Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let mut ends: Vec<_> = text.match_indices(' ').take(3).map(|(index, _)| index).collect();
    ends.retain(|end| time_parser::parse_time(&text[..*end], &now).is_ok() && !text[..*end].ends_with(" at"));
    ends.last().map_or_else(|| split_first_word(text), |end| (&text[..*end], text[*end..].trim_start()))
}

/// Splits the first word, or a leading quoted string, from the rest of `text`.
fn split_first_word(text: &str) -> (&str, &str) {
    let quoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.split_once(quote));
    let (word, rest) = quoted.or(text.split_once(char::is_whitespace)).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn format_local_time(cx: &Context, time: Timestamp) -> String {
    time.to_zoned_datetime(cx.workspace().time_zone()).strftime("%a %F %T %Z").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsed_prompt_is_a_nonempty_substring_of_the_input() {
        let samples = [
            "at tomorrow at 9am Look around",
            "cron \"0 9 * * *\" --tz UTC --if 'test -f x' /academy",
            "every 2h 'Say é'",
        ];
        for text in agentd_testkit::generate_mutations(&samples, 3000) {
            if let Some(request) = parse_job_request(&text) {
                assert!(!request.prompt.is_empty(), "{text:?}");
                assert!(text.contains(&request.prompt), "{text:?}");
            }
        }
    }
}
