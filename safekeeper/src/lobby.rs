//! Bounds the connections that have not logged in yet.
//!
//! Nothing says whose such a connection is, so refusing new ones would let anybody lock a port.
//! A new connection is therefore always let in, and takes the place of the oldest one from the
//! address that has the most. A client that logs in promptly is gone before its turn comes.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
struct State {
    next_id: u64,
    /// Each address's connections, oldest first. None of the lists is empty.
    waiting: HashMap<IpAddr, VecDeque<(u64, CancellationToken)>>,
}

impl State {
    fn remove(&mut self, address: IpAddr, id: u64) {
        if let Some(list) = self.waiting.get_mut(&address) {
            list.retain(|(other, _)| *other != id);
            if list.is_empty() {
                self.waiting.remove(&address);
            }
        }
    }
}

pub struct Lobby {
    size: u32,
    state: Arc<Mutex<State>>,
}

impl Lobby {
    pub fn new(size: u32) -> Lobby {
        Lobby { size, state: Arc::default() }
    }

    pub fn enter(&self, address: IpAddr) -> Visitor {
        let mut state = self.state.lock();
        if state.waiting.values().map(VecDeque::len).sum::<usize>() >= self.size as usize
            && let Some((&busiest, list)) =
                state.waiting.iter().max_by_key(|(_, list)| (list.len(), u64::MAX - list[0].0))
        {
            let (oldest, evicted) = list[0].clone();
            evicted.cancel();
            state.remove(busiest, oldest);
        }
        state.next_id += 1;
        let (id, evicted) = (state.next_id, CancellationToken::new());
        state.waiting.entry(address).or_default().push_back((id, evicted.clone()));
        Visitor { state: self.state.clone(), lobby_size: self.size, address, id, evicted }
    }
}

/// A connection's place in the lobby.
pub struct Visitor {
    state: Arc<Mutex<State>>,
    lobby_size: u32,
    address: IpAddr,
    id: u64,
    pub evicted: CancellationToken,
}

impl Visitor {
    /// Notes that the client has logged in, and counts towards another limit from now on.
    pub fn leave(&self) {
        self.state.lock().remove(self.address, self.id);
    }

    /// Returns the client's error, once a newer connection has taken this one's place.
    pub async fn eviction(&self) -> String {
        self.evicted.cancelled().await;
        format!("the port has its limit of {} connections that have not logged in", self.lobby_size)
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
