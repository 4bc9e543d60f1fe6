//! What tenants use: the route and the metrics.

use std::collections::HashMap;

use axum::Json;
use flint_control::usage::{BranchUsage, Figures, Usage};
use flint_proto::limits::ComputeUsage;
use flint_service::metrics::{Labels, Scrape};
use utoipa_axum::routes;

use super::extract::{Answer, Shared, TenantParams, TenantPath};
use super::scope::{ReadOnly, Routes, Scope};
use crate::actuate::Fleet;
use crate::model::ActiveTenant;
use crate::plan::usage::against_limit;

pub fn routes(routes: Routes) -> Routes {
    routes.add(Scope::Tenant, ReadOnly::MayGet, routes!(tenant_usage))
}

/// Show what a tenant and each of its branches use, with its limits
#[utoipa::path(get, tag = "tenants", path = "/v1/tenants/{tenant}/usage", params(TenantParams),
    responses((status = 200, description = "The usage", body = Usage)))]
async fn tenant_usage(api: Shared, path: TenantPath) -> Answer<Usage> {
    api.fleet.store.find_tenant(&path.tenant)?;
    api.fleet.meter.refresh().await;
    let tenant = api.fleet.store.active()?.0.get(&path.tenant).cloned();
    let gone = || flint_service::ApiError::not_found("the tenant has just been deleted");
    Ok(Json(view(&api.fleet, &*tenant.ok_or_else(gone)?)?))
}

fn view(fleet: &Fleet, tenant: &ActiveTenant) -> anyhow::Result<Usage> {
    let (survey, mut in_use) = (fleet.agents.last_survey(), HashMap::<_, Vec<_>>::new());
    for row in &tenant.endpoints {
        if let Some(usage) = survey.compute_of(row).and_then(|it| it.usage) {
            let ComputeUsage { memory_bytes, disk_bytes, connections, .. } = usage;
            let figures = Figures { memory_bytes, disk_bytes, connections, ..Figures::default() };
            in_use.entry(Some(row.branch.name.clone())).or_default().push(figures);
        }
    }
    let (accounts, limits) = (fleet.store.accounts(&tenant.row.name)?, &tenant.row.policy.limits);
    let (counted_bytes, refusal) =
        against_limit(accounts.iter().map(|it| &it.1), limits.storage_bytes);
    let all = Vec::from_iter(accounts.into_iter().map(|(name, account)| {
        let running = in_use.remove(&name).unwrap_or_default();
        (name, running.into_iter().chain([account.figures()]).sum::<Figures>())
    }));
    let total = all.iter().map(|(_, figures)| *figures).sum();
    let branches =
        all.into_iter().filter_map(|(name, figures)| Some(BranchUsage { name: name?, figures }));
    let (tenant, limits, branches) = (tenant.row.name.clone(), limits.clone(), branches.collect());
    Ok(Usage { tenant, total, counted_bytes, refusal, limits, branches })
}

/// Each figure's metric for a tenant and for a branch, and its help. A counter ends in `_total`.
macro_rules! metrics {
    ($($field:ident $name:literal $help:literal)*) => {
        [$(([concat!("flint_tenant_", $name), concat!("flint_branch_", $name)], $help,
            (|it| it.$field as f64) as fn(&Figures) -> f64)),*]
    };
}

pub fn measure(fleet: &Fleet, scrape: &mut Scrape) -> anyhow::Result<()> {
    let metrics = metrics! {
        stored_bytes "stored_bytes" "Pages and WAL in storage, with their history"
        logical_bytes "logical_bytes" "The size of the logged tables and indexes"
        wal_written_bytes "wal_written_bytes_total" "WAL written"
        compute_seconds "compute_seconds_total" "How long endpoints have run"
        cpu_seconds "cpu_seconds_total" "CPU time of the endpoints"
        connections "connections" "Connected clients"
        memory_bytes "memory_bytes" "Memory that the endpoints use"
        disk_bytes "disk_bytes" "Local disk space that the endpoints use"
    };
    for tenant in fleet.store.active()?.0.values().filter(|it| !it.row.is_deleted()) {
        let Usage { tenant, total, counted_bytes, refusal, limits, branches } =
            view(fleet, tenant)?;
        let labels: Labels = &[("tenant", &tenant)];
        for ([of_tenant, of_branch], help, value) in metrics {
            let add = if of_tenant.ends_with("_total") { Scrape::total } else { Scrape::gauge };
            add(scrape, of_tenant, help, labels, value(&total));
            for BranchUsage { name, figures } in &branches {
                let labels = [labels, &[("branch_name", name)]].concat();
                add(scrape, of_branch, help, &labels, value(figures));
            }
        }
        let help = "The stored bytes that count against the storage limit";
        scrape.gauge("flint_tenant_counted_bytes", help, labels, counted_bytes as f64);
        let help = "Whether its writes are refused";
        scrape.flag("flint_tenant_at_storage_limit", help, labels, refusal.is_some());
        for (name, limit) in [
            ("flint_tenant_cpu_limit_cores", limits.cpu_cores),
            ("flint_tenant_memory_limit_bytes", limits.memory_bytes.map(|it| it as f64)),
            ("flint_tenant_disk_limit_bytes", limits.disk_bytes.map(|it| it as f64)),
            ("flint_tenant_storage_limit_bytes", limits.storage_bytes.map(|it| it as f64)),
        ] {
            limit.inspect(|limit| scrape.gauge(name, "The limit, if one is set", labels, *limit));
        }
    }
    Ok(())
}
