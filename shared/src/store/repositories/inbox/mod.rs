//! The inbox table, through which an application enqueues with an `INSERT` in its own transaction.

mod admission;
mod fast_path;
mod rows;

pub use admission::*;
pub use fast_path::*;
pub use rows::*;
