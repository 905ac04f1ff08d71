//! Why a turn ended. Control flow uses these types, and never the text of an error.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::ModelError;
use crate::{BoxError, Entry, EntryKind, Outcome};

/// Why the work on a prompt ended. It is stored in the transcript.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum TurnEndReason {
    /// The turn succeeded.
    Completed,
    /// The turn was cancelled from outside.
    Interrupted {
        /// What cancelled it.
        source: InterruptSource,
    },
    /// The turn reached a limit on what it may consume.
    BudgetExceeded {
        /// The limit that it reached.
        limit: BudgetLimit,
    },
    /// The provider's rate limit outlasted the retries.
    RateLimited {
        /// The time at which the limit resets, if the provider gave one.
        reset_at: Option<Timestamp>,
    },
    /// Any other error ended the turn.
    Failed,
    /// The prompt was removed from the queue before its turn began.
    Withdrawn,
}

/// What cancelled a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum InterruptSource {
    /// [`crate::Session::interrupt`].
    User,
    /// The session was stopped or suspended.
    Stop,
    /// The process ended during the turn.
    Crash,
}

/// The period that a budget covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BudgetLimit {
    /// One run of a job.
    Run,
    /// One day.
    Daily,
}

/// An error that also sets the reason of the turn that it ends.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TurnError {
    /// The reason to record.
    pub reason: TurnEndReason,
    /// The text for the user.
    pub message: String,
}

/// The ending that [`crate::Extension::on_turn_end`] receives.
#[derive(Clone, Copy, Debug)]
pub struct TurnEnd<'a> {
    /// Why the turn ended.
    pub reason: TurnEndReason,
    /// The model's last reply, if the turn completed with one.
    pub reply: Option<&'a str>,
}

/// The error text of a turn that [`crate::Session::interrupt`] ended.
pub(crate) const USER_INTERRUPT_MESSAGE: &str = "interrupted";
/// Release 0.1.0 stored no reason, and marked an exhausted daily budget only by this text.
const UNTYPED_DAILY_BUDGET_MESSAGE: &str = "the day's budget is spent";

impl TurnEndReason {
    /// Returns the reason that `error` implies.
    pub(crate) fn from_error(error: &BoxError) -> Self {
        match (error.downcast_ref::<TurnError>(), error.downcast_ref::<ModelError>()) {
            (Some(error), _) => error.reason,
            (_, Some(ModelError::RateLimited { reset_at, .. })) => Self::RateLimited { reset_at: *reset_at },
            _ => Self::Failed,
        }
    }

    /// Returns the coarser outcome that clients are shown.
    pub fn to_outcome(self) -> Outcome {
        match self {
            Self::Completed => Outcome::Completed,
            Self::Interrupted { .. } => Outcome::Interrupted,
            Self::BudgetExceeded { .. } | Self::RateLimited { .. } | Self::Failed => Outcome::Failed,
            Self::Withdrawn => Outcome::Withdrawn,
        }
    }
}

impl EntryKind {
    /// Returns the entry that ends the work on `prompts`.
    pub fn from_turn_end(
        prompts: Vec<crate::PromptId>,
        reason: TurnEndReason,
        error: Option<String>,
        usage: crate::Usage,
    ) -> Self {
        Self::TurnEnd { prompts, outcome: reason.to_outcome(), reason: Some(reason), error, usage }
    }
}

impl Entry {
    /// Returns the reason of an [`EntryKind::TurnEnd`] entry. For an entry of release 0.1.0, it is derived from the
    /// other fields.
    pub fn get_turn_end_reason(&self) -> Option<TurnEndReason> {
        let EntryKind::TurnEnd { reason, outcome, error, .. } = &self.kind else { return None };
        let error = error.as_deref().unwrap_or_default();
        Some(reason.unwrap_or_else(|| match outcome {
            Outcome::Completed => TurnEndReason::Completed,
            Outcome::Withdrawn => TurnEndReason::Withdrawn,
            Outcome::Interrupted if error == USER_INTERRUPT_MESSAGE => {
                TurnEndReason::Interrupted { source: InterruptSource::User }
            }
            Outcome::Interrupted => TurnEndReason::Interrupted { source: InterruptSource::Stop },
            Outcome::Failed if error.contains(UNTYPED_DAILY_BUDGET_MESSAGE) => {
                TurnEndReason::BudgetExceeded { limit: BudgetLimit::Daily }
            }
            Outcome::Failed => TurnEndReason::Failed,
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_reason(mut fields: Value) -> TurnEndReason {
        for (name, value) in
            json!({ "seq": 2, "time": "2027-01-01T00:00:00Z", "type": "turnEnd", "prompts": [1], "usage": {} })
                .as_object()
                .unwrap()
        {
            fields[name] = value.clone();
        }
        serde_json::from_str::<Entry>(&fields.to_string()).unwrap().get_turn_end_reason().unwrap()
    }

    #[test]
    fn an_entry_of_the_first_release_has_its_reason_derived() {
        let reason = parse_reason(json!({ "outcome": "failed", "error": "the day's budget is spent (5 tokens)" }));
        assert_eq!(reason, TurnEndReason::BudgetExceeded { limit: BudgetLimit::Daily });
        let reason = parse_reason(json!({ "outcome": "interrupted", "error": "interrupted" }));
        assert_eq!(reason, TurnEndReason::Interrupted { source: InterruptSource::User });
    }

    #[test]
    fn a_stored_reason_overrides_the_error_text() {
        let fields =
            json!({ "outcome": "failed", "reason": { "kind": "failed" }, "error": "the day's budget is spent" });
        assert_eq!(parse_reason(fields), TurnEndReason::Failed);
    }
}
