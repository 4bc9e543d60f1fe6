//! `flint rotate`: replacing the secrets of a Flint folder while it runs.
//!
//! The services follow their files, so a step only writes files, and then waits until every
//! service's metrics show that it goes by them. A step does nothing if the files are past it. So a
//! run that was killed is finished by the next, which waits again before each step.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use axum::http::Method;
use flint_service::certificate::{fingerprint, read_all};
use flint_service::rotation::{Step, step_token};
use flint_service::{Token, tls};
use futures_util::future::join_all;

use super::{Cluster, Service};
use crate::certificate;
use crate::output::{self, progress};

const STEP_WAIT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Time for requests and handshakes that began with the files of the step before.
const OVERLAP_MIN: Duration = Duration::from_secs(1);
const TLS_FOLDERS: [&str; 3] = ["tls/services", "tls/api", "tls/sql"];

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true)]
    secrets: Vec<Secret>,
    /// Stop after this step, to give your own clients the new secret; run it again to finish
    #[arg(long, value_name = "STEP", default_value = "drop")]
    until: Step,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, derive_more::Display)]
#[display(rename_all = "kebab-case")]
enum Secret {
    /// With all that is derived from it, such as the metrics token and the passwords for WAL
    StorageToken,
    PasswordKey,
    /// The first admin token
    ApiToken,
    /// Those that Flint has made, with their authorities
    Certificates,
    All,
}

pub async fn run(dir: &Path, Arguments { secrets, until }: Arguments) -> anyhow::Result<()> {
    Cluster::load(dir)?;
    let _lock = super::lock(dir).await?;
    let (cluster, dir) = (Cluster::load(dir)?, &dir.canonicalize()?);
    for service in cluster.services() {
        ensure!(service.pid()?.is_some(), "{} is not running; run `flint up` first", service.name);
    }
    let is_wanted = |it: &Secret| secrets.contains(it) || secrets.contains(&Secret::All);
    let tokens = [Secret::StorageToken, Secret::PasswordKey, Secret::ApiToken];
    let tokens = Vec::from_iter(tokens.into_iter().filter(is_wanted).map(|it| it.to_string()));
    let (mut folders, has_tls) = (Vec::new(), tls::services().is_some());
    ensure!(has_tls || !secrets.contains(&Secret::Certificates), "this Flint does not use TLS");
    for folder in TLS_FOLDERS.into_iter().filter(|_| has_tls && is_wanted(&Secret::Certificates)) {
        match certificate::is_ours(&dir.join(folder))? {
            true => folders.push(folder),
            false => progress(format_args!("{folder} has your own certificate, which stays")),
        }
    }

    for (step, outcome) in [
        (Step::Add, "accepts the new secrets, and uses the old"),
        (Step::Switch, "uses the new secrets, and accepts the old"),
        (Step::Drop, "accepts only the new secrets"),
    ] {
        tokens.iter().try_for_each(|name| step_token(&dir.join(name), step))?;
        cluster.create_tokens()?;
        folders.iter().try_for_each(|it| certificate::take_step(&dir.join(it), step, None))?;
        await_services(&cluster, dir).await?;
        progress(format_args!("everything {outcome}"));
        if step == until {
            break;
        }
        tokio::time::sleep(OVERLAP_MIN).await;
    }
    output::quietly(&serde_json::json!({"tokens": tokens, "certificates": folders}))
}

async fn await_services(cluster: &Cluster, dir: &Path) -> anyhow::Result<()> {
    let (wanted, started) = (Wanted::read(dir)?, Instant::now());
    let mut late = cluster.services();
    loop {
        let check = async |service: &Service| {
            let call = cluster.server(service)?.call(Method::GET, "/metrics").raw_answer();
            wanted.check(&String::from_utf8_lossy(&call.await?))
        };
        let verdicts = join_all(late.iter().map(check)).await;
        let failures = late.into_iter().zip(verdicts).filter_map(|(it, verdict)| {
            let cause = format!("{}: {:#}", it.name, verdict.err()?);
            Some((it, cause))
        });
        let causes: Vec<_>;
        (late, causes) = failures.unzip();
        if late.is_empty() {
            return Ok(());
        }
        ensure!(
            started.elapsed() < STEP_WAIT,
            "not everything has taken this step after {STEP_WAIT:?}; see to the cause, and run the \
             command again to go on\n{}",
            causes.join("\n")
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// For each file, the label that names it in the metrics, and the labels for what it has now.
struct Wanted(Vec<(String, BTreeSet<String>)>);

impl Wanted {
    fn read(dir: &Path) -> anyhow::Result<Wanted> {
        let token = |secret: Secret| Token::load(&dir.join(secret.to_string()));
        let mut all = Vec::new();
        for (secret, token) in [
            (Secret::StorageToken, token(Secret::StorageToken)?.for_metrics()),
            (Secret::PasswordKey, token(Secret::PasswordKey)?),
        ] {
            let lines = format!("fingerprints=\"{}\"", token.fingerprints());
            all.push((format!("secret=\"{secret}\""), [lines].into()));
        }
        let folders = TLS_FOLDERS.map(|it| dir.join(it));
        for folder in folders.iter().chain([&folders[0].join(tls::AGENT_FOLDER)]) {
            let files = [tls::CERTIFICATE, tls::AUTHORITY, tls::Peer::Agent.authority()];
            for file in files.map(|it| folder.join(it)).iter().filter(|it| it.exists()) {
                let label = |it| format!("fingerprint=\"{}\"", fingerprint(&it));
                let name = file.display().to_string().replace('\\', r"\\").replace('"', "\\\"");
                all.push((
                    format!("file=\"{name}\""),
                    read_all(file)?.into_iter().map(label).collect(),
                ));
            }
        }
        Ok(Wanted(all))
    }

    /// A service need not use every file, but those that it uses must be as they are now.
    fn check(&self, metrics: &str) -> anyhow::Result<()> {
        ensure!(metrics.contains("flint_secret_info{"), "it is of an older build; restart it");
        for (file, contents) in &self.0 {
            let lines = Vec::from_iter(metrics.lines().filter(|line| line.contains(file)));
            let is_shown = |label: &String| lines.iter().any(|line| line.contains(label));
            let is_current = lines.len() == contents.len() && contents.iter().all(is_shown);
            ensure!(lines.is_empty() || is_current, "it has not taken {file}; see its log");
        }
        match metrics.lines().find(|line| line.starts_with("flint_rotation_pending{")) {
            Some(line) => bail!("it is waiting for {}", line.split('"').nth(1).unwrap_or(line)),
            None => Ok(()),
        }
    }
}
