//! Traverses JSON schemas, and generates values that fit them.

use fastrand::Rng;
use serde_json::Value;

use super::rule::{CheckResult, Rule, contains_word, get_array, get_string, require};

/// Returns `schema` and every schema object nested in it.
pub fn list_subschemas(schema: &Value) -> Vec<&Value> {
    let Some(keywords) = schema.as_object() else { return Vec::new() };
    let mut subschemas = vec![schema];
    for (keyword, value) in keywords {
        let children: Vec<_> = match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(schemas)) => schemas.values().collect(),
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => schemas.iter().collect(),
            ("items" | "additionalProperties" | "not", _) => vec![value],
            _ => Vec::new(),
        };
        subschemas.extend(children.into_iter().flat_map(list_subschemas));
    }
    subschemas
}

pub fn has_type(schema: &Value, expected_type: &str) -> bool {
    schema["type"] == expected_type || get_array(&schema["type"]).iter().any(|name| name == expected_type)
}

/// `forbidden_keywords` is separated by whitespace. Nested schemas are not checked.
pub fn forbid_keywords(rule: Rule, schema: &Value, forbidden_keywords: &str) -> CheckResult {
    for keyword in schema.as_object().into_iter().flat_map(|keywords| keywords.keys()) {
        require!(rule, !contains_word(forbidden_keywords, keyword), "`{keyword}` is not allowed in {schema}");
    }
    Ok(())
}

pub fn check_object_root(rule: Rule, schema: &Value, forbidden_keywords: &str) -> CheckResult {
    require!(rule, schema["type"] == "object", "expected the root `type` to be `object` in {schema}");
    forbid_keywords(rule, schema, forbidden_keywords)
}

pub fn check_closed_objects(rule: Rule, schema: &Value) -> CheckResult {
    for object in list_subschemas(schema).into_iter().filter(|subschema| has_type(subschema, "object")) {
        require!(rule, object["additionalProperties"] == false, "expected `additionalProperties: false` in {object}");
    }
    Ok(())
}

/// Supports types, `const`, `enum`, unions, local non-recursive references, `minimum`, `minItems` and `minLength`.
pub fn generate_value(schema: &Value, rng: &mut Rng) -> Value {
    generate_nested_value(schema, schema, rng)
}

fn generate_nested_value(root: &Value, schema: &Value, rng: &mut Rng) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return generate_nested_value(root, root.pointer(reference.trim_start_matches('#')).unwrap(), rng);
    }
    if let Some(value) = schema.get("const").or_else(|| rng.choice(get_array(&schema["enum"]))) {
        return value.clone();
    }
    if let Some(variant) = ["anyOf", "oneOf"].into_iter().find_map(|keyword| rng.choice(get_array(&schema[keyword]))) {
        return generate_nested_value(root, variant, rng);
    }
    let get_minimum = |keyword: &str| schema[keyword].as_u64().unwrap_or(0).max(1) as usize;
    match get_string(rng.choice(get_array(&schema["type"])).unwrap_or(&schema["type"])) {
        "object" => {
            let properties = schema["properties"].as_object().into_iter().flatten();
            properties.map(|(name, property)| (name.clone(), generate_nested_value(root, property, rng))).collect()
        }
        "array" => (0..get_minimum("minItems")).map(|_| generate_nested_value(root, &schema["items"], rng)).collect(),
        "integer" | "number" => schema.get("minimum").cloned().unwrap_or(0.into()),
        "boolean" => rng.bool().into(),
        "null" => Value::Null,
        _ => "x".repeat(get_minimum("minLength")).into(),
    }
}
