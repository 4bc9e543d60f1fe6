//! What the push, replication and peer ports share: how they take, refuse and end connections.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use flint_proto::frame::{ErrorCode, encode_error};
use flint_service::accept::{Acceptor, AtLimit};
use flint_service::{Shutdown, tls};
use futures_util::FutureExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

/// How long a client has to show its token.
pub const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
const GOODBYE_WAIT: Duration = Duration::from_secs(2);
/// How long connections get, at shutdown, to tell their clients.
const DRAIN_WAIT: Duration = Duration::from_millis(100);

pub struct Port {
    pub name: &'static str,
    pub connections_max: u32,
    /// Encodes an error in the port's protocol that tells the client to try again.
    pub encode_busy: fn(&str) -> Vec<u8>,
}

impl Port {
    /// Gives each connection a task, until shutdown.
    pub async fn serve<F>(
        self,
        listener: TcpListener,
        shutdown: Shutdown,
        handle: impl Fn(TcpStream) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Port { name, connections_max, encode_busy } = self;
        // A port gets only an eighth of the open files, because a reader also opens a segment file.
        let acceptor = Acceptor::new(name, connections_max, 1);
        tracing::info!("serving the {name} protocol on {}", listener.local_addr()?);
        let refusal = &|limit| {
            let text = format!("the {name} port has its {limit} connections");
            tracing::info!("refused a connection: {text}");
            encode_busy(&text)
        };
        let start = |socket, permit| {
            tokio::spawn(handle(socket).map(|()| drop(permit)));
            Ok(())
        };
        let at_limit = AtLimit::Refuse { evict: &|| false, refusal };
        acceptor.run(listener, &shutdown, at_limit, start).await;
        timeout(DRAIN_WAIT, acceptor.drained()).await.ok();
        Ok(())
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
    let failed = |error: &io::Error| tracing::info!("no TLS handshake with {client}: {error}");
    Some((tls::accept(socket).await.inspect_err(failed).ok()?, client))
}

/// The busy message of the protocols that use Flint's frames.
pub fn encode_retry(text: &str) -> Vec<u8> {
    encode_error(ErrorCode::Retry, text)
}
