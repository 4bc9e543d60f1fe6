//! The HTTP client for calls between services.

use std::io;
use std::path::Path;
use std::time::Duration;

use axum::body::Bytes;
use futures_util::stream::{self, BoxStream, FuturesUnordered};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use reqwest::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{ApiError, Token, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const CALL_TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
const ANSWER_BYTES_MAX: usize = 256 << 20;
/// A transfer of a whole database ends by silence, long before this.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
const SILENCE_MAX: Duration = Duration::from_secs(60);

/// A server that is frozen or cut off costs a call to a group this much.
const HEAD_START: Duration = Duration::from_millis(250);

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
    /// For a server that is given as `host:port`.
    scheme: &'static str,
}

/// A proxy or a redirect would take the token somewhere it was not meant for.
fn builder() -> reqwest::ClientBuilder {
    let direct = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    direct.connect_timeout(CONNECT_TIMEOUT)
}

impl Client {
    /// For the services, by TLS if that is [enabled](tls::enable).
    pub fn new(token: Token) -> Client {
        let (builder, scheme) = match tls::services() {
            Some(tls) => (builder().tls_backend_preconfigured((*tls.client).clone()), "https://"),
            None => (builder().tls_certs_only([]), "http://"),
        };
        Client { http: builder.build().expect("it has nothing to load"), token, scheme }
    }

    /// For the management API. Without `authority`, the machine's own are trusted.
    pub fn for_api(origin: &str, token: Token, authority: Option<&Path>) -> anyhow::Result<Client> {
        let builder = match authority {
            Some(file) => {
                let all = tls::certificates(file)?;
                let all = all.iter().map(|der| reqwest::Certificate::from_der(der));
                builder().tls_certs_only(all.collect::<Result<Vec<_>, _>>()?)
            }
            None if origin.starts_with("https://") => builder(),
            None => builder().tls_certs_only([]),
        };
        Ok(Client { http: builder.build()?, token, scheme: "" })
    }

    pub fn get(&self, server: &str, path: &str) -> Call {
        self.call(Method::GET, server, path)
    }

    pub fn put(&self, server: &str, path: &str) -> Call {
        self.call(Method::PUT, server, path)
    }

    pub fn post(&self, server: &str, path: &str) -> Call {
        self.call(Method::POST, server, path)
    }

    pub fn patch(&self, server: &str, path: &str) -> Call {
        self.call(Method::PATCH, server, path)
    }

    pub fn delete(&self, server: &str, path: &str) -> Call {
        self.call(Method::DELETE, server, path)
    }

    /// `server` is `host:port` or an origin, and `path` starts with a slash.
    fn call(&self, method: Method, server: &str, path: &str) -> Call {
        let scheme = if server.contains("://") { "" } else { self.scheme };
        let url = format!("{scheme}{}{path}", server.trim_end_matches('/'));
        let request = self.http.request(method, url).bearer_auth(self.token.expose());
        Call { server: server.to_owned(), request: request.timeout(CALL_TIMEOUT_DEFAULT) }
    }
}

/// A request that has not been sent yet.
#[must_use]
pub struct Call {
    server: String,
    request: reqwest::RequestBuilder,
}

impl Call {
    pub fn query(self, query: &impl Serialize) -> Call {
        Call { request: self.request.query(query), ..self }
    }

    pub fn json(self, body: &impl Serialize) -> Call {
        Call { request: self.request.json(body), ..self }
    }

    pub fn body(self, body: impl Into<reqwest::Body>) -> Call {
        Call { request: self.request.body(body), ..self }
    }

    /// Sends a body of any length.
    pub fn upload(self, chunks: BoxStream<'static, io::Result<Bytes>>) -> Call {
        self.body(reqwest::Body::wrap_stream(chunks)).unhurried()
    }

    /// For a call whose time grows with the size of a database.
    pub fn unhurried(self) -> Call {
        self.timeout(TRANSFER_TIMEOUT)
    }

    /// Limits the whole call. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Call {
        Call { request: self.request.timeout(timeout), ..self }
    }

    /// Sends the request and parses the answer as JSON.
    pub async fn fetch<T: DeserializeOwned>(self) -> Result<T, ClientError> {
        let server = self.server.clone();
        serde_json::from_slice(&self.send().await?)
            .map_err(|error| ClientError::BadAnswer { server, cause: error.to_string() })
    }

    /// Sends the request and returns the answer's body. A status other than 2xx is an error.
    pub async fn send(self) -> Result<Bytes, ClientError> {
        let server = self.server.clone();
        whole(&server, self.begin().await?).await
    }

    /// The same for a body of any length.
    pub async fn download(self) -> Result<BoxStream<'static, io::Result<Bytes>>, ClientError> {
        Ok(with_patience(self.unhurried().begin().await?.bytes_stream()))
    }

    async fn begin(self) -> Result<reqwest::Response, ClientError> {
        let Call { server, request } = self;
        let response = request.send().await.map_err(|error| unreachable(&server, error))?;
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

/// Makes a call that is safe to repeat to one server after another, without waiting long for any
/// before the next is asked too. Returns the first success, or every server's error.
pub async fn first_answer<'a, T, F: Future<Output = Result<T, ClientError>>>(
    servers: &'a [String],
    ask: impl Fn(&'a str) -> F,
) -> Result<T, Vec<(&'a str, ClientError)>> {
    let (mut asked, mut errors) = (FuturesUnordered::new(), Vec::new());
    let mut rest = servers.iter().map(String::as_str);
    while errors.len() < servers.len() {
        asked.extend(rest.next().map(|server| ask(server).map(move |answer| (server, answer))));
        match tokio::time::timeout(HEAD_START, asked.next()).await {
            Ok(Some((_, Ok(answer)))) => return Ok(answer),
            Ok(Some((server, Err(error)))) => errors.push((server, error)),
            _ => {}
        }
    }
    Err(errors)
}

fn unreachable(server: &str, error: reqwest::Error) -> ClientError {
    let cause = anyhow::Error::from(error).root_cause().to_string();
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

/// Makes a stream fail when its sender falls silent.
pub(crate) fn with_patience<E: std::error::Error + Send + Sync + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> BoxStream<'static, io::Result<Bytes>> {
    let next = |mut chunks: BoxStream<'static, Result<Bytes, E>>| async move {
        let chunk = tokio::time::timeout(SILENCE_MAX, chunks.try_next()).await?;
        io::Result::Ok(chunk.map_err(io::Error::other)?.map(|chunk| (chunk, chunks)))
    };
    stream::try_unfold(chunks.boxed(), next).boxed()
}
