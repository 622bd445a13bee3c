//! Reads CSV, including spreadsheet exports. Each row becomes a JSON object of strings.

use std::io::BufRead;

use csv::ByteRecord;
use indexmap::IndexMap;
use shiftboss_shared::model::{Invalid, Json};

use super::dialect::{Dialect, is_blank_row};
use super::quote_validator::QuoteValidator;

const TITLE_ROW_HINT: &str =
    "if the first row is a title, delete it, so that the header comes first";

pub(super) struct CsvReader<R> {
    reader: csv::Reader<QuoteValidator<R>>,
    /// Whether the next non-blank row is the `sep=` line.
    expects_separator_line: bool,
    header: Option<Vec<String>>,
    record: ByteRecord,
}

impl<R: BufRead> CsvReader<R> {
    /// Detects the dialect from the first buffer of `source`, and the delimiter too if it is `None`.
    pub(super) fn new(mut source: R, delimiter: Option<u8>) -> Result<Self, Invalid> {
        let sample = source.fill_buf().map_err(|error| Invalid(error.to_string()))?;
        let dialect = Dialect::from_sample(sample, delimiter)?;
        Ok(Self {
            reader: dialect.open_reader(source),
            expects_separator_line: dialect.has_separator_line,
            header: None,
            record: ByteRecord::new(),
        })
    }

    /// Returns the line number at which the last row started.
    pub(super) fn get_line_number(&self) -> u64 {
        self.reader.get_ref().row_line_number
    }

    pub(super) fn read_row(&mut self) -> Result<Option<Json>, Invalid> {
        let convert_error = |error: csv::Error| Invalid(error.to_string());
        while self.reader.read_byte_record(&mut self.record).map_err(convert_error)? {
            if is_blank_row(&self.record) || std::mem::take(&mut self.expects_separator_line) {
                continue;
            }
            let cells: Vec<&str> = self.record.iter().map(decode_cell).collect::<Result<_, _>>()?;
            match &self.header {
                Some(header) => return build_payload(header, &cells).map(Some),
                None => self.header = Some(parse_header(&cells)?),
            }
        }
        Ok(None)
    }
}

fn decode_cell(cell: &[u8]) -> Result<&str, Invalid> {
    let cause = match str::from_utf8(cell) {
        Ok(text) if !text.contains('\0') => return Ok(text),
        Ok(_) => {
            "it contains a NUL; remove that, or if the file is UTF-16, save it as \"CSV UTF-8\""
        }
        Err(_) => "it is not UTF-8; save it as \"CSV UTF-8\"",
    };
    Err(Invalid(cause.into()))
}

fn parse_header(cells: &[&str]) -> Result<Vec<String>, Invalid> {
    let names: Vec<String> = cells.iter().map(|cell| cell.trim().to_owned()).collect();
    for (index, name) in names.iter().enumerate() {
        if !name.is_empty() && names[..index].contains(name) {
            return Err(Invalid(format!("the header has two columns named {name:?}")));
        }
    }
    Ok(names)
}

/// Ignores columns with neither a name nor a value, which spreadsheets add as padding.
fn build_payload(header: &[String], cells: &[&str]) -> Result<Json, Invalid> {
    let is_named = |index: usize| header.get(index).is_some_and(|name| !name.is_empty());
    let (actual_count, expected_count) = (cells.len(), header.len());
    match (0..actual_count.max(expected_count)).find(|&index| {
        cells.get(index).map_or(is_named(index), |cell| !is_named(index) && !cell.is_empty())
    }) {
        Some(_) if actual_count != expected_count => Err(Invalid(format!(
            "it has {actual_count} columns, and the header has {expected_count}; quote any value that contains the delimiter, or {TITLE_ROW_HINT}"
        ))),
        Some(index) => Err(Invalid(format!(
            "column {} has a value, but no name in the header; {TITLE_ROW_HINT}",
            index + 1
        ))),
        None => {
            let fields = header.iter().zip(cells).filter(|(name, _)| !name.is_empty());
            Json::from_value(&fields.collect::<IndexMap<_, _>>())
        }
    }
}
