//! Validation of workflow definitions, placeholders, and stored plans.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        substitutes_for_each_key_per_item,
    ],
    SQLITE => [
        rejects_invalid_definition_with_line_number,
        keeps_plan_of_existing_run_after_deploy,
        fails_step_on_invalid_key_field_before_enqueue,
        rejects_other_placeholders_in_definition,
        applies_placeholder_rules_to_api_definition,
        keeps_literal_placeholders_in_stored_plan,
        reports_dangling_symlink_with_target,
    ],
}

fn substitutes_for_each_key_per_item(env: &TestEnvironment) {
    env.write_config(
        "[limits.tenant]\nconcurrency = 1\nper_key = true\n[defaults]\nlimit = 'tenant'",
    );
    env.define_workflow("child", "", &["for_each = 'names', run = 'b', key = '{item}'"]);
    let step = "for_each = 'list', run = 'a', with = [], key = '{{x}}:{region}/{tenant}'";
    env.define_workflow("w", "", &[step, "workflow = 'child'"]);
    let list = json!([{ "tenant": "Zoë {region}" }, { "tenant": 7, "region": "us" }, {}]);
    let id = env.start_workflow(
        "w",
        json!({ "list": list, "region": "eu", "tenant": true, "names": ["n\0"] }),
    );
    assert_eq!(env.flush_and_get_run(0, id)["status"], "completed");
    assert_eq!(
        [1, 2, 3, 4].map(|id| env.get_job(id)["settings"]["key"].take()),
        ["{x}:eu/Zoë {region}", "{x}:us/7", "{x}:eu/true", "n\0"]
    );
}

fn rejects_invalid_definition_with_line_number(env: &TestEnvironment) {
    let cases = [
        ("runn = 'a'", "line 4: unknown field `runn`"),
        ("name = 'x'", "line 3: a step needs one of"),
        ("run = 'a'\nsleep = 1", "line 5: `sleep` does not go with `run`"),
        ("wait_for = 'x'\ntimeout = 1\non_timeout = 'y'", "line 6: no step is named \"y\""),
        ("name = 'x'\nrepeat = 'x'\nuntil = 'k'", "line 5: `repeat` must name an earlier step"),
        ("for_each = 'k'\nrun = 'a'\nneed = 0", "line 6: `need` is"),
        ("parallel = []", "line 4: `parallel` has from 1"),
        ("workflow = 'gone'", "line 4: there is no workflow gone"),
    ];
    for (step, expected_error) in cases {
        env.write_file("workflows/w.toml", format!("[[steps]]\nrun = 'a'\n[[steps]]\n{step}\n"));
        env.assert_command_fails(
            2,
            "workflow start w",
            &format!("workflows/w.toml, {expected_error}"),
        );
    }
    env.assert_command_fails(2, "flush -- ./test-worker", "workflows/w.toml, line 4");
    env.write_file("j.json", "{\"steps\": [\n{\"run\": \"a\",\n\"then\": \"y\"}]}");
    env.assert_command_fails(2, "workflow check j.json", "j.json, line 3: no step is named");
    assert!(!env.get_path("shiftboss.db").exists());

    env.write_file("j.json", "\u{feff}{\"steps\":\r\n[{\"run\": \"a\"}]}\r\n");
    env.write_file("j.toml", "\u{feff}[[steps]]\r\nrun = 'a'\r\n");
    env.write_file("j.JSON", env.read_file("j.json"));
    let checked =
        ["json", "JSON"].map(|extension| env.run_json(&format!("workflow check j.{extension}")));
    assert_eq!(checked, [(); 2].map(|()| env.run_json("workflow check j.toml")));
    env.write_file("workflows/a.TOML", env.read_file("j.toml"));
    env.assert_command_fails(2, "workflow check", "a.TOML needs its extension in lower case");
    env.write_file("j.toml", b"\xff\xfe[\0");
    env.assert_command_fails(2, "workflow check j.toml", "it is not UTF-8");
    env.assert_command_fails(2, "workflow check /dev/zero", "limit of 64 MiB");
}

fn keeps_plan_of_existing_run_after_deploy(env: &TestEnvironment) {
    env.define_workflow("child", "", &["run = 'a'"]);
    env.define_workflow("w", "version = 7", &["wait_for = 'approval'", "workflow = 'child'"]);
    let old = env.start_workflow("w", json!({}));
    env.define_workflow("child", "", &["run = 'b'"]);
    let new = env.start_workflow("w", json!({}));
    [old, new].iter().for_each(|id| drop(env.run_successfully(&format!("workflow approve {id}"))));
    let (old, new) = (env.flush_and_get_run(0, old), env.get_run(new));
    assert_eq!([&old["state"]["trail"], &new["state"]["trail"], &old["version"]], ["a", "b", "7"]);
    assert_ne!(old["hash"], new["hash"]);
}

fn fails_step_on_invalid_key_field_before_enqueue(env: &TestEnvironment) {
    env.define_workflow("w", "", &["for_each = 'list', run = 'a', key = '{tenant}'"]);
    for (item, cause) in [
        (json!({}), "`key` needs the field \"tenant\", which is missing"),
        (json!({ "tenant": null }), "`key` needs the field \"tenant\", which is missing"),
        (json!({ "tenant": [1] }), "`key` needs the field \"tenant\", which must be a string"),
        (json!({ "tenant": "" }), "a key cannot be empty"),
        (json!({ "tenant": "x".repeat(4097) }), "a key of 4097 bytes is over the limit"),
    ] {
        // The invalid item is beyond the first window of jobs.
        let list = [vec![json!({ "tenant": 1 }); 5000], vec![item]].concat();
        let error = &env.get_run(env.start_workflow("w", json!({ "list": list })))["error"];
        assert_eq!(error["type"], "invalid_key");
        assert_contains(error["message"].as_str().unwrap(), &format!("item 5000: {cause}"));
    }
    assert_eq!(env.run_json("list"), json!([]));
}

fn rejects_other_placeholders_in_definition(env: &TestEnvironment) {
    for (step, option) in [
        ("run = 'a', key = '{tenant}'", "key"),
        ("run = 'send_{tenant}'", "run"),
        ("run = 'a', into = '{tenant}'", "into"),
        ("for_each = 'list', run = 'a', queue = '{tenant}'", "queue"),
        ("for_each = '{tenant}', run = 'a'", "for_each"),
        ("parallel = ['a', { run = 'b', key = '{tenant}' }]", "parallel"),
        ("wait_for = ['paid', 'shipped_{tenant}']", "wait_for"),
    ] {
        env.define_workflow("w", "description = 'for each {tenant}'", &[step]);
        let cause = format!("line 3: `{option}` contains the placeholder {{tenant}}");
        env.assert_command_fails(2, "workflow check", &cause);
    }
    env.define_workflow("w", "on_cancel = '{tenant}'", &["run = 'a'"]);
    env.assert_command_fails(2, "workflow check", "line 1: `on_cancel` contains the placeholder");
}

fn applies_placeholder_rules_to_api_definition(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let post_definition = |step: Value| {
        let definition = json!({ "name": "w", "workflows": { "w": { "steps": [step] } } });
        let body = json!({ "workflow": "w", "payload": { "list": [7] }, "definition": definition });
        api.call_as_admin("POST /v1/workflows", &body.to_string()).text
    };
    assert_contains(
        &post_definition(json!({ "run": "a", "key": "{item}" })),
        "contains the placeholder {item}",
    );
    post_definition(json!({ "for_each": "list", "run": "a", "key": "{item}" }));
    assert_eq!(env.get_job(1)["settings"]["key"], "7");
}

fn keeps_literal_placeholders_in_stored_plan(env: &TestEnvironment) {
    env.define_workflow("child", "", &["for_each = 'list', run = 'b', key = 'tenant'"]);
    env.define_workflow(
        "w",
        "",
        &["wait_for = 'go'", "run = 'a', key = 'tenant'", "workflow = 'child'"],
    );
    let id = env.start_workflow("w", json!({ "list": [1] }));
    env.connect_sql()
        .run_sql("UPDATE shiftboss_plans SET document = REPLACE(document, 'tenant', '{tenant}')");
    env.run_successfully(&format!("workflow signal {id} go"));
    std::fs::remove_dir_all(env.get_path("workflows")).unwrap();
    assert_eq!(env.flush_and_get_run(0, id)["status"], "completed");
    assert_eq!(
        [1, 2].map(|id| env.get_job(id)["settings"]["key"].take()),
        ["{tenant}", "{tenant}"]
    );
}

fn reports_dangling_symlink_with_target(env: &TestEnvironment) {
    let cause = "it is a symbolic link to removed, which does not exist";
    std::os::unix::fs::symlink("removed", env.get_path("workflows")).unwrap();
    env.assert_command_fails(2, "workflow check", &format!("workflows: {cause}"));
    std::fs::remove_file(env.get_path("workflows")).unwrap();
    env.define_workflow("w", "", &["run = 'a'"]);
    std::os::unix::fs::symlink("removed", env.get_path("workflows/x.toml")).unwrap();
    for command in ["workflow check", "workflow start x"] {
        env.assert_command_fails(2, command, &format!("x.toml: {cause}"));
    }
}
