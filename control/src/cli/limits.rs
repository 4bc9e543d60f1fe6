//! A tenant's limits as flags of `flint tenant set`, and as the command prints them.

use anyhow::{Context, ensure};
use flint_control::api::Tenant;
use flint_control::limits::Limits;
use flint_control::{duration, size};
use flint_proto::outbound::OutboundRule;
use flint_service::parse_duration;
use serde_json::{Map, Value, json};

use crate::output;

/// Each flag's value is already as the API takes it, in which null removes a limit.
#[derive(clap::Args)]
#[command(next_help_heading = "Limits, which need an admin token and which \"none\" removes")]
pub struct Flags {
    /// The cores that its endpoints on one host share, like 2 or 0.5
    #[arg(long, value_name = "CORES", value_parser = or_none(cores))]
    cpu: Option<Value>,
    /// The memory that its endpoints on one host share
    #[arg(long, value_name = "SIZE", value_parser = or_none(size::parse))]
    memory: Option<Value>,
    /// The local disk space that its endpoints on one host share
    #[arg(long, value_name = "SIZE", value_parser = or_none(size::parse))]
    disk: Option<Value>,
    /// The pages and the WAL of all its branches, with their history
    #[arg(long, value_name = "SIZE", value_parser = or_none(size::parse))]
    storage: Option<Value>,
    /// The longest history and replica lease that its tokens can set; 7 days without a limit
    #[arg(long, value_name = "TIME", value_parser = or_none(seconds))]
    history_max: Option<Value>,
    /// The shortest history that its tokens can set
    #[arg(long, value_name = "TIME", value_parser = or_none(seconds))]
    history_min: Option<Value>,
    /// The WAL that a replication slot can hold; 32GB without a limit
    #[arg(long, value_name = "SIZE", value_parser = or_none(size::parse))]
    slot_wal: Option<Value>,
    /// The number of branches beyond which its tokens make none; 1000 without a limit
    #[arg(long, value_name = "COUNT", value_parser = or_none(count))]
    branches_max: Option<Value>,
    /// The number of endpoints beyond which its tokens make none; 100 without a limit
    #[arg(long, value_name = "COUNT", value_parser = or_none(count))]
    endpoints_max: Option<Value>,
    /// The number of page servers that have it, over which its reads are spread; 2 without this
    #[arg(long, value_name = "COUNT", value_parser = or_none(count))]
    copies: Option<Value>,
    /// Replaces the places that its endpoints may connect to, like db.example.com:5432 or 10.0.0.0/8
    #[arg(long, value_name = "DESTINATION", value_parser = or_none(str::parse::<OutboundRule>))]
    allow_outbound: Vec<Value>,
}

fn or_none<T: serde::Serialize, E>(
    parse: fn(&str) -> Result<T, E>,
) -> impl Fn(&str) -> Result<Value, E> + Clone {
    move |text| match text.trim().eq_ignore_ascii_case("none") {
        true => Ok(Value::Null),
        false => Ok(json!(parse(text)?)),
    }
}

pub fn seconds(text: &str) -> anyhow::Result<u32> {
    let length = parse_duration(text).map_err(anyhow::Error::msg)?;
    length.as_millis().div_ceil(1000).try_into().context("that is too long")
}

fn cores(text: &str) -> anyhow::Result<f64> {
    let cores = text.trim().parse().ok().filter(|cores: &f64| cores.is_finite());
    cores.context("write a number of cores, like 2 or 0.5")
}

fn count(text: &str) -> anyhow::Result<u32> {
    text.trim().parse().ok().context("write a whole number")
}

impl Flags {
    pub fn changes(self) -> anyhow::Result<Map<String, Value>> {
        let outbound = match &self.allow_outbound[..] {
            [] => None,
            [Value::Null] => Some(Value::Null),
            all => {
                ensure!(!all.contains(&Value::Null), "give either destinations or none");
                Some(all.into())
            }
        };
        let all = [
            ("cpu_cores", self.cpu),
            ("memory_bytes", self.memory),
            ("disk_bytes", self.disk),
            ("storage_bytes", self.storage),
            ("history_max_seconds", self.history_max),
            ("history_min_seconds", self.history_min),
            ("slot_wal_bytes", self.slot_wal),
            ("branches", self.branches_max),
            ("endpoints", self.endpoints_max),
            ("copies", self.copies),
            ("outbound", outbound),
        ];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }
}

/// A bound never changes the history itself, because a shorter one loses data.
pub fn warn_if_out_of_bounds(Tenant { history_seconds, limits, .. }: &Tenant) {
    let bounds =
        limits.history_min_seconds.unwrap_or(0)..=limits.history_max_seconds.unwrap_or(u32::MAX);
    if !bounds.contains(history_seconds) {
        output::progress(format_args!(
            "the history stays at {}, which is outside these bounds; --history changes it",
            duration::format(*history_seconds)
        ));
    }
}

/// Prints a line with the limits that are set, if any is.
pub fn print(limits: &Limits) -> anyhow::Result<()> {
    let all = [
        ("cpu", limits.cpu_cores.map(|cores| cores.to_string())),
        ("memory", limits.memory_bytes.map(size::format)),
        ("disk", limits.disk_bytes.map(size::format)),
        ("storage", limits.storage_bytes.map(size::format)),
        ("history-max", limits.history_max_seconds.map(duration::format)),
        ("history-min", limits.history_min_seconds.map(duration::format)),
        ("slot-wal", limits.slot_wal_bytes.map(size::format)),
        ("branches-max", limits.branches.map(|count| count.to_string())),
        ("endpoints-max", limits.endpoints.map(|count| count.to_string())),
        ("copies", limits.copies.map(|count| count.to_string())),
    ];
    let outbound = limits.outbound.iter().map(|rule| format!("allow-outbound {rule}"));
    let set = all.into_iter().filter_map(|(flag, value)| Some(format!("{flag} {}", value?)));
    match Vec::from_iter(set.chain(outbound)).join(", ") {
        line if line.is_empty() => Ok(()),
        line => output::result(format_args!("\nLimits: {line}")),
    }
}
