//! Keeping the table current: from the controller, from a file after a restart, and for the epochs
//! also from the safekeepers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use flint_client::{Client, Safekeeper, first_answer};
use flint_host::files;
use flint_proto::agent_api::Name;
use flint_proto::router_api::{LEASE, POLL_INTERVAL, Poll, Update};
use flint_service::RepeatedErrorLog;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::fence::{CONTROLLER, LEASE_WANTED};
use crate::shared::Router;

const FILE_VERSION: u32 = 1;
const SAVE_PAUSE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The answer with all the routes can be long.
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// The controller restarts in less time than this, and services start in any order.
const QUIET_TIME: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

static UNSAVED: Notify = Notify::const_new();

#[derive(Serialize, Deserialize)]
struct Saved<T> {
    version: u32,
    table: T,
}

/// The routes of the router's last run, if it has had one.
pub fn load(file: &Path) -> anyhow::Result<Option<Update>> {
    let read = || {
        let Some(bytes) = files::if_found(std::fs::read(file))? else { return Ok(None) };
        let Saved { version, table } = serde_json::from_slice(&bytes)?;
        ensure!(
            version <= FILE_VERSION,
            "it has version {version}, and this build reads version {FILE_VERSION}"
        );
        Ok(Some(serde_json::from_value(table)?))
    };
    read().with_context(|| {
        format!("cannot use {}, which is only a cache and can be removed", file.display())
    })
}

pub async fn keep_saving(router: Arc<Router>, file: PathBuf) {
    let mut error_log = RepeatedErrorLog::new("save the routes");
    loop {
        UNSAVED.notified().await;
        let saved = Saved { version: FILE_VERSION, table: router.table.lock().whole() };
        let path = file.clone();
        let write = move || files::write_durably(&path, &serde_json::to_vec(&saved)?);
        let written = tokio::task::spawn_blocking(write).await;
        if error_log.note(written.unwrap_or_else(|error| Err(error.into()))).is_none() {
            UNSAVED.notify_one();
        }
        sleep(SAVE_PAUSE).await;
    }
}

pub async fn follow_controller(router: Arc<Router>, name: Name) {
    let (mut error_log, mut heard_at) = (RepeatedErrorLog::new("get the routes"), Instant::now());
    loop {
        let (version, busy) = {
            let mut table = router.table.lock();
            (table.version, table.busy())
        };
        let poll = Poll { name: name.clone(), address: router.address.clone(), version, busy };
        let asked = Instant::now();
        match router.controller.routes(&poll).timeout(POLL_TIMEOUT).await {
            Ok(update) => {
                if router.table.lock().apply(update) {
                    UNSAVED.notify_one();
                }
                CONTROLLER.renew(asked);
                router.current_until.send_replace(asked + LEASE);
                heard_at = asked;
                error_log.note(anyhow::Ok(()));
            }
            Err(error) => {
                // The controller's next run does not wait for a router that it has not heard from.
                router.current_until.send_replace(asked);
                if !error.is_transient() || heard_at.elapsed() > QUIET_TIME {
                    error_log.failed(error);
                }
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

/// Renews the leases of the branches that have clients, whenever the controller's is running out.
pub async fn follow_safekeepers(router: Arc<Router>) {
    let client = Client::new(router.token.clone());
    loop {
        timeout(POLL_INTERVAL / 2, LEASE_WANTED.notified()).await.ok();
        if CONTROLLER.lasts(LEASE - POLL_INTERVAL * 5 / 2) {
            continue;
        }
        let (branches, groups): (Vec<_>, Vec<Vec<_>>) = {
            let table = router.table.lock();
            let in_use = table.branches().filter(|it| Arc::strong_count(it) > 1);
            let group =
                |all: &Vec<String>| all.iter().map(|it| Safekeeper(client.server(it))).collect();
            (in_use.cloned().collect(), table.groups.iter().map(group).collect())
        };
        if branches.is_empty() {
            continue;
        }
        let ids = &Vec::from_iter(branches.iter().map(|it| it.id));
        // An answer is dated by its own question, and not by one to a member that hangs.
        let ask = |safekeeper: &Safekeeper| {
            let (asked, call) = (Instant::now(), safekeeper.epochs(ids).timeout(LEASE));
            async move { Ok((asked, call.await?)) }
        };
        // Each group answers for the branches that it has. One that is away must not hold up the
        // next question to the others.
        let renew = async |group: &Vec<Safekeeper>| {
            let Ok((asked, epochs)) = first_answer(group, ask).await else {
                return sleep(RETRY_PAUSE).await;
            };
            for (branch, epoch) in branches.iter().filter_map(|it| Some((it, *epochs.get(&it.id)?)))
            {
                branch.epochs.note(epoch);
                branch.epochs.lease.renew(asked);
            }
        };
        timeout(LEASE * 2 / 3, join_all(groups.iter().map(renew))).await.ok();
    }
}

pub async fn keep_sweeping(router: Arc<Router>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        for branch in router.table.lock().branches() {
            branch.state.borrow().servers.iter().for_each(|it| it.sweep());
        }
    }
}
