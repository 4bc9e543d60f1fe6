//! Endpoints as the API shows them.

use flint_control::api::{Endpoint, EndpointState};
use flint_control::point::time_of;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeState, ComputeStatus, LAPSED, Role, StartOutcome};
use flint_service::{ApiError, tls};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::endpoints::{self, FENCED};
use crate::store::EndpointRow;
use crate::{Controller, branches};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.');

pub fn url(user: &str, password: &str, hosts: &str) -> String {
    format!("postgresql://{user}:{}@{hosts}", utf8_percent_encode(password, ESCAPED))
}

pub fn address(controller: &Controller, row: &EndpointRow) -> String {
    let agent_address = controller.agents.address(&row.agent).unwrap_or_default();
    let host = agent_address.rsplit_once(':').map_or(row.agent.as_str(), |(host, _)| host);
    format!("{host}:{}", row.port)
}

/// With its URL. `seen` is the agent's answer, if it gave one.
pub fn one(
    controller: &Controller,
    row: &EndpointRow,
    seen: Option<Option<&ComputeStatus>>,
) -> Result<Endpoint, ApiError> {
    let password = controller.store.password(row.branch.id, row.at)?.ok_or_else(branches::gone)?;
    let endpoint = without_url(controller, row, seen);
    let mut url = format!("{}/postgres", url("postgres", &password, &endpoint.address));
    if row.port_is_reused {
        url += &format!("?{}", branch_option(endpoints::spec(controller, row).branch));
    }
    Ok(Endpoint { url: Some(url), ..endpoint })
}

/// The part of a URL's query without which an endpoint on a reused port refuses a login.
pub fn branch_option(branch: BranchId) -> String {
    format!("options=-cflint.expected_branch%3D{branch}")
}

pub fn started(
    controller: &Controller,
    row: &EndpointRow,
    StartOutcome { status, disabled_subscriptions }: StartOutcome,
) -> Result<Endpoint, ApiError> {
    Ok(Endpoint { disabled_subscriptions, ..one(controller, row, Some(Some(&status)))? })
}

pub async fn all(controller: &Controller, rows: &[EndpointRow]) -> Vec<Endpoint> {
    let survey = controller.agents.survey().await;
    let seen = |row: &EndpointRow| survey.get(&row.agent).map(|computes| computes.get(&row.key()));
    rows.iter().map(|row| without_url(controller, row, seen(row))).collect()
}

fn without_url(
    controller: &Controller,
    row: &EndpointRow,
    seen: Option<Option<&ComputeStatus>>,
) -> Endpoint {
    let compute = seen.flatten();
    let (report, started) =
        (compute.and_then(|it| it.report.as_ref()), compute.and_then(|it| it.started));
    let replica = report.filter(|_| compute.is_some_and(|it| it.spec.role == Role::Replica));
    let has_old_role = compute.is_some_and(|it| it.spec.role != row.role);
    let (state, error) = match compute.map(|compute| compute.state) {
        Some(ComputeState::Running) if has_old_role => (EndpointState::Starting, None),
        Some(ComputeState::Running) if compute.is_some_and(|it| row.has_lapsed(it)) => {
            (EndpointState::Unready, Some(LAPSED.to_owned()))
        }
        Some(ComputeState::Running) => match compute.and_then(|it| it.outage.as_ref()) {
            Some(outage) => (EndpointState::Unready, Some(outage.cause.clone())),
            None => (EndpointState::Running, None),
        },
        Some(ComputeState::Starting) => {
            (EndpointState::Starting, compute.and_then(|it| it.error.clone()))
        }
        Some(ComputeState::Draining) => (EndpointState::Draining, None),
        Some(ComputeState::Fenced) => (EndpointState::Stopped, Some(FENCED.to_owned())),
        None if seen.is_none() => {
            (EndpointState::Unknown, Some(format!("{} does not answer", row.agent)))
        }
        None if row.should_run => {
            (EndpointState::Starting, controller.retries.last_error(&row.key()))
        }
        None => (EndpointState::Stopped, row.stop_cause.clone()),
    };
    let scheme = if tls::services().is_some() { "https" } else { "http" };
    let agent_address = controller.agents.address(&row.agent).unwrap_or(row.agent.to_string());
    Endpoint {
        tenant: row.tenant.name.clone(),
        name: row.name.clone(),
        branch: row.branch.name.clone(),
        role: row.role,
        at: row.at,
        managed: row.managed,
        state,
        error,
        agent: row.agent.clone(),
        address: address(controller, row),
        readiness_url: format!("{scheme}://{agent_address}/health/{}", row.key()),
        settings: flint_proto::setting_rules::of_endpoint(
            row.role,
            &row.branch.settings,
            &row.settings,
        ),
        url: None,
        pid: compute.and_then(|compute| compute.pid),
        dir: compute.and_then(|compute| compute.dir.clone()),
        started_at: started.map(|it| time_of(it.at)),
        start_seconds: started.map(|it| it.seconds),
        lag: replica.and_then(|it| it.lag),
        lag_is_stale: replica.is_some_and(|it| it.lag.is_none()),
        warming: report.is_some_and(|it| it.warming),
        vacuum_held_by: report.and_then(|it| it.vacuum_held_by.clone()),
        disabled_subscriptions: Vec::new(),
        counters: report.map(|it| it.counters.clone()).unwrap_or_default(),
    }
}
