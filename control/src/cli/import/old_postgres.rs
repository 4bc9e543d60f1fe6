//! Finding the programs of the source's major version, if that is older than Flint's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{bail, ensure};
use flint_host::PgInstall;
use flint_pg::MAJOR_VERSION;

const OLDEST_MAJOR: u32 = 14;
const PROGRAMS: [&str; 4] = ["postgres", "pg_controldata", "pg_ctl", "pg_resetwal"];

/// Returns the major version in a text such as "16.4 (Debian 16.4-1)", if it can be imported.
pub fn supported_major(version: &str) -> anyhow::Result<u32> {
    match major_of(version) {
        Some(major @ OLDEST_MAJOR..=MAJOR_VERSION) => Ok(major),
        _ => bail!(
            "the source is PostgreSQL {version:.16}, and Flint imports versions {OLDEST_MAJOR} to \
             {MAJOR_VERSION}; use pg_dump, or upgrade an older source first"
        ),
    }
}

fn major_of(version: &str) -> Option<u32> {
    version.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// Returns `None` if Flint's own programs are of that version.
pub fn find(major: u32, chosen: Option<&Path>) -> anyhow::Result<Option<PgInstall>> {
    if major == MAJOR_VERSION {
        return Ok(None);
    }
    let usual = [format!("/usr/lib/postgresql/{major}/bin"), format!("/usr/pgsql-{major}/bin")];
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders = usual.iter().map(PathBuf::from).chain(std::env::split_paths(&path));
    let found = match chosen {
        Some(folder) => {
            install_at(folder, major).or_else(|| install_at(&folder.join("bin"), major))
        }
        None => folders.find_map(|folder| install_at(&folder, major)),
    };
    let looked =
        chosen.map_or(format!("{} or PATH", usual.join(", ")), |it| it.display().to_string());
    ensure!(
        found.is_some(),
        "the source is PostgreSQL {major}, and its upgrade needs that version's server programs, \
         which are not in {looked}. Install them on this machine in one of these ways:\n  \
         apt install postgresql-{major}   # Debian and Ubuntu, with PostgreSQL's repository\n  \
         dnf install postgresql{major}-server postgresql{major}-contrib   # Red Hat, likewise\n  \
         micromamba create -p DIR -c conda-forge postgresql={major}   # then give --old-bindir DIR/bin"
    );
    found.map(PgInstall::open).transpose()
}

/// Returns the install's top folder. `folder` may have only a link to the program `postgres`.
fn install_at(folder: &Path, major: u32) -> Option<PathBuf> {
    let postgres = folder.join("postgres").canonicalize().ok()?;
    let output = Command::new(&postgres).arg("--version").output().ok()?;
    // It prints a line like "postgres (PostgreSQL) 16.4".
    let found = major_of(String::from_utf8_lossy(&output.stdout).split(' ').nth(2)?)?;
    let is_whole = PROGRAMS.iter().all(|program| postgres.with_file_name(program).exists());
    Some(postgres.parent()?.parent()?.to_owned()).filter(|_| found == major && is_whole)
}
