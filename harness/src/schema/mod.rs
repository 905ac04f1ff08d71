//! The JSON Schema of a tool's arguments, and the check against it.

mod normalize;

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// Caches schemas by type. Every session has the same built-in tools, whose schemas would be a third of its memory.
static DERIVED_SCHEMAS: Mutex<BTreeMap<TypeId, Schema>> = Mutex::new(BTreeMap::new());

/// The JSON Schema of a tool's arguments. Clones share the data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schema(Arc<SchemaInner>);

#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
struct SchemaInner {
    json: Value,
    #[serde(skip)]
    validator: OnceLock<Result<jsonschema::Validator, String>>,
    #[serde(skip)]
    portable: OnceLock<Box<RawValue>>,
}

impl Schema {
    /// Derives the schema of `A`. Field comments become descriptions.
    pub fn of<A: JsonSchema + 'static>() -> Self {
        let derive_schema = || create_minimal_settings().into_generator().into_root_schema_for::<A>().to_value().into();
        DERIVED_SCHEMAS.lock().entry(TypeId::of::<A>()).or_insert_with(derive_schema).clone()
    }

    /// Returns the schema as it was declared.
    pub fn json(&self) -> &Value {
        &self.0.json
    }

    /// Returns the form that is sent as a tool's parameters.
    pub(crate) fn to_portable(&self) -> &RawValue {
        self.0.portable.get_or_init(|| {
            serde_json::value::to_raw_value(&normalize::build_portable(self.json())).expect("a `Value` is valid JSON")
        })
    }

    /// Returns the form that is sent as an output schema.
    pub(crate) fn to_closed(&self) -> normalize::ClosedSchema {
        normalize::build_closed(self.json())
    }

    /// Returns the first five violations of the schema in `arguments`. `Err` means that the schema itself is invalid.
    pub(crate) fn list_violations(&self, arguments: &Value) -> Result<Vec<String>, &String> {
        let compile_validator = || jsonschema::draft7::new(self.json()).map_err(|error| error.to_string());
        let errors = self.0.validator.get_or_init(compile_validator).as_ref()?.iter_errors(arguments).take(5);
        Ok(errors.map(|error| format!("arguments{}: {}", error.instance_path(), error.masked())).collect())
    }
}

impl From<Value> for Schema {
    fn from(json: Value) -> Self {
        Self(Arc::new(SchemaInner { json, validator: OnceLock::new(), portable: OnceLock::new() }))
    }
}

/// Omits metadata, because it adds tokens to every request and strict servers reject formats such as `uint64`.
fn create_minimal_settings() -> SchemaSettings {
    let strip_metadata = RecursiveTransform(|schema: &mut schemars::Schema| {
        for key in ["title", "format", "default"] {
            schema.remove(key);
        }
    });
    SchemaSettings::draft07().with_transform(strip_metadata).with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    })
}
