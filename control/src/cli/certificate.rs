//! `flint certificate`

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use chrono::{Datelike, Utc};
use flint_host::files::write_durably;
use flint_service::tls;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

use crate::output;

const YEARS_VALID: i32 = 10;
pub const LOOPBACK: [&str; 2] = ["localhost", "127.0.0.1"];

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder that has no certificate yet
    #[arg(id = "folder", value_name = "DIR")]
    dir: PathBuf,
    /// A name or address that it is for, besides localhost; without one, it is for the services
    #[arg(long)]
    host: Vec<String>,
}

pub fn run(Arguments { dir, mut host }: Arguments) -> anyhow::Result<()> {
    ensure!(!dir.join(tls::CERTIFICATE).exists(), "{} has a certificate already", dir.display());
    if host.is_empty() {
        host.push(tls::SERVICE_NAME.into());
    }
    host.extend(LOOPBACK.map(String::from));
    write(&dir, host)?;
    output::quietly(&serde_json::json!({"dir": dir}))
}

/// The authority's key is not kept, so it vouches for this certificate alone.
pub fn write(dir: &Path, hosts: Vec<String>) -> anyhow::Result<()> {
    let params = |name: &str, hosts: Vec<String>| {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = rcgen::date_time_ymd(Utc::now().year() - 1, 1, 1);
        params.not_after = rcgen::date_time_ymd(Utc::now().year() + YEARS_VALID + 1, 1, 1);
        anyhow::Ok((params, KeyPair::generate()?))
    };
    let (mut authority, authority_key) = params("Flint authority", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let (mut own, key) = params("Flint", hosts)?;
    own.use_authority_key_identifier_extension = true;
    own.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let authority_pem = authority.self_signed(&authority_key)?.pem();
    let own_pem = own.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?.pem();
    let save = |name: &str, text: String| {
        let path = dir.join(name);
        write_durably(&path, text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))
    };
    save(tls::AUTHORITY, authority_pem)?;
    save(tls::KEY, key.serialize_pem())?;
    // The certificate is written last, so a folder that has it has the other two files too.
    save(tls::CERTIFICATE, own_pem)
}
