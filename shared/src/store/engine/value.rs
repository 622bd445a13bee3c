//! Statement parameters.

use crate::model::{JobId, Name, Timestamp};

/// A NULL keeps its type, because PostgreSQL fixes parameter types when it prepares a statement.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Value<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
    Ints(&'a [i64]),
    Texts(&'a [&'a str]),
}

macro_rules! impl_value_conversions {
    ($($value:ident: $source:ty => $converted:expr,)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from($value: $source) -> Self {
                $converted
            }
        }
    )*};
}

impl_value_conversions! {
    number: i64 => Self::Int(Some(number)),
    number: Option<i64> => Self::Int(number),
    flag: bool => Self::Int(Some(flag.into())),
    id: JobId => Self::Int(Some(id.0)),
    time: Timestamp => Self::Int(Some(time.0)),
    time: Option<Timestamp> => Self::Int(time.map(|time| time.0)),
    text: &'a str => Self::Text(Some(text)),
    text: &'a String => Self::Text(Some(text)),
    name: &'a Name => Self::Text(Some(name)),
    text: Option<&'a str> => Self::Text(text),
    numbers: &'a [i64] => Self::Ints(numbers),
    numbers: &'a Vec<i64> => Self::Ints(numbers),
    texts: &'a Vec<&'a str> => Self::Texts(texts),
}

impl Value<'_> {
    pub(crate) fn is_list(&self) -> bool {
        matches!(self, Self::Ints(_) | Self::Texts(_))
    }

    pub(crate) fn get_text_length(&self) -> usize {
        if let Self::Text(Some(text)) = self { text.len() } else { 0 }
    }
}

/// Builds an array of [`Value`]s from expressions of mixed types.
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::store::engine::Value::from($value)),*] };
}
pub(crate) use values;

/// Serializes `value` for a JSON text column.
pub(crate) fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("stored types have only string keys")
}
