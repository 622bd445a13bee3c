//! An HTTP load generator. Each connection posts its next job after the previous response.

use std::io;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const JOB: &str = r#"{"handler":"noop","payload":{"n":1234567890123}}"#;

/// Prints the number of accepted jobs and the elapsed seconds.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run_http_load(
    address: &str,
    token: &str,
    connection_count: usize,
    duration: Duration,
) -> io::Result<()> {
    let request = format!(
        "POST /v1/jobs HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{JOB}",
        JOB.len()
    );
    let (started_at, mut clients) = (Instant::now(), JoinSet::new());
    for _ in 0..connection_count {
        clients.spawn(post_jobs_until(
            TcpStream::connect(address).await?,
            request.clone(),
            started_at + duration,
        ));
    }
    let accepted_count: u64 = clients.join_all().await.into_iter().sum::<io::Result<_>>()?;
    println!("{accepted_count} {}", started_at.elapsed().as_secs_f64());
    Ok(())
}

async fn post_jobs_until(
    mut socket: TcpStream,
    request: String,
    deadline: Instant,
) -> io::Result<u64> {
    let (mut accepted_count, mut response) = (0, Vec::with_capacity(1024));
    socket.set_nodelay(true)?;
    while Instant::now() < deadline {
        socket.write_all(request.as_bytes()).await?;
        while !response.ends_with(b"}") && socket.read_buf(&mut response).await? > 0 {}
        if !response.starts_with(b"HTTP/1.1 201") {
            return Err(io::Error::other(String::from_utf8_lossy(&response)));
        }
        response.clear();
        accepted_count += 1;
    }
    Ok(accepted_count)
}
