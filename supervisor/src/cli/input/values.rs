//! Reads single values: enum variants, payloads and file contents.

use std::{collections::HashMap, fs::File, io, os::fd::AsFd, path::Path};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use shiftboss_shared::model::{Invalid, Json};

use crate::config::text::{decode_utf8, read_bounded_file};

/// Whitespace does not count toward the payload limit, so the input text may exceed that limit.
pub(super) const MAX_TEXT_BYTES: u64 = 4 * Json::MAX_BYTES as u64;

/// Parses an enum whose serialized variant names are `variants`.
pub(crate) fn create_enum_parser<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    variants: impl Into<PossibleValuesParser>,
) -> impl TypedValueParser<Value = T> {
    variants.into().try_map(|variant| serde_json::from_value(variant.into()))
}

pub(super) fn describe_path(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

/// Opens standard input if `path` is `-`.
pub(super) fn open_input(path: &Path) -> io::Result<File> {
    match path == "-" {
        true => Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
        false => File::open(path),
    }
}

pub(crate) fn read_file(path: &Path, max_bytes: usize) -> Result<Vec<u8>, Invalid> {
    let name = describe_path(path);
    let bytes = open_input(path).and_then(|file| read_bounded_file(file, max_bytes));
    bytes.map_err(|error| Invalid(format!("cannot read {name}: {error}")))?.ok_or_else(|| {
        let limit = if max_bytes as u64 == MAX_TEXT_BYTES { Json::MAX_BYTES } else { max_bytes };
        Invalid(format!("{name} is over the limit of {} MiB", limit >> 20))
    })
}

/// `argument` is JSON, `@FILE`, or `-` for standard input. The default is `{}`.
pub(crate) fn read_payload(argument: Option<String>) -> Result<Json, Invalid> {
    let Some(argument) = argument else { return Ok(Json::default()) };
    let Some(path) = argument.strip_prefix('@').or((argument == "-").then_some("-")).map(Path::new)
    else {
        let hint = r#"quote it for the shell, as in '{"a":1}'"#;
        let add_hint = |error| Invalid(format!("the payload is invalid: {error}; {hint}"));
        return argument.parse().map_err(add_hint);
    };
    let name = describe_path(path);
    decode_utf8(&read_file(path, MAX_TEXT_BYTES as usize)?)
        .and_then(str::parse)
        .map_err(|error| Invalid(format!("the payload in {name} is invalid: {error}")))
}

/// Returns an empty map unless `payload` is an object.
pub(crate) fn parse_fields(payload: &Json) -> HashMap<String, &RawValue> {
    serde_json::from_str(payload.as_str()).unwrap_or_default()
}
