//! Pages of the commit log, the multixacts, the commit timestamps and the CSN log.
//!
//! A page's versions are [`Edit`]s, with the whole page in place of one every so
//! often. The CSN log's pages are numbered by full xid, so a wraparound never
//! meets an old entry. The others have Postgres's numbers, and its truncations.

use bytes::Bytes;
use flint_pg::slru::{self, MultiXactMember, Slru, XactStatus};
use flint_pg::{FullXid, Lsn, MultiXactId, PAGE_SIZE, Timestamp, Xid};
use flint_proto::page::SlruKind;
use serde::{Deserialize, Serialize};

use crate::state::{Cluster, IngestProgress, zero_page};
use crate::store::{Batch, Key, Result, StoreView, Version, decode, encode};

const CSNS_PER_PAGE: u64 = (PAGE_SIZE / size_of::<u64>()) as u64;
/// The most entries that a reader sets on top of a whole page.
const EDITED_ENTRIES_MAX: usize = 256;

pub fn kind_of(slru: Slru) -> SlruKind {
    match slru {
        Slru::Xact => SlruKind::Xact,
        Slru::MultiXactOffsets => SlruKind::MultiXactOffsets,
        Slru::MultiXactMembers => SlruKind::MultiXactMembers,
        Slru::CommitTs => SlruKind::CommitTs,
    }
}

/// The page of an xid, a multixact id or a member's offset.
pub fn key_of(slru: Slru, entry: u32) -> Key {
    Key::Slru(kind_of(slru), slru.page_of(entry))
}

pub fn csn_key_of(xid: FullXid) -> Key {
    Key::Slru(SlruKind::Csn, xid.get() / CSNS_PER_PAGE)
}

/// What one record does to one page.
#[derive(Serialize, Deserialize)]
pub enum Edit {
    Status(XactStatus, Vec<Xid>),
    Csn(Lsn, Vec<Xid>),
    CommitTs {
        time: Timestamp,
        origin: u16,
        xids: Vec<Xid>,
    },
    Offset(MultiXactId, u32),
    /// The members of a multixact, each with its offset.
    Members(Vec<(u32, MultiXactMember)>),
}

pub struct Page {
    /// The page's contents, or `None` if it does not exist.
    bytes: Option<Vec<u8>>,
    /// How many entries have been set since the page was last stored whole.
    edited_entries: usize,
    /// The LSN of the page's newest version when it was loaded.
    lsn: Lsn,
}

impl Page {
    pub const ABSENT: Page = Page { bytes: None, edited_entries: 0, lsn: Lsn::ZERO };

    pub fn load(view: &mut StoreView<'_>, key: Key) -> Result<Page> {
        let chain = view.chain(key)?;
        let mut page =
            Page { bytes: chain.base.map(Vec::from), edited_entries: 0, lsn: chain.newest };
        for (_, edit) in &chain.changes {
            page.apply(&decode(edit)?);
        }
        Ok(page)
    }

    pub fn zeroed(batch: &mut Batch, key: Key, lsn: Lsn) -> Page {
        let bytes = vec![0; PAGE_SIZE];
        batch.push(key, lsn, Version::Whole(bytes.clone().into()));
        Page { bytes: Some(bytes), edited_entries: 0, lsn }
    }

    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    pub fn exists(&self) -> bool {
        self.bytes.is_some()
    }

    /// Looks up a transaction. The page must be one of the commit log.
    pub fn status(&self, xid: Xid) -> XactStatus {
        self.bytes.as_ref().map_or(XactStatus::InProgress, |page| slru::xact_status(page, xid))
    }

    /// Applies an edit and adds it to the batch. The page is created if it does not exist.
    pub fn edit(&mut self, batch: &mut Batch, key: Key, lsn: Lsn, edit: &Edit) {
        self.apply(edit);
        let version = match &self.bytes {
            Some(bytes) if self.edited_entries > EDITED_ENTRIES_MAX => {
                self.edited_entries = 0;
                Version::Whole(Bytes::copy_from_slice(bytes))
            }
            _ => Version::Change(encode(edit)),
        };
        batch.push(key, lsn, version);
    }

    fn apply(&mut self, edit: &Edit) {
        let page = self.bytes.get_or_insert_with(|| vec![0; PAGE_SIZE]);
        self.edited_entries += match edit {
            Edit::Status(status, xids) => {
                xids.iter().for_each(|xid| slru::set_xact_status(page, *xid, *status));
                xids.len()
            }
            Edit::Csn(lsn, xids) => {
                let (entries, _) = page.as_chunks_mut();
                for xid in xids {
                    entries[xid.get() as usize % entries.len()] = lsn.get().to_le_bytes();
                }
                xids.len()
            }
            Edit::CommitTs { time, origin, xids } => {
                xids.iter().for_each(|xid| slru::set_commit_ts(page, *xid, *time, *origin));
                xids.len()
            }
            Edit::Offset(id, offset) => {
                slru::set_multixact_offset(page, *id, *offset);
                1
            }
            Edit::Members(members) => {
                members.iter().for_each(|(at, it)| slru::set_multixact_member(page, *at, *it));
                members.len()
            }
        };
    }
}

/// The page that a compute gets for one of Postgres's page numbers.
pub fn serve(view: &mut StoreView<'_>, kind: SlruKind, number: u64) -> Result<Option<Bytes>> {
    let key = if kind == SlruKind::Csn {
        let progress: IngestProgress = view.require(Key::Progress)?;
        // The page's last xid is used, because its first can be a special one, which has no epoch.
        let xid = number.wrapping_mul(CSNS_PER_PAGE) + (CSNS_PER_PAGE - 1);
        csn_key_of(progress.next_xid.widen(Xid::new(xid as u32)))
    } else {
        Key::Slru(kind, number)
    };
    Ok(match Page::load(view, key)?.bytes {
        Some(page) => Some(page.into()),
        None if kind == SlruKind::Csn || next_pages(view)?.contains(&key) => Some(zero_page()),
        None => None,
    })
}

/// The pages that hold the counters' next values. Postgres makes some of them
/// at start without a record, and then expects to find them.
pub fn next_pages(view: &mut StoreView<'_>) -> Result<Vec<Key>> {
    let next_xid = view.require::<IngestProgress>(Key::Progress)?.next_xid.xid().get();
    let Cluster { counters, settings, .. } = view.require(Key::Cluster)?;
    let mut keys = vec![
        key_of(Slru::Xact, next_xid),
        key_of(Slru::MultiXactOffsets, counters.next_multi.get()),
        key_of(Slru::MultiXactMembers, counters.next_multi_offset),
    ];
    keys.extend(settings.track_commit_timestamp.then(|| key_of(Slru::CommitTs, next_xid)));
    Ok(keys)
}
