//! Approval requests for tool calls. A request is stored in the transcript, so it survives disconnects and restarts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ToolCall;

/// One gate's requirement that the user approve a call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalRequirement {
    /// Explains why the call requires approval.
    pub reason: String,
    /// The key that is stored if the user answers "always". The gate defines its format.
    #[serde(rename = "grant")]
    pub grant_key: Option<String>,
    /// Whether the approved call runs without the sandbox.
    #[serde(rename = "lifts")]
    pub bypasses_sandbox: bool,
}

/// A request for the user's approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    /// The id to which an answer refers.
    pub id: String,
    /// The call to approve.
    pub call: ToolCall,
    /// One requirement from each gate that requires approval.
    #[serde(rename = "asks")]
    pub requirements: Vec<ApprovalRequirement>,
    /// The time at which an unanswered request is denied.
    #[serde(with = "crate::time")]
    pub expires_at: Timestamp,
}

/// The answer to an approval request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "camelCase")]
pub enum Answer {
    /// The call may run.
    Approved,
    /// The call may not run.
    Denied {
        /// The reason that is sent to the model.
        reason: String,
    },
}

impl Approval {
    /// Returns the reasons of all requirements, one per line.
    pub fn format_reasons(&self) -> String {
        self.requirements.iter().map(|requirement| requirement.reason.as_str()).collect::<Vec<_>>().join("\n")
    }
}
