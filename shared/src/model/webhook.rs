//! Stored webhooks, and the validation of their targets and secrets.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Event, Invalid, Timestamp};

const MAX_SECRET_ENV_BYTES: usize = 200;

/// Instance metadata services outside the link-local ranges: Alibaba Cloud, AWS and Google Cloud.
const METADATA_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    pub id: i64,
    pub event: Event,
    pub url: String,
    /// [`Self::SECRET_PREFIX`] followed by base64. Empty if `secret_env` is set.
    pub secret: String,
    /// The environment variable that holds the secret on each supervisor's host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_env: Option<String>,
    /// When the receiver responded with 410 Gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disabled_at: Option<Timestamp>,
}

/// Omits the URL and the secret.
impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "webhook {}", self.id)
    }
}

/// The change to a leased delivery at the end of an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeliveryUpdate {
    /// The delivery succeeded, or will not be retried.
    Delete,
    /// The delivery is due again after `delay`, with `attempt_count` attempts counted.
    Reschedule { delay: Duration, attempt_count: i64 },
}

impl Webhook {
    /// The prefix of every secret in the Standard Webhooks format.
    pub const SECRET_PREFIX: &str = "whsec_";

    pub fn is_enabled(&self) -> bool {
        self.disabled_at.is_none()
    }

    /// The error omits `name`, which may be a secret that was passed in place of a variable name.
    pub fn check_secret_env(name: &str) -> Result<(), Invalid> {
        let is_valid = name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && name.len() <= MAX_SECRET_ENV_BYTES
            && !name.starts_with(Self::SECRET_PREFIX);
        is_valid.then_some(()).ok_or_else(|| {
            Invalid(format!(
                "`secret_env` must be the name of an environment variable, not its value: at most \
                 {MAX_SECRET_ENV_BYTES} letters, digits and underscores, not starting with a digit"
            ))
        })
    }

    /// Rejects a target if any of its `addresses` is link-local or a metadata service.
    pub fn check_addresses(addresses: impl IntoIterator<Item = IpAddr>) -> Result<(), Invalid> {
        match addresses.into_iter().find(|address| is_restricted_address(*address)) {
            None => Ok(()),
            Some(address) => Err(Invalid(format!(
                "the target {address} is a link-local or instance metadata address; to allow it, \
                 set `allow_link_local_webhooks = true` in the config"
            ))),
        }
    }

    /// Applies [`Self::check_addresses`] if the host of `url` is an IP address in any notation.
    /// It resolves no name.
    #[cfg(feature = "store")]
    pub fn check_url_address(url: &str) -> Result<(), Invalid> {
        Self::check_addresses(url::Url::parse(url).ok().and_then(|url| match url.host()? {
            url::Host::Ipv4(address) => Some(address.into()),
            url::Host::Ipv6(address) => Some(address.into()),
            url::Host::Domain(_) => None,
        }))
    }
}

fn is_restricted_address(address: IpAddr) -> bool {
    METADATA_ADDRESSES.contains(&address)
        || match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => {
                address.is_unicast_link_local()
                    || extract_ipv4(address).is_some_and(|ipv4| is_restricted_address(ipv4.into()))
            }
        }
}

/// Returns the IPv4 address to which the kernel or a gateway translates `address`.
fn extract_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        // Compatible, mapped, translated, NAT64 and 6to4.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, 0 | 1, _, _, _, high, low]
        | [0x2002, high, low, ..] => Some((u32::from(high) << 16 | u32::from(low)).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_addresses(addresses: &str) -> Result<(), Invalid> {
        Webhook::check_addresses(addresses.split(' ').map(|address| address.parse().unwrap()))
    }

    #[test]
    fn rejects_link_local_addresses() {
        let rejected = "169.254.0.0 169.254.169.254 169.254.255.255 fe80::1 febf::1 \
            ::ffff:169.254.1.1 ::169.254.1.1 ::ffff:0:169.254.1.1 64:ff9b::169.254.1.1 \
            64:ff9b:1::169.254.1.1 2002:a9fe:101::1 fd00:ec2::254 fd20:ce::254 100.100.100.200 \
            ::ffff:100.100.100.200";
        for address in rejected.split(' ') {
            let error = check_addresses(address).expect_err(address);
            assert!(error.0.contains("allow_link_local_webhooks = true"), "{error}");
        }
    }

    #[test]
    fn allows_other_addresses() {
        let allowed = "169.253.255.255 169.255.0.0 127.0.0.1 10.0.0.1 192.0.2.1 ::1 fec0::1 \
            fd00::1 2001:db8::a9fe:101 ::ffff:192.0.2.1 64:ff9b::192.0.2.1";
        assert_eq!(check_addresses(allowed), Ok(()));
    }

    #[test]
    fn rejects_address_list_with_one_link_local_address() {
        assert!(check_addresses("192.0.2.1 fe80::1 192.0.2.2").unwrap_err().0.contains("fe80::1"));
    }

    #[cfg(feature = "store")]
    #[test]
    fn checks_numeric_hosts_in_every_notation() {
        let rejected = "169.254.1.1 169.254.1.1. 2851995905 0xa9fe0101 0xa9.0xfe.1.1 0251.0376.1.1 \
            169.254.257 169.16646401 %31%36%39.254.1.1 example.com@169.254.1.1 [FE80::1] \
            [::ffff:a9fe:101]";
        for host in rejected.split(' ') {
            assert!(Webhook::check_url_address(&format!("http://{host}:81/x")).is_err(), "{host}");
        }
        for host in ["example.com", "169.254.1.1@example.com", "2130706433", "[::1]"] {
            assert_eq!(Webhook::check_url_address(&format!("http://{host}/x")), Ok(()));
        }
    }

    #[test]
    fn requires_variable_name_as_secret_env() {
        for name in ["HOOK_SECRET", "_x1", &"A".repeat(200)] {
            assert_eq!(Webhook::check_secret_env(name), Ok(()));
        }
        for name in ["", "1A", "$A", "A=b", "A B", "É", "whsec_abcd", &"A".repeat(201)] {
            assert!(Webhook::check_secret_env(name).is_err(), "{name}");
        }
    }
}
