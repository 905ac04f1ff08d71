//! Parses an `AGENTS.md` into units (headings, list items and paragraphs) that can be edited separately. It performs no
//! I/O.

use std::ops::Range;

pub struct Document<'a> {
    text: &'a str,
    pub units: Vec<Unit>,
}

pub struct Unit {
    /// The byte range of the unit's lines, including their line endings.
    range: Range<usize>,
    /// A heading cannot be edited, but a unit can be added after it.
    pub is_heading: bool,
}

/// A change to a document. Unit indices start at 0.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// Adds a unit after the unit `after`, or at the end if `after` is `None`.
    Add {
        after: Option<usize>,
        text: String,
    },
    Rewrite {
        unit: usize,
        text: String,
    },
    Remove {
        unit: usize,
    },
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut units: Vec<Unit> = Vec::new();
        let mut fence: Option<&str> = None;
        let mut is_unit_open = false;
        let mut offset = if text.starts_with('\u{feff}') { 3 } else { 0 };
        for line in text[offset..].split_inclusive('\n') {
            let range = offset..offset + line.len();
            let trimmed = line.trim();
            offset = range.end;
            let is_heading =
                fence.is_none() && trimmed.starts_with('#') && trimmed.trim_start_matches('#').starts_with(' ');
            let is_continuation = fence.is_some() || is_unit_open && !is_heading && parse_list_marker(line).is_none();
            fence = match fence {
                Some(opening) => Some(opening).filter(|opening| !trimmed.starts_with(opening)),
                None => ["```", "~~~"]
                    .into_iter()
                    .find(|opening| trimmed.starts_with(opening) && !trimmed[3..].contains(opening)),
            };
            match units.last_mut() {
                _ if trimmed.is_empty() && fence.is_none() => {}
                Some(last) if is_continuation => last.range.end = range.end,
                _ => units.push(Unit { range, is_heading }),
            }
            is_unit_open = !is_heading && !trimmed.is_empty();
        }
        Self { text, units }
    }

    pub fn get_unit_text(&self, unit: usize) -> &'a str {
        self.text[self.units[unit].range.clone()].trim_end()
    }

    /// Returns the text of `unit` without its list marker.
    pub fn get_unit_content(&self, unit: usize) -> &'a str {
        let text = self.get_unit_text(unit);
        text[parse_list_marker(text).map_or(0, str::len)..].trim()
    }

    /// Returns the text with `edits` applied. At most one edit may change each unit. All other bytes are preserved.
    pub fn apply_edits(&self, edits: &[Edit]) -> String {
        let newline = if self.text.contains("\r\n") { "\r\n" } else { "\n" };
        let format_unit = |bullet: Option<&str>, text: &str| {
            let bullet = if parse_list_marker(text).is_none() { bullet.unwrap_or_default() } else { "" };
            format!("{bullet}{}{newline}", text.trim().lines().collect::<Vec<_>>().join(newline))
        };
        let mut result = String::new();
        let mut copied_end = 0;
        for unit_index in (0..self.units.len()).map(Some).chain([None]) {
            let range = unit_index.map_or(self.text.len()..self.text.len(), |unit| self.units[unit].range.clone());
            let bullet = unit_index
                .or(self.units.len().checked_sub(1))
                .and_then(|unit| parse_list_marker(self.get_unit_text(unit)));
            result += &self.text[copied_end..range.start];
            copied_end = range.end;
            match edits.iter().find(
                |edit| matches!(edit, Edit::Rewrite { unit, .. } | Edit::Remove { unit } if Some(*unit) == unit_index),
            ) {
                Some(Edit::Rewrite { text, .. }) => result += &format_unit(bullet, text),
                // A removal also removes the blank line that separated the unit from the next.
                Some(_) if result.ends_with(&newline.repeat(2)) && self.text[copied_end..].starts_with(newline) => {
                    copied_end += newline.len()
                }
                Some(_) => {}
                None => result += &self.text[range],
            }
            for edit in edits {
                if let Edit::Add { after, text } = edit
                    && *after == unit_index
                {
                    let separator = newline.repeat(if bullet.is_some() { 1 } else { 2 });
                    while !result.is_empty() && !result.ends_with(&separator) {
                        result += newline;
                    }
                    result += &format_unit(Some(&bullet.map_or("- ".into(), increment_list_marker)), text);
                }
            }
        }
        result
    }
}

fn increment_list_marker(marker: &str) -> String {
    let number = marker.trim_matches(|c: char| !c.is_ascii_digit());
    number.parse::<u32>().map_or(marker.into(), |value| marker.replace(number, &value.saturating_add(1).to_string()))
}

/// Returns the marker of a bulleted or numbered list item, including its indentation.
fn parse_list_marker(line: &str) -> Option<&str> {
    let rest = line.trim_start_matches([' ', '\t']);
    let after_digits = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let rest = if after_digits.len() < rest.len() {
        after_digits.strip_prefix(['.', ')'])
    } else {
        rest.strip_prefix(['-', '*', '+'])
    };
    Some(&line[..line.len() - rest?.strip_prefix(' ')?.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE_TEXT: &str = "\u{feff}# Rules\r\n\r\n* one  \r\n  more\r\n* two\r\n\r\nA paragraph\r\n```\r\n- code\r\n\r\n# code\r\n```\r\n\r\n1. last";

    #[test]
    fn an_edit_changes_only_its_own_list_item_or_paragraph() {
        let document = Document::parse(SAMPLE_TEXT);
        assert_eq!(document.units.len(), 5);
        assert_eq!(document.get_unit_content(1), "one  \r\n  more");
        assert_eq!(document.apply_edits(&[]), SAMPLE_TEXT);
        let edits = [
            Edit::Rewrite { unit: 2, text: "2".into() },
            Edit::Remove { unit: 3 },
            Edit::Add { after: Some(2), text: "three".into() },
        ];
        assert_eq!(
            document.apply_edits(&edits),
            "\u{feff}# Rules\r\n\r\n* one  \r\n  more\r\n* 2\r\n* three\r\n\r\n1. last"
        );
        assert_eq!(Document::parse("").apply_edits(&[Edit::Add { after: None, text: "new".into() }]), "- new\n");
    }

    #[test]
    fn unedited_units_are_preserved_in_random_documents() {
        let mut rng = fastrand::Rng::with_seed(8);
        let fragments = ["- a", "  b", "é", "# h", "```", "", "1. c", "\r", "-"];
        for _ in 0..2000 {
            let text =
                (0..rng.usize(..12)).map(|_| fragments[rng.usize(..fragments.len())]).collect::<Vec<_>>().join("\n");
            let document = Document::parse(&text);
            assert_eq!(document.apply_edits(&[]), text);
            let unit = rng.usize(..=document.units.len());
            let result = document.apply_edits(&[Edit::Remove { unit }, Edit::Add { after: None, text: "x".into() }]);
            let mut rest = result.as_str();
            for retained in (0..document.units.len()).filter(|retained| *retained != unit) {
                rest = rest.split_once(document.get_unit_text(retained)).unwrap().1;
            }
        }
    }
}
