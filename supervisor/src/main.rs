//! The `shiftboss` binary: the command line, the supervisor, and, depending on the process title,
//! the built-in worker and the keeper.

mod api;
mod cli;
mod config;
#[cfg(test)]
mod fuzz;
mod host;
mod http;
mod http_client;
mod log;
mod mcp;
mod pool;
mod process;
mod runtime;
mod scaling;
mod state;
mod tasks;

use std::{ffi::c_int, process::ExitCode};

/// Replaces the C library's `fsync` in this executable, where SQLite is its only caller. `fdatasync`
/// is as durable, but skips the file's timestamps, which cost a file system journal write per commit.
/// SQLite calls it only if compiled with `HAVE_FDATASYNC`, which no Cargo manifest can set.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    // SAFETY: the call accesses no memory, and returns an error for an invalid `descriptor`.
    unsafe { nix::libc::fdatasync(descriptor) }
}

fn main() -> ExitCode {
    // A panic in any task must abort the process, regardless of the build's panic strategy.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::abort();
    }));
    // Child processes are dispatched before any initialization, which minimizes their memory use.
    let title = std::env::args_os().next().unwrap_or_default();
    match title.to_string_lossy() {
        title if title.starts_with(process::RUNNER_TITLE) => {
            shiftboss_worker::runner::run_builtin_worker()
        }
        title if title == process::keeper::TITLE => process::keeper::run_keeper(),
        _ => {
            #[cfg(target_env = "gnu")]
            set_malloc_thresholds();
            cli::run_cli()
        }
    }
}

/// By default glibc raises these thresholds, and retains large freed buffers in each thread's arena.
#[cfg(target_env = "gnu")]
fn set_malloc_thresholds() {
    use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
    #[allow(unsafe_code)]
    // SAFETY: each call only sets an integer parameter, under the allocator's lock.
    unsafe {
        mallopt(M_MMAP_THRESHOLD, 1 << 20);
        mallopt(M_TRIM_THRESHOLD, 8 << 20);
    }
}
