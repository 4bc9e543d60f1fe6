//! Keeping the routes current.

use std::sync::Arc;

use flint_proto::router_api::POLL_INTERVAL;
use flint_service::RepeatedErrorLog;

use crate::actuate::{Fleet, routing};

/// A change of the database is published at once, and a new survey soon.
pub async fn forever(fleet: Arc<Fleet>) {
    let (mut error_log, mut changes) =
        (RepeatedErrorLog::new("make the routes"), fleet.store.changes());
    loop {
        tokio::time::timeout(POLL_INTERVAL, changes.changed()).await.ok();
        error_log.note(routing::publish(&fleet));
    }
}
