//! The SQL port, up to the point at which a client has named its branch.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use flint_proto::router_api::{Destination, OPTION};
use flint_service::Shutdown;
use flint_service::accept::{Acceptor, AtLimit};
use flint_service::tls::{Identity, Pair, Stream};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsStream;

use crate::dial::{ALPN, Introduction, Purpose};
use crate::peer::{self, Peer, consume};
use crate::session;
use crate::shared::Router;
use crate::startup::{self, Packet, Startup};
use crate::table::Branch;
use crate::wire::{Failure, Result, sqlstate};

const STARTUP_WAIT: Duration = Duration::from_secs(5);
const TLS_HANDSHAKE: u8 = 0x16;

/// The clients that have not named a branch, oldest first. Dropping an entry ends its client.
type Strangers = Mutex<BTreeMap<u64, oneshot::Sender<()>>>;
type Found = (Arc<Branch>, Destination);

pub async fn listen(
    router: Arc<Router>,
    listener: TcpListener,
    acceptor: Acceptor,
    shutdown: Shutdown,
) {
    let (strangers, mut count) = (Arc::new(Strangers::default()), 0);
    let evict = || strangers.lock().pop_first().is_some();
    let refusal = |limit| {
        let (text, mut out) =
            (format!("the router has a limit of {limit} sockets for clients"), BytesMut::new());
        Failure::said(sqlstate::TOO_MANY_CONNECTIONS, text).put("FATAL", &mut out);
        out.into()
    };
    let start = |socket: TcpStream, permit| {
        let (router, strangers, (entry, evicted)) =
            (router.clone(), strangers.clone(), oneshot::channel());
        count += 1;
        strangers.lock().insert(count, entry);
        let number = count;
        tokio::spawn(async move {
            let _permit = permit;
            let shown = router.identity.as_ref().map(Identity::current);
            let greeting = Box::pin(async {
                let (mut client, address, mut startup) =
                    greet(&router, shown.as_deref(), socket).await?;
                let found = find_branch(&router, &mut client, &mut startup).await;
                Some((client, address, (startup, found)))
            });
            let greeted = tokio::select! {
                greeted = greeting => greeted,
                _ = evicted => None,
            };
            strangers.lock().remove(&number);
            let Some((mut client, address, request)) = greeted else { return };
            if let Err(failure) = serve(&router, &mut client, (address, shown), request).await {
                tracing::debug!("the connection from {address} ends: {}", failure.text());
                failure.put("FATAL", &mut client.output);
            }
            Box::pin(client.close()).await;
        });
        Ok(())
    };
    acceptor
        .run(listener, &shutdown, AtLimit::Refuse { evict: &evict, refusal: &refusal }, start)
        .await;
}

/// Returns `None` if the connection has been dealt with.
async fn greet(
    router: &Router,
    shown: Option<&Pair>,
    socket: TcpStream,
) -> Option<(Peer, SocketAddr, Startup)> {
    let (address, deadline) = (socket.peer_addr().ok()?, Instant::now() + STARTUP_WAIT);
    peer::watch_liveness(&socket);
    let mut first = [0];
    let is_direct =
        timeout_at(deadline, socket.peek(&mut first)).await.is_ok() && first == [TLS_HANDSHAKE];
    let mut client = Peer::new(Stream::Left(socket));
    if is_direct {
        client = timeout_at(deadline, secure(shown?, client)).await.ok()??;
        // Without this, a client of another protocol could be led here.
        tls_of(&client).filter(|it| it.alpn_protocol() == Some(ALPN))?;
    }
    let failure = loop {
        let late = Failure::malformed(format!("no startup packet has come in {STARTUP_WAIT:?}"));
        match timeout_at(deadline, read_packet(&mut client)).await.unwrap_or(Err(late)) {
            Ok(Packet::Startup(startup)) => return Some((client, address, startup)),
            Ok(Packet::Cancel(key)) => {
                router.cancel(&key).await;
                client.close().await;
                return None;
            }
            Ok(_) if !client.input.is_empty() => {
                break Failure::malformed("data has come before the answer about encryption");
            }
            Ok(Packet::WantsTls) if shown.is_some() && tls_of(&client).is_none() => {
                client.output.put_u8(b'S');
                client = timeout_at(deadline, secure(shown?, client)).await.ok()??;
            }
            Ok(Packet::WantsTls | Packet::WantsGss) => client.output.put_u8(b'N'),
            Err(failure) => break failure,
        }
    };
    failure.put("FATAL", &mut client.output);
    client.close().await;
    None
}

async fn secure(shown: &Pair, mut client: Peer) -> Option<Peer> {
    client.flush().await.ok()?;
    let Stream::Left(socket) = client.stream else { return None };
    shown.accept(socket).await.ok().map(Peer::new)
}

fn tls_of(client: &Peer) -> Option<&rustls::ServerConnection> {
    match &client.stream {
        Stream::Right(stream) => match &**stream {
            TlsStream::Server(stream) => Some(stream.get_ref().1),
            TlsStream::Client(_) => None,
        },
        Stream::Left(_) => None,
    }
}

async fn read_packet(client: &mut Peer) -> Result<Packet> {
    client.flush().await?;
    loop {
        if let Some((packet, length)) = startup::parse(&client.input)? {
            consume(&mut client.input, length);
            return Ok(packet);
        }
        client.read().await?;
    }
}

async fn find_branch(router: &Router, client: &mut Peer, startup: &mut Startup) -> Result<Found> {
    if router.identity.is_some() && tls_of(client).is_none() {
        return Err(Failure::said(
            sqlstate::BAD_AUTHORIZATION,
            "this server needs TLS; use sslmode=require",
        ));
    }
    let unknown = || {
        let advice = format!(
            "use the whole URL that `flint branch url` prints, with {OPTION} in its options"
        );
        Failure::said(sqlstate::REJECTED, format!("the connection names no branch; {advice}"))
    };
    let label = tls_of(client).and_then(|it| it.server_name()?.split('.').next());
    let destination = startup.destination.take().or(label.map(Destination::parse));
    let destination = destination.ok_or_else(unknown)?;
    let find = || router.table.lock().find(&destination.key);
    let branch = match find() {
        Some(branch) => branch,
        None => router.await_current_routes().await.and_then(|()| find().ok_or_else(unknown))?,
    };
    Ok((branch, destination))
}

async fn serve(
    router: &Arc<Router>,
    client: &mut Peer,
    (address, shown): (SocketAddr, Option<Arc<Pair>>),
    (mut startup, found): (Startup, Result<Found>),
) -> Result<()> {
    let (branch, Destination { reads, is_pooled, .. }) = found?;
    let _share = router.connections.take(&branch.tenant, 1)?;
    if reads {
        // A write must fail the same way whether a replica or the primary gets it.
        startup.add(b"default_transaction_read_only", b"on");
    }
    let purpose = if is_pooled && !startup.is_replication { Purpose::Trial } else { Purpose::Own };
    let who = Introduction { client: address, shown, reads, purpose };
    session::serve(router, &branch, client, (startup, who)).await
}
