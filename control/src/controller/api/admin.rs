//! The routes of the whole installation: its status, nodes and tokens.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use flint_control::api::{
    AddNode, ApiToken, CreateToken, Node, Page, PageQuery, Reconcile, Secret, Status, TokenScope,
};
use flint_proto::agent_api::Name;
use utoipa_axum::routes;

use super::extract::{Answer, Body, Caller, Done, Paged, Shared, page};
use super::scope::{ReadOnly, Routes, Scope};
use super::views;
use crate::loops::reconcile;
use crate::model::Access;
use crate::ops::{credentials, nodes};

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Admin, ReadOnly::MayGet, routes!(status))
        .add(Scope::Admin, ReadOnly::Refused, routes!(reconcile_now))
        .add(Scope::Admin, ReadOnly::MayGet, routes!(list_nodes))
        .add(Scope::Admin, ReadOnly::MayGet, routes!(get_node, add_node, remove_node))
        .add(Scope::Admin, ReadOnly::Refused, routes!(node_token))
        .add(Scope::Admin, ReadOnly::Refused, routes!(drain_node))
        .add(Scope::Any, ReadOnly::MayGet, routes!(show_caller))
        .add(Scope::Admin, ReadOnly::MayGet, routes!(list_tokens))
        .add(Scope::Admin, ReadOnly::Refused, routes!(create_token, delete_token))
        .add(Scope::Admin, ReadOnly::Refused, routes!(metrics_token))
        .add(Scope::Admin, ReadOnly::Refused, routes!(router_token))
}

/// Show the services, every endpoint, and what holds history back
#[utoipa::path(get, tag = "admin", path = "/v1/status", responses((status = 200, description = "The status", body = Status)))]
async fn status(api: Shared, caller: Caller) -> Answer<Status> {
    let mut rows = api.fleet.store.all_endpoints()?;
    rows.retain(|row| !row.tenant.is_deleted());
    let (services, endpoints) = tokio::join!(
        nodes::list(&api.fleet, |_| true),
        views::endpoints(&api.fleet, &caller, &rows)
    );
    let (held_history, following) = (api.holds.all(), views::following(&api.fleet)?);
    Ok(Json(Status { services: services?, endpoints, held_history, following }))
}

/// Start now whatever should be running
#[utoipa::path(post, tag = "admin", path = "/v1/reconcile", params(Reconcile),
    responses((status = 204, description = "All of it takes connections")))]
async fn reconcile_now(api: Shared, query: Query<Reconcile>) -> Done {
    reconcile::now(&api.fleet, query.accept_loss).await.map(|()| StatusCode::NO_CONTENT)
}

/// List the safekeepers, page servers, agents, controllers and routers
#[utoipa::path(get, tag = "nodes", path = "/v1/nodes", params(PageQuery),
    responses((status = 200, description = "A page of nodes", body = Page<Node>)))]
async fn list_nodes(api: Shared, query: Query<PageQuery>) -> Paged<Node> {
    let mut nodes =
        nodes::list(&api.fleet, |name| Some(name.as_str()) > query.after.as_deref()).await?;
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    page(&query, |node: &Node| node.name.clone(), |_| Ok(nodes)).map(Json)
}

/// Show a node
#[utoipa::path(get, tag = "nodes", path = "/v1/nodes/{node}", params(("node" = Name, Path)),
    responses((status = 200, description = "The node", body = Node)))]
async fn get_node(api: Shared, node: Path<Name>) -> Answer<Node> {
    nodes::list(&api.fleet, |it| *it == *node).await?.pop().map(Json).ok_or(nodes::missing(&node))
}

/// Add an agent, or change its address
#[utoipa::path(put, tag = "nodes", path = "/v1/nodes/{node}", params(("node" = Name, Path)), request_body = AddNode,
    responses((status = 200, description = "New endpoints can go there", body = Node)))]
async fn add_node(api: Shared, node: Path<Name>, body: Body<AddNode>) -> Answer<Node> {
    nodes::add(&api.fleet, &node, &body.0.address).await.map(Json)
}

/// Drain a node and forget it
#[utoipa::path(delete, tag = "nodes", path = "/v1/nodes/{node}", params(("node" = Name, Path)),
    responses((status = 204, description = "What it had is elsewhere")))]
async fn remove_node(api: Shared, node: Path<Name>) -> Done {
    nodes::remove(&api.fleet, &node).await.map(|()| StatusCode::NO_CONTENT)
}

/// Move away all that a page server, a safekeeper or an agent has, or retire a controller
#[utoipa::path(post, tag = "nodes", path = "/v1/nodes/{node}/drain", params(("node" = Name, Path)),
    responses((status = 204, description = "It holds nothing, and may be stopped")))]
async fn drain_node(api: Shared, node: Path<Name>) -> Done {
    nodes::drain(&api.fleet, &node).await.map(|()| StatusCode::NO_CONTENT)
}

/// Show the token for the agent that has, or will have, this name
#[utoipa::path(get, tag = "nodes", path = "/v1/nodes/{node}/token", params(("node" = Name, Path)),
    responses((status = 200, description = "The contents of its token file, which open that agent, and `/metrics`", body = Secret)))]
async fn node_token(api: Shared, node: Path<Name>) -> Json<Secret> {
    Json(Secret { secret: api.fleet.agents.token(&node).lines().join("\n") })
}

/// Show what the request's own token is for
#[utoipa::path(get, tag = "tokens", path = "/v1/caller",
    responses((status = 200, description = "The token, without its secret", body = TokenScope)))]
async fn show_caller(caller: Caller) -> Json<TokenScope> {
    let Access { token, tenant, branches, read_only } = caller.0;
    Json(TokenScope { name: token, tenant, branches, read_only })
}

/// List the tokens, without their secrets
#[utoipa::path(get, tag = "tokens", path = "/v1/tokens", params(PageQuery),
    responses((status = 200, description = "A page of tokens", body = Page<ApiToken>)))]
async fn list_tokens(api: Shared, query: Query<PageQuery>) -> Paged<ApiToken> {
    page(&query, |it: &ApiToken| it.name.clone(), |window| api.fleet.store.tokens(window)).map(Json)
}

/// Make a token, or replace its secret
#[utoipa::path(put, tag = "tokens", path = "/v1/tokens/{token}", params(("token" = Name, Path)), request_body = CreateToken,
    responses((status = 200, description = "The token, with its secret", body = ApiToken)))]
async fn create_token(api: Shared, token: Path<Name>, body: Body<CreateToken>) -> Answer<ApiToken> {
    credentials::create_token(&api.fleet, token.0, body.0).await.map(Json)
}

/// Delete a token
#[utoipa::path(delete, tag = "tokens", path = "/v1/tokens/{token}", params(("token" = Name, Path)),
    responses((status = 204, description = "It opens nothing now")))]
async fn delete_token(api: Shared, token: Path<Name>) -> Done {
    api.fleet.store.remove_token(&token).map(|()| StatusCode::NO_CONTENT)
}

/// Show the token for Prometheus
#[utoipa::path(get, tag = "tokens", path = "/v1/metrics-token",
    responses((status = 200, description = "It opens `/metrics` on every service, and nothing else", body = Secret)))]
async fn metrics_token(api: Shared) -> Json<Secret> {
    Json(Secret { secret: api.fleet.storage_token.for_metrics().expose() })
}

/// Show the token that all routers share
#[utoipa::path(get, tag = "tokens", path = "/v1/router-token",
    responses((status = 200, description = "With it, a router can open a session on any branch", body = Secret)))]
async fn router_token(api: Shared) -> Json<Secret> {
    Json(Secret { secret: api.fleet.storage_token.for_routers().lines().join("\n") })
}
