//! Reading a tar of a data directory, in one pass and in any order of entries.
//!
//! The order matters only for an unlogged relation. Its rows are kept if its init fork comes first.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use flint_pg::control::DbState;
use flint_pg::files::tablespace_version;
use flint_pg::slru::{self, PAGES_PER_SEGMENT, Slru};
use flint_pg::wal::{Prepare, SEGMENT_SIZE, TIMELINE, parse_segment_file_name, segment_file_name};
use flint_pg::{
    BLOCKS_PER_FILE, BlockNumber, BlockTag, ControlFile, Fork, Lsn, MAJOR_VERSION, Oid, PAGE_SIZE,
    RelFileLocator, files, page,
};
use flint_proto::kept::CHUNK_BLOCKS;

use super::error::FirstStateError::{self, Invalid};
use crate::slru::kind_of;
use crate::state::{Folder, FolderFiles, Relation};
use crate::store::Key;

/// This length exceeds that of a checkpoint record with a page header.
const CHECKPOINT_BYTES_MAX: u64 = 512;
/// The tar's reader keeps long names and other extended headers in memory.
const HEADER_BYTES_MAX: u64 = 1 << 20;
/// What is noted of one file or folder takes about this much memory.
const ITEM_BYTES: u64 = 256;
const TAR_BLOCK_BYTES: u64 = 512;

/// All that is in a data directory, except for pages.
#[derive(Default)]
pub struct Contents {
    pub relations: BTreeMap<RelFileLocator, Relation>,
    /// The unlogged relations whose rows are kept.
    pub unlogged: BTreeSet<RelFileLocator>,
    pub folders: BTreeMap<Folder, FolderFiles>,
    pub tablespaces: BTreeSet<Oid>,
    pub prepared: Vec<Prepare>,
    pub origins: Vec<(u16, Lsn)>,
    /// The WAL that was asked for, by segment number.
    pub checkpoint_wal: BTreeMap<u64, Vec<u8>>,
    segments: BTreeSet<u64>,
    /// The blocks read of each fork. They are fewer than its size if a file is missing or short.
    blocks_seen: BTreeMap<(RelFileLocator, Fork), u64>,
    version: Option<String>,
    control_file: Option<Vec<u8>>,
    /// Damage is reported last, because another version or a lack of checksums explains it better.
    first_damage: Option<String>,
}

/// What a path in a data directory holds.
#[derive(Debug, PartialEq, Eq)]
enum Item {
    Version,
    Control,
    Wal(u64),
    Slru(Slru, u64),
    Prepared,
    Origins,
    Tablespace(Oid),
    Folder(Folder),
    FolderVersion(Folder),
    RelationMap(Folder),
    Relation { rel: RelFileLocator, fork: Fork, first: BlockNumber },
}

/// Reads the tar to its end and checks it. `on_page` gets each page of a relation
/// or an SLRU, or each chunk of an unlogged relation, and `on_hold` the memory that each
/// file adds. With `checkpoint`, the WAL at that LSN is kept.
pub fn read(
    tar: impl Read,
    checkpoint: Option<Lsn>,
    held_bytes_max: usize,
    mut on_hold: impl FnMut(usize) -> Result<(), FirstStateError>,
    mut on_page: impl FnMut(Key, Bytes) -> Result<(), FirstStateError>,
) -> Result<(ControlFile, Contents), FirstStateError> {
    let mut contents = Contents::default();
    let (allowance, mut held) = (Cell::new(HEADER_BYTES_MAX), 0u64);
    let mut archive = tar::Archive::new(Limited { source: tar, allowance: &allowance });
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let Some(item) = classify(&path) else {
            skip_rest(&mut entry, &path, &allowance)?;
            continue;
        };
        // A small file is copied as it is parsed and stored.
        let whole_bytes = if item.is_read_whole() { entry.size().saturating_mul(4) } else { 0 };
        held = held.saturating_add(whole_bytes).saturating_add(ITEM_BYTES);
        if held > held_bytes_max as u64 {
            return Err(Invalid(format!(
                "with {path}, its list of files and its small files take more than {} MB; \
                 restart the page server with a higher --memory-mb",
                held_bytes_max >> 20
            )));
        }
        on_hold((whole_bytes + ITEM_BYTES) as usize)?;
        let kind = entry.header().entry_type();
        let right_kind = match item {
            Item::Tablespace(_) | Item::Folder(_) => kind.is_dir(),
            _ => kind.is_file() || kind.is_gnu_sparse(),
        };
        if !right_kind {
            return Err(Invalid(format!(
                "{path} is a link or a special file; all data must be inside the directory"
            )));
        }
        allowance.set(u64::MAX);
        contents.add(item, &path, entry.size(), &mut entry, checkpoint, &mut on_page)?;
        skip_rest(&mut entry, &path, &allowance)?;
    }
    allowance.set(u64::MAX);
    // A tar ends with two empty blocks, and the reader stops after the first or at a cut.
    if io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)? < TAR_BLOCK_BYTES {
        return Err(Invalid("the tar is cut short".into()));
    }
    Ok((contents.check().map_err(|flaw| Invalid(flaw.to_string()))?, contents))
}

/// Reads to the entry's end, so that only headers come before the next one.
fn skip_rest(
    entry: &mut tar::Entry<'_, impl Read>,
    path: &str,
    allowance: &Cell<u64>,
) -> Result<(), FirstStateError> {
    let file_bytes_max = u64::from(BLOCKS_PER_FILE) * PAGE_SIZE as u64;
    if entry.header().entry_type().is_gnu_sparse() && entry.size() > file_bytes_max {
        return Err(Invalid(format!("{path} is a sparse file of {} bytes", entry.size())));
    }
    allowance.set(u64::MAX);
    io::copy(entry, &mut io::sink()).map_err(unreadable)?;
    allowance.set(HEADER_BYTES_MAX);
    Ok(())
}

/// A reader that fails once it has used up an allowance, which its owner can renew.
struct Limited<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a file's headers are too long"))?);
        Ok(length)
    }
}

impl Item {
    fn is_read_whole(&self) -> bool {
        use Item::{Control, Origins, Prepared, RelationMap, Version};
        matches!(self, Version | Control | Prepared | Origins | RelationMap(_))
    }
}

fn unreadable(error: io::Error) -> FirstStateError {
    Invalid(format!("cannot read the tar: {error}"))
}

impl Contents {
    fn add(
        &mut self,
        item: Item,
        path: &str,
        length: u64,
        file: &mut impl Read,
        checkpoint: Option<Lsn>,
        on_page: &mut impl FnMut(Key, Bytes) -> Result<(), FirstStateError>,
    ) -> Result<(), FirstStateError> {
        let mut whole = || read_bytes(file, length);
        match item {
            Item::Version => self.version = Some(String::from_utf8_lossy(&whole()?).trim().into()),
            Item::Control => self.control_file = Some(whole()?),
            Item::Prepared => match Prepare::from_file(whole()?.into()) {
                Ok(prepare) => self.prepared.push(prepare),
                Err(reason) => self.damage(format!("{path} is damaged: {reason}")),
            },
            Item::Origins => match files::parse_origins_file(&whole()?) {
                Some(origins) => self.origins = origins,
                None => self.damage(format!("{path} is damaged")),
            },
            Item::Tablespace(tablespace) => drop(self.tablespaces.insert(tablespace)),
            Item::Folder(folder) => drop(self.folders.entry(folder).or_default()),
            Item::FolderVersion(folder) => {
                self.folders.entry(folder).or_default().has_version = true
            }
            Item::RelationMap(folder) => {
                self.folders.entry(folder).or_default().relation_map = Some(whole()?.into());
            }
            Item::Wal(segment) => {
                self.segments.insert(segment);
                let Some(checkpoint) = checkpoint else { return Ok(()) };
                let start = Lsn::of_segment(segment);
                let from = checkpoint.saturating_sub(start);
                let to = (checkpoint + CHECKPOINT_BYTES_MAX).saturating_sub(start);
                let to = to.min(length).min(SEGMENT_SIZE as u64);
                if from < to {
                    io::copy(&mut file.take(from), &mut io::sink()).map_err(unreadable)?;
                    self.checkpoint_wal.insert(segment, read_bytes(file, to - from)?);
                }
            }
            Item::Slru(slru, segment) => {
                for index in 0..self.pages_in(path, length, PAGES_PER_SEGMENT) {
                    let key = Key::Slru(kind_of(slru), segment * PAGES_PER_SEGMENT + index);
                    on_page(key, read_bytes(file, PAGE_SIZE as u64)?.into())?;
                }
            }
            Item::Relation { rel, fork, first } => {
                let count =
                    self.pages_in(path, length, BLOCKS_PER_FILE.min(u32::MAX - first).into());
                let end = first + count as u32;
                if fork == Fork::Init && !self.relations.contains_key(&rel) {
                    self.unlogged.insert(rel);
                }
                *self.blocks_seen.entry((rel, fork)).or_default() += count;
                self.folders.entry(Folder::of(rel)).or_default();
                // Truncation leaves a fork's later files behind, empty.
                if first == 0 || count > 0 {
                    let relation = self.relations.entry(rel).or_default();
                    relation.resize(fork, relation.size(fork).unwrap_or(0).max(end));
                }
                let is_chunked = fork != Fork::Init && self.unlogged.contains(&rel);
                let step = if is_chunked { CHUNK_BLOCKS } else { 1 };
                for start in (first..end).step_by(step as usize) {
                    let pages =
                        read_bytes(file, u64::from(step.min(end - start)) * PAGE_SIZE as u64)?;
                    for (page, block) in pages.chunks(PAGE_SIZE).zip(start..end) {
                        // Reads set a fresh checksum, which would hide the damage for good.
                        if self.first_damage.is_none() && !page::verify(page, block) {
                            self.damage(format!("block {block} in {path} fails its checksum"));
                        }
                    }
                    let tag = BlockTag { rel, fork, block: start / step };
                    on_page(
                        if is_chunked { Key::Unlogged(tag) } else { Key::Page(tag) },
                        pages.into(),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn pages_in(&mut self, path: &str, length: u64, pages_max: u64) -> u64 {
        let pages = length / PAGE_SIZE as u64;
        if pages * PAGE_SIZE as u64 != length || pages > pages_max {
            self.damage(format!("{path} cannot have {length} bytes"));
        }
        pages.min(pages_max)
    }

    fn damage(&mut self, text: String) {
        self.first_damage.get_or_insert(text);
    }

    fn check(&self) -> anyhow::Result<ControlFile> {
        let version = self.version.as_ref().context("the tar has no PG_VERSION at its top")?;
        if *version != MAJOR_VERSION.to_string() {
            bail!("it is from PostgreSQL {version:.16}, and Flint runs {MAJOR_VERSION}");
        }
        let control = self.control_file.as_ref().context("it has no global/pg_control")?;
        let control = ControlFile::parse(control)?;
        let is_clean = control.state() == DbState::ShutDown;
        ensure!(is_clean, "it was not shut down cleanly; start its server and stop it again");
        let has_checksums = control.has_checksums();
        ensure!(has_checksums, "it has no data checksums; turn them on with pg_checksums");
        let timeline = control.checkpoint().timeline;
        ensure!(timeline == TIMELINE, "it is on timeline {timeline}, and Flint needs {TIMELINE}");
        let segment = control.checkpoint_lsn().segment_number();
        if !self.segments.contains(&segment) {
            let name = segment_file_name(segment);
            bail!("it lacks pg_wal/{name}, which has its shutdown checkpoint");
        }
        if let Some(damage) = &self.first_damage {
            bail!("{damage}");
        }
        for ((rel, fork), seen) in &self.blocks_seen {
            let size = self.relations.get(rel).and_then(|relation| relation.size(*fork));
            let is_whole = u64::from(size.unwrap_or(0)) == *seen;
            ensure!(is_whole, "a file of fork {fork} of relation {rel} is missing or short");
        }
        Ok(control)
    }
}

fn read_bytes(file: &mut impl Read, length: u64) -> Result<Vec<u8>, FirstStateError> {
    let mut bytes = vec![0; length as usize];
    file.read_exact(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// Returns `None` for what a first state leaves out: settings, statistics, slots, temporary files.
fn classify(path: &str) -> Option<Item> {
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let (tablespace, database, rest) = match parts[..] {
        ["PG_VERSION"] => return Some(Item::Version),
        ["global", "pg_control"] => return Some(Item::Control),
        ["pg_wal", name] => return parse_segment_file_name(name).map(Item::Wal),
        ["pg_twophase", name] => return u64::from_str_radix(name, 16).ok().map(|_| Item::Prepared),
        ["pg_tblspc", tablespace] => return oid(tablespace).map(Item::Tablespace),
        ["global", ref rest @ ..] => (Oid::GLOBAL_TABLESPACE, Oid::INVALID, rest),
        ["base", database, ref rest @ ..] => (Oid::DEFAULT_TABLESPACE, oid(database)?, rest),
        ["pg_tblspc", tablespace, version, database, ref rest @ ..]
            if version == tablespace_version() =>
        {
            (oid(tablespace)?, oid(database)?, rest)
        }
        _ if parts.join("/") == files::ORIGINS_PATH => return Some(Item::Origins),
        [ref folder @ .., name] => {
            let slru = Slru::ALL.into_iter().find(|slru| slru.folder() == folder.join("/"))?;
            let last = slru.page_of(u32::MAX) / PAGES_PER_SEGMENT;
            let segment = slru::parse_segment_file_name(name).filter(|segment| *segment <= last)?;
            return Some(Item::Slru(slru, segment));
        }
        [] => return None,
    };
    let folder = Folder { tablespace, database };
    match rest {
        [] => Some(Item::Folder(folder)),
        ["PG_VERSION"] => Some(Item::FolderVersion(folder)),
        ["pg_filenode.map"] => Some(Item::RelationMap(folder)),
        [name] => {
            let (name, file) = name.split_once('.').unwrap_or((name, "0"));
            let (relation, fork) = name.split_once('_').unwrap_or((name, Fork::Main.name()));
            Some(Item::Relation {
                rel: RelFileLocator { tablespace, database, relation: oid(relation)? },
                fork: Fork::from_name(fork)?,
                first: file.parse::<u32>().ok()?.checked_mul(BLOCKS_PER_FILE)?,
            })
        }
        _ => None,
    }
}

fn oid(name: &str) -> Option<Oid> {
    name.parse().ok().map(Oid::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tar_cannot_make_its_reader_hold_much() {
        let refusal = |files: &mut dyn Iterator<Item = (String, usize)>| {
            let mut tar = tar::Builder::new(Vec::new());
            for (path, length) in files {
                let mut header = tar::Header::new_gnu();
                header.set_size(length as u64);
                tar.append_data(&mut header, path, &vec![0; length][..]).unwrap();
            }
            let tar = tar.into_inner().unwrap();
            read(&tar[..], None, 100_000, |_| Ok(()), |_, _| Ok(()))
                .map(drop)
                .unwrap_err()
                .to_string()
        };
        let many = |name: &'static str, count, length| {
            (1..=count).map(move |number| (format!("base/{number}/{name}"), length))
        };
        assert!(refusal(&mut many("77", 1000, 0)).contains("--memory-mb"));
        assert!(refusal(&mut many("pg_filenode.map", 10, 10_000)).contains("--memory-mb"));
        assert!(refusal(&mut [("x".repeat(2 << 20), 0)].into_iter()).contains("too long"));
        assert!(refusal(&mut many("ignored", 2, 2 << 20)).contains("no PG_VERSION"));
    }

    #[test]
    fn paths_are_told_apart() {
        let relation = |tablespace, database, fork, first| {
            Some(Item::Relation { rel: RelFileLocator::new(tablespace, database, 77), fork, first })
        };
        assert_eq!(classify("./base/5/77"), relation(1663, 5, Fork::Main, 0));
        assert_eq!(classify("global/77_vm.2"), relation(1664, 0, Fork::Vm, 2 * BLOCKS_PER_FILE));
        let in_tablespace = format!("pg_tblspc/9/{}/5/77_init", tablespace_version());
        assert_eq!(classify(&in_tablespace), relation(9, 5, Fork::Init, 0));
        let members = Item::Slru(Slru::MultiXactMembers, 0x1000A);
        assert_eq!(classify("pg_multixact/members/1000A"), Some(members));
        for path in [
            "./",
            "base/5/t3_77",
            "base/5/77.40000",
            "base/5/pg_internal.init",
            "base/pgsql_tmp/77",
            "pg_tblspc/9/PG_17_202406281/5/77",
            "pg_subtrans/0000",
            "pg_xact/FFFF",
        ] {
            assert_eq!(classify(path), None, "{path}");
        }
    }
}
