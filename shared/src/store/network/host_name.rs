//! Matches a host name against a certificate's names.

use std::net::IpAddr;

use x509_cert::ext::pkix::name::GeneralName;

use super::x509::Certificate;

/// Both clients fall back to the common name if no alternative name has the host's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum HostNameRules {
    /// An IP address also matches a DNS name or common name that equals its text form.
    Libpq,
    /// An IP address matches only an `iPAddress` name, and a wildcard needs two further labels.
    Libmysql,
}

#[derive(Default)]
struct CertificateNames {
    dns_names: Vec<String>,
    addresses: Vec<IpAddr>,
    common_name: Option<String>,
}

pub(super) fn verify_host_name(
    certificate: &Certificate,
    host: &str,
    rules: HostNameRules,
    allows_common_name: bool,
) -> Result<(), String> {
    let mut names = CertificateNames::default();
    for name in &certificate.alternative_names {
        match name {
            GeneralName::DnsName(name) => names.dns_names.push(name.to_string()),
            GeneralName::IpAddress(octets) => names.addresses.extend(
                (<[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from))
                    .or(<[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from)),
            ),
            _ => {}
        }
    }
    if allows_common_name && let Ok(Some(name)) = certificate.fields.subject().common_name() {
        names.common_name = Some(name.value().into());
    }
    if names.match_host(host, rules) {
        return Ok(());
    }
    let mut listed_names = names.dns_names;
    listed_names.extend(names.addresses.iter().map(IpAddr::to_string));
    if listed_names.is_empty() {
        listed_names.extend(names.common_name);
    }
    Err(format!("the server's certificate for {listed_names:?} does not match the host {host:?}"))
}

impl CertificateNames {
    fn match_host(&self, host: &str, rules: HostNameRules) -> bool {
        let uses_common_name = match host.parse::<IpAddr>() {
            Ok(address) if self.addresses.contains(&address) => return true,
            Ok(_) if rules == HostNameRules::Libmysql => return false,
            Ok(_) => self.addresses.is_empty(),
            Err(_) => self.dns_names.is_empty(),
        };
        let common_name = self.common_name.iter().filter(|_| uses_common_name);
        self.dns_names.iter().chain(common_name).any(|pattern| match_pattern(pattern, host, rules))
    }
}

/// A leading `*.` matches exactly one label.
fn match_pattern(pattern: &str, host: &str, rules: HostNameRules) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(suffix), Some((label, domain))) => {
            !label.is_empty()
                && !suffix.is_empty()
                && (rules == HostNameRules::Libpq || suffix.contains('.'))
                && suffix.eq_ignore_ascii_case(domain)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::{HostNameRules::*, *};

    #[test]
    fn matches_wildcard_to_exactly_one_label() {
        for (pattern, host, expected) in [
            ("*.example.com", "DB.Example.com", [true, true]),
            ("*.example.com", "a.db.example.com", [false, false]),
            ("*.example.com", "example.com", [false, false]),
            ("*.example.com", ".example.com", [false, false]),
            ("d*.example.com", "db.example.com", [false, false]),
            ("*.internal", "db.internal", [true, false]),
            ("db.example.com\0.evil.test", "db.example.com", [false, false]),
        ] {
            let actual = [Libpq, Libmysql].map(|rules| match_pattern(pattern, host, rules));
            assert_eq!(actual, expected, "{pattern} {host}");
        }
    }

    #[test]
    fn ignores_common_name_if_alternative_name_has_same_type() {
        let mut names = CertificateNames { common_name: Some("db".into()), ..Default::default() };
        names.addresses.push([10, 0, 0, 1].into());
        assert!(names.match_host("db", Libpq) && names.match_host("10.0.0.1", Libmysql));
        names.dns_names.push("other".into());
        assert!(!names.match_host("db", Libpq) && !names.match_host("db", Libmysql));
        names.common_name = Some("10.0.0.2".into());
        assert!(!names.match_host("10.0.0.2", Libpq));
        names.addresses.clear();
        assert!(names.match_host("10.0.0.2", Libpq) && !names.match_host("10.0.0.2", Libmysql));
    }
}
