//! Preserves the secrets in a file, which the model sees only as the mask `[key]`.

use std::borrow::Cow;
use std::collections::HashMap;

use memchr::memmem;

use super::diff::{find_line_end, find_line_start};
use crate::model::Secrets;

/// Restores the secrets in each line of `new` that equals a masked line of `old`. A masked line that stands for several
/// different lines is not restored, because the model may have reordered them.
pub(super) fn restore_secrets<'a>(old: &[u8], new: &'a [u8], secrets: &Secrets) -> Cow<'a, [u8]> {
    let mut original_lines: HashMap<Cow<[u8]>, Option<&[u8]>> = HashMap::new();
    for range in secrets.find_key_ranges(old) {
        let line = old[find_line_start(old, range.start)..find_line_end(old, range.end)].trim_ascii();
        let original = original_lines.entry(secrets.redact_bytes(line)).or_insert(Some(line));
        if *original != Some(line) {
            *original = None;
        }
    }
    if original_lines.is_empty() {
        return new.into();
    }
    let mut restored = Vec::with_capacity(new.len());
    for line in new.split_inclusive(|byte| *byte == b'\n') {
        let (indentation, rest) = line.split_at(line.len() - line.trim_ascii_start().len());
        let (text, terminator) = rest.split_at(rest.trim_ascii_end().len());
        restored.extend_from_slice(indentation);
        restored.extend_from_slice(original_lines.get(text).copied().flatten().unwrap_or(text));
        restored.extend_from_slice(terminator);
    }
    restored.into()
}

/// Fails unless each secret in `old` occurs equally often in `new`.
pub(super) fn check_secrets_preserved(old: &[u8], new: &[u8], secrets: &Secrets) -> Result<(), String> {
    for key in secrets.iter_secret_keys() {
        let count_occurrences = |content| memmem::find_iter(content, key).count();
        if let Some(offset) = memmem::find(old, key.as_bytes())
            && count_occurrences(old) != count_occurrences(new)
        {
            let line_number = memchr::memchr_iter(b'\n', &old[..offset]).count() + 1;
            return Err(format!(
                "line {line_number} has a secret that you see as `{}`, and this change would destroy or duplicate it; \
                 use `edit` on the text around it, or a shell command if the user asked you to change the secret",
                Secrets::MASK
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ApiKey;

    fn rewrite_content(old: &str, new: &str) -> Result<String, String> {
        let secrets = Secrets { keys: ["secret-01", "secret-02"].map(ApiKey::new).into(), ..Secrets::default() };
        let restored = restore_secrets(old.as_bytes(), new.as_bytes(), &secrets);
        check_secrets_preserved(old.as_bytes(), &restored, &secrets)?;
        Ok(String::from_utf8(restored.into()).unwrap())
    }

    #[test]
    fn moved_and_reindented_lines_keep_their_own_secrets() {
        let restored = rewrite_content("A=secret-01\r\nB=secret-02", "  B=[key]\nmap[key]\n\nA=[key]\n");
        assert_eq!(restored.unwrap(), "  B=secret-02\nmap[key]\n\nA=secret-01\n");
    }

    #[test]
    fn an_ambiguous_changed_removed_or_duplicated_line_is_refused() {
        for (old, new) in [
            ("key=secret-01\nkey=secret-02\n", "key=[key]\nkey=[key]\nx\n"),
            ("A=secret-01\n", "B=[key]\n"),
            ("A=secret-01\n", ""),
            ("A=secret-01\nA=[key]\n", "A=[key]\nA=[key]\nx\n"),
        ] {
            assert!(rewrite_content(old, new).unwrap_err().contains("line 1 has a secret"), "{new}");
        }
    }
}
