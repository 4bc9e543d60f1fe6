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

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};
use serde::{Deserialize, Serialize};

use super::extent::Extent;

const FORMAT: Format = Format::new("tenant's manifest", *b"FLTM");
const ZSTD_LEVEL: i32 = 1;
/// With two, a listing that runs beside a publication finds one of them.
const MANIFESTS_KEPT: usize = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The first has the number 1.
    pub number: u64,
    /// The page server that wrote it.
    pub writer: u32,
    pub branches: BTreeMap<BranchId, SealedBranch>,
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

    /// Returns the newest manifest, if its number is above `known`.
    pub async fn newest(objects: &Objects, tenant: TenantId, known: u64) -> Result<Option<Self>> {
        let newest = Manifest::numbers(objects, tenant).await?.pop();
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
        let numbers = Manifest::numbers(objects, tenant).await?;
        let old = numbers.iter().rev().skip(MANIFESTS_KEPT).map(|it| Manifest::path(tenant, *it));
        objects.delete_all(old.collect()).await.ok();
        Ok(numbers.last() == Some(&self.number))
    }
}
