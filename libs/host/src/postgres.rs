//! Running Postgres's programs, which refuse to run as root.

use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, ensure};
use nix::unistd::{User, getegid, geteuid};
use walkdir::WalkDir;

use crate::files::missing_is_fine;
use crate::{ExtensionPaths, StagingDir};

const USER_DEFAULT: &str = "nobody";
const READ: u32 = 0o4;
const ENTER: u32 = 0o1;

/// The flags of a service that runs Postgres, for `#[command(flatten)]`.
#[derive(Debug, Clone, clap::Args)]
pub struct PgSettings {
    /// Flint's Postgres install, with bin, lib and share in it
    #[arg(long)]
    pub pg_dir: PathBuf,
    /// The user that runs Postgres's programs when the service is root
    #[arg(long, default_value = USER_DEFAULT)]
    pub pg_user: String,
}

impl PgSettings {
    /// Serves a program that lacks these flags. The user is `FLINT_PG_USER`, or `nobody`.
    pub fn from_environment(pg_dir: &Path) -> PgSettings {
        let pg_user = std::env::var("FLINT_PG_USER").unwrap_or(USER_DEFAULT.into());
        PgSettings { pg_dir: pg_dir.to_owned(), pg_user }
    }

    /// Opens the install for the service that has `dir` locked. If the Postgres
    /// user cannot reach it, a copy is kept in the [`StagingDir`] of `dir`.
    pub fn open(&self, dir: &Path) -> anyhow::Result<PgInstall> {
        let mut install = PgInstall::in_place(&self.pg_dir, &self.pg_user)?;
        if !install.is_usable() {
            install.stage(&StagingDir::open(dir)?)?;
        }
        Ok(install)
    }
}

/// A Postgres install, and the user who runs its programs.
#[derive(Debug, Clone)]
pub struct PgInstall {
    dir: PathBuf,
    /// This is `None` unless this process is root.
    user: Option<User>,
    extensions: ExtensionPaths,
    _copy: Option<Arc<RemoveOnDrop>>,
}

#[derive(Debug)]
struct RemoveOnDrop(StagingDir);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(self.0.path()) {
            tracing::warn!("cannot remove {}: {error}", self.0.path().display());
        }
    }
}

impl PgInstall {
    /// Opens an install for the user `FLINT_PG_USER`, or `nobody`, with the environment's
    /// [`ExtensionPaths`]. If that user cannot reach it, a copy is made, which is removed when the
    /// last clone is dropped. A service uses
    /// [`PgSettings::open`], whose copy is found again after a crash.
    pub fn open(pg_dir: impl AsRef<Path>) -> anyhow::Result<PgInstall> {
        let PgSettings { pg_dir, pg_user } = PgSettings::from_environment(pg_dir.as_ref());
        PgInstall::open_as(&pg_dir, &pg_user)?.with_extensions(ExtensionPaths::from_environment())
    }

    /// Does the same for another user. The name counts only if this process is root.
    pub fn open_as(pg_dir: &Path, user_name: &str) -> anyhow::Result<PgInstall> {
        let mut install = PgInstall::in_place(pg_dir, user_name)?;
        if !install.is_usable() {
            let copy = RemoveOnDrop(StagingDir::unlinked()?);
            install.stage(&copy.0)?;
            install._copy = Some(Arc::new(copy));
        }
        Ok(install)
    }

    fn in_place(pg_dir: &Path, user_name: &str) -> anyhow::Result<PgInstall> {
        ensure!(
            pg_dir.join("bin/postgres").is_file(),
            "{} is not a Postgres install: it has no bin/postgres",
            pg_dir.display()
        );
        let mut user = None;
        if geteuid().is_root() {
            let found = User::from_name(user_name)?.with_context(|| {
                format!("there is no user {user_name:?} to run Postgres; set FLINT_PG_USER")
            })?;
            ensure!(!found.uid.is_root(), "Postgres cannot run as {user_name:?}, who is root");
            user = Some(found);
        }
        let extensions = ExtensionPaths::default();
        Ok(PgInstall { dir: pg_dir.canonicalize()?, user, extensions, _copy: None })
    }

    /// The same install, with the operator's folders of extensions.
    pub fn with_extensions(self, extensions: ExtensionPaths) -> anyhow::Result<PgInstall> {
        extensions.check()?;
        for name in extensions.named() {
            let folder = Path::new(name);
            ensure!(
                self.can_enter(folder) && self.can_enter(&folder.canonicalize()?),
                "the Postgres user cannot reach the extension folder {name:?}"
            );
        }
        Ok(PgInstall { extensions, ..self })
    }

    pub fn extensions(&self) -> &ExtensionPaths {
        &self.extensions
    }

    /// Where the programs run from: the install, or its copy.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The same install for another user and group id. That counts only if this process is root.
    pub fn as_uid(&self, id: u32) -> PgInstall {
        let user = self.user.clone().map(|user| User { uid: id.into(), gid: id.into(), ..user });
        PgInstall { user, ..self.clone() }
    }

    /// The user and group id under which its programs run.
    pub fn ids(&self) -> (u32, u32) {
        let (uid, gid) = self.user.as_ref().map_or((geteuid(), getegid()), |it| (it.uid, it.gid));
        (uid.as_raw(), gid.as_raw())
    }

    /// A command for `bin/PROGRAM`, as the Postgres user without supplementary
    /// groups, in `/`, with nothing of this process's environment.
    pub fn command(&self, program: &str) -> Command {
        self.host_command(self.dir.join("bin").join(program))
    }

    /// Does the same for a program that need not be in the install.
    pub fn host_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").current_dir("/");
        if let Some(user) = &self.user {
            // Given a uid, the standard library also clears the supplementary groups.
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    /// Makes the Postgres user the owner of a file, or of a folder and all that is in it.
    ///
    /// A folder changes hands after its contents, so one of mode 0700 cannot
    /// be tampered with on the way. Links are not followed.
    pub fn hand_over(&self, path: &Path) -> io::Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        for entry in WalkDir::new(path).follow_root_links(false).contents_first(true) {
            lchown(entry?.path(), Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
        }
        Ok(())
    }

    /// A folder for Postgres's data directories that the Postgres user can
    /// reach: `dir/name` if possible, and otherwise `name` in the [`StagingDir`] of `dir`.
    ///
    /// The caller has `dir` locked. The folder stays ours: [`hand_over`](Self::hand_over) what goes in it.
    pub fn work_dir(&self, dir: &Path, name: &str) -> anyhow::Result<PathBuf> {
        let dir = dir.canonicalize().with_context(|| format!("cannot find {}", dir.display()))?;
        // A staging directory in use stays in use: processes may be running in it.
        let path = match StagingDir::find(&dir).map(|staging| staging.path().join(name)) {
            Some(path) if path.exists() => path,
            _ if self.can_enter(&dir) => dir.join(name),
            _ => StagingDir::open(&dir)?.path().join(name),
        };
        fs::create_dir_all(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o711)))
            .with_context(|| format!("cannot create {}", path.display()))?;
        Ok(path)
    }

    fn allows(&self, path: &Path, wanted: u32) -> bool {
        let Some(user) = &self.user else { return true };
        fs::metadata(path).is_ok_and(|found| {
            let shift = match (found.uid(), found.gid()) {
                (uid, _) if uid == user.uid.as_raw() => 6,
                (_, gid) if gid == user.gid.as_raw() => 3,
                _ => 0,
            };
            (found.mode() >> shift) & wanted == wanted
        })
    }

    fn can_enter(&self, canonical: &Path) -> bool {
        canonical.ancestors().all(|folder| self.allows(folder, ENTER))
    }

    fn is_usable(&self) -> bool {
        self.can_enter(&self.dir.join("bin"))
            && self.allows(&self.dir.join("bin/postgres"), READ | ENTER)
    }

    /// Switches to a copy in `staging`. The copy's name comes from the install's
    /// files, so a rebuilt install gets a new one and running programs keep theirs.
    fn stage(&mut self, staging: &StagingDir) -> anyhow::Result<()> {
        let stage = || -> io::Result<PathBuf> {
            let files = list(&self.dir)?;
            let mut key = DefaultHasher::new();
            for (path, found) in &files {
                (path, found.len(), found.modified()?, found.mode()).hash(&mut key);
            }
            let copy = staging.path().join(format!("pgsql-{:016x}", key.finish()));
            if !files.iter().all(|(path, _)| copy.join(path).exists()) {
                let draft = staging.path().join("pgsql-draft");
                missing_is_fine(fs::remove_dir_all(&draft))?;
                for (path, found) in &files {
                    copy_readable(&self.dir.join(path), found, &draft.join(path))?;
                }
                missing_is_fine(fs::remove_dir_all(&copy))?;
                fs::rename(&draft, &copy)?;
            }
            Ok(copy)
        };
        self.dir = stage().with_context(|| {
            format!("cannot copy {} to {}", self.dir.display(), staging.path().display())
        })?;
        ensure!(self.is_usable(), "the Postgres user cannot reach {}", self.dir.display());
        Ok(())
    }
}

/// Lists what a running Postgres needs under `root`, parents first, following links.
fn list(root: &Path) -> walkdir::Result<Vec<(PathBuf, Metadata)>> {
    let all = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    let needed = all.filter_entry(|entry| entry.depth() != 1 || entry.file_name() != "include");
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    needed.map(|entry| entry.and_then(|it| Ok((relative(it.path()), it.metadata()?)))).collect()
}

fn copy_readable(from: &Path, found: &Metadata, to: &Path) -> io::Result<()> {
    let mode = if found.mode() & 0o100 != 0 { 0o755 } else { 0o644 };
    if found.is_dir() {
        fs::create_dir(to)?;
    } else if found.mode() & 0o7777 == mode && fs::hard_link(from.canonicalize()?, to).is_ok() {
        return Ok(());
    } else {
        fs::copy(from, to)?;
    }
    fs::set_permissions(to, Permissions::from_mode(mode))
}
