//! The rules that OpenAI's Responses and Chat Completions APIs share.

use serde_json::Value;

use super::Request;
use super::rule::{CheckResult, define_rules, get_array, get_string, require};
use super::schema::{check_closed_objects, check_object_root, has_type, list_subschemas};

define_rules! {
    EFFORT = "openai.effort", "pi-ai providers/data/openai.json; livekit/agents#7169";
    /// Applies to functions and to output formats.
    NAME = "openai.name", "openai types/shared_params/{function_definition,response_format_json_schema}.py";
    SCHEMA_ROOT = "openai.schema-root", "goruck/home-generative-agent#545";
    SCHEMA_PROPERTIES = "openai.schema-properties", "openai/openai-agents-python#449";
    SCHEMA_ITEMS = "openai.schema-items", "spacelift-io/spacectl#402";
    /// With `strict: true`, every object is closed and requires all of its properties.
    STRICT_SCHEMA = "openai.strict-schema", "openai lib/_pydantic.py; camel-ai/camel#2629";
}

/// `output_format` is the object that holds the output schema with its `name` and `strict`.
pub fn check_shared_rules(request: &Request, effort: &Value, output_format: &Value) -> CheckResult {
    EFFORT.check_option(effort, request.model.efforts)?;
    for tool in request.list_tools() {
        check_declaration(tool.declaration, tool.schema)?;
    }
    request.find_output_schema().map_or(Ok(()), |schema| check_declaration(output_format, schema))
}

fn check_declaration(declaration: &Value, schema: &Value) -> CheckResult {
    let name = get_string(&declaration["name"]);
    NAME.check_identifier(name, "_-", 64)?;
    check_object_root(SCHEMA_ROOT, schema, "oneOf anyOf allOf enum const not")?;
    require!(SCHEMA_PROPERTIES, schema["properties"].is_object(), "the schema of `{name}` has no `properties`");
    for array in list_subschemas(schema).into_iter().filter(|subschema| has_type(subschema, "array")) {
        require!(SCHEMA_ITEMS, !array["items"].is_null(), "`{name}` has no `items` in {array}");
    }
    if declaration["strict"] != true {
        return Ok(());
    }
    for subschema in list_subschemas(schema) {
        for (property, _) in subschema["properties"].as_object().into_iter().flatten() {
            let is_required = get_array(&subschema["required"]).iter().any(|required| required == property);
            require!(STRICT_SCHEMA, is_required, "`{name}` does not require `{property}`");
        }
    }
    check_closed_objects(STRICT_SCHEMA, schema)
}
