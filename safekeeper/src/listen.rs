//! What the push, replication and peer ports share: how they take, refuse and end connections.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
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
/// A small port gives up to a quarter of its connections to have a lobby of this size.
const LOBBY_SIZE_WANTED: u32 = 256;
const LOG_LINES_A_SECOND_MAX: u32 = 50;
/// Each of the two ports for computes takes this many connections, if there are open files enough.
const CLIENT_CONNECTIONS_MAX: u32 = 32768;

#[derive(Clone, Copy)]
pub struct Port {
    name: &'static str,
    connections_max: u32,
    /// The port's share of the limit on open files.
    eighths: u32,
}

impl Port {
    pub fn new(name: &'static str, wanted: u32, eighths: u32) -> Port {
        let connections_max = descriptors::share(&format!("{name} connections"), wanted, eighths);
        Port { name, connections_max, eighths }
    }

    /// After an election all primaries connect at once, and must not evict each other.
    fn lobby_size(self) -> u32 {
        (self.connections_max / 4).clamp(1, LOBBY_SIZE_WANTED).max(self.connections_max / 8)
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
        let acceptor = Acceptor::new(self.name, self.connections_max, self.eighths);
        // After an election every primary connects at once, and one that finds the kernel's queue
        // full tries again only after a second.
        // SAFETY: the descriptor is open, and a second `listen` only sets the queue's length.
        unsafe { nix::libc::listen(listener.as_raw_fd(), self.connections_max as i32) };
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
        let [push, replication] =
            ["push", "replication"].map(|name| Port::new(name, CLIENT_CONNECTIONS_MAX, 2));
        let is_lowered = push.connections_max < CLIENT_CONNECTIONS_MAX;
        let cause = if is_lowered { " (a higher limit on its open files raises that)" } else { "" };
        let half = |name, tenant_max, per_free| {
            Seats::new(name, (push.seats() / 2, cause), tenant_max, per_free)
        };
        ClientPorts {
            push,
            replication,
            primaries: half("connections of primaries", tenant_max, 1),
            askers: half("connections for fresh reads", tenant_max, 1),
            readers: half("replication connections", tenant_max, 1),
            page_servers: half("connections of page servers", u32::MAX, 7),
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
