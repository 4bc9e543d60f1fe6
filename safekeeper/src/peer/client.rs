//! Connections to one other member. Its address comes from the settings, so it can change.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::BufMut;
use flint_service::{Token, tls};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{
    ANSWER_WAIT, Answer, Call, Connection, PROTOCOL, PeerError, PeerHello, Purpose, Request,
    Unavailable,
};
use crate::admission::{Admission, LogStatus};
use crate::listen::HANDSHAKE_WAIT;
use crate::raft::{LogId, MemberId};

/// Each call takes a connection, and a tenant's readers can cause calls at will. Further calls
/// wait, so that they cannot fill the leader's peer port, which votes need too.
const CALLS_MAX: usize = 16;
/// With fewer, a rush of calls would keep opening and closing connections.
const IDLE_CONNECTIONS_MAX: usize = CALLS_MAX;

pub struct Peer {
    pub id: MemberId,
    /// Whether anyone reads WAL from that member, as far as it has told us.
    pub has_readers: AtomicBool,
    /// The last entry that the member has told us, as its leader, that it has synced.
    pub synced: Mutex<Option<LogId>>,
    address: String,
    own_id: MemberId,
    token: Token,
    admission: Arc<Admission>,
    calls: Semaphore,
    /// The open connections that wait for the next request.
    idle: Mutex<Vec<Connection>>,
    /// Why the last attempt to connect failed, so that the log has only changes.
    last_error: Mutex<Option<String>>,
}

impl Peer {
    pub fn new(
        own_id: MemberId,
        id: MemberId,
        address: String,
        token: Token,
        admission: Arc<Admission>,
    ) -> Peer {
        let (has_readers, calls) = (true.into(), Semaphore::new(CALLS_MAX));
        let (synced, idle, last_error) = Default::default();
        Peer { id, has_readers, synced, address, own_id, token, admission, calls, idle, last_error }
    }

    pub async fn connect(&self, purpose: Purpose) -> Result<Connection, PeerError> {
        let result = timeout(HANDSHAKE_WAIT, self.greet(purpose)).await;
        let result = result.unwrap_or(Err(PeerError::Silent(HANDSHAKE_WAIT)));
        let error = result.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.last_error.lock(), error.clone()) != error {
            let Peer { id, address, .. } = self;
            match &result {
                Ok(_) => tracing::info!("reached member {id} at {address}"),
                Err(PeerError::Refused(why)) => {
                    tracing::warn!("member {id} at {address} refuses this one: {why}");
                }
                Err(error) => tracing::info!("cannot reach member {id} at {address}: {error}"),
            }
        }
        result
    }

    async fn greet(&self, purpose: Purpose) -> Result<Connection, PeerError> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let mut connection = Connection::new(tls::connect(socket).await?);
        PROTOCOL.put_hello(&mut connection.out, |out| {
            let group = self.admission.group();
            let hello = PeerHello { from: self.own_id, to: self.id, purpose, group };
            postcard::to_io(&hello, out.writer()).expect("writing to memory cannot fail");
            out.put_slice(self.token.expose().as_bytes());
        });
        connection.flush().await?;
        connection.receive::<()>(HANDSHAKE_WAIT).await?;
        Ok(connection)
    }

    async fn borrow_connection(&self) -> Result<Connection, PeerError> {
        loop {
            let Some(mut connection) = self.idle.lock().pop() else { break };
            if connection.is_usable() {
                return Ok(connection);
            }
        }
        self.connect(Purpose::Requests).await
    }

    pub async fn request<T: DeserializeOwned>(&self, request: Request) -> Result<T, PeerError> {
        let mut connection = self.borrow_connection().await?;
        connection.send(&request).await?;
        let answer = connection.receive(ANSWER_WAIT).await?;
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_CONNECTIONS_MAX {
            idle.push(connection);
        }
        Ok(answer)
    }

    /// Returns `None` if the member cannot be reached, or does not answer as the leader.
    pub async fn call(&self, call: Call) -> Option<Answer> {
        let _permit = self.calls.acquire().await.expect("it is never closed");
        self.request::<Result<Answer, Unavailable>>(Request::Call(call)).await.ok()?.ok()
    }

    pub async fn log_status(&self) -> Result<LogStatus, PeerError> {
        // This connection is not kept for other requests, because its hello may have named no
        // group.
        let mut connection = self.connect(Purpose::Requests).await?;
        connection.send(&Request::LogStatus).await?;
        connection.receive(ANSWER_WAIT).await
    }
}
