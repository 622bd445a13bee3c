//! Renders a reply as JSON, YAML or CSV. YAML and CSV derive from the JSON, so all three agree.

use std::io;

use indexmap::{IndexMap, IndexSet};
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::log::{escape_controls, is_terminal_control};

type Fields<'a> = IndexMap<String, &'a RawValue>;

/// Also escapes the terminal control characters that serde_json leaves unescaped.
pub(super) fn to_json(reply: &impl Serialize) -> io::Result<String> {
    let text = serde_json::to_string(reply)?;
    if text.is_ascii() && !text.contains('\x7f') {
        return Ok(text);
    }
    let escape_character = |character: char| match is_terminal_control(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    Ok(text.chars().map(escape_character).collect())
}

pub(super) fn to_yaml(reply: &impl Serialize) -> io::Result<String> {
    let document = to_raw_value(reply)?;
    let text = serde_saphyr::to_string(&JsonTree(&document)).map_err(io::Error::other)?;
    if !text.contains(|character| character != '\n' && is_terminal_control(character)) {
        return Ok(text);
    }
    // serde_saphyr does not escape control characters, so emit JSON, which is valid YAML.
    match serde_json::from_str::<Vec<&RawValue>>(document.get()) {
        Ok(items) => items.iter().map(|item| Ok(format!("- {}\n", to_json(item)?))).collect(),
        Err(_) => to_json(&document),
    }
}

/// Adapts a [`RawValue`] to a serializer other than serde_json. A number that would lose precision,
/// such as a 50-digit integer, is serialized as a string.
struct JsonTree<'a>(&'a RawValue);

impl Serialize for JsonTree<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = self.0.get();
        let is_rounded = |value: &serde_json::Value| {
            let is_integer = !text.contains(['.', 'e', 'E']);
            let get_digits = || extract_significant_digits(&value.to_string());
            value.is_f64() && (is_integer || get_digits() != extract_significant_digits(text))
        };
        if let Ok(fields) = serde_json::from_str::<Fields>(text) {
            serializer.collect_map(fields.into_iter().map(|(name, value)| (name, JsonTree(value))))
        } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
            serializer.collect_seq(items.into_iter().map(JsonTree))
        } else if let Some(value) =
            serde_json::from_str(text).ok().filter(|value| !is_rounded(value))
        {
            value.serialize(serializer)
        } else {
            serializer.serialize_str(text)
        }
    }
}

fn extract_significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').into()
}

/// Writes one row per item if `reply` is a list or an object whose only field is a list; otherwise
/// one row. If `columns` is empty, fills it from the rows and `optional_columns`, and writes the
/// header.
pub(super) fn to_csv(
    reply: &impl Serialize,
    columns: &mut IndexSet<String>,
    optional_columns: &[String],
) -> io::Result<String> {
    let document = to_raw_value(reply)?;
    let fields = serde_json::from_str::<Fields>(document.get()).ok();
    let only_field = fields.filter(|fields| fields.len() == 1).map(|fields| fields[0]);
    let lists = [Some(&*document), only_field].into_iter().flatten();
    let rows: Vec<Fields> =
        match lists.filter_map(|list| serde_json::from_str(list.get()).ok()).next() {
            Some(rows) => rows,
            None => vec![serde_json::from_str(document.get())?],
        };
    let mut writer = csv::Writer::from_writer(Vec::new());
    if columns.is_empty() && !rows.is_empty() {
        columns.extend(rows.iter().flat_map(|row| row.keys()).chain(optional_columns).cloned());
        writer.write_record(columns.iter().map(|name| escape_formula(name)))?;
    }
    for row in &rows {
        let values = columns.iter().map(|column| row.get(column).copied());
        writer.write_record(values.map(|value| value.map_or_default(format_cell)))?;
    }
    Ok(String::from_utf8_lossy(&writer.into_inner().map_err(|error| error.into_error())?).into())
}

fn format_cell(value: &RawValue) -> String {
    match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(text) => escape_formula(&text.unwrap_or_default()),
        Err(_) => escape_controls(value.get()).into(),
    }
}

/// Prefixes an apostrophe if a spreadsheet would evaluate `text` as a formula.
fn escape_formula(text: &str) -> String {
    let text = text.split('\n').map(escape_controls).collect::<Vec<_>>().join("\n");
    let is_formula = text.starts_with('\t') || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text }
}
