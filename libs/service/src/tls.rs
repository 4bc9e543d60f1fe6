//! TLS. A folder of certificates has `tls.crt`, `tls.key` and the authority's `ca.crt`.
//!
//! Between services it is on for a whole process or off. Every service shows a certificate for the
//! name `flint`, whatever its address, and clients prove who they are by a token, as without TLS.
//!
//! Agents and routers show another certificate, so that they cannot pose as storage and be sent its
//! token. That one also has an authority of its own, because a replica's libpq can check the
//! safekeeper's authority but not a name that differs from its address.
//!
//! Each handshake goes by the files as they last were in good order.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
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

use crate::certificate::{self, provider};
use crate::followed::{Followed, follow};
use crate::metrics::{Labels, Scrape};

pub const CERTIFICATE: &str = "tls.crt";
pub const KEY: &str = "tls.key";
pub const AUTHORITY: &str = "ca.crt";
/// The subfolder of the services' folder that has all that an agent needs.
pub const AGENT_FOLDER: &str = "agent";
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);

static SERVICES: OnceLock<Services> = OnceLock::new();
/// The files of certificates that the process uses.
static IDENTITIES: Mutex<BTreeMap<PathBuf, Identity>> = Mutex::new(BTreeMap::new());
static AUTHORITIES: Mutex<BTreeMap<PathBuf, Followed<Authorities>>> = Mutex::new(BTreeMap::new());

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

/// A server's certificate and key, which follow their folder.
#[derive(Clone)]
pub struct Identity(pub Followed<Pair>);

/// One certificate, with its key.
pub struct Pair {
    /// The certificate comes first.
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
    config: Arc<ServerConfig>,
}

/// The contents of a file of authorities.
#[derive(Debug)]
pub struct Authorities {
    pub all: Vec<CertificateDer<'static>>,
    verifier: Arc<WebPkiServerVerifier>,
}

/// The key of a certificate, for a process that signs on behalf of a server.
pub struct SigningKey(Arc<dyn rustls::sign::SigningKey>);

pub struct Services {
    pub folder: PathBuf,
    pub identity: Identity,
    pub authorities: Followed<Authorities>,
    pub client: Arc<ClientConfig>,
}

/// The folder that a flag names. An empty value means none, as Compose cannot unset a variable.
pub fn chosen(flag: &Option<String>) -> Option<&Path> {
    flag.as_deref().filter(|folder| !folder.is_empty()).map(Path::new)
}

/// Turns TLS between services on, for a process that shows the certificate of `own`. Call it before
/// any connection is made.
pub fn enable(folder: &Path, own: Peer) -> anyhow::Result<()> {
    let names = [CERTIFICATE, KEY, AUTHORITY, own.authority()];
    let identity = Identity::follow(folder, &names, move |folder| {
        let pair = Pair::read(folder, None)?;
        check_own(folder, &pair.chain, own).map(|()| pair)
    })?;
    authorities(&folder.join(own.authority()))?;
    let client = client(folder, Peer::Service)?.into();
    let authorities = authorities(&folder.join(AUTHORITY))?;
    SERVICES.get_or_init(|| Services { folder: folder.into(), identity, authorities, client });
    Ok(())
}

fn check_own(folder: &Path, chain: &[CertificateDer], own: Peer) -> anyhow::Result<()> {
    let path = folder.join(CERTIFICATE);
    let check = |file, peer: Peer| Authorities::read(&folder.join(file))?.check(chain, peer.name());
    if own == Peer::Agent {
        ensure!(
            [Peer::Service, Peer::Agent].iter().all(|it| check(AUTHORITY, *it).is_err()),
            "{} is from the services' authority, so with its key this host could pose as storage; \
             run `flint certificate` on the services' folder, and give agents only its subfolder \
             \"{AGENT_FOLDER}\" as --tls",
            path.display()
        );
    }
    let verdict = check(own.authority(), own);
    verdict.with_context(|| format!("the other services would refuse {}", path.display()))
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
    client_with(Verifier { authorities: Some(authorities(&authority)?), peer: Some(peer) })
}

/// The settings of an ordinary client, which wants a certificate for the address that it dials.
pub fn client_of_host(authority: &Path) -> anyhow::Result<ClientConfig> {
    client_with(Verifier { authorities: Some(authorities(authority)?), peer: None })
}

/// The settings of a client that accepts any certificate. The server must then prove itself in
/// another way, which is bound to the connection.
pub fn client_of_anyone() -> anyhow::Result<ClientConfig> {
    client_with(Verifier { authorities: None, peer: None })
}

fn client_with(verifier: Verifier) -> anyhow::Result<ClientConfig> {
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

fn authorities(file: &Path) -> anyhow::Result<Followed<Authorities>> {
    let (mut known, path) = (AUTHORITIES.lock(), file.to_owned());
    if !known.contains_key(file) {
        known.insert(file.into(), follow(vec![file.into()], move || Authorities::read(&path))?);
    }
    Ok(known[file].clone())
}

impl Authorities {
    pub fn read(file: &Path) -> anyhow::Result<Authorities> {
        let all = certificate::read_all(file)?;
        Authorities::new(all).with_context(|| format!("cannot use {}", file.display()))
    }

    pub fn new(all: Vec<CertificateDer<'static>>) -> anyhow::Result<Authorities> {
        let mut roots = RootCertStore::empty();
        all.iter().try_for_each(|it| roots.add(it.clone()))?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
        Ok(Authorities { all, verifier: verifier.build()? })
    }

    pub fn check(&self, chain: &[CertificateDer], name: &str) -> anyhow::Result<()> {
        let (name, now) = (name.try_into()?, UnixTime::now());
        self.verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], now)?;
        Ok(())
    }
}

pub(crate) fn measure(scrape: &mut Scrape) {
    let mut add = |file: &Path, all: &[CertificateDer]| {
        for it in all {
            let Some(expiry) = certificate::expiry(it) else { continue };
            let (file, fingerprint) = (file.display(), certificate::fingerprint(it));
            let labels: Labels = &[("file", &file), ("fingerprint", &fingerprint)];
            let help = "The Unix time at which a certificate that is in use expires";
            scrape.gauge("flint_certificate_expiry_seconds", help, labels, expiry as f64);
        }
    };
    IDENTITIES.lock().iter().for_each(|(file, it)| add(file, &it.current().chain));
    AUTHORITIES.lock().iter().for_each(|(file, it)| add(file, &it.borrow().all));
}

pub fn services() -> Option<&'static Services> {
    SERVICES.get()
}

pub fn service_identity() -> Option<Identity> {
    services().map(|services| services.identity.clone())
}

impl SigningKey {
    pub fn from_der(bytes: Vec<u8>) -> anyhow::Result<SigningKey> {
        let key = bytes.try_into().map_err(anyhow::Error::msg)?;
        Ok(SigningKey(provider().key_provider.load_private_key(key)?))
    }

    /// `scheme` is the number of a signature scheme in TLS.
    pub fn sign(&self, scheme: u16, message: &[u8]) -> anyhow::Result<Vec<u8>> {
        let signer = self.0.choose_scheme(&[scheme.into()]);
        let unfit = || format!("the key cannot be used with signature scheme {scheme:#06x}");
        Ok(signer.with_context(unfit)?.sign(message)?)
    }
}

impl Pair {
    fn read(folder: &Path, protocol: Option<&[u8]>) -> anyhow::Result<Pair> {
        let chain = certificate::read_all(&folder.join(CERTIFICATE))?;
        let key = certificate::read_key(&folder.join(KEY), &chain)?;
        let both = CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider())?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(both)));
        // A ticket would make a compute's idle socket readable.
        config.send_tls13_tickets = 0;
        config.alpn_protocols = Vec::from_iter(protocol.map(Vec::from));
        Ok(Pair { chain, key, config: config.into() })
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        let handshake = TlsAcceptor::from(self.config.clone()).accept(socket);
        Ok(Either::Right(Box::new(timeout(HANDSHAKE_WAIT, handshake).await??.into())))
    }
}

impl Identity {
    pub fn load(folder: &Path) -> anyhow::Result<Identity> {
        Identity::follow(folder, &[CERTIFICATE, KEY], |folder| Pair::read(folder, None))
    }

    /// For a server that offers this protocol by ALPN.
    pub fn load_for(folder: &Path, protocol: &'static [u8]) -> anyhow::Result<Identity> {
        Identity::follow(folder, &[CERTIFICATE, KEY], |folder| Pair::read(folder, Some(protocol)))
    }

    fn follow(
        folder: &Path,
        names: &[&str],
        read: impl Fn(&Path) -> anyhow::Result<Pair> + Send + 'static,
    ) -> anyhow::Result<Identity> {
        let (files, own) = (names.iter().map(|it| folder.join(it)).collect(), folder.to_owned());
        let identity = Identity(follow(files, move || read(&own))?);
        IDENTITIES.lock().insert(folder.join(CERTIFICATE), identity.clone());
        // A server does not need its authority, but its clients fail when that expires.
        authorities(&folder.join(AUTHORITY)).ok();
        Ok(identity)
    }

    pub fn current(&self) -> Arc<Pair> {
        self.0.borrow().clone()
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        self.current().accept(socket).await
    }

    /// The handshake happens at the first read.
    pub fn accept_blocking<S: io::Read + io::Write>(
        &self,
        socket: S,
    ) -> io::Result<StreamOwned<ServerConnection, S>> {
        let connection = ServerConnection::new(self.current().config.clone());
        Ok(StreamOwned::new(connection.map_err(io::Error::other)?, socket))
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

/// Begins a connection to a server outside Flint. With `authorities`, in PEM format, its certificate
/// must be from one of them and for `host`.
pub async fn connect_to_host(
    socket: TcpStream,
    host: &str,
    authorities: Option<&str>,
) -> anyhow::Result<Stream> {
    let read = |pem: &str| {
        let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
        anyhow::Ok(tokio::sync::watch::channel(Arc::new(Authorities::new(all)?)).1)
    };
    let config =
        client_with(Verifier { authorities: authorities.map(read).transpose()?, peer: None })?;
    let handshake =
        TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, socket);
    Ok(Either::Right(Box::new(handshake.await?.into())))
}

/// Makes a handshake with a server of any certificate, and returns the certificates that it shows.
pub async fn shown_by(
    socket: TcpStream,
    protocol: &[u8],
) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let (mut config, name) = (client_of_anyone()?, socket.peer_addr()?.ip().into());
    config.alpn_protocols = vec![protocol.into()];
    let mut stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
    tokio::io::AsyncWriteExt::shutdown(&mut stream).await?;
    Ok(stream.get_ref().1.peer_certificates().unwrap_or_default().into())
}

#[derive(Debug)]
struct Verifier {
    /// Without these, it checks only that the server has the certificate's key.
    authorities: Option<Followed<Authorities>>,
    /// The certificate must be for this one's name, in place of the address that was dialled.
    peer: Option<Peer>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        dialled: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(known) = &self.authorities else { return Ok(ServerCertVerified::assertion()) };
        let name = self.peer.map_or_else(|| dialled.to_owned(), Peer::server_name);
        let verifier = known.borrow().verifier.clone();
        verifier.verify_server_cert(certificate, intermediates, &name, ocsp, now)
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
