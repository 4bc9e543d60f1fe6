//! What the election adds to the leader's API: the gate, and the route by which standbys join.

use std::sync::Arc;

use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use flint_client::CONTROLLERS_HEADER;
use flint_service::http::{Caller, Service, bearer_token};
use flint_service::metrics::Scrape;
use flint_service::{ApiError, ApiResult, Token, tls};
use tokio::time::timeout;

use super::gate::Gate;
use super::standby::{LEADER_WAIT, Peer, is_from_a_service, is_repeatable, no_leader};
use crate::api::Api;
use crate::clients::{JOIN_PATH, join_token};
use crate::ops;

pub struct Leading {
    pub api: Arc<Api>,
    pub peer: Arc<Peer>,
    pub gate: Arc<Gate>,
}

impl Leading {
    async fn await_logged(&self, count: u64) -> ApiResult<u64> {
        let too_long = |_| ApiError::unavailable("the controller cannot write to the object store");
        timeout(LEADER_WAIT, self.gate.await_logged(count)).await.map_err(too_long)?
    }

    fn has_lease(&self) -> bool {
        let state = self.gate.state.borrow();
        state.authority.allows(0, 0, self.gate.now())
    }
}

/// Reads wait too, since they can show another request's change.
async fn hold_answer(leading: State<Arc<Leading>>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let (may_repeat, is_service) = (is_repeatable(request.method(), path), is_from_a_service(path));
    if let Err(error) = leading.await_logged(0).await {
        return no_leader(error);
    }
    let mut answer = next.run(request).await;
    match leading.await_logged(leading.gate.count()).await {
        Ok(_) => {}
        Err(error) if may_repeat => return no_leader(error),
        Err(error) => {
            let advice = "the change may have been made, and is safe to ask for again";
            return ApiError::unavailable(format!("{error}; {advice}")).into_response();
        }
    }
    if let Some(head) = leading.peer.head().filter(|_| is_service && answer.status().is_success()) {
        let origins = head.members.iter().map(|it| leading.peer.controllers.origin(&it.address));
        if let Ok(list) = Vec::from_iter(origins).join(",").parse() {
            answer.headers_mut().insert(CONTROLLERS_HEADER, list);
        }
    }
    answer
}

async fn join(leading: State<Arc<Leading>>, request: Request) -> ApiResult<StatusCode> {
    let offered = bearer_token(&request).unwrap_or_default();
    if !join_token(&leading.peer.storage_token).matches(offered.as_bytes()) {
        return Err(ApiError::wrong_token().context("all controllers need the same storage token"));
    }
    let Json(row) = Json::from_request(request, &()).await.map_err(ApiError::bad_request)?;
    ops::controllers::join(&leading.api.fleet, row).await.map(|()| StatusCode::NO_CONTENT)
}

impl Service for Leading {
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        self.api.authenticate(token)
    }

    fn metrics_token(&self) -> Option<Token> {
        self.api.metrics_token()
    }

    fn measure(&self, scrape: &mut Scrape) {
        self.peer.measure_election(scrape, self.has_lease());
        self.api.measure(scrape);
    }

    fn outage(&self) -> Option<String> {
        let has_no_lease = || "it has not renewed its lease in the object store".into();
        (!self.has_lease()).then(has_no_lease).or_else(|| self.api.outage())
    }

    fn open_routes(self: Arc<Self>) -> Router {
        self.api.clone().open_routes().route(JOIN_PATH, post(join).with_state(self))
    }

    fn identity(&self) -> Option<tls::Identity> {
        self.api.identity()
    }

    fn wrap(self: Arc<Self>, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, hold_answer))
    }
}
