//! The `schedule` tool.

use agentd_harness::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec, async_trait};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::schedule_commands::ScheduleCommands;
use crate::scheduler::{JobAction, JobRequest};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    action: Verb,
    /// For add: a message or slash command; /academy is the quiz
    prompt: Option<String>,
    /// Local time: +30m, 17:00, tomorrow 9am, 2027-03-01 09:00
    at: Option<String>,
    cron: Option<String>,
    /// Such as 90m
    every: Option<String>,
    /// A session's name; this one by default
    to: Option<String>,
    /// A job's id
    job: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Add,
    List,
    Show,
    Pause,
    Resume,
    Cancel,
}

#[async_trait]
impl Tool for ScheduleCommands {
    fn spec(&self) -> ToolSpec {
        let description =
            "Send a prompt to a session later (at) or repeatedly (cron or every). show gives a job's runs.";
        ToolSpec::new::<Arguments>("schedule", description)
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::HOST_STATE
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { action, prompt, at, cron, every, to, job } = serde_json::from_value(arguments)?;
        // Models fill the fields that they do not need with empty text.
        let [at, cron, every, to, job] = [at, cron, every, to, job].map(|field| field.filter(|text| !text.is_empty()));
        let sender = cx.get_sandbox()?.ok_or("This session has no limits to give a job.")?.sender;
        let require_job_id = || job.as_deref().ok_or("Give the job's id in `job`; `list` shows them.");
        let text = match action {
            Verb::Add => {
                let request =
                    JobRequest { at, cron, every, to, prompt: prompt.unwrap_or_default(), ..JobRequest::default() };
                self.add_job(cx, request, &sender).await?
            }
            Verb::List => self.list_jobs(cx)?,
            Verb::Show => self.show_job(cx, require_job_id()?).await?,
            Verb::Pause => self.apply_action(cx, JobAction::Pause, require_job_id()?, &sender).await?,
            Verb::Resume => self.apply_action(cx, JobAction::Resume, require_job_id()?, &sender).await?,
            Verb::Cancel => self.apply_action(cx, JobAction::Cancel, require_job_id()?, &sender).await?,
        };
        Ok(text.into())
    }
}
