//! The agent's background work.

use std::time::Duration;

use flint_service::RepeatedErrorLog;

use crate::limits::{ContainerWatch, DiskWatch, MemoryWatch};
use crate::registry::Registry;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

pub fn start(registry: &Registry) {
    tokio::spawn(watch_page_servers(registry.clone()));
    tokio::spawn(watch_names(registry.clone()));
    let (mut memory, mut disk) = (MemoryWatch::default(), DiskWatch::default());
    repeat(registry, move |it| memory.round(&it.host.limiter, &it.list_without_reports()));
    repeat(registry, move |it| disk.round(&it.host.limiter, &it.host.data_root));
    if let Some(container) = ContainerWatch::new(&registry.host.limiter) {
        repeat(registry, move |it| container.round(&it.host.limiter));
    }
    repeat(registry, |it| it.history.round(it.list_without_reports()));
}

async fn watch_page_servers(registry: Registry) {
    loop {
        registry.page_servers.refresh(&registry.host.client, &registry.list()).await;
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

async fn watch_names(registry: Registry) {
    let host = registry.host;
    let mut errors = RepeatedErrorLog::new("give a compute the addresses of its storage");
    loop {
        errors.note(host.reach.refresh(&host.sandbox).await);
        tokio::time::sleep(LOOKUP_INTERVAL).await;
    }
}

/// Runs a blocking round again and again on a thread of its own, with the pause that it returns.
fn repeat(registry: &Registry, mut round: impl FnMut(&Registry) -> Duration + Send + 'static) {
    let registry = registry.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(round(&registry));
        }
    });
}
