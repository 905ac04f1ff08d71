//! Matches regular expressions in JavaScript syntax, with bounded time.
//!
//! Each pattern has a prefilter: a regex without lookaround or backreferences that matches a superset of the pattern's
//! matches in linear time. Most patterns equal their prefilter. The others run on the backtracking engine, only at
//! offsets where the prefilter matches.

use std::time::Instant;

use fancy_regex::RegexInput;

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 2 << 20;
const MAX_BACKTRACKS: usize = 200_000;
/// Bounds the product of backtracks and text length, because one backtrack can scan the rest of the text.
const MAX_BACKTRACK_BYTES: usize = 1 << 30;

pub struct Pattern {
    prefilter: regex::Regex,
    /// The source of the backtracking regex, and that regex compiled for short texts. `None` if the prefilter is exact.
    backtracking: Option<(String, fancy_regex::Regex)>,
}

/// Matching exceeded the time or backtrack limit, so the result is unknown.
#[derive(Debug, PartialEq)]
pub struct MatchLimitExceeded;

impl Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        if source.len() > MAX_PATTERN_BYTES {
            return Err(format!("it is over {MAX_PATTERN_BYTES} bytes"));
        }
        let Translation { backtracking, prefilter, needs_backtracking } = translate_pattern(source)?;
        let backtracking = if needs_backtracking {
            let compiled = compile_backtracking_regex(&backtracking, MAX_BACKTRACKS)?;
            Some((backtracking, compiled))
        } else {
            None
        };
        let prefilter = regex::RegexBuilder::new(&prefilter).size_limit(MAX_COMPILED_BYTES).build();
        // The start of the error message quotes the translated pattern, which the user did not write.
        let format_cause =
            |error: regex::Error| error.to_string().rsplit("error: ").next().unwrap_or_default().to_owned();
        Ok(Self { prefilter: prefilter.map_err(format_cause)?, backtracking })
    }

    pub(super) fn prefilter(&self) -> &str {
        self.prefilter.as_str()
    }

    pub fn is_match(&self, text: &str, deadline: Instant) -> Result<bool, MatchLimitExceeded> {
        let Some((source, default_regex)) = &self.backtracking else { return Ok(self.prefilter.is_match(text)) };
        let backtrack_limit = MAX_BACKTRACK_BYTES / text.len().max(1);
        let limited_regex = if backtrack_limit < MAX_BACKTRACKS {
            Some(compile_backtracking_regex(source, backtrack_limit).map_err(|_| MatchLimitExceeded)?)
        } else {
            None
        };
        let mut offset = 0;
        while let Some(start) = self.prefilter.find_at(text, offset).map(|found| found.start()) {
            let input = RegexInput::new(text).from_pos(start).anchored(true);
            match limited_regex.as_ref().unwrap_or(default_regex).find_input(input) {
                Ok(Some(_)) => return Ok(true),
                Ok(None) if start == text.len() => break,
                Ok(None) if Instant::now() < deadline => offset = text.ceil_char_boundary(start + 1),
                _ => return Err(MatchLimitExceeded),
            }
        }
        Ok(false)
    }
}

fn compile_backtracking_regex(source: &str, backtrack_limit: usize) -> Result<fancy_regex::Regex, String> {
    let mut builder = fancy_regex::RegexBuilder::new(source);
    builder
        .backtrack_limit(backtrack_limit)
        .delegate_size_limit(MAX_COMPILED_BYTES)
        .build()
        .map_err(|error| error.to_string())
}

#[derive(Default)]
struct Translation {
    backtracking: String,
    prefilter: String,
    needs_backtracking: bool,
}

fn translate_pattern(source: &str) -> Result<Translation, String> {
    // For each open group, whether the group is a lookaround.
    let mut groups = Vec::new();
    let mut translation = Translation::default();
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        let lookaround = ["(?=", "(?!", "(?<=", "(?<!"].into_iter().find(|opening| rest.starts_with(opening));
        let is_in_lookaround = groups.contains(&true);
        let (length, backtracking, prefilter): (usize, String, Option<&str>) = match (first, &rest.as_bytes()[1..]) {
            ('(', _) => {
                groups.push(lookaround.is_some());
                let opening = lookaround.unwrap_or("(");
                (opening.len(), opening.into(), lookaround.map(|_| "(?:)"))
            }
            (')', _) => {
                groups.pop().ok_or("a `)` closes no group")?;
                (1, ")".into(), None)
            }
            ('\\', [b'1'..=b'9', ..] | [b'k', b'<', ..]) => {
                let end = if rest.starts_with("\\k") {
                    rest.find('>').map(|index| index + 1)
                } else {
                    rest[1..].find(|c: char| !c.is_ascii_digit()).map(|index| index + 1)
                };
                let end = end.unwrap_or(rest.len());
                translation.needs_backtracking = true;
                (end, rest[..end].into(), Some("(?s:.*?)"))
            }
            ('\\', [b'b', ..]) => (
                2,
                r"(?:(?<=[0-9A-Za-z_])(?![0-9A-Za-z_])|(?<![0-9A-Za-z_])(?=[0-9A-Za-z_]))".into(),
                Some(r"(?-u:\b)"),
            ),
            ('\\', [b'B', ..]) => {
                translation.needs_backtracking = true;
                (2, r"\B".into(), Some("(?:)"))
            }
            ('\\', _) => translate_escape(rest).map(|(length, text)| (length, text, None))?,
            ('[', _) => translate_class(rest).map(|(length, text)| (length, text, None))?,
            ('{', _) => match rest.split_once('}').filter(|(inside, _)| is_repetition_count(&inside[1..])) {
                Some((inside, _)) => (inside.len() + 1, format!("{inside}}}"), None),
                None => (1, r"\{".into(), None),
            },
            ('.', _) => (1, r"[^\n\r\u2028\u2029]".into(), None),
            ('}' | ']', _) => (1, format!("\\{first}"), None),
            _ => (first.len_utf8(), first.into(), None),
        };
        translation.needs_backtracking |= lookaround.is_some();
        if !is_in_lookaround {
            translation.prefilter += prefilter.unwrap_or(&backtracking);
        }
        translation.backtracking += &backtracking;
        rest = &rest[length..];
    }
    if groups.is_empty() { Ok(translation) } else { Err("a `(` is never closed".into()) }
}

fn is_repetition_count(text: &str) -> bool {
    let (min, max) = text.split_once(',').unwrap_or((text, ""));
    !min.is_empty() && min.bytes().chain(max.bytes()).all(|byte| byte.is_ascii_digit())
}

/// Translates the escape at the start of `text`. Returns its length and its Rust syntax, which is valid inside and
/// outside a class.
fn translate_escape(text: &str) -> Result<(usize, String), String> {
    let letter = text[1..].chars().next().ok_or("it ends in a lone backslash")?;
    let get_hex_digits = |digit_count: usize| {
        text.get(2..2 + digit_count).filter(|code| code.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    Ok(match letter {
        'd' => (2, "[0-9]".into()),
        'D' => (2, "[^0-9]".into()),
        'w' => (2, "[0-9A-Za-z_]".into()),
        'W' => (2, "[^0-9A-Za-z_]".into()),
        's' | 'S' | 'n' | 'r' | 't' | 'f' | 'v' => (2, text[..2].into()),
        'b' => (2, r"\x08".into()),
        '0' => (2, r"\x00".into()),
        'x' if get_hex_digits(2).is_some() => (4, text[..4].into()),
        'u' if get_hex_digits(4).is_some() => (6, text[..6].into()),
        'p' | 'P' | 'u' if text[2..].starts_with('{') => {
            let end = text.find('}').ok_or("a `{` is never closed")? + 1;
            (end, text[..end].into())
        }
        // JavaScript treats these escapes as literal letters, but the author intended an anchor.
        'A' | 'Z' | 'z' => return Err(format!("JavaScript has no `\\{letter}`; use `^` or `$`")),
        _ => (1 + letter.len_utf8(), escape_literal(letter)),
    })
}

/// Translates the character class at the start of `text`. In a Rust class, `[`, `&&`, `--` and `~~` are operators, and
/// need escaping.
fn translate_class(text: &str) -> Result<(usize, String), String> {
    let opening = if text.starts_with("[^") { "[^" } else { "[" };
    let mut items: Vec<String> = Vec::new();
    let mut rest = &text[opening.len()..];
    while !rest.starts_with(']') {
        let (length, item) = match rest.chars().next().ok_or("a `[` is never closed")? {
            '\\' => translate_escape(rest)?,
            '-' => (1, "-".into()),
            other => (other.len_utf8(), escape_literal(other)),
        };
        items.push(item);
        rest = &rest[length..];
    }
    let is_single_character =
        |item: &String| !item.starts_with('[') && !["\\s", "\\S", "\\p", "\\P"].iter().any(|set| item.starts_with(set));
    let escape_item = |item: &String| if item == "-" { escape_literal('-') } else { item.clone() };
    let mut body = String::new();
    let mut items = &items[..];
    while let [first, remaining @ ..] = items {
        body += &escape_item(first);
        items = match remaining {
            [dash, last, after @ ..] if dash == "-" && is_single_character(first) && is_single_character(last) => {
                body += &format!("-{}", escape_item(last));
                after
            }
            _ => remaining,
        };
    }
    let translated = match (body.is_empty(), opening) {
        (false, _) => format!("{opening}{body}]"),
        (true, "[") => r"[^\s\S]".into(),
        (true, _) => r"[\s\S]".into(),
    };
    Ok((text.len() - rest.len() + 1, translated))
}

fn escape_literal(character: char) -> String {
    if character.is_alphanumeric() { character.into() } else { format!("\\x{{{:x}}}", character as u32) }
}
