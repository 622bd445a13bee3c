//! Parses and validates a request's fields. Values stay raw JSON, so payloads are not altered.

use indexmap::IndexMap;
use schemars::generate::SchemaSettings;
use schemars::transform::{ReplaceBoolSchemas, Transform};
use schemars::{JsonSchema, Schema};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use shiftboss_shared::model::Invalid;

pub(crate) const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Fields(pub(crate) IndexMap<String, Box<RawValue>>);

/// Rejects duplicate fields. A derived implementation would keep the last value.
impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            self.insert_field(name, value).map_err(de::Error::custom)?;
        }
        Ok(self)
    }
}

pub(crate) fn list_field_names<T: JsonSchema>() -> Vec<String> {
    list_property_names(&build_schema::<T>().as_value()["properties"])
}

fn list_property_names(properties: &Value) -> Vec<String> {
    properties.as_object().into_iter().flat_map(|object| object.keys().cloned()).collect()
}

/// Inlines every reference, and writes every property's schema as an object: MCP clients reject the
/// boolean schema `true`.
pub(crate) fn build_schema<T: JsonSchema>() -> Schema {
    let mut settings = SchemaSettings::draft2020_12();
    settings.inline_subschemas = true;
    let mut schema = T::json_schema(&mut settings.into_generator());
    schema.ensure_object().entry("properties").or_insert(serde_json::json!({}));
    let mut replace_booleans = ReplaceBoolSchemas::default();
    replace_booleans.skip_additional_properties = true;
    replace_booleans.transform(&mut schema);
    schema.insert("additionalProperties".into(), false.into());
    schema
}

impl Fields {
    /// Treats empty `json` as an empty object.
    pub(crate) fn from_json(json: &[u8]) -> Result<Self, Invalid> {
        match json.trim_ascii().strip_prefix("\u{feff}".as_bytes()).unwrap_or(json.trim_ascii()) {
            b"" => Ok(Self::default()),
            json => serde_json::from_slice(json)
                .map_err(|error| Invalid(format!("the request must be a JSON object: {error}"))),
        }
    }

    fn insert_field(&mut self, name: String, value: Box<RawValue>) -> Result<(), Invalid> {
        if self.0.contains_key(&name) {
            return Err(Invalid(format!("the field {name:.200?} is given twice")));
        }
        self.0.insert(name, value);
        Ok(())
    }

    /// Inserts a path or query parameter: a string, unless `schema` gives another type for `name`.
    pub(crate) fn insert_url_parameter(
        &mut self,
        schema: &Schema,
        name: &str,
        text: &str,
    ) -> Result<(), Invalid> {
        let types = schema.as_value()["properties"][name]["type"].to_string();
        let is_literal =
            types.contains("integer") && !types.contains("string") || types.contains("boolean");
        let literal = is_literal.then(|| RawValue::from_string(text.into()).ok()).flatten();
        let value = literal.unwrap_or_else(|| to_raw_value(text).expect("a string serializes"));
        self.insert_field(name.into(), value)
    }

    /// An ignored field would let a misspelled filter select all jobs.
    fn reject_unknown_fields(&self, properties: &Value) -> Result<(), Invalid> {
        let Some(name) = self.0.keys().find(|name| properties.get(name).is_none()) else {
            return Ok(());
        };
        let expected = list_property_names(properties).join(", ");
        Err(Invalid(format!("there is no field {name:.200?}; choose from [{expected}]")))
    }

    pub(crate) fn deserialize_request<T: DeserializeOwned>(
        self,
        schema: &Schema,
    ) -> Result<T, Invalid> {
        let properties = &schema.as_value()["properties"];
        self.reject_unknown_fields(properties)?;
        for (name, value) in &self.0 {
            let nested_properties = &properties[name]["properties"];
            if nested_properties.is_object() {
                let nested = Self::from_json(value.get().as_bytes()).unwrap_or_default();
                let result = nested.reject_unknown_fields(nested_properties);
                result.map_err(|error| Invalid(format!("`{name}`: {error}")))?;
            }
        }
        let json = serde_json::to_string(&self).expect("field names are strings");
        drop(self);
        let mut deserializer = serde_json::Deserializer::from_str(&json);
        serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
            let cause = error.inner().to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            match error.path().iter().next() {
                Some(_) => Invalid(format!("`{}`: {cause:.500}", error.path())),
                None => Invalid(format!("{cause:.500}")),
            }
        })
    }
}
