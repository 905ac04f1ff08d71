//! A Markdown file, with or without YAML front matter.

use std::collections::HashMap;
use std::path::Path;

use agentd_harness_state::front_matter::{ClosingFence, FrontMatter, normalize_text};
use yaml_rust2::parser::{Event, Parser};

const MAX_FILE_BYTES: u64 = 256 << 10;

pub struct Document {
    /// The front matter's top-level scalars, by lower-case key.
    pub fields: HashMap<String, String>,
    pub body: String,
}

/// Reads `path`, and normalizes its byte order mark and line endings. The error message includes `path`.
pub fn read_text(path: &Path) -> Result<String, String> {
    let text = match path.metadata() {
        Ok(metadata) if metadata.len() > MAX_FILE_BYTES => {
            Err("it is over 256 KiB; move the detail to files that it points to".into())
        }
        _ => match std::fs::read(path) {
            Ok(bytes) if bytes.contains(&0) => Err("it is not plain text; save it as UTF-8".into()),
            result => result.map(String::from_utf8_lossy_owned).map_err(|error| error.to_string()),
        },
    };
    let text = text.map_err(|cause: String| format!("{} is left out: {cause}", path.display()))?;
    Ok(normalize_text(&text))
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = read_text(path)?;
        // An unclosed fence is a horizontal rule.
        let Ok(Some(front_matter)) = FrontMatter::parse(&text, ClosingFence::WholeLine) else {
            return Ok(Self { fields: HashMap::new(), body: text });
        };
        // Descriptions often contain an unquoted colon, which is invalid YAML but is unambiguous.
        let fields = parse_top_level_scalars(front_matter.header).unwrap_or_else(|_| {
            front_matter
                .iter_fields()
                .map(|(key, value)| (key.to_lowercase(), value.trim_matches('"').into()))
                .collect()
        });
        if fields.is_empty() && !front_matter.header.trim().is_empty() {
            // The fences were horizontal rules.
            return Ok(Self { fields, body: text });
        }
        Ok(Self { fields, body: front_matter.body.into() })
    }
}

/// Returns the top-level scalars of `yaml`. It uses the event parser, so that aliases are never expanded.
fn parse_top_level_scalars(yaml: &str) -> Result<HashMap<String, String>, yaml_rust2::ScanError> {
    let mut parser = Parser::new_from_str(yaml);
    let mut depth = 0;
    let mut top_level = Vec::new();
    loop {
        match parser.next_token()?.0 {
            Event::StreamEnd => break,
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                if depth == 1 {
                    top_level.push(String::new());
                }
                depth += 1;
            }
            Event::MappingEnd | Event::SequenceEnd => depth -= 1,
            Event::Scalar(text, ..) if depth == 1 => top_level.push(text),
            Event::Alias(_) if depth == 1 => top_level.push(String::new()),
            _ => {}
        }
    }
    let collapse_whitespace = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let pairs = top_level.as_chunks().0.iter().map(|[key, value]| (key.to_lowercase(), collapse_whitespace(value)));
    Ok(pairs.filter(|(_, value)| !value.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_body_is_preserved_for_arbitrary_front_matter() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let deeply_nested = format!("a: {}", "[".repeat(100_000));
        for header in
            agentd_testkit::generate_mutations(&["name: a\ndescription: >\n  Does: é\ntags: [x, {y: 1}]"], 500)
                .chain([deeply_nested, "- ".repeat(100_000)])
        {
            std::fs::write(&file, format!("---\n{}\n---\nThe body.", header.replace('\0', ""))).unwrap();
            assert!(Document::read(file.path()).unwrap().body.ends_with("The body."), "{header:?}");
        }
    }
}
