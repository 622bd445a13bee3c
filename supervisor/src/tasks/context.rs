//! The store, and the channel from the tasks to the event loop.

use shiftboss_shared::store::Store;
use tokio::sync::mpsc::UnboundedSender;

use crate::state::{Event, Task};

#[derive(Clone)]
pub(crate) struct TaskContext {
    pub(crate) store: Store,
    pub(crate) events: UnboundedSender<Event>,
}

impl TaskContext {
    /// Discards `event` if the event loop has exited.
    pub(super) fn send_event(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub(super) fn report_failure(&self, task: Task, cause: impl ToString) {
        self.send_event(Event::TaskFailed(task, cause.to_string()));
    }
}
