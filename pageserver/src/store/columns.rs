//! Rearranging a block of small records so that it compresses better.
//!
//! Records of one length are mostly of one kind, and begin with LSNs, xids and block numbers that
//! are close to their neighbours'. So the heads of such pieces are stored by column, and each byte
//! as its difference from the one above. The rest of a piece stays whole, since it may be text.
//!
//! ```text
//! lengths column... rest...
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

/// This covers the headers of a version and of its WAL record.
const HEAD_BYTES: usize = 80;
/// Pieces of this length or more count as one kind.
const KINDS: usize = 255;

/// Returns where the pieces of each length begin, and where the pieces' rests are.
fn layout(lengths: &[usize]) -> (BTreeMap<usize, Vec<usize>>, Vec<Range<usize>>) {
    let (mut kinds, mut rests, mut start) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), 0);
    for &length in lengths {
        kinds.entry(length.min(KINDS)).or_default().push(start);
        rests.extend((length > HEAD_BYTES).then_some(start + HEAD_BYTES..start + length));
        start += length;
    }
    (kinds, rests)
}

/// `raw` consists of pieces with these lengths.
pub fn encode(raw: &[u8], lengths: &[usize]) -> Vec<u8> {
    let mut out = postcard::to_stdvec(lengths).expect("writing to memory cannot fail");
    let (kinds, rests) = layout(lengths);
    out.reserve(raw.len());
    for (length, starts) in kinds {
        for column in 0..length.min(HEAD_BYTES) {
            let (bytes, mut above) = (starts.iter().map(|start| raw[start + column]), 0);
            out.extend(bytes.map(|byte| byte.wrapping_sub(std::mem::replace(&mut above, byte))));
        }
    }
    rests.into_iter().for_each(|rest| out.extend_from_slice(&raw[rest]));
    out
}

pub fn decode(stored: &[u8]) -> Option<Vec<u8>> {
    let (lengths, mut stored) = postcard::take_from_bytes::<Vec<usize>>(stored).ok()?;
    let total = lengths.iter().try_fold(0usize, |sum, length| sum.checked_add(*length));
    let mut raw = vec![0; total.filter(|total| *total == stored.len())?];
    let (kinds, rests) = layout(&lengths);
    for (length, starts) in kinds {
        for column in 0..length.min(HEAD_BYTES) {
            let mut byte = 0u8;
            for (start, difference) in starts.iter().zip(stored.split_off(..starts.len())?) {
                byte = byte.wrapping_add(*difference);
                raw[start + column] = byte;
            }
        }
    }
    for rest in rests {
        raw[rest.clone()].copy_from_slice(stored.split_off(..rest.len())?);
    }
    Some(raw)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn pieces_come_back_unless_they_are_cut_short(pieces in vec(vec(any::<u8>(), 0..300), 0..40)) {
            let stored = encode(&pieces.concat(), &Vec::from_iter(pieces.iter().map(Vec::len)));
            prop_assert_eq!(decode(&stored), Some(pieces.concat()));
            prop_assert_eq!(decode(&stored[..stored.len() - 1]), None);
        }
    }
}
