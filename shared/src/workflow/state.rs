//! A run's state: one JSON object, whose values are passed through verbatim.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::model::{JobError, Json, RunId};

#[derive(Debug, Clone, Serialize)]
pub(super) struct State<'a>(pub(super) IndexMap<String, &'a RawValue>);

pub(super) fn describe_json_type(value: &RawValue) -> &'static str {
    match value.get().as_bytes().first() {
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b'"') => "a string",
        Some(b't' | b'f') => "a boolean",
        Some(b'n') => "null",
        _ => "a number",
    }
}

impl<'a> State<'a> {
    /// `label` names the JSON in the error message.
    pub(super) fn from_json(json: &'a Json, label: &str) -> Result<Self, String> {
        serde_json::from_str(json.as_str()).map(Self).map_err(|error| {
            match describe_json_type(json.as_raw()) {
                "an object" => format!("{label} has a key that cannot be read: {error}"),
                kind => format!("{label} must be a JSON object, and is {kind}"),
            }
        })
    }

    /// Returns `false` if `key` is missing, null, false, 0, "" or [].
    pub(super) fn is_true(&self, key: &str) -> bool {
        let text = self.0.get(key).map_or("null", |value| value.get());
        !["null", "false", "\"\"", "[]"].contains(&text) && text.parse() != Ok(0.0)
    }

    pub(super) fn get_list(&self, key: &str) -> Result<Vec<&'a RawValue>, JobError> {
        let value = self.0.get(key);
        value.and_then(|value| serde_json::from_str(value.get()).ok()).ok_or_else(|| {
            let kind = value.map_or("missing", |value| describe_json_type(value));
            let message = format!("the state's {key:?} must be a list, and is {kind}");
            JobError::new("not_a_list", message)
        })
    }

    /// Accepts one id or a list of ids.
    pub(super) fn get_run_ids(&self, key: &str) -> Result<Vec<RunId>, JobError> {
        let text = self.0.get(key).map_or("", |value| value.get());
        let parse_single_id = || serde_json::from_str(text).map(|id| vec![id]);
        serde_json::from_str(text).or_else(|_| parse_single_id()).map_err(|_| {
            let message = format!("the state's {key:?} must be a run's id, or a list of them");
            JobError::new("not_a_list", message)
        })
    }
}
