//! Copying the cluster that is imported.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use flint_control::data_dir;
use flint_host::process::die_with_parent;
use flint_pg::{ControlFile, MAJOR_VERSION, control};
use flint_proto::agent_api::Settings;
use flint_service::Shutdown;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use tokio::process::Command;

use super::conf;
use super::directory::Directory;
use super::offline::OfflineCluster;
use crate::output::{Meter, progress};

const COPY_BUFFER_BYTES: usize = 1 << 20;
/// Only these entries of a data directory are imported. The rest belongs to its host: settings,
/// keys and logs.
const CONTENTS: [&str; 11] = [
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
const EMPTY_FOLDERS: [&str; 8] = [
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_stat_tmp",
    "pg_subtrans",
];
const SURVEY: &str = "
    select json_build_object(
        'version', current_setting('server_version'),
        'outside', (select min(spcname::text) from pg_tablespace
                    where pg_tablespace_location(oid) like '/%'),
        'settings', (select json_object_agg(lower(name), current_setting(name)) from pg_settings
                     where source in ('configuration file', 'command line')))";

#[derive(Deserialize)]
struct Survey {
    version: String,
    /// The name of a tablespace that is outside the data directory, if there is one.
    outside: Option<String>,
    settings: Option<Settings>,
}

/// What the copying has found out about the source.
pub struct Copied {
    pub settings: Settings,
    /// The primary's settings at the end of the WAL, if the control file's may be older.
    pub primary: Option<control::Settings>,
}

pub enum Source {
    Stopped(PathBuf),
    /// The password is not in the URL, so that it is in no program's arguments.
    Running {
        url: String,
        user: String,
        password: Option<String>,
    },
}

impl Source {
    pub fn parse(text: &str) -> anyhow::Result<Source> {
        let Some((scheme, rest)) = text.split_once("://") else {
            return Ok(Source::Stopped(std::path::absolute(text)?));
        };
        ensure!(matches!(scheme, "postgres" | "postgresql"), "a URL must begin with postgresql://");
        let (login, rest) =
            rest.split_once('@').filter(|(login, _)| !login.contains('/')).unwrap_or(("", rest));
        let (user, password) = login.split_once(':').map_or((login, None), |(a, b)| (a, Some(b)));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (secret, others): (Vec<_>, Vec<_>) =
            query.split('&').partition(|pair| pair.starts_with("password="));
        let password = secret.last().and_then(|pair| pair.strip_prefix("password=")).or(password);
        let rest = format!("{place}?{}", others.join("&"));
        let url = format!("{scheme}://{user}{}{rest}", if user.is_empty() { "" } else { "@" });
        let password = password.map(decode).or_else(|| std::env::var("PGPASSWORD").ok());
        Ok(Source::Running { url, user: decode(user), password })
    }

    /// Returns the login's password if it was given for the role `postgres`. It may be wrong.
    pub fn superuser_password(&self) -> Option<&str> {
        match self {
            Source::Running { user, password, .. } if user == "postgres" => password.as_deref(),
            _ => None,
        }
    }

    /// Copies the source to `data`, without its configuration files, which `parser` reads.
    pub async fn copy_to(
        &self,
        data: &Path,
        parser: &OfflineCluster<'_>,
        interrupted: &Shutdown,
    ) -> anyhow::Result<Copied> {
        let copied = match self {
            Source::Stopped(dir) => {
                let control = read_control_file(dir)?;
                let settings = interrupted.run_until_cancelled(conf::read(dir, parser)).await;
                let settings = settings.context("interrupted")??;
                let (dir, data, interrupted) = (dir.clone(), data.to_owned(), interrupted.clone());
                let copy = move || copy_stopped(&dir, &control, settings, &data, &interrupted);
                tokio::task::spawn_blocking(copy).await??
            }
            Source::Running { url, password, .. } => {
                let client = |program: &str| {
                    // The program runs as the caller, whose password file and certificates it may
                    // need.
                    let mut command =
                        std::process::Command::new(parser.postgres.dir().join("bin").join(program));
                    command.args(["--no-password", "--dbname", url]).stdin(Stdio::null());
                    command.envs(password.iter().map(|password| ("PGPASSWORD", password)));
                    if std::env::var_os("PGCONNECT_TIMEOUT").is_none() {
                        command.env("PGCONNECT_TIMEOUT", "30");
                    }
                    die_with_parent(&mut command);
                    let mut command = Command::from(command);
                    command.kill_on_drop(true);
                    command
                };
                let copied =
                    interrupted.run_until_cancelled(copy_running(client, data, parser)).await;
                Copied { settings: copied.context("interrupted")??, primary: None }
            }
        };
        for folder in EMPTY_FOLDERS {
            fs::create_dir(data.join(folder))?;
        }
        Ok(copied)
    }
}

fn check_version(version: &str) -> anyhow::Result<()> {
    let major = version.split(|it: char| !it.is_ascii_digit()).next().unwrap_or_default();
    ensure!(
        major == MAJOR_VERSION.to_string(),
        "the source is PostgreSQL {version:.16}, and Flint runs version {MAJOR_VERSION}; \
         upgrade it first, or use pg_dump"
    );
    Ok(())
}

fn outside_tablespace_error(tablespace: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!(
        "tablespace {tablespace} is outside the data directory, which Flint does not support; \
         move its contents to pg_default and drop it"
    )
}

async fn copy_running(
    client: impl Fn(&str) -> Command,
    data: &Path,
    parser: &OfflineCluster<'_>,
) -> anyhow::Result<Settings> {
    let answer = client("psql").args(["-XAt", "-c", SURVEY]).output().await?;
    ensure!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr).trim());
    let survey: Survey = serde_json::from_slice(&answer.stdout)?;
    check_version(&survey.version)?;
    if let Some(tablespace) = survey.outside {
        return Err(outside_tablespace_error(format_args!("\"{tablespace}\"")));
    }

    progress("taking a base backup");
    let mut backup = client("pg_basebackup");
    backup.args(["--checkpoint=fast", "--no-sync", "--no-manifest", "--progress", "-D"]).arg(data);
    ensure!(backup.status().await?.success(), "pg_basebackup failed");

    // Only the files have the settings that no loaded library knows.
    let mut settings = conf::read(data, parser).await?;
    settings.extend(survey.settings.unwrap_or_default());
    for entry in fs::read_dir(data)? {
        let entry = entry?;
        if !CONTENTS.iter().any(|name| entry.file_name() == *name) {
            match entry.file_type()?.is_dir() {
                true => fs::remove_dir_all(entry.path())?,
                false => fs::remove_file(entry.path())?,
            }
        }
    }
    Ok(settings)
}

/// Checks first that `dir` is a data directory of our major version.
fn read_control_file(dir: &Path) -> anyhow::Result<ControlFile> {
    ensure!(
        dir.join("PG_VERSION").exists() || !dir.join("backup_manifest").exists(),
        "{} is a backup in the tar format; unpack it first",
        dir.display()
    );
    let version = fs::read_to_string(dir.join("PG_VERSION"))
        .with_context(|| format!("cannot read PG_VERSION in {}", dir.display()))?;
    check_version(version.trim())?;
    data_dir::read_control_file(dir)
}

fn copy_stopped(
    dir: &Path,
    control: &ControlFile,
    settings: Settings,
    data: &Path,
    interrupted: &Shutdown,
) -> anyhow::Result<Copied> {
    let directory = Directory::inspect(dir, control, &settings)?;

    let mut builder = DirBuilder::new();
    builder.mode(0o700).create(data)?;
    let (mut meter, mut buffer) = (Meter::new("copied"), vec![0; COPY_BUFFER_BYTES]);
    for name in CONTENTS.map(Path::new).into_iter().filter(|name| dir.join(name).exists()) {
        // This one link is followed: pg_wal is often on another disk.
        let top = fs::metadata(dir.join(name))?;
        let below = if top.is_dir() { data_dir::walk(dir, name)? } else { Vec::new() };
        for (path, metadata) in [(name.to_owned(), top)].into_iter().chain(below) {
            if metadata.is_dir() {
                builder.create(data.join(&path))?;
                continue;
            } else if !metadata.is_file() && path.starts_with("pg_tblspc") {
                return Err(outside_tablespace_error(
                    path.file_name().unwrap_or_default().display(),
                ));
            } else if !metadata.is_file() {
                bail!("{} is a link or a special file", dir.join(path).display());
            }
            let mut copy = || {
                let mut from = File::open(dir.join(&path))?;
                let mut to = File::create_new(data.join(&path))?;
                while let bytes @ 1.. = from.read(&mut buffer)? {
                    ensure!(!interrupted.is_cancelled(), "interrupted");
                    to.write_all(&buffer[..bytes])?;
                    meter.add(bytes);
                }
                Ok(())
            };
            copy()
                .with_context(|| format!("cannot copy {} to {}", path.display(), data.display()))?;
        }
    }
    meter.report();
    ensure!(
        data_dir::read_control_file(dir)? == *control,
        "its server was started during the copy"
    );
    directory.check_copy(dir, control, data, &CONTENTS)?;
    let primary = match directory {
        Directory::Export(label) => Some(label.settings),
        Directory::ShutDown | Directory::BaseBackup => None,
    };
    Ok(Copied { settings, primary })
}
