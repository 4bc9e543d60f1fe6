//! The format of one file of the Raft log: a header, records, and zeros.
//!
//! Records are written in groups, and a group is synced before the next is
//! written. So a crash can tear only the last group, in any of its sectors.
//! Each record says how much of the file was synced when it was written. A bad
//! record is therefore damage, not a torn tail, if a later one says that it
//! had been synced.

use anyhow::{Context, bail};
use bytes::Buf;
use flint_objects::stamp::Format;
use openraft::EntryPayload;
use serde::{Deserialize, Serialize};

use crate::branch::Command;
use crate::raft::{Entry, LogId, MemberId, MembershipV1, Vote, upgrade_membership};

/// Version 2 has the same header, and more kinds of records and commands.
const FORMAT: Format =
    Format::new("Raft log file", *b"FLRL").with_upgrades(&[|body| Ok(body.to_vec())]);
const HEAD_BYTES: usize = 16;
const ALIGNMENT: usize = 8;

/// A file's header, which has all that is needed to delete the files before it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub member: MemberId,
    pub sequence: u64,
    /// A random number in each record head's checksum, so that no WAL can pass for a record.
    pub salt: u64,
    /// The length of the file before this one.
    pub previous_length: u32,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    /// An entry in version 1, whose membership has no addresses. It is read as an `Entry`.
    EntryV1(LogId, EntryPayload<Command, MembershipV1>),
    Vote(Vote),
    /// The entries with this index and above are gone.
    Truncate(u64),
    /// The entries up to this one are gone.
    Purge(LogId),
    Entry(Entry),
}

fn decode(body: &[u8]) -> postcard::Result<Record> {
    let (log_id, payload) = match postcard::from_bytes(body)? {
        Record::EntryV1(log_id, payload) => (log_id, payload),
        record => return Ok(record),
    };
    let payload = match payload {
        EntryPayload::Blank => EntryPayload::Blank,
        EntryPayload::Normal(command) => EntryPayload::Normal(command),
        EntryPayload::Membership(old) => EntryPayload::Membership(upgrade_membership(&old)),
    };
    Ok(Record::Entry(Entry { log_id, payload }))
}

pub fn name(sequence: u64) -> String {
    format!("{sequence:016X}.log")
}

pub fn parse_name(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(".log")?, 16).ok()
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = FORMAT.encode(self);
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes
    }

    /// The header, and the offset of the first record.
    pub fn decode(file: &[u8]) -> anyhow::Result<(Header, usize)> {
        let (header, length) = FORMAT.decode(file)?;
        Ok((header, length.next_multiple_of(ALIGNMENT)))
    }
}

/// Records on their way to one place in a file.
pub struct Group {
    pub salt: u64,
    pub offset: u32,
    /// How much of the file is durable.
    pub synced: u32,
    pub bytes: Vec<u8>,
}

impl Group {
    pub fn end(&self) -> u32 {
        self.offset + self.bytes.len() as u32
    }

    /// Adds a record. `None` is a seal, whose only use is to say how much was synced.
    pub fn push(&mut self, record: Option<&Record>) {
        let (offset, head) = (self.end(), self.bytes.len());
        self.bytes.resize(head + HEAD_BYTES, 0);
        if let Some(record) = record {
            postcard::to_io(record, &mut self.bytes).expect("writing to memory cannot fail");
        }
        let body = &self.bytes[head + HEAD_BYTES..];
        let fields = [body.len() as u32, self.synced, crc32c::crc32c(body)].map(u32::to_le_bytes);
        let checksum = head_checksum(self.salt, offset, fields.as_flattened());
        self.bytes[head..][..12].copy_from_slice(fields.as_flattened());
        self.bytes[head + 12..][..4].copy_from_slice(&checksum.to_le_bytes());
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
    }
}

fn head_checksum(salt: u64, offset: u32, fields: &[u8]) -> u32 {
    let mut all = [0; 24];
    all[..8].copy_from_slice(&salt.to_le_bytes());
    all[8..12].copy_from_slice(&offset.to_le_bytes());
    all[12..].copy_from_slice(fields);
    crc32c::crc32c(&all)
}

struct Head {
    length: usize,
    synced: u32,
    body_checksum: u32,
}

fn read_head(salt: u64, offset: u32, bytes: &[u8]) -> Option<Head> {
    let mut head = bytes.get(..HEAD_BYTES).filter(|head| **head != [0; HEAD_BYTES])?;
    let expected = head_checksum(salt, offset, &head[..12]);
    let (length, synced) = (head.get_u32_le() as usize, head.get_u32_le());
    let body_checksum = head.get_u32_le();
    (head.get_u32_le() == expected).then_some(Head { length, synced, body_checksum })
}

/// The body of the record that `bytes` start with, and the record's padded length.
fn read_body(salt: u64, offset: u32, bytes: &[u8]) -> Option<(&[u8], usize)> {
    let head = read_head(salt, offset, bytes)?;
    let length = (HEAD_BYTES + head.length).next_multiple_of(ALIGNMENT);
    let body = &bytes.get(..length)?[HEAD_BYTES..][..head.length];
    (crc32c::crc32c(body) == head.body_checksum).then_some((body, length))
}

/// Decodes the record that was read from `offset`.
pub fn read_record(salt: u64, offset: u32, bytes: &[u8]) -> Option<Record> {
    decode(read_body(salt, offset, bytes)?.0).ok()
}

/// Visits each record from `start` with its offset and length, and returns where the good ones end.
pub fn scan(
    salt: u64,
    file: &[u8],
    start: usize,
    mut visit: impl FnMut(Record, u32, u32),
) -> anyhow::Result<u32> {
    let rest = |offset: usize| file.get(offset..).unwrap_or_default();
    let mut end = start;
    while let Some((body, length)) = read_body(salt, end as u32, rest(end)) {
        if !body.is_empty() {
            let record = decode(body)
                .with_context(|| format!("the record at byte {end} cannot be decoded"))?;
            visit(record, end as u32, length as u32);
        }
        end += length;
    }
    for later in (end..file.len()).step_by(ALIGNMENT) {
        if read_head(salt, later as u32, rest(later)).is_some_and(|head| head.synced > end as u32) {
            bail!("the record at byte {end} is damaged, and it is not a torn last write");
        }
    }
    Ok(end as u32)
}
