//! What the controller serves beside `/v1`: its page, the API's document and its metrics.

use std::sync::Arc;

use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use flint_service::http::Service;
use flint_service::metrics::{Labels, Scrape};
use flint_service::{ApiError, Token, tls};

use crate::agents::compute_of;
use crate::{Controller, access, first_tenant};

/// They have no data, so they need no token.
const PAGE_FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("../../../page/index.html")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("../../../page/page.js")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../../../page/page.css")),
];
const PAGE_POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";

impl Service for Controller {
    fn storage_token(&self) -> &Token {
        &self.storage_token
    }

    fn outage(&self) -> Option<String> {
        match self.store.is_done(first_tenant::DEED) {
            Ok(false) if self.makes_first_tenant => Some("it is making the first tenant".into()),
            Ok(_) => None,
            Err(error) => Some(format!("{error:#}")),
        }
    }

    fn identity(&self) -> Option<tls::Identity> {
        self.api_identity.clone()
    }

    fn authenticate(&self, token: &str) -> Result<flint_service::http::Caller, ApiError> {
        access::authenticate(self, token)
    }

    fn open_routes(self: Arc<Self>) -> Router {
        let document = Router::new().route("/openapi.json", get(Json(super::document())));
        PAGE_FILES.into_iter().fold(document, |routes, (path, kind, text)| {
            let headers =
                [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)];
            routes.route(path, get((headers, text)))
        })
    }

    fn measure(&self, scrape: &mut Scrape) {
        for agent in self.agents.addresses().keys() {
            let answers = !self.agents.is_away(agent);
            scrape.flag(
                "flint_controller_agent_up",
                "Whether it answers",
                &[("agent", agent)],
                answers,
            );
        }
        // The background loop reports a failing database.
        for (tenant, count) in self.store.count_branches().unwrap_or_default() {
            scrape.gauge(
                "flint_controller_branches",
                "Its branches",
                &[("tenant", &tenant)],
                count.into(),
            );
        }
        let survey = self.agents.last_survey();
        for row in
            self.store.endpoints(None).unwrap_or_default().iter().filter(|row| row.should_run)
        {
            let compute = compute_of(&survey, row);
            let runs = compute.is_some_and(|it| it.is_ready());
            let labels: Labels = &[
                ("tenant", &row.tenant.name),
                ("endpoint", &row.name),
                ("branch", &row.branch.id),
            ];
            scrape.flag(
                "flint_controller_endpoint_up",
                "Whether one that should run is ready",
                labels,
                runs,
            );
        }
        for held in self.holds.all() {
            let labels: Labels = &[("tenant", &held.tenant), ("branch_name", &held.branch)];
            let count = held.held_by.len() as f64;
            scrape.gauge(
                "flint_controller_history_holds",
                "What keeps more than the window",
                labels,
                count,
            );
            for hold in &held.held_by {
                let kind = hold.kind.name();
                scrape.gauge(
                    "flint_controller_history_hold_lsn",
                    "The LSN that one of those keeps",
                    &[labels, &[("kind", &kind), ("holder", &hold.name)]].concat(),
                    hold.lsn.get() as f64,
                );
            }
        }
    }
}
