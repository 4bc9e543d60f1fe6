//! A connection to a client or to a server, with buffers that take no room while it is idle.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use flint_service::tls::Stream;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::wire::{self, Result};

const READ_BYTES: usize = 32 << 10;
/// An empty buffer that is larger than this is freed.
const KEPT_BYTES: usize = 1024;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);
const FAREWELL_WAIT: Duration = Duration::from_secs(5);

pub struct Peer {
    pub stream: Stream,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    needs_flush: bool,
}

/// A server cannot notice that a client's host has died, since its own peer is the router.
pub fn watch_liveness(socket: &TcpStream) {
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE).ok();
}

pub fn consume(buffer: &mut Vec<u8>, bytes: usize) {
    buffer.drain(..bytes);
    if buffer.capacity() > KEPT_BYTES.max(8 * buffer.len()) {
        buffer.shrink_to_fit();
    }
}

impl Peer {
    pub fn new(stream: Stream) -> Peer {
        Peer { stream, input: Vec::new(), output: Vec::new(), needs_flush: false }
    }

    /// Adds at least one byte to the input. The end of the stream is an error.
    pub fn poll_read(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut buffer))?;
        self.input.extend_from_slice(buffer.filled());
        Poll::Ready(match buffer.filled() {
            [] => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        })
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
