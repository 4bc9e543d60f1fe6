//! The routes that let a client into a branch.

use axum::Json;
use axum::extract::Query;
use flint_control::logins::{BranchUrls, CreateDatabase, CreateRole, Login, Password, UrlQuery};
use flint_proto::agent_api::Role;
use flint_proto::router_api::Destination;
use flint_service::ApiResult;
use utoipa_axum::routes;

use super::extract::{Answer, Body, BranchParams, BranchPath, Caller, Shared};
use super::scope::{ReadOnly, Routes, Scope};
use super::{Api, views};
use crate::actuate::{routing, stored_branches};
use crate::model::{Access, BranchRow, SUPERUSER};
use crate::ops::logins;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Branch, ReadOnly::MayGet, routes!(branch_urls))
        .add(Scope::Branch, ReadOnly::Refused, routes!(set_password))
        .add(Scope::Branch, ReadOnly::Refused, routes!(create_role))
        .add(Scope::Branch, ReadOnly::Refused, routes!(create_database))
}

/// The URL, unless there is no router's address, and the password in it.
fn url(
    api: &Api,
    access: &Access,
    branch: &BranchRow,
    query: &UrlQuery,
    reads: bool,
) -> ApiResult<(Option<String>, Option<String>)> {
    let [role, database] =
        [&query.role, &query.database].map(|it| it.as_deref().unwrap_or(SUPERUSER));
    logins::check_text("role", role).and(logins::check_text("database", database))?;
    let password = logins::password(&api.fleet, branch, role)?.filter(|_| !access.read_only);
    let to = Destination { key: branch.route_key.clone(), reads, is_pooled: query.pooled };
    Ok((api.front.as_ref().map(|it| it.url(&to, query, password.as_deref())), password))
}

fn login(
    api: &Api,
    access: &Access,
    branch: &BranchRow,
    [role, database]: [String; 2],
    is_new: bool,
) -> Answer<Login> {
    let query = UrlQuery {
        role: Some(role.clone()),
        database: Some(database.clone()),
        ..UrlQuery::default()
    };
    let (url, password) = url(api, access, branch, &query, false)?;
    Ok(Json(Login { role, database, password, url, is_new }))
}

/// Show the URLs of a branch's primary, replicas and WAL, with their passwords unless the token is read-only
#[utoipa::path(get, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/urls", params(BranchParams, UrlQuery),
    responses((status = 200, description = "The URLs", body = BranchUrls)))]
async fn branch_urls(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    query: Query<UrlQuery>,
) -> Answer<BranchUrls> {
    let branch = path.find(&api)?;
    let [write, read] = [false, true].map(|reads| url(&api, &caller, &branch, &query, reads));
    let (write, read) = (write?.0, read?.0);
    // The WAL's URL needs the branch in storage.
    let rows = api.fleet.store.endpoints_on(branch.id)?;
    if rows.iter().all(|row| row.role == Role::Reader) && !caller.read_only {
        stored_branches::wake(&api.fleet, &branch).await?;
        routing::synchronize(&api.fleet).await?;
    }
    Ok(Json(BranchUrls { wal: views::wal_url(&api.fleet, &caller, &branch), write, read }))
}

/// Set a role's password on a branch that has a primary
#[utoipa::path(put, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/password", params(BranchParams), request_body = Password,
    responses((status = 200, description = "The role and its password", body = Password)))]
async fn set_password(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<Password>,
) -> Answer<Password> {
    logins::set_password(&api.fleet, &caller, &path.find(&api)?, body.0).await.map(Json)
}

/// Make a role that can log in, unless it exists, on a branch that has a primary
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/roles", params(BranchParams), request_body = CreateRole,
    responses((status = 200, description = "How it logs in to the database `postgres`", body = Login)))]
async fn create_role(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<CreateRole>,
) -> Answer<Login> {
    let (branch, names) = (path.find(&api)?, [body.0.name.clone(), SUPERUSER.into()]);
    let is_new = logins::create_role(&api.fleet, &caller, &branch, body.0).await?;
    login(&api, &caller, &branch, names, is_new)
}

/// Make a database, unless it exists, on a branch that has a primary
#[utoipa::path(post, tag = "branches", path = "/v1/tenants/{tenant}/branches/{branch}/databases", params(BranchParams), request_body = CreateDatabase,
    responses((status = 200, description = "How its owner logs in to it", body = Login)))]
async fn create_database(
    api: Shared,
    caller: Caller,
    path: BranchPath,
    body: Body<CreateDatabase>,
) -> Answer<Login> {
    let names = [body.0.owner.clone().unwrap_or(SUPERUSER.into()), body.0.name.clone()];
    let branch = path.find(&api)?;
    let is_new = logins::create_database(&api.fleet, &branch, body.0).await?;
    login(&api, &caller, &branch, names, is_new)
}
