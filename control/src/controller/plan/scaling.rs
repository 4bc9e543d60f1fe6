//! How many replicas a branch's load needs.
//!
//! The load is the average number of sessions at work. The number rises as soon as that has stayed
//! above what the replicas should carry. It falls only once the load would have fitted well into
//! one replica fewer for a long time, so a load near either mark changes nothing.

use std::collections::VecDeque;

use flint_control::api::Replicas;

const TARGET_LOAD_DEFAULT: f64 = 2.0;
/// A load that is shorter than this many looks adds no replica.
const LOOKS_TO_GROW: usize = 2;
/// A replica goes when the others would be at no more than this part of their target.
const SHRINK_BELOW: f64 = 0.6;
/// Without a replica the primary takes the reads, and it should carry this part of a replica's.
const PRIMARY_SHARE: f64 = 0.25;

/// One branch's load at each of the last looks, newest first.
#[derive(Default)]
pub struct Loads(VecDeque<f64>);

impl Loads {
    /// Notes a load, and returns how many replicas there should be. `serving` is how many there are.
    pub fn wanted(
        &mut self,
        load: f64,
        serving: u32,
        plan: &Replicas,
        looks_to_shrink: usize,
    ) -> u32 {
        self.0.push_front(load / plan.target_load.unwrap_or(TARGET_LOAD_DEFAULT));
        self.0.truncate(looks_to_shrink.max(LOOKS_TO_GROW));
        let capacity = |replicas: u32| f64::from(replicas).max(PRIMARY_SHARE);
        let lasting = (0..LOOKS_TO_GROW)
            .map(|look| *self.0.get(look).unwrap_or(&0.0))
            .fold(f64::MAX, f64::min);
        let fits_in = |replicas| self.0.iter().all(|it| *it < SHRINK_BELOW * capacity(replicas));
        let wanted = match serving.checked_sub(1) {
            // New replicas are slow at first, which looks like more load. So the number only doubles.
            _ if lasting > capacity(serving) => (lasting.ceil() as u32).min((2 * serving).max(1)),
            Some(fewer) if self.0.len() >= looks_to_shrink && fits_in(fewer) => fewer,
            _ => serving,
        };
        wanted.clamp(plan.count, plan.most())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of replicas after each look, with a target of 2 and five looks to shrink.
    fn counts(count: u32, loads: &[f64]) -> Vec<u32> {
        let (plan, mut history) =
            (Replicas { count, max: Some(6), ..Replicas::default() }, Loads::default());
        let look = |serving: &mut u32, load: &f64| {
            *serving = history.wanted(*load, *serving, &plan, 5);
            Some(*serving)
        };
        loads.iter().scan(count, look).collect()
    }

    #[test]
    fn it_grows_soon_and_within_its_bounds_and_shrinks_late() {
        assert_eq!(counts(1, &[0.0, 40.0, 0.0, 40.0, 40.0, 40.0, 40.0]), [1, 1, 1, 1, 2, 4, 6]);
        let burst = [&[3.0; 3][..], &[0.0; 7]].concat();
        assert_eq!(counts(0, &burst), [0, 1, 2, 2, 2, 2, 2, 1, 0, 0]);
        assert_eq!(counts(1, &burst), [1, 2, 2, 2, 2, 2, 2, 1, 1, 1]);
    }

    #[test]
    fn a_load_that_wavers_by_a_fifth_never_takes_a_replica_away() {
        for tenths in 1..150 {
            let mean = f64::from(tenths) / 10.0;
            let waves = [[1.2 * mean; 7], [0.8 * mean; 7]].concat().repeat(3);
            assert!(counts(0, &waves).is_sorted(), "{mean}");
        }
    }
}
