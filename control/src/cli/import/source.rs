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
use super::directory::{CONTENTS, Directory};
use super::offline::OfflineCluster;
use crate::output::{Meter, progress};

const COPY_BUFFER_BYTES: usize = 1 << 20;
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
}

/// Copies a source to `data`, without its configuration files, which `parser` reads.
pub struct Copier<'a> {
    pub data: &'a Path,
    pub parser: OfflineCluster,
    pub interrupted: &'a Shutdown,
}

impl Copier<'_> {
    pub async fn copy(&self, source: &Source) -> anyhow::Result<Copied> {
        let copied = match source {
            Source::Stopped(dir) => self.copy_stopped(dir).await?,
            Source::Running { url, password, .. } => {
                let copy = self.copy_running(url, password.as_deref());
                self.interrupted.run_until_cancelled(copy).await.context("interrupted")??
            }
        };
        for folder in EMPTY_FOLDERS {
            fs::create_dir(self.data.join(folder))?;
        }
        Ok(copied)
    }

    async fn copy_running(&self, url: &str, password: Option<&str>) -> anyhow::Result<Copied> {
        let client = |program: &str| {
            // The program runs as the caller, whose password file and certificates it may need.
            let mut command = Command::new(self.parser.postgres.dir().join("bin").join(program));
            command.args(["--no-password", "--dbname", url]).stdin(Stdio::null());
            command.envs(password.map(|password| ("PGPASSWORD", password)));
            if std::env::var_os("PGCONNECT_TIMEOUT").is_none() {
                command.env("PGCONNECT_TIMEOUT", "30");
            }
            die_with_parent(command.kill_on_drop(true).as_std_mut());
            command
        };
        let answer = client("psql").args(["-XAt", "-c", SURVEY]).output().await?;
        ensure!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr).trim());
        let survey: Survey = serde_json::from_slice(&answer.stdout)?;
        check_version(&survey.version)?;
        if let Some(tablespace) = survey.outside {
            return Err(outside_tablespace_error(format_args!("\"{tablespace}\"")));
        }

        progress("taking a base backup");
        let mut backup = client("pg_basebackup");
        backup.args(["--checkpoint=fast", "--no-sync", "--no-manifest", "--progress", "-D"]);
        ensure!(backup.arg(self.data).status().await?.success(), "pg_basebackup failed");

        // Only the files have the settings that no loaded library knows.
        let mut settings = conf::read(self.data, &self.parser).await?;
        settings.extend(survey.settings.unwrap_or_default());
        for entry in fs::read_dir(self.data)? {
            let entry = entry?;
            if !CONTENTS.iter().any(|name| entry.file_name() == *name) {
                match entry.file_type()?.is_dir() {
                    true => fs::remove_dir_all(entry.path())?,
                    false => fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(Copied { settings, primary: None })
    }

    async fn copy_stopped(&self, dir: &Path) -> anyhow::Result<Copied> {
        let control = read_control_file(dir)?;
        let settings = self.interrupted.run_until_cancelled(conf::read(dir, &self.parser)).await;
        let settings = settings.context("interrupted")??;
        let (dir, data, interrupted) =
            (dir.to_owned(), self.data.to_owned(), self.interrupted.clone());
        let copy = move || {
            let directory = Directory::inspect(&dir, &control, &settings)?;
            copy_files(&dir, &data, &interrupted)?;
            let is_unchanged = data_dir::read_control_file(&dir)? == control;
            ensure!(is_unchanged, "its server was started during the copy");
            directory.check_copy(&dir, &control, &data)?;
            let primary = match directory {
                Directory::Export(label) => Some(label.settings),
                Directory::ShutDown | Directory::BaseBackup => None,
            };
            Ok(Copied { settings, primary })
        };
        tokio::task::spawn_blocking(copy).await?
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

/// Checks first that `dir` is a data directory of our major version.
fn read_control_file(dir: &Path) -> anyhow::Result<ControlFile> {
    let is_tar = !dir.join("PG_VERSION").exists() && dir.join("backup_manifest").exists();
    ensure!(!is_tar, "{} is a backup in the tar format; unpack it first", dir.display());
    let version = fs::read_to_string(dir.join("PG_VERSION"))
        .with_context(|| format!("cannot read PG_VERSION in {}", dir.display()))?;
    check_version(version.trim())?;
    data_dir::read_control_file(dir)
}

fn copy_files(dir: &Path, data: &Path, interrupted: &Shutdown) -> anyhow::Result<()> {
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
                let tablespace = path.file_name().unwrap_or_default();
                return Err(outside_tablespace_error(tablespace.display()));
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
    Ok(())
}
