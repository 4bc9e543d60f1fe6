//! Calls by path, for callers that have no typed client yet.
use bytes::Bytes;
use reqwest::Method;

use crate::call::{Call, Client, ClientError, Server};

impl AsRef<Server> for Server {
    fn as_ref(&self) -> &Server {
        self
    }
}
impl Client {
    pub fn get(&self, server: &str, path: &str) -> Call<()> {
        self.server(server).call(Method::GET, path)
    }
    pub fn put(&self, server: &str, path: &str) -> Call<()> {
        self.server(server).call(Method::PUT, path)
    }
    pub fn post(&self, server: &str, path: &str) -> Call<()> {
        self.server(server).call(Method::POST, path)
    }
    pub fn patch(&self, server: &str, path: &str) -> Call<()> {
        self.server(server).call(Method::PATCH, path)
    }
    pub fn delete(&self, server: &str, path: &str) -> Call<()> {
        self.server(server).call(Method::DELETE, path)
    }
}
impl Call<()> {
    pub async fn fetch<T: serde::de::DeserializeOwned + 'static>(self) -> Result<T, ClientError> {
        self.json_answer().await
    }
    pub async fn send(self) -> Result<Bytes, ClientError> {
        self.raw_answer().await
    }
}
/// [`crate::first_answer`] for servers that are given by their addresses.
pub async fn first_by_address<'a, T, F: Future<Output = Result<T, ClientError>>>(
    servers: &'a [String],
    ask: impl Fn(&'a str) -> F,
) -> Result<T, Vec<(&'a str, ClientError)>> {
    use futures_util::{FutureExt, StreamExt};
    let (mut asked, mut errors) = (futures_util::stream::FuturesUnordered::new(), Vec::new());
    let mut rest = servers.iter().map(String::as_str);
    while errors.len() < servers.len() {
        asked.extend(rest.next().map(|server| ask(server).map(move |answer| (server, answer))));
        match tokio::time::timeout(std::time::Duration::from_millis(250), asked.next()).await {
            Ok(Some((_, Ok(answer)))) => return Ok(answer),
            Ok(Some((server, Err(error)))) => errors.push((server, error)),
            _ => {}
        }
    }
    Err(errors)
}
