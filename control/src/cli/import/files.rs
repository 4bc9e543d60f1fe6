//! Copying the files of a data directory that has no server.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flint_control::data_dir;
use flint_service::Shutdown;

use super::directory::CONTENTS;
use super::tablespaces;
use crate::meter::Meter;

const COPY_BUFFER_BYTES: usize = 1 << 20;

/// Lists what is to be copied, parents first. Of the links, it follows those of tablespaces and
/// those at the top, because `pg_wal` is often on another disk.
pub fn list(
    dir: &Path,
    major: u32,
    wants_tablespace: impl Fn(&str) -> bool,
) -> anyhow::Result<Vec<(PathBuf, Metadata)>> {
    let mut all = Vec::new();
    for name in CONTENTS.map(Path::new).into_iter().filter(|name| dir.join(name).exists()) {
        all.push((name.to_owned(), fs::metadata(dir.join(name))?));
        if name != tablespaces::FOLDER && dir.join(name).is_dir() {
            all.extend(data_dir::walk(dir, name)?);
        }
    }
    for name in names_in(&dir.join(tablespaces::FOLDER))? {
        if name.parse::<u32>().is_err() || !wants_tablespace(&name) {
            continue;
        }
        let tablespace = Path::new(tablespaces::FOLDER).join(name);
        // Clusters of other major versions can have folders in the same place.
        let own = names_in(&dir.join(&tablespace))?;
        let own = own.iter().find(|name| name.starts_with(&format!("PG_{major}_"))).with_context(
            || format!("tablespace {} has no folder for PostgreSQL {major}", tablespace.display()),
        )?;
        let own = tablespace.join(own);
        for folder in [&tablespace, &own] {
            all.push((folder.clone(), fs::metadata(dir.join(folder))?));
        }
        all.extend(data_dir::walk(dir, &own)?);
    }
    Ok(all)
}

pub fn names_in(folder: &Path) -> anyhow::Result<Vec<String>> {
    let list = || fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>();
    let entries = list().with_context(|| format!("cannot list {}", folder.display()))?;
    Ok(entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

pub fn copy(
    dir: &Path,
    listed: &[(PathBuf, Metadata)],
    data: &Path,
    interrupted: &Shutdown,
) -> anyhow::Result<()> {
    let mut builder = DirBuilder::new();
    builder.mode(0o700).create(data)?;
    let (meter, mut buffer) = (Meter::start("copying the files"), vec![0; COPY_BUFFER_BYTES]);
    meter.expect(listed.iter().filter(|(_, it)| it.is_file()).map(|(_, it)| it.len()).sum());
    for (path, metadata) in listed {
        if metadata.is_dir() {
            builder.create(data.join(path))?;
            continue;
        }
        ensure!(metadata.is_file(), "{} is a link or a special file", dir.join(path).display());
        let mut copy = || {
            let mut from = File::open(dir.join(path))?;
            let mut to = File::create_new(data.join(path))?;
            while let bytes @ 1.. = from.read(&mut buffer)? {
                ensure!(!interrupted.is_cancelled(), "interrupted");
                to.write_all(&buffer[..bytes])?;
                meter.add(bytes);
            }
            Ok(())
        };
        copy().with_context(|| format!("cannot copy {} to {}", path.display(), data.display()))?;
    }
    meter.finish();
    Ok(())
}
