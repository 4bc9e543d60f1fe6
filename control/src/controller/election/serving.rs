//! A controller's HTTP server: first a standby's, and then the leader's API behind the gate.

use std::sync::{Arc, OnceLock};

use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use flint_client::CONTROLLERS_HEADER;
use flint_service::http::{self, Caller, Service, bearer_token};
use flint_service::metrics::Scrape;
use flint_service::{ApiError, ApiResult, Token, tls};
use tokio::time::timeout;

use super::gate::Gate;
use super::standby::{LEADER_WAIT, Peer, forward, is_from_a_service, is_repeatable, no_leader};
use crate::api::{self, Api};
use crate::clients::{JOIN_PATH, join_token};
use crate::ops;

struct Leading {
    api: Arc<Api>,
    peer: Arc<Peer>,
    gate: Arc<Gate>,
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

/// One server lasts through the takeover, so that no connection is dropped then.
pub struct Front {
    peer: Arc<Peer>,
    leading: OnceLock<Arc<Leading>>,
    own_api: OnceLock<Router>,
}

impl Front {
    pub fn new(peer: Arc<Peer>) -> Front {
        Front { peer, leading: OnceLock::new(), own_api: OnceLock::new() }
    }

    pub fn lead(&self, api: Arc<Api>, gate: Arc<Gate>) {
        let routes = http::guarded(api::router(api.clone()), api.clone());
        let leading = Arc::new(Leading { api, peer: self.peer.clone(), gate });
        let routes = Router::new()
            .route(JOIN_PATH, post(join).with_state(leading.clone()))
            .fallback_service(routes)
            .layer(middleware::from_fn_with_state(leading.clone(), hold_answer));
        self.own_api.get_or_init(|| routes);
        self.leading.get_or_init(|| leading);
    }
}

impl Service for Front {
    /// Only `/metrics` asks this. The leader's API checks the tokens of all else.
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        if let Some(leading) = self.leading.get() {
            return leading.api.authenticate(token);
        }
        let admin = Token::load(&self.peer.token_file);
        let is_admin = admin.is_ok_and(|it| it.matches(token.as_bytes()));
        is_admin.then_some(Caller::Operator).ok_or_else(ApiError::wrong_token)
    }

    fn metrics_token(&self) -> Option<Token> {
        Some(self.peer.storage_token.for_metrics())
    }

    fn measure(&self, scrape: &mut Scrape) {
        self.peer.measure_election(scrape, self.leading.get().is_some_and(|it| it.has_lease()));
        match self.leading.get() {
            Some(leading) => leading.api.measure(scrape),
            None => self.peer.keys.measure_on_standby(scrape),
        }
    }

    fn outage(&self) -> Option<String> {
        match self.leading.get() {
            Some(leading) if leading.has_lease() => leading.api.outage(),
            Some(_) => Some("it has not renewed its lease in the object store".into()),
            None => self.peer.outage(),
        }
    }

    fn identity(&self) -> Option<tls::Identity> {
        self.peer.identity.clone()
    }

    fn answer_with(self: Arc<Self>, _routes: Router) -> Router {
        async fn answer(front: State<Arc<Front>>, request: Request) -> ApiResult<Response> {
            forward(&front.peer, &front.own_api, request).await
        }
        Router::new().fallback(answer).with_state(self)
    }
}
