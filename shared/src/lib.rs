//! The job model and the worker protocol and, with the `store` feature, workflows, the store and
//! the user operations.

pub mod model;
#[cfg(feature = "store")]
pub mod operations;
pub mod protocol;
#[cfg(feature = "store")]
pub mod read_readiness;
#[cfg(feature = "store")]
pub mod store;
#[cfg(feature = "store")]
pub mod workflow;
