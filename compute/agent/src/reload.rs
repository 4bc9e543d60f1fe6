//! Changing the settings and the host rules of a running compute.
//!
//! Only Postgres knows which settings need a restart, and which values an extension
//! takes. So we have it try, and read the outcome in its log.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_host::process::Signal;
use flint_proto::agent_api::ComputeSpec;
use flint_proto::setting_rules;
use flint_proto::settings::{BranchSettings, Settings};
use flint_service::ApiError;

use crate::launch::bad_setting;
use crate::layout::Layout;
use crate::log::{self, RunLog};
use crate::run::Run;
use crate::{altered, config, data_dir};

const RELOAD_WAIT: Duration = Duration::from_secs(2);
/// The last line of the last file. Postgres reports its change after any trouble with the others.
const END_MARK: &str = "flint_agent.reload";
const COMPLAINTS: [&str; 3] =
    ["LOG:  invalid ", "is outside the valid range for parameter", "requires a Boolean value"];

/// Whether they differ in no more than their roles and what a reload can change.
pub fn is_same_server(one: &ComputeSpec, other: &ComputeSpec) -> bool {
    let ComputeSpec { role, has_stock_readers, delayed_from, .. } = *one;
    let with_changes = ComputeSpec {
        role,
        settings: one.settings.clone(),
        branch_settings: one.branch_settings.clone(),
        host_rules: one.host_rules.clone(),
        has_stock_readers,
        delayed_from,
        ..other.clone()
    };
    *one == with_changes
}

/// Returns false if the compute needs a restart to have `spec`, which is for the same server and
/// role. After an error it has the settings that it had.
pub async fn apply(layout: &Layout, run: &Run, spec: &ComputeSpec) -> Result<bool, ApiError> {
    if (&spec.settings, &spec.branch_settings) != (&run.spec.settings, &run.spec.branch_settings) {
        let _no_alter_system = altered::lock(&run.data_dir).await?;
        let known = run.altered.clone().merged(&altered::read(&run.data_dir));
        let [old, new] = [&run.spec, spec]
            .map(|spec| setting_rules::chosen(spec, &known, &run.primary_settings));
        if !change(layout, run, &old, &new, &setting_rules::due(&run.spec, spec, &known)).await? {
            return Ok(false);
        }
    }
    apply_flints_own(run, spec)?;
    Ok(true)
}

/// The same for a replica that is to be the primary. `altered` has every `ALTER SYSTEM` so far.
pub async fn for_promotion(
    layout: &Layout,
    run: &Run,
    spec: &ComputeSpec,
    altered: &BranchSettings,
) -> anyhow::Result<bool> {
    let old = setting_rules::chosen(&run.spec, &run.altered, &run.primary_settings);
    let new = setting_rules::chosen(spec, altered, &run.primary_settings);
    let branch = spec.branch_settings.clone().merged(altered);
    let due = setting_rules::due_for_promotion(&run.started_with, &new, &branch);
    apply_flints_own(run, spec)?;
    Ok(change(layout, run, &old, &new, &due).await?)
}

/// Postgres is known to take these, and a slow reload must not become a restart for them.
fn apply_flints_own(run: &Run, spec: &ComputeSpec) -> anyhow::Result<()> {
    let defaults = config::defaults(spec);
    if defaults != config::defaults(&run.spec) || spec.host_rules != run.spec.host_rules {
        let hba = config::hba(&spec.host_rules, run.has_sql_tls).map_err(anyhow::Error::msg)?;
        data_dir::put(&run.data_dir, "pg_hba.conf", hba.as_bytes())?;
        data_dir::put(&run.data_dir, config::MAIN_FILE, defaults.as_bytes())?;
        run.postmaster.signal(Signal::SIGHUP);
    }
    Ok(())
}

/// Returns whether the settings that are `due` are in effect.
async fn change(
    layout: &Layout,
    run: &Run,
    old: &Settings,
    new: &Settings,
    due: &BTreeSet<String>,
) -> Result<bool, ApiError> {
    if due.is_empty() && old == new {
        return Ok(true);
    }
    let Ok(Some(log)) = load(layout, run, new).await else { return Ok(due.is_empty()) };
    if let Some(complaint) = complaint(&log, due) {
        load(layout, run, old).await?;
        return Err(bad_setting(format!("Postgres refuses the settings: {complaint}")));
    }
    Ok(!needs_restart(&log, due))
}

fn needs_restart(log: &str, names: &BTreeSet<String>) -> bool {
    let mut refused = log.lines().map(log::message).filter_map(|line| {
        let (name, rest) = line.strip_prefix("LOG:  parameter \"")?.split_once('"')?;
        rest.ends_with("without restarting the server").then_some(name)
    });
    refused.any(|name| names.contains(&name.to_ascii_lowercase()))
}

fn complaint(log: &str, names: &BTreeSet<String>) -> Option<String> {
    names.iter().find_map(|name| {
        let quoted = format!("\"{name}\"");
        let mut lines = log.lines().map(log::message);
        let line = lines.find(|line| {
            line.contains(&quoted) && COMPLAINTS.iter().any(|words| line.contains(words))
        })?;
        let detail = lines.next().and_then(|line| line.strip_prefix("DETAIL: "));
        Some(format!("{}{}", line.trim_start_matches("LOG:  "), detail.unwrap_or_default()))
    })
}

/// Returns what was logged meanwhile, or `None` if Postgres did not say that it had finished.
async fn load(layout: &Layout, run: &Run, settings: &Settings) -> anyhow::Result<Option<String>> {
    let mark = flint_host::random_hex(8);
    let (log, _) = RunLog::open(layout.log(&run.key)).context("cannot open the log")?;
    let text = format!("{}{END_MARK} = '{mark}'\n", setting_rules::render(settings));
    data_dir::put(&run.data_dir, config::CHOSEN_FILE, text.as_bytes())?;
    run.postmaster.signal(Signal::SIGHUP);
    let started = Instant::now();
    while started.elapsed() < RELOAD_WAIT && run.is_alive() {
        let text = log.text();
        if text.contains(&mark) {
            return Ok(Some(text));
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(None)
}
