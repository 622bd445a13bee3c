//! Dispatching and listing jobs.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        preserves_payload_text,
        reports_invalid_line_and_enqueues_nothing,
        skips_duplicate_idempotency_keys_on_rerun,
        runs_jobs_in_queue_and_priority_order,
        starts_delayed_job_when_due,
        applies_published_routes_without_config,
        paginates_and_filters_job_list,
    ],
    SQLITE => [
        accepts_bom_crlf_and_nul_separated_files,
        selects_database_in_documented_order,
    ],
}

fn preserves_payload_text(env: &TestEnvironment) {
    let tokens = r#"{"z":9007199254740993,"a":1.500,"a":1e400,"s":"😀 \u0000\ud83d\ude00\/"}"#;
    let large = format!("[\"{}\",0.10]", "é".repeat(5 << 19));
    env.write_file("spaced.json", tokens.replace(',', " ,\r\n\t"));
    env.write_file("large.json", &large);
    // The command saves its input and fails once, so the retry's input is checked too.
    env.write_config(
        "[handlers.keep]\nbackoff = 0\n\
         command = 'cat > got-$SHIFTBOSS_JOB_ID-$SHIFTBOSS_ATTEMPT; test $SHIFTBOSS_ATTEMPT = 2'",
    );
    for (id, (file, expected)) in (1..).zip([("spaced.json", tokens), ("large.json", &large)]) {
        env.run_successfully(&format!("dispatch keep --payload @{file}"));
        env.run_successfully("flush");
        assert!((1..=2).all(|attempt| env.read_file(&format!("got-{id}-{attempt}")) == expected));
        assert!(
            env.run_successfully(&format!("inspect {id} --json"))
                .contains(&format!(":{expected},"))
        );
    }
    env.run_successfully("dispatch echo --payload @spaced.json");
    env.run_successfully("flush -- ./test-worker");
    assert_contains(&env.run_successfully("inspect 3 --json"), &format!("\"result\":{tokens}"));
}

fn reports_invalid_line_and_enqueues_nothing(env: &TestEnvironment) {
    env.write_file("jobs.jsonl", "{}\n".repeat(20_000) + "{oops}\n{}\n");
    env.assert_command_fails(2, "dispatch act --from jobs.jsonl", "line 20001");
    assert_eq!(env.run_json("list"), json!([]));
    assert_eq!(env.count_jobs("pending"), 0);
}

fn skips_duplicate_idempotency_keys_on_rerun(env: &TestEnvironment) {
    let command = "dispatch act --from - --lines path --idempotency-field path < paths";
    env.write_file("paths", "a\nb\nb\n");
    assert_eq!(env.run_json(command), json!({ "added": 2, "skipped": 1 }));
    env.write_file("paths", "a\nb\nc\n");
    assert_eq!(env.run_json(command), json!({ "added": 1, "skipped": 2 }));

    let first = env.run_json("dispatch act --idempotency-key k");
    env.run_cli("flush -- ./test-worker");
    let second = env.run_json("dispatch act --idempotency-key k");
    assert_eq!(second, json!({ "id": first["id"], "deduplicated": true }));
}

fn runs_jobs_in_queue_and_priority_order(env: &TestEnvironment) {
    let job_flags = ["--queue low --priority 9", "", "--priority -1", "--priority 3", ""];
    let ids = job_flags.map(|flags| env.dispatch_job(&format!("act {flags}"), json!({})));
    env.run_successfully("flush --queue default,low -- ./test-worker");
    assert_eq!(env.list_started_ids(), [ids[3], ids[1], ids[4], ids[2], ids[0]]);
}

fn starts_delayed_job_when_due(env: &TestEnvironment) {
    let mut supervisor = env.start_supervisor("");
    let id = env.dispatch_job("act --delay 700ms", json!({}));
    let job = env.wait_for_status(id, "completed");
    assert!(
        parse_epoch_seconds(&job["attempts"][0]["started_at"])
            - parse_epoch_seconds(&job["created_at"])
            >= 0.69
    );
    supervisor.stop_gracefully();
}

fn applies_published_routes_without_config(env: &TestEnvironment) {
    env.write_config("[handlers.act]\nqueue = \"mail\"");
    env.run_successfully("flush -- ./test-worker");
    env.write_config("");
    let id = env.dispatch_job("act", json!({}));
    assert_eq!(env.get_job(id)["queue"], "mail");

    env.write_file("other.toml", "");
    let mut supervisor = env.start_supervisor("--config other.toml");
    supervisor.wait_for_log("no pool serves the queue mail");
    supervisor.stop_gracefully();
}

fn paginates_and_filters_job_list(env: &TestEnvironment) {
    env.dispatch_jobs(60, "act", json!({}));
    env.dispatch_jobs(3, "other --queue q", json!({}));
    let list_ids = |flags: &str| -> Vec<i64> {
        let jobs = env.run_json(&format!("list {flags}"));
        jobs.as_array().unwrap().iter().map(|job| job["id"].as_i64().unwrap()).collect()
    };
    assert_eq!(list_ids("").len(), 50);
    assert_contains(&env.read_file("stderr.txt"), "--cursor 14");
    assert_eq!(list_ids("--cursor 14"), Vec::from_iter((1..14).rev()));
    assert_eq!(list_ids("--all").len(), 63);
    assert_eq!(list_ids("--handler act --offset 1 --limit 2"), [59, 58]);
    assert_eq!(list_ids("--queue q --status pending"), [63, 62, 61]);
    assert_eq!(list_ids("--queue q --handler act"), [0; 0]);
}

fn accepts_bom_crlf_and_nul_separated_files(env: &TestEnvironment) {
    let files: [(&str, &[u8]); 5] = [
        ("", b"{\"p\":\"a b\"}\n{\"p\":\"c\"}\n"),
        ("", b"\xef\xbb\xbf{\"p\": \"a b\"}\r\n\r\n{\"p\":\"c\"}"),
        ("--lines p", b"a b\nc\n"),
        ("--lines p", b"\xef\xbb\xbfa b\r\n\r\nc"),
        ("--lines p -0", b"a b\0c\0"),
    ];
    for (index, (flags, content)) in (0..).zip(files) {
        env.write_file("input", content);
        env.run_successfully(&format!("dispatch act --from input {flags}"));
        let payloads = [1, 2].map(|line| env.get_job(2 * index + line)["payload"].take());
        assert_eq!(payloads, [json!({ "p": "a b" }), json!({ "p": "c" })]);
    }
    env.write_file("input", b"\xff\xfea\0\n\0");
    env.assert_command_fails(2, "dispatch act --from input --lines p", "UTF-8");
    env.write_file("input", "plain text\n");
    env.assert_command_fails(2, "dispatch act --from input", "--lines");
}

fn selects_database_in_documented_order(env: &TestEnvironment) {
    env.write_file("etc/env", "FROM_FILE=config.db\n");
    let run_migrate = |config: &str, variables: &str, flags: &str| {
        env.write_file("etc/jobs.toml", format!("env_file = \"env\"\n{config}"));
        let line = format!("{variables} shiftboss migrate --config etc/jobs.toml {flags}");
        let mut command = env.build_shell_command(&line);
        command.env_remove("SHIFTBOSS_DATABASE");
        env.run_command(command).stdout.replace(env.get_directory().to_str().unwrap(), "")
    };
    let (config, both_variables) =
        ("database = \"${FROM_FILE}\"", "DATABASE_URL=url.db SHIFTBOSS_DATABASE=v");
    assert_contains(&run_migrate("", "", ""), "in /etc/shiftboss.db");
    assert_contains(&run_migrate("", "DATABASE_URL=url.db", ""), "in /url.db");
    assert_contains(&run_migrate(config, "DATABASE_URL=url.db", ""), "in /etc/config.db");
    assert_contains(&run_migrate(config, both_variables, ""), "in /v");
    assert_contains(&run_migrate(config, both_variables, "--database flag.db"), "in /flag.db");
}
