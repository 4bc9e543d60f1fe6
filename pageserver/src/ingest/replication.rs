//! A client of Postgres's physical replication protocol.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use flint_pg::Lsn;
use flint_service::{names, tls};
use futures_util::FutureExt;
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

const EPOCH_PARAMETER: &str = "flint.epoch";
const TAG_COPY_BOTH: u8 = b'W';
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3);
/// After this much silence the server is asked for a reply, and after as much again it is dead.
const SILENCE_MAX: Duration = Duration::from_secs(3);
const MESSAGE_BYTES_MAX: usize = 64 << 20;
const READ_BYTES_MIN: usize = 16 << 10;
/// The client reads at most this much ahead, which bounds a batch.
const READ_BYTES_MAX: usize = 1 << 20;

pub enum Event {
    /// All WAL after this belongs to this epoch or an earlier one.
    Epoch(u64),
    Wal(Bytes),
    Keepalive,
}

/// This server's status, which the safekeepers pass on to the primary and trim their WAL by.
#[derive(Clone)]
pub struct Status {
    pub server: u32,
    pub ingested: Lsn,
    pub durable: Lsn,
    pub history_start: Lsn,
    /// If the disk stops the branch's writes, a sentence about its tenant's use of that disk.
    pub full_disk: Option<Arc<str>>,
}

pub struct Replication {
    socket: tls::Stream,
    input: BytesMut,
    /// Where the next WAL must start.
    position: Lsn,
    /// The epoch that was reported at login, until it is handed out as an event.
    login_epoch: Option<u64>,
    pub reported: Status,
}

impl Replication {
    pub async fn start(address: &str, user: &str, password: &[u8], status: Status) -> Result<Self> {
        let start = async {
            let mut socket = names::connect(address).await?;
            socket.set_nodelay(true)?;
            if tls::services().is_some() {
                let mut request = BytesMut::new();
                frontend::ssl_request(&mut request);
                socket.write_all(&request).await?;
                ensure!(socket.read_u8().await? == b'S', "it does not take TLS");
            }
            let mut this = Replication {
                socket: tls::connect(socket).await?,
                input: BytesMut::new(),
                position: status.ingested,
                login_epoch: None,
                reported: status.clone(),
            };
            this.log_in(user, password).await?;
            this.report(status).await?;
            Ok(this)
        };
        timeout(LOGIN_TIMEOUT, start).await.context("no answer")?
    }

    async fn log_in(&mut self, user: &str, password: &[u8]) -> Result<()> {
        let mut out = BytesMut::new();
        let parameters =
            [("user", user), ("replication", "true"), ("application_name", "flint-pageserver")];
        frontend::startup_message(parameters, &mut out)?;
        loop {
            self.send(&out.split()).await?;
            let Some(header) = self.whole_message()? else {
                self.read().await?;
                continue;
            };
            // postgres-protocol does not know this message.
            if header.tag() == TAG_COPY_BOTH {
                self.input.advance(header.len() as usize + 1);
                return Ok(());
            }
            match Message::parse(&mut self.input)? {
                Some(Message::AuthenticationCleartextPassword) => {
                    frontend::password_message(password, &mut out)?;
                }
                Some(Message::ReadyForQuery(_)) => {
                    let command =
                        format!("START_REPLICATION PHYSICAL {} TIMELINE 1", self.position);
                    frontend::query(&command, &mut out)?;
                }
                Some(Message::AuthenticationOk | Message::BackendKeyData(_)) => {}
                other => self.login_epoch = notice(other)?.or(self.login_epoch),
            }
        }
    }

    /// Waits for at least one event, and returns all that have arrived.
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let mut events = Vec::from_iter(self.login_epoch.take().map(Event::Epoch));
        let mut asked = false;
        loop {
            while self.whole_message()?.is_some() {
                match Message::parse(&mut self.input)? {
                    Some(Message::CopyData(data)) => {
                        events.push(self.copy_data(data.into_bytes())?);
                    }
                    other => match notice(other) {
                        Ok(epoch) => events.extend(epoch.map(Event::Epoch)),
                        Err(error) if events.is_empty() => return Err(error),
                        // What came before the end counts. The next call finds the stream closed.
                        Err(_) => {
                            self.socket.shutdown().await.ok();
                            return Ok(events);
                        }
                    },
                }
            }
            if !events.is_empty() {
                return Ok(events);
            }
            match timeout(SILENCE_MAX, self.read()).await {
                Ok(result) => {
                    result?;
                    asked = false;
                }
                Err(_) if asked => bail!("the server has gone silent"),
                Err(_) => {
                    self.send_status(true).await?;
                    asked = true;
                }
            }
        }
    }

    fn copy_data(&mut self, mut data: Bytes) -> Result<Event> {
        match data.try_get_u8()? {
            b'w' => {
                let start = Lsn::new(data.try_get_u64()?);
                let _end_and_time = data.try_get_u128()?;
                ensure!(start == self.position, "sent WAL from {start}, not {}", self.position);
                self.position = Lsn::new(start.get() + data.len() as u64);
                Ok(Event::Wal(data))
            }
            b'k' => Ok(Event::Keepalive),
            tag => bail!("unknown replication message {tag:#04x}"),
        }
    }

    pub async fn report(&mut self, status: Status) -> Result<()> {
        self.reported = status;
        self.send_status(false).await
    }

    pub async fn send_status(&mut self, wants_reply: bool) -> Result<()> {
        let mut status = BytesMut::new();
        status.put_u8(b'r');
        status.put_u64(self.position.get());
        status.put_u64(self.reported.durable.get());
        status.put_u64(self.reported.ingested.get());
        status.put_u64(0);
        status.put_u8(wants_reply.into());
        status.put_u32(self.reported.server);
        status.put_u64(self.reported.history_start.get());
        status.put_u8(self.reported.full_disk.is_some().into());
        status.put_slice(self.reported.full_disk.as_deref().unwrap_or_default().as_bytes());
        let mut out = BytesMut::new();
        frontend::CopyData::new(status)?.write(&mut out);
        timeout(SILENCE_MAX, self.send(&out)).await.context("the server is stuck")?
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).await?;
        Ok(self.socket.flush().await?)
    }

    fn whole_message(&self) -> Result<Option<Header>> {
        let Some(header) = Header::parse(&self.input)? else { return Ok(None) };
        let length = header.len() as usize;
        ensure!(length <= MESSAGE_BYTES_MAX, "sent a message of {length} bytes");
        Ok((self.input.len() > length).then_some(header))
    }

    /// Waits for input, then takes what else is there. The buffer is large only
    /// while WAL arrives in bulk, so an idle branch costs little.
    async fn read(&mut self) -> Result<()> {
        self.input.reserve(READ_BYTES_MIN);
        ensure!(self.socket.read_buf(&mut self.input).await? > 0, "the connection was closed");
        if self.input.len() == self.input.capacity() {
            self.input.reserve(READ_BYTES_MAX);
            // TLS gives a record at a time. An error or the stream's end shows again at the next read.
            while self.input.len() < self.input.capacity()
                && let Some(Ok(1..)) = self.socket.read_buf(&mut self.input).now_or_never()
            {
            }
        }
        Ok(())
    }
}

/// Handles what a server may send at any time. Returns the epoch, if that is what it is.
fn notice(message: Option<Message>) -> Result<Option<u64>> {
    match message {
        Some(Message::ParameterStatus(status)) if status.name()? == EPOCH_PARAMETER => {
            Ok(Some(status.value()?.parse().context("the epoch is not a number")?))
        }
        Some(Message::ParameterStatus(_) | Message::NoticeResponse(_)) => Ok(None),
        Some(Message::ErrorResponse(error)) => Err(server_error(&error)),
        Some(Message::CopyDone | Message::CommandComplete(_)) => bail!("the stream has ended"),
        _ => bail!("sent a message that a safekeeper does not send"),
    }
}

fn server_error(error: &ErrorResponseBody) -> anyhow::Error {
    match error.fields().find(|field| Ok(field.type_() == b'M')) {
        Ok(Some(field)) => anyhow!("{}", String::from_utf8_lossy(field.value_bytes())),
        _ => anyhow!("sent an error without a message"),
    }
}
