//! Changes to a primary's catalogs. The agent leaves an order as a file in the data directory, and
//! the extension's `orders.c` carries it out and leaves an answer. No login is needed.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_host::files::missing_is_fine;
use flint_pg::Lsn;
use flint_proto::agent_api::{Creation, SetPassword};
use flint_service::{ApiError, ApiResult};

use crate::data_dir;

/// While this file exists, no subscription starts. It is empty.
pub const SUBSCRIPTIONS: &str = "flint_subscriptions";
const PASSWORD: &str = "flint_password";
const CREATE: &str = "flint_create";
/// The extension's `activity.c` renames this order to [`CONSENT`], or else removes it.
const SUSPEND: &str = "flint_suspend";
const CONSENT: &str = "flint_suspended";
const CONSENT_WAIT: Duration = Duration::from_secs(2);
const ANSWER_WAIT: Duration = Duration::from_secs(20);
const ANSWER_BYTES_MAX: u64 = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const UNDEFINED_OBJECT: &str = "42704";

/// Returns an LSN just before the change's commit. The controller gives one order at a time.
pub async fn set_password(dir: &Path, order: &SetPassword) -> ApiResult<Lsn> {
    let lsn = give(dir, PASSWORD, &[&order.role, &order.verifier], &order.role).await?;
    Ok(lsn.parse().context("the primary's answer is not an LSN")?)
}

/// Returns false if the role or the database exists already.
pub async fn create(dir: &Path, order: &Creation) -> ApiResult<bool> {
    let (arguments, role) = match order {
        Creation::Role(SetPassword { role, verifier }) => (["role", role, verifier], role),
        Creation::Database { name, owner } => (["database", name, owner], owner),
    };
    Ok(give(dir, CREATE, &arguments, role).await? == "true")
}

/// `role` is the one that the order names.
async fn give(dir: &Path, order: &str, arguments: &[&str], role: &str) -> ApiResult<String> {
    if arguments.iter().any(|text| text.contains(char::is_control)) {
        return Err(ApiError::bad_request("a name or a verifier has no control character"));
    }
    let id = flint_host::random_hex(8);
    data_dir::put(dir, order, format!("{id}\n{}\n", arguments.join("\n")).as_bytes())
        .map_err(ApiError::unavailable)?;
    let outcome = answer(dir, order, &id).await;
    remove(dir, order).map_err(ApiError::unavailable)?;
    outcome.map_err(|error| match error.code.as_str() {
        UNDEFINED_OBJECT => ApiError::not_found(format!("there is no role {role:?}")),
        _ => ApiError::new(error.status, error.message),
    })
}

/// Whether the compute has been idle for that long. If so, it begins no work for some seconds.
pub async fn consents_to_stop(dir: &Path, seconds: u32) -> bool {
    let (order, consent, started) = (dir.join(SUSPEND), dir.join(CONSENT), Instant::now());
    if missing_is_fine(std::fs::remove_file(&consent)).is_err()
        || data_dir::put(dir, SUSPEND, seconds.to_string().as_bytes()).is_err()
    {
        return false;
    }
    while order.exists() && started.elapsed() < CONSENT_WAIT {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    std::fs::remove_file(order).ok();
    consent.exists()
}

/// Waits for the answer to [`SUBSCRIPTIONS`], and returns the subscriptions that were enabled.
pub async fn disabled_subscriptions(dir: &Path) -> ApiResult<Vec<String>> {
    let list = answer(dir, SUBSCRIPTIONS, "").await.map_err(|error| {
        ApiError::new(error.status, format!("cannot disable the branch's subscriptions: {error}"))
    })?;
    remove(dir, SUBSCRIPTIONS).map_err(ApiError::unavailable)?;
    Ok(list.lines().map(String::from).collect())
}

/// The order is removed first, because an order without an answer would be carried out again.
fn remove(dir: &Path, order: &str) -> std::io::Result<()> {
    missing_is_fine(std::fs::remove_file(dir.join(order)))?;
    missing_is_fine(std::fs::remove_file(dir.join(format!("{order}.answer"))))
}

/// Waits for the answer to an order. If the primary refuses, the error's code is the SQLSTATE.
async fn answer(dir: &Path, order: &str, id: &str) -> ApiResult<String> {
    let (name, started) = (format!("{order}.answer"), Instant::now());
    while started.elapsed() < ANSWER_WAIT && dir.exists() {
        if let Ok((bytes, _)) = data_dir::get(dir, &name, ANSWER_BYTES_MAX) {
            match String::from_utf8_lossy(&bytes).splitn(3, '\n').collect::<Vec<_>>()[..] {
                [found, "done", result] if found == id => return Ok(result.to_owned()),
                [found, state, cause] if found == id => {
                    let message = format!("the primary refuses: {cause}");
                    return Err(ApiError::conflict(message).with_code(state));
                }
                // This answer is for an earlier order, which was given up.
                _ => std::fs::remove_file(dir.join(&name)).map_err(ApiError::unavailable)?,
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Err(ApiError::unavailable("the primary does not answer"))
}
