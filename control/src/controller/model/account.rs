//! What a branch has used, as the database holds it.

use flint_control::usage::Figures;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::Micros;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// The last figures from storage, which stand while it is away.
    pub page_bytes: u64,
    pub wal_bytes: u64,
    pub logical_bytes: u64,
    /// Invariant: these three never fall.
    pub wal_written_bytes: u64,
    pub compute_seconds: f64,
    pub cpu_seconds: f64,
    /// By how much the logical size has fallen within the history window, oldest first.
    pub falls: Vec<Fall>,
    /// How much of each recent run is in the counters. This is saved with them, so no restart of
    /// the controller counts a second twice.
    pub runs: Vec<CountedRun>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Fall {
    pub at: Micros,
    pub bytes: u64,
}

/// One run of a compute, from its start to its stop or crash.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CountedRun {
    pub endpoint: Name,
    pub started_at: Micros,
    pub counted_until: Micros,
    pub cpu_seconds: f64,
}

impl Account {
    pub fn stored_bytes(&self) -> u64 {
        self.page_bytes.saturating_add(self.wal_bytes)
    }

    pub fn figures(&self) -> Figures {
        let Account { logical_bytes, wal_written_bytes, compute_seconds, cpu_seconds, .. } = *self;
        Figures {
            stored_bytes: self.stored_bytes(),
            logical_bytes,
            wal_written_bytes,
            compute_seconds,
            cpu_seconds,
            ..Figures::default()
        }
    }

    /// Adds the counters of a branch that is deleted.
    pub fn absorb(&mut self, deleted: &Account) {
        self.wal_written_bytes += deleted.wal_written_bytes;
        self.compute_seconds += deleted.compute_seconds;
        self.cpu_seconds += deleted.cpu_seconds;
    }

    /// Also adds what storage still has of that branch.
    pub fn absorb_with_storage(&mut self, deleted: &Account) {
        self.absorb(deleted);
        self.page_bytes += deleted.page_bytes;
        self.wal_bytes += deleted.wal_bytes;
    }
}
