//! A thread that terminates workers' process trees. They share one process snapshot per round.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use shiftboss_worker::tree::{ProcessSnapshot, ProcessTreeSelector, TreeTermination};

use super::types::WorkerKey;

/// A tree to terminate, and the time between SIGTERM and SIGKILL.
pub(super) type Request = (WorkerKey, ProcessTreeSelector, Duration);

/// The thread runs until the sender is dropped, so sends cannot fail.
pub(super) fn start_thread(
    on_exit: impl Fn(WorkerKey) + Send + 'static,
) -> io::Result<Sender<Request>> {
    let (sender, receiver) = mpsc::channel();
    let builder = thread::Builder::new().name("tree-killer".into());
    builder.spawn(move || run_terminations(&receiver, on_exit))?;
    Ok(sender)
}

fn run_terminations(receiver: &Receiver<Request>, on_exit: impl Fn(WorkerKey)) {
    let mut terminations: HashMap<WorkerKey, TreeTermination> = HashMap::new();
    loop {
        let delay = terminations.values().map(TreeTermination::get_poll_delay).min();
        let first = match receiver.recv_timeout(delay.unwrap_or(Duration::MAX)) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        for (key, selector, timeout) in first.into_iter().chain(receiver.try_iter()) {
            let entry = terminations.entry(key).and_modify(|tree| tree.shorten_timeout(timeout));
            entry.or_insert_with(|| TreeTermination::new(selector, timeout));
        }
        let snapshot = ProcessSnapshot::from_procfs();
        let finished = terminations.extract_if(|_, tree| tree.signal_members(&snapshot));
        finished.for_each(|(key, _)| on_exit(key));
    }
}
