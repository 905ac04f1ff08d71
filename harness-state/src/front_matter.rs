//! Parses the front matter of a Markdown file: the header between two `---` fences at the start of the file.

const FENCE: &str = "---";

/// A Markdown text, split at the end of its front matter.
#[derive(Debug, Default, PartialEq)]
pub struct FrontMatter<'a> {
    /// The lines between the fences.
    pub header: &'a str,
    /// The text after the closing fence, trimmed.
    pub body: &'a str,
}

/// Selects which line ends the front matter.
#[derive(Clone, Copy, Debug)]
pub enum ClosingFence {
    /// The first line that is `---`, ignoring trailing whitespace.
    WholeLine,
    /// The first line that starts with `---` and follows at least one header line.
    LinePrefix,
}

/// The text has an opening fence and no closing fence.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its front matter has no closing `---`")]
pub struct UnclosedError;

impl<'a> FrontMatter<'a> {
    /// Splits `text`, which must be the output of [`normalize_text`]. Returns `None` if `text` has no opening fence.
    pub fn parse(text: &'a str, closing_fence: ClosingFence) -> Result<Option<Self>, UnclosedError> {
        let Some((_, rest)) = text.split_once('\n').filter(|(first_line, _)| is_fence(first_line)) else {
            return Ok(None);
        };
        let header_length = match closing_fence {
            ClosingFence::WholeLine => {
                rest.split_inclusive('\n').take_while(|line| !is_fence(line)).map(str::len).sum()
            }
            ClosingFence::LinePrefix => rest.find("\n---").ok_or(UnclosedError)? + 1,
        };
        let (header, rest) = rest.split_at(header_length);
        let body = rest.strip_prefix(FENCE).ok_or(UnclosedError)?.trim();
        Ok(Some(Self { header, body }))
    }

    /// Returns the key and the trimmed value of each `key: value` line. Keys keep their indentation.
    pub fn iter_fields(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.header.lines().filter_map(|line| line.split_once(':')).map(|(key, value)| (key, value.trim()))
    }

    /// Returns the value of the first field whose key is `name`, ignoring ASCII case.
    pub fn get_field(&self, name: &str) -> Option<&'a str> {
        self.iter_fields().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

/// Removes the byte order mark and surrounding whitespace from `text`, and converts its line endings to `\n`.
pub fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").trim().into()
}

fn is_fence(line: &str) -> bool {
    line.trim_end() == FENCE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_split_at_the_first_closing_fence() {
        for closing_fence in [ClosingFence::WholeLine, ClosingFence::LinePrefix] {
            let parsed = FrontMatter::parse("--- \nName: a: b\n---\nBody\n---\nMore", closing_fence).unwrap().unwrap();
            assert_eq!(parsed.get_field("name"), Some("a: b"));
            assert_eq!(parsed.body, "Body\n---\nMore");
        }
    }

    #[test]
    fn text_without_an_opening_fence_has_no_front_matter() {
        assert_eq!(FrontMatter::parse("Body\n---\nMore", ClosingFence::WholeLine), Ok(None));
    }

    #[test]
    fn only_the_prefix_mode_accepts_text_on_the_closing_line() {
        let text = "---\nname: a\n--- Body";
        assert_eq!(FrontMatter::parse(text, ClosingFence::WholeLine), Err(UnclosedError));
        assert_eq!(FrontMatter::parse(text, ClosingFence::LinePrefix).unwrap().unwrap().body, "Body");
    }
}
