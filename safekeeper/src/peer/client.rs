//! Connections to one other member.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::BufMut;
use flint_service::{Token, names, tls};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{
    ANSWER_WAIT, Answer, Call, Connection, PROTOCOL, PeerError, PeerHello, Purpose, Request,
    Unavailable,
};
use crate::admission::{Admission, Report};
use crate::listen::HANDSHAKE_WAIT;
use crate::raft::{LogId, MemberId};

/// Each call takes a connection, and a tenant's readers can cause calls at will. Further calls
/// wait, so that they cannot fill the leader's peer port, which votes need too.
const CALLS_MAX: usize = 16;
/// With fewer, a rush of calls would keep opening and closing connections.
const IDLE_CONNECTIONS_MAX: usize = CALLS_MAX;
/// A report is asked of several members at once, and a silent one must not hold up the rest.
const REPORT_WAIT: Duration = Duration::from_secs(1);

/// What this member says of itself to the others.
pub struct OwnIdentity {
    pub id: MemberId,
    pub address: String,
    pub group_name: flint_proto::agent_api::Name,
    pub token: Token,
    pub admission: Arc<Admission>,
}

pub struct Peer {
    pub id: MemberId,
    /// Whether anyone reads WAL from that member, as far as it has told us.
    pub has_readers: AtomicBool,
    /// The last entry that the member has told us, as its leader, that it has synced.
    pub synced: Mutex<Option<LogId>>,
    address: Mutex<String>,
    own: Arc<OwnIdentity>,
    calls: Semaphore,
    /// The open connections that wait for the next request.
    idle: Mutex<Vec<Connection>>,
    /// Why the last attempt to connect failed, so that the log has only changes.
    last_error: Mutex<Option<String>>,
}

impl Peer {
    pub fn new(own: Arc<OwnIdentity>, id: MemberId) -> Peer {
        let (has_readers, calls) = (true.into(), Semaphore::new(CALLS_MAX));
        let (synced, address, idle, last_error) = Default::default();
        Peer { id, has_readers, synced, address, own, calls, idle, last_error }
    }

    pub fn address(&self) -> String {
        self.address.lock().clone()
    }

    pub fn set_address(&self, address: &str) {
        if std::mem::replace(&mut *self.address.lock(), address.to_owned()) != address {
            self.idle.lock().clear();
        }
    }

    pub async fn connect(&self, purpose: Purpose) -> Result<Connection, PeerError> {
        let result = timeout(HANDSHAKE_WAIT, self.greet(purpose)).await;
        let result = result.unwrap_or(Err(PeerError::Silent(HANDSHAKE_WAIT)));
        let error = result.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.last_error.lock(), error.clone()) != error {
            let (id, address) = (self.id, self.address());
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
        let socket = names::connect(&self.address()).await?;
        socket.set_nodelay(true)?;
        let mut connection = Connection::new(tls::connect(socket).await?);
        PROTOCOL.put_hello(&mut connection.out, |out| {
            let (address, group) = (self.own.address.clone(), self.own.admission.group());
            let hello = PeerHello { from: self.own.id, address, to: self.id, purpose, group };
            postcard::to_io(&hello, out.writer()).expect("writing to memory cannot fail");
            out.put_slice(self.own.token.expose().as_bytes());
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

    pub async fn report(&self) -> Result<Report, PeerError> {
        // This connection is not kept for other requests, because its hello may have named no
        // group.
        let ask = async {
            let mut connection = self.greet(Purpose::Requests).await?;
            connection.send(&Request::Report).await?;
            connection.receive(ANSWER_WAIT).await
        };
        timeout(REPORT_WAIT, ask).await.unwrap_or(Err(PeerError::Silent(REPORT_WAIT)))
    }
}
