//! The rules of OpenRouter's PKCE flow (openrouter.ai/docs/guides/overview/auth/oauth).

use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::{
    Parameters, Rejection, ServerState, build_redirect, generate_id, get_parameter, require_value, verify_pkce,
};

impl ServerState {
    /// With no `callback_url`, the page is the code.
    pub(super) fn authorize_openrouter(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        require_value(parameters, "code_challenge_method", "S256")?;
        let code = generate_id("code-");
        self.openrouter_codes.insert(code.clone(), get_parameter(parameters, "code_challenge")?.into());
        Ok(match parameters.get("callback_url") {
            Some(callback_url) => build_redirect(callback_url, &[("code", &code)]),
            None => code.into_response(),
        })
    }

    pub(super) fn exchange_openrouter_code(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        let code_challenge = self.openrouter_codes.remove(get_parameter(parameters, "code")?);
        let code_challenge = code_challenge.ok_or(Rejection("invalid_grant", "unknown or used code".into()))?;
        require_value(parameters, "code_challenge_method", "S256")?;
        verify_pkce(parameters, &code_challenge)?;
        let key = self.issue_secret("sk-or-v1-");
        self.valid_bearers.insert(key.clone());
        Ok(json!({ "key": key }).to_string().into_response())
    }
}
