//! A `[schedules.NAME]` section.

use std::num::NonZeroU32;

use serde::Deserialize;
use shiftboss_shared::{model::*, with_schedule_keys};
use toml::Value;

#[derive(Debug, Deserialize)]
#[serde(try_from = "Section")]
pub(super) struct Declared(pub(super) Schedule);

/// Defines [`Section`] with the job options that a schedule accepts.
macro_rules! define_section {
    ($($option:ident: $type:ty,)*) => {
        #[derive(Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Section {
            handler: Name,
            payload: Option<Value>,
            $($option: Option<$type>,)*
            every: Option<Span>,
            cron: Option<String>,
            timezone: Option<String>,
            start: Option<Value>,
            end: Option<Value>,
            #[serde(default)]
            overlap: Overlap,
            #[serde(default)]
            missed: Missed,
            misfire_grace: Option<Span>,
            jitter: Option<Span>,
        }

        impl Section {
            fn build_job(&self, payload: Json) -> NewJob {
                let mut job = NewJob::new(self.handler.clone(), payload);
                $(if let Some(value) = &self.$option {
                    job.$option = value.to_owned().into();
                })*
                job
            }
        }
    };
}
with_schedule_keys!(define_section);

impl TryFrom<Section> for Declared {
    type Error = Invalid;

    fn try_from(mut section: Section) -> Result<Self, Invalid> {
        let payload = match section.payload.take() {
            None => Ok(Json::default()),
            Some(Value::String(json)) => json.parse(),
            Some(value) => stringify_dates(value).and_then(|value| Json::from_value(&value)),
        };
        let payload = payload.map_err(|error| Invalid(format!("`payload` is invalid: {error}")))?;
        let job = section.build_job(payload);
        let (start, end) = (parse_time(section.start)?, parse_time(section.end)?);
        let Section { every, cron, timezone, overlap, missed, misfire_grace, jitter, .. } = section;
        let timing = Timing { every, cron, timezone, start, end };
        let schedule = Schedule { job, timing, overlap, missed, misfire_grace, jitter };
        schedule.validate_schedule(Timestamp::read_host_clock())?;
        Ok(Self(schedule))
    }
}

/// Parses a TOML string or date-time.
fn parse_time(value: Option<Value>) -> Result<Option<Timestamp>, Invalid> {
    let to_text = |value| if let Value::String(text) = value { text } else { value.to_string() };
    value.map(|value| to_text(value).parse()).transpose()
}

/// Converts TOML dates to strings, because JSON has no date type.
fn stringify_dates(value: Value) -> Result<Value, Invalid> {
    Ok(match value {
        Value::Datetime(time) => time.to_string().into(),
        Value::Float(number) if !number.is_finite() => {
            return Err(Invalid(format!("JSON has no {number}")));
        }
        Value::Array(items) => {
            Value::Array(items.into_iter().map(stringify_dates).collect::<Result<_, _>>()?)
        }
        Value::Table(table) => {
            let entries = table.into_iter().map(|(key, value)| Ok((key, stringify_dates(value)?)));
            Value::Table(entries.collect::<Result<_, Invalid>>()?)
        }
        other => other,
    })
}
