//! The budget limits of unattended work.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ErrorKind, Result};

/// In the settings, these limits are the defaults, and the daily limits cover all jobs together. A job's own limits
/// override them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Limits {
    pub max_requests: Option<u32>,
    pub max_minutes: Option<f64>,
    /// The maximum cost of a run, in US dollars.
    pub max_cost: Option<f64>,
    pub daily_tokens: Option<u64>,
    pub daily_cost: Option<f64>,
}

impl Limits {
    pub fn validate(self) -> Result<Self> {
        let run_limits = [
            ("`--max-requests` or `budget.maxRequests`", self.max_requests.map(f64::from)),
            ("`--max-time` or `budget.maxMinutes`", self.max_minutes),
            ("`--max-cost` or `budget.maxCost`", self.max_cost),
        ];
        for (name, limit) in run_limits {
            if let Some(limit) = limit.filter(|limit| limit.is_nan() || *limit <= 0.0) {
                return Err(ErrorKind::Invalid
                    .with_message(format_args!("invalid {name}: expected a number greater than 0, got {limit}")));
            }
        }
        match self.daily_cost.filter(|cost| cost.is_nan() || *cost < 0.0) {
            Some(cost) => Err(ErrorKind::Invalid.with_message(format_args!(
                "invalid `--daily-cost` or `budget.dailyCost`: expected a number of at least 0, got {cost}"
            ))),
            None => Ok(self),
        }
    }
}
