//! The server's side of Postgres's protocol: the messages that replication needs.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::POSTGRES_EPOCH_MICROS;
use flint_service::tls;
use tokio::io::AsyncReadExt;

use crate::listen::flush;

/// The longest message from a client, as Postgres has it for the startup packet.
const MESSAGE_BYTES_MAX: usize = 10_000;
const WRITE_WAIT: Duration = Duration::from_secs(60);

pub const TEXT_OID: u32 = 25;
pub const INT8_OID: u32 = 20;
pub const OID_OID: u32 = 26;

pub mod sqlstate {
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const INVALID_PARAMETER_VALUE: &str = "22023";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const INVALID_NAME: &str = "42602";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const DUPLICATE_OBJECT: &str = "42710";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";
    pub const OBJECT_IN_USE: &str = "55006";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
    pub const IDLE_SESSION_TIMEOUT: &str = "57P05";
    pub const IO_ERROR: &str = "58030";
    pub const UNDEFINED_FILE: &str = "58P01";
}

/// What stops a command or a connection: a SQLSTATE and a message, unless the client is gone.
pub enum Stop {
    Error(&'static str, String),
    Fatal(&'static str, String),
    Gone,
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Stop {
        Stop::Gone
    }
}

impl From<bytes::TryGetError> for Stop {
    fn from(_: bytes::TryGetError) -> Stop {
        violation("message is too short")
    }
}

pub fn violation(text: impl Into<String>) -> Stop {
    Stop::Fatal(sqlstate::PROTOCOL_VIOLATION, text.into())
}

pub fn unsupported(text: impl Into<String>) -> Stop {
    Stop::Error(sqlstate::FEATURE_NOT_SUPPORTED, text.into())
}

/// Takes a string with its terminator from the front of `body`.
pub fn take_string(body: &mut Bytes) -> Result<String, Stop> {
    let length = body.iter().position(|&byte| byte == 0);
    let text = body.split_to(length.ok_or_else(|| violation("string has no terminator"))?);
    body.advance(1);
    Ok(String::from_utf8_lossy(&text).into_owned())
}

pub struct Wire {
    pub socket: tls::Stream,
    pub client: SocketAddr,
    input: BytesMut,
    pub out: Output,
}

impl Wire {
    pub fn new(socket: tls::Stream, client: SocketAddr) -> Wire {
        Wire { socket, client, input: BytesMut::new(), out: Output::default() }
    }

    /// Reads the body of a message that has no tag.
    pub async fn read_startup(&mut self) -> Result<Bytes, Stop> {
        Ok(self.read_whole(0).await?.split_off(4))
    }

    /// Reads a message's tag and body. The call is safe to cancel.
    pub async fn read(&mut self) -> Result<(u8, Bytes), Stop> {
        let mut message = self.read_whole(1).await?;
        Ok((message[0], message.split_off(5)))
    }

    async fn read_whole(&mut self, tag_bytes: usize) -> Result<Bytes, Stop> {
        loop {
            if let Some(mut length) = self.input.get(tag_bytes..tag_bytes + 4) {
                let length = length.get_u32() as usize;
                if !(4..=MESSAGE_BYTES_MAX).contains(&length) {
                    return Err(violation(format!(
                        "invalid message length {length}; this port speaks PostgreSQL's replication protocol"
                    )));
                }
                if self.input.len() >= tag_bytes + length {
                    return Ok(self.input.split_to(tag_bytes + length).freeze());
                }
            }
            self.input.reserve(1024);
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(Stop::Gone);
            }
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        flush(&mut self.socket, &mut self.out.0, WRITE_WAIT).await
    }
}

/// Messages that are yet to be sent.
#[derive(Default)]
pub struct Output(pub BytesMut);

pub fn put_string(out: &mut BytesMut, text: &str) {
    out.put_slice(text.as_bytes());
    out.put_u8(0);
}

/// The current time, as a Postgres timestamp.
pub fn now() -> u64 {
    let epoch = SystemTime::UNIX_EPOCH + Duration::from_micros(POSTGRES_EPOCH_MICROS as u64);
    epoch.elapsed().unwrap_or_default().as_micros() as u64
}

impl Output {
    pub fn message(&mut self, tag: u8, write_body: impl FnOnce(&mut BytesMut)) {
        self.0.put_u8(tag);
        let start = self.0.len();
        self.0.put_u32(0);
        write_body(&mut self.0);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }

    pub fn error(&mut self, severity: &str, code: &str, text: &str) {
        self.message(if severity == "WARNING" { b'N' } else { b'E' }, |out| {
            for (field, value) in [(b'S', severity), (b'V', severity), (b'C', code), (b'M', text)] {
                out.put_u8(field);
                put_string(out, value);
            }
            out.put_u8(0);
        });
    }

    pub fn parameter(&mut self, name: &str, value: &str) {
        self.message(b'S', |out| [name, value].into_iter().for_each(|text| put_string(out, text)));
    }

    /// Queues a result of one row, from each column's name, type and value.
    pub fn row(&mut self, columns: &[(&str, u32, Option<&str>)]) {
        self.message(b'T', |out| {
            out.put_u16(columns.len() as u16);
            for &(name, type_oid, _) in columns {
                put_string(out, name);
                out.put_u32(0); // of no table,
                out.put_u16(0); // so of no column
                out.put_u32(type_oid);
                out.put_i16(match type_oid {
                    INT8_OID => 8,
                    OID_OID => 4,
                    _ => -1,
                });
                out.put_i32(-1); // no type modifier
                out.put_u16(0); // text format
            }
        });
        self.message(b'D', |out| {
            out.put_u16(columns.len() as u16);
            for (_, _, value) in columns {
                out.put_i32(value.map_or(-1, |text| text.len() as i32));
                out.put_slice(value.unwrap_or_default().as_bytes());
            }
        });
    }

    pub fn complete(&mut self, command: &str) {
        self.message(b'C', |out| put_string(out, command));
    }
}
