//! Splits a byte stream into lines, in bounded memory.

pub(crate) struct LineSplitter {
    partial: Vec<u8>,
    max_line_bytes: usize,
}

impl LineSplitter {
    pub(crate) fn new(max_line_bytes: usize) -> Self {
        Self { partial: Vec::new(), max_line_bytes }
    }

    /// Calls `on_line` with each line and whether it is complete. A line that exceeds
    /// `max_line_bytes` is delivered in fragments.
    pub(crate) fn push_bytes(&mut self, mut bytes: &[u8], mut on_line: impl FnMut(&[u8], bool)) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            if self.partial.is_empty() {
                on_line(&bytes[..end], true);
            } else {
                self.partial.extend_from_slice(&bytes[..end]);
                on_line(&self.take_partial_line(), true);
            }
            bytes = &bytes[end + 1..];
        }
        self.partial.extend_from_slice(bytes);
        if self.partial.len() > self.max_line_bytes {
            on_line(&self.take_partial_line(), false);
        }
    }

    pub(crate) fn count_partial_bytes(&self) -> usize {
        self.partial.len()
    }

    /// Removes and returns the bytes after the last line feed.
    pub(crate) fn take_partial_line(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial)
    }
}
