//! The supervisor's log, as text or JSON.

mod console;
mod jobs;

use std::{borrow::Cow, fmt, os::unix::fs::MetadataExt};

pub(crate) use console::Console;
pub(crate) use jobs::JobLog;
use serde::Deserialize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

pub(crate) fn init_logging(console: &Console, format: LogFormat, is_quiet: bool, color: bool) {
    // Other crates' events are excluded, because the driver logs parts of the database URL.
    let targets =
        Targets::new().with_target("shiftboss", if is_quiet { Level::WARN } else { Level::INFO });
    let console = console.clone();
    let layer = tracing_subscriber::fmt::layer().with_writer(move || console.clone());
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).with_target(false).boxed(),
        LogFormat::Text => {
            layer.event_format(TextFormatter { color, journald: is_stderr_journal() }).boxed()
        }
    };
    tracing_subscriber::registry().with(layer).with(targets).init();
}

/// Checks the inode, because a child can inherit `JOURNAL_STREAM` without that stream.
fn is_stderr_journal() -> bool {
    let stream =
        std::fs::metadata("/proc/self/fd/2").map(|file| format!("{}:{}", file.dev(), file.ino()));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// Writes only an event's `message` field. The other fields repeat it, and appear only in JSON.
struct TextFormatter {
    color: bool,
    journald: bool,
}

impl<S, N> FormatEvent<S, N> for TextFormatter
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        let message = escape_controls(&message);
        let (label, priority, color_code) = match *event.metadata().level() {
            Level::ERROR => ("error", 3, 31),
            Level::WARN => ("warn ", 4, 33),
            _ => ("info ", 6, 2),
        };
        let time = shiftboss_shared::model::Timestamp::read_host_clock()
            .format_local("%Y-%m-%d %H:%M:%S%.3f");
        match (self.journald, self.color) {
            (true, _) => writeln!(writer, "<{priority}>{message}"),
            (false, true) => {
                writeln!(writer, "\x1b[2m{time}\x1b[0m \x1b[{color_code}m{label}\x1b[0m {message}")
            }
            (false, false) => writeln!(writer, "{time} {label} {message}"),
        }
    }
}

pub(crate) fn is_terminal_control(character: char) -> bool {
    (character.is_control() && character != '\t')
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters with which `text` could control a terminal or forge a log line.
pub(crate) fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(is_terminal_control) {
        return text.into();
    }
    let escape = |character: char| match is_terminal_control(character) {
        true => character.escape_default().to_string(),
        false => character.into(),
    };
    text.chars().map(escape).collect()
}
