//! The public API of the store. These functions begin and commit transactions.

pub mod claims;
pub mod connections;
pub mod declarations;
pub mod events;
pub mod health;
pub mod inbox;
pub mod instances;
pub mod jobs;
pub mod maintenance;
pub mod policy;
pub mod queues;
pub mod schedules;
pub mod schema;
pub mod webhooks;
pub mod workflows;
