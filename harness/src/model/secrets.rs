//! API keys, and their redaction from everything except the request's header.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use memchr::memmem;

/// A secret that cannot be printed by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct ApiKey(String);

/// The API keys that may occur in a session's environment or output.
#[derive(Clone, Debug, Default)]
pub struct Secrets {
    /// The names of the environment variables that hold keys.
    pub variables: Vec<String>,
    /// The values of the keys.
    pub keys: Vec<ApiKey>,
}

impl ApiKey {
    /// Creates a key, and trims the whitespace that pasting adds.
    pub fn new(key: &str) -> Self {
        Self(key.trim().into())
    }

    /// Returns the plain text of the key.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Secrets::MASK)
    }
}

impl Secrets {
    /// The placeholder that replaces a key.
    pub(crate) const MASK: &str = "[key]";

    /// Whether the name of a header or a variable suggests that its value is a credential.
    pub fn is_secret_name(name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        ["key", "token", "auth", "secret", "password", "cookie", "credential"].iter().any(|word| name.contains(word))
    }

    /// Whether the environment variable `name`, with `value`, must be withheld from tools.
    pub fn is_secret_variable(&self, name: &str, value: &str) -> bool {
        self.variables.iter().any(|variable| variable == name) || self.iter_secret_keys().any(|key| key == value.trim())
    }

    /// Replaces every key in `text` with a placeholder.
    pub fn redact(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.redact_bytes(text.as_bytes())).into()
    }

    /// Replaces every key in the strings of `value` with a placeholder.
    pub fn redact_json(&self, value: &mut serde_json::Value) {
        match value {
            serde_json::Value::String(text) => *text = self.redact(text),
            serde_json::Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            serde_json::Value::Object(fields) => fields.values_mut().for_each(|field| self.redact_json(field)),
            _ => {}
        }
    }

    pub(crate) fn redact_bytes<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.iter_secret_keys().fold(bytes.into(), |bytes: Cow<[u8]>, key| {
            let mut redacted = Vec::new();
            let mut copied_len = 0;
            for key_start in memmem::find_iter(&bytes, key) {
                redacted.extend([&bytes[copied_len..key_start], Self::MASK.as_bytes()].concat());
                copied_len = key_start + key.len();
            }
            if copied_len == 0 { bytes } else { [&redacted, &bytes[copied_len..]].concat().into() }
        })
    }

    /// Returns the sorted, disjoint ranges of `bytes` that hold a key.
    pub(crate) fn find_key_ranges(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for key in self.iter_secret_keys() {
            ranges.extend(memmem::find_iter(bytes, key).map(|start| start..start + key.len()));
        }
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, previous| {
            let overlaps = next.start < previous.end;
            if overlaps {
                previous.end = previous.end.max(next.end);
            }
            overlaps
        });
        ranges
    }

    pub(crate) fn iter_secret_keys(&self) -> impl Iterator<Item = &str> {
        // A dummy key such as "ollama" or "placeholder" is not a secret, and redacting it would corrupt ordinary text.
        let get_min_length = |key: &str| if key.contains(|c: char| c.is_ascii_digit()) { 8 } else { 13 };
        self.keys.iter().map(ApiKey::expose).filter(move |key| key.len() >= get_min_length(key))
    }
}
