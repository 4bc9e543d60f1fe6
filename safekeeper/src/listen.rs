//! What the push, replication and peer ports share: how they take, refuse and end connections.

use std::io;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use flint_host::descriptors;
use flint_service::accept::{Acceptor, AtLimit};
use flint_service::{Shutdown, tls};
use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::lobby::{Lobby, Visitor};
use crate::seats::Seats;

/// How long a client has to show its token.
pub const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
const GOODBYE_WAIT: Duration = Duration::from_secs(2);
/// How long connections get, at shutdown, to tell their clients.
const DRAIN_WAIT: Duration = Duration::from_millis(100);
const LOBBY_SIZE_MAX: u32 = 256;
const LOG_LINES_A_SECOND_MAX: u32 = 50;

#[derive(Clone, Copy)]
pub struct Port {
    name: &'static str,
    connections_max: u32,
}

impl Port {
    /// A port gets only an eighth of the open files, because a reader also opens a segment file.
    pub fn new(name: &'static str, wanted: u32) -> Port {
        Port {
            name,
            connections_max: descriptors::share(&format!("{name} connections"), wanted, 1),
        }
    }

    fn lobby_size(self) -> u32 {
        (self.connections_max / 4).clamp(1, LOBBY_SIZE_MAX)
    }

    /// How many clients may be logged in. One more than the lobby's size is left, so that there
    /// is always room to accept a connection.
    fn seats(self) -> u32 {
        self.connections_max.saturating_sub(self.lobby_size() + 1)
    }

    /// Gives each connection a task, until shutdown. The task of a visitor that is evicted is
    /// polled once more, to send its error.
    pub async fn serve<F>(
        self,
        listener: TcpListener,
        shutdown: Shutdown,
        handle: impl Fn(TcpStream, Visitor) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let acceptor = Acceptor::new(self.name, self.connections_max, 1);
        let lobby = Lobby::new(self.lobby_size());
        tracing::info!("serving the {} protocol on {}", self.name, listener.local_addr()?);
        let start = |socket: TcpStream, permit| {
            let visitor =
                lobby.enter(socket.peer_addr().map_or(Ipv4Addr::UNSPECIFIED.into(), |at| at.ip()));
            let (evicted, connection) = (visitor.evicted.clone(), handle(socket, visitor));
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    () = connection => {}
                    () = evicted.cancelled() => {}
                }
                drop(permit);
            });
            Ok(())
        };
        acceptor.run(listener, &shutdown, AtLimit::Queue, start).await;
        timeout(DRAIN_WAIT, acceptor.drained()).await.ok();
        Ok(())
    }
}

/// The two ports to which computes connect, and who has their connections.
pub struct ClientPorts {
    pub push: Port,
    pub replication: Port,
    pub primaries: Seats,
    /// The connections on which sessions ask where their branch ends.
    pub askers: Seats,
    /// The replication connections of replicas and stock tools.
    pub readers: Seats,
    /// The replication connections that show the storage token. No credential can take these.
    pub page_servers: Seats,
}

impl ClientPorts {
    pub fn new(tenant_max: u32) -> ClientPorts {
        let (push, replication) = (Port::new("push", 8192), Port::new("replication", 8192));
        let half = replication.seats() / 2;
        ClientPorts {
            push,
            replication,
            primaries: Seats::new("connections of primaries", push.seats() / 2, tenant_max, 1),
            askers: Seats::new("connections for fresh reads", push.seats() / 2, tenant_max, 1),
            readers: Seats::new("replication connections", half, tenant_max, 1),
            page_servers: Seats::new("connections of page servers", half, u32::MAX, 7),
        }
    }
}

/// Logs an event that a client can cause at will, unless there are so many that they could fill
/// the disk.
pub fn log_client_event(text: std::fmt::Arguments) {
    static SECOND: Mutex<Option<(Instant, u32)>> = Mutex::new(None);
    let count = {
        let mut second = SECOND.lock();
        second.take_if(|(began, _)| began.elapsed() > Duration::from_secs(1));
        let (_, count) = second.get_or_insert_with(|| (Instant::now(), 0));
        *count += 1;
        *count
    };
    match count <= LOG_LINES_A_SECOND_MAX {
        true => tracing::info!("{text}"),
        false => tracing::debug!("{text}"),
    }
}

/// Sends a last message and waits for the client to close. Closing first, with
/// input unread, would reset the connection, and the client might never see the message.
pub async fn say_goodbye(socket: &mut tls::Stream, message: &[u8]) {
    let goodbye = async {
        socket.write_all(message).await?;
        socket.shutdown().await?;
        tokio::io::copy(socket, &mut tokio::io::sink()).await
    };
    timeout(GOODBYE_WAIT, goodbye).await.ok();
}

/// Writes `bytes` and removes them. If that is cancelled, what was not written remains.
pub async fn flush(
    writer: &mut (impl AsyncWrite + Unpin),
    bytes: &mut BytesMut,
    wait: Duration,
) -> io::Result<()> {
    let stalled = |_| io::Error::new(io::ErrorKind::TimedOut, "the other side stopped reading");
    let write = async {
        writer.write_all_buf(bytes).await?;
        writer.flush().await
    };
    timeout(wait, write).await.map_err(stalled)?
}

/// Returns the stream and the client's address for the log, or `None` if the TLS handshake fails.
pub async fn secure(socket: TcpStream) -> Option<(tls::Stream, String)> {
    let client = socket.peer_addr().map_or_else(|_| "a lost client".into(), |at| at.to_string());
    let failed = |error: &io::Error| {
        log_client_event(format_args!("no TLS handshake with {client}: {error}"))
    };
    Some((tls::accept(socket).await.inspect_err(failed).ok()?, client))
}
