//! Telling whether a data directory can be recovered with all its commits.
//!
//! Recovery stops without complaint wherever the WAL does. So a directory that was not shut down
//! cleanly is taken only if something says how far its WAL must reach.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use flint_control::export_label::ExportLabel;
use flint_host::files::if_found;
use flint_pg::control::DbState;
use flint_pg::wal::segment_file_name;
use flint_pg::{ControlFile, Lsn, WalScanner};
use flint_proto::agent_api::Settings;
use serde::Deserialize;

/// Only these entries of a data directory are imported. The rest belongs to its host: settings,
/// keys and logs.
pub const CONTENTS: [&str; 11] = [
    "PG_VERSION",
    "backup_label",
    "base",
    "global",
    "pg_commit_ts",
    "pg_logical",
    "pg_multixact",
    "pg_tblspc",
    "pg_twophase",
    "pg_wal",
    "pg_xact",
];

pub enum Directory {
    ShutDown,
    /// Postgres itself checks that recovery reaches the end of the backup.
    BaseBackup,
    /// `flint export` wrote the directory, and no server has run in it since.
    Export(ExportLabel),
}

#[derive(Deserialize)]
struct Manifest {
    #[serde(rename = "Files")]
    files: Vec<ManifestFile>,
    #[serde(rename = "WAL-Ranges")]
    wal_ranges: Vec<WalRange>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ManifestFile {
    /// The path is absent if it is not UTF-8. Those of Postgres's own files always are UTF-8.
    path: Option<String>,
    size: u64,
}

#[derive(Deserialize)]
struct WalRange {
    #[serde(rename = "Start-LSN")]
    start: Lsn,
}

impl Directory {
    pub fn inspect(dir: &Path, control: &ControlFile, settings: &Settings) -> anyhow::Result<Self> {
        let (has, name) = (|file: &str| dir.join(file).exists(), dir.display());
        let state = control.state();
        let found = if matches!(state, DbState::ShutDown | DbState::ShutDownInRecovery) {
            Directory::ShutDown
        } else if has("postmaster.pid") {
            bail!(
                "{name} was not shut down cleanly, or its server is running; \
                 stop it, or give its URL"
            );
        } else if has("backup_label") {
            Directory::BaseBackup
        } else if let Some(label) = ExportLabel::read(dir)?
            && label.redo == control.checkpoint().redo
            && state == DbState::InProduction
            && !has("postmaster.opts")
        {
            Directory::Export(label)
        } else {
            bail!("{name} was not shut down cleanly; start its server and stop it again");
        };

        // The copy is recovered to the end of its WAL, which such a server was not meant to reach.
        let is_standby = match found {
            Directory::ShutDown => state == DbState::ShutDownInRecovery,
            _ => has("standby.signal"),
        };
        let holds_back = |name: &String| {
            name.starts_with("recovery_target") && name != "recovery_target_timeline"
                || name == "recovery_min_apply_delay"
        };
        let stops_early = is_standby && settings.keys().any(holds_back);
        ensure!(!stops_early, "{name} is in recovery with a target or a delay; promote it first");
        ensure!(
            matches!(found, Directory::ShutDown) || !has("recovery.signal"),
            "{name} is set up to recover from a WAL archive, whose commits an import would not \
             have; let its server finish that recovery first"
        );
        if matches!(found, Directory::BaseBackup) {
            check_tablespace_map(dir)?;
        }
        Ok(found)
    }

    /// Checks that `copy`, which has the [`CONTENTS`] of `dir`, lacks nothing.
    pub fn check_copy(&self, dir: &Path, control: &ControlFile, copy: &Path) -> anyhow::Result<()> {
        match self {
            Directory::ShutDown => Ok(()),
            Directory::BaseBackup => check_backup(dir).context("the backup is incomplete"),
            Directory::Export(label) => {
                check_wal(copy, control, label).context("the export is incomplete")
            }
        }
    }
}

/// The paths in the map are the source's own, so the files there are not the backup's.
fn check_tablespace_map(dir: &Path) -> anyhow::Result<()> {
    let map = if_found(fs::read(dir.join("tablespace_map")))?.unwrap_or_default();
    for line in String::from_utf8_lossy(&map).lines() {
        let (tablespace, original) = line.split_once(' ').unwrap_or_default();
        let folder = dir.join("pg_tblspc").join(tablespace);
        let is_original = fs::read_link(&folder).is_ok_and(|it| it == Path::new(original));
        ensure!(
            tablespace.parse::<u32>().is_err() || folder.exists() && !is_original,
            "the backup lacks its own copy of the tablespace in {original}; put that, such as the \
             contents of {tablespace}.tar, into the folder {}",
            folder.display()
        );
    }
    Ok(())
}

/// Returns the LSN at which the recovery of a base backup starts, and the name of its segment.
pub fn backup_start(dir: &Path) -> anyhow::Result<(Lsn, String)> {
    // The label begins like "START WAL LOCATION: 0/2000028 (file 000000010000000000000002)".
    let label = fs::read(dir.join("backup_label")).context("cannot read backup_label")?;
    let label = String::from_utf8_lossy(&label);
    let [_, _, _, start, _, segment, ..] = label.split([' ', ')']).collect::<Vec<_>>()[..] else {
        bail!("backup_label is damaged");
    };
    Ok((start.parse().context("backup_label is damaged")?, segment.into()))
}

fn check_wal(data: &Path, control: &ControlFile, label: &ExportLabel) -> anyhow::Result<()> {
    let mut scanner = WalScanner::new(label.redo.canonical(), None, Some(control.system_id()));
    while scanner.position() < label.end {
        let from = scanner.position();
        let to = label.end.min(Lsn::of_segment(from.segment_number() + 1));
        let name = format!("pg_wal/{}", segment_file_name(from.segment_number()));
        let segment = fs::read(data.join(&name)).with_context(|| format!("cannot read {name}"))?;
        let wal = segment.get(from.segment_offset()..from.segment_offset() + (to - from) as usize);
        scanner.feed(wal.with_context(|| format!("{name} is cut short"))?)?;
    }
    ensure!(scanner.end() == label.end, "its WAL ends at {}, not {}", scanner.end(), label.end);
    Ok(())
}

fn check_backup(dir: &Path) -> anyhow::Result<()> {
    let (start, segment) = backup_start(dir)?;
    // Without this check, Postgres would fail and advise removing backup_label.
    ensure!(
        dir.join("pg_wal").join(&segment).exists(),
        "it lacks pg_wal/{segment}; take it with --wal-method=stream, and unpack pg_wal.tar if \
         it has one"
    );

    let file = if_found(File::open(dir.join("backup_manifest")));
    let Some(file) = file.context("cannot open backup_manifest")? else { return Ok(()) };
    let manifest: Manifest =
        serde_json::from_reader(BufReader::new(file)).context("cannot read backup_manifest")?;
    // A server that was itself restored keeps that older backup's manifest.
    if !manifest.wal_ranges.iter().any(|range| start == range.start) {
        return Ok(());
    }
    for ManifestFile { path, size } in manifest.files {
        if let Some(path) = path
            && CONTENTS.iter().any(|entry| Path::new(&path).starts_with(entry))
        {
            ensure!(
                fs::metadata(dir.join(&path)).is_ok_and(|file| file.len() == size),
                "{path} is missing, or does not have the {size} bytes that backup_manifest gives"
            );
        }
    }
    Ok(())
}
