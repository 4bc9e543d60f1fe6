//! The calls that make and name sockets. The guard copies the address, judges its copy, and makes
//! the call itself on the caller's socket. Data then flows without it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use flint_proto::outbound::NetworkPolicy;
use nix::errno::Errno;
use nix::libc;
use socket2::{SockAddr, SockAddrStorage, Socket};

use crate::call::{Call, Outcome};

const NAME_SERVER_WAIT: Duration = Duration::from_secs(5);
const SOCKET_TYPE_BITS: i32 = 0xf;

/// Allows only TCP, and Unix sockets that must connect. The others can send to any address.
pub fn socket(call: &Call) -> io::Result<Outcome> {
    let [family, kind, protocol, ..] = call.arguments().map(|it| it as i32);
    match (family, kind & SOCKET_TYPE_BITS, protocol) {
        (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET, 0)
        | (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
            Ok(Outcome::Proceed)
        }
        _ => Err(Errno::EACCES.into()),
    }
}

pub fn connect(call: &Call, policy: &Path) -> io::Result<Outcome> {
    let (address, socket) = (address_of(call)?, Socket::from(call.descriptor()?));
    if let Some(peer) = address.as_socket() {
        let policy = load(policy)?;
        if policy.is_name_server(peer) {
            // Over TCP, the C library would wait for a silent name server without end.
            socket.set_write_timeout(Some(NAME_SERVER_WAIT))?;
            socket.set_read_timeout(Some(NAME_SERVER_WAIT))?;
        } else if !policy.opens(peer) && !is_named(&policy, peer) {
            eprintln!(
                "LOG:  the sandbox refused a connection to {peer}; an operator can allow a \
                 destination with \"flint tenant set --allow-outbound\""
            );
            return Err(Errno::EACCES.into());
        }
    }
    socket.connect(&address).map(|()| Outcome::Done)
}

/// The names are looked up side by side. That of a service which is down can take seconds to fail,
/// and must not delay a connection to another.
fn is_named(policy: &NetworkPolicy, peer: SocketAddr) -> bool {
    let (sender, verdicts) = mpsc::sync_channel(0);
    for rule in policy.names_for(peer) {
        let (rule, sender) = (rule.clone(), sender.clone());
        thread::Builder::new().spawn(move || sender.send(rule.allows(peer, resolve))).ok();
    }
    drop(sender);
    verdicts.iter().any(|is_allowed| is_allowed)
}

pub fn bind(call: &Call, policy: &Path) -> io::Result<Outcome> {
    let address = address_of(call)?;
    require_own(&address, policy)?;
    Socket::from(call.descriptor()?).bind(&address).map(|()| Outcome::Done)
}

/// A socket that is not bound would get a port here.
pub fn listen(call: &Call, policy: &Path) -> io::Result<Outcome> {
    let socket = Socket::from(call.descriptor()?);
    require_own(&socket.local_addr()?, policy)?;
    socket.listen(call.arguments()[1] as i32).map(|()| Outcome::Done)
}

fn require_own(address: &SockAddr, policy: &Path) -> io::Result<()> {
    match address.as_socket() {
        Some(address) if Some(address) != load(policy)?.listen => Err(Errno::EACCES.into()),
        _ => Ok(()),
    }
}

/// Returns an IP address or a path. The guard looks up a path among the sandbox's own files. An
/// abstract name is refused, because the whole host shares those.
fn address_of(call: &Call) -> io::Result<SockAddr> {
    let [_, pointer, length, ..] = call.arguments();
    let (mut storage, length) = (SockAddrStorage::zeroed(), length as u32);
    // SAFETY: any bytes are a valid `sockaddr_storage`, and the array is exactly as large.
    let bytes = unsafe { storage.view_as::<[u8; size_of::<libc::sockaddr_storage>()]>() };
    call.read(pointer, bytes.get_mut(..length as usize).ok_or(Errno::EINVAL)?)?;
    let has_path = length > 2 && bytes[2] != 0;
    // SAFETY: the storage is initialised, and at least `length` bytes long.
    let address = unsafe { SockAddr::new(storage, length) };
    match address.as_socket().is_some() || (address.is_unix() && has_path) {
        true => Ok(address),
        false => Err(Errno::EACCES.into()),
    }
}

/// The agent replaces the file when the rules change.
fn load(policy: &Path) -> io::Result<NetworkPolicy> {
    Ok(serde_json::from_slice(&std::fs::read(policy)?)?)
}

fn resolve(name: &str) -> Vec<IpAddr> {
    (name, 0).to_socket_addrs().into_iter().flatten().map(|it| it.ip()).collect()
}
