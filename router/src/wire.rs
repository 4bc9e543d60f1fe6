//! The framing of Postgres's protocol, and the errors that a router sends. No I/O.

use std::fmt::Display;

use bytes::{BufMut, BytesMut};

pub const HEADER_BYTES: usize = 5;
/// The longest message that is held whole, other than a client's statement.
pub const MESSAGE_BYTES_MAX: usize = 64 << 10;
pub const CANCEL_KEY_BYTES: std::ops::RangeInclusive<usize> = 8..=260;

pub mod sqlstate {
    pub const REJECTED: &str = "08004";
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const BAD_AUTHORIZATION: &str = "28000";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const OVER_LIMIT: &str = "54000";
    pub const CANCELED: &str = "57014";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
}

/// Why a connection or a statement ends early.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// The client is told this.
    Said { code: String, text: String },
    /// A peer has gone, or is being left in the middle of a message.
    Gone(String),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn said(code: &str, text: impl Display) -> Failure {
        Failure::Said { code: code.into(), text: text.to_string() }
    }

    pub fn malformed(what: impl Display) -> Failure {
        Failure::said(sqlstate::PROTOCOL_VIOLATION, what)
    }

    /// Reads the body of a server's `ErrorResponse`.
    pub fn from_server(body: &[u8]) -> Failure {
        let field = |tag| body.split(|it| *it == 0).find_map(|it| it.strip_prefix(&[tag]));
        let [code, text] =
            [b'C', b'M'].map(|tag| String::from_utf8_lossy(field(tag).unwrap_or_default()));
        Failure::said(&code, text)
    }

    pub fn is(&self, sqlstate: &str) -> bool {
        matches!(self, Failure::Said { code, .. } if code == sqlstate)
    }

    pub fn text(&self) -> &str {
        let (Failure::Said { text, .. } | Failure::Gone(text)) = self;
        text
    }

    /// Appends the `ErrorResponse`, if there is one. `severity` is `ERROR` or `FATAL`.
    pub fn put(&self, severity: &str, out: &mut BytesMut) {
        if let Failure::Said { code, text } = self {
            let fields = format!("S{severity}\0V{severity}\0C{code}\0M{text}\0\0");
            put(out, b'E', &[fields.as_bytes()]);
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        Failure::Gone(error.to_string())
    }
}

/// The type of the message that `input` begins with, and the length of its body.
pub fn header(input: &[u8]) -> Result<Option<(u8, usize)>> {
    let Some([kind, length @ ..]) = input.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    match i32::from_be_bytes(*length) {
        length @ 4.. => Ok(Some((*kind, length as usize - 4))),
        _ => Err(Failure::malformed("a message has an invalid length")),
    }
}

/// The type and the body of the first message, once all of it is there.
pub fn whole(input: &[u8]) -> Result<Option<(u8, &[u8])>> {
    match header(input)? {
        Some((_, length)) if length > MESSAGE_BYTES_MAX => Err(Failure::said(
            sqlstate::OVER_LIMIT,
            format!("a message of this type has a limit of {MESSAGE_BYTES_MAX} bytes"),
        )),
        found => {
            Ok(found.and_then(|(kind, length)| Some((kind, input[HEADER_BYTES..].get(..length)?))))
        }
    }
}

/// Checks the body of a `BackendKeyData` message.
pub fn cancel_key(body: &[u8]) -> Result<Vec<u8>> {
    let key = CANCEL_KEY_BYTES.contains(&body.len()).then(|| body.into());
    key.ok_or_else(|| Failure::malformed("the server's cancel key has a wrong length"))
}

/// Splits off a string that ends with a zero byte.
pub fn string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|it| *it == 0).map(|end| (&bytes[..end], &bytes[end + 1..]))
}

pub fn put_header(out: &mut BytesMut, kind: u8, body_bytes: usize) {
    out.put_u8(kind);
    out.put_u32(body_bytes as u32 + 4);
}

pub fn put(out: &mut BytesMut, kind: u8, parts: &[&[u8]]) {
    put_header(out, kind, parts.iter().map(|it| it.len()).sum());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// Appends a packet of the kind that comes before the login, which has a code in place of a type.
pub fn put_packet(out: &mut BytesMut, code: u32, body: &[u8]) {
    out.put_u32(body.len() as u32 + 8);
    out.put_u32(code);
    out.extend_from_slice(body);
}
