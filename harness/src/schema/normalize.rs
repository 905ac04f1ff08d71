//! Rewrites JSON Schemas into the subsets that providers accept. Values are still validated against the original.

use serde_json::{Map, Value, json};

const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// The keywords that every provider accepts at the root of a tool's schema.
const ROOT_KEYWORDS: [&str; 8] =
    ["type", "description", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"];
/// The keywords that every provider accepts in an output schema.
const OUTPUT_KEYWORDS: [&str; 11] = [
    "type",
    "description",
    "properties",
    "required",
    "items",
    "enum",
    "anyOf",
    "allOf",
    "$ref",
    "$defs",
    "definitions",
];
/// Bounds the work on a schema whose references form a cycle.
const MAX_MERGED_SCHEMAS: usize = 256;

/// An output schema in which no object allows additional properties.
pub(crate) struct ClosedSchema {
    pub json: Value,
    pub has_optional_property: bool,
}

/// Returns a tool schema whose root is a plain object with `properties`. It accepts whatever `schema` accepts.
pub(super) fn build_portable(schema: &Value) -> Value {
    let mut root = schema.as_object().cloned().unwrap_or_default();
    let is_composite = root.contains_key("$ref") || COMBINATORS.iter().any(|keyword| root.contains_key(*keyword));
    root.retain(|keyword, value| ROOT_KEYWORDS.contains(&keyword.as_str()) && !value.is_null());
    root.insert("type".into(), "object".into());
    if is_composite {
        let mut merger = Merger { document: schema, properties: Map::new(), remaining_schemas: MAX_MERGED_SCHEMAS };
        let required = merger.merge(schema);
        root.insert("properties".into(), merger.properties.into());
        root.insert("required".into(), required.into());
    }
    if !root.get("properties").is_some_and(Value::is_object) {
        root.insert("properties".into(), json!({}));
    }
    let mut root = Value::Object(root);
    visit_schemas(&mut root, &mut |schema| {
        // Gemini ignores `const`.
        if let Some(constant) = schema.shift_remove("const") {
            schema.insert("enum".into(), json!([constant]));
        }
        // OpenAI rejects an array without `items`.
        if has_type(schema, "array") && !schema.contains_key("items") {
            schema.insert("items".into(), json!({}));
        }
        // Draft 3 has a boolean here, which later drafts reject.
        if schema.get("required").is_some_and(|required| !required.is_array()) {
            schema.shift_remove("required");
        }
    });
    root
}

/// Returns `schema` without the constraints that a provider's constrained decoding may reject.
pub(super) fn build_closed(schema: &Value) -> ClosedSchema {
    let mut json = build_portable(schema);
    let mut has_optional_property = false;
    visit_schemas(&mut json, &mut |schema| {
        if let Some(alternatives) = schema.shift_remove("oneOf") {
            schema.insert("anyOf".into(), alternatives);
        }
        schema.retain(|keyword, _| OUTPUT_KEYWORDS.contains(&keyword.as_str()));
        if has_type(schema, "object") {
            let property_count = schema.get("properties").and_then(Value::as_object).map_or(0, Map::len);
            has_optional_property |=
                schema.get("required").and_then(Value::as_array).map_or(0, Vec::len) < property_count;
            schema.insert("additionalProperties".into(), false.into());
        }
    });
    ClosedSchema { json, has_optional_property }
}

/// Collects the properties of a schema, its reference and its combinators' branches.
struct Merger<'a> {
    document: &'a Value,
    properties: Map<String, Value>,
    remaining_schemas: usize,
}

impl Merger<'_> {
    /// Returns the names that every instance of `schema` must have.
    fn merge(&mut self, schema: &Value) -> Vec<Value> {
        let Some(remaining_schemas) = self.remaining_schemas.checked_sub(1) else { return Vec::new() };
        self.remaining_schemas = remaining_schemas;
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            match self.properties.get_mut(name) {
                None => _ = self.properties.insert(name.clone(), property.clone()),
                Some(known) if known == property => {}
                Some(known) => *known = json!({ "anyOf": [known.take(), property] }),
            }
        }
        let mut required = schema["required"].as_array().cloned().unwrap_or_default();
        let referenced = schema["$ref"].as_str().and_then(|uri| self.document.pointer(uri.strip_prefix('#')?));
        for branch in referenced.into_iter().chain(schema["allOf"].as_array().into_iter().flatten()) {
            required.extend(self.merge(branch));
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches = schema[keyword].as_array().into_iter().flatten().map(|branch| self.merge(branch));
            let common =
                branches.reduce(|common, names| common.into_iter().filter(|name| names.contains(name)).collect());
            required.extend(common.unwrap_or_default());
        }
        required.sort_by_key(Value::to_string);
        required.dedup();
        required
    }
}

fn has_type(schema: &Map<String, Value>, name: &str) -> bool {
    schema
        .get("type")
        .is_some_and(|kind| kind == name || kind.as_array().is_some_and(|kinds| kinds.contains(&name.into())))
}

/// Calls `transform` on `schema` and then on each of its subschemas.
fn visit_schemas(schema: &mut Value, transform: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(fields) = schema else { return };
    transform(fields);
    for (keyword, value) in fields {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.values_mut().for_each(|schema| visit_schemas(schema, transform));
            }
            ("allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", Value::Array(schemas)) => {
                schemas.iter_mut().for_each(|schema| visit_schemas(schema, transform));
            }
            ("items" | "additionalProperties" | "not", schema) => visit_schemas(schema, transform),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_root_becomes_an_object_with_properties() {
        for schema in [json!({ "type": "object" }), json!(null), json!({ "properties": null }), json!({ "not": {} })] {
            assert_eq!(build_portable(&schema), json!({ "type": "object", "properties": {} }), "{schema}");
        }
    }

    #[test]
    fn root_alternatives_are_merged_and_require_only_what_all_require() {
        let schema = json!({
            "oneOf": [{ "$ref": "#/$defs/list" }, { "properties": { "op": { "const": "clear" } }, "required": ["op"] }],
            "$defs": { "list": { "properties": { "op": { "const": "add" }, "const": { "type": "array" } }, "required": ["op", "const"] } },
        });
        let portable = build_portable(&schema);
        assert_eq!(portable.get("oneOf"), None);
        assert_eq!(portable["required"], json!(["op"]));
        let expected = json!({
            "op": { "anyOf": [{ "enum": ["add"] }, { "enum": ["clear"] }] },
            "const": { "type": "array", "items": {} },
        });
        assert_eq!(portable["properties"], expected);
    }

    #[test]
    fn a_cyclic_reference_terminates() {
        assert_eq!(build_portable(&json!({ "anyOf": [{ "$ref": "#" }, { "$ref": "#" }] }))["properties"], json!({}));
    }

    #[test]
    fn a_closed_schema_has_no_numeric_constraint_and_reports_optional_properties() {
        let closed =
            build_closed(&json!({ "type": "object", "properties": { "n": { "type": "integer", "minimum": 0 } } }));
        let expected =
            json!({ "type": "object", "properties": { "n": { "type": "integer" } }, "additionalProperties": false });
        assert_eq!(closed.json, expected);
        assert!(closed.has_optional_property);
    }
}
