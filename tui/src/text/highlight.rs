//! Highlights one line of code by the syntax that most languages share: comments, strings, numbers and common keywords.

use ratatui::style::Style;

use crate::theme::{ACCENT, DIM, ERROR, PLAIN, SUCCESS, WARNING};

const KEYWORDS: &str = "and as async await break case catch class const continue def defer do done elif else enum except export extends \
    false False fi finally fn for from func function if impl import in interface let loop match mod mut new nil None not null or package \
    private pub public raise return self static struct switch then this throw trait true True try type use var void where while with yield";

const HASH_COMMENT_LANGUAGES: &str =
    "bash console dockerfile elixir make nix perl py python r rb ruby sh shell toml yaml yml zsh";

/// Returns a style for each byte of `line`. `language` is the code block's language, in lowercase.
pub fn highlight_line(line: &str, language: &str) -> Vec<Style> {
    let comment_markers: &[_] = match language {
        "" | "text" | "txt" | "md" | "markdown" => return vec![PLAIN; line.len()],
        "diff" | "patch" => return vec![get_diff_style(line); line.len()],
        "sql" | "lua" | "haskell" => &["--"],
        _ if HASH_COMMENT_LANGUAGES.split(' ').any(|known| known == language) => &["#"],
        _ => &["//", "/*"],
    };
    let mut styles = Vec::with_capacity(line.len());
    while let Some(first_char) = line[styles.len()..].chars().next() {
        let (before, rest) = line.split_at(styles.len());
        let word = &rest[..rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len())];
        let opens_comment = comment_markers.iter().any(|marker| rest.starts_with(marker));
        let (length, style) = match first_char {
            _ if opens_comment && before.chars().next_back().is_none_or(char::is_whitespace) => (rest.len(), DIM),
            // The quote in `&'a` and `<'a>` starts a lifetime, not a string.
            '"' | '\'' | '`' if first_char != '\'' || !before.ends_with(['&', '<']) => {
                find_string_end(rest, first_char).map_or((1, PLAIN), |end| (end, SUCCESS))
            }
            '0'..='9' => (word.len(), WARNING),
            _ if KEYWORDS.split(' ').any(|keyword| keyword == word) => (word.len(), ACCENT),
            _ => (word.len().max(first_char.len_utf8()), PLAIN),
        };
        styles.resize(styles.len() + length, style);
    }
    styles
}

pub fn get_diff_style(line: &str) -> Style {
    match line.chars().next() {
        Some('+') => SUCCESS,
        Some('-') => ERROR,
        Some('@') => ACCENT,
        _ => DIM,
    }
}

/// Returns the length of the string literal at the start of `text`, or `None` if it is not closed on this line.
fn find_string_end(text: &str, quote: char) -> Option<usize> {
    let mut is_escaped = false;
    let mut is_closing_quote = |c: char| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && c == '\\';
        !was_escaped && c == quote
    };
    text.char_indices().skip(1).find(|(_, c)| is_closing_quote(*c)).map(|(offset, _)| offset + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_token_has_its_style() {
        let line = r#"let é = "a\" // b" + 12; // if"#;
        let styles = highlight_line(line, "rust");
        assert_eq!(
            ["let", "é", "// b", "12", "if"].map(|token| styles[line.find(token).unwrap()]),
            [ACCENT, PLAIN, SUCCESS, WARNING, DIM]
        );
    }
}
