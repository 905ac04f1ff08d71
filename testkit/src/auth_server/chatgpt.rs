//! The rules of Sign in with ChatGPT (developers.openai.com/siwc/token-sharing-open-source).

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::UNIX_EPOCH;

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::id_token::sign_id_token;
use super::{
    AuthServer, Fault, Parameters, Rejection, ServerState, build_redirect, generate_id, get_parameter, require,
    require_value, verify_pkce,
};

const RESOURCE: &str = "https://api.openai.com/v1";
const SCOPES: &str = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct";

#[derive(Default)]
pub struct Records {
    /// The host id that registered each client id.
    clients: HashMap<String, String>,
    /// The authorization request of each unused code, with the issued `client_id`.
    codes: HashMap<String, Parameters>,
    /// The client id of each valid refresh token.
    refresh_tokens: HashMap<String, String>,
    used_refresh_tokens: HashSet<String>,
    refresh_count: usize,
}

impl AuthServer {
    /// Returns the host id of each registered client.
    pub fn list_registered_hosts(&self) -> Vec<String> {
        self.shared.state.lock().chatgpt.clients.values().cloned().collect()
    }

    /// Counts the refresh requests that were processed, rejected ones included.
    pub fn get_refresh_count(&self) -> usize {
        self.shared.state.lock().chatgpt.refresh_count
    }

    pub fn list_valid_refresh_tokens(&self) -> Vec<String> {
        self.shared.state.lock().chatgpt.refresh_tokens.keys().cloned().collect()
    }

    /// Does what disconnecting the app in ChatGPT's settings does.
    pub fn revoke_all_tokens(&self) {
        self.shared.state.lock().chatgpt.refresh_tokens.clear();
        self.invalidate_access_tokens();
    }
}

impl ServerState {
    pub(super) fn authorize_chatgpt(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        require_value(parameters, "response_type", "code")?;
        require_value(parameters, "resource", RESOURCE)?;
        require_value(parameters, "code_challenge_method", "S256")?;
        get_parameter(parameters, "code_challenge")?;
        get_parameter(parameters, "nonce")?;
        let state = get_parameter(parameters, "state")?;
        let scopes: BTreeSet<_> = get_parameter(parameters, "scope")?.split(' ').collect();
        require(scopes == SCOPES.split(' ').collect(), "`scope` must be the documented set")?;
        let redirect_uri = get_parameter(parameters, "redirect_uri")?;
        let port = redirect_uri.strip_prefix("http://127.0.0.1:").and_then(|rest| rest.strip_suffix("/auth/callback"));
        require(port.is_some_and(|port| port.parse::<u16>().is_ok()), "only the port of `redirect_uri` may vary")?;
        let host_id = get_parameter(parameters, "ext_agent_host_id")?;
        let uuid_groups = host_id.strip_prefix("urn:uuid:").unwrap_or_default().split('-');
        require(uuid_groups.map(str::len).eq([8, 4, 4, 4, 12]), "`ext_agent_host_id` must be a UUID URN")?;
        if self.fault == Some(Fault::AccessDenied) {
            return Ok(build_redirect(redirect_uri, &[("error", "access_denied"), ("state", state)]));
        }

        let code = generate_id("code-");
        let mut request = parameters.clone();
        let mut response = vec![("code", code.as_str()), ("state", state)];
        let issued_id = generate_id("oaiapp_");
        match get_parameter(parameters, "client_id")? {
            "dynamic_agent_client" => {
                require_value(parameters, "agent_name_hint", "agentd")?;
                self.chatgpt.clients.insert(issued_id.clone(), host_id.into());
                request.insert("client_id".into(), issued_id.clone());
                response.push(("client_id", &issued_id));
            }
            client_id => {
                require(!parameters.contains_key("agent_name_hint"), "`agent_name_hint` is only for registration")?;
                let is_registered = self.chatgpt.clients.get(client_id).is_some_and(|known| known == host_id);
                require(is_registered, "`client_id` was not issued to this host")?;
            }
        }
        self.chatgpt.codes.insert(code.clone(), request);
        Ok(build_redirect(redirect_uri, &response))
    }

    pub(super) fn exchange_chatgpt_code(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        require_value(parameters, "grant_type", "authorization_code")?;
        let request = self.chatgpt.codes.remove(get_parameter(parameters, "code")?);
        let request = request.ok_or(Rejection("invalid_grant", "unknown or used code".into()))?;
        for name in ["client_id", "redirect_uri", "resource"] {
            require_value(parameters, name, &request[name])?;
        }
        verify_pkce(parameters, &request["code_challenge"])?;
        if self.fault == Some(Fault::IneligibleAccount) {
            return Err(Rejection("invalid_grant", "ineligible".into()));
        }
        let client_id = &request["client_id"];
        let claims = json!({
            "iss": self.issuer,
            "aud": [client_id],
            "sub": "user-1",
            "email": "ada@example.com",
            "nonce": request["nonce"],
            "exp": UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600,
        });
        let mut response = self.issue_tokens(client_id);
        response["id_token"] = sign_id_token(claims, self.fault.as_ref()).into();
        Ok(response.to_string().into_response())
    }

    pub(super) fn refresh_tokens(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        self.chatgpt.refresh_count += 1;
        require_value(parameters, "resource", RESOURCE)?;
        require(!parameters.contains_key("scope"), "a refresh must omit `scope`")?;
        let token = get_parameter(parameters, "refresh_token")?;
        if self.chatgpt.used_refresh_tokens.contains(token) {
            // A reuse suggests theft, so the tokens that replaced it are revoked too (RFC 9700, section 4.14.2).
            self.chatgpt.refresh_tokens.clear();
            self.valid_bearers.clear();
            return Err(Rejection("refresh_token_reused", format!("{token} was already used")));
        }
        let client_id = self.chatgpt.refresh_tokens.remove(token);
        let client_id = client_id.ok_or(Rejection("invalid_grant", format!("{token} is unknown")))?;
        require_value(parameters, "client_id", &client_id)?;
        self.chatgpt.used_refresh_tokens.insert(token.into());
        Ok(self.issue_tokens(&client_id).to_string().into_response())
    }

    pub(super) fn revoke_token(&mut self, parameters: &Parameters) -> Result<Response, Rejection> {
        require_value(parameters, "token_type_hint", "refresh_token")?;
        let token = get_parameter(parameters, "token")?;
        if let Some(client_id) = self.chatgpt.refresh_tokens.get(token) {
            require_value(parameters, "client_id", client_id)?;
            self.chatgpt.refresh_tokens.remove(token);
        }
        Ok(().into_response())
    }

    fn issue_tokens(&mut self, client_id: &str) -> Value {
        let access_token = self.issue_secret("access-");
        let refresh_token = self.issue_secret("refresh-");
        self.valid_bearers.insert(access_token.clone());
        self.chatgpt.refresh_tokens.insert(refresh_token.clone(), client_id.into());
        json!({
            "token_type": "Bearer",
            "access_token": access_token,
            "refresh_token": refresh_token,
            "expires_in": self.token_lifetime_seconds,
            "earliest_refresh_at": UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + self.token_lifetime_seconds - 360,
            "scope": if self.fault == Some(Fault::PlanScopeMissing) { "openid profile email" } else { SCOPES },
        })
    }
}
