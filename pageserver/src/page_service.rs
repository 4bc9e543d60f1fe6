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
use flint_proto::credential::Grant;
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
use crate::error::{ReadError, ReadResult};
use crate::health::Health;
use crate::heap_hints::HeapHints;
use crate::pages::Pages;
use crate::slru;
use crate::state::relations_in;
use crate::store::Key;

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
    pub pages: Arc<Pages>,
    pub branches: Arc<Branches>,
    pub heap_hints: HeapHints,
}

impl PageService {
    /// Returns after `shutdown`, once every connection's thread has let go of the service.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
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
            let service = self.clone();
            let work = move || {
                if let Err(error) = service.serve_connection(&connection) {
                    tracing::debug!("a page client went away: {error}");
                }
                // The permit goes last: a shutdown takes its return to mean that the rest is free.
                drop((connection, service, permit));
            };
            let thread = std::thread::Builder::new().name("pages".into()).stack_size(STACK_BYTES);
            thread.spawn(work).map(drop)
        };
        acceptor.run(listener, shutdown, AtLimit::Refuse { evict, refusal }, start).await;
        self.branches.all().iter().for_each(|branch| branch.close());
        open().into_iter().for_each(|connection| connection.close());
        acceptor.drained().await;
    }

    fn serve_connection(&self, connection: &Connection) -> io::Result<()> {
        connection.socket.set_nonblocking(false)?;
        SockRef::from(&connection.socket).set_tcp_keepalive(&KEEPALIVE)?;
        match tls::service_identity() {
            Some(identity) => {
                self.serve_stream(identity.accept_blocking(connection)?, connection)?
            }
            None => self.serve_stream(connection, connection)?,
        }
        connection.socket.shutdown(Direction::Write)
    }

    /// `stream` is the connection itself, or TLS on top of it.
    fn serve_stream(&self, stream: impl Read + Write, connection: &Connection) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        match self.converse(&mut stream, connection) {
            Ok(()) => Ok(()),
            Err(FrameError::Io(error)) => Err(error),
            Err(FrameError::Malformed(text)) => {
                tracing::info!("refusing a page client: {text}");
                send(stream.get_mut(), &encode_error(ErrorCode::Refused, &text), &[])
            }
        }
    }

    fn converse(
        &self,
        stream: &mut BufReader<impl Read + Write>,
        connection: &Connection,
    ) -> Result<(), FrameError> {
        let Some(frame) = read_frame_blocking(stream, HELLO_BYTES_MAX)? else { return Ok(()) };
        let Hello { tenant, branch: id, epoch, token, .. } = Hello::decode(PROTOCOL, frame)?;
        let claims =
            self.token.verify(&token).map_err(|it| FrameError::Malformed(it.to_string()))?;
        if claims.is_some_and(|it| !it.is_for(tenant, id) || it.grant == Grant::Wal) {
            return Err(FrameError::Malformed(
                "the credential is not for this branch's pages".into(),
            ));
        }
        let Some(branch) = self.branches.of_tenant(tenant, id) else {
            let text = format!("branch {id} of tenant {tenant} is not attached");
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
            match Request::decode(frame).map(|request| self.answer(&branch, epoch, request)) {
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

    fn answer(&self, branch: &Branch, epoch: u64, request: Request) -> ReadResult<Reply> {
        let lsn = branch.wait_for(request.unchanged_since, epoch)?.min(request.lsn);
        let mut reader = self.pages.reader_at(branch, lsn)?;
        let view = &mut reader.view;
        let reply = match request.query {
            Query::Sizes(rel) => Reply::Sizes(reader.relation(rel)?.sizes),
            Query::Read { rel, fork, first, count, oldest_running_xid: oldest } => {
                let relation = reader.relation(rel)?;
                let blocks = first..first + u32::from(count);
                let mut pages = reader.read_of((rel, relation), fork, blocks)?;
                if fork == Fork::Main && relation.is_heap() && oldest.get() != 0 {
                    let view = &mut reader.view;
                    self.heap_hints.set(branch.attachment, view, oldest, first, &mut pages)?;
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
                let blocks = sizes.map(u64::from).sum();
                Reply::DatabaseSize { blocks, relations: relations.len() as u64 }
            }
        };
        // A branch that was deleted meanwhile may have shown its parent's versions.
        if branch.deleted.is_cancelled() { Err(ReadError::Deleted) } else { Ok(reply) }
    }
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
