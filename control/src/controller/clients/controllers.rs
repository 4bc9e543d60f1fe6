//! The other controllers, which are set up as this one is.

use std::path::PathBuf;
use std::time::Duration;

use axum::http::Method;
use flint_client::{Call, Client, Server};
use flint_service::Token;

use crate::model::ControllerRow;

/// A standby sends its [`ControllerRow`] there, with the [`join_token`].
pub const JOIN_PATH: &str = "/controller/join";
const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// The API may have no TLS where storage has, so the storage token itself is not sent. No agent can
/// have this name.
pub fn join_token(storage_token: &Token) -> Token {
    storage_token.for_agent("*controllers")
}

#[derive(Clone)]
pub struct Controllers {
    client: Client,
    scheme: &'static str,
}

impl Controllers {
    pub fn new(
        storage_token: &Token,
        has_tls: bool,
        authority: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let scheme = if has_tls { "https://" } else { "http://" };
        let authority = authority.as_deref().filter(|_| has_tls);
        Ok(Controllers {
            client: Client::for_api(scheme, join_token(storage_token), authority)?,
            scheme,
        })
    }

    pub fn origin(&self, address: &str) -> String {
        format!("{}{address}", self.scheme)
    }

    pub fn at(&self, address: &str) -> Server {
        self.client.server(&self.origin(address))
    }

    pub fn health(&self, address: &str) -> Call<()> {
        self.at(address).health().timeout(ANSWER_WAIT)
    }

    pub fn join(&self, leader: &str, own: &ControllerRow) -> Call<()> {
        self.at(leader).call(Method::POST, JOIN_PATH).json(own).timeout(ANSWER_WAIT)
    }
}
