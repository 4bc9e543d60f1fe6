//! Adding and removing controllers.

use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};
use futures_util::future::join_all;

use crate::actuate::Fleet;
use crate::model::{ControllerRow, check_address};

/// Every entry of the log lists them.
const CONTROLLERS_MAX: usize = 9;
const ZONE_BYTES_MAX: usize = 63;

static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Records a standby, or its new address.
pub async fn join(fleet: &Fleet, row: ControllerRow) -> ApiResult<()> {
    check_address(&row.address).map_err(|it| ApiError::bad_request(it.context("its address")))?;
    if row.zone.len() > ZONE_BYTES_MAX {
        return Err(ApiError::bad_request(format!("a zone has at most {ZONE_BYTES_MAX} bytes")));
    }
    let (_held, all) = (ONE_AT_A_TIME.lock().await, fleet.store.controllers()?);
    match all.iter().find(|it| it.name == row.name) {
        Some(own) if own.leads => {
            let name = row.name;
            Err(ApiError::conflict(format!("\"{name}\" is the leader's name; use another --name")))
        }
        None if all.len() >= CONTROLLERS_MAX => {
            Err(ApiError::conflict(format!("a Flint has at most {CONTROLLERS_MAX} controllers")))
        }
        _ => Ok(fleet.store.save_controller(&ControllerRow { leads: false, ..row })?),
    }
}

/// Removes a controller for good. It stops when it finds that in the log, and a leader hands over.
pub async fn remove(fleet: &Fleet, name: &Name) -> ApiResult<()> {
    let (_held, all) = (ONE_AT_A_TIME.lock().await, fleet.store.controllers()?);
    let (removed, others): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.name == *name);
    if removed.is_empty() {
        return Err(ApiError::not_found(format!("there is no controller \"{name}\"")));
    }
    if !others.iter().any(|it| it.leads) {
        let checks = others.iter().map(|it| fleet.controllers.health(&it.address).into_future());
        if !join_all(checks).await.iter().any(Result::is_ok) {
            let message = format!("no other controller is ready to take over from \"{name}\"");
            return Err(ApiError::conflict(message));
        }
    }
    tracing::info!("removing controller {name}");
    Ok(fleet.store.remove_controller(name)?)
}
