//! The agent's background work.

use std::time::Duration;

use flint_proto::agent_api::ComputeStatus;

use crate::registry::Registry;
use crate::{disk_users, log};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const ROTATE_INTERVAL: Duration = Duration::from_secs(10);

pub fn start(registry: &Registry) {
    tokio::spawn(rotate_logs(registry.clone()));
    tokio::spawn(watch_page_servers(registry.clone()));
    tokio::spawn(watch_disk(registry.clone()));
}

async fn watch_page_servers(registry: Registry) {
    loop {
        registry.page_servers.refresh(&registry.host.client, &registry.list()).await;
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

async fn watch_disk(registry: Registry) {
    loop {
        let root = &registry.host.data_root;
        tokio::task::block_in_place(|| disk_users::publish(root, &registry.list()));
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

async fn rotate_logs(registry: Registry) {
    loop {
        tokio::time::sleep(ROTATE_INTERVAL).await;
        for ComputeStatus { key, .. } in registry.list() {
            let path = registry.host.layout.log(&key);
            if let Err(error) = tokio::task::block_in_place(|| log::rotate(&path)) {
                tracing::debug!("cannot rotate the log of {key}: {error}");
            }
        }
    }
}
