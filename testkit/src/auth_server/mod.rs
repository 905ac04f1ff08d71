//! A local authorization server for both sign-in flows. It approves every request that follows the documented rules.

mod chatgpt;
mod id_token;
mod openrouter;

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use url::{Position, Url, form_urlencoded};

use crate::{WAIT_TIMEOUT, wait_until};

/// Runs on its own thread until it is dropped.
pub struct AuthServer {
    pub url: String,
    shared: Arc<Shared>,
    _stop: oneshot::Sender<()>,
}

/// A way in which the server misbehaves, until it is replaced.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The user declines on the consent page.
    AccessDenied,
    /// The code exchange fails, as it does for a Free account.
    IneligibleAccount,
    PlanScopeMissing,
    IdTokenClaim(&'static str, Value),
    IdTokenAlgorithm(&'static str),
    IdTokenSignature,
    /// The token and revocation endpoints answer 503.
    Unavailable,
}

/// Where [`AuthServer::pause_refreshes`] holds a refresh.
#[derive(Clone, Copy, PartialEq)]
pub enum RefreshPhase {
    /// The refresh token is still valid, and stays so if the client disconnects.
    BeforeRotation,
    /// The refresh token has been replaced, and the response is not yet sent.
    AfterRotation,
}

struct Shared {
    state: Mutex<ServerState>,
    paused_phase: watch::Sender<Option<RefreshPhase>>,
}

#[derive(Default)]
struct ServerState {
    issuer: String,
    fault: Option<Fault>,
    token_lifetime_seconds: i64,
    chatgpt: chatgpt::Records,
    /// The PKCE challenge of each unused OpenRouter code.
    openrouter_codes: HashMap<String, String>,
    /// Access tokens and API keys.
    valid_bearers: HashSet<String>,
    issued_secrets: Vec<String>,
    paused_refresh_count: usize,
}

type Parameters = HashMap<String, String>;

/// An OAuth error: its code and its description.
struct Rejection(&'static str, String);

impl AuthServer {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = ServerState { issuer: url.clone(), token_lifetime_seconds: 3600, ..ServerState::default() };
        let shared = Arc::new(Shared { state: Mutex::new(state), paused_phase: watch::Sender::default() });
        let app = axum::Router::new().fallback(handle_request).with_state(shared.clone());
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), app).into_future());
                let _ = stopped.await;
            });
        });
        Self { url, shared, _stop: stop }
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        self.shared.state.lock().fault = fault;
    }

    /// Applies to the access tokens that are issued from now on.
    pub fn set_token_lifetime(&self, seconds: i64) {
        self.shared.state.lock().token_lifetime_seconds = seconds;
    }

    /// Returns a function that says whether an `Authorization` header holds a valid access token or key.
    pub fn create_bearer_validator(&self) -> impl Fn(&HeaderMap) -> bool + Send + use<> {
        let shared = self.shared.clone();
        move |headers| {
            let bearer =
                headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
            bearer.is_some_and(|bearer| shared.state.lock().valid_bearers.contains(bearer))
        }
    }

    pub fn invalidate_access_tokens(&self) {
        self.shared.state.lock().valid_bearers.clear();
    }

    /// Every token and key issued so far, oldest first.
    pub fn list_issued_secrets(&self) -> Vec<String> {
        self.shared.state.lock().issued_secrets.clone()
    }

    pub fn pause_refreshes(&self, phase: RefreshPhase) {
        self.shared.paused_phase.send_replace(Some(phase));
    }

    pub fn resume_refreshes(&self) {
        self.shared.paused_phase.send_replace(None);
    }

    /// Waits until exactly `count` connected clients have a refresh paused.
    #[track_caller]
    pub fn wait_for_paused_refreshes(&self, count: usize) {
        wait_until("the count of paused refreshes", || {
            (self.shared.state.lock().paused_refresh_count == count).then_some(())
        });
    }
}

impl Shared {
    async fn wait_while_paused(&self, phase: RefreshPhase) {
        /// Also counts down when a disconnect drops the handler.
        struct PauseGuard<'a>(&'a Shared);
        impl Drop for PauseGuard<'_> {
            fn drop(&mut self) {
                self.0.state.lock().paused_refresh_count -= 1;
            }
        }
        if *self.paused_phase.borrow() == Some(phase) {
            self.state.lock().paused_refresh_count += 1;
            let _guard = PauseGuard(self);
            let _ = self.paused_phase.subscribe().wait_for(Option::is_none).await;
        }
    }
}

impl ServerState {
    fn issue_secret(&mut self, prefix: &str) -> String {
        let secret = generate_id(prefix);
        self.issued_secrets.push(secret.clone());
        secret
    }
}

async fn handle_request(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, Rejection> {
    let parse_form = |bytes: &[u8]| form_urlencoded::parse(bytes).into_owned().collect::<Parameters>();
    let parameters = match headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes()) {
        _ if method == Method::GET => parse_form(uri.query().unwrap_or_default().as_bytes()),
        Some(b"application/json") if uri.path().starts_with("/api/v1/") => serde_json::from_slice(&body).unwrap(),
        Some(b"application/x-www-form-urlencoded") if uri.path().starts_with("/api/accounts/") => parse_form(&body),
        _ => return Err(Rejection("invalid_request", "wrong Content-Type".into())),
    };
    if method == Method::POST && shared.state.lock().fault == Some(Fault::Unavailable) {
        return Ok(StatusCode::SERVICE_UNAVAILABLE.into_response());
    }
    let is_refresh = parameters.get("grant_type").is_some_and(|grant_type| grant_type == "refresh_token");
    match (method.as_str(), uri.path()) {
        ("GET", "/.well-known/jwks.json") => Ok(id_token::build_key_set().to_string().into_response()),
        ("GET", "/api/accounts/authorize") => shared.state.lock().authorize_chatgpt(&parameters),
        ("POST", "/api/accounts/oauth/token") if is_refresh => {
            shared.wait_while_paused(RefreshPhase::BeforeRotation).await;
            let response = shared.state.lock().refresh_tokens(&parameters);
            shared.wait_while_paused(RefreshPhase::AfterRotation).await;
            response
        }
        ("POST", "/api/accounts/oauth/token") => shared.state.lock().exchange_chatgpt_code(&parameters),
        ("POST", "/api/accounts/oauth/revoke") => shared.state.lock().revoke_token(&parameters),
        ("GET", "/auth") => shared.state.lock().authorize_openrouter(&parameters),
        ("POST", "/api/v1/auth/keys") => shared.state.lock().exchange_openrouter_code(&parameters),
        _ => Ok(StatusCode::NOT_FOUND.into_response()),
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (StatusCode::BAD_REQUEST, json!({ "error": self.0, "error_description": self.1 }).to_string()).into_response()
    }
}

fn require(is_satisfied: bool, rule: &str) -> Result<(), Rejection> {
    if is_satisfied { Ok(()) } else { Err(Rejection("invalid_request", rule.into())) }
}

fn get_parameter<'a>(parameters: &'a Parameters, name: &str) -> Result<&'a str, Rejection> {
    let value = parameters.get(name).filter(|value| !value.is_empty());
    value.map(String::as_str).ok_or_else(|| Rejection("invalid_request", format!("`{name}` is required")))
}

fn require_value(parameters: &Parameters, name: &str, expected: &str) -> Result<(), Rejection> {
    require(get_parameter(parameters, name)? == expected, &format!("`{name}` must be {expected}"))
}

/// RFC 7636, sections 4.1 and 4.6.
fn verify_pkce(parameters: &Parameters, code_challenge: &str) -> Result<(), Rejection> {
    let verifier = get_parameter(parameters, "code_verifier")?;
    require((43..=128).contains(&verifier.len()), "`code_verifier` must have 43 to 128 characters")?;
    let computed = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()));
    require(computed == code_challenge, "`code_verifier` does not match `code_challenge`")
}

fn generate_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

/// The body repeats the location, so that a test can paste it.
fn build_redirect(base_url: &str, parameters: &[(&str, &str)]) -> Response {
    let location = Url::parse_with_params(base_url, parameters).unwrap().to_string();
    (StatusCode::FOUND, [(header::LOCATION, location.clone())], location).into_response()
}

/// Requests a loopback URL as a browser would, but follows no redirect. Returns the status and the body.
pub fn send_get_request(url: &str) -> (u16, String) {
    let url = Url::parse(url).unwrap();
    assert_eq!(url.host_str(), Some("127.0.0.1"));
    let mut stream = TcpStream::connect(url.authority()).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let (target, host) = (&url[Position::BeforePath..], url.authority());
    stream.write_all(format!("GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}
