//! Clients that stall must not delay other clients or exhaust the server's memory.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::*;

const DESCRIPTORS: Prerequisite = Prerequisite::from_host("8,192 descriptors", "ulimit -n 8192");
const MAX_BODY_BYTES: usize = 32 << 20;
const MAX_PEAK_MIB: u64 = 192;

register_tests! {
    SQLITE => [
        serves_healthz_despite_idle_connections if DESCRIPTORS,
        closes_stalled_connections_at_descriptor_limit if DESCRIPTORS,
        accepts_large_post_despite_stalled_uploads,
        closes_stalled_uploads_at_memory_limit,
        closes_unread_responses_at_memory_limit,
    ],
}

fn raise_descriptor_limit() {
    let (soft_limit, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, soft_limit.max(8192), hard_limit).unwrap();
}

/// Connects and writes `text`. A write error is ignored, because the server may close the
/// connection first.
fn open_connection(url: &str, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(url.strip_prefix("http://").unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let _ = socket.write_all(text.as_bytes());
    socket
}

/// Counts the sockets that have received neither a response nor a close.
fn count_pending_sockets(sockets: &[TcpStream]) -> usize {
    let is_unanswered = |mut socket: &TcpStream| {
        socket.set_nonblocking(true).unwrap();
        socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    sockets.iter().filter(|socket| is_unanswered(socket)).count()
}

/// Returns a request that declares `MAX_BODY_BYTES` but contains only `sent_bytes`.
fn format_partial_upload(api: &ApiServer, sent_bytes: usize) -> String {
    let headers =
        format!("authorization: Bearer {}\r\ncontent-length: {MAX_BODY_BYTES}", api.token);
    format!("POST /v1/jobs HTTP/1.1\r\n{headers}\r\n\r\n{}", " ".repeat(sent_bytes))
}

fn post_job(api: &ApiServer, payload_bytes: usize) -> u16 {
    let job = format!(r#"{{"handler":"h","payload":"{}"}}"#, "x".repeat(payload_bytes));
    api.call_as_admin("POST /v1/jobs", &job).status
}

fn serves_healthz_despite_idle_connections(env: &TestEnvironment) {
    raise_descriptor_limit();
    let api = env.start_api_server("serve {}");
    for connection_count in [950, 1500] {
        let sockets = Vec::from_iter((0..connection_count).map(|_| open_connection(&api.url, "")));
        assert_eq!(api.send_request("GET /healthz", &[], "").text, "ok\n");
        let open_count = count_pending_sockets(&sockets);
        assert!(open_count >= 700, "only {open_count} of {connection_count} are still open");
    }
}

fn closes_stalled_connections_at_descriptor_limit(env: &TestEnvironment) {
    raise_descriptor_limit();
    let api = env.start_api_server("serve {}");
    let prlimit = format!("prlimit --pid {} --nofile=256:256", api.process.get_pid());
    assert_eq!(env.run_command(env.build_shell_command(&prlimit)).code, 0);
    let listener = env.start_cli(&format!("listen --server {} --token {}", api.url, api.token));
    listener.wait_for_log("Listening");
    for text in ["", "GET /healthz HTTP/1.1\r\nhost: ", &format_partial_upload(&api, 10)] {
        let _sockets = Vec::from_iter((0..300).map(|_| open_connection(&api.url, text)));
        assert_eq!(api.send_request("GET /healthz", &[], "").text, "ok\n");
        assert_eq!(post_job(&api, 1), 201);
        assert!(!api.process.read_log().contains("cannot accept"));
    }
    assert_contains(&api.process.read_log(), "stalled HTTP requests to free connections");
    assert!(!listener.read_log().contains("Will catch up"), "the event stream was closed");
}

fn accepts_large_post_despite_stalled_uploads(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let upload = format_partial_upload(&api, 200_000);
    let sockets = [(); 20].map(|()| open_connection(&api.url, &upload));
    for _ in 0..3 {
        assert_eq!(post_job(&api, 1 << 20), 201);
    }
    assert_eq!(count_pending_sockets(&sockets), 20, "the POST waited for the upload timeout");
}

fn closes_stalled_uploads_at_memory_limit(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let (url, upload) = (&api.url, format_partial_upload(&api, MAX_BODY_BYTES - 1));
    let _sockets = std::thread::scope(|scope| {
        let clients = [(); 12].map(|()| scope.spawn(|| open_connection(url, &upload)));
        clients.map(|client| client.join().unwrap())
    });
    assert_eq!(post_job(&api, 7 << 20), 201);
    assert_contains(&api.process.read_log(), "stalled HTTP requests to free memory");
    let peak = get_peak_rss_mib(api.process.get_pid());
    assert!(peak < MAX_PEAK_MIB, "{peak} MiB");
}

fn closes_unread_responses_at_memory_limit(env: &TestEnvironment) {
    let payload = json!("x".repeat(8_000_000));
    env.dispatch_job("h", payload.clone());
    let api = env.start_api_server("serve {}");
    let request = format!("GET /v1/jobs/1 HTTP/1.1\r\nauthorization: Bearer {}\r\n\r\n", api.token);
    let _sockets = [(); 40].map(|()| {
        let socket = open_connection(&api.url, &request);
        assert_eq!(socket.peek(&mut [0]).unwrap(), 1);
        socket
    });
    assert!(api.call_as_admin("GET /v1/jobs/1", "").parse_json()["payload"] == payload);
    assert_contains(&api.process.read_log(), "stalled HTTP requests to free memory");
    let peak = get_peak_rss_mib(api.process.get_pid());
    assert!(peak < MAX_PEAK_MIB, "{peak} MiB");
}
