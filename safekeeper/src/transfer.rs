//! Sends a snapshot to a member that is behind the kept log.
//!
//! The leader offers the manifest, the follower names the WAL that it lacks, the
//! leader sends that, and the follower answers once the snapshot is installed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flint_pg::Lsn;
use openraft::raft::SnapshotResponse;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::checksums::{CHUNK_BYTES, Verdict, chunk_start};
use crate::machine::{Raft, Snapshot, to_snapshot};
use crate::peer::{ANSWER_WAIT, Connection, MissingWal, PeerError};
use crate::raft::{MemberId, Types, Vote};
use crate::reader::WalSources;
use crate::segments::by_segment;
use crate::snapshot::{IncomingWal, Manifest};

/// Before it answers, a follower applies what it has queued, or syncs every segment it moved.
const INSTALL_WAIT: Duration = Duration::from_secs(120);

pub async fn send(
    mut connection: Connection,
    to: MemberId,
    sources: &WalSources,
    vote: Vote,
    snapshot: Snapshot,
) -> Result<SnapshotResponse<Types>, PeerError> {
    let manifest = Manifest { meta: snapshot.meta, branches: snapshot.snapshot.branches };
    connection.send(&(vote, &manifest)).await?;
    for (id, range) in connection.receive::<MissingWal>(INSTALL_WAIT).await? {
        let (handle, mut start) = (sources.handles.get(id), range.start);
        let settled = handle.as_ref().map_or(Lsn::ZERO, |handle| handle.position.borrow().end);
        let mut reader = handle.map(|handle| sources.reader(id, handle));
        while start < range.end {
            let end = range.end.min(chunk_start(start) + CHUNK_BYTES);
            let split = settled.clamp(start, end);
            let read = async {
                let mut wal = match &mut reader {
                    Some(reader) => Vec::from(reader.read_all(start..split).await?),
                    None => Vec::new(),
                };
                wal.resize((end - start) as usize, 0);
                let rest = &mut wal[(split - start) as usize..];
                block_in_place(|| sources.segments.reader(id).read(split, rest))?;
                anyhow::Ok(Bytes::from(wal))
            };
            let wal = read.await.map_err(|error| {
                if sources.handles.get(id).is_some() {
                    tracing::error!("cannot send a snapshot to member {to}: {error:#}");
                }
                PeerError::Closed
            })?;
            connection.send(&wal).await?;
            start = end;
        }
    }
    connection.receive(INSTALL_WAIT).await
}

/// `folder` takes the WAL that arrives, and its lock admits one transfer at a time.
pub async fn receive(
    raft: &Raft,
    folder: Arc<Mutex<PathBuf>>,
    connection: &mut Connection,
) -> Result<(), PeerError> {
    let (vote, manifest): (Vote, Manifest) = connection.receive(ANSWER_WAIT).await?;
    let folder = folder.try_lock_owned();
    let folder = folder.map_err(|_| PeerError::Busy("another snapshot is on its way".into()))?;
    let incoming = block_in_place(|| IncomingWal::begin(folder))?;

    // This member's ends only grow, so what it lacks at the install is within what it lacks now.
    let own = raft.with_state_machine(|own| Box::pin(async { own.state.branches.clone() }));
    let own = own.await.map_err(PeerError::stopping)?;
    let wanted: MissingWal =
        manifest.branches.iter().map(|(id, new)| (id, new.since(own.existing(id)))).collect();
    connection.send(&wanted).await?;

    let mut total = 0;
    for ((id, range), (_, new)) in wanted.into_iter().zip(manifest.branches.iter()) {
        total += range.end.saturating_sub(range.start);
        let mut writer = incoming.segments.writer();
        let (mut position, mut synced) = (range.start, range.start);
        while position < range.end {
            let wal: Bytes = connection.receive(ANSWER_WAIT).await?;
            block_in_place(|| {
                match new.sums().verify(position, &wal) {
                    Verdict::Sound => {}
                    // Only a newer snapshot can tell damage from a later epoch's bytes.
                    Verdict::Changed => {
                        return Err(PeerError::Busy("the partial record has changed".into()));
                    }
                    Verdict::Damaged => {
                        let why = format!("the WAL of branch {id} at {position} came damaged");
                        tracing::error!("{why}");
                        return Err(PeerError::Refused(why));
                    }
                }
                writer.write(id, position, &wal)?;
                position += wal.len() as u64;
                // Each segment is synced now, to shorten the install, which holds up the log.
                if position >= range.end || by_segment(synced..position).count() > 1 {
                    incoming.segments.sync(id, synced..position)?;
                    synced = position;
                }
                Ok::<_, PeerError>(())
            })?;
        }
    }

    let snapshot = to_snapshot(manifest, Some(incoming));
    let response = raft.install_full_snapshot(vote, snapshot).await.map_err(PeerError::stopping)?;
    tracing::info!("received a snapshot with {total} bytes of WAL");
    connection.send(&response).await
}
