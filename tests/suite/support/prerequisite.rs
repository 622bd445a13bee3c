//! Programs and host capabilities that some tests require.

use std::process::Command;

use super::values::get_repository_root;

pub const BROWSER: Prerequisite = Prerequisite::from_package(
    "Chromium and Playwright",
    "which chromium && target/python/bin/python -c 'import playwright'",
);
pub const PYTHON_DRIVERS: Prerequisite = Prerequisite::from_package(
    "Python's drivers",
    "target/python/bin/python -c 'import psycopg, pymysql'",
);
pub const NODE: Prerequisite =
    Prerequisite::from_package("a build of worker/node", "test -e worker/node/dist/index.js");
pub const PHP: Prerequisite = Prerequisite::from_package(
    "PHP with PDO",
    "php --ri pdo_sqlite && php --ri pdo_pgsql && php --ri pdo_mysql",
);
pub const PYTHON: Prerequisite = Prerequisite::from_package("Python", "python3 -V");

#[derive(Clone, Copy)]
pub struct Prerequisite {
    pub(super) description: &'static str,
    /// A shell command, run in the repository, that succeeds if the prerequisite is available.
    probe: &'static str,
    pub(super) is_installable: bool,
}

impl Prerequisite {
    /// A program or library that `.ci/setup` installs.
    pub const fn from_package(description: &'static str, probe: &'static str) -> Self {
        Self { description, probe, is_installable: true }
    }

    /// A kernel feature, privilege or setting of the host, which cannot be installed.
    pub const fn from_host(description: &'static str, probe: &'static str) -> Self {
        Self { description, probe, is_installable: false }
    }

    pub(super) fn is_missing(&self) -> bool {
        let output =
            Command::new("sh").args(["-c", self.probe]).current_dir(get_repository_root()).output();
        !output.unwrap().status.success()
    }
}
