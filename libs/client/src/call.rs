//! One HTTP call to one server.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http;
use bytes::Bytes;
use flint_service::{ApiError, Token, names, tar, tls};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Method, StatusCode, header};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::controllers::Controllers;
use crate::gate::{self, GATE};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const CALL_TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
const ANSWER_BYTES_MAX: usize = 256 << 20;
/// The limit for a call whose duration grows with the size of a database. A transfer that has
/// stalled is ended by its silence, long before this.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

/// A body of any length.
pub type Chunks = BoxStream<'static, io::Result<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no answer from {server}: {cause}")]
    Unreachable { server: String, cause: String },
    #[error("cannot understand the answer from {server}: {cause}")]
    BadAnswer { server: String, cause: String },
    #[error(transparent)]
    Api(ApiError),
}

impl ClientError {
    /// Whether the same call may succeed later, or on another server.
    pub fn is_transient(&self) -> bool {
        matches!(self, ClientError::Unreachable { .. })
            || self.status() == Some(StatusCode::SERVICE_UNAVAILABLE)
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            ClientError::Api(error) => Some(error.status),
            _ => None,
        }
    }
}

/// Sends one token to any number of servers. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Client {
    http: reqwest::Client,
    token: Token,
    /// The scheme for a server that is given as `host:port`.
    scheme: &'static str,
}

/// An order does not say which node it is meant for, so it never goes to a name's earlier address.
struct Names;

impl Resolve for Names {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = names::look_up(name.as_str()).await?;
            Ok(Box::new(found.into_iter().map(|it| SocketAddr::new(it, 0))) as Addrs)
        })
    }
}

/// A proxy or a redirect would take the token somewhere it was not meant for.
fn builder() -> reqwest::ClientBuilder {
    let direct = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    direct.connect_timeout(CONNECT_TIMEOUT).dns_resolver(Names)
}

impl Client {
    /// A client of the storage services. It uses TLS if that is [enabled](tls::enable).
    pub fn new(token: Token) -> Client {
        let (builder, scheme) = match tls::services() {
            Some(tls) => (builder().tls_backend_preconfigured((*tls.client).clone()), "https://"),
            None => (builder().tls_certs_only([]), "http://"),
        };
        Client { http: builder.build().expect("it has nothing to load"), token, scheme }
    }

    /// A client of the agents. It uses TLS if that is [enabled](tls::enable).
    pub fn for_agents(token: Token) -> anyhow::Result<Client> {
        match tls::services() {
            Some(tls) => Client::with_tls(&tls.folder, tls::Peer::Agent, token),
            None => Ok(Client::new(token)),
        }
    }

    /// A client that accepts only the certificate of `peer`, whose authority is in `folder`.
    pub fn with_tls(folder: &Path, peer: tls::Peer, token: Token) -> anyhow::Result<Client> {
        let http = builder().tls_backend_preconfigured(tls::client(folder, peer)?).build()?;
        Ok(Client { http, token, scheme: "https://" })
    }

    /// A client of the management API. Without `authority`, it trusts the machine's authorities.
    pub fn for_api(origin: &str, token: Token, authority: Option<&Path>) -> anyhow::Result<Client> {
        let builder = match authority {
            Some(file) => builder().tls_backend_preconfigured(tls::client_of_host(file)?),
            None if origin.starts_with("https://") => builder(),
            None => builder().tls_certs_only([]),
        };
        Ok(Client { http: builder.build()?, token, scheme: "" })
    }

    /// A client that shares this one's connections, and sends another token.
    pub fn with_token(&self, token: Token) -> Client {
        Client { token, ..self.clone() }
    }

    /// `address` is `host:port` or an origin.
    pub fn server(&self, address: &str) -> Server {
        Server { client: self.clone(), address: address.to_owned(), controllers: None }
    }

    /// Whichever of these controllers answers. Calls move on from one that is dead or frozen.
    pub fn any_of(&self, origins: &[String]) -> Server {
        let controllers = Some(Arc::new(Controllers::new(origins)));
        Server { controllers, ..self.server(&origins.join(",")) }
    }
}

/// One server of any kind. The typed clients are built on it, and nothing else names a path.
#[derive(Debug, Clone)]
pub struct Server {
    client: Client,
    pub address: String,
    controllers: Option<Arc<Controllers>>,
}

impl Server {
    /// Makes [`Client::any_of`] also use the controllers that the answers name, and keep those in
    /// `file`. So all that it was given can be replaced.
    pub fn remembering(self, file: PathBuf) -> Server {
        self.controllers.as_ref().inspect(|it| it.remember_in(file.clone()));
        self
    }

    /// Passes a request on with its own token, and returns the answer as it is. The server must be
    /// an origin.
    pub async fn relay(
        &self,
        head: &http::request::Parts,
        body: Body,
    ) -> Result<http::Response<Body>, ClientError> {
        let for_one_hop = [header::HOST, header::CONNECTION, header::TRANSFER_ENCODING];
        let mut headers = head.headers.clone();
        for_one_hop.iter().for_each(|name| drop(headers.remove(name)));
        let path = head.uri.path_and_query().map_or("/", |it| it.as_str());
        let request =
            self.client.http.request(head.method.clone(), format!("{}{path}", self.address));
        let request = match axum::body::HttpBody::is_end_stream(&body) {
            true => request,
            false => request.body(reqwest::Body::wrap_stream(body.into_data_stream())),
        };
        let answer = request.headers(headers).timeout(TRANSFER_TIMEOUT).send().await;
        let mut answer = http::Response::from(answer.map_err(|it| unreachable(&self.address, it))?);
        for_one_hop.iter().for_each(|name| drop(answer.headers_mut().remove(name)));
        Ok(answer.map(Body::new))
    }

    pub fn health(&self) -> Call<()> {
        self.call(Method::GET, "/health")
    }

    /// A call whose answer has no body. [`Call::json_answer`] and [`Call::raw_answer`] change that.
    pub fn call(&self, method: Method, path: &str) -> Call<()> {
        let Server { client: Client { http, token, scheme }, address, controllers } = self;
        let address = controllers.as_ref().map_or(address.as_str(), |it| it.first());
        let scheme = if address.contains("://") { "" } else { scheme };
        let url = format!("{scheme}{}{path}", address.trim_end_matches('/'));
        let request = http.request(method, url).bearer_auth(token.expose());
        let request = request.timeout(CALL_TIMEOUT_DEFAULT);
        Call { server: self.clone(), request, decode: |_| Ok(()) }
    }
}

/// A request that is sent when it is awaited. A status other than 2xx is an error.
#[must_use]
pub struct Call<T> {
    server: Server,
    request: reqwest::RequestBuilder,
    decode: fn(Bytes) -> serde_json::Result<T>,
}

impl<T> Call<T> {
    pub fn query(self, query: &impl Serialize) -> Self {
        Call { request: self.request.query(query), ..self }
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        Call { request: self.request.json(body), ..self }
    }

    pub fn body(self, body: impl Into<reqwest::Body>) -> Self {
        Call { request: self.request.body(body), ..self }
    }

    /// Sends a body of any length.
    pub fn upload(self, chunks: Chunks) -> Self {
        self.body(reqwest::Body::wrap_stream(chunks)).timeout(TRANSFER_TIMEOUT)
    }

    /// Limits the whole call. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Call { request: self.request.timeout(timeout), ..self }
    }

    pub fn json_answer<A: DeserializeOwned>(self) -> Call<A> {
        let decode = |body: Bytes| serde_json::from_slice(&body);
        Call { server: self.server, request: self.request, decode }
    }

    pub fn raw_answer(self) -> Call<Bytes> {
        Call { server: self.server, request: self.request, decode: Ok }
    }

    /// Sends the request, and returns an answer of any length as a stream.
    pub async fn download(self) -> Result<Chunks, ClientError> {
        Ok(tar::fail_on_silence(self.timeout(TRANSFER_TIMEOUT).begin().await?.bytes_stream()))
    }

    async fn begin(self) -> Result<reqwest::Response, ClientError> {
        let Server { client, address: server, controllers } = self.server;
        let (http, request) = self.request.build_split();
        let request = request.map_err(|error| unreachable(&server, error))?;
        // Calls to the API, whose client has no scheme, are not orders.
        let response = match (controllers, GATE.get().filter(|_| !client.scheme.is_empty())) {
            (Some(controllers), _) => controllers.send(&http, request).await,
            (_, Some(gate)) => {
                let passed = gate::send(&**gate, &http, request).await;
                passed.map_err(ClientError::Api)?.map_err(Into::into)
            }
            _ => http.execute(request).await.map_err(Into::into),
        };
        let response = response.map_err(|error| unreachable(&server, error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(ClientError::Api(match serde_json::from_slice(&whole(&server, response).await?) {
            Ok(error) => ApiError { status, ..error },
            Err(_) => ApiError::new(status, format!("{server} answered {status}")),
        }))
    }
}

impl<T: 'static> IntoFuture for Call<T> {
    type Output = Result<T, ClientError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let (server, decode) = (self.server.address.clone(), self.decode);
        Box::pin(async move {
            decode(whole(&server, self.begin().await?).await?)
                .map_err(|error| ClientError::BadAnswer { server, cause: error.to_string() })
        })
    }
}

fn unreachable(server: &str, error: impl Into<anyhow::Error>) -> ClientError {
    let cause = error.into().root_cause().to_string();
    ClientError::Unreachable { server: server.to_owned(), cause }
}

async fn whole(server: &str, mut response: reqwest::Response) -> Result<Bytes, ClientError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| unreachable(server, error))? {
        if body.len() + chunk.len() > ANSWER_BYTES_MAX {
            let cause = format!("it is longer than {ANSWER_BYTES_MAX} bytes");
            return Err(ClientError::BadAnswer { server: server.to_owned(), cause });
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}
