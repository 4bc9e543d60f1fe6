//! Copying the cluster that is imported.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flint_control::data_dir;
use flint_host::PgInstall;
use flint_pg::control;
use flint_proto::agent_api::Settings;
use flint_service::Shutdown;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::conf::{self, HBA_FILE};
use super::directory::{CONTENTS, Directory, backup_start};
use super::hba::{self, Files};
use super::offline::OfflineCluster;
use super::old_postgres::supported_major;
use super::server::Server;
use super::tablespaces::{self, Creations};
use super::{files, supervised};
use crate::meter::Meter;
use crate::output::progress;

/// pg_basebackup writes the tablespaces that are outside the data directory to this folder of the copy.
const MAPPED: &str = "flint_tablespaces";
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
const SURVEY: &str = "json_build_object(
    'platform', version(),
    'hba_file', (select setting from pg_settings
                 where name = 'hba_file' and current_setting('is_superuser')::bool),
    'outside', (select json_object_agg(oid, pg_tablespace_location(oid)) from pg_tablespace
                where pg_tablespace_location(oid) like '/%'),
    'settings', (select json_object_agg(lower(name), current_setting(name)) from pg_settings
                 where source in ('configuration file', 'command line')))";

#[derive(Deserialize)]
struct Survey {
    platform: String,
    /// This is `None` unless the role may read the server's files.
    hba_file: Option<PathBuf>,
    /// The path of each tablespace that is outside the data directory, by its OID.
    outside: Option<BTreeMap<String, String>>,
    settings: Option<Settings>,
}

/// What the copying has found out about the source.
pub struct Copied {
    pub settings: Settings,
    /// The primary's settings at the end of the WAL, if the control file's may be older.
    pub primary: Option<control::Settings>,
    /// The lines of `pg_hba.conf`, or why they cannot be read.
    pub hba: anyhow::Result<Vec<hba::Line>>,
    /// What `version()` returns on a running source.
    pub platform: Option<String>,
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

    /// Returns the source's major version, if it can be imported.
    pub async fn major_version(&self, postgres: &PgInstall) -> anyhow::Result<u32> {
        match self {
            Source::Stopped(dir) => major_version_of(dir),
            Source::Running { url, password, .. } => {
                let server = Server { postgres, url, password: password.as_deref() };
                supported_major(&server.value::<String>("current_setting('server_version')").await?)
            }
        }
    }

    /// Returns the login's password if it was given for the role `postgres`. It may be wrong.
    pub fn superuser_password(&self) -> Option<&str> {
        match self {
            Source::Running { user, password, .. } if user == "postgres" => password.as_deref(),
            _ => None,
        }
    }
}

/// Copies a source to `data`, with its tablespaces in place. The copy has no configuration files:
/// `parser` reads those.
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
        let server = Server { postgres: &self.parser.postgres, url, password };
        let survey: Survey = server.value(SURVEY).await?;
        self.take_backup(&server, &survey.outside.unwrap_or_default()).await?;

        // Only the files have the settings that no loaded library knows.
        let mut settings = conf::read(self.data, &self.parser).await?;
        settings.extend(survey.settings.unwrap_or_default());
        let hba = match survey.hba_file {
            Some(path) => Files::Server(&server).lines(&path).await,
            None => Files::Within(self.data)
                .lines(settings[HBA_FILE].as_ref())
                .await
                .context("only a superuser can read files that are not in the base backup"),
        };
        for entry in fs::read_dir(self.data)? {
            let entry = entry?;
            if !CONTENTS.iter().any(|name| entry.file_name() == *name) {
                match entry.file_type()?.is_dir() {
                    true => fs::remove_dir_all(entry.path())?,
                    false => fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(Copied { settings, primary: None, hba, platform: Some(survey.platform) })
    }

    async fn take_backup(
        &self,
        server: &Server<'_>,
        outside: &BTreeMap<String, String>,
    ) -> anyhow::Result<()> {
        let (meter, mut backup) =
            (Meter::start("taking a base backup"), server.command("pg_basebackup"));
        backup
            .args(["--checkpoint=fast", "--no-sync", "--no-manifest", "--progress", "-D"])
            .arg(self.data);
        let mapped = self.data.join(MAPPED);
        for (name, path) in outside {
            let [from, to] = [path.as_ref(), &*mapped.join(name)]
                .map(|it: &Path| it.to_string_lossy().replace('=', "\\="));
            backup.arg(format!("--tablespace-mapping={from}={to}"));
        }
        let (succeeded, output) = supervised::run(&backup, None, &meter).await?;
        ensure!(succeeded, "{output}");
        meter.finish();
        output.lines().filter(|line| *line != "waiting for checkpoint").for_each(progress);

        let (creations, (start, _)) = (Creations::find(self.data)?, backup_start(self.data)?);
        creations.make_in_place(self.data)?;
        let links = self.data.join(tablespaces::FOLDER);
        for name in files::names_in(&links)? {
            let Ok(target) = fs::read_link(links.join(&name)) else { continue };
            fs::remove_file(links.join(&name))?;
            if !creations.rebuilds(&name, start) {
                let complaint = "was created just as the backup began; run the import again";
                ensure!(
                    outside.contains_key(&name),
                    "the tablespace in {} {complaint}",
                    target.display()
                );
                fs::rename(mapped.join(&name), links.join(&name))?;
            }
        }
        Ok(())
    }

    async fn copy_stopped(&self, dir: &Path) -> anyhow::Result<Copied> {
        let (major, control) = (major_version_of(dir)?, data_dir::read_source_control_file(dir)?);
        let settings = self.interrupted.run_until_cancelled(conf::read(dir, &self.parser)).await;
        let settings = settings.context("interrupted")??;
        let hba = Files::Local.lines(settings[HBA_FILE].as_ref()).await;
        let (dir, data, interrupted) =
            (dir.to_owned(), self.data.to_owned(), self.interrupted.clone());
        let copy = move || {
            let directory = Directory::inspect(&dir, &control, &settings)?;
            let creations = match control.state() {
                control::DbState::ShutDown => Creations::default(),
                _ => Creations::find(&dir)?,
            };
            // The link of a tablespace that was created during a backup leads to the source's own folder.
            let start = matches!(directory, Directory::BaseBackup)
                .then(|| backup_start(&dir))
                .transpose()?;
            let is_wanted =
                |name: &str| !start.as_ref().is_some_and(|(lsn, _)| creations.rebuilds(name, *lsn));
            files::copy(&dir, &files::list(&dir, major, is_wanted)?, &data, &interrupted)?;
            let is_unchanged = data_dir::read_source_control_file(&dir)? == control;
            ensure!(is_unchanged, "its server was started during the copy");
            directory.check_copy(&dir, &control, &data)?;
            creations.make_in_place(&data)?;
            let primary = match directory {
                Directory::Export(label) => Some(label.settings),
                Directory::ShutDown | Directory::BaseBackup => None,
            };
            Ok(Copied { settings, primary, hba, platform: None })
        };
        tokio::task::spawn_blocking(copy).await?
    }
}

fn major_version_of(dir: &Path) -> anyhow::Result<u32> {
    let is_tar = !dir.join("PG_VERSION").exists() && dir.join("backup_manifest").exists();
    ensure!(!is_tar, "{} is a backup in the tar format; unpack it first", dir.display());
    let version = fs::read_to_string(dir.join("PG_VERSION"))
        .with_context(|| format!("cannot read PG_VERSION in {}", dir.display()))?;
    supported_major(version.trim())
}
