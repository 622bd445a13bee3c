//! Parses certificates and CRLs, including the X.509 v1 forms that OpenSSL's tools produce.

use rustls::pki_types::SignatureVerificationAlgorithm;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_cert::TbsCertificate;
use x509_cert::crl::RevokedCert;
use x509_cert::der::asn1::{AnyRef, BitStringRef};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::{rfc5912, rfc8410};
use x509_cert::der::{self, Decode, Encode, Reader, SliceReader, Tag, Tagged};
use x509_cert::ext::Extensions;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints,
    SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::name::Name;
use x509_cert::time::Time;

pub(super) type Algorithms<'a> = &'a [&'static dyn SignatureVerificationAlgorithm];

/// Returns the encoding of each element of a DER sequence.
fn split_sequence(der: &[u8]) -> der::Result<Vec<&[u8]>> {
    let mut reader = SliceReader::new(AnyRef::from_der(der)?.value())?;
    let mut elements = Vec::new();
    while !reader.is_finished() {
        elements.push(reader.tlv_bytes()?);
    }
    Ok(elements)
}

/// The envelope of a certificate or a CRL, with the signed bytes as they were received.
#[derive(Debug)]
pub(super) struct SignedData {
    message: Vec<u8>,
    /// The contents of the `AlgorithmIdentifier`.
    algorithm: Vec<u8>,
    signature: Vec<u8>,
}

impl SignedData {
    fn from_der(der: &[u8]) -> der::Result<Self> {
        let [message, algorithm, signature] = split_sequence(der)?[..] else {
            return Err(der::ErrorKind::Failed.into());
        };
        Ok(Self {
            message: message.into(),
            algorithm: AnyRef::from_der(algorithm)?.value().into(),
            signature: BitStringRef::from_der(signature)?.raw_bytes().into(),
        })
    }

    pub(super) fn is_signed_by(&self, issuer: &Certificate, algorithms: Algorithms) -> bool {
        let matching =
            algorithms.iter().filter(|algorithm| *algorithm.signature_alg_id() == *self.algorithm);
        issuer.has_signed(&self.message, &self.signature, &Vec::from_iter(matching.copied()))
    }
}

#[derive(Debug)]
pub(in crate::store) struct Certificate {
    pub(super) der: Vec<u8>,
    pub(super) signed_data: SignedData,
    pub(super) fields: TbsCertificate,
    /// The encoded `SubjectPublicKeyInfo`.
    pub(super) public_key_info: Vec<u8>,
    /// The contents of its `AlgorithmIdentifier`.
    key_algorithm: Vec<u8>,
    pub(super) basic_constraints: Option<BasicConstraints>,
    pub(super) key_usage: Option<KeyUsage>,
    pub(super) extended_key_usage: Option<ExtendedKeyUsage>,
    pub(super) subject_key_id: Option<SubjectKeyIdentifier>,
    pub(super) authority_key_id: Option<AuthorityKeyIdentifier>,
    pub(super) alternative_names: Vec<GeneralName>,
}

fn decode_extension<'a, T: Decode<'a, Error = der::Error> + AssociatedOid>(
    fields: &'a TbsCertificate,
) -> der::Result<Option<T>> {
    Ok(fields.get_extension::<T>()?.map(|(_, extension)| extension))
}

impl Certificate {
    pub(in crate::store) fn from_der(der: &[u8]) -> der::Result<Self> {
        let signed_data = SignedData::from_der(der)?;
        let fields = TbsCertificate::from_der(&signed_data.message)?;
        let key = fields.subject_public_key_info();
        Ok(Self {
            der: der.into(),
            signed_data,
            public_key_info: key.to_der()?,
            key_algorithm: AnyRef::from_der(&key.algorithm.to_der()?)?.value().into(),
            basic_constraints: decode_extension(&fields)?,
            key_usage: decode_extension(&fields)?,
            extended_key_usage: decode_extension(&fields)?,
            subject_key_id: decode_extension(&fields)?,
            authority_key_id: decode_extension(&fields)?,
            alternative_names: decode_extension::<SubjectAltName>(&fields)?
                .map_or_default(|names| names.0),
            fields,
        })
    }

    /// Whether `signature` is this certificate's key's signature of `message`.
    pub(super) fn has_signed(
        &self,
        message: &[u8],
        signature: &[u8],
        algorithms: Algorithms,
    ) -> bool {
        let key = self.fields.subject_public_key_info().subject_public_key.raw_bytes();
        algorithms.iter().any(|algorithm| {
            *algorithm.public_key_alg_id() == *self.key_algorithm
                && algorithm.verify_signature(key, message, signature).is_ok()
        })
    }

    pub(super) fn list_extensions(&self) -> &[x509_cert::ext::Extension] {
        self.fields.extensions().map_or(&[], Vec::as_slice)
    }

    pub(super) fn has_name_constraints(&self) -> bool {
        self.list_extensions().iter().any(|extension| extension.extn_id == NameConstraints::OID)
    }

    /// The `tls-server-end-point` channel binding of RFC 5929: the certificate's hash, by the hash
    /// function of its signature. EdDSA has none.
    pub(in crate::store) fn compute_channel_binding(&self) -> Option<Vec<u8>> {
        use rfc5912::*;
        let algorithm = self.fields.signature();
        // RSASSA-PSS names its hash function in its parameters.
        let parameters =
            algorithm.parameters.as_ref().map_or(&[][..], |parameters| parameters.value());
        let uses_hash = |[rsa, ecdsa, hash]: [der::oid::ObjectIdentifier; 3]| {
            [rsa, ecdsa].contains(&algorithm.oid)
                || memchr::memmem::find(parameters, hash.as_bytes()).is_some()
        };
        Some(if [rfc8410::ID_ED_25519, rfc8410::ID_ED_448].contains(&algorithm.oid) {
            return None;
        } else if uses_hash([SHA_224_WITH_RSA_ENCRYPTION, ECDSA_WITH_SHA_224, ID_SHA_224]) {
            Sha224::digest(&self.der).to_vec()
        } else if uses_hash([SHA_384_WITH_RSA_ENCRYPTION, ECDSA_WITH_SHA_384, ID_SHA_384]) {
            Sha384::digest(&self.der).to_vec()
        } else if uses_hash([SHA_512_WITH_RSA_ENCRYPTION, ECDSA_WITH_SHA_512, ID_SHA_512]) {
            Sha512::digest(&self.der).to_vec()
        } else {
            Sha256::digest(&self.der).to_vec()
        })
    }
}

#[derive(Debug)]
pub(super) struct Crl {
    pub(super) signed_data: SignedData,
    pub(super) issuer: Name,
    pub(super) this_update: Time,
    pub(super) next_update: Option<Time>,
    pub(super) revoked: Vec<RevokedCert>,
    pub(super) extensions: Extensions,
}

impl Crl {
    /// The library's own type requires the version field, which a v1 CRL omits.
    pub(super) fn from_der(der: &[u8]) -> der::Result<Self> {
        let signed_data = SignedData::from_der(der)?;
        let mut elements = split_sequence(&signed_data.message)?;
        elements.retain(|element| {
            AnyRef::from_der(element).is_ok_and(|value| value.tag() != Tag::Integer)
        });
        let [_algorithm, issuer, this_update, ref optional_elements @ ..] = elements[..] else {
            return Err(der::ErrorKind::Failed.into());
        };
        let (issuer, this_update) = (Name::from_der(issuer)?, Time::from_der(this_update)?);
        let (mut next_update, mut revoked, mut extensions) = Default::default();
        for element in optional_elements {
            let any = AnyRef::from_der(element)?;
            match any.tag() {
                Tag::Sequence => revoked = Vec::from_der(element)?,
                Tag::ContextSpecific { .. } => extensions = Vec::from_der(any.value())?,
                _ => next_update = Some(Time::from_der(element)?),
            }
        }
        Ok(Self { signed_data, issuer, this_update, next_update, revoked, extensions })
    }
}
