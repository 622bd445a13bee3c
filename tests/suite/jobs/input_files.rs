//! Parsing of job files and `env_file`.

use std::collections::BTreeMap;

use crate::support::*;

register_tests! {
    SQLITE => [
        detects_or_reads_declared_csv_delimiter,
        treats_delimiter_in_name_or_value_as_text,
        rejects_ambiguous_csv_delimiter,
        reports_csv_error_line_for_any_line_ending,
        enqueues_job_per_json_array_element,
        enqueues_job_per_line_of_json_arrays,
        enqueues_nothing_from_invalid_json_array,
        reads_json_array_in_bounded_memory,
        parses_env_file_values_like_systemd,
        keeps_env_file_assignments_that_systemd_ignores,
        warns_about_dotenv_syntax,
        rejects_invalid_env_file_without_printing_values,
    ],
}

/// Writes `content` to the file that `arguments` starts with, dispatches it, and returns the
/// payloads as a handler receives them.
#[track_caller]
fn dispatch_file(env: &TestEnvironment, arguments: &str, content: &str) -> Vec<String> {
    env.write_config("[handlers.record]\ncommand = 'cat >> payloads; echo >> payloads'");
    env.write_file("payloads", "");
    env.write_file(arguments.split(' ').next().unwrap(), content);
    env.run_successfully(&format!("dispatch record --from {arguments}"));
    env.run_successfully("flush --workers 1");
    env.read_file("payloads").lines().map(String::from).collect()
}

fn detects_or_reads_declared_csv_delimiter(env: &TestEnvironment) {
    let expected = [r#"{"sku":"007","price":"3,20"}"#, r#"{"sku":"8","price":""}"#];
    for (arguments, content) in [
        ("a.csv", "sku;price\n007;3,20\n8;\n"),
        ("a.csv", "sku\tprice\n007\t3,20\n8\t"),
        ("a.csv", "sku|price\n007|3,20\n8|\n"),
        ("a.csv", "\u{feff};;\r\n\"sku\";\"price\";\r\n\"007\";\"3,20\";\r\n8;;\r\n;;\r\n"),
        ("a.csv", "\"sku\", \"price\"\n\"007\",  \"3,20\"\n8, \n"),
        ("a.csv", "sep=;\nsku;price\n007;3,20\n8;\n"),
        ("a.csv", "\u{feff}\"SEP=:\"\r\nsku:price\r\n007:3,20\r\n8:\r\n"),
        ("a.csv", "sep=,,\nsku,price\n007,\"3,20\"\n8,\n"),
        ("a.tsv", "sep=\t\nsku\tprice\n007\t3,20\n8\t\n"),
        ("a.txt --delimiter ';'", "sep=;\nsku;price\n007;3,20\n8;\n"),
    ] {
        assert_eq!(dispatch_file(env, arguments, content), expected, "{content:?}");
    }
}

fn treats_delimiter_in_name_or_value_as_text(env: &TestEnvironment) {
    for (content, expected) in [
        ("path\n/a b;c|d\n", r#"{"path":"/a b;c|d"}"#),
        ("id,size (cm; net)\n1,2\n", r#"{"id":"1","size (cm; net)":"2"}"#),
        ("id;size, net\n1;2,5\n;\n2;3\n", r#"{"id":"1","size, net":"2,5"}"#),
        ("id;\"last, first\"\n1;\"Wu, Li\"\n", r#"{"id":"1","last, first":"Wu, Li"}"#),
        ("\"a;b\"\n1;2\n", r#"{"a;b":"1;2"}"#),
        ("sep=;\na;b,c\n1;2,3\n", r#"{"a":"1","b,c":"2,3"}"#),
        ("a,b\n1, 2\n", r#"{"a":"1","b":" 2"}"#),
    ] {
        assert_eq!(dispatch_file(env, "a.csv", content)[0], expected);
    }
}

fn rejects_ambiguous_csv_delimiter(env: &TestEnvironment) {
    for (flags, content, cause) in [
        ("", "a;b,c\n1;2,3\n", "give --delimiter ',' or --delimiter ';'"),
        ("--delimiter ,", "sep=;\na;b\n1;2\n", "declares the delimiter ';', but ',' is expected"),
        ("", "sep=\na;b\n1;2\n", "the `sep=` line is invalid"),
    ] {
        env.write_file("a.csv", content);
        env.assert_command_fails(2, &format!("dispatch act --from a.csv {flags}"), cause);
    }
    assert_eq!(env.run_json("list"), json!([]));
}

fn reports_csv_error_line_for_any_line_ending(env: &TestEnvironment) {
    for line_end in ["\n", "\r\n", "\r"] {
        for (row, cause) in [("2,b,c", "it has 3 columns"), ("2,\"b\"c", "text follows")] {
            let lines = ["id,text", "1,\"a", "b\"", "", row, "3,c"];
            env.write_file("a.csv", lines.join(line_end));
            env.assert_command_fails(2, "dispatch act --from a.csv", &format!("line 5: {cause}"));
        }
    }
}

fn enqueues_job_per_json_array_element(env: &TestEnvironment) {
    let elements =
        [r#"{"z":1.50,"a":9007199254740993,"a":"\u00e9\/ ],"}"#, "1E400", "[1,[]]", "null", "7"];
    for (name, content) in [
        ("compact.json", format!("[{}]", elements.join(","))),
        ("indented.json", format!("\n[\n  {}\n]\n\n", elements.join(" ,\n  "))),
        ("WINDOWS.JSON", format!("\u{feff}[\r\n\t{}\r\n]\r\n", elements.join(",\r\n\t"))),
    ] {
        assert_eq!(dispatch_file(env, name, &content), elements, "{name}");
    }
    assert_eq!(dispatch_file(env, "empty.json", "[ ]\n"), [""; 0]);
    let keyed = dispatch_file(env, "a.json --idempotency-field id", r#"[{"id": 1}, {"id": 1}]"#);
    assert_eq!(keyed, [r#"{"id":1}"#]);
}

fn enqueues_job_per_line_of_json_arrays(env: &TestEnvironment) {
    for name in ["lines.json", "lines.jsonl"] {
        assert_eq!(dispatch_file(env, name, "[1,2]\n\n[3]\n"), ["[1,2]", "[3]"], "{name}");
    }
    assert_eq!(dispatch_file(env, "objects.json", "{}\n{}\n"), ["{}", "{}"]);
    assert_eq!(dispatch_file(env, "one.jsonl", "[1,2]\n"), ["[1,2]"]);
    assert_contains(
        &env.run_cli("dispatch record --from - < one.jsonl").stderr,
        "a job per element",
    );
}

fn enqueues_nothing_from_invalid_json_array(env: &TestEnvironment) {
    for (content, cause) in [
        ("[\n{},\n{},\n]".into(), "element 3: not valid JSON: trailing comma at line 4"),
        (format!("[{}", "{},".repeat(50_000)), "element 50001: not valid JSON: EOF"),
        (format!("[1,{}{}]", "[".repeat(129), "]".repeat(129)), "element 2: JSON is nested"),
        ("[1]\nx".into(), "line 2"),
    ] {
        env.write_file("jobs.json", content);
        env.assert_command_fails(2, "dispatch act --from jobs.json", cause);
    }
    env.write_file("jobs.jsonl", "[\n{}\n]\n");
    env.assert_command_fails(
        2,
        "dispatch act --from jobs.jsonl",
        "at column 1; give one JSON value a line, one array",
    );
    env.write_file("jobs.json", r#"[{"id":1},{}]"#);
    env.assert_command_fails(
        2,
        "dispatch act --from jobs.json --idempotency-field id",
        "element 2: it has no",
    );
    assert_eq!(env.run_json("list"), json!([]));
}

fn reads_json_array_in_bounded_memory(env: &TestEnvironment) {
    // Each file is 160 MiB, and the process may allocate 128 MiB.
    let dispatch_content = |content: String| {
        env.write_file("large.json", content);
        env.run_without_timeout(env.build_shell_command(
            "ulimit -d 131072; shiftboss dispatch act --from large.json --idempotency-field id",
        ))
    };
    let element = format!(r#"{{"id":1,"text":"{}"}}"#, "x".repeat(1 << 20));
    let output = dispatch_content(format!("[{}]", vec![element; 160].join(",")));
    assert_eq!(output.stdout, "Added 1 job, skipped 159\n", "{}", output.stderr);
    let output = dispatch_content(format!("[\"{}\"]", "x".repeat(160 << 20)));
    assert_contains(&output.stderr, "element 1: it is over the limit of 8 MiB");
}

/// Uses `content` as the `env_file`. Returns a job's `T_*` variables and the standard error of
/// `dispatch`.
#[track_caller]
fn load_env_file(env: &TestEnvironment, content: &str) -> (BTreeMap<String, String>, String) {
    env.write_file("env", content);
    env.write_config(
        "env_file = 'env'\n[handlers.dump]\ncommand = ['cp', '/proc/self/environ', 'dump']",
    );
    env.write_file("dump", "");
    let stderr = env.run_cli("dispatch dump --quiet").stderr;
    env.run_successfully("flush");
    let dump = env.read_file("dump");
    let variables = dump.split('\0').filter_map(|entry| entry.strip_prefix("T_")?.split_once('='));
    (variables.map(|(name, value)| (name.into(), value.into())).collect(), stderr)
}

/// The expected values are those that systemd 252 sets for a service.
fn parses_env_file_values_like_systemd(env: &TestEnvironment) {
    let cases = [
        ("ab$cd", "ab$cd"),
        (r#"{"a":1}"#, r#"{"a":1}"#),
        (r#"'{"a": "\n${X}"} # b'"#, r#"{"a": "\n${X}"} # b"#),
        (" \t two  words \t", "two  words"),
        ("it's#1;=", "it's#1;="),
        ("#fff", "#fff"),
        ("", ""),
        (r"C:\dir\\file\ ", r"C:dir\file "),
        (r#""\"\\\$\`\t ""#, r#""\$`\t "#),
        (r#""a" 'b' c "d""#, r#"abc "d""#),
        ("a \\\n b", "a  b"),
        ("\"a\\\nb\nc\"", "ab\nc"),
        ("'a\\\n# b'", "a\\\n# b"),
        ("Zoë\u{a0}", "Zoë\u{a0}"),
        ("crlf\r", "crlf"),
    ];
    let mut content = String::from("\u{feff}# it's a comment\n ; T_COMMENT=1\rT_0=overridden\n\n");
    let mut expected = BTreeMap::new();
    for (index, (text, value)) in cases.into_iter().enumerate() {
        content += &format!("  T_{index} ={text}\n");
        expected.insert(index.to_string(), value.to_owned());
    }
    assert_eq!(load_env_file(env, &content), (expected, String::new()));
}

fn keeps_env_file_assignments_that_systemd_ignores(env: &TestEnvironment) {
    let (variables, _) = load_env_file(env, "export T_A=b$c\nexport\tT_B = 'd'\nT_C.D=e");
    assert_eq!(json!(variables), json!({ "A": "b$c", "B": "d", "C.D": "e" }));
}

fn warns_about_dotenv_syntax(env: &TestEnvironment) {
    for (text, value, syntax) in [
        ("secret # note", "secret # note", "a # comment"),
        ("'secret' # note", "secret# note", "a # comment"),
        ("secret${T_A}", "secret${T_A}", "a $variable reference"),
        ("\"secret$T_A\"", "secret$T_A", "a $variable reference"),
        ("$PATH:secret", "$PATH:secret", "a $variable reference"),
        (r#""secret\nb""#, r"secret\nb", r"a \n escape"),
    ] {
        let (variables, stderr) = load_env_file(env, &format!("T_A=1\nT_B={text}\n"));
        assert_eq!(variables["B"], value);
        assert_contains(&stderr, &format!("line 2: the value of T_B contains {syntax}"));
        assert!(!stderr.contains("secret"), "{stderr}");
    }
}

fn rejects_invalid_env_file_without_printing_values(env: &TestEnvironment) {
    env.write_config("env_file = 'env'");
    for (line, cause) in [
        ("secret", "is not NAME=value"),
        ("B: secret", "is not NAME=value"),
        ("1B=secret", "is not NAME=value"),
        ("set B=secret", "is not NAME=value"),
        ("=secret", "is not NAME=value"),
        ("B='secret", "opens a quote that is never closed"),
        ("B=\"secret\\\"", "opens a quote that is never closed"),
        ("B=secret\0", "has a value that contains a NUL"),
    ] {
        env.write_file("env", format!("A='1\n2'\r\n{line}\nC=3\n"));
        env.assert_command_fails(2, "dispatch act", &format!("env: line 3 {cause}"));
        assert!(!env.read_file("stderr.txt").contains("secret"));
    }
}
