//! Where each running compute finds its storage, and what its sandbox lets it connect to.
//!
//! The agent looks up the host names of storage, and gives computes the IP addresses. A process of
//! Postgres cannot leave a lookup that hangs, so the name of one lost safekeeper would keep it from
//! the others.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use flint_proto::agent_api::{ComputeSpec, Storage};
use flint_service::names;
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::node_map::{self, Lookups};
use crate::sandbox::Sandbox;

/// The runs whose storage has host names, by their data directories. Every change of a node map or
/// of a sandbox's destinations is made under this lock, so an older one never replaces a newer.
#[derive(Default)]
pub struct Reach(Mutex<HashMap<PathBuf, Entry>>);

/// Where a compute runs.
pub struct Site {
    pub dir: PathBuf,
    pub address: SocketAddr,
    pub is_sandboxed: bool,
}

struct Entry {
    site: Site,
    spec: ComputeSpec,
    /// What its files were last written from, if that is known.
    given: Option<Lookups>,
}

impl Entry {
    /// The sandbox comes first, so that it allows what the map has.
    fn write(&mut self, sandbox: &Sandbox, lookups: Lookups) -> anyhow::Result<()> {
        let map = node_map::encode(&self.spec.storage, &lookups)?;
        self.given = None;
        if self.site.is_sandboxed {
            sandbox.update((&self.spec, self.site.address, &lookups), &self.site.dir)?;
        }
        node_map::replace(&self.site.dir, &map)?;
        self.given = Some(lookups);
        Ok(())
    }
}

/// Brings [`known`] up to date. A name that gets no answer delays only the first such call.
pub async fn look_up(storage: &Storage) {
    join_all(node_map::host_names(storage).into_iter().map(names::refresh)).await;
}

pub fn known(storage: &Storage) -> Lookups {
    let hosts = node_map::host_names(storage).into_iter();
    hosts.filter_map(|host| Some((host.to_owned(), names::last_known(host)?))).collect()
}

impl Reach {
    /// From now on, the run is told when a name of its storage gets other addresses.
    pub fn follow(&self, site: Site, spec: &ComputeSpec) {
        if !node_map::host_names(&spec.storage).is_empty() {
            self.0.lock().insert(site.dir.clone(), Entry { site, spec: spec.clone(), given: None });
        }
    }

    /// Follows a run of an earlier agent. It keeps its addresses while the name server is down.
    pub fn adopt(&self, site: Site, spec: &ComputeSpec) {
        for (host, addresses) in node_map::lookups_in(&site.dir) {
            names::remember(host, addresses);
        }
        self.follow(site, spec);
    }

    pub fn forget(&self, dir: &Path) {
        self.0.lock().remove(dir);
    }

    /// Gives a run the spec's storage and destinations.
    pub fn change(&self, sandbox: &Sandbox, site: Site, spec: &ComputeSpec) -> anyhow::Result<()> {
        let (mut all, dir) = (self.0.lock(), site.dir.clone());
        let mut entry = Entry { site, spec: spec.clone(), given: None };
        all.entry(dir.clone()).and_modify(|old| old.given = None);
        entry.write(sandbox, known(&spec.storage))?;
        match node_map::host_names(&spec.storage).is_empty() {
            true => all.remove(&dir),
            false => all.insert(dir, entry),
        };
        Ok(())
    }

    /// Looks up every name again, and passes on the changes. One that fails is tried next time.
    pub async fn refresh(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        let mut hosts = BTreeSet::new();
        for Entry { spec, .. } in self.0.lock().values() {
            hosts.extend(node_map::host_names(&spec.storage).into_iter().map(String::from));
        }
        join_all(hosts.iter().map(|it| names::refresh(it))).await;
        let mut outcome = Ok(());
        tokio::task::block_in_place(|| {
            let dirs = Vec::from_iter(self.0.lock().keys().cloned());
            for dir in dirs {
                let mut all = self.0.lock();
                let Some(entry) = all.get_mut(&dir) else { continue };
                let lookups = known(&entry.spec.storage);
                if entry.given.as_ref() != Some(&lookups)
                    && let Err(error) = entry.write(sandbox, lookups)
                {
                    outcome = Err(error.context(dir.display().to_string()));
                }
            }
        });
        outcome
    }
}
