//! Which tenant gets the next redo process, and which has to give one up.
//!
//! The tenant that has fewest goes first. A batch takes milliseconds, so one that takes far longer
//! is ended if it keeps a tenant with fewer processes waiting. Its tenant is then a *suspect*, as
//! is one whose process has failed, and gets only one process at a time.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::TenantId;

/// A waiter displaces nobody before this, and a suspect's batch may run for this long.
pub const PATIENCE: Duration = Duration::from_millis(50);
/// Any other batch may run for this long.
const SLOW_BATCH: Duration = Duration::from_secs(1);
const SUSPICION_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Ticket(u64);

#[derive(Default)]
pub struct Queue {
    last_ticket: Ticket,
    waiting: Vec<(Ticket, TenantId)>,
    holders: Vec<Holder>,
    failed_at: HashMap<TenantId, Instant>,
}

struct Holder {
    ticket: Ticket,
    tenant: TenantId,
    since: Instant,
    /// Closing this makes the holder's batch fail, and the holder then ends the process.
    socket: Option<Arc<UnixStream>>,
    is_displaced: bool,
}

impl Queue {
    pub fn leased(&self) -> usize {
        self.holders.len()
    }

    pub fn join(&mut self, tenant: TenantId) -> Ticket {
        self.last_ticket.0 += 1;
        self.waiting.push((self.last_ticket, tenant));
        self.last_ticket
    }

    pub fn is_next(&self, ticket: Ticket, now: Instant) -> bool {
        let may_have_more = |tenant| {
            let has_failed = self.has_failed(tenant, now);
            self.held_by(tenant).all(|it| !has_failed && now < it.since + SLOW_BATCH)
        };
        let allowed = self.waiting.iter().filter(|(_, tenant)| may_have_more(*tenant));
        let next = allowed.min_by_key(|(_, tenant)| self.held_by(*tenant).count());
        next.is_some_and(|(next, _)| *next == ticket)
    }

    /// The tenant's other waiters go to the back, so that tenants with equally many take turns.
    pub fn grant(&mut self, ticket: Ticket, tenant: TenantId) {
        self.leave(ticket);
        self.waiting.sort_by_key(|(_, other)| *other == tenant);
        let since = Instant::now();
        self.holders.push(Holder { ticket, tenant, since, socket: None, is_displaced: false });
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.waiting.retain(|(other, _)| *other != ticket);
        self.holders.retain(|holder| holder.ticket != ticket);
    }

    /// Ends the oldest batch that has run too long, unless one is being ended already.
    pub fn displace_for(&mut self, tenant: TenantId, now: Instant) {
        let must_go = |it: &Holder| {
            let is_worse = self.has_failed(it.tenant, now) && !self.has_failed(tenant, now);
            now > it.since + if is_worse { PATIENCE } else { SLOW_BATCH }
                && self.held_by(it.tenant).count() > self.held_by(tenant).count()
        };
        if !self.holders.iter().any(|it| it.is_displaced)
            && let Some(index) = self.holders.iter().position(must_go)
        {
            let holder = &mut self.holders[index];
            holder.is_displaced = true;
            holder.interrupt_if_displaced();
            // A short batch does not prolong the suspicion, so a tenant that has recovered loses it.
            if now > holder.since + SLOW_BATCH {
                let tenant = holder.tenant;
                self.note_failure(tenant, now);
            }
        }
    }

    pub fn note_socket(&mut self, ticket: Ticket, socket: Arc<UnixStream>) {
        if let Some(holder) = self.holders.iter_mut().find(|it| it.ticket == ticket) {
            holder.socket = Some(socket);
            holder.interrupt_if_displaced();
        }
    }

    pub fn is_displaced(&self, ticket: Ticket) -> bool {
        self.holders.iter().any(|it| it.ticket == ticket && it.is_displaced)
    }

    pub fn note_failure(&mut self, tenant: TenantId, now: Instant) {
        self.failed_at.retain(|_, at| now < *at + SUSPICION_TIME);
        self.failed_at.insert(tenant, now);
    }

    fn has_failed(&self, tenant: TenantId, now: Instant) -> bool {
        self.failed_at.get(&tenant).is_some_and(|at| now < *at + SUSPICION_TIME)
    }

    fn held_by(&self, tenant: TenantId) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.tenant == tenant)
    }
}

impl Holder {
    fn interrupt_if_displaced(&self) {
        if let Some(socket) = self.socket.as_ref().filter(|_| self.is_displaced) {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}
