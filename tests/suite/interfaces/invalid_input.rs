//! Invalid input produces a specific error message and the documented exit code, and changes no
//! data.

use crate::support::*;

register_tests! {
    SQLITE => [
        reports_invalid_flags,
        reports_invalid_config_with_line_number,
        rejects_placeholders_in_literal_options,
        reports_invalid_database_without_password,
        creates_no_store_on_read_commands,
        keeps_job_pending_when_worker_program_is_missing,
        escapes_terminal_control_characters_in_job_text,
    ],
}

fn reports_invalid_flags(env: &TestEnvironment) {
    env.write_file("deep.json", "[".repeat(129) + &"]".repeat(129));
    env.write_file("large.json", format!("\"{}\"", "x".repeat(8 << 20)));
    for (arguments, expected_error) in [
        ("work --wokers 3", "--workers"),
        ("work", "[handlers.hello]"),
        ("work --min-workers 2 -- ./test-worker", "--max-workers"),
        ("work --min-workers 5 --max-workers 2 -- ./test-worker", "above the maximum"),
        ("work --workers 1025 -- ./test-worker", "limit of 1024"),
        ("work --workers 0 -- ./test-worker", "at least 1"),
        ("work --pool web -- ./test-worker", "no pool web"),
        ("dispatch act --delay soon", "1h30m"),
        ("dispatch act --at noon", "2025-03-01"),
        ("dispatch act --timeout 0", "none"),
        ("dispatch act --priority 40000", "32767"),
        ("dispatch act --payload '{a:1}'", "not valid JSON"),
        ("dispatch act --payload @nowhere.json", "nowhere.json"),
        ("dispatch act --payload @deep.json", "128"),
        ("dispatch act --payload @large.json", "8 MiB"),
        ("dispatch act --idempotency-key ''", "empty"),
        ("dispatch act --from - --idempotency-key k", "cannot be used with"),
        (&format!("dispatch {}", "h".repeat(201)), "limit of 200"),
        ("dispatch act --table-prefix 'a;b'", "table prefix"),
        ("list --status done", "completed"),
    ] {
        env.assert_command_fails(2, arguments, expected_error);
    }
    assert!(!env.get_path("shiftboss.db").exists());
}

fn reports_invalid_config_with_line_number(env: &TestEnvironment) {
    for (config, expected_error) in [
        ("grace = \"1s\"\nleese = \"5s\"", "line 2: unknown field `leese`"),
        ("[pools.a]\n\nmax_wokers = 3", "line 3: unknown field `max_wokers`"),
        ("[defaults]\ntimeout = \"long\"", "line 2: \"long\" is not a duration"),
        ("[handlers.a]\ncommand = [\"mv\", \"{path}.mp4\"]", "\"sh\", \"{path}\"]"),
        ("[pools.a]\nrecycle = { memory = \"much\" }", "512MiB"),
        ("grace =\u{a0}\"1s\"", "no-break space"),
        ("grace = “1s”", "typographic quotes"),
        ("env_file = \"nowhere.env\"", "nowhere.env"),
        ("[pools.a]\nworker = [\"./test-worker\"]\nenv = { A = \"${UNSET}\" }", "UNSET"),
    ] {
        env.write_config(config);
        env.assert_command_fails(2, "flush", expected_error);
    }
    env.assert_command_fails(2, "status --config nowhere.toml", "nowhere.toml");
}

fn rejects_placeholders_in_literal_options(env: &TestEnvironment) {
    env.write_file("jobs.jsonl", "{\"tenant\":1}");
    for (arguments, option) in [
        ("dispatch act --from jobs.jsonl --key '{tenant}'", "key"),
        ("dispatch act --from jobs.jsonl --queue 'mail-{tenant}'", "queue"),
        ("dispatch act --payload @jobs.jsonl --idempotency-key '{tenant}'", "idempotency_key"),
        ("schedule add act --every 1h --key '{tenant}'", "key"),
        ("schedule add act --every 1h --unique-key 'report-{tenant}'", "unique_key"),
    ] {
        env.assert_command_fails(
            2,
            arguments,
            &format!("`{option}` contains the placeholder {{tenant}}"),
        );
    }
    let id = env.dispatch_job("act --queue '{default}' --key '{tenant}'", json!({}));
    assert_eq!(
        env.get_job(id)["queue"],
        "{default}",
        "braces that match no payload field are literal text"
    );

    for (section, option) in [
        ("[schedules.s]\nhandler = 'act'\nevery = 60", "key"),
        ("[handlers.act]", "queue"),
        ("[handlers.act]", "on_buried"),
        ("[defaults]", "limit"),
        ("[defaults]", "output_dir"),
        ("[pools.app]", "directory"),
        ("", "env_file"),
    ] {
        env.write_config(&format!("{section}\n{option} = '{{tenant}}'"));
        env.assert_command_fails(
            2,
            "status",
            &format!("`{option}` contains the placeholder {{tenant}}"),
        );
    }
}

fn reports_invalid_database_without_password(env: &TestEnvironment) {
    env.write_file("notes.txt", "These are notes, and certainly not a database of any kind.\n");
    let port = find_free_port();
    for (code, database, expected_error) in [
        (2, "redis://user:hunter2@localhost", "\"redis\""),
        (2, "postgres://user:hunter2/x@localhost/db", "percent-encode"),
        (2, "postgres://user:hunter2@localhost/db?sslmod=require", "sslmod"),
        (2, ":memory:", "lose"),
        (1, &format!("postgres://user:hunter2@127.0.0.1:{port}/db"), "server is running"),
        (1, "notes.txt", "not a database"),
        (1, "nowhere/jobs.db", "nowhere/jobs.db"),
    ] {
        env.assert_command_fails(
            code,
            &format!("dispatch act --database '{database}'"),
            expected_error,
        );
        assert!(!env.read_file("stderr.txt").contains("hunter2"));
    }
    assert_contains(&env.read_file("notes.txt"), "These are notes");
}

fn creates_no_store_on_read_commands(env: &TestEnvironment) {
    for command in ["status", "list", "inspect 1", "instances", "migrate --mode validate-only"] {
        env.assert_command_fails(1, command, "no Shiftboss store");
    }
    env.write_config("migrate = \"validate-only\"");
    env.assert_command_fails(1, "dispatch act", "shiftboss migrate");
    assert!(!env.get_path("shiftboss.db").exists());
    env.run_successfully("migrate");
    env.assert_command_fails(1, "inspect 1", "no job 1");
}

fn keeps_job_pending_when_worker_program_is_missing(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({}));
    env.write_file("plain-file", "");
    for command in ["work -- ./nowhere", "flush -- nowhere", "flush -- ./plain-file"] {
        env.assert_command_fails(1, command, "cannot start");
    }
    assert_eq!((env.count_jobs("pending"), &*env.get_outcomes(id)), (1, ""));
}

fn escapes_terminal_control_characters_in_job_text(env: &TestEnvironment) {
    env.write_config("[handlers.say]\ncommand = 'printf \"\\033[2Jgone\\n\"; exit 65'");
    env.dispatch_job("say", json!({ "text": "\u{9b}2J" }));
    let outputs = [
        env.run_cli("flush").stderr,
        env.run_successfully("inspect 1"),
        env.run_successfully("list --with-attempts"),
    ];
    assert_contains(&outputs[1], "[2Jgone");
    assert!(outputs.iter().all(|text| !text.contains(['\x1b', '\u{9b}'])), "{outputs:?}");
}
