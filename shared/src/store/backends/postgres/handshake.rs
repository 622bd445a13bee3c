//! Negotiates TLS and authenticates on the driver's behalf, enforcing `require_auth`,
//! `channel_binding` and `requirepeer`. No password is sent for a method that they exclude.

use nix::unistd::User;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use tokio::{io::AsyncReadExt, net::UnixStream};

use crate::store::location::postgres::{ChannelBinding, PostgresOptions};
use crate::store::network::{Certificate, ConnectError, Host, Stream, connect_tcp, send_bytes};

pub(super) const TLS_UNAVAILABLE: &str = "the server does not offer TLS";
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// Upper bound on the size of a message before authentication.
const MAX_MESSAGE_LENGTH: u32 = 1 << 20;

const AUTHENTICATION_OK: u32 = 0;
const AUTHENTICATION_CLEARTEXT: u32 = 3;
const AUTHENTICATION_MD5: u32 = 5;
const AUTHENTICATION_SASL: u32 = 10;
const AUTHENTICATION_SASL_CONTINUE: u32 = 11;
const AUTHENTICATION_SASL_FINAL: u32 = 12;

pub(super) struct Handshake<'a> {
    pub(super) options: &'a PostgresOptions,
    pub(super) host: &'a Host,
    pub(super) password: Option<String>,
}

enum State {
    Initial,
    /// SCRAM has started, and the server has not sent its server signature.
    Scram(Box<ScramSha256>),
    Complete,
}

impl Handshake<'_> {
    /// Relays the driver's startup message, and then the server's `AuthenticationOk` or error.
    pub(super) async fn run_handshake(
        self,
        mut local: UnixStream,
        uses_tls: bool,
    ) -> Result<(UnixStream, Box<dyn Stream>), ConnectError> {
        let (mut remote, certificate) = self.connect_server(uses_tls).await?;
        send_bytes(&mut remote, &encode_message(None, &read_body(&mut local).await?)).await?;
        let mut state = State::Initial;
        loop {
            let (tag, body) = (remote.read_u8().await?, read_body(&mut remote).await?);
            match (tag, body.split_first_chunk()) {
                (b'R', Some((code, data))) if u32::from_be_bytes(*code) != AUTHENTICATION_OK => {
                    let code = u32::from_be_bytes(*code);
                    if let Some(response) =
                        self.build_response(code, data, certificate.as_ref(), &mut state)?
                    {
                        send_bytes(&mut remote, &encode_message(Some(b'p'), &response)).await?;
                    }
                    continue;
                }
                (b'R', Some(_)) => match state {
                    State::Initial => self.check_method("none", false)?,
                    State::Scram(_) => return Err(create_protocol_error()),
                    State::Complete => {}
                },
                (b'E', _) => {
                    // The stream is not relayed, so that nothing after the error can reach the driver.
                    send_bytes(&mut local, &encode_message(Some(tag), &body)).await?;
                    return Ok((local, Box::new(tokio::io::empty())));
                }
                _ => return Err(create_protocol_error()),
            }
            send_bytes(&mut local, &encode_message(Some(tag), &body)).await?;
            return Ok((local, remote));
        }
    }

    /// Also returns the server's certificate, if `uses_tls`.
    async fn connect_server(
        &self,
        uses_tls: bool,
    ) -> Result<(Box<dyn Stream>, Option<Certificate>), ConnectError> {
        let Some(address) = self.host.address else {
            let path = format!("{}/.s.PGSQL.{}", self.host.name, self.host.port);
            let stream = UnixStream::connect(path).await?;
            self.check_peer(&stream)?;
            return Ok((Box::new(stream), None));
        };
        let tls_client = uses_tls.then(|| self.options.tls.create_client(self.host)).transpose()?;
        let mut stream = connect_tcp(address, self.host.port).await?;
        let Some(tls_client) = tls_client else { return Ok((Box::new(stream), None)) };
        if !self.options.starts_with_tls {
            send_bytes(&mut stream, &SSL_REQUEST).await?;
            // The read is unbuffered, so plaintext after this byte cannot be mistaken for decrypted
            // data.
            match stream.read_u8().await? {
                b'S' => {}
                b'N' => return Err(ConnectError::from_tls_failure(TLS_UNAVAILABLE)),
                _ => return Err(create_protocol_error()),
            }
        }
        let stream = tls_client.start_session(Box::new(stream)).await?;
        let (_, session) = stream.get_ref();
        if self.options.starts_with_tls && session.alpn_protocol().is_none() {
            return Err(ConnectError::from_tls_failure(
                "sslnegotiation=direct needs a server with ALPN",
            ));
        }
        let certificate = session.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.and_then(|der| Certificate::from_der(der).ok());
        Ok((Box::new(stream), Some(certificate.ok_or_else(create_protocol_error)?)))
    }

    fn check_peer(&self, stream: &UnixStream) -> Result<(), ConnectError> {
        let Some(expected) = &self.options.required_peer else { return Ok(()) };
        let uid = stream.peer_cred()?.uid();
        match User::from_uid(uid.into()) {
            Ok(Some(user)) if user.name == *expected => Ok(()),
            _ => Err(ConnectError::new(
                format!("the server runs as uid {uid}, but requirepeer is {expected:?}"),
                "check the socket's directory",
            )),
        }
    }

    /// `method` is a value of `require_auth`.
    fn check_method(&self, method: &str, binds_channel: bool) -> Result<(), ConnectError> {
        let parameter = match &self.options.allowed_methods {
            Some(allowed) if !allowed.contains(&method) => "require_auth excludes",
            _ if self.options.channel_binding == ChannelBinding::Require && !binds_channel => {
                "does not bind the TLS channel as channel_binding=require demands"
            }
            _ => return Ok(()),
        };
        Err(ConnectError::new(
            format!("the server chose the authentication method {method:?}, which {parameter}"),
            "check the server's pg_hba.conf and TLS settings",
        ))
    }

    /// Returns the password for `method`, if that is allowed.
    fn get_password(&self, method: &str, binds_channel: bool) -> Result<&[u8], ConnectError> {
        self.check_method(method, binds_channel)?;
        self.password.as_deref().map(str::as_bytes).ok_or_else(|| {
            ConnectError::new(
                "the server requires a password",
                "put it in the URL, PGPASSWORD or ~/.pgpass",
            )
        })
    }

    /// Returns the response to an authentication request, if it takes one.
    fn build_response(
        &self,
        code: u32,
        data: &[u8],
        certificate: Option<&Certificate>,
        state: &mut State,
    ) -> Result<Option<Vec<u8>>, ConnectError> {
        let (next_state, response) = match (code, std::mem::replace(state, State::Initial)) {
            (AUTHENTICATION_CLEARTEXT, State::Initial) => {
                (State::Complete, Some([self.get_password("password", false)?, b"\0"].concat()))
            }
            (AUTHENTICATION_MD5, State::Initial) => {
                let salt = data.try_into().map_err(|_| create_protocol_error())?;
                let hash =
                    md5_hash(self.options.user.as_bytes(), self.get_password("md5", false)?, salt);
                (State::Complete, Some([hash.as_bytes(), b"\0"].concat()))
            }
            (AUTHENTICATION_SASL, State::Initial) => {
                let (mechanism, binding) = self.select_mechanism(data, certificate)?;
                let password =
                    self.get_password("scram-sha-256", mechanism == SCRAM_SHA_256_PLUS)?;
                let scram = ScramSha256::new(password, binding);
                let length = (scram.message().len() as u32).to_be_bytes();
                let response = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
                (State::Scram(scram.into()), Some(response))
            }
            (AUTHENTICATION_SASL_CONTINUE, State::Scram(mut scram)) => {
                scram.update(data)?;
                let response = scram.message().to_vec();
                (State::Scram(scram), Some(response))
            }
            (AUTHENTICATION_SASL_FINAL, State::Scram(mut scram)) => {
                scram.finish(data)?;
                (State::Complete, None)
            }
            (_, State::Initial) => return Err(create_method_error()),
            _ => return Err(create_protocol_error()),
        };
        *state = next_state;
        Ok(response)
    }

    /// `offered` is the server's list of SASL mechanisms, each ended by a NUL.
    fn select_mechanism(
        &self,
        offered: &[u8],
        certificate: Option<&Certificate>,
    ) -> Result<(&'static str, sasl::ChannelBinding), ConnectError> {
        let is_offered = |name: &str| {
            offered.split(|byte| *byte == 0).any(|mechanism| mechanism == name.as_bytes())
        };
        let binding = certificate
            .filter(|_| self.options.channel_binding != ChannelBinding::Disable)
            .and_then(Certificate::compute_channel_binding);
        match binding {
            Some(hash) if is_offered(SCRAM_SHA_256_PLUS) => {
                Ok((SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)))
            }
            _ if !is_offered(SCRAM_SHA_256) => Err(create_method_error()),
            // This flag lets a server that offered channel binding detect that the offer was
            // removed in transit.
            Some(_) => Ok((SCRAM_SHA_256, sasl::ChannelBinding::unrequested())),
            None => Ok((SCRAM_SHA_256, sasl::ChannelBinding::unsupported())),
        }
    }
}

fn create_protocol_error() -> ConnectError {
    ConnectError::new(
        "the server sent an unexpected message",
        "check that it is a PostgreSQL server",
    )
}

fn create_method_error() -> ConnectError {
    ConnectError::new(
        "the server chose an unsupported authentication method",
        "use scram-sha-256, md5, password, cert or peer",
    )
}

/// Reads a length, which counts itself, and the bytes that follow it.
async fn read_body(stream: &mut dyn Stream) -> Result<Vec<u8>, ConnectError> {
    let length @ 4..=MAX_MESSAGE_LENGTH = stream.read_u32().await? else {
        return Err(create_protocol_error());
    };
    let mut body = vec![0; length as usize - 4];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

fn encode_message(tag: Option<u8>, body: &[u8]) -> Vec<u8> {
    [tag.as_slice(), &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}
