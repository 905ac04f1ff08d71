//! Each account's usage today and in its latest run, and the checks against the budget limits.

use std::collections::HashMap;
use std::time::Duration;

use agentd_harness::{BudgetLimit, TurnEndReason, TurnError, Usage};
use jiff::civil::Date;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::config::Limits;
use crate::ids::{Account, JobId};
use crate::store::{Batch, Store};

const KEY_PREFIX: &str = "spent/";
/// The name of the record that sums all accounts. No account has this name.
const TOTAL_RECORD_NAME: &str = "all";
const DEFAULT_DAILY_TOKENS: u64 = 5_000_000;
const DEFAULT_MAX_REQUESTS: u32 = 50;

#[derive(Clone, Default, Serialize, Deserialize)]
struct DailyRecord {
    #[serde(rename = "job")]
    name: String,
    /// In the machine's time zone.
    day: Date,
    usage: Usage,
}

pub struct BudgetTracker {
    store: Store,
    /// Each account's usage on the latest day on which it had any, keyed by record name.
    daily_records: Mutex<HashMap<String, DailyRecord>>,
    /// The usage of each job's latest run, including the turns that the run started in other sessions.
    runs: Mutex<HashMap<JobId, RunUsage>>,
}

#[derive(Default)]
struct RunUsage {
    request_count: u32,
    cost: f64,
    has_timed_out: bool,
}

impl BudgetTracker {
    pub fn open(store: Store) -> Result<Self> {
        let records =
            store.scan::<DailyRecord>(KEY_PREFIX).map(|record| record.map(|record| (record.name.clone(), record)));
        Ok(Self { daily_records: Mutex::new(records.collect::<Result<_>>()?), runs: Mutex::default(), store })
    }

    /// Returns today's usage of one account, or of all accounts together.
    pub fn get_usage_today(&self, account: Option<&Account>) -> Usage {
        let name = account.map_or(TOTAL_RECORD_NAME.into(), Account::to_string);
        let records = self.daily_records.lock();
        records.get(&name).filter(|record| record.day == get_today()).map(|record| record.usage).unwrap_or_default()
    }

    /// Fails if a daily limit is reached. A job's limit bounds its own usage; if it exceeds the shared limit, it also
    /// raises the shared limit for that job.
    pub fn check_daily_limits(
        &self,
        account: Option<&Account>,
        job_limits: &Limits,
        shared_limits: &Limits,
    ) -> Result<(), TurnError> {
        let total_usage = self.get_usage_today(None);
        let account_usage = account.map(|account| self.get_usage_today(Some(account))).unwrap_or_default();
        let shared_tokens =
            shared_limits.daily_tokens.unwrap_or(DEFAULT_DAILY_TOKENS).max(job_limits.daily_tokens.unwrap_or(0));
        let shared_cost = shared_limits.daily_cost.map(|cost| cost.max(job_limits.daily_cost.unwrap_or(0.0)));
        let format_reached_tokens = |usage: Usage, limit: Option<u64>| {
            Some(format!("{} tokens", limit.filter(|limit| usage.total_tokens() >= *limit)?))
        };
        let format_reached_cost = |usage: Usage, limit: Option<f64>| {
            Some(format!("${}", limit.filter(|limit| usage.cost.unwrap_or(0.0) >= *limit)?))
        };
        let checks = [
            (format_reached_tokens(total_usage, Some(shared_tokens)), "`budget.dailyTokens`"),
            (format_reached_cost(total_usage, shared_cost), "`budget.dailyCost`"),
            (format_reached_tokens(account_usage, job_limits.daily_tokens), "the job's `--daily-tokens`"),
            (format_reached_cost(account_usage, job_limits.daily_cost), "the job's `--daily-cost`"),
        ];
        match checks.into_iter().find_map(|(limit, setting)| Some((limit?, setting))) {
            None => Ok(()),
            Some((limit, setting)) => Err(TurnError {
                reason: TurnEndReason::BudgetExceeded { limit: BudgetLimit::Daily },
                message: format!(
                    "the day's budget is spent ({limit}); it starts again at midnight, or raise {setting}"
                ),
            }),
        }
    }

    /// Counts one more request for the job's run, unless the run has reached a limit.
    pub fn reserve_request(
        &self,
        job_id: &JobId,
        job_limits: &Limits,
        shared_limits: &Limits,
    ) -> Result<(), TurnError> {
        let max_requests = job_limits.max_requests.or(shared_limits.max_requests).unwrap_or(DEFAULT_MAX_REQUESTS);
        let mut runs = self.runs.lock();
        let run = runs.entry(job_id.clone()).or_default();
        if run.has_timed_out {
            return Err(build_run_error("the run has reached its time limit; `--max-time` raises it".into()));
        }
        if run.request_count >= max_requests {
            return Err(build_run_error(format!(
                "the run reached its limit of {max_requests} model requests; `--max-requests` raises it"
            )));
        }
        if let Some(max_cost) = job_limits.max_cost.or(shared_limits.max_cost).filter(|max_cost| run.cost >= *max_cost)
        {
            return Err(build_run_error(format!(
                "the run reached its cost limit of ${max_cost}; `--max-cost` raises it"
            )));
        }
        run.request_count += 1;
        Ok(())
    }

    /// Makes later requests of the account's run fail, and returns the error that ends its turn.
    pub fn record_timeout(&self, account: &Account, time_limit: Duration) -> TurnError {
        if let Some(job_id) = account.as_job_id() {
            self.runs.lock().entry(job_id.clone()).or_default().has_timed_out = true;
        }
        build_run_error(format!("the run reached its time limit of {time_limit:.0?}; `--max-time` raises it"))
    }

    pub fn reset_run(&self, job_id: &JobId) {
        self.runs.lock().remove(job_id);
    }

    pub fn retain_runs(&self, predicate: impl Fn(&JobId) -> bool) {
        self.runs.lock().retain(|job_id, _| predicate(job_id));
    }

    pub fn record_usage(&self, account: &Account, usage: Usage) {
        if let Some(job_id) = account.as_job_id() {
            self.runs.lock().entry(job_id.clone()).or_default().cost += usage.cost.unwrap_or(0.0);
        }
        let day = get_today();
        let mut records = self.daily_records.lock();
        let mut batch = Batch::default();
        if records.get(TOTAL_RECORD_NAME).is_some_and(|record| record.day != day) {
            for (name, _) in records.drain() {
                batch.remove(format!("{KEY_PREFIX}{name}"));
            }
        }
        for name in [account.to_string(), TOTAL_RECORD_NAME.into()] {
            let key = format!("{KEY_PREFIX}{name}");
            let record = records.entry(name.clone()).or_insert(DailyRecord { name, day, usage: Usage::default() });
            record.usage += usage;
            batch.put(key, record);
        }
        self.store.commit(batch);
    }
}

fn build_run_error(message: String) -> TurnError {
    TurnError { reason: TurnEndReason::BudgetExceeded { limit: BudgetLimit::Run }, message }
}

fn get_today() -> Date {
    jiff::ZonedDateTime::now().date()
}
