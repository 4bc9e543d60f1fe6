//! A Flint folder: which services it has, on which ports, with which arguments.

use std::ffi::OsString;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use flint_client::Client;
use flint_control::backups::{self, Backup, Shape};
use flint_control::ports;
use flint_host::files;
use flint_objects::Objects;
use flint_proto::agent_api::ComputeKey;
use flint_service::{Token, tls};
use serde::{Deserialize, Serialize};

use super::install::Install;
use super::service::{Ports, Role, Service};
use super::shape::{self, ShapeFlags};
use crate::certificate;
use crate::target::Api;

const PLAN_FILE: &str = "cluster.json";
const PLAN_VERSION: u32 = 1;
const API_TOKEN: &str = "api-token";
const STORAGE_TOKEN: &str = "storage-token";

/// Older versions are read as this type too, so a new field needs a `serde` default.
#[derive(Serialize, Deserialize)]
struct Plan {
    version: u32,
    /// Set once the first tenant and its primary exist, which are then the user's to delete.
    has_first_tenant: bool,
    /// For the API, for SQL and between the services.
    tls: bool,
    /// `None` for the folder `objects` here.
    object_store: Option<String>,
    controller: Ports,
    safekeepers: Vec<Ports>,
    pageservers: Vec<Ports>,
    agents: Vec<Ports>,
}

pub struct Cluster {
    dir: PathBuf,
    plan: Plan,
}

/// Creates a folder that others cannot list. If we are root, the Postgres user can pass through it.
pub fn create_passable_dir(dir: &Path) -> anyhow::Result<()> {
    let mode = if nix::unistd::geteuid().is_root() { 0o711 } else { 0o700 };
    fs::create_dir_all(dir)
        .and_then(|()| fs::set_permissions(dir, fs::Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", dir.display()))
}

/// A folder that exists keeps its mode.
pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    if !dir.is_dir() {
        create_passable_dir(dir)?;
        // It will hold secrets, and by default lies in whatever project the user is in.
        fs::write(dir.join(".gitignore"), "*\n")?;
    }
    Ok(())
}

fn store_location(dir: &Path, chosen: &Option<String>) -> String {
    chosen.clone().unwrap_or_else(|| dir.join("objects").display().to_string())
}

impl Cluster {
    pub fn exists(dir: &Path) -> bool {
        dir.join(PLAN_FILE).try_exists().unwrap_or(true)
    }

    pub fn load(dir: &Path) -> anyhow::Result<Cluster> {
        ensure!(
            Cluster::exists(dir),
            "there is no Flint in {}; `flint up` makes one",
            dir.display()
        );
        let path = dir.join(PLAN_FILE);
        let read = || -> anyhow::Result<Plan> {
            let plan: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            let version = plan["version"].as_u64().context("it has no version")?;
            ensure!(
                version <= PLAN_VERSION.into(),
                "it has version {version}, and this build reads version {PLAN_VERSION}"
            );
            Ok(Plan { version: PLAN_VERSION, ..serde_json::from_value(plan)? })
        };
        let plan = read().with_context(|| format!("cannot read {}", path.display()))?;
        let cluster = Cluster { dir: dir.canonicalize()?, plan };
        for Service { role, name, ports, .. } in cluster.services() {
            let complete = ports.len() == role.port_names().len()
                && role.port_names().iter().all(|port| ports.contains_key(*port));
            ensure!(complete, "{}: {name} needs the ports {:?}", path.display(), role.port_names());
        }
        if cluster.plan.tls {
            tls::enable(&cluster.tls_dir("services"))?;
        }
        Ok(cluster)
    }

    fn tls_dir(&self, name: &str) -> PathBuf {
        self.dir.join("tls").join(name)
    }

    pub fn turn_on_tls(&mut self) -> anyhow::Result<()> {
        if self.plan.tls {
            return Ok(());
        }
        for service in self.services() {
            ensure!(
                service.pid()?.is_none(),
                "{} is running without TLS; run `flint down` first",
                service.name
            );
        }
        self.make_certificates()?;
        self.plan.tls = true;
        self.save()?;
        tls::enable(&self.tls_dir("services"))
    }

    /// Makes those that are missing, so the operator's own can be put there first.
    fn make_certificates(&self) -> anyhow::Result<()> {
        for name in ["services", "api", "sql"] {
            let own = (name == "services").then_some(tls::SERVICE_NAME);
            if !self.tls_dir(name).join(tls::CERTIFICATE).exists() {
                let hosts = own.into_iter().chain(certificate::LOOPBACK).map(String::from);
                certificate::write(&self.tls_dir(name), hosts.collect())?;
            }
        }
        Ok(())
    }

    /// Nothing is saved until all is settled, so an `up` that fails here fixes nothing in place.
    async fn create(
        dir: &Path,
        flags: ShapeFlags,
        object_store: Option<String>,
    ) -> anyhow::Result<()> {
        let objects = Objects::open(&store_location(dir, &object_store), true)?;
        objects.probe().await??;
        let backup = backups::newest(&objects).await?.map(|it| Backup::decode(&it)).transpose()?;
        let shape = shape::choose(flags, &objects, backup.as_ref()).await?;
        // The controller brings back what there was.
        let plan = Plan { object_store, has_first_tenant: backup.is_some(), ..Plan::new(shape)? };
        let cluster = Cluster { dir: dir.to_owned(), plan };
        if cluster.plan.tls {
            cluster.make_certificates()?;
        }
        cluster.save()
    }

    /// The caller has `dir` locked.
    pub async fn load_or_plan(
        dir: &Path,
        flags: ShapeFlags,
        object_store: Option<String>,
    ) -> anyhow::Result<Cluster> {
        let object_store = match object_store {
            Some(folder) if !folder.contains("://") => {
                Some(std::path::absolute(folder)?.display().to_string())
            }
            url => url,
        };
        if !Cluster::exists(dir) {
            // New ports and counts would not fit the data that is there.
            ensure!(
                !dir.join("controller/controller.db").exists(),
                "{} has lost its {PLAN_FILE}",
                dir.display()
            );
            Cluster::create(dir, flags, object_store.clone()).await?;
        }
        let cluster = Cluster::load(dir)?;
        ensure!(
            object_store.is_none_or(|wanted| wanted == cluster.object_store()),
            "{} has its object store in {}; leave --object-store out, or use another --dir",
            dir.display(),
            cluster.object_store()
        );
        ensure!(
            !(flags.no_tls && cluster.plan.tls),
            "{} uses TLS; leave --no-tls out, or use another --dir",
            dir.display()
        );
        for (flag, wanted, found) in [
            ("safekeepers", flags.safekeepers, cluster.plan.safekeepers.len()),
            ("pageservers", flags.pageservers, cluster.plan.pageservers.len()),
            ("agents", flags.agents, cluster.plan.agents.len()),
        ] {
            if let Some(wanted) = wanted.filter(|wanted| usize::from(*wanted) != found) {
                bail!(
                    "{} was made with --{flag} {found}, and cannot change to {wanted}; \
                     leave the flag out, or use another --dir",
                    dir.display()
                );
            }
        }
        Ok(cluster)
    }

    fn save(&self) -> anyhow::Result<()> {
        let path = self.dir.join(PLAN_FILE);
        files::write_durably(&path, &serde_json::to_vec_pretty(&self.plan)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn object_store(&self) -> String {
        store_location(&self.dir, &self.plan.object_store)
    }

    pub fn has_first_tenant(&self) -> bool {
        self.plan.has_first_tenant
    }

    pub fn note_first_tenant(&mut self) -> anyhow::Result<()> {
        self.plan.has_first_tenant = true;
        self.save()
    }

    pub fn create_tokens(&self) -> anyhow::Result<()> {
        Token::load_or_create(&self.dir.join(API_TOKEN))?;
        Token::load_or_create(&self.dir.join(STORAGE_TOKEN)).map(drop)
    }

    pub fn api(&self) -> anyhow::Result<Api> {
        let scheme = if self.plan.tls { "https" } else { "http" };
        let origin = format!("{scheme}://{}", self.services()[0].http());
        let authority = self.plan.tls.then(|| self.tls_dir("api").join(tls::AUTHORITY));
        Api::new(origin, Token::load(&self.dir.join(API_TOKEN))?, authority.as_deref(), true)
    }

    /// The controller first.
    pub fn services(&self) -> Vec<Service> {
        let Plan { controller, safekeepers, pageservers, agents, .. } = &self.plan;
        let groups = [
            (Role::Controller, std::slice::from_ref(controller)),
            (Role::Safekeeper, safekeepers),
            (Role::Pageserver, pageservers),
            (Role::Agent, agents),
        ];
        let services = groups.into_iter().flat_map(|(role, group)| {
            (1..)
                .zip(group)
                .map(move |(number, ports)| Service::new(&self.dir, role, number, ports))
        });
        services.collect()
    }

    pub fn agents(&self) -> impl Iterator<Item = Service> {
        self.services().into_iter().filter(|service| service.role == Role::Agent)
    }

    /// An endpoint's log, or else that of the service with this name, or of the only one in this role.
    pub async fn find_log(&self, key: &ComputeKey) -> anyhow::Result<PathBuf> {
        for agent in self.agents() {
            let log = super::offline_agent::log_path(&agent.dir, key).await?;
            if log.exists() {
                return Ok(log);
            }
        }
        let (services, name) = (self.services(), key.endpoint.as_str());
        let matches = |service: &&Service| service.name == name || service.role.as_str() == name;
        if let [service] = services.iter().filter(matches).collect::<Vec<_>>()[..] {
            return Ok(service.log.clone());
        }
        let names: Vec<_> = services.iter().map(|service| service.name.as_str()).collect();
        bail!(
            "there is no endpoint \"{name}\" in tenant \"{}\", and the services are {}",
            key.tenant,
            names.join(", ")
        )
    }

    pub fn arguments(&self, service: &Service, install: &Install) -> Vec<OsString> {
        let mut arguments = Vec::new();
        let mut add = |flag: &str, value: &dyn AsRef<std::ffi::OsStr>| {
            arguments.extend([format!("--{flag}").into(), value.as_ref().to_owned()]);
        };
        let token = if service.role == Role::Controller { API_TOKEN } else { STORAGE_TOKEN };
        add("dir", &service.dir);
        add("token-file", &self.dir.join(token));
        for port in service.ports.keys() {
            add(&format!("listen-{port}"), &service.address(port).to_string());
        }
        if service.role != Role::Safekeeper {
            add("pg-dir", &install.pg_dir);
        }
        if service.role != Role::Agent {
            add("object-store", &self.object_store());
        }
        match service.role {
            Role::Safekeeper | Role::Pageserver => add("id", &service.number.to_string()),
            Role::Controller => add("storage-token-file", &self.dir.join(STORAGE_TOKEN)),
            Role::Agent => {}
        }
        if self.plan.tls {
            add("tls", &self.tls_dir("services"));
            match service.role {
                Role::Controller => add("api-tls", &self.tls_dir("api")),
                Role::Agent => add("sql-tls", &self.tls_dir("sql")),
                Role::Safekeeper | Role::Pageserver => {}
            }
        }
        for peer in self.services() {
            match (service.role, peer.role) {
                (Role::Safekeeper, Role::Safekeeper) => {
                    add("member", &format!("{}={}", peer.number, peer.address("raft")));
                }
                (Role::Controller, Role::Safekeeper | Role::Pageserver) => {
                    for port in peer.ports.keys().filter(|port| *port != "raft") {
                        add(
                            &format!("{}-{port}", peer.role.as_str()),
                            &peer.address(port).to_string(),
                        );
                    }
                }
                (Role::Controller, Role::Agent) => {
                    add("agent", &format!("{}={}", peer.name, peer.http()))
                }
                _ => {}
            }
        }
        arguments
    }

    pub fn storage_client(&self) -> anyhow::Result<Client> {
        Ok(Client::new(Token::load(&self.dir.join(STORAGE_TOKEN))?))
    }
}

impl Plan {
    fn new(shape: Shape) -> anyhow::Result<Plan> {
        let is_free = |port: &u16| {
            flint_service::http::check_free(SocketAddr::from((Ipv4Addr::LOCALHOST, *port))).is_ok()
        };
        let mut free = ports::candidates(ports::SERVICE_PORTS).filter(is_free);
        let mut group = |role: Role, count: usize| -> anyhow::Result<Vec<Ports>> {
            let mut port = |name: &&str| {
                let none = || format!("too few ports are free in {:?}", ports::SERVICE_PORTS);
                Ok((name.to_string(), free.next().with_context(none)?))
            };
            (0..count).map(|_| role.port_names().iter().map(&mut port).collect()).collect()
        };
        Ok(Plan {
            version: PLAN_VERSION,
            has_first_tenant: false,
            tls: shape.service_tls,
            object_store: None,
            controller: group(Role::Controller, 1)?.remove(0),
            safekeepers: group(Role::Safekeeper, shape.safekeepers)?,
            pageservers: group(Role::Pageserver, shape.pageservers)?,
            agents: group(Role::Agent, shape.agents)?,
        })
    }
}
