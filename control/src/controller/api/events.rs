//! The routes of events, and of the samples for charts.

use axum::Json;
use axum::extract::{Path, Query};
use flint_control::api::{Page, PageQuery};
use flint_control::events::{Event, EventQuery, Sample, Samples};
use flint_control::point::time_of;
use flint_proto::agent_api::{ComputeKey, Name};
use utoipa_axum::routes;

use super::extract::{Answer, Caller, Paged, Shared, TenantParams, TenantPath, page_by_id};
use super::scope::{ReadOnly, Routes, Scope};

const SAMPLES_WAIT: std::time::Duration = std::time::Duration::from_secs(2);

pub fn routes(routes: Routes) -> Routes {
    routes
        .add(Scope::Admin, ReadOnly::MayGet, routes!(events))
        .add(Scope::List, ReadOnly::MayGet, routes!(tenant_events))
        .add(Scope::Endpoint, ReadOnly::MayGet, routes!(endpoint_samples))
}

/// List what has happened to every tenant and to the nodes, newest first
#[utoipa::path(get, tag = "admin", path = "/v1/events", params(PageQuery),
    responses((status = 200, description = "A page of events", body = Page<Event>)))]
async fn events(api: Shared, caller: Caller, query: Query<PageQuery>) -> Paged<Event> {
    let fetch = |before, count| api.fleet.store.events(&caller, (None, None), before, count);
    page_by_id(&query, |it: &Event| it.id, fetch)
}

/// List what has happened to a tenant, newest first
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}/events", params(TenantParams, EventQuery),
    responses((status = 200, description = "A page of events", body = Page<Event>)))]
async fn tenant_events(
    api: Shared,
    caller: Caller,
    path: TenantPath,
    Query(EventQuery { after, limit, branch }): Query<EventQuery>,
) -> Paged<Event> {
    api.fleet.store.find_tenant(&path.tenant)?;
    let names = (Some(&path.tenant), branch.as_ref());
    let fetch = |before, count| api.fleet.store.events(&caller, names, before, count);
    page_by_id(&PageQuery { after, limit }, |it: &Event| it.id, fetch)
}

/// Show an endpoint's load, lag and cache hits over the last hour
#[utoipa::path(get, tag = "endpoints", path = "/v1/tenants/{tenant}/endpoints/{endpoint}/samples", params(TenantParams, ("endpoint" = Name, Path)),
    responses((status = 200, description = "What its agent has", body = Samples)))]
async fn endpoint_samples(api: Shared, caller: Caller, key: Path<ComputeKey>) -> Answer<Samples> {
    let (agents, row) = (&api.fleet.agents, caller.endpoint(api.fleet.store.find_endpoint(&key)?)?);
    let all =
        agents.ask(&row.agent, |it| it.samples(&key, row.stored_branch()).timeout(SAMPLES_WAIT));
    let samples = all.await?.into_iter().map(|it| Sample {
        time: time_of(it.at),
        transactions_per_second: it.transactions_per_second,
        connections: it.connections,
        lag_seconds: it.lag.map(|lag| lag.seconds),
        lag_bytes: it.lag.map(|lag| lag.bytes),
        cache_hit_ratio: it.cache_hit_ratio,
    });
    Ok(Json(Samples { samples: samples.collect() }))
}
