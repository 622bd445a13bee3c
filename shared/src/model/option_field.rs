//! Conversions between the field types of job options and the text of flags and inbox columns.

use std::{fmt::Display, num::NonZeroU32, str::FromStr};

use super::{Backoff, Invalid, Name, Span, Timeout, Timestamp};

/// A value to bind to an inbox column. NULL is typed, as PostgreSQL requires.
#[derive(Debug)]
pub enum ColumnValue {
    Text(Option<String>),
    Integer(Option<i64>),
}

pub(super) trait OptionField {
    fn parse_text(&mut self, text: &str) -> Result<(), Invalid>;
    fn to_column_value(&self) -> ColumnValue;
}

pub(super) fn parse_value<T: FromStr<Err: Display>>(text: &str) -> Result<T, Invalid> {
    text.parse().map_err(|error: T::Err| Invalid(error.to_string()))
}

fn format_seconds(duration: &Span) -> String {
    duration.0.as_secs_f64().to_string()
}

macro_rules! impl_option_field {
    ($($type:ty => $variant:ident($convert:expr),)*) => {$(
        impl OptionField for Option<$type> {
            fn parse_text(&mut self, text: &str) -> Result<(), Invalid> {
                parse_value(text).map(|value| *self = Some(value))
            }

            fn to_column_value(&self) -> ColumnValue {
                ColumnValue::$variant(self.as_ref().map($convert))
            }
        }
    )*};
}

impl_option_field! {
    String => Text(String::clone),
    Name => Text(Name::to_string),
    Timestamp => Text(Timestamp::to_string),
    Span => Text(format_seconds),
    NonZeroU32 => Integer(|number| number.get().into()),
    Timeout => Text(|timeout| timeout.0.map_or("none".into(), |limit| format_seconds(&Span(limit)))),
    Backoff => Text(|backoff| match backoff {
        Backoff::Exponential => "exponential".into(),
        Backoff::Steps(steps) => Vec::from_iter(steps.iter().map(format_seconds)).join(","),
    }),
}

impl OptionField for i16 {
    fn parse_text(&mut self, text: &str) -> Result<(), Invalid> {
        parse_value(text).map(|value| *self = value)
    }

    fn to_column_value(&self) -> ColumnValue {
        ColumnValue::Integer(Some((*self).into()))
    }
}
