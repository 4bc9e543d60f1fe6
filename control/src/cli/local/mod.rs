//! The services on this machine: `flint up`, `down` and `restart`.

mod cluster;
mod install;
pub mod offline_agent;
mod plan;
pub mod rotate;
mod service;
mod shape;
mod supervisor;

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use flint_client::{Safekeeper, first_answer};
use flint_control::api::{
    EndpointState, FIRST_ENDPOINT, FIRST_TENANT, MAIN_BRANCH, Reconcile, StartEndpoint,
};
use flint_host::{DirLock, StagingDir};
use flint_proto::agent_api::{Name, Role as EndpointRole};
use flint_proto::safekeeper_api::Offload;
use futures_util::future::{join_all, try_join_all};

pub use self::cluster::Cluster;
pub use self::install::Install;
use self::service::{Goal, Role, SHARED_PORT, Service};
use self::shape::ShapeFlags;
use crate::output::progress;

const LOCK_WAIT: Duration = Duration::from_secs(600);
/// Without storage a primary may never finish a clean shutdown.
const STOP_WAIT_WITHOUT_STORAGE: Duration = Duration::from_secs(2);
const REGISTRATION_WAIT: Duration = Duration::from_secs(30);
const OFFLOAD_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Up {
    #[command(flatten)]
    shape: ShapeFlags,
    /// Continue branches that the safekeepers have lost from where the object store has them
    #[arg(long)]
    accept_loss: bool,
    /// Makes this process one service's supervisor. Only `flint` itself gives this flag.
    #[arg(long, hide = true, num_args = 3, value_names = ["SERVICE", "BIN", "PG_DIR"])]
    supervise: Option<Vec<OsString>>,
}

pub async fn up(dir: &Path, Up { shape, accept_loss, supervise }: Up) -> anyhow::Result<()> {
    if let Some(words) = supervise {
        return supervisor::run(dir, &words).await;
    }
    cluster::restarts_services()?;
    let install = Install::find()?;
    cluster::create_dir(dir)?;
    let _lock = lock(dir).await?;
    let mut cluster = Cluster::load_or_create(dir, &shape).await?;
    cluster.create_tokens()?;
    learn_drains(&mut cluster).await?;
    cluster.grow(&shape)?;
    cluster.create_tokens()?;
    if shape.tls {
        cluster.turn_on_tls()?;
    }
    let install = install.for_postgres_user(dir)?;

    let all = cluster.services();
    let routers = Vec::from_iter(all.iter().filter(|service| service.role == Role::Router));
    if routers.iter().all(|it| matches!(it.pid(), Ok(None))) {
        // The routers of another Flint would share the port without a word.
        let free = flint_service::http::wait_until_free(routers[0].address(SHARED_PORT)).await;
        let has_started = routers.iter().any(|it| it.is_running());
        free.or_else(|error| if has_started { Ok(()) } else { Err(error) })
            .context("the routers need their sql port")?;
    }
    // The controller's first check finds the others there. A new safekeeper is ready only once the
    // controller has added it, and the routers need the controller too.
    start(&cluster, &install, &[Role::Safekeeper, Role::Pageserver, Role::Agent], Goal::Answers)
        .await?;
    // On a new object store, whichever starts first leads.
    for controller in cluster.with_role(Role::Controller) {
        cluster.ensure(Goal::Ready, &controller, &install).await?;
    }
    learn_drains(&mut cluster).await?;
    let all_but_routers = [Role::Safekeeper, Role::Pageserver, Role::Agent];
    start(&cluster, &install, &all_but_routers, Goal::Ready).await?;
    cluster.note_joined()?;
    await_registrations(&cluster).await?;
    start(&cluster, &install, &[Role::Router], Goal::Ready).await?;

    let api = cluster.api()?;
    if cluster.is_restoring() {
        // Endpoints may be on hosts of the old Flint that had other names.
        for node in api.nodes().await?.iter().filter(|it| it.role == "agent") {
            if cluster.agents().all(|own| own.name != node.name.as_str()) {
                api.delete_node(&node.name).await?;
            }
        }
        cluster.note_restored()?;
    }
    let tenant = api.tenant(&FIRST_TENANT.parse()?);
    if !cluster.has_first_tenant() {
        // Both calls are safe to repeat, so an `up` that was killed is finished by the next.
        progress(format!("creating tenant \"{FIRST_TENANT}\" and endpoint \"{FIRST_ENDPOINT}\""));
        tenant.create().await?;
        let request = StartEndpoint { role: Some(EndpointRole::Primary), ..Default::default() };
        tenant.start_endpoint(&FIRST_ENDPOINT.parse()?, &request).await?;
        cluster.note_first_tenant()?;
    }
    api.reconcile(&Reconcile { accept_loss }).await?;

    // The user may have stopped the primary, or deleted the tenant.
    let primary = tenant.endpoints().await.unwrap_or_default().into_iter().find(|it| {
        it.branch.as_str() == MAIN_BRANCH
            && it.role == EndpointRole::Primary
            && it.state != EndpointState::Stopped
    });
    progress(match primary {
        Some(it) => {
            format!("Flint is up; connect with: psql \"$(flint branch url {} --write)\"", it.branch)
        }
        None => "Flint is up; `flint status` shows its endpoints".into(),
    });
    Ok(())
}

async fn start(
    cluster: &Cluster,
    install: &Install,
    roles: &[Role],
    goal: Goal,
) -> anyhow::Result<()> {
    let all = cluster.services();
    let chosen = all.iter().filter(|service| roles.contains(&service.role));
    try_join_all(chosen.map(|service| cluster.ensure(goal, service, install))).await.map(drop)
}

async fn learn_drains(cluster: &mut Cluster) -> anyhow::Result<()> {
    cluster.ask_for_drained().await?.iter().try_for_each(|name| cluster.note_drained(name))
}

async fn await_registrations(cluster: &Cluster) -> anyhow::Result<()> {
    let (api, started) = (cluster.api()?, Instant::now());
    loop {
        let nodes = api.nodes().await?;
        let is_known = |own: &Service| {
            own.role == Role::Router || nodes.iter().any(|it| it.name.as_str() == own.name)
        };
        let Some(Service { name, log, .. }) =
            cluster.services().into_iter().find(|it| !is_known(it))
        else {
            return Ok(());
        };
        ensure!(
            started.elapsed() < REGISTRATION_WAIT,
            "{name} has not registered; {} says why",
            log.display()
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn note_drained(dir: &Path, name: &Name) -> anyhow::Result<()> {
    let _lock = lock(dir).await?;
    Cluster::load(dir)?.note_drained(name.as_str())
}

/// Each service is ready before the next is stopped, so that a quorum is never lost.
pub async fn restart(dir: &Path) -> anyhow::Result<()> {
    let cluster = Cluster::load(dir)?;
    // A bad value is reported before anything has been stopped.
    cluster::restarts_services()?;
    let _lock = lock(dir).await?;
    let (install, mut services) = (Install::find()?.for_postgres_user(dir)?, cluster.services());
    for service in &services {
        let health = service.health(&cluster.server(service)?).await;
        ensure!(health.is_ok(), "{} is not ready; run `flint up` first", service.name);
    }
    // The controllers go last, so that they never ask an older service for something new.
    services.sort_by_key(|service| service.role == Role::Controller);
    for service in services {
        service.stop().await?;
        cluster.ensure(Goal::Ready, &service, &install).await?;
    }
    Ok(())
}

/// Stops everything. It goes on after a failure, so that as little as possible is left running.
pub async fn down(dir: &Path) -> anyhow::Result<()> {
    if !Cluster::exists(dir) {
        progress(format_args!("there is no Flint in {}, so nothing to stop", dir.display()));
        return Ok(());
    }
    let _lock = lock(dir).await?;
    let cluster = Cluster::load(dir)?;
    let services = cluster.all_services();
    let with_role = |role| services.iter().filter(move |service| service.role == role);
    let running = |role| cluster.with_role(role).filter(|service| service.is_running()).count();
    let mut outcomes = Vec::new();

    // The controller and the agents would start the computes again.
    for role in [Role::Router, Role::Controller, Role::Agent] {
        outcomes.extend(join_all(with_role(role).map(Service::stop)).await);
    }
    let has_quorum = running(Role::Safekeeper) * 2 > cluster.with_role(Role::Safekeeper).count();
    let has_storage = has_quorum && running(Role::Pageserver) > 0;
    let patience = (!has_storage).then_some(STOP_WAIT_WITHOUT_STORAGE);
    let agents = with_role(Role::Agent).filter(|agent| agent.dir.exists());
    let stops = agents.map(|agent| offline_agent::stop_computes(&agent.dir, patience));
    outcomes.extend(join_all(stops).await);
    if running(Role::Safekeeper) > 0 {
        let at_rest = outcomes.iter().all(Result::is_ok);
        let safekeepers =
            cluster.with_role(Role::Safekeeper).map(|it| cluster.server(&it).map(Safekeeper));
        let safekeepers = safekeepers.collect::<anyhow::Result<Vec<_>>>()?;
        let offload = |it: &Safekeeper| it.offload(Offload { at_rest }).timeout(OFFLOAD_WAIT);
        if let Err(failures) = first_answer(&safekeepers, offload).await {
            let cause = failures.errors().last().map(ToString::to_string).unwrap_or_default();
            progress(format_args!("the newest WAL is only on the safekeepers' disks: {cause}"));
        }
    }
    for role in [Role::Pageserver, Role::Safekeeper] {
        outcomes.extend(join_all(with_role(role).map(Service::stop)).await);
    }
    outcomes.into_iter().collect::<anyhow::Result<()>>().context("not everything has stopped")?;

    for dir in services.iter().map(|service| service.dir.as_path()).chain([dir]) {
        StagingDir::remove(dir)?;
    }
    progress("Flint is down");
    Ok(())
}

/// Lets one `up` or `down` at a time work on a folder.
async fn lock(dir: &Path) -> anyhow::Result<DirLock> {
    let started = Instant::now();
    let mut told = false;
    loop {
        if let Some(lock) = DirLock::try_acquire(dir)? {
            return Ok(lock);
        }
        if let Some(pid) = DirLock::holder(dir)? {
            let may_wait = started.elapsed() <= LOCK_WAIT;
            ensure!(may_wait, "process {pid} is still starting or stopping {}", dir.display());
            if !std::mem::replace(&mut told, true) {
                progress(format_args!("waiting for another flint command, process {pid}"));
            }
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
