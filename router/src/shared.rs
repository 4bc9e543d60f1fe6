//! What all of a router's connections share, and what it tells the other routers and Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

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
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::cancel::{self, Cancels};
use crate::dial::Dialer;
use crate::quota::Quota;
use crate::table::Table;
use crate::wire::{Failure, Result, sqlstate};

/// A controller restarts, or a standby takes over, in less time than this.
const ROUTES_WAIT: Duration = Duration::from_secs(5);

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
    /// Until then, the table has every change that the controller has acknowledged.
    pub current_until: watch::Sender<Instant>,
    pub is_listening: AtomicBool,
    pub cancels: Cancels,
    pub connections: Arc<Quota>,
    /// The kilobytes of pooled clients' statements and settings.
    pub memory: Arc<Quota>,
}

impl Router {
    /// Old routes are good enough to serve a client, but not to turn one away: its branch or its
    /// primary may be newer than they are.
    pub async fn await_current_routes(&self) -> Result<()> {
        let mut until = self.current_until.subscribe();
        let waited = timeout(ROUTES_WAIT, until.wait_for(|it| Instant::now() < *it)).await;
        waited.map(drop).map_err(|_| {
            let text = "the router knows no server for the connection, and cannot reach the \
                        controller to ask for one";
            Failure::said(sqlstate::CANNOT_CONNECT_NOW, text)
        })
    }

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
        let is_current = Instant::now() < *self.current_until.borrow();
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
