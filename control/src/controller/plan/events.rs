//! The sentences of those events whose cause has to be worked out.

use flint_proto::agent_api::{Crash, Name};

use crate::model::{CopyChange, EndpointRow, Layout, Survey};

/// Why a primary is replaced, as the end of a sentence that has named it.
pub fn failover_cause(primary: &EndpointRow, survey: &Survey, is_host_away: bool) -> String {
    let (agent, compute) = (&primary.agent, survey.compute_of(primary));
    match compute.filter(|it| it.pid.is_some()).map(|it| &it.outage) {
        _ if is_host_away => format!("neither it nor its host {agent} answered any more"),
        Some(Some(outage)) => format!("it could not serve ({})", outage.cause),
        Some(None) => "the safekeepers no longer heard from it".into(),
        None => format!("it could not be started on {agent}"),
    }
}

pub fn crash(endpoint: &Name, crash: &Crash) -> String {
    match &crash.cause {
        Some(cause) => {
            format!("Endpoint \"{endpoint}\" was killed and restarted, because {cause}.")
        }
        None => format!(
            "Endpoint \"{endpoint}\" was restarted, because Postgres had exited unexpectedly."
        ),
    }
}

/// Why something leaves a node. `is_lost` is whether that has been silent for too long.
pub fn leaving_cause(node: &Name, layout: &Layout, is_lost: bool) -> String {
    match layout.is_active(node) {
        _ if is_lost => format!("because {node} no longer answered"),
        true => "on request or to spread the load".into(),
        false => format!("because {node} was being drained"),
    }
}

pub fn change_of_copies(change: &CopyChange, cause: impl Fn(&Name) -> String) -> Option<String> {
    Some(match (&change.remove, &change.add) {
        (Some(old), Some(new)) => {
            format!("The tenant moved from page server {old} to {new}, {}.", cause(old))
        }
        (Some(old), None) => format!("The tenant left page server {old}, {}.", cause(old)),
        (None, Some(new)) => {
            format!("The tenant got a copy on page server {new}, because it had too few.")
        }
        (None, None) => return None,
    })
}
