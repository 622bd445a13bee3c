//! Interprets PostgreSQL's connection parameters by libpq's rules.

use std::path::{Path, PathBuf};

use sqlx::{ConnectOptions, postgres::PgConnectOptions};

use super::libpq_files;
use super::parameters::{GetVariable, Parameter, Parameters};
use crate::model::Invalid;
use crate::store::network::{Host, HostList, HostNameRules, RootSource, TlsOptions, TlsVersion};

/// Each variable is the default of a parameter.
const VARIABLES: &[(&str, &str)] = &[
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGPASSFILE", "passfile"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGMINPROTOCOLVERSION", "min_protocol_version"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLSNI", "sslsni"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
];
/// Keys that match the security-parameter patterns, but cannot make libpq refuse a server. An encrypted key,
/// which would need `sslpassword`, is rejected when it is loaded.
const IGNORED_KEYS: &[&str] =
    &["sslcompression", "sslpassword", "krbsrvname", "gsslib", "gssdelegation"];
const SSL_MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
    // node-postgres's alias for `require`.
    ("no-verify", SslMode::Require),
];
const AUTHENTICATION_METHODS: [&str; 7] =
    ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

/// In order of strictness.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::store) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

/// A value of `target_session_attrs` that excludes some servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(in crate::store) enum SessionTarget {
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

pub struct PostgresOptions {
    pub(in crate::store) hosts: HostList,
    pub(in crate::store) user: String,
    pub(in crate::store) database: String,
    pub(super) schema: Option<String>,
    password: Option<String>,
    password_file: Option<PathBuf>,
    /// All connection options except the host, the password and TLS.
    pub(in crate::store) driver_options: PgConnectOptions,
    pub(in crate::store) ssl_mode: SslMode,
    pub(in crate::store) tls: TlsOptions,
    /// `sslnegotiation=direct`
    pub(in crate::store) starts_with_tls: bool,
    pub(in crate::store) channel_binding: ChannelBinding,
    /// The methods that `require_auth` allows, if it is set.
    pub(in crate::store) allowed_methods: Option<Vec<&'static str>>,
    /// `requirepeer`
    pub(in crate::store) required_peer: Option<String>,
    pub(in crate::store) session_target: Option<SessionTarget>,
}

impl PostgresOptions {
    /// A parameter overrides the service file, which overrides the environment.
    pub(super) fn new(
        mut parameters: Parameters,
        is_jdbc: bool,
        get_variable: GetVariable,
    ) -> Result<Self, Invalid> {
        let home_directory = get_variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let home_directory = home_directory.as_deref();
        if let Some(service) = parameters.take_text("service").or_else(|| get_variable("PGSERVICE"))
        {
            for (key, value) in libpq_files::read_service(&service, home_directory, get_variable)? {
                parameters.set_default(&key, value);
            }
        }
        for (variable, key) in VARIABLES {
            if let Some(value) = get_variable(variable) {
                parameters.set_default_from(key, variable, value);
            }
        }

        let hosts = take_hosts(&mut parameters)?;
        let session_target = take_session_target(&mut parameters, hosts.len())?;
        let (ssl_mode, tls) = take_tls(&mut parameters, is_jdbc, &hosts, home_directory)?;
        let negotiations = [("postgres", false), ("direct", true)];
        let starts_with_tls = parameters.take_enum("sslnegotiation", &negotiations)? == Some(true);
        if starts_with_tls && ssl_mode < SslMode::Require {
            return Err(Invalid("sslnegotiation=direct needs sslmode=require or stricter".into()));
        }
        // libpq accepts further values, which require features that are not implemented here.
        parameters.take_enum("gssencmode", &[("disable", ()), ("prefer", ())])?;
        parameters.take_enum("min_protocol_version", &[("3.0", ())])?;
        let bindings = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        let driver_options = take_driver_options(&mut parameters)?;
        let options = Self {
            hosts: HostList::new(hosts, parameters.take_connect_timeout()?),
            user: driver_options.get_username().into(),
            database: driver_options.get_database().unwrap_or_default().into(),
            schema: take_schema(&mut parameters)?,
            password: parameters.take_text("password"),
            password_file: (parameters.take_path("passfile")?)
                .or_else(|| Some(home_directory?.join(".pgpass"))),
            driver_options,
            ssl_mode,
            tls,
            starts_with_tls,
            channel_binding: (parameters.take_enum("channel_binding", &bindings)?)
                .unwrap_or(ChannelBinding::Prefer),
            allowed_methods: (parameters
                .take("require_auth")
                .filter(|parameter| !parameter.value.is_empty()))
            .map(|parameter| parse_allowed_methods(&parameter))
            .transpose()?,
            required_peer: parameters.take_text("requirepeer"),
            session_target,
        };
        parameters.reject_unsupported(IGNORED_KEYS, "sslmode, sslrootcert, sslcert and sslkey")?;
        Ok(options)
    }

    /// Rereads the password file, so that a rotated password takes effect without a restart.
    pub(in crate::store) fn find_password(&self, host: &Host) -> Option<String> {
        let find_for = |name: &str| {
            let key = [name, &host.port.to_string(), &self.database, &self.user];
            libpq_files::find_password(self.password_file.as_ref()?, key)
        };
        (self.password.clone())
            .or_else(|| find_for(&host.name))
            .or_else(|| host.is_socket().then(|| find_for("localhost"))?)
    }
}

fn take_hosts(parameters: &mut Parameters) -> Result<Vec<Host>, Invalid> {
    // Rails and node-postgres name the socket's directory `socket`.
    if let Some(directory) = parameters.take_text("socket") {
        parameters.override_parameters([("host".into(), directory)].into_iter());
    }
    let addresses = parameters.take("hostaddr");
    let mut hosts = parameters.take_hosts(addresses, 5432)?;
    for host in hosts.iter_mut().filter(|host| host.name.is_empty()) {
        let has_socket =
            |directory: &&str| Path::new(&format!("{directory}/.s.PGSQL.{}", host.port)).exists();
        host.name = match host.address {
            Some(address) => address.to_string(),
            None => ["/var/run/postgresql", "/tmp"]
                .into_iter()
                .find(has_socket)
                .unwrap_or("localhost")
                .into(),
        };
    }
    Ok(hosts)
}

fn take_session_target(
    parameters: &mut Parameters,
    host_count: usize,
) -> Result<Option<SessionTarget>, Invalid> {
    use SessionTarget::{Primary, ReadOnly, ReadWrite, Standby};
    let libpq_targets = [
        ("any", None),
        ("read-write", Some(ReadWrite)),
        ("read-only", Some(ReadOnly)),
        ("primary", Some(Primary)),
        ("standby", Some(Standby)),
        ("prefer-standby", None),
    ];
    let jdbc_targets = [
        ("any", None),
        ("primary", Some(ReadWrite)),
        ("master", Some(ReadWrite)),
        ("secondary", Some(ReadOnly)),
        ("preferPrimary", None),
        ("preferSecondary", None),
    ];
    let libpq_target = parameters.take_enum("target_session_attrs", &libpq_targets)?.flatten();
    let jdbc_target = parameters.take_enum("targetServerType", &jdbc_targets)?.flatten();
    // If several servers are listed, the store needs the writable one.
    Ok(libpq_target.or(jdbc_target).or((host_count > 1).then_some(ReadWrite)))
}

/// Returns the strictest mode that any parameter specifies.
fn take_ssl_mode(parameters: &mut Parameters, is_jdbc: bool) -> Result<Option<SslMode>, Invalid> {
    let factories = [
        ("org.postgresql.ssl.NonValidatingFactory", false),
        ("org.postgresql.ssl.LibPQFactory", true),
    ];
    let is_validating = parameters.take_enum("sslfactory", &factories)?.unwrap_or(true);
    let mode = parameters.take_enum("sslmode", SSL_MODES)?;
    // `ssl` is a boolean in libpq's and JDBC's URLs, and a mode in asyncpg's.
    let ssl = parameters.take("ssl").map(|parameter| match parameter.parse_boolean() {
        Ok(true) if is_jdbc && is_validating && mode.is_none() => Ok(SslMode::VerifyFull),
        Ok(true) => Ok(SslMode::Require),
        Ok(false) => Ok(SslMode::Disable),
        Err(_) => parameter.parse_enum(SSL_MODES),
    });
    let is_required = parameters.take_boolean("requiressl")? == Some(true);
    Ok(mode.max(ssl.transpose()?).max(is_required.then_some(SslMode::Require)))
}

fn take_tls(
    parameters: &mut Parameters,
    is_jdbc: bool,
    hosts: &[Host],
    home_directory: Option<&Path>,
) -> Result<(SslMode, TlsOptions), Invalid> {
    let is_strict = parameters.take_prisma_verification()? == Some(true);
    let mode = take_ssl_mode(parameters, is_jdbc)?.max(is_strict.then_some(SslMode::VerifyFull));
    let find_default = |name: &str| {
        Some(home_directory?.join(".postgresql").join(name)).filter(|path| path.exists())
    };
    let root_path = parameters.take_path("sslrootcert")?.or_else(|| find_default("root.crt"));
    let roots = root_path.map(RootSource::from_path).or(is_strict.then_some(RootSource::System));
    let mode = match (mode, &roots) {
        (None | Some(SslMode::VerifyFull), Some(RootSource::System)) => SslMode::VerifyFull,
        (_, Some(RootSource::System)) => {
            return Err(Invalid(
                "sslrootcert=system needs sslmode=verify-full, since anyone can obtain a public certificate".into(),
            ));
        }
        (mode, _) => mode.unwrap_or(SslMode::Prefer),
    };

    let mut crl_paths = Vec::from_iter(parameters.take_path("sslcrl")?);
    crl_paths.extend(parameters.take_path("sslcrldir")?);
    if crl_paths.is_empty() && matches!(roots, Some(RootSource::Paths(_))) {
        crl_paths.extend(find_default("root.crl"));
    }
    // TLS does not apply to Unix sockets.
    let can_use_tls = mode != SslMode::Disable && !hosts.iter().all(Host::is_socket);
    if can_use_tls && roots.is_none() && (mode >= SslMode::VerifyCa || !crl_paths.is_empty()) {
        return Err(Invalid(
            "there is no root certificate to verify the database server with; set sslrootcert to a CA's file or to \"system\", or create ~/.postgresql/root.crt".into(),
        ));
    }

    let certificate_modes = [("allow", true), ("disable", false)];
    let sends_certificate = parameters.take_enum("sslcertmode", &certificate_modes)? != Some(false);
    let certificate = parameters.take_path("sslcert")?.or_else(|| find_default("postgresql.crt"));
    let key = parameters.take_path("sslkey")?.or_else(|| find_default("postgresql.key"));
    let mut take_version = |key| {
        let parameter = parameters.take(key).filter(|parameter| !parameter.value.is_empty());
        parameter
            .map(|parameter| parameter.parse_tls_versions().map(|versions| versions[0]))
            .transpose()
    };
    let min_version = take_version("ssl_min_protocol_version")?.unwrap_or(TlsVersion::V1_2);
    let max_version = take_version("ssl_max_protocol_version")?.unwrap_or(TlsVersion::V1_3);
    let tls = TlsOptions {
        roots,
        crl_paths,
        host_name_rules: (mode == SslMode::VerifyFull).then_some(HostNameRules::Libpq),
        client_certificate: certificate.filter(|_| sends_certificate),
        client_key: key,
        versions: TlsVersion::select_supported_versions(|version| {
            (min_version..=max_version).contains(&version)
        })?,
        sends_server_name: parameters.take_boolean("sslsni")?.unwrap_or(true),
        application_protocol: Some("postgresql"),
    };
    Ok((mode, tls))
}

fn parse_allowed_methods(parameter: &Parameter) -> Result<Vec<&'static str>, Invalid> {
    let is_negated = parameter.value.starts_with('!');
    let mut listed_methods = Vec::new();
    for item in parameter.value.split(',') {
        match if is_negated { item.strip_prefix('!') } else { Some(item) } {
            Some(name)
                if AUTHENTICATION_METHODS.contains(&name) && !listed_methods.contains(&name) =>
            {
                listed_methods.push(name);
            }
            _ => {
                return Err(parameter.create_error(&format!(
                    "distinct items of {}, with a ! before all or none of them",
                    AUTHENTICATION_METHODS.join(", ")
                )));
            }
        }
    }
    let is_allowed = |method: &&str| listed_methods.contains(method) != is_negated;
    Ok(AUTHENTICATION_METHODS.into_iter().filter(is_allowed).collect())
}

/// Prisma's `schema`, or the first schema of another driver's search path.
fn take_schema(parameters: &mut Parameters) -> Result<Option<String>, Invalid> {
    let from_search_path = parameters.take_text("search_path").and_then(|search_path| {
        let first = search_path.split(',').map(str::trim).find(|name| !name.contains("$user"))?;
        Some(match first.strip_prefix('"') {
            Some(quoted) => quoted.trim_end_matches('"').to_owned(),
            None => first.to_ascii_lowercase(),
        })
    });
    let schema = parameters.take_text("schema").or(from_search_path);
    let is_valid = |name: &str| {
        (1..=63).contains(&name.len())
            && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
    };
    match schema {
        Some(name) if !is_valid(&name) => Err(Invalid(
            "the database URL's schema must be 1 to 63 bytes of letters, digits, _ and -".into(),
        )),
        schema => Ok(schema),
    }
}

/// The driver sends `client_encoding` and `TimeZone` itself, and the server applies those after
/// `options`. So no parameter can change them.
fn take_driver_options(parameters: &mut Parameters) -> Result<PgConnectOptions, Invalid> {
    // Only the driver's URL parser accepts `options` as it is written.
    let mut url = url::Url::parse("postgres://").map_err(|error| Invalid(error.to_string()))?;
    // A password keeps the driver from reading the password file.
    url.query_pairs_mut().append_pair("password", "");
    url.query_pairs_mut()
        .extend_pairs(parameters.take_text("options").map(|options| ("options", options)));
    for Parameter { source, value } in parameters.take_prefixed_parameters("options[") {
        url.query_pairs_mut().append_pair(&source, &value);
    }
    let mut options =
        PgConnectOptions::from_url(&url).map_err(|error| Invalid(error.to_string()))?;
    if let Some(capacity) = parameters.take_number("statement-cache-capacity")? {
        options = options.statement_cache_capacity(capacity as usize);
    }
    let user = parameters.take_text("user").unwrap_or_else(|| options.get_username().into());
    let application_name = parameters.take_text("application_name");
    Ok(options
        .username(&user)
        .database(&parameters.take_text("dbname").unwrap_or(user))
        .application_name(application_name.as_deref().unwrap_or("shiftboss"))
        // PgBouncer would refuse a connection that sets `extra_float_digits`.
        .extra_float_digits(None)
        .disable_statement_logging())
}
