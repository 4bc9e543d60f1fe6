//! Which Flint the command is about, and calls to its API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use flint_client::{Call, Client, ClientError};
use flint_control::api::{PAGE_ITEMS_MAX, Page, PageQuery};
use flint_proto::agent_api::STOP_SECONDS_MAX;
use flint_service::Token;
use serde::de::DeserializeOwned;

use crate::local::Cluster;

/// The controller limits every step itself, and says which one failed. This is for one that hangs.
const CALL_TIMEOUT: Duration = Duration::from_secs(STOP_SECONDS_MAX + 1000);

#[derive(clap::Args)]
pub struct Flags {
    /// The folder of a Flint on this machine [default: FLINT_DIR, or else .flint]
    #[arg(long, global = true, conflicts_with = "api")]
    dir: Option<PathBuf>,
    /// The origin of a controller, such as http://127.0.0.1:7400 [default: FLINT_API]
    #[arg(long, global = true, value_name = "URL")]
    api: Option<String>,
    /// A file with the API's token [default: the token in FLINT_TOKEN, or else FLINT_TOKEN_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authority that signed the API's certificate [default: FLINT_CA_FILE, or else the machine's]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

pub enum Target {
    Local(PathBuf),
    Remote(Api),
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Target {
    pub fn choose(Flags { dir, api, token_file, ca_file }: &Flags) -> anyhow::Result<Target> {
        ensure!(dir.is_none() || api.is_none(), "give --dir or --api, not both");
        let Some(origin) = api.clone().or(variable("FLINT_API").filter(|_| dir.is_none())) else {
            ensure!(
                token_file.is_none() && ca_file.is_none(),
                "--token-file and --ca-file go with --api"
            );
            let dir =
                dir.clone().or(variable("FLINT_DIR").map(PathBuf::from)).unwrap_or(".flint".into());
            return Ok(Target::Local(std::path::absolute(dir)?));
        };
        ensure!(
            origin.starts_with("http://") || origin.starts_with("https://"),
            "--api takes an origin like http://127.0.0.1:7400"
        );
        let token = match (token_file, variable("FLINT_TOKEN"), variable("FLINT_TOKEN_FILE")) {
            (Some(file), ..) => Token::load(file)?,
            (_, Some(text), _) => Token::new(&text).context("FLINT_TOKEN is not a token")?,
            (_, _, Some(file)) => Token::load(file.as_ref())?,
            _ => bail!("--api needs a token: set FLINT_TOKEN, or give --token-file"),
        };
        let authority = ca_file.clone().or(variable("FLINT_CA_FILE").map(PathBuf::from));
        Api::new(origin, token, authority.as_deref(), false).map(Target::Remote)
    }

    pub fn local_dir(&self, command: &str) -> anyhow::Result<&Path> {
        match self {
            Target::Local(dir) => Ok(dir),
            Target::Remote(_) => bail!("`flint {command}` is for this machine, and takes no --api"),
        }
    }

    pub fn api(&self) -> anyhow::Result<Api> {
        match self {
            Target::Local(dir) => Cluster::load(dir)?.api(),
            Target::Remote(api) => Ok(api.clone()),
        }
    }
}

#[derive(Clone)]
pub struct Api {
    pub origin: String,
    client: Client,
    is_local: bool,
}

impl Api {
    pub fn new(
        origin: String,
        token: Token,
        authority: Option<&Path>,
        is_local: bool,
    ) -> anyhow::Result<Api> {
        Ok(Api { client: Client::for_api(&origin, token, authority)?, origin, is_local })
    }

    pub fn get(&self, path: &str) -> Call<()> {
        self.client.get(&self.origin, path)
    }

    pub fn put(&self, path: &str) -> Call<()> {
        self.client.put(&self.origin, path).timeout(CALL_TIMEOUT)
    }

    pub fn post(&self, path: &str) -> Call<()> {
        self.client.post(&self.origin, path).timeout(CALL_TIMEOUT)
    }

    pub fn patch(&self, path: &str) -> Call<()> {
        self.client.patch(&self.origin, path).timeout(CALL_TIMEOUT)
    }

    pub fn delete(&self, path: &str) -> Call<()> {
        self.client.delete(&self.origin, path).timeout(CALL_TIMEOUT)
    }

    pub async fn fetch<T: DeserializeOwned + 'static>(&self, call: Call<()>) -> anyhow::Result<T> {
        call.fetch().await.map_err(|error| self.explain(error))
    }

    pub async fn send(&self, call: Call<()>) -> anyhow::Result<()> {
        call.send().await.map(drop).map_err(|error| self.explain(error))
    }

    /// Every page of it.
    pub async fn list<T: DeserializeOwned + 'static>(&self, path: &str) -> anyhow::Result<Vec<T>> {
        let (mut items, mut query) =
            (Vec::new(), PageQuery { after: None, limit: Some(PAGE_ITEMS_MAX) });
        loop {
            let page: Page<T> = self.fetch(self.get(path).query(&query)).await?;
            items.extend(page.items);
            query.after = page.next;
            if query.after.is_none() {
                return Ok(items);
            }
        }
    }

    /// Adds what the user can do about an error.
    pub fn explain(&self, error: ClientError) -> anyhow::Error {
        match error {
            ClientError::Unreachable { .. } if self.is_local => {
                anyhow::anyhow!("{error}; `flint up` starts the controller")
            }
            other => other.into(),
        }
    }
}
