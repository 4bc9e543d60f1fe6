//! The page port.
//!
//! Each connection has a thread that reads a request, answers it and writes the
//! reply, so a request changes threads only if it waits for ingest. A client
//! that leaves replies unread blocks that thread alone, which then holds no
//! lock, no turn, no view of the store and no redo process.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::Shutdown as Direction;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use flint_pg::Lsn;
use flint_proto::TenantId;
use flint_proto::credential::Grant;
use flint_proto::frame::{
    ErrorCode, FrameError, HELLO_BYTES_MAX, Hello, encode_error, put_error, read_frame_blocking,
};
use flint_proto::page::{PROTOCOL, Query, REQUEST_BYTES_MAX, Reply, Request};
use flint_service::accept::{Acceptor, AtLimit};
use flint_service::metrics::{self, Timings};
use flint_service::{Shutdown, tls};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;

use crate::access::Access;
use crate::branch::Branch;
use crate::connections::{Connection, NoRoom, Phase};
use crate::error::{ReadError, ReadResult};
use crate::fairness::{Counted, set_short_time_slice};
use crate::pages::Recipient;
use crate::server::Server;
use crate::slru;
use crate::state::relations_in;
use crate::store::{Key, StoreError};

/// Keepalives find clients whose host has gone, which would otherwise stay connected for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
const STACK_BYTES: usize = 1 << 20;
/// A connection keeps its buffer for replies only if it is no larger than this.
const BUFFER_BYTES_MAX: usize = 16 << 10;
const UNSENT_PAUSE: Duration = Duration::from_millis(5);

static PAGE_REQUESTS: Timings = Timings::new(|| {
    metrics::timings("flint_pageserver_request_seconds", "Time to answer a compute", "outcome")
});

pub struct PageService {
    pub server: Arc<Server>,
}

/// A connection that has said hello.
struct Session<'a> {
    connection: &'a Connection,
    branch: &'a Branch,
    access: Access,
    epoch: u64,
}

impl PageService {
    /// Returns after `shutdown`, once every connection's thread has let go of the service.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, shutdown: &Shutdown) {
        let acceptor = Acceptor::new("page", self.server.connections.places, 4);
        let evict = &|| self.server.connections.close_a_greeter();
        let refusal = &|_| self.refusal(None, "");
        let start = |socket: tokio::net::TcpStream, permit| {
            let connection = self.server.connections.add(socket.into_std()?);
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
        self.server.branches.all().iter().for_each(|branch| branch.close());
        self.server.connections.close_all();
        acceptor.drained().await;
    }

    /// Without `tenant`, the server counts as unavailable to everybody.
    fn refusal(&self, tenant: Option<TenantId>, detail: &str) -> Vec<u8> {
        let limit = self.server.connections.admitted_max;
        let text = format!("the page server is at its limit of {limit} connections{detail}");
        tracing::info!("{text}");
        self.server.health.note_refusal(tenant, &text);
        encode_error(ErrorCode::Retry, &text)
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
            self.server.token.verify(&token).map_err(|it| FrameError::Malformed(it.to_string()))?;
        if claims.is_some_and(|it| !it.is_for(tenant, id) || it.grant == Grant::Wal) {
            return Err(FrameError::Malformed(
                "the credential is not for this branch's pages".into(),
            ));
        }
        if let Err(NoRoom { own }) = self.server.connections.admit(connection, tenant) {
            let detail = format!(", and this tenant has {own} of them");
            let refusal = self.refusal(Some(tenant).filter(|_| own > 0), &detail);
            return Ok(send(stream.get_mut(), &refusal, &[])?);
        }
        let branch =
            match self.server.tenants.stores.files.runtime.block_on(self.server.find(tenant, id)) {
                Ok(branch) => branch,
                Err(error) => {
                    return Ok(send(
                        stream.get_mut(),
                        &encode_error(ErrorCode::Retry, &error.message),
                        &[],
                    )?);
                }
            };
        connection.socket.set_read_timeout(None)?;
        let access = Access(claims.map(|it| it.grant));
        let session = Session { connection, branch: &branch, access, epoch };

        let [answered, failed] =
            ["answered", "failed"].map(|it| PAGE_REQUESTS.with_label_values(&[it]));
        let mut out = BytesMut::new();
        let mut pages = Reply::Ready.encode(&mut out);
        let mut unsent = None;
        loop {
            connection.enter(Phase::Sending(Instant::now()));
            send(stream.get_mut(), &out, &std::mem::take(&mut pages))?;
            connection.enter(Phase::Busy);
            drop(unsent.take());
            out.clear();
            if out.capacity() > BUFFER_BYTES_MAX {
                out = BytesMut::new();
            }
            let Some(frame) = read_frame_blocking(stream, REQUEST_BYTES_MAX)? else {
                return Ok(());
            };
            let (started, mut timings) = (Instant::now(), &failed);
            match Request::decode(frame).map(|request| self.answer(&session, request)) {
                Ok(Ok((reply, counted))) => {
                    (pages, unsent) = (reply.encode(&mut out), Some(counted));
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

    /// The reply counts among its tenant's unsent bytes until the second value is dropped.
    fn answer(&self, session: &Session<'_>, request: Request) -> ReadResult<(Reply, Counted)> {
        let Session { connection, branch, access, epoch } = *session;
        let (tenant, is_abandoned) = (&branch.tenant, || connection.is_closed());
        let request = access.check_request(&branch.origin, request)?;
        // A backend waits for each single page, while a scan asks ahead.
        set_short_time_slice(
            !matches!(request.query, Query::Read { ref blocks, .. } if blocks.len() > 1),
        );
        branch.wait_unless(request.unchanged_since, epoch, is_abandoned)?;
        let attempt = || {
            let busy = || ReadError::Busy("the tenant's earlier reads have not ended".into());
            let turn = tenant
                .reads
                .take_turn(is_abandoned)
                .filter(|_| !is_abandoned())
                .ok_or_else(busy)?;
            while tenant.unsent_pages.is_full() && !is_abandoned() {
                self.server.connections.close_an_unread(branch.origin.tenant);
                std::thread::sleep(UNSENT_PAUSE);
            }
            // The position is looked up after the waits, during which retention may have passed it.
            let lsn = branch.wait_for(request.unchanged_since, epoch)?.min(request.lsn);
            branch.contain("read", || self.read(branch, lsn, &request.query)).map(|it| (it, turn))
        };
        // A read that waits for the object store has no turn, so that cached pages are served.
        let awaited = |error: &_| match error {
            ReadError::Store(StoreError::Fetching(chunk)) => Some(*chunk),
            _ => None,
        };
        let (reply, _turn) = tenant.store.files.shared.patiently(awaited, attempt)?;
        if let Query::Read { blocks, .. } = &request.query {
            tenant.read_pages.fetch_add(blocks.len() as u64, Relaxed);
        }
        let counted = tenant.unsent_pages.add(match &reply {
            Reply::Pages { pages, .. } => pages.len(),
            Reply::UnloggedChunk(chunk) => chunk.len(),
            _ => 0,
        });
        Ok((reply, counted))
    }

    fn read(&self, branch: &Branch, lsn: Lsn, query: &Query) -> ReadResult<Reply> {
        let mut reader = self.server.pages.reader_at(branch, lsn)?;
        let view = &mut reader.view;
        // A sum over many relations cannot start again at each miss.
        view.waits = matches!(query, Query::DatabaseSize { .. });
        let reply = match *query {
            Query::Sizes(rel) => Reply::Sizes(reader.relation(rel)?.sizes),
            Query::Read { rel, fork, ref blocks, oldest_running_xid, oldest_snapshot } => {
                let to = Recipient::Compute {
                    oldest_running: Some(oldest_running_xid).filter(|xid| xid.get() != 0),
                    oldest_snapshot: Some(oldest_snapshot).filter(|lsn| *lsn != Lsn::ZERO),
                };
                Reply::Pages { lsn, pages: reader.read_to_send(rel, fork, blocks, to)? }
            }
            Query::SlruPage { kind, page } => Reply::SlruPage(slru::serve(view, kind, page)?),
            Query::UnloggedChunk(tag) => {
                Reply::UnloggedChunk(view.chain(Key::Unlogged(tag))?.base.unwrap_or_default())
            }
            Query::DatabaseSize { database, tablespace } => {
                let (mut blocks, mut relations) = (0, 0);
                for found in relations_in(reader.view, database, tablespace) {
                    branch.check_open()?;
                    (blocks, relations) = (blocks + found?.1.blocks() as u64, relations + 1);
                }
                Reply::DatabaseSize { blocks, relations }
            }
        };
        Ok(reply)
    }
}

fn send(stream: &mut impl Write, head: &[u8], pages: &[u8]) -> io::Result<()> {
    let mut parts = &mut [head, pages].map(IoSlice::new)[..1 + usize::from(!pages.is_empty())];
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
