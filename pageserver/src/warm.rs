//! Filling the disk cache ahead of a tenant's reads: with what another server has cached before a
//! move, and with the extents that another server has just written.

use std::collections::{HashMap, HashSet};

use flint_objects::stamp::Format;
use flint_service::{ApiError, ApiResult};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::branch::Branch;
use crate::error::ReadResult;
use crate::store::{Chunk, Extent, Manifest, Store, StoreError, chunks_of, range_of};

const LIST: Format = Format::new("list of cached chunks", *b"FLCC");
/// That is 64 GB of chunks, in a list that fits the limit on a request's body.
const CHUNKS_MAX: usize = 1 << 17;
/// Warming has this many fetches under way, and is for one move at a time.
const FETCHES: usize = 4;
/// Warming fills the free part of the cache, or else pushes out at most this share of it.
const CROWDED_SHARE: u64 = 4;

/// The chunks of current extents come first, because the other server may have less room.
pub fn list(store: &Store) -> ReadResult<Vec<u8>> {
    let (manifest, disk) = (store.snapshot()?.manifest.clone(), &store.files.shared.disk);
    let mut extents = Vec::from_iter(manifest.extents());
    extents.sort_by_key(|extent| !extent.is_current());
    let chunks = extents.into_iter().flat_map(|extent| chunks_of(extent, 0..extent.bytes));
    Ok(LIST.encode(&Vec::from_iter(chunks.filter(|it| disk.contains(*it)).take(CHUNKS_MAX))))
}

/// Fetches the listed chunks of the tenant whose first branch is `root`. It is safe to cancel, and
/// a second call goes on where the first ended.
pub async fn fetch(root: &Branch, list: &[u8]) -> ApiResult<()> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let (listed, _) = LIST.decode::<Vec<Chunk>>(list).map_err(ApiError::bad_request)?;
    let _turn = TURN.acquire().await;
    Ok(fetch_chunks(root, &listed).await?)
}

/// The chunks of the current extents that `new` has added.
pub fn added(old: &Manifest, new: &Manifest) -> Vec<Chunk> {
    let known = HashSet::<_>::from_iter(old.extents().map(|it| it.id));
    let extents = new.extents().filter(|it| it.is_current() && !known.contains(&it.id));
    extents.flat_map(|extent| chunks_of(extent, 0..extent.bytes)).collect()
}

pub async fn fetch_chunks(root: &Branch, listed: &[Chunk]) -> ReadResult<()> {
    let store = &root.tenant.store;
    let (files, disk) = (&store.files, &store.files.shared.disk);
    let room = disk.capacity().saturating_sub(disk.bytes()).max(disk.capacity() / CROWDED_SHARE);
    let mut wanted = block_in_place(|| choose(store, listed, room))?;
    wanted.retain(|(_, chunk)| !disk.contains(*chunk));

    let fetch = |(extent, chunk): &(Extent, Chunk)| match disk.contains(*chunk) {
        true => Ok(()),
        false => files.fetch(extent, *chunk).map(drop),
    };
    let finish = |wanted: &(Extent, Chunk)| match files.patiently(|| fetch(wanted)) {
        // Reads and the scrubber report a loss.
        Err(StoreError::Damaged(_)) => Ok(()),
        Err(_) if store.may_have_replaced(&wanted.0) => Ok(()),
        outcome => ReadResult::Ok(outcome?),
    };
    for some in wanted.chunks(FETCHES) {
        root.check_open()?;
        some.iter().for_each(|it| drop(fetch(it)));
        block_in_place(|| some.iter().try_for_each(finish))?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// Returns the first `bytes` of the listed chunks that the tenant's manifest still has.
fn choose(store: &Store, listed: &[Chunk], mut bytes: u64) -> ReadResult<Vec<(Extent, Chunk)>> {
    let manifest = store.snapshot()?.manifest.clone();
    let extents = HashMap::<_, _>::from_iter(manifest.extents().map(|it| (it.id, it)));
    let exists = |&chunk: &Chunk| {
        let extent = **extents.get(&chunk.0)?;
        chunks_of(&extent, 0..extent.bytes).any(|it| it == chunk).then_some((extent, chunk))
    };
    let fits = |(extent, chunk): &(Extent, Chunk)| {
        let range = range_of(extent, *chunk);
        bytes.checked_sub(range.end - range.start).inspect(|left| bytes = *left).is_some()
    };
    Ok(listed.iter().filter_map(exists).take_while(fits).collect())
}
