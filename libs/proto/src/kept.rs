//! The messages in which a primary logs what stock Postgres keeps only in its data directory.
//!
//! Each is the body of a logical message that belongs to no database. SQL cannot write one,
//! because `pg_logical_emit_message` names the session's database, and no slot decodes one.
//! `docs/protocols.md` has the layouts, and `compute/extension/kept.c` writes them.

use bytes::{Buf, Bytes, TryGetError};
use flint_pg::{BlockNumber, BlockTag, Fork, Lsn, Oid, RelFileLocator};
use serde::{Deserialize, Serialize};

pub const PREFIX: &[u8] = b"flint";
/// In a primary's start bundle, the names of the files with this state have this prefix.
pub const FILE_PREFIX: &str = "flint_kept_";
/// The file of every start bundle with the changes of `ALTER SYSTEM`, as JSON.
pub const SETTINGS_FILE: &str = "flint_altered";
/// An unlogged relation is kept in chunks of this many blocks.
pub const CHUNK_BLOCKS: BlockNumber = 128;

const VERSION: u8 = 1;
const NAME_BYTES: usize = 64;

/// One logged message. Where a variant has `Bytes`, only the primary understands them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    SlotSaved(String, Slot),
    SlotDropped(String),
    /// A setting's name and its new value, which is `None` for a reset.
    Setting(String, Option<String>),
    /// A full set of statistics, which replaces all earlier ones.
    Statistics(Bytes),
    StatisticsChanged(Bytes),
    /// One chunk of an unlogged relation. The tag's block is the chunk's number.
    UnloggedChunk(BlockTag, Bytes),
    /// The last message before a shutdown checkpoint.
    CleanStop(Vec<Unlogged>, Bytes),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The oldest WAL that the slot needs, or `None` if it needs none.
    pub restart_lsn: Option<Lsn>,
    /// A slot that is not persistent ends with its primary.
    pub is_persistent: bool,
    pub body: Bytes,
}

/// An unlogged relation at a clean stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unlogged {
    pub rel: RelFileLocator,
    /// The sizes in blocks, by fork number. The init fork is logged, and is not among them.
    pub sizes: [BlockNumber; 3],
}

impl Unlogged {
    /// The body of a clean stop that leaves only these relations, and the next fake LSN.
    pub fn clean_stop(relations: &[Unlogged], fake_lsn: u64) -> Bytes {
        let words = relations.iter().flat_map(|Unlogged { rel, sizes }| {
            [rel.tablespace, rel.database, rel.relation].map(Oid::get).into_iter().chain(*sizes)
        });
        let words = [relations.len() as u32].into_iter().chain(words);
        words.flat_map(u32::to_le_bytes).chain(fake_lsn.to_le_bytes()).collect()
    }

    pub fn has_chunk(&self, fork: Fork, chunk: u32) -> bool {
        let size = self.sizes.get(usize::from(fork.number()));
        size.is_some_and(|size| chunk < size.div_ceil(CHUNK_BLOCKS))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error("the primary's message has version {0}, and this build reads version {VERSION}")]
    Version(u8),
    #[error("the primary's message is damaged: {0}")]
    Damaged(&'static str),
}

impl From<TryGetError> for MessageError {
    fn from(_: TryGetError) -> MessageError {
        MessageError::Damaged("it is cut short")
    }
}

impl Message {
    pub fn decode(mut rest: Bytes) -> Result<Message, MessageError> {
        let (version, kind) = (rest.try_get_u8()?, rest.try_get_u8()?);
        if version != VERSION {
            return Err(MessageError::Version(version));
        }
        let body = rest.clone();
        Ok(match kind {
            b'S' => {
                let (name, lsn) = (get_name(&mut rest)?, rest.try_get_u64_le()?);
                let restart_lsn = (lsn != 0).then(|| Lsn::new(lsn));
                let is_persistent = rest.try_get_u32_le()? != 0;
                Message::SlotSaved(name, Slot { restart_lsn, is_persistent, body })
            }
            b'D' => Message::SlotDropped(get_name(&mut rest)?),
            b'C' => {
                let text = String::from_utf8_lossy(&body);
                match text.split_once('=') {
                    Some((name, value)) => Message::Setting(name.into(), Some(value.into())),
                    None => Message::Setting(text.into_owned(), None),
                }
            }
            b'T' => Message::Statistics(body),
            b't' => Message::StatisticsChanged(body),
            b'U' => {
                let (rel, fork) = (get_relation(&mut rest)?, rest.try_get_u32_le()?);
                let fork = u8::try_from(fork).ok().and_then(Fork::from_number);
                let fork = fork.ok_or(MessageError::Damaged("its fork is unknown"))?;
                Message::UnloggedChunk(BlockTag { rel, fork, block: rest.try_get_u32_le()? }, rest)
            }
            b'E' => {
                let relations = (0..rest.try_get_u32_le()?).map(|_| {
                    let rel = get_relation(&mut rest)?;
                    let mut size = || rest.try_get_u32_le();
                    Ok(Unlogged { rel, sizes: [size()?, size()?, size()?] })
                });
                Message::CleanStop(relations.collect::<Result<_, TryGetError>>()?, body)
            }
            _ => return Err(MessageError::Damaged("its kind is unknown")),
        })
    }
}

fn get_name(bytes: &mut Bytes) -> Result<String, TryGetError> {
    let mut name = [0; NAME_BYTES];
    bytes.try_copy_to_slice(&mut name)?;
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
}

pub(crate) fn get_relation(bytes: &mut Bytes) -> Result<RelFileLocator, TryGetError> {
    let mut oid = || bytes.try_get_u32_le();
    Ok(RelFileLocator::new(oid()?, oid()?, oid()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(parts: &[&[u8]]) -> Result<Message, String> {
        Message::decode(parts.concat().into()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_value_may_be_empty_or_have_equals_signs() {
        let setting = |value: Option<&str>| Ok(Message::Setting("a".into(), value.map(Into::into)));
        assert_eq!(decode(&[b"\x01Ca=b=c"]), setting(Some("b=c")));
        assert_eq!(decode(&[b"\x01Ca="]), setting(Some("")));
        assert_eq!(decode(&[b"\x01Ca"]), setting(None));
    }

    #[test]
    fn a_newer_or_damaged_message_is_refused() {
        let newer = decode(&[b"\x02Ca"]).unwrap_err();
        assert!(newer.contains("has version 2, and this build reads version 1"));
        assert!(decode(&[b"\x01?"]).unwrap_err().contains("kind is unknown"));
        assert!(decode(&[b"\x01E", &u32::MAX.to_le_bytes()]).unwrap_err().contains("cut short"));
    }
}
