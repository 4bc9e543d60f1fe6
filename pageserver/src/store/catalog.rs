//! The server's own RocksDB, with the little that it knows of each branch and tenant. A start reads
//! nothing else of a tenant that is idle. Every write is synced.
//!
//! ```text
//! 0                the format version
//! 1 branch[16]     how the branch is attached
//! 2 ...            every version of every key, up to format 3; see `migration.rs`
//! 3 branch[16]     a summary of the branch, as of when it last came to rest
//! 4 tenant[16]     a copy of the tenant's manifest
//! 5                present until the migration from format 3 or earlier is complete
//! 6 tenant[16]     the highest number of a placement that was seen; it outlives a detachment
//! ```

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flint_proto::{BranchId, TenantId};
use rocksdb::{DB, Options, WriteBatch, WriteOptions, properties};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Result, StoreError};
use super::key::{self, SPACE_VERSIONS};
use super::manifest::Manifest;
use super::version::{decode, encode};

/// The version of the folder, of the keys and of everything in the values.
pub const FORMAT_VERSION: u32 = 4;
pub const FORMAT: &[u8] = &[0];
const MIGRATING: &[u8] = &[5];
const MEMTABLE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Space {
    Attachments = 1,
    Summaries = 3,
    Manifests = 4,
    Placements = 6,
}

fn key_in(space: Space, id: &[u8; 16]) -> Vec<u8> {
    [&[space as u8][..], id].concat()
}

pub struct Catalog {
    pub(super) db: Arc<DB>,
    /// After most failures RocksDB refuses writes until it is opened again.
    has_failed: AtomicBool,
}

impl Catalog {
    pub(super) fn open(path: &Path, options: &Options) -> Result<Catalog> {
        let mut options = options.clone();
        options.set_write_buffer_size(MEMTABLE_BYTES);
        let catalog = Catalog { db: DB::open(&options, path)?.into(), has_failed: false.into() };
        match catalog.db.get(FORMAT)?.map(|stored| decode(&stored)).transpose()? {
            Some(FORMAT_VERSION) => {}
            found @ (None | Some(1..FORMAT_VERSION)) => catalog.write(|write| {
                write.put(FORMAT, encode(&FORMAT_VERSION));
                found.inspect(|_| write.put(MIGRATING, []));
            })?,
            Some(found) => return Err(StoreError::Format { found, ours: FORMAT_VERSION }),
        }
        Ok(catalog)
    }

    fn write(&self, fill: impl FnOnce(&mut WriteBatch)) -> Result<()> {
        let (mut write, mut options) = (WriteBatch::default(), WriteOptions::default());
        fill(&mut write);
        options.set_sync(true);
        options.set_no_slowdown(true);
        let outcome = self.db.write_opt(write, &options);
        self.has_failed.store(outcome.is_err(), Relaxed);
        Ok(outcome?)
    }

    /// Tries another write if the last one has failed.
    pub fn check_writable(&self) -> Result<()> {
        match self.has_failed.load(Relaxed) {
            true => self.write(|write| write.put(FORMAT, encode(&FORMAT_VERSION))),
            false => Ok(()),
        }
    }

    pub fn put<T: Serialize>(&self, space: Space, branch: BranchId, value: &T) -> Result<()> {
        self.write(|write| write.put(key_in(space, branch.as_bytes()), encode(value)))
    }

    pub fn list<T: DeserializeOwned>(&self, space: Space) -> Result<Vec<(BranchId, T)>> {
        let (mut iterator, mut all) = (self.db.raw_iterator(), Vec::new());
        iterator.seek([space as u8]);
        while let Some((stored, value)) = iterator.item()
            && let Some(Ok(id)) = stored.strip_prefix(&[space as u8]).map(TryInto::try_into)
        {
            all.push((BranchId::from_bytes(id), decode(value)?));
            iterator.next();
        }
        iterator.status()?;
        Ok(all)
    }

    pub fn forget(&self, branch: BranchId) -> Result<()> {
        self.write(|write| {
            write.delete(key_in(Space::Attachments, branch.as_bytes()));
            write.delete(key_in(Space::Summaries, branch.as_bytes()));
        })
    }

    pub(super) fn forget_tenant(
        &self,
        tenant: TenantId,
        branches: impl Iterator<Item = BranchId>,
    ) -> Result<()> {
        self.write(|write| {
            write.delete(key_in(Space::Manifests, tenant.as_bytes()));
            for branch in branches {
                write.delete(key_in(Space::Attachments, branch.as_bytes()));
                write.delete(key_in(Space::Summaries, branch.as_bytes()));
            }
        })
    }

    pub fn placement(&self, tenant: TenantId) -> Result<Option<u64>> {
        let stored = self.db.get(key_in(Space::Placements, tenant.as_bytes()))?;
        stored.map(|stored| decode(&stored)).transpose()
    }

    pub fn put_placement(&self, tenant: TenantId, number: Option<u64>) -> Result<()> {
        let key = key_in(Space::Placements, tenant.as_bytes());
        self.write(|write| match number {
            Some(number) => write.put(key, encode(&number)),
            None => write.delete(key),
        })
    }

    pub(super) fn manifest(&self, tenant: TenantId) -> Result<Manifest> {
        let stored = self.db.get(key_in(Space::Manifests, tenant.as_bytes()))?;
        let manifest = stored.map(|stored| Manifest::decode(&stored)).transpose();
        Ok(manifest.map_err(|flaw| StoreError::Damaged(format!("{flaw:#}")))?.unwrap_or_default())
    }

    pub(super) fn put_manifest(&self, tenant: TenantId, manifest: &Manifest) -> Result<()> {
        let key = key_in(Space::Manifests, tenant.as_bytes());
        self.write(|write| match manifest.number {
            0 => write.delete(key),
            _ => write.put(key, manifest.encode()),
        })
    }

    pub fn disk_bytes(&self) -> u64 {
        self.db.property_int_value(properties::TOTAL_SST_FILES_SIZE).ok().flatten().unwrap_or(0)
    }

    pub fn is_migrating(&self) -> Result<bool> {
        Ok(self.db.get(MIGRATING)?.is_some())
    }

    /// Whether any generation is still read from here.
    pub fn has_readers_of_versions(&self) -> bool {
        Arc::strong_count(&self.db) > 1
    }

    pub(super) fn remove_versions(&self, branch: BranchId) -> Result<()> {
        let (first, end) = key::versions_of(branch);
        self.write(|write| write.delete_range(&first, &end))?;
        Ok(self.db.delete_file_in_range(&first, &end)?)
    }

    /// Frees the space of all versions. No branch may need them any more.
    pub fn end_migration(&self) -> Result<()> {
        let (first, end) = ([SPACE_VERSIONS], [SPACE_VERSIONS + 1]);
        self.write(|write| write.delete_range(first, end))?;
        self.db.compact_range(Some(first), Some(end));
        self.write(|write| write.delete(MIGRATING))
    }
}
