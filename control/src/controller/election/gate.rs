//! Holding the leader's orders and answers back until the log allows them.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use flint_service::{ApiError, ApiResult};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Notify, watch};

use super::world::Authority;

#[derive(Default)]
pub struct State {
    pub authority: Authority,
    pub refused_by: u64,
    pub has_ended: bool,
}

pub struct Gate {
    start: Instant,
    pub state: watch::Sender<State>,
    /// The database's count of changes, from before anything uses the database.
    pub changes: OnceLock<watch::Receiver<u64>>,
    /// Wakes the log's writer.
    pub news: Notify,
}

impl Gate {
    pub fn new() -> Gate {
        let (start, state) = (Instant::now(), watch::Sender::default());
        Gate { start, state, changes: OnceLock::new(), news: Notify::new() }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn count(&self) -> u64 {
        self.changes.get().map_or(0, |it| *it.borrow())
    }

    /// Returns the term, once the log has `count` changes.
    pub async fn await_logged(&self, count: u64) -> ApiResult<u64> {
        let is_decided =
            |it: &State| it.has_ended || it.authority.allows(count, it.refused_by, self.now());
        match self.state.subscribe().wait_for(is_decided).await {
            Ok(state) if !state.has_ended => Ok(state.authority.term),
            _ => Err(ApiError::unavailable("this controller no longer leads")),
        }
    }
}

impl flint_client::Gate for Gate {
    fn term(&self) -> u64 {
        self.state.borrow().authority.term
    }

    fn pass(&self) -> BoxFuture<'_, ApiResult<u64>> {
        self.await_logged(self.count()).boxed()
    }

    fn refused(&self, term: u64) {
        self.state.send_modify(|it| it.refused_by = it.refused_by.max(term));
        self.news.notify_one();
    }
}
