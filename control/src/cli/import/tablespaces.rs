//! Keeping the copy's recovery away from the source's tablespaces.
//!
//! The copy has every tablespace in place, as a folder in `pg_tblspc`. But replay of a
//! `CREATE TABLESPACE` would make a link to the folder that the record names, and write there. So
//! those records are changed in the copy, to create their tablespaces in place too.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_pg::wal::{WAL_PAGE_SIZE, tablespace_creations};
use flint_pg::{Lsn, Oid};

pub const FOLDER: &str = "pg_tblspc";
const PAGE_BYTES: u64 = WAL_PAGE_SIZE as u64;

/// The creations of tablespaces in a data directory's WAL.
#[derive(Default)]
pub struct Creations {
    found: Vec<(Lsn, Oid)>,
    /// Each has a file's path in the data directory, an offset, and the new byte.
    edits: Vec<(PathBuf, u64, u8)>,
}

impl Creations {
    pub fn find(dir: &Path) -> anyhow::Result<Creations> {
        // Several timelines can have a file for one segment.
        let mut segments = BTreeMap::<String, Vec<PathBuf>>::new();
        for entry in fs::read_dir(dir.join("pg_wal")).context("cannot list pg_wal")? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name.len() == 24 && name.bytes().all(|it| it.is_ascii_hexdigit()) {
                segments.entry(name[8..].into()).or_default().push(Path::new("pg_wal").join(name));
            }
        }
        let (segments, mut all) = (Vec::from_iter(segments.into_values()), Creations::default());
        for (index, files) in segments.iter().enumerate() {
            // The checksum tells which file, if any, has the rest of a record.
            let following = segments.get(index + 1).unwrap_or(files);
            for file in files {
                all.scan(dir, file, following)
                    .with_context(|| format!("cannot read {}", file.display()))?;
            }
        }
        Ok(all)
    }

    fn scan(&mut self, dir: &Path, path: &Path, following: &[PathBuf]) -> anyhow::Result<()> {
        let file = File::open(dir.join(path))?;
        let (mut page, mut next) = ([0; WAL_PAGE_SIZE], [0; WAL_PAGE_SIZE]);
        let pages = file.metadata()?.len() / PAGE_BYTES;
        for number in 0..pages {
            let offset = number * PAGE_BYTES;
            file.read_exact_at(&mut page, offset)?;
            let mut note = |next: &_, next_path: &Path, next_offset| {
                for creation in tablespace_creations(&page, next) {
                    self.found.push((creation.lsn, creation.tablespace));
                    self.edits.extend(creation.edits.into_iter().map(|(at, byte)| {
                        match at as u64 {
                            at @ ..PAGE_BYTES => (path.to_owned(), offset + at, byte),
                            at => (next_path.to_owned(), next_offset + at - PAGE_BYTES, byte),
                        }
                    }));
                }
            };
            if number + 1 < pages {
                file.read_exact_at(&mut next, offset + PAGE_BYTES)?;
                note(&next, path, offset + PAGE_BYTES);
                continue;
            }
            for other in following {
                // A file that is too short continues no record.
                next.fill(0);
                File::open(dir.join(other))?.read_at(&mut next, 0)?;
                note(&next, other, 0);
            }
        }
        Ok(())
    }

    /// Whether replay from `start` makes the whole tablespace that has this name in [`FOLDER`].
    pub fn rebuilds(&self, name: &str, start: Lsn) -> bool {
        self.found.iter().any(|(lsn, tablespace)| *lsn >= start && tablespace.to_string() == name)
    }

    /// Changes the records in `copy`, which has the same WAL.
    pub fn make_in_place(&self, copy: &Path) -> anyhow::Result<()> {
        for (path, offset, byte) in &self.edits {
            File::options().write(true).open(copy.join(path))?.write_all_at(&[*byte], *offset)?;
        }
        Ok(())
    }
}
