//! Measuring what takes up the space in a data directory.
//!
//! The tenant controls the directory, and can change it during the walk. So each folder is opened
//! through its parent's descriptor, no link is followed, and the walk is bounded.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;

use nix::NixPath;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::libc;
use nix::sys::stat::{Mode, fstatat};

const ENTRIES_MAX: usize = 1_000_000;
/// Postgres's deepest file is like `pg_tblspc/OID/VERSION/pgsql_tmp/FILESET/FILE`.
const DEPTH_MAX: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Wal,
    Cache,
    TemporaryFiles,
    TemporaryTables,
    UnloggedTables,
    Decoding,
    HeldPages,
    Other,
    Deleted,
    Log,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::Wal => "WAL",
            Kind::Cache => "the local cache",
            Kind::TemporaryFiles => "temporary files",
            Kind::TemporaryTables => "temporary tables",
            Kind::UnloggedTables => "unlogged tables",
            Kind::Decoding => "files of logical decoding",
            Kind::HeldPages => "pages of open transactions",
            Kind::Other => "other files",
            Kind::Deleted => "deleted but open files",
            Kind::Log => "the log",
        }
    }

    /// The kind of an entry in a folder of this kind.
    fn of_entry(self, name: &[u8]) -> Kind {
        match (self, name) {
            (Kind::Other, b"pg_wal") => Kind::Wal,
            (Kind::Other, b"cache") => Kind::Cache,
            (Kind::Other, b"held") => Kind::HeldPages,
            (Kind::Other, b"pg_replslot" | b"pg_logical") => Kind::Decoding,
            (Kind::Other, b"base" | b"pg_tblspc") => Kind::UnloggedTables,
            (Kind::UnloggedTables, b"pgsql_tmp") => Kind::TemporaryFiles,
            (Kind::UnloggedTables, [b't', ..]) => Kind::TemporaryTables,
            _ => self,
        }
    }
}

/// Bytes by their kind.
#[derive(Debug, Default)]
pub struct Space {
    bytes: BTreeMap<Kind, u64>,
    /// A file of an unlogged relation is not empty. It may take no space yet, or no longer.
    pub has_unlogged_pages: bool,
}

impl Space {
    pub fn add(&mut self, kind: Kind, bytes: u64) {
        *self.bytes.entry(kind).or_default() += bytes;
    }

    pub fn of(&self, kind: Kind) -> u64 {
        self.bytes.get(&kind).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.bytes.values().sum()
    }

    /// What does not go away by itself. An idle session keeps a deleted WAL segment open for a while.
    pub fn firm(&self) -> u64 {
        self.total() - self.of(Kind::Wal) - self.of(Kind::Cache) - self.of(Kind::Deleted)
    }

    pub fn largest(&self) -> Option<(u64, Kind)> {
        self.bytes.iter().map(|(kind, bytes)| (*bytes, *kind)).max()
    }
}

/// Fails if the directory could hide something, with the end of a sentence that says how.
pub fn walk(dir: &Path) -> Result<Space, String> {
    let mut walk = Walk { space: Space::default(), entries: 0 };
    walk.folder(AT_FDCWD, dir, Kind::Other, 0).map(|()| walk.space)
}

struct Walk {
    space: Space,
    entries: usize,
}

impl Walk {
    fn folder(
        &mut self,
        parent: impl AsFd,
        name: &(impl NixPath + ?Sized),
        kind: Kind,
        depth: usize,
    ) -> Result<(), String> {
        if depth > DEPTH_MAX {
            return Err(format!("has folders more than {DEPTH_MAX} deep"));
        }
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let Some(mut folder) = readable(Dir::openat(parent, name, flags, Mode::empty()))? else {
            return Ok(());
        };
        let Ok(descriptor) = folder.as_fd().try_clone_to_owned() else { return Ok(()) };
        for entry in folder.iter().map_while(Result::ok) {
            let name = entry.file_name();
            if [c".", c".."].contains(&name) {
                continue;
            }
            self.entries += 1;
            if self.entries > ENTRIES_MAX {
                return Err(format!("has more than {ENTRIES_MAX} files"));
            }
            if let Some(found) = readable(fstatat(&descriptor, name, AtFlags::AT_SYMLINK_NOFOLLOW))?
            {
                let kind = kind.of_entry(name.to_bytes());
                self.space.add(kind, found.st_blocks as u64 * 512);
                if found.st_mode & libc::S_IFMT == libc::S_IFDIR {
                    self.folder(descriptor.as_fd(), name, kind, depth + 1)?;
                } else if kind == Kind::UnloggedTables && found.st_size > 0 {
                    // The names of the databases' other files begin with a letter.
                    let first = name.to_bytes().first();
                    self.space.has_unlogged_pages |= first.is_some_and(u8::is_ascii_digit);
                }
            }
        }
        Ok(())
    }
}

/// Files come and go during the walk, so most errors only leave an entry out.
fn readable<T>(outcome: nix::Result<T>) -> Result<Option<T>, String> {
    match outcome {
        Err(Errno::EACCES) => Err("has a folder that the agent may not read".to_owned()),
        outcome => Ok(outcome.ok()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_walk_sorts_files_follows_no_link_and_is_bounded() {
        let (dir, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let write = |path: std::path::PathBuf, megabytes: usize| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, vec![1; megabytes << 20]).unwrap();
        };
        write(dir.path().join("base/5/t3_16384"), 3);
        write(dir.path().join("flint/cache"), 2);
        write(outside.path().join("large"), 8);
        std::os::unix::fs::symlink(outside.path(), dir.path().join("pg_wal")).unwrap();
        let space = walk(dir.path()).unwrap();
        assert_eq!((space.total() >> 20, space.firm() >> 20), (5, 3));
        assert_eq!(space.largest(), Some((3 << 20, Kind::TemporaryTables)));

        write(dir.path().join("a/".repeat(DEPTH_MAX + 1)).join("hidden"), 0);
        assert_eq!(walk(dir.path()).unwrap_err(), "has folders more than 64 deep");
    }
}
