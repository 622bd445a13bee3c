//! A database server with TLS, and a comparison of Shiftboss with the database's own client.

use std::fs;

use crate::support::*;

pub const TOOLS: Prerequisite = Prerequisite::from_package(
    "openssl, faketime, and the psql and mysql that .ci/setup installs",
    "which openssl faketime target/servers/postgresql/bin/psql target/servers/mysql-9/bin/mysql",
);

/// The expected result of connecting with a combination of settings.
#[derive(Debug, Clone, Copy)]
pub enum Outcome {
    Accepted,
    /// Both clients reject the connection, and Shiftboss's error contains this text.
    Rejected(&'static str),
    /// Only Shiftboss rejects the connection, because the reference client ignores a parameter.
    RejectedOnlyByShiftboss(&'static str),
}

pub struct TlsServer<'a> {
    env: &'a TestEnvironment,
    pub server: DatabaseServer,
    /// Opened before any certificate that its driver would reject is installed.
    pub admin: SqlConnection,
    pub database: String,
}

impl<'a> TlsServer<'a> {
    /// Starts with the certificate `server`, which `root` issued for 127.0.0.1, and a migrated store.
    pub fn start_with_migrated_store(env: &'a TestEnvironment) -> Self {
        let mut script = env.build_program_command("sh");
        script.arg(get_repository_root().join("tests/suite/store/tls/certificates.sh"));
        let output = script.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut server = DatabaseServer::new(env.db);
        copy_certificate(env, &server, "server");
        let directory = server.directory.path().to_str().unwrap().to_owned();
        // MySQL loads only a certificate that its own CA file verifies.
        let authorities = env.read_file("root.pem") + &env.read_file("public.pem");
        fs::write(format!("{directory}/ca.pem"), authorities).unwrap();
        let flags = match env.db {
            Db::Mysql => "--ssl-cert=@/cert.pem --ssl-key=@/key.pem --ssl-ca=@/ca.pem",
            _ => {
                "--ssl=on --ssl_cert_file=@/cert.pem --ssl_key_file=@/key.pem --ssl_ca_file=@/ca.pem --unix_socket_directories=@"
            }
        };
        server.flags = flags.split(' ').map(|flag| flag.replace('@', &directory)).collect();
        server.start_process();
        let url = server.create_database();
        let admin = SqlConnection::try_connect(env.db, &url).unwrap();
        let database = url.rsplit('/').next().unwrap().into();
        env.set_database_url(url);
        env.run_successfully("migrate");
        Self { env, server, admin, database }
    }

    pub fn install_certificate(&mut self, name: &str) {
        copy_certificate(self.env, &self.server, name);
        self.reload_configuration();
    }

    pub fn reload_configuration(&mut self) {
        if self.env.db == Db::Mysql {
            self.admin.run_sql(if DatabaseServer::is_mariadb() {
                "FLUSH SSL"
            } else {
                "ALTER INSTANCE RELOAD TLS"
            });
            return;
        }
        // The postmaster signals the backends, and then reloads its files before it accepts again.
        let previous_time = self.admin.run_sql("SELECT pg_conf_load_time()");
        self.admin.run_sql("SELECT pg_reload_conf()");
        wait_until("the reload", || {
            self.admin.run_sql("SELECT pg_conf_load_time()") != previous_time
        });
    }

    /// Runs both clients. `settings` are `key=value` words: an upper-case key is an environment
    /// variable, and any other is a parameter. The system's only root is `public`.
    #[track_caller]
    pub fn assert_outcome(&self, settings: &str, expected: Outcome) {
        let (env, port, database) = (self.env, self.server.port, &self.database);
        let pairs = settings.split_whitespace().map(|word| word.split_once('=').unwrap());
        let (variables, parameters): (Vec<_>, Vec<_>) =
            pairs.partition(|(key, _)| key.starts_with(char::is_uppercase));
        let parameters =
            Vec::from_iter(parameters.iter().map(|(key, value)| format!("{key}={value}")));
        let url = format!("{}?{}", env.get_database_url(), parameters.join("&"));
        let programs = get_repository_root().join("target/servers");
        let mut reference = match env.db {
            Db::Mysql => {
                env.build_program_command(programs.join("mysql-9/bin/mysql").to_str().unwrap())
            }
            _ => env.build_program_command(programs.join("postgresql/bin/psql").to_str().unwrap()),
        };
        if env.db == Db::Mysql {
            reference.args(["--no-defaults", "--protocol=tcp", "--user=root", "--host=127.0.0.1"]);
            reference.args(parameters.iter().map(|parameter| format!("--{parameter}")));
            reference.args([&format!("--port={port}"), "--execute=SELECT 1", database]);
        } else {
            reference.args(["--no-password", "--command=SELECT 1", &url]);
        }
        let mut shiftboss = env.build_program_command(BINARY);
        shiftboss.args(["status", "--database", &url]);
        let [reference, actual] = [reference, shiftboss].map(|mut command| {
            command
                .env("HOME", env.get_directory())
                .env("SSL_CERT_FILE", env.get_path("public.pem"));
            command.env("SSL_CERT_DIR", env.get_path("no-such-directory")).envs(variables.clone());
            env.run_command(command)
        });
        let (acceptances, cause) = match expected {
            Outcome::Accepted => ([true, true], ""),
            Outcome::Rejected(cause) => ([false, false], cause),
            Outcome::RejectedOnlyByShiftboss(cause) => ([true, false], cause),
        };
        assert!(
            [reference.code == 0, actual.code == 0] == acceptances && actual.stderr.contains(cause),
            "{settings}: expected {expected:?}\nreference client: {}\nshiftboss: {}",
            reference.stderr,
            actual.stderr
        );
    }

    #[track_caller]
    pub fn assert_outcomes(&self, cases: &[(&str, Outcome)]) {
        for (settings, expected) in cases {
            self.assert_outcome(settings, *expected);
        }
    }
}

fn copy_certificate(env: &TestEnvironment, server: &DatabaseServer, name: &str) {
    for (extension, target) in [("pem", "cert.pem"), ("key", "key.pem")] {
        let target = server.directory.path().join(target);
        fs::copy(env.get_path(&format!("{name}.{extension}")), &target).unwrap();
        server.transfer_ownership(&target);
    }
}
