//! Enqueues jobs through the library's `Producer`, a plain `INSERT`, or the `dispatch` operation.

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use shiftboss_shared::model::Policy;
use shiftboss_shared::operations;
use shiftboss_shared::store::{self, Access, Database, Location};
use shiftboss_worker::{NewJob, Producer};
use sqlx::{Connection, MySqlConnection, PgConnection, SqliteConnection};

use crate::{TimestampPayload, read_monotonic_ns};

type ProducerResult = Result<(), Box<dyn Error>>;

/// Evaluates `$body` with `$connection` bound to a connection of the type that `$url` selects.
macro_rules! with_connection {
    ($url:expr, |$connection:ident| $body:expr) => {
        match $url.split_once("://") {
            Some(("mysql", _)) => with_connection!(MySqlConnection, $url, $connection, $body),
            Some(_) => with_connection!(PgConnection, $url, $connection, $body),
            None => with_connection!(SqliteConnection, $url, $connection, $body),
        }
    };
    ($type:ty, $url:expr, $connection:ident, $body:expr) => {{
        let mut $connection = <$type>::connect($url).await?;
        $body
    }};
}

/// Yields the current time for each byte of standard input. It reads without a buffer, because
/// concurrent producers share the pipe.
fn read_payloads() -> impl Iterator<Item = TimestampPayload> {
    std::iter::from_fn(|| {
        let byte_count = nix::unistd::read(std::io::stdin(), &mut [0]).expect("stdin is readable");
        (byte_count == 1).then(|| TimestampPayload { sent_ns: read_monotonic_ns() })
    })
}

/// Prints the seconds that `round_count` transactions of `batch_size` jobs take.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run_producer(
    url: &str,
    batch_size: usize,
    round_count: usize,
) -> ProducerResult {
    let duration = with_connection!(url, |connection| {
        let started_at = Instant::now();
        for _ in 0..round_count {
            let build_job = |_| NewJob::of("noop", &serde_json::json!({ "data": "xxxxxxxxx" }));
            let jobs: Vec<_> = (0..batch_size).map(build_job).collect::<Result<_, _>>()?;
            let mut transaction = connection.begin().await?;
            Producer::default().enqueue_many(&mut *transaction, &jobs).await?;
            transaction.commit().await?;
        }
        started_at.elapsed()
    });
    println!("{}", duration.as_secs_f64());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn stream_through_library(url: &str) -> ProducerResult {
    let producer = Producer::default();
    with_connection!(url, |connection| for payload in read_payloads() {
        producer.enqueue(&mut connection, NewJob::of("stamp", &payload)?).await?;
    });
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn stream_through_sql(url: &str) -> ProducerResult {
    let insert = match url.starts_with("postgres") {
        true => "INSERT INTO shiftboss_inbox (handler, payload) VALUES ('stamp', $1)",
        false => "INSERT INTO shiftboss_inbox (handler, payload) VALUES ('stamp', ?)",
    };
    with_connection!(url, |connection| for payload in read_payloads() {
        sqlx::query(insert).bind(serde_json::to_string(&payload)?).execute(&mut connection).await?;
    });
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn stream_through_dispatch(url: &str) -> ProducerResult {
    let location = Location::new(Database::parse(url, Path::new("."))?, None, None)?;
    let (store, _) = store::open_store(location, Access::Validate).await?;
    store::connections::configure_long_lived_store(&store, Duration::MAX).await?;
    let local_policy = Policy::default();
    for payload in read_payloads() {
        operations::dispatch_job(&store, &local_policy, NewJob::of("stamp", &payload)?).await?;
    }
    Ok(())
}
