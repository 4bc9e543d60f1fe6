//! What a controller with `--first-tenant` makes, once, where there is no `flint up` to do it.

use std::sync::Arc;
use std::time::Duration;

use flint_control::api::{FIRST_ENDPOINT, FIRST_TENANT, Replicas, StartEndpoint};
use flint_proto::agent_api::{ComputeKey, Name, Role};
use flint_service::ApiError;

use crate::endpoints::{self, Owner};
use crate::{Controller, branches, replicas, tenants};

pub const DEED: &str = "first tenant";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Waits for `agents` of them first, so that the primary and the replica can be apart.
pub async fn make(controller: Arc<Controller>, agents: usize) {
    while let Err(error) = attempt(&controller, agents).await {
        tracing::info!("no first tenant yet: {error}");
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn attempt(controller: &Controller, agents: usize) -> Result<(), ApiError> {
    if controller.store.is_done(DEED)? {
        return Ok(());
    }
    if controller.agents.addresses().len() < agents {
        return Err(ApiError::unavailable("not every agent has been found"));
    }
    let [tenant, endpoint] =
        [FIRST_TENANT, FIRST_ENDPOINT].map(|it| it.parse::<Name>().expect("a valid name"));
    tenants::create(controller, &tenant).await?;
    let main = branches::find(controller, &tenant, &branches::main_name())?;
    let request = StartEndpoint { role: Some(Role::Primary), ..StartEndpoint::default() };
    endpoints::start(controller, &ComputeKey { tenant, endpoint }, request, Owner::User).await?;
    replicas::set(controller, &main, Replicas { count: 1, ..Replicas::default() }).await?;
    Ok(controller.store.note_done(DEED)?)
}
