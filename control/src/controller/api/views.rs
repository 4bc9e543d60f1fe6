//! Rows as the API shows them.

use flint_control::api::{Branch, Endpoint, EndpointState, Following, Moment, Tenant};
use flint_control::point::time_of;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeState, ComputeStatus, LAPSED, Role, StartOutcome};
use flint_proto::credential::{Claims, Grant};
use flint_proto::pageserver_api::Position;
use flint_proto::setting_rules::of_endpoint;
use flint_service::{ApiResult, tls};

use super::Api;
use crate::actuate::Fleet;
use crate::model::{
    Access, BranchRow, EndpointRow, FENCED, Policy, SUPERUSER, Stage, TenantRow, urls,
};

pub fn tenant(fleet: &Fleet, TenantRow { name, id, policy, .. }: TenantRow) -> Tenant {
    let Policy { history_seconds, replica_lease_seconds, host_rules, limits, .. } = policy;
    let pageservers = fleet.layout().placement(id).serving;
    Tenant { name, id, history_seconds, replica_lease_seconds, host_rules, limits, pageservers }
}

pub fn branch(api: &Api, row: BranchRow) -> Branch {
    let moment = |at: Position| Moment { lsn: at.lsn, time: time_of(at.time) };
    Branch {
        held_by: api.holds.on(&row),
        safekeeper_group: (row.stage == Stage::Awake)
            .then(|| api.fleet.layout().home(row.id).group),
        is_backup: row.is_backup(),
        restored_at: row.restored.map(|it| time_of(it.at)),
        name: row.name,
        id: row.id,
        parent: row.parent,
        origin: moment(row.origin),
        history_start: moment(row.start),
        replicas: row.replicas.unwrap_or_default(),
        suspend_after_seconds: row.suspend_after_seconds,
        expires_at: row.expires_at,
        protected: row.is_protected,
        settings: row.settings.values(),
    }
}

pub fn following(fleet: &Fleet) -> anyhow::Result<Vec<Following>> {
    let show = |row: &BranchRow| {
        let address = row.source.as_ref()?.address.clone();
        let state = fleet.relays.lock().get(&row.id).cloned();
        let state = state.unwrap_or_else(|| Err("the controller is connecting".into()));
        let (lag_bytes, error) = (state.clone().ok(), state.err());
        Some(Following {
            tenant: row.tenant.clone(),
            branch: row.name.clone(),
            address,
            lag_bytes,
            error,
        })
    };
    Ok(fleet.store.active()?.awake().filter_map(show).collect())
}

pub fn wal_url(fleet: &Fleet, access: &Access, branch: &BranchRow) -> String {
    let hosts = fleet.storage.replication_addresses(branch.id).join(",");
    let (tenant, grant) = (branch.tenant_id, Grant::Wal);
    // A stock standby has no way to get a new password, so this one does not expire.
    let claims =
        Claims { tenant, branch: branch.id, grant, issued: branch.wal_url_serial(), expires: 0 };
    let password = fleet.storage_token.issue(claims).0;
    // Without the timeout, a frozen safekeeper would keep its client from trying the next.
    let mut wal = url(access, &branch.id.to_string(), &password, &hosts) + "?connect_timeout=10";
    if tls::services().is_some() {
        wal += "&sslmode=require";
    }
    wal
}

fn url(access: &Access, user: &str, password: &str, hosts: &str) -> String {
    match access.read_only {
        true => format!("postgresql://{user}@{hosts}"),
        false => format!("postgresql://{user}:{}@{hosts}", urls::escape(password)),
    }
}

/// Shows an endpoint with its URL. `seen` is the agent's answer, if it gave one.
pub fn endpoint(
    fleet: &Fleet,
    access: &Access,
    row: &EndpointRow,
    seen: Option<Option<&ComputeStatus>>,
) -> ApiResult<Endpoint> {
    let (branch, lsn) = row.password_at();
    let password = fleet.store.password(branch, lsn)?;
    let endpoint = without_url(fleet, access, row, seen);
    let mut url = format!("{}/postgres", url(access, SUPERUSER, &password, &endpoint.address));
    if row.port_is_reused {
        url += &format!("?{}", branch_option(row.url_branch.unwrap_or(row.stored_branch())));
    }
    Ok(Endpoint { url: Some(url), ..endpoint })
}

/// The part of a URL's query without which an endpoint on a reused port refuses a login.
fn branch_option(branch: BranchId) -> String {
    format!("options=-cflint.expected_branch%3D{branch}")
}

pub fn started(
    fleet: &Fleet,
    access: &Access,
    (row, outcome): (EndpointRow, StartOutcome),
) -> ApiResult<Endpoint> {
    let StartOutcome { status, disabled_subscriptions } = outcome;
    Ok(Endpoint { disabled_subscriptions, ..endpoint(fleet, access, &row, Some(Some(&status)))? })
}

pub async fn endpoints(fleet: &Fleet, access: &Access, rows: &[EndpointRow]) -> Vec<Endpoint> {
    let survey = fleet.agents.survey().await;
    let seen =
        |row: &EndpointRow| survey.has_answer_from(&row.agent).then(|| survey.compute_of(row));
    rows.iter().map(|row| without_url(fleet, access, row, seen(row))).collect()
}

fn without_url(
    fleet: &Fleet,
    access: &Access,
    row: &EndpointRow,
    seen: Option<Option<&ComputeStatus>>,
) -> Endpoint {
    let compute = seen.flatten();
    let (report, started) =
        (compute.and_then(|it| it.report.as_ref()), compute.and_then(|it| it.started));
    let replica = report.filter(|_| compute.is_some_and(|it| it.spec.role == Role::Replica));
    let (state, error) = state_and_error(access, row, seen, fleet.retries.last_error(&row.key()));
    let scheme = if tls::services().is_some() { "https" } else { "http" };
    let agent_address = fleet.agents.address(&row.agent).unwrap_or(row.agent.to_string());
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
        address: fleet.agents.sql_address(row),
        readiness_url: format!("{scheme}://{agent_address}/health/{}", row.key()),
        settings: of_endpoint(row.role, &row.branch.settings, &row.settings),
        url: None,
        pid: compute.and_then(|compute| compute.pid),
        dir: compute.and_then(|compute| compute.dir.clone()),
        started_at: started.map(|it| time_of(it.at)),
        start_seconds: started.map(|it| it.seconds),
        lag: replica.and_then(|it| it.lag),
        lag_is_stale: replica.is_some_and(|it| it.lag.is_none()),
        is_outdated: compute.is_some_and(|it| it.is_outdated),
        warming: report.is_some_and(|it| it.warming),
        vacuum_held_by: report.and_then(|it| it.vacuum_held_by.clone()),
        disabled_subscriptions: Vec::new(),
        counters: report.map(|it| it.counters.clone()).unwrap_or_default(),
    }
}

/// `failed_start` is the error of the controller's last attempt to start the endpoint.
fn state_and_error(
    access: &Access,
    row: &EndpointRow,
    seen: Option<Option<&ComputeStatus>>,
    failed_start: Option<String>,
) -> (EndpointState, Option<String>) {
    let (state, error) = match seen {
        Some(Some(compute)) => state_of(row, compute),
        _ if row.is_suspended => (EndpointState::Suspended, failed_start),
        Some(None) if row.should_run => (EndpointState::Starting, failed_start),
        Some(None) => (EndpointState::Stopped, row.stop_cause.clone()),
        None => (EndpointState::Unknown, Some(format!("{} does not answer", row.agent))),
    };
    // After its first colon, the error of a start quotes Postgres's log, which can have passwords.
    match error.as_ref().and_then(|all| all.split_once(':')) {
        Some((headline, _))
            if access.read_only
                && matches!(state, EndpointState::Starting | EndpointState::Suspended) =>
        {
            (state, Some(headline.into()))
        }
        _ => (state, error),
    }
}

fn state_of(row: &EndpointRow, compute: &ComputeStatus) -> (EndpointState, Option<String>) {
    match (compute.state, &compute.outage) {
        (ComputeState::Starting, _) => (EndpointState::Starting, compute.error.clone()),
        (ComputeState::Draining, _) => (EndpointState::Draining, None),
        (ComputeState::Fenced, _) => (EndpointState::Stopped, Some(FENCED.into())),
        _ if compute.spec.role != row.role => (EndpointState::Starting, None),
        _ if row.has_lapsed(compute) => (EndpointState::Unready, Some(LAPSED.into())),
        (_, Some(outage)) => (EndpointState::Unready, Some(outage.cause.clone())),
        (_, None) => (EndpointState::Running, compute.error.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::model::{ADMIN, samples};

    #[test]
    fn a_read_only_token_gets_no_quote_from_the_log() {
        let error = "Postgres did not start: FATAL:  password=swordfish";
        let row = samples::endpoint("e", samples::root_branch(), "a");
        let restarting = json!({
            "tenant": "t", "endpoint": "e", "spec": row.spec(&Default::default()),
            "state": "starting", "altered": {}, "error": error,
        });
        let restarting: ComputeStatus = from_value(restarting).unwrap();
        let read_only = Access { read_only: true, ..ADMIN.clone() };
        // The failed start is the agent's own, or one that the controller ordered.
        for (compute, failed_start) in [(Some(&restarting), None), (None, Some(error.to_owned()))] {
            let shown = |access: &Access| {
                state_and_error(access, &row, Some(compute), failed_start.clone()).1
            };
            assert_eq!(shown(&ADMIN).as_deref(), Some(error));
            assert_eq!(shown(&read_only).as_deref(), Some("Postgres did not start"));
        }
    }
}
