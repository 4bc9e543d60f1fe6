//! `flint export`

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flint_control::api::{ExportQuery, MAIN_BRANCH};
use flint_control::branch_name::BranchName;
use flint_control::data_dir;
use flint_control::export_label::{EXPORT_LABEL_FILE, ExportLabel};
use flint_host::files::{create_private_dir, if_found, missing_is_fine};
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::client::TenantApi;
use crate::meter::Meter;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder that is empty or does not exist
    #[arg(id = "folder", value_name = "DIR")]
    dir: PathBuf,
    /// The branch to export
    #[arg(long, default_value = MAIN_BRANCH)]
    branch: BranchName,
    /// An LSN, a time with its zone, or one like "10m ago" [default: its end]
    #[arg(long, value_name = "LSN|TIME")]
    at: Option<String>,
}

pub async fn run(api: &TenantApi, Arguments { dir, branch, at }: Arguments) -> anyhow::Result<()> {
    let entries = if_found(fs::read_dir(&dir));
    let entries = entries.with_context(|| format!("cannot use {}", dir.display()))?;
    let existed = entries.is_some();
    ensure!(entries.into_iter().flatten().next().is_none(), "{} is not empty", dir.display());
    let tar = api.export(&branch, &ExportQuery { at }).download().await?;

    let interrupted = flint_service::shutdown_signal()?;
    let tar = tar.take_until(interrupted.clone().cancelled_owned());
    let target = dir.clone();
    let unpacked = tokio::task::spawn_blocking(move || {
        let meter = Meter::start("receiving the files");
        let tar = StreamReader::new(tar.inspect_ok(|chunk| meter.add(chunk.len())).boxed());
        unpack(SyncIoBridge::new(tar), &target, &meter)?;
        meter.finish();
        anyhow::Ok(())
    });
    let Err(error) = unpacked.await? else {
        output::progress(format_args!("{} is ready for PostgreSQL 18", dir.display()));
        return output::quietly(&serde_json::json!({"dir": dir}));
    };
    let cause =
        if interrupted.is_cancelled() { "interrupted".into() } else { format!("{error:#}") };
    match remove(&dir, existed) {
        Ok(()) => anyhow::bail!("the export failed, and left nothing: {cause}"),
        Err(error) => anyhow::bail!("the export failed: {cause}; cannot remove its files: {error}"),
    }
}

fn unpack(tar: impl io::Read, dir: &Path, meter: &Meter) -> anyhow::Result<()> {
    create_private_dir(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        entry.unpack_in(dir)?;
        if *entry.path_bytes() == *EXPORT_LABEL_FILE.as_bytes() {
            meter.expect(ExportLabel::read(dir)?.map_or(0, |label| label.bytes));
        }
    }
    // The control file comes last in the tar, so it shows that nothing was cut off.
    data_dir::read_control_file(dir).context("the transfer was cut off")?;
    Ok(nix::unistd::syncfs(File::open(dir)?)?)
}

fn remove(dir: &Path, keep_folder: bool) -> io::Result<()> {
    if !keep_folder {
        return missing_is_fine(fs::remove_dir_all(dir));
    }
    fs::read_dir(dir)?.try_for_each(|entry| {
        let path = entry?.path();
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    })
}
