//! The requests of Sign in with ChatGPT, OpenAI's flow for open-source programs. Nothing is stored here.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::id_token::{ExpectedClaims, Identity, verify_id_token};
use super::oauth::{
    APPLICATION_NAME, AuthServer, OAuthError, Redirect, compute_code_challenge, generate_random_string,
};
use crate::models::credential_file::{Registration, Tokens};
use crate::{ErrorKind, Result};

const TOKEN_PATH: &str = "/api/accounts/oauth/token";
const RESOURCE: &str = "https://api.openai.com/v1";
const SCOPES: &str = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct";
const PLAN_SCOPE: &str = "chatgpt.tokens.use.direct";
/// Asks the server to register this installation and issue it a client id.
const REGISTRATION_CLIENT_ID: &str = "dynamic_agent_client";
const DEFAULT_LIFETIME_SECONDS: u32 = 3600;
const REFRESH_MARGIN: SignedDuration = SignedDuration::from_mins(3);
const REVOCATION_RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];
/// The error codes after which a refresh token can never work again.
const INVALID_REFRESH_TOKEN_CODES: [&str; 6] = [
    "invalid_grant",
    "invalid_refresh_token",
    "token_expired",
    "refresh_token_expired",
    "refresh_token_invalidated",
    "refresh_token_reused",
];

pub struct Authorization {
    server: AuthServer,
    host_id: String,
    /// `None` registers a new client.
    client_id: Option<String>,
    redirect_uri: String,
    state: String,
    nonce: String,
    code_verifier: String,
}

/// An authorization code, and the client that it was issued to.
pub struct Grant {
    pub client: Registration,
    code: String,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    refresh_token: Option<String>,
    id_token: Option<String>,
    scope: Option<String>,
    expires_in: Option<u32>,
    /// Its format is not documented; Unix seconds have been observed.
    #[serde(default)]
    earliest_refresh_at: Value,
}

impl Authorization {
    pub fn new(server: AuthServer, host_id: String, client_id: Option<String>, callback_port: u16) -> Result<Self> {
        Ok(Self {
            server,
            host_id,
            client_id,
            redirect_uri: format!("http://127.0.0.1:{callback_port}/auth/callback"),
            state: generate_random_string()?,
            nonce: generate_random_string()?,
            code_verifier: generate_random_string()?,
        })
    }

    pub fn build_url(&self) -> String {
        let challenge = compute_code_challenge(&self.code_verifier);
        let mut parameters = vec![
            ("response_type", "code"),
            ("client_id", self.client_id.as_deref().unwrap_or(REGISTRATION_CLIENT_ID)),
            ("ext_agent_host_id", &self.host_id),
            ("redirect_uri", &self.redirect_uri),
            ("resource", RESOURCE),
            ("scope", SCOPES),
            ("state", &self.state),
            ("nonce", &self.nonce),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ];
        if self.client_id.is_none() {
            parameters.push(("agent_name_hint", APPLICATION_NAME));
        }
        self.server.build_url("/api/accounts/authorize", &parameters)
    }

    /// Fails with [`ErrorKind::Invalid`] if `input` does not belong to this attempt.
    pub fn parse_redirect(&self, input: &str) -> Result<Grant> {
        let redirect = Redirect::parse(input, &self.redirect_uri).ok_or_else(|| {
            ErrorKind::Invalid.with_message(format_args!(
                "expected the browser's final address, which begins with {}; an API key goes to `agent login openai`",
                self.redirect_uri
            ))
        })?;
        if redirect.get_parameter("state") != Some(&self.state) {
            return Err(ErrorKind::Invalid.with_message("the URL's `state` is not that of this sign-in attempt"));
        }
        let code = redirect.get_code()?.into();
        let issued_id = redirect.get_parameter("client_id").filter(|id| *id != REGISTRATION_CLIENT_ID);
        let client_id = match (self.client_id.as_deref(), issued_id) {
            (Some(expected), Some(issued)) if issued != expected => {
                return Err(ErrorKind::Denied
                    .with_message(format_args!("expected `client_id` {expected} in the redirect, got {issued}")));
            }
            (Some(client_id), _) | (None, Some(client_id)) => client_id.into(),
            (None, None) => return Err(ErrorKind::Denied.with_message("the redirect has no issued `client_id`")),
        };
        Ok(Grant { client: Registration { auth_url: self.server.url.clone(), client_id }, code })
    }

    pub async fn exchange_code(&self, grant: &Grant) -> Result<(Identity, Tokens)> {
        // Fetched first, so that a failure here leaves no tokens issued and unused.
        let key_set = self.server.get_json("/.well-known/jwks.json").await?;
        let client_id = &*grant.client.client_id;
        let fields = [
            ("grant_type", "authorization_code"),
            ("client_id", client_id),
            ("code", &grant.code),
            ("code_verifier", &self.code_verifier),
            ("redirect_uri", &self.redirect_uri),
            ("resource", RESOURCE),
        ];
        let response: TokenResponse = match self.server.post_form(TOKEN_PATH, &fields).await {
            Err(OAuthError::Rejected { code, message }) if code == "invalid_grant" => {
                return Err(ErrorKind::Denied.with_message(format_args!(
                    "{message}: the code has expired, or the account's plan is not eligible, as the Free plan is not \
                     (`--new-account` signs in with another account)"
                )));
            }
            response => response?,
        };
        let expected = ExpectedClaims { issuer: &self.server.url, client_id, nonce: &self.nonce };
        let identity = verify_id_token(response.id_token.as_deref().unwrap_or_default(), &key_set, &expected)
            .map_err(|cause| ErrorKind::Denied.with_message(format_args!("invalid ID token: {cause}")))?;
        let granted_scopes = response.scope.as_deref().unwrap_or_default();
        if !granted_scopes.split_whitespace().any(|scope| scope == PLAN_SCOPE) {
            return Err(ErrorKind::Denied.with_message(format_args!(
                "use of the plan was not approved: the granted scopes lack `{PLAN_SCOPE}`"
            )));
        }
        let refresh_token = response.refresh_token.clone();
        let refresh_token =
            refresh_token.ok_or_else(|| ErrorKind::Denied.with_message("no refresh token was issued"))?;
        Ok((identity, response.into_tokens(refresh_token)))
    }
}

impl TokenResponse {
    fn into_tokens(self, default_refresh_token: String) -> Tokens {
        let lifetime = SignedDuration::from_secs(self.expires_in.unwrap_or(DEFAULT_LIFETIME_SECONDS).into());
        let expires_at = Timestamp::now() + lifetime;
        let earliest_refresh_at = match &self.earliest_refresh_at {
            Value::String(text) => text.parse().ok(),
            other => other.as_i64().and_then(|seconds| Timestamp::from_second(seconds).ok()),
        };
        let refresh_at = (expires_at - REFRESH_MARGIN).max(earliest_refresh_at.unwrap_or(Timestamp::MIN));
        Tokens {
            access_token: self.access_token,
            refresh_token: self.refresh_token.unwrap_or(default_refresh_token),
            refresh_at: refresh_at.min(expires_at),
            expires_at,
        }
    }
}

/// On success the server has invalidated `refresh_token`, so the caller must store the result.
pub async fn refresh_tokens(server: &AuthServer, client_id: &str, refresh_token: &str) -> Result<Tokens, OAuthError> {
    let fields = [
        ("grant_type", "refresh_token"),
        ("client_id", client_id),
        ("refresh_token", refresh_token),
        ("resource", RESOURCE),
    ];
    Ok(server.post_form::<TokenResponse>(TOKEN_PATH, &fields).await?.into_tokens(refresh_token.into()))
}

pub fn is_refresh_token_invalid(error: &OAuthError) -> bool {
    matches!(error, OAuthError::Rejected { code, .. } if INVALID_REFRESH_TOKEN_CODES.contains(&code.as_str()))
}

pub async fn revoke_token(server: &AuthServer, client_id: &str, refresh_token: &str) -> Result<(), OAuthError> {
    let fields = [("token", refresh_token), ("token_type_hint", "refresh_token"), ("client_id", client_id)];
    let mut delays = REVOCATION_RETRY_DELAYS.into_iter();
    loop {
        match (server.post_form::<IgnoredAny>("/api/accounts/oauth/revoke", &fields).await, delays.next()) {
            (Err(OAuthError::Unavailable(_)), Some(delay)) => tokio::time::sleep(delay).await,
            (result, _) => return result.map(drop),
        }
    }
}
