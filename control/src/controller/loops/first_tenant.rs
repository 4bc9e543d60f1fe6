//! What a controller with `--first-tenant` makes, once, where there is no `flint up` to do it.

use std::sync::Arc;
use std::time::Duration;

use flint_control::api::{FIRST_ENDPOINT, FIRST_TENANT, Replicas, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, Name, Role};
use flint_service::{ApiError, ApiResult};

use crate::actuate::Fleet;
use crate::model::{ADMIN, main_branch};
use crate::ops::endpoints::{self, Owner};
use crate::ops::{replicas, tenants};

pub const STEP: &str = "first tenant";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Waits for that many `agents` first, so that the primary and the replica can be apart.
pub async fn make(fleet: Arc<Fleet>, agents: usize) {
    while let Err(error) = attempt(&fleet, agents).await {
        tracing::info!("no first tenant yet: {error}");
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn attempt(fleet: &Fleet, agents: usize) -> ApiResult<()> {
    if fleet.store.is_done(STEP)? {
        return Ok(());
    }
    if fleet.agents.all().len() < agents {
        return Err(ApiError::unavailable("not every agent has been found"));
    }
    let [tenant, endpoint] =
        [FIRST_TENANT, FIRST_ENDPOINT].map(|it| it.parse::<Name>().expect("a valid name"));
    tenants::create(fleet, &tenant).await?;
    let main = fleet.store.find_branch(&tenant, &main_branch())?;
    let request = StartEndpoint { role: Some(Role::Primary), ..StartEndpoint::default() };
    endpoints::start(fleet, &ComputeKey { tenant, endpoint }, request, Owner::User(&ADMIN)).await?;
    replicas::set(fleet, &ADMIN, &main, Replicas { count: 1, ..Replicas::default() }).await?;
    Ok(fleet.store.note_done(STEP)?)
}
