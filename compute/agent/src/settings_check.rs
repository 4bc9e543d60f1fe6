//! What the `postgres` program can say about settings without a running server.
//!
//! It knows only its built-in settings. `file_settings.rs` asks a server about an extension's.

use std::collections::BTreeSet;
use std::process::Output;
use std::time::Duration;

use flint_host::process::output_within;
use flint_proto::agent_api::{ComputeSpec, Settings, SettingsCheck, StartQuery};
use flint_proto::bundle::BundleFile;
use flint_proto::limits::HostLimits;
use flint_proto::setting_rules;
use flint_service::{ApiError, ApiResult};
use tokio::sync::OnceCell;
use tokio::task::block_in_place;

use crate::host::Host;
use crate::{config, data_dir, log};

pub const BAD_SETTING: &str = "bad_setting";
const CONTROL_FILE: &str = "global/pg_control";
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

/// Fails if the settings' shared memory would leave the tenant too little for its sessions. The
/// extension's `tenant_limits.c` has the same rule for `ALTER SYSTEM`.
///
/// Settings whose size Postgres does not tell pass here, since a later check has a better error.
pub async fn check_fit(host: &Host, settings: &Settings, limits: HostLimits) -> ApiResult<()> {
    if setting_rules::refuse_reserved(settings).is_err() {
        return Ok(());
    }
    let ceiling = host.limiter.memory_ceiling(limits);
    let needed = shared_megabytes(host, settings).await.unwrap_or(0);
    // Under a very low limit even the defaults are too large, and the compute lowers them itself.
    if needed <= (ceiling >> 20) / 4 * 3
        || shared_megabytes(host, &Settings::new()).await.is_some_and(|usual| needed <= usual)
    {
        return Ok(());
    }
    let bound = match limits.memory_bytes == Some(ceiling) {
        true => format!("the tenant's memory limit of {} MB", ceiling >> 20),
        false => format!("the host's {} MB of memory", ceiling >> 20),
    };
    Err(bad_setting(format!(
        "the settings need {needed} MB of shared memory, which is more than three quarters of \
         {bound}; lower shared_buffers or max_connections"
    )))
}

/// Fails unless the installed Postgres runs, and loads the installed extension.
pub async fn check_install(host: &Host) -> ApiResult<()> {
    let cause = match ask_for_shared_memory(host, &Settings::new()).await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(Output { status, stderr, .. }) => {
            format!("{} ({status})", log::cause(&String::from_utf8_lossy(&stderr)))
        }
        Err(error) => format!("{error:#}"),
    };
    Err(ApiError::conflict(format!("the programs that its host has now do not run: {cause}")))
}

async fn shared_megabytes(host: &Host, settings: &Settings) -> Option<u64> {
    let output = ask_for_shared_memory(host, settings).await;
    let output = output.inspect_err(|error| tracing::info!("cannot size settings: {error:#}"));
    String::from_utf8_lossy(&output.ok()?.stdout).trim().parse().ok()
}

async fn ask_for_shared_memory(host: &Host, settings: &Settings) -> anyhow::Result<Output> {
    static BLANK: OnceCell<Vec<u8>> = OnceCell::const_new();
    let control = BLANK.get_or_try_init(|| blank_control_file(host)).await?;
    let files = vec![BundleFile::whole(CONTROL_FILE, control.clone())];
    // For this question Postgres loads the libraries, and a tenant's must not run here.
    let only_ours = format!("--shared_preload_libraries={}", setting_rules::ALWAYS_PRELOADED);
    let arguments = ["-C", "shared_memory_size", &only_ours, "--dynamic_library_path=$libdir"];
    ask(host, settings, files, &arguments).await
}

/// Postgres sizes its shared memory only in a cluster. Any control file will do, and `pg_resetwal`
/// makes one up.
async fn blank_control_file(host: &Host) -> anyhow::Result<Vec<u8>> {
    let dir = data_dir::fresh_path(&host.data_root, "settings");
    let folders = ["global", "pg_wal/archive_status", "pg_wal/summaries"].map(String::from);
    let files = [version_file(), BundleFile::whole(CONTROL_FILE, "")];
    block_in_place(|| data_dir::write(&host.postgres, &dir, &folders, &files))?;
    let mut command = host.postgres.command("pg_resetwal");
    command.arg("--force").arg(&dir);
    let output = output_within(command, CHECK_WAIT).await;
    let control = std::fs::read(dir.join(CONTROL_FILE));
    data_dir::discard(dir);
    let Output { status, stderr, .. } = output?;
    anyhow::ensure!(status.success(), "{}", String::from_utf8_lossy(&stderr).trim());
    Ok(control?)
}

fn version_file() -> BundleFile {
    BundleFile::whole("PG_VERSION", format!("{}\n", flint_pg::MAJOR_VERSION))
}

/// Runs `postgres` with the settings, in a sandbox of their own.
async fn ask(
    host: &Host,
    settings: &Settings,
    mut files: Vec<BundleFile>,
    arguments: &[&str],
) -> anyhow::Result<Output> {
    let dir = data_dir::fresh_path(&host.data_root, "settings");
    files.extend([
        version_file(),
        BundleFile::whole(config::MAIN_FILE, ""),
        BundleFile::whole(config::USERS_FILE, setting_rules::render(settings)),
    ]);
    // Some values name files, which Postgres then reads.
    let prepare = || host.sandbox.prepare(None, &dir, "bin/postgres", &["global".into()], &files);
    let mut command = block_in_place(prepare)?;
    // The flag overrides the user's lc_messages, whose value is still checked.
    command.args(arguments).args(["--lc_messages=C", "-D"]).arg(&dir);
    let output = output_within(command, CHECK_WAIT).await;
    data_dir::discard(dir);
    output
}

/// Has Postgres read the settings, and print one in its base unit.
pub async fn read(host: &Host, settings: &Settings, name: &str) -> ApiResult<String> {
    let output = ask(host, settings, Vec::new(), &["-C", name]).await?;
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
