//! The prepared statements and the settings of a pooled client, and those of a session. No I/O.
//!
//! A statement's name on a server is a hash of its text, so clients share it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::digest;
use lru::LruCache;

use crate::quota::Share;
use crate::wire::Result;

/// What a statement or an unanswered message costs besides its text.
pub const ENTRY_BYTES: usize = 256;
const PREPARED_MAX: NonZeroUsize = NonZeroUsize::new(256).expect("it is not zero");
/// Memory is counted in these units, so the quota is rarely touched, and not at all for less.
const KILOBYTES_STEP: usize = 16;

pub type Text = Arc<[u8]>;

/// Orders the `Parse` messages of all clients.
pub fn now() -> u64 {
    static PARSES: AtomicU64 = AtomicU64::new(1);
    PARSES.fetch_add(1, Ordering::Relaxed)
}

#[derive(Clone)]
pub struct Statement {
    /// Its name on a server, which is empty for the unnamed one.
    pub name: Text,
    /// What follows the name in its `Parse` message.
    pub rest: Text,
    pub parsed_at: u64,
}

impl Statement {
    pub fn new(clients_name: &[u8], rest: &[u8]) -> Statement {
        let hash = || hex::encode(&digest::digest(&digest::SHA256, rest).as_ref()[..16]);
        let name =
            if clients_name.is_empty() { String::new() } else { format!("flint_{}", hash()) };
        Statement { name: name.as_bytes().into(), rest: rest.into(), parsed_at: now() }
    }
}

/// What goes with a client from one session to the next.
pub struct ClientState {
    statements: HashMap<Text, Statement>,
    statement_bytes: usize,
    /// When the client parsed the last statement that a server has confirmed.
    pub confirmed_at: u64,
    /// `DEALLOCATE ALL` has ended the named statements up to here. They are removed at a turn's end.
    deallocated_at: Option<u64>,
    /// SQL that gives a session the settings that the client has made.
    settings: Vec<u8>,
    pub settings_hash: u64,
    memory: Share,
}

/// What stays in a session.
pub struct SessionState {
    pub prepared: LruCache<Text, Prepared>,
    pub settings: Vec<u8>,
    /// The session has state that only its present client may see.
    pub is_pinned: bool,
}

/// A statement in a session. Its literals and its result's columns were fixed as it was parsed.
pub struct Prepared {
    pub parsed_at: u64,
    pub settings_hash: u64,
    /// The batch that has sent it, until the server has confirmed it.
    pub sent_in: Option<u64>,
}

impl Default for SessionState {
    fn default() -> SessionState {
        SessionState {
            prepared: LruCache::new(PREPARED_MAX),
            settings: Vec::new(),
            is_pinned: false,
        }
    }
}

impl ClientState {
    /// `memory` counts kilobytes.
    pub fn new(memory: Share) -> ClientState {
        ClientState {
            statements: HashMap::new(),
            statement_bytes: 0,
            confirmed_at: 0,
            deallocated_at: None,
            settings: Vec::new(),
            settings_hash: 0,
            memory,
        }
    }

    pub fn settings(&self) -> &[u8] {
        &self.settings
    }

    pub fn set_settings(&mut self, sql: &[u8]) {
        let mut hasher = DefaultHasher::new();
        hasher.write(sql);
        (self.settings, self.settings_hash) =
            (sql.into(), if sql.is_empty() { 0 } else { hasher.finish() });
    }

    pub fn get(&self, name: &[u8]) -> Option<&Statement> {
        self.statements
            .get(name)
            .filter(|it| name.is_empty() || Some(it.parsed_at) > self.deallocated_at)
    }

    pub fn set(&mut self, name: &[u8], statement: Option<Statement>) {
        let size = |it: &Statement| ENTRY_BYTES + name.len() + it.rest.len();
        self.statement_bytes += statement.as_ref().map_or(0, size);
        let old = match statement {
            Some(statement) => self.statements.insert(name.into(), statement),
            None => self.statements.remove(name),
        };
        self.statement_bytes -= old.as_ref().map_or(0, size);
        if self.statements.capacity() > 4 * self.statements.len() + 16 {
            self.statements.shrink_to_fit();
        }
    }

    /// An empty name stands for all. What a pipeline has sent since is still to be prepared.
    pub fn deallocate(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.deallocated_at = Some(self.confirmed_at);
        } else if self.get(name).is_some_and(|it| it.parsed_at <= self.confirmed_at) {
            self.set(name, None);
        }
    }

    /// Frees what a turn has left.
    pub fn tidy(&mut self) -> Result<()> {
        if self.deallocated_at.is_some() {
            let gone = self.statements.keys().filter(|name| self.get(name).is_none());
            Vec::from_iter(gone.cloned()).iter().for_each(|name| self.set(name, None));
            self.deallocated_at = None;
        }
        self.account(0)
    }

    pub fn account(&mut self, more_bytes: usize) -> Result<()> {
        let kilobytes = (self.statement_bytes + self.settings.len() + more_bytes) >> 10;
        self.memory.resize(kilobytes / KILOBYTES_STEP * KILOBYTES_STEP)
    }
}
