//! `flint branch diff`
//!
//! Each schema is dumped from a replica of a temporary child of its branch. So the dump takes no lock
//! on a server in use, the routers can reach the replica, and a token needs no access to the branch
//! beyond what making a child gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flint_control::api::{CreateBranch, DeleteBranch, StartEndpoint};
use flint_control::branch_name::BranchName;
use flint_control::branch_pattern::BranchPattern;
use flint_control::logins::UrlQuery;
use flint_host::process::die_with_parent;
use flint_proto::agent_api::Name;
use flint_service::Shutdown;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Serialize;
use similar::TextDiff;

use crate::client::TenantApi;
use crate::local::Install;
use crate::output;

/// The controller deletes a temporary branch after this long, in case the command is killed.
const EXPIRY: &str = "1h";
/// After this long the diff is still right, but may be longer than it has to be.
const SEARCH_TIME: Duration = Duration::from_secs(10);
/// The limit -2 marks a database whose removal was interrupted.
const DATABASES: &str =
    "select json_agg(datname) from pg_database where datallowconn and datconnlimit <> -2";

#[derive(clap::Args)]
pub struct Arguments {
    name: BranchName,
    /// The branch to compare it with [default: its parent]
    other: Option<BranchName>,
    /// Compare only this database [default: all]
    #[arg(long)]
    database: Option<String>,
}

/// Each database's dump, by its name.
type Schemas = BTreeMap<String, String>;

#[derive(Serialize)]
struct Difference<'a> {
    database: &'a str,
    diff: String,
}

pub async fn run(api: &TenantApi, Arguments { name, other, database }: Arguments) -> Result<()> {
    let other = other.or(api.branch(&name).await?.parent);
    let other =
        other.with_context(|| format!("branch \"{name}\" has no parent; name another branch"))?;
    let dumper = Dumper {
        api,
        bin: &Install::find()?.pg_dir.join("bin"),
        pattern: api.caller().await?.branches,
        only: database.as_deref(),
        interrupted: flint_service::shutdown_signal()?,
    };
    // Each must get to delete its branch, whatever happens to the other.
    let (old, new) = tokio::join!(dumper.schemas(&other), dumper.schemas(&name));
    let (old, new) = (old?, new?);
    if let Some(database) = database.filter(|_| old.is_empty() && new.is_empty()) {
        anyhow::bail!("neither branch has a database \"{database}\"");
    }

    let all = differences((&other, &old), (&name, &new));
    if all.is_empty() {
        output::progress(format_args!("\"{name}\" and \"{other}\" have the same schema"));
    }
    output::show(&serde_json::json!({"branch": name, "other": other, "differences": all}), |_| {
        all.iter().try_for_each(|it| output::result(it.diff.strip_suffix('\n').unwrap_or(&it.diff)))
    })
}

/// As `diff -u` does, this compares a database that one side lacks with `/dev/null`.
fn differences<'a>(
    old: (&BranchName, &'a Schemas),
    new: (&BranchName, &'a Schemas),
) -> Vec<Difference<'a>> {
    let compare = |database: &'a String| {
        let [(old_name, old), (new_name, new)] = [old, new].map(|(branch, all)| {
            let header = format!("{branch}/{database}").replace(char::is_control, "?");
            all.get(database).map_or(("/dev/null".into(), ""), |dump| (header, dump))
        });
        let diff = TextDiff::configure().timeout(SEARCH_TIME).diff_lines(old, new);
        let diff = diff.unified_diff().header(&old_name, &new_name).to_string();
        (old != new).then_some(Difference { database, diff })
    };
    BTreeSet::from_iter(old.1.keys().chain(new.1.keys())).into_iter().filter_map(compare).collect()
}

struct Dumper<'a> {
    api: &'a TenantApi,
    bin: &'a Path,
    /// The branches that the token may make.
    pattern: Option<BranchPattern>,
    only: Option<&'a str>,
    interrupted: Shutdown,
}

impl Dumper<'_> {
    async fn schemas(&self, branch: &BranchName) -> Result<Schemas> {
        let endpoint: Name = format!("diff-{}", flint_host::random_hex(6)).parse()?;
        let pattern = self.pattern.as_ref().map_or("*", |it| it.as_str());
        ensure!(
            pattern.contains('*'),
            "a diff makes temporary branches, so the token's pattern needs a * in it"
        );
        let child = pattern.replace('*', endpoint.as_str()).replace('?', "0").parse()?;
        let (from, expires) = (Some(branch.clone()), Some(EXPIRY.into()));
        self.api.create_branch(&child, &CreateBranch { from, at: None, expires }).await?;
        let schemas = self.dump_from(&child, &endpoint).await;
        let deleted = self.api.delete_branch(&child, DeleteBranch { cascade: true }).await;
        let schemas = schemas.with_context(|| format!("cannot read the schema of \"{branch}\""))?;
        deleted.with_context(|| format!("the branch \"{child}\" stays until it expires"))?;
        Ok(schemas)
    }

    async fn dump_from(&self, child: &BranchName, endpoint: &Name) -> Result<Schemas> {
        let replica = StartEndpoint { branch: Some(child.clone()), ..StartEndpoint::default() };
        let own_url = self.api.start_endpoint(endpoint, &replica).await?.url;
        let url = self.api.branch_urls(child, UrlQuery::default()).await?.read.or(own_url);
        let url = url.context("the controller's answer has no URL")?;

        let names = self.client("psql", &url, "postgres", &["-XAtc", DATABASES]).await?;
        let mut schemas = Schemas::new();
        for name in serde_json::from_str::<Vec<String>>(&names)? {
            if self.only.is_none_or(|only| only == name) {
                // The key would otherwise be random. The dump is never run.
                let flags = ["--schema-only", "--restrict-key=flint", "--lock-wait-timeout=10s"];
                let dump = self.client("pg_dump", &url, &name, &flags).await?;
                schemas.insert(name, dump);
            }
        }
        Ok(schemas)
    }

    /// Runs one of Postgres's clients, and returns what it has printed.
    async fn client(
        &self,
        name: &str,
        url: &str,
        database: &str,
        flags: &[&str],
    ) -> Result<String> {
        let (login, place) = url.split_once('@').context("the URL has no login")?;
        let (user, password) = login.rsplit_once(':').context("the URL has no password")?;
        let separator = if place.contains('?') { '&' } else { '?' };
        let database = utf8_percent_encode(database, NON_ALPHANUMERIC);
        let url = format!(
            "{user}@{place}{separator}dbname={database}&client_encoding=UTF8&connect_timeout=30"
        );
        let mut command = tokio::process::Command::new(self.bin.join(name));
        command.args(["--no-password", "--dbname", &url]).args(flags).stdin(Stdio::null());
        command.env("PGPASSWORD", &*percent_decode_str(password).decode_utf8_lossy());
        // These are meant for another server, and would take the password there or refuse a replica.
        for variable in ["PGHOSTADDR", "PGSERVICE", "PGTARGETSESSIONATTRS", "PGOPTIONS"] {
            command.env_remove(variable);
        }
        die_with_parent(command.kill_on_drop(true).as_std_mut());
        let done = self.interrupted.run_until_cancelled(command.output()).await;
        let done = done.context("interrupted")?.with_context(|| format!("cannot run {name}"))?;
        ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
        Ok(String::from_utf8(done.stdout)?)
    }
}
