//! Recognizes a tool call that a model wrote as plain text, because its server did not parse it. Pure.

use std::sync::Arc;

use crate::ToolSpec;

/// The text that directly precedes a tool's name in the call syntaxes of common model families.
const NAME_PREFIXES: [&str; 6] =
    ["<function=", "[TOOL_CALLS]", "<tool_call>", "to=functions.", "<｜tool▁sep｜>", "invoke name=\""];
const JSON_NAME_KEYS: [&str; 4] = ["\"name\"", "\"tool\"", "\"tool_name\"", "\"function\""];
const JSON_ARGUMENT_KEYS: [&str; 4] = ["\"arguments\"", "\"parameters\"", "\"args\"", "\"input\""];
/// The maximum distance between the name and the arguments of a call in JSON.
const MAX_KEY_DISTANCE: usize = 40;

/// Returns the name of the first of `tools` that `text` calls.
pub(super) fn find_text_call(text: &str, tools: &[Arc<ToolSpec>]) -> Option<String> {
    let is_called = |tool: &&Arc<ToolSpec>| {
        text.match_indices(&tool.name).any(|(index, name)| {
            let (before, after) = (&text[..index], &text[index + name.len()..]);
            let is_whole_name = !after.starts_with(|c: char| c.is_alphanumeric() || c == '_');
            is_whole_name
                && (is_tagged_call(before) || is_json_call(before, after) || is_function_call(before, after, tool))
        })
    };
    tools.iter().find(is_called).map(|tool| tool.name.clone())
}

pub(super) fn format_correction(tool_name: &str) -> String {
    format!(
        "Your reply wrote a call to `{tool_name}` as plain text, so it did not run. To run it, make a real tool call. If it \
         was only an example, give your complete answer again."
    )
}

fn is_tagged_call(before: &str) -> bool {
    NAME_PREFIXES.iter().any(|prefix| before.trim_end().ends_with(prefix))
}

/// Matches `"name": "TOOL", "arguments"`, and the same fields in a `<tool_call>` tag in any order.
fn is_json_call(before: &str, after: &str) -> bool {
    let key = before.strip_suffix('"').and_then(|text| text.trim_end().strip_suffix(':')).map(str::trim_end);
    if !key.is_some_and(|key| JSON_NAME_KEYS.iter().any(|name_key| key.ends_with(name_key))) {
        return false;
    }
    let following = &after[..after.floor_char_boundary(MAX_KEY_DISTANCE)];
    // A tool's definition has a description between its name and its parameters.
    let has_arguments =
        JSON_ARGUMENT_KEYS.iter().any(|key| following.contains(key)) && !following.contains("\"description\"");
    has_arguments || following.contains("</tool_call>")
}

/// Matches `TOOL(parameter=…` or `TOOL({"parameter"…` at the start of the line that ends the reply's prose.
fn is_function_call(before: &str, after: &str, tool: &ToolSpec) -> bool {
    let before = before.trim_end_matches([' ', '`', '[']);
    if !before.is_empty() && !before.ends_with('\n') {
        return false;
    }
    let Some(arguments) = after.strip_prefix('(') else { return false };
    let first_name =
        arguments.trim_start_matches(['{', '"', '\'', ' ', '\n']).split(['=', '"', '\'', ':', ' ', ')']).next();
    first_name.is_some_and(|name| tool.parameters.json()["properties"].get(name).is_some())
        && arguments.trim_end_matches(['`', ']', ' ', '\n']).ends_with(')')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_read_call(text: &str) -> Option<String> {
        let parameters = serde_json::json!({ "properties": { "path": {} } }).into();
        find_text_call(text, &[Arc::new(ToolSpec { name: "read".into(), description: String::new(), parameters })])
    }

    #[test]
    fn the_common_call_syntaxes_are_recognized() {
        for text in [
            "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}\n</tool_call>",
            "<tool_call>{\"arguments\": {}, \"name\": \"read\"}</tool_call>",
            "I will look.\n```json\n{\n  \"name\": \"read\",\n  \"parameters\": {\"path\": \"a\"}\n}\n```",
            "<function=read>\n<parameter=path>a</parameter></function>",
            "<invoke name=\"read\"><parameter name=\"path\">a</parameter></invoke>",
            "[TOOL_CALLS]read[ARGS]{}",
            "Let me see.\n```\nread(path=\"a\")\n```",
            "read({\"path\": \"a\"})",
        ] {
            assert_eq!(find_read_call(text).as_deref(), Some("read"), "{text}");
        }
    }

    #[test]
    fn prose_data_and_code_are_not_calls() {
        for text in [
            "I read the file.",
            "{\"name\": \"read\", \"version\": 1}",
            "{\"name\": \"reader\", \"arguments\": {}}",
            "{\"name\": \"read\", \"description\": \"x\", \"parameters\": {}}",
            "```c\nread(fd, buffer, 10)\n```",
            "Use file.read(path=\"a\")",
        ] {
            assert_eq!(find_read_call(text), None, "{text}");
        }
    }
}
