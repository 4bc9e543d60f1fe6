//! The chart's five StatefulSets, and what a pod's number means in each.

/// The first safekeepers found the group. Only later ones come and go.
pub const FOUNDERS: u32 = 3;

/// They are in the order of an upgrade.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Part {
    Safekeeper,
    Pageserver,
    Compute,
    Router,
    Controller,
}

/// Splits a pod's name into its StatefulSet's name and its number there.
pub fn split(pod: &str) -> Option<(&str, u32)> {
    let (set, number) = pod.rsplit_once('-')?;
    Some((set, number.parse().ok()?))
}

impl Part {
    pub fn program(self) -> String {
        if self == Part::Compute { "flint-agent".into() } else { format!("flint-{self}") }
    }

    /// Whether the pod with this number is gone for good. A StatefulSet that is scaled to 0 is only
    /// stopped, and a group that is scaled below its founders only has members that are down.
    pub fn is_surplus(self, number: u32, replicas: u32) -> bool {
        let kept = if self == Part::Safekeeper { FOUNDERS } else { 1 };
        replicas >= kept && number >= replicas
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_scale_down_that_leaves_a_working_fleet_gives_up_a_node() {
        let surplus =
            |part: Part, replicas| (0..5).filter(move |it| part.is_surplus(*it, replicas));
        assert!(surplus(Part::Safekeeper, 3).eq([3, 4]));
        assert!(surplus(Part::Pageserver, 2).eq([2, 3, 4]));
        for (part, replicas) in [(Part::Safekeeper, 2), (Part::Pageserver, 0), (Part::Compute, 5)] {
            assert_eq!(surplus(part, replicas).count(), 0);
        }
    }
}
