//! `cluster.json`: which services a Flint folder has, and on which ports.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Context;
use flint_control::{ports, versioned_json};
use flint_host::files;
use flint_service::http;
use serde::{Deserialize, Serialize};

use super::service::{Ports, Role, SHARED_PORT, Service};

pub const FILE: &str = "cluster.json";
const VERSION: u64 = 2;

/// Older versions are read as this type too, so a new field needs a `serde` default. A service's
/// number is its place in its list, so none is ever taken out.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    version: u64,
    /// Whether the first tenant and its primary have been made. If the user deletes them, `up` does
    /// not make them again.
    pub has_first_tenant: bool,
    /// Whether TLS is used, for the API, for SQL and between the services.
    pub tls: bool,
    /// The object store's location. `None` stands for the folder `objects` beside this file.
    pub object_store: Option<String>,
    controller: Ports,
    #[serde(default)]
    more_controllers: Vec<Ports>,
    safekeepers: Vec<Ports>,
    pageservers: Vec<Ports>,
    agents: Vec<Ports>,
    #[serde(default)]
    routers: Vec<Ports>,
    /// The names of the services that are not started again.
    #[serde(default)]
    pub drained: BTreeSet<String>,
    /// The numbers of the safekeepers that have yet to be added to the group.
    #[serde(default)]
    pub joining: BTreeSet<u32>,
    /// Whether the folder was made from a backup, and no `up` has yet finished.
    #[serde(default)]
    pub is_restoring: bool,
}

impl Plan {
    pub fn new(tls: bool, object_store: Option<String>, is_restoring: bool) -> Plan {
        // With a backup, the controller restores the tenants that there were.
        Plan {
            version: VERSION,
            has_first_tenant: is_restoring,
            is_restoring,
            tls,
            object_store,
            ..Plan::default()
        }
    }

    pub fn load(dir: &Path) -> anyhow::Result<Plan> {
        let path = dir.join(FILE);
        let plan = Plan { version: VERSION, ..versioned_json::read(&path, VERSION)? };
        for Service { role, name, ports, .. } in plan.services(dir) {
            let complete = ports.len() == role.port_names().len()
                && role.port_names().iter().all(|port| ports.contains_key(*port));
            anyhow::ensure!(
                complete,
                "{}: {name} needs the ports {:?}",
                path.display(),
                role.port_names()
            );
        }
        Ok(plan)
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        let path = dir.join(FILE);
        files::write_durably(&path, &serde_json::to_vec_pretty(self)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Returns every service, even a drained one, with the controllers first.
    pub fn services(&self, dir: &Path) -> Vec<Service> {
        let first = [&self.controller].into_iter().filter(|it| !it.is_empty());
        let groups = [
            (Role::Controller, Vec::from_iter(first.chain(&self.more_controllers))),
            (Role::Safekeeper, Vec::from_iter(&self.safekeepers)),
            (Role::Pageserver, Vec::from_iter(&self.pageservers)),
            (Role::Agent, Vec::from_iter(&self.agents)),
            (Role::Router, Vec::from_iter(&self.routers)),
        ];
        let services = groups.into_iter().flat_map(|(role, group)| {
            group.into_iter().zip(1..).map(move |(ports, id)| Service::new(dir, role, id, ports))
        });
        services.collect()
    }

    /// Adds a service on ports that are free.
    pub fn add(&mut self, role: Role) -> anyhow::Result<()> {
        let services = self.services(Path::new(""));
        let taken = BTreeSet::from_iter(services.into_iter().flat_map(|it| it.ports.into_values()));
        let mut free = ports::candidates(ports::SERVICE_PORTS).filter(|port| {
            !taken.contains(port) && http::check_free((Ipv4Addr::LOCALHOST, *port).into()).is_ok()
        });
        let none = || format!("too few ports are free in {:?}", ports::SERVICE_PORTS);
        let ports = role
            .port_names()
            .iter()
            .map(|it| Ok((it.to_string(), free.next().with_context(none)?)));
        let mut ports = ports.collect::<anyhow::Result<Ports>>()?;
        match role {
            Role::Controller if self.controller.is_empty() => self.controller = ports,
            Role::Controller => self.more_controllers.push(ports),
            Role::Safekeeper => self.safekeepers.push(ports),
            Role::Pageserver => self.pageservers.push(ports),
            Role::Agent => self.agents.push(ports),
            Role::Router => {
                ports.extend(self.routers.first().map(|it| (SHARED_PORT.into(), it[SHARED_PORT])));
                self.routers.push(ports)
            }
        }
        Ok(())
    }
}
