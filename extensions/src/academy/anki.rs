//! Pure parsers for the features of Anki's export format: header lines, HTML and cloze deletions.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::{Captures, Regex};

const ANKI_KEYS: [&str; 11] = [
    "separator",
    "html",
    "tags",
    "columns",
    "notetype",
    "deck",
    "if matches",
    "notetype column",
    "deck column",
    "tags column",
    "guid column",
];

/// Returns the leading directives (Anki's `#key:value` lines and a spreadsheet's `sep=`) and the remaining text.
pub fn parse_directives(mut text: &str) -> (Vec<(String, &str)>, &str) {
    let mut directives = Vec::new();
    loop {
        let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
        let anki_directive = line
            .strip_prefix('#')
            .and_then(|line| line.split_once(':'))
            .map(|(key, value)| (key.trim().to_lowercase(), value));
        match anki_directive
            .filter(|(key, _)| ANKI_KEYS.contains(&key.as_str()))
            .or(line.strip_prefix("sep=").map(|value| ("separator".into(), value)))
        {
            Some(directive) => directives.push(directive),
            None if line.trim().is_empty() && !rest.is_empty() => {}
            None => return (directives, text),
        }
        text = rest;
    }
}

pub fn html_to_text(html: &str) -> String {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?i)</?([a-z][a-z0-9]*)(?:[^<>]*?src="([^"]*)")?[^<>]*>"#).expect("the pattern is valid")
    });
    static HIDDEN_CONTENT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?is)<!--.*?-->|<style\b.*?</style>|<script\b.*?</script>").expect("the pattern is valid")
    });
    let html = HIDDEN_CONTENT.replace_all(html, "");
    let text = TAG.replace_all(&html, |tag: &Captures| match (tag[1].to_lowercase().as_str(), tag.get(2)) {
        (_, Some(source)) => format!("[image: {}]", source.as_str()),
        ("br" | "div" | "p" | "li" | "tr", _) => "\n".into(),
        ("td" | "th", _) if tag[0].starts_with("</") => " ".into(),
        ("sup", _) if !tag[0].starts_with("</") => "^".into(),
        _ => String::new(),
    });
    let text = htmlize::unescape(text).replace('\u{a0}', " ");
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Returns `(id suffix, question, answer)` for each numbered cloze deletion, or the unchanged card if there is none.
pub fn expand_cloze(question: String, answer: String) -> Vec<(String, String, String)> {
    static CLOZE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)\{\{(c[0-9]+)::(.*?)(?:::(.*?))?\}\}").expect("the pattern is valid"));
    let cloze_names: BTreeSet<_> = CLOZE.captures_iter(&question).map(|deletion| deletion[1].to_owned()).collect();
    let build_card = |name: &String| {
        let mask_deletion = |deletion: &Captures| {
            if deletion[1] == *name {
                format!("[{}]", deletion.get(3).map_or("…", |hint| hint.as_str()))
            } else {
                deletion[2].into()
            }
        };
        (
            format!("-{name}"),
            CLOZE.replace_all(&question, mask_deletion).into(),
            format!("{}\n{answer}", CLOZE.replace_all(&question, "$2")).trim().into(),
        )
    };
    if cloze_names.is_empty() {
        vec![(String::new(), question, answer)]
    } else {
        cloze_names.iter().map(build_card).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_becomes_the_text_that_a_browser_shows() {
        let html = "<STYLE>.a{color:red}</STYLE>1990&#150;95<!-- a > b --> &copy <script>x()</script>&amp;lt;";
        assert_eq!(html_to_text(html), "1990–95 © &lt;");
    }
}
