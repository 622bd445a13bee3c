//! A temporary directory and an empty database, in which a test runs the binary.

use std::cell::{Cell, OnceCell};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use shiftboss_shared::store::{self, Access, Database, Location, Store};
use tempfile::TempDir;

use super::api_server::ApiServer;
use super::database::Db;
use super::database_server::{self, DatabaseServer};
use super::execution_log::{self, LogEntry};
use super::process::ChildProcess;
use super::scripted_worker;
use super::sql::SqlConnection;
use super::values::assert_contains;
use super::wait::wait_for_value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_shiftboss");

/// The prefixes of the commands that do not support `--server`.
const LOCAL_COMMANDS: [&str; 13] = [
    "work ",
    "flush",
    "serve",
    "migrate",
    "doctor",
    "discover",
    "init",
    "schedule run",
    "schedule work",
    "mcp list",
    "commands",
    "completions",
    "man ",
];

pub struct TestEnvironment {
    pub db: Db,
    /// `Some` if commands run through `--server`. The server starts on first use.
    api: Option<OnceCell<ApiServer>>,
    directory: TempDir,
    database: OnceCell<String>,
    process_count: Cell<u32>,
    /// Set by a test that violates a guarantee deliberately, to skip the execution log check on
    /// drop.
    pub expects_violations: Cell<bool>,
}

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestEnvironment {
    pub(super) fn new(db: Db, is_remote: bool) -> Self {
        let directory = tempfile::Builder::new().prefix("shiftboss-test-").tempdir().unwrap();
        let (database, process_count, expects_violations) = Default::default();
        let env = Self {
            db,
            api: is_remote.then(OnceCell::new),
            directory,
            database,
            process_count,
            expects_violations,
        };
        env.write_config("");
        let program = std::env::current_exe().unwrap();
        env.write_script(
            "test-worker",
            &format!("exec '{}' {}", program.display(), scripted_worker::ARGUMENT),
        );
        env
    }

    pub fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.get_directory().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        fs::write(self.get_path(name), content).unwrap();
    }

    /// Returns an empty string if the file does not exist.
    pub fn read_file(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.get_path(name)).unwrap_or_default()).into()
    }

    /// Writes an executable shell script. `cp` creates the file, because a write descriptor
    /// inherited by a concurrent fork of this process would make `exec` fail with ETXTBSY.
    pub fn write_script(&self, name: &str, body: &str) {
        self.write_file("script.txt", format!("#!/bin/sh\n{body}\n"));
        fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        assert!(
            self.build_program_command("cp")
                .args(["script.txt", "script.new"])
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(self.get_path("script.new"), fs::Permissions::from_mode(0o755))
            .unwrap();
        fs::rename(self.get_path("script.new"), self.get_path(name)).unwrap();
    }

    pub fn write_config(&self, text: &str) {
        self.write_file("shiftboss.toml", text);
    }

    pub fn get_database_url(&self) -> &str {
        self.database.get_or_init(|| match self.db {
            Db::Sqlite => self.get_path("shiftboss.db").to_str().unwrap().into(),
            db => database_server::create_shared_database(db),
        })
    }

    /// Sets the database. Call it before any command.
    pub fn set_database_url(&self, url: String) {
        self.database.set(url).unwrap();
    }

    /// Starts a server for this test alone, and uses a database on it. Call it before any command.
    pub fn start_dedicated_server(&self, flags: &[&str]) -> DatabaseServer {
        let mut server = DatabaseServer::new(self.db);
        server.flags = flags.iter().map(|flag| flag.to_string()).collect();
        server.start_process();
        self.set_database_url(server.create_database());
        server
    }

    pub fn connect_sql(&self) -> SqlConnection {
        SqlConnection::try_connect(self.db, self.get_database_url()).unwrap()
    }

    /// Runs `future`, which may use the store's API.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        // Creating the database uses another runtime, so it must happen outside this one.
        self.get_database_url();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
    }

    pub async fn open_store(&self) -> Store {
        let database = Database::parse(self.get_database_url(), self.get_directory()).unwrap();
        store::open_store(Location::new(database, None, None).unwrap(), Access::Migrate)
            .await
            .unwrap()
            .0
    }

    /// Returns a command for `program` that inherits only PATH from the test's environment.
    pub fn build_program_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.get_directory()).env_clear().stdin(Stdio::null());
        let directory = Path::new(BINARY).parent().unwrap().display();
        command.env("PATH", format!("{directory}:{}", std::env::var("PATH").unwrap()));
        command
            .env("TEST_DIRECTORY", self.get_directory())
            .env("TMPDIR", self.get_directory())
            .env("TZ", "UTC");
        command
    }

    /// Returns a `sh -c` command for `line`, with `SHIFTBOSS_DATABASE` set to the test's database.
    pub fn build_shell_command(&self, line: &str) -> Command {
        let mut command = self.build_program_command("sh");
        command.args(["-c", line]).env("SHIFTBOSS_DATABASE", self.get_database_url());
        command
    }

    /// Returns a command for the binary. The shell parses `arguments`.
    pub fn build_cli_command(&self, arguments: &str) -> Command {
        let mut command = self.build_shell_command(&format!("exec shiftboss {arguments}"));
        if let Some(ApiServer { url, token, .. }) = self.find_api_server(arguments) {
            command.env("SHIFTBOSS_SERVER", url).env("SHIFTBOSS_TOKEN", token);
            command.env("SHIFTBOSS_DATABASE", "none://");
        }
        command
    }

    pub fn spawn_process(&self, mut command: Command) -> ChildProcess {
        let index = self.process_count.replace(self.process_count.get() + 1);
        let log_path = self.get_path(&format!("{index}.log"));
        let file = File::create(&log_path).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        ChildProcess { child: command.spawn().unwrap(), log_path }
    }

    pub fn start_cli(&self, arguments: &str) -> ChildProcess {
        self.spawn_process(self.build_cli_command(arguments))
    }

    /// Starts `work` with the scripted worker, and waits until it has opened the store.
    #[track_caller]
    pub fn start_supervisor(&self, flags: &str) -> ChildProcess {
        let process = self.start_cli(&format!("work {flags} -- ./test-worker"));
        process.wait_for_log("pool ");
        process
    }

    /// Like `start_supervisor`, with a separate TMPDIR for `host`, so that other supervisors cannot
    /// see its file lock.
    #[track_caller]
    pub fn start_supervisor_on_host(&self, host: &str, flags: &str) -> ChildProcess {
        fs::create_dir_all(self.get_path(host)).unwrap();
        let mut command = self.build_cli_command(&format!("work {flags} -- ./test-worker"));
        command.env("TMPDIR", self.get_path(host));
        let process = self.spawn_process(command);
        process.wait_for_log("pool ");
        process
    }

    #[track_caller]
    pub fn run_command(&self, command: Command) -> CommandOutput {
        self.capture_command_output(command, ChildProcess::wait_for_exit_code)
    }

    /// Runs `command` without `WAIT_TIMEOUT`, for a tool that has its own timeouts.
    pub fn run_without_timeout(&self, command: Command) -> CommandOutput {
        self.capture_command_output(command, |process| {
            process.child.wait().unwrap().code().unwrap()
        })
    }

    #[track_caller]
    fn capture_command_output(
        &self,
        mut command: Command,
        wait: fn(&mut ChildProcess) -> i32,
    ) -> CommandOutput {
        let [stdout, stderr] = ["stdout.txt", "stderr.txt"];
        command.stdout(File::create(self.get_path(stdout)).unwrap());
        command.stderr(File::create(self.get_path(stderr)).unwrap());
        let code = wait(&mut ChildProcess {
            child: command.spawn().unwrap(),
            log_path: self.get_path(stderr),
        });
        let output =
            CommandOutput { code, stdout: self.read_file(stdout), stderr: self.read_file(stderr) };
        assert!(!output.stderr.contains("panicked at supervisor"), "{}", output.stderr);
        output
    }

    #[track_caller]
    pub fn run_cli(&self, arguments: &str) -> CommandOutput {
        self.run_command(self.build_cli_command(arguments))
    }

    /// Asserts that the command exits with `code`, and returns its standard output.
    #[track_caller]
    pub fn assert_exit_code(&self, code: i32, arguments: &str) -> String {
        let output = self.run_cli(arguments);
        assert_eq!(output.code, code, "{arguments}\n{}{}", output.stdout, output.stderr);
        output.stdout
    }

    #[track_caller]
    pub fn run_successfully(&self, arguments: &str) -> String {
        self.assert_exit_code(0, arguments)
    }

    /// Asserts that the command exits with `code`, and that its standard error contains
    /// `expected_error`.
    #[track_caller]
    pub fn assert_command_fails(&self, code: i32, arguments: &str, expected_error: &str) {
        self.assert_exit_code(code, arguments);
        assert_contains(&self.read_file("stderr.txt"), expected_error);
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_successfully(&format!("--json {arguments}"))).unwrap()
    }

    pub fn is_remote(&self) -> bool {
        self.api.is_some()
    }

    #[track_caller]
    pub fn create_token(&self, flags: &str) -> String {
        let output =
            self.run_command(self.build_shell_command(&format!("shiftboss token add {flags}")));
        assert_eq!(output.code, 0, "{}", output.stderr);
        output.stdout.trim().into()
    }

    /// Starts `command`, which is `serve` or `work --serve` with `{}` in place of the port flag.
    /// Deletes the audit record of the admin token's creation.
    #[track_caller]
    pub fn start_api_server(&self, command: &str) -> ApiServer {
        let token = self.create_token("test@api --role admin");
        self.connect_sql().run_sql("DELETE FROM shiftboss_audit");
        let process =
            self.spawn_process(self.build_shell_command(&format!(
                "exec shiftboss {}",
                command.replace("{}", "--port 0")
            )));
        let url = wait_for_value("the server's address", || {
            Some(process.read_log().split_once("serving ")?.1.split_once("/\n")?.0.into())
        });
        ApiServer { url, token, process }
    }

    /// Returns the server for the command in `arguments`, or `None` if it uses the database directly.
    fn find_api_server(&self, arguments: &str) -> Option<&ApiServer> {
        let command = format!("{} ", arguments.trim_start_matches("--json "));
        let is_local = LOCAL_COMMANDS.iter().any(|prefix| command.starts_with(prefix))
            || ["--database", "--help"].iter().any(|flag| command.contains(flag));
        Some(
            self.api
                .as_ref()
                .filter(|_| !is_local)?
                .get_or_init(|| self.start_api_server("serve {}")),
        )
    }

    pub fn read_execution_log(&self) -> Vec<LogEntry> {
        execution_log::parse_entries(&self.read_file(execution_log::FILE_NAME))
    }

    /// Returns the attempts that overlapped another attempt of the same job, or exceeded their limit.
    pub fn list_violations(&self) -> Vec<LogEntry> {
        self.read_execution_log()
            .into_iter()
            .filter(|entry| ["overlap", "excess"].contains(&&*entry.event))
            .collect()
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let violations = self.list_violations();
            return assert!(
                violations.is_empty() || self.expects_violations.get(),
                "{violations:?}"
            );
        }
        for name in (0..self.process_count.get()).rev().take(4).map(|index| format!("{index}.log"))
        {
            let log = self.read_file(&name);
            let lines: Vec<_> = log.lines().map(|line| format!("{line:.300}")).collect();
            eprintln!("--- {name}\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}
