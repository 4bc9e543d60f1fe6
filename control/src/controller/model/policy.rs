//! A tenant's settings and limits, and who may change them to what.

use flint_control::api::ChangeTenant;
use flint_control::duration;
use flint_control::limits::Limits;
use flint_proto::agent_api::{DEFAULT_SLOT_WAL, HostRule};
use flint_proto::host_rule::HOST_RULES_MAX;
use flint_service::{ApiError, ApiResult};
use serde::{Deserialize, Serialize};

use super::settings;

const HISTORY_SECONDS_MAX_DEFAULT: u32 = 7 * 24 * 3600;

#[derive(Clone, Serialize, Deserialize)]
pub struct Policy {
    pub history_seconds: u32,
    pub replica_lease_seconds: u32,
    pub host_rules: Vec<HostRule>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub granted: Granted,
}

/// What an admin has set for the tenant. Its own tokens may lower a value, and go back up to this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Granted {
    pub history_seconds: u32,
    pub replica_lease_seconds: u32,
    /// The highest `max_slot_wal_keep_size` since the limit on slots last changed.
    pub slot_wal_bytes: u64,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            history_seconds: 24 * 3600,
            replica_lease_seconds: 6 * 3600,
            host_rules: Vec::new(),
            limits: Limits::default(),
            granted: Granted::default(),
        }
    }
}

/// The error of a request that only an admin token, or a higher limit, would let through.
pub fn over_limit(message: impl std::fmt::Display) -> ApiError {
    ApiError::new(axum::http::StatusCode::FORBIDDEN, message).with_code("over_limit")
}

impl Policy {
    /// The most WAL that one of the tenant's slots may hold, whatever its branch's settings say.
    pub fn slot_wal_bytes(&self) -> u64 {
        let limit = self.limits.slot_wal_bytes.or(settings::slot_bytes(DEFAULT_SLOT_WAL));
        limit.expect("the default is a size").max(self.granted.slot_wal_bytes)
    }

    pub fn changed(mut self, change: ChangeTenant, is_admin: bool) -> ApiResult<Policy> {
        let ChangeTenant { history_seconds, replica_lease_seconds, host_rules, limits } = change;
        if is_admin {
            self.change_limits(limits)?;
            let granted = &mut self.granted;
            granted.history_seconds = history_seconds.unwrap_or(granted.history_seconds);
            granted.replica_lease_seconds =
                replica_lease_seconds.unwrap_or(granted.replica_lease_seconds);
        } else if !limits.is_empty() {
            let message = "only an admin token can change a tenant's limits";
            return Err(ApiError::new(axum::http::StatusCode::FORBIDDEN, message));
        } else {
            self.check_bounds(history_seconds, replica_lease_seconds)?;
        }
        self.history_seconds = history_seconds.unwrap_or(self.history_seconds);
        self.replica_lease_seconds = replica_lease_seconds.unwrap_or(self.replica_lease_seconds);
        if let Some(rules) = host_rules {
            if rules.len() > HOST_RULES_MAX {
                let message = format!("a tenant has up to {HOST_RULES_MAX} host rules");
                return Err(ApiError::bad_request(message));
            }
            rules.iter().try_for_each(|it| it.line().map(drop)).map_err(ApiError::bad_request)?;
            self.host_rules = rules;
        }
        Ok(self)
    }

    fn change_limits(
        &mut self,
        changes: serde_json::Map<String, serde_json::Value>,
    ) -> ApiResult<()> {
        let wrong = |error| ApiError::bad_request(format!("the limits are wrong: {error}"));
        let mut all = serde_json::to_value(&self.limits).map_err(wrong)?;
        for (name, value) in changes {
            if name == "slot_wal_bytes" {
                self.granted.slot_wal_bytes = 0;
            }
            let is_empty_list = name == "outbound" && value.is_null();
            all[name] = if is_empty_list { serde_json::json!([]) } else { value };
        }
        self.limits = serde_json::from_value(all).map_err(wrong)?;
        self.limits.check().map_err(ApiError::bad_request)
    }

    /// A value that stays as it is passes, so that a call is safe to repeat.
    fn check_bounds(&self, history: Option<u32>, lease: Option<u32>) -> ApiResult<()> {
        let (Policy { limits, granted, .. }, least) =
            (self, self.limits.history_min_seconds.unwrap_or(0));
        for (what, wanted, now, granted, min) in [
            ("history", history, self.history_seconds, granted.history_seconds, least),
            ("replica lease", lease, self.replica_lease_seconds, granted.replica_lease_seconds, 0),
        ] {
            let default = HISTORY_SECONDS_MAX_DEFAULT.max(granted).max(now).max(min);
            let max = limits.history_max_seconds.unwrap_or(default);
            let (side, bound, flag) = match wanted.filter(|wanted| *wanted != now) {
                Some(wanted) if wanted > max => ("most", max, "--history-max"),
                Some(wanted) if wanted < min => ("least", min, "--history-min"),
                _ => continue,
            };
            return Err(over_limit(format!(
                "the tenant's {what} has a limit of at {side} {}; an admin can change that with \
                 `flint tenant set {flag}`",
                duration::format(bound)
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const DAY: u32 = 24 * 3600;

    fn change(policy: &Policy, is_admin: bool, body: Value) -> Result<Policy, String> {
        policy.clone().changed(from_value(body).unwrap(), is_admin).map_err(|it| it.message)
    }

    #[test]
    fn a_tenant_stays_within_a_week_or_what_an_admin_has_set() {
        let days = |policy: &Policy, days: u32| {
            change(policy, false, json!({"history_seconds": days * DAY}))
        };
        let new = Policy::default();
        assert!(days(&new, 7).is_ok() && days(&new, 8).err().unwrap().contains("at most 7days"));
        assert!(change(&new, false, json!({"replica_lease_seconds": 8 * DAY})).is_err());

        let lowered = days(&change(&new, true, json!({"history_seconds": 30 * DAY})).unwrap(), 0);
        let lowered = lowered.unwrap();
        assert!(days(&lowered, 30).is_ok() && days(&lowered, 31).is_err());

        let bounds = json!({"history_min_seconds": 2 * DAY, "history_max_seconds": 3 * DAY});
        let bounded = change(&lowered, true, json!({"limits": bounds})).unwrap();
        assert_eq!(
            [0, 1, 2, 3, 4].map(|it| days(&bounded, it).is_ok()),
            [true, false, true, true, false]
        );
        assert!(change(&bounded, true, json!({"history_seconds": 3650 * DAY})).is_ok());
    }

    #[test]
    fn limits_are_merged_and_checked() {
        let set = |policy: &Policy, limits| change(policy, true, json!({"limits": limits}));
        let one = set(&Policy::default(), json!({"cpu_cores": 0.5, "outbound": ["db:5"]})).unwrap();
        let two = set(&one, json!({"outbound": null, "branches": 3})).unwrap();
        let expected = Limits { cpu_cores: Some(0.5), branches: Some(3), ..Limits::default() };
        assert_eq!(two.limits, expected);
        for wrong in [json!({"cpu": null}), json!({"cpu_cores": 0}), json!({"disk_bytes": 1})] {
            assert!(set(&two, wrong).is_err());
        }
        assert!(change(&two, false, json!({"limits": {"cpu_cores": null}})).is_err());
    }
}
