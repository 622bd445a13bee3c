//! The TLS client for database servers. Its files are read for each connection, so that renewed
//! certificates and CRLs take effect without a restart.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme, SupportedProtocolVersion};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::verification::{TrustStore, verify_server};
use super::x509::{Certificate, Crl};
use super::{ConnectError, Host, HostNameRules, Stream};
use crate::model::Invalid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::store) enum TlsVersion {
    /// TLS 1.0 or 1.1, which are never negotiated.
    Legacy,
    V1_2,
    V1_3,
}

impl TlsVersion {
    pub(in crate::store) fn select_supported_versions(
        is_allowed: impl Fn(Self) -> bool,
    ) -> Result<Vec<&'static SupportedProtocolVersion>, Invalid> {
        let supported =
            [(Self::V1_2, &rustls::version::TLS12), (Self::V1_3, &rustls::version::TLS13)];
        let allowed = supported.into_iter().filter(|(version, _)| is_allowed(*version));
        let versions = Vec::from_iter(allowed.map(|(_, protocol)| protocol));
        if versions.is_empty() {
            return Err(Invalid(
                "the database parameters allow neither TLSv1.2 nor TLSv1.3".into(),
            ));
        }
        Ok(versions)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(in crate::store) enum RootSource {
    System,
    /// Files or directories, which replace the system's roots.
    Paths(Vec<PathBuf>),
}

impl RootSource {
    pub(in crate::store) fn from_path(path: PathBuf) -> Self {
        if path == Path::new("system") { Self::System } else { Self::Paths(vec![path]) }
    }
}

pub(in crate::store) struct TlsOptions {
    /// `None` accepts any certificate.
    pub(in crate::store) roots: Option<RootSource>,
    /// Files or directories. If there are any, every issuer in the chain needs a CRL.
    pub(in crate::store) crl_paths: Vec<PathBuf>,
    /// `None` does not check the host name.
    pub(in crate::store) host_name_rules: Option<HostNameRules>,
    pub(in crate::store) client_certificate: Option<PathBuf>,
    /// `None` looks for the key in the certificate's file.
    pub(in crate::store) client_key: Option<PathBuf>,
    pub(in crate::store) versions: Vec<&'static SupportedProtocolVersion>,
    pub(in crate::store) sends_server_name: bool,
    /// For ALPN.
    pub(in crate::store) application_protocol: Option<&'static str>,
}

impl TlsOptions {
    /// Whether only encryption is required, which the driver's own TLS provides.
    pub(in crate::store) fn is_encryption_only(&self) -> bool {
        self.roots.is_none()
            && self.client_certificate.is_none()
            && self.versions.len() == rustls::ALL_VERSIONS.len()
            && self.sends_server_name
    }

    /// Reads the files. Its errors are not of the kind `Tls`, so none causes a fallback to plaintext.
    pub(in crate::store) fn create_client(&self, host: &Host) -> Result<TlsClient, ConnectError> {
        self.create_config(host)
            .map(|config| TlsClient {
                connector: Arc::new(config).into(),
                server_name: match (ServerName::try_from(host.name.clone()), host.address) {
                    (Ok(name), _) => name,
                    // It is used only for SNI, which an IP address disables.
                    (Err(_), address) => address.unwrap_or([0; 4].into()).into(),
                },
            })
            .map_err(|cause| {
                ConnectError::new(cause, "check the files that the TLS parameters name")
            })
    }

    fn create_config(&self, host: &Host) -> Result<ClientConfig, String> {
        #[expect(deprecated, reason = "sqlx links this provider, and one is enough")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier {
            trust_store: self
                .roots
                .as_ref()
                .map(|roots| self.load_trust_store(roots))
                .transpose()?,
            expected_host: self.host_name_rules.map(|rules| {
                (if host.is_socket() { "localhost".into() } else { host.name.clone() }, rules)
            }),
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&self.versions)
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.client_certificate {
            Some(path) => {
                let key_path = self.client_key.as_ref().unwrap_or(path);
                let identity = load_identity(path, key_path, &provider)?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.sends_server_name;
        config.alpn_protocols.extend(self.application_protocol.map(Vec::from));
        Ok(config)
    }

    fn load_trust_store(&self, source: &RootSource) -> Result<TrustStore, String> {
        let roots = match source {
            RootSource::System => rustls_native_certs::load_native_certs().certs,
            RootSource::Paths(paths) => read_pem_objects(paths, "root certificate")?,
        };
        // A bundle may hold a malformed root, which must not make the others unusable.
        let roots = roots.iter().filter_map(|der| Certificate::from_der(der).ok()).collect();
        let crls = read_pem_objects::<CertificateRevocationListDer>(&self.crl_paths, "CRL")?;
        let crls = crls.iter().map(|der| Crl::from_der(der)).collect::<Result<_, _>>();
        Ok(TrustStore {
            roots,
            crls: crls.map_err(|error| format!("a CRL is malformed: {error}"))?,
        })
    }
}

/// Reads every object of type `T` from files, and from the files in directories. Each of `paths`
/// must hold at least one.
fn read_pem_objects<T: PemObject>(paths: &[PathBuf], kind: &str) -> Result<Vec<T>, String> {
    let mut objects = Vec::new();
    for path in paths {
        let files = match fs::read_dir(path) {
            Ok(entries) => {
                entries.flatten().map(|entry| entry.path()).filter(|file| file.is_file()).collect()
            }
            Err(_) => vec![path.clone()],
        };
        let previous_count = objects.len();
        for file in files {
            for object in T::pem_slice_iter(&read_file(&file, kind)?) {
                objects.push(object.map_err(|_| format!("{} is not valid PEM", file.display()))?);
            }
        }
        if objects.len() == previous_count {
            return Err(format!("{} holds no {kind} in PEM format", path.display()));
        }
    }
    Ok(objects)
}

fn read_file(path: &Path, kind: &str) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read the {kind} {}: {error}", path.display()))
}

/// Does not call `with_client_auth_cert`, which rejects X.509 v1.
fn load_identity(
    certificate_path: &Path,
    key_path: &Path,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, String> {
    let chain = read_pem_objects(&[certificate_path.into()], "client certificate")?;
    let bytes = read_file(key_path, "client key")?;
    let path = key_path.display();
    if memchr::memmem::find(&bytes, b"ENCRYPTED").is_some() {
        return Err(format!("the client key {path} is encrypted; decrypt it with `openssl pkey`"));
    }
    let key = PrivateKeyDer::from_pem_slice(&bytes).or_else(|_| PrivateKeyDer::try_from(bytes));
    let key = key.map_err(|_| {
        format!("{path} holds no private key; name the client key with sslkey, or a CA's certificate with sslrootcert")
    })?;
    let key = provider.key_provider.load_private_key(key);
    Ok(CertifiedKey::new(chain, key.map_err(|error| format!("the client key {path}: {error}"))?))
}

pub(in crate::store) struct TlsClient {
    connector: TlsConnector,
    server_name: ServerName<'static>,
}

impl TlsClient {
    pub(in crate::store) async fn start_session(
        self,
        stream: Box<dyn Stream>,
    ) -> Result<TlsStream<Box<dyn Stream>>, ConnectError> {
        self.connector.connect(self.server_name, stream).await.map_err(|error| {
            match error.get_ref().is_some_and(|source| source.is::<rustls::Error>()) {
                true => error.into(),
                false => {
                    ConnectError::from_tls_failure(format!("the TLS handshake failed: {error}"))
                }
            }
        })
    }
}

#[derive(Debug)]
struct Verifier {
    trust_store: Option<TrustStore>,
    expected_host: Option<(String, HostNameRules)>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse_certificate(der: &CertificateDer) -> Result<Certificate, rustls::Error> {
    Certificate::from_der(der).map_err(|error| {
        rustls::Error::General(format!("the server sent a malformed certificate: {error}"))
    })
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(trust_store) = &self.trust_store {
            let leaf = parse_certificate(end_entity)?;
            let intermediates = intermediates.iter().map(parse_certificate);
            let intermediates = intermediates.collect::<Result<Vec<_>, _>>()?;
            let host = self.expected_host.as_ref().map(|(name, rules)| (name.as_str(), *rules));
            verify_server(&leaf, &intermediates, trust_store, host, now, self.algorithms.all)
                .map_err(rustls::Error::General)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let mapping = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = mapping.map_or(&[][..], |(_, algorithms)| algorithms);
        match parse_certificate(certificate)?.has_signed(message, signed.signature(), algorithms) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(rustls::CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let public_key = parse_certificate(certificate)?.public_key_info.into();
        verify_tls13_signature_with_raw_key(message, &public_key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
