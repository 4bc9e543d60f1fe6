//! Runs the scripts in `transcripts/`. `UPDATE_GOLDENFILES=1` rewrites their output, for review.
//!
//! An LSN is written as the number of its segment. Tenant `t` is the only one.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_control::api::Replicas;
use flint_proto::agent_api::{ComputeStatus, Name, Storage};
use flint_proto::pageserver_api::History;
use flint_proto::safekeeper_api::BranchStatus;
use goldenscript::{Command, Runner};
use serde_json::{from_value, json};

use super::replicas::{Step, next_step};
use super::{endpoint, failover, placement, retention};
use crate::model::samples::{self, at};
use crate::model::{Active, ActiveTenant, BranchRow, EndpointRow, Survey};

#[derive(Default)]
struct World {
    agents: BTreeMap<Name, Option<Duration>>,
    branches: HashMap<String, BranchRow>,
    rows: BTreeMap<Name, EndpointRow>,
    survey: Survey,
    detector: failover::Detector,
    clock: Option<Instant>,
}

impl Runner for World {
    fn run(&mut self, command: &Command) -> Result<String, Box<dyn Error>> {
        let args: HashMap<_, _> = command.args.iter().map(|it| (it.name(), &*it.value)).collect();
        let (text, has) = (|key| args.get(key).copied(), |key| args.contains_key(key));
        let number = |key| text(key).map(|it| it.parse::<u64>().unwrap());
        let name = || command.args[0].value.parse::<Name>();
        let branch = self.branches.entry(text("branch").unwrap_or("main").into());
        let branch = branch.or_insert_with(samples::root_branch).clone();
        let endpoints = self.rows.values().filter(|it| it.should_run).cloned().collect();
        let tenant = Arc::new(ActiveTenant { row: samples::tenant(), branches: vec![], endpoints });
        let active = Active([(branch.tenant.clone(), tenant.clone())].into());
        let mut lines = Vec::new();
        match &*command.name {
            "reset" => *self = World::default(),
            // An agent answers, or has been `away` for some seconds.
            "agent" => {
                self.agents.insert(name()?, number("away").map(Duration::from_secs));
                self.survey.0.entry(name()?).or_default();
                self.survey.0.retain(|agent, _| self.agents[agent].is_none());
            }
            // An endpoint's row, and unless it is `absent`, a compute that agrees with it.
            "primary" | "replica" => {
                let mut row = samples::endpoint(name()?.as_str(), branch, text("on").unwrap());
                (row.role, row.managed) = (from_value(json!(command.name))?, has("managed"));
                row.settings.extend(text("set").map(|name| (name.into(), "1".into())));
                self.agents.entry(row.agent.clone()).or_default();
                let computes = self.survey.0.entry(row.agent.clone()).or_default();
                computes.insert(row.key(), compute(&row, &args)?);
                computes.retain(|key, _| !has("absent") || *key != row.key());
                row.role = text("recorded_as").map_or(Ok(row.role), |it| from_value(json!(it)))?;
                row.should_run = !has("stopped");
                self.rows.insert(name()?, row);
            }
            "place" => {
                let others = self.agents.iter().filter(|it| Some(it.0.as_str()) != text("not"));
                let agents = others.map(|(agent, away)| (agent.clone(), away.is_some()));
                let agent = placement::choose(agents, &active, branch.id);
                lines.push(agent.map_or("nowhere".into(), |agent| format!("on {agent}")));
            }
            "replicas" => {
                let wanted =
                    Replicas { count: number("count").unwrap() as u32, ..Default::default() };
                let away_for = |agent: &Name| self.agents[agent];
                lines.push(
                    match next_step((branch.id, &wanted), &tenant.endpoints, &self.survey, away_for)
                    {
                        Some(Step::Add { .. }) => "add one".into(),
                        Some(Step::Remove(row)) => format!("remove {}", row.name),
                        Some(Step::Update(row)) => format!("update {}", row.name),
                        None => "no change".into(),
                    },
                );
            }
            "reconcile" => {
                for (agent, key) in endpoint::unsettled(&active, &self.survey, &Storage::default())
                {
                    let row = active.endpoint(&key).filter(|row| row.agent == agent);
                    let action = row.and_then(|row| {
                        endpoint::next_action(row, self.survey.compute_of(row), &Storage::default())
                    });
                    let action = action.map_or("Stop".into(), |it| format!("{it:?}"));
                    lines.push(format!("{action} {} on {agent}", key.endpoint));
                }
            }
            // Looks at the primaries once a second, with a patience of five, until a verdict.
            "watch" => {
                let (epoch, has_primary) = (number("epoch").unwrap_or(1), has("heard"));
                let status = BranchStatus { epoch, end_lsn: at(1), has_primary };
                let verdict = (1..=number("seconds").unwrap()).find_map(|second| {
                    let now = *self
                        .clock
                        .insert(self.clock.unwrap_or(Instant::now()) + Duration::from_secs(1));
                    let suspects =
                        self.detector.suspects(&active, &self.survey, |_| has("start_failed"), now);
                    let answers = suspects
                        .into_iter()
                        .filter(|_| !has("no_quorum"))
                        .map(|it| (it, status.clone()));
                    let timing = (now, Duration::from_secs(5));
                    let (row, remedy) =
                        self.detector.verdicts(answers, |_| has("locked"), timing).pop()?;
                    Some(match remedy {
                        failover::Remedy::Promote(new) => {
                            format!("look {second}: Promote {}", new.endpoint)
                        }
                        other => format!("look {second}: {other:?} {}", row.name),
                    })
                });
                lines.push(verdict.unwrap_or("no verdict".into()));
            }
            // The history begins at 1 and ends at 5000. A segment has 16 MB.
            "retain" => {
                let slots = |key| {
                    text(key).map(|it| (key.into(), at(it.parse().unwrap()))).into_iter().collect()
                };
                let uploaded_lsn = at(number("uploaded").unwrap_or(5000));
                let history = History {
                    ingested_lsn: at(5000),
                    uploaded_lsn,
                    retention: Default::default(),
                    slots: slots("logical_slot"),
                };
                let (window, lease) = retention::cutoffs(&tenant.row.policy, 5_000_000_000);
                let evidence = retention::Evidence {
                    window_start: at(window as u64 / 1_000_000),
                    lease_end: at(lease as u64 / 1_000_000),
                    pageservers: vec![
                        Some(&history),
                        Some(&history).filter(|_| !has("silent_pageserver")),
                    ],
                    physical_slots: slots("physical_slot"),
                    endpoints: &tenant.endpoints,
                    survey: &self.survey,
                };
                let (start, holds) = retention::next_start(&branch, evidence);
                lines.push(format!("history begins at {}", start.segment_number()));
                lines.extend(
                    holds
                        .iter()
                        .map(|it| format!("  {} holds {}", it.name, it.lsn.segment_number())),
                );
            }
            other => return Err(format!("there is no command {other}").into()),
        }
        Ok(lines.join("\n"))
    }
}

fn compute(row: &EndpointRow, args: &HashMap<&str, &str>) -> serde_json::Result<ComputeStatus> {
    let health = flint_proto::agent_api::Health {
        own_disk_is_full: args.contains_key("full_disk"),
        ..Default::default()
    };
    let report = args.get("at").map(|segment| {
        json!({"oldest_read": at(segment.parse().unwrap()), "busy_sessions": 0, "warming": false,
            "counters": {}, "health": health})
    });
    from_value(json!({
        "tenant": row.tenant.name, "endpoint": row.name, "spec": row.spec(&Storage::default()),
        "state": args.get("state").unwrap_or(&"running"), "altered": {}, "report": report,
        "outage": args.get("outage").map(|scope| json!({"cause": "", "scope": scope})),
    }))
}

#[test]
fn transcripts() {
    for name in ["failover", "placement", "reconcile", "retention"] {
        goldenscript::run(&mut World::default(), format!("src/controller/plan/transcripts/{name}"))
            .unwrap();
    }
}
