//! Runs `BASE_BACKUP`. The controller makes the backup, and this passes it on one frame at a time.

use axum::http::StatusCode;
use bytes::{BufMut, Bytes};
use flint_client::Chunks;
use flint_pg::Lsn;
use flint_proto::base_backup::{Frame, Request};
use futures_util::TryStreamExt;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::io::StreamReader;

use super::session::Session;
use super::wire::{INT8_OID, OID_OID, Stop, TEXT_OID, sqlstate, unsupported};

pub type Frames = FramedRead<StreamReader<Chunks, Bytes>, LengthDelimitedCodec>;

fn failed(cause: impl std::fmt::Display) -> Stop {
    Stop::Error(sqlstate::IO_ERROR, format!("the base backup failed: {cause}"))
}

impl Session<'_> {
    /// The controller keeps the backup's WAL for as long as the result lives.
    pub(super) async fn base_backup(&mut self, request: &Request) -> Result<Frames, Stop> {
        if !self.login.is_stock() {
            let text = "a base backup needs the password that `flint branch url --wal` has";
            return Err(Stop::Error(sqlstate::INSUFFICIENT_PRIVILEGE, text.into()));
        }
        let controllers = self.controllers.as_ref().ok_or_else(|| {
            unsupported("a base backup needs a safekeeper that was started with --controller")
        })?;
        let answer = controllers.base_backup(&self.login.password, request).download().await;
        let chunks = answer.map_err(|error| match error.status() {
            Some(StatusCode::TOO_MANY_REQUESTS) => {
                Stop::Error(sqlstate::CONFIGURATION_LIMIT_EXCEEDED, error.to_string())
            }
            _ => failed(format!("the controller cannot make it: {error}")),
        })?;
        let mut frames = FramedRead::new(StreamReader::new(chunks), LengthDelimitedCodec::new());
        let outcome = self.relay(&mut frames).await;
        if let Err(Stop::Error(code, text)) = &outcome {
            // In the middle of a file, pg_basebackup exits before it has looked at the error.
            self.wire.out.error("WARNING", code, text);
        }
        outcome.map(|()| frames)
    }

    async fn relay(&mut self, frames: &mut Frames) -> Result<(), Stop> {
        loop {
            let frame = frames.try_next().await.ok().flatten();
            let frame = frame.ok_or_else(|| failed("the controller has gone away"))?;
            self.seat.wait_for_turn().await;
            match postcard::from_bytes(&frame).map_err(failed)? {
                Frame::Start { wal_from, bytes } => {
                    self.put_position(wal_from);
                    self.wire.out.row(&[
                        ("spcoid", OID_OID, None),
                        ("spclocation", TEXT_OID, None),
                        ("size", INT8_OID, Some(&(bytes / 1024).to_string())),
                    ]);
                    self.wire.out.complete("SELECT");
                    self.wire.out.message(b'H', |out| out.put_slice(&[0; 3]));
                }
                Frame::Copy(body) => self.wire.out.message(b'd', |out| out.put_slice(&body)),
                Frame::End(end) => {
                    self.wire.out.message(b'c', |_| {});
                    self.put_position(end);
                    self.wire.out.complete("BASE_BACKUP");
                    return Ok(());
                }
                Frame::Failed(cause) => return Err(failed(cause)),
            }
            self.wire.flush().await?;
        }
    }

    fn put_position(&mut self, lsn: Lsn) {
        let lsn = lsn.to_string();
        self.wire.out.row(&[("recptr", TEXT_OID, Some(&lsn)), ("tli", INT8_OID, Some("1"))]);
        self.wire.out.complete("SELECT");
    }
}
