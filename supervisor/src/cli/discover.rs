//! The `discover` command.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use shiftboss_shared::model::{Name, Settings};

use super::context::Context;
use super::failure::{Failure, Result};
use super::output::{format_cells, format_count};
use crate::config::{Config, FILE_NAME, PoolFlags};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// List the executables in this directory [default: start each pool's worker, and list its handlers]
    #[arg(value_name = "DIR", conflicts_with = "program")]
    directory: Option<PathBuf>,
    /// Add a section to the config file for each handler that has none
    #[arg(long)]
    register: bool,
    /// Query this worker program instead of the configured one
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<std::ffi::OsString>,
}

#[derive(Debug, Serialize)]
struct HandlerInfo {
    handler: Name,
    pool: Option<Name>,
    command: Option<String>,
    settings: Settings,
    /// Whether the config file has a section for the handler.
    registered: bool,
}

pub(super) fn run_command(context: &Context, args: Args) -> Result<()> {
    let config = &context.config;
    let mut handlers = match &args.directory {
        Some(directory) => find_executables(config, directory)?,
        None => probe_workers(config, &PoolFlags::from_program(args.program))?,
    };
    if args.register {
        let path = config.path.clone().unwrap_or(FILE_NAME.into());
        let added_count = register_handlers(&path, &mut handlers).map_err(|error| {
            Failure::Failed(format!("cannot add to {}: {error}", path.display()))
        })?;
        let sections = format_count(added_count as u64, "handler");
        context.output.print_note(format_args!("Added {sections} to {}", path.display()));
    }
    let format_row = |entry: &HandlerInfo| {
        let source =
            entry.command.clone().or(entry.pool.as_ref().map(|pool| format!("pool {pool}")));
        let registered = if entry.registered { "yes" } else { "no" };
        let settings = serde_json::to_string(&entry.settings).ok().filter(|json| json != "{}");
        let [source, settings] = [source, settings].map(Option::unwrap_or_default);
        format_cells![entry.handler, source, registered, settings]
    };
    let headings = ["HANDLER", "FROM", "IN CONFIG", "ANNOUNCES"];
    context.output.print_table(&handlers, "No handlers were found", headings, format_row)
}

fn probe_workers(config: &Config, flags: &PoolFlags) -> Result<Vec<HandlerInfo>> {
    let mut handlers = Vec::new();
    for pool in config.build_plan(flags)?.pools {
        let name = &pool.launch.pool;
        let ready = pool.launch.probe_worker(pool.settings.boot_timeout);
        let ready = ready.map_err(|error| Failure::Failed(format!("pool {name}: {error}")))?;
        handlers.extend(ready.handlers.into_iter().flatten().map(|(handler, settings)| {
            let registered = config.has_handler(&handler);
            HandlerInfo { handler, pool: Some(name.clone()), command: None, settings, registered }
        }));
    }
    Ok(handlers)
}

/// Each handler's name is the file stem of its executable.
fn find_executables(config: &Config, directory: &Path) -> Result<Vec<HandlerInfo>> {
    let create_read_error =
        |error| Failure::Usage(format!("cannot read {}: {error}", directory.display()));
    let mut handlers = BTreeMap::<Name, HandlerInfo>::new();
    let absolute_path = std::path::absolute(directory).map_err(create_read_error)?;
    for entry in fs::read_dir(absolute_path).map_err(create_read_error)? {
        let path = entry.map_err(create_read_error)?.path();
        let is_executable =
            path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        if !is_executable || stem.starts_with('.') || path.to_string_lossy().ends_with('~') {
            continue;
        }
        let handler: Name = stem.parse()?;
        let suffix = path.strip_prefix(&config.directory);
        let relative_path = suffix.map_or(path.clone(), |suffix| Path::new(".").join(suffix));
        let command = relative_path.into_os_string().into_string();
        let command =
            command.map_err(|path| Failure::Usage(format!("the path {path:?} is not UTF-8")))?;
        let registered = config.has_handler(&handler);
        let (command, settings) = (Some(command), Settings::default());
        let entry = HandlerInfo { handler, pool: None, command, settings, registered };
        if let Some(HandlerInfo { handler, .. }) = handlers.insert(entry.handler.clone(), entry) {
            let message = format!("two executables would both be named {handler}; rename one");
            return Err(Failure::Usage(message));
        }
    }
    Ok(handlers.into_values().collect())
}

/// Appends to the file at `path`, which preserves its comments and the order of its sections.
fn register_handlers(path: &Path, handlers: &mut [HandlerInfo]) -> std::io::Result<usize> {
    let mut sections = toml::Table::new();
    for entry in handlers.iter_mut().filter(|entry| !entry.registered) {
        let argv =
            entry.command.iter().map(|path| vec![path.replace('{', "{{").replace('}', "}}")]);
        let section: toml::Table = argv.map(|argv| ("command".into(), argv.into())).collect();
        sections.insert(entry.handler.to_string(), section.into());
        entry.registered = true;
    }
    let added_count = sections.len();
    if added_count > 0 {
        let text = format!("\n{}", toml::Table::from_iter([("handlers".into(), sections.into())]));
        let existing_text =
            if path.try_exists()? { fs::read_to_string(path)? } else { String::new() };
        // Parsing fails if the file defines `handlers` as an inline table.
        format!("{existing_text}{text}")
            .parse::<toml::Table>()
            .map_err(|error| std::io::Error::other(error.message()))?;
        fs::File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())?;
    }
    Ok(added_count)
}
