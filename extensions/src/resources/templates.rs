//! Prompt templates: `prompts/NAME.md` is the command `/NAME`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agentd_harness::Workspace;

use super::document::Document;

/// Returns the template files by name. A project's template takes precedence over the user's.
pub fn find_templates(user_dir: &Path, workspace: &Workspace) -> BTreeMap<String, PathBuf> {
    let directories = [user_dir.join("prompts"), workspace.project_root().join(".agent/prompts")];
    let files = directories.iter().flat_map(std::fs::read_dir).flatten().flatten().map(|file| file.path());
    let files = files.filter(|path| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md")) && path.is_file()
    });
    files.filter_map(|path| Some((path.file_stem()?.to_str()?.replace(' ', "-"), path))).collect()
}

pub fn read_description(path: &Path) -> String {
    Document::read(path).map_or_else(std::convert::identity, |mut document| {
        let first_line = document.body.lines().next().unwrap_or_default();
        document.fields.remove("description").unwrap_or_else(|| first_line.chars().take(80).collect())
    })
}

pub fn expand_template(path: &Path, arguments: &str) -> Result<String, String> {
    let prompt = substitute_arguments(&Document::read(path)?.body, arguments);
    if prompt.trim().is_empty() {
        Err(format!("{} is empty; write the prompt in it", path.display()))
    } else {
        Ok(prompt)
    }
}

/// Substitutes `arguments` into `template` in one pass, so that a `$1` inside an argument is not expanded. If
/// `template` has no placeholder, the arguments are appended.
fn substitute_arguments(template: &str, arguments: &str) -> String {
    // A space does not separate arguments inside double quotes, or after a backslash as in a dragged path.
    let escaped = arguments.replace("\\ ", "\0");
    let words = escaped.split('"').zip([false, true].into_iter().cycle());
    let words =
        words.flat_map(|(text, is_quoted)| if is_quoted { vec![text] } else { text.split_whitespace().collect() });
    let words = Vec::from_iter(words.map(|word| word.replace('\0', " ")));
    let mut segments = template.split('$');
    let mut prompt = segments.next().unwrap_or_default().to_owned();
    let mut has_placeholder = false;
    for segment in segments {
        let all_arguments =
            segment.strip_prefix("ARGUMENTS").or(segment.strip_prefix('@')).map(|rest| (arguments, rest));
        let positional = match segment.as_bytes() {
            // `$10` and `$1.50` are prices.
            [_, b'0'..=b'9', ..] | [_, b'.', b'0'..=b'9', ..] => None,
            [digit @ b'1'..=b'9', ..] => {
                Some((words.get(usize::from(digit - b'1')).map_or("", String::as_str), &segment[1..]))
            }
            _ => None,
        };
        has_placeholder |= all_arguments.or(positional).is_some();
        let (value, rest) = all_arguments.or(positional).unwrap_or(("$", segment));
        prompt.extend([value, rest]);
    }
    if has_placeholder || arguments.is_empty() { prompt } else { format!("{prompt}\n\n{arguments}") }
}

#[cfg(test)]
mod tests {
    use super::substitute_arguments;

    #[test]
    fn arguments_are_substituted_once_and_other_dollar_signs_are_preserved() {
        assert_eq!(
            substitute_arguments("$2 then $1$3; $@ for $1.50 in $HOME", "\"a b\" $1"),
            "$1 then a b; \"a b\" $1 for $1.50 in $HOME"
        );
        assert_eq!(substitute_arguments("<$1>", r"my\ shot.png b"), "<my shot.png>");
        assert_eq!(substitute_arguments("Review for $20.", "main.rs"), "Review for $20.\n\nmain.rs");
    }

    #[test]
    fn arbitrary_arguments_are_substituted_verbatim() {
        for text in agentd_testkit::generate_mutations(&["$1 \"a é\" $@ $ARGUMENTS 'b' $10"], 2000) {
            assert_eq!(substitute_arguments("<$@>", &text), format!("<{text}>"));
            assert!(substitute_arguments(&format!("<{text}"), "x y").starts_with('<'));
        }
    }
}
