//! The controller's connection to a branch's safekeepers, while it stands in for the primary.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use flint_proto::frame::{Hello, TAG_ERROR, read_frame};
use flint_proto::push::{FRAME_BYTES_MAX, PROTOCOL, Push, PushProgress, TAG_PROGRESS};
use flint_service::{names, tls};
use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::time::timeout;

/// The leader sends its progress every half second.
const SILENCE_MAX: Duration = Duration::from_millis(2500);
const WRITE_WAIT: Duration = Duration::from_secs(30);

pub struct Sender(WriteHalf<tls::Stream>);
pub struct Receiver(ReadHalf<tls::Stream>);

/// Greets every member of the group, of which only the leader answers with its progress.
pub async fn connect(
    addresses: &[String],
    hello: &Hello,
) -> Result<(Sender, Receiver, PushProgress)> {
    let greet = async |address: &String| {
        let socket = timeout(SILENCE_MAX, names::connect(address)).await??;
        socket.set_nodelay(true)?;
        let (reader, writer) = tokio::io::split(tls::connect(socket).await?);
        let (mut sender, mut receiver, mut out) =
            (Sender(writer), Receiver(reader), BytesMut::new());
        hello.encode(PROTOCOL, &mut out);
        sender.write(&out).await?;
        let progress = receiver.next().await?;
        anyhow::Ok((sender, receiver, progress))
    };
    anyhow::ensure!(!addresses.is_empty(), "the branch has no safekeeper");
    let leader = select_ok(addresses.iter().map(|it| greet(it).boxed())).await;
    Ok(leader.context("no safekeeper takes the WAL")?.0)
}

impl Sender {
    pub async fn send(&mut self, message: Push) -> Result<()> {
        let mut out = BytesMut::new();
        message.encode(&mut out);
        self.write(&out).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let write = async { self.0.write_all(bytes).await.and(self.0.flush().await) };
        Ok(timeout(WRITE_WAIT, write).await.context("the safekeeper takes no more WAL")??)
    }
}

impl Receiver {
    pub async fn forward(mut self, to: watch::Sender<PushProgress>) -> Result<Infallible> {
        loop {
            to.send_replace(self.next().await?);
        }
    }

    async fn next(&mut self) -> Result<PushProgress> {
        loop {
            let frame = timeout(SILENCE_MAX, read_frame(&mut self.0, FRAME_BYTES_MAX)).await;
            let frame = frame.context("the safekeeper has gone silent")??;
            let frame = frame.context("the safekeeper has closed the connection")?;
            match frame.tag {
                TAG_PROGRESS => return Ok(PushProgress::decode(frame)?),
                TAG_ERROR => {
                    bail!("{}", String::from_utf8_lossy(frame.body.get(1..).unwrap_or(b"")))
                }
                _ => {}
            }
        }
    }
}
