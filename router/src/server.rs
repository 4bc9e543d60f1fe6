//! One compute as the router sees it: how much it is used, and its pool of sessions.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::cancel::Target;
use crate::dial::Link;
use crate::statements::SessionState;

/// Each login of a pooled client has a session of its own for a moment.
const LOGINS_MAX: usize = 8;
const SUSPECT_TIME: Duration = Duration::from_secs(5);
const IDLE_MAX: Duration = Duration::from_secs(60);
/// `DROP DATABASE` waits five seconds for other sessions to end.
const ORPHAN_IDLE_MAX: Duration = Duration::from_secs(2);

pub struct Server {
    pub address: String,
    pub is_primary: bool,
    pub pool_size: usize,
    pub cost: AtomicU32,
    /// This is cancelled when the server leaves its route. It then gets no new work.
    pub retired: CancellationToken,
    pub logins: Semaphore,
    /// A permit is needed to use a session of the pool, or to open one.
    pub turns: Semaphore,
    idle: Mutex<Vec<(Box<Pooled>, Instant)>>,
    claims: AtomicUsize,
    sessions: AtomicUsize,
    /// The sessions that have begun since the last sweep, so that short ones are spread too.
    recent: AtomicUsize,
    failed_at: Mutex<Option<Instant>>,
}

/// A session of a pool.
pub struct Pooled {
    pub link: Link,
    pub state: SessionState,
    pub target: Arc<Target>,
    /// The body of its startup packet. It serves only clients that sent the same.
    pub profile: Vec<u8>,
    /// The profile of its last client, which lives as long as that client is connected.
    pub last_client: Weak<[u8]>,
}

/// Counts a login or a pooled transaction, for which a planned stop waits.
pub struct Claim(pub Arc<Server>);

/// Counts a session that belongs to one client.
pub struct Stay(pub Arc<Server>);

impl Claim {
    pub fn new(server: &Arc<Server>) -> Claim {
        server.claims.fetch_add(1, SeqCst);
        Claim(server.clone())
    }

    pub fn stay(self) -> Stay {
        self.0.sessions.fetch_add(1, SeqCst);
        self.0.recent.fetch_add(1, SeqCst);
        Stay(self.0.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.claims.fetch_sub(1, SeqCst);
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        self.0.sessions.fetch_sub(1, SeqCst);
    }
}

impl Server {
    pub fn new(address: String, is_primary: bool, pool_size: usize) -> Server {
        Server {
            address,
            is_primary,
            pool_size,
            cost: 1.into(),
            retired: CancellationToken::new(),
            logins: Semaphore::new(LOGINS_MAX),
            turns: Semaphore::new(pool_size),
            idle: Mutex::default(),
            claims: 0.into(),
            sessions: 0.into(),
            recent: 0.into(),
            failed_at: Mutex::default(),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.claims.load(SeqCst) > 0
    }

    /// The server with the least of this gets the next connection, or the next pooled transaction.
    pub fn burden(&self, is_pooled: bool) -> usize {
        let sessions =
            if is_pooled { 0 } else { self.sessions.load(SeqCst) + self.recent.load(SeqCst) };
        (1 + sessions + self.claims.load(SeqCst)) * self.cost.load(SeqCst) as usize
    }

    pub fn note_failure(&self) {
        *self.failed_at.lock() = Some(Instant::now());
    }

    pub fn is_suspect(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < SUSPECT_TIME)
    }

    pub fn retire(&self) {
        self.retired.cancel();
        self.close_idle();
    }

    /// The caller has a turn. If no session fits, this makes room for the caller to open one.
    pub fn take_idle(&self, profile: &[u8], settings: &[u8]) -> Option<Box<Pooled>> {
        let mut idle = self.idle.lock();
        loop {
            let fits = |(it, _): &(Box<Pooled>, _)| it.profile == profile;
            let best = idle.iter().rposition(|it| fits(it) && it.0.state.settings == settings);
            let Some(index) = best.or_else(|| idle.iter().rposition(fits)) else { break };
            let (mut session, _) = idle.remove(index);
            if session.link.peer.is_quiet() {
                return Some(session);
            }
        }
        let surplus = idle.len().saturating_sub(self.turns.available_permits());
        idle.drain(..surplus);
        None
    }

    /// Closes the idle sessions, and returns whether there were any.
    pub fn close_idle(&self) -> bool {
        !std::mem::take(&mut *self.idle.lock()).is_empty()
    }

    pub fn give_back(&self, session: Box<Pooled>) {
        let mut idle = self.idle.lock();
        if !self.retired.is_cancelled() {
            idle.push((session, Instant::now()));
        }
    }

    pub fn sweep(&self) {
        self.recent.store(0, SeqCst);
        self.idle.lock().retain(|(session, since)| {
            let has_client = session.last_client.strong_count() > 0;
            since.elapsed() < if has_client { IDLE_MAX } else { ORPHAN_IDLE_MAX }
        });
    }
}
