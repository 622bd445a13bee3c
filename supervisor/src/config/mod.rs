//! The config file, the environment, and the plans that are built from them.

mod bytes;
mod environment;
mod file;
mod loader;
mod payload_budget;
mod plan;
mod schedule;
pub(crate) mod text;
mod workflows;

#[cfg(test)]
pub(crate) use environment::Environment;
pub(crate) use file::Migrate;
pub(crate) use loader::{Config, FILE_NAME, ROOT_PASSWORD_VARIABLE, SAMPLE, StoreFlags};
pub(crate) use payload_budget::PayloadBudget;
pub(crate) use plan::{Plan, PoolFlags, PoolPlan, WebhookSettings};
pub(crate) use workflows::is_definition_file;
