//! `flint-agent signer`: the process that has one private key of `--sql-tls`, for one compute.
//!
//! The compute connects once for each TLS handshake. It sends the number of a TLS signature scheme
//! in two bytes, big-endian, then the message to be signed, and ends its side of the stream. The
//! reply is 0 and the signature, or 1 and the reason for a refusal.
//!
//! A tenant's superuser can send any request. The signer takes whole messages, never hashes, so that
//! it can refuse all but a server's part of a handshake. It serves one request at a time, and so
//! can be kept waiting only by its own compute.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use flint_host::process::Process;
use flint_service::tls::SigningKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

pub const SUBCOMMAND: &str = "signer";
/// The longest real request, for TLS 1.2 with the curve P-521, has 203 bytes.
const REQUEST_BYTES_MAX: usize = 256;
const REQUEST_WAIT: Duration = Duration::from_secs(5);
const SIGNED: u8 = 0;
const REFUSED: u8 = 1;

/// Standard input has the key, and standard output is the listening socket.
#[derive(Parser)]
#[command(bin_name = "flint-agent signer")]
struct Arguments {
    /// The postmaster, as JSON. The signer ends with it.
    postmaster: String,
    /// The fingerprint of the key's certificate, by which a later agent knows the signer
    fingerprint: String,
    /// The compute's data directory, for someone who reads `ps`
    data_dir: std::path::PathBuf,
}

pub fn main() -> ExitCode {
    let outcome = serve(Arguments::parse_from(std::env::args_os().skip(1)));
    ExitCode::from(u8::from(outcome.map_err(|error| eprintln!("{error:#}")).is_err()))
}

#[tokio::main(flavor = "current_thread")]
async fn serve(Arguments { postmaster, .. }: Arguments) -> anyhow::Result<()> {
    // Now no other process of our user can read our memory, and a crash leaves no core file.
    nix::sys::prctl::set_dumpable(false)?;
    nix::sys::prctl::set_name(c"flint-signer")?;
    let postmaster: Process = serde_json::from_str(&postmaster)?;
    tokio::select! {
        () = postmaster.exited() => Ok(()),
        failure = answer_all() => failure,
    }
}

async fn answer_all() -> anyhow::Result<()> {
    let mut key = Vec::new();
    io::stdin().read_to_end(&mut key)?;
    let key = SigningKey::from_der(key)?;
    let listener =
        std::os::unix::net::UnixListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        // The compute logs a handshake that fails.
        tokio::time::timeout(REQUEST_WAIT, answer(&key, stream)).await.ok();
    }
}

async fn answer(key: &SigningKey, mut stream: UnixStream) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut stream).take(REQUEST_BYTES_MAX as u64 + 1).read_to_end(&mut request).await?;
    let reply = match parse(&request).and_then(|(scheme, message)| key.sign(scheme, message)) {
        Ok(signature) => [&[SIGNED], &signature[..]].concat(),
        Err(error) => [&[REFUSED], error.to_string().as_bytes()].concat(),
    };
    stream.write_all(&reply).await
}

/// Returns the scheme and the message of a request that may be signed.
fn parse(request: &[u8]) -> anyhow::Result<(u16, &[u8])> {
    ensure!(request.len() <= REQUEST_BYTES_MAX, "a request has at most {REQUEST_BYTES_MAX} bytes");
    let (scheme, message) = request.split_first_chunk().context("the request has no scheme")?;
    ensure!(is_from_a_handshake(message), "the message is not a server's part of a TLS handshake");
    Ok((u16::from_be_bytes(*scheme), message))
}

/// Whether this is what a server signs in TLS 1.3 (RFC 8446, 4.4.3), or in TLS 1.2 with ECDHE
/// (RFC 8422, 5.4).
fn is_from_a_handshake(message: &[u8]) -> bool {
    const NAMED_CURVE: u8 = 3;
    // TLS 1.3 has spaces where TLS 1.2 has the client's and the server's random numbers.
    let Some((start, rest)) = message.split_first_chunk::<64>() else { return false };
    if let Some(hash) = rest.strip_prefix(b"TLS 1.3, server CertificateVerify\0") {
        return *start == [b' '; 64] && matches!(hash.len(), 32 | 48);
    }
    matches!(rest, [NAMED_CURVE, _, _, length, point @ ..] if point.len() == usize::from(*length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_servers_part_of_a_handshake_is_signed() {
        let tls13 = |side: &str, hash_bytes| {
            let context = format!("{:64}TLS 1.3, {side} CertificateVerify\0", "");
            [context.into_bytes(), vec![7; hash_bytes]].concat()
        };
        let ecdhe = [&[9; 64][..], &[3, 0, 29, 32], &[7; 32]].concat();
        for message in [tls13("server", 32), tls13("server", 48), ecdhe] {
            assert!(is_from_a_handshake(&message));
            assert!(!is_from_a_handshake(&message[1..]));
            assert!(!is_from_a_handshake(&message[..message.len() - 1]));
            assert!(!is_from_a_handshake(&[&message[..], &[0]].concat()));
        }
        assert!(!is_from_a_handshake(&tls13("client", 32)));
        assert!((0..REQUEST_BYTES_MAX).all(|length| !is_from_a_handshake(&vec![b'a'; length])));
    }
}
