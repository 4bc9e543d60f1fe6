//! Looking up the host names of nodes.
//!
//! A lookup cannot be cancelled, and that of a node which is down can take many seconds to fail.
//! So it runs on a thread of its own, and not among those that do the disk's work, and all who want
//! a name share one. A name thus has at most one thread for each second of the resolver's timeout.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use dns_lookup::{LookupError, LookupErrorKind};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// After this long, a lookup that hangs no longer hides that its name has come back.
const SHARED_FOR: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(200);

type Answer = Result<Vec<IpAddr>, LookupError>;

static NAMES: Mutex<BTreeMap<String, watch::Sender<Name>>> = Mutex::new(BTreeMap::new());

/// A lookup is known by the time at which it began. An answer is *definite* if it has addresses or
/// says that there are none, unlike a timeout or a failure of the name server.
#[derive(Default)]
struct Name {
    asked: Option<Instant>,
    answered: Option<Instant>,
    /// The first lookup since the last definite answer.
    in_doubt_since: Option<Instant>,
    /// The last definite answer.
    addresses: Option<Vec<IpAddr>>,
    /// Why the lookup `answered` found nothing.
    error: Option<String>,
}

impl Name {
    /// Returns the lookup to wait for, and whether the caller must begin it.
    fn ask(&mut self, now: Instant) -> (Instant, bool) {
        match self.asked {
            Some(asked) if self.answered < self.asked && now < asked + SHARED_FOR => (asked, false),
            _ => {
                self.in_doubt_since.get_or_insert(now);
                (*self.asked.insert(now), true)
            }
        }
    }

    fn take(&mut self, asked: Instant, answer: Answer) {
        if Some(asked) < self.answered {
            return;
        }
        (self.answered, self.error) = (Some(asked), answer.as_ref().err().map(ToString::to_string));
        let found = match answer.map_err(|error| error.kind()) {
            Ok(found) => found,
            Err(LookupErrorKind::NoName | LookupErrorKind::NoData) => Vec::new(),
            Err(_) => return,
        };
        self.in_doubt_since = self.asked.filter(|newest| *newest > asked);
        // Name servers shuffle their answers, which is no change.
        if self.addresses.as_ref().map(BTreeSet::from_iter) != Some(BTreeSet::from_iter(&found)) {
            self.addresses = Some(found);
        }
    }
}

/// Makes sure that a lookup is under way, and returns it.
fn ask(host: &str) -> (Instant, watch::Receiver<Name>) {
    let name = NAMES.lock().entry(host.to_owned()).or_default().clone();
    let (mut asked, mut is_new) = (Instant::now(), false);
    name.send_modify(|it| (asked, is_new) = it.ask(Instant::now()));
    if is_new {
        let (host, shared) = (host.to_owned(), name.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            let answer = dns_lookup::lookup_host(&host).map(Vec::from_iter);
            shared.send_modify(|it| it.take(asked, answer));
        });
        if let Err(error) = thread {
            name.send_modify(|it| it.take(asked, Err(error.into())));
        }
    }
    (asked, name.subscribe())
}

/// The addresses that a name has now.
pub async fn look_up(host: &str) -> io::Result<Vec<IpAddr>> {
    let (asked, mut name) = ask(host);
    let name = name.wait_for(|it| it.answered >= Some(asked)).await.expect("names are kept");
    match &name.error {
        Some(error) => Err(io::Error::other(error.clone())),
        None => Ok(name.addresses.clone().unwrap_or_default()),
    }
}

/// Brings [`last_known`] up to date, unless the name server is slow or silent about this name.
pub async fn refresh(host: &str) {
    let (asked, mut name) = ask(host);
    let deadline = name.borrow().in_doubt_since.unwrap_or(asked) + PATIENCE;
    timeout_at(deadline, name.wait_for(|it| it.answered >= Some(asked))).await.ok();
}

/// Takes what an earlier process knew of a name, until there is a definite answer.
pub fn remember(host: String, addresses: Vec<IpAddr>) {
    NAMES
        .lock()
        .entry(host)
        .or_default()
        .send_modify(|it| _ = it.addresses.get_or_insert(addresses));
}

/// The last definite answer, if there has been one. Another node may have those addresses by now,
/// so they are only for a protocol in which the wrong node refuses or does no harm.
pub fn last_known(host: &str) -> Option<Vec<IpAddr>> {
    NAMES.lock().get(host)?.borrow().addresses.clone()
}

/// Returns the parts of `host:port`, unless the host is an IP address.
pub fn split(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let is_name = !host.contains(':') && host.parse::<IpAddr>().is_err();
    is_name.then_some((host, port.parse().ok()?))
}

/// Connects to `host:port`, at its [last known](last_known) addresses if the name server is down.
pub async fn connect(address: &str) -> io::Result<TcpStream> {
    let Some((host, port)) = split(address) else { return TcpStream::connect(address).await };
    refresh(host).await;
    let found = match last_known(host).filter(|it| !it.is_empty()) {
        Some(found) => found,
        None => look_up(host).await?,
    };
    TcpStream::connect(&*Vec::from_iter(found.into_iter().map(|it| SocketAddr::new(it, port))))
        .await
}

#[cfg(test)]
mod tests {
    use nix::libc::{EAI_AGAIN, EAI_NONAME};

    use super::*;

    fn ips(last_bytes: &[u8]) -> Vec<IpAddr> {
        last_bytes.iter().map(|it| [10, 0, 0, *it].into()).collect()
    }

    #[test]
    fn a_name_that_hangs_is_looked_up_once_a_second() {
        let (mut name, start) = (Name::default(), Instant::now());
        let begun = (0..5000).filter(|it| name.ask(start + Duration::from_millis(*it)).1);
        assert_eq!(Vec::from_iter(begun), [0, 1000, 2000, 3000, 4000]);
        assert_eq!(name.in_doubt_since, Some(start));

        // The name is back, and what the older lookups say after that does not count.
        name.take(start + 4 * SHARED_FOR, Ok(ips(&[1])));
        name.take(start, Err(LookupError::new(EAI_NONAME)));
        assert_eq!((&name.addresses, &name.error), (&Some(ips(&[1])), &None));
        assert!(name.ask(start + 4 * SHARED_FOR + PATIENCE).1);
    }

    #[test]
    fn only_a_definite_answer_changes_the_addresses() {
        let (mut name, mut now) = (Name::default(), Instant::now());
        let mut after = |answer| {
            now += PATIENCE;
            let (asked, _) = name.ask(now);
            name.take(asked, answer);
            name.addresses.clone()
        };
        assert_eq!(after(Err(LookupError::new(EAI_AGAIN))), None);
        assert_eq!(after(Ok(ips(&[2, 1]))), Some(ips(&[2, 1])));
        assert_eq!(after(Ok(ips(&[1, 2]))), Some(ips(&[2, 1])));
        assert_eq!(after(Err(LookupError::new(EAI_AGAIN))), Some(ips(&[2, 1])));
        assert_eq!(after(Err(LookupError::new(EAI_NONAME))), Some(ips(&[])));
    }
}
