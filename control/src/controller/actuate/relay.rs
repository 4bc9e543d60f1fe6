//! Copying a stock primary's WAL to the branch that follows it.
//!
//! The relay is that branch's primary as far as the safekeepers know. It keeps no state: each
//! connection begins a new epoch at the branch's end. The source is told only of whole records that
//! a quorum has, so its slot keeps all that a later connection can ask for.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use flint_control::upstream::{Connection, Streamed};
use flint_pg::Lsn;
use flint_pg::wal::ForeignDecoder;
use flint_proto::frame::Hello;
use flint_proto::push::{
    APPEND_BYTES_MAX, Append, FullDisk, Push, PushProgress, UNACKED_BYTES_MAX,
};
use flint_proto::{BranchId, TenantId};
use tokio::sync::watch;

use super::Fleet;
use super::locks::Lock;
use crate::clients::{push, source};
use crate::model::SourceLogin;

const TICK: Duration = Duration::from_millis(200);
/// The source is asked for a reply after a tenth of this.
const SILENCE_MAX: Duration = Duration::from_secs(10);
/// The same as the default of `flint.max_ingest_lag`.
const INGEST_LAG_MAX: u64 = 128 << 20;

/// Runs until a connection fails. A branch has no row while it is being imported, and no slot either,
/// because the import holds the WAL with one of its own.
pub async fn run(
    fleet: &Fleet,
    ids @ (tenant, branch): (TenantId, BranchId),
    source: &SourceLogin,
    has_row: bool,
) -> Result<Infallible> {
    let storage = &fleet.storage;
    let status = storage.known_status(branch).await?;
    let end = storage.position(ids, status.end_lsn, None).await?;
    let check_follows = || {
        let follows = fleet.store.branch_by_id(branch)?.is_some_and(|it| it.source.is_some());
        ensure!(follows || !has_row, "it has been cut over");
        Ok(())
    };
    // After a cutover, the branch's end is one that the source never had.
    check_follows()?;
    let mut connection = source::replicate(source, end.system_id).await?.0;
    let through = if has_row { format!("SLOT {}", source.slot) } else { String::new() };
    let start = format!("START_REPLICATION {through} {} TIMELINE {}", end.lsn, source.timeline);
    connection.query(&start).await?;

    let epoch = {
        // A cutover is recorded under this lock, so the relay never fences a real primary.
        let _lock =
            if has_row { Some(fleet.locks.lock(Lock::Primary(branch)).await?) } else { None };
        check_follows()?;
        storage.fence(branch, status.epoch).await?
    };
    let hello = Hello { tenant, branch, epoch, token: fleet.storage_token.expose().into() };
    let addresses =
        Vec::from_iter(fleet.layout().safekeepers(branch).into_iter().map(|it| it.push));
    let (sender, receiver, first) = push::connect(&addresses, &hello).await?;
    ensure!(first.accepted == end.lsn, "the last connection's WAL was still arriving");

    let (progress, heard) = watch::channel(first);
    let copy = Copy::new(end.lsn, end.last_record, end.system_id);
    let note = |state| drop(fleet.relays.lock().insert(branch, state));
    tokio::select! {
        end = receiver.forward(progress) => end,
        end = pump(copy, connection, sender, heard, note) => end,
    }
}

async fn pump(
    mut copy: Copy,
    mut source: Connection,
    mut safekeeper: push::Sender,
    mut heard: watch::Receiver<PushProgress>,
    note: impl Fn(Result<u64, String>),
) -> Result<Infallible> {
    let (mut ticks, mut last_news) = (tokio::time::interval(TICK), Instant::now());
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let progress = *heard.borrow_and_update();
        if copy.confirm(progress.accepted) {
            source.report(copy.durable, progress.feedback, false).await?;
        }
        while let Some(append) = copy.next_append(&progress) {
            safekeeper.send(Push::Append(append)).await?;
        }
        // The rest of the WAL waits on the source.
        if !copy.unsent.is_empty() {
            last_news = Instant::now();
        }
        tokio::select! {
            streamed = source.next_streamed(), if copy.unsent.is_empty() => {
                copy.take(streamed?)?;
                last_news = Instant::now();
            }
            _ = heard.changed() => {}
            _ = ticks.tick() => {
                let silence = last_news.elapsed();
                ensure!(silence < SILENCE_MAX, "the source has gone silent");
                source.report(copy.durable, progress.feedback, silence > SILENCE_MAX / 10).await?;
                safekeeper.send(Push::Keepalive).await?;
                match progress.full {
                    None => copy.lag().into_iter().for_each(|bytes| note(Ok(bytes))),
                    Some(FullDisk::TenantLimit) => note(Err("it is at its storage limit".into())),
                    Some(_) => note(Err("a disk of Flint's storage is full".into())),
                }
            }
        }
    }
}

/// The WAL that is on its way. This does no I/O.
struct Copy {
    decoder: ForeignDecoder,
    system_id: u64,
    /// Whole records, which begin at `sent`.
    unsent: BytesMut,
    sent: Lsn,
    /// Some ends of records after `durable`, in order.
    ends: VecDeque<Lsn>,
    /// The end of a record that a quorum has.
    durable: Lsn,
    source_end: Option<Lsn>,
}

impl Copy {
    fn new(end: Lsn, last_record: Lsn, system_id: u64) -> Copy {
        let decoder = ForeignDecoder::new(end, Some(last_record), system_id);
        let (unsent, ends, source_end) = Default::default();
        Copy { decoder, system_id, unsent, sent: end, ends, durable: end, source_end }
    }

    fn take(&mut self, Streamed { start, wal, server_end }: Streamed) -> Result<()> {
        let (mut input, mut last) = (&wal[..], None);
        ensure!(wal.is_empty() || start == self.decoder.position(), "the source has skipped WAL");
        let unusable = "Flint cannot use the source's WAL";
        while let Some(record) = self.decoder.next_record(&mut input).context(unusable)? {
            // A record that the page servers cannot read would halt the branch for good.
            record.effect().context(unusable)?;
            record.encode(self.system_id, &mut self.unsent);
            last = Some(record.end());
        }
        self.ends.extend(last);
        self.source_end = self.source_end.max(Some(server_end));
        Ok(())
    }

    fn next_append(&mut self, progress: &PushProgress) -> Option<Append> {
        let bytes = self.unsent.len().min(APPEND_BYTES_MAX);
        let is_ingested = progress.ingested == Lsn::ZERO
            || self.durable.saturating_sub(progress.ingested) < INGEST_LAG_MAX;
        let has_room =
            self.sent.saturating_sub(progress.accepted) as usize + bytes <= UNACKED_BYTES_MAX;
        (bytes > 0 && has_room && is_ingested && progress.full.is_none()).then(|| {
            let (start, wal) = (self.sent, self.unsent.split_to(bytes).freeze());
            self.sent += bytes as u64;
            Append { start, wal }
        })
    }

    /// Returns whether more is durable now.
    fn confirm(&mut self, accepted: Lsn) -> bool {
        let count = self.ends.partition_point(|end| *end <= accepted);
        self.durable = self.ends.drain(..count).next_back().unwrap_or(self.durable);
        count > 0
    }

    fn lag(&self) -> Option<u64> {
        self.source_end.map(|end| end.saturating_sub(self.durable))
    }
}
