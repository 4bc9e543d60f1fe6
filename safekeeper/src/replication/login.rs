//! Takes a new connection through TLS and the check of its token.

use bytes::{Buf, BufMut, Bytes};
use flint_proto::credential::{Claims, Credential, Grant};
use flint_service::{BadToken, Token, tls};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::wire::{Stop, Wire, put_string, sqlstate, take_string, violation};

const CANCEL_REQUEST: (u16, u16) = (1234, 5678);
const SSL_REQUEST: (u16, u16) = (1234, 5679);
const GSS_REQUEST: (u16, u16) = (1234, 5680);
/// Protocol 3.2 differs from 3.0 only in allowing longer cancel keys, and ours is short.
const NEWEST_MINOR: u16 = 2;
const NAME_CHARACTERS_MAX: usize = 63;
const AUTH_CLEARTEXT_PASSWORD: u32 = 3;

/// Returns the socket, and whether it may go on. With TLS on, only a client that asks for it may.
pub async fn negotiate(mut socket: TcpStream) -> std::io::Result<(tls::Stream, bool)> {
    while tls::services().is_some() {
        // No more than the request is read, so nothing that was sent in the clear counts as secure.
        let length = socket.read_u32().await?;
        let (major, minor) = (socket.read_u16().await?, socket.read_u16().await?);
        match (length, (major, minor)) {
            (8, GSS_REQUEST) => socket.write_u8(b'N').await?,
            (8, SSL_REQUEST) => {
                socket.write_u8(b'S').await?;
                return Ok((tls::accept(socket).await?, true));
            }
            _ => return Ok((tls::Stream::Left(socket), false)),
        }
    }
    Ok((tls::Stream::Left(socket), true))
}

/// A client that has shown a token.
pub struct Login {
    pub user: String,
    pub application_name: String,
    pub password: Credential,
    /// What the password is for, unless it is the storage token itself.
    pub claims: Option<Claims>,
}

impl Login {
    /// Whether the password is that of a `--wal` URL.
    pub fn is_stock(&self) -> bool {
        self.claims.is_some_and(|claims| claims.grant == Grant::Wal)
    }
}

#[derive(Default)]
pub struct Parameters {
    user: String,
    application_name: String,
    is_physical: bool,
    /// The names of the protocol extensions that the client asks for.
    extensions: Vec<String>,
}

/// The caller reports success once it has checked the user against the grant.
pub async fn authenticate(wire: &mut Wire, token: &Token) -> Result<Login, Stop> {
    let (minor, body) = loop {
        let mut body = wire.read_startup().await?;
        match (body.try_get_u16()?, body.try_get_u16()?) {
            SSL_REQUEST | GSS_REQUEST => {
                wire.out.0.put_u8(b'N');
                wire.flush().await?;
            }
            CANCEL_REQUEST => return Err(Stop::Gone),
            (3, minor) => break (minor, body),
            (major, minor) => {
                let text = format!(
                    "unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.{NEWEST_MINOR}"
                );
                return Err(Stop::Fatal(sqlstate::FEATURE_NOT_SUPPORTED, text));
            }
        }
    };

    let Parameters { user, application_name, is_physical, extensions } = parse_parameters(body)?;
    if minor > NEWEST_MINOR || !extensions.is_empty() {
        wire.out.message(b'v', |out| {
            out.put_u16(3);
            out.put_u16(minor.min(NEWEST_MINOR));
            out.put_u32(extensions.len() as u32);
            extensions.iter().for_each(|name| put_string(out, name));
        });
    }
    if !is_physical {
        let text = "a safekeeper takes only physical replication connections: set replication=true";
        return Err(Stop::Fatal(sqlstate::FEATURE_NOT_SUPPORTED, text.into()));
    }

    wire.out.message(b'R', |out| out.put_u32(AUTH_CLEARTEXT_PASSWORD));
    wire.flush().await?;
    let (b'p', mut body) = wire.read().await? else {
        return Err(violation("expected a password"));
    };
    let password = take_string(&mut body)?;
    let refusal = match token.verify(password.as_bytes()) {
        Ok(Some(Claims { grant: Grant::Reader(_), .. })) => "a reader gets no WAL".into(),
        Ok(claims) => {
            return Ok(Login { user, application_name, password: Credential(password), claims });
        }
        Err(BadToken::Wrong) => "`flint branch url --wal` has the password".into(),
        Err(expired) => expired.to_string(),
    };
    let text = format!("password authentication failed: {refusal}");
    Err(Stop::Fatal(sqlstate::INVALID_PASSWORD, text))
}

pub fn parse_parameters(mut body: Bytes) -> Result<Parameters, Stop> {
    let mut all = Parameters::default();
    loop {
        let name = take_string(&mut body)?;
        if name.is_empty() {
            break;
        }
        let value = take_string(&mut body)?;
        match name.as_str() {
            "user" => all.user = value,
            "application_name" => {
                all.application_name = value.chars().take(NAME_CHARACTERS_MAX).collect()
            }
            "replication" => {
                all.is_physical = ["true", "on", "yes", "1"].contains(&&*value.to_lowercase())
            }
            _ if name.starts_with("_pq_.") => all.extensions.push(name),
            _ => {}
        }
    }
    Ok(all)
}
