//! The safekeeper: one member of the Raft group that keeps every branch's WAL.

mod admission;
mod allowance;
mod api;
mod archive;
mod branch;
mod checksums;
mod compaction;
mod deferred;
mod disk;
mod feedback;
mod fresh;
mod handle;
mod joining;
mod listen;
mod lobby;
mod log;
mod lull;
mod machine;
mod member;
mod network;
mod offload;
mod peer;
mod peer_port;
mod push;
mod raft;
mod reader;
mod replication;
mod scrub;
mod seats;
mod segments;
mod shares;
mod slots;
mod snapshot;
mod space;
mod standbys;
#[cfg(test)]
mod testing;
mod transfer;
mod usage;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use flint_client::RegistrationSettings;
use flint_host::{DirLock, SpaceSettings};
use flint_objects::{ObjectSettings, Objects};
use flint_proto::agent_api::Name;
use flint_proto::node_api::{DEFAULT_GROUP, NodeKind, Registration};
use flint_service::{Token, bind, http};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;

use crate::allowance::Allowances;
use crate::listen::ClientPorts;
use crate::member::{Limits, Member};
use crate::offload::{OffloadSettings, Offloader};
use crate::raft::MemberId;

/// A refused tenant's allowance takes no more than this part of the disk's reserve.
const ALLOWANCES_IN_RESERVE: u64 = 8;
const READERS_STOP_WAIT: Duration = Duration::from_secs(5);

/// Keeps Flint's WAL on a majority of a group's disks, and serves it.
#[derive(clap::Parser)]
#[command(version)]
struct Settings {
    /// The data directory
    #[arg(long)]
    dir: PathBuf,
    /// The file with the storage token; generated if it is missing
    #[arg(long)]
    token_file: PathBuf,
    /// This member's id in its group
    #[arg(long, default_value_t = 1)]
    id: MemberId,
    /// The address of the HTTP API
    #[arg(long, default_value = "127.0.0.1:7100")]
    listen_http: String,
    /// The address to which primaries push WAL
    #[arg(long, default_value = "127.0.0.1:7101")]
    listen_push: String,
    /// The address from which readers stream WAL
    #[arg(long, default_value = "127.0.0.1:7102")]
    listen_replication: String,
    /// The address for the other members
    #[arg(long, default_value = "127.0.0.1:7103")]
    listen_raft: String,
    /// Each member of the group, this one included; none makes a group of one
    #[arg(long, value_name = "ID=RAFT_ADDRESS", value_parser = parse_member)]
    member: Vec<(MemberId, String)>,
    /// Megabytes of Raft log between snapshots; as much again is kept for members that are behind, and up to five times as much while it holds bulk WAL
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=256))]
    log_megabytes: u16,
    /// Megabytes of each branch's newest WAL that stay on disk although the object store has them
    #[arg(long, default_value_t = 64)]
    keep_megabytes: u32,
    /// The time between uploads of a segment that is not full, which bounds what is lost with every disk
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u8).range(1..=60))]
    offload_seconds: u8,
    /// The time without a primary after which a branch's WAL is kept only in the object store
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    idle_wal_seconds: u32,
    #[command(flatten)]
    space: SpaceSettings,
    /// Megabytes of WAL that each of a tenant's primaries, up to eight, may still send once writes are refused, before they get only a trickle
    #[arg(long, default_value_t = 160, value_parser = clap::value_parser!(u32).range(1..))]
    allowance_megabytes: u32,
    /// The most connections that one tenant may have to the push port, and to the replication port
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    tenant_connections: u32,
    #[command(flatten)]
    objects: ObjectSettings,
    /// The name of its group, as it registers
    #[arg(long, default_value = DEFAULT_GROUP)]
    group: Name,
    #[command(flatten)]
    registration: RegistrationSettings,
}

fn parse_member(text: &str) -> Result<(MemberId, String), &'static str> {
    let parse = || {
        let (id, address) = text.split_once('=')?;
        address.rsplit_once(':')?.1.parse::<u16>().ok()?;
        Some((id.parse().ok()?, address.to_owned()))
    };
    parse().ok_or("write a member like 2=127.0.0.1:7103")
}

/// `readers` is the runtime for the work that reads WAL, which no commit waits for.
async fn run(settings: Settings, readers: Handle) -> anyhow::Result<()> {
    let shutdown = flint_service::shutdown_signal()?;
    let Settings { dir, id, .. } = settings;
    let mut others: BTreeMap<_, _> = settings.member.iter().cloned().collect();
    ensure!(others.len() == settings.member.len(), "--member gives an id twice");
    ensure!(others.is_empty() || others.remove(&id).is_some(), "--member lacks this member, {id}");
    let token = Token::load_or_create(&settings.token_file)?;
    let http_port = bind(&settings.listen_http).await?;
    let push_port = bind(&settings.listen_push).await?;
    let replication_port = bind(&settings.listen_replication).await?.into_std()?;
    let raft_port = bind(&settings.listen_raft).await?;
    let address = |local| settings.registration.address(local);
    let (push, replication) =
        (address(push_port.local_addr()?)?, address(replication_port.local_addr()?)?);
    let kind = NodeKind::Safekeeper { id: Some(id), group: settings.group, push, replication };
    let founders = others.keys().copied().chain([id]).collect();
    let node =
        Registration { founders, ..Registration::new(address(http_port.local_addr()?)?, kind) };

    let log_bytes = usize::from(settings.log_megabytes) << 20;
    let reserve_bytes = settings.space.reserve_bytes();
    let allowance = u64::from(settings.allowance_megabytes) << 20;
    // Another member may have a reserve although this one has none.
    let on_own_disk = (reserve_bytes / ALLOWANCES_IN_RESERVE).clamp(1 << 20, allowance);
    let (ports, allowances) =
        (ClientPorts::new(settings.tenant_connections), Allowances::new(allowance, on_own_disk));
    let limits = Limits { log_bytes, ports, allowances };
    let objects = Objects::open(&settings.objects.object_store, !dir.join("log").exists())?;
    disk::SHUTDOWN.get_or_init(|| shutdown.clone());
    let member = Member::start(&dir, id, others, limits, objects, token, shutdown.clone()).await?;
    let offload_settings = OffloadSettings {
        keep_bytes: u64::from(settings.keep_megabytes) << 20,
        tail_interval: Duration::from_secs(settings.offload_seconds.into()),
        idle_wait: Duration::from_secs(settings.idle_wal_seconds.into()),
    };
    let offloader = Offloader::new(member.sources.clone());
    let offloading =
        readers.spawn(offload::run(member.clone(), offloader.clone(), offload_settings));
    let routes = api::routes(member.clone(), offloader.clone());
    readers.spawn(member.clone().keep_in_touch());
    readers.spawn(space::watch(member.clone(), dir, reserve_bytes));
    readers.spawn(scrub::run(member.clone()));

    settings.registration.start(settings.token_file, node)?;
    let mut servers = JoinSet::new();
    servers.spawn(http::serve(http_port, routes, member.clone(), shutdown));
    servers.spawn(push::serve(member.clone(), push_port, readers.clone()));
    let serving = member.clone();
    let replication =
        async { replication::serve(serving, TcpListener::from_std(replication_port)?).await };
    servers.spawn_on(replication, &readers);
    servers.spawn(peer_port::serve(member.clone(), raft_port));
    let serving = async {
        while let Some(result) = servers.join_next().await {
            result??;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        error = joining::run(&member) => return Err(error),
        result = serving => result?,
    }
    member.raft.shutdown().await?;
    offloading.abort();
    offload::last_round(&offloader).await;
    Ok(())
}

/// Gives the same bytes to every decoder of what arrives on a safekeeper's own ports, for fuzzing.
#[doc(hidden)]
pub fn decode_as_every_message(bytes: &[u8]) {
    peer::decode_as_every_message(bytes);
    replication::decode_as_every_message(bytes);
}

pub fn main() -> ExitCode {
    // openraft warns of routine events, such as a member that is down. What stops it is reported.
    let settings: Settings = flint_service::prepare("info,openraft=off");
    // The lock is held until the runtime, and so every writer, has stopped.
    let mut lock = None;
    let mut readers = Builder::new_multi_thread();
    let readers = readers.worker_threads(1).thread_name("readers").enable_all().build();
    let readers = readers.expect("a thread can be started");
    // A commit passes through five tasks, and with one worker none of those steps wakes a
    // thread. The log has a thread of its own, and bulk work leaves the worker.
    let code = flint_service::run(Builder::new_multi_thread().worker_threads(1), async {
        lock = Some(DirLock::acquire(&settings.dir)?);
        flint_service::term::keep_in(&settings.dir)?;
        run(settings, readers.handle().clone()).await
    });
    readers.shutdown_timeout(READERS_STOP_WAIT);
    code
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::repeatable(5000))]

        #[test]
        fn no_message_makes_a_decoder_panic(
            bytes in prop::collection::vec(prop_oneof![3 => 0..5u8, 1 => any::<u8>()], 0..200),
        ) {
            super::decode_as_every_message(&bytes);
        }
    }
}
