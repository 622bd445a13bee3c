//! Wake-ups for inbox rows, and their admission between polls.

use shiftboss_shared::store::{Store, Wakeup, WakeupListener, connections, inbox};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

register_tests! {
    [Db::Sqlite, Db::Postgres] => [
        sends_wakeup_once_inbox_row_is_visible,
        admits_current_version_of_updated_row,
    ],
    POSTGRES => [
        suspends_notifications_of_insert_only_role,
        keeps_two_phase_commit_working,
        finds_announced_row_behind_cursor,
    ],
    ALL_DATABASES => [runs_each_streamed_row_once, resolves_and_prunes_receipt_blocks],
}

const INSERT_ROW: &str = "INSERT INTO shiftboss_inbox (handler) VALUES ('act')";
const CHECK_INTERVAL: Duration = Duration::from_secs(15);

/// Uses one runtime for all calls of a test, because its connections outlive each call.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.with(|runtime| runtime.block_on(future))
}

fn open_listener(env: &TestEnvironment) -> (Store, Box<dyn WakeupListener>) {
    env.run_successfully("migrate");
    block_on(async {
        let store = env.open_store().await;
        connections::configure_long_lived_store(&store, Duration::MAX).await.unwrap();
        let listener = connections::listen_for_wakeups(&store).await.unwrap().unwrap();
        (store, listener)
    })
}

fn receive_wakeup(listener: &mut dyn WakeupListener) -> Wakeup {
    block_on(async {
        let wakeup = listener.wait_for_wakeup(CHECK_INTERVAL);
        tokio::time::timeout(4 * CHECK_INTERVAL, wakeup).await.expect("no wake-up").unwrap()
    })
}

fn sends_wakeup_once_inbox_row_is_visible(env: &TestEnvironment) {
    let ((store, mut listener), mut sql) = (open_listener(env), env.connect_sql());
    for row_count in 1..=3 {
        sql.run_sql(INSERT_ROW);
        assert_eq!(receive_wakeup(&mut *listener), Wakeup::Inbox);
        let head = block_on(inbox::read_inbox_head(&store, 0, true)).unwrap();
        assert_eq!((head.row_count, head.last_id), (row_count, row_count as i64));
    }
    block_on(async { drop(listener) });
}

fn admits_current_version_of_updated_row(env: &TestEnvironment) {
    let ((store, listener), mut sql) = (open_listener(env), env.connect_sql());
    let admit_after = |sql: &mut SqlConnection, statement: &str| {
        let head = block_on(inbox::read_inbox_head(&store, 0, false)).unwrap();
        sql.run_sql(statement);
        let result = block_on(inbox::admit_inbox_head(&store, &head, None)).unwrap();
        result.map_or(0, |(row_count, _)| row_count)
    };
    // The general path loads the policy, which the fast path needs.
    block_on(inbox::admit_inbox_batch(&store)).unwrap();
    for change in ["DELETE FROM shiftboss_inbox", "UPDATE shiftboss_inbox SET delay = '1h'"] {
        sql.run_sql(INSERT_ROW);
        assert_eq!(admit_after(&mut sql, change), 0);
    }
    sql.run_sql("UPDATE shiftboss_inbox SET delay = NULL");
    assert_eq!(admit_after(&mut sql, "UPDATE shiftboss_inbox SET payload = '[ 1 ]'"), 0);
    assert_eq!(admit_after(&mut sql, "SELECT 1"), 1);
    assert_eq!(["inbox", "jobs", "ready"].map(|table| env.count_rows(table)), [0, 1, 1]);
    assert_eq!(sql.run_sql("SELECT payload FROM shiftboss_jobs"), ["[1]"]);
    assert_eq!(env.run_json("inspect i2")["status"], "pending");
    block_on(async { drop(listener) });
}

fn suspends_notifications_of_insert_only_role(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&[]);
    let ((store, mut listener), mut sql) = (open_listener(env), env.connect_sql());
    sql.run_sql("CREATE ROLE app; GRANT INSERT ON shiftboss_inbox TO app; SET ROLE app");
    for (duration, expected) in
        [(Duration::from_hours(1), Wakeup::Jobs), (Duration::ZERO, Wakeup::Inbox)]
    {
        block_on(connections::suspend_inbox_wakeups(&store, duration)).unwrap();
        sql.run_sql(INSERT_ROW);
        // Notifications arrive in commit order, so this one is first only if the insert sent none.
        sql.run_sql(r#"NOTIFY "public.shiftboss_jobs""#);
        assert_eq!(receive_wakeup(&mut *listener), expected);
    }
    block_on(async { drop(listener) });
}

fn keeps_two_phase_commit_working(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&["--max_prepared_transactions=2"]);
    let ((_, listener), mut sql) = (open_listener(env), env.connect_sql());
    sql.run_sql(&format!("BEGIN; {INSERT_ROW}; PREPARE TRANSACTION 'order'"));
    sql.run_sql("COMMIT PREPARED 'order'");
    assert_eq!(env.count_rows("inbox"), 1);
    block_on(async { drop(listener) });
}

fn finds_announced_row_behind_cursor(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.connect_sql().run_sql(INSERT_ROW);
    let store = block_on(env.open_store());
    for (is_announced, row_count) in [(false, 0), (true, 1)] {
        let head = block_on(inbox::read_inbox_head(&store, 9, is_announced)).unwrap();
        assert_eq!(head.row_count, row_count);
    }
}

fn runs_each_streamed_row_once(env: &TestEnvironment) {
    let mut supervisors = [(); 2].map(|()| env.start_supervisor("--workers 2"));
    let options = ["NULL, NULL", "NULL, NULL", "NULL, NULL", "3, NULL", "NULL, 2"];
    std::thread::scope(|scope| {
        for producer in 0..3 {
            let mut sql = env.connect_sql();
            scope.spawn(move || {
                for index in 0..200 {
                    sql.run_sql(&format!(
                        "INSERT INTO shiftboss_inbox (handler, priority, max_attempts) VALUES ('act', {})",
                        options[(producer + index / 20) % options.len()]
                    ));
                }
            });
        }
    });
    env.wait_for_job_count("completed", 600);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
    let mut started_ids = env.list_started_ids();
    assert_eq!(started_ids.len(), 600);
    started_ids.sort_unstable();
    started_ids.dedup();
    assert_eq!(started_ids.len(), 600);
    assert_eq!(["pending", "processing"].map(|status| env.count_jobs(status)), [0, 0]);
    assert_eq!(["inbox", "ready", "claims"].map(|table| env.count_rows(table)), [0, 0, 0]);
}

fn resolves_and_prunes_receipt_blocks(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let rows = Vec::from_iter((1..=200).map(|number| {
        format!("('echo', '[{number}]', '{}')", if number == 70 { "other" } else { "default" })
    }));
    let columns = "shiftboss_inbox (handler, payload, queue)";
    env.connect_sql().run_sql(&format!("INSERT INTO {columns} VALUES {}", rows.join(", ")));
    env.run_successfully("flush --queue default -- ./test-worker");
    // Jobs 64 to 191 are in two blocks.
    assert_eq!(env.count_rows("receipts"), 200 - 2 * 63);
    for row_id in [1, 63, 64, 70, 127, 128, 191, 192, 200] {
        assert_eq!(env.run_json(&format!("inspect i{row_id}"))["payload"], json!([row_id]));
    }
    env.assert_command_fails(1, "inspect i201", "no job i201");

    env.write_config("retention = 0");
    env.run_successfully("flush --queue default -- ./test-worker");
    assert_eq!(["jobs", "receipts"].map(|table| env.count_rows(table)), [1, 1]);
    assert_eq!(env.run_json("inspect i70")["payload"], json!([70]));
    env.assert_command_fails(1, "inspect i71", "no job");
    env.run_successfully("flush --queue other -- ./test-worker");
    assert_eq!(["jobs", "receipts"].map(|table| env.count_rows(table)), [0, 0]);
}
