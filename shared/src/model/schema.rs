//! JSON serialization and schemas for the types that have a text form.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Error as _};

use super::{Backoff, Invalid, JobRef, Json, Name, RunRef, Span, TimeFilter, Timeout, Timestamp};

/// Deserializes a string or an integer, and applies `parse` to its text.
pub fn parse_text<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, Invalid>,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it must be a string or an integer")]
    enum Form {
        Number(i64),
        Text(String),
    }
    match Form::deserialize(deserializer)? {
        Form::Number(number) => parse(&number.to_string()),
        Form::Text(text) => parse(&text),
    }
    .map_err(D::Error::custom)
}

#[macro_export]
#[doc(hidden)]
macro_rules! impl_json_schema {
    ($type:ty, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Serializes a type with its `Display`, and deserializes it with its `FromStr`.
#[macro_export]
macro_rules! as_text {
    ($type:ty, $description:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::model::parse_text(deserializer, str::parse)
            }
        }

        $crate::impl_json_schema!($type, { "type": ["integer", "string"], "description": $description });
    };
}

as_text!(JobRef, "A job's id, or i123 for row 123 of the inbox");
as_text!(RunRef, "A run's id, or i123 for the one that row 123 of the inbox started");
as_text!(TimeFilter, "A time, or a duration such as 2h for that long ago");

impl_json_schema!(Name, { "type": "string", "minLength": 1, "maxLength": 200 });
impl_json_schema!(Timestamp, { "type": "string", "format": "date-time" });
impl_json_schema!(Span, { "type": ["number", "string"], "description": "Seconds, or text such as 1h30m" });
impl_json_schema!(Timeout, { "type": ["number", "string"], "description": "A duration, or none" });
impl_json_schema!(Json, { "description": "Any JSON, up to 8 MiB" });
impl_json_schema!(Backoff, {
    "type": ["number", "string", "array"],
    "items": { "type": ["number", "string"] },
    "description": "exponential, a duration, or a list of durations",
});

impl fmt::Display for TimeFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ago(Span(duration)) => write!(f, "{}ms", duration.as_millis()),
            Self::At(time) => time.fmt(f),
        }
    }
}

impl TimeFilter {
    /// Deserializes with [`TimeFilter::from_age`].
    pub fn deserialize_age<'de, D: Deserializer<'de>, T: From<Self>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        parse_text(deserializer, Self::from_age).map(T::from)
    }
}
