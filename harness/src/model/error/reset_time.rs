//! Finds the delay before a failed request may be sent again, in the headers or the body of its response.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use reqwest::header::HeaderMap;

use super::body::ErrorBody;

/// The text that precedes a delay in the messages of OpenAI, Groq, Azure and Gemini.
const DELAY_PREFIXES: [&str; 4] = ["try again in ", "retry after ", "retry in ", "resets in "];
const MAX_DELAY_WORDS: usize = 6;

pub(super) fn find_retry_delay(headers: &HeaderMap, body: &ErrorBody) -> Option<Duration> {
    let get_header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let milliseconds = get_header("retry-after-ms").and_then(|value| value.parse::<f64>().ok());
    milliseconds
        .and_then(|milliseconds| Duration::try_from_secs_f64(milliseconds / 1e3).ok())
        .or_else(|| parse_delay(get_header("retry-after")?))
        .or_else(|| find_in_fields(body))
        .or_else(|| find_in_text(&body.lowercase_cause))
        .or_else(|| find_in_limit_headers(headers))
}

/// Returns the latest reset among the limits that have nothing remaining. Each limit has a pair of headers, such as
/// `x-ratelimit-reset-tokens` and `x-ratelimit-remaining-tokens`.
fn find_in_limit_headers(headers: &HeaderMap) -> Option<Duration> {
    let resets = headers.iter().filter(|(name, _)| {
        let name = name.as_str();
        let is_reset = name.contains("ratelimit") && name.contains("reset");
        is_reset && headers.get(name.replace("reset", "remaining")).is_none_or(|remaining| remaining == "0")
    });
    resets.filter_map(|(_, value)| parse_delay(value.to_str().ok()?.trim())).max()
}

fn find_in_fields(body: &ErrorBody) -> Option<Duration> {
    let error = &body.error;
    let gemini_delays = error["details"].as_array().into_iter().flatten().map(|detail| &detail["retryDelay"]);
    let fields = [&error["resets_in_seconds"], &error["resets_at"], &error["metadata"]["headers"]["X-RateLimit-Reset"]];
    gemini_delays.chain(fields).find_map(|value| parse_delay(value.to_string().trim_matches('"')))
}

fn find_in_text(text: &str) -> Option<Duration> {
    let rest = DELAY_PREFIXES.iter().find_map(|prefix| text.split_once(prefix))?.1;
    let words: Vec<_> = rest.split_whitespace().take(MAX_DELAY_WORDS).collect();
    (1..=words.len()).rev().find_map(|word_count| {
        parse_duration(words[..word_count].join(" ").trim_end_matches(|c: char| c.is_ascii_punctuation()))
    })
}

/// Accepts seconds, a Unix time in seconds or milliseconds, a duration such as `6m0s`, or a date.
fn parse_delay(text: &str) -> Option<Duration> {
    let time = match text.parse::<f64>() {
        Ok(milliseconds @ 1e12..) => Timestamp::from_millisecond(milliseconds as i64).ok(),
        Ok(seconds @ 1e9..) => Timestamp::from_second(seconds as i64).ok(),
        Ok(seconds) => return Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text.parse().ok().or_else(|| Some(jiff::fmt::rfc2822::parse(text).ok()?.timestamp())),
    };
    match time {
        Some(time) => Some(time.duration_since(Timestamp::now()).try_into().unwrap_or_default()),
        None => parse_duration(text),
    }
}

fn parse_duration(text: &str) -> Option<Duration> {
    text.parse::<SignedDuration>().ok()?.try_into().ok()
}
