//! Finding out whether Postgres on this host has a locale or a library.
//!
//! Each answer comes from a new process of one of Postgres's own programs. That process has a
//! compute's user and environment, and it sees what has been installed since the agent started.
//! Its messages can be matched, because [`output_within`] pins their language.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_proto::host_needs::{Need, NeedKind, Needs, Unmet};

use crate::PgInstall;
use crate::process::output_within;

const PROBE_WAIT: Duration = Duration::from_secs(30);

pub async fn unmet_needs(postgres: &PgInstall, needs: Needs) -> anyhow::Result<Vec<Unmet>> {
    let mut unmet = Vec::new();
    for need in needs.needs {
        let found = check(postgres, &need).await;
        unmet.extend(found.with_context(|| format!("cannot look for {need}"))?);
    }
    Ok(unmet)
}

async fn check(postgres: &PgInstall, need: &Need) -> anyhow::Result<Option<Unmet>> {
    let unmet = |cause| Unmet { need: need.clone(), cause };
    Ok(match need.kind {
        NeedKind::LibcLocale => lacks_libc_locale(postgres, &need.name).await?.then(|| unmet(None)),
        NeedKind::IcuLocale => lacks_icu_locale(postgres, &need.name).await?.then(|| unmet(None)),
        NeedKind::Library => match find_library(postgres, &need.name) {
            Some(file) => why_unloadable(postgres, &file).await?.map(|cause| unmet(Some(cause))),
            None => Some(unmet(None)),
        },
    })
}

async fn lacks_libc_locale(postgres: &PgInstall, name: &str) -> anyhow::Result<bool> {
    let mut command = postgres.command("postgres");
    command.args(["-C", "lc_time", "--config_file=/dev/null", "-D"]).arg(postgres.dir());
    command.arg(format!("--lc_time={name}"));
    let output = output_within(command, PROBE_WAIT).await?;
    let log = String::from_utf8_lossy(&output.stderr);
    let is_refused = log.contains("invalid value for parameter");
    ensure!(output.status.success() || is_refused, "{}", log.trim());
    Ok(is_refused)
}

/// ICU sorts a language that it does not know by its root rules, and a server says nothing of it.
/// initdb refuses such a language, before it fails at a data directory that cannot exist.
async fn lacks_icu_locale(postgres: &PgInstall, name: &str) -> anyhow::Result<bool> {
    const NO_FOLDER: &str = "/dev/null/data";
    let mut command = postgres.command("initdb");
    command.args(["--locale=C", "--encoding=UTF8", "--locale-provider=icu", "--username=postgres"]);
    command.args(["-D", NO_FOLDER]).arg(format!("--icu-locale={name}"));
    let output = output_within(command, PROBE_WAIT).await?;
    let log = String::from_utf8_lossy(&output.stderr);
    let is_known = log.contains(NO_FOLDER);
    ensure!(is_known || log.contains("locale"), "{}", log.trim());
    Ok(!is_known)
}

/// Looks for a library as Postgres does, with the host's `dynamic_library_path`.
fn find_library(postgres: &PgInstall, name: &str) -> Option<PathBuf> {
    let name = name.strip_prefix("$libdir/").unwrap_or(name);
    let others = postgres.extensions().libraries().into_iter().filter(|_| !name.contains('/'));
    let folders = [postgres.dir().join("lib")].into_iter().chain(others.map(PathBuf::from));
    let mut files = folders.flat_map(|it| [it.join(name), it.join(format!("{name}.so"))]);
    files.find(|file| file.is_file())
}

/// Has the dynamic loader list what Postgres would load with this library. None of it is run.
async fn why_unloadable(postgres: &PgInstall, file: &Path) -> anyhow::Result<Option<String>> {
    // LD_PRELOAD is split at spaces, which the folder's path may have.
    let (folder, name) = file.parent().zip(file.file_name()).context("it is not a file")?;
    let mut command = postgres.command("postgres");
    command.current_dir(folder).env("LD_PRELOAD", Path::new(".").join(name));
    // A compute has loaded our libpq before any other library.
    command.env("LD_LIBRARY_PATH", postgres.dir().join("lib")).env("LD_TRACE_LOADED_OBJECTS", "1");
    let output = output_within(command, PROBE_WAIT).await?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let absent = listing.lines().find_map(|line| line.trim().strip_suffix(" => not found"));
    let complaints = String::from_utf8_lossy(&output.stderr);
    let refusal = complaints.lines().find(|line| {
        line.contains("cannot be preloaded") || line.contains("not found (required by")
    });
    Ok(absent.map(|absent| format!("it needs {absent}")).or(refusal.map(String::from)))
}
