use std::assert_matches;

use serde_json::json;

use super::*;

fn classify(status: u16, error: Value) -> ModelError {
    ModelError::from_response(status, &HeaderMap::new(), &json!({ "error": error }).to_string())
}

fn build_headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[test]
fn an_exhausted_balance_is_not_a_rate_limit() {
    for (status, error) in [
        (429, json!({ "code": "insufficient_quota" })),
        (429, json!({ "code": "project_spend_limit_exceeded" })),
        (429, json!({ "type": "rate_limit_error", "details": { "error_code": "enforced_spend_limit_reached" } })),
        (429, json!({ "code": "subscription_sharing_usage_limit_exceeded" })),
        (402, json!({ "message": "Insufficient Balance" })),
        (400, json!({ "message": "Your credit balance is too low to access the API." })),
    ] {
        assert_matches!(classify(status, error), ModelError::BalanceExhausted(_));
    }
}

#[test]
fn an_error_in_the_stream_is_classified_by_its_code() {
    let classify_code = |code: &str| ModelError::from_stream_event(&json!({ "code": code, "message": "no" }));
    assert_matches!(classify_code("cyber_policy"), ModelError::Declined(_));
    assert_matches!(classify_code("credit_balance_exhausted"), ModelError::BalanceExhausted(_));
    assert_matches!(classify_code("rate_limit_exceeded"), ModelError::RateLimited { .. });
    assert_matches!(classify_code("context_length_exceeded"), ModelError::Overflow { .. });
    assert_matches!(classify_code("invalid_request_error"), ModelError::Rejected(_));
    assert_matches!(classify_code("subscription_sharing_usage_unavailable"), ModelError::Transient { .. });
}

#[test]
fn an_invalid_gemini_key_is_unauthorized_despite_status_400() {
    let error = json!({ "code": 400, "message": "API key not valid.", "details": [{ "reason": "API_KEY_INVALID" }] });
    assert_matches!(classify(400, error), ModelError::Unauthorized(_));
}

#[test]
fn the_cause_behind_a_gateway_is_shown_and_classified() {
    let raw = json!({ "error": { "message": "prompt is too long: 9 > 8" } }).to_string();
    let metadata = json!({ "raw": raw, "provider_name": "Anthropic" });
    let error = classify(400, json!({ "message": "Provider returned error", "metadata": metadata }));
    assert_eq!(error.to_string(), "HTTP 400: Provider returned error (Anthropic: prompt is too long: 9 > 8)");
    assert_matches!(error, ModelError::Overflow { .. });
}

#[test]
fn a_request_above_the_whole_token_rate_limit_must_shrink() {
    let message = "Request too large for model on tokens per min (TPM): Limit 6000, Requested 9000.";
    for status in [413, 429] {
        let error = classify(status, json!({ "message": message, "code": "rate_limit_exceeded" }));
        assert_matches!(error, ModelError::Overflow { window: Some(6000), .. });
    }
    let message = "Rate limit reached on tokens per minute (TPM): Limit 6000, Used 5000, Requested 2000.";
    let error = classify(413, json!({ "message": message, "code": "rate_limit_exceeded" }));
    assert_matches!(error, ModelError::RateLimited { .. });
}

#[test]
fn x_should_retry_overrides_the_status() {
    let respond = |status, value| ModelError::from_response(status, &build_headers(&[("x-should-retry", value)]), "");
    assert_matches!(respond(500, "false"), ModelError::Refused(_));
    assert_matches!(respond(400, "true"), ModelError::Transient { .. });
}

#[test]
fn the_retry_delay_is_read_from_the_text() {
    for (text, expected_ms) in [
        ("Please try again in 11.054s. Visit the docs.", 11_054),
        ("Please try again in 20ms.", 20),
        ("Please try again in 7m12.5s.", 432_500),
        ("Please retry after 20 seconds. Please go here.", 20_000),
        ("Try again in 2 hours 5 minutes, or upgrade.", 7_500_000),
    ] {
        let delay = reset_time::find_retry_delay(&HeaderMap::new(), &ErrorBody::parse(text));
        assert_eq!(delay, Some(Duration::from_millis(expected_ms)), "{text}");
    }
}

#[test]
fn the_retry_delay_is_read_from_the_headers() {
    let exhausted_requests = [
        ("x-ratelimit-remaining-requests", "0"),
        ("x-ratelimit-reset-requests", "6m0s"),
        ("x-ratelimit-remaining-tokens", "10"),
        ("x-ratelimit-reset-tokens", "1h"),
    ];
    for (pairs, expected_ms) in [
        (&[("retry-after-ms", "250"), ("retry-after", "1")][..], 250),
        (&[("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT")], 0),
        (&[("anthropic-ratelimit-tokens-reset", "2015-10-21T07:28:00Z")], 0),
        (&exhausted_requests, 360_000),
    ] {
        let delay = reset_time::find_retry_delay(&build_headers(pairs), &ErrorBody::parse(""));
        assert_eq!(delay, Some(Duration::from_millis(expected_ms)), "{pairs:?}");
    }
}

#[test]
fn an_overflow_has_the_window_that_its_text_names() {
    let body = r#"{"error":{"message":"This model's maximum context length is 8192 tokens. You requested 9000."}}"#;
    let error = ModelError::from_response(400, &HeaderMap::new(), body);
    assert!(matches!(error, ModelError::Overflow { window: Some(8192), .. }), "{error:?}");
}
