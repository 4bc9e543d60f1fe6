//! What the controller serves beside `/v1`: the console, the API's document and its metrics.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use flint_service::http::{Caller, Service};
use flint_service::metrics::{Labels, Scrape};
use flint_service::{ApiResult, Token, tls};

use super::router::document;
use super::{Api, base_backup, console, registration, usage, views};
use crate::loops::first_tenant;
use crate::ops::credentials;
use crate::plan::copies::Reach;

impl Service for Api {
    fn metrics_token(&self) -> Option<Token> {
        Some(self.fleet.storage_token.for_metrics())
    }

    fn outage(&self) -> Option<String> {
        match self.fleet.store.is_done(first_tenant::STEP) {
            Ok(false) if self.makes_first_tenant => Some("it is making the first tenant".into()),
            Ok(_) => None,
            Err(error) => Some(format!("{error:#}")),
        }
    }

    fn identity(&self) -> Option<tls::Identity> {
        self.identity.clone()
    }

    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        if self.fleet.storage_token.for_routers().matches(token.as_bytes()) {
            return Ok(Caller::Router);
        }
        Ok(self.access(token)?.tenant.map_or(Caller::Operator, Caller::Tenant))
    }

    fn open_routes(self: Arc<Self>) -> Router {
        let routes = console::routes().route("/openapi.json", get(Json(document())));
        routes.merge(registration::routes().merge(base_backup::routes()).with_state(self))
    }

    fn measure(&self, scrape: &mut Scrape) {
        if let Err(error) = measure(self, scrape) {
            tracing::error!("some metrics are missing: {error:#}");
        }
    }
}

fn measure(Api { fleet, holds, .. }: &Api, scrape: &mut Scrape) -> anyhow::Result<()> {
    for (agent, _) in &fleet.agents.all() {
        let (help, answers) = ("Whether it answers", !fleet.agents.is_away(agent));
        scrape.flag("flint_controller_agent_up", help, &[("agent", agent)], answers);
    }
    fleet.with_pool(|pool| {
        for (name, weight) in pool.weights() {
            let (labels, is_up): (Labels, _) =
                (&[("pageserver", name)], fleet.reach(name) == Reach::Answers);
            scrape.flag("flint_controller_pageserver_up", "Whether it is ready", labels, is_up);
            let help = "The size and load of its tenants, by which they are placed";
            scrape.gauge("flint_controller_pageserver_weight", help, labels, weight);
        }
    });
    for held in holds.all() {
        let labels: Labels = &[("tenant", &held.tenant), ("branch_name", &held.branch)];
        let help = "What keeps more than the window";
        scrape.gauge("flint_controller_history_holds", help, labels, held.held_by.len() as f64);
        for hold in &held.held_by {
            let help = "The LSN that one of those keeps";
            let labels = [labels, &[("kind", &hold.kind), ("holder", &hold.name)]].concat();
            scrape.gauge("flint_controller_history_hold_lsn", help, &labels, hold.lsn.get() as f64);
        }
    }
    for it in views::following(fleet)? {
        let (labels, help): (Labels, _) = (&[("tenant", &it.tenant)], "Whether its WAL arrives");
        scrape.flag("flint_controller_source_up", help, labels, it.error.is_none());
        if let Some(bytes) = it.lag_bytes {
            let help = "Its WAL that the safekeepers lack";
            scrape.gauge("flint_controller_source_lag_bytes", help, labels, bytes as f64);
        }
    }
    for (tenant, count) in fleet.store.count_branches()? {
        let labels: Labels = &[("tenant", &tenant)];
        scrape.gauge("flint_controller_branches", "Its branches", labels, count.into());
    }
    let (survey, help) = (fleet.agents.last_survey(), "Whether one that should run is ready");
    for row in fleet.store.active()?.running() {
        let is_ready = survey.compute_of(row).is_some_and(|it| it.is_ready());
        let labels: Labels =
            &[("tenant", &row.tenant.name), ("endpoint", &row.name), ("branch", &row.branch.id)];
        scrape.flag("flint_controller_endpoint_up", help, labels, is_ready);
    }
    credentials::measure(fleet, scrape)?;
    usage::measure(fleet, scrape)
}
