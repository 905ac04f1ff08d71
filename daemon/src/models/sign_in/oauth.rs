//! What both sign-in flows use: PKCE, the redirect's parameters, and requests to an authorization server.

use std::collections::HashMap;
use std::error::Error as _;
use std::time::Duration;

use agentd_harness::model::{ApiKey, Secrets, http_client};
use agentd_harness::{Workspace, truncate_middle};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Client, RequestBuilder, StatusCode};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::{Host, Url, form_urlencoded};

use crate::{Error, ErrorKind, Result};

/// The name that the provider shows on its consent page.
pub const APPLICATION_NAME: &str = "agentd";
/// Also bounds how long a shutdown waits for a refresh.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum OAuthError {
    /// A network failure, or a status that says to try again later.
    #[error("{0}")]
    Unavailable(String),
    #[error("{message}")]
    Rejected { code: String, message: String },
}

impl From<OAuthError> for Error {
    fn from(error: OAuthError) -> Self {
        ErrorKind::NotReady.with_message(error)
    }
}

/// Returns 256 random bits in base64url, which is also a valid PKCE verifier.
pub fn generate_random_string() -> Result<String> {
    let bytes = ring::rand::generate::<[u8; 32]>(&SystemRandom::new())
        .map_err(|_| ErrorKind::NotReady.with_message("the system's random number generator failed"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes.expose()))
}

/// The `S256` method of RFC 7636.
pub fn compute_code_challenge(code_verifier: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, code_verifier.as_bytes()))
}

/// The query of the URL that the browser was redirected to.
pub struct Redirect(HashMap<String, String>);

impl Redirect {
    /// Returns `None` unless `input` is `redirect_uri` with a query.
    pub fn parse(input: &str, redirect_uri: &str) -> Option<Self> {
        // A browser's address bar may leave out the scheme.
        let query =
            input.trim_prefix("http://").strip_prefix(redirect_uri.trim_prefix("http://"))?.strip_prefix('?')?;
        let query = query.split_once('#').map_or(query, |(query, _)| query);
        Some(Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect()))
    }

    pub fn get_parameter(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the authorization code, or the error that the server sent in its place.
    pub fn get_code(&self) -> Result<&str> {
        if let Some(error) = self.get_parameter("error") {
            let description = self.get_parameter("error_description").map(|text| format!(": {text}"));
            let cause = format!("{error}{}", description.unwrap_or_default());
            let cause = truncate_middle(&cause, MAX_MESSAGE_BYTES);
            return Err(ErrorKind::Denied.with_message(format_args!("the sign-in was not approved ({cause})")));
        }
        self.get_parameter("code")
            .ok_or_else(|| ErrorKind::Invalid.with_message("the URL has no `code` parameter; copy the whole address"))
    }
}

#[derive(Clone)]
pub struct AuthServer {
    /// With no trailing slash.
    pub url: String,
    client: Client,
}

impl AuthServer {
    /// Uses the proxy and the certificates of `workspace`.
    pub fn new(auth_url: &str, workspace: &Workspace) -> Result<Self> {
        let is_secure = |url: Url| match (url.scheme(), url.host()) {
            ("https", _) | ("http", Some(Host::Domain("localhost"))) => true,
            ("http", Some(Host::Ipv4(address))) => address.is_loopback(),
            ("http", Some(Host::Ipv6(address))) => address.is_loopback(),
            _ => false,
        };
        if !Url::parse(auth_url).is_ok_and(is_secure) {
            return Err(ErrorKind::NotReady.with_message(format_args!(
                "invalid `authUrl`: expected an https URL, or an http URL on loopback, got `{auth_url}`"
            )));
        }
        let client = http_client(workspace, auth_url).map_err(|error| ErrorKind::NotReady.with_message(error))?;
        Ok(Self { url: auth_url.trim_end_matches('/').into(), client })
    }

    pub fn build_url(&self, path: &str, parameters: &[(&str, &str)]) -> String {
        format!("{}{path}?{}", self.url, encode_form(parameters))
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, OAuthError> {
        self.send_request(self.client.get(format!("{}{path}", self.url)), &[]).await
    }

    pub async fn post_form<T: DeserializeOwned>(&self, path: &str, fields: &[(&str, &str)]) -> Result<T, OAuthError> {
        let request = self.client.post(format!("{}{path}", self.url)).body(encode_form(fields));
        self.send_request(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"), fields).await
    }

    pub async fn post_json<T: DeserializeOwned>(&self, path: &str, fields: &[(&str, &str)]) -> Result<T, OAuthError> {
        let body = Value::from_iter(fields.iter().copied());
        let request = self.client.post(format!("{}{path}", self.url)).body(body.to_string());
        self.send_request(request.header(CONTENT_TYPE, "application/json"), fields).await
    }

    /// The secrets among `sent_fields` are masked in an error, since a server may quote them.
    async fn send_request<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        sent_fields: &[(&str, &str)],
    ) -> Result<T, OAuthError> {
        let url = &self.url;
        let (status, body) = fetch_response(request).await.map_err(|error| {
            let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(&error);
            OAuthError::Unavailable(format!("the request to {url} failed: {root_cause}"))
        })?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success() {
            // The parser's own message may quote a token.
            let build_malformed_error =
                |_| OAuthError::Unavailable(format!("{url} answered HTTP {status} with a malformed body"));
            return T::deserialize(body).map_err(build_malformed_error);
        }
        // RFC 6749 makes `error` a string; OpenAI and OpenRouter also send an object.
        let error = &body["error"];
        let code = error.as_str().or(error["code"].as_str());
        let description = body["error_description"].as_str().or(error["message"].as_str()).or(body["detail"].as_str());
        let cause: String = code.into_iter().chain(description).map(|text| format!(": {text}")).collect();
        let is_secret = |name: &str| matches!(name, "code" | "code_verifier" | "refresh_token" | "token");
        let keys = sent_fields.iter().filter(|(name, _)| is_secret(name)).map(|(_, value)| ApiKey::new(value));
        let cause = Secrets { keys: keys.collect(), ..Secrets::default() }.redact(&cause);
        let message = format!("{url} answered HTTP {}{}", status.as_u16(), truncate_middle(&cause, MAX_MESSAGE_BYTES));
        match status.as_u16() {
            408 | 429 | 500.. => Err(OAuthError::Unavailable(message)),
            _ => Err(OAuthError::Rejected { code: code.unwrap_or_default().into(), message }),
        }
    }
}

async fn fetch_response(request: RequestBuilder) -> reqwest::Result<(StatusCode, Vec<u8>)> {
    let mut response = request.header(ACCEPT, "application/json").timeout(REQUEST_TIMEOUT).send().await?;
    let mut body = Vec::new();
    while body.len() < MAX_RESPONSE_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok((response.status(), body))
}

fn encode_form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}
