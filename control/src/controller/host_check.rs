//! Asking the compute hosts whether they have what a cluster needs.

use std::time::Duration;

use flint_proto::host_needs::{HostCheck, NEEDS_MAX, Needs};
use flint_service::ApiError;
use futures_util::future::join_all;

use crate::Controller;

const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

/// Every agent is asked, because an endpoint can be placed on any of them.
pub async fn run(controller: &Controller, needs: &Needs) -> Result<Vec<HostCheck>, ApiError> {
    if needs.needs.len() > NEEDS_MAX {
        return Err(ApiError::bad_request(format!("a check has up to {NEEDS_MAX} needs")));
    }
    let checks = controller.agents.addresses().into_iter().map(async |(agent, address)| {
        let call = controller.client.post(&address, "/v1/needs").json(needs);
        match call.timeout(CHECK_TIMEOUT).fetch().await {
            Ok(unmet) => HostCheck { agent, unmet, error: None },
            Err(error) => HostCheck { agent, unmet: Vec::new(), error: Some(error.to_string()) },
        }
    });
    Ok(join_all(checks).await)
}
