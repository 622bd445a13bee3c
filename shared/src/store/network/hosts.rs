//! The servers that a connection string lists, and failover between them.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io};

use super::ConnectError;

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub(in crate::store) struct Host {
    /// A host name, an IP address, or the absolute path of a Unix socket or of its directory.
    pub(in crate::store) name: String,
    /// The IP address for the connection. `name` is then used only for TLS and the password file.
    pub(in crate::store) address: Option<IpAddr>,
    pub(in crate::store) port: u16,
}

impl Host {
    pub(in crate::store) fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }

    /// Returns a copy with `address` set for each of its addresses, or one copy of a socket.
    async fn resolve_addresses(&self) -> Result<Vec<Self>, ConnectError> {
        if self.is_socket() || self.address.is_some() {
            return Ok(vec![self.clone()]);
        }
        let addresses = tokio::net::lookup_host((self.name.as_str(), self.port)).await?;
        Ok(addresses.map(|address| Self { address: Some(address.ip()), ..self.clone() }).collect())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.parse() {
            Ok(IpAddr::V6(address)) => write!(f, "[{address}]:{}", self.port),
            _ => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

pub(in crate::store) struct HostList {
    hosts: Vec<Host>,
    /// For each address, and for each name lookup.
    timeout: Duration,
    /// The host that last accepted a connection is tried first, so that an unresponsive one does
    /// not delay every connection.
    preferred_index: AtomicUsize,
}

impl HostList {
    pub(in crate::store) fn new(hosts: Vec<Host>, timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT);
        Self { hosts, timeout, preferred_index: AtomicUsize::new(0) }
    }

    pub(in crate::store) fn has_alternatives(&self) -> bool {
        self.hosts.len() > 1
    }

    pub(in crate::store) async fn apply_timeout<T>(
        &self,
        attempt: impl Future<Output = Result<T, ConnectError>>,
    ) -> Result<T, ConnectError> {
        let result = tokio::time::timeout(self.timeout, attempt).await;
        result.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))
    }

    /// Calls `connect` with each address of each host, until it succeeds.
    pub(in crate::store) async fn try_each_host<T, F: Future<Output = Result<T, ConnectError>>>(
        &self,
        connect: impl Fn(Host) -> F,
    ) -> Result<T, ConnectError> {
        let first_index = self.preferred_index.load(Ordering::Relaxed);
        let mut errors = Vec::new();
        for index in (first_index..self.hosts.len()).chain(0..first_index) {
            let host = &self.hosts[index];
            let (endpoints, mut host_errors) =
                match self.apply_timeout(host.resolve_addresses()).await {
                    Ok(endpoints) => (endpoints, Vec::new()),
                    Err(error) => (Vec::new(), vec![error]),
                };
            for endpoint in endpoints {
                match self.apply_timeout(connect(endpoint)).await {
                    Ok(connection) => {
                        self.preferred_index.store(index, Ordering::Relaxed);
                        return Ok(connection);
                    }
                    Err(error) => host_errors.push(error),
                }
            }
            let mut error = ConnectError::merge_attempts(host_errors);
            if self.has_alternatives() {
                error.cause = format!("{host}: {}", error.cause);
            }
            errors.push(error);
        }
        Err(ConnectError::merge_attempts(errors))
    }
}

impl fmt::Display for HostList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.hosts.iter().map(Host::to_string)).join(","))
    }
}
