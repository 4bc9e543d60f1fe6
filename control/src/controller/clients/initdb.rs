//! Running initdb, whose result is the template that new tenants share.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use flint_control::data_dir;
use flint_host::PgInstall;
use flint_host::process::die_with_parent;

#[derive(Clone)]
pub struct Initdb {
    postgres: PgInstall,
    scratch: PathBuf,
    /// The file that describes the template.
    pub note: PathBuf,
}

impl Initdb {
    /// Also removes what a killed controller left of an initdb.
    pub fn new(postgres: PgInstall, dir: &Path) -> anyhow::Result<Initdb> {
        let scratch = postgres.work_dir(dir, "initdb")?;
        for entry in fs::read_dir(&scratch)? {
            discard(&entry?.path());
        }
        Ok(Initdb { postgres, scratch, note: dir.join("template") })
    }

    /// This changes when initdb's result can: with Postgres, or with the libraries whose collations
    /// it records.
    pub fn fingerprint(&self) -> Vec<Option<SystemTime>> {
        let files = [self.postgres.dir().join("bin/postgres"), "/etc/ld.so.cache".into()];
        files.map(|path| fs::metadata(path).and_then(|file| file.modified()).ok()).into()
    }

    /// Blocks, and returns the tar of a new cluster whose superuser has no password.
    pub fn run(&self) -> anyhow::Result<Vec<u8>> {
        let work = self.scratch.join(flint_host::random_hex(8));
        DirBuilder::new().mode(0o700).create(&work).context("cannot make a folder for initdb")?;
        let state = self.run_in(&work);
        discard(&work);
        state
    }

    fn run_in(&self, work: &Path) -> anyhow::Result<Vec<u8>> {
        let data = work.join("data");
        self.postgres.hand_over(work)?;
        let mut initdb = self.postgres.command("initdb");
        initdb.args(["--username=postgres", "--auth=reject", "--data-checksums"]);
        initdb.args(["--encoding=UTF8", "--locale=C.UTF-8", "--no-sync", "--no-instructions"]);
        initdb.arg("--pgdata").arg(&data);
        // Without TZ, initdb reads every time zone file to guess the machine's.
        run(initdb.env("TZ", "UTC").stdin(Stdio::null()))?;
        // The last checkpoint then begins a segment, so each tenant's WAL starts with it alone.
        fs::write(work.join("input"), "SELECT pg_switch_wal()\n")?;
        let mut postgres = self.postgres.command("postgres");
        postgres
            .args(["--single", "-F", "-c", "exit_on_error=on", "-D"])
            .arg(&data)
            .arg("template1");
        run(postgres.stdin(File::open(work.join("input"))?))?;
        let mut tar = Vec::new();
        data_dir::write_tar(&data, &mut tar)?;
        Ok(tar)
    }
}

fn run(command: &mut Command) -> anyhow::Result<()> {
    let output = die_with_parent(command).output().context("cannot run initdb")?;
    ensure!(output.status.success(), "initdb failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn discard(path: &Path) {
    if let Err(error) = fs::remove_dir_all(path) {
        tracing::info!("{} stays until the controller's next start: {error}", path.display());
    }
}
