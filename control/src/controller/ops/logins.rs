//! Making Postgres roles and databases, and changing passwords. Only a hash leaves the controller.

use flint_control::logins::{CreateDatabase, CreateRole, Password};
use flint_pg::Lsn;
use flint_proto::agent_api::{Creation, SetPassword};
use flint_service::{ApiError, ApiResult, Token};

use super::{endpoints, quotas, suspension};
use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::model::{Access, BranchRow, EndpointRow, SUPERUSER};

const NAME_BYTES_MAX: usize = 63;
const PASSWORD_BYTES_MAX: usize = 1000;

/// `what` is "role", "database" or "password".
pub fn check_text(what: &str, text: &str) -> ApiResult<()> {
    let bytes_max = if what == "password" { PASSWORD_BYTES_MAX } else { NAME_BYTES_MAX };
    if !(1..=bytes_max).contains(&text.len()) || text.contains(char::is_control) {
        let message = format!("a {what} has 1 to {bytes_max} bytes, and no control character");
        return Err(ApiError::bad_request(message));
    }
    Ok(())
}

fn hashed(role: &str, password: &str) -> ApiResult<SetPassword> {
    check_text("role", role).and(check_text("password", password))?;
    let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
    Ok(SetPassword { role: role.into(), verifier })
}

fn primary(fleet: &Fleet, branch: &BranchRow) -> ApiResult<EndpointRow> {
    fleet.store.primary_of(branch.id)?.ok_or_else(|| {
        ApiError::conflict(format!("branch \"{}\" has no primary; start one first", branch.name))
    })
}

/// The role's password, if it was set through the API.
pub fn password(fleet: &Fleet, branch: &BranchRow, role: &str) -> ApiResult<Option<String>> {
    match role {
        SUPERUSER => fleet.store.password(branch.id, None).map(Some),
        _ => Ok(fleet.store.role_password(branch.id, role)?),
    }
}

/// Call this once the catalog has the password.
async fn record_password(
    fleet: &Fleet,
    branch: &BranchRow,
    role: &str,
    password: &str,
) -> anyhow::Result<()> {
    let end = fleet.storage.known_status(branch.id).await.map_or(Lsn::MAX, |it| it.end_lsn);
    fleet.store.set_role_password(branch.id, role, password, end)
}

/// If the controller dies half way, repeating the call mends the URLs.
pub async fn set_password(
    fleet: &Fleet,
    access: &Access,
    branch: &BranchRow,
    request: Password,
) -> ApiResult<Password> {
    let role = request.role.unwrap_or(SUPERUSER.into());
    let password = request.password.unwrap_or_else(|| Token::random().expose());
    let order = hashed(&role, &password)?;
    let awake = suspension::keep_awake(fleet, branch).await?;
    let lock = fleet.locks.lock(Lock::Password(branch.id)).await?;
    if role == SUPERUSER {
        quotas::check_new_password(fleet, access, branch)?;
    }
    let primary = primary(fleet, branch)?;
    let before_commit =
        fleet.agents.order(&primary.agent, |it| it.set_password(&primary.key(), &order)).await?;
    if role == SUPERUSER {
        fleet.store.add_password(branch.id, before_commit + 1, &password, order.verifier)?;
        drop((lock, awake));
        // These endpoints do not take the password from the catalog.
        let mut rows = fleet.store.endpoints_on(branch.id)?;
        rows.retain(|row| row.own_password_as(row.role).is_some());
        if let Err(error) = endpoints::update_running(fleet, &rows, "password").await {
            tracing::info!("{error}");
        }
    } else {
        record_password(fleet, branch, &role, &password).await?;
    }
    Ok(Password { role: Some(role), password: Some(password) })
}

/// Returns whether the role is new.
pub async fn create_role(
    fleet: &Fleet,
    access: &Access,
    branch: &BranchRow,
    request: CreateRole,
) -> ApiResult<bool> {
    let CreateRole { name, password: chosen } = request;
    if ["public", "none"].contains(&name.as_str()) {
        return Err(ApiError::bad_request(format!("Postgres reserves the role name \"{name}\"")));
    }
    let password = chosen.clone().unwrap_or_else(|| Token::random().expose());
    let record = record_password(fleet, branch, &name, &password);
    let is_new = create(fleet, branch, &Creation::Role(hashed(&name, &password)?), record).await?;
    if is_new && name == SUPERUSER || !is_new && chosen.is_some() {
        set_password(
            fleet,
            access,
            branch,
            Password { role: Some(name), password: Some(password) },
        )
        .await?;
    }
    Ok(is_new)
}

/// Returns whether the database is new.
pub async fn create_database(
    fleet: &Fleet,
    branch: &BranchRow,
    request: CreateDatabase,
) -> ApiResult<bool> {
    let (name, owner) = (request.name, request.owner.unwrap_or(SUPERUSER.into()));
    check_text("database", &name).and(check_text("role", &owner))?;
    create(fleet, branch, &Creation::Database { name, owner }, async { Ok(()) }).await
}

/// `record` runs under the lock, if the order has made something.
async fn create(
    fleet: &Fleet,
    branch: &BranchRow,
    order: &Creation,
    record: impl Future<Output = anyhow::Result<()>>,
) -> ApiResult<bool> {
    let _awake = suspension::keep_awake(fleet, branch).await?;
    let _lock = fleet.locks.lock(Lock::Password(branch.id)).await?;
    let primary = primary(fleet, branch)?;
    let is_new = fleet.agents.order(&primary.agent, |it| it.create(&primary.key(), order)).await?;
    if is_new {
        record.await?;
    }
    Ok(is_new)
}
