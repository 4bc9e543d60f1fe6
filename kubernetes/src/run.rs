//! The first process of a pod's container.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flint_client::{Client, ClientError, TRANSFER_TIMEOUT};
use flint_proto::node_api::{REMOVED_FILE, STORAGE_NAME};
use flint_service::{Shutdown, Token};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::Pid;
use reqwest::{Method, StatusCode};
use tokio::time::{sleep, timeout};

use crate::api::Api;
use crate::part::{FOUNDERS, Part, split};

const RAFT_PORT: u16 = 7103;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A compute host gives up its drain after quick refusals for this long. The kubelet bounds all others.
const PATIENCE: Duration = Duration::from_secs(30);
const ATTEMPTS_MAX: u32 = 5;
/// How long a pod waits for what only tidies up after its drain.
const TIDY_WAIT: Duration = Duration::from_secs(10);

/// The service reads these variables too.
#[derive(clap::Args)]
pub struct Settings {
    part: Part,
    /// The pod's name
    #[arg(long, env = "FLINT_NAME")]
    name: String,
    /// The zone of the pod's node, which may be empty
    #[arg(long, env = "POD_ZONE", default_value = "")]
    zone: String,
    #[arg(long, env = "FLINT_ADVERTISE_HOST")]
    advertise_host: String,
    #[arg(long, env = "FLINT_DIR")]
    dir: PathBuf,
    #[arg(long, env = "FLINT_CONTROLLER")]
    controller: String,
    #[arg(long, env = "FLINT_CA_FILE")]
    ca_file: PathBuf,
    #[arg(long, env = "FLINT_TOKEN_FILE")]
    token_file: PathBuf,
    #[arg(long, env = "FLINT_STORAGE_TOKEN_FILE")]
    storage_token_file: Option<PathBuf>,
}

pub async fn run(pod: Settings, shutdown: Shutdown) -> Result<()> {
    let (set, number) = split(&pod.name).context("the pod is not from a StatefulSet")?;
    if pod.part == Part::Controller {
        pod.forget_if_removed()?;
    }
    let service = Command::new(pod.part.program()).args(pod.flags(set, number)).spawn();
    let service = Pid::from_raw(service.context("cannot start the service")?.id() as i32);
    let mut ended = tokio::task::spawn_blocking(move || reap_until(service));
    let mut is_drained = false;
    let life = async {
        if !matches!(pod.part, Part::Router | Part::Controller) {
            shutdown.run_until_cancelled(pod.end_earlier_drain()).await;
        }
        shutdown.cancelled().await;
        match pod.drain_if_leaving(set, number).await {
            Ok(drained) => is_drained = drained,
            Err(error) => tracing::warn!("{} stops without a drain: {error:#}", pod.name),
        }
        if is_drained && pod.part == Part::Controller {
            // It stops by itself, once it has seen that it was removed.
            sleep(TIDY_WAIT).await;
        }
        kill(service, Signal::SIGTERM).ok();
        std::future::pending().await
    };
    let outcome = tokio::select! { outcome = &mut ended => outcome?, never = life => never };
    if is_drained && pod.part != Part::Controller {
        timeout(TIDY_WAIT, pod.end_earlier_drain()).await.ok();
    }
    outcome
}

/// As the container's first process, this one inherits all orphans.
fn reap_until(service: Pid) -> Result<()> {
    loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, 0)) if pid == service => return Ok(()),
            Ok(status) if status.pid() == Some(service) => bail!("the service failed: {status:?}"),
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

impl Settings {
    /// The flags that depend on the pod's number or its node.
    fn flags(&self, set: &str, number: u32) -> Vec<String> {
        let domain = self.advertise_host.strip_prefix(&self.name).unwrap_or_default();
        let member = |it| format!("--member={}={set}-{it}{domain}:{RAFT_PORT}", it + 1);
        let mut flags = match self.part {
            Part::Safekeeper if number < FOUNDERS => (0..FOUNDERS).map(member).collect(),
            Part::Safekeeper => vec!["--join".into()],
            _ => Vec::new(),
        };
        if matches!(self.part, Part::Safekeeper | Part::Pageserver) {
            flags.push(format!("--id={}", number + 1));
        }
        if self.part != Part::Router && !self.zone.is_empty() {
            flags.push(format!("--zone={}", self.zone.replace('.', "-")));
        }
        flags
    }

    /// A controller that was removed joins again only with an empty folder. The rename keeps a
    /// crash from leaving half of one.
    fn forget_if_removed(&self) -> Result<()> {
        let old = self.dir.with_extension("removed");
        if self.dir.join(REMOVED_FILE).exists() {
            std::fs::rename(&self.dir, &old)?;
        }
        Ok(flint_host::files::missing_is_fine(std::fs::remove_dir_all(old))?)
    }

    async fn call_drain(&self, method: Method) -> Result<()> {
        let token = Token::load(self.storage_token_file.as_ref().unwrap_or(&self.token_file))?;
        let token = if self.part == Part::Compute { token } else { token.for_agent(STORAGE_NAME) };
        let client = Client::for_api(&self.controller, token, Some(&self.ca_file))?;
        let call = client.server(&self.controller);
        let call = call.call(method, &format!("/node/{}/drain", self.name));
        match call.timeout(TRANSFER_TIMEOUT).await {
            Err(ClientError::Api(error)) if error.status == StatusCode::NOT_FOUND => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Lets the name be used again. The service says for itself if it cannot reach a controller.
    async fn end_earlier_drain(&self) {
        while !matches!(timeout(TIDY_WAIT, self.call_drain(Method::DELETE)).await, Ok(Ok(()))) {
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A compute host's endpoints end with its container, so it always leaves.
    async fn drain_if_leaving(&self, set: &str, number: u32) -> Result<bool> {
        let is_leaving = match self.part {
            Part::Compute => true,
            Part::Router => false,
            part => part.is_surplus(number, replicas_of(set).await?),
        };
        if !is_leaving {
            return Ok(false);
        }
        let mut deadline = Instant::now() + PATIENCE;
        loop {
            let began = Instant::now();
            let outcome = self.call_drain(Method::POST).await;
            if began.elapsed() > PATIENCE / 3 {
                deadline = Instant::now() + PATIENCE;
            }
            // Storage stays for as long as it may, since the others could lack a quorum without it.
            if outcome.is_ok() || self.part == Part::Compute && Instant::now() > deadline {
                return outcome.map(|()| true);
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn replicas_of(set: &str) -> Result<u32> {
    let api = Api::open()?;
    for _ in 1..ATTEMPTS_MAX {
        match api.stateful_set(set).await {
            Ok(found) => return Ok(found.replicas),
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
    Ok(api.stateful_set(set).await?.replicas)
}
