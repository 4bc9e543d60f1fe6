//! What the `postgres` program can say about settings without a running server.
//!
//! It knows only its built-in settings. `file_settings.rs` asks a server about an extension's.

use std::collections::BTreeSet;
use std::time::Duration;

use flint_host::process::output_within;
use flint_proto::agent_api::{ComputeSpec, Settings, SettingsCheck, StartQuery};
use flint_proto::bundle::BundleFile;
use flint_proto::setting_rules;
use flint_service::{ApiError, ApiResult};
use tokio::task::block_in_place;

use crate::host::Host;
use crate::{config, data_dir, log};

pub const BAD_SETTING: &str = "bad_setting";
const CHECK_WAIT: Duration = Duration::from_secs(30);

fn bad_setting(message: String) -> ApiError {
    ApiError::bad_request(message).with_code(BAD_SETTING)
}

pub fn refused_by_postgres(cause: &str) -> ApiError {
    bad_setting(format!("Postgres refuses the settings: {cause}"))
}

/// Checks the settings that a compute is to start with or to reload.
pub async fn check_spec(host: &Host, spec: &ComputeSpec, how: StartQuery) -> ApiResult<()> {
    if how.check_branch_settings {
        let settings = spec.branch_settings.values();
        check_for_a_branch(host, &SettingsCheck { settings, limits: spec.limits }).await?;
    }
    check(host, &spec.settings).await
}

pub async fn check_for_a_branch(host: &Host, branch: &SettingsCheck) -> ApiResult<()> {
    let settings = &branch.settings;
    setting_rules::refuse_for_a_branch(settings).map_err(bad_setting)?;
    check(host, settings).await
}

/// Fails if Flint reserves one of the settings, or Postgres on this host refuses one.
pub async fn check(host: &Host, settings: &Settings) -> ApiResult<()> {
    if settings.is_empty() {
        return Ok(());
    }
    setting_rules::refuse_reserved(settings).map_err(bad_setting)?;
    read(host, settings, "port").await.map(drop)
}

/// Has Postgres read the settings, in a folder of their own, and print one in its base unit.
pub async fn read(host: &Host, settings: &Settings, name: &str) -> ApiResult<String> {
    let dir = data_dir::fresh_path(&host.data_root, "settings");
    let files = [
        BundleFile::whole(config::MAIN_FILE, ""),
        BundleFile::whole(config::USERS_FILE, setting_rules::render(settings)),
    ];
    block_in_place(|| data_dir::write(&host.postgres, &dir, &[], &files))?;
    let mut command = host.postgres.command("postgres");
    // The flag overrides the user's lc_messages, whose value is still checked.
    command.args(["-C", name, "--lc_messages=C", "-D"]).arg(&dir);
    let output = output_within(command, CHECK_WAIT).await;
    data_dir::discard(dir);
    let output = output?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    // The error leaves out what Postgres says about the file, which the user never saw.
    let complaints = String::from_utf8_lossy(&output.stderr);
    let lines = complaints.lines().map(log::message);
    let lines = lines.filter(|line| !line.starts_with("FATAL:  configuration file"));
    let lines = lines.map(|line| line.split(" in file \"").next().unwrap_or(line));
    let lines: Vec<_> = lines.map(|line| line.trim_start_matches("LOG:  ")).collect();
    Err(refused_by_postgres(&lines.join("\n")))
}

/// The built-in settings that a reload changes, in lower case. Some rare ones are not listed.
pub async fn reloadable(host: &Host) -> anyhow::Result<BTreeSet<String>> {
    let mut command = host.postgres.command("postgres");
    command.arg("--describe-config");
    let output = output_within(command, CHECK_WAIT).await?;
    let table = String::from_utf8_lossy(&output.stdout);
    let rows = table.lines().filter_map(|line| line.split_once('\t'));
    let rows = rows.filter(|(_, from_context)| !from_context.starts_with("postmaster\t"));
    Ok(rows.map(|(name, _)| name.to_ascii_lowercase()).collect())
}
