//! Host selection, TLS and certificate verification for database servers.

mod error;
mod host_name;
mod hosts;
mod tls;
mod tunnel;
mod verification;
mod x509;

pub(super) use error::{ConnectError, FailureKind};
pub(super) use host_name::HostNameRules;
pub(super) use hosts::{Host, HostList};
pub(super) use tls::{RootSource, TlsOptions, TlsVersion};
pub(super) use tunnel::{Stream, Tunnel, connect_tcp, send_bytes};
pub(super) use x509::Certificate;
