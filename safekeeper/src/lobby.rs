//! Bounds the connections that have not logged in yet.
//!
//! Nothing says whose such a connection is, so refusing new ones would let anybody lock a port.
//! A new connection is therefore always let in, and takes the place of the oldest one from the
//! address that has the most. A client that logs in promptly is gone before its turn comes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Lobby {
    size: u32,
    /// Each connection's address and the token that evicts it, oldest first.
    waiting: Arc<Mutex<Vec<(IpAddr, CancellationToken)>>>,
}

impl Lobby {
    pub fn new(size: u32) -> Lobby {
        Lobby { size, waiting: Arc::default() }
    }

    pub fn enter(&self, address: IpAddr) -> Visitor {
        let mut waiting = self.waiting.lock();
        if waiting.len() >= self.size as usize {
            let mut counts = HashMap::<IpAddr, usize>::new();
            for (from, _) in waiting.iter() {
                *counts.entry(*from).or_default() += 1;
            }
            let most = counts.values().max();
            if let Some(oldest) = waiting.iter().position(|(from, _)| counts.get(from) == most) {
                let (_, evicted) = waiting.remove(oldest);
                evicted.cancel();
            }
        }
        let evicted = CancellationToken::new();
        waiting.push((address, evicted.clone()));
        Visitor { lobby: self.clone(), evicted }
    }
}

/// A connection's place in the lobby.
pub struct Visitor {
    lobby: Lobby,
    pub evicted: CancellationToken,
}

impl Visitor {
    /// Notes that the client has logged in, and counts towards another limit from now on.
    pub fn leave(&self) {
        // A token is equal only to its own clones.
        self.lobby.waiting.lock().retain(|(_, token)| *token != self.evicted);
    }

    /// Returns the client's error, once a newer connection has taken this one's place.
    pub async fn eviction(&self) -> String {
        self.evicted.cancelled().await;
        format!("the port has its limit of {} connections that have not logged in", self.lobby.size)
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_displaces_only_its_own_oldest() {
        let (lobby, crowded) = (Lobby::new(3), IpAddr::from([127, 0, 0, 2]));
        let (slow, logged_in) = (lobby.enter([127, 0, 0, 1].into()), lobby.enter(crowded));
        logged_in.leave();
        let crowd = [(); 4].map(|()| lobby.enter(crowded));
        assert_eq!(
            crowd.each_ref().map(|it| it.evicted.is_cancelled()),
            [true, true, false, false]
        );
        assert!(!slow.evicted.is_cancelled() && !logged_in.evicted.is_cancelled());
    }
}
