//! Reading certificates and their keys.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
pub use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};
use yasna::{ASN1Result, Tag};

pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub fn read_all(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let all = CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>()?;
        ensure!(!all.is_empty(), "it has none in PEM format");
        Ok(all)
    };
    read().with_context(|| format!("cannot read a certificate from {}", path.display()))
}

/// The text of a file with these certificates, and without any key that was beside them.
pub fn to_pem(all: &[CertificateDer]) -> String {
    pem::encode_many(&Vec::from_iter(all.iter().map(|it| pem::Pem::new("CERTIFICATE", &**it))))
}

/// Finds the key of the chain's first certificate. The file may have others too, so that a
/// certificate can be replaced without a moment in which it lacks its key.
pub fn read_key(
    path: &Path,
    chain: &[CertificateDer<'static>],
) -> anyhow::Result<PrivateKeyDer<'static>> {
    let unreadable = || format!("cannot read a key from {}", path.display());
    let mut failure = anyhow::anyhow!("it has none in PEM format").context(unreadable());
    for key in PrivateKeyDer::pem_file_iter(path).with_context(unreadable)? {
        let key = key.with_context(unreadable)?;
        match CertifiedKey::from_der(chain.into(), key.clone_key(), &provider()) {
            Ok(_) => return Ok(key),
            Err(error) => {
                failure = anyhow::anyhow!(error).context(format!("cannot use {}", path.display()))
            }
        }
    }
    Err(failure)
}

/// The start of what `openssl x509 -fingerprint -sha256` prints.
pub fn fingerprint(certificate: &CertificateDer) -> String {
    hex::encode(&Sha256::digest(certificate)[..8])
}

/// The encoded members of an ASN.1 sequence.
fn members(sequence: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    yasna::parse_der(sequence, |it| it.collect_sequence_of(|member| member.read_der()))
}

/// The fields from the serial number on (RFC 5280, 4.1).
fn fields(certificate: &CertificateDer) -> Option<Vec<Vec<u8>>> {
    const VERSION_TAG: u8 = 0xA0;
    let all = members(members(certificate).ok()?.first()?).ok()?;
    Some(all.into_iter().skip_while(|it| it.first() == Some(&VERSION_TAG)).collect())
}

/// The encoded name of the authority that has signed it.
pub fn issuer(certificate: &CertificateDer) -> Option<Vec<u8>> {
    fields(certificate)?.into_iter().nth(2)
}

pub fn public_key(certificate: &CertificateDer) -> Option<Vec<u8>> {
    fields(certificate)?.into_iter().nth(5)
}

/// The host names and addresses that it is for (RFC 5280, 4.2.1.6).
pub fn hosts_of(certificate: &CertificateDer) -> Vec<String> {
    const ALTERNATIVE_NAMES: &[u8] = &[6, 3, 0x55, 0x1D, 0x11];
    let tagged = |bytes: &[u8]| yasna::parse_der(bytes, |it| it.read_tagged_der()).ok();
    let names = || {
        let extensions = members(tagged(fields(certificate)?.last()?)?.value()).ok()?;
        let mut extensions = extensions.iter().filter_map(|it| members(it).ok());
        let names = extensions.find(|it| it.first().is_some_and(|id| id == ALTERNATIVE_NAMES))?;
        members(tagged(names.last()?)?.value()).ok()
    };
    let host = |name: &Vec<u8>| match tagged(name)? {
        it if it.tag() == Tag::context(2) => String::from_utf8(it.value().into()).ok(),
        it if it.tag() == Tag::context(7) => {
            let short = <[u8; 4]>::try_from(it.value()).map(IpAddr::from);
            let long = <[u8; 16]>::try_from(it.value()).map(IpAddr::from);
            Some(short.or(long).ok()?.to_string())
        }
        _ => None,
    };
    names().unwrap_or_default().iter().filter_map(host).collect()
}

/// In seconds since 1970.
pub fn expiry(certificate: &CertificateDer) -> Option<i64> {
    let end = members(fields(certificate)?.get(3)?).ok()?.pop()?;
    let before_2050 = yasna::parse_der(&end, |it| Ok(*it.read_utctime()?.datetime()));
    let later = |_| yasna::parse_der(&end, |it| Ok(*it.read_generalized_time()?.datetime()));
    Some(before_2050.or_else(later).ok()?.unix_timestamp())
}
