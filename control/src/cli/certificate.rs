//! `flint certificate`

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use chrono::{Datelike, Utc};
use flint_host::files::{if_found, missing_is_fine, write_durably};
use flint_service::certificate::{self, CertificateDer, hosts_of};
use flint_service::rotation::Step;
use flint_service::tls::{self, Authorities, Peer};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};

use crate::output;

const YEARS_VALID: i32 = 10;
const LOOPBACK: [&str; 2] = ["localhost", "127.0.0.1"];
const AUTHORITY_NAME: &str = "Flint authority";
/// The new authority's certificate for the server, from the first step to the last.
const NEXT: &str = "next.crt";

pub const EXAMPLES: &str = "\
Examples:
  flint certificate tls/api --host flint.example.com --authority-key /safe/api-authority.key
  flint certificate tls/api --renew --authority-key /safe/api-authority.key
  flint certificate tls/services --step add";

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of the certificate
    #[arg(id = "folder", value_name = "DIR")]
    dir: PathBuf,
    /// A name or address that it is for, besides localhost; without one, it is for the services and the agents
    #[arg(long, conflicts_with_all = ["renew", "step"])]
    host: Vec<String>,
    /// Where to keep the key of a new authority, or to find it for --renew [default: it is not kept]
    #[arg(long, value_name = "FILE")]
    authority_key: Option<PathBuf>,
    /// Replace the certificate and its key, under the same authority
    #[arg(long, requires = "authority_key", conflicts_with = "step")]
    renew: bool,
    /// Take one step of the change to a new authority and certificate
    #[arg(long)]
    step: Option<Step>,
}

pub fn run(Arguments { dir, host, authority_key, renew, step }: Arguments) -> anyhow::Result<()> {
    let key_file = authority_key.as_deref();
    if let Some(step) = step {
        take_step(&dir, step, key_file)?;
    } else if let Some(key_file) = key_file.filter(|_| renew) {
        Folder::all_in(&dir)?.iter().try_for_each(|it| it.renew(key_file))?;
    } else {
        let lacks_only_agents = host.is_empty()
            && !dir.join(Peer::Agent.authority()).exists()
            && chain_in(&dir)
                .is_ok_and(|it| hosts_of(&it[0]).contains(&Peer::Service.name().into()));
        ensure!(
            lacks_only_agents || !dir.join(tls::CERTIFICATE).exists(),
            "{} has a certificate already; --renew and --step replace it",
            dir.display()
        );
        match host.is_empty() {
            true => complete_both(&dir, key_file)?,
            false => create(&dir, &host, tls::AUTHORITY, key_file)?,
        }
    }
    output::quietly(&serde_json::json!({"dir": dir}))
}

/// Writes whichever is missing of the services' certificate and, in a subfolder, the agents'.
pub fn complete_for_services(dir: &Path) -> anyhow::Result<()> {
    complete_both(dir, None)
}

/// Writes a certificate for `hosts` and for localhost, unless the folder has one. The authority's
/// key is not kept, so it vouches for this certificate alone.
pub fn complete(dir: &Path, hosts: &[String], authority_file: &str) -> anyhow::Result<()> {
    create(dir, hosts, authority_file, None)
}

fn complete_both(dir: &Path, key_file: Option<&Path>) -> anyhow::Result<()> {
    for (peer, own) in [(Peer::Service, dir), (Peer::Agent, &*dir.join(tls::AGENT_FOLDER))] {
        create(own, &[peer.name().into()], peer.authority(), key_file)?;
    }
    exchange_authorities(dir)
}

/// Gives the services' folder and the agents' each other's authorities.
fn exchange_authorities(dir: &Path) -> anyhow::Result<()> {
    let agents = dir.join(tls::AGENT_FOLDER);
    for (peer, own, other) in [(Peer::Service, dir, &*agents), (Peer::Agent, &*agents, dir)] {
        let authorities = certificate::read_all(&own.join(peer.authority()))?;
        save(&other.join(peer.authority()), &certificate::to_pem(&authorities))?;
    }
    Ok(())
}

fn create(
    dir: &Path,
    hosts: &[String],
    authority_file: &str,
    key_file: Option<&Path>,
) -> anyhow::Result<()> {
    if dir.join(tls::CERTIFICATE).exists() {
        return Ok(());
    }
    let (authority, authority_key) = new_authority(key_file)?;
    let (own, key) = issue([hosts, &LOOPBACK.map(String::from)].concat(), &authority_key)?;
    save(&dir.join(authority_file), &authority)?;
    save(&dir.join(tls::KEY), &key)?;
    // The certificate is written last, so a folder that has it has the other two files too.
    save(&dir.join(tls::CERTIFICATE), &own)
}

/// Each step can be repeated, and the folder is in good order after each file that it writes.
pub fn take_step(dir: &Path, step: Step, key_file: Option<&Path>) -> anyhow::Result<()> {
    let folders = Folder::all_in(dir)?;
    for folder in &folders {
        match step {
            Step::Add => folder.add(key_file)?,
            Step::Switch => folder.switch()?,
            Step::Drop => folder.drop_old()?,
        }
    }
    if folders.len() > 1 { exchange_authorities(dir) } else { Ok(()) }
}

/// Whether the folder's certificate is one that this command has made.
pub fn is_ours(dir: &Path) -> anyhow::Result<bool> {
    Ok(is_from_our_authority(&chain_in(dir)?[0]))
}

/// A folder with a certificate of ours.
struct Folder {
    dir: PathBuf,
    authorities: PathBuf,
    chain: Vec<CertificateDer<'static>>,
}

impl Folder {
    /// The services' folder has the agents' in it.
    fn all_in(dir: &Path) -> anyhow::Result<Vec<Folder>> {
        let agents =
            dir.join(Peer::Agent.authority()).exists().then(|| dir.join(tls::AGENT_FOLDER));
        let all = [(dir.into(), Peer::Service)].into_iter().chain(agents.zip(Some(Peer::Agent)));
        let open = |(dir, peer): (PathBuf, Peer)| {
            let advice = "is not from `flint certificate`, so ask its own authority for a new one";
            ensure!(is_ours(&dir)?, "the certificate in {} {advice}", dir.display());
            Ok(Folder { authorities: dir.join(peer.authority()), chain: chain_in(&dir)?, dir })
        };
        all.map(open).collect()
    }

    fn next(&self) -> anyhow::Result<Option<Vec<CertificateDer<'static>>>> {
        let file = self.dir.join(NEXT);
        file.exists().then(|| certificate::read_all(&file)).transpose()
    }

    fn renew(&self, key_file: &Path) -> anyhow::Result<()> {
        let (dir, file) = (self.dir.display(), key_file.display());
        ensure!(self.next()?.is_none(), "{dir} is changing its authority; finish that with --step");
        let authorities = certificate::read_all(&self.authorities)?;
        let known = Vec::from_iter(authorities.iter().filter_map(certificate::public_key));
        let text =
            std::fs::read_to_string(key_file).with_context(|| format!("cannot read {file}"))?;
        let keys = text.split_inclusive("-----END PRIVATE KEY-----");
        let mut keys = keys.filter_map(|it| KeyPair::from_pem(it).ok());
        let authority_key = (keys.find(|it| known.contains(&it.subject_public_key_info())))
            .with_context(|| format!("{file} does not have the key of the authority in {dir}"))?;
        let (own, key) = issue(hosts_of(&self.chain[0]), &authority_key)?;
        append(&self.dir.join(tls::KEY), &key)?;
        save(&self.dir.join(tls::CERTIFICATE), &own)?;
        save(&self.dir.join(tls::KEY), &key)
    }

    fn add(&self, key_file: Option<&Path>) -> anyhow::Result<()> {
        if self.next()?.is_some() {
            return Ok(());
        }
        let (authority, authority_key) = new_authority(key_file)?;
        let (own, key) = issue(hosts_of(&self.chain[0]), &authority_key)?;
        append(&self.authorities, &authority)?;
        append(&self.dir.join(tls::KEY), &key)?;
        save(&self.dir.join(NEXT), &own)
    }

    fn switch(&self) -> anyhow::Result<()> {
        let missing = || format!("{} has no new authority; take --step add", self.dir.display());
        let next = self.next()?.with_context(missing)?;
        save(&self.dir.join(tls::CERTIFICATE), &certificate::to_pem(&next))
    }

    fn drop_old(&self) -> anyhow::Result<()> {
        let (dir, key_file) = (self.dir.display(), self.dir.join(tls::KEY));
        let has_switched = self.next()?.is_none_or(|next| next == self.chain);
        ensure!(has_switched, "{dir} still uses its old certificate; take --step switch");
        let name = hosts_of(&self.chain[0]).pop().unwrap_or_default();
        let signs = |it: &CertificateDer<'static>| {
            Authorities::new(vec![it.clone()]).and_then(|it| it.check(&self.chain, &name)).is_ok()
        };
        let mut authorities = certificate::read_all(&self.authorities)?;
        ensure!(authorities.iter().any(signs), "no authority in {dir} vouches for its certificate");
        authorities.retain(|it| signs(it) || !is_from_our_authority(it));
        save(&self.authorities, &certificate::to_pem(&authorities))?;
        let key = KeyPair::try_from(&certificate::read_key(&key_file, &self.chain)?)?;
        save(&key_file, &key.serialize_pem())?;
        Ok(missing_is_fine(std::fs::remove_file(self.dir.join(NEXT)))?)
    }
}

fn params(name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = rcgen::date_time_ymd(Utc::now().year() - 1, 1, 1);
    params.not_after = rcgen::date_time_ymd(Utc::now().year() + YEARS_VALID + 1, 1, 1);
    Ok(params)
}

fn authority_params() -> anyhow::Result<CertificateParams> {
    let mut authority = params(AUTHORITY_NAME, Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(authority)
}

/// Returns the text of its certificate, and its key.
fn new_authority(key_file: Option<&Path>) -> anyhow::Result<(String, KeyPair)> {
    let key = KeyPair::generate()?;
    key_file.map(|file| append(file, &key.serialize_pem())).transpose()?;
    Ok((authority_params()?.self_signed(&key)?.pem(), key))
}

/// Returns the texts of a server's certificate and of its key.
fn issue(hosts: Vec<String>, authority_key: &KeyPair) -> anyhow::Result<(String, String)> {
    let (mut own, key) = (params("Flint", hosts)?, KeyPair::generate()?);
    own.use_authority_key_identifier_extension = true;
    own.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let own = own.signed_by(&key, &Issuer::new(authority_params()?, authority_key))?;
    Ok((own.pem(), key.serialize_pem()))
}

fn chain_in(dir: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    certificate::read_all(&dir.join(tls::CERTIFICATE))
}

fn is_from_our_authority(it: &CertificateDer) -> bool {
    certificate::issuer(it).is_some_and(|name| name.ends_with(AUTHORITY_NAME.as_bytes()))
}

fn append(path: &Path, text: &str) -> anyhow::Result<()> {
    let old = if_found(std::fs::read_to_string(path));
    let old = old.with_context(|| format!("cannot read {}", path.display()))?.unwrap_or_default();
    save(path, format!("{}\n{text}", old.trim_end()).trim_start())
}

/// Leaves a file alone that has this text already.
fn save(path: &Path, text: &str) -> anyhow::Result<()> {
    if std::fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    write_durably(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}
