//! The timestamp format of every file and command: RFC 3339, in UTC, with milliseconds.
//! Use it on a field with `#[serde(with = "agentd_harness::time")]`.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serializer};

/// Returns the current time, truncated to the stored precision of one millisecond.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

/// Serializes `time` in the form `2027-01-02T09:00:00.000Z`.
pub fn serialize<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

/// Deserializes any RFC 3339 timestamp.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    Timestamp::deserialize(deserializer)
}
