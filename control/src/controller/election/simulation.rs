//! The election's rules under faults, with a simulated clock, object store and database.
//!
//! `FLINT_SEED` replays a run, and `FLINT_LONG=1` makes it 100,000 faults.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use flint_objects::stamp::Format;
use serde::{Deserialize, Serialize};

use super::career::{self, End};
use super::log::Head;
use super::world::{Authority, Cut, Folder, News, Outage, Source, Standing, World};
use crate::model::ControllerRow;

const FORMAT: Format = Format::new("simulated database", *b"FLXX");
const CONTROLLERS: u64 = 3;
const FAULTS_BETWEEN_CALMS: u64 = 25;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Database {
    /// Its last change, which stands for all that led up to it.
    change: usize,
    controllers: Vec<ControllerRow>,
}

#[derive(Default)]
struct Shared {
    now: Cell<Duration>,
    dice: Cell<u64>,
    /// While it is calm, the object store is quick and loses nothing.
    is_calm: Cell<bool>,
    folders: [RefCell<BTreeMap<u64, Bytes>>; 2],
    /// Writes that are on their way, and land whatever becomes of their senders.
    in_flight: RefCell<Vec<(Duration, Folder, u64, Bytes)>>,
}

impl Shared {
    fn below(&self, limit: u64) -> u64 {
        self.dice.set(self.dice.get().wrapping_add(0x9E37_79B9_7F4A_7C15));
        let mixed = (self.dice.get() ^ self.dice.get() >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) % limit
    }

    fn is_unlucky(&self) -> bool {
        !self.is_calm.get() && self.below(60) == 0
    }

    fn latency(&self) -> Duration {
        millis(1 + self.below(if self.is_unlucky() { 6000 } else { 30 }))
    }

    fn write(&self, folder: Folder, number: u64, object: Bytes) -> bool {
        let objects = &mut *self.folders[folder as usize].borrow_mut();
        let is_new = !objects.contains_key(&number);
        objects.entry(number).or_insert(object);
        if let Folder::Snapshots = folder {
            objects.retain(|kept, _| kept + 20 > number);
            self.folders[Folder::Entries as usize].borrow_mut().retain(|kept, _| *kept >= number);
        }
        is_new
    }
}

/// A controller's disk and its machine.
struct Machine {
    row: ControllerRow,
    standing: Cell<Standing>,
    database: RefCell<Database>,
    clock_rate: f64,
    cut_off_until: Cell<Duration>,
}

/// What a controller's process has in memory.
#[derive(Default)]
struct Memory {
    wake_at: Cell<Duration>,
    is_stopping: Cell<bool>,
    copy: RefCell<Database>,
    view: RefCell<Option<Head>>,
    /// When its database is open, if it leads.
    open_at: Cell<Option<Duration>>,
    authority: Cell<Authority>,
    count: Cell<u64>,
    last_cut: Cell<usize>,
    refused_by: Cell<u64>,
}

struct Process {
    shared: Rc<Shared>,
    machine: Rc<Machine>,
    memory: Memory,
}

impl Process {
    fn is_open(&self) -> bool {
        self.memory.open_at.get().is_some_and(|at| at <= self.shared.now.get())
    }

    fn allows(&self, count: u64) -> bool {
        let Memory { authority, refused_by, .. } = &self.memory;
        self.is_open() && authority.get().allows(count, refused_by.get(), self.now())
    }

    /// One way of a call to the object store.
    async fn travel(&self) -> Result<(), Outage> {
        self.pause(self.shared.latency()).await;
        let is_cut_off = self.shared.now.get() < self.machine.cut_off_until.get();
        if is_cut_off || self.shared.is_unlucky() { Err(Outage(anyhow!("lost"))) } else { Ok(()) }
    }

    async fn call<T>(&self, work: impl FnOnce() -> T) -> Result<T, Outage> {
        self.travel().await?;
        let answer = work();
        self.travel().await.map(|()| answer)
    }
}

impl World for Process {
    const SNAPSHOT_ENTRIES: u64 = 3;

    fn own(&self) -> &ControllerRow {
        &self.machine.row
    }

    fn replaces_all(&self) -> bool {
        false
    }

    fn now(&self) -> Duration {
        self.shared.now.get().mul_f64(self.machine.clock_rate)
    }

    async fn pause(&self, time: Duration) {
        let (end, wake_at) = (self.shared.now.get() + time.max(millis(1)), &self.memory.wake_at);
        poll_fn(|_| match self.shared.now.get() >= end {
            true => Poll::Ready(()),
            false => {
                wake_at.set(wake_at.get().min(end));
                Poll::Pending
            }
        })
        .await
    }

    fn random(&self) -> u64 {
        self.shared.below(u64::MAX)
    }

    fn is_stopping(&self) -> bool {
        self.memory.is_stopping.get()
    }

    fn remember(&self, standing: Standing) -> Result<()> {
        self.machine.standing.set(standing);
        Ok(())
    }

    async fn newest(&self, folder: Folder) -> Result<u64, Outage> {
        let objects = &self.shared.folders[folder as usize];
        self.call(|| objects.borrow().keys().next_back().copied().unwrap_or(0)).await
    }

    async fn get(&self, folder: Folder, number: u64) -> Result<Option<Bytes>, Outage> {
        self.call(|| self.shared.folders[folder as usize].borrow().get(&number).cloned()).await
    }

    async fn create(&self, number: u64, entry: Bytes) -> Result<bool, Outage> {
        if self.shared.is_unlucky() {
            let late = self.shared.now.get() + millis(self.shared.below(10_000));
            self.shared.in_flight.borrow_mut().push((late, Folder::Entries, number, entry));
            return Err(Outage(anyhow!("timed out")));
        }
        self.call(|| self.shared.write(Folder::Entries, number, entry)).await
    }

    fn report(&self, _: Option<&Outage>) {}

    fn load(&self, snapshot: Option<&[u8]>) -> Result<()> {
        let database = snapshot.map(|it| FORMAT.decode(it)).transpose()?;
        self.memory.copy.replace(database.map(|it| it.0).unwrap_or_default());
        Ok(())
    }

    fn apply(&self, changes: &[u8]) -> Result<()> {
        let ((base, next), _): ((Option<usize>, Database), _) = FORMAT.decode(changes)?;
        let old = self.memory.copy.replace(next).change;
        assert!(base.is_none_or(|base| base == old), "changes were applied to another database");
        Ok(())
    }

    fn show(&self, head: &Head) {
        self.memory.view.replace(Some(head.clone()));
        if self.is_open() && head.member(&self.own().name).is_none() {
            self.memory.is_stopping.set(true);
        }
    }

    async fn is_running(&self, _: &ControllerRow) -> bool {
        false
    }

    fn lead(&self, source: Source) {
        if source != Source::OwnDisk {
            self.machine.database.replace(self.memory.copy.take());
        }
        let database = &mut *self.machine.database.borrow_mut();
        if !database.controllers.contains(self.own()) {
            database.controllers.push(self.own().clone());
        }
        self.memory.last_cut.set(database.change);
        self.memory.count.set(1);
        self.memory.open_at.set(Some(self.shared.now.get() + self.shared.latency()));
    }

    fn news(&self) -> News {
        let count = if self.is_open() { self.memory.count.get() } else { 0 };
        News { count, refused_by: self.memory.refused_by.get(), ..News::default() }
    }

    fn cut(&self, whole: bool, with_snapshot: bool) -> Result<Option<Cut>> {
        if !self.is_open() || self.shared.is_unlucky() {
            return Ok(None);
        }
        let database = &*self.machine.database.borrow();
        let base = Some(self.memory.last_cut.replace(database.change)).filter(|_| !whole);
        Ok(Some(Cut {
            count: self.memory.count.get(),
            changes: FORMAT.encode(&(base, database)).into(),
            controllers: database.controllers.clone(),
            snapshot: with_snapshot.then(|| FORMAT.encode(database).into()),
        }))
    }

    fn save_snapshot(&self, number: u64, database: Bytes) {
        let later = self.shared.now.get() + self.shared.latency();
        self.shared.in_flight.borrow_mut().push((later, Folder::Snapshots, number, database));
    }

    fn publish(&self, authority: Authority) {
        self.memory.authority.set(authority);
    }
}

struct Running {
    process: Rc<Process>,
    career: Pin<Box<dyn Future<Output = Result<End>>>>,
    frozen_until: Duration,
    /// The changes whose answers wait at the gate, each with its count.
    unanswered: Vec<(u64, usize)>,
}

struct Simulation {
    shared: Rc<Shared>,
    machines: Vec<Rc<Machine>>,
    /// Each machine's process, or when it is started again.
    processes: Vec<Result<Running, Duration>>,
    /// The change before each change.
    parents: Vec<usize>,
    acknowledged: usize,
    /// The last acknowledged change that was in the log. Only a lone leader's can be later.
    durable: usize,
    highest_term: u64,
    takeovers: u64,
    last_leader: usize,
}

impl Simulation {
    fn new(seed: u64) -> Simulation {
        let shared = Rc::new(Shared { dice: seed.into(), ..Shared::default() });
        let machine = |number| {
            let (name, text) = (format!("c{number}").parse().unwrap(), String::new);
            Rc::new(Machine {
                row: ControllerRow { name, address: text(), zone: text(), leads: false },
                standing: Standing::Outsider.into(),
                database: RefCell::default(),
                clock_rate: 0.98 + 0.02 * number as f64,
                cut_off_until: Cell::default(),
            })
        };
        Simulation {
            machines: (0..CONTROLLERS).map(machine).collect(),
            processes: (0..CONTROLLERS).map(|_| Err(Duration::ZERO)).collect(),
            shared,
            parents: vec![0],
            acknowledged: 0,
            durable: 0,
            highest_term: 0,
            takeovers: 0,
            last_leader: 0,
        }
    }

    fn start(&self, index: usize) -> Running {
        let (shared, machine) = (self.shared.clone(), self.machines[index].clone());
        let process = Rc::new(Process { shared, machine, memory: Memory::default() });
        let own = process.clone();
        let career = Box::pin(async move { career::run(&*own, own.machine.standing.get()).await });
        Running { process, career, frozen_until: Duration::ZERO, unanswered: Vec::new() }
    }

    fn wipe(&mut self, index: usize) {
        if let Standing::Alone { .. } = self.machines[index].standing.replace(Standing::Outsider) {
            self.acknowledged = self.durable;
        }
    }

    fn run_for(&mut self, time: Duration) {
        let (shared, end) = (self.shared.clone(), self.shared.now.get() + time);
        while shared.now.get() < end {
            let due_at = |it: &Result<Running, Duration>| match it {
                Ok(it) => it.process.memory.wake_at.get().max(it.frozen_until),
                Err(restart) => *restart,
            };
            let now = self.processes.iter().map(due_at).fold(end, Duration::min);
            shared.now.set(now.max(shared.now.get()));
            shared.in_flight.borrow_mut().retain(|(at, folder, number, object)| {
                *at > now || (shared.write(*folder, *number, object.clone()), false).1
            });
            for index in 0..self.processes.len() {
                if due_at(&self.processes[index]) <= now {
                    self.poll(index);
                    self.check();
                }
            }
        }
    }

    fn poll(&mut self, index: usize) {
        let Ok(running) = &mut self.processes[index] else {
            self.processes[index] = Ok(self.start(index));
            return;
        };
        running.process.memory.wake_at.set(Duration::MAX);
        match running.career.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending if self.shared.below(4) == 0 => self.ask_for_a_change(index),
            Poll::Pending => {}
            Poll::Ready(end) => {
                let mut pause = self.shared.below(4000);
                if end.unwrap() == End::Removed {
                    self.wipe(index);
                    pause *= 20;
                }
                let pause = if self.shared.is_calm.get() { 0 } else { pause };
                self.processes[index] = Err(self.shared.now.get() + millis(pause));
            }
        }
    }

    /// A leader takes requests whether or not it still has its lease. Some are of standbys that join.
    fn ask_for_a_change(&mut self, index: usize) {
        let other = self.shared.below(CONTROLLERS) as usize;
        let joins = self.processes[other].is_ok()
            && self.machines[other].standing.get() == Standing::Outsider;
        let Ok(Running { process, unanswered, .. }) = &mut self.processes[index] else { return };
        if !process.is_open() || process.is_stopping() {
            return;
        }
        let (database, row) =
            (&mut *process.machine.database.borrow_mut(), &self.machines[other].row);
        if joins && other != index && !database.controllers.contains(row) {
            database.controllers.push(row.clone());
        }
        self.parents.push(database.change);
        database.change = self.parents.len() - 1;
        process.memory.count.set(process.memory.count.get() + 1);
        unanswered.push((process.memory.count.get(), database.change));
    }

    fn check(&mut self) {
        let running = self.processes.iter_mut().enumerate();
        let mut leaders = running.filter_map(|(index, it)| Some((index, it.as_mut().ok()?)));
        let Some((index, Running { process, unanswered, .. })) =
            leaders.find(|it| it.1.process.allows(0))
        else {
            return;
        };
        assert!(leaders.all(|it| !it.1.process.allows(0)), "two controllers may give orders");

        let mut change = process.machine.database.borrow().change;
        while change > self.acknowledged {
            change = self.parents[change];
        }
        assert_eq!(change, self.acknowledged, "an acknowledged change is lost");
        let authority = process.memory.authority.get();
        for (count, change) in unanswered.extract_if(.., |it| process.allows(it.0)) {
            self.acknowledged = change;
            self.durable = if count <= authority.logged { change } else { self.durable };
        }
        // The services refuse a lower term than they have seen.
        if authority.term < self.highest_term {
            process.memory.refused_by.set(self.highest_term);
        }
        self.highest_term = self.highest_term.max(authority.term);
        self.takeovers += u64::from(std::mem::replace(&mut self.last_leader, index) != index);
    }

    fn inject_fault(&mut self) {
        let (shared, now) = (self.shared.clone(), self.shared.now.get());
        let any = shared.below(CONTROLLERS) as usize;
        let index = if shared.below(2) == 0 { self.last_leader } else { any };
        let until = now + millis(shared.below([1000, 5000, 15_000][shared.below(3) as usize]));
        match (shared.below(10), &mut self.processes[index]) {
            (0, _) => self.machines[index].cut_off_until.set(until),
            (1, _) => self.machines.iter().for_each(|it| it.cut_off_until.set(until)),
            (2, _) => self.highest_term += shared.below(3),
            (3, Ok(running)) => running.process.memory.is_stopping.set(true),
            (4 | 5, Ok(running)) => running.frozen_until = until,
            (6 | 7, Ok(Running { process, .. })) if process.is_open() => {
                let controllers = &mut process.machine.database.borrow_mut().controllers;
                if controllers.len() > 1 && controllers.contains(process.own()) {
                    controllers.retain(|it| *it != self.machines[any].row);
                    process.memory.count.set(process.memory.count.get() + 1);
                }
            }
            (kind, process) => {
                *process = Err(until);
                if kind == 9 {
                    self.wipe(index);
                }
            }
        }
    }

    /// Without faults a leader is found, and then stays.
    fn calm_down(&mut self) {
        self.shared.is_calm.set(true);
        let soon = self.shared.now.get() + millis(15_000);
        self.processes
            .iter_mut()
            .filter_map(|it| it.as_mut().err())
            .for_each(|at| *at = soon.min(*at));
        self.run_for(millis(30_000));
        let before = (self.takeovers, self.acknowledged);
        self.ask_for_a_change(self.last_leader);
        self.run_for(millis(5000));
        assert!(
            self.takeovers == before.0 && self.acknowledged > before.1,
            "nobody leads steadily; the disks have {:?}",
            Vec::from_iter(self.machines.iter().map(|it| it.standing.get()))
        );
        self.shared.is_calm.set(false);
    }
}

#[test]
fn one_controller_gives_orders_and_no_acknowledged_change_is_lost() {
    let seed = std::env::var("FLINT_SEED").map_or(1, |it| it.parse().expect("a number"));
    let faults = if std::env::var("FLINT_LONG").is_ok_and(|it| it == "1") { 100_000 } else { 1500 };
    println!("FLINT_SEED={seed}");
    let mut simulation = Simulation::new(seed);
    for fault in 1..=faults {
        simulation.inject_fault();
        simulation.run_for(millis(simulation.shared.below(5000)));
        if fault % FAULTS_BETWEEN_CALMS == 0 {
            simulation.calm_down();
        }
    }
    println!("{faults} faults, {} takeovers", simulation.takeovers);
    assert!(simulation.takeovers > faults / 20);
}
