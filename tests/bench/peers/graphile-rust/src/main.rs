//! The graphile_worker crate as a benchmark peer: a worker, and a producer of timed jobs.
//!
//! ```text
//! graphile-peer migrate URL
//! graphile-peer work URL CONCURRENCY LOCAL_QUEUE BATCH_DELAY_MS    (0 disables either of the last two)
//! graphile-peer stream URL    (enqueues a job for each byte of standard input)
//! ```

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions,
};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

type CommandResult = Result<(), Box<dyn Error>>;

#[derive(Deserialize, Serialize)]
struct Noop {}

impl TaskHandler for Noop {
    const IDENTIFIER: &'static str = "noop";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {}
}

/// Appends its pickup latency to the execution log.
#[derive(Deserialize, Serialize)]
struct TimestampedJob {
    sent_ns: u64,
}

impl TaskHandler for TimestampedJob {
    const IDENTIFIER: &'static str = "stamp";

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        static EXECUTION_LOG: LazyLock<File> = LazyLock::new(|| {
            let path = std::env::var_os("BENCH_EXECUTION_LOG").expect("BENCH_EXECUTION_LOG is set");
            File::options().append(true).open(path).expect("BENCH_EXECUTION_LOG is writable")
        });
        let latency_ns = read_monotonic_ns() - self.sent_ns;
        let entry = format!("pickup {} {} {latency_ns}\n", context.job().id(), std::process::id());
        (&*EXECUTION_LOG).write_all(entry.as_bytes()).expect("BENCH_EXECUTION_LOG is writable");
    }
}

/// Reads `CLOCK_MONOTONIC`, which is comparable between processes.
fn read_monotonic_ns() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(time).as_nanos() as u64
}

async fn run_worker(
    options: WorkerOptions,
    concurrency: usize,
    queue_size: usize,
    delay_ms: u64,
) -> CommandResult {
    let mut options = options.concurrency(concurrency);
    if queue_size > 0 {
        options = options.local_queue(LocalQueueConfig::default().with_size(queue_size));
    }
    if delay_ms > 0 {
        let delay = Duration::from_millis(delay_ms);
        options = options.complete_job_batch_delay(delay).fail_job_batch_delay(delay);
    }
    Ok(options.init().await?.run().await?)
}

async fn stream_jobs(options: WorkerOptions) -> CommandResult {
    let producer = options.init().await?.create_utils();
    while nix::unistd::read(std::io::stdin(), &mut [0])? == 1 {
        producer
            .add_job(TimestampedJob { sent_ns: read_monotonic_ns() }, JobSpec::default())
            .await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> CommandResult {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let build_options = |url| {
        WorkerOptions::default()
            .database_url(url)
            .define_job::<Noop>()
            .define_job::<TimestampedJob>()
    };
    match arguments[..] {
        ["migrate", url] => Ok(build_options(url).init().await.map(drop)?),
        ["work", url, concurrency, queue_size, delay_ms] => {
            run_worker(
                build_options(url),
                concurrency.parse()?,
                queue_size.parse()?,
                delay_ms.parse()?,
            )
            .await
        }
        ["stream", url] => stream_jobs(build_options(url)).await,
        _ => Err("expected `migrate`, `work` or `stream`, with their arguments".into()),
    }
}
