//! A client of a stock primary that a tenant follows: its login, simple queries and its WAL.
//!
//! tokio-postgres cannot begin a replication connection, so this uses only its protocol library.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use flint_pg::{Lsn, POSTGRES_EPOCH_MICROS};
use flint_proto::push::Feedback;
use flint_service::{names, tls};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{ErrorFields, Header, Message};
use postgres_protocol::message::frontend;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::either::Either;

/// The databases that take connections. The limit -2 marks one whose removal was interrupted.
pub const DATABASES: &str =
    "select datname from pg_database where datallowconn and datconnlimit <> -2";
/// Earlier releases clear bits of the visibility map without naming its page in the record.
const OLDEST_RELEASE: (u32, u32) = (18, 6);
const LOGIN_WAIT: Duration = Duration::from_secs(10);
const ANSWER_WAIT: Duration = Duration::from_secs(600);
const MESSAGE_BYTES_MAX: usize = 64 << 20;
const TAG_COPY_BOTH: u8 = b'W';
/// These override what the server, the role or the database has for ordinary sessions.
const OPTIONS: &str = "-c search_path=pg_catalog -c statement_timeout=0 -c idle_session_timeout=0 \
    -c role=none";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// The server's host and port.
    pub address: String,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    pub tls: Tls,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tls {
    Disable,
    Prefer,
    Require,
    /// The certificate must be for the host, and from one of these authorities, in PEM format.
    Verify(String),
}

pub struct Connection {
    socket: tls::Stream,
    input: BytesMut,
    version: String,
    pub is_superuser: bool,
}

/// Which history a server has, and how far it goes.
#[derive(Debug, Clone, Copy)]
pub struct Identity {
    pub system_id: u64,
    pub timeline: u32,
    pub end: Lsn,
}

/// A message of the stream of WAL. A keepalive has no WAL.
pub struct Streamed {
    pub start: Lsn,
    pub wal: Bytes,
    pub server_end: Lsn,
}

impl Login {
    /// A superuser's session runs no login trigger, which the owner of a database may have written.
    pub async fn connect(&self, database: &str, as_superuser: bool) -> Result<Connection> {
        let options = [OPTIONS, "-c event_triggers=off"][..=as_superuser.into()].join(" ");
        self.open(&[("database", database), ("options", &options)]).await
    }

    /// Connects for physical replication, to a release whose WAL Flint can read.
    pub async fn replicate(&self) -> Result<(Connection, Identity)> {
        let mut connection = self.open(&[("replication", "true")]).await?;
        let ((major, minor), version) = (OLDEST_RELEASE, &connection.version);
        let mut numbers = version.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().ok());
        ensure!(
            numbers.next().flatten() == Some(major) && numbers.next().flatten() >= Some(minor),
            "the source is PostgreSQL {version:.16}, and Flint can follow only {major}.{minor} or \
             a later {major}.x; upgrade it first, or import it without --follow"
        );
        let [system_id, timeline, end, _] = connection.row("IDENTIFY_SYSTEM").await?;
        let (system_id, timeline, end) = (system_id.parse()?, timeline.parse()?, end.parse()?);
        Ok((connection, Identity { system_id, timeline, end }))
    }

    async fn open(&self, parameters: &[(&str, &str)]) -> Result<Connection> {
        let open = async {
            let (socket, input) = (self.dial().await?, BytesMut::new());
            let mut it = Connection { socket, input, version: String::new(), is_superuser: false };
            it.log_in(self, parameters).await.map(|()| it)
        };
        let opened =
            timeout(LOGIN_WAIT, open).await.context("it does not answer").and_then(|it| it);
        opened.with_context(|| format!("cannot log in to the source at {}", self.address))
    }

    async fn dial(&self) -> Result<tls::Stream> {
        let mut socket = names::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        if self.tls == Tls::Disable {
            return Ok(Either::Left(socket));
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        if socket.read_u8().await? != b'S' {
            ensure!(self.tls == Tls::Prefer, "it does not take TLS");
            return Ok(Either::Left(socket));
        }
        let authorities = if let Tls::Verify(pem) = &self.tls { Some(&**pem) } else { None };
        let (host, _) = self.address.rsplit_once(':').unwrap_or_default();
        tls::connect_to_host(socket, host.trim_matches(['[', ']']), authorities).await
    }
}

impl Connection {
    async fn log_in(&mut self, login: &Login, parameters: &[(&str, &str)]) -> Result<()> {
        let (mut out, mut scram) = (BytesMut::new(), None);
        let own =
            [("user", &*login.user), ("application_name", "flint"), ("client_encoding", "UTF8")];
        frontend::startup_message(own.iter().chain(parameters).copied(), &mut out)?;
        let password = || {
            let missing = "it asks for a password; put that in the URL or in PGPASSWORD";
            login.password.as_ref().map(String::as_bytes).context(missing)
        };
        loop {
            self.send(&out.split()).await?;
            match (self.next().await?, &mut scram) {
                (Some(Message::AuthenticationCleartextPassword), _) => {
                    frontend::password_message(password()?, &mut out)?
                }
                (Some(Message::AuthenticationMd5Password(it)), _) => {
                    let hash = md5_hash(login.user.as_bytes(), password()?, it.salt());
                    frontend::password_message(hash.as_bytes(), &mut out)?
                }
                (Some(Message::AuthenticationSasl(_)), _) => {
                    let it = ScramSha256::new(password()?, ChannelBinding::unsupported());
                    let first = scram.insert(it).message();
                    frontend::sasl_initial_response(SCRAM_SHA_256, first, &mut out)?
                }
                (Some(Message::AuthenticationSaslContinue(it)), Some(scram)) => {
                    scram.update(it.data())?;
                    frontend::sasl_response(scram.message(), &mut out)?
                }
                (Some(Message::AuthenticationSaslFinal(it)), Some(scram)) => {
                    scram.finish(it.data())?
                }
                (Some(Message::AuthenticationOk | Message::BackendKeyData(_)), _) => {}
                (Some(Message::ReadyForQuery(_)), _) => return Ok(()),
                _ => bail!("it asks for another kind of login than a password"),
            }
        }
    }

    /// Returns the rows of the statements as text, with an empty string for null. After an error
    /// the connection is of no more use.
    pub async fn query(&mut self, statements: &str) -> Result<Vec<Vec<String>>> {
        let (mut out, mut rows) = (BytesMut::new(), Vec::new());
        frontend::query(statements, &mut out)?;
        self.send(&out).await?;
        loop {
            match timeout(ANSWER_WAIT, self.next())
                .await
                .context("the source does not answer")??
            {
                Some(Message::DataRow(row)) => {
                    let text = |at| String::from_utf8_lossy(&row.buffer()[at]).into_owned();
                    let values = row.ranges().map(|at| Ok(at.map(text).unwrap_or_default()));
                    rows.push(values.collect()?);
                }
                None | Some(Message::ReadyForQuery(_)) => return Ok(rows),
                _ => {}
            }
        }
    }

    /// Returns the last row.
    pub async fn row<const N: usize>(&mut self, statements: &str) -> Result<[String; N]> {
        let row = self.query(statements).await?.pop().and_then(|row| row.try_into().ok());
        row.context("the source's answer has another form than Postgres's")
    }

    pub async fn column(&mut self, statement: &str) -> Result<Vec<String>> {
        Ok(self.query(statement).await?.into_iter().flatten().collect())
    }

    /// Use this after a query with `START_REPLICATION`. It is safe to cancel.
    pub async fn next_streamed(&mut self) -> Result<Streamed> {
        let Some(Message::CopyData(data)) = self.next().await? else {
            bail!("the source has ended its stream of WAL")
        };
        let mut data = data.into_bytes();
        let (tag, start) = (data.try_get_u8()?, Lsn::new(data.try_get_u64()?));
        if tag != b'w' {
            return Ok(Streamed { start, wal: Bytes::new(), server_end: start });
        }
        let (server_end, _time) = (Lsn::new(data.try_get_u64()?), data.try_get_u64()?);
        Ok(Streamed { start, wal: data, server_end })
    }

    /// Tells the server which WAL it may remove, and which rows its vacuum must leave.
    pub async fn report(&mut self, durable: Lsn, xids: Feedback, wants_reply: bool) -> Result<()> {
        let now = chrono::Utc::now().timestamp_micros() - POSTGRES_EPOCH_MICROS;
        let (mut status, mut feedback) = (BytesMut::from("r"), BytesMut::from("h"));
        // No position is given as replayed, since this connection replays nothing.
        [durable.get(), durable.get(), 0].into_iter().for_each(|lsn| status.put_u64(lsn));
        status.put_i64(now);
        status.put_u8(wants_reply.into());
        feedback.put_i64(now);
        // Each xid comes before its epoch.
        [xids.xmin, xids.catalog_xmin].iter().for_each(|it| feedback.put_u64(it.rotate_left(32)));
        let mut out = BytesMut::new();
        for message in [status, feedback] {
            frontend::CopyData::new(message)?.write(&mut out);
        }
        self.send(&out).await
    }

    /// Without a goodbye the server would log a lost client.
    pub async fn close(mut self) {
        let mut out = BytesMut::new();
        frontend::terminate(&mut out);
        self.send(&out).await.ok();
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let send = async { self.socket.write_all(bytes).await.and(self.socket.flush().await) };
        Ok(timeout(LOGIN_WAIT, send).await.context("the source takes no input")??)
    }

    /// `None` is the start of a stream, which the library does not know. It is safe to cancel.
    async fn next(&mut self) -> Result<Option<Message>> {
        loop {
            let header = Header::parse(&self.input)?;
            let length = header.map_or(usize::MAX, |it| it.len() as usize);
            ensure!(header.is_none() || length <= MESSAGE_BYTES_MAX, "it does not speak Postgres");
            if self.input.len() <= length {
                self.input.reserve(256 << 10);
                let bytes = self.socket.read_buf(&mut self.input).await?;
                ensure!(bytes > 0, "the source has closed the connection");
                continue;
            }
            if header.is_some_and(|it| it.tag() == TAG_COPY_BOTH) {
                self.input.advance(length + 1);
                return Ok(None);
            }
            match Message::parse(&mut self.input)? {
                Some(Message::ErrorResponse(error)) => return Err(server_error(error.fields())),
                Some(Message::ParameterStatus(it)) => match it.name()? {
                    "server_version" => self.version = it.value()?.into(),
                    "is_superuser" => self.is_superuser = it.value()? == "on",
                    _ => {}
                },
                Some(Message::NoticeResponse(_)) => {}
                message => return Ok(message),
            }
        }
    }
}

fn server_error(fields: ErrorFields) -> anyhow::Error {
    let wanted = fields.filter(|it| Ok(b"MDH".contains(&it.type_())));
    let texts = wanted.map(|it| Ok(String::from_utf8_lossy(it.value_bytes()).into_owned()));
    anyhow!("{}", texts.collect::<Vec<_>>().unwrap_or_default().join(": "))
}
