//! The conformance suite that every language's library runs against the real binary.

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use crate::support::*;

#[derive(Clone, Copy)]
struct Language {
    name: &'static str,
    has_slots: bool,
    /// The prerequisites of its workers, and of its database drivers.
    prerequisites: [Option<Prerequisite>; 2],
}

const WORDPRESS: &str = "target/wordpress/usr/share/wordpress/wp-includes";

const LANGUAGES: [Language; 4] = [
    Language { name: "rust", has_slots: true, prerequisites: [None, None] },
    Language { name: "python", has_slots: true, prerequisites: [None, Some(PYTHON_DRIVERS)] },
    Language { name: "node", has_slots: true, prerequisites: [Some(NODE); 2] },
    Language { name: "php", has_slots: false, prerequisites: [Some(PHP); 2] },
];

type Test = fn(&TestEnvironment);

macro_rules! name_tests {
    ($($test:ident),* $(,)?) => { [$((stringify!($test), $test as Test)),*] };
}

pub fn list_trials() -> Vec<Trial> {
    let common_tests = name_tests![
        round_trips_payloads,
        records_every_attempt_outcome,
        applies_announced_settings,
        stops_job_on_timeout_and_cancel,
        finishes_job_on_shutdown,
    ];
    let sequential_tests =
        name_tests![skips_pipelined_job_after_start_deadline, runs_handler_inline];
    let concurrent_tests =
        name_tests![runs_hundreds_of_jobs_in_one_process, counts_crash_only_against_crashing_job];
    let mut trials = Vec::new();
    for language in LANGUAGES {
        let mut add_trials = |kind: &'static str, db: Db, prerequisite, tests: &[(&str, Test)]| {
            for &(test_name, run_test) in tests {
                let name = format!(
                    "libraries::conformance::{test_name}::{}::{kind}::{}",
                    language.name,
                    db.as_str()
                );
                trials.push(build_trial(name, db, prerequisite, move |env| {
                    install_fixture(env, language.name, kind);
                    run_test(env);
                }));
            }
        };
        add_trials(
            "worker",
            Db::Sqlite,
            language.prerequisites[0],
            &[&common_tests[..], &sequential_tests].concat(),
        );
        if language.has_slots {
            add_trials(
                "async-worker",
                Db::Sqlite,
                language.prerequisites[0],
                &[&common_tests[..], &concurrent_tests].concat(),
            );
        }
        if language.name != "rust" {
            add_trials(
                "worker",
                Db::Sqlite,
                language.prerequisites[0],
                &name_tests![enqueues_reads_and_mutates_through_api],
            );
        }
        for db in ALL_DATABASES {
            add_trials(
                "worker",
                db,
                language.prerequisites[usize::from(db != Db::Sqlite)],
                &name_tests![creates_jobs_only_on_commit],
            );
        }
    }
    let prerequisite =
        Prerequisite::from_package("WordPress", "test -e target/wordpress && php --ri mysqli");
    trials.push(build_trial(
        "libraries::conformance::creates_jobs_only_on_commit::wordpress".into(),
        Db::Mysql,
        Some(prerequisite),
        |env| {
            install_fixture(env, "php", "worker");
            env.write_script(
                "produce",
                &format!(
                    "exec ./fixture produce \"$1\" '{}'",
                    get_repository_root().join(WORDPRESS).display()
                ),
            );
            creates_jobs_only_on_commit(env);
        },
    ));
    trials
}

/// Writes the scripts `fixture`, `worker` and `produce`.
fn install_fixture(env: &TestEnvironment, language: &str, kind: &str) {
    let root = get_repository_root().display();
    let program = match language {
        "rust" => format!(
            "'{}' {}",
            std::env::current_exe().unwrap().display(),
            library_fixture::ARGUMENT
        ),
        "python" => format!("{} '{root}/tests/libraries/fixture.py'", get_python_command()),
        "node" => format!("node '{root}/tests/libraries/fixture.mjs'"),
        _ => format!("php '{root}/tests/libraries/fixture.php'"),
    };
    env.write_script("fixture", &format!("exec {program} \"$@\""));
    env.write_script("worker", &format!("exec ./fixture {kind}"));
    env.write_script("produce", "exec ./fixture produce \"$1\"");
}

#[track_caller]
fn wait_for_start(env: &TestEnvironment, id: i64) {
    wait_until("the job to start", || env.get_path(&format!("started-{id}")).exists());
}

fn round_trips_payloads(env: &TestEnvironment) {
    let large = format!("\"{}\"", r#"é\"🚀 12345678901234567890 "#.repeat(150_000));
    let payloads = [
        r#"{"z":"é🚀\u0000\n","a":[9007199254740993,-9223372036854775807,0.1,true,null]}"#,
        r#""9007199254740993""#,
        &large,
    ];
    env.write_file("jobs.jsonl", payloads.join("\n"));
    env.run_successfully("dispatch echo --from jobs.jsonl");
    // A payload that a language cannot decode must not crash the worker.
    env.write_file("jobs.jsonl", format!("\"\\ud800\"\n{}", "9".repeat(5000)));
    env.run_successfully("dispatch echo --from jobs.jsonl");
    env.run_successfully("work --stop-when-empty -- ./worker");
    for (id, payload) in (1..).zip(payloads) {
        assert!(
            env.run_successfully(&format!("inspect {id} --json"))
                .contains(&format!(r#""result":{payload},"#)),
            "job {id}"
        );
    }
    for job in env.run_json("list --limit 2").as_array().unwrap() {
        assert!(job["status"] == "completed" || job["error"]["type"] == "invalid_payload", "{job}");
    }
}

fn records_every_attempt_outcome(env: &TestEnvironment) {
    let steps = ["log", "raise", "permanent", "retry", "resume", "unencodable", "follow"];
    let [log_id, raise_id, permanent_id, retry_id, resume_id, unencodable_id, parent_id] =
        steps.map(|step| env.dispatch_job("act", json!({ "do": step })));
    env.assert_exit_code(3, "flush --concurrency 1 -- ./worker");
    let output = env.get_job(log_id)["attempts"][0]["output"].take();
    assert_contains(output.as_str().unwrap(), "logged\n");
    assert_contains(output.as_str().unwrap(), r#"{"type":"fail"}"#);
    assert_eq!(env.get_outcomes(log_id), "completed");

    let error = env.wait_for_status(raise_id, "failed")["error"].take();
    let message = error["message"].as_str().unwrap();
    assert!(
        error["type"] == "Scripted"
            && message.starts_with("naïve \u{fffd}")
            && message.ends_with(" 🚀"),
        "{error}"
    );
    assert!(error["trace"].as_str().is_none_or(|trace| trace.contains("fixture.")), "{error}");
    assert_eq!(env.wait_for_status(permanent_id, "buried")["error"]["message"], "unrecoverable");
    let retried_job = env.get_job(retry_id);
    assert_eq!(
        (parse_epoch_seconds(&retried_job["due_at"])
            - parse_epoch_seconds(&retried_job["attempts"][0]["finished_at"]))
        .round(),
        7200.0
    );
    assert_eq!(
        (&*env.get_outcomes(resume_id), &env.get_job(resume_id)["result"]),
        ("snoozed completed", &json!({ "done": 7 }))
    );
    assert_eq!(
        env.wait_for_status(unencodable_id, "completed")["attempts"][0]["error"]["type"],
        "invalid_result"
    );

    let child = env.get_job(parent_id + 1);
    assert_eq!((&child["payload"], &child["priority"]), (&json!({ "from": parent_id }), &json!(3)));
    assert_eq!((env.count_jobs("delayed"), &child["settings"]["max_attempts"]), (1, &json!(9)));
}

fn applies_announced_settings(env: &TestEnvironment) {
    let handlers = env.run_json("discover -- ./worker");
    assert!(
        handlers
            .as_array()
            .unwrap()
            .iter()
            .any(|entry| entry["handler"] == "tuned" && entry["settings"]["max_attempts"] == 2)
    );
    env.run_successfully("flush -- ./worker");
    let id = env.dispatch_job("tuned", json!({ "number": 5 }));
    env.assert_exit_code(3, "flush -- ./worker");
    assert_eq!(
        (&*env.get_outcomes(id), &env.get_job(id)["queue"]),
        ("failed failed", &json!("tuned"))
    );
    let hook_result =
        env.get_job(env.run_json("list --handler echo")[0]["id"].as_i64().unwrap())["result"]
            .take();
    let fields = [
        &hook_result["job"]["id"],
        &hook_result["job"]["payload"]["number"],
        &hook_result["error"]["type"],
    ];
    assert_eq!(fields, [&json!(id), &json!(5), &json!("Scripted")]);
}

fn stops_job_on_timeout_and_cancel(env: &TestEnvironment) {
    let timeout_id =
        env.dispatch_job("wait --timeout 300ms --max-attempts 1", json!({ "ms": 600_000 }));
    let cancelled_id = env.dispatch_job("wait", json!({ "ms": 600_000 }));
    let mut supervisor = env.start_cli("work -- ./worker");
    env.wait_for_status(timeout_id, "buried");
    wait_for_start(env, cancelled_id);
    env.run_successfully(&format!("cancel {cancelled_id}"));
    env.wait_for_status(cancelled_id, "cancelled");
    assert_eq!(
        [env.get_outcomes(timeout_id), env.get_outcomes(cancelled_id)],
        ["timeout", "cancelled"]
    );
    supervisor.stop_gracefully();
}

fn finishes_job_on_shutdown(env: &TestEnvironment) {
    let id = env.dispatch_job("wait", json!({ "ms": 700 }));
    let mut supervisor = env.start_cli("work -- ./worker");
    wait_for_start(env, id);
    supervisor.send_signal(Signal::SIGTERM);
    assert_eq!((supervisor.wait_for_exit_code(), &*env.get_outcomes(id)), (0, "completed"));
    assert!(!supervisor.read_log().contains("[default "), "the worker must exit without output");
}

fn skips_pipelined_job_after_start_deadline(env: &TestEnvironment) {
    let format_job = |seq, start_by: u64| {
        format!(
            r#"{{"type":"job","seq":{seq},"id":{seq},"attempt":1,"handler":"wait","queue":"q","payload":{{"ms":0}},"start_by":{start_by}}}"#
        )
    };
    env.write_file("messages", format!("{}\n{}\n", format_job(1, 1), format_job(2, 1 << 52)));
    let responses = env
        .run_command(
            env.build_shell_command("cat messages | SHIFTBOSS_WORKER=w ./worker 3<&0 4>&1 | cat"),
        )
        .stdout;
    let responses: Vec<Value> = responses.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!([0, 1, 2].map(|index| &responses[index]["type"]), ["ready", "skip", "done"]);
    assert!(!env.get_path("started-1").exists());
    let now = shiftboss_shared::model::Moment::now().0 as f64;
    assert!((now - 60e6..now).contains(&responses[0]["clock"].as_f64().unwrap()));
}

fn runs_handler_inline(env: &TestEnvironment) {
    assert_contains(
        &env.run_command(env.build_shell_command("./fixture inline")).stdout,
        " logged echo 7",
    );
    let output = env.run_command(env.build_shell_command("./worker"));
    assert_eq!(output.code, 2);
    assert_contains(&output.stderr, "start it with `shiftboss work -- ");
}

fn runs_hundreds_of_jobs_in_one_process(env: &TestEnvironment) {
    env.dispatch_jobs(301, "wait", json!({ "ms": 600_000 }));
    let mut supervisor = env.start_cli("work --concurrency 300 -- ./worker");
    (1..=300).for_each(|id| wait_for_start(env, id));
    assert!(!env.get_path("started-301").exists());
    env.run_successfully("cancel 7");
    wait_for_start(env, 301);
    assert_eq!(
        env.connect_sql().run_sql("SELECT job_id, outcome FROM shiftboss_attempts"),
        ["7|cancelled"]
    );
    supervisor.kill_process();
}

fn counts_crash_only_against_crashing_job(env: &TestEnvironment) {
    env.dispatch_jobs(3, "wait --max-attempts 1", json!({ "ms": 500 }));
    let crashing_id = env.dispatch_job("act --max-attempts 1", json!({ "do": "crash" }));
    env.assert_exit_code(3, "flush -- ./worker");
    // Each round of bisection interrupts the job once more.
    let outcomes = env.get_outcomes(crashing_id).replace("interrupted interrupted", "interrupted");
    assert_eq!((env.count_jobs("completed"), &*outcomes), (3, "interrupted crashed"));
}

fn creates_jobs_only_on_commit(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let output = env.run_command(env.build_shell_command("./produce \"$SHIFTBOSS_DATABASE\""));
    let receipts: Vec<&str> = output.stdout.split_whitespace().collect();
    assert_eq!(receipts.len(), 1202, "{}{}", output.stdout, output.stderr);
    env.define_workflow("w", "", &["wait_for = ['x', 'y']", "run = 'keep'"]);
    env.run_successfully("flush -- ./worker");
    assert_eq!(
        (env.count_jobs("completed"), env.count_jobs("delayed"), env.count_jobs("buried")),
        (1202, 1, 0)
    );
    assert_eq!(get_column(&env.run_json("workflow list"), "status"), json!(["completed"]));
    assert_eq!(env.run_successfully("workflow artifact 1 1"), r#"{"n":1,"x":2,"y":{"k":3}}"#);

    let get_receipt_job = |index: usize| env.run_json(&format!("inspect {}", receipts[index]));
    assert_eq!(get_receipt_job(0)["result"], json!({ "text": "é🚀 ' %s ? \\", "big": i64::MAX }));
    for index in [2, 501, 502, 1201] {
        assert_eq!(get_receipt_job(index)["payload"], json!([index - 2]));
    }
    let job_with_options = get_receipt_job(1);
    let fields = ["queue", "priority", "payload", "due_at", "expires_at", "settings"]
        .map(|name| &job_with_options[name]);
    let settings = json!({ "max_attempts": 7, "timeout": 300.0, "backoff": [1.0, 2.0], "key": "k", "unique_key": "u", "cost": 2 });
    let (due, expiry) = ("2087-01-01T00:00:00.000000Z", "2087-01-02T00:00:00.000000Z");
    assert_eq!(json!(fields), json!(["q", -3, {}, due, expiry, settings]));
    assert_eq!(
        env.run_json("dispatch echo --queue q --idempotency-key i")["id"],
        job_with_options["id"]
    );
}

fn enqueues_reads_and_mutates_through_api(env: &TestEnvironment) {
    env.dispatch_jobs(250, "act --queue dead", json!({ "permanent": true }));
    env.assert_exit_code(3, "flush --queue dead -- ./test-worker");
    let (api, mut command) =
        (env.start_api_server("serve {} --base-path /p"), env.build_program_command("./fixture"));
    command
        .arg("client")
        .env("SHIFTBOSS_SERVER", format!("{}/", api.url))
        .env("SHIFTBOSS_TOKEN", &api.token);
    let output = env.run_command(command);
    let expected = format!("251 252 253 3 {} 2 248\n404 there is no job 999\n", i64::MAX);
    assert_eq!(output.stdout, expected, "{}", output.stderr);
    assert_eq!(["pending", "delayed", "buried"].map(|status| env.count_jobs(status)), [4, 1, 0]);
    assert_eq!(env.get_job(251)["payload"]["text"], "é🚀");
}
