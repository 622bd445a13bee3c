//! The HTTP client configuration for webhooks and `--server`.

use std::time::Duration;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Disables redirects, so that a secret is sent only to the configured URL. A 4xx or 5xx status is
/// returned as a response, not as an error.
pub(crate) fn configure_agent() -> ConfigBuilder<AgentScope> {
    #[expect(deprecated, reason = "sqlx links this provider, and one is enough")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Agent::config_builder()
        .timeout_connect(Some(Duration::from_secs(10)))
        // Shiftboss's server closes a connection that has been idle for 15 seconds.
        .max_idle_age(Duration::from_secs(5))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("shiftboss/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
}
