//! Assertions on text, JSON accessors and repository paths.

use std::path::Path;

use serde_json::Value;

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

/// Parses a JSON timestamp into seconds since the Unix epoch.
#[track_caller]
pub fn parse_epoch_seconds(value: &Value) -> f64 {
    value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_microsecond() as f64 / 1e6
}

/// Returns an array with `field` of each object in `list`.
#[track_caller]
pub fn get_column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns a shell command that runs Python with the library on its path.
pub fn get_python_command() -> String {
    let root = get_repository_root().display();
    format!(
        "env PATH='{root}/target/python/bin':\"$PATH\" PYTHONPATH='{root}/worker/python/src' python3"
    )
}
