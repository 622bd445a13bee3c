//! Streams the elements of a JSON array as raw JSON, in bounded memory.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{self, SyncSender};
use std::{fmt, mem};

use serde::de::{self, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer as _};
use serde_json::{Deserializer, value::RawValue};
use shiftboss_shared::model::{Invalid, Json};

use super::values::MAX_TEXT_BYTES;

/// The parser thread sends elements once they total this many bytes.
const CHUNK_BYTES: usize = 64 << 10;

type Element = Result<Json, Invalid>;

/// Returns whether `source` starts with an array that, unlike in JSON Lines, no other value
/// follows.
pub(super) fn is_single_array(mut source: impl BufRead) -> bool {
    skip_byte_order_mark(&mut source);
    let mut bytes = source.by_ref().bytes().map_while(Result::ok);
    if bytes.find(|byte| !byte.is_ascii_whitespace()) != Some(b'[') {
        return false;
    }
    // An array that is invalid or exceeds `MAX_TEXT_BYTES` cannot be a line of JSON Lines.
    let mut parser =
        Deserializer::from_reader(BufReader::new(b"[".chain(source).take(MAX_TEXT_BYTES)));
    IgnoredAny::deserialize(&mut parser).is_err() || parser.end().is_ok()
}

/// serde_json pushes a sequence to a visitor, so a thread parses and the iterator receives. The
/// thread exits when the iterator is dropped.
pub(super) fn read_elements(
    mut source: impl BufRead + Send + 'static,
) -> impl Iterator<Item = Element> + Send {
    let (sender, receiver) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        skip_byte_order_mark(&mut source);
        let (element_bytes, mut chunk) = (&Cell::new(0), Vec::new());
        let mut parser =
            Deserializer::from_reader(BufReader::new(LimitedReader { source, element_bytes }));
        let visitor = ElementVisitor { sender: &sender, chunk: &mut chunk, element_bytes };
        if let Err(error) = parser.deserialize_seq(visitor).and_then(|()| parser.end()) {
            let prefix = if error.is_io() { "" } else { "not valid JSON: " };
            chunk.push(Err(Invalid(format!("{prefix}{error}"))));
        }
        // `send` fails only if the iterator was dropped.
        let _ = sender.send(chunk);
    });
    receiver.into_iter().flatten()
}

fn skip_byte_order_mark(source: &mut impl BufRead) {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    if source.fill_buf().is_ok_and(|bytes| bytes.starts_with(MARK)) {
        source.consume(MARK.len());
    }
}

/// Fails once `element_bytes`, which the visitor resets after each element, exceeds the limit.
struct LimitedReader<'a, R> {
    source: R,
    element_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.element_bytes.get() > MAX_TEXT_BYTES {
            return Err(io::Error::other("it is over the limit of 8 MiB"));
        }
        let byte_count = self.source.read(buffer)?;
        self.element_bytes.update(|total| total + byte_count as u64);
        Ok(byte_count)
    }
}

struct ElementVisitor<'a> {
    sender: &'a SyncSender<Vec<Element>>,
    /// The elements that are parsed and not yet sent.
    chunk: &'a mut Vec<Element>,
    element_bytes: &'a Cell<u64>,
}

impl<'de> Visitor<'de> for ElementVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        let mut chunk_bytes = 0;
        while let Some(element) = elements.next_element::<Box<RawValue>>()? {
            self.element_bytes.set(0);
            chunk_bytes += element.get().len();
            self.chunk.push(element.try_into());
            if chunk_bytes >= CHUNK_BYTES {
                chunk_bytes = 0;
                self.sender.send(mem::take(self.chunk)).map_err(de::Error::custom)?;
            }
        }
        Ok(())
    }
}
