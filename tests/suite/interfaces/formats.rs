//! Output formats, and the CSV input of `dispatch`.

use crate::support::*;

register_tests! {
    SQLITE => [
        escapes_job_text_in_every_format,
        matches_json_in_other_formats,
        preserves_names_numbers_and_late_columns,
        rejects_unbounded_input_in_bounded_memory,
        exits_silently_on_broken_pipe,
        generates_help_completions_and_man_pages,
        parses_csv_variants_to_same_jobs,
        rejects_malformed_csv_with_cause,
    ],
}

fn escapes_job_text_in_every_format(env: &TestEnvironment) {
    env.write_script("noisy", r"printf '\033]0;title\007 \302\233 31m' >&2; exit 1");
    env.write_config("[handlers.'=1+1']\ncommand = ['./noisy']\nmax_attempts = 1");
    let id = env.dispatch_job("=1+1", json!({ "text": "\u{1b}[2J\u{9b}", "plain": "a\u{202e}" }));
    env.assert_exit_code(3, "flush");
    for command in
        ["list --with-attempts", "log", "dlq", "dlq list", "metrics", &format!("inspect {id}")]
    {
        for format in ["table", "json", "csv", "yaml"] {
            let text = env.run_successfully(&format!("{command} --format {format}"));
            assert!(
                !text.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}']),
                "{command} as {format}: {text:?}"
            );
            assert_contains(&text, if format == "csv" { "'=1+1" } else { "=1+1" });
        }
    }
}

fn matches_json_in_other_formats(env: &TestEnvironment) {
    env.run_successfully("migrate");
    assert_eq!(
        ["json", "yaml", "csv"]
            .map(|format| env.run_successfully(&format!("list --format {format}"))),
        ["[]\n", "[]\n", ""]
    );
    env.dispatch_jobs(2100, "no --queue 007", json!({}));
    for command in ["list --all", "status", "queues", "inspect 1"] {
        let yaml = env.run_successfully(&format!("{command} --format yaml"));
        let strip_ages = |text: Value| {
            text.to_string().split(',').filter(|part| !part.contains("oldest")).collect::<String>()
        };
        assert_eq!(
            strip_ages(serde_saphyr::from_str(&yaml).unwrap()),
            strip_ages(env.run_json(command))
        );
    }
    let csv = env.run_successfully("list --all --format csv");
    let lines = Vec::from_iter(csv.lines());
    assert!(
        lines[0].starts_with("id,handler,queue,status,")
            && lines[2100].starts_with("1,no,007,pending,")
    );
    assert_eq!(
        (lines.len(), env.run_successfully("status --format csv").lines().count()),
        (2101, 2)
    );
}

fn exits_silently_on_broken_pipe(env: &TestEnvironment) {
    env.dispatch_jobs(5000, "act", json!({}));
    for command in ["list --all", "list --all --json", "status -q --watch 100ms"] {
        let output = env.run_command(
            env.build_shell_command(&format!("(shiftboss {command}; echo $? >&2) | head -n 1")),
        );
        assert_eq!((output.stdout.lines().count(), &*output.stderr), (1, "0\n"));
    }
}

fn generates_help_completions_and_man_pages(env: &TestEnvironment) {
    env.write_config("not a config");
    let names = get_column(&env.run_json("commands"), "name");
    assert!(names.as_array().unwrap().contains(&json!("dlq redrive")));
    for name in names.as_array().unwrap().iter().flat_map(Value::as_str) {
        let help = env.run_successfully(&format!("{name} --help"));
        assert_contains(help.split_once("Examples:").unwrap().1, &format!("shiftboss {name}"));
    }
    let line = "shiftboss completions bash > c.sh && bash -c '. ./c.sh; COMP_WORDS=(shiftboss dlq re); COMP_CWORD=2; _shiftboss shiftboss re dlq; echo $COMPREPLY'";
    assert_eq!(env.run_command(env.build_shell_command(line)).stdout, "redrive\n");
    env.assert_command_fails(2, "completions cmd", "possible values");
    env.run_successfully("man pages/man1");
    assert_contains(
        &env.read_file("pages/man1/shiftboss-dlq-redrive.1"),
        r"shiftboss dlq redrive mail \-\-error",
    );
    env.assert_command_fails(1, "man c.sh/man1", "cannot write to c.sh/man1");
}

fn parses_csv_variants_to_same_jobs(env: &TestEnvironment) {
    let expected = [json!({ "id": "007", "name": "Zoë, \"Z\"" }), json!({ "id": "2", "name": "" })];
    let files = [
        ("a.csv", "id,name\n007,\"Zoë, \"\"Z\"\"\"\n2,"),
        ("b.CSV", "\u{feff}\"id\",\"name\"\r\n\r\n\"007\",\"Zoë, \"\"Z\"\"\"\r\n2,\r\n,\r\n"),
        ("c.csv", "\nid, name,,\r007,\"Zoë, \"\"Z\"\"\",,\r2,,,\r"),
        ("d.tsv", "id\tname\n007\t\"Zoë, \"\"Z\"\"\"\n2\t\n"),
        ("e.txt --delimiter ';'", "id;name\n007;\"Zoë, \"\"Z\"\"\"\n2;\n"),
    ];
    for (index, (arguments, text)) in files.into_iter().enumerate() {
        env.write_file(arguments.split(' ').next().unwrap(), text);
        for _ in 0..2 {
            env.run_successfully(&format!(
                "dispatch h{index} --idempotency-field id --from {arguments}"
            ));
        }
        let Value::Array(jobs) = env.run_json(&format!("list --handler h{index}")) else {
            panic!()
        };
        let payloads =
            jobs.iter().rev().map(|job| env.get_job(job["id"].as_i64().unwrap())["payload"].take());
        assert_eq!(Vec::from_iter(payloads), expected, "{arguments}");
    }
    env.write_file("typed.csv", "id, name\n1, Ann\n");
    env.run_successfully("dispatch typed --from typed.csv");
    let id = env.run_json("list")[0]["id"].as_i64().unwrap();
    assert_eq!(env.get_job(id)["payload"], json!({ "id": "1", "name": "Ann" }));
}

fn rejects_malformed_csv_with_cause(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let files: [(&[u8], &str); 9] = [
        (b"id,name\n1,\"Ann\n2,Bob\n3,\"Cy\"\n", "line 2: text follows a closing quote"),
        (b"id,name\n1,a\n2,\"Best\" shoes\n", "line 3: text follows a closing quote"),
        (b"Customers\nid,name\n1,a\n", "title"),
        (b"Customers,\nid,name\n1,a\n", "title"),
        (b"id,name\n1,a\n2,b,c\n", "line 3"),
        (b"id,name\n1,a\n2\n", "the header has 2"),
        (b"id,name\n1,Zo\xeb\n", "UTF-8"),
        (b"id,name\n1,\"a\n2,b\n", "never closed"),
        (b"id,id\n1,2\n", "two columns"),
    ];
    for (text, cause) in files {
        env.write_file("jobs.csv", text);
        env.assert_command_fails(2, "dispatch act --from jobs.csv", cause);
    }
    assert_eq!(env.run_json("list"), json!([]));
}

fn preserves_names_numbers_and_late_columns(env: &TestEnvironment) {
    env.run_successfully("dispatch h --payload '[12345678901234567.89, 212.91890726713459, 1.50]'");
    let yaml: Value =
        serde_saphyr::from_str(&env.run_successfully("inspect 1 --format yaml")).unwrap();
    assert_eq!(yaml["payload"], json!(["12345678901234567.89", 212.91890726713459, 1.5]));

    env.define_workflow("w", "", &["sleep = 0", "wait_for = 'x'"]);
    env.start_workflow("w", json!({ "=1+1": 2, "k\u{1b}": 3 }));
    assert_eq!(env.run_successfully("workflow state-at 1 0 --format csv"), "'=1+1,k\\u{1b}\n2,3\n");
    assert_contains(&env.run_successfully("workflow timeline 1 --limit 1 --format csv"), ",signal");
}

fn rejects_unbounded_input_in_bounded_memory(env: &TestEnvironment) {
    for (flags, cause) in
        [("", "line 1"), ("--lines k", "limit of 8 MiB"), ("--delimiter ,", "limit of 8 MiB")]
    {
        let line = format!(
            "ulimit -d 400000; ulimit -f 400000; tr '\\0' a < /dev/zero | shiftboss dispatch h --from - {flags}"
        );
        let output = env.run_command(env.build_shell_command(&line));
        assert_eq!(output.code, 2, "{}", output.stderr);
        assert_contains(&output.stderr, cause);
    }
}
