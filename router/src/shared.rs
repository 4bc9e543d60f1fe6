//! What all of a router's connections share, and what it tells the other routers and Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use bytes::Bytes;
use flint_client::{Client, Controller};
use flint_service::http::{Caller, Service};
use flint_service::metrics::{self, Scrape, Timings};
use flint_service::{ApiError, ApiResult, Token, tls};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::cancel::{self, Cancels};
use crate::dial::Dialer;
use crate::fence;
use crate::quota::Quota;
use crate::table::Table;

/// Anyone can send a cancel request, and each with an unknown key becomes a call to every router.
static RELAYED_CANCELS: Semaphore = Semaphore::const_new(64);

pub static WAITS: Timings = Timings::new(|| {
    metrics::timings(
        "flint_router_wait_seconds",
        "Time that clients were held for a server",
        "outcome",
    )
});

pub struct Router {
    pub token: Token,
    /// The HTTP address at which the other services know this router.
    pub address: String,
    pub controller: Controller,
    pub peers: Client,
    pub identity: Option<tls::Identity>,
    pub dialer: Dialer,
    pub table: Mutex<Table>,
    pub is_listening: AtomicBool,
    pub cancels: Cancels,
    pub connections: Arc<Quota>,
    /// The kilobytes of pooled clients' statements and settings.
    pub memory: Arc<Quota>,
}

impl Router {
    pub async fn cancel(&self, key: &[u8]) {
        if !self.cancels.cancel(&self.dialer, key).await
            && let Ok(_permit) = RELAYED_CANCELS.try_acquire()
        {
            let others = self.table.lock().routers.clone();
            let others = others.iter().filter(|it| **it != self.address);
            let calls = others.map(|it| flint_client::Router(self.peers.server(it)).cancel(key));
            join_all(calls.map(|it| it.timeout(cancel::WAIT).into_future())).await;
        }
    }
}

pub fn routes(router: Arc<Router>) -> axum::Router {
    let cancel = async |router: State<Arc<Router>>, key: Bytes| {
        router.cancels.cancel(&router.dialer, &key).await;
        StatusCode::NO_CONTENT
    };
    axum::Router::new().route("/router/cancel", post(cancel)).with_state(router)
}

impl Service for Router {
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        self.token
            .matches(token.as_bytes())
            .then_some(Caller::Router)
            .ok_or_else(ApiError::wrong_token)
    }

    fn metrics_token(&self) -> Option<Token> {
        Some(self.token.metrics_part())
    }

    fn outage(&self) -> Option<String> {
        (!self.is_listening.load(Ordering::SeqCst))
            .then(|| "it has had no routes from the controller".into())
    }

    fn measure(&self, scrape: &mut Scrape) {
        let is_current = fence::CONTROLLER.lasts(Default::default());
        scrape.flag(
            "flint_router_has_controller",
            "Whether its routes are current",
            &[],
            is_current,
        );
        for (tenant, count) in self.connections.by_tenant() {
            scrape.gauge(
                "flint_router_connections",
                "Its clients",
                &[("tenant", &tenant)],
                count as f64,
            );
        }
    }
}
