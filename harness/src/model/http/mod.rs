//! Sends a request over HTTP. Each protocol defines the meaning of the bytes.

mod client;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url};
use serde_json::Value;

pub use client::{NetworkSettings, format_root_cause, http_client};

use super::protocol::{self, Reply};
use super::{
    ApiKey, Capabilities, Endpoint, Model, ModelError, ModelInfo, Progress, ProgressSink, Request, Response, Secrets,
};
use client::CONNECT_TIMEOUT;

const MAX_ERROR_BYTES: usize = 64 << 10;
const MAX_MODEL_LIST_BYTES: usize = 4 << 20;

/// A model behind an HTTP API.
#[derive(Clone, Debug)]
pub struct HttpModel(Arc<Endpoint>);

/// One HTTP request, with the key that it uses.
struct Exchange<'a> {
    endpoint: &'a Endpoint,
    key: Option<ApiKey>,
    stall_timeout: Duration,
}

impl HttpModel {
    /// Creates the model at `endpoint`. Nothing is contacted until the first request.
    pub fn new(endpoint: Endpoint) -> Self {
        Self(Arc::new(endpoint))
    }

    /// Checks that the server is reachable and accepts the key. It consumes no tokens.
    pub async fn probe(&self) -> Result<(), ModelError> {
        let mut exchange = Exchange::new(&self.0, CONNECT_TIMEOUT).await?;
        let response = exchange.send(self.0.key_check_path.as_deref().unwrap_or("models"), None).await?;
        let status = response.status().as_u16();
        match exchange.check_status(response).await {
            Err(error) if status >= 502 || matches!(error, ModelError::Unauthorized(_)) => Err(error),
            // Not every server has the path.
            _ => Ok(()),
        }
    }

    /// Returns the names of the models that an OpenAI-compatible server lists, each with its context window if the
    /// server gives one, as vLLM does.
    pub async fn list_models(&self) -> Result<Vec<(String, Option<u64>)>, ModelError> {
        let mut exchange = Exchange::new(&self.0, CONNECT_TIMEOUT).await?;
        let response = exchange.send("models", None).await?;
        let body = exchange.read_body(exchange.check_status(response).await?, MAX_MODEL_LIST_BYTES).await;
        let list: Value = serde_json::from_str(&body)
            .map_err(|error| ModelError::Refused(format!("the list of models is not JSON: {error}")))?;
        Ok(list["data"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|model| {
                Some((model["id"].as_str()?.into(), model["max_model_len"].as_u64().filter(|tokens| *tokens > 0)))
            })
            .collect())
    }
}

#[async_trait]
impl Model for HttpModel {
    fn info(&self) -> ModelInfo {
        ModelInfo { id: self.0.id(), context_window: self.0.context_window, max_retries: self.0.max_retries }
    }

    async fn complete(&self, request: &Request, progress: &ProgressSink<'_>) -> Result<Response, ModelError> {
        let add_model_id = |error: ModelError| error.map_message(|message| format!("{}: {message}", self.0.id()));
        let mut exchange = Exchange::new(&self.0, self.0.stall_timeout).await.map_err(add_model_id)?;
        let result = exchange.complete(request, progress).await;
        result.map_err(|error| add_model_id(error.map_message(|message| exchange.redact_secrets(message))))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            accepts_images: self.0.accepts_images,
            max_tools: self.0.quirks.max_tools,
            structured_output: self.0.quirks.structured_output,
            has_price: self.0.price.is_some(),
        }
    }

    fn hash_request(&self, request: &Request) -> Option<u64> {
        Some(xxhash_rust::xxh3::xxh3_64(&protocol::encode_request(&self.0, request).ok()?.body))
    }
}

impl<'a> Exchange<'a> {
    async fn new(endpoint: &'a Endpoint, stall_timeout: Duration) -> Result<Self, ModelError> {
        let key = match &endpoint.credentials {
            Some(credentials) => credentials.get_key(None).await?,
            None => endpoint.key.clone(),
        };
        Ok(Self { endpoint, key, stall_timeout })
    }

    async fn complete(&mut self, request: &Request, progress: &ProgressSink<'_>) -> Result<Response, ModelError> {
        let (endpoint, protocol) = (self.endpoint, protocol::get_protocol(self.endpoint.api));
        let encoded = protocol::encode_request(endpoint, request)?;
        progress(Progress::Sending(&encoded.body));
        let response = self.send(&protocol.format_path(endpoint), Some(encoded.body.into())).await?;
        let response = self.check_status(response).await?;
        if response.headers().get(CONTENT_TYPE).is_some_and(|content_type| is_document(content_type.as_bytes())) {
            let body: String = self.read_body(response, MAX_ERROR_BYTES).await.chars().take(300).collect();
            return Err(ModelError::Refused(format!(
                "the answer is not an event stream; check `baseUrl` and `api`: {body}"
            )));
        }
        let mut reply = Reply::new(endpoint, request, progress);
        let mut decoder = protocol.create_decoder(endpoint);
        stream::read_events(response, self.stall_timeout, &mut *decoder, &mut reply).await?;
        decoder.finish(&mut reply);
        reply.into_response(encoded.prefix_hash)
    }

    /// Sends a POST with `body`, or else a GET. After HTTP 401 it sends it again if the credentials yield a new key.
    async fn send(&mut self, path: &str, body: Option<Bytes>) -> Result<reqwest::Response, ModelError> {
        let response = self.send_once(path, body.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(credentials) = &self.endpoint.credentials
            && let Some(rejected_key) = &self.key
            && let Some(new_key) = credentials.get_key(Some(rejected_key)).await?
            && new_key != *rejected_key
        {
            self.key = Some(new_key);
            return self.send_once(path, body).await;
        }
        Ok(response)
    }

    async fn send_once(&self, path: &str, body: Option<Bytes>) -> Result<reqwest::Response, ModelError> {
        let client = client::get_client(&self.endpoint.base_url, &self.endpoint.network)?;
        let url = self.build_url(path)?;
        let request = match body {
            Some(body) => client.post(url).header(CONTENT_TYPE, "application/json").body(body),
            None => client.get(url),
        };
        let response = request.headers(self.build_headers()?).send();
        let response = stream::await_with_stall_timeout(self.stall_timeout, response).await?;
        response.map_err(|error| self.classify_send_error(&error.without_url()))
    }

    /// Appends `path` to the base URL's path, and its query, if any, to the base URL's query.
    fn build_url(&self, path: &str) -> Result<Url, ModelError> {
        let mut url = Url::parse(&self.endpoint.base_url).map_err(|error| self.build_url_error(error))?;
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let base_path = url.path().trim_end_matches('/');
        let version = protocol::get_protocol(self.endpoint.api).find_missing_version(base_path);
        url.set_path(&format!("{base_path}{version}/{path}"));
        if !query.is_empty() {
            let query = url.query().map_or(query.into(), |base_query| format!("{base_query}&{query}"));
            url.set_query(Some(&query));
        }
        Ok(url)
    }

    fn build_headers(&self) -> Result<HeaderMap, ModelError> {
        let protocol = protocol::get_protocol(self.endpoint.api);
        let key_header = self.key.as_ref().map(|key| match &self.endpoint.key_header {
            Some(name) => (name.as_str(), key.expose().into()),
            None => protocol.format_key_header(key.expose()),
        });
        let fixed_headers = protocol.fixed_headers().iter().map(|(name, value)| (*name, (*value).to_owned()));
        let custom_headers = self.endpoint.headers.iter().map(|(name, value)| (name.as_str(), value.expose().into()));
        let mut headers = HeaderMap::new();
        for (name, value) in key_header.into_iter().chain(fixed_headers).chain(custom_headers) {
            let (Ok(header_name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
                return Err(ModelError::Refused(format!(
                    "the header `{name}` has an invalid character in its name or value; correct the provider's \
                     `headers`, or store the key again with `agent login`"
                )));
            };
            value.set_sensitive(true);
            headers.insert(header_name, value);
        }
        Ok(headers)
    }

    async fn check_status(&self, response: reqwest::Response) -> Result<reqwest::Response, ModelError> {
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        tracing::warn!(status, "the server answered with an error");
        Err(ModelError::from_response(status, &headers, &self.read_body(response, MAX_ERROR_BYTES).await))
    }

    /// Secrets are redacted here, because truncation could later leave a fragment of one that no longer matches.
    async fn read_body(&self, mut response: reqwest::Response, max_bytes: usize) -> String {
        let mut body = Vec::new();
        while body.len() < max_bytes
            && let Ok(Ok(Some(chunk))) = stream::await_with_stall_timeout(self.stall_timeout, response.chunk()).await
        {
            body.extend_from_slice(&chunk);
        }
        self.redact_secrets(&String::from_utf8_lossy(&body))
    }

    fn classify_send_error(&self, error: &reqwest::Error) -> ModelError {
        let (url, cause) = (self.endpoint.format_url(), format_root_cause(error));
        if error.is_builder() {
            self.build_url_error(cause)
        } else if client::is_certificate_error(error) {
            client::evict_client(&self.endpoint.network);
            ModelError::Refused(format!(
                "cannot verify {url}: {cause}; if it uses a private CA, start the session with SSL_CERT_FILE set to \
                 that CA's PEM file"
            ))
        } else if error.is_connect() {
            let subject =
                if self.endpoint.network.proxy.is_some() { "the proxy and the server are" } else { "the server is" };
            ModelError::Unreachable(format!("cannot reach {url}: {cause}; check that {subject} running"))
        } else {
            ModelError::transient(format!("the connection was lost: {cause}"))
        }
    }

    fn build_url_error(&self, cause: impl std::fmt::Display) -> ModelError {
        ModelError::Refused(format!("`baseUrl` {} cannot be used: {cause}", self.endpoint.format_url()))
    }

    fn redact_secrets(&self, text: &str) -> String {
        let headers = self.endpoint.headers.iter().filter(|(name, _)| Secrets::is_secret_name(name));
        let header_tokens = headers.filter_map(|(_, value)| value.expose().rsplit(' ').next().map(ApiKey::new));
        Secrets { keys: self.key.iter().cloned().chain(header_tokens).collect(), ..Secrets::default() }.redact(text)
    }
}

fn is_document(content_type: &[u8]) -> bool {
    content_type.starts_with(b"application/json") || content_type.starts_with(b"text/html")
}
