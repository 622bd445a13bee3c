//! Applies the link-local check to the addresses that the HTTP client connects to. The client does
//! no second lookup, so a name cannot pass the check and then resolve to another address.

use std::time::Duration;

use shiftboss_shared::model::Webhook;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct CheckedResolver(DefaultResolver);

impl Resolver for CheckedResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let addresses = self.0.resolve(uri, config, timeout)?;
        // The host's environment chooses the proxy, so its address is not a webhook's target.
        if config.proxy().is_none_or(|proxy| proxy.uri() != uri || proxy.is_no_proxy(uri)) {
            check_addresses(&addresses)?;
        }
        Ok(addresses)
    }
}

/// A proxy resolves the target itself, so `uri` is also resolved here for the check. A name that
/// only the proxy can resolve is left to the proxy's own rules.
pub(super) fn check_proxied_target(uri: &Uri, config: &Config) -> Result<(), ureq::Error> {
    if config.proxy().is_none_or(|proxy| proxy.is_no_proxy(uri)) {
        return Ok(());
    }
    let timeout = NextTimeout { after: PROXIED_LOOKUP_TIMEOUT.into(), ..NextTimeout::default() };
    let addresses = DefaultResolver::default().resolve(uri, config, timeout);
    addresses.map_or(Ok(()), |addresses| check_addresses(&addresses))
}

fn check_addresses(addresses: &ResolvedSocketAddrs) -> Result<(), ureq::Error> {
    Webhook::check_addresses(addresses.iter().map(|address| address.ip()))
        .map_err(|error| ureq::Error::Other(error.into()))
}
