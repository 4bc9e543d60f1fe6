//! Changing the settings and the host rules of a running compute.
//!
//! Only Postgres knows which settings need a restart, and which values an extension
//! takes. So we have it try, and read the outcome in its log.

use std::time::{Duration, Instant};

use anyhow::Context;
use flint_proto::agent_api::ComputeSpec;
use flint_service::ApiError;
use flint_service::process::Signal;

use crate::launch::bad_setting;
use crate::layout::Layout;
use crate::log::{self, RunLog};
use crate::run::Run;
use crate::{config, data_dir};

const RELOAD_WAIT: Duration = Duration::from_secs(2);
/// The last line of the file. Postgres reports its change after any trouble with the others.
const END_MARK: &str = "flint_agent.reload";
const COMPLAINTS: [&str; 3] =
    ["LOG:  invalid ", "is outside the valid range for parameter", "requires a Boolean value"];

/// Returns false if the compute needs a restart to have `spec`. After an error it is as it was.
pub async fn apply(layout: &Layout, run: &mut Run, spec: &ComputeSpec) -> Result<bool, ApiError> {
    let &ComputeSpec { has_stock_readers, delayed_from, .. } = spec;
    let with_own = ComputeSpec { has_stock_readers, delayed_from, ..run.spec.clone() };
    // Postgres is known to take these, and a slow reload must not become a restart for them.
    if *spec == with_own {
        signal(run, spec, "")?;
        return keep(layout, run, spec);
    }
    let (settings, host_rules) = (spec.settings.clone(), spec.host_rules.clone());
    if *spec != (ComputeSpec { settings, host_rules, ..with_own }) {
        return Ok(false);
    }
    let Ok(Some(log)) = load(layout, run, spec).await else { return Ok(false) };
    if log.lines().map(log::message).any(|line| {
        line.starts_with("LOG:  parameter ") && line.ends_with("without restarting the server")
    }) {
        return Ok(false);
    }

    let complaint = spec.settings.keys().find_map(|name| {
        let quoted = format!("\"{name}\"");
        let mut lines = log.lines().map(log::message);
        let line = lines.find(|line| {
            line.contains(&quoted) && COMPLAINTS.iter().any(|words| line.contains(words))
        })?;
        let detail = lines.next().and_then(|line| line.strip_prefix("DETAIL: "));
        Some(format!("{line}{}", detail.unwrap_or_default()))
    });
    if let Some(complaint) = complaint {
        load(layout, run, &run.spec).await?;
        let complaint = complaint.trim_start_matches("LOG:  ");
        return Err(bad_setting(format!("Postgres refuses the settings: {complaint}")));
    }
    keep(layout, run, spec)
}

fn keep(layout: &Layout, run: &mut Run, spec: &ComputeSpec) -> Result<bool, ApiError> {
    run.spec = spec.clone();
    run.save(layout)?;
    Ok(true)
}

fn signal(run: &Run, spec: &ComputeSpec, mark: &str) -> anyhow::Result<()> {
    let settings = config::render(&config::chosen(spec, &run.primary_settings));
    let hba = config::hba(&spec.host_rules, run.has_sql_tls).map_err(anyhow::Error::msg)?;
    data_dir::put(&run.data_dir, "pg_hba.conf", hba.as_bytes())?;
    let settings = format!("{settings}{END_MARK} = '{mark}'\n");
    data_dir::put(&run.data_dir, "postgresql.conf", settings.as_bytes())?;
    run.postmaster.signal(Signal::SIGHUP);
    Ok(())
}

/// Returns what was logged meanwhile, or `None` if Postgres did not say that it had finished.
async fn load(layout: &Layout, run: &Run, spec: &ComputeSpec) -> anyhow::Result<Option<String>> {
    let mark = flint_service::random_hex(8);
    let (log, _) = RunLog::open(layout.log(&run.key)).context("cannot open the log")?;
    signal(run, spec, &mark)?;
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
