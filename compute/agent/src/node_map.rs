//! The file from which a compute takes the addresses of its storage. The extension's `node_map.c`
//! maps it into memory, so every process has a new map as soon as [`replace`] returns.

use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Context;
use flint_proto::agent_api::Storage;
use flint_service::{ApiError, ApiResult};
use nix::fcntl::OFlag;

use crate::data_dir;

/// A sandbox shows this folder read-only.
pub const FOLDER: &str = "flint_sandbox";
pub const FILE: &str = "flint_sandbox/storage";
/// The file is one page, so that a write is whole even if the agent is killed.
const BYTES: usize = 4096;
const NODES_MAX: usize = 32;
const ADDRESS_BYTES_MAX: usize = 262;

pub fn encode(Storage { safekeepers, pageservers }: &Storage) -> ApiResult<Vec<u8>> {
    let lines = [
        Vec::from_iter(pageservers.iter().map(|it| &*it.pages)),
        Vec::from_iter(safekeepers.iter().map(|it| &*it.push)),
        Vec::from_iter(safekeepers.iter().map(|it| &*it.replication)),
    ];
    if lines.iter().any(|line| !(1..=NODES_MAX).contains(&line.len())) {
        return Err(ApiError::bad_request(format!(
            "a compute needs 1 to {NODES_MAX} page servers, and 1 to {NODES_MAX} safekeepers"
        )));
    }
    if let Some(address) = lines.iter().flatten().find(|it| !is_address(it)) {
        return Err(ApiError::bad_request(format!("the address {address:?} is not host:port")));
    }
    let text = format!("\n{}", lines.map(|line| line.join(",")).join("\n"));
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

/// Gives the compute that runs in `dir` a map from [`encode`].
pub fn replace(dir: &Path, map: &[u8]) -> anyhow::Result<()> {
    let write = || data_dir::open(dir, FILE, OFlag::O_WRONLY)?.write_all_at(map, 0);
    write().with_context(|| format!("cannot write its file {FILE}"))
}
