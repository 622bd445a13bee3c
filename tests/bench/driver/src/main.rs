//! The benchmark driver: Rust workers, producers, an HTTP load generator and a delay proxy.

mod delay_proxy;
mod http_load;
mod producer;

use std::error::Error;
use std::fs::{File, OpenOptions};
use std::hint::black_box;
use std::io::Write;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use shiftboss_worker::{AsyncWorker, Failure, Job, Worker};

#[derive(Deserialize)]
struct LoadPayload {
    ms: u64,
    #[serde(default)]
    mib: usize,
}

#[derive(Serialize, Deserialize)]
struct TimestampPayload {
    sent_ns: u128,
}

fn read_clock(id: ClockId) -> Duration {
    clock_gettime(id).expect("Linux supports this clock id").into()
}

fn read_monotonic_ns() -> u128 {
    read_clock(ClockId::CLOCK_MONOTONIC).as_nanos()
}

fn record_event(event: &str, job: &Job, ns: u128) -> Result<(), Failure> {
    static EXECUTION_LOG: LazyLock<Option<File>> = LazyLock::new(|| {
        let path = std::env::var_os("BENCH_EXECUTION_LOG")?;
        let file = OpenOptions::new().append(true).create(true).open(path);
        Some(file.expect("BENCH_EXECUTION_LOG must be writable"))
    });
    if let Some(mut log) = EXECUTION_LOG.as_ref() {
        log.write_all(format!("{event} {} {} {ns}\n", job.id(), std::process::id()).as_bytes())?;
    }
    Ok(())
}

fn with_execution_log(
    run_load: fn(LoadPayload),
) -> impl Fn(&Job, LoadPayload) -> Result<(), Failure> {
    move |job, load| {
        record_event("start", job, read_monotonic_ns())?;
        run_load(load);
        record_event("end", job, read_monotonic_ns())
    }
}

fn allocate_memory_and_sleep(load: LoadPayload) {
    let memory = black_box(vec![1u8; load.mib << 20]);
    sleep(Duration::from_millis(load.ms));
    drop(black_box(memory));
}

fn consume_cpu(load: LoadPayload) {
    let deadline = read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID) + Duration::from_millis(load.ms);
    while read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID) < deadline {
        black_box((0..10_000u64).map(black_box).sum::<u64>());
    }
}

fn run_worker(boot_time: Duration) -> ExitCode {
    sleep(boot_time);
    Worker::new()
        .handler("noop", |_, _: IgnoredAny| Ok(()))
        .handler("flaky", |job, _: IgnoredAny| match job.id().0 % 10 == 0 && job.attempt() == 1 {
            true => Err(Failure::new("Flaky", "every tenth job fails once")),
            false => Ok(()),
        })
        .handler("failing", |_, _: IgnoredAny| {
            Err::<(), _>(Failure::new("Failing", "every job fails").permanent())
        })
        .handler("sleep", with_execution_log(allocate_memory_and_sleep))
        .handler("allocate", with_execution_log(allocate_memory_and_sleep))
        .handler("burn", with_execution_log(consume_cpu))
        .handler("stamp", |job, payload: TimestampPayload| {
            record_event("pickup", job, read_monotonic_ns() - payload.sent_ns)
        })
        .run()
}

#[tokio::main(flavor = "current_thread")]
async fn run_async_worker() -> ExitCode {
    let sleep_async = |_, load: LoadPayload| async move {
        tokio::time::sleep(Duration::from_millis(load.ms)).await;
        Ok(())
    };
    AsyncWorker::new().handler("wait", sleep_async).run().await
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let parse_millis = |text: &str| text.parse().map(Duration::from_millis);
    Ok(match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["worker"] => run_worker(Duration::ZERO),
        ["worker", boot_time] => run_worker(parse_millis(boot_time)?),
        ["async-worker"] => run_async_worker(),
        ["produce", database] => {
            producer::stream_through_library(database)?;
            ExitCode::SUCCESS
        }
        ["insert", database] => {
            producer::stream_through_sql(database)?;
            ExitCode::SUCCESS
        }
        ["dispatch", database] => {
            producer::stream_through_dispatch(database)?;
            ExitCode::SUCCESS
        }
        ["produce", database, batch_size, rounds] => {
            producer::run_producer(database, batch_size.parse()?, rounds.parse()?)?;
            ExitCode::SUCCESS
        }
        ["delay", target, round_trip] => {
            delay_proxy::run_proxy(target, parse_millis(round_trip)?)?;
            ExitCode::SUCCESS
        }
        ["post", address, token, connections, duration] => {
            http_load::run_http_load(
                address,
                token,
                connections.parse()?,
                parse_millis(duration)?,
            )?;
            ExitCode::SUCCESS
        }
        _ => {
            return Err(
                "usage: worker [BOOT_MS] | async-worker | produce DATABASE [BATCH ROUNDS] | insert DATABASE | dispatch DATABASE | delay ADDRESS MS | post ADDRESS TOKEN CONNECTIONS MS".into()
            );
        }
    })
}
