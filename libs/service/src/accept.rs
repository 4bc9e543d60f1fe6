//! The accept loop of every port: a bounded number of connections, until shutdown.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::Shutdown;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a new client waits for the permit of an idle connection that was closed for it.
const EVICTION_WAIT: Duration = Duration::from_millis(100);

/// What becomes of a new client while a port has all the connections that it allows.
pub enum AtLimit<'a> {
    /// The client waits in the kernel's queue.
    Queue,
    Refuse {
        /// Closes an idle connection to make room, and returns whether there was one.
        evict: &'a (dyn Fn() -> bool + Sync),
        /// Encodes the error that the client gets if no room was made. It is given the limit.
        refusal: &'a (dyn Fn(u32) -> Vec<u8> + Sync),
    },
}

pub struct Acceptor {
    name: &'static str,
    connections_max: u32,
    permits: Arc<Semaphore>,
}

impl Acceptor {
    /// Allows `wanted` connections, or as many as `eighths` of the limit on open files do.
    pub fn new(name: &'static str, wanted: u32, eighths: u32) -> Acceptor {
        let users = format!("{name} connections");
        let connections_max = flint_host::descriptors::share(&users, wanted, eighths);
        Acceptor { name, connections_max, permits: Semaphore::new(connections_max as usize).into() }
    }

    /// Passes each connection to `start` until shutdown, and then closes the listener.
    /// A connection counts towards the limit until its permit is dropped.
    pub async fn run(
        &self,
        listener: TcpListener,
        shutdown: &Shutdown,
        at_limit: AtLimit<'_>,
        mut start: impl FnMut(TcpStream, OwnedSemaphorePermit) -> io::Result<()>,
    ) {
        while let Some(next) = shutdown.run_until_cancelled(self.next(&listener, &at_limit)).await {
            if let Err(error) = next.and_then(|(socket, permit)| start(socket, permit))
                && error.kind() != ErrorKind::ConnectionAborted
            {
                tracing::warn!("cannot take a connection on the {} port: {error}", self.name);
                sleep(RETRY_PAUSE).await;
            }
            // In a rush of clients, those that are already in get on with their logins first.
            tokio::task::yield_now().await;
        }
    }

    /// Waits until every connection has ended.
    pub async fn drained(&self) {
        drop(self.permits.acquire_many(self.connections_max).await);
    }

    async fn next(
        &self,
        listener: &TcpListener,
        at_limit: &AtLimit<'_>,
    ) -> io::Result<(TcpStream, OwnedSemaphorePermit)> {
        let permit =
            async || self.permits.clone().acquire_owned().await.expect("it is never closed");
        let accept = async || {
            let (socket, _) = listener.accept().await?;
            // This fails only on a connection that is already dead.
            socket.set_nodelay(true).ok();
            io::Result::Ok(socket)
        };
        let AtLimit::Refuse { evict, refusal } = at_limit else {
            let permit = permit().await;
            return Ok((accept().await?, permit));
        };
        loop {
            let socket = accept().await?;
            if let Ok(permit) = self.permits.clone().try_acquire_owned() {
                return Ok((socket, permit));
            }
            if evict()
                && let Ok(permit) = timeout(EVICTION_WAIT, permit()).await
            {
                return Ok((socket, permit));
            }
            // The socket is new and does not block, so this is sent at once or never.
            socket.into_std()?.write_all(&refusal(self.connections_max)).ok();
        }
    }
}
