//! Token usage and cost of model requests: the history that users see, and the counters that budgets check.

mod history;
mod spending;

pub use history::{UsageHistory, UsageRecord};
pub use spending::BudgetTracker;
