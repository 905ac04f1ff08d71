//! Auxiliary model requests, for work such as planning or replaying. They never enter the conversation.

use std::sync::Arc;

use super::Context;
use crate::BoxError;
use crate::model::{Model, Request, Response};
use crate::session::adaptations::Adaptations;
use crate::session::{Turn, send, window};

impl Context {
    /// Returns the model of this turn, if one is configured.
    pub fn model(&self) -> Option<&Arc<dyn Model>> {
        self.turn.model.as_ref()
    }

    /// Returns a context for [`Self::send_model_request`] that uses `model`, or the session's model if that is `None`.
    /// The context may outlive the turn. If `is_background` is true, no prompt requested the work, so it is unattended.
    pub async fn create_auxiliary_context(&self, model: Option<&str>, is_background: bool) -> Result<Self, BoxError> {
        let shared = &self.turn.shared;
        let workspace = self.workspace();
        let model = match model {
            Some(name) => shared.models.resolve_by_name(name, &workspace).await?,
            None => shared.models.resolve(&workspace).await?.ok_or_else(|| shared.models.missing_model_message())?,
        };
        let prompts = self.origins().into_iter().map(|origin| (self.prompt_id(), origin)).collect();
        let turn = Turn::new_auxiliary(&self.turn, prompts, model, is_background);
        Ok(Self { turn, ..self.clone() })
    }

    /// Sends `request` with the session's retries and limits, and records its usage.
    pub async fn send_model_request(&self, request: &Request) -> Result<Response, BoxError> {
        let model = self.turn.model.as_deref().ok_or_else(|| self.turn.shared.models.missing_model_message())?;
        let request = &Adaptations::load(&self.turn, model)?.apply(request.clone());
        let response = send::send_with_retries(&self.turn, model, request, None).await??;
        self.turn.record_usage(model, response.usage)?;
        match window::detect_input_truncation(request, response.usage) {
            Some(overflow) => Err(overflow.into()),
            None => Ok(response),
        }
    }
}
