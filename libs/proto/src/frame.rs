//! The framing, the greeting and the error message that the push and page protocols share.

use std::io::{self, Read};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::{BranchId, TenantId};

const TAG_HELLO: u8 = b'H';
pub const TAG_ERROR: u8 = b'E';

/// The longest frame that a server reads before it has checked the token.
pub const HELLO_BYTES_MAX: usize = 1024;
const ERROR_TEXT_BYTES_MAX: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Malformed(String),
}

impl From<bytes::TryGetError> for FrameError {
    fn from(_: bytes::TryGetError) -> FrameError {
        FrameError::Malformed("message is too short".into())
    }
}

/// One message: its tag and what follows the tag.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

impl Frame {
    /// Fails if a decoder left part of the body unread.
    pub fn finish(self) -> Result<(), FrameError> {
        match self.body.len() {
            0 => Ok(()),
            extra => Err(FrameError::Malformed(format!("message has {extra} bytes too many"))),
        }
    }
}

/// Reads one frame, or `None` if the peer closed the connection between frames.
///
/// This call is not safe to cancel: a frame that was half read is lost.
pub async fn read_frame(
    reader: &mut (impl AsyncRead + Unpin),
    bytes_max: usize,
) -> Result<Option<Frame>, FrameError> {
    let mut length = [0; 4];
    if reader.read(&mut length[..1]).await? == 0 {
        return Ok(None);
    }
    reader.read_exact(&mut length[1..]).await?;
    let length = u32::from_le_bytes(length) as usize;
    if !(1..=bytes_max).contains(&length) {
        return Err(FrameError::Malformed(format!(
            "message length {length} is not between 1 and {bytes_max}; is this a Flint client?"
        )));
    }
    let mut body = BytesMut::zeroed(length);
    reader.read_exact(&mut body).await?;
    Ok(Some(Frame { tag: body.get_u8(), body: body.freeze() }))
}

/// Runs [`read_frame`] on a reader that blocks. It needs no runtime, because no read is pending.
pub fn read_frame_blocking(
    reader: &mut impl Read,
    bytes_max: usize,
) -> Result<Option<Frame>, FrameError> {
    let mut context = Context::from_waker(Waker::noop());
    match pin!(read_frame(&mut Blocking(reader), bytes_max)).poll(&mut context) {
        Poll::Ready(frame) => frame,
        Poll::Pending => unreachable!("a blocking read is always ready"),
    }
}

struct Blocking<'a, R>(&'a mut R);

impl<R: Read> AsyncRead for Blocking<'_, R> {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = self.get_mut().0.read(to.initialize_unfilled());
        Poll::Ready(read.map(|length| to.advance(length)))
    }
}

/// Appends a frame whose body `write_body` writes.
pub fn put_frame(out: &mut BytesMut, tag: u8, write_body: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put_u32_le(0);
    out.put_u8(tag);
    write_body(out);
    let length = u32::try_from(out.len() - start - 4).expect("frames are far below 4 GB");
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// Names a protocol and the version of it that this build speaks.
#[derive(Debug, Clone, Copy)]
pub struct Protocol {
    pub name: &'static str,
    pub magic: [u8; 4],
    pub version: u32,
}

impl Protocol {
    /// Appends a hello: the magic, the version, and what `write_rest` writes.
    pub fn put_hello(self, out: &mut BytesMut, write_rest: impl FnOnce(&mut BytesMut)) {
        put_frame(out, TAG_HELLO, |out| {
            out.put_slice(&self.magic);
            out.put_u32_le(self.version);
            write_rest(out);
        });
    }

    /// Checks a hello's magic and version, and returns the rest of it.
    pub fn check_hello(self, frame: Frame) -> Result<Bytes, FrameError> {
        let Protocol { name, magic, version } = self;
        let mut body = frame.body;
        if frame.tag != TAG_HELLO || !body.starts_with(&magic) {
            return Err(FrameError::Malformed(format!("this port speaks Flint's {name} protocol")));
        }
        body.advance(magic.len());
        let theirs = body.try_get_u32_le()?;
        if theirs != version {
            return Err(FrameError::Malformed(format!(
                "the client speaks version {theirs} of the {name} protocol, and this server version {version}"
            )));
        }
        Ok(body)
    }
}

/// A client's first message.
#[derive(Clone, PartialEq, Eq)]
pub struct Hello {
    pub tenant: TenantId,
    pub branch: BranchId,
    /// The primary's epoch, or 0 from a compute that does not write.
    pub epoch: u64,
    pub token: Bytes,
}

impl Hello {
    pub fn encode(&self, protocol: Protocol, out: &mut BytesMut) {
        protocol.put_hello(out, |out| {
            out.put_slice(self.tenant.as_bytes());
            out.put_slice(self.branch.as_bytes());
            out.put_u64_le(self.epoch);
            out.put_slice(&self.token);
        });
    }

    pub fn decode(protocol: Protocol, frame: Frame) -> Result<Hello, FrameError> {
        let mut body = protocol.check_hello(frame)?;
        let (mut tenant, mut branch) = ([0; 16], [0; 16]);
        body.try_copy_to_slice(&mut tenant)?;
        body.try_copy_to_slice(&mut branch)?;
        let (tenant, branch) = (TenantId::from_bytes(tenant), BranchId::from_bytes(branch));
        Ok(Hello { tenant, branch, epoch: body.try_get_u64_le()?, token: body })
    }
}

/// Why a server refuses, sorted by what the client should do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum ErrorCode {
    /// The client should try again, here or on another server.
    Retry = 1,
    /// Another primary has a later epoch, so the client must stop.
    Fenced = 2,
    /// The token or the message is wrong, and will be wrong the next time.
    Refused = 3,
    /// The server cannot give a right answer to this request.
    Failed = 4,
}

/// Appends an error message. A long text is cut.
pub fn put_error(out: &mut BytesMut, code: ErrorCode, text: &str) {
    let mut end = text.len().min(ERROR_TEXT_BYTES_MAX);
    while !text.is_char_boundary(end) {
        end -= 1;
    }
    put_frame(out, TAG_ERROR, |out| {
        out.put_u8(code as u8);
        out.put_slice(&text.as_bytes()[..end]);
    });
}

pub fn encode_error(code: ErrorCode, text: &str) -> Vec<u8> {
    let mut out = BytesMut::new();
    put_error(&mut out, code, text);
    out.into()
}
