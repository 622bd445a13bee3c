//! Reads the jobs of `dispatch --from`: one per line, CSV row or array element.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use shiftboss_shared::model::{Invalid, Json, NewJob};

use super::csv_reader::CsvReader;
use super::json_array;
use super::values::{MAX_TEXT_BYTES, describe_path, open_input, parse_fields};
use crate::config::text::decode_utf8;

#[derive(Clone)]
pub(crate) enum InputFormat {
    JsonLines,
    /// One array with a payload per element, or else JSON Lines.
    JsonDocument,
    Text {
        field: String,
        is_nul_terminated: bool,
    },
    /// The delimiter, if one was specified.
    Csv(Option<u8>),
}

#[derive(Clone)]
pub(crate) struct JobFile {
    name: String,
    file: Arc<File>,
    format: InputFormat,
    template: NewJob,
    key_field: Option<String>,
}

impl JobFile {
    pub(crate) fn open_path(
        path: &Path,
        format: InputFormat,
        template: NewJob,
        key_field: Option<String>,
    ) -> Result<Self, Invalid> {
        let name = describe_path(path);
        let create_read_error = |error| Invalid(format!("cannot read {name}: {error}"));
        let mut source = open_input(path).map_err(create_read_error)?;
        if path != "-" && source.metadata().map_err(create_read_error)?.is_file() {
            return Ok(Self { name, file: source.into(), format, template, key_field });
        }
        // A stream is copied to a temporary file, so that a slow writer cannot hold a transaction
        // open.
        let file = tempfile::tempfile().map_err(create_read_error)?.into();
        let copy = Self { name: name.clone(), file, format, template, key_field };
        let copy_result = io::copy(&mut (&mut source).take(2 * MAX_TEXT_BYTES), &mut &*copy.file);
        // Validates the first job before copying more, because an invalid stream may be unbounded.
        if copy_result.map_err(create_read_error)? == 2 * MAX_TEXT_BYTES {
            copy.read_jobs().next().transpose()?;
            io::copy(&mut source, &mut &*copy.file).map_err(create_read_error)?;
        }
        Ok(copy)
    }

    /// Returns an iterator that starts at the first job. Each iterator has its own file offset.
    pub(crate) fn read_jobs(&self) -> JobReader {
        let open_reader =
            || BufReader::with_capacity(256 << 10, OffsetReader(Arc::clone(&self.file), 0));
        let reader = open_reader();
        let source = match self.format {
            InputFormat::JsonDocument if json_array::is_single_array(open_reader()) => {
                Source::Elements(Box::new(json_array::read_elements(reader).zip(1..)))
            }
            InputFormat::Csv(delimiter) => match CsvReader::new(reader, delimiter) {
                Ok(csv_reader) => Source::Rows(csv_reader.into()),
                Err(error) => Source::Failed(Some(error)),
            },
            InputFormat::Text { is_nul_terminated: true, .. } => {
                Source::Lines { reader, terminator: 0, line: Vec::new(), number: 0 }
            }
            _ => Source::Lines { reader, terminator: b'\n', line: Vec::new(), number: 0 },
        };
        JobReader { file: self.clone(), source }
    }

    /// Returns `None` for a blank line.
    fn parse_line(&self, line: &[u8]) -> Result<Option<Json>, Invalid> {
        if line.len() as u64 >= MAX_TEXT_BYTES {
            return Err(Invalid("it is over the limit of 8 MiB".into()));
        }
        let record = decode_utf8(line)?;
        let text = record.trim_end_matches(['\r', '\n']);
        let payload = match &self.format {
            InputFormat::Text { field, is_nul_terminated: true } => match record.trim_end_matches('\0') {
                "" => return Ok(None),
                text => Json::from_value(&HashMap::from([(field, text)])),
            },
            _ if text.trim().is_empty() => return Ok(None),
            InputFormat::Text { .. } if text.contains('\0') => Err(Invalid(
                "it contains a NUL; add -0 if NULs end the lines, or save it as UTF-8".into(),
            )),
            InputFormat::Text { .. } if text.contains('\r') => Err(Invalid(
                "it contains a carriage return; end lines with LF or CRLF, or use -0".into(),
            )),
            InputFormat::Text { field, .. } => Json::from_value(&HashMap::from([(field, text)])),
            _ => text.parse().map_err(|Invalid(error)| {
                let error = error.replace("at line 1 column", "at column");
                Invalid(format!(
                    "{error}; give one JSON value a line, one array in a .json file, --lines FIELD for plain text, or --delimiter , for CSV"
                ))
            }),
        };
        payload.map(Some)
    }

    fn build_job(&self, payload: Json) -> Result<NewJob, Invalid> {
        let key = self.key_field.as_ref().map(|field| self.build_idempotency_key(field, &payload));
        let idempotency_key = key.transpose()?;
        Ok(NewJob { payload, idempotency_key, ..self.template.clone() })
    }

    /// The key includes the handler's name, so that one file can be dispatched to several handlers.
    fn build_idempotency_key(&self, field: &str, payload: &Json) -> Result<String, Invalid> {
        match parse_fields(payload).get(field).map(|value| value.get()) {
            None | Some("null" | "\"\"") => {
                Err(Invalid(format!("it has no value for --idempotency-field {field}")))
            }
            Some(json) => {
                let value = serde_json::from_str::<String>(json).unwrap_or_else(|_| json.into());
                Ok(format!("{},{value}", self.template.handler))
            }
        }
    }
}

/// Reads a shared file at its own offset.
struct OffsetReader(Arc<File>, u64);

impl Read for OffsetReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|byte_count| self.1 += *byte_count as u64)
    }
}

pub(crate) struct JobReader {
    file: JobFile,
    source: Source,
}

enum Source {
    /// The error that prevents reading the file, until it is yielded.
    Failed(Option<Invalid>),
    Lines {
        reader: BufReader<OffsetReader>,
        terminator: u8,
        line: Vec<u8>,
        number: u64,
    },
    Rows(Box<CsvReader<BufReader<OffsetReader>>>),
    /// Each payload with its 1-based index in the array.
    Elements(Box<dyn Iterator<Item = (Result<Json, Invalid>, u64)> + Send>),
}

impl Iterator for JobReader {
    type Item = Result<NewJob, Invalid>;

    fn next(&mut self) -> Option<Self::Item> {
        let (payload, number) = match &mut self.source {
            Source::Failed(error) => (Err(error.take()?), 1),
            Source::Elements(elements) => elements.next()?,
            Source::Rows(csv_reader) => {
                (csv_reader.read_row().transpose()?, csv_reader.get_line_number())
            }
            Source::Lines { reader, terminator, line, number } => loop {
                line.clear();
                *number += 1;
                let payload = match reader.take(MAX_TEXT_BYTES).read_until(*terminator, line) {
                    Ok(0) => return None,
                    Ok(_) => self.file.parse_line(line),
                    Err(error) => Err(Invalid(error.to_string())),
                };
                if let Some(payload) = payload.transpose() {
                    break (payload, *number);
                }
            },
        };
        let unit = if matches!(self.source, Source::Elements(_)) { "element" } else { "line" };
        let add_location = |error| {
            Invalid(format!("{}, {unit} {number}: {error}. Nothing was enqueued", self.file.name))
        };
        Some(payload.and_then(|payload| self.file.build_job(payload)).map_err(add_location))
    }
}
