//! Making extents from a generation or from other extents.
//!
//! None of this changes what a read gives at a retained LSN. A version is dropped only for reads
//! at which a later base hides it, or at which its page does not exist.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::Peekable;

use bytes::{Bytes, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;

use super::chain::Chain;
use super::error::{Result, StoreError, unless_damaged};
use super::extent::Extent;
use super::extent_writer::ExtentWriter;
use super::files::Files;
use super::key::{self, Key, KeyId};
use super::recent::Generation;
use super::version::{StoredVersion, Version};
use super::view::StoreView;

/// A page gets an image in place of this many changes of this size, or of any that are far larger.
/// With fewer, images would cost more to store than the changes cost to apply.
const FOLD_CHANGES_MIN: usize = 16;
const FOLD_BYTES_MIN: usize = 3 << 10;
const FOLD_BYTES_ALWAYS: usize = 32 << 10;

/// What the store cannot know of the values.
pub trait Meaning {
    /// No read from `lsn` on needs the key's versions from before the LSN that this returns. It is
    /// called for every key, so it can also end the work with an error.
    fn needed_from(&mut self, key: Key, lsn: Lsn) -> Result<Lsn>;

    /// The key's value at `lsn` with the LSN of its newest version, if it can be made whole.
    /// `chain` is that value's, if the caller has it.
    fn image(&mut self, key: Key, lsn: Lsn, chain: Option<Chain>) -> Result<Option<(Lsn, Bytes)>>;
}

type Entry = (KeyId, Lsn, Version);

fn decode_run(
    id: KeyId,
    mut run: &[u8],
    buffer: &mut BytesMut,
    out: &mut Vec<Entry>,
) -> Result<()> {
    while !run.is_empty() {
        let stored = StoredVersion::take(&mut run)?;
        out.push((id, stored.lsn, stored.to_version(buffer)?));
    }
    Ok(())
}

/// Chains the pieces that `next` fills, until it fills none.
fn in_pieces(
    mut next: impl FnMut(&mut Vec<Entry>) -> Result<()>,
) -> impl Iterator<Item = Result<Entry>> {
    let mut piece = Vec::new();
    std::iter::from_fn(move || {
        if piece.is_empty() {
            if let Err(error) = next(&mut piece) {
                return Some(Err(error));
            }
            piece.reverse();
        }
        piece.pop().map(Ok)
    })
}

fn of_generation(generation: &Generation, branch: BranchId) -> impl Iterator<Item = Result<Entry>> {
    let (mut iterator, mut buffer) = (generation.iterator(branch, false), BytesMut::new());
    iterator.seek(key::versions_of(branch).0);
    in_pieces(move |piece| {
        let Some((stored, run)) = iterator.item() else { return Ok(iterator.status()?) };
        decode_run(key::id_in(stored)?, run, &mut buffer, piece)?;
        iterator.next();
        Ok(())
    })
}

fn of_extent(files: &Files, extent: &Extent) -> impl Iterator<Item = Result<Entry>> {
    let (mut next, mut buffer) = (0, BytesMut::new());
    let entries = in_pieces(move |piece| {
        let index = files.patiently(|| files.index(extent))?;
        let Some(place) = index.get(next) else { return Ok(()) };
        let block = files.patiently(|| files.block(extent, place, &mut None, false))?;
        next += 1;
        let mut runs = block.runs_from(&key::FIRST);
        runs.try_for_each(|(id, run)| decode_run(*id, run, &mut buffer, piece))
    });
    entries.inspect(|entry| {
        if matches!(entry, Err(StoreError::Damaged(_))) {
            files.damaged.lock().insert(extent.id);
        }
    })
}

/// Merges extents. Where several have a key at one LSN, it takes one's versions, and a base first.
fn of_extents(files: &Files, extents: &[Extent]) -> impl Iterator<Item = Result<Entry>> {
    let mut sources = Vec::from_iter(extents.iter().map(|it| (of_extent(files, it), None)));
    let (mut heads, mut to_read) = (BinaryHeap::new(), Vec::from_iter(0..extents.len()));
    let mut last = None;
    let mut next = move || loop {
        for source in to_read.drain(..) {
            if let Some((id, lsn, version)) = sources[source].0.next().transpose()? {
                heads.push((Reverse(id), lsn, version.is_base(), source));
                sources[source].1 = Some(version);
            }
        }
        let Some((Reverse(id), lsn, _, source)) = heads.pop() else { return Ok(None) };
        to_read.push(source);
        if last.is_none_or(|(at, taken_from)| at != (id, lsn) || taken_from == source) {
            last = Some(((id, lsn), source));
            return Ok(sources[source].1.take().map(|version| (id, lsn, version)));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// Hands out a stream's versions key by key.
struct Keys<I: Iterator>(Peekable<I>);

impl<I: Iterator<Item = Result<Entry>>> Keys<I> {
    fn next_key(&mut self) -> Result<Option<KeyId>> {
        self.0.next_if(Result::is_err).transpose()?;
        Ok(self.0.peek().and_then(|entry| Some(entry.as_ref().ok()?.0)))
    }

    /// The key's next version, if it is at `lsn_min` or later.
    fn next_of(&mut self, id: KeyId, lsn_min: Lsn) -> Result<Option<(Lsn, Version)>> {
        let next =
            self.0.next_if(|it| it.as_ref().map_or(true, |it| it.0 == id && it.1 >= lsn_min));
        Ok(next.transpose()?.map(|(_, lsn, version)| (lsn, version)))
    }
}

/// Writes what reads from `end` on need to `current`, and the other versions to `history`. With
/// `history`, the stream must have every version of a stretch of LSNs that ends at `end`.
fn split(
    entries: impl Iterator<Item = Result<Entry>>,
    end: Lsn,
    meaning: &mut impl Meaning,
    current: &mut ExtentWriter<'_>,
    mut history: Option<&mut ExtentWriter<'_>>,
) -> Result<()> {
    let (mut keys, mut held) = (Keys(entries.peekable()), Vec::new());
    while let Some(id) = keys.next_key()? {
        // These were written ahead of their batch.
        while let Some((lsn, version)) = keys.next_of(id, end + 1)? {
            current.push(id, lsn, &version)?;
        }
        let (key, mut bytes, mut has_base) = (Key::parse(&id)?, 0, false);
        while !has_base
            && bytes < FOLD_BYTES_ALWAYS
            && let Some((lsn, version)) = keys.next_of(id, Lsn::ZERO)?
        {
            has_base = version.is_base();
            bytes += if has_base { 0 } else { version.payload().len() + 1 };
            held.push((lsn, version));
        }
        let changes = held.len() - usize::from(has_base);
        let is_long =
            bytes >= FOLD_BYTES_ALWAYS || changes >= FOLD_CHANGES_MIN && bytes >= FOLD_BYTES_MIN;
        // A merge writes the base anyway, so an image costs it nothing.
        let is_worth_an_image = is_long || history.is_none() && has_base && changes > 0;

        let needed_from = unless_damaged(meaning.needed_from(key, end))?.unwrap_or(Lsn::ZERO);
        let mut is_hidden = held.first().is_some_and(|(newest, _)| *newest < needed_from);
        if !is_hidden && is_worth_an_image {
            let chain = (has_base && history.is_some()).then(|| chain_of(&held));
            if let Some((lsn, image)) = unless_damaged(meaning.image(key, end, chain))?.flatten() {
                current.push(id, lsn, &Version::Whole(image))?;
                is_hidden = true;
            }
        }
        let (mut held, mut base_lsn) = (held.drain(..), None);
        while let Some((lsn, version)) =
            held.next().map_or_else(|| keys.next_of(id, Lsn::ZERO), |it| Ok(Some(it)))?
        {
            match &mut history {
                _ if !is_hidden => current.push(id, lsn, &version)?,
                Some(history) if base_lsn != Some(lsn) => history.push(id, lsn, &version)?,
                _ => {}
            }
            if version.is_base() {
                (is_hidden, base_lsn) = (true, Some(lsn));
            }
        }
    }
    Ok(())
}

/// `versions` are newest first, and end with a base.
fn chain_of(versions: &[(Lsn, Version)]) -> Chain {
    let mut chain = Chain { newest: versions[0].0, ..Chain::default() };
    for (lsn, version) in versions.iter().rev() {
        match version {
            Version::Absent => {}
            Version::Whole(base) => chain.base = Some(base.clone()),
            Version::Change(change) => chain.changes.push((*lsn, change.clone())),
        }
    }
    chain
}

/// Writes one branch's extents for one manifest.
pub struct Rewrite<'a, M> {
    pub files: &'a Files,
    pub number: u64,
    pub meaning: M,
}

impl<M: Meaning> Rewrite<'_, M> {
    /// Copies a generation's versions after `sealed`. Its last whole record ends at `end`.
    pub fn seal(
        &mut self,
        (generation, branch): (&Generation, BranchId),
        sealed: Option<Lsn>,
        end: Lsn,
    ) -> Result<Vec<Extent>> {
        let from = sealed.map_or(Lsn::ZERO, |sealed| sealed + 1);
        let mut current = ExtentWriter::new(self.files, self.number, from..Lsn::MAX)?;
        let mut history = ExtentWriter::new(self.files, self.number, from..end)?;
        let is_new = |entry: &Result<Entry>| entry.as_ref().map_or(true, |it| it.1 >= from);
        let entries = of_generation(generation, branch).filter(is_new);
        split(entries, end, &mut self.meaning, &mut current, Some(&mut history))?;
        Ok([history.finish()?, current.finish()?].concat())
    }

    /// Makes what replaces any set of current extents for reads from `end` on, which is the LSN up
    /// to which the branch is sealed. Earlier reads go on using the inputs.
    pub fn merge(&mut self, inputs: &[Extent], end: Lsn) -> Result<Vec<Extent>> {
        let mut current = ExtentWriter::new(self.files, self.number, end..Lsn::MAX)?;
        split(of_extents(self.files, inputs), end, &mut self.meaning, &mut current, None)?;
        current.finish()
    }

    /// Makes what replaces an extent that is not current, for reads at `points` and after `cutoff`.
    pub fn trim(
        &mut self,
        view: &mut StoreView<'_>,
        extent: &Extent,
        (points, cutoff): (&[Lsn], Lsn),
    ) -> Result<Vec<Extent>> {
        let mut out = ExtentWriter::new(self.files, self.number, extent.from..extent.until)?;
        let (mut keys, mut needed) = (Keys(of_extent(self.files, extent).peekable()), Vec::new());
        while let Some(id) = keys.next_key()? {
            let key = Key::parse(&id)?;
            needed.clear();
            for &point in points {
                if unless_damaged(self.meaning.needed_from(key, point))? <= Some(point) {
                    let chain = unless_damaged(view.move_to(point).chain_within((key, None), 0))?;
                    needed.push(chain.and_then(|it| it.base_lsn).unwrap_or(Lsn::ZERO)..=point);
                }
            }
            while let Some((lsn, version)) = keys.next_of(id, Lsn::ZERO)? {
                if lsn > cutoff || needed.iter().any(|range| range.contains(&lsn)) {
                    out.push(id, lsn, &version)?;
                }
            }
        }
        out.finish()
    }
}
