//! A leader's rules: what it appends to the log, and what that allows it to do.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;

use super::log::{Entry, HEARTBEAT, Head, LEASE, Tail};
use super::world::{Authority, Folder, Standing, World, append, tail_at};

/// A lone leader's deferred changes wait this long for others to go with.
const DEFERRAL_MAX: Duration = Duration::from_secs(600);
/// A leader with standbys that cannot write for this long gives up, so that what it has decided
/// meanwhile is never carried out.
const OUTAGE_MAX: Duration = Duration::from_secs(5);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot is also taken when the entries since the last one have this many bytes.
const SNAPSHOT_BYTES: usize = 64 << 20;

pub enum Step {
    Logged,
    /// There is nothing to do for this long.
    Idle(Duration),
    /// It is stopping, and has nothing more to write.
    Finished,
    /// This has the successor's head, if that has been read.
    Deposed(Option<Head>),
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Alone,
    /// A standby has been recorded. Nothing is acknowledged until the log has all that was so far,
    /// because from then on a restart goes by the log and not by the disk.
    Flushing,
    Leased,
}

/// An entry that is offered, unchanged, until its fate is known.
struct Pending {
    head: Head,
    entry: Bytes,
    begun: Duration,
    /// The count of changes that it completes, and whether the database has standbys then.
    cut: Option<(u64, bool)>,
    snapshot: Option<Bytes>,
}

pub struct Leader {
    run: u64,
    mode: Mode,
    authority: Authority,
    /// A lone leader starts without it, so that it works while the object store is away.
    tail: Option<Tail>,
    pending: Option<Pending>,
    /// The log may not lead up to the database.
    needs_whole: bool,
    /// The mode is to be decided by the next cut.
    needs_cut: bool,
    is_remembered: bool,
    last_begun: Duration,
    entries_since_snapshot: u64,
    bytes_since_snapshot: usize,
}

impl Leader {
    pub fn alone(world: &impl World, term: u64) -> Leader {
        Leader {
            run: world.random(),
            mode: Mode::Alone,
            authority: Authority { term, is_alone: true, ..Authority::default() },
            tail: None,
            pending: None,
            needs_whole: true,
            needs_cut: true,
            is_remembered: true,
            last_begun: world.now(),
            entries_since_snapshot: 0,
            bytes_since_snapshot: 0,
        }
    }

    pub fn after_claim(world: &impl World, claim: Tail) -> Leader {
        let term = claim.head.as_ref().map_or(0, |it| it.term);
        Leader {
            run: claim.run(),
            mode: Mode::Leased,
            authority: Authority { term, ..Authority::default() },
            tail: Some(claim),
            needs_whole: false,
            is_remembered: false,
            ..Leader::alone(world, term)
        }
    }

    pub fn publish(&self, world: &impl World) {
        world.publish(self.authority);
    }

    fn enter(&mut self, world: &impl World, mode: Mode) {
        (self.mode, self.authority.is_alone) = (mode, mode == Mode::Alone);
        self.publish(world);
    }

    /// Finds where a lone leader's entries go. Returns the head there if that is a successor's.
    pub async fn find_tail(&mut self, world: &impl World) -> Result<Option<Head>> {
        let entry = world.newest(Folder::Entries).await?;
        let tail = tail_at(world, entry.max(world.newest(Folder::Snapshots).await?)).await?;
        let term = self.authority.term;
        let is_later = |head: &Head| head.term > term || head.term == term && !head.is_alone();
        if tail.head.as_ref().is_some_and(is_later) {
            return Ok(tail.head);
        }
        self.needs_whole |= tail.run() != self.run;
        self.tail = Some(tail);
        Ok(None)
    }

    /// Returns how long to wait before the next step, or `None` to give up leading.
    pub fn after_outage(&mut self, world: &impl World) -> Option<Duration> {
        if self.mode == Mode::Leased {
            return (world.now() < self.last_begun + OUTAGE_MAX).then_some(HEARTBEAT / 4);
        }
        self.enter(world, Mode::Alone);
        Some(IDLE_PAUSE)
    }

    pub async fn step<W: World>(&mut self, world: &W) -> Result<Step> {
        let (news, is_stopping) = (world.news(), world.is_stopping());
        if self.pending.is_some() {
            return self.offer(world).await;
        }
        // A service remembers a term from before a restore, or else from a successor.
        let term = match news.refused_by > self.authority.term {
            true => news.refused_by.saturating_add(1),
            false => self.authority.term,
        };
        if self.mode != Mode::Leased && (self.tail.is_none() || term > self.authority.term) {
            if let Some(successor) = self.find_tail(world).await? {
                return Ok(Step::Deposed(Some(successor)));
            }
            if term > self.authority.term {
                world.remember(Standing::Alone { term })?;
                (self.authority.term, self.needs_cut) = (term, true);
                self.publish(world);
            }
        }

        let (begun, is_leased) = (world.now(), self.mode == Mode::Leased);
        let quiet = begun - self.last_begun;
        let needs_beat =
            is_leased && (quiet >= HEARTBEAT || is_stopping || term > self.authority.term);
        let idle = if is_leased { HEARTBEAT.saturating_sub(quiet) } else { IDLE_PAUSE };
        let has_news = news.count > self.authority.logged
            || news.wants_snapshot
            || news.has_deferred && (is_stopping || quiet >= DEFERRAL_MAX);
        if !(needs_beat || has_news || self.needs_cut || self.needs_whole) {
            return Ok(if is_stopping { Step::Finished } else { Step::Idle(idle) });
        }
        let with_snapshot = news.wants_snapshot
            || self.entries_since_snapshot >= W::SNAPSHOT_ENTRIES
            || self.bytes_since_snapshot >= SNAPSHOT_BYTES;
        let cut = world.cut(self.needs_whole, with_snapshot || self.needs_whole)?;
        if cut.is_none() && !needs_beat {
            return Ok(Step::Idle(idle));
        }

        let (own, tail) = (world.own(), self.tail.as_ref().expect("it was found above"));
        let members = match (&cut, &tail.head) {
            (Some(cut), _) if is_leased => cut.controllers.clone(),
            (None, Some(last)) => last.members.clone(),
            _ => vec![own.clone()],
        };
        let (run, previous_run, has_resigned) = (self.run, tail.run(), is_leased && is_stopping);
        let head = Head { term, run, previous_run, leader: own.clone(), members, has_resigned };
        if has_resigned {
            self.authority.lease_end = Duration::ZERO;
            self.publish(world);
        }
        let changes = cut.as_ref().map(|it| it.changes.clone()).unwrap_or_default();
        self.pending = Some(Pending {
            entry: Entry { head: head.clone(), changes }.encode(),
            head,
            begun,
            cut: (cut.as_ref())
                .map(|it| (it.count, it.controllers.iter().any(|it| it.name != own.name))),
            snapshot: cut.and_then(|it| it.snapshot),
        });
        self.offer(world).await
    }

    async fn offer(&mut self, world: &impl World) -> Result<Step> {
        let (pending, tail) = self.pending.as_ref().zip(self.tail.as_ref()).expect("it is set");
        let number = tail.number + 1;
        let is_logged = append(world, number, &pending.entry, self.authority.lease_end).await?;
        let Pending { head, entry, begun, cut, snapshot } = self.pending.take().expect("it is set");
        if !is_logged && self.mode == Mode::Leased {
            return Ok(Step::Deposed(None));
        }
        if !is_logged {
            // The entry that is there can be the last one of this controller's previous process.
            (self.tail, self.needs_whole) = (None, true);
            return Ok(Step::Idle(Duration::ZERO));
        }

        self.entries_since_snapshot += 1;
        self.bytes_since_snapshot += entry.len();
        world.show(&head);
        if let Some(database) = snapshot {
            (self.entries_since_snapshot, self.bytes_since_snapshot) = (0, 0);
            world.save_snapshot(number, database);
        }
        let has_lease = !head.is_alone() && !head.has_resigned;
        self.authority.lease_end = if has_lease { begun + LEASE } else { Duration::ZERO };
        (self.authority.term, self.last_begun) = (head.term, begun);
        let mut mode = self.mode;
        if let Some((count, has_standbys)) = cut {
            mode = match (self.mode, has_standbys) {
                (_, false) => Mode::Alone,
                (Mode::Alone, true) => Mode::Flushing,
                (_, true) => Mode::Leased,
            };
            let (was_leased, is_leased) = (self.mode == Mode::Leased, mode == Mode::Leased);
            if !self.is_remembered || was_leased != is_leased {
                let alone = Standing::Alone { term: head.term };
                world.remember(if is_leased { Standing::Member } else { alone })?;
            }
            (self.authority.logged, self.is_remembered) = (count, true);
            (self.needs_whole, self.needs_cut) = (false, has_standbys && !was_leased);
        }
        self.enter(world, mode);
        let has_resigned = head.has_resigned;
        self.tail = Some(Tail { number, head: Some(head) });
        Ok(if has_resigned { Step::Finished } else { Step::Logged })
    }
}
