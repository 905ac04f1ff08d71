//! Finds image paths in text that the user typed or dragged into a terminal. It performs no I/O.

const SUPPORTED_EXTENSIONS: [&str; 6] = ["png", "jpg", "jpeg", "jfif", "gif", "webp"];
/// Image formats that no model accepts. They are detected so that the user gets a warning.
const UNSUPPORTED_EXTENSIONS: [&str; 6] = ["heic", "heif", "avif", "bmp", "tif", "tiff"];
const QUOTES: &str = "\"'`“”‘’";
const PUNCTUATION: &str = "([<,=*?!:;";
/// The first code point of the scripts that put no spaces around a file name.
const FIRST_UNSPACED_CHARACTER: char = '\u{2e80}';
/// This limit and the next two bound the search in a long pasted text.
const MAX_MENTIONS: usize = 200;
const MAX_CANDIDATES: usize = 32;
const MAX_PATH_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Mention {
    pub path: String,
    /// True if the path has the `@` prefix.
    pub is_marked: bool,
    pub exists: bool,
}

impl Mention {
    pub fn has_supported_format(&self) -> bool {
        self.path.rsplit('.').next().is_some_and(|extension| contains_extension(&SUPPORTED_EXTENSIONS, extension))
    }
}

/// Returns the existing files that `text` mentions outside code blocks, and the marked or absolute paths that do not
/// exist. A path may contain spaces, so the longest candidate for which `exists` is true is selected.
pub fn find_mentions(text: &str, exists: impl Fn(&str) -> bool) -> Vec<Mention> {
    let split_lines = skip_code_blocks(text)
        .flat_map(|line| find_extension_ends(line).map(move |end| line.split_at(end)))
        .take(MAX_MENTIONS);
    let select_mention = |(line, after): (&str, &str)| {
        let line = &line[line.ceil_char_boundary(line.len().saturating_sub(MAX_PATH_BYTES))..];
        let mut candidates = list_candidates(line, after.starts_with(is_quote) && line.contains(is_quote), &exists);
        let missing = candidates
            .first()
            .filter(|mention| mention.is_marked || mention.path.starts_with('/') && !mention.path.starts_with("//"));
        let selected_index = candidates.iter().rposition(|mention| mention.exists).or(missing.map(|_| 0))?;
        Some(candidates.swap_remove(selected_index))
    };
    split_lines.filter_map(select_mention).collect()
}

fn skip_code_blocks(text: &str) -> impl Iterator<Item = &str> {
    let mut fence_length = 0;
    text.lines().filter(move |line| {
        let (backticks, rest) = line.trim().split_at(line.trim().bytes().take_while(|byte| *byte == b'`').count());
        fence_length = match fence_length {
            0 if backticks.len() >= 3 && !rest.contains('`') => backticks.len(),
            opening_length if backticks.len() >= opening_length && rest.is_empty() => 0,
            unchanged => unchanged,
        };
        fence_length == 0
    })
}

/// Returns the end offset of each word in `line` that has an image extension.
fn find_extension_ends(line: &str) -> impl Iterator<Item = usize> {
    line.match_indices('.').filter_map(|(dot, _)| {
        let extension = line[dot + 1..].split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()?;
        let end = dot + 1 + extension.len();
        let has_continuation =
            line[end..].strip_prefix(['.', '-', '/']).is_some_and(|rest| rest.starts_with(char::is_alphanumeric));
        ((contains_extension(&SUPPORTED_EXTENSIONS, extension)
            || contains_extension(&UNSUPPORTED_EXTENSIONS, extension))
            && !has_continuation)
            .then_some(end)
    })
}

/// Returns each suffix of `line` that could be a path, shortest first.
fn list_candidates(line: &str, is_quoted: bool, exists: impl Fn(&str) -> bool) -> Vec<Mention> {
    let is_delimiter = |c: char| {
        is_quote(c) || !is_quoted && (c.is_whitespace() || c >= FIRST_UNSPACED_CHARACTER || PUNCTUATION.contains(c))
    };
    let delimiters = line.rmatch_indices(is_delimiter).filter(|(offset, _)| !line[..*offset].ends_with('\\'));
    let build_candidate = |start: usize| {
        let marked = line[start..].strip_prefix('@');
        let is_marked =
            marked.is_some() || line[..start].strip_suffix(is_quote).is_some_and(|prefix| prefix.ends_with('@'));
        let path = unescape_path(marked.unwrap_or(&line[start..]));
        Mention { exists: exists(&path), path, is_marked }
    };
    delimiters
        .map(|(offset, delimiter)| offset + delimiter.len())
        .chain([0])
        .take(MAX_CANDIDATES)
        .map(build_candidate)
        .collect()
}

/// Decodes a dragged file's path, which a terminal inserts with shell escapes or as a `file://` URL.
fn unescape_path(escaped: &str) -> String {
    let url = if escaped.starts_with("file://") {
        // Text that is not a valid file URL is treated as a plain path.
        url::Url::parse(escaped).ok().and_then(|url| url.to_file_path().ok())
    } else {
        None
    };
    url.map_or_else(|| escaped.replace(r"'\''", "'").replace('\\', ""), |path| path.to_string_lossy().into())
}

fn is_quote(character: char) -> bool {
    QUOTES.contains(character)
}

fn contains_extension(extensions: &[&str], extension: &str) -> bool {
    extensions.iter().any(|known| known.eq_ignore_ascii_case(extension))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 5] = ["a.png", "b.JPG", "/in/my shot (1).png", "it's.webp", "é@2x.gif"];

    fn find_paths(text: &str) -> Vec<String> {
        find_mentions(text, |path| FILES.contains(&path)).into_iter().map(|mention| mention.path).collect()
    }

    #[test]
    fn typed_quoted_escaped_and_url_paths_are_found() {
        for escaped in [
            "/in/my shot (1).png",
            r"/in/my\ shot\ \(1\).png",
            "'/in/my shot (1).png'",
            "@\"/in/my shot (1).png\"",
            "file:///in/my%20shot%20(1).png",
        ] {
            assert_eq!(find_paths(&format!("What's this?{escaped}, please.")), [FILES[2]], "{escaped}");
        }
        assert_eq!(find_paths("a.png,b.JPG\r\n'it'\\''s.webp' `é@2x.gif`."), [0, 1, 3, 4].map(|index| FILES[index]));
        assert_eq!(find_paths("看看a.png是什么 “a.png” **a.png** (@a.png)"), ["a.png"; 4]);
    }

    #[test]
    fn a_missing_path_does_not_match_an_existing_suffix() {
        let text = r#"new.png https://x.test/a.png a.png.bak data.png "not a.png" @gone.png /no/not\ a.png"#;
        assert_eq!(find_paths(text), ["gone.png", "/no/not a.png"]);
    }

    #[test]
    fn paths_in_code_blocks_are_ignored() {
        assert_eq!(find_paths("````\n@a.png\n```\na.png\n````\nb.JPG"), ["b.JPG"]);
    }

    #[test]
    fn every_mention_in_arbitrary_text_exists_or_is_marked_or_absolute() {
        for text in agentd_testkit::generate_mutations(
            &["see @a.png, 'it'\\''s.webp' é@2x.gif\n```\nfile:///in/my%20x.png"],
            2000,
        ) {
            let mentions = find_mentions(&text, |path| FILES.contains(&path));
            assert!(
                mentions.iter().all(|mention| mention.is_marked || mention.exists || mention.path.starts_with('/')),
                "{text}"
            );
        }
    }
}
