//! The paths in a data directory, and the state files that Postgres reads at start.

use crate::layout::Scalar;
use crate::{CATALOG_VERSION, Fork, FullXid, Lsn, MAJOR_VERSION, Oid, RelFileLocator};

pub const ORIGINS_PATH: &str = "pg_logical/replorigin_checkpoint";
/// This number and the layout of an entry come from `origin.c`.
const ORIGINS_MAGIC: u32 = 0x1257_DADE;

/// The name of the folder that a tablespace has for this major version.
pub fn tablespace_version() -> String {
    format!("PG_{MAJOR_VERSION}_{CATALOG_VERSION}")
}

pub fn tablespace_path(tablespace: Oid) -> String {
    format!("pg_tblspc/{tablespace}/{}", tablespace_version())
}

pub fn database_path(tablespace: Oid, database: Oid) -> String {
    match tablespace {
        Oid::GLOBAL_TABLESPACE => "global".into(),
        Oid::DEFAULT_TABLESPACE => format!("base/{database}"),
        _ => format!("{}/{database}", tablespace_path(tablespace)),
    }
}

/// The path of a fork's first file.
pub fn fork_path(rel: RelFileLocator, fork: Fork) -> String {
    let suffix = if fork == Fork::Main { String::new() } else { format!("_{fork}") };
    format!("{}/{}{suffix}", database_path(rel.tablespace, rel.database), rel.relation)
}

pub fn two_phase_path(xid: FullXid) -> String {
    format!("pg_twophase/{:016X}", xid.get())
}

/// Builds the file of a prepared transaction from the state in its prepare record.
pub fn two_phase_file(state: &[u8]) -> Vec<u8> {
    with_crc(state.to_vec())
}

/// Builds the file of replication origins from each origin's id and remote LSN.
pub fn origins_file(origins: impl IntoIterator<Item = (u16, Lsn)>) -> Vec<u8> {
    let mut file = ORIGINS_MAGIC.to_ne_bytes().to_vec();
    for (id, lsn) in origins {
        file.extend(id.to_ne_bytes());
        file.extend([0; 6]);
        file.extend(lsn.get().to_ne_bytes());
    }
    with_crc(file)
}

/// Reads what [`origins_file`] wrote, or returns `None` if the file is damaged.
pub fn parse_origins_file(file: &[u8]) -> Option<Vec<(u16, Lsn)>> {
    let (body, crc) = file.split_last_chunk()?;
    let (entries, rest) = body.strip_prefix(&ORIGINS_MAGIC.to_ne_bytes())?.as_chunks::<16>();
    let entry = |entry: &[u8; 16]| (u16::read(entry), Lsn::new(u64::read(&entry[8..])));
    (rest.is_empty() && u32::from_ne_bytes(*crc) == crc32c::crc32c(body))
        .then(|| entries.iter().map(entry).collect())
}

fn with_crc(mut file: Vec<u8>) -> Vec<u8> {
    let crc = crc32c::crc32c(&file);
    file.extend(crc.to_ne_bytes());
    file
}
