//! TLS. A folder of certificates has `tls.crt`, `tls.key` and the authority's `ca.crt`.
//!
//! Between services it is on for a whole process or off. Every service shows a certificate for the
//! name `flint`, whatever its address, and clients prove who they are by a token, as without TLS.
//!
//! Agents and routers show another certificate, so that they cannot pose as storage and be sent its
//! token. That one also has an authority of its own, because a replica's libpq can check the
//! safekeeper's authority but not a name that differs from its address.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, ServerConnection,
    SignatureScheme, StreamOwned,
};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;

pub const CERTIFICATE: &str = "tls.crt";
pub const KEY: &str = "tls.key";
pub const AUTHORITY: &str = "ca.crt";
/// The subfolder of the services' folder that has all that an agent needs.
pub const AGENT_FOLDER: &str = "agent";
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);

static SERVICES: OnceLock<Services> = OnceLock::new();

/// A connection with or without TLS. What is written to it must be flushed.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Whose certificate a server shows to the other services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Service,
    Agent,
}

impl Peer {
    pub fn of_program(name: &str) -> Peer {
        if ["flint-agent", "flint-router"].contains(&name) { Peer::Agent } else { Peer::Service }
    }

    /// The name that the certificate is for.
    pub fn name(self) -> &'static str {
        match self {
            Peer::Service => "flint",
            Peer::Agent => "flint-agent",
        }
    }

    /// The file with the certificate's authority.
    pub fn authority(self) -> &'static str {
        match self {
            Peer::Service => AUTHORITY,
            Peer::Agent => "agent-ca.crt",
        }
    }

    fn server_name(self) -> ServerName<'static> {
        self.name().try_into().expect("it is a valid name")
    }
}

/// A server's certificate and key.
#[derive(Clone)]
pub struct Identity(Arc<ServerConfig>);

/// The key of a certificate, for a process that signs on behalf of a server.
pub struct SigningKey(Arc<CertifiedKey>);

pub struct Services {
    pub folder: PathBuf,
    pub identity: Identity,
    pub client: Arc<ClientConfig>,
}

/// The folder that a flag names. An empty value means none, as Compose cannot unset a variable.
pub fn chosen(flag: &Option<String>) -> Option<&Path> {
    flag.as_deref().filter(|folder| !folder.is_empty()).map(Path::new)
}

/// Turns TLS between services on, for a process that shows the certificate of `own`. Call it before
/// any connection is made.
pub fn enable(folder: &Path, own: Peer) -> anyhow::Result<()> {
    let (identity, path) = (Identity::load(folder)?, folder.join(CERTIFICATE));
    if own == Peer::Agent {
        ensure!(
            [Peer::Service, Peer::Agent].iter().all(|it| check(folder, AUTHORITY, *it).is_err()),
            "{} is from the services' authority, so with its key this host could pose as storage; \
             run `flint certificate` on the services' folder, and give agents only its subfolder \
             \"{AGENT_FOLDER}\" as --tls",
            path.display()
        );
    }
    let verdict = check(folder, own.authority(), own);
    verdict.with_context(|| format!("the other services would refuse {}", path.display()))?;
    let client = client(folder, Peer::Service)?.into();
    SERVICES.get_or_init(|| Services { folder: folder.into(), identity, client });
    Ok(())
}

/// The settings of a client that accepts only the certificate of `peer`.
pub fn client(folder: &Path, peer: Peer) -> anyhow::Result<ClientConfig> {
    let authority = folder.join(peer.authority());
    ensure!(
        peer == Peer::Service || authority.exists(),
        "{} is missing; `flint certificate {}` adds it, with a certificate for the agents",
        authority.display(),
        folder.display()
    );
    client_with(AnyAddress(Some((verifier(&authority)?, peer))))
}

/// The settings of a client that accepts any certificate. The server must then prove itself in
/// another way, which is bound to the connection.
pub fn client_of_anyone() -> anyhow::Result<ClientConfig> {
    client_with(AnyAddress(None))
}

fn client_with(verifier: AnyAddress) -> anyhow::Result<ClientConfig> {
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// Checks the folder's certificate for the name of `peer`, against the folder's file `authority`.
pub fn check(folder: &Path, authority: &str, peer: Peer) -> anyhow::Result<()> {
    let (own, verifier) =
        (certificates(&folder.join(CERTIFICATE))?, verifier(&folder.join(authority))?);
    verifier.verify_server_cert(&own[0], &own[1..], &peer.server_name(), &[], UnixTime::now())?;
    Ok(())
}

fn verifier(authority: &Path) -> anyhow::Result<Arc<WebPkiServerVerifier>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority)? {
        roots.add(certificate)?;
    }
    Ok(WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?)
}

pub fn services() -> Option<&'static Services> {
    SERVICES.get()
}

pub fn service_identity() -> Option<Identity> {
    services().map(|services| services.identity.clone())
}

pub fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let all = CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>()?;
        anyhow::ensure!(!all.is_empty(), "it has none in PEM format");
        Ok(all)
    };
    read().with_context(|| format!("cannot read a certificate from {}", path.display()))
}

/// The text of a file of certificates, without any private key that the file also has.
pub fn public_part(path: &Path) -> anyhow::Result<String> {
    let all = certificates(path)?.into_iter().map(|der| pem::Pem::new("CERTIFICATE", &*der));
    Ok(pem::encode_many(&Vec::from_iter(all)))
}

fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

impl SigningKey {
    /// Fails if the key is not the one that the folder's certificate is for.
    pub fn load(folder: &Path) -> anyhow::Result<SigningKey> {
        let (chain, path) = (certificates(&folder.join(CERTIFICATE))?, folder.join(KEY));
        let key = PrivateKeyDer::from_pem_file(&path)
            .with_context(|| format!("cannot read a key from {}", path.display()))?;
        let key = CertifiedKey::from_der(chain, key, &provider());
        Ok(SigningKey(key.with_context(|| format!("cannot use {}", path.display()))?.into()))
    }

    /// `scheme` is the number of a signature scheme in TLS.
    pub fn sign(&self, scheme: u16, message: &[u8]) -> anyhow::Result<Vec<u8>> {
        let signer = self.0.key.choose_scheme(&[scheme.into()]);
        let unfit = || format!("the key cannot be used with signature scheme {scheme:#06x}");
        Ok(signer.with_context(unfit)?.sign(message)?)
    }
}

impl Identity {
    pub fn load(folder: &Path) -> anyhow::Result<Identity> {
        let key = SingleCertAndKey::from(SigningKey::load(folder)?.0);
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = config.with_no_client_auth().with_cert_resolver(Arc::new(key));
        // A ticket would make a compute's idle socket readable.
        config.send_tls13_tickets = 0;
        Ok(Identity(config.into()))
    }

    /// Offers this protocol by ALPN.
    pub fn with_protocol(mut self, protocol: &[u8]) -> Identity {
        Arc::make_mut(&mut self.0).alpn_protocols = vec![protocol.into()];
        self
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        let handshake = TlsAcceptor::from(self.0.clone()).accept(socket);
        Ok(Either::Right(Box::new(timeout(HANDSHAKE_WAIT, handshake).await??.into())))
    }

    /// The handshake happens at the first read.
    pub fn accept_blocking<S: io::Read + io::Write>(
        &self,
        socket: S,
    ) -> io::Result<StreamOwned<ServerConnection, S>> {
        let connection = ServerConnection::new(self.0.clone()).map_err(io::Error::other)?;
        Ok(StreamOwned::new(connection, socket))
    }
}

/// Takes a connection from another service.
pub async fn accept(socket: TcpStream) -> io::Result<Stream> {
    match services() {
        Some(services) => services.identity.accept(socket).await,
        None => Ok(Either::Left(socket)),
    }
}

/// Begins a connection to another service.
pub async fn connect(socket: TcpStream) -> io::Result<Stream> {
    let Some(services) = services() else { return Ok(Either::Left(socket)) };
    let handshake =
        TlsConnector::from(services.client.clone()).connect(Peer::Service.server_name(), socket);
    Ok(Either::Right(Box::new(timeout(HANDSHAKE_WAIT, handshake).await??.into())))
}

/// Checks a certificate in full, for the peer's name in place of the address that was dialled.
/// Without a peer, it checks only that the server has the certificate's key.
#[derive(Debug)]
struct AnyAddress(Option<(Arc<WebPkiServerVerifier>, Peer)>);

impl ServerCertVerifier for AnyAddress {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some((verifier, peer)) = &self.0 else { return Ok(ServerCertVerified::assertion()) };
        verifier.verify_server_cert(certificate, intermediates, &peer.server_name(), ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = provider().signature_verification_algorithms;
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = provider().signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
