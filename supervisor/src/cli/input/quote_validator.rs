//! Validates CSV quoting. The `csv` crate accepts unbalanced quotes, which would merge rows.

use std::io::{self, BufRead, Read};

use super::values::MAX_TEXT_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ScanState {
    RowStart,
    AfterDelimiter,
    Unquoted,
    Quoted,
    AfterQuote,
}

/// Yields the bytes up to a syntax error, and then the error. A read stops at the end of a row, so
/// that `row_line_number` is that of the row that the parser last returned.
pub(super) struct QuoteValidator<R> {
    source: R,
    delimiter: u8,
    skips_initial_spaces: bool,
    state: ScanState,
    row_bytes: u64,
    previous_byte: u8,
    line_number: u64,
    pub(super) row_line_number: u64,
}

impl<R> QuoteValidator<R> {
    pub(super) fn new(source: R, delimiter: u8, skips_initial_spaces: bool) -> Self {
        Self {
            source,
            delimiter,
            skips_initial_spaces,
            state: ScanState::RowStart,
            row_bytes: 0,
            previous_byte: 0,
            line_number: 1,
            row_line_number: 1,
        }
    }
}

impl<R: BufRead> Read for QuoteValidator<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use ScanState::{AfterDelimiter, AfterQuote, Quoted, RowStart, Unquoted};
        let mut byte_count = 0;
        while byte_count < buffer.len() {
            if self.state == RowStart {
                self.row_line_number = self.line_number;
            }
            let byte = match self.source.fill_buf()?.first() {
                None if self.state == Quoted => {
                    return Err(io::Error::other("a quote opens here, and is never closed"));
                }
                None => break,
                Some(_) if self.row_bytes > MAX_TEXT_BYTES => {
                    let message = "it is over the limit of 8 MiB, or a quote is never closed";
                    return Err(io::Error::other(message));
                }
                Some(&byte) => byte,
            };
            let is_line_end = matches!(byte, b'\r' | b'\n');
            self.state = match (self.state, byte) {
                (Quoted, b'"') => AfterQuote,
                (Quoted, _) | (RowStart | AfterDelimiter | AfterQuote, b'"') => Quoted,
                _ if is_line_end => RowStart,
                _ if byte == self.delimiter => AfterDelimiter,
                (AfterDelimiter, b' ') if self.skips_initial_spaces => AfterDelimiter,
                // Skips the bytes of a UTF-8 byte order mark.
                (RowStart, 0xef | 0xbb | 0xbf) => RowStart,
                (AfterQuote, _) => {
                    return Err(io::Error::other(
                        "text follows a closing quote; quote the whole value, and double each quote in it",
                    ));
                }
                _ => Unquoted,
            };
            self.source.consume(1);
            self.line_number += u64::from(is_line_end && [self.previous_byte, byte] != *b"\r\n");
            (self.previous_byte, self.row_bytes) = (byte, self.row_bytes + 1);
            if self.state != AfterDelimiter || byte == self.delimiter {
                buffer[byte_count] = byte;
                byte_count += 1;
            }
            if is_line_end && self.state == RowStart {
                self.row_bytes = 0;
                break;
            }
        }
        Ok(byte_count)
    }
}
