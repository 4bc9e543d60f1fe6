//! Runs the scripts in `transcripts/`. `UPDATE_GOLDENFILES=1` rewrites their output, for review.
//!
//! An LSN is written as the number of its segment. Tenant `t` is the only one.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_control::api::Replicas;
use flint_proto::agent_api::{Health, Name};
use flint_proto::pageserver_api::History;
use flint_proto::safekeeper_api::BranchStatus;
use goldenscript::{Command, Runner};
use serde_json::{from_value, json};

use super::failover::{Detector, Remedy};
use super::placement::{self, Host, Step};
use super::{endpoint, retention};
use crate::model::samples::{self, at};
use crate::model::{Active, ActiveTenant, BranchRow, EndpointRow, OwnPassword, Survey};

type Args<'a> = HashMap<&'a str, &'a str>;
type Outcome<T> = Result<T, Box<dyn Error>>;

fn number(args: &Args, key: &str) -> Option<u64> {
    args.get(key).map(|it| it.parse().unwrap())
}

#[derive(Default)]
struct World {
    agents: BTreeMap<Name, Option<Duration>>,
    zones: HashMap<Name, Name>,
    branches: HashMap<String, BranchRow>,
    rows: BTreeMap<Name, EndpointRow>,
    survey: Survey,
    detector: Detector,
    clock: Option<Instant>,
}

impl Runner for World {
    fn run(&mut self, command: &Command) -> Outcome<String> {
        let args: Args = command.args.iter().map(|it| (it.name(), &*it.value)).collect();
        let branch = self.branches.entry(args.get("branch").unwrap_or(&"main").to_string());
        let branch = branch.or_insert_with(samples::root_branch).clone();
        let endpoints = self.rows.values().filter(|it| it.should_run).cloned().collect();
        let tenant = Arc::new(ActiveTenant { row: samples::tenant(), branches: vec![], endpoints });
        let (rows, active) =
            (&tenant.endpoints, Active([(branch.tenant.clone(), tenant.clone())].into()));
        match &*command.name {
            "reset" => *self = World::default(),
            "agent" => self.set_agent(command.args[0].parse()?, &args),
            "password" => self.set_password(branch, &args),
            "primary" | "replica" => self.set_endpoint(command, branch, &args)?,
            "place" => return Ok(self.place(&active, &branch, &args)),
            "balance" => {
                let row = placement::replica_to_move(&self.hosts(&args), &active, 0);
                return Ok(row.map_or("no move".into(), |it| format!("move {}", it.name)));
            }
            "replicas" => return Ok(self.replicas(rows, &branch, &args)),
            "reconcile" => return Ok(self.reconcile(&active)),
            "watch" => return Ok(self.watch(&active, &args).unwrap_or("no verdict".into())),
            "retain" => return Ok(self.retain(rows, &branch, &args)),
            other => return Err(format!("there is no command {other}").into()),
        }
        Ok(String::new())
    }
}

impl World {
    /// The agent answers, unless it has been `away` for some seconds.
    fn set_agent(&mut self, name: Name, args: &Args) {
        self.agents.insert(name.clone(), number(args, "away").map(Duration::from_secs));
        self.zones.extend(args.get("zone").map(|zone| (name.clone(), zone.parse().unwrap())));
        self.survey.0.entry(name).or_default();
        self.survey.0.retain(|agent, _| self.agents[agent].is_none());
    }

    /// Gives the branch its own password, which its catalog has from `stored_at` on.
    fn set_password(&mut self, mut branch: BranchRow, args: &Args) {
        let stored_at = number(args, "stored_at").map(at);
        branch.own_password = Some(OwnPassword { verifier: "hash".into(), stored_at });
        self.rows.values_mut().for_each(|row| row.branch = branch.clone());
        self.branches.insert("main".into(), branch);
    }

    /// Saves a row, and unless the endpoint is `absent`, has its agent report a compute for it.
    fn set_endpoint(&mut self, command: &Command, on: BranchRow, args: &Args) -> Outcome<()> {
        let mut row = samples::endpoint(&command.args[0].value, on, args["on"]);
        (row.role, row.managed) = (from_value(json!(command.name))?, args.contains_key("managed"));
        row.settings.extend(args.get("set").map(|name| (name.to_string(), "1".into())));
        let health =
            Health { own_disk_is_full: args.contains_key("full_disk"), ..Health::default() };
        let compute = from_value(json!({
            "tenant": row.tenant.name, "endpoint": row.name, "spec": row.spec(&Default::default()),
            "state": args.get("state").unwrap_or(&"running"), "altered": {},
            "outage": args.get("outage").map(|scope| json!({"cause": "", "scope": scope})),
            "report": number(args, "at").map(|segment| json!({"oldest_read": at(segment),
                "busy_sessions": 0, "warming": false, "counters": {}, "health": health})),
        }))?;
        self.agents.entry(row.agent.clone()).or_default();
        let computes = self.survey.0.entry(row.agent.clone()).or_default();
        computes.insert(row.key(), compute);
        computes.retain(|key, _| !args.contains_key("absent") || *key != row.key());
        row.role = args.get("recorded_as").map_or(Ok(row.role), |it| from_value(json!(it)))?;
        row.should_run = !args.contains_key("stopped");
        self.rows.insert(row.name.clone(), row);
        Ok(())
    }

    fn hosts(&self, args: &Args) -> Vec<Host> {
        let others = self.agents.iter().filter(|it| Some(&it.0.as_str()) != args.get("not"));
        let host = |(name, away): (&Name, &Option<_>)| Host {
            name: name.clone(),
            zone: self.zones.get(name).cloned(),
            is_away: away.is_some(),
        };
        others.map(host).collect()
    }

    fn place(&self, active: &Active, branch: &BranchRow, args: &Args) -> String {
        placement::choose(&self.hosts(args), active, branch.id)
            .map_or("nowhere".into(), |it| format!("on {it}"))
    }

    fn replicas(&self, rows: &[EndpointRow], branch: &BranchRow, args: &Args) -> String {
        let wanted = Replicas { count: args["count"].parse().unwrap(), ..Replicas::default() };
        match placement::next_step((branch.id, &wanted), rows, &self.survey, |it| self.agents[it]) {
            Some(Step::Add { .. }) => "add one".into(),
            Some(Step::Remove(row)) => format!("remove {}", row.name),
            Some(Step::Update(row)) => format!("update {}", row.name),
            None => "no change".into(),
        }
    }

    fn reconcile(&self, active: &Active) -> String {
        let (World { survey, .. }, storage) = (self, &Default::default());
        let lines = endpoint::unsettled(active, survey, storage).into_iter().map(|(agent, key)| {
            let row = active.endpoint(&key).filter(|row| row.agent == agent);
            match row.and_then(|row| endpoint::next_action(row, survey.compute_of(row), storage)) {
                Some(action) => format!("{action:?} {} on {agent}\n", key.endpoint),
                None => format!("Stop {} on {agent}\n", key.endpoint),
            }
        });
        lines.collect()
    }

    /// Looks at the primaries once a second, with a patience of five, until there is a verdict.
    fn watch(&mut self, active: &Active, args: &Args) -> Option<String> {
        let (World { detector, survey, clock, .. }, has) = (self, |key| args.contains_key(key));
        let epoch = number(args, "epoch").unwrap_or(1);
        let status =
            BranchStatus { epoch, end_lsn: at(1), has_primary: has("heard"), silent_millis: 0 };
        (1..=number(args, "seconds").unwrap()).find_map(|look| {
            let now = *clock.insert(clock.unwrap_or(Instant::now()) + Duration::from_secs(1));
            let mut suspects = detector.suspects(active, survey, |_| has("start_failed"), now);
            suspects.retain(|_| !has("no_quorum"));
            suspects.iter_mut().for_each(|it| it.may_try_a_move &= !has("unreadable"));
            suspects
                .iter_mut()
                .for_each(|it| it.is_host_away = !survey.has_answer_from(&it.primary.agent));
            let silent_millis = number(args, "silent_millis").unwrap_or(0);
            let status = BranchStatus { silent_millis, ..status.clone() };
            let answers = suspects.into_iter().map(|it| (it, status.clone()));
            let timing = (now, Duration::from_secs(5));
            Some(match detector.verdicts(answers, |_| has("locked"), timing).pop()? {
                (_, Remedy::Promote(new)) => format!("look {look}: Promote {}", new.endpoint),
                (row, remedy) => format!("look {look}: {remedy:?} {}", row.name),
            })
        })
    }

    /// The history begins at 1 and ends at 5000. A segment has 16 MB.
    fn retain(&self, endpoints: &[EndpointRow], branch: &BranchRow, args: &Args) -> String {
        let slots = |key| number(args, key).iter().map(|it| (key.into(), at(*it))).collect();
        let history = History {
            ingested_lsn: at(5000),
            uploaded_lsn: at(number(args, "uploaded").unwrap_or(5000)),
            last_commit: at(5000),
            retention: Default::default(),
            slots: slots("logical_slot"),
        };
        let second = Some(&history).filter(|_| !args.contains_key("silent_pageserver"));
        let (window, lease) = retention::cutoffs(&samples::tenant().policy, 5_000_000_000);
        let evidence = retention::Evidence {
            window_start: at(window as u64 / 1_000_000),
            lease_end: at(lease as u64 / 1_000_000),
            pageservers: vec![
                ("pageserver-1".parse().unwrap(), Some(&history)),
                ("pageserver-2".parse().unwrap(), second),
            ],
            physical_slots: slots("physical_slot"),
            slot_wal_bytes: number(args, "slot_limit").map_or(u64::MAX, |it| it << 24),
            endpoints,
            survey: &self.survey,
        };
        let (start, holds) = retention::next_start(branch, evidence);
        let holds =
            holds.iter().map(|it| format!("  {} holds {}\n", it.name, it.lsn.segment_number()));
        format!("history begins at {}\n{}", start.segment_number(), holds.collect::<String>())
    }
}

#[test]
fn transcripts() {
    for script in std::fs::read_dir("src/controller/plan/transcripts").unwrap() {
        goldenscript::run(&mut World::default(), script.unwrap().path()).unwrap();
    }
}
