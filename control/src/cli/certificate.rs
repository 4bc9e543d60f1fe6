//! `flint certificate`

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use chrono::{Datelike, Utc};
use flint_host::files::write_durably;
use flint_service::tls::{self, Peer};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

use crate::output;

const YEARS_VALID: i32 = 10;
const LOOPBACK: [&str; 2] = ["localhost", "127.0.0.1"];

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder that has no certificate yet, or the services' if it has none for the agents
    #[arg(id = "folder", value_name = "DIR")]
    dir: PathBuf,
    /// A name or address that it is for, besides localhost; without one, it is for the services and the agents
    #[arg(long)]
    host: Vec<String>,
}

pub fn run(Arguments { dir, host }: Arguments) -> anyhow::Result<()> {
    let has_certificate = dir.join(tls::CERTIFICATE).exists();
    let lacks_only_agents = host.is_empty()
        && tls::check(&dir, tls::AUTHORITY, Peer::Service).is_ok()
        && !dir.join(Peer::Agent.authority()).exists();
    ensure!(lacks_only_agents || !has_certificate, "{} has a certificate already", dir.display());
    match host.is_empty() {
        true => complete_for_services(&dir)?,
        false => complete(&dir, &host, tls::AUTHORITY)?,
    }
    output::quietly(&serde_json::json!({"dir": dir}))
}

/// Writes whichever is missing of the services' certificate and, in a subfolder, the agents'. Then
/// it gives each of the two folders the other's authority.
pub fn complete_for_services(dir: &Path) -> anyhow::Result<()> {
    let agents = dir.join(tls::AGENT_FOLDER);
    for (peer, own, other) in [(Peer::Service, dir, &*agents), (Peer::Agent, &*agents, dir)] {
        complete(own, &[peer.name().into()], peer.authority())?;
        let authority = tls::public_part(&own.join(peer.authority()))?;
        if tls::public_part(&other.join(peer.authority())).ok().as_ref() != Some(&authority) {
            save(&other.join(peer.authority()), &authority)?;
        }
    }
    Ok(())
}

/// Writes a certificate for `hosts` and for localhost, unless the folder has one. The authority's
/// key is not kept, so it vouches for this certificate alone.
pub fn complete(dir: &Path, hosts: &[String], authority_file: &str) -> anyhow::Result<()> {
    if dir.join(tls::CERTIFICATE).exists() {
        return Ok(());
    }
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
    let (mut own, key) = params("Flint", [hosts, &LOOPBACK.map(String::from)].concat())?;
    own.use_authority_key_identifier_extension = true;
    own.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let authority_pem = authority.self_signed(&authority_key)?.pem();
    let own_pem = own.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?.pem();
    save(&dir.join(authority_file), &authority_pem)?;
    save(&dir.join(tls::KEY), &key.serialize_pem())?;
    // The certificate is written last, so a folder that has it has the other two files too.
    save(&dir.join(tls::CERTIFICATE), &own_pem)
}

fn save(path: &Path, text: &str) -> anyhow::Result<()> {
    write_durably(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}
