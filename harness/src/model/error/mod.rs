//! The failures of a model request, classified by the action that can follow.

mod body;
mod reset_time;

use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::HeaderMap;
use serde_json::Value;

use body::ErrorBody;

/// A failed request. The variant decides what happens next; the text is for the user.
#[derive(Clone, Debug, thiserror::Error, strum::IntoStaticStr)]
pub enum ModelError {
    /// The same request may succeed later: an overload, or a stalled or interrupted stream.
    #[error("{message}")]
    Transient {
        /// The cause.
        message: String,
        /// The delay that the server requested.
        retry_after: Option<Duration>,
    },
    /// The account has exceeded a rate limit.
    #[error("{message}{}", reset_at.map(|time| format!(" (the limit resets at {time:.0})")).unwrap_or_default())]
    RateLimited {
        /// The cause.
        message: String,
        /// The time at which the limit resets, if the server gave one.
        reset_at: Option<Timestamp>,
    },
    /// No connection could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The request is larger than the model's context window.
    #[error("{message}")]
    Overflow {
        /// The cause.
        message: String,
        /// The window in tokens, if the server named it.
        window: Option<u64>,
    },
    /// The server rejected the request, and named images as the cause.
    #[error("{0}")]
    NoImages(String),
    /// The server rejected the request as invalid. A modified request may succeed.
    #[error("{0}")]
    Rejected(String),
    /// The model or a content filter declined to answer.
    #[error("{0}")]
    Declined(String),
    /// The account's credit, quota or spending limit is exhausted.
    #[error("{0}")]
    BalanceExhausted(String),
    /// The credentials are missing, invalid or insufficient.
    #[error("{0}")]
    Unauthorized(String),
    /// Any other failure that a retry would not fix.
    #[error("{0}")]
    Refused(String),
}

const OVERFLOW_CODES: &[&str] = &["context_length_exceeded", "exceed_context_size_error"];
/// These phrases only save time: an overflow with other wording is [`ModelError::Rejected`], whose repairs end in a
/// compaction.
const OVERFLOW_PHRASES: &[&str] = &[
    "prompt is too long",
    "prompt too long",
    "context length",
    "context window",
    "context limit",
    "context size",
    "maximum number of tokens",
    "maximum prompt length",
    "model token limit",
    "range of input length",
    "reduce the length of the messages",
];
/// A code matches by its suffix.
const BALANCE_CODES: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "billing_error",
    "billing_hard_limit_reached",
    "exceeded_current_quota_error",
    "usage_limit_exceeded",
];
/// Anthropic reports these with HTTP 400 and no code of their own.
const BALANCE_PHRASES: &[&str] = &["credit balance is too low", "reached your specified api usage limits"];
const DECLINED_CODES: &[&str] = &["cyber_policy", "bio_policy", "content_filter", "content_policy_violation"];
const UNAUTHORIZED_CODES: &[&str] =
    &["authentication_error", "permission_error", "invalid_api_key", "API_KEY_INVALID", "sharing_invalid_user"];
const RATE_LIMIT_CODES: &[&str] = &["rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"];

impl ModelError {
    pub(super) fn transient(message: impl Into<String>) -> Self {
        Self::Transient { message: message.into(), retry_after: None }
    }

    /// Classifies an HTTP error response.
    pub(super) fn from_response(status: u16, headers: &HeaderMap, body: &str) -> Self {
        let body = ErrorBody::parse(body);
        Self::classify(status, headers, &body, format!("HTTP {status}: {}", body.format_cause()))
    }

    /// Classifies an error object that arrived inside a stream, where only its code can imply a status.
    pub(super) fn from_stream_event(error: &Value) -> Self {
        let body = ErrorBody::parse(&error.to_string());
        let status = match error["code"].as_u64().and_then(|code| u16::try_from(code).ok()) {
            Some(status @ 400..600) => status,
            _ if body.has_code(RATE_LIMIT_CODES) => 429,
            _ if body.has_code(&["user_not_eligible", "route_not_supported"]) => 403,
            _ if body.has_code(&["request_too_large", "unsupported_capability"]) => 400,
            _ if body.list_codes().any(|code| code.starts_with("invalid_")) => 400,
            _ => 500,
        };
        Self::classify(status, &HeaderMap::new(), &body, format!("error in the stream: {}", body.format_cause()))
    }

    fn classify(status: u16, headers: &HeaderMap, body: &ErrorBody, message: String) -> Self {
        let is_rejection = matches!(status, 400 | 413 | 422);
        let is_rate_limit = status == 429 || body.has_code(RATE_LIMIT_CODES);
        if body.has_code(&["subscription_sharing_usage_limit_exceeded"]) {
            return Self::BalanceExhausted(format!("{message}; see https://chatgpt.com/settings/usage"));
        }
        if status == 402 || body.has_code(BALANCE_CODES) || body.has_phrase(BALANCE_PHRASES) {
            return Self::BalanceExhausted(format!("{message}; add credit or raise the limit at the provider"));
        }
        if body.has_code(DECLINED_CODES) || status == 403 && body.is_moderation() {
            return Self::Declined(message);
        }
        if matches!(status, 401 | 403) || body.has_code(UNAUTHORIZED_CODES) {
            return Self::Unauthorized(format!("{message}; check the key, or store another with `agent login`"));
        }
        if is_rate_limit && let Some(limit) = body.find_exceeded_token_limit() {
            // One request is larger than a whole minute's quota, so it can only succeed if it shrinks.
            return Self::Overflow { message, window: Some(limit) };
        }
        if body.has_code(OVERFLOW_CODES) || is_rejection && !is_rate_limit && body.has_phrase(OVERFLOW_PHRASES) {
            return Self::Overflow { message, window: body.find_context_window() };
        }
        if matches!(status, 400 | 404 | 415 | 422 | 500) && body.mentions_images() {
            return Self::NoImages(message);
        }
        let retry_after = reset_time::find_retry_delay(headers, body);
        let should_retry = headers.get("x-should-retry").map(|value| value == "true");
        if is_rate_limit && (should_retry != Some(false) || retry_after.is_some()) {
            let reset_at = retry_after.and_then(|delay| Timestamp::now().checked_add(delay).ok());
            return Self::RateLimited { message, reset_at };
        }
        if should_retry.unwrap_or(matches!(status, 408 | 409 | 500 | 502..)) {
            let delay_note = retry_after.map(|delay| format!(" (the server requests a delay of {delay:.0?})"));
            return Self::Transient { message: message + &delay_note.unwrap_or_default(), retry_after };
        }
        match status {
            _ if is_rejection => Self::Rejected(message),
            404 => Self::Refused(format!("{message}; check the model's name and the provider's `baseUrl`")),
            _ => Self::Refused(message),
        }
    }

    /// Whether the server found the request invalid, so that a modified request may succeed.
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::Rejected(_) | Self::NoImages(_))
    }

    pub(crate) fn map_message(mut self, transform: impl FnOnce(&str) -> String) -> Self {
        let (Self::Transient { message, .. }
        | Self::RateLimited { message, .. }
        | Self::Overflow { message, .. }
        | Self::Unreachable(message)
        | Self::NoImages(message)
        | Self::Rejected(message)
        | Self::Declined(message)
        | Self::BalanceExhausted(message)
        | Self::Unauthorized(message)
        | Self::Refused(message)) = &mut self;
        *message = transform(message);
        self
    }
}

#[cfg(test)]
mod tests;
