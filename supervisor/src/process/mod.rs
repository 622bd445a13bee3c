//! The supervisor's child processes: spawning, pipes, signals and reaping.

mod child;
mod children;
pub(crate) mod keeper;
mod launched;
mod lines;
mod pipes;
mod probe;
mod read_limiter;
mod spawn;
mod tree_killer;
mod types;
pub(crate) mod wire;

pub(crate) use children::{Children, Signals};
pub(crate) use read_limiter::ReadLimits;
pub(crate) use spawn::{LaunchSpec, Program, RUNNER_TITLE, is_program_unavailable};
pub(crate) use types::{ChildEvent, WorkerKey};
