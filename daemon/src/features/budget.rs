//! Enforces the limits of unattended turns. A turn that the user started or has steered has none.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::{
    BoxError, Context, Extension, PromptOrigin, Status, TurnError, TypedError, Usage, Workspace, async_trait,
};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::pricing::{find_cost_limit, format_missing_price};
use crate::config::{Limits, SettingsSource};
use crate::events::{SessionEvent, SessionSubscriber};
use crate::ids::{Account, RunId};
use crate::scheduler::{Job, Scheduler};
use crate::usage::BudgetTracker;

const DEFAULT_MAX_MINUTES: f64 = 30.0;

/// The limits that apply to unattended work, and the usage that they are compared with.
#[derive(Clone)]
pub struct Budgets {
    pub settings: SettingsSource,
    pub scheduler: Arc<Scheduler>,
    pub spending: Arc<BudgetTracker>,
}

impl Budgets {
    /// Checks that today's budget allows a run of `job`, and applies the current `concurrentRuns`.
    pub fn check_run(&self, job: &Job, workspace: &Workspace) -> Result<(), TurnError> {
        // Invalid settings block the session, which then reports them.
        let Ok(settings) = self.settings.load(workspace) else { return Ok(()) };
        self.scheduler.set_concurrent_runs(settings.concurrent_runs);
        // A skipped keyed job would never be due again. Its first model request, if any, is refused instead.
        if job.spec.keyed_data.is_some() {
            return Ok(());
        }
        let job_limits = job.spec.limits.as_deref().copied().unwrap_or_default();
        self.spending.check_daily_limits(Some(&Account::Job(job.id.clone())), &job_limits, &settings.budget)
    }

    /// Returns the limits of the account's job, and those in the settings.
    fn load_limits(&self, account: &Account, workspace: &Workspace) -> Result<(Limits, Limits), BoxError> {
        let job = account.as_job_id().and_then(|id| self.scheduler.get_job(id));
        let job_limits = job.and_then(|job| job.spec.limits.as_deref().copied()).unwrap_or_default();
        Ok((job_limits, self.settings.load(workspace)?.budget.validate()?))
    }
}

/// Applies [`Budgets`] to one session.
#[derive(Clone)]
pub struct BudgetEnforcer {
    budgets: Budgets,
    /// Ends the current turn at its time limit.
    timer: Arc<Mutex<Option<AbortOnDropHandle<()>>>>,
}

impl BudgetEnforcer {
    pub fn new(budgets: Budgets) -> Self {
        Self { budgets, timer: Arc::default() }
    }
}

#[async_trait]
impl Extension for BudgetEnforcer {
    fn name(&self) -> &str {
        "budget"
    }

    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        *self.timer.lock() = None;
        let Some(account) = Account::from_origin(&cx.origin()) else { return Ok(()) };
        let (job_limits, shared_limits) = self.budgets.load_limits(&account, &cx.workspace())?;
        let minutes = job_limits.max_minutes.or(shared_limits.max_minutes).unwrap_or(DEFAULT_MAX_MINUTES);
        let time_limit = Duration::try_from_secs_f64(minutes * 60.0).unwrap_or(Duration::MAX);
        let spending = self.budgets.spending.clone();
        let cx = cx.clone();
        // A timer is needed because one tool call or one slow stream can outlast the limit.
        let timer = tokio::spawn(async move {
            cx.sleep_active_time(time_limit).await;
            if let Some(account) = Account::from_origin(&cx.origin()) {
                cx.fail_turn(spending.record_timeout(&account, time_limit));
            }
        });
        *self.timer.lock() = Some(AbortOnDropHandle::new(timer));
        Ok(())
    }

    async fn before_request(&self, cx: &Context) -> Result<(), BoxError> {
        let Some(account) = find_account(cx) else { return Ok(()) };
        let (job_limits, mut shared_limits) = self.budgets.load_limits(&account, &cx.workspace())?;
        self.budgets.spending.check_daily_limits(Some(&account), &job_limits, &shared_limits)?;
        // Only a job has runs, so only the daily limits apply to other accounts.
        if account.as_job_id().is_none() {
            shared_limits.max_cost = None;
        }
        if let Some(limit_name) = find_cost_limit(&job_limits, &shared_limits)
            && let Some(model) = cx.model().filter(|model| !model.capabilities().has_price)
        {
            return Err(TypedError::new("MissingPrice", format_missing_price(&model.info().id, limit_name)).into());
        }
        if let Some(job_id) = account.as_job_id() {
            self.budgets.spending.reserve_request(job_id, &job_limits, &shared_limits)?;
        }
        Ok(())
    }

    fn after_request(&self, cx: &Context, usage: Usage) {
        if let Some(account) = find_account(cx) {
            self.budgets.spending.record_usage(&account, usage);
        }
    }
}

impl SessionSubscriber for BudgetEnforcer {
    fn handle_event(&self, event: SessionEvent<'_>) {
        match event {
            SessionEvent::PromptStarted { origin, .. } => {
                if let Some(run_id) = RunId::from_origin(origin) {
                    self.budgets.spending.reset_run(&run_id.job);
                }
            }
            SessionEvent::StatusChanged(Status::Idle | Status::Blocked(_) | Status::Stopped) => {
                *self.timer.lock() = None
            }
            _ => {}
        }
    }
}

/// Returns the account that a request is charged to. `None` if the request is attended.
pub fn find_account(cx: &Context) -> Option<Account> {
    if cx.is_background() { Some(Account::Background) } else { Account::from_origin(&cx.origin()) }
}

/// Returns the origin of an unattended prompt that this turn sends. The prompt has the turn's permissions, and is charged
/// to the turn's account, or else to `default_account`.
pub fn derive_unattended_origin(cx: &Context, default_account: Account) -> Result<PromptOrigin, BoxError> {
    let sandbox = cx.get_sandbox()?.ok_or("cannot derive the prompt origin: no extension returned a sandbox policy")?;
    let mut origin = sandbox.sender;
    if let PromptOrigin::Agent { job, .. } = &mut origin {
        job.get_or_insert_with(|| default_account.into());
    }
    Ok(origin)
}
