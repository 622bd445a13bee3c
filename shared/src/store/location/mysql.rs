//! Interprets MySQL's connection parameters by the rules of the `mysql` client.

use sqlx::{ConnectOptions, mysql::MySqlConnectOptions};

use super::parameters::{Parameter, Parameters};
use crate::model::Invalid;
use crate::store::network::{Host, HostList, HostNameRules, RootSource, TlsOptions, TlsVersion};

/// Keys that match the security-parameter patterns or misspellings of one, but restrict no server.
const IGNORED_KEYS: &[&str] = &["sql_mode", "auth_plugin", "schema"];
const SSL_MODES: &[(&str, SslMode)] = &[
    ("disabled", SslMode::Disabled),
    ("preferred", SslMode::Preferred),
    ("required", SslMode::Required),
    ("verify_ca", SslMode::VerifyCa),
    ("verify_identity", SslMode::VerifyIdentity),
    // MariaDB Connector/J's aliases.
    ("disable", SslMode::Disabled),
    ("trust", SslMode::Required),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyIdentity),
];
/// Other drivers' boolean parameters, and the mode that each selects if it is true.
const MODE_FLAGS: &[(&str, SslMode)] = &[
    ("ssl_disabled", SslMode::Disabled),
    ("requireSSL", SslMode::Required),
    ("verifyServerCertificate", SslMode::VerifyCa),
    ("ssl_verify_cert", SslMode::VerifyCa),
    ("ssl_verify_identity", SslMode::VerifyIdentity),
    ("ssl_check_hostname", SslMode::VerifyIdentity),
    ("ssl-verify-server-cert", SslMode::VerifyIdentity),
];

/// In order of strictness.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::store) enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

pub struct MysqlOptions {
    pub(in crate::store) hosts: HostList,
    pub(in crate::store) user: String,
    pub(in crate::store) password: String,
    pub(in crate::store) database: String,
    /// All connection options except the host and TLS. No parameter changes its character set or time zone.
    pub(in crate::store) driver_options: MySqlConnectOptions,
    pub(in crate::store) ssl_mode: SslMode,
    pub(in crate::store) tls: TlsOptions,
}

impl MysqlOptions {
    pub(super) fn new(mut parameters: Parameters) -> Result<Self, Invalid> {
        let mut hosts = parameters.take_hosts(None, 3306)?;
        if let Some(name) = parameters.take_text("socket") {
            hosts = vec![Host { name, address: None, port: hosts[0].port }];
        }
        for host in hosts.iter_mut().filter(|host| host.name.is_empty()) {
            host.name = "localhost".into();
        }
        let (ssl_mode, tls) = take_tls(&mut parameters)?;
        // Without TLS, the driver encrypts the password with an unverified public key from the server.
        if parameters.take_boolean("allowPublicKeyRetrieval")? == Some(false)
            && ssl_mode < SslMode::Required
        {
            return Err(Invalid(
                "allowPublicKeyRetrieval=false needs ssl-mode=required or stricter".into(),
            ));
        }
        let user = parameters.take_text("user").unwrap_or("root".into());
        let password = parameters.take_text("password").unwrap_or_default();
        let database = parameters.take_text("dbname");
        let mut driver_options = MySqlConnectOptions::new().username(&user).password(&password);
        if let Some(capacity) = parameters.take_number("statement-cache-capacity")? {
            driver_options = driver_options.statement_cache_capacity(capacity as usize);
        }
        parameters.reject_unsupported(IGNORED_KEYS, "sslmode, sslca, sslcert and sslkey")?;
        let database = database.ok_or_else(|| {
            Invalid("the database URL names no database; end it with /NAME".into())
        })?;
        Ok(Self {
            // Drivers differ in the unit of `connectTimeout`, so it is not read.
            hosts: HostList::new(hosts, None),
            driver_options: driver_options
                .charset("utf8mb4")
                .database(&database)
                .disable_statement_logging(),
            user,
            password,
            database,
            ssl_mode,
            tls,
        })
    }
}

/// Returns the mode from the parameter of a driver that trusts the system's roots by default:
/// Prisma's `sslaccept`, Go's `tls`, or the JSON in `ssl` of Node's mysql2. Any other `ssl` value
/// is a boolean.
fn take_driver_mode(parameters: &mut Parameters) -> Result<Option<SslMode>, Invalid> {
    let select_mode = |verifies| if verifies { SslMode::VerifyIdentity } else { SslMode::Required };
    let prisma_mode = parameters.take_prisma_verification()?.map(select_mode);
    let go_modes = [
        ("true", SslMode::VerifyIdentity),
        ("skip-verify", SslMode::Required),
        ("preferred", SslMode::Preferred),
        ("false", SslMode::Disabled),
    ];
    let go_mode = parameters.take_enum("tls", &go_modes)?;
    let parse_ssl = |parameter: Parameter| {
        match parameter.value.replace(' ', "").as_str() {
        "{}" | r#"{"rejectUnauthorized":true}"# => Ok(select_mode(true)),
        r#"{"rejectUnauthorized":false}"# => Ok(select_mode(false)),
        // The value is not shown, since such an object may hold a private key.
        object if object.starts_with('{') => Err(Invalid(
            "the database parameter ssl supports only the key rejectUnauthorized; use sslca, sslcert and sslkey".into(),
        )),
        _ => Ok(if parameter.parse_boolean()? { SslMode::Required } else { SslMode::Disabled }),
    }
    };
    Ok(prisma_mode.max(go_mode).max(parameters.take("ssl").map(parse_ssl).transpose()?))
}

/// Applies the strictest mode that any parameter specifies.
fn take_tls(parameters: &mut Parameters) -> Result<(SslMode, TlsOptions), Invalid> {
    let driver_mode = take_driver_mode(parameters)?;
    let mut mode = driver_mode;
    if let Some(mut parameter) = parameters.take("sslmode") {
        parameter.value.make_ascii_lowercase();
        mode = mode.max(Some(parameter.parse_enum(SSL_MODES)?));
    }
    for &(key, flag_mode) in MODE_FLAGS {
        mode = mode.max((parameters.take_boolean(key)? == Some(true)).then_some(flag_mode));
    }
    let roots = match (parameters.take_path("sslca")?, parameters.take_path("sslcapath")?) {
        (None, None) => {
            (driver_mode == Some(SslMode::VerifyIdentity)).then_some(RootSource::System)
        }
        (Some(path), None) | (None, Some(path)) => Some(RootSource::from_path(path)),
        (Some(file), Some(directory)) => Some(RootSource::Paths(vec![file, directory])),
    };
    let mode = match (mode, &roots) {
        (None | Some(SslMode::VerifyIdentity), Some(RootSource::System)) => SslMode::VerifyIdentity,
        (_, Some(RootSource::System)) => {
            return Err(Invalid(
                "sslca=system needs sslmode=verify_identity, since anyone can obtain a public certificate".into(),
            ));
        }
        (None, Some(_)) => SslMode::VerifyCa,
        (mode, _) => mode.unwrap_or(SslMode::Preferred),
    };
    let mut crl_paths = Vec::from_iter(parameters.take_path("sslcrl")?);
    crl_paths.extend(parameters.take_path("sslcrlpath")?);
    if roots.is_none() && (mode >= SslMode::VerifyCa || !crl_paths.is_empty()) {
        return Err(Invalid(
            "there is no root certificate to verify the database server with; set sslca to a CA's file or to \"system\"".into(),
        ));
    }
    let versions = parameters
        .take("tls-version")
        .map(|parameter| parameter.parse_tls_versions())
        .transpose()?;
    let tls = TlsOptions {
        roots,
        crl_paths,
        host_name_rules: (mode == SslMode::VerifyIdentity).then_some(HostNameRules::Libmysql),
        client_certificate: parameters.take_path("sslcert")?,
        client_key: parameters.take_path("sslkey")?,
        versions: TlsVersion::select_supported_versions(|version| {
            versions.as_ref().is_none_or(|list| list.contains(&version))
        })?,
        sends_server_name: true,
        application_protocol: None,
    };
    Ok((mode, tls))
}
