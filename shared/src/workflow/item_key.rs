//! The limit key of each job of a `for_each` step whose `key` contains placeholders.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::state::{State, describe_json_type};
use crate::model::{Invalid, JobError, NewJob, placeholder::substitute_placeholders};

/// Substitutes the placeholders in `job.key`. `{field}` is that field of `item`, else of `state`.
/// `{item}` is the item itself, unless the item is an object.
pub(super) fn substitute_item_key(
    job: &mut NewJob,
    index: u32,
    item: &RawValue,
    state: &State,
) -> Result<(), JobError> {
    let item_fields: HashMap<String, &RawValue> =
        serde_json::from_str(item.get()).unwrap_or_else(|_| HashMap::from([("item".into(), item)]));
    let Some(template) = &job.key else { return Ok(()) };
    let key = substitute_placeholders(template, |field| {
        let candidates = [item_fields.get(field), state.0.get(field)];
        let value = candidates.into_iter().flatten().find(|value| value.get() != "null");
        let value = value.ok_or_else(|| {
            Invalid(format!("`key` needs the field {field:?}, which is missing or null in both the item and the state"))
        })?;
        format_scalar(value)
            .map_err(|cause| Invalid(format!("`key` needs the field {field:?}, which {cause}")))
    });
    key.map(|key| job.key = Some(key))
        .and_then(|()| job.validate_keys())
        .map_err(|cause| JobError::new("invalid_key", format!("item {index}: {cause}")))
}

/// Returns a string's text, or the JSON text of a number or a boolean.
fn format_scalar(value: &RawValue) -> Result<String, String> {
    match value.get().as_bytes().first() {
        Some(b'{' | b'[') => Err(format!(
            "must be a string, a number or a boolean, and is {}",
            describe_json_type(value)
        )),
        Some(b'"') => {
            serde_json::from_str(value.get()).map_err(|error| format!("is not valid text: {error}"))
        }
        _ => Ok(value.get().into()),
    }
}
