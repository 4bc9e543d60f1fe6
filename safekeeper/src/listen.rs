//! What the push, replication and peer ports share: bounded accepting, and a clear goodbye.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use flint_proto::frame::{ErrorCode, put_error};
use flint_service::{Shutdown, tls};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// How long a client has to show its token.
pub const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
const GOODBYE_WAIT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long connections get, at shutdown, to tell their clients.
const DRAIN_WAIT: Duration = Duration::from_millis(100);

pub struct Port {
    pub name: &'static str,
    pub connections_max: u32,
    /// An error in the port's protocol that tells the client to try again.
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
        // A reader has a segment file open as well.
        let users = format!("{name} connections");
        let connections_max = flint_host::descriptors::share(&users, connections_max, 1);
        tracing::info!("serving the {name} protocol on {}", listener.local_addr()?);
        let slots = Arc::new(Semaphore::new(connections_max as usize));
        while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
            match (accepted, slots.clone().try_acquire_owned()) {
                (Ok((socket, _)), Ok(slot)) => {
                    // This fails only on a connection that is already dead.
                    socket.set_nodelay(true).ok();
                    let connection = handle(socket);
                    tokio::spawn(async move {
                        connection.await;
                        drop(slot);
                    });
                }
                (Ok((socket, _)), Err(_)) => {
                    let text = format!("the {name} port has its {connections_max} connections");
                    tracing::info!("refused a connection: {text}");
                    let busy = encode_busy(&text);
                    socket.into_std().and_then(|mut bare| io::Write::write(&mut bare, &busy)).ok();
                }
                (Err(error), _) => {
                    tracing::info!("cannot accept a connection on the {name} port: {error}");
                    sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
        }
        drop(listener);
        timeout(DRAIN_WAIT, slots.acquire_many(connections_max)).await.ok();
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

/// `None` if TLS is on and the client does not speak it.
pub async fn secure(socket: TcpStream, client: &str) -> Option<tls::Stream> {
    let failed = |error: &io::Error| tracing::info!("no TLS handshake with {client}: {error}");
    tls::accept(socket).await.inspect_err(failed).ok()
}

/// The client's address, for the log.
pub fn client_name(socket: &TcpStream) -> String {
    socket.peer_addr().map_or_else(|_| "a lost client".into(), |address| address.to_string())
}

/// The busy message of the protocols that use Flint's frames.
pub fn encode_retry(text: &str) -> Vec<u8> {
    let mut out = BytesMut::new();
    put_error(&mut out, ErrorCode::Retry, text);
    out.into()
}
