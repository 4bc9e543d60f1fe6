//! The page port.
//!
//! Each connection has a thread that reads a request, answers it and writes the
//! reply, so a request changes threads only if it waits for ingest. A client
//! that leaves replies unread blocks that thread alone, which then holds no
//! lock, no view of the store and no redo process.
//!
//! Every Postgres process keeps its connection, also while it is idle. So at the limit the one
//! that has been idle longest is closed, and its client connects again when it next needs a page.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown as Direction, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use flint_pg::Fork;
use flint_proto::frame::{
    ErrorCode, FrameError, HELLO_BYTES_MAX, Hello, encode_error, put_error, read_frame_blocking,
};
use flint_proto::page::{PROTOCOL, Query, REQUEST_BYTES_MAX, Reply, Request};
use flint_service::accept::{Acceptor, AtLimit};
use flint_service::metrics::{self, Timings};
use flint_service::{Shutdown, Token, tls};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;

use crate::branch::Branch;
use crate::branches::Branches;
use crate::error::ReadError;
use crate::health::Health;
use crate::heap_hints::HeapHints;
use crate::pages::Pages;
use crate::slru;
use crate::state::relations_in;
use crate::store::{Key, Store};

const HELLO_WAIT: Duration = Duration::from_secs(5);
/// Keepalives find clients whose host has gone, which would otherwise stay connected for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
const STACK_BYTES: usize = 1 << 20;

/// A connection that has been idle for less than this is never closed to make room.
const IDLE_MIN: Duration = Duration::from_secs(1);

static PAGE_REQUESTS: Timings = Timings::new(|| {
    metrics::timings("flint_pageserver_request_seconds", "Time to answer a compute", "outcome")
});

pub struct PageService {
    pub token: Token,
    pub store: Arc<Store>,
    pub pages: Arc<Pages>,
    pub branches: Arc<Branches>,
    pub heap_hints: HeapHints,
}

/// Returns after `shutdown`, once every connection's thread has let go of the service.
pub async fn serve(
    listener: TcpListener,
    service: Arc<PageService>,
    health: &Health,
    connections_max: u32,
    shutdown: &Shutdown,
) {
    let acceptor = Acceptor::new("page", connections_max, 4);
    let connections = Mutex::new(Vec::<Weak<Connection>>::new());
    let open = || connections.lock().iter().filter_map(Weak::upgrade).collect::<Vec<_>>();
    let evict = &|| {
        let idle = open().into_iter().filter_map(|it| Some((it.idle_since()?, it)));
        let idlest = idle.filter(|(at, _)| at.elapsed() > IDLE_MIN).min_by_key(|(at, _)| *at);
        idlest.inspect(|(_, connection)| connection.close()).is_some()
    };
    let refusal = &|limit| {
        let text = format!("the page server is at its limit of {limit} connections");
        tracing::info!("{text}");
        health.note_refusal(&text);
        encode_error(ErrorCode::Retry, &text)
    };
    let start = |socket: tokio::net::TcpStream, permit| {
        let phase = Mutex::new(Phase::Greeting(Instant::now() + HELLO_WAIT));
        let connection = Arc::new(Connection { socket: socket.into_std()?, phase });
        connections.lock().retain(|other| other.strong_count() > 0);
        connections.lock().push(Arc::downgrade(&connection));
        let service = service.clone();
        let work = move || {
            if let Err(error) = serve_connection(&connection, &service) {
                tracing::debug!("a page client went away: {error}");
            }
            // The permit goes last: a shutdown takes its return to mean that the rest is free.
            drop((connection, service, permit));
        };
        std::thread::Builder::new()
            .name("pages".into())
            .stack_size(STACK_BYTES)
            .spawn(work)
            .map(drop)
    };
    acceptor.run(listener, shutdown, AtLimit::Refuse { evict, refusal }, start).await;
    service.branches.all().iter().for_each(|branch| branch.close());
    open().into_iter().for_each(|connection| connection.close());
    acceptor.drained().await;
}

fn send(stream: &mut impl Write, head: &[u8], pages: &[Bytes]) -> io::Result<()> {
    let parts = std::iter::once(head).chain(pages.iter().map(|page| &page[..]));
    let mut parts = &mut parts.map(IoSlice::new).collect::<Vec<_>>()[..];
    while !parts.is_empty() {
        match stream.write_vectored(parts) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(sent) => IoSlice::advance_slices(&mut parts, sent),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    stream.flush()
}

fn serve_connection(connection: &Connection, service: &PageService) -> io::Result<()> {
    connection.socket.set_nonblocking(false)?;
    SockRef::from(&connection.socket).set_tcp_keepalive(&KEEPALIVE)?;
    match tls::service_identity() {
        Some(identity) => serve_stream(identity.accept_blocking(connection)?, connection, service)?,
        None => serve_stream(connection, connection, service)?,
    }
    connection.socket.shutdown(Direction::Write)
}

/// `stream` is the connection itself, or TLS on top of it.
fn serve_stream(
    stream: impl Read + Write,
    connection: &Connection,
    service: &PageService,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    match converse(&mut stream, connection, service) {
        Ok(()) => Ok(()),
        Err(FrameError::Io(error)) => Err(error),
        Err(FrameError::Malformed(text)) => {
            tracing::info!("refusing a page client: {text}");
            send(stream.get_mut(), &encode_error(ErrorCode::Refused, &text), &[])
        }
    }
}

fn converse(
    stream: &mut BufReader<impl Read + Write>,
    connection: &Connection,
    service: &PageService,
) -> Result<(), FrameError> {
    let Some(frame) = read_frame_blocking(stream, HELLO_BYTES_MAX)? else { return Ok(()) };
    let hello = Hello::decode(PROTOCOL, frame)?;
    if !service.token.admits_compute(hello.tenant, &hello.token) {
        return Err(FrameError::Malformed("the token is wrong".into()));
    }
    let Some(branch) = service.branches.of_tenant(hello.tenant, hello.branch) else {
        let text = format!("branch {} of tenant {} is not attached", hello.branch, hello.tenant);
        return Ok(send(stream.get_mut(), &encode_error(ErrorCode::Retry, &text), &[])?);
    };
    *connection.phase.lock() = Phase::Busy;
    connection.socket.set_read_timeout(None)?;

    let [answered, failed] =
        ["answered", "failed"].map(|it| PAGE_REQUESTS.with_label_values(&[it]));
    let mut out = BytesMut::new();
    let mut pages = Reply::Ready.encode(&mut out);
    loop {
        send(stream.get_mut(), &out, &std::mem::take(&mut pages))?;
        out.clear();
        let Some(frame) = read_frame_blocking(stream, REQUEST_BYTES_MAX)? else {
            return Ok(());
        };
        let (started, mut timings) = (Instant::now(), &failed);
        match Request::decode(frame).map(|request| answer(service, &branch, hello.epoch, request)) {
            Ok(Ok(reply)) => {
                pages = reply.encode(&mut out);
                timings = &answered;
            }
            Ok(Err(error)) => {
                if error.is_fault() {
                    tracing::error!(branch = %branch.id, "{error}");
                }
                put_error(&mut out, error.code(), &error.to_string());
            }
            Err(error) => put_error(&mut out, ErrorCode::Refused, &error.to_string()),
        }
        timings.observe(started.elapsed().as_secs_f64());
    }
}

fn answer(
    service: &PageService,
    branch: &Branch,
    epoch: u64,
    request: Request,
) -> Result<Reply, ReadError> {
    let lsn = branch.wait_for(request.unchanged_since, epoch)?.min(request.lsn);
    let view = &mut branch.view(&service.store, lsn)?;
    let reply = match request.query {
        Query::Sizes(rel) => Reply::Sizes(service.pages.relation(branch, view, rel)?.sizes),
        Query::Read { rel, fork, first, count, oldest_running_xid } => {
            let relation = service.pages.relation(branch, view, rel)?;
            let blocks = first..first + u32::from(count);
            let mut pages = service.pages.read_of(branch, view, (rel, relation), fork, blocks)?;
            if fork == Fork::Main && relation.is_heap() && oldest_running_xid.get() != 0 {
                service.heap_hints.set(
                    branch.attachment,
                    view,
                    oldest_running_xid,
                    first,
                    &mut pages,
                )?;
            }
            Reply::Pages { lsn, pages }
        }
        Query::SlruPage { kind, page } => Reply::SlruPage(slru::serve(view, kind, page)?),
        Query::UnloggedChunk(tag) => {
            Reply::UnloggedChunk(view.chain(Key::Unlogged(tag), None)?.base.unwrap_or_default())
        }
        Query::DatabaseSize { database, tablespace } => {
            let relations = relations_in(view, database, tablespace)?;
            let sizes = relations.iter().flat_map(|(_, relation)| relation.sizes).flatten();
            Reply::DatabaseSize {
                blocks: sizes.map(u64::from).sum(),
                relations: relations.len() as u64,
            }
        }
    };
    // A branch that was deleted meanwhile may have shown its parent's versions.
    if branch.deleted.is_cancelled() { Err(ReadError::Deleted) } else { Ok(reply) }
}

/// A client's blocking socket.
struct Connection {
    socket: TcpStream,
    phase: Mutex<Phase>,
}

#[derive(Clone, Copy)]
enum Phase {
    /// The hello must arrive by this deadline, which a trickle of bytes does not put off.
    Greeting(Instant),
    /// The connection has been waiting for a request since this time.
    Idle(Instant),
    Busy,
}

impl Connection {
    fn idle_since(&self) -> Option<Instant> {
        if let Phase::Idle(since) = *self.phase.lock() { Some(since) } else { None }
    }

    fn close(&self) {
        self.socket.shutdown(Direction::Both).ok();
    }
}

impl Write for &Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.socket).write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.socket).write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for &Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let phase = *self.phase.lock();
        if let Phase::Greeting(deadline) = phase {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.socket.set_read_timeout(Some(left))?;
        } else {
            *self.phase.lock() = Phase::Idle(Instant::now());
        }
        loop {
            match (&self.socket).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => {
                    *self.phase.lock() = phase;
                    return result;
                }
            }
        }
    }
}
