//! Runs `START_REPLICATION`, which sends WAL and keepalives, and receives status and feedback.

use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use flint_pg::{FullXid, Lsn, Xid};
use flint_proto::credential::Grant;
use flint_proto::push::{Feedback, FeedbackNames, FullDisk, Standby};
use tokio::time::{Instant, sleep, timeout};

use super::lag::Lags;
use super::session::Session;
use super::wire::{self, Stop, sqlstate, violation};
use crate::archive::Removed;
use crate::branch::WalPosition;
use crate::feedback::ReaderNeeds;
use crate::member::LEADER_WAIT;
use crate::reader::WalReader;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// A standby is asked for a reply after half of this silence, and dropped after all of it.
/// Otherwise a dead host would stop the primary's vacuum, or keep its slot, for good.
const STANDBY_SILENCE_MAX: Duration = Duration::from_secs(60);
/// A page server collects small amounts of WAL for a while anyway. So once it has all, it gets more
/// when it next reports, or after this long, and commits do not wake this thread meanwhile.
const PAGE_SERVER_PAUSE_MAX: Duration = Duration::from_millis(50);

impl Session<'_> {
    /// `slot` gets each position that the client has flushed.
    pub(super) async fn stream(
        &mut self,
        start: Lsn,
        slot: Option<&(dyn Fn(Lsn) + Sync)>,
    ) -> Result<(), Stop> {
        let (tenant, branch) = (self.handle.origin.tenant, self.branch);
        self.wire.out.message(b'W', |out| out.put_slice(&[0; 3]));

        let mut reader = self.member.sources.reader(self.branch, self.handle.clone());
        let mut position = self.handle.position.subscribe();
        let (registry, grant) = (&self.member.feedback, self.login.claims.map(|it| it.grant));
        let is_stock = self.login.is_stock();
        let mut standby = registry.add_standby(self.branch, &self.login.application_name, is_stock);
        let (mut xids, mut replayed) = (Feedback::default(), Lsn::MAX);
        // A replica that has outlasted its lease can read no page, so it needs no row either.
        let has_lapsed = |replayed: Lsn| {
            matches!(grant, Some(Grant::Replica | Grant::Primary))
                && replayed < registry.needs(tenant, branch).history_start
        };
        let (mut may_have_lapsed, mut is_lapsed) = (false, false);
        let mut keepalive = pin!(sleep(KEEPALIVE_INTERVAL));
        let (mut sent, mut heard) = (start, Instant::now());
        let (mut row, mut lags) = (self.new_row(), Lags::default());
        let listing = self.member.standbys.list(branch, row.id);
        let mut is_page_server = false;
        loop {
            let now = *position.borrow_and_update();
            self.check_branch()?;
            self.report_epoch(now.epoch);
            lags.note_end(now.end, Instant::now());
            let pauses = is_page_server && sent < now.end;
            if sent < now.end {
                sent = self.put_wal(&mut reader, sent, now.end).await?;
            }
            self.wire.flush().await?;
            row.is_catching_up &= sent < now.end;
            // Only a standby replies, and a page server's replies do not count.
            if row.replied_at != 0 {
                let micros = |lag: Duration| lag.as_micros() as u64;
                let (positions, lags) = (lags.positions, lags.at(Instant::now()));
                let lags = lags.map(|lag| lag.map(micros));
                listing.update(Standby { sent, positions, lags, xmin: xids.xmin, ..row.clone() });
            }

            tokio::select! {
                biased;
                message = self.wire.read() => {
                    heard = Instant::now();
                    self.seat.wait_for_turn().await;
                    match message? {
                        (b'd', body) => match parse_reply(body)? {
                            Reply::Status { positions, time, answer, page_server } => {
                                let [_, flushed, applied] = positions;
                                lags.note_reply(positions, heard);
                                if page_server.is_none() {
                                    row.replied_at = time;
                                }
                                if let Some(slot) = slot.filter(|_| flushed != Lsn::ZERO) {
                                    slot(flushed.clamp(self.handle.origin.first, now.end));
                                }
                                replayed = applied;
                                is_lapsed = may_have_lapsed && has_lapsed(replayed);
                                if let Some((id, needs)) = page_server.filter(|_| grant.is_none()) {
                                    standby.set_page_server(id, needs);
                                    is_page_server = true;
                                }
                                if answer {
                                    self.put_keepalive(sent, false);
                                }
                            }
                            Reply::Feedback(feedback) => xids = feedback,
                        },
                        (b'c', _) => break,
                        (b'X', _) => return Err(Stop::Gone),
                        (tag, _) => {
                            let tag = char::from(tag);
                            return Err(violation(format!("invalid standby message type {tag:?}")));
                        }
                    }
                }
                () = &mut keepalive => {
                    // The reader can then find a member that gets new WAL.
                    if !*self.member.in_touch.borrow() {
                        let text = "this safekeeper is cut off from its leader";
                        return Err(Stop::Fatal(sqlstate::CANNOT_CONNECT_NOW, text.into()));
                    }
                    // The standby's last status can be old, so it is asked for a new one.
                    may_have_lapsed = standby.holds() && has_lapsed(replayed) || is_lapsed;
                    let must_reply = standby.holds() || slot.is_some() || row.replied_at != 0;
                    let silence = if must_reply { heard.elapsed() } else { Duration::ZERO };
                    if silence > STANDBY_SILENCE_MAX {
                        return Err(violation("the standby has stopped replying"));
                    }
                    self.put_keepalive(sent, may_have_lapsed || silence > STANDBY_SILENCE_MAX / 2);
                    keepalive.as_mut().reset(Instant::now() + KEEPALIVE_INTERVAL);
                }
                () = std::future::ready(()), if sent < now.end => self.seat.wait_for_turn().await,
                () = async { sleep(PAGE_SERVER_PAUSE_MAX).await }, if pauses => {}
                _ = position.changed(), if !pauses => self.seat.wait_for_turn().await,
            }
            standby.set(if is_lapsed { Feedback::default() } else { xids });
        }
        self.wire.out.message(b'c', |_| {});
        // Postgres sends both, and walreceiver is written for that.
        self.wire.out.complete("START_STREAMING");
        self.wire.out.complete("START_REPLICATION");
        Ok(())
    }

    fn new_row(&self) -> Standby {
        Standby {
            id: self.id,
            name: self.login.application_name.clone(),
            address: self.wire.client,
            is_catching_up: true,
            started_at: wire::now(),
            replied_at: 0,
            xmin: 0,
            sent: Lsn::ZERO,
            positions: Default::default(),
            lags: Default::default(),
        }
    }

    pub(super) async fn check_start(&self, start: Lsn) -> Result<(), Stop> {
        let first = self.handle.origin.first;
        if start < first {
            let text = format!("requested WAL at {start} is before the branch begins, at {first}");
            return Err(Stop::Error(sqlstate::UNDEFINED_FILE, text));
        }
        // The reader may have been on a member that is ahead of this one.
        let mut position = self.handle.position.subscribe();
        let is_settled = |now: &WalPosition| now.end >= start || self.handle.is_withdrawn();
        if timeout(LEADER_WAIT, position.wait_for(is_settled)).await.is_ok() {
            return self.check_branch();
        }
        let end = position.borrow().end;
        let text =
            format!("requested starting point {start} is ahead of the WAL's end here, {end}");
        Err(Stop::Error(sqlstate::INVALID_PARAMETER_VALUE, text))
    }

    /// Queues one message, which ends at a record's end or a page boundary, and returns where.
    async fn put_wal(&mut self, reader: &mut WalReader, start: Lsn, end: Lsn) -> Result<Lsn, Stop> {
        let wal = reader.read(start).await.map_err(|error| {
            // Retention waits for page servers, and for no other reader beyond its lease.
            let is_expected = error.is::<Removed>() && self.login.claims.is_some();
            if !is_expected && !self.handle.is_withdrawn() {
                tracing::error!("{error:#}");
            }
            Stop::Fatal(sqlstate::IO_ERROR, format!("cannot read the WAL at {start}: {error:#}"))
        })?;
        // The epoch is looked up after the read, so that it is reported before any of its WAL.
        let (epoch, stop) = (*self.handle.epoch.borrow(), start + wal.len() as u64);
        self.report_epoch(epoch);
        self.wire.out.message(b'd', |out| {
            out.put_u8(b'w');
            out.put_u64(start.get());
            out.put_u64(end.max(stop).get());
            out.put_u64(wire::now());
            out.put_slice(&wal);
        });
        Ok(stop)
    }

    fn put_keepalive(&mut self, sent: Lsn, reply: bool) {
        self.wire.out.message(b'd', |out| {
            out.put_u8(b'k');
            out.put_u64(sent.get());
            out.put_u64(wire::now());
            out.put_u8(reply.into());
        });
    }
}

pub enum Reply {
    /// The client says what it has written, flushed and replayed.
    Status {
        positions: [Lsn; 3],
        time: u64,
        answer: bool,
        page_server: Option<(u32, ReaderNeeds)>,
    },
    Feedback(Feedback),
}

pub fn parse_reply(mut body: Bytes) -> Result<Reply, Stop> {
    match body.try_get_u8()? {
        b'r' => {
            let (written, flushed) = (Lsn::new(body.try_get_u64()?), Lsn::new(body.try_get_u64()?));
            let (applied, time) = (Lsn::new(body.try_get_u64()?), body.try_get_u64()?);
            let answer = body.try_get_u8()? != 0;
            // A page server adds its id, its history's start, and whether its disk is full and why.
            let mut page_server = None;
            if body.has_remaining() {
                let (id, history_start) = (body.try_get_u32()?, Lsn::new(body.try_get_u64()?));
                let full = (body.try_get_u8()? != 0).then_some(FullDisk::PageServer(id));
                let disk_user = String::from_utf8_lossy(&body).into_owned();
                let needs = ReaderNeeds {
                    ingested: applied,
                    durable: Some(flushed),
                    history_start,
                    full,
                    names: FeedbackNames { disk_user, ..FeedbackNames::default() },
                    ..ReaderNeeds::default()
                };
                page_server = Some((id, needs));
            }
            Ok(Reply::Status { positions: [written, flushed, applied], time, answer, page_server })
        }
        b'h' => {
            let _time = body.try_get_u64()?;
            let mut full_xid = || -> Result<u64, Stop> {
                let (xid, epoch) = (Xid::new(body.try_get_u32()?), body.try_get_u32()?);
                Ok(if xid.is_normal() { FullXid::from_parts(epoch, xid).get() } else { 0 })
            };
            Ok(Reply::Feedback(Feedback { xmin: full_xid()?, catalog_xmin: full_xid()? }))
        }
        kind => Err(violation(format!("unexpected standby message {:?}", char::from(kind)))),
    }
}
