//! Connecting to a compute, and introducing a client to it. `docs/protocols.md` has the packets.

use std::net::SocketAddr;
use std::sync::Arc;

use aws_lc_rs::hmac;
use flint_proto::BranchId;
use flint_proto::agent_api::Name;
use flint_service::tls::{self, Pair, Stream};
use flint_service::{Token, names};
use rustls::client::Resumption;
use tokio_rustls::{TlsConnector, TlsStream};

use crate::peer::{self, Peer};
use crate::quota::{Quota, Share};
use crate::startup::CANCEL;
use crate::wire::{self, Failure, Result};

pub const ALPN: &[u8] = b"postgresql";
const CHALLENGE: u32 = 1234 << 16 | 7400;
const CLIENT: u32 = 1234 << 16 | 7401;
const EXPORT_LABEL: &[u8] = b"EXPORTER-flint-router";
const NONCE_BYTES: usize = 32;

pub struct Dialer {
    token: Token,
    tls: Option<TlsConnector>,
    sockets: Arc<Quota>,
}

/// A connection to a compute that has proved to be its branch's.
pub struct Link {
    pub peer: Peer,
    /// This is 0 unless the compute is a primary that takes writes.
    pub epoch: u64,
    proof: Vec<u8>,
    _socket: Share,
}

#[derive(Clone)]
pub struct Introduction {
    pub client: SocketAddr,
    /// The certificate that this client was shown, to which it binds its SCRAM exchange.
    pub shown: Option<Arc<Pair>>,
    pub reads: bool,
    pub purpose: Purpose,
}

/// The numbers are the flags in the introduction.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Own = 0,
    /// The session is for a pool, and is asked for no password.
    Pool = 1,
    /// The session only checks the login of a pooled client.
    Trial = 4,
}

impl Dialer {
    pub fn new(token: Token, has_tls: bool, sockets: Arc<Quota>) -> anyhow::Result<Dialer> {
        // Every tenant's computes can use the certificate, so it would prove nothing.
        let mut config = tls::client_of_anyone()?;
        (config.alpn_protocols, config.resumption) = (vec![ALPN.into()], Resumption::disabled());
        Ok(Dialer { token, tls: has_tls.then(|| Arc::new(config).into()), sockets })
    }

    async fn connect(&self, address: &str) -> Result<(Peer, u16)> {
        let socket = names::connect(address).await?;
        socket.set_nodelay(true)?;
        peer::watch_liveness(&socket);
        let to = socket.peer_addr()?;
        let stream = match &self.tls {
            None => Stream::Left(socket),
            Some(tls) => Stream::Right(Box::new(tls.connect(to.ip().into(), socket).await?.into())),
        };
        Ok((Peer::new(stream), to.port()))
    }

    /// The address may be out of date, and another tenant's server must not get a client's login.
    pub async fn open(&self, tenant: &Name, branch: BranchId, address: &str) -> Result<Link> {
        let socket = self.sockets.take(tenant, 1)?;
        let (mut peer, port) = self.connect(address).await?;
        let (mut challenge, mut binding) = ([0; NONCE_BYTES], [0; NONCE_BYTES]);
        aws_lc_rs::rand::fill(&mut challenge).expect("the kernel supplies random bytes");
        if let Stream::Right(stream) = &peer.stream
            && let TlsStream::Client(stream) = &**stream
        {
            let exported =
                stream.get_ref().1.export_keying_material(&mut binding, EXPORT_LABEL, None);
            exported.map_err(std::io::Error::other)?;
        }
        wire::put_packet(&mut peer.output, CHALLENGE, &challenge);

        let (kind, answer) = peer.next().await?;
        let verify = |secret: &[u8; 32]| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
            let (claims, proof) = answer.split_first_chunk::<{ NONCE_BYTES + 8 }>()?;
            let covered = [&challenge[..], &binding, &port.to_be_bytes(), claims].concat();
            hmac::verify(&key, &covered, proof).ok().filter(|()| kind == b'F')?;
            Some((u64::from_be_bytes(*claims.last_chunk()?), proof.to_vec()))
        };
        let proven = self.token.route_secrets(branch).iter().find_map(verify);
        let (epoch, proof) =
            proven.ok_or(Failure::Gone("another server has its address".into()))?;
        Ok(Link { peer, epoch, proof, _socket: socket })
    }

    /// Queues the introduction and the startup packet.
    pub fn introduce(&self, link: &mut Link, who: &Introduction, version: u32, startup: &[u8]) {
        let flags = who.purpose as u8 | u8::from(who.reads) << 1;
        let address = format!("{}\0{}\0", who.client.ip().to_canonical(), who.client.port());
        let certificate = who.shown.as_ref().map_or(&[][..], |it| &it.chain[0]);
        let fields = [&[flags], address.as_bytes(), certificate].concat();
        let signature = self.token.signing_key().sign(&[&link.proof[..], &fields].concat());
        wire::put_packet(&mut link.peer.output, CLIENT, &[signature.as_ref(), &fields].concat());
        wire::put_packet(&mut link.peer.output, version, startup);
    }

    /// Returns when the server has signalled the session, which it shows by hanging up.
    pub async fn cancel(&self, address: &str, key: &[u8]) -> Result<()> {
        let (mut peer, _) = self.connect(address).await?;
        wire::put_packet(&mut peer.output, CANCEL, key);
        peer.flush().await?;
        peer.read().await.ok();
        Ok(())
    }
}
