//! A bounded buffer that retains the end of an output stream.

use std::collections::VecDeque;

const MAX_BYTES: usize = 64 << 10;

/// The last 64 KiB of the pushed bytes.
#[derive(Debug, Clone, Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    dropped_count: u64,
}

impl Tail {
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        let (dropped, kept) = bytes.split_at(bytes.len().saturating_sub(MAX_BYTES));
        let excess = (self.bytes.len() + kept.len()).saturating_sub(MAX_BYTES);
        self.bytes.drain(..excess);
        self.bytes.extend(kept);
        self.dropped_count += (dropped.len() + excess) as u64;
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Clears the buffer, and returns its text prefixed with the number of dropped bytes, if any.
    pub fn take_text(&mut self) -> Option<String> {
        if self.is_empty() {
            return None;
        }
        let Self { mut bytes, dropped_count } = std::mem::take(self);
        let text = String::from_utf8_lossy(bytes.make_contiguous());
        Some(match dropped_count {
            0 => text.into_owned(),
            _ => format!("[{dropped_count} bytes cut]\n{text}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retains_last_bytes_and_counts_dropped_ones() {
        let mut tail = Tail::default();
        tail.push_bytes(b"first");
        tail.push_bytes(&vec![b'x'; 100_000]);
        tail.push_bytes(b"last");
        let expected = format!("[34473 bytes cut]\n{}last", "x".repeat(MAX_BYTES - 4));
        assert_eq!(tail.take_text(), Some(expected));
        assert_eq!(tail.take_text(), None);
    }
}
