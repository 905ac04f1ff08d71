//! Detects text that must not be stored or shared. Detection is heuristic, and covers only common formats.

use std::sync::LazyLock;

use regex::Regex;

use crate::Error;

static SECRET_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"-----BEGIN [A-Z ]*PRIVATE KEY",
        r"\b(?:sk|rk)[-_](?:[a-z]+[-_])*[A-Za-z0-9_-]*[0-9][A-Za-z0-9_-]{9,}|\bsk-[A-Za-z0-9_-]{20,}",
        r"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|npm_|hf_|AIza)[A-Za-z0-9-]{8}[A-Za-z0-9_-]{12,}",
        r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"\beyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.",
        r"://[^/: \n]+:[^/@ \n$<{]{3,}@",
        r"(?i)\bbearer [a-z0-9._-]{20,}",
        // The value must contain a digit, so that text such as `the token is in $TOKEN` does not match.
        r#"(?i)(?:password|passwd|secret|token|api[_ -]?key|secret[_ ]key|access[_ ]key)["'`]? *(?:[:=]| is) *["'`]?(?:[a-z+/_!@#-]{5,}[0-9]|[a-z0-9+/_!@#-]*[0-9][a-z0-9+/_!@#-]{7,})"#,
    ];
    Regex::new(&patterns.map(|pattern| format!("(?-u:{pattern})").replace("[^", "(?u)[^")).join("|"))
        .expect("the pattern is a constant that a test compiles")
});

static PERSONAL_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)\b(?:(?:i|user|he|she|they) (?:\w+ )?(?:prefer|like|dislike|hate|love|want)s?|my|user's|personal(?:ly)?)\b|/(?:home|Users)/\w")
        .expect("the pattern is a constant that a test compiles")
});

/// Fails if `text` appears to contain a secret.
pub fn reject_secrets(text: &str) -> Result<(), Error> {
    if SECRET_PATTERN.is_match(text) {
        return Err(Error::Invalid("it looks as if it holds a secret; say where the secret is kept instead".into()));
    }
    Ok(())
}

/// Returns whether `text` appears to describe one user's preference or local setup.
pub fn is_personal(text: &str) -> bool {
    PERSONAL_PATTERN.is_match(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_distinguished_from_references_to_secrets() {
        let fake_secrets = [
            "sk-proj-abc123def456ghi789",
            "the password is hunter2",
            "postgres://app:s3cret@db/x",
            "API_KEY=9f8e7d6c5b4a",
        ];
        assert_eq!(fake_secrets.map(|text| reject_secrets(text).is_err()), [true; 4]);
        let harmless = [
            "The token is in $TOKEN.",
            "Use task-runner-2000 on port 8080",
            "set npm_config_cache_directory",
            "max token: 4096",
        ];
        assert_eq!(harmless.map(|text| reject_secrets(text).is_ok()), [true; 4]);
    }

    #[test]
    fn preferences_are_distinguished_from_project_facts() {
        assert!(is_personal("The user really prefers tabs"));
        assert!(!is_personal("Tests run with mypy and cargo nextest"));
    }
}
