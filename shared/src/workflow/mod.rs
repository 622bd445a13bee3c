//! Workflow definitions, runs and transition rules. This module performs no I/O.
//!
//! [`advance_run`] is the only function that changes a run. A run's record is small: its states,
//! results and signals are stored in its timeline entries. After each input, the caller loads the
//! entries that [`Run::build_read_request`] specifies, and passes them in as [`Input::Proceed`].

mod answers;
mod context;
mod definition;
mod fan_out;
mod fan_out_state;
mod inputs;
mod item_key;
mod messages;
mod plan;
mod run;
#[cfg(test)]
mod simulation;
mod state;
mod step;
mod timeline;
mod transitions;
mod view;

pub use definition::{Definition, DefinitionError};
pub use inputs::advance_run;
pub use messages::{
    Answer, Effect, Input, InputRejection, Origin, ReadRequest, ReadResult, StartBranches, Task,
};
pub use plan::Plan;
pub use run::Run;
pub use timeline::{Entry, TimelineEvent};
pub use view::{RunStatus, RunSummary, StepView, Wait};

pub use crate::model::RunRef;
