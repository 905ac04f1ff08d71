//! The scheduler's hooks into the turns of its runs.

use std::sync::Arc;

use agentd_harness::{Admission, BoxError, Context, Extension, Prompt, TurnEnd, async_trait};

use super::budget::Budgets;
use crate::ids::RunId;
use crate::scheduler::{RunOutcome, RunTracker};
use crate::sessions::SessionEntry;

/// The reply with which a heartbeat reports that nothing needs attention.
const HEARTBEAT_OK: &str = "HEARTBEAT_OK";

pub struct RunHooks {
    pub budgets: Budgets,
    pub tracker: Arc<RunTracker>,
    pub session_entry: Arc<SessionEntry>,
}

#[async_trait]
impl Extension for RunHooks {
    fn name(&self) -> &str {
        "scheduler"
    }

    fn admit_prompt(&self, prompt: &Prompt) -> Admission {
        let Some(run_id) = RunId::from_origin(&prompt.origin) else { return Admission::Accept };
        let scheduler = &self.budgets.scheduler;
        let admission = scheduler.admit_run(&run_id, &self.session_entry);
        if admission == Admission::Accept
            && let (Some(job), Ok(workspace)) = (scheduler.get_job(&run_id.job), self.session_entry.load_workspace())
            && let Err(error) = self.budgets.check_run(&job, &workspace)
        {
            scheduler.end_run(&run_id, RunOutcome::from_budget_error(&error));
            return Admission::Reject(error.message);
        }
        admission
    }

    /// A turn that resumes after a restart publishes no `PromptStarted` event.
    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        if let Some(run_id) = cx.origins().first().and_then(RunId::from_origin) {
            self.tracker.set_current_run(cx.prompt_id(), run_id);
        }
        Ok(())
    }

    /// A heartbeat that found nothing is removed from the context.
    async fn on_turn_end(&self, cx: &Context, end: TurnEnd<'_>) -> Result<(), BoxError> {
        let (Some(reply), Some(run_id)) = (end.reply, RunId::from_origin(&cx.origin())) else { return Ok(()) };
        let is_heartbeat = self.budgets.scheduler.get_job(&run_id.job).is_some_and(|job| job.spec.heartbeat);
        if is_heartbeat && reply.trim_matches(|c: char| !c.is_alphanumeric()).eq_ignore_ascii_case(HEARTBEAT_OK) {
            cx.exclude_turn_from_context()?;
        }
        Ok(())
    }
}
