//! A tenant's manifests, which say what its extents are.
//!
//! ```text
//! v1/tenants/TENANT/manifests/NUMBER     the greatest number counts
//! v1/tenants/TENANT/extents/NUMBER-ID    an extent that was written for that manifest
//! ```
//!
//! All page servers ingest the same WAL, so any of them may write the next manifest, and each can
//! use what another has written. A conditional write decides who does. The loser's extents are of
//! no use, and neither are any others that a manifest of their number or a later one leaves out.
//! So deleting those needs no lease and no clock.
//!
//! That holds for a server that the tenant has left without its knowing, too. But such a server
//! hears of no deletion. So a manifest lists the last deleted branches, and none is published for a
//! tenant that has neither a manifest nor a first state.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::{Format, Upgrade, convert};
use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};
use serde::{Deserialize, Serialize};

use super::extent::Extent;

const FORMAT: Format = Format::new("tenant's manifest", *b"FLTM").with_upgrades(&[ADD_DELETIONS]);
/// A second zstd frame has the two new fields, each of which is a zero.
const ADD_DELETIONS: Upgrade = |body| {
    let fields = zstd::bulk::compress(&[0, 0], ZSTD_LEVEL)?;
    convert(body, |compressed: Vec<u8>| [compressed, fields].concat())
};
const ZSTD_LEVEL: i32 = 1;
/// With two, a listing that runs beside a publication finds one of them.
const MANIFESTS_KEPT: usize = 2;
const DELETED_KEPT: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("the object store has nothing of the tenant, so it has been deleted or lost")]
pub struct TenantDeleted;

/// A tenant's deletion begins with this object.
pub async fn has_first_state(objects: &Objects, tenant: TenantId) -> Result<bool> {
    Ok(objects.get(&format!("v1/tenants/{tenant}/first-state/manifest")).await?.is_some())
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The first has the number 1.
    pub number: u64,
    /// The page server that wrote it.
    pub writer: u32,
    pub branches: BTreeMap<BranchId, SealedBranch>,
    /// The last branches that were deleted, oldest first, whether or not a manifest had them.
    pub deleted: Vec<BranchId>,
    /// How many have been deleted in all.
    pub deletions: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SealedBranch {
    /// What a server needs in order to attach the branch. The store does not read it.
    pub attachment: Bytes,
    /// The extents have every version up to this LSN that a retained LSN needs.
    pub end: Lsn,
    pub extents: Vec<Extent>,
}

impl Manifest {
    pub fn folder(tenant: TenantId) -> String {
        format!("v1/tenants/{tenant}/manifests")
    }

    pub fn path(tenant: TenantId, number: u64) -> String {
        format!("{}/{number:016X}", Manifest::folder(tenant))
    }

    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.branches.values().flat_map(|branch| &branch.extents)
    }

    /// Returns the branch's extents.
    pub fn delete(&mut self, branch: BranchId) -> Vec<Extent> {
        self.deleted.drain(..self.deleted.len().saturating_sub(DELETED_KEPT - 1));
        self.deleted.push(branch);
        self.deletions += 1;
        self.branches.remove(&branch).map(|it| it.extents).unwrap_or_default()
    }

    /// Whether a server that goes from `old` to this manifest must give up a branch. If it has missed
    /// too many deletions to tell, it does, and the controller attaches the branch again.
    pub fn ends(&self, branch: BranchId, old: &Manifest) -> bool {
        let has_missed_some = self.deletions > old.deletions + self.deleted.len() as u64;
        !self.branches.contains_key(&branch)
            && (old.branches.contains_key(&branch)
                || self.deleted.contains(&branch)
                || has_missed_some)
    }

    pub fn encode(&self) -> Vec<u8> {
        let raw = postcard::to_stdvec(self).expect("writing to memory cannot fail");
        FORMAT.encode(&zstd::bulk::compress(&raw, ZSTD_LEVEL).expect("the level is valid"))
    }

    pub fn decode(stored: &[u8]) -> Result<Manifest> {
        let (compressed, _): (Vec<u8>, _) = FORMAT.decode(stored)?;
        Ok(postcard::from_bytes(&zstd::decode_all(&compressed[..])?)?)
    }

    async fn numbers(objects: &Objects, tenant: TenantId) -> Result<Vec<u64>> {
        let names = objects.list(&Manifest::folder(tenant)).await?;
        Ok(names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).collect())
    }

    /// Returns the newest manifest, if its number is above `known`. It fails with [`TenantDeleted`]
    /// only if the caller knows of one.
    pub async fn newest(objects: &Objects, tenant: TenantId, known: u64) -> Result<Option<Self>> {
        let newest = Manifest::numbers(objects, tenant).await?.pop();
        if newest.is_none() && known > 0 {
            ensure!(has_first_state(objects, tenant).await?, TenantDeleted);
        }
        let Some(number) = newest.filter(|number| *number > known) else { return Ok(None) };
        let path = Manifest::path(tenant, number);
        let stored = objects.get(&path).await?.context("a later manifest has just replaced it");
        let manifest = stored.and_then(|stored| Manifest::decode(&stored));
        let manifest = manifest.with_context(|| format!("cannot read {path}"))?;
        ensure!(manifest.number == number, "{path} has the number {}", manifest.number);
        Ok(Some(manifest))
    }

    /// Returns whether this manifest is now the newest. After `false` or an error it may still have
    /// been published, so only a later look at the newest can tell which extents are in use.
    pub async fn publish(&self, objects: &Objects, tenant: TenantId) -> Result<bool> {
        if !objects.create(&Manifest::path(tenant, self.number), self.encode()).await? {
            return Ok(false);
        }
        // A server that is far behind can create a number again that has been deleted.
        let numbers = self.withdraw_if_deleted(objects, tenant).await?;
        let old = numbers.iter().rev().skip(MANIFESTS_KEPT).map(|it| Manifest::path(tenant, *it));
        objects.delete_all(old.collect()).await.ok();
        Ok(numbers.last() == Some(&self.number))
    }

    /// Call this after writing the manifest. Returns the numbers of all the tenant's manifests.
    pub async fn withdraw_if_deleted(
        &self,
        objects: &Objects,
        tenant: TenantId,
    ) -> Result<Vec<u64>> {
        let numbers = Manifest::numbers(objects, tenant).await?;
        if numbers.iter().all(|it| *it == self.number) && !has_first_state(objects, tenant).await? {
            objects.delete(&Manifest::path(tenant, self.number)).await?;
            return Err(TenantDeleted.into());
        }
        Ok(numbers)
    }

    /// A server that publishes meanwhile either finds no other manifest, or has its own found here.
    pub async fn delete_all(objects: &Objects, tenant: TenantId) -> Result<()> {
        loop {
            objects.delete_folder(&Manifest::folder(tenant)).await?;
            if Manifest::numbers(objects, tenant).await?.is_empty() {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_gives_up_the_branches_that_may_have_been_deleted() {
        let [sealed, unsealed, deleted] = [(); 3].map(|()| BranchId::random());
        let old =
            Manifest { branches: [(sealed, Default::default())].into(), ..Default::default() };
        let ended = |new: &Manifest| [sealed, unsealed, deleted].map(|it| new.ends(it, &old));
        let mut new = old.clone();
        new.delete(deleted);
        (1..DELETED_KEPT).for_each(|_| drop(new.delete(BranchId::random())));
        assert_eq!(ended(&new), [false, false, true]);
        new.delete(BranchId::random());
        assert_eq!((ended(&new), new.deleted.len()), ([false, true, true], DELETED_KEPT));
    }

    #[test]
    fn version_1_is_read() {
        let branches = BTreeMap::from([(BranchId::random(), SealedBranch::default())]);
        let raw = postcard::to_stdvec(&(7u64, 2u32, &branches)).unwrap();
        let stored = Format::new("", *b"FLTM").encode(&zstd::bulk::compress(&raw, 1).unwrap());
        let expected = Manifest { number: 7, writer: 2, branches, ..Manifest::default() };
        assert_eq!(Manifest::decode(&stored).unwrap(), expected);
    }
}
