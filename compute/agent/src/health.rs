//! What an agent tells load balancers and Prometheus.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, Query, State};
use axum::routing::get;
use axum::{Json, Router};
use flint_proto::agent_api::{APPLY_DELAY, ComputeKey, ComputeStatus, Role};
use flint_service::http::{Caller, Service};
use flint_service::metrics::{Labels, Scrape};
use flint_service::{ApiError, ApiResult, Token};

use crate::access::certificates;
use crate::host::Host;
use crate::registry::Registry;

const FIRST_CHECK_WAIT: Duration = Duration::from_secs(5);

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Requirements {
    max_lag: Option<String>,
    role: Option<Role>,
}

impl Registry {
    fn token(&self) -> Option<&Token> {
        let Host { token, token_file, .. } = &*self.host;
        token.get().or_else(|| Token::load(token_file).ok().map(|it| token.get_or_init(|| it)))
    }
}

impl Service for Registry {
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        let own = self.token().ok_or_else(|| {
            ApiError::unavailable("the agent has no token; `flint node token NAME` prints it")
        })?;
        own.matches(token.as_bytes()).then_some(Caller::Operator).ok_or_else(ApiError::wrong_token)
    }

    fn metrics_token(&self) -> Option<Token> {
        self.token().map(Token::metrics_part)
    }

    fn open_routes(self: Arc<Self>) -> Router {
        Router::new().route("/health/{tenant}/{endpoint}", get(readiness)).with_state(self)
    }

    fn measure(&self, scrape: &mut Scrape) {
        for status in self.list() {
            if status.dir.as_ref().is_some_and(|dir| certificates::are_pending(&self.host, dir)) {
                scrape.pending(format_args!("the certificates of {}", status.key));
            }
            let is_ready = status.is_ready();
            let ComputeStatus { key, spec, started, report, usage, is_outdated, .. } = status;
            let (tenant, endpoint) = (&key.tenant, &key.endpoint);
            let labels: Labels = &[("tenant", tenant), ("endpoint", endpoint)];
            let role = spec.role.as_str();
            let with_role = [labels, &[("role", &role)]].concat();
            scrape.flag("flint_compute_up", "Whether it is ready", &with_role, is_ready);
            let help = "Whether it runs other programs than are installed";
            scrape.flag("flint_compute_outdated", help, labels, is_outdated);
            let is_delayed = spec.role == Role::Replica && spec.settings.contains_key(APPLY_DELAY);
            scrape.flag("flint_compute_delayed", "Whether it lags on purpose", labels, is_delayed);
            if let Some(hold) = report.as_ref().and_then(|report| report.vacuum_held_by.as_ref()) {
                let name = "flint_compute_vacuum_held_transactions";
                let help = "The age of the oldest xmin that a standby needs";
                let labels = [labels, &[("standby", &hold.standby)]].concat();
                scrape.gauge(name, help, &labels, hold.transactions as f64);
            }
            if let Some(usage) = usage {
                let name = "flint_compute_cpu_seconds_total";
                scrape.counter(name, "Its CPU time", labels, usage.cpu_seconds as u64);
            }
            let mut gauge = |name, help, value| scrape.gauge(name, help, labels, value);
            if let Some(usage) = usage {
                gauge("flint_compute_memory_bytes", "Its memory", usage.memory_bytes as f64);
                gauge("flint_compute_disk_bytes", "Its local disk space", usage.disk_bytes as f64);
                gauge("flint_compute_connections", "Its sessions", usage.connections.into());
            }
            if let Some(started) = started {
                gauge("flint_compute_start_seconds", "Its last start", started.seconds);
            }
            if spec.role == Role::Replica {
                let lag = report.as_ref().and_then(|report| report.lag);
                let is_stale = lag.is_none();
                gauge("flint_compute_lag_stale", "Whether its lag is unknown", is_stale.into());
                if let Some(lag) = lag {
                    gauge("flint_compute_lag_bytes", "WAL to replay", lag.bytes as f64);
                    gauge("flint_compute_lag_seconds", "The age of its data", lag.seconds);
                }
            }
            for (name, &value) in report.iter().flat_map(|report| &report.counters) {
                let labels = [labels, &[("event", name)]].concat();
                scrape.counter("flint_compute_events_total", "flint_stat_counters", &labels, value);
            }
        }
    }
}

async fn readiness(
    State(registry): State<Arc<Registry>>,
    Path(key): Path<ComputeKey>,
    Query(required): Query<Requirements>,
) -> ApiResult<Json<serde_json::Value>> {
    let max_lag = required.max_lag.as_deref().map(flint_service::parse_duration).transpose();
    let max_lag = max_lag.map_err(|_| ApiError::bad_request("write max_lag like 5s or 200ms"))?;
    let not = |cause: String| Err(ApiError::unavailable(cause).with_code("not_ready"));
    let status = status_after_trial_login(&registry, &key).await;
    let Some(ComputeStatus { spec, report, outage, .. }) = status else {
        return not("it takes no new connections".into());
    };
    if let Some(outage) = outage {
        return not(outage.cause);
    }
    if required.role.is_some_and(|role| role != spec.role) {
        return not(format!("it is a {}", spec.role.as_str()));
    }
    if let Some(limit) = max_lag.filter(|_| spec.role == Role::Replica) {
        let Some(lag) = report.and_then(|report| report.lag) else {
            return not("its lag is stale: it does not hear from the safekeepers".into());
        };
        if lag.seconds > limit.as_secs_f64() {
            return not(format!("it is {} s behind", lag.seconds));
        }
    }
    Ok(Json(serde_json::json!({"status": "ready"})))
}

/// Returns the status of a running compute. If it has just started, this waits for its trial login.
async fn status_after_trial_login(registry: &Registry, key: &ComputeKey) -> Option<ComputeStatus> {
    let started = Instant::now();
    while started.elapsed() < FIRST_CHECK_WAIT {
        let status = registry.running(key)?;
        let is_checked = status.report.as_ref().is_some_and(|it| it.health.login_is_checked);
        if is_checked || status.outage.is_some() {
            return Some(status);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    None
}
