//! Changing the settings and the host rules of a running compute.
//!
//! Only Postgres knows which settings need a restart, and which values an extension takes. So the
//! agent writes the new file, has Postgres reload it, and then asks for the outcome.

use std::collections::BTreeSet;
use std::time::Duration;

use flint_host::process::Signal;
use flint_proto::agent_api::ComputeSpec;
use flint_proto::setting_rules;
use flint_proto::settings::{BranchSettings, Settings};
use flint_service::ApiResult;

use crate::file_settings::{self, Verdict};
use crate::host::Host;
use crate::run::Run;
use crate::{altered, config, data_dir, settings_check};

const RELOAD_WAIT: Duration = Duration::from_secs(2);

/// Whether two specs differ in no more than their roles and what a reload can change.
pub fn is_same_server(one: &ComputeSpec, other: &ComputeSpec) -> bool {
    let ComputeSpec { role, has_stock_readers, follows_source, delayed_from, .. } = *one;
    let with_changes = ComputeSpec {
        role,
        settings: one.settings.clone(),
        branch_settings: one.branch_settings.clone(),
        host_rules: one.host_rules.clone(),
        has_stock_readers,
        follows_source,
        delayed_from,
        credential: one.credential.clone(),
        router_keys: one.router_keys.clone(),
        own_password: one.own_password.clone(),
        limits: one.limits,
        outbound: one.outbound.clone(),
        ..other.clone()
    };
    *one == with_changes
}

/// Returns false if the compute needs a restart to have `spec`, which is for the same server and
/// role. After an error it has the settings that it had.
pub async fn apply(host: &Host, run: &Run, spec: &ComputeSpec) -> ApiResult<bool> {
    if (&spec.settings, &spec.branch_settings) != (&run.spec.settings, &run.spec.branch_settings) {
        let _no_alter_system = altered::lock(&run.data_dir).await?;
        let known = run.altered.clone().merged(&altered::read(&run.data_dir));
        let [old, new] = [&run.spec, spec]
            .map(|spec| setting_rules::chosen(spec, &known, &run.primary_settings));
        let due = setting_rules::due(&run.spec, spec, &known);
        if !change(host, run, &old, &new, &due).await? {
            return Ok(false);
        }
    }
    apply_defaults_and_host_rules(host, run, spec)?;
    Ok(true)
}

/// Like [`apply`], for a replica that is to be the primary. `altered` has every `ALTER SYSTEM`.
pub async fn for_promotion(
    host: &Host,
    run: &Run,
    spec: &ComputeSpec,
    altered: &BranchSettings,
) -> anyhow::Result<bool> {
    let old = setting_rules::chosen(&run.spec, &run.altered, &run.primary_settings);
    let new = setting_rules::chosen(spec, altered, &run.primary_settings);
    let branch = spec.branch_settings.clone().merged(altered);
    let due = setting_rules::due_for_promotion(&run.started_with, &new, &branch);
    apply_defaults_and_host_rules(host, run, spec)?;
    Ok(change(host, run, &old, &new, &due).await?)
}

/// Postgres is known to take these changes by a reload, so the agent does not ask for the outcome.
fn apply_defaults_and_host_rules(host: &Host, run: &Run, spec: &ComputeSpec) -> anyhow::Result<()> {
    put_secrets(run, spec)?;
    if run.guard.is_some() && spec.outbound != run.spec.outbound {
        host.reach.change(&host.sandbox, run.site(), spec)?;
    }
    let defaults = config::defaults(host, spec);
    if defaults != config::defaults(host, &run.spec) || spec.host_rules != run.spec.host_rules {
        let hba = config::hba(&spec.host_rules, run.has_sql_tls).map_err(anyhow::Error::msg)?;
        data_dir::put(&run.data_dir, "pg_hba.conf", hba.as_bytes())?;
        data_dir::put(&run.data_dir, config::MAIN_FILE, defaults.as_bytes())?;
        run.postmaster.signal(Signal::SIGHUP);
    }
    Ok(())
}

pub fn put_secrets(run: &Run, spec: &ComputeSpec) -> anyhow::Result<()> {
    let pairs = config::secrets(spec).into_iter().zip(config::secrets(&run.spec));
    let mut changed = pairs.filter(|(new, old)| new != old);
    changed.try_for_each(|((name, text), _)| data_dir::put(&run.data_dir, name, text.as_bytes()))
}

/// Returns whether the settings that are `due` are in effect.
async fn change(
    host: &Host,
    run: &Run,
    old: &Settings,
    new: &Settings,
    due: &BTreeSet<String>,
) -> ApiResult<bool> {
    if due.is_empty() {
        if old != new {
            // If this fails, the changes wait for the next start, as they may.
            load(run, new).ok();
        }
        return Ok(true);
    }
    // The branch's settings may have been checked on a host with other locales.
    let changed = new.clone().into_iter().filter(|(name, _)| due.contains(name));
    settings_check::check(host, &changed.collect()).await?;
    // This can fail too, so it comes before the file is changed.
    let doubtful = due - &settings_check::reloadable(host).await?;
    if load(run, new).is_err() {
        return Ok(false);
    }
    // The postmaster passes a SIGHUP on to the sessions before it accepts another connection.
    let await_reload = || tokio::time::timeout(RELOAD_WAIT, run.answers());
    // Most changes need no login, so they also work on a compute that has no free connection.
    if doubtful.is_empty() {
        await_reload().await.ok();
        return Ok(run.is_alive());
    }
    match file_settings::verdict(run, &doubtful).await {
        Some(Verdict::InEffect) => Ok(true),
        // Without a verdict, only a restart is sure to bring them into effect.
        // The restart may be put off, and until then no part of the change is in effect.
        Some(Verdict::NeedsRestart) | None => {
            load(run, old).ok();
            Ok(false)
        }
        Some(Verdict::Refused(cause)) => {
            load(run, old)?;
            await_reload().await.ok();
            Err(settings_check::refused_by_postgres(&cause))
        }
    }
}

fn load(run: &Run, settings: &Settings) -> anyhow::Result<()> {
    data_dir::put(&run.data_dir, config::USERS_FILE, setting_rules::render(settings).as_bytes())?;
    run.postmaster.signal(Signal::SIGHUP);
    Ok(())
}
