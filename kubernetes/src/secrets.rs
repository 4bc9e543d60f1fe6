//! The Job that runs before an install or an upgrade. It copies each Secret to a folder, completes
//! the folders, and copies them back.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flint_service::rotation::{self, Step};
use flint_service::{Token, tls};

use crate::api::{Api, Files};

/// The Secrets that cannot be made again, each with its folder. Of the first two, `flint
/// certificate` completes the services' from the agents', so that one is saved first.
const KEPT: [(&str, &str); 6] = [
    ("tls-agents", "services/agent"),
    ("tls-services", "services"),
    ("tls-api", "api"),
    ("tls-router", "router"),
    ("tls-compute", "compute"),
    ("keys", "keys"),
];
const KEYS: [&str; 3] = ["storage-token", "password-key", "api-token"];
/// A StatefulSet can be scaled without Helm, so each pod that it could have gets a token now. The
/// chart's schema has the same limit.
const COMPUTE_PODS_MAX: u32 = 500;

#[derive(clap::Args)]
pub struct Settings {
    /// What the names of the chart's objects begin with
    name: String,
    /// A name for the API's certificate
    #[arg(long, required = true)]
    api_host: Vec<String>,
    /// A name for the routers' certificate
    #[arg(long, required = true)]
    router_host: Vec<String>,
    /// A name for the computes' certificate
    #[arg(long, required = true)]
    compute_host: Vec<String>,
    /// Take this step of replacing every secret
    #[arg(long)]
    step: Option<Step>,
    /// How long to wait after a step, so that the next does not overtake it on the way to a pod
    #[arg(long, default_value_t = 0)]
    step_seconds: u64,
}

pub async fn run(settings: Settings) -> Result<()> {
    let (api, dir, name) = (Api::open()?, tempfile::tempdir()?, &settings.name);
    for (secret, folder) in KEPT {
        let folder = dir.path().join(folder);
        fs::create_dir_all(&folder)?;
        for (key, contents) in api.secret(&format!("{name}-{secret}")).await? {
            fs::write(folder.join(key), contents)?;
        }
    }
    let keys = || files_in(&dir.path().join("keys"));
    let before = keys()?;
    complete(&settings, dir.path())?;
    for (secret, folder) in KEPT {
        api.save_secret(&format!("{name}-{secret}"), &files_in(&dir.path().join(folder))?).await?;
    }
    for (secret, files) in derive(name, dir.path())? {
        api.save_secret(&format!("{name}-{secret}"), &files).await?;
    }
    if settings.step.is_some() && keys()? != before {
        tokio::time::sleep(Duration::from_secs(settings.step_seconds)).await;
    }
    Ok(())
}

fn complete(settings: &Settings, dir: &Path) -> Result<()> {
    for file in KEYS.map(|it| dir.join("keys").join(it)) {
        Token::load_or_create(&file)?;
        settings.step.map(|step| rotation::step_token(&file, step)).transpose()?;
    }
    let Settings { api_host, router_host, compute_host, step, .. } = settings;
    let with_hosts = [("api", api_host), ("router", router_host), ("compute", compute_host)];
    for (folder, hosts) in [("services", &Vec::new())].into_iter().chain(with_hosts) {
        let folder = dir.join(folder);
        if !folder.join(tls::CERTIFICATE).exists() {
            certificate(&folder, hosts.iter().map(|it| format!("--host={it}")))?;
        }
        step.map(|step| certificate(&folder, [format!("--step={step}")])).transpose()?;
    }
    Ok(())
}

fn certificate(folder: &Path, flags: impl IntoIterator<Item = String>) -> Result<()> {
    let status = Command::new("flint").arg("certificate").arg(folder).args(flags).status();
    ensure!(status.context("cannot run flint")?.success(), "`flint certificate` has failed");
    Ok(())
}

fn files_in(folder: &Path) -> Result<Files> {
    let mut files = Files::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            files.insert(entry.file_name().to_string_lossy().into(), fs::read(entry.path())?);
        }
    }
    Ok(files)
}

/// Each part gets a Secret with only what it needs, because a node can read all of a pod's Secret.
fn derive(name: &str, dir: &Path) -> Result<[(&'static str, Files); 4]> {
    let storage = Token::load(&dir.join("keys/storage-token"))?;
    let file = |key: &str, token: &Token| (key.to_owned(), token.lines().join("\n").into_bytes());
    let pods = (0..COMPUTE_PODS_MAX).map(|number| format!("{name}-compute-{number}"));
    let mut client = Files::from([("metrics-token".into(), storage.for_metrics().expose().into())]);
    for (key, path) in [
        ("api-ca.crt", "api/ca.crt"),
        ("sql-ca.crt", "router/ca.crt"),
        ("services-ca.crt", "services/ca.crt"),
        ("agent-ca.crt", "services/agent-ca.crt"),
    ] {
        client.insert(key.into(), fs::read(dir.join(path))?);
    }
    Ok([
        ("storage-token", [file("storage-token", &storage)].into()),
        ("router-token", [file("router-token", &storage.for_routers())].into()),
        ("compute-tokens", pods.map(|pod| file(&pod, &storage.for_agent(&pod))).collect()),
        ("client", client),
    ])
}
