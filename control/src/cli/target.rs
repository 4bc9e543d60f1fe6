//! Which Flint the command is about: one in a folder on this machine, or one behind `--api`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use flint_client::{Client, ClientError, parse_origin};
use flint_proto::agent_api::Name;
use flint_service::Token;

use crate::client::{Api, TenantApi};
use crate::local::Cluster;

#[derive(clap::Args)]
pub struct Flags {
    /// The folder of a Flint on this machine [default: FLINT_DIR, or else .flint]
    #[arg(long, global = true, conflicts_with = "api")]
    dir: Option<PathBuf>,
    /// The origin of a controller, such as http://127.0.0.1:7400, or several with commas [default: FLINT_API]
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
            let has_api_flags = token_file.is_some() || ca_file.is_some();
            ensure!(!has_api_flags, "--token-file and --ca-file go with --api");
            let dir = dir.clone().or(variable("FLINT_DIR").map(PathBuf::from));
            return Ok(Target::Local(std::path::absolute(dir.unwrap_or(".flint".into()))?));
        };
        let origins = origin.split(',').map(parse_origin).collect::<Result<Vec<_>, _>>().ok();
        let origins = origins.context("--api takes an origin like http://127.0.0.1:7400")?;
        let token = match (token_file, variable("FLINT_TOKEN"), variable("FLINT_TOKEN_FILE")) {
            (Some(file), ..) => Token::load(file)?,
            (_, Some(text), _) => Token::new(&text).context("FLINT_TOKEN is not a token")?,
            (_, _, Some(file)) => Token::load(file.as_ref())?,
            _ => bail!("--api needs a token: set FLINT_TOKEN, or give --token-file"),
        };
        let authority = ca_file.clone().or(variable("FLINT_CA_FILE").map(PathBuf::from));
        let client = Client::for_api(&origins[0], token, authority.as_deref())?;
        Ok(Target::Remote(Api(client.any_of(&origins))))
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

    pub fn tenant_api(&self, tenant: &Name) -> anyhow::Result<TenantApi> {
        let mut api = self.api()?.tenant(tenant);
        if let Target::Local(dir) = self {
            api.sql_authority = Cluster::load(dir)?.sql_authority();
        }
        Ok(api)
    }

    /// Adds what the user can do about an error.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match (self, error.downcast_ref()) {
            (Target::Local(_), Some(ClientError::Unreachable { .. })) => {
                anyhow::anyhow!("{error:#}; `flint up` starts the controller")
            }
            _ => error,
        }
    }
}
