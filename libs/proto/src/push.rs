//! The push protocol, by which a primary sends its WAL to the leading safekeeper.

use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

use crate::frame::{Frame, FrameError, Protocol, put_frame};

pub const PROTOCOL: Protocol = Protocol { name: "push", magic: *b"FLWP", version: 2 };

const TAG_APPEND: u8 = b'A';
const TAG_KEEPALIVE: u8 = b'K';
const TAG_GOODBYE: u8 = b'G';
pub const TAG_PROGRESS: u8 = b'P';
const TAG_NAMES: u8 = b'N';
const TAG_STANDBYS: u8 = b'S';

pub const STANDBYS_MAX: usize = 128;

pub const APPEND_BYTES_MAX: usize = 1 << 20;
/// A primary waits once it has sent this much that is not acknowledged.
pub const UNACKED_BYTES_MAX: usize = 16 << 20;
/// The longest frame after the hello: a tag, an LSN and the WAL.
pub const FRAME_BYTES_MAX: usize = 1 + 8 + APPEND_BYTES_MAX;

/// WAL that continues the branch at `start`. It may end inside a record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Append {
    pub start: Lsn,
    pub wal: Bytes,
}

impl Append {
    pub fn encode(&self, out: &mut BytesMut) {
        put_frame(out, TAG_APPEND, |out| {
            out.put_u64_le(self.start.get());
            out.put_slice(&self.wal);
        });
    }
}

/// What a primary sends after its hello.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Push {
    Append(Append),
    Keepalive,
    /// The primary has shut down and all its WAL is acknowledged. Its epoch will have no more.
    Goodbye,
}

impl Push {
    pub fn encode(&self, out: &mut BytesMut) {
        match self {
            Push::Append(append) => append.encode(out),
            Push::Keepalive => put_frame(out, TAG_KEEPALIVE, |_| {}),
            Push::Goodbye => put_frame(out, TAG_GOODBYE, |_| {}),
        }
    }

    pub fn decode(mut frame: Frame) -> Result<Push, FrameError> {
        match frame.tag {
            TAG_KEEPALIVE => return frame.finish().map(|()| Push::Keepalive),
            TAG_GOODBYE => return frame.finish().map(|()| Push::Goodbye),
            _ => expect_tag(&frame, TAG_APPEND, "an append")?,
        }
        let start = Lsn::new(frame.body.try_get_u64_le()?);
        match frame.body.len() {
            1..=APPEND_BYTES_MAX => Ok(Push::Append(Append { start, wal: frame.body })),
            length => Err(FrameError::Malformed(format!(
                "an append has 1 to {APPEND_BYTES_MAX} bytes of WAL, and this one has {length}"
            ))),
        }
    }
}

/// Names who is behind the numbers in [`PushProgress`], and is sent before the first it explains.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedbackNames {
    /// The standby with the oldest xmin.
    pub standby: String,
    /// A sentence that says who uses most of the full disk, or which limit the tenant is at.
    pub disk_user: String,
}

impl FeedbackNames {
    pub fn encode(&self, out: &mut BytesMut) {
        put_frame(out, TAG_NAMES, |out| {
            put_text(out, &self.standby, 64);
            put_text(out, &self.disk_user, 256);
        });
    }
}

/// Appends `text` as exactly `size` bytes, cut short or padded with NULs.
fn put_text(out: &mut BytesMut, text: &str, size: usize) {
    let text = &text.as_bytes()[..text.len().min(size)];
    out.put_slice(text);
    out.put_bytes(0, size - text.len());
}

/// A row of the primary's `pg_stat_replication`. Times are in microseconds, since 2000.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standby {
    /// The number that the row shows in place of a process id.
    pub id: u32,
    pub name: String,
    pub address: SocketAddr,
    pub is_catching_up: bool,
    pub started_at: u64,
    pub replied_at: u64,
    /// The standby's xmin with its epoch, or 0.
    pub xmin: u64,
    pub sent: Lsn,
    /// The LSNs that the standby has written, flushed and replayed.
    pub positions: [Lsn; 3],
    pub lags: [Option<u64>; 3],
}

impl Standby {
    /// Encodes the rows, which are sent before a progress message and replace the earlier ones.
    pub fn encode_all(standbys: &[Standby], out: &mut BytesMut) {
        put_frame(out, TAG_STANDBYS, |out| {
            for standby in standbys {
                out.put_u32_le(standby.id);
                out.put_u16_le(standby.address.port());
                out.put_u16_le(standby.is_catching_up.into());
                let head =
                    [standby.started_at, standby.replied_at, standby.xmin, standby.sent.get()];
                let lags = standby.lags.map(|lag| lag.unwrap_or(u64::MAX));
                let numbers = head.into_iter().chain(standby.positions.map(Lsn::get)).chain(lags);
                numbers.for_each(|number| out.put_u64_le(number));
                put_text(out, &standby.name, 64);
                put_text(out, &standby.address.ip().to_canonical().to_string(), 48);
            }
        });
    }
}

/// The oldest xids that standbys still need, each with its epoch in the high half, or 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feedback {
    pub xmin: u64,
    pub catalog_xmin: u64,
}

impl Feedback {
    /// Returns the feedback that protects the rows which either side needs.
    pub fn merge(self, other: Feedback) -> Feedback {
        let older = |a: u64, b: u64| if a == 0 || b == 0 { a.max(b) } else { a.min(b) };
        Feedback {
            xmin: older(self.xmin, other.xmin),
            catalog_xmin: older(self.catalog_xmin, other.catalog_xmin),
        }
    }
}

/// Why writes are refused: a service whose disk is full, with its id, or the tenant's own limit.
/// If there are several causes, the primary hears of the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FullDisk {
    /// The tenant is at its limit of stored bytes.
    TenantLimit,
    PageServer(u32),
    Safekeeper(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PushProgress {
    /// The end of the bytes that a quorum has on disk and that were accepted for this epoch.
    pub accepted: Lsn,
    pub feedback: Feedback,
    /// How far the most advanced page server has come, or 0 if none has said.
    pub ingested: Lsn,
    pub full: Option<FullDisk>,
}

impl PushProgress {
    pub fn encode(&self, out: &mut BytesMut) {
        put_frame(out, TAG_PROGRESS, |out| {
            out.put_u64_le(self.accepted.get());
            out.put_u64_le(self.feedback.xmin);
            out.put_u64_le(self.feedback.catalog_xmin);
            out.put_u64_le(self.ingested.get());
            let (role, id) = match self.full {
                None => (0, 0),
                Some(FullDisk::Safekeeper(id)) => (1, id),
                Some(FullDisk::PageServer(id)) => (2, id),
                Some(FullDisk::TenantLimit) => (3, 0),
            };
            out.put_u32_le(role);
            out.put_u32_le(id);
        });
    }

    pub fn decode(mut frame: Frame) -> Result<PushProgress, FrameError> {
        expect_tag(&frame, TAG_PROGRESS, "a progress message")?;
        let accepted = Lsn::new(frame.body.try_get_u64_le()?);
        let xmin = frame.body.try_get_u64_le()?;
        let catalog_xmin = frame.body.try_get_u64_le()?;
        let ingested = Lsn::new(frame.body.try_get_u64_le()?);
        let full = match (frame.body.try_get_u32_le()?, frame.body.try_get_u32_le()?) {
            (0, _) => None,
            (1, id) => Some(FullDisk::Safekeeper(id)),
            (2, id) => Some(FullDisk::PageServer(id)),
            (3, _) => Some(FullDisk::TenantLimit),
            (role, _) => return Err(FrameError::Malformed(format!("there is no role {role}"))),
        };
        frame.finish()?;
        Ok(PushProgress { accepted, feedback: Feedback { xmin, catalog_xmin }, ingested, full })
    }
}

fn expect_tag(frame: &Frame, tag: u8, name: &str) -> Result<(), FrameError> {
    match frame.tag {
        found if found == tag => Ok(()),
        found => Err(FrameError::Malformed(format!("expected {name}, and got tag {found:#04x}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_feedback_is_the_oldest_that_is_set() {
        let late = Feedback { xmin: 1 << 32 | 5, catalog_xmin: 9 };
        let early = Feedback { xmin: 4_000_000_000, catalog_xmin: 0 };
        assert_eq!(late.merge(early), Feedback { xmin: 4_000_000_000, catalog_xmin: 9 });
    }
}
