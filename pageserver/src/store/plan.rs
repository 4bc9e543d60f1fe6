//! Deciding which of a branch's extents to merge, trim and remove.

use std::collections::BTreeMap;

use flint_pg::Lsn;
use flint_proto::pageserver_api::Retention;

use super::extent::Extent;

/// Extents are merged once this many have the same key in their range.
const MERGED_MIN: usize = 4;
/// An extent is written again once this share of it is of dropped pages.
const DROPPED_SHARE: u64 = 4;
/// To trim an extent, each of its keys is read at each retained LSN that it serves.
const TRIM_POINTS_MAX: usize = 8;
const TRIM_BYTES_MIN: u64 = 64 << 10;

pub fn is_retained(extent: &Extent, retention: &Retention) -> bool {
    let has_point = || retention.points.range(extent.from..extent.until).next().is_some();
    extent.from < extent.until && (retention.from < extent.until || has_point())
}

/// Returns sets of current extents, each of which is worth merging.
///
/// The extents that one manifest has added to one segment, or to the mixed ones, are a layer. The
/// smallest layers are merged if they are together three times the largest of them. So a byte is
/// written again once each time that its layer triples, and a read looks in few layers.
pub fn merges<'a>(extents: impl Iterator<Item = &'a Extent>) -> Vec<Vec<Extent>> {
    let mut segments = BTreeMap::<_, BTreeMap<u64, Vec<Extent>>>::new();
    for extent in extents.filter(|it| it.is_current()) {
        segments.entry(extent.segment).or_default().entry(extent.number).or_default().push(*extent);
    }
    let bytes = |layer: &Vec<Extent>| layer.iter().map(|it| it.bytes).sum::<u64>();
    let choose = |layers: BTreeMap<u64, Vec<Extent>>| {
        let mut layers = Vec::from_iter(layers.into_values());
        layers.sort_by_key(bytes);
        let is_due = |count: &usize| {
            let chosen = &layers[..*count];
            chosen.iter().map(bytes).sum::<u64>() >= 3 * bytes(&chosen[count - 1])
                && depth(&chosen.concat()) >= MERGED_MIN
        };
        let count = (MERGED_MIN..=layers.len()).rev().find(is_due).unwrap_or(0);
        let is_wasteful = |it: &&Extent| it.dropped_bytes * DROPPED_SHARE >= it.bytes;
        let wasteful = layers[count..].iter().flatten().filter(is_wasteful);
        layers[..count].iter().flatten().chain(wasteful).copied().collect::<Vec<_>>()
    };
    segments.into_values().map(choose).filter(|inputs| !inputs.is_empty()).collect()
}

/// The most extents that have one key in their range. Those of a bulk load lie side by side.
fn depth(extents: &[Extent]) -> usize {
    let at = |key| extents.iter().filter(|it| (it.first..=it.last).contains(key)).count();
    extents.iter().map(|it| at(&it.first)).max().unwrap_or(0)
}

/// Returns the LSNs that an extent should be trimmed to, with the cutoff if it serves that.
///
/// An extent that serves the cutoff expires whole once the cutoff has passed it. So it is trimmed
/// only if the cutoff `is_at_rest`, as it is when no transaction has ended since.
pub fn trim(extent: &Extent, retention: &Retention, is_at_rest: bool) -> Option<(Vec<Lsn>, Lsn)> {
    let cutoff = retention.from.min(extent.until);
    if extent.is_current() || extent.bytes < TRIM_BYTES_MIN || cutoff <= extent.from {
        return None;
    }
    let mut points = Vec::from_iter(retention.points.range(extent.from..cutoff).copied());
    points.extend((cutoff < extent.until).then_some(cutoff));
    let is_due = (is_at_rest || cutoff == extent.until)
        && points.len() <= TRIM_POINTS_MAX
        && extent.trimmed_for != (cutoff, points.len());
    is_due.then_some((points, cutoff))
}
