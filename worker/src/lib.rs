//! Write Shiftboss job handlers in Rust.
//!
//! ```no_run
//! use shiftboss_worker::{Failure, Job, Worker};
//!
//! #[derive(serde::Deserialize)]
//! struct Measure {
//!     path: String,
//! }
//!
//! fn measure_file(_job: &Job, payload: Measure) -> Result<u64, Failure> {
//!     Ok(std::fs::metadata(payload.path)?.len())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Worker::new().handler("measure", measure_file).run()
//! }
//! ```
//!
//! Start the program with `shiftboss work -- PROGRAM`.

#[cfg(feature = "tokio")]
mod async_worker;
mod channel;
#[cfg(feature = "runner")]
pub mod child;
mod failure;
mod job;
#[doc(hidden)]
pub mod pipes;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod producer;
#[cfg(feature = "runner")]
pub mod runner;
#[cfg(feature = "runner")]
pub mod tree;
mod worker;

#[cfg(feature = "tokio")]
pub use async_worker::AsyncWorker;
pub use failure::Failure;
pub use job::Job;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use producer::{Connection, Producer, RunName};
pub use shiftboss_shared::model::{
    Artifacts, Backoff, Invalid, JobError, JobId, JobRef, Json, Name, NewJob, OnDisconnect, RunId,
    Settings, Span, Timeout, Timestamp,
};
pub use worker::Worker;
