//! Runs the commands in `docs/` verbatim, except those that require root or Docker.

use crate::support::guide::{
    read_backup_commands, read_guide, run_script, run_script_successfully,
};
use crate::support::*;

const CLIENTS: Prerequisite = Prerequisite::from_package(
    "sqlite3, psql, mariadb and curl",
    "which sqlite3 psql mariadb mysqldump curl",
);

register_tests! {
    ALL_DATABASES => [
        enqueues_inbox_row_in_transaction if CLIENTS,
        restores_backup_after_crash if CLIENTS,
    ],
    SQLITE => [
        runs_job_limit_schedule_and_webhook_guides,
        starts_and_approves_workflow,
        enqueues_job_through_api if CLIENTS,
    ],
}

fn extract_code_blocks(name: &str, language: &str) -> Vec<String> {
    let text = read_guide(name);
    let code_blocks =
        text.split("```").filter_map(|part| part.strip_prefix(&format!("{language}\n")));
    code_blocks.map(String::from).collect()
}

fn enqueues_inbox_row_in_transaction(env: &TestEnvironment) {
    let client = match env.db {
        Db::Sqlite => "sqlite3",
        Db::Postgres => "psql",
        Db::Mysql => "mariadb",
    };
    let block = extract_code_blocks("sql", "sh")
        .into_iter()
        .find(|block| block.starts_with(client))
        .unwrap();
    env.run_successfully("migrate");
    assert_contains(&run_script(env, &block).stderr, "users");
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_inbox"), 0);
    env.connect_sql().run_sql("CREATE TABLE users (email text)");
    run_script_successfully(env, &block);
    assert_eq!(env.run_json("inspect i1")["payload"]["to"], "a@example.com");
}

fn restores_backup_after_crash(env: &TestEnvironment) {
    // With a binary log, MySQL dumps contain GTIDs, which is the default from 9.5.
    let gtid_flags =
        ["--log-bin=binlog", "--loose-gtid-mode=ON", "--loose-enforce-gtid-consistency=ON"];
    let _server = (env.db == Db::Mysql).then(|| env.start_dedicated_server(&gtid_flags));
    let [back_up, restore] = read_backup_commands(env.db);
    env.dispatch_jobs(50, "echo", json!(null));
    let running = env.dispatch_job("act", json!({ "gate": "g" }));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_job_count("completed", 50);
    env.wait_for_starts(1);
    run_script_successfully(env, &back_up);
    env.dispatch_jobs(2000, "echo", json!("x".repeat(500)));
    supervisor.kill_process();

    run_script_successfully(env, &restore);
    env.open_gate("g");
    assert_eq!(env.dispatch_job("echo", json!({})), running + 1);
    env.run_successfully("flush --wait -- ./test-worker");
    assert_eq!((env.count_jobs("completed"), &*env.get_outcomes(running)), (52, "lost completed"));
    if env.db == Db::Sqlite {
        assert_eq!(
            run_script_successfully(env, "sqlite3 shiftboss.db 'pragma integrity_check'"),
            "ok\n"
        );
        env.run_successfully("migrate --database backup");
        assert_eq!(run_script_successfully(env, "sqlite3 backup 'pragma journal_mode'"), "wal\n");
    }
}

fn runs_job_limit_schedule_and_webhook_guides(env: &TestEnvironment) {
    env.write_config(&extract_code_blocks("limits", "toml")[0]);
    env.write_file("images.jsonl", "{\"id\":1}\n{\"id\":1}\n");
    // No supervisor runs, so the webhook is never called.
    for name in ["jobs", "limits", "schedules", "operating"] {
        extract_code_blocks(name, "sh")
            .iter()
            .for_each(|block| drop(run_script_successfully(env, block)));
    }
    let count_items = |command: &str| env.run_json(command).as_array().unwrap().len();
    let lists = ["list --handler resize", "list --queue billing", "schedule list", "webhook list"];
    assert_eq!((lists.map(count_items), env.count_jobs("delayed")), ([1, 1, 2, 1], 1));
}

fn starts_and_approves_workflow(env: &TestEnvironment) {
    env.write_file("workflows/publish.toml", &extract_code_blocks("workflows", "toml")[0]);
    env.write_config(
        r#"[handlers]
           plan_images.command = '''echo '{"images":[1,2]}' > $SHIFTBOSS_RESULT'''
           resize.command = ['true']
           publish.command = ['true']"#,
    );
    run_script_successfully(env, &extract_code_blocks("workflows", "sh").concat());
    assert_contains(&env.run_successfully("flush"), "Workflow runs: 1 completed");
}

fn enqueues_job_through_api(env: &TestEnvironment) {
    let [start, post, remote] = &extract_code_blocks("api", "sh")[..] else { panic!() };
    let (add, serve) = start.split_once('\n').unwrap();
    let token = run_script_successfully(env, add);
    let api = env.start_api_server(&serve.replace("shiftboss serve", "serve {}"));
    let post = post.replace("http://127.0.0.1:4321", &api.url).replace("$TOKEN", token.trim());
    assert_contains(
        &run_script_successfully(env, &format!("export no_proxy='*'\n{post}")),
        r#""id":1"#,
    );
    env.run_successfully("bury 1");
    let remote =
        remote.replace("https://jobs.example.com", &api.url).replace("sbt_…", token.trim());
    assert_contains(
        &run_script_successfully(env, &format!("rm shiftboss.toml\n{remote}")),
        "send_mail",
    );
}
