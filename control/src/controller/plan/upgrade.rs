//! The order in which a branch's computes get the programs that their hosts have now.
//!
//! Each step follows from the agents' reports alone, so an upgrade has no state to resume from.

use flint_proto::agent_api::{ComputeStatus, Role};

use super::failover::{is_fit_to_promote, may_be_promoted};
use crate::model::EndpointRow;

/// A replica that is further behind would hold the clients up while it replays.
const LAG_SECONDS_MAX: f64 = 1.0;

/// An endpoint that should run, with its compute. The outer `None` is for an agent that is silent.
pub type Seen<'a> = (&'a EndpointRow, Option<Option<&'a ComputeStatus>>);

pub enum Step<'a> {
    /// Restart it where it is.
    Restart(&'a EndpointRow),
    SwitchOver {
        primary: &'a EndpointRow,
        heir: &'a EndpointRow,
    },
    /// A replica may soon be fit to take over. If none is, the primary is restarted.
    AwaitHeir(&'a EndpointRow),
    /// Nothing more may be stopped while this endpoint does not serve.
    Await(&'a EndpointRow),
}

fn is_running_as_recorded(row: &EndpointRow, compute: &ComputeStatus) -> bool {
    compute.pid.is_some() && compute.spec.role == row.role
}

/// Whether a switchover can go to this endpoint.
pub fn is_heir(row: &EndpointRow, compute: &ComputeStatus) -> bool {
    let lag = compute.report.as_ref().and_then(|it| it.lag);
    may_be_promoted(row)
        && is_running_as_recorded(row, compute)
        && is_fit_to_promote(compute)
        && !compute.is_outdated
        && lag.is_some_and(|it| it.seconds <= LAG_SECONDS_MAX)
}

/// `None` once no compute of the branch is outdated.
pub fn next_step<'a>(all: &[Seen<'a>]) -> Option<Step<'a>> {
    if let Some((row, _)) = all.iter().find(|(_, answer)| answer.is_none()) {
        return Some(Step::Await(row));
    }
    let computes = all
        .iter()
        .map(|(row, answer)| (*row, answer.flatten().filter(|it| is_running_as_recorded(row, it))));
    let (outdated, current): (Vec<_>, Vec<_>) =
        computes.partition(|(_, compute)| compute.is_some_and(|it| it.is_outdated));
    let serves = |compute: &Option<&ComputeStatus>| {
        let has_report =
            |it: &ComputeStatus| it.report.as_ref().is_some_and(|it| it.health.login_is_checked);
        compute.is_some_and(|it| it.is_ready() && has_report(it))
    };
    // A replica that does not serve goes first, since its restart takes nothing away.
    let (next, _) =
        outdated.iter().min_by_key(|(row, it)| (row.role == Role::Primary, serves(it)))?;
    if let Some((row, _)) = current.iter().find(|(_, compute)| !serves(compute)) {
        return Some(Step::Await(row));
    }
    if next.role != Role::Primary || !current.iter().any(|(row, _)| may_be_promoted(row)) {
        return Some(Step::Restart(next));
    }
    // A replica with settings of its own may need a restart to become the primary, and a managed
    // one would stop being managed.
    let heirs = current.iter().filter(|(row, compute)| compute.is_some_and(|it| is_heir(row, it)));
    Some(match heirs.min_by_key(|(row, _)| (!row.settings.is_empty(), row.managed)) {
        Some((heir, _)) => Step::SwitchOver { primary: next, heir },
        None => Step::AwaitHeir(next),
    })
}

#[cfg(test)]
mod tests {
    use flint_proto::agent_api::{APPLY_DELAY, Health};
    use serde_json::{from_value, json};

    use super::*;
    use crate::model::samples::{endpoint, root_branch};

    /// Each endpoint is its name, and then words that say how it differs from a sound replica.
    fn step(endpoints: &[&str]) -> String {
        let parse = |text: &&str| {
            let (name, has) = (text.split(' ').next().unwrap(), |word| text.contains(word));
            let mut row = endpoint(name, root_branch(), "host");
            row.role = if name == "primary" { Role::Primary } else { Role::Replica };
            row.settings.extend(has("delayed").then(|| (APPLY_DELAY.into(), "1h".into())));
            row.settings.extend(has("tuned").then(|| ("work_mem".into(), "1GB".into())));
            let compute: ComputeStatus = from_value(json!({
                "tenant": "t", "endpoint": name, "spec": row.spec(&Default::default()),
                "state": "running", "pid": 1, "altered": {}, "is_outdated": has("old"),
                "outage": has("unready").then(|| json!({"cause": "", "scope": "process"})),
                "report": {
                    "oldest_read": "0/0", "busy_sessions": 0, "warming": false, "counters": {},
                    "lag": {"bytes": 1, "seconds": if has("behind") { 9.0 } else { 0.1 }},
                    "health": Health { login_is_checked: true, ..Health::default() },
                },
            }))
            .unwrap();
            (row, (!has("silent")).then(|| (!has("down")).then_some(compute)))
        };
        let owned = Vec::from_iter(endpoints.iter().map(parse));
        let seen = owned.iter().map(|(row, answer)| (row, answer.as_ref().map(Option::as_ref)));
        match next_step(&Vec::from_iter(seen)) {
            None => "done".into(),
            Some(Step::Restart(row)) => format!("restart {}", row.name),
            Some(Step::SwitchOver { heir, .. }) => format!("switch to {}", heir.name),
            Some(Step::AwaitHeir(_)) => "await an heir".into(),
            Some(Step::Await(row)) => format!("await {}", row.name),
        }
    }

    #[test]
    fn replicas_go_first_and_only_while_the_others_serve() {
        assert_eq!(step(&["primary old", "a old", "b old"]), "restart a");
        assert_eq!(step(&["primary old", "a old", "b old unready"]), "restart b");
        assert_eq!(step(&["primary old", "a down", "b old"]), "await a");
        assert_eq!(step(&["primary old", "a unready"]), "await a");
        assert_eq!(step(&["primary down", "a old"]), "await primary");
        assert_eq!(step(&["primary", "a silent"]), "await a");
        assert_eq!(step(&["primary", "a down"]), "done");
    }

    #[test]
    fn only_a_current_replica_without_a_delay_takes_over() {
        assert_eq!(step(&["primary old"]), "restart primary");
        assert_eq!(step(&["primary old", "a delayed"]), "restart primary");
        assert_eq!(step(&["primary old", "a delayed", "b behind"]), "await an heir");
        assert_eq!(step(&["primary old", "a behind", "b tuned", "c"]), "switch to c");
    }
}
