//! Registers test functions as trials, one for each database.

use libtest_mimic::{Completion, Trial};

use super::{database::Db, environment::TestEnvironment, prerequisite::Prerequisite};

/// Defines a module's `list_trials` from groups of the form `DATABASES => [test if PREREQUISITE]`.
macro_rules! register_tests {
    ($($databases:expr => [$($test:ident $(if $prerequisite:expr)?),* $(,)?]),* $(,)?) => {
        pub fn list_trials() -> Vec<libtest_mimic::Trial> {
            use $crate::support::{Db, OPERATOR_MODULES, REMOTE_SUFFIX, build_trial};
            let module = module_path!().trim_start_matches("suite::");
            let mut trials = Vec::new();
            $($(for &db in &$databases[..] {
                let prerequisite = None$(.or(Some($prerequisite)))?;
                let name = format!("{module}::{}::{}", stringify!($test), db.as_str());
                if db == Db::Sqlite && OPERATOR_MODULES.contains(&module) {
                    let name = format!("{name}::{REMOTE_SUFFIX}");
                    trials.push(build_trial(name, db, prerequisite, $test));
                }
                trials.push(build_trial(name, db, prerequisite, $test));
            })*)*
            trials
        }
    };
}

/// The SQLite tests of these modules run a second time, with `--server` on every command that
/// supports it.
pub const OPERATOR_MODULES: [&str; 10] = [
    "interfaces::formats",
    "interfaces::observability",
    "interfaces::webhooks",
    "jobs::confirmations",
    "jobs::control",
    "jobs::job_mutations",
    "jobs::schedules",
    "supervisor::deploys",
    "workflows::approvals",
    "workflows::commands",
];
pub const REMOTE_SUFFIX: &str = "remote";

/// Returns a trial that runs `test` in a new environment. It is ignored if the server of `db` or
/// `prerequisite` is missing, unless that is installable and `SHIFTBOSS_TEST_EVERYTHING` is set.
pub fn build_trial(
    name: String,
    db: Db,
    prerequisite: Option<Prerequisite>,
    test: impl Fn(&TestEnvironment) + Send + 'static,
) -> Trial {
    let is_remote = name.ends_with(REMOTE_SUFFIX);
    Trial::ignorable_test(name, move || {
        let check_prerequisite = || {
            let missing = prerequisite.filter(Prerequisite::is_missing)?;
            Some((format!("needs {}", missing.description), missing.is_installable))
        };
        match db.get_skip_reason().map(|reason| (reason, true)).or_else(check_prerequisite) {
            Some((reason, true)) if std::env::var_os("SHIFTBOSS_TEST_EVERYTHING").is_some() => {
                Err(reason.into())
            }
            Some((reason, _)) => Ok(Completion::ignored_with(reason)),
            None => {
                test(&TestEnvironment::new(db, is_remote));
                Ok(Completion::Completed)
            }
        }
    })
}
