//! Edits a JSON file that may contain comments, and preserves all other text.

use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde_json::Value;

use crate::Error;
use crate::policy::{Policy, SkillPrompt};

/// Sets a key of the top-level object; `null` removes it.
pub fn set_key(text: Option<&str>, key: &str, value: Value) -> Result<String, Error> {
    edit_root_object(text, |object| {
        set_property(object, key, value);
        Some(())
    })
}

/// Adds `policy`, or replaces the policy that has the same name.
pub fn upsert_policy(text: Option<&str>, policy: &Policy) -> Result<String, Error> {
    edit_root_object(text, |object| {
        let list = object.array_value_or_create("policies")?;
        let value = to_cst_value(serde_json::json!(policy));
        let has_policy_name = |element: &CstObject| {
            element.get("name").and_then(|name| name.value()?.to_serde_value()).is_some_and(|name| name == policy.name)
        };
        match list.elements().iter().filter_map(|element| element.as_object()).find(has_policy_name) {
            Some(existing) => _ = existing.replace_with(value),
            None => _ = list.append(value),
        }
        Some(())
    })
}

pub fn upsert_skill_prompt(text: Option<&str>, skill: &str, prompt: &SkillPrompt) -> Result<String, Error> {
    edit_root_object(text, |object| {
        object
            .object_value_or_create("skillPrompts")
            .map(|prompts| set_property(&prompts, skill, serde_json::json!(prompt)))
    })
}

fn edit_root_object(text: Option<&str>, apply_change: impl FnOnce(&CstObject) -> Option<()>) -> Result<String, Error> {
    let build_error = |cause: String| Error::Invalid(format!("the file cannot be edited until it is fixed: {cause}"));
    let text = text.filter(|text| !text.trim().is_empty()).unwrap_or("{}\n");
    let (byte_order_mark, text) = text.split_at(if text.starts_with('\u{feff}') { 3 } else { 0 });
    let root = CstRootNode::parse(text, &Default::default()).map_err(|error| build_error(error.to_string()))?;
    root.object_value_or_create()
        .as_ref()
        .and_then(apply_change)
        .ok_or_else(|| build_error("a key has the wrong type".into()))?;
    Ok(format!("{byte_order_mark}{root}"))
}

fn set_property(object: &CstObject, key: &str, value: Value) {
    match (object.get(key), value) {
        (Some(existing), Value::Null) => existing.remove(),
        (None, Value::Null) => {}
        (Some(existing), value) => existing.set_value(to_cst_value(value)),
        (None, value) => _ = object.append(key, to_cst_value(value)),
    }
}

fn to_cst_value(value: Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text),
        Value::Array(items) => CstInputValue::Array(items.into_iter().map(to_cst_value).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.into_iter().map(|(key, value)| (key, to_cst_value(value))).collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_fails_or_preserves_the_other_keys() {
        let parse_json = |text: &str| jsonc_parser::parse_to_serde_value::<Value>(text, &Default::default()).ok();
        for text in agentd_testkit::generate_mutations(
            &["\u{feff}// mine\r\n{ \"a\": [1, {\"b\": \"é\"},], /* why */ \"c\": true }"],
            2000,
        ) {
            if let (Some(mut expected @ Value::Object(_)), Ok(edited)) =
                (parse_json(&text), set_key(Some(&text), "key", 1.into()))
            {
                expected["key"] = 1.into();
                assert_eq!(parse_json(&edited), Some(expected), "{text:?}");
            }
        }
    }
}
