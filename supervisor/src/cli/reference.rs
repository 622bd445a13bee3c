//! Generates reference material from the command definitions: the examples in `--help`, `commands`,
//! `completions`, `man` and `docs/cli.md`.

use std::path::Path;

use clap::{Arg, Command, CommandFactory};
use serde::Serialize;

use super::arguments::Cli;
use super::failure::{Failure, Result};
use super::output::{Output, print_text};

/// At least one example per command. Each belongs to the most specific subcommand that it invokes.
const EXAMPLES: &str = include_str!("examples.txt");

#[derive(Debug, Serialize)]
struct CommandInfo {
    name: String,
    about: String,
    usage: String,
    arguments: Vec<ArgumentInfo>,
    examples: Vec<&'static str>,
}

#[derive(Debug, Serialize)]
struct ArgumentInfo {
    name: String,
    value: Option<String>,
    help: String,
    required: bool,
    global: bool,
    default: Option<String>,
    choices: Vec<String>,
}

fn find_examples(path: &str, command: &Command) -> Vec<&'static str> {
    let invokes_command = |line: &&str| {
        let Some((_, suffix)) = line.split_once(&format!("shiftboss {path}")) else { return false };
        let next = suffix.split_whitespace().next().unwrap_or_default();
        (suffix.is_empty() || suffix.starts_with(' ')) && command.find_subcommand(next).is_none()
    };
    EXAMPLES.lines().filter(invokes_command).collect()
}

/// Returns the root command, with examples appended to each subcommand's help.
pub(super) fn build_command_tree() -> Command {
    fn add_examples(command: Command, parent: &str) -> Command {
        let path = format!("{parent}{}", command.get_name());
        let note = command.get_after_help().map_or(String::new(), |note| format!("{note}\n\n"));
        let mut lines = find_examples(&path, &command);
        if lines.is_empty() {
            let prefix = format!("shiftboss {path} ");
            lines.extend(EXAMPLES.lines().filter(|line| line.starts_with(&prefix)));
        }
        let help = format!("{note}Examples:\n  {}", lines.join("\n  "));
        command
            .after_help(help)
            .mut_subcommands(|subcommand| add_examples(subcommand, &format!("{path} ")))
    }
    Cli::command().mut_subcommands(|command| add_examples(command, ""))
}

fn describe_argument(arg: &Arg) -> ArgumentInfo {
    let takes_value = arg.get_action().takes_values();
    let value_name = arg.get_value_names().and_then(<[_]>::first).filter(|_| takes_value);
    let value = value_name.map(ToString::to_string);
    let default = arg.get_default_values().first().filter(|_| takes_value);
    let choices = arg.get_possible_values().into_iter().filter(|_| takes_value);
    ArgumentInfo {
        name: arg.get_long().map_or(value.clone().unwrap_or_default(), |long| format!("--{long}")),
        value: value.filter(|_| !arg.is_positional()),
        help: arg.get_help().map(ToString::to_string).unwrap_or_default(),
        required: arg.is_required_set(),
        global: arg.is_global_set(),
        default: default.map(|default| default.to_string_lossy().into()),
        choices: choices.map(|choice| choice.get_name().into()).collect(),
    }
}

/// Returns the runnable commands, in the order of `--help`.
fn list_commands() -> Vec<CommandInfo> {
    fn collect_commands(parent: &mut Command, prefix: &str, entries: &mut Vec<CommandInfo>) {
        for command in parent.get_subcommands_mut().filter(|command| command.get_name() != "help") {
            let name = format!("{prefix}{}", command.get_name());
            if !command.is_subcommand_required_set() {
                let usage = command.render_usage().to_string();
                let usage = usage.trim_start_matches("Usage: ").lines().next().unwrap_or_default();
                let arguments = command.get_arguments().filter(|arg| arg.get_id() != "help");
                entries.push(CommandInfo {
                    about: command.get_about().map(ToString::to_string).unwrap_or_default(),
                    usage: usage.into(),
                    arguments: arguments.map(describe_argument).collect(),
                    examples: find_examples(&name, command),
                    name: name.clone(),
                });
            }
            collect_commands(command, &format!("{name} "), entries);
        }
    }
    let (mut root, mut entries) = (Cli::command(), Vec::new());
    root.build();
    collect_commands(&mut root, "", &mut entries);
    entries
}

pub(super) fn print_commands(output: Output) -> Result<()> {
    let format_row = |entry: &CommandInfo| [entry.name.clone(), entry.about.clone()];
    output.print_table(&list_commands(), "", ["COMMAND", "ABOUT"], format_row)
}

pub(super) fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "shiftboss", &mut script);
    print_text(&String::from_utf8_lossy(&script))
}

pub(super) fn write_man_pages(directory: &Path) -> Result<()> {
    let result = std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(build_command_tree(), directory));
    let path = directory.display();
    result.map_err(|error| Failure::Failed(format!("cannot write to {path}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_example_for_every_command() {
        build_command_tree().debug_assert();
        for CommandInfo { name, examples, arguments, .. } in list_commands() {
            assert!(!examples.is_empty(), "{name}");
            assert!(arguments.iter().all(|argument| !argument.help.is_empty()), "{name}");
        }
        EXAMPLES.lines().for_each(assert_command_parses);
    }

    fn assert_command_parses(line: &str) {
        let tokens = shlex::split(&line[line.find("shiftboss ").unwrap()..]).unwrap();
        let tokens =
            tokens.into_iter().take_while(|token| !["|", ">", "<", "&", "&&"].contains(&&**token));
        build_command_tree()
            .try_get_matches_from(tokens)
            .unwrap_or_else(|error| panic!("{line}\n{error}"));
    }

    #[test]
    fn parses_commands_in_docs() {
        let pages = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap();
        let pages = pages.map(|page| page.unwrap().path());
        let pages =
            pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
        let text = String::from_iter(pages.map(|path| std::fs::read_to_string(path).unwrap()));
        let text = text.replace("\\\n", "");
        let blocks = text.split("```sh\n").skip(1).filter_map(|suffix| suffix.split("```").next());
        let is_shiftboss_command =
            |line: &&str| line.starts_with("shiftboss ") || line.contains("| shiftboss ");
        let lines = Vec::from_iter(blocks.flat_map(str::lines).filter(is_shiftboss_command));
        assert!(lines.len() > EXAMPLES.lines().count());
        lines.into_iter().for_each(assert_command_parses);
    }

    fn format_argument_table<'a>(arguments: impl Iterator<Item = &'a ArgumentInfo>) -> String {
        let rows = String::from_iter(arguments.map(|argument| {
            let ArgumentInfo { name, value, help, default, choices, .. } = argument;
            let value = if choices.is_empty() { value.clone() } else { Some(choices.join("|")) };
            let name = value.map_or(name.clone(), |value| format!("{name} {value}"));
            let default = default.as_ref().map_or_default(|value| format!(" [default: {value}]"));
            let [name, help] = [&name, help].map(|text| text.replace('|', "\\|"));
            format!("| `{name}` | {help}{default} |\n")
        }));
        if rows.is_empty() { rows } else { format!("\n| | |\n|---|---|\n{rows}") }
    }

    /// `UPDATE_DOCS=1 cargo test` regenerates `docs/cli.md`.
    #[test]
    fn keeps_reference_page_up_to_date() {
        let entries = list_commands();
        let mut page = "# Command reference\n\nThis page is generated from the commands themselves. Every one takes these:\n".to_owned();
        page +=
            &format_argument_table(entries[0].arguments.iter().filter(|argument| argument.global));
        for CommandInfo { name, about, arguments, examples, .. } in &entries {
            page += &format!("\n## {name}\n\n{about}.\n\n```sh\n{}\n```\n", examples.join("\n"));
            page += &format_argument_table(arguments.iter().filter(|argument| !argument.global));
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        let is_current = std::fs::read_to_string(path).unwrap() == page;
        assert!(is_current, "docs/cli.md is stale; set UPDATE_DOCS=1");
    }
}
