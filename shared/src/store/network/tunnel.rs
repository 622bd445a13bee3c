//! Carries the driver's traffic over a connection that this process opened and verified.
//!
//! The driver does not accept an existing socket, and its own TLS always trusts the system's roots,
//! reads no CRL and cannot restrict authentication. It therefore connects without TLS to an
//! abstract Unix socket that accepts only this process, and a task relays the bytes to and from the
//! server.

use std::{io, net::IpAddr, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};

use super::ConnectError;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub(in crate::store) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(in crate::store) async fn connect_tcp(address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((address, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Writes all of `bytes`, and flushes the TLS buffer.
pub(in crate::store) async fn send_bytes(stream: &mut dyn Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

pub(in crate::store) struct Tunnel {
    listener: UnixListener,
    /// The socket's name, without the suffix that the driver appends.
    pub(in crate::store) path: String,
}

impl Tunnel {
    pub(in crate::store) fn bind(suffix: &str) -> io::Result<Self> {
        let nonce = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let path = format!("\0shiftboss-{nonce:x}");
        Ok(Self { listener: UnixListener::bind(format!("{path}{suffix}"))?, path })
    }

    /// Runs `driver`, which connects to `path`, concurrently with `handshake`. That takes the
    /// driver's stream, and returns it with the server's once authentication has ended.
    pub(in crate::store) async fn open<T, F>(
        self,
        driver: impl Future<Output = sqlx::Result<T>>,
        handshake: impl FnOnce(UnixStream) -> F,
    ) -> Result<T, ConnectError>
    where
        F: Future<Output = Result<(UnixStream, Box<dyn Stream>), ConnectError>>,
    {
        let server_side = async {
            let (local, remote) = handshake(self.accept_process(std::process::id()).await?).await?;
            tokio::spawn(relay_streams(local, remote));
            Ok::<_, ConnectError>(())
        };
        // A failed handshake ends the join before the driver reads end of file.
        let ((), connection) = tokio::try_join!(server_side, async { Ok(driver.await?) })?;
        Ok(connection)
    }

    /// Checks the peer's `pid`, because an abstract socket has no permissions and its peer gets an
    /// authenticated session.
    async fn accept_process(&self, pid: u32) -> io::Result<UnixStream> {
        loop {
            let (stream, _) = self.listener.accept().await?;
            if stream.peer_cred()?.pid() == Some(pid.cast_signed()) {
                return Ok(stream);
            }
        }
    }
}

/// Ends as soon as either side closes, so that dropping a connection closes it even if the server
/// does not respond.
async fn relay_streams(mut local: UnixStream, remote: Box<dyn Stream>) {
    let (mut local_reader, mut local_writer) = local.split();
    let (mut remote_reader, mut remote_writer) = tokio::io::split(remote);
    tokio::select! {
        _ = tokio::io::copy(&mut local_reader, &mut remote_writer) => {}
        _ = tokio::io::copy(&mut remote_reader, &mut local_writer) => {}
    }
    drop(local);
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, remote_writer.shutdown()).await;
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn closes_connection_from_another_process() {
        let tunnel = Tunnel::bind("").unwrap();
        let mut client = UnixStream::connect(&tunnel.path).await.unwrap();
        tokio::select! {
            _ = tunnel.accept_process(std::process::id() + 1) => panic!("it was accepted"),
            result = client.read_u8() => assert!(result.is_err()),
        }
    }

    #[tokio::test]
    async fn ends_relay_when_only_the_driver_closes() {
        let (driver, local) = UnixStream::pair().unwrap();
        let (remote, mut server) = UnixStream::pair().unwrap();
        drop(driver);
        relay_streams(local, Box::new(remote)).await;
        assert!(server.read_u8().await.is_err());
    }
}
