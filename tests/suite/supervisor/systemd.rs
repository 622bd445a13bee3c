//! Runs the shipped units under a real systemd manager in separate namespaces.

use crate::support::*;

register_tests! {
    SQLITE => [
        passes_unit_verification if Prerequisite::from_package("systemd-analyze", "systemd-analyze --version"),
        starts_reloads_and_stops_service if MANAGER,
        restarts_hung_supervisor_by_watchdog if MANAGER,
        extends_start_timeout_for_slow_migration_and_boot if MANAGER,
        runs_jobs_from_template_and_timer if MANAGER,
    ],
}

const MANAGER: Prerequisite = Prerequisite::from_host(
    "root, systemd, namespaces and a writable cgroup2",
    "test -x /lib/systemd/systemd && unshare --mount --cgroup --pid --fork true \
     && test -w \"$(findmnt -nft cgroup2 -o TARGET)/cgroup.procs\"",
);
const UNITS: [&str; 4] =
    ["shiftboss.service", "shiftboss@.service", "shiftboss-flush.service", "shiftboss-flush.timer"];

/// Copies the units, changing only their paths, user and timeouts.
fn install_units(env: &TestEnvironment, binary: &str) {
    for name in UNITS {
        let unit =
            std::fs::read_to_string(get_repository_root().join("systemd").join(name)).unwrap();
        let unit = unit
            .replace("/usr/local/bin/shiftboss", binary)
            .replace("/etc/shiftboss", "/run/test")
            .replace("User=shiftboss\nGroup=shiftboss", "Environment=TEST_DIRECTORY=/run/test")
            .replace("WatchdogSec=60", "WatchdogSec=3")
            .replace("TimeoutStopSec=45", "TimeoutStopSec=2")
            .replace("Type=notify", "Type=notify\nTimeoutStartSec=3")
            .replace("minutely", "*:*:*");
        env.write_file(&format!("config/systemd/user/{name}"), unit);
    }
}

struct Manager<'a> {
    env: &'a TestEnvironment,
    outer_process: ChildProcess,
    /// PID 1 of the namespace. Killing it kills every other process there.
    init_pid: i32,
}

impl<'a> Manager<'a> {
    fn start_in_namespaces(env: &'a TestEnvironment) -> Self {
        install_units(env, "/run/programs/shiftboss");
        env.write_script(
            "test-worker",
            &format!("exec /run/programs/suite {}", scripted_worker::ARGUMENT),
        );
        env.write_config("[pools.app]\nworker = ['./test-worker']\nworkers = 2");
        env.run_successfully("migrate");
        env.write_script(
            "outer",
            r#"own=$(findmnt -nft cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)
            group=$own/$(basename "$TEST_DIRECTORY")
            mkdir "$group"
            sh -c 'echo $$ > "$0/cgroup.procs"
                   exec unshare --mount --cgroup --pid --fork --kill-child --mount-proc ./inner' "$group"
            find "$group" -depth -type d -delete"#,
        );
        env.write_script(
            "inner",
            r#"set -e
            mount -t tmpfs none /run
            mkdir -p /run/test /run/systemd/system /run/user/0
            ln -s /run/user/0/systemd/inaccessible /run/systemd/
            mount --bind "$TEST_DIRECTORY" /run/test
# PrivateTmp would hide these if the checkout is in the temporary directory.
mkdir /run/programs
touch /run/programs/shiftboss /run/programs/suite
mount --bind "$BINARY" /run/programs/shiftboss
mount --bind "$SUITE" /run/programs/suite
            mount -t cgroup2 none /sys/fs/cgroup
            export XDG_RUNTIME_DIR=/run/user/0 XDG_CONFIG_HOME=/run/test/config HOME=/run/test
            /lib/systemd/systemd --user --log-target=console & wait"#,
        );
        let mut command = env.build_program_command("./outer");
        command.env("BINARY", BINARY).env("SUITE", std::env::current_exe().unwrap());
        let outer_process = env.spawn_process(command);
        let init_pid = wait_for_value("the namespaces", || {
            outer_process
                .list_descendants()
                .iter()
                .find(|stat| stat.comm == "inner")
                .map(|stat| stat.pid)
        });
        let manager = Self { env, outer_process, init_pid };
        wait_until("the manager", || manager.run_systemctl("is-system-running").0);
        manager
    }

    fn run_systemctl(&self, arguments: &str) -> (bool, String) {
        let line = format!(
            "XDG_RUNTIME_DIR=/run/user/0 nsenter -t {} --mount --pid systemctl --user {arguments}",
            self.init_pid
        );
        let output = self.env.run_command(self.env.build_shell_command(&line));
        (output.code == 0, output.stdout + &output.stderr)
    }

    #[track_caller]
    fn run_successfully(&self, arguments: &str) -> String {
        let (succeeded, output) = self.run_systemctl(arguments);
        assert!(succeeded, "systemctl {arguments}: {output}");
        output.trim().into()
    }

    fn get_property(&self, name: &str) -> String {
        self.run_successfully(&format!("show shiftboss --value --property {name}"))
    }
}

impl Drop for Manager<'_> {
    fn drop(&mut self) {
        send_signal(self.init_pid, nix::sys::signal::Signal::SIGKILL);
        self.outer_process.wait_for_exit();
    }
}

fn passes_unit_verification(env: &TestEnvironment) {
    install_units(env, BINARY);
    let units = UNITS.map(|name| name.replace('@', "@mail")).join(" ./");
    let line = format!("cd config/systemd/user && systemd-analyze verify ./{units}");
    let output = env.run_command(env.build_shell_command(&line));
    let warnings: Vec<_> =
        output.stderr.lines().filter(|line| line.contains("shiftboss")).collect();
    assert_eq!((output.code, warnings), (0, vec![]));
}

fn starts_reloads_and_stops_service(env: &TestEnvironment) {
    let manager = Manager::start_in_namespaces(env);
    manager.run_successfully("start shiftboss");
    assert_eq!(manager.get_property("OOMPolicy"), "continue");
    let supervisor = manager.get_property("MainPID");
    let id = env.dispatch_job("act", json!({ "gate": "go" }));
    wait_until("the status text", || {
        manager.get_property("StatusText").contains("app: 1 of 2 busy")
    });

    manager.run_successfully("reload shiftboss");
    env.wait_for_pool("the second generation", |pool| pool["generation"] == 2);
    env.write_config("[pools.app]\nworker = ['false']");
    assert!(!manager.run_systemctl("reload shiftboss").0);
    assert_eq!(manager.get_property("MainPID"), supervisor);

    // The job runs longer than both the stop timeout and the watchdog timeout.
    manager.run_successfully("stop --no-block shiftboss");
    wait_until("the stop to begin", || manager.get_property("ActiveState") == "deactivating");
    assert_holds_for(Duration::from_secs(4), "the supervisor is draining", || {
        manager.get_property("MainPID") == supervisor
    });
    env.open_gate("go");
    wait_until("the stop to end", || manager.get_property("ActiveState") == "inactive");
    assert_eq!([manager.get_property("Result"), env.get_outcomes(id)], ["success", "completed"]);
}

fn restarts_hung_supervisor_by_watchdog(env: &TestEnvironment) {
    let manager = Manager::start_in_namespaces(env);
    let id = env.dispatch_job("act", json!({ "gate": "never", "first_attempts": 1 }));
    manager.run_successfully("start shiftboss");
    env.wait_for_starts(1);
    manager.run_successfully("kill --kill-who=main --signal=STOP shiftboss");
    env.wait_for_status(id, "completed");
    assert_eq!([manager.get_property("NRestarts"), env.get_outcomes(id)], ["1", "lost completed"]);
}

fn runs_jobs_from_template_and_timer(env: &TestEnvironment) {
    let manager = Manager::start_in_namespaces(env);
    env.write_file("mail.toml", "[pools.mail]\nworker = ['./test-worker']\nqueues = ['mail']");
    manager.run_successfully("start shiftboss@mail shiftboss-flush.timer");
    env.wait_for_status(env.dispatch_job("act --queue mail", json!({})), "completed");
    for _ in 0..2 {
        env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    }
}

fn extends_start_timeout_for_slow_migration_and_boot(env: &TestEnvironment) {
    let manager = Manager::start_in_namespaces(env);
    env.write_script("slow", "while [ ! -e boot.gate ]; do sleep 0.1; done; exec ./test-worker");
    env.write_config("[pools.app]\nworker = ['./slow']");
    // The store has an older format, and an external lock blocks its migration.
    let mut external_connection = env.connect_sql();
    external_connection.run_sql(
        "DELETE FROM shiftboss_migrations WHERE format = 2; DROP TABLE shiftboss_declarations;
         ALTER TABLE shiftboss_jobs DROP explicit_queue; ALTER TABLE shiftboss_jobs DROP branch;
         ALTER TABLE shiftboss_receipts DROP size; BEGIN IMMEDIATE",
    );
    manager.run_successfully("start --no-block shiftboss");
    let pid = wait_for_value("the supervisor", || {
        Some(manager.get_property("MainPID")).filter(|pid| pid != "0")
    });
    assert_holds_for(Duration::from_secs(4), "the supervisor is waiting to migrate", || {
        manager.get_property("MainPID") == pid
    });
    external_connection.run_sql("COMMIT");
    assert_holds_for(Duration::from_secs(1), "the worker is booting", || {
        manager.get_property("ActiveState") == "activating"
    });
    env.open_gate("boot");
    wait_until("the start to end", || manager.get_property("ActiveState") == "active");
    assert_eq!(manager.get_property("MainPID"), pid);
}
