//! Cron expressions. croner parses and evaluates them; this module selects the options that give
//! cronie's semantics, and validates steps.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::{ZonedDateTime, tz::TimeZone};

use crate::model::{Invalid, Timestamp};

/// A field's name, its minimum and maximum values, and its number of distinct values.
struct FieldRange(&'static str, u16, u16, u16);

const FIELD_RANGES: [FieldRange; 6] = [
    FieldRange("second", 0, 59, 60),
    FieldRange("minute", 0, 59, 60),
    FieldRange("hour", 0, 23, 24),
    FieldRange("day-of-month", 1, 31, 31),
    FieldRange("month", 1, 12, 12),
    FieldRange("day-of-week", 0, 6, 7),
];

pub(super) struct CronExpression {
    cron: Cron,
    time_zone: TimeZone,
}

impl CronExpression {
    pub(super) fn from_text(text: &str, time_zone: TimeZone) -> Result<Self, Invalid> {
        let cron = parse_cron(text).map_err(|cause| {
            Invalid(format!(
                "{text:?} is not a cron expression ({cause}); write it like \"30 3 * * mon-fri\" or @daily"
            ))
        })?;
        Ok(Self { cron, time_zone })
    }

    /// The first tick strictly after `time`.
    pub(super) fn find_next_tick(&self, time: Timestamp) -> Option<Timestamp> {
        let next = self.cron.find_next_occurrence(&self.truncate_to_second(time)?, false).ok()?;
        Some(Timestamp(next.timestamp().as_microsecond()))
    }

    /// Whether `tick` falls on a day that matches only one of two required day fields. A stored
    /// tick does if it was computed by a release that accepted either field.
    pub(super) fn excludes_day_of(&self, tick: Timestamp) -> bool {
        let pattern = &self.cron.pattern;
        pattern.matches_dom_and_dow()
            && !pattern.is_dom_wildcard()
            && !pattern.is_dow_wildcard()
            && self.find_next_tick(Timestamp(tick.0 - 1)) != Some(tick)
    }

    fn truncate_to_second(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let second = jiff::Timestamp::from_second(time.0.div_euclid(1_000_000)).ok()?;
        Some(second.to_zoned_datetime(self.time_zone.clone()))
    }
}

fn parse_cron(text: &str) -> Result<Cron, String> {
    let builder = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true);
    let cron = builder.build().parse(&normalize_sunday(text)).map_err(|error| error.to_string())?;
    // In this form, macros are expanded and names are replaced by numbers.
    let numeric_text = cron.pattern.as_str();
    let fields = Vec::from_iter(numeric_text.split_whitespace());
    let [.., minute, hour, day_of_month, _, day_of_week] = fields[..] else {
        return Err("it needs 5 or 6 fields".into());
    };
    for (field, range) in fields.iter().rev().zip(FIELD_RANGES.iter().rev()) {
        field.split(',').try_for_each(|entry| validate_step(entry, range))?;
    }
    // `0/15` is another notation for `*/15`.
    let is_interval =
        |field: &str| starts_with_wildcard(field) || field.contains('/') && !field.contains('-');
    // Decides whether a daylight saving transition skips and repeats ticks.
    let fixed_time_rule = match is_interval(minute) || is_interval(hour) {
        true => FixedTimeRule::SingleValue,
        false => FixedTimeRule::All,
    };
    builder
        .dom_and_dow(starts_with_wildcard(day_of_month) || starts_with_wildcard(day_of_week))
        .fixed_time_rule(fixed_time_rule)
        .build()
        .parse(numeric_text)
        .map_err(|error| error.to_string())
}

/// croner reads `?` as `*`, and `/2` as `*/2`.
fn starts_with_wildcard(field: &str) -> bool {
    field.starts_with(['*', '?', '/'])
}

/// Rewrites a day-of-week range that ends on Sunday as `0`, such as `5-0`, to end with `7`.
fn normalize_sunday(text: &str) -> String {
    let Some((other_fields, day_of_week)) = text.trim().rsplit_once(char::is_whitespace) else {
        return text.into();
    };
    let entries = day_of_week.split(',').map(|entry| match entry.strip_suffix("-0") {
        Some(start) if start != "0" && !start.eq_ignore_ascii_case("sun") => format!("{start}-7"),
        _ => entry.into(),
    });
    format!("{other_fields} {}", Vec::from_iter(entries).join(","))
}

/// Rejects a step that selects only the start of its range: `*/90` would tick every 60 minutes.
/// A step of one full cycle, such as `*/60`, ticks at the interval that it states, and is valid.
fn validate_step(entry: &str, field: &FieldRange) -> Result<(), String> {
    let FieldRange(name, min, max, value_count) = *field;
    let Some((range, step)) = entry.split_once('/') else { return Ok(()) };
    let step: u16 =
        step.split(['#', 'L']).next().and_then(|digits| digits.parse().ok()).unwrap_or(1);
    let (start, end) = range.split_once('-').unwrap_or((range, ""));
    let is_open_ended = end.is_empty();
    let (start, end) = (start.parse().unwrap_or(min), end.parse().unwrap_or(max));
    let is_full_cycle = step == value_count && (is_open_ended || end - start >= max - min);
    if step <= end.saturating_sub(start) || is_full_cycle {
        return Ok(());
    }
    Err(format!(
        "the step {step} exceeds the {name} range {start}-{end}; use `every` for such an interval"
    ))
}
