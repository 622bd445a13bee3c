//! The worker that the tests supervise. It executes the `Script` in each job's payload, and appends
//! to the execution log.

use std::fs::File;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, raise};
use serde::Deserialize;
use shiftboss_worker::{Failure, Job, Json, NewJob, Worker};

use super::execution_log::{is_gate_open, open_for_append, record_event};
use super::step_handlers::register_step_handlers;

pub const ARGUMENT: &str = "scripted-worker";

/// The actions of a job, in execution order.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Script {
    /// Copied to the execution log.
    tag: String,
    /// The limit that the job must satisfy: the partition index, its capacity, and the job's cost.
    partition: Option<(i64, i64, usize)>,
    /// Attempts after this number succeed immediately.
    first_attempts: Option<u32>,
    progress: Option<Json>,
    leak_mib: usize,
    shell: Option<String>,
    ms: u64,
    burn_ms: u64,
    /// Blocks until the test opens this gate.
    gate: Option<String>,
    signal: Option<String>,
    panic: bool,
    snooze_ms: Option<u64>,
    fail: bool,
    permanent: bool,
    dispatch: Vec<NewJob>,
}

pub fn run_worker() -> ExitCode {
    let boot_ms = std::env::var("BOOT_MS").map_or(0, |ms| ms.parse().unwrap());
    std::thread::sleep(Duration::from_millis(boot_ms));
    register_step_handlers(Worker::new())
        .handler("act", handle_job)
        .handler("other", handle_job)
        .handler("echo", |_, payload: Json| Ok(payload))
        .run()
}

/// Locks the byte at `offset` until `file` is closed. The kernel releases the lock when a process
/// dies, so overlaps are detected even for an attempt that never logged `end`.
fn lock_byte(file: &File, offset: i64) -> bool {
    let range = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).is_ok()
}

fn handle_job(job: &Job, script: Script) -> Result<Option<Json>, Failure> {
    let attempt_locks = open_for_append("attempt-locks");
    if !lock_byte(&attempt_locks, job.id().0) {
        record_event("overlap", job, &script.tag);
    }
    let partition_locks = open_for_append("partition-locks");
    if let Some((partition, capacity, cost)) = script.partition {
        // Other jobs acquire and release units during the scan, so one pass may miss a free unit.
        let acquire_units = || {
            (0..capacity)
                .filter(|unit| lock_byte(&partition_locks, partition * capacity + unit))
                .take(cost)
                .count()
        };
        if (0..3).all(|_| acquire_units() < cost) {
            record_event("excess", job, &script.tag);
        }
    }
    record_event("start", job, &script.tag);
    if script.first_attempts.is_none_or(|last_attempt| job.attempt() <= last_attempt) {
        execute_script(job, &script)?;
    }
    script.dispatch.into_iter().for_each(|follow_up| job.dispatch(follow_up));
    record_event("end", job, &script.tag);
    job.progress()
}

fn execute_script(job: &Job, script: &Script) -> Result<(), Failure> {
    if let Some(data) = &script.progress {
        job.report_progress(data)?;
    }
    std::hint::black_box(vec![1u8; script.leak_mib << 20].leak());
    if let Some(shell_command) = &script.shell {
        Command::new("sh").args(["-c", shell_command]).status()?;
    }
    std::thread::sleep(Duration::from_millis(script.ms));
    let started_at = Instant::now();
    while started_at.elapsed() < Duration::from_millis(script.burn_ms) {
        std::hint::spin_loop();
    }
    if let Some(gate) = &script.gate {
        while !is_gate_open(gate) {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    if let Some(name) = &script.signal {
        let signal: Signal = name.parse()?;
        // Rust's signal handler ignores the first SIGSEGV that no memory fault caused.
        raise(signal).and(raise(signal))?;
    }
    assert!(!script.panic, "scripted panic");
    match (script.snooze_ms, script.fail, script.permanent) {
        (Some(ms), ..) => Err(Failure::snooze(Duration::from_millis(ms))),
        (_, _, true) => {
            Err(Failure::new("Unrecoverable", "scripted permanent failure").permanent())
        }
        (_, true, _) => Err(Failure::new("Scripted", "scripted failure")),
        _ => Ok(()),
    }
}
