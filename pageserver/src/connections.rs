//! The page port's connections, and whose is closed when there are too many.
//!
//! Every Postgres process keeps its connection, also while it is idle, and connects again when it
//! finds it closed. So closing one costs its client only a retry.

use std::collections::HashMap;
use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, Shutdown as Direction, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use flint_proto::TenantId;
use parking_lot::Mutex;

use crate::panics::SharedMutex;

const HELLO_WAIT: Duration = Duration::from_secs(5);
/// A connection that has been idle for less than this is closed only to even out the tenants.
const IDLE_MIN: Duration = Duration::from_secs(1);
/// A reply counts as unread once it has been on its way for this long.
const UNREAD_TIME: Duration = Duration::from_secs(1);
/// Connections that have not said hello have this many places of their own.
const GREETING_PLACES: u32 = 128;

pub struct Connections {
    /// The limit on connections that have said hello.
    pub admitted_max: u32,
    /// The limit on all connections.
    pub places: u32,
    open: SharedMutex<Vec<Weak<Connection>>>,
}

/// A client's blocking socket.
pub struct Connection {
    pub socket: TcpStream,
    peer: Option<IpAddr>,
    tenant: OnceLock<TenantId>,
    phase: Mutex<Phase>,
    is_closed: AtomicBool,
}

#[derive(Clone, Copy)]
pub enum Phase {
    /// The hello must arrive by this deadline, which a trickle of bytes does not put off.
    Greeting(Instant),
    /// The connection has been waiting for a request since this time.
    Idle(Instant),
    Busy,
    /// A reply has been on its way since this time.
    Sending(Instant),
}

/// The port is at its limit, and no other tenant has more connections than the one that asks.
pub struct NoRoom {
    pub own: usize,
}

impl Connections {
    pub fn new(wanted: u32) -> Connections {
        let places =
            flint_host::descriptors::share("page connections", wanted + GREETING_PLACES, 4);
        let admitted_max = wanted.min(places - GREETING_PLACES.min(places / 4));
        Connections { admitted_max, places, open: SharedMutex::default() }
    }

    pub fn add(&self, socket: TcpStream) -> Arc<Connection> {
        let connection = Arc::new(Connection {
            peer: socket.peer_addr().ok().map(|address| address.ip()),
            socket,
            tenant: OnceLock::new(),
            phase: Mutex::new(Phase::Greeting(Instant::now() + HELLO_WAIT)),
            is_closed: AtomicBool::new(false),
        });
        let mut open = self.open.lock();
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&connection));
        connection
    }

    /// Closes the oldest connection without a hello, from the address that has most of those.
    pub fn close_a_greeter(&self) -> bool {
        let open = self.open.lock();
        let greeters: Vec<_> = live(&open).filter(|it| it.tenant.get().is_none()).collect();
        let mut counts = HashMap::<_, usize>::new();
        greeters.iter().for_each(|it| *counts.entry(it.peer).or_default() += 1);
        greeters.iter().rev().max_by_key(|it| counts[&it.peer]).inspect(|it| it.close()).is_some()
    }

    /// Counts a connection that has said hello as its tenant's. At the limit another one is closed.
    pub fn admit(&self, connection: &Connection, tenant: TenantId) -> Result<(), NoRoom> {
        let open = self.open.lock();
        let admitted: Vec<_> = live(&open).filter_map(|it| Some((*it.tenant.get()?, it))).collect();
        if admitted.len() >= self.admitted_max as usize {
            let idle: Vec<_> = admitted.iter().map(|(id, it)| (*id, it.idle_time())).collect();
            admitted[choose_victim(&idle, tenant)?].1.close();
        }
        connection.tenant.get_or_init(|| tenant);
        connection.enter(Phase::Busy);
        Ok(())
    }

    /// Closes the tenant's connection whose reply has been unread for longest, if it has one.
    pub fn close_an_unread(&self, tenant: TenantId) {
        let open = self.open.lock();
        let own = live(&open).filter(|it| it.tenant.get() == Some(&tenant));
        let oldest = own.filter_map(|it| Some((it.sending_since()?, it))).min_by_key(|(at, _)| *at);
        if let Some((_, connection)) = oldest.filter(|(at, _)| at.elapsed() > UNREAD_TIME) {
            connection.close();
        }
    }

    pub fn close_those_of(&self, tenant: TenantId) {
        let open = self.open.lock();
        live(&open).filter(|it| it.tenant.get() == Some(&tenant)).for_each(|it| it.close());
    }

    pub fn close_all(&self) {
        live(&self.open.lock()).for_each(|connection| connection.close());
    }
}

fn live(open: &[Weak<Connection>]) -> impl Iterator<Item = Arc<Connection>> {
    open.iter().filter_map(Weak::upgrade).filter(|connection| !connection.is_closed())
}

/// Picks the connection that makes room for one of `tenant`. Each comes with its idle time.
///
/// A tenant that would still have no fewer than `tenant` loses one even if all are busy. Otherwise
/// only an idle one goes, and never that of a tenant which has fewer.
fn choose_victim(open: &[(TenantId, Duration)], tenant: TenantId) -> Result<usize, NoRoom> {
    let mut counts = HashMap::<TenantId, usize>::new();
    open.iter().for_each(|(id, _)| *counts.entry(*id).or_default() += 1);
    let own = counts.get(&tenant).copied().unwrap_or(0);
    let may_go = |(id, idle): &(TenantId, Duration)| {
        counts[id] > own + 1 || (*idle > IDLE_MIN && (*id == tenant || counts[id] > own))
    };
    let candidates = open.iter().enumerate().filter(|(_, it)| may_go(it));
    let victim = candidates.max_by_key(|(_, (id, idle))| (counts[id], *idle));
    victim.map(|(index, _)| index).ok_or(NoRoom { own })
}

impl Connection {
    pub fn enter(&self, phase: Phase) {
        *self.phase.lock() = phase;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    fn idle_time(&self) -> Duration {
        if let Phase::Idle(since) = *self.phase.lock() { since.elapsed() } else { Duration::ZERO }
    }

    fn sending_since(&self) -> Option<Instant> {
        if let Phase::Sending(since) = *self.phase.lock() { Some(since) } else { None }
    }

    fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.socket.shutdown(Direction::Both).ok();
    }
}

impl Write for &Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.socket).write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.socket).write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for &Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let phase = *self.phase.lock();
        if let Phase::Greeting(deadline) = phase {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.socket.set_read_timeout(Some(left))?;
        } else {
            *self.phase.lock() = Phase::Idle(Instant::now());
        }
        loop {
            match (&self.socket).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => {
                    *self.phase.lock() = phase;
                    return result;
                }
            }
        }
    }
}
