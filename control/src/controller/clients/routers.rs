//! The routers, which call the controller: the routes that they are given, and how far each is.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_proto::router_api::{LEASE, POLL_INTERVAL, Poll, Route, Update, Version};
use tokio::sync::watch;
use tokio::time::timeout;

const FORGET_AFTER: Duration = Duration::from_secs(60);
/// While something waits for a router's transactions to end, it reports this often.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// After this many removed routes, the routers get the whole table in place of the changes.
const REMOVED_MAX: usize = 10_000;

pub struct Routers {
    table: watch::Sender<Table>,
    /// By name and address, since two routers of one host have the same name by default.
    polls: watch::Sender<BTreeMap<(Name, String), (Poll, Instant)>>,
    since: Instant,
}

struct Table {
    version: Version,
    /// Each route, or its removal, with the change that made it.
    routes: HashMap<BranchId, (u64, Option<Route>)>,
    removed: usize,
}

fn new_run() -> Version {
    Version { run: flint_host::random_number().max(1), changes: 0 }
}

impl Default for Routers {
    fn default() -> Routers {
        let table = Table { version: new_run(), routes: HashMap::new(), removed: 0 };
        Routers {
            table: watch::Sender::new(table),
            polls: watch::Sender::default(),
            since: Instant::now(),
        }
    }
}

impl Routers {
    pub fn set(&self, routes: HashMap<BranchId, Option<Route>>) {
        self.table.send_if_modified(|table| {
            let (before, change) = (table.version, table.version.changes + 1);
            for (id, route) in routes {
                if table.routes.get(&id).and_then(|it| it.1.as_ref()) != route.as_ref() {
                    table.removed += usize::from(route.is_none());
                    table.routes.insert(id, (change, route));
                    table.version.changes = change;
                }
            }
            if table.removed > REMOVED_MAX {
                table.routes.retain(|_, it| it.1.is_some());
                (table.version, table.removed) = (Version { changes: change, ..new_run() }, 0);
            }
            table.version != before
        });
    }

    /// The routers that have called lately, with their HTTP addresses.
    pub fn all(&self) -> Vec<(Name, String)> {
        let polls = self.polls.borrow();
        let known = polls.values().filter(|(_, at)| at.elapsed() < FORGET_AFTER);
        known.map(|(poll, _)| (poll.name.clone(), poll.address.clone())).collect()
    }

    /// The answer gives the router a lease, so it has every change that was made before the call.
    pub async fn answer(&self, poll: Poll, groups: Vec<Vec<String>>) -> Update {
        let (seen, is_awaited) =
            (poll.version, !poll.busy.is_empty() && self.polls.receiver_count() > 0);
        self.polls.send_modify(|polls| {
            // A router can come back at another address.
            let life = |name: &Name| if *name == poll.name { LEASE } else { FORGET_AFTER };
            polls.retain(|(name, _), (_, at)| at.elapsed() < life(name));
            polls.insert((poll.name.clone(), poll.address.clone()), (poll, Instant::now()));
        });
        let wait = if is_awaited { DRAIN_POLL_INTERVAL } else { POLL_INTERVAL };
        timeout(wait, self.table.subscribe().wait_for(|it| it.version != seen)).await.ok();

        let routers = self.all().into_iter().map(|(_, address)| address).collect();
        let Table { version, routes, .. } = &*self.table.borrow();
        let since = if seen.run == version.run { seen.changes } else { 0 };
        let news =
            routes.iter().take_while(|_| since < version.changes).filter(|it| it.1.0 > since);
        let routes = news.map(|(id, (_, route))| (*id, route.clone())).collect();
        Update { version: *version, routes, routers, groups }
    }

    /// Waits until every router that is alive has the present routes, and has no login or pooled
    /// transaction left on those servers. Returns false if that takes longer than `patience`.
    pub async fn await_idle(&self, servers: &[String], patience: Duration) -> bool {
        let (wanted, mut polls) = (self.table.borrow().version, self.polls.subscribe());
        let is_done = |(poll, at): &(Poll, Instant)| {
            let is_current =
                poll.version.run == wanted.run && poll.version.changes >= wanted.changes;
            at.elapsed() > LEASE || is_current && !poll.busy.iter().any(|it| servers.contains(it))
        };
        let wait = async {
            // A router that is busy there may have yet to find this controller.
            if !servers.is_empty() && self.since.elapsed() < LEASE {
                tokio::time::sleep_until((self.since + LEASE).into()).await;
            }
            while !polls.borrow_and_update().values().all(is_done) {
                timeout(POLL_INTERVAL / 4, polls.changed()).await.ok();
            }
        };
        timeout(patience, wait).await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_drain_waits_for_each_of_two_routers_with_one_name() {
        let (mut routers, server) = (Routers::default(), ["server".to_owned()]);
        assert!(!routers.await_idle(&server, Duration::ZERO).await);
        routers.since -= LEASE;
        assert!(routers.await_idle(&server, Duration::ZERO).await);
        let version = routers.table.borrow().version;
        for (address, busy) in [("first", server.to_vec()), ("second", vec![])] {
            let poll = Poll { name: "r".parse().unwrap(), address: address.into(), version, busy };
            futures_util::FutureExt::now_or_never(routers.answer(poll, vec![]));
        }
        assert_eq!(routers.all().len(), 2);
        assert!(!routers.await_idle(&server, Duration::ZERO).await);
    }
}
