//! Reads configuration files, which are JSON with comments and trailing commas, and reports errors with line numbers.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;

use jsonc_parser::ParseOptions;
use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ErrorKind, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Returns the file's top-level object after validating it as a `T`. A missing or empty file yields an empty object.
pub fn read_object<T: DeserializeOwned + JsonSchema>(path: &Path) -> Result<Map<String, Value>> {
    let text = match path.metadata() {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Map::new()),
        Ok(file) if !file.is_file() || file.len() > MAX_FILE_BYTES => {
            Err("it must be a regular file of at most 1 MiB".into())
        }
        _ => std::fs::read_to_string(path).map_err(|error| format!("{error}; save it as readable UTF-8 text")),
    };
    let text = text.map_err(|cause| ErrorKind::NotReady.with_message(format_args!("{}: {cause}", path.display())))?;
    parse_object::<T>(&text)
        .map_err(|(line, cause)| ErrorKind::NotReady.with_message(format_args!("{}:{line}: {cause}", path.display())))
}

/// On failure, returns the 1-based line number and the cause.
fn parse_object<T: DeserializeOwned + JsonSchema>(text: &str) -> Result<Map<String, Value>, (usize, String)> {
    let options = ParseOptions::default();
    let locate_error =
        |error: jsonc_parser::errors::ParseError| (error.line_display(), format!("{}; fix that line", error.kind()));
    let Some(root) = jsonc_parser::parse_to_ast(text, &Default::default(), &options).map_err(locate_error)?.value
    else {
        return Ok(Map::new());
    };
    if let Err(error) = jsonc_parser::parse_to_serde_value::<T>(text, &options) {
        let schema = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
        let schema = schema.into_generator().into_root_schema_for::<T>().to_value();
        let convert_offset_to_line =
            |(offset, cause): (usize, String)| (text[..offset].matches('\n').count() + 1, cause);
        return Err(find_unknown_key(&root, &schema).map_or_else(|| locate_error(error), convert_offset_to_line));
    }
    match root.into() {
        Value::Object(keys) => Ok(keys),
        _ => Err((1, "the file must hold one object, between { and }".into())),
    }
}

/// Returns the byte offset of the first key that is not in `schema`, and a message that suggests the nearest known key.
fn find_unknown_key(value: &ast::Value, schema: &Value) -> Option<(usize, String)> {
    value.as_object()?.properties.iter().find_map(|property| {
        let name = property.name.as_str();
        match schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]) {
            Value::Bool(false) => {
                let known_keys: Vec<_> = schema["properties"].as_object()?.keys().map(String::as_str).collect();
                let hint = match agentd_harness::find_closest_match(name, known_keys.iter().copied()) {
                    Some(nearest) => format!("did you mean `{nearest}`?"),
                    None => format!("the keys here are {}", known_keys.join(", ")),
                };
                Some((property.start(), format!("unknown key `{name}`; {hint}")))
            }
            property_schema => find_unknown_key(&property.value, property_schema),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    #[test]
    fn bom_crlf_comments_and_trailing_commas_are_accepted() {
        let editor_output = "\u{feff}// mine\r\n{\r\n  \"model\": \"a/b\", /* why */\r\n}\r\n";
        assert_eq!(parse_object::<Settings>(editor_output), parse_object::<Settings>(r#"{"model":"a/b"}"#));
        assert_eq!(parse_object::<Settings>("// nothing yet\n"), Ok(Map::new()));
    }

    #[test]
    fn an_error_reports_its_line_and_cause() {
        for (text, line, cause) in [
            ("{\n\"providers\": {\"x\": {\n\"baseURL\": \"u\"}}}", 3, "unknown key `baseURL`; did you mean `baseUrl`?"),
            ("{\"providers\": {\"x\": {\"quirks\": {\n\"cacheControll\": true}}}}", 2, "did you mean `cacheControl`?"),
            ("{\n\n\"model\": 5}", 3, "expected a string"),
            ("{\"providers\": {\"x\": {\n\"api\": \"chat\"}}}", 2, "openai-chat"),
            ("{\n\"model\": \"a", 2, "string"),
        ] {
            let error = parse_object::<Settings>(text).unwrap_err();
            assert_eq!(error.0, line, "{text}: {error:?}");
            assert!(error.1.contains(cause), "{text}: {error:?}");
        }
    }

    #[test]
    fn mutated_input_is_parsed_or_rejected_with_a_valid_line_number() {
        let sample = "// mine\n{\n\"model\": \"a/b\",\n\"providers\": {\"a\": {\"contextWindow\": 10}},\n\"keepEnv\": [\"X\",],\n}";
        for text in
            agentd_testkit::generate_mutations(&[sample], 1000).chain(["[".repeat(100_000), "{\"a\":".repeat(100_000)])
        {
            let lines = 1..=text.split('\n').count();
            assert!(parse_object::<Settings>(&text).err().is_none_or(|(line, _)| lines.contains(&line)), "{text:?}");
        }
    }
}
