//! A connection to a client or to a server, with buffers that take no room while it is idle.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use flint_service::tls::Stream;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::io::poll_read_buf;

use crate::wire::{self, Result};

const READ_BYTES_MIN: usize = 512;
const READ_BYTES_MAX: usize = 64 << 10;
/// An empty buffer that is larger than this is freed.
const KEPT_BYTES: usize = 1024;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);
const FAREWELL_WAIT: Duration = Duration::from_secs(5);

pub struct Peer {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: BytesMut,
    /// The room for the next read, which follows the size of the last ones.
    read_bytes: usize,
    needs_flush: bool,
}

/// A server cannot notice that a client's host has died, since its own peer is the router.
pub fn watch_liveness(socket: &TcpStream) {
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE).ok();
}

pub fn consume(buffer: &mut BytesMut, bytes: usize) {
    buffer.advance(bytes);
    let is_mostly_gone = bytes > KEPT_BYTES && buffer.len() <= bytes;
    if is_mostly_gone || buffer.is_empty() && buffer.try_reclaim(KEPT_BYTES + 1) {
        *buffer = BytesMut::from(&buffer[..]);
    }
}

impl Peer {
    pub fn new(stream: Stream) -> Peer {
        Peer {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            read_bytes: READ_BYTES_MIN,
            needs_flush: false,
        }
    }

    /// Adds at least one byte to the input. The end of the stream is an error.
    pub fn poll_read(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        self.input.reserve(self.read_bytes);
        match poll_read_buf(Pin::new(&mut self.stream), context, &mut self.input)? {
            Poll::Ready(0) => Poll::Ready(Err(ErrorKind::UnexpectedEof.into())),
            Poll::Ready(bytes) => {
                self.read_bytes =
                    (2 * bytes).max(self.read_bytes / 2).clamp(READ_BYTES_MIN, READ_BYTES_MAX);
                Poll::Ready(Ok(()))
            }
            Poll::Pending => {
                consume(&mut self.input, 0);
                Poll::Pending
            }
        }
    }

    pub fn poll_flush(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            self.needs_flush = true;
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.output))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => consume(&mut self.output, written),
            }
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    pub async fn read(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_read(context)).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_flush(context)).await
    }

    /// Sends the output, and returns the next message without taking it from the input.
    pub async fn peek(&mut self) -> Result<(u8, Vec<u8>)> {
        self.flush().await?;
        loop {
            match wire::whole(&self.input)? {
                Some((kind, body)) => return Ok((kind, body.into())),
                None => self.read().await?,
            }
        }
    }

    pub async fn next(&mut self) -> Result<(u8, Vec<u8>)> {
        let (kind, body) = self.peek().await?;
        consume(&mut self.input, wire::HEADER_BYTES + body.len());
        Ok((kind, body))
    }

    /// Whether the peer has neither sent anything nor hung up.
    pub fn is_quiet(&mut self) -> bool {
        self.input.is_empty()
            && self.poll_read(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// Sends the rest of the output if the peer takes it soon, and then ends the stream.
    pub async fn close(&mut self) {
        let farewell = async { self.flush().await.and(self.stream.shutdown().await) };
        tokio::time::timeout(FAREWELL_WAIT, farewell).await.ok();
    }
}
