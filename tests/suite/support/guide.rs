//! Reads and runs the commands in `docs/`.

use super::database::Db;
use super::database_server::DatabaseServer;
use super::environment::{CommandOutput, TestEnvironment};
use super::values::get_repository_root;

pub fn read_guide(name: &str) -> String {
    std::fs::read_to_string(get_repository_root().join(format!("docs/{name}.md"))).unwrap()
}

/// Returns the backup command and the restore command that docs/deploy.md gives for `db`.
pub fn read_backup_commands(db: Db) -> [String; 2] {
    let name = match db {
        Db::Sqlite => "| SQLite |",
        Db::Postgres => "| PostgreSQL |",
        Db::Mysql if DatabaseServer::is_mariadb() => "| MariaDB |",
        Db::Mysql => "| MySQL |",
    };
    let row = read_guide("deploy").lines().find(|line| line.starts_with(name)).unwrap().to_owned();
    let [_, back_up, _, restore, _] = Vec::from_iter(row.split('`'))[..] else { panic!("{row}") };
    [back_up, restore].map(String::from)
}

/// Runs the shell script `lines`, with the database name `app` replaced by the test's database.
pub fn run_script(env: &TestEnvironment, lines: &str) -> CommandOutput {
    let lines = match env.get_database_url().strip_prefix("mysql://root@127.0.0.1:") {
        Some(port_and_name) => lines.replace(
            " app ",
            &format!(" -uroot -h127.0.0.1 -P{} ", port_and_name.replace('/', " ")),
        ),
        None => lines.into(),
    };
    let mut command = env.build_shell_command(&format!("set -e\n{lines}"));
    command.env("DATABASE_URL", env.get_database_url());
    env.run_command(command)
}

#[track_caller]
pub fn run_script_successfully(env: &TestEnvironment, lines: &str) -> String {
    let output = run_script(env, lines);
    assert_eq!(output.code, 0, "{lines}\n{}{}", output.stdout, output.stderr);
    output.stdout
}
