//! A Flint folder: which services it has, on which ports, with which arguments.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use flint_client::{Client, Server};
use flint_control::api::DrainState;
use flint_control::backups::{self, Backup};
use flint_objects::Objects;
use flint_proto::agent_api::ComputeKey;
use flint_service::{Token, tls};

use super::install::Install;
use super::plan::{FILE as PLAN_FILE, Plan};
use super::service::{Goal, Role, SHARED_PORT, Service, create_passable_dir};
use super::shape::{self, ShapeFlags};
use crate::certificate;
use crate::client::Api;

const API_TOKEN: &str = "api-token";
const STORAGE_TOKEN: &str = "storage-token";
const ROUTER_TOKEN: &str = "router-token";
const NODES_WAIT: Duration = Duration::from_secs(3);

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

/// Whether services get a supervisor, which `FLINT_RESTART=no` turns off.
pub fn restarts_services() -> anyhow::Result<bool> {
    match std::env::var("FLINT_RESTART").unwrap_or_default().as_str() {
        "" | "yes" => Ok(true),
        "no" => Ok(false),
        other => bail!("FLINT_RESTART is {other:?}; it must be yes or no"),
    }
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
        let cluster = Cluster { dir: dir.canonicalize()?, plan: Plan::load(dir)? };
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
        objects.probe("controller").await??;
        let backup = backups::newest(&objects).await?.map(|it| Backup::decode(&it)).transpose()?;
        let shape = shape::choose(flags, &objects, backup.as_ref()).await?;
        // A new safekeeper would wait for the members of the old group.
        objects.delete_folder("v1/safekeepers").await?;
        let mut plan = Plan::new(shape.service_tls, store, backup.is_some());
        for (role, count) in [
            (Role::Controller, shape.controllers),
            (Role::Safekeeper, shape.safekeepers),
            (Role::Pageserver, shape.pageservers),
            (Role::Agent, shape.agents),
        ] {
            (0..count).try_for_each(|_| plan.add(role))?;
        }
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
        let cluster = Cluster::load(dir)?;
        let (store, drops_tls) = (cluster.object_store(), flags.no_tls && cluster.plan.tls);
        ensure!(
            wanted_store.is_none_or(|wanted| wanted == store),
            "{folder} has its object store in {store}; leave --object-store out, \
             or use another --dir"
        );
        ensure!(!drops_tls, "{folder} uses TLS; leave --no-tls out, or use another --dir");
        if cluster.plan.tls {
            // A folder from an earlier release has none for the agents.
            cluster.make_certificates()?;
        }
        Ok(cluster)
    }

    /// Adds services until those that are not drained have the flags' counts.
    pub fn grow(&mut self, flags: &ShapeFlags) -> anyhow::Result<()> {
        let before = self.plan.services(&self.dir).len();
        for (role, wanted) in [
            (Role::Controller, flags.controllers),
            (Role::Safekeeper, flags.safekeepers),
            (Role::Pageserver, flags.pageservers),
            (Role::Agent, flags.agents),
            (Role::Router, flags.routers),
        ] {
            let found = self.with_role(role).count();
            let wanted = wanted.map_or(found.max(1), usize::from);
            let advice =
                if role == Role::Router { "" } else { ", or take one out with `flint node drain`" };
            ensure!(
                wanted >= found,
                "{} has --{role}s {found}, and `flint up` cannot change to {wanted}; leave the flag out{advice}",
                self.dir.display()
            );
            (found..wanted).try_for_each(|_| self.plan.add(role))?;
            let new = self.with_role(role).skip(found).filter(|it| it.role == Role::Safekeeper);
            self.plan.joining.extend(new.map(|it| it.number));
        }
        if self.plan.services(&self.dir).len() > before { self.save() } else { Ok(()) }
    }

    pub fn is_restoring(&self) -> bool {
        self.plan.is_restoring
    }

    pub fn note_restored(&mut self) -> anyhow::Result<()> {
        self.plan.is_restoring = false;
        self.save()
    }

    pub fn note_joined(&mut self) -> anyhow::Result<()> {
        if std::mem::take(&mut self.plan.joining).is_empty() { Ok(()) } else { self.save() }
    }

    /// Has `up` no longer start the service, if it is one of this folder's.
    pub fn note_drained(&mut self, name: &str) -> anyhow::Result<()> {
        let Some(service) = self.services().into_iter().find(|it| it.name == name) else {
            return Ok(());
        };
        self.plan.drained.insert(service.name);
        self.save()
    }

    /// The names of the nodes that the controller knows to be drained, if it answers. A node can
    /// have been drained through the API, or by a command that was interrupted.
    pub async fn ask_for_drained(&self) -> anyhow::Result<Vec<String>> {
        if !self.with_role(Role::Controller).any(|it| it.is_running()) {
            return Ok(Vec::new());
        }
        let Ok(Ok(nodes)) = tokio::time::timeout(NODES_WAIT, self.api()?.nodes()).await else {
            return Ok(Vec::new());
        };
        let drained = nodes.iter().filter(|it| it.drain == Some(DrainState::Drained));
        // A controller leaves the list. One that has never been started has no such file.
        let gone = self.with_role(Role::Controller).filter(|own| {
            own.dir.join("standing").exists()
                && !own.is_running()
                && nodes.iter().all(|it| it.name.as_str() != own.name)
        });
        Ok(drained.map(|it| it.name.to_string()).chain(gone.map(|it| it.name)).collect())
    }

    /// The file with which a client on this machine can check the routers' certificate.
    pub fn sql_authority(&self) -> Option<String> {
        let file = self.tls_dir("sql").join(tls::AUTHORITY);
        (self.plan.tls && file.exists()).then(|| file.display().to_string())
    }

    fn save(&self) -> anyhow::Result<()> {
        self.plan.save(&self.dir)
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

    fn origin(&self, controller: &Service) -> String {
        format!("{}://{}", if self.plan.tls { "https" } else { "http" }, controller.http())
    }

    fn api_client(&self, origin: &str) -> anyhow::Result<Client> {
        let authority = self.plan.tls.then(|| self.tls_dir("api").join(tls::AUTHORITY));
        Client::for_api(origin, Token::load(&self.dir.join(API_TOKEN))?, authority.as_deref())
    }

    pub fn api(&self) -> anyhow::Result<Api> {
        let mut controllers = Vec::from_iter(self.with_role(Role::Controller));
        controllers.sort_by_cached_key(|it| !it.is_running());
        let origins = Vec::from_iter(controllers.iter().map(|it| self.origin(it)));
        let first = origins.first().context("every controller has been drained")?;
        Ok(Api(self.api_client(first)?.any_of(&origins)))
    }

    /// The service's HTTP server, with the token that it takes.
    pub fn server(&self, service: &Service) -> anyhow::Result<Server> {
        let token = Token::load(&self.token_file(service))?;
        Ok(match service.role {
            Role::Controller => {
                self.api_client(&self.origin(service))?.server(&self.origin(service))
            }
            Role::Agent | Role::Router => Client::for_agents(token)?.server(&service.http()),
            Role::Safekeeper | Role::Pageserver => Client::new(token).server(&service.http()),
        })
    }

    /// Returns every service, even a drained one, which may still be running.
    pub fn all_services(&self) -> Vec<Service> {
        self.plan.services(&self.dir)
    }

    /// Returns the services that should run, with the controllers first.
    pub fn services(&self) -> Vec<Service> {
        let mut all = self.all_services();
        all.retain(|it| !self.plan.drained.contains(&it.name));
        all
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = Service> + use<> {
        self.services().into_iter().filter(move |service| service.role == role)
    }

    pub fn agents(&self) -> impl Iterator<Item = Service> {
        self.with_role(Role::Agent)
    }

    /// Finds the log of the endpoint with this name, or else of the one service with this name or role.
    pub async fn find_log(&self, key: &ComputeKey) -> anyhow::Result<PathBuf> {
        for agent in self.agents() {
            let log = super::offline_agent::log_path(&agent.dir, key).await?;
            if log.exists() {
                return Ok(log);
            }
        }
        let (services, tenant, name) = (self.all_services(), &key.tenant, key.endpoint.as_str());
        let has_name = services.iter().any(|service| service.name == name);
        let matches =
            |it: &&Service| if has_name { it.name == name } else { it.role.to_string() == name };
        if let [service] = services.iter().filter(matches).collect::<Vec<_>>()[..] {
            return Ok(service.log.clone());
        }
        let names = Vec::from_iter(services.into_iter().map(|service| service.name)).join(", ");
        bail!(
            "there is no endpoint \"{name}\" in tenant \"{tenant}\", and the services are {names}"
        )
    }

    /// Starts the service if it is not running, and returns at the goal.
    pub async fn ensure(
        &self,
        goal: Goal,
        service: &Service,
        install: &Install,
    ) -> anyhow::Result<()> {
        let is_supervised = restarts_services()?;
        let command = || match is_supervised {
            true => self.supervisor_command(service, install),
            false => self.command(service, install),
        };
        service.ensure(goal, &self.server(service)?, command).await
    }

    fn supervisor_command(&self, service: &Service, install: &Install) -> Command {
        let mut command = Command::new(install.bin.join("flint"));
        command.arg("--dir").arg(&self.dir).args(["up", "--supervise", &service.name]);
        command.args([&install.bin, &install.pg_dir]);
        command
    }

    pub fn command(&self, service: &Service, install: &Install) -> Command {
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
            Role::Agent | Role::Router => {}
        }
        add("name", &service.name);
        if self.plan.tls {
            let services = self.tls_dir("services");
            add("tls", &if has_no_storage { services.join(tls::AGENT_FOLDER) } else { services });
            match service.role {
                Role::Controller => {
                    add("api-tls", &self.tls_dir("api"));
                    add("router-sslmode", &"require");
                }
                Role::Agent | Role::Router => add("sql-tls", &self.tls_dir("sql")),
                Role::Safekeeper | Role::Pageserver => {}
            }
            if service.role != Role::Controller {
                add("ca-file", &self.tls_dir("api").join(tls::AUTHORITY));
            }
        }
        let joins =
            |it: &Service| it.role == Role::Safekeeper && self.plan.joining.contains(&it.number);
        for peer in self.services() {
            match (service.role, peer.role) {
                (Role::Safekeeper, Role::Safekeeper) if !joins(service) && !joins(&peer) => {
                    add("member", &format!("{}={}", peer.number, peer.address("raft")));
                }
                (Role::Controller, Role::Safekeeper | Role::Pageserver) => {
                    for port in peer.ports.keys().filter(|port| *port != "raft") {
                        let name =
                            if port == "http" { format!("{}=", peer.name) } else { String::new() };
                        add(
                            &format!("{}-{port}", peer.role),
                            &format!("{name}{}", peer.address(port)),
                        );
                    }
                }
                (Role::Controller, Role::Agent) => {
                    add("agent", &format!("{}={}", peer.name, peer.http()))
                }
                (Role::Controller, Role::Router) if peer.number == 1 => {
                    add("router-address", &peer.address(SHARED_PORT).to_string())
                }
                (Role::Controller, _) => {}
                (_, Role::Controller) => add("controller", &self.origin(&peer)),
                _ => {}
            }
        }
        let is_first = service.role == Role::Controller && service.number == 1;
        command.args((is_first && self.plan.is_restoring).then_some("--restore"));
        command.args((service.role == Role::Router).then_some("--share-port"));
        command.args(joins(service).then_some("--join"));
        command
    }
}
