//! The controllers' log in the object store, whose entries are numbered from 1 and never replaced.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use flint_objects::stamp::Format;
use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};

use crate::model::ControllerRow;

/// A leader with standbys begins an entry at least this often.
pub const HEARTBEAT: Duration = Duration::from_millis(400);
/// It may act for this long after it began its last entry that is in the log.
pub const LEASE: Duration = Duration::from_millis(2700);
/// A standby takes over this long after it read the last entry. The difference from the lease is
/// for clocks that run at different rates.
pub const TAKEOVER: Duration = Duration::from_secs(3);
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

const FORMAT: Format = Format::new("entry of the controllers' log", *b"FLCL");

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub term: u64,
    /// A random number for each time that a process leads.
    pub run: u64,
    /// The `run` of the entry before this one.
    pub previous_run: u64,
    pub leader: ControllerRow,
    /// Those that may take over. A leader that is being removed is not among them.
    pub members: Vec<ControllerRow>,
    /// The leader has stopped, so nobody need wait for its lease.
    pub has_resigned: bool,
}

impl Head {
    pub fn member(&self, name: &Name) -> Option<&ControllerRow> {
        self.members.iter().find(|it| it.name == *name)
    }

    /// A leader without standbys needs no lease, and does not wait for the log.
    pub fn is_alone(&self) -> bool {
        self.members.iter().all(|it| it.name == self.leader.name)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub head: Head,
    /// This is empty in a heartbeat.
    pub changes: Bytes,
}

impl Entry {
    pub fn encode(&self) -> Bytes {
        FORMAT.encode(self).into()
    }

    pub fn decode(number: u64, object: &[u8]) -> Result<Entry> {
        let failed = || format!("cannot use entry {number:016X} of the controllers' log");
        Ok(FORMAT.decode(object).with_context(failed)?.0)
    }
}

/// The last entry that a controller knows of.
#[derive(Default)]
pub struct Tail {
    pub number: u64,
    /// An empty log has none, and neither has a backup from before there was a log.
    pub head: Option<Head>,
}

impl Tail {
    pub fn run(&self) -> u64 {
        self.head.as_ref().map_or(0, |it| it.run)
    }
}
