//! A Flint folder: which services it has, on which ports, with which arguments.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use flint_client::{Client, Server};
use flint_control::backups::{self, Backup, Shape};
use flint_control::{ports, versioned_json};
use flint_host::files;
use flint_objects::Objects;
use flint_proto::agent_api::ComputeKey;
use flint_service::{Token, http, tls};
use serde::{Deserialize, Serialize};

use super::install::Install;
use super::service::{Ports, Role, SHARED_PORT, Service, create_passable_dir};
use super::shape::{self, ShapeFlags};
use crate::certificate;
use crate::client::Api;

const PLAN_FILE: &str = "cluster.json";
const PLAN_VERSION: u64 = 1;
const API_TOKEN: &str = "api-token";
const STORAGE_TOKEN: &str = "storage-token";
const ROUTER_TOKEN: &str = "router-token";

/// The contents of `cluster.json`. Older versions are read as this type too, so a new field needs a
/// `serde` default.
#[derive(Serialize, Deserialize)]
struct Plan {
    version: u64,
    /// Whether the first tenant and its primary have been made. If the user deletes them, `up` does
    /// not make them again.
    has_first_tenant: bool,
    /// Whether TLS is used, for the API, for SQL and between the services.
    tls: bool,
    /// The object store's location. `None` stands for the folder `objects` beside this file.
    object_store: Option<String>,
    controller: Ports,
    safekeepers: Vec<Ports>,
    pageservers: Vec<Ports>,
    agents: Vec<Ports>,
    #[serde(default)]
    routers: Vec<Ports>,
}

pub struct Cluster {
    dir: PathBuf,
    plan: Plan,
}

/// Creates a Flint folder. One that exists already keeps its mode.
pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    if !dir.is_dir() {
        create_passable_dir(dir)?;
        // The folder will hold secrets, and by default lies in whatever project the user is in.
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
        let (path, folder) = (dir.join(PLAN_FILE), dir.display());
        ensure!(Cluster::exists(dir), "there is no Flint in {folder}; `flint up` makes one");
        let plan = Plan { version: PLAN_VERSION, ..versioned_json::read(&path, PLAN_VERSION)? };
        let cluster = Cluster { dir: dir.canonicalize()?, plan };
        for Service { role, name, ports, .. } in cluster.services() {
            let complete = ports.len() == role.port_names().len()
                && role.port_names().iter().all(|port| ports.contains_key(*port));
            ensure!(complete, "{}: {name} needs the ports {:?}", path.display(), role.port_names());
        }
        if cluster.plan.tls {
            tls::enable(&cluster.tls_dir("services"), tls::Peer::Service)?;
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
            let (name, is_running) = (&service.name, service.pid()?.is_some());
            ensure!(!is_running, "{name} is running without TLS; run `flint down` first");
        }
        self.make_certificates()?;
        self.plan.tls = true;
        self.save()?;
        tls::enable(&self.tls_dir("services"), tls::Peer::Service)
    }

    /// Makes only the certificates that are missing, so the operator's own can be put there first.
    fn make_certificates(&self) -> anyhow::Result<()> {
        certificate::complete_for_services(&self.tls_dir("services"))?;
        let complete = |name| certificate::complete(&self.tls_dir(name), &[], tls::AUTHORITY);
        ["api", "sql"].into_iter().try_for_each(complete)
    }

    /// The plan is saved last, so after an `up` that fails here the next can still choose another.
    async fn create(dir: &Path, flags: &ShapeFlags, store: Option<String>) -> anyhow::Result<()> {
        let objects = Objects::open(&store_location(dir, &store), true)?;
        objects.probe().await??;
        let backup = backups::newest(&objects).await?.map(|it| Backup::decode(&it)).transpose()?;
        let shape = shape::choose(flags, &objects, backup.as_ref()).await?;
        // With a backup, the controller restores the tenants that there were.
        let plan = Plan::new(shape, store, backup.is_some())?;
        let cluster = Cluster { dir: dir.to_owned(), plan };
        if cluster.plan.tls {
            cluster.make_certificates()?;
        }
        cluster.save()
    }

    /// Loads the folder's plan, or makes one from the flags. The caller has `dir` locked.
    pub async fn load_or_create(dir: &Path, flags: &ShapeFlags) -> anyhow::Result<Cluster> {
        let wanted_store = match &flags.object_store {
            Some(folder) if !folder.contains("://") => {
                Some(std::path::absolute(folder)?.display().to_string())
            }
            url => url.clone(),
        };
        let folder = dir.display();
        if !Cluster::exists(dir) {
            // New ports and counts would not fit the data that is there.
            let has_data = dir.join("controller/controller.db").exists();
            ensure!(!has_data, "{folder} has lost its {PLAN_FILE}");
            Cluster::create(dir, flags, wanted_store.clone()).await?;
        }
        let mut cluster = Cluster::load(dir)?;
        let (store, drops_tls) = (cluster.object_store(), flags.no_tls && cluster.plan.tls);
        ensure!(
            wanted_store.is_none_or(|wanted| wanted == store),
            "{folder} has its object store in {store}; leave --object-store out, \
             or use another --dir"
        );
        ensure!(!drops_tls, "{folder} uses TLS; leave --no-tls out, or use another --dir");
        let routers = cluster.plan.routers.len();
        for (flag, wanted, found) in [
            ("safekeepers", flags.safekeepers, cluster.plan.safekeepers.len()),
            ("pageservers", flags.pageservers, cluster.plan.pageservers.len()),
            ("agents", flags.agents, cluster.plan.agents.len()),
            ("routers", flags.routers.filter(|it| usize::from(*it) < routers), routers),
        ] {
            if let Some(wanted) = wanted.filter(|wanted| usize::from(*wanted) != found) {
                bail!(
                    "{folder} was made with --{flag} {found}, and cannot change to {wanted}; \
                     leave the flag out, or use another --dir"
                );
            }
        }
        if cluster.plan.tls {
            // A folder from an earlier release has none for the agents.
            cluster.make_certificates()?;
        }
        cluster.add_routers(flags.routers.unwrap_or(1).into())?;
        Ok(cluster)
    }

    fn add_routers(&mut self, count: usize) -> anyhow::Result<()> {
        while self.plan.routers.len() < count {
            let taken =
                Vec::from_iter(self.services().into_iter().flat_map(|it| it.ports.into_values()));
            let mut ports =
                new_ports(Role::Router, &mut free_ports().filter(|it| !taken.contains(it)))?;
            ports.extend(self.plan.routers.first().map(|it| (SHARED_PORT.into(), it[SHARED_PORT])));
            self.plan.routers.push(ports);
            self.save()?;
        }
        Ok(())
    }

    /// The file with which a client on this machine can check the routers' certificate.
    pub fn sql_authority(&self) -> Option<String> {
        let file = self.tls_dir("sql").join(tls::AUTHORITY);
        (self.plan.tls && file.exists()).then(|| file.display().to_string())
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
        let storage = Token::load_or_create(&self.dir.join(STORAGE_TOKEN))?;
        for agent in self.agents() {
            storage.for_agent(&agent.name).save(&self.token_file(&agent))?;
        }
        storage.for_routers().save(&self.dir.join(ROUTER_TOKEN))
    }

    fn token_file(&self, service: &Service) -> PathBuf {
        match service.role {
            Role::Controller => self.dir.join(API_TOKEN),
            Role::Agent => self.dir.join(format!("{}-token", service.name)),
            Role::Safekeeper | Role::Pageserver => self.dir.join(STORAGE_TOKEN),
            Role::Router => self.dir.join(ROUTER_TOKEN),
        }
    }

    fn origin(&self) -> String {
        format!("{}://{}", if self.plan.tls { "https" } else { "http" }, self.services()[0].http())
    }

    pub fn api(&self) -> anyhow::Result<Api> {
        let origin = self.origin();
        let authority = self.plan.tls.then(|| self.tls_dir("api").join(tls::AUTHORITY));
        let token = Token::load(&self.dir.join(API_TOKEN))?;
        Ok(Api(Client::for_api(&origin, token, authority.as_deref())?.server(&origin)))
    }

    /// The service's HTTP server, with the token that it takes.
    pub fn server(&self, service: &Service) -> anyhow::Result<Server> {
        let token = Token::load(&self.token_file(service))?;
        Ok(match service.role {
            Role::Controller => self.api()?.0,
            Role::Agent | Role::Router => Client::for_agents(token)?.server(&service.http()),
            Role::Safekeeper | Role::Pageserver => Client::new(token).server(&service.http()),
        })
    }

    /// Returns every service, with the controller first.
    pub fn services(&self) -> Vec<Service> {
        let Plan { controller, safekeepers, pageservers, agents, routers, .. } = &self.plan;
        let groups = [
            (Role::Controller, std::slice::from_ref(controller)),
            (Role::Safekeeper, safekeepers),
            (Role::Pageserver, pageservers),
            (Role::Agent, agents),
            (Role::Router, routers),
        ];
        let services = groups.into_iter().flat_map(|(role, group)| {
            group.iter().zip(1..).map(move |(ports, id)| Service::new(&self.dir, role, id, ports))
        });
        services.collect()
    }

    pub fn agents(&self) -> impl Iterator<Item = Service> {
        self.services().into_iter().filter(|service| service.role == Role::Agent)
    }

    /// Finds the log of the endpoint with this name, or else of the one service with this name or role.
    pub async fn find_log(&self, key: &ComputeKey) -> anyhow::Result<PathBuf> {
        for agent in self.agents() {
            let log = super::offline_agent::log_path(&agent.dir, key).await?;
            if log.exists() {
                return Ok(log);
            }
        }
        let (services, tenant, name) = (self.services(), &key.tenant, key.endpoint.as_str());
        let matches = |service: &&Service| service.name == name || service.role.to_string() == name;
        if let [service] = services.iter().filter(matches).collect::<Vec<_>>()[..] {
            return Ok(service.log.clone());
        }
        let names = Vec::from_iter(services.into_iter().map(|service| service.name)).join(", ");
        bail!(
            "there is no endpoint \"{name}\" in tenant \"{tenant}\", and the services are {names}"
        )
    }

    /// Starts the service if it is not running, and returns when it is ready.
    pub async fn ensure_ready(&self, service: &Service, install: &Install) -> anyhow::Result<()> {
        service.ensure_ready(&self.server(service)?, self.command(service, install)).await
    }

    fn command(&self, service: &Service, install: &Install) -> Command {
        let mut command = Command::new(install.bin.join(format!("flint-{}", service.role)));
        let mut add = |flag: &str, value: &dyn AsRef<std::ffi::OsStr>| {
            command.arg(format!("--{flag}")).arg(value);
        };
        add("dir", &service.dir);
        add("token-file", &self.token_file(service));
        for port in service.ports.keys() {
            add(&format!("listen-{port}"), &service.address(port).to_string());
        }
        if !matches!(service.role, Role::Safekeeper | Role::Router) {
            add("pg-dir", &install.pg_dir);
        }
        let has_no_storage = matches!(service.role, Role::Agent | Role::Router);
        if !has_no_storage {
            add("object-store", &self.object_store());
        }
        match service.role {
            Role::Safekeeper | Role::Pageserver => add("id", &service.number.to_string()),
            Role::Controller => add("storage-token-file", &self.dir.join(STORAGE_TOKEN)),
            Role::Agent => {}
            Role::Router => {
                add("name", &service.name);
                add("controller", &self.origin());
            }
        }
        if self.plan.tls {
            let services = self.tls_dir("services");
            add("tls", &if has_no_storage { services.join(tls::AGENT_FOLDER) } else { services });
            match service.role {
                Role::Controller => {
                    add("api-tls", &self.tls_dir("api"));
                    add("router-sslmode", &"require");
                }
                Role::Agent => add("sql-tls", &self.tls_dir("sql")),
                Role::Router => {
                    add("sql-tls", &self.tls_dir("sql"));
                    add("ca-file", &self.tls_dir("api").join(tls::AUTHORITY));
                }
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
                        add(&format!("{}-{port}", peer.role), &peer.address(port).to_string());
                    }
                }
                (Role::Controller, Role::Agent) => {
                    add("agent", &format!("{}={}", peer.name, peer.http()))
                }
                (Role::Controller, Role::Router) if peer.number == 1 => {
                    add("router-address", &peer.address(SHARED_PORT).to_string())
                }
                _ => {}
            }
        }
        command.args((service.role == Role::Router).then_some("--share-port"));
        command
    }
}

fn free_ports() -> impl Iterator<Item = u16> {
    let is_free = |port: &u16| http::check_free((Ipv4Addr::LOCALHOST, *port).into()).is_ok();
    ports::candidates(ports::SERVICE_PORTS).filter(is_free)
}

fn new_ports(role: Role, free: &mut impl Iterator<Item = u16>) -> anyhow::Result<Ports> {
    let none = || format!("too few ports are free in {:?}", ports::SERVICE_PORTS);
    role.port_names()
        .iter()
        .map(|name| Ok((name.to_string(), free.next().with_context(none)?)))
        .collect()
}

impl Plan {
    fn new(shape: Shape, store: Option<String>, has_first_tenant: bool) -> anyhow::Result<Plan> {
        let mut free = free_ports();
        let mut group = |role: Role, count: usize| -> anyhow::Result<Vec<Ports>> {
            (0..count).map(|_| new_ports(role, &mut free)).collect()
        };
        Ok(Plan {
            version: PLAN_VERSION,
            has_first_tenant,
            tls: shape.service_tls,
            object_store: store,
            controller: group(Role::Controller, 1)?.remove(0),
            safekeepers: group(Role::Safekeeper, shape.safekeepers)?,
            pageservers: group(Role::Pageserver, shape.pageservers)?,
            agents: group(Role::Agent, shape.agents)?,
            routers: Vec::new(),
        })
    }
}
