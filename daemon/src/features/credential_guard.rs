//! Refuses the work that the stored credentials do not permit.

use std::sync::Arc;

use agentd_harness::{BoxError, Context, Extension, ToolCall, Verdict, async_trait};

use super::budget;
use crate::models::Models;

pub struct CredentialGuard(pub Arc<Models>);

#[async_trait]
impl Extension for CredentialGuard {
    fn name(&self) -> &str {
        "credentials"
    }

    /// Checked for each request, so that withdrawing the consent stops a turn that is running.
    async fn before_request(&self, cx: &Context) -> Result<(), BoxError> {
        match (budget::find_account(cx), cx.model()) {
            (Some(_), Some(model)) => Ok(self.0.accounts.check_unattended_use(&model.info().id)?),
            _ => Ok(()),
        }
    }

    /// While the credentials are unreadable, a tool's output could hold a key that cannot be masked.
    async fn gate(&self, _: &Context, _: &ToolCall) -> Result<Verdict, BoxError> {
        self.0.keys.read_stored_keys()?;
        Ok(Verdict::Allow)
    }
}
