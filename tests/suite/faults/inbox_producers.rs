//! Application threads that insert inbox rows in transactions, and roll some of them back.
//!
//! Each row has a unique tag, which its transaction also inserts into the application's table
//! `orders`. That table therefore shows the outcome of a commit whose response was lost.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::faults::invariants::list_tag_violations;
use crate::support::*;

/// Concurrent transactions commit out of id order.
const THREAD_COUNT: usize = 3;
const TAG_PREFIX: &str = "inbox-";

/// The transactions' outcomes, as the producers observed them.
#[derive(Default)]
struct Outcomes {
    acknowledged_tags: BTreeSet<String>,
    rolled_back_tags: BTreeSet<String>,
    errors: Vec<String>,
}

#[derive(Default)]
struct SharedState {
    is_stopping: AtomicBool,
    outcomes: Mutex<Outcomes>,
}

pub struct InboxProducers {
    state: Arc<SharedState>,
    threads: Vec<JoinHandle<()>>,
}

pub struct InboxReport {
    committed_tags: BTreeSet<String>,
    /// The error of each transaction that failed.
    pub errors: Vec<String>,
}

impl InboxProducers {
    /// The store must exist.
    pub fn start_threads(env: &TestEnvironment, mut rng: Rng) -> Self {
        env.connect_sql().run_sql("CREATE TABLE orders (tag varchar(40) PRIMARY KEY)");
        let state = Arc::<SharedState>::default();
        let threads = Vec::from_iter((0..THREAD_COUNT).map(|thread_index| {
            let (db, url) = (env.db, env.get_database_url().to_owned());
            let (state, rng) = (Arc::clone(&state), rng.fork());
            thread::spawn(move || run_producer(db, &url, thread_index, rng, &state))
        }));
        Self { state, threads }
    }

    /// Waits until one more transaction has committed, and one more has rolled back.
    #[track_caller]
    pub fn wait_for_commit_and_rollback(&self) {
        let count_tags = || {
            let outcomes = self.state.outcomes.lock();
            (outcomes.acknowledged_tags.len(), outcomes.rolled_back_tags.len())
        };
        let previous_counts = count_tags();
        wait_until("an inbox commit and a rollback", || {
            let counts = count_tags();
            counts.0 > previous_counts.0 && counts.1 > previous_counts.1
        });
    }

    pub fn stop_threads(mut self, env: &TestEnvironment) -> InboxReport {
        self.state.is_stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        let Outcomes { acknowledged_tags, rolled_back_tags, errors } =
            std::mem::take(&mut *self.state.outcomes.lock());
        let committed_tags =
            BTreeSet::from_iter(env.connect_sql().run_sql("SELECT tag FROM orders"));
        assert!(committed_tags.is_superset(&acknowledged_tags), "the database lost a commit");
        assert!(committed_tags.is_disjoint(&rolled_back_tags), "the database kept a rollback");
        println!(
            "{}: {} inbox rows committed, {} rolled back, {} transactions failed",
            env.db.as_str(),
            committed_tags.len(),
            rolled_back_tags.len(),
            errors.len()
        );
        InboxReport { committed_tags, errors }
    }
}

impl Drop for InboxProducers {
    fn drop(&mut self) {
        self.state.is_stopping.store(true, Ordering::Relaxed);
    }
}

impl InboxReport {
    pub fn count_committed_rows(&self) -> i64 {
        self.committed_tags.len() as i64
    }

    /// Checks that each committed row ran as one job, and that no other row started.
    pub fn list_violations(&self, env: &TestEnvironment) -> Vec<String> {
        list_tag_violations(env, TAG_PREFIX, &self.committed_tags)
    }
}

/// Runs transactions until `state.is_stopping` is set, and reconnects after each error.
fn run_producer(db: Db, url: &str, thread_index: usize, mut rng: Rng, state: &SharedState) {
    let mut connection = None;
    let mut tags = (0..).map(|row_index| format!("{TAG_PREFIX}{thread_index}-{row_index}"));
    while !state.is_stopping.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(rng.u64(..150)));
        connection = connection.or_else(|| SqlConnection::try_connect(db, url));
        let Some(sql) = &mut connection else { continue };
        let row_tags = Vec::from_iter(tags.by_ref().take(rng.usize(1..=3)));
        let (open_duration, should_commit) =
            (Duration::from_millis(rng.u64(..20)), rng.u8(..4) > 0);
        let result = run_transaction(sql, &row_tags, open_duration, should_commit);
        let mut outcomes = state.outcomes.lock();
        match result {
            Ok(()) if should_commit => outcomes.acknowledged_tags.extend(row_tags),
            Ok(()) => outcomes.rolled_back_tags.extend(row_tags),
            Err(error) => {
                outcomes.errors.push(error.to_string());
                connection = None;
            }
        }
    }
}

fn run_transaction(
    sql: &mut SqlConnection,
    tags: &[String],
    open_duration: Duration,
    should_commit: bool,
) -> sqlx::Result<()> {
    sql.try_run_sql("BEGIN")?;
    for tag in tags {
        let payload = json!({ "tag": tag, "ms": 2 });
        sql.try_run_sql(&format!(
            "INSERT INTO orders (tag) VALUES ('{tag}');
             INSERT INTO shiftboss_inbox (handler, payload) VALUES ('act', '{payload}')"
        ))?;
    }
    thread::sleep(open_duration);
    sql.try_run_sql(if should_commit { "COMMIT" } else { "ROLLBACK" }).map(drop)
}
