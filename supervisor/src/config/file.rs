//! The schema of `shiftboss.toml`. Sections are validated during deserialization, so that every
//! error has a line number.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error as _};
use shiftboss_shared::model::{
    Backoff, Invalid, Limit, Name, NewJob, OnDisconnect, Retention, Settings, Span, Timeout,
};
use shiftboss_worker::runner::{CommandHandler, Template};

use super::{bytes::Bytes, payload_budget::PayloadBudget, schedule::Declared};
use crate::log::LogFormat;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ConfigFile {
    #[serde(deserialize_with = "deserialize_env_file")]
    pub(super) env_file: Option<PathBuf>,
    pub(super) database: Option<String>,
    pub(super) schema: Option<String>,
    pub(super) table_prefix: Option<String>,
    pub(super) migrate: Migrate,
    pub(super) log_format: LogFormat,
    pub(super) grace: Option<Span>,
    pub(super) lease: Option<MinOneSecond>,
    pub(super) retention: Option<Retention>,
    pub(super) buried_retention: Option<Retention>,
    pub(super) wakeups: Option<bool>,
    pub(super) allow_link_local_webhooks: bool,
    pub(super) reserve_cpu: Cores,
    pub(super) reserve_memory: Option<Bytes>,
    pub(super) payload_budget: PayloadBudget,
    pub(super) defaults: Defaults,
    pub(super) pools: BTreeMap<Name, PoolSection>,
    pub(super) handlers: BTreeMap<Name, Handler>,
    pub(super) queues: BTreeMap<Name, QueueSection>,
    pub(super) limits: BTreeMap<Name, LimitSection>,
    pub(super) schedules: BTreeMap<Name, Declared>,
}

impl ConfigFile {
    /// The error follows the file name. It never quotes the line, which may hold a password.
    pub(super) fn from_toml(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| {
            let (line_number, message) = describe_toml_error(text, &error);
            format!(", line {line_number}: {message}")
        })
    }
}

/// Returns the line number and message of `error`. For a syntax error, the message also identifies
/// Unicode homoglyphs of TOML syntax on that line, as in text copied from a web page.
pub(super) fn describe_toml_error(text: &str, error: &toml::de::Error) -> (usize, String) {
    let line_number = get_line_number(text, error.span().map_or(0, |span| span.start));
    let line = text.lines().nth(line_number - 1).unwrap_or_default();
    let hint = match text.parse::<toml::Table>() {
        Err(_) if line.contains('\u{a0}') => "; the line contains a no-break space (U+00A0)",
        Err(_) if line.contains(['“', '”', '‘', '’']) => {
            "; the line contains typographic quotes"
        }
        _ => "",
    };
    (line_number, format!("{}{hint}", error.message()))
}

fn deserialize_env_file<'de, D: Deserializer<'de>>(source: D) -> Result<Option<PathBuf>, D::Error> {
    deserialize_literal_path("env_file", source)
}

fn deserialize_directory<'de, D: Deserializer<'de>>(
    source: D,
) -> Result<Option<PathBuf>, D::Error> {
    deserialize_literal_path("directory", source)
}

/// Rejects `{field}` and `${NAME}`, neither of which is substituted in a path.
fn deserialize_literal_path<'de, D: Deserializer<'de>>(
    option: &str,
    source: D,
) -> Result<Option<PathBuf>, D::Error> {
    let path = String::deserialize(source)?;
    NewJob::reject_placeholder(option, &path).map_err(D::Error::custom)?;
    Ok(Some(path.into()))
}

pub(super) fn get_line_number(text: &str, offset: usize) -> usize {
    text.get(..offset).unwrap_or_default().matches('\n').count() + 1
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Migrate {
    /// Create or upgrade the store
    #[default]
    Auto,
    /// Change nothing, and fail unless the store is up to date
    ValidateOnly,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PoolSection {
    pub(super) queues: Option<Vec<Name>>,
    pub(super) worker: Option<CommandLine>,
    pub(super) workers: Option<usize>,
    pub(super) min_workers: Option<usize>,
    pub(super) max_workers: Option<usize>,
    pub(super) concurrency: Option<NonZeroUsize>,
    pub(super) idle_grace: Option<Span>,
    pub(super) boot_timeout: Option<Span>,
    #[serde(deserialize_with = "deserialize_directory")]
    pub(super) directory: Option<PathBuf>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) recycle: RecycleSection,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RecycleSection {
    pub(super) jobs: Option<NonZeroU64>,
    pub(super) memory: Option<Bytes>,
    pub(super) age: Option<MinOneSecond>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueueSection {
    pub(super) limit: Name,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "Limit")]
pub(super) struct LimitSection(pub(super) Limit);

impl TryFrom<Limit> for LimitSection {
    type Error = &'static str;

    fn try_from(limit: Limit) -> Result<Self, Self::Error> {
        let has_constraint = limit.concurrency.is_some() || limit.rate.is_some();
        has_constraint
            .then_some(Self(limit))
            .ok_or("a limit needs a `concurrency`, a `rate` or both")
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "HandlerSection")]
pub(super) struct Handler {
    pub(super) settings: Settings,
    pub(super) command: Option<CommandHandler>,
}

/// The `[defaults]` section: all handler settings except `command`.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "HandlerSection")]
pub(super) struct Defaults {
    pub(super) settings: Settings,
    pub(super) stdin: Option<bool>,
    pub(super) output_dir: Option<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HandlerSection {
    command: Option<Command>,
    stdin: Option<bool>,
    output_dir: Option<PathBuf>,
    queue: Option<Name>,
    max_attempts: Option<NonZeroU32>,
    backoff: Option<Backoff>,
    timeout: Option<Timeout>,
    at_most_once: Option<bool>,
    limit: Option<Name>,
    cost: Option<NonZeroU32>,
    on_disconnect: Option<OnDisconnect>,
    on_buried: Option<Name>,
    permanent_errors: Option<Vec<String>>,
}

impl HandlerSection {
    fn build_settings(&self) -> Result<Settings, Invalid> {
        for (option, value) in [
            ("queue", self.queue.as_deref()),
            ("limit", self.limit.as_deref()),
            ("on_buried", self.on_buried.as_deref()),
            ("output_dir", self.output_dir.as_ref().and_then(|path| path.to_str())),
        ] {
            NewJob::reject_placeholder(option, value.unwrap_or_default())?;
        }
        Ok(Settings {
            queue: self.queue.clone(),
            max_attempts: self.max_attempts,
            backoff: self.backoff.clone(),
            timeout: self.timeout,
            at_most_once: self.at_most_once,
            limit: self.limit.clone(),
            cost: self.cost,
            on_disconnect: self.on_disconnect,
            on_buried: self.on_buried.clone(),
            permanent_errors: self.permanent_errors.clone(),
        })
    }
}

impl TryFrom<HandlerSection> for Handler {
    type Error = Invalid;

    fn try_from(section: HandlerSection) -> Result<Self, Self::Error> {
        let settings = section.build_settings()?;
        let HandlerSection { command, stdin, output_dir, .. } = section;
        if command.is_none() && (stdin.is_some() || output_dir.is_some()) {
            let message = "`stdin` and `output_dir` apply only to a handler with a `command`";
            return Err(Invalid(message.into()));
        }
        let command = command.map(|Command(command)| CommandHandler { command, stdin, output_dir });
        Ok(Self { settings, command })
    }
}

impl TryFrom<HandlerSection> for Defaults {
    type Error = Invalid;

    fn try_from(section: HandlerSection) -> Result<Self, Self::Error> {
        if section.command.is_some() {
            let message = "a `command` belongs in a [handlers.NAME] section, not in [defaults]";
            return Err(Invalid(message.into()));
        }
        let settings = section.build_settings()?;
        Ok(Self { settings, stdin: section.stdin, output_dir: section.output_dir })
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "an array of strings, or one string for sh -c")]
pub(super) enum CommandLine {
    Line(String),
    Array(Vec<String>),
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "CommandLine")]
struct Command(Template);

impl TryFrom<CommandLine> for Command {
    type Error = Invalid;

    fn try_from(command_line: CommandLine) -> Result<Self, Invalid> {
        match command_line {
            CommandLine::Line(line) => Template::from_shell_line(&line),
            CommandLine::Array(elements) => Template::new(&elements),
        }
        .map(Self)
    }
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Cores(pub(super) f64);

impl TryFrom<f64> for Cores {
    type Error = &'static str;

    fn try_from(cores: f64) -> Result<Self, Self::Error> {
        (cores >= 0.0).then_some(Self(cores)).ok_or("a number of cores cannot be negative")
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Span")]
pub(super) struct MinOneSecond(pub(super) Duration);

impl TryFrom<Span> for MinOneSecond {
    type Error = &'static str;

    fn try_from(Span(duration): Span) -> Result<Self, Self::Error> {
        (duration.as_secs() >= 1)
            .then_some(Self(duration))
            .ok_or("this duration must be at least 1s")
    }
}
