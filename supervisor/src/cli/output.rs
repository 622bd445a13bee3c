//! Writes replies to standard output, as text or in a data format, and notes to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use comfy_table::{Attribute, Cell, CellAlignment, ContentArrangement, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use shiftboss_shared::model::Span;

use super::{failure::Result, render};
use crate::log::escape_controls;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Table,
    Json,
    Csv,
    Yaml,
}

#[derive(Debug, Clone, Copy, clap::Args)]
#[command(next_help_heading = "Output")]
pub(super) struct Output {
    /// The output format
    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,
    /// Short for --format json
    #[arg(long, global = true)]
    json: bool,
    /// Print only data, warnings and errors
    #[arg(long, short, global = true)]
    pub(super) quiet: bool,
    /// Disable colour, as NO_COLOR does
    #[arg(long, global = true)]
    no_color: bool,
}

impl Output {
    pub(super) fn get_format(self) -> Format {
        if self.json { Format::Json } else { self.format }
    }

    pub(super) fn is_human_readable(self) -> bool {
        self.get_format() == Format::Table
    }

    pub(super) fn uses_color(self, stream: &impl IsTerminal) -> bool {
        !self.no_color
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && stream.is_terminal()
    }

    /// Prints `reply` in the selected format. `format_text` is used for the `table` format.
    pub(super) fn print_reply<T: Serialize>(
        self,
        reply: &T,
        format_text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        print_text(&match self.get_format() {
            Format::Table => format_text(reply),
            Format::Json => render::to_json(reply)?,
            Format::Csv => render::to_csv(reply, &mut Default::default(), &[])?,
            Format::Yaml => render::to_yaml(reply)?,
        })
    }

    /// Prints `items` in the selected format. `empty_message` replaces an empty table.
    pub(super) fn print_table<T: Serialize, const N: usize>(
        self,
        items: &[T],
        empty_message: &str,
        headings: [&str; N],
        format_row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.print_reply(&items, |items| match items.is_empty() {
            true => empty_message.into(),
            false => self.format_table(headings, items.iter().map(format_row)),
        })
    }

    /// Shows a count of processed jobs on standard error, if that is a terminal.
    pub(super) fn create_progress_bar(self) -> ProgressBar {
        let style = ProgressStyle::with_template("{spinner} {human_pos} jobs in {elapsed}")
            .expect("the template is valid");
        let bar = if self.quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        bar.with_style(style).with_finish(ProgressFinish::AndClear)
    }

    pub(super) fn print_note(self, text: impl Display) {
        if !self.quiet {
            let _ = writeln!(io::stderr(), "{}", escape_controls(&text.to_string()));
        }
    }

    /// A `>` prefix on a heading right-aligns its column.
    pub(super) fn format_table<const N: usize>(
        self,
        headings: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> String {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic);
        table.set_header(headings.map(|heading| {
            match Cell::new(heading.trim_start_matches('>')) {
                cell if self.uses_color(&io::stdout()) => cell.add_attribute(Attribute::Bold),
                cell => cell,
            }
        }));
        let escape_cell = |cell: String| escape_controls(&cell).replace('\t', " ");
        table.add_rows(rows.into_iter().map(|row| row.map(escape_cell)));
        for (column, heading) in table.column_iter_mut().zip(headings) {
            column.set_padding((0, 2));
            if heading.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt()
    }
}

/// Builds a table row from values that implement [`Display`].
macro_rules! format_cells {
    ($($value:expr),+ $(,)?) => { [$($value.to_string()),+] };
}
pub(super) use format_cells;

/// Writes `text` to standard output, adding a final newline if it has none.
pub(super) fn print_text(text: &str) -> Result<()> {
    let terminator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}{terminator}")?;
    Ok(stdout.flush()?)
}

/// Labelled values, one per line. Continuation lines of a value are indented to align with it.
#[derive(Default)]
pub(super) struct DetailView(pub(super) String);

impl DetailView {
    pub(super) fn add_heading(&mut self, text: impl Display) {
        let separator = if self.0.is_empty() { "" } else { "\n" };
        self.0 += &format!("{separator}{}\n", escape_controls(&text.to_string()));
    }

    pub(super) fn add_field(&mut self, label: &str, value: impl Display) {
        for (index, line) in value.to_string().lines().enumerate() {
            let label = if index == 0 { label } else { "" };
            self.0 += &format!("  {label:<10} {}\n", escape_controls(line));
        }
    }

    pub(super) fn add_optional_field(&mut self, label: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.add_field(label, value));
    }
}

/// Formats `number` with `noun` in the singular or plural: `1 job`, `1,200 jobs`.
pub(super) fn format_count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

pub(super) fn format_seconds(seconds: f64) -> String {
    Span(std::time::Duration::from_secs_f64(seconds)).to_string()
}
