//! Connections, transactions, parameters and rows: the statement execution layer.

mod dialect;
mod driver;
mod id_condition;
mod policy_cache;
mod pool;
mod row;
mod run_lock;
mod session;
mod statements;
mod store;
mod transaction;
mod value;
mod write_lock;

pub(crate) use dialect::{Capabilities, Conflict, Dialect, TableNames, expand_directive};
pub(crate) use driver::{Connection, ConnectionMode, Driver};
pub(crate) use id_condition::{build_id_condition, build_locking_condition};
pub(crate) use policy_cache::{load_policy, read_policy};
pub(crate) use pool::ConnectionRole;
pub(crate) use row::{
    FromRow, Row, RowReader, define_row, impl_column, impl_row, parse_json, parse_variant,
};
pub use run_lock::{Liveness, RunLock};
pub(crate) use run_lock::{check_liveness, remove_run_lock};
pub(crate) use session::Session;
pub use store::Store;
pub(crate) use transaction::{Transaction, retry_on_deadlock};
pub(crate) use value::{Value, to_json, values};
