//! Reads payloads and job files from arguments, files and standard input.

mod csv_reader;
pub(super) mod dialect;
mod job_file;
mod json_array;
mod quote_validator;
mod values;

pub(super) use job_file::{InputFormat, JobFile};
pub(super) use values::{create_enum_parser, parse_fields, read_file, read_payload};
