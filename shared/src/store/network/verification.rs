//! Verifies a server's certificate chain by the rules of OpenSSL, which `psql` and `mysql` use.
//!
//! They differ from webpki's in both directions. OpenSSL accepts X.509 v1 and a self-signed CA
//! certificate as the server's. It rejects a chain that ends at an expired root or at a trusted
//! certificate that is not self-signed.

use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use x509_cert::Version;
use x509_cert::der::Decode;
use x509_cert::der::asn1::BitStringRef;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc5280;
use x509_cert::time::Time;

use super::HostNameRules;
use super::host_name::verify_host_name;
use super::x509::{Algorithms, Certificate, Crl};

const MAX_CHAIN_LENGTH: usize = 10;
const NETSCAPE_CERTIFICATE_TYPE: ObjectIdentifier =
    ObjectIdentifier::new_unwrap("2.16.840.1.113730.1.1");
/// The extensions that may be critical. Like OpenSSL by default, this enforces no policy.
const KNOWN_EXTENSIONS: [ObjectIdentifier; 7] = [
    rfc5280::ID_CE_BASIC_CONSTRAINTS,
    rfc5280::ID_CE_KEY_USAGE,
    rfc5280::ID_CE_EXT_KEY_USAGE,
    rfc5280::ID_CE_SUBJECT_ALT_NAME,
    rfc5280::ID_CE_NAME_CONSTRAINTS,
    rfc5280::ID_CE_CERTIFICATE_POLICIES,
    NETSCAPE_CERTIFICATE_TYPE,
];

#[derive(Debug)]
pub(super) struct TrustStore {
    pub(super) roots: Vec<Certificate>,
    pub(super) crls: Vec<Crl>,
}

/// The error is a message for the user.
pub(super) fn verify_server(
    leaf: &Certificate,
    intermediates: &[Certificate],
    trust_store: &TrustStore,
    expected_host: Option<(&str, HostNameRules)>,
    now: UnixTime,
    algorithms: Algorithms,
) -> Result<(), String> {
    let chain = build_chain(leaf, intermediates, &trust_store.roots, now, algorithms)?;
    for (depth, certificate) in chain.iter().enumerate() {
        let issuer = chain.get(depth + 1).unwrap_or(certificate);
        check_certificate(certificate, now)
            .and_then(|()| match depth {
                0 => check_leaf(certificate),
                _ => check_authority(certificate, depth - 1, depth == chain.len() - 1),
            })
            .and_then(|()| {
                check_revocation(certificate, issuer, &trust_store.crls, now, algorithms)
            })
            .map_err(|reason| format_rejection(certificate, &reason))?;
    }
    let has_name_constraints = chain[1..].iter().any(|issuer| issuer.has_name_constraints());
    verify_with_webpki(&chain, has_name_constraints, now, algorithms)
        .map_err(|reason| format_rejection(leaf, &reason))?;
    // Name constraints are enforced on the alternative names only.
    expected_host
        .map_or(Ok(()), |(host, rules)| verify_host_name(leaf, host, rules, !has_name_constraints))
}

fn format_rejection(certificate: &Certificate, reason: &str) -> String {
    format!("the certificate \"{}\" {reason}", certificate.fields.subject())
}

/// Returns the chain from `leaf` to a self-signed member of `roots`, with its signatures verified.
fn build_chain<'a>(
    leaf: &'a Certificate,
    mut intermediates: &'a [Certificate],
    roots: &'a [Certificate],
    now: UnixTime,
    algorithms: Algorithms,
) -> Result<Vec<&'a Certificate>, String> {
    let (mut chain, mut current) = (vec![leaf], leaf);
    while !has_issuer(current, current) {
        if chain.len() == MAX_CHAIN_LENGTH {
            return Err(format_rejection(leaf, "has too long a chain"));
        }
        let find_issuer = |candidates: &'a [Certificate]| {
            let issuers = candidates.iter().filter(|candidate| {
                has_issuer(current, candidate)
                    && current.signed_data.is_signed_by(candidate, algorithms)
            });
            // A bundle may hold both a root and its expired predecessor.
            issuers.min_by_key(|issuer| check_certificate(issuer, now).is_err())
        };
        current = if let Some(trusted) = find_issuer(roots) {
            intermediates = &[];
            trusted
        } else if let Some(untrusted) = find_issuer(intermediates) {
            untrusted
        } else {
            let issuer = current.fields.issuer();
            let reason = match roots
                .iter()
                .chain(intermediates)
                .any(|candidate| has_issuer(current, candidate))
            {
                true => format!(
                    "has no valid signature by \"{issuer}\" (SHA-1, P-521 and RSA keys under 2,048 bits are not supported)"
                ),
                false => format!("is issued by \"{issuer}\", which is not among the trusted roots"),
            };
            return Err(format_rejection(current, &reason));
        };
        chain.push(current);
    }
    if !roots.iter().any(|root| root.der == current.der) {
        return Err(format_rejection(
            current,
            "is self-signed, and is not among the trusted roots",
        ));
    }
    Ok(chain)
}

/// Whether the names and identifiers match. The signature is not checked.
fn has_issuer(certificate: &Certificate, issuer: &Certificate) -> bool {
    certificate.fields.issuer() == issuer.fields.subject()
        && certificate.authority_key_id.as_ref().is_none_or(|authority| {
            let key_ids = authority.key_identifier.as_ref().zip(issuer.subject_key_id.as_ref());
            let serial_number = authority.authority_cert_serial_number.as_ref();
            key_ids.is_none_or(|(expected, actual)| *expected == actual.0)
                && serial_number.is_none_or(|expected| expected == issuer.fields.serial_number())
        })
}

fn is_past(time: Time, now: UnixTime) -> bool {
    time.to_unix_duration().as_secs() <= now.as_secs()
}

/// The checks that apply at every depth.
fn check_certificate(certificate: &Certificate, now: UnixTime) -> Result<(), String> {
    let validity = certificate.fields.validity();
    let unknown_extension = (certificate.list_extensions().iter())
        .find(|extension| extension.critical && !KNOWN_EXTENSIONS.contains(&extension.extn_id));
    let purposes = certificate.extended_key_usage.as_ref();
    if !is_past(validity.not_before, now) {
        Err(format!("is not valid before {}", validity.not_before))
    } else if is_past(validity.not_after, now) {
        Err(format!("expired at {}", validity.not_after))
    } else if let Some(extension) = unknown_extension {
        Err(format!("has the unsupported critical extension {}", extension.extn_id))
    } else if purposes.is_some_and(|usage| !usage.0.contains(&rfc5280::ID_KP_SERVER_AUTH)) {
        Err("has an extendedKeyUsage without serverAuth".into())
    } else {
        Ok(())
    }
}

fn check_leaf(leaf: &Certificate) -> Result<(), String> {
    let is_for_tls = leaf.key_usage.is_none_or(|usage| {
        usage.digital_signature() || usage.key_encipherment() || usage.key_agreement()
    });
    let mut types = leaf
        .list_extensions()
        .iter()
        .filter(|extension| extension.extn_id == NETSCAPE_CERTIFICATE_TYPE);
    // The second bit means "SSL server".
    let is_for_servers = types.all(|extension| {
        BitStringRef::from_der(extension.extn_value.as_bytes())
            .is_ok_and(|bits| bits.bits().nth(1) == Some(true))
    });
    match is_for_tls && is_for_servers {
        true => Ok(()),
        false => Err("has a keyUsage or nsCertType that excludes TLS servers".into()),
    }
}

/// `subordinate_count` is the number of CAs between `authority` and the leaf.
fn check_authority(
    authority: &Certificate,
    subordinate_count: usize,
    is_root: bool,
) -> Result<(), String> {
    let is_authority = match &authority.basic_constraints {
        Some(constraints) => constraints.ca,
        None => {
            is_root && (authority.fields.version() == Version::V1 || authority.key_usage.is_some())
        }
    };
    let max_count = authority
        .basic_constraints
        .as_ref()
        .and_then(|constraints| constraints.path_len_constraint);
    if !is_authority || authority.key_usage.is_some_and(|usage| !usage.key_cert_sign()) {
        Err("issued a certificate, but is not a CA".into())
    } else if max_count.is_some_and(|max_count| subordinate_count > max_count.into()) {
        Err("has more CAs below it than its pathlen allows".into())
    } else {
        Ok(())
    }
}

fn check_revocation(
    certificate: &Certificate,
    issuer: &Certificate,
    crls: &[Crl],
    now: UnixTime,
    algorithms: Algorithms,
) -> Result<(), String> {
    if crls.is_empty() {
        return Ok(());
    }
    let name = issuer.fields.subject();
    let issued_crls = Vec::from_iter(crls.iter().filter(|crl| {
        crl.issuer == *name
            && issuer.key_usage.is_none_or(|usage| usage.crl_sign())
            && crl.signed_data.is_signed_by(issuer, algorithms)
    }));
    let mut revoked = issued_crls.iter().flat_map(|crl| &crl.revoked);
    if revoked.any(|entry| entry.serial_number == *certificate.fields.serial_number()) {
        return Err("is revoked".into());
    }
    // A critical extension marks a delta CRL, or one that covers only some certificates.
    let is_complete_and_current = |crl: &&Crl| {
        is_past(crl.this_update, now)
            && crl.next_update.is_none_or(|time| !is_past(time, now))
            && !crl.extensions.iter().any(|extension| extension.critical)
    };
    match issued_crls.iter().any(is_complete_and_current) {
        true => Ok(()),
        false => Err(format!(
            "cannot be checked for revocation: there is no complete, unexpired CRL by \"{name}\""
        )),
    }
}

/// webpki enforces name constraints, and independently verifies every chain whose leaf it supports.
fn verify_with_webpki(
    chain: &[&Certificate],
    has_name_constraints: bool,
    now: UnixTime,
    algorithms: Algorithms,
) -> Result<(), String> {
    let [leaf, intermediates @ .., root] = chain else { return Ok(()) };
    let is_supported = !leaf.alternative_names.is_empty()
        && leaf.fields.version() == Version::V3
        && leaf.basic_constraints.as_ref().is_none_or(|constraints| !constraints.ca);
    if !is_supported {
        return match has_name_constraints {
            true => {
                Err("needs a subjectAltName and CA:FALSE, since its CA has name constraints".into())
            }
            false => Ok(()),
        };
    }
    let leaf = CertificateDer::from(&leaf.der[..]);
    let intermediates = Vec::from_iter(
        intermediates.iter().map(|certificate| CertificateDer::from(&certificate.der[..])),
    );
    let mut roots = RootCertStore::empty();
    (roots.add(root.der[..].into()).and_then(|()| ParsedCertificate::try_from(&leaf)))
        .and_then(|leaf| {
            verify_server_cert_signed_by_trust_anchor(
                &leaf,
                &roots,
                &intermediates,
                now,
                algorithms,
            )
        })
        .map_err(|error| format!("is rejected: {error}"))
}
