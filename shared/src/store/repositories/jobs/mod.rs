//! Enqueues, reads, searches and modifies jobs.

mod enqueue;
mod mutations;
mod read;
mod relocation;
mod search;

pub use enqueue::*;
pub use mutations::*;
pub use read::*;
pub use relocation::*;
pub use search::*;
