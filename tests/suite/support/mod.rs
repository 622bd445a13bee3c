//! Test support: the test environment, database servers, the scripted worker and wait functions.

#[macro_use]
mod registry;

mod api_server;
mod database;
mod database_server;
mod environment;
pub mod execution_log;
pub mod guide;
pub mod library_fixture;
mod prerequisite;
mod process;
mod proxy;
mod queries;
pub mod scripted_worker;
mod sql;
mod step_handlers;
mod values;
mod wait;
mod webhook_endpoint;

pub use std::time::Duration;

pub use api_server::ApiServer;
pub use database::{ALL_DATABASES, Db, MYSQL, POSTGRES, SERVER_DATABASES, SQLITE};
pub use database_server::{DatabaseServer, find_free_port, stop_shared_servers};
pub use environment::{BINARY, CommandOutput, TestEnvironment};
pub use prerequisite::{BROWSER, NODE, PHP, PYTHON, PYTHON_DRIVERS, Prerequisite};
pub use process::{ChildProcess, get_peak_rss_mib, is_alive, send_signal};
pub use proxy::{FaultProxy, InjectedFault};
pub use registry::{OPERATOR_MODULES, REMOTE_SUFFIX, build_trial};
pub use serde_json::{Value, json};
pub use sql::SqlConnection;
pub use values::{
    assert_contains, get_column, get_python_command, get_repository_root, parse_epoch_seconds,
};
pub use wait::{assert_holds_for, wait_for_value, wait_until};
pub use webhook_endpoint::{WebhookEndpoint, WebhookRequest};
