//! Determines a CSV file's dialect from its first bytes, by parsing them with each candidate.

use std::io::BufRead;

use csv::{ByteRecord, ReaderBuilder};
use shiftboss_shared::model::Invalid;

use super::quote_validator::QuoteValidator;

const CANDIDATE_DELIMITERS: [u8; 4] = *b",;\t|";
/// The number of rows, including the header, that are sampled to select the delimiter.
const SAMPLE_ROW_COUNT: usize = 20;

#[derive(Debug, Clone, Copy)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    /// The header is written `a, b`, so spaces after a delimiter are not part of a value.
    pub(super) skips_initial_spaces: bool,
    /// The first row is Excel's `sep=` line, and the header follows it.
    pub(super) has_separator_line: bool,
}

/// Parses the value of `--delimiter`, or of a `sep=` line.
pub(crate) fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("give one character, such as ';', or the word tab"),
    }
}

fn format_delimiter(delimiter: u8) -> String {
    if delimiter == b'\t' { "tab".into() } else { format!("'{}'", char::from(delimiter)) }
}

/// Returns the delimiter that a `sep=` line at the start of `sample` declares.
fn parse_separator_line(sample: &[u8]) -> Result<Option<u8>, Invalid> {
    let text = String::from_utf8_lossy(sample);
    let line = text.trim_start_matches(['\u{feff}', '\r', '\n']).split(['\r', '\n']).next();
    let line = line.unwrap_or_default().replace('"', "").to_ascii_lowercase();
    let Some(value) = line.strip_prefix("sep=") else { return Ok(None) };
    // A spreadsheet pads the line to the table's width.
    let unpadded = value.get(..1).filter(|first| value.trim_start_matches(first).trim().is_empty());
    parse_delimiter(unpadded.unwrap_or(value))
        .map(Some)
        .map_err(|cause| Invalid(format!("the `sep=` line is invalid; {cause}")))
}

pub(super) fn is_blank_row(row: &ByteRecord) -> bool {
    row.iter().all(|cell| str::from_utf8(cell).is_ok_and(|text| text.trim().is_empty()))
}

impl Dialect {
    /// `requested` comes from `--delimiter` or from the extension `.tsv`.
    pub(super) fn from_sample(sample: &[u8], requested: Option<u8>) -> Result<Self, Invalid> {
        let declared = parse_separator_line(sample)?;
        let build_dialect = |delimiter| {
            let has_separator_line = declared.is_some();
            let dialect = Self { delimiter, skips_initial_spaces: false, has_separator_line };
            Self { skips_initial_spaces: dialect.has_spaced_header(sample), ..dialect }
        };
        match (declared, requested) {
            (Some(declared), Some(requested)) if declared != requested => {
                let [declared, requested] = [declared, requested].map(format_delimiter);
                return Err(Invalid(format!(
                    "the `sep=` line declares the delimiter {declared}, but {requested} is expected; give --delimiter {declared}"
                )));
            }
            (Some(delimiter), _) | (_, Some(delimiter)) => return Ok(build_dialect(delimiter)),
            (None, None) => {}
        }

        let mut candidates = Vec::from(CANDIDATE_DELIMITERS.map(build_dialect));
        candidates
            .retain(|dialect| dialect.read_header(sample).is_some_and(|header| header.len() > 1));
        // Each predicate eliminates the candidates that fail it, unless all of them fail.
        for predicate in [Self::has_no_quote_in_header, Self::has_uniform_rows] {
            if candidates.iter().any(|dialect| predicate(*dialect, sample)) {
                candidates.retain(|dialect| predicate(*dialect, sample));
            }
        }
        match candidates[..] {
            [] => Ok(build_dialect(b',')),
            [dialect] => Ok(dialect),
            _ => {
                let names = candidates.iter().map(|dialect| format_delimiter(dialect.delimiter));
                let names = Vec::from_iter(names).join(" or --delimiter ");
                Err(Invalid(format!(
                    "the header fits more than one delimiter; give --delimiter {names}"
                )))
            }
        }
    }

    pub(super) fn open_reader<R: BufRead>(self, source: R) -> csv::Reader<QuoteValidator<R>> {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.delimiter).has_headers(false).flexible(true);
        builder.from_reader(QuoteValidator::new(source, self.delimiter, self.skips_initial_spaces))
    }

    /// Yields the header and then the data rows. `None` is a row with invalid quotes.
    fn read_rows(self, sample: &[u8]) -> impl Iterator<Item = Option<ByteRecord>> {
        let rows = self.open_reader(sample).into_byte_records().map(Result::ok);
        let rows = rows.filter(|row| !row.as_ref().is_some_and(is_blank_row));
        rows.skip(self.has_separator_line.into()).take(SAMPLE_ROW_COUNT)
    }

    fn read_header(self, sample: &[u8]) -> Option<ByteRecord> {
        self.read_rows(sample).next().flatten()
    }

    fn has_spaced_header(self, sample: &[u8]) -> bool {
        let header = self.read_header(sample).unwrap_or_default();
        let mut names = header.iter().skip(1).filter(|name| !name.is_empty()).peekable();
        names.peek().is_some() && names.all(|name| name.starts_with(b" "))
    }

    /// A wrong delimiter splits a quoted name, and leaves the quotes in its parts.
    fn has_no_quote_in_header(self, sample: &[u8]) -> bool {
        self.read_header(sample).is_some_and(|header| !header.as_slice().contains(&b'"'))
    }

    fn has_uniform_rows(self, sample: &[u8]) -> bool {
        let mut column_counts = self.read_rows(sample).map(|row| row.map(|row| row.len()));
        column_counts.next().is_some_and(|expected| column_counts.all(|count| count == expected))
    }
}
