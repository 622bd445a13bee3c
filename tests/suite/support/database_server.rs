//! Temporary database servers on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::database::{Db, find_program};
use super::process::send_signal;
use super::sql::SqlConnection;
use super::wait::wait_for_value;

/// The uid and gid of `nobody`. The servers do not run as root.
const UNPRIVILEGED_ID: u32 = 65534;

pub struct DatabaseServer {
    db: Db,
    pub port: u16,
    pub directory: TempDir,
    /// Added to the command line at each start.
    pub flags: Vec<String>,
    process: Option<(i32, JoinHandle<()>)>,
}

static SHARED_SERVERS: Mutex<Vec<DatabaseServer>> = Mutex::new(Vec::new());

/// Creates a database on the shared server, which starts on first use, and returns its URL.
pub(super) fn create_shared_database(db: Db) -> String {
    let mut servers = SHARED_SERVERS.lock();
    if !servers.iter().any(|server| server.db == db) {
        servers.push(DatabaseServer::new(db).into_started());
    }
    servers.iter().find(|server| server.db == db).unwrap().create_database()
}

pub fn stop_shared_servers() {
    SHARED_SERVERS.lock().clear();
}

pub fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl DatabaseServer {
    pub fn new(db: Db) -> Self {
        let directory = tempfile::Builder::new().prefix("shiftboss-server-").tempdir().unwrap();
        let server =
            Self { db, port: find_free_port(), directory, flags: Vec::new(), process: None };
        server.transfer_ownership(server.directory.path());
        let mut init_command = match db {
            Db::Mysql if Self::is_mariadb() => server.build_mysql_command(
                "mariadb-install-db",
                &["--auth-root-authentication-method=normal", "--skip-test-db"],
            ),
            Db::Mysql => server.build_mysql_command("mysqld", &["--initialize-insecure"]),
            _ => server
                .build_command("initdb", &["-Utest", "-EUTF8", "--no-locale", "--no-sync", "data"]),
        };
        assert!(init_command.status().unwrap().success(), "{}", server.read_log());
        server
    }

    fn build_mysql_command(&self, program: &str, flags: &[&str]) -> Command {
        let directory = self.directory.path().display();
        let mut command =
            self.build_command(program, &["--no-defaults", &format!("--datadir={directory}/data")]);
        // No test simulates a power failure, so durability is disabled.
        command.args([
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-flush-method=nosync",
            "--loose-debug-no-sync",
        ]);
        command.args([
            "--innodb-file-per-table=0",
            "--skip-log-bin",
            "--loose-innodb-log-file-size=32M",
        ]);
        command.arg(format!("--tmpdir={directory}")).args(flags);
        command
    }

    pub fn into_started(mut self) -> Self {
        self.start_process();
        self
    }

    /// Returns whether the `mysqld` on PATH is MariaDB.
    pub fn is_mariadb() -> bool {
        let output = Command::new(find_program("mysqld").unwrap()).arg("--version").output();
        String::from_utf8_lossy(&output.unwrap().stdout).contains("MariaDB")
    }

    /// Makes the server's user the owner of `path`.
    pub fn transfer_ownership(&self, path: &Path) {
        if geteuid().is_root() {
            chown(path, Some(UNPRIVILEGED_ID), Some(UNPRIVILEGED_ID)).unwrap();
        }
    }

    /// Returns a command that runs as the server's user, in its directory.
    pub fn build_command(&self, program: &str, flags: &[&str]) -> Command {
        let mut command = Command::new(find_program(program).unwrap());
        command.args(flags);
        let log = File::options().create(true).append(true).open(self.directory.path().join("log"));
        let log = log.unwrap();
        command.current_dir(&self.directory).stdout(log.try_clone().unwrap()).stderr(log);
        if geteuid().is_root() {
            command.uid(UNPRIVILEGED_ID).gid(UNPRIVILEGED_ID);
        }
        command
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub fn start_process(&mut self) {
        let mut command = match self.db {
            Db::Mysql => self.build_mysql_command(
                "mysqld",
                &["--bind-address=127.0.0.1", "--socket=socket", "--loose-mysqlx=0"],
            ),
            _ => self.build_command(
                "postgres",
                &[
                    "-Ddata",
                    "--listen_addresses=127.0.0.1",
                    "--unix_socket_directories=",
                    "--fsync=off",
                ],
            ),
        };
        command.args(["--max_connections=300", &format!("--port={}", self.port)]).args(&self.flags);
        let crash = self.get_crash_signal();
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call.
        unsafe {
            command.pre_exec(move || Ok(prctl::set_pdeathsig(crash)?));
        }
        // The parent-death signal fires when the spawning thread exits, so that thread waits for
        // the server.
        let (pid_sender, pid_receiver) = mpsc::channel();
        let parent = thread::spawn(move || {
            let mut child = command.spawn().unwrap();
            pid_sender.send(child.id() as i32).unwrap();
            child.wait().unwrap();
        });
        let pid = pid_receiver.recv().unwrap();
        wait_for_value("the server to start", || {
            assert!(!parent.is_finished(), "{}", self.read_log());
            SqlConnection::try_connect(self.db, &self.get_admin_url())
        });
        self.process = Some((pid, parent));
    }

    /// Stops the server without a clean shutdown.
    pub fn kill_process(&mut self) {
        if let Some((pid, parent)) = self.process.take() {
            send_signal(pid, self.get_crash_signal());
            parent.join().unwrap();
        }
    }

    fn get_crash_signal(&self) -> Signal {
        if self.db == Db::Mysql { Signal::SIGKILL } else { Signal::SIGQUIT }
    }

    fn format_url(&self, database: &str) -> String {
        let scheme_and_user = if self.db == Db::Mysql { "mysql://root" } else { "postgres://test" };
        format!("{scheme_and_user}@127.0.0.1:{}/{database}", self.port)
    }

    /// Returns the URL of the built-in database, `postgres` or `mysql`.
    fn get_admin_url(&self) -> String {
        self.format_url(self.db.as_str())
    }

    pub fn create_database(&self) -> String {
        let name = format!("test_{:x}", fastrand::u64(..));
        let mut sql = SqlConnection::try_connect(self.db, &self.get_admin_url()).unwrap();
        sql.run_sql(&format!("CREATE DATABASE {name}"));
        self.format_url(&name)
    }
}

impl Drop for DatabaseServer {
    fn drop(&mut self) {
        self.kill_process();
    }
}
