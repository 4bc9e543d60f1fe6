//! Which controller leads. The README has the argument for it.
//!
//! `follower`, `leader` and `career` are the rules. They reach the clock, the object store and the
//! database only through a [`World`](world::World): `host` is the real one, and `simulation` a
//! seeded one.

mod career;
mod follower;
mod gate;
mod host;
mod leader;
mod log;
mod process;
mod serving;
#[cfg(test)]
mod simulation;
mod snapshots;
mod standby;
mod world;

pub use self::career::End;
pub use self::process::{Setup, run};
