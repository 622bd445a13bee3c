//! The parameters of a connection string, each consumed by the code that applies it.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use super::url_syntax::{create_url_error, split_port};
use crate::model::Invalid;
use crate::store::network::{Host, TlsVersion};

/// Looks up an environment variable. An empty value is treated as unset.
pub(super) type GetVariable<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Other drivers' names for a parameter, normalized.
const ALIASES: &[(&str, &str)] = &[
    ("username", "user"),
    ("passwd", "password"),
    ("database", "dbname"),
    ("db", "dbname"),
    ("sslca", "sslrootcert"),
    ("sslcrlpath", "sslcrldir"),
    ("unixsocket", "socket"),
    ("socketpath", "socket"),
    ("usessl", "ssl"),
    ("currentschema", "searchpath"),
    ("schemasearchpath", "searchpath"),
    ("enabledtlsprotocols", "tlsversion"),
    ("tlsversions", "tlsversion"),
];
/// An unconsumed parameter that contains one of these is treated as a security parameter.
const SECURITY_TERMS: &[&str] = &[
    "ssl",
    "tls",
    "cert",
    "auth",
    "gss",
    "krb",
    "kerberos",
    "verify",
    "crypt",
    "secur",
    "trust",
    "cipher",
    "scram",
    "publickey",
    "keystore",
    "requir",
    "binding",
    "readdefault",
];
/// An unconsumed parameter that is within a short edit distance of one of these is a misspelling.
const SPELLCHECKED_KEYS: &[&str] = &[
    "ssl",
    "sslmode",
    "sslca",
    "sslcrl",
    "sslrootcert",
    "require_auth",
    "requirepeer",
    "channel_binding",
    "target_session_attrs",
    "gssencmode",
    "schema",
];
const BOOLEANS: &[(&str, bool)] = &[
    ("true", true),
    ("1", true),
    ("yes", true),
    ("on", true),
    ("false", false),
    ("0", false),
    ("no", false),
    ("off", false),
];
const TLS_VERSIONS: &[(&str, TlsVersion)] = &[
    ("TLSv1", TlsVersion::Legacy),
    ("TLSv1.1", TlsVersion::Legacy),
    ("TLSv1.2", TlsVersion::V1_2),
    ("TLSv1.3", TlsVersion::V1_3),
];

/// Makes `sslMode`, `ssl-mode` and `ssl_mode` equal.
pub(super) fn normalize_key(key: &str) -> String {
    key.trim().replace(['_', '-'], "").to_lowercase()
}

fn resolve_alias(key: &str) -> String {
    let key = normalize_key(key);
    ALIASES.iter().find(|(alias, _)| *alias == key).map_or(key, |(_, name)| (*name).into())
}

pub(super) struct Parameter {
    /// The key as it was written, or the environment variable that supplied the value.
    pub(super) source: String,
    pub(super) value: String,
}

impl Parameter {
    /// For a parameter whose value is not a secret.
    pub(super) fn create_error(&self, expected: &str) -> Invalid {
        let Self { source, value } = self;
        // Text after `=` or `@` may be another parameter, following a mistyped separator.
        let value = value.split(['=', '@']).next().unwrap_or_default();
        Invalid(format!("the database parameter {source} is {value:?}; expected {expected}"))
    }

    /// Matches case-sensitively, as libpq does.
    pub(super) fn parse_enum<T: Copy>(&self, variants: &[(&str, T)]) -> Result<T, Invalid> {
        let variant = variants.iter().find(|(name, _)| *name == self.value);
        variant.map(|(_, variant)| *variant).ok_or_else(|| {
            let names: Vec<_> = variants.iter().map(|(name, _)| *name).collect();
            self.create_error(&format!("one of {}", names.join(", ")))
        })
    }

    pub(super) fn parse_boolean(&self) -> Result<bool, Invalid> {
        let variant = BOOLEANS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.value));
        variant.map(|(_, value)| *value).ok_or_else(|| self.create_error("true or false"))
    }

    /// Parses a list of versions, separated by commas.
    pub(super) fn parse_tls_versions(&self) -> Result<Vec<TlsVersion>, Invalid> {
        let parse_version = |text: &str| {
            let found =
                TLS_VERSIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
            found
                .map(|(_, version)| *version)
                .ok_or_else(|| self.create_error("TLSv1.2 or TLSv1.3"))
        };
        self.value.split(',').map(parse_version).collect()
    }
}

#[derive(Default)]
pub(super) struct Parameters(BTreeMap<String, Parameter>);

impl Parameters {
    pub(super) fn set_default(&mut self, key: &str, value: String) {
        self.set_default_from(key, key, value);
    }

    pub(super) fn set_default_from(&mut self, key: &str, source: &str, value: String) {
        self.0.entry(resolve_alias(key)).or_insert(Parameter { source: source.into(), value });
    }

    /// The last of a repeated key takes precedence, except that `host` and `port` form lists, as in SQLAlchemy.
    pub(super) fn override_parameters(&mut self, pairs: impl Iterator<Item = (String, String)>) {
        let mut overrides = BTreeMap::<String, Parameter>::new();
        for (source, mut value) in pairs {
            let key = resolve_alias(&source);
            if let ("host" | "port", Some(previous)) = (key.as_str(), overrides.get(&key)) {
                value = format!("{},{value}", previous.value);
            }
            overrides.insert(key, Parameter { source, value });
        }
        self.0.append(&mut overrides);
    }

    pub(super) fn contains(&self, key: &str) -> bool {
        self.0.contains_key(&resolve_alias(key))
    }

    pub(super) fn take(&mut self, key: &str) -> Option<Parameter> {
        self.0.remove(&resolve_alias(key))
    }

    /// Removes the parameters whose keys start with `prefix`.
    pub(super) fn take_prefixed_parameters(&mut self, prefix: &str) -> Vec<Parameter> {
        self.0.extract_if(.., |key, _| key.starts_with(prefix)).map(|(_, value)| value).collect()
    }

    /// An empty value counts as absent.
    pub(super) fn take_text(&mut self, key: &str) -> Option<String> {
        self.take(key).map(|parameter| parameter.value).filter(|value| !value.is_empty())
    }

    pub(super) fn take_path(&mut self, key: &str) -> Result<Option<PathBuf>, Invalid> {
        match self.take_text(key) {
            // Later errors show the path, and this may be a private key.
            Some(value) if value.contains("-----BEGIN") => Err(Invalid(format!(
                "the database parameter {key} holds PEM text; expected the path of a file"
            ))),
            value => Ok(value.map(PathBuf::from)),
        }
    }

    pub(super) fn take_boolean(&mut self, key: &str) -> Result<Option<bool>, Invalid> {
        self.take(key).map(|parameter| parameter.parse_boolean()).transpose()
    }

    pub(super) fn take_enum<T: Copy>(
        &mut self,
        key: &str,
        variants: &[(&str, T)],
    ) -> Result<Option<T>, Invalid> {
        self.take(key).map(|parameter| parameter.parse_enum(variants)).transpose()
    }

    pub(super) fn take_number(&mut self, key: &str) -> Result<Option<u32>, Invalid> {
        let parse = |parameter: Parameter| {
            parameter.value.parse().map_err(|_| parameter.create_error("an integer"))
        };
        self.take(key).filter(|parameter| !parameter.value.is_empty()).map(parse).transpose()
    }

    /// Zero, which means no timeout to other drivers, selects the default.
    pub(super) fn take_connect_timeout(&mut self) -> Result<Option<Duration>, Invalid> {
        let seconds = self.take_number("connect_timeout")?.filter(|seconds| *seconds > 0);
        Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// Prisma's `sslaccept`: whether the certificate must be verified. In Prisma's URLs, an
    /// `sslcert` with no `sslkey` is the CA.
    pub(super) fn take_prisma_verification(&mut self) -> Result<Option<bool>, Invalid> {
        let variants = [("strict", true), ("accept_invalid_certs", false)];
        let is_strict = self.take_enum("sslaccept", &variants)?;
        if is_strict.is_some()
            && !self.contains("sslkey")
            && let Some(authority) = self.take("sslcert")
        {
            self.0.insert("sslrootcert".into(), authority);
        }
        Ok(is_strict)
    }

    /// Pairs the lists `host` and `port`, and `addresses`. An empty name is left for the caller.
    pub(super) fn take_hosts(
        &mut self,
        addresses: Option<Parameter>,
        default_port: u16,
    ) -> Result<Vec<Host>, Invalid> {
        let (names, ports) = (self.take_text("host"), self.take_text("port"));
        let names: Vec<_> = names.iter().flat_map(|list| list.split(',')).collect();
        let ports: Vec<_> = ports.iter().flat_map(|list| list.split(',')).collect();
        let mut ips = Vec::new();
        if let Some(list) = addresses.filter(|list| !list.value.is_empty()) {
            for text in list.value.split(',') {
                let ip = (!text.is_empty()).then(|| text.parse()).transpose();
                ips.push(ip.map_err(|_| list.create_error("IP addresses"))?);
            }
        }
        let host_count = names.len().max(ips.len()).max(1);
        if ![0, 1, host_count].contains(&ports.len())
            || [names.len(), ips.len()].iter().any(|count| ![0, host_count].contains(count))
        {
            return Err(create_url_error("its lists of hosts and ports differ in length"));
        }
        let create_host = |index: usize| {
            let (name, inline_port) = split_port(names.get(index).unwrap_or(&""));
            let listed_port = ports.get(index).or(ports.first()).unwrap_or(&"");
            let port = match if inline_port.is_empty() { listed_port } else { inline_port } {
                "" => default_port,
                text => text.parse().map_err(|_| create_url_error("a port is not a number"))?,
            };
            Ok(Host { name: name.into(), address: ips.get(index).copied().flatten(), port })
        };
        (0..host_count).map(create_host).collect()
    }

    /// Rejects a remaining parameter that concerns security or is misspelled, unless it is among
    /// `ignored_keys`. The others tune another driver, and have no effect here.
    pub(super) fn reject_unsupported(
        mut self,
        ignored_keys: &[&str],
        tls_keys: &str,
    ) -> Result<(), Invalid> {
        for key in ignored_keys {
            self.take(key);
        }
        for (key, Parameter { source, .. }) in self.0 {
            let is_similar = |known: &&&str| {
                strsim::osa_distance(&key, &normalize_key(known)) <= known.len().div_ceil(6)
            };
            let advice = if SECURITY_TERMS.iter().any(|term| key.contains(term)) {
                format!("remove it, and set TLS with {tls_keys}")
            } else if let Some(known) = SPELLCHECKED_KEYS.iter().find(is_similar) {
                format!("remove it, or correct it if it is a misspelling of {known}")
            } else {
                continue;
            };
            return Err(Invalid(format!(
                "the database parameter {source:?} is not supported; {advice}"
            )));
        }
        Ok(())
    }
}
