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
mod election;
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
mod membership;
mod moves;
mod network;
mod offload;
mod peer;
mod peer_port;
mod push;
mod raft;
mod reader;
mod regroup;
mod replication;
mod revoked;
mod roster;
mod scrub;
mod seats;
mod segments;
mod shares;
mod silence;
#[cfg(test)]
mod simulation;
mod slots;
mod snapshot;
mod space;
mod standbys;
#[cfg(test)]
mod testing;
mod transfer;
mod usage;
mod vigil;

use std::collections::{BTreeMap, BTreeSet};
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
use crate::member::{Limits, Member, Place};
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
    /// The address at which the other members reach this one [default: its own --member, or --listen-raft]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    advertise_raft: Option<String>,
    /// With an empty data directory, wait to be added to a group instead of founding one
    #[arg(long)]
    join: bool,
    /// Each member of a new group, this one included; none makes a group of one. Later it only overrides stored addresses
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
    /// The name of its group
    #[arg(long, default_value = DEFAULT_GROUP)]
    group: Name,
    #[command(flatten)]
    registration: RegistrationSettings,
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    membership::is_address(text).then(|| text.to_owned()).ok_or("write it like 10.0.0.1:7103")
}

fn parse_member(text: &str) -> Result<(MemberId, String), &'static str> {
    let parse = || {
        let (id, address) = text.split_once('=')?;
        Some((id.parse().ok()?, parse_address(address).ok()?))
    };
    parse().ok_or("write a member like 2=127.0.0.1:7103")
}

/// `readers` is the runtime for the work that reads WAL, which no commit waits for, and `pulses`
/// the one that shows the followers that their leader is alive.
async fn run(settings: Settings, readers: Handle, pulses: Handle) -> anyhow::Result<()> {
    let shutdown = flint_service::shutdown_signal()?;
    let Settings { dir, id, .. } = settings;
    let given = BTreeMap::from_iter(settings.member.iter().cloned());
    ensure!(given.len() == settings.member.len(), "--member gives an id twice");
    let is_listed = given.is_empty() || given.contains_key(&id);
    ensure!(is_listed || settings.join, "--member lacks this member, {id}");
    let founders = given.keys().copied().chain([id]).filter(|_| !settings.join);
    let founders = BTreeSet::from_iter(founders);
    let token = Token::load_or_create(&settings.token_file)?;
    let http_port = bind(&settings.listen_http).await?;
    let push_port = bind(&settings.listen_push).await?;
    let replication_port = bind(&settings.listen_replication).await?.into_std()?;
    let raft_port = bind(&settings.listen_raft).await?;
    let address = |local| settings.registration.address(local);
    let (push, replication) =
        (address(push_port.local_addr()?)?, address(replication_port.local_addr()?)?);
    let group_name = settings.group;
    let kind = NodeKind::Safekeeper { id: Some(id), group: group_name.clone(), push, replication };
    let raft_address = match settings.advertise_raft.or(given.get(&id).cloned()) {
        Some(advertised) => advertised,
        None if raft_port.local_addr()?.ip().is_unspecified() => address(raft_port.local_addr()?)?,
        None => settings.listen_raft,
    };
    let place = Place { id, address: raft_address, group_name, given, founders: &founders };
    let node = Registration {
        founders: founders.iter().copied().collect(),
        ..Registration::new(address(http_port.local_addr()?)?, kind)
    };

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
    let member = Member::start(&dir, place, limits, objects, token, shutdown.clone()).await?;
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
    readers.spawn(space::watch(member.clone(), dir.clone(), reserve_bytes));
    readers.spawn(scrub::run(member.clone()));

    let controllers = settings.registration.controllers(&dir)?;
    settings.registration.start(&dir, settings.token_file, node)?;
    let mut servers = JoinSet::new();
    servers.spawn(http::serve(http_port, routes, member.clone(), shutdown));
    servers.spawn(push::serve(member.clone(), push_port, readers.clone()));
    let serving = member.clone();
    let replication = async {
        replication::serve(serving, controllers, TcpListener::from_std(replication_port)?).await
    };
    servers.spawn_on(replication, &readers);
    servers.spawn(peer_port::serve(member.clone(), raft_port));
    let serving = async {
        while let Some(result) = servers.join_next().await {
            result??;
        }
        anyhow::Ok(())
    };
    let taking_part = async {
        let joined = joining::join(&member, &founders);
        let following = vigil::follow_members(&member, &pulses);
        tokio::try_join!(biased; following, joined, vigil::watch_for_removal(&member))
    };
    // The clock is a task beside Raft's, so that whatever stalls Raft's thread stops it too.
    let timed = member.clone();
    tokio::spawn(async move { vigil::keep_time(&timed).await });
    tokio::select! {
        Err(error) = taking_part => return Err(error),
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
    let [readers, pulses] = ["readers", "pulses"].map(|name| {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build();
        runtime.expect("a thread can be started")
    });
    // A commit passes through five tasks, and with one worker none of those steps wakes a
    // thread. The log has a thread of its own, and bulk work leaves the worker.
    let code = flint_service::run(Builder::new_multi_thread().worker_threads(1), async {
        lock = Some(DirLock::acquire(&settings.dir)?);
        flint_service::term::keep_in(&settings.dir)?;
        run(settings, readers.handle().clone(), pulses.handle().clone()).await
    });
    pulses.shutdown_background();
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
