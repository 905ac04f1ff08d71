//! Removes a card's JSON, and a `record_attempt` call written as text, from a model's reply. Pure.

use std::ops::Range;

use serde_json::Value;

use super::record_attempt::NAME;

/// Everything that [`redact_reply`] removes begins with one of these, except that `_` is inside the tool's name.
pub const MARKERS: &[char] = &['{', '[', '<', '`', '_'];
/// Replaces a reply of which nothing remains, because providers reject an empty message.
const PLACEHOLDER: &str = "(Internal data was removed from this reply.)";
const CALL_DELIMITERS: [(&str, &str); 6] = [
    ("<tool_call>", "</tool_call>"),
    ("<function=", "</function>"),
    ("<invoke ", "</invoke>"),
    ("[TOOL_CALLS]", "\n\n"),
    ("record_attempt(", ")\n"),
    ("record_attempt {", "}\n"),
];
const WRAPPERS: [(&str, &str); 4] = [("[", "]"), ("```json", "```"), ("```", "```"), ("`", "`")];
/// An object that has both keys of a pair is a card, or a call's arguments or result.
const KEY_PAIRS: [[&str; 2]; 5] =
    [["question", "answer"], ["id", "answer"], ["id", "question"], ["concept", "correctness"], ["name", NAME]];

/// The first echoed card becomes its question, unless the prose has that question. All else is dropped, so that a
/// reply that echoes the whole queue still asks one question.
pub fn redact_reply(text: &str) -> String {
    let mut output = String::new();
    let mut first_card = None;
    let mut rest = text;
    while let Some(span) = find_span(rest) {
        let question = parse_question(&rest[span.clone()]);
        let span = expand_span(rest, span);
        output += &rest[..span.start];
        first_card = first_card.or(question.map(|question| (output.len(), question)));
        rest = &rest[span.end..];
    }
    if rest.len() == text.len() {
        return text.into();
    }
    output += rest;
    if let Some((index, question)) = first_card
        && !output.contains(&question)
    {
        output.insert_str(index, &question);
    }
    if output.trim().is_empty() { PLACEHOLDER.into() } else { output.trim_end().into() }
}

/// Returns the first call or object to remove. One that is not terminated extends to the end of `text`.
fn find_span(text: &str) -> Option<Range<usize>> {
    let calls = CALL_DELIMITERS.iter().filter_map(|(opening, closing)| {
        let mut spans = text.match_indices(opening).map(|(start, _)| {
            start..text[start..].find(closing).map_or(text.len(), |offset| start + offset + closing.len())
        });
        spans.find(|span| text[span.clone()].contains(NAME))
    });
    calls.chain(find_object(text)).min_by_key(|span| span.start)
}

/// Matches by keys and does not parse, because a model's JSON is often truncated or invalid.
fn find_object(text: &str) -> Option<Range<usize>> {
    let starts = text.match_indices('{').map(|(start, _)| start);
    let starts = starts.filter(|start| text[start + 1..].trim_start().starts_with(['"', '\'']));
    starts.map(|start| start..start + measure_object(&text[start..])).find(|span| {
        let has_key =
            |key: &&str| ['"', '\''].iter().any(|quote| text[span.clone()].contains(&format!("{quote}{key}{quote}")));
        KEY_PAIRS.iter().any(|pair| pair.iter().all(has_key))
    })
}

/// Returns the length in bytes of the object at the start of `text`.
fn measure_object(text: &str) -> usize {
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut bytes = text.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b'{' if !is_in_string => depth += 1,
            b'}' if !is_in_string && depth == 1 => return index + 1,
            b'}' if !is_in_string => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

/// Extends `span` over the objects listed after it, and then over enclosing brackets and code fences.
fn expand_span(text: &str, mut span: Range<usize>) -> Range<usize> {
    loop {
        let following = text[span.end..].trim_start_matches([',', ' ', '\n']);
        let Some(next) = find_object(following).filter(|next| next.start == 0) else { break };
        span.end = text.len() - following.len() + next.end;
    }
    for (opening, closing) in WRAPPERS {
        let Some(before) = text[..span.start].trim_end().strip_suffix(opening) else { continue };
        let following = text[span.end..].trim_start();
        if following.is_empty() || following.starts_with(closing) {
            span = before.len()..text.len() - following.len().saturating_sub(closing.len());
        }
    }
    span
}

fn parse_question(json: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(json).ok()?["question"].as_str()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARD: &str = r#"{"id":"a","kind":"review","question":"What is {a?","answer":"Secret \" }.","sources":[]}"#;
    const ARGUMENTS: &str = r#"{"concept": "a", "correctness": "correct"}"#;

    #[test]
    fn an_echoed_card_becomes_its_question_once() {
        let other_card = CARD.replace("{a", "b");
        for text in [
            format!("Next:\n{CARD}"),
            format!("Next:\n```json\n{CARD}\n```"),
            format!("Next:\n```\n[\n{CARD},\n{other_card}\n]\n```\n"),
            format!("Next:\n`{CARD}`"),
            format!("Next:\nWhat is {{a?\n{CARD}"),
        ] {
            assert_eq!(redact_reply(&text), "Next:\nWhat is {a?", "{text}");
        }
    }

    #[test]
    fn calls_and_invalid_cards_are_dropped() {
        for removed in [
            format!("<tool_call>\n{{\"name\": \"record_attempt\", \"arguments\": {ARGUMENTS}}}\n</tool_call>"),
            format!("```json\n{{\"name\": \"record_attempt\", \"arguments\": {ARGUMENTS}}}\n```"),
            format!("[TOOL_CALLS]record_attempt[ARGS]{ARGUMENTS}"),
            format!("record_attempt({ARGUMENTS})"),
            "<function=record_attempt><parameter=concept>a</parameter></function>".into(),
            "```\nrecord_attempt(concept=\"a\")\n```".into(),
            "{'id': 'a', 'answer': 'Secret é'}".into(),
            format!("```json\n{}", &CARD[..CARD.len() - 20]),
        ] {
            assert_eq!(redact_reply(&format!("Right.\n{removed}")), "Right.", "{removed}");
        }
    }

    #[test]
    fn a_reply_never_becomes_empty() {
        assert_eq!(redact_reply(ARGUMENTS), PLACEHOLDER);
    }

    #[test]
    fn other_json_and_code_are_unchanged() {
        for text in ["", "A set: {1, 2} or {", "```json\n{\"id\": 1, \"name\": \"é\"}\n```\n", "a[i] < b_c"] {
            assert_eq!(redact_reply(text), text);
        }
    }
}
