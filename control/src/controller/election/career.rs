//! One process's way through the roles: a standby, then perhaps the leader, and never back.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::{Either, select};

use super::follower::{self, Follower};
use super::leader::{self, Leader};
use super::log::POLL_INTERVAL;
use super::world::{Outage, Source, Standing, World};

/// How long a lone controller's start waits for the object store.
pub const ANSWER_WAIT: Duration = Duration::from_secs(2);
const OUTAGE_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    Stopped,
    Removed,
    /// The process must start again, without anything that it has in memory.
    Deposed,
}

/// Turns an outage into `None`.
fn unless_out<T>(world: &impl World, outcome: Result<T>) -> Result<Option<T>> {
    world.report(outcome.as_ref().err().and_then(|it| it.downcast_ref()));
    match outcome {
        Err(error) if error.is::<Outage>() => Ok(None),
        other => other.map(Some),
    }
}

pub async fn run(world: &impl World, mut standing: Standing) -> Result<End> {
    if let Standing::Alone { term } = standing {
        let mut leader = Leader::alone(world, term);
        let successor =
            match select(pin!(leader.find_tail(world)), pin!(world.pause(ANSWER_WAIT))).await {
                Either::Left((Err(error), _)) if !error.is::<Outage>() => return Err(error),
                Either::Left((Ok(successor), _)) => successor,
                _ => None,
            };
        if successor.is_none() {
            return lead(world, leader, Source::OwnDisk).await;
        }
        standing = Standing::Outsider;
        world.remember(standing)?;
    }
    let mut follower = Follower::new(standing);
    while !world.is_stopping() {
        match unless_out(world, follower.step(world).await)? {
            Some(follower::Step::Behind) => {}
            Some(follower::Step::Current) => world.pause(POLL_INTERVAL).await,
            Some(follower::Step::Removed) => return Ok(End::Removed),
            Some(follower::Step::Won(claim, source)) => {
                claim.head.as_ref().inspect(|head| world.show(head));
                return lead(world, Leader::after_claim(world, claim), source).await;
            }
            None => {
                world.pause(OUTAGE_PAUSE).await;
                follower.start_waiting(world.now());
            }
        }
    }
    Ok(End::Stopped)
}

async fn lead(world: &impl World, mut leader: Leader, source: Source) -> Result<End> {
    leader.publish(world);
    world.lead(source);
    loop {
        let was_stopping = world.is_stopping();
        match unless_out(world, leader.step(world).await)? {
            Some(leader::Step::Logged) => {}
            Some(leader::Step::Idle(time)) => world.pause(time).await,
            Some(leader::Step::Finished) => return Ok(End::Stopped),
            Some(leader::Step::Deposed(successor)) => {
                // Two lone controllers of one name would take the log from each other for ever.
                let name = &world.own().name;
                ensure!(
                    successor.is_none_or(|it| it.leader.name != *name),
                    "another controller with the name \"{name}\" has taken over; give each \
                     controller a --name of its own"
                );
                return Ok(End::Deposed);
            }
            None if was_stopping => return Ok(End::Stopped),
            None => match leader.after_outage(world) {
                Some(time) => world.pause(time).await,
                None => return Ok(End::Deposed),
            },
        }
    }
}
