//! Keeping each group of safekeepers at its members, and finishing drains.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flint_proto::agent_api::Name;
use flint_service::ApiResult;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;

use crate::actuate::{Fleet, groups};
use crate::model::{NodeRow, NodeState};
use crate::ops::drain;

const INTERVAL: Duration = Duration::from_millis(100);
/// A group whose rows have not changed is looked at this seldom.
const QUIET_PAUSE: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// An attempt that fails can have restarted an endpoint.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(600);

/// Each group and each drain gets a task, so that one that is stuck holds up no other.
pub async fn forever(fleet: Arc<Fleet>) {
    let mut tasks = HashMap::<(bool, Name), JoinHandle<()>>::new();
    loop {
        tasks.retain(|_, task| !task.is_finished());
        let nodes = Vec::from_iter(fleet.layout().in_use().cloned());
        for NodeRow { name, kind, state, .. } in nodes {
            let mut spawn = |key, work: BoxFuture<'static, ()>| {
                tasks.entry(key).or_insert_with(|| tokio::spawn(work));
            };
            if let Some(group) = kind.group() {
                spawn((true, group.clone()), settle_group(fleet.clone(), group.clone()).boxed());
            }
            if state == NodeState::Draining {
                spawn((false, name.clone()), finish_drain(fleet.clone(), name).boxed());
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn settle_group(fleet: Arc<Fleet>, group: Name) {
    let rows = || Vec::from_iter(fleet.layout().members(&group).cloned());
    let (before, outcome): (_, ApiResult<()>) = (rows(), groups::settle(&fleet, &group).await);
    // The safekeepers say for themselves why they have no quorum.
    let pause = outcome.map_or(PAUSE_AFTER_FAILURE, |()| QUIET_PAUSE);
    let changed = async {
        while rows() == before {
            tokio::time::sleep(INTERVAL).await;
        }
    };
    tokio::time::timeout(pause, changed).await.ok();
}

async fn finish_drain(fleet: Arc<Fleet>, name: Name) {
    if let Err(error) = drain::finish(&fleet, &name).await {
        tracing::info!("{name} is not drained yet: {error}");
        let is_refusal = error.status.is_client_error();
        tokio::time::sleep(if is_refusal { PAUSE_AFTER_REFUSAL } else { PAUSE_AFTER_FAILURE })
            .await;
    }
}
