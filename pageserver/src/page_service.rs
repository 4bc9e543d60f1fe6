//! The page port.
//!
//! Each connection has a thread that reads a request, answers it and writes the
//! reply, so a request changes threads only if it waits for ingest. A client
//! that leaves replies unread blocks that thread alone, which then holds no
//! lock, no view of the store and no redo process.
//!
//! Every Postgres process keeps its connection, also while it is idle. So at the limit the one
//! that has been idle longest is closed, and its client connects again when it next needs a page.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown as Direction, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use flint_pg::Fork;
use flint_proto::frame::{ErrorCode, Frame, FrameError, HELLO_BYTES_MAX, Hello, put_error};
use flint_proto::page::{PROTOCOL, Query, REQUEST_BYTES_MAX, Reply, Request};
use flint_service::{Shutdown, tls};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::branch::Branch;
use crate::error::ReadError;
use crate::metrics::PAGE_REQUESTS;
use crate::server::Server;
use crate::slru;
use crate::state::relations_in;
use crate::store::Key;

const HELLO_WAIT: Duration = Duration::from_secs(5);
/// Finds clients whose host has gone, which would otherwise keep their places for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const STACK_BYTES: usize = 1 << 20;

/// A connection that was used more lately keeps its place.
const IDLE_MIN: Duration = Duration::from_secs(1);

struct Connection {
    socket: TcpStream,
    /// Set while it waits for a request.
    idle_since: Mutex<Option<Instant>>,
}

type Sockets = Arc<Mutex<HashMap<u64, Arc<Connection>>>>;

/// Returns after `shutdown`, once every connection's thread has let go of the server.
pub async fn serve(
    listener: TcpListener,
    server: Arc<Server>,
    connections_max: u32,
    shutdown: Shutdown,
) {
    let places = Arc::new(Semaphore::new(connections_max as usize));
    let sockets = Sockets::default();
    for number in 0.. {
        let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await else { break };
        let place = take_place(&places, &sockets).await;
        let started = accepted.and_then(|(socket, _)| {
            let Some(place) = place else {
                let text =
                    format!("the page server is at its limit of {connections_max} connections");
                tracing::info!("{text}");
                server.health.note_refusal(&text);
                // The socket is new and does not block, so this is sent at once or never.
                return refuse(&mut socket.into_std()?, ErrorCode::Retry, &text).or(Ok(()));
            };
            start(socket.into_std()?, number, place, server.clone(), sockets.clone())
        });
        if let Err(error) = started {
            tracing::warn!("cannot take a connection on the page port: {error}");
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
    drop(listener);
    server.close_branches();
    for connection in sockets.lock().values() {
        connection.socket.shutdown(Direction::Both).ok();
    }
    drop(places.acquire_many(connections_max).await);
}

async fn take_place(places: &Arc<Semaphore>, sockets: &Sockets) -> Option<OwnedSemaphorePermit> {
    if let Ok(place) = places.clone().try_acquire_owned() {
        return Some(place);
    }
    let idle_since = |connection: &Arc<Connection>| *connection.idle_since.lock();
    let is_idle = |it: &&Arc<Connection>| idle_since(it).is_some_and(|at| at.elapsed() > IDLE_MIN);
    let idlest =
        sockets.lock().values().filter(is_idle).min_by_key(|it| idle_since(it)).cloned()?;
    idlest.socket.shutdown(Direction::Both).ok();
    tokio::time::timeout(ACCEPT_RETRY, places.clone().acquire_owned()).await.ok()?.ok()
}

fn start(
    socket: TcpStream,
    number: u64,
    place: OwnedSemaphorePermit,
    server: Arc<Server>,
    sockets: Sockets,
) -> io::Result<()> {
    let connection = Arc::new(Connection { socket, idle_since: Mutex::default() });
    sockets.lock().insert(number, connection.clone());
    let registry = sockets.clone();
    let thread = std::thread::Builder::new().name("pages".into()).stack_size(STACK_BYTES);
    let spawned = thread.spawn(move || {
        if let Err(error) = attend(&connection, &server) {
            tracing::debug!("a page client went away: {error}");
        }
        registry.lock().remove(&number);
        drop((connection, server));
        drop(place);
    });
    spawned.map(drop).inspect_err(|_| drop(sockets.lock().remove(&number)))
}

fn refuse(stream: &mut impl Write, code: ErrorCode, text: &str) -> io::Result<()> {
    let mut out = BytesMut::new();
    put_error(&mut out, code, text);
    send(stream, &out, &[])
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

fn attend(connection: &Connection, server: &Server) -> io::Result<()> {
    let Connection { socket, idle_since } = connection;
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE)?;
    let deadline = Cell::new(Some(Instant::now() + HELLO_WAIT));
    let timed = Timed { socket, deadline: &deadline, idle_since };
    let welcomed = || {
        deadline.set(None);
        socket.set_read_timeout(None)
    };
    match tls::service_identity() {
        Some(identity) => attend_on(identity.accept_blocking(timed)?, server, welcomed)?,
        None => attend_on(timed, server, welcomed)?,
    }
    socket.shutdown(Direction::Write)
}

fn attend_on(
    stream: impl Read + Write,
    server: &Server,
    welcomed: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    match converse(&mut stream, server, welcomed) {
        Ok(()) => Ok(()),
        Err(FrameError::Io(error)) => Err(error),
        Err(FrameError::Malformed(text)) => {
            tracing::info!("refusing a page client: {text}");
            refuse(stream.get_mut(), ErrorCode::Refused, &text)
        }
    }
}

fn converse(
    stream: &mut BufReader<impl Read + Write>,
    server: &Server,
    welcomed: impl FnOnce() -> io::Result<()>,
) -> Result<(), FrameError> {
    let Some(frame) = read_frame(stream, HELLO_BYTES_MAX)? else { return Ok(()) };
    let hello = Hello::decode(PROTOCOL, frame)?;
    if !server.token.admits_compute(hello.tenant, &hello.token) {
        return Err(FrameError::Malformed("the token is wrong".into()));
    }
    let Some(branch) = server.branch(hello.tenant, hello.branch) else {
        let text = format!("branch {} of tenant {} is not attached", hello.branch, hello.tenant);
        return Ok(refuse(stream.get_mut(), ErrorCode::Retry, &text)?);
    };
    welcomed()?;

    let [answered, failed] =
        ["answered", "failed"].map(|it| PAGE_REQUESTS.with_label_values(&[it]));
    let mut out = BytesMut::new();
    let mut pages = Reply::Ready.encode(&mut out);
    loop {
        send(stream.get_mut(), &out, &std::mem::take(&mut pages))?;
        out.clear();
        let Some(frame) = read_frame(stream, REQUEST_BYTES_MAX)? else { return Ok(()) };
        let (started, mut timings) = (Instant::now(), &failed);
        match Request::decode(frame).map(|request| answer(server, &branch, hello.epoch, request)) {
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
    server: &Server,
    branch: &Branch,
    epoch: u64,
    request: Request,
) -> Result<Reply, ReadError> {
    let lsn = branch.wait_for(request.unchanged_since, epoch)?.min(request.lsn);
    let view = &mut branch.view(&server.store, lsn)?;
    let reply = match request.query {
        Query::Sizes(rel) => Reply::Sizes(server.pages.relation(branch, view, rel)?.sizes),
        Query::Read { rel, fork, first, count, oldest_running_xid } => {
            let relation = server.pages.relation(branch, view, rel)?;
            let blocks = first..first + u32::from(count);
            let mut pages = server.pages.read_of(branch, view, (rel, relation), fork, blocks)?;
            if fork == Fork::Main && relation.is_heap() && oldest_running_xid.get() != 0 {
                server.heap_hints.set(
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
    // A branch that went meanwhile may have shown its parent's versions.
    if branch.deleted.is_cancelled() { Err(ReadError::Deleted) } else { Ok(reply) }
}

/// The socket, with a deadline that a trickle of bytes does not put off.
struct Timed<'a> {
    socket: &'a TcpStream,
    deadline: &'a Cell<Option<Instant>>,
    idle_since: &'a Mutex<Option<Instant>>,
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(deadline) = self.deadline.get() {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.socket.set_read_timeout(Some(left))?;
        } else {
            *self.idle_since.lock() = Some(Instant::now());
        }
        loop {
            match self.socket.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => {
                    *self.idle_since.lock() = None;
                    return result;
                }
            }
        }
    }
}

/// The blocking twin of [`flint_proto::frame::read_frame`].
fn read_frame(input: &mut impl BufRead, bytes_max: usize) -> Result<Option<Frame>, FrameError> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if !(1..=bytes_max).contains(&length) {
        return Err(FrameError::Malformed(format!(
            "message length {length} is not between 1 and {bytes_max}; is this a Flint client?"
        )));
    }
    let mut body = vec![0; length];
    input.read_exact(&mut body)?;
    let mut body = Bytes::from(body);
    Ok(Some(Frame { tag: body.get_u8(), body }))
}
