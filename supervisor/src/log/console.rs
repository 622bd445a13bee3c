//! The only thread that writes to standard error. If the reader stalls, lines are dropped and
//! counted, so that the supervisor does not block.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The memory overhead of a queued message, in bytes.
const MESSAGE_OVERHEAD: usize = 64;

enum Message {
    Line(Vec<u8>),
    Progress { done: u64, total: u64, text: String },
    Finish(Sender<()>),
}

#[derive(Clone)]
pub(crate) struct Console {
    sender: Sender<Message>,
    queued_bytes: Arc<AtomicUsize>,
    dropped_count: Arc<AtomicUsize>,
    has_progress_bar: bool,
}

impl Console {
    pub(crate) fn start_thread(has_progress_bar: bool) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let console = Self {
            sender,
            queued_bytes: Arc::default(),
            dropped_count: Arc::default(),
            has_progress_bar,
        };
        let queued_bytes = Arc::clone(&console.queued_bytes);
        thread::Builder::new().name("console".into()).spawn(move || {
            let template =
                "{bar:32} {human_pos}/{human_len}  {elapsed} so far, {eta} left  {wide_msg}";
            let bar =
                if has_progress_bar { ProgressBar::no_length() } else { ProgressBar::hidden() };
            bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
            for message in receiver {
                match message {
                    Message::Line(line) => {
                        // A failed write to standard error cannot be reported.
                        let _ = bar.suspend(|| io::stderr().write_all(&line));
                        queued_bytes.fetch_sub(line.len() + MESSAGE_OVERHEAD, Relaxed);
                    }
                    Message::Progress { done, total, text } => {
                        bar.set_length(total);
                        bar.set_position(done);
                        bar.set_message(text);
                        queued_bytes.fetch_sub(MESSAGE_OVERHEAD, Relaxed);
                    }
                    Message::Finish(completion) => {
                        bar.finish_and_clear();
                        drop(completion);
                    }
                }
            }
        })?;
        Ok(console)
    }

    pub(crate) fn has_progress_bar(&self) -> bool {
        self.has_progress_bar
    }

    /// Returns whether the queue can take a line. If not, counts the line as dropped, and the
    /// caller can skip formatting it.
    pub(crate) fn check_capacity(&self) -> bool {
        let has_capacity = self.queued_bytes.load(Relaxed) < MAX_QUEUED_BYTES;
        self.dropped_count.fetch_add(usize::from(!has_capacity), Relaxed);
        has_capacity
    }

    /// Returns and resets `dropped_count` once the queue is less than half full, and 0 until then.
    pub(crate) fn take_dropped_count(&self) -> usize {
        let has_capacity = self.queued_bytes.load(Relaxed) < MAX_QUEUED_BYTES / 2;
        if has_capacity { self.dropped_count.swap(0, Relaxed) } else { 0 }
    }

    pub(crate) fn show_progress(&self, done: u64, total: u64, text: String) {
        if self.queued_bytes.load(Relaxed) < MAX_QUEUED_BYTES {
            self.queued_bytes.fetch_add(MESSAGE_OVERHEAD, Relaxed);
            let _ = self.sender.send(Message::Progress { done, total, text });
        }
    }

    /// Waits up to 2 s for the queued messages to be written. Returns false on timeout.
    pub(crate) fn flush_queue(&self) -> bool {
        let (completion, receiver) = mpsc::channel();
        let _ = self.sender.send(Message::Finish(completion));
        receiver.recv_timeout(Duration::from_secs(2)) != Err(mpsc::RecvTimeoutError::Timeout)
    }
}

impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.check_capacity() {
            self.queued_bytes.fetch_add(line.len() + MESSAGE_OVERHEAD, Relaxed);
            let _ = self.sender.send(Message::Line(line.into()));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
