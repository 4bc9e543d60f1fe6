//! The file from which a compute takes the addresses of its storage. The extension's `node_map.c`
//! maps it into memory, so every process has a new map as soon as [`replace`] returns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Context;
use flint_proto::agent_api::Storage;
use flint_service::{ApiError, ApiResult, names};
use nix::fcntl::OFlag;

use crate::data_dir;

/// A sandbox shows this folder read-only.
pub const FOLDER: &str = "flint_sandbox";
pub const FILE: &str = "flint_sandbox/storage";
/// The file is one page, so that a write is whole even if the agent is killed.
const BYTES: usize = 4096;
const NODES_MAX: usize = 32;
const ADDRESS_BYTES_MAX: usize = 262;
const IPS_MAX: usize = 4;
/// The extension and libpq find that this is no IP address, and go on to the next server.
const NO_IP: &str = "unresolved";

/// The IP addresses of host names.
pub type Lookups = BTreeMap<String, Vec<IpAddr>>;

fn lines(Storage { safekeepers, pageservers }: &Storage) -> [Vec<&str>; 3] {
    [
        Vec::from_iter(pageservers.iter().map(|it| &*it.pages)),
        Vec::from_iter(safekeepers.iter().map(|it| &*it.push)),
        Vec::from_iter(safekeepers.iter().map(|it| &*it.replication)),
    ]
}

pub fn host_names(storage: &Storage) -> BTreeSet<&str> {
    lines(storage).into_iter().flatten().filter_map(|it| Some(names::split(it)?.0)).collect()
}

/// Returns `None` if the address has no name.
fn resolved(address: &str, lookups: &Lookups) -> Option<Vec<SocketAddr>> {
    let (host, port) = names::split(address)?;
    let ips = lookups.get(host).into_iter().flatten().take(IPS_MAX);
    Some(ips.map(|it| SocketAddr::new(*it, port)).collect())
}

/// Where a compute with this map connects to.
pub fn destinations(storage: &Storage, lookups: &Lookups) -> Vec<SocketAddr> {
    let all = lines(storage).into_iter().flatten();
    all.flat_map(|it| resolved(it, lookups).unwrap_or_else(|| Vec::from_iter(it.parse()))).collect()
}

/// The address and then its IP addresses.
fn entry(address: &str, lookups: &Lookups) -> String {
    let ips = match resolved(address, lookups) {
        None => address.rsplit_once(':').unwrap_or_default().0.replace(['[', ']'], ""),
        Some(found) if found.is_empty() => NO_IP.into(),
        Some(found) => Vec::from_iter(found.iter().map(|it| it.ip().to_string())).join(" "),
    };
    format!("{address} {ips}")
}

pub fn encode(storage: &Storage, lookups: &Lookups) -> ApiResult<Vec<u8>> {
    let lines = lines(storage);
    if lines.iter().any(|line| !(1..=NODES_MAX).contains(&line.len())) {
        return Err(ApiError::bad_request(format!(
            "a compute needs 1 to {NODES_MAX} page servers, and 1 to {NODES_MAX} safekeepers"
        )));
    }
    if let Some(address) = lines.iter().flatten().find(|it| !is_address(it)) {
        return Err(ApiError::bad_request(format!("the address {address:?} is not host:port")));
    }
    let lines =
        lines.map(|line| Vec::from_iter(line.iter().map(|it| entry(it, lookups))).join(","));
    let text = format!("\n{}", lines.join("\n"));
    let mut bytes = format!("{:08x}{text}", crc32c::crc32c(text.as_bytes())).into_bytes();
    if bytes.len() >= BYTES {
        let message = format!("the addresses of a compute's storage may have {BYTES} bytes in all");
        return Err(ApiError::bad_request(message));
    }
    bytes.resize(BYTES, 0);
    Ok(bytes)
}

fn is_address(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || ".-_:%[]".contains(it);
    let (host, port) = text.rsplit_once(':').unwrap_or_default();
    let is_host = !host.is_empty() && host.chars().all(is_plain);
    is_host && port.parse::<u16>().is_ok() && text.len() <= ADDRESS_BYTES_MAX
}

/// The IP addresses in the map of the compute that runs in `dir`.
pub fn lookups_in(dir: &Path) -> Lookups {
    let (map, _) = data_dir::get(dir, FILE, BYTES as u64).unwrap_or_default();
    let named = |entry: &str| {
        let (address, ips) = entry.split_once(' ')?;
        let ips = ips.split(' ').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        Some((names::split(address)?.0.to_owned(), ips))
    };
    String::from_utf8_lossy(&map).split([',', '\n', '\0']).filter_map(named).collect()
}

/// Gives the compute that runs in `dir` a map from [`encode`].
pub fn replace(dir: &Path, map: &[u8]) -> anyhow::Result<()> {
    let write = || data_dir::open(dir, FILE, OFlag::O_WRONLY)?.write_all_at(map, 0);
    write().with_context(|| format!("cannot write its file {FILE}"))
}
