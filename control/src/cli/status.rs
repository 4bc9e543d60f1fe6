//! `flint status` and `flint logs`. On this machine both work with the services down.

use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use flint_control::api::{Endpoint, Following, HeldHistory, Node, Status};
use flint_proto::agent_api::{ComputeKey, Name, VacuumHold};
use futures_util::future::try_join_all;
use serde::Serialize;

use crate::client::Api;
use crate::local::{Cluster, offline_agent};
use crate::target::Target;
use crate::{branch, endpoint, output};

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Report {
    api: String,
    /// The processes that are running. Through `--api`, only computes are known.
    processes: Vec<Process>,
    services: Vec<Node>,
    /// This is `None` if the controller does not answer.
    endpoints: Option<Vec<Endpoint>>,
    held_history: Vec<HeldHistory>,
    following: Vec<Following>,
}

#[derive(Serialize)]
struct Process {
    role: String,
    name: String,
    /// Only a compute has a tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Name>,
    pid: u32,
    dir: PathBuf,
}

impl Process {
    fn compute(key: ComputeKey, pid: Option<u32>, dir: Option<PathBuf>) -> Option<Process> {
        let (name, tenant) = (key.endpoint.to_string(), Some(key.tenant));
        Some(Process { role: "compute".into(), name, tenant, pid: pid?, dir: dir? })
    }
}

fn first_origin(api: &Api) -> String {
    api.0.address.split(',').take(1).collect()
}

async fn remote_report(api: &Api, tenant: &Name) -> anyhow::Result<Report> {
    let Status { services, endpoints, held_history, following } =
        match api.status().timeout(STATUS_TIMEOUT).await {
            // A tenant's token may see only that tenant's part.
            Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
                api.tenant(tenant).status().timeout(STATUS_TIMEOUT).await?
            }
            status => status?,
        };
    let computes = endpoints.iter().cloned().filter_map(|it| {
        Process::compute(ComputeKey { tenant: it.tenant, endpoint: it.name }, it.pid, it.dir)
    });
    let (api, processes) = (first_origin(api), computes.collect());
    Ok(Report { api, processes, services, endpoints: Some(endpoints), held_history, following })
}

async fn local_report(cluster: &Cluster) -> anyhow::Result<Report> {
    let (api, all) = (cluster.api()?, cluster.all_services());
    let in_use = cluster.services();
    let services = try_join_all(in_use.iter().map(|service| async {
        let health = service.health(&cluster.server(service)?).await;
        let (role, name) = (service.role.to_string(), service.name.parse()?);
        anyhow::Ok(Node::new(&role, name, service.http()).with_health(health))
    }));
    let mut processes = Vec::new();
    for service in cluster.all_services() {
        if let Some(pid) = service.pid()? {
            let (role, name, dir) = (service.role.to_string(), service.name, service.dir);
            processes.push(Process { role, name, tenant: None, pid, dir });
        }
    }
    let controller_runs = processes.iter().any(|process| process.role == "controller");
    for agent in cluster.agents() {
        let computes = offline_agent::running_computes(&agent.dir).await?.into_iter();
        processes.extend(computes.filter_map(|it| Process::compute(it.key, it.pid, it.dir)));
    }
    let status = api.status().timeout(STATUS_TIMEOUT);
    let status = async { if controller_runs { status.await.ok() } else { None } };
    let (services, status) = tokio::join!(services, status);
    let mut services = services?;
    let (endpoints, held_history, following) = status.map_or_else(Default::default, |status| {
        let is_added = |node: &Node| all.iter().all(|own| own.name != node.name.as_str());
        for node in status.services {
            match services.iter_mut().find(|own| own.name == node.name) {
                Some(own) => *own = Node { ready: own.ready, error: own.error.take(), ..node },
                None => services.extend(Some(node).filter(is_added)),
            }
        }
        (Some(status.endpoints), status.held_history, status.following)
    });
    Ok(Report { api: first_origin(&api), processes, services, endpoints, held_history, following })
}

pub async fn show(target: &Target, tenant: &Name) -> anyhow::Result<()> {
    let report = match target {
        Target::Local(dir) => local_report(&Cluster::load(dir)?).await?,
        Target::Remote(api) => remote_report(api, tenant).await?,
    };
    output::show(&report, |report| print_tables(report, tenant))
}

fn print_tables(report: &Report, tenant: &Name) -> anyhow::Result<()> {
    let rows = report.services.iter().map(|node| {
        let Node { role, name, address, .. } = node;
        let process =
            report.processes.iter().find(|it| it.role == *role && it.name == name.as_str());
        let state = match node {
            Node { ready: false, error: None, .. } if process.is_some() => "not ready".into(),
            _ => node.state(),
        };
        let pid = output::or_dash(process.map(|process| process.pid));
        [name.to_string(), address.clone(), pid, state]
    });
    if !report.services.is_empty() {
        output::table(["SERVICE", "ADDRESS", "PID", "STATE"], rows)?;
        output::result("")?;
    }
    let Some(endpoints) = &report.endpoints else {
        let computes = report.processes.iter().filter(|process| process.role == "compute");
        let names: Vec<_> = computes.map(|compute| compute.name.as_str()).collect();
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        return output::result(format!(
            "The controller does not answer. Running endpoints: {names}."
        ));
    };
    endpoint::print_table(endpoints, tenant)?;
    output::result("")?;
    for Endpoint { tenant, branch, vacuum_held_by, .. } in endpoints {
        if let Some(VacuumHold { standby, transactions: age @ 1.. }) = vacuum_held_by {
            let hold = format!("{age} transactions by standby {standby:?}");
            output::result(format_args!("Vacuum on {tenant}/{branch} is held back {hold}."))?;
        }
    }
    if let count @ 1.. = endpoints.iter().filter(|it| it.is_outdated).count() {
        let advice = "`flint upgrade` gives them the programs that are installed now";
        output::result(format_args!("Outdated endpoints: {count}. {advice}."))?;
    }
    for HeldHistory { tenant, branch, held_by } in &report.held_history {
        let holds = branch::list_holds(held_by);
        output::result(format_args!("The history of {tenant}/{branch} is held back by {holds}."))?;
    }
    for Following { tenant, address, lag_bytes, error, .. } in &report.following {
        let state = match error {
            Some(cause) => format!("gets no WAL: {cause}"),
            None => format!("is {} bytes behind", lag_bytes.unwrap_or_default()),
        };
        output::result(format_args!(
            "Tenant {tenant} follows the primary at {address}, and {state}."
        ))?;
    }
    let origin = report.api.trim_end_matches('/');
    output::result(format_args!("The console and the API are at {origin}/"))
}

pub async fn logs(target: &Target, tenant: Name, name: Name) -> anyhow::Result<()> {
    let mut log: Box<dyn Read> = match target {
        Target::Local(dir) => {
            let path = Cluster::load(dir)?.find_log(&ComputeKey { tenant, endpoint: name }).await?;
            Box::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?)
        }
        Target::Remote(api) => {
            Box::new(Cursor::new(api.tenant(&tenant).endpoint_log(&name).await?))
        }
    };
    if output::is_json() {
        let mut bytes = Vec::new();
        log.read_to_end(&mut bytes)?;
        return output::quietly(&serde_json::json!({"log": String::from_utf8_lossy(&bytes)}));
    }
    std::io::copy(&mut log, &mut std::io::stdout())?;
    Ok(std::io::stdout().flush()?)
}
