//! Finding the programs that were installed beside this one.

use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::PgSettings;

pub struct Install {
    pub bin: PathBuf,
    pub pg_dir: PathBuf,
}

impl Install {
    /// Looks beside the executable, and then beside the link that it was run through.
    pub fn find() -> anyhow::Result<Install> {
        let executable = std::env::current_exe().context("cannot find this program's path")?;
        let invoked = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        let invoked = match invoked.components().count() {
            1 => std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
                .map(|folder| folder.join(&invoked))
                .find(|path| path.is_file()),
            _ => Some(invoked),
        };
        let around = |program: &Path| {
            let bin = std::path::absolute(program).ok()?.parent()?.canonicalize().ok()?;
            let pg_dir = bin.parent()?.join("pgsql");
            pg_dir.join("bin/postgres").exists().then_some(Install { bin, pg_dir })
        };
        around(&executable).or_else(|| around(&invoked?)).with_context(|| {
            format!("cannot find Postgres in ../pgsql from {}", executable.display())
        })
    }

    /// If the Postgres user cannot reach the install, makes one copy for all the services of `dir`.
    pub fn for_postgres_user(self, dir: &Path) -> anyhow::Result<Install> {
        let settings = PgSettings::from_environment(&self.pg_dir);
        Ok(Install { pg_dir: settings.open(dir)?.dir().to_owned(), ..self })
    }
}
