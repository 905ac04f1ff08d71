//! Lists and runs tools, and gives a tool call its sandbox.

use std::sync::Arc;

use super::Context;
use crate::confine::{Permissions, Sandbox};
use crate::session::gates;
use crate::{
    BoxError, SessionError, ToolCall, ToolEffects, ToolInfo, ToolOutput, ToolResult, ToolSpec, truncate_middle,
};

impl Context {
    /// Returns the session's tools that are in `names`, and its default active tools if `include_defaults` is true.
    pub fn get_tool_specs(&self, names: &[&str], include_defaults: bool) -> Vec<Arc<ToolSpec>> {
        let tool_registry = self.turn.shared.tool_registry();
        tool_registry.get_specs(&tool_registry.find_indices(|index, name| {
            names.contains(&name) || include_defaults && tool_registry.default_active_indices.contains(&index)
        }))
    }

    /// Runs `call` if its tool is in `allowed` and every gate allows it without approval. Nothing is recorded.
    pub async fn run_tool(&self, allowed: &[&str], call: &ToolCall) -> ToolResult {
        let tool_registry = self.turn.shared.tool_registry();
        let active = tool_registry.find_indices(|_, name| allowed.contains(&name));
        let output = tool_registry
            .run(&self.turn, &active, call, gates::authorize_call_without_approval(&self.turn, call))
            .await;
        let ToolOutput { text, images, is_error, .. } = output.unwrap_or_else(Into::into);
        let text = truncate_middle(&self.get_secrets().redact(&text), self.max_tool_output_bytes()).into();
        ToolResult { images, ..call.to_result(text, is_error) }
    }

    /// Runs every extension's `before_tool` hook.
    pub(crate) async fn announce_call(&self, call: &ToolCall) -> Result<(), BoxError> {
        for extension in &self.turn.shared.extensions {
            extension.before_tool(&self.with_source(extension.name()), call).await?;
        }
        Ok(())
    }

    /// Returns the maximum size of one tool result for this turn's model.
    pub fn max_tool_output_bytes(&self) -> usize {
        self.turn.max_tool_output_bytes()
    }

    /// Whether the gates are checking this call again, after it waited for approval.
    pub fn is_rechecking_after_approval(&self) -> bool {
        let journal = self.turn.shared.journal.lock();
        journal.conversation.approval.is_some() || journal.conversation.has_approved_call_started
    }

    /// Returns the sandbox for the processes and file accesses of this call.
    pub fn get_sandbox(&self) -> Result<Option<Sandbox>, BoxError> {
        for extension in &self.turn.shared.extensions {
            if let Some(mut sandbox) = extension.sandbox(&self.turn.create_context(extension.name()))? {
                if self.unconfined {
                    sandbox.policy = None;
                }
                return Ok(Some(sandbox));
            }
        }
        Ok(None)
    }

    /// Whether this turn has read-only permissions.
    pub fn is_read_only(&self) -> Result<bool, BoxError> {
        let permissions = self.get_sandbox()?.and_then(|sandbox| Some(sandbox.sender.scope()?.permissions));
        Ok(permissions == Some(Permissions::ReadOnly))
    }

    /// Runs the blocking `operation` inside the sandbox.
    pub(crate) async fn run_sandboxed<T: Send + 'static>(
        &self,
        operation: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BoxError> {
        let result = match self.get_sandbox()?.and_then(|sandbox| sandbox.policy) {
            Some(confinement) => tokio::task::spawn_blocking(move || confinement.run_sandboxed(operation)).await?,
            None => Ok(tokio::task::spawn_blocking(operation).await?),
        };
        Ok(result?)
    }

    /// Returns every tool of the session.
    pub fn list_tools(&self) -> Vec<ToolInfo> {
        self.turn.shared.tool_registry().list_tools()
    }

    /// Returns the effects of the tool `tool_name`, including those of any tool that it overrides.
    pub fn get_tool_effects(&self, tool_name: &str) -> ToolEffects {
        self.turn.shared.tool_registry().get_effects(tool_name)
    }

    /// Collects the tools of every extension again. The result applies from the next step.
    pub fn refresh_tools(&self) -> Result<(), SessionError> {
        let shared = &self.turn.shared;
        let mut registry = shared.tool_registry.write();
        *registry = Arc::new(registry.rebuild(&shared.extensions)?);
        Ok(())
    }
}
