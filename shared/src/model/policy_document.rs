//! Reads and writes the policy as stored JSON, which a newer release may have written.
//!
//! A write preserves unknown keys. A read isolates unsupported entries, so that the others still
//! apply.

use std::fmt;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{Limit, Name, PauseMode, Policy, Retention, Token, UnsupportedSetting, Webhook};

/// Returns the reason that `entry` is not a valid `T`. With `is_strict`, an unknown key is an
/// error, because it may be a restriction.
fn find_error<T: DeserializeOwned + Serialize>(entry: &Value, is_strict: bool) -> Option<String> {
    match T::deserialize(entry) {
        Ok(_) if !is_strict => None,
        Ok(known) => {
            find_unknown_key(entry, &json!(known)).map(|key| format!("unknown key `{key}`"))
        }
        Err(error) => Some(error.to_string()),
    }
}

fn find_unknown_key<'a>(stored: &'a Value, known: &Value) -> Option<&'a str> {
    let mut entries = stored.as_object()?.iter().filter(|(_, value)| !value.is_null());
    entries.find_map(|(key, value)| {
        known.get(key).map_or(Some(&**key), |known| find_unknown_key(value, known))
    })
}

impl Policy {
    pub fn from_document(stored: &Value) -> serde_json::Result<Self> {
        let (mut document, mut unsupported) = (stored.clone(), Vec::new());
        let mut is_supported = |section, name: &dyn fmt::Display, error: Option<String>| {
            let Some(cause) = error else { return true };
            unsupported.push(UnsupportedSetting { section, name: name.to_string(), cause });
            false
        };
        for (name, limit) in list_entries(&mut document, "limits") {
            let known_keys = json!(Limit::default());
            let is_known = |key: &String| known_keys.get(key).is_some();
            if let Value::Object(keys) = limit {
                keys.retain(|key, value| is_known(key) || !value.is_null());
            }
            if !is_supported("limits", name, find_error::<Limit>(limit, true)) {
                // The known keys still determine the partition of the limit's jobs.
                if let Value::Object(keys) = limit {
                    keys.retain(|key, _| is_known(key));
                }
                *limit = json!(serde_json::from_value::<Limit>(limit.take()).unwrap_or_default());
            }
        }
        for (name, mode) in list_entries(&mut document, "paused") {
            if !is_supported("paused", name, find_error::<PauseMode>(mode, false)) {
                *mode = json!(PauseMode::Processing);
            }
        }
        for section in ["retention", "buried_retention"] {
            let Some(retention) = document.get_mut(section) else { continue };
            let error = find_error::<Option<Retention>>(retention, false);
            if !is_supported(section, retention, error) {
                *retention = json!(Retention(None));
            }
        }
        if let Some(Value::Object(tokens)) = document.get_mut("tokens") {
            tokens.retain(|_, token| {
                is_supported("tokens", &token["grant"]["name"], find_error::<Token>(token, true))
            });
        }
        if let Some(Value::Array(webhooks)) = document.get_mut("webhooks") {
            webhooks.retain(|webhook| {
                is_supported("webhooks", &webhook["id"], find_error::<Webhook>(webhook, false))
            });
        }
        let mut policy: Self = serde_json::from_value(document)?;
        policy.unsupported = unsupported;
        Ok(policy)
    }

    /// Applies the changes from `before` to `self` to the document `stored`, which was read as
    /// `before`.
    pub fn update_document(&self, stored: &Value, before: &Self) -> Value {
        merge_changes(stored, &json!(before), &json!(self))
    }

    pub fn find_unsupported_limit(&self, limit: Option<&Name>) -> Option<&UnsupportedSetting> {
        self.unsupported.iter().find(|setting| {
            setting.section == "limits" && limit.is_none_or(|name| setting.name == **name)
        })
    }

    pub fn can_enforce_limit(&self, limit: &Name) -> bool {
        self.find_unsupported_limit(Some(limit)).is_none()
    }
}

fn list_entries<'a>(
    document: &'a mut Value,
    section: &str,
) -> impl Iterator<Item = (&'a String, &'a mut Value)> {
    document.get_mut(section).and_then(Value::as_object_mut).into_iter().flatten()
}

/// A three-way merge. The elements of an array are matched by their `id`, or else by equality.
fn merge_changes(stored: &Value, before: &Value, after: &Value) -> Value {
    let merge_entry =
        |stored: Option<&Value>, before: Option<&Value>, after: &Value| match stored.zip(before) {
            Some((stored, before)) => merge_changes(stored, before, after),
            None => after.clone(),
        };
    match (stored, before, after) {
        _ if before == after => stored.clone(),
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            let mut merged: Map<_, _> = stored.clone();
            merged.retain(|key, _| after.contains_key(key) || !before.contains_key(key));
            for (key, value) in after.iter().filter(|(key, value)| before.get(*key) != Some(value))
            {
                merged.insert(key.clone(), merge_entry(stored.get(key), before.get(key), value));
            }
            merged.into()
        }
        (Value::Array(stored), Value::Array(before), Value::Array(after)) => {
            fn find_match<'a>(elements: &'a [Value], element: &Value) -> Option<&'a Value> {
                elements.iter().find(|other| {
                    other.get("id").unwrap_or(other) == element.get("id").unwrap_or(element)
                })
            }
            let unknown =
                stored.iter().filter(|element| find_match(before, element).is_none()).cloned();
            let known = after.iter().map(|element| {
                merge_entry(find_match(stored, element), find_match(before, element), element)
            });
            unknown.chain(known).collect()
        }
        _ => after.clone(),
    }
}
