//! A TCP proxy that adds network latency to a database connection.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Prints the listening address, and proxies to `target` with `round_trip` of added latency and no
/// bandwidth limit.
pub(crate) fn run_proxy(target: &str, round_trip: Duration) -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("{}", listener.local_addr()?);
    for client in listener.incoming() {
        let (client, server) = (client?, TcpStream::connect(target)?);
        forward_with_delay(client.try_clone()?, server.try_clone()?, round_trip / 2)?;
        forward_with_delay(server, client, round_trip / 2)?;
    }
    Ok(())
}

fn forward_with_delay(
    mut source: TcpStream,
    mut destination: TcpStream,
    delay: Duration,
) -> io::Result<()> {
    destination.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..byte_count].to_vec()));
        }
    });
    thread::spawn(move || {
        let result = receiver.iter().try_for_each(|(due_at, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due_at.saturating_duration_since(Instant::now()));
            destination.write_all(&bytes)
        });
        result.and(destination.shutdown(Shutdown::Both))
    });
    Ok(())
}
