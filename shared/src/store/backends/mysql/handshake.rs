//! Upgrades the server side of a tunnel to TLS, during a handshake that the driver performs as
//! plaintext.

use tokio::{io::AsyncReadExt, net::UnixStream};

use crate::store::location::mysql::{MysqlOptions, SslMode};
use crate::store::network::{ConnectError, Host, Stream, connect_tcp, send_bytes};

const CLIENT_SSL: u16 = 0x0800;
/// An `SSLRequest` is the fixed-size start of the handshake response.
const SSL_REQUEST_LENGTH: usize = 32;

const OK_PACKET: u8 = 0x00;
const MORE_DATA_PACKET: u8 = 0x01;
const AUTH_SWITCH_PACKET: u8 = 0xfe;
const ERROR_PACKET: u8 = 0xff;
/// In `caching_sha2_password`: the server has no cached hash, and needs the password itself.
const PERFORM_FULL_AUTHENTICATION: u8 = 0x04;

struct Packet {
    sequence_id: u8,
    payload: Vec<u8>,
}

/// Returns both streams once the server has accepted or rejected the credentials.
pub(super) async fn run_handshake(
    options: &MysqlOptions,
    host: &Host,
    mut local: UnixStream,
) -> Result<(UnixStream, Box<dyn Stream>), ConnectError> {
    let tls_client = options.tls.create_client(host)?;
    let mut remote: Box<dyn Stream> = match host.address {
        Some(address) => Box::new(connect_tcp(address, host.port).await?),
        None => Box::new(UnixStream::connect(&host.name).await?),
    };
    let greeting = read_packet(&mut remote).await?;
    if greeting.payload.first() == Some(&ERROR_PACKET) {
        // The stream is not relayed, so that nothing unverified can follow the error.
        write_packet(&mut local, greeting.sequence_id, &greeting.payload).await?;
        return Ok((local, Box::new(tokio::io::empty())));
    }
    let offers_tls =
        parse_capabilities(&greeting.payload).ok_or_else(create_protocol_error)? & CLIENT_SSL != 0;
    if !offers_tls && options.ssl_mode >= SslMode::Required {
        return Err(ConnectError::from_tls_failure("the server does not offer TLS"));
    }
    write_packet(&mut local, greeting.sequence_id, &greeting.payload).await?;
    if !offers_tls {
        return Ok((local, remote));
    }

    let mut response = read_packet(&mut local).await?.payload;
    if response.len() < SSL_REQUEST_LENGTH {
        return Err(ConnectError::new(
            "the server's default authentication plugin is not supported",
            "use caching_sha2_password or mysql_native_password",
        ));
    }
    response[1] |= CLIENT_SSL.to_le_bytes()[1];
    write_packet(&mut remote, 1, &response[..SSL_REQUEST_LENGTH]).await?;
    let mut remote: Box<dyn Stream> = Box::new(tls_client.start_session(remote).await?);
    write_packet(&mut remote, 2, &response).await?;
    relay_authentication(&mut local, &mut remote, &options.password).await?;
    Ok((local, remote))
}

/// Over TLS, the SHA-256 plugins expect the cleartext password, whereas the driver would request an
/// RSA key. This function therefore responds to those requests itself.
async fn relay_authentication(
    local: &mut UnixStream,
    remote: &mut dyn Stream,
    password: &str,
) -> Result<(), ConnectError> {
    loop {
        let Packet { sequence_id, payload } = read_packet(remote).await?;
        let response = match &payload[..] {
            [MORE_DATA_PACKET, PERFORM_FULL_AUTHENTICATION] => {
                [password.as_bytes(), b"\0"].concat()
            }
            [AUTH_SWITCH_PACKET, plugin @ ..] if plugin.starts_with(b"sha256_password\0") => {
                [password.as_bytes(), b"\0"].concat()
            }
            [AUTH_SWITCH_PACKET, ..] => {
                write_packet(local, sequence_id, &payload).await?;
                read_packet(local).await?.payload
            }
            [MORE_DATA_PACKET, ..] => continue,
            [OK_PACKET | ERROR_PACKET, ..] => {
                return write_packet(local, sequence_id, &payload).await;
            }
            _ => return Err(create_protocol_error()),
        };
        write_packet(remote, sequence_id.wrapping_add(1), &response).await?;
    }
}

/// Returns the lower 16 capability flags of a greeting. They follow the protocol version, the
/// server's version and its NUL, the connection id, 8 bytes of nonce and a filler.
fn parse_capabilities(greeting: &[u8]) -> Option<u16> {
    let version_end = greeting.iter().position(|byte| *byte == 0)?;
    Some(u16::from_le_bytes(*greeting.get(version_end + 14..)?.first_chunk()?))
}

fn create_protocol_error() -> ConnectError {
    ConnectError::new(
        "the server sent an unexpected packet",
        "check that it is a MySQL or MariaDB server",
    )
}

/// The reads are unbuffered, so plaintext after the greeting cannot be mistaken for decrypted data.
async fn read_packet(stream: &mut dyn Stream) -> Result<Packet, ConnectError> {
    let header = stream.read_u32_le().await?;
    let mut payload = vec![0; header as usize & 0xff_ffff];
    stream.read_exact(&mut payload).await?;
    Ok(Packet { sequence_id: (header >> 24) as u8, payload })
}

async fn write_packet(
    stream: &mut dyn Stream,
    sequence_id: u8,
    payload: &[u8],
) -> Result<(), ConnectError> {
    let header = payload.len() as u32 | u32::from(sequence_id) << 24;
    Ok(send_bytes(stream, &[&header.to_le_bytes(), payload].concat()).await?)
}
