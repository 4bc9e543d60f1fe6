//! Which pod an upgrade replaces next. This does no I/O.

use std::time::Duration;

use flint_control::api::Node;
use flint_proto::agent_api::Name;

use crate::api::{Pod, StatefulSet};
use crate::part::{Part, split};

/// A pod that runs may be unready for this long through no fault of its own.
const UNREADY_MAX: Duration = Duration::from_secs(120);

pub struct Set {
    pub part: Part,
    pub name: String,
    pub state: StatefulSet,
}

#[derive(Debug)]
pub enum Step<'a> {
    Evict(&'a Pod),
    /// The node's pod was scaled away before it could drain it.
    Delete(&'a Name),
    Await(String),
    Done,
}

impl Set {
    fn number_of(&self, name: &str) -> Option<u32> {
        split(name).filter(|it| it.0 == self.name).map(|it| it.1)
    }

    fn is_outdated(&self, pod: &Pod) -> bool {
        let is_own = self.number_of(&pod.name).is_some_and(|it| it < self.state.replicas);
        is_own && self.state.revision.as_ref().is_some_and(|it| *it != pod.revision)
    }

    fn next<'a>(&self, pods: &'a [Pod], nodes: &'a [Node]) -> Step<'a> {
        let (name, StatefulSet { replicas, revision }) = (&self.name, &self.state);
        let pods = Vec::from_iter(pods.iter().filter(|it| self.number_of(&it.name).is_some()));
        let is_whole = pods.len() == *replicas as usize && pods.iter().all(|it| !it.is_terminating);
        if revision.is_none() || !is_whole {
            return Step::Await(format!("{name} to have its {replicas} pods"));
        }
        let is_surplus = |node: &&Node| {
            let number = self.number_of(node.name.as_str()).filter(|_| self.part != Part::Router);
            number.is_some_and(|it| self.part.is_surplus(it, *replicas))
        };
        if let Some(node) = nodes.iter().find(is_surplus) {
            return Step::Delete(&node.name);
        }
        let is_listed = |pod: &Pod, test: fn(&Node) -> bool| {
            nodes.iter().any(|it| it.name.as_str() == pod.name && test(it))
        };
        let outdated = Vec::from_iter(pods.iter().copied().filter(|it| self.is_outdated(it)));
        // One that the operator has drained holds nothing, and is back in use once it is replaced.
        let is_drained = |pod: &Pod| is_listed(pod, |it| it.drain.is_some());
        if let Some(pod) = outdated.iter().find(|it| is_drained(it)) {
            return Step::Evict(pod);
        }
        let serves = |pod: &Pod| match is_drained(pod) {
            true => outdated.is_empty(),
            false => pod.unready_for.is_none() && is_listed(pod, |it| it.ready),
        };
        if let Some(pod) = pods.iter().find(|it| !serves(it)) {
            return Step::Await(format!("{} to be ready, and in use by the controller", pod.name));
        }
        let next = outdated.iter().min_by_key(|pod| is_listed(pod, |it| it.leads));
        next.map_or(Step::Done, |pod| Step::Evict(pod))
    }

    /// Whether the pod goes out of turn. The upgrade may be what mends it, and the others may be
    /// unable to work without it. But one that runs is not given up for a revision that does not.
    fn is_beyond_waiting(&self, pod: &Pod, all: &[Pod]) -> bool {
        let fails = |it: &Pod| {
            self.number_of(&it.name).is_some() && !self.is_outdated(it) && !it.has_started
        };
        let is_stuck = pod.unready_for > Some(UNREADY_MAX) && !all.iter().any(fails);
        self.is_outdated(pod) && !pod.is_terminating && (!pod.has_started || is_stuck)
    }
}

/// `sets` are in the order of an upgrade. `nodes` is empty while no controller answers.
pub fn next<'a>(sets: &[Set], pods: &'a [Pod], nodes: &'a [Node]) -> Step<'a> {
    let is_broken = |pod: &&Pod| sets.iter().any(|it| it.is_beyond_waiting(pod, pods));
    let mut steps = sets.iter().map(|set| set.next(pods, nodes));
    let in_order = steps.find(|it| !matches!(it, Step::Done)).unwrap_or(Step::Done);
    pods.iter().find(is_broken).map_or(in_order, Step::Evict)
}

#[cfg(test)]
mod tests {
    use flint_control::api::DrainState;

    use super::*;

    /// Two page servers and two controllers. Each word is a pod: `o`ld or `n`ew, and then `!` if it
    /// is not ready, `!!` if it has long been so, `x` if it does not start, `?` if the controller does
    /// not know it, `d` if it is drained, or `*` if it leads.
    fn step(words: &str, more_nodes: &[&str]) -> String {
        let sets = [Part::Pageserver, Part::Controller].map(|part| {
            let state = StatefulSet { replicas: 2, revision: Some("n".into()) };
            Set { part, name: part.to_string(), state }
        });
        let node = |name: &str| Node::new("", name.parse().unwrap(), String::new());
        let (mut pods, mut nodes) = (vec![], Vec::from_iter(more_nodes.iter().map(|it| node(it))));
        for (index, word) in words.split(' ').enumerate() {
            let name = format!("{}-{}", sets[index / 2].name, index % 2);
            let drain = word.contains('d').then_some(DrainState::Drained);
            let known = Node { ready: true, drain, leads: word.contains('*'), ..node(&name) };
            nodes.extend((!word.contains('?')).then_some(known));
            pods.push(Pod {
                name,
                uid: String::new(),
                revision: word[..1].into(),
                has_started: !word.contains('x'),
                unready_for: word
                    .contains('!')
                    .then(|| UNREADY_MAX * word.matches('!').count() as u32),
                is_terminating: false,
            });
        }
        match next(&sets, &pods, &nodes) {
            Step::Evict(pod) => format!("evict {}", pod.name),
            Step::Delete(name) => format!("delete {name}"),
            Step::Await(what) => format!("await {}", what.split(' ').next().unwrap()),
            Step::Done => "done".into(),
        }
    }

    #[test]
    fn pods_go_one_at_a_time_and_the_leader_last() {
        assert_eq!(step("o o o* o", &[]), "evict pageserver-0");
        assert_eq!(step("n! o o* o", &[]), "await pageserver-0");
        assert_eq!(step("n? o o* o", &[]), "await pageserver-0");
        assert_eq!(step("n n o* o", &[]), "evict controller-1");
        assert_eq!(step("n n o*", &[]), "await controller");
        assert_eq!(step("n n n n*", &[]), "done");
    }

    #[test]
    fn broken_pods_are_replaced_out_of_turn() {
        assert_eq!(step("n? o? o!x? n!x?", &[]), "evict controller-0");
        assert_eq!(step("n? o? o!!? n!?", &[]), "evict controller-0");
        assert_eq!(step("n? o? o!? o!?", &[]), "await pageserver-0");
        assert_eq!(step("n!x o!! o* o", &[]), "await pageserver-0");
    }

    #[test]
    fn a_drained_node_stands_in_for_no_other() {
        assert_eq!(step("o od o* o", &[]), "evict pageserver-1");
        assert_eq!(step("o nd o* o", &[]), "await pageserver-1");
        assert_eq!(step("n nd n* n", &[]), "done");
    }

    #[test]
    fn only_own_nodes_without_a_pod_are_deleted() {
        assert_eq!(step("n n n n*", &["other-7", "pageserver-2"]), "delete pageserver-2");
        assert_eq!(step("n n n n*", &["other-7"]), "done");
    }
}
