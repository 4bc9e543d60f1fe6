//! A standby's rules: it applies the log, and claims it when the leader's lease has ended.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;

use super::log::{Entry, Head, TAKEOVER, Tail};
use super::world::{Folder, Source, Standing, World, append, tail_at};
use crate::model::DEFAULT_NAME;

/// Of the time between two reads, only this much counts as the leader's silence. Whatever held
/// the standby up may have held up the leader too.
const GAP_MAX: Duration = Duration::from_secs(1);

pub enum Step {
    Behind,
    Current,
    /// This controller's claim is the log's tail.
    Won(Tail, Source),
    Removed,
}

pub struct Follower {
    is_member: bool,
    /// The copy of the database is at this entry. Without one, it must be loaded.
    tail: Option<Tail>,
    has_been_current: bool,
    /// For at least this long, the log has been seen to end at `tail`.
    silence: Duration,
    read_at: Duration,
}

impl Follower {
    pub fn new(standing: Standing) -> Follower {
        let (is_member, zero) = (standing == Standing::Member, Duration::ZERO);
        Follower { is_member, tail: None, has_been_current: false, silence: zero, read_at: zero }
    }

    /// After an outage of the object store, the leader gets a whole lease to be heard again.
    pub fn start_waiting(&mut self, now: Duration) {
        (self.silence, self.read_at) = (Duration::ZERO, now);
    }

    pub async fn step(&mut self, world: &impl World) -> Result<Step> {
        let Some(tail) = &self.tail else { return self.load(world).await };
        let (number, asked) = (tail.number + 1, world.now());
        if let Some(object) = world.get(Folder::Entries, number).await? {
            let Entry { head, changes } = Entry::decode(number, &object)?;
            // A deposed leader has written one of the two in the place of a removed entry.
            if tail.head.is_some() && tail.run() != head.previous_run {
                self.tail = None;
                return Ok(Step::Behind);
            }
            if !changes.is_empty() {
                world.apply(&changes)?;
            }
            if self.has_been_current {
                if !self.is_member && !head.is_alone() && head.member(&world.own().name).is_some() {
                    world.remember(Standing::Member)?;
                    self.is_member = true;
                }
                world.show(&head);
            }
            self.tail = Some(Tail { number, head: Some(head) });
            self.start_waiting(world.now());
            return Ok(Step::Behind);
        }
        self.silence += (asked - self.read_at).min(GAP_MAX);
        (self.read_at, self.has_been_current) = (asked, true);
        self.at_the_end(world, number).await
    }

    async fn load(&mut self, world: &impl World) -> Result<Step> {
        let number = world.newest(Folder::Snapshots).await?;
        let snapshot = world.get(Folder::Snapshots, number).await?;
        if snapshot.is_some() || number == 0 {
            let tail = tail_at(world, number).await?;
            world.load(snapshot.as_deref())?;
            (self.tail, self.has_been_current) = (Some(tail), false);
            self.start_waiting(world.now());
        }
        Ok(Step::Behind)
    }

    /// Entry `number` has just been found missing.
    async fn at_the_end(&mut self, world: &impl World, number: u64) -> Result<Step> {
        let (own, last) = (world.own(), self.tail.as_ref().and_then(|it| it.head.clone()));
        // A backup from before the log is of a controller that had no other name.
        let is_first = number == 1 || own.name.as_str() == DEFAULT_NAME;
        let is_named = last.as_ref().map_or(is_first, |it| it.member(&own.name).is_some());
        // Only a lone leader's name is in its entries, so to bear it is to replace that leader.
        let is_vacant = last.as_ref().is_none_or(|it| it.has_resigned || it.is_alone());
        let is_due = self.silence >= TAKEOVER || if is_named { is_vacant } else { self.is_member };
        if !is_due {
            last.inspect(|head| world.show(head));
            return Ok(Step::Current);
        }

        let newest = world.newest(Folder::Entries).await?;
        if world.get(Folder::Entries, number).await?.is_some() {
            return Ok(Step::Behind);
        }
        if world.newest(Folder::Snapshots).await? >= number {
            self.tail = None;
            return Ok(Step::Behind);
        }
        ensure!(newest < number, "the controllers' log has lost its entry {number:016X}");
        ensure!(
            number > 1 || !self.is_member,
            "the object store has lost the controllers' log; to go on from this controller's \
             database, remove the file \"standing\" from its folder"
        );
        let replaces_all = world.replaces_all() && !self.is_member;
        let is_running =
            match last.as_ref().filter(|it| it.is_alone() && (is_named || replaces_all)) {
                Some(it) => it.leader.address != own.address && world.is_running(&it.leader).await,
                None => false,
            };
        ensure!(
            !(is_running && is_named),
            "a controller with the name \"{}\" is running already; give each controller a --name \
             of its own",
            own.name
        );
        if is_running || !is_named && !replaces_all {
            self.start_waiting(world.now());
            return Ok(if self.is_member { Step::Removed } else { Step::Current });
        }

        let may_lack_changes = last.as_ref().is_none_or(Head::is_alone);
        let source = match may_lack_changes || replaces_all {
            true => Source::Restore { may_lack_changes },
            false => Source::Takeover,
        };
        let head = Head {
            term: last.as_ref().map_or(0, |it| it.term).saturating_add(1),
            run: world.random(),
            previous_run: last.as_ref().map_or(0, |it| it.run),
            leader: own.clone(),
            members: last
                .filter(|_| !replaces_all)
                .map_or_else(|| vec![own.clone()], |it| it.members),
            has_resigned: false,
        };
        // A claim whose outcome stays unknown is then read like anyone else's entry.
        let claim = Entry { head, changes: Bytes::new() };
        if append(world, number, &claim.encode(), Duration::ZERO).await? {
            return Ok(Step::Won(Tail { number, head: Some(claim.head) }, source));
        }
        Ok(Step::Behind)
    }
}
