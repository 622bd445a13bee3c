//! The server stays within 64 MiB plus `payload_budget`, and serves every client that keeps reading.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::fixture::*;
use crate::support::*;

const MAX_PEAK_MIB: u64 = BASE_MIB + DEFAULT_BUDGET_MIB;

register_tests! {
    ALL_DATABASES => [serves_slow_readers_of_large_job],
    SQLITE => [accepts_concurrent_large_requests, shares_budget_with_supervisor if PYTHON],
}

/// Reads job 1 in `client_count` concurrent clients, which pause after each read.
fn read_job_slowly(api: &ApiServer, client_count: usize) {
    let headers = format!("authorization: Bearer {}\r\nconnection: close", api.token);
    let read_job = || {
        let mut socket = TcpStream::connect(api.url.strip_prefix("http://").unwrap()).unwrap();
        write!(socket, "GET /v1/jobs/1 HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
        let (mut buffer, mut byte_count) = (vec![0; 256 << 10], 0);
        while let count @ 1.. = socket.read(&mut buffer).unwrap() {
            byte_count += count;
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(byte_count > MAX_TEXT_LENGTH, "the response has only {byte_count} bytes");
    };
    std::thread::scope(|scope| (0..client_count).for_each(|_| drop(scope.spawn(read_job))));
}

fn serves_slow_readers_of_large_job(env: &TestEnvironment) {
    dispatch_large_jobs(env, 1, "consume");
    let api = env.start_api_server("serve {}");
    read_job_slowly(&api, 30);
    assert_peak_rss(&api.process, MAX_PEAK_MIB);
}

fn accepts_concurrent_large_requests(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let large_job = format!(r#"{{"handler":"h","payload":"{}"}}"#, "x".repeat(8_000_000));
    let [large_jobs, small_jobs] = [vec![&*large_job; 4], vec![r#"{"handler":"h"}"#; 100_000]]
        .map(|jobs| format!(r#"{{"jobs":[{}]}}"#, jobs.join(",")));
    std::thread::scope(|scope| {
        for body in [&large_jobs, &small_jobs].repeat(3) {
            scope.spawn(|| assert_eq!(api.call_as_admin("POST /v1/jobs/bulk", body).status, 201));
        }
    });
    assert_eq!(env.count_jobs("pending"), 3 * 100_004);
    assert_peak_rss(&api.process, MAX_PEAK_MIB);
}

fn shares_budget_with_supervisor(env: &TestEnvironment) {
    dispatch_large_jobs(env, 16, "return_result");
    let api = env.start_api_server(&format!("work --serve {{}} {}", format_worker_flags(16)));
    read_job_slowly(&api, 16);
    wait_for_rows(env, "attempts", 16);
    assert_eq!(env.count_jobs("completed"), 16);
    assert_peak_rss(&api.process, MAX_PEAK_MIB);
}
