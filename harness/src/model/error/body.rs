//! Extracts the cause and the codes from the body of an error response.

use serde_json::Value;

const MAX_CAUSE_CHARS: usize = 600;

/// An error body. Most servers send `{"error": {"message", "type", "code"}}`; the rest send part of it, or plain text.
pub(super) struct ErrorBody {
    pub error: Value,
    cause: String,
    pub lowercase_cause: String,
    /// The error of the provider behind a gateway, which OpenRouter sends as `metadata.raw`.
    upstream: Option<Box<Self>>,
}

impl ErrorBody {
    pub fn parse(text: &str) -> Self {
        let parsed: Value = serde_json::from_str(text).unwrap_or_default();
        let envelope = parsed.get(0).unwrap_or(&parsed);
        let error = envelope.get("error").filter(|error| !error.is_null()).unwrap_or(envelope).clone();
        let message = [&error["message"], &envelope["message"], &error["detail"]].into_iter().find(|v| !v.is_null());
        let mut cause = match message {
            Some(message) => format_value(message),
            None => error.as_str().unwrap_or(text.trim()).into(),
        };
        let upstream = error["metadata"].get("raw").map(|raw| Box::new(Self::parse(&format_value(raw))));
        if let Some(upstream) = &upstream {
            let provider = error["metadata"]["provider_name"].as_str().unwrap_or("upstream");
            cause = format!("{cause} ({provider}: {})", upstream.cause);
        }
        Self { lowercase_cause: cause.to_lowercase(), error, cause, upstream }
    }

    pub fn format_cause(&self) -> String {
        let cause: String = self.cause.chars().take(MAX_CAUSE_CHARS).collect();
        if cause.trim().is_empty() { self.list_codes().next().unwrap_or("no cause was given").into() } else { cause }
    }

    pub fn list_codes(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self), |body| body.upstream.as_deref()).flat_map(|body| {
            let error = &body.error;
            let reasons = error["details"].as_array().into_iter().flatten().map(|detail| &detail["reason"]);
            let codes = [&error["code"], &error["type"], &error["status"], &error["details"]["error_code"]];
            codes.into_iter().chain(reasons).filter_map(Value::as_str)
        })
    }

    pub fn has_code(&self, suffixes: &[&str]) -> bool {
        self.list_codes().any(|code| suffixes.iter().any(|suffix| code.ends_with(suffix)))
    }

    pub fn has_phrase(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.lowercase_cause.contains(phrase))
    }

    /// Whether OpenRouter's moderation flagged the input.
    pub fn is_moderation(&self) -> bool {
        self.error["metadata"].get("flagged_input").is_some()
    }

    pub fn mentions_images(&self) -> bool {
        // A model's name, such as `llama3.2-vision`, is one word.
        let mut words = self.lowercase_cause.split(|c: char| !c.is_alphabetic() && c != '-');
        words.any(|word| matches!(word, "image" | "images" | "vision" | "multimodal"))
    }

    /// Returns the window that an overflow names: llama.cpp has a field for it, and vLLM and OpenAI a phrase.
    pub fn find_context_window(&self) -> Option<u64> {
        self.error["n_ctx"].as_u64().or_else(|| self.parse_number_after("maximum context length is "))
    }

    fn parse_number_after(&self, label: &str) -> Option<u64> {
        let rest = self.lowercase_cause.rsplit_once(label)?.1;
        rest.split_whitespace().next()?.trim_end_matches(|c: char| !c.is_ascii_digit()).parse().ok()
    }

    /// Returns N from "Limit N, Requested M" if M is greater. OpenAI and Groq report token rate limits in that form.
    pub fn find_exceeded_token_limit(&self) -> Option<u64> {
        let limit = self.parse_number_after(": limit ")?;
        (self.parse_number_after(", requested ")? > limit && !self.has_phrase(&["output tokens per minute"]))
            .then_some(limit)
    }
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
