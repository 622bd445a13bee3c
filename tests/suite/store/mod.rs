//! The store contract, and behaviour specific to each database.

mod conformance;
mod database_servers;
mod database_urls;
mod format_compatibility;
mod inbox_admission;
mod integrity;
mod policy;
mod retention;
mod sqlite;
mod tls;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        conformance::list_trials(),
        database_servers::list_trials(),
        database_urls::list_trials(),
        format_compatibility::list_trials(),
        inbox_admission::list_trials(),
        integrity::list_trials(),
        policy::list_trials(),
        retention::list_trials(),
        sqlite::list_trials(),
        tls::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
