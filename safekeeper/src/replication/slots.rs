//! The replication commands that use a slot.

use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::credential::Grant;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::session::Session;
use super::wire::{INT8_OID, Stop, TEXT_OID, sqlstate};
use crate::slots::{Slot, Slots};
use crate::standbys::SlotInUse;

const SLOTS_MAX: usize = 32;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// A client that has just left may still be saving its position, on another member too.
const RELEASE_WAIT: Duration = Duration::from_secs(4);
const RELEASE_POLL: Duration = Duration::from_millis(20);

fn store_failed(error: anyhow::Error) -> Stop {
    Stop::Error(sqlstate::IO_ERROR, format!("cannot use the replication slot: {error:#}"))
}

impl<'a> Session<'a> {
    fn slots(&self) -> Slots<'a> {
        Slots::of(&self.member.sources.objects, self.branch)
    }

    /// No compute uses these slots, and one that could would be able to drop a standby's.
    fn check_may_change_slots(&self) -> Result<(), Stop> {
        if self.login.claims.is_some_and(|claims| claims.grant != Grant::Wal) {
            let text = "a compute's credential cannot use replication slots; \
                        `flint branch url --wal` has a password that can";
            return Err(Stop::Error(sqlstate::INSUFFICIENT_PRIVILEGE, text.into()));
        }
        Ok(())
    }

    /// A temporary slot is in use, and exists, until its connection ends.
    pub(super) async fn create_slot(
        &mut self,
        name: &str,
        is_temporary: bool,
        reserves: bool,
    ) -> Result<(), Stop> {
        self.check_may_change_slots()?;
        let mut names = self.slots().names().await.map_err(store_failed)?;
        names.extend(self.member.standbys.temporary_slots(self.branch).into_keys());
        let exists = || {
            let text = format!("replication slot \"{name}\" already exists");
            Stop::Error(sqlstate::DUPLICATE_OBJECT, text)
        };
        if names.iter().any(|other| other == name) {
            return Err(exists());
        }
        if names.len() >= SLOTS_MAX {
            let text = format!("a branch can have {SLOTS_MAX} slots on its safekeepers");
            return Err(Stop::Error(sqlstate::CONFIGURATION_LIMIT_EXCEEDED, text));
        }
        let slot = Slot { restart_lsn: reserves.then(|| self.handle.position.borrow().end) };
        if is_temporary {
            let own = self.member.standbys.use_slot(self.branch, name).ok_or_else(exists)?;
            own.set_temporary(slot);
            self.temporary_slots.push(own);
        } else if !self.slots().create(name, slot).await.map_err(store_failed)? {
            return Err(exists());
        }
        self.wire.out.row(&[
            ("slot_name", TEXT_OID, Some(name)),
            ("consistent_point", TEXT_OID, Some("0/0")),
            ("snapshot_name", TEXT_OID, None),
            ("output_plugin", TEXT_OID, None),
        ]);
        self.wire.out.complete("CREATE_REPLICATION_SLOT");
        Ok(())
    }

    pub(super) async fn read_slot(&mut self, name: &str) -> Result<(), Stop> {
        let slot = match self.member.standbys.temporary_slots(self.branch).remove(name) {
            None => self.slots().get(name).await.map_err(store_failed)?,
            temporary => temporary,
        };
        let lsn = slot.and_then(|slot| slot.restart_lsn).map(|lsn| lsn.to_string());
        self.wire.out.row(&[
            ("slot_type", TEXT_OID, slot.map(|_| "physical")),
            ("restart_lsn", TEXT_OID, lsn.as_deref()),
            ("restart_tli", INT8_OID, lsn.as_ref().map(|_| "1")),
        ]);
        self.wire.out.complete("READ_REPLICATION_SLOT");
        Ok(())
    }

    pub(super) async fn drop_slot(&mut self, name: &str) -> Result<(), Stop> {
        if self.take_temporary(name).is_none() {
            let _in_use = self.acquire(name).await?;
            self.slots().delete(name).await.map_err(store_failed)?;
        }
        self.wire.out.complete("DROP_REPLICATION_SLOT");
        Ok(())
    }

    fn take_temporary(&mut self, name: &str) -> Option<SlotInUse<'a>> {
        self.temporary_slots.extract_if(.., |it| it.name() == name).next()
    }

    /// Streams WAL, and moves the slot along with what the client has flushed.
    pub(super) async fn stream_with_slot(&mut self, name: &str, start: Lsn) -> Result<(), Stop> {
        if let Some(own) = self.take_temporary(name) {
            let advance = |lsn| own.set_temporary(Slot { restart_lsn: Some(lsn) });
            let mut outcome = self.check_start(start).await;
            if outcome.is_ok() {
                advance(start);
                outcome = self.stream(start, Some(&advance)).await;
            }
            self.temporary_slots.push(own);
            return outcome;
        }
        let ((_in_use, stored), slots) = (self.acquire(name).await?, self.slots());
        self.check_start(start).await?;
        let flushed = watch::Sender::new(stored.restart_lsn.unwrap_or(start));
        let ended = CancellationToken::new();
        let streaming = async {
            let _ending = ended.drop_guard_ref();
            self.stream(start, Some(&|lsn| flushed.send_modify(|it| *it = lsn))).await
        };
        let saving = async {
            let mut stored = stored;
            loop {
                let is_last = ended.is_cancelled();
                let slot = Slot { restart_lsn: Some(*flushed.borrow()) };
                if slot != stored {
                    match slots.put(name, slot).await {
                        Ok(()) => stored = slot,
                        Err(error) => tracing::debug!("slot {name} stays where it is: {error:#}"),
                    }
                }
                if is_last {
                    break;
                }
                timeout(SAVE_INTERVAL, ended.cancelled()).await.ok();
            }
        };
        tokio::join!(streaming, saving).0
    }

    async fn acquire(&self, name: &str) -> Result<(SlotInUse<'a>, Slot), Stop> {
        self.check_may_change_slots()?;
        let started = Instant::now();
        let in_use = loop {
            if let Some(in_use) = self.member.standbys.use_slot(self.branch, name) {
                break in_use;
            }
            if started.elapsed() > RELEASE_WAIT {
                let text = format!("replication slot \"{name}\" is active");
                return Err(Stop::Error(sqlstate::OBJECT_IN_USE, text));
            }
            sleep(RELEASE_POLL).await;
        };
        let slot = self.slots().get(name).await.map_err(store_failed)?.ok_or_else(|| {
            let text = format!(
                "replication slot \"{name}\" does not exist on the safekeepers; \
                 `pg_receivewal --create-slot` makes one there"
            );
            Stop::Error(sqlstate::UNDEFINED_OBJECT, text)
        })?;
        Ok((in_use, slot))
    }
}
