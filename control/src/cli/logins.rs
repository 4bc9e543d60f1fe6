//! `flint branch url`, `flint role` and `flint database`

use std::path::PathBuf;

use anyhow::Context;
use flint_control::api::MAIN_BRANCH;
use flint_control::branch_name::BranchName;
use flint_control::logins::{CreateDatabase, CreateRole, Login, UrlFormat, UrlQuery};

use crate::client::TenantApi;
use crate::output;

pub const EXAMPLES: &str = "\
Examples:
  flint role create shop
  psql \"$(flint database create shop --owner shop)\"
  flint branch url main --write --pooled --role shop --database shop";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("kind").args(["write", "read", "wal"]).required(true))]
pub struct Url {
    name: BranchName,
    /// For the primary, whichever endpoint that is
    #[arg(long)]
    write: bool,
    /// For any replica that is ready, or else the primary
    #[arg(long)]
    read: bool,
    /// For pg_receivewal or a stock standby, to stream the branch's WAL
    #[arg(long, conflicts_with_all = ["fresh", "pooled", "role", "database", "format", "sslrootcert"])]
    wal: bool,
    /// Each statement sees every commit that was acknowledged before it began
    #[arg(long)]
    fresh: bool,
    /// Clients share sessions, one transaction at a time
    #[arg(long)]
    pooled: bool,
    /// The role [default: postgres]
    #[arg(long)]
    role: Option<String>,
    /// The database [default: postgres]
    #[arg(long)]
    database: Option<String>,
    /// The form to print it in [default: uri]
    #[arg(long)]
    format: Option<UrlFormat>,
    /// The client's file with the authority of the routers' certificate [default: the folder's own]
    #[arg(long, value_name = "FILE")]
    sslrootcert: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
pub enum RoleCommand {
    /// Make a role that can log in, unless it exists, and print its URL
    Create {
        name: String,
        #[arg(long, default_value = MAIN_BRANCH)]
        branch: BranchName,
        /// Take the password from standard input, in place of a random one
        #[arg(long)]
        stdin: bool,
    },
}

#[derive(clap::Subcommand)]
pub enum DatabaseCommand {
    /// Make a database, unless it exists, and print its owner's URL
    Create {
        name: String,
        #[arg(long, default_value = MAIN_BRANCH)]
        branch: BranchName,
        /// The role that owns it [default: postgres]
        #[arg(long, value_name = "ROLE")]
        owner: Option<String>,
    },
}

pub fn password_from_stdin(is_wanted: bool) -> anyhow::Result<Option<String>> {
    let text = is_wanted.then(|| std::io::read_to_string(std::io::stdin())).transpose()?;
    Ok(text.map(|it| it.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()))
}

const NO_ROUTER: &str = "the controller has no --router-address, so branches have no URL";

pub async fn print_url(api: &TenantApi, url: Url) -> anyhow::Result<()> {
    let Url { name, write, read, fresh, pooled, role, database, format, sslrootcert, .. } = url;
    let sslrootcert =
        sslrootcert.map(std::path::absolute).transpose()?.map(|it| it.display().to_string());
    let format = format.unwrap_or_default();
    let query = UrlQuery { pooled, fresh, role, database, format, sslrootcert };
    let urls = api.branch_urls(&name, query).await?;
    let url = if write {
        urls.write
    } else if read {
        urls.read
    } else {
        Some(urls.wal)
    };
    let url = url.context(NO_ROUTER)?;
    output::show(&serde_json::json!({"url": url}), |_| output::result(&url))
}

pub async fn role(
    api: &TenantApi,
    RoleCommand::Create { name, branch, stdin }: RoleCommand,
) -> anyhow::Result<()> {
    let login = api
        .create_role(&branch, &CreateRole { name, password: password_from_stdin(stdin)? })
        .await?;
    print_login(api, &branch, "role", login).await
}

pub async fn database(
    api: &TenantApi,
    DatabaseCommand::Create { name, branch, owner }: DatabaseCommand,
) -> anyhow::Result<()> {
    let login = api.create_database(&branch, &CreateDatabase { name, owner }).await?;
    print_login(api, &branch, "database", login).await
}

async fn print_login(
    api: &TenantApi,
    branch: &BranchName,
    kind: &str,
    login: Login,
) -> anyhow::Result<()> {
    if !login.is_new {
        output::progress(format_args!("the {kind} exists already"));
    }
    if login.password.is_none() {
        output::progress(
            "Flint does not know the role's password; `flint branch password` sets a new one",
        );
    }
    let (role, database) = (Some(login.role.clone()), Some(login.database.clone()));
    let url =
        api.branch_urls(branch, UrlQuery { role, database, ..UrlQuery::default() }).await?.write;
    output::show(&Login { url, ..login }, |it| output::result(it.url.as_ref().context(NO_ROUTER)?))
}
