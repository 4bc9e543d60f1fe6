//! The first state of a new, empty tenant.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use flint_control::data_dir;
use flint_host::PgInstall;
use flint_host::process::die_with_parent;

#[derive(Clone)]
pub struct Initdb {
    postgres: PgInstall,
    scratch: PathBuf,
}

impl Initdb {
    /// Also removes what a killed controller left of an initdb.
    pub fn new(postgres: PgInstall, dir: &Path) -> anyhow::Result<Initdb> {
        let scratch = postgres.work_dir(dir, "initdb")?;
        for entry in fs::read_dir(&scratch)? {
            discard(&entry?.path());
        }
        Ok(Initdb { postgres, scratch })
    }

    /// Blocks, and returns the tar of a new cluster whose superuser has this password.
    pub fn run(&self, password: &str) -> anyhow::Result<Vec<u8>> {
        let work = self.scratch.join(flint_host::random_hex(8));
        DirBuilder::new().mode(0o700).create(&work).context("cannot make a folder for initdb")?;
        let state = self.run_in(&work, password);
        discard(&work);
        state
    }

    fn run_in(&self, work: &Path, password: &str) -> anyhow::Result<Vec<u8>> {
        let (data, password_file) = (work.join("data"), work.join("password"));
        fs::write(&password_file, password)?;
        self.postgres.hand_over(work)?;
        let mut initdb = self.postgres.command("initdb");
        initdb.args(["--username=postgres", "--auth=scram-sha-256", "--data-checksums"]);
        initdb.args(["--encoding=UTF8", "--locale=C.UTF-8", "--no-sync", "--no-instructions"]);
        initdb.arg("--pwfile").arg(&password_file).arg("--pgdata").arg(&data);
        // Without TZ, initdb reads every time zone file to guess the machine's.
        initdb.env("TZ", "UTC").stdin(Stdio::null());
        let output = die_with_parent(&mut initdb).output().context("cannot run initdb")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "initdb failed: {complaint}");
        let mut tar = Vec::new();
        data_dir::write_tar(&data, &mut tar)?;
        Ok(tar)
    }
}

fn discard(path: &Path) {
    if let Err(error) = fs::remove_dir_all(path) {
        tracing::info!("{} stays until the controller's next start: {error}", path.display());
    }
}
