//! Listening, and the HTTP server with its token check and JSON errors.

use std::fmt::Display;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use flint_proto::agent_api::Name;
use flint_proto::credential::Claims;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::accept::{Acceptor, AtLimit};
use crate::metrics::{self, Scrape, Timings};
use crate::tls::{self, Identity};
use crate::{ApiError, ApiResult, BadToken, Shutdown, Token, term};

/// How long requests in progress get to finish at shutdown.
const DRAIN_WAIT: Duration = Duration::from_secs(2);
/// Beyond this many connections, clients wait in the kernel's queue.
const CONNECTIONS_MAX: u32 = 512;
/// How long a client may take to send headers. Our own client drops an idle connection sooner.
const HEADER_WAIT: Duration = Duration::from_secs(120);
const PORT_RELEASE_WAIT: Duration = Duration::from_secs(1);
const REJECTION_BYTES_MAX: usize = 4096;

static REQUESTS: Timings = Timings::new(|| {
    metrics::timings("flint_http_request_seconds", "Time until an HTTP answer begins", "status")
});

/// What the HTTP server asks of the service behind it.
pub trait Service: Send + Sync + 'static {
    fn authenticate(&self, token: &str) -> ApiResult<Caller>;

    fn metrics_token(&self) -> Option<Token>;

    fn measure(&self, scrape: &mut Scrape);

    /// Why the service cannot do its work, if it cannot.
    fn outage(&self) -> Option<String> {
        None
    }

    /// Routes that need no token.
    fn open_routes(self: Arc<Self>) -> Router {
        Router::new()
    }

    /// What answers all requests but those for `/live`, `/health` and `/metrics`.
    fn answer_with(self: Arc<Self>, routes: Router) -> Router {
        routes
    }

    fn identity(&self) -> Option<Identity> {
        tls::service_identity()
    }

    /// Whether a compute's credential opens this request, which an agent makes for the compute.
    fn is_open_to(&self, _claims: &Claims, _request: &Request) -> bool {
        false
    }
}

/// Whose token a request carries. Routes find it among the request's extensions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Caller {
    Operator,
    Tenant(Name),
    Compute(Claims),
    /// A router's token opens the routes below `/router/`, and `/metrics`.
    Router,
}

impl Caller {
    /// Who `offered` shows the caller of a storage service to be.
    pub fn of_storage(storage_token: &Token, offered: &str) -> ApiResult<Caller> {
        match storage_token.verify(offered.as_bytes()) {
            Err(_) if storage_token.for_routers().matches(offered.as_bytes()) => Ok(Caller::Router),
            Ok(claims) => Ok(claims.map_or(Caller::Operator, Caller::Compute)),
            Err(BadToken::Wrong) => Err(ApiError::wrong_token()),
            Err(expired) => Err(ApiError::new(StatusCode::UNAUTHORIZED, expired)),
        }
    }

    /// Fails with 403 unless the caller is the operator, or is `tenant`.
    pub fn require(&self, tenant: Option<&str>) -> ApiResult<()> {
        match self {
            Caller::Tenant(own) if Some(own.as_str()) != tenant => {
                let scope = format!("the branches, endpoints and settings of tenant \"{own}\"");
                Err(ApiError::new(StatusCode::FORBIDDEN, format!("this token is only for {scope}")))
            }
            Caller::Compute(_) => Err(not_for_computes()),
            _ => Ok(()),
        }
    }
}

fn not_for_computes() -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "a compute's credential does not allow this call")
}

/// Listens on `address` (`host:port`). The error names the address.
pub async fn bind(address: impl Display) -> anyhow::Result<TcpListener> {
    let address = address.to_string();
    TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Checks that a server could listen on `address` now, without listening there itself.
pub fn check_free(address: SocketAddr) -> anyhow::Result<()> {
    let check = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)
    };
    check().with_context(|| format!("cannot listen on {address}"))
}

/// Works like [`check_free`], but gives a dying process a moment to let go of the port.
pub async fn wait_until_free(address: SocketAddr) -> anyhow::Result<()> {
    let deadline = Instant::now() + PORT_RELEASE_WAIT;
    while check_free(address).is_err() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    check_free(address)
}

/// Serves `routes` and `GET /metrics` behind the token, and an open `GET /live` and `GET /health`.
///
/// `/live` depends on no other service, so a supervisor may restart a process that fails it.
///
/// Axum's own rejections become JSON errors. Buffered bodies are limited to
/// 2 MB, unless a route has its own `DefaultBodyLimit`. Returns after `shutdown`.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    service: Arc<dyn Service>,
    shutdown: Shutdown,
) -> anyhow::Result<()> {
    let check_token = middleware::from_fn_with_state(service.clone(), admit);
    let app = Router::new()
        .route("/metrics", get(scrape).with_state(service.clone()).layer(check_token))
        .route("/live", get(Json(serde_json::json!({"status": "live"}))))
        .route("/health", get(health).with_state(service.clone()))
        .fallback_service(service.clone().answer_with(guarded(routes, service.clone())))
        .layer(middleware::from_fn(errors_as_json));

    tracing::info!("serving HTTP on {}", listener.local_addr()?);
    let acceptor = Acceptor::new("HTTP", CONNECTIONS_MAX, 1);
    let start = |stream, permit| {
        let connection = converse(stream, service.identity(), app.clone(), shutdown.clone());
        tokio::spawn(connection.map(|()| drop(permit)));
        Ok(())
    };
    acceptor.run(listener, &shutdown, AtLimit::Queue, start).await;
    tokio::time::timeout(DRAIN_WAIT, acceptor.drained()).await.ok();
    Ok(())
}

/// The service's open routes, and `routes` behind its token check.
pub fn guarded(routes: Router, service: Arc<dyn Service>) -> Router {
    // The routes are nested whole, so that the token check comes even before the choice of one.
    let check_token = middleware::from_fn_with_state(service.clone(), admit);
    service
        .open_routes()
        .fallback_service(Router::new().fallback_service(routes).layer(check_token))
}

pub async fn dispatch(routes: Router, request: Request) -> Response {
    hyper::service::Service::call(&TowerToHyperService::new(routes), request).await.into_response()
}

/// Serves one connection. Errors are dropped, as they are the client's: garbage or a hang-up.
async fn converse(socket: TcpStream, identity: Option<Identity>, app: Router, shutdown: Shutdown) {
    let stream = match identity {
        Some(identity) => identity.accept(socket).await,
        None => Ok(tls::Stream::Left(socket)),
    };
    let Ok(stream) = stream else { return };
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_WAIT);
    let service = TowerToHyperService::new(app);
    let mut connection = pin!(server.serve_connection(TokioIo::new(stream), service));
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}

async fn health(service: State<Arc<dyn Service>>) -> Response {
    match service.outage() {
        None => Json(serde_json::json!({"status": "ready"})).into_response(),
        Some(cause) => ApiError::unavailable(cause).with_code("not_ready").into_response(),
    }
}

async fn scrape(service: State<Arc<dyn Service>>) -> Response {
    let mut scrape = Scrape::default();
    let (version, is_ready) = (env!("CARGO_PKG_VERSION"), service.outage().is_none());
    scrape.flag("flint_ready", "Whether /health is 200", &[("version", &version)], is_ready);
    // These come first, so that what is pending is judged by secrets that are no older.
    // The metrics token is the one part of the storage token that every service has.
    service.metrics_token().inspect(|it| it.measure("storage-token", &mut scrape));
    tls::measure(&mut scrape);
    tokio::task::block_in_place(|| service.measure(&mut scrape));
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], scrape.text()).into_response()
}

pub fn bearer_token(request: &Request) -> Option<&str> {
    let (scheme, token) =
        request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

async fn admit(service: State<Arc<dyn Service>>, mut request: Request, next: Next) -> Response {
    let is_scrape = request.uri().path() == "/metrics";
    let scrapes =
        |token: &str| service.metrics_token().is_some_and(|it| it.matches(token.as_bytes()));
    let verdict = match bearer_token(&request) {
        Some(token) if is_scrape && scrapes(token) => Ok(()),
        Some(token) if is_scrape => service.authenticate(token).and_then(|it| it.require(None)),
        Some(token) => match service.authenticate(token) {
            Ok(Caller::Compute(claims)) if !service.is_open_to(&claims, &request) => {
                Err(not_for_computes())
            }
            Ok(caller)
                if (caller == Caller::Router) != request.uri().path().starts_with("/router/") =>
            {
                let message =
                    "the routers' token opens the routes for routers, and no other token does";
                Err(ApiError::new(StatusCode::FORBIDDEN, message))
            }
            caller => caller.map(|caller| drop(request.extensions_mut().insert(caller))),
        },
        None => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the request has no token; send the header \"Authorization: Bearer TOKEN\"",
        )),
    };
    // Only the controller's token can raise the term, or a compute could lock the controller out.
    if request.extensions().get() == Some(&Caller::Operator)
        && let Some(refusal) = term::refusal(request.headers()).await
    {
        return refusal;
    }
    match verdict {
        Ok(()) => next.run(request).await,
        Err(error) => ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response(),
    }
}

async fn errors_as_json(request: Request, next: Next) -> Response {
    const JSON: HeaderValue = HeaderValue::from_static("application/json");
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let started = Instant::now();
    let response = next.run(request).await;
    let status = response.status();
    REQUESTS.with_label_values(&[status.as_str()]).observe(started.elapsed().as_secs_f64());
    if status.as_u16() < 400 || response.headers().get(header::CONTENT_TYPE) == Some(&JSON) {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, REJECTION_BYTES_MAX).await.unwrap_or_default();
    let message = match status {
        _ if !text.is_empty() => String::from_utf8_lossy(&text).into_owned(),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => {
            format!("there is no route {method} {}", uri.path())
        }
        _ => status.to_string(),
    };
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(header::CONTENT_TYPE, JSON);
    (head.headers, ApiError::new(status, message)).into_response()
}
